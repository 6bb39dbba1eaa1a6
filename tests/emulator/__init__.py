"""A GPU emulated on the CPU, strict enough to find a kernel's indexing and synchronisation faults.

README.md says what it checks. `python tests/emulator COMMAND...` runs a command on it.
"""

import hashlib
import platform
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FLAGS = ["-std=c++20", "-O2", "-fopenmp-simd", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
# The fibers switch stacks behind the back of a shadow stack.
FLAGS += ["-fcf-protection=none"]


def missing() -> str | None:
    """Why the emulator cannot run here, if it cannot."""
    if sys.platform == "linux" and platform.machine() == "x86_64" and shutil.which("g++"):
        return None
    return "the GPU emulator needs x86-64 Linux and g++"


def library() -> Path:
    """Builds the emulator if need be. Its path changes with its source, which keeps cached kernels apart."""
    sources = sorted(path for path in HERE.rglob("*") if path.suffix in (".cpp", ".h", ".cuh"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, ROOT / "nvmatrix/cuda_api.h"]))
    built = ROOT / "build/emulator" / digest.hexdigest()[:16] / "libemulator.so"
    if not built.exists():
        built.parents[1].mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parents[1]) as scratch:
            folder = Path(scratch, "emulator")
            shutil.copytree(HERE / "include", folder / "include")
            # As one unit, it compiles in a third of the time.
            unit = "".join(f'#include "{path}"\n' for path in sources if path.suffix == ".cpp")
            command = ["g++", *FLAGS, f"-I{ROOT}", "-xc++", "-", "-ldl", "-o", str(folder / built.name)]
            subprocess.run(command, input=unit.encode(), check=True)
            with suppress(OSError):  # Another process was quicker.
                folder.rename(built.parent)
    return built


def environment() -> dict[str, str]:
    """The variables that make cudaconvnet take the emulator for NVIDIA's libraries."""
    names = ["DRIVER", "NVRTC", "CUBLAS", "NCCL"]
    return dict.fromkeys([f"CUDACONVNET_{name}" for name in names], str(library()))
