"""Loads the compiled engine, tells it where NVIDIA's libraries are, and chooses a device."""

import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cudaconvnet.engine.profiles import EXACT, PROFILES
from cudaconvnet.engine.team import ALONE, Team
from cudaconvnet.options.settings import Precision
from cudaconvnet.support.errors import ConvnetError, warn

if TYPE_CHECKING:
    from cudaconvnet._convnet import GpuProperties

OLDEST_CAPABILITY = 50  # Maxwell, the oldest that NVRTC 12 compiles for
OLDEST_FOR_CUDA_13 = 75
BF16_CAPABILITY = 80
FP16_CAPABILITY = 75
CUDA_REMEDY = "install the extra `cuda` (see docs/guide/install.md) or a CUDA 12 or 13 toolkit"

# The wheel of each library, and its file on Linux and on Windows.
_CUDA_12 = {
    "nvrtc": ("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12", "nvrtc64_120_0.dll"),
    "cublas": ("nvidia-cublas-cu12", "libcublas.so.12", "cublas64_12.dll"),
}


@dataclass(frozen=True)
class Device:
    gpu: int  # -1 for the CPU
    precision: Precision
    description: str
    team: Team = ALONE
    as_gpu: str | None = None  # the profile that it plans and compiles for


@functools.cache
def load() -> Any:
    """The module `_convnet`, ready for use."""
    if sys.platform == "win32" and (libraries := Path(sys.prefix, "Library", "bin")).is_dir():
        os.add_dll_directory(str(libraries))  # where pip puts MKL
    try:
        with _single_threaded_blas():
            module = importlib.import_module("cudaconvnet._convnet")
    except ImportError as error:
        raise ConvnetError(
            f"cannot load the compiled engine: {error}. `convnet doctor` finds the cause; "
            "in a fresh checkout, run `python quickstart.py` first."
        ) from error
    module.set_library_finder(find_library)
    module.set_helpers(_start_helper)
    module.set_kernel_cache(str(kernel_cache()))
    return module


def _start_helper(nvrtc: str, names: list[str], texts: list[str]) -> object:
    from cudaconvnet.engine.nvrtc_helper import Helper

    return Helper(nvrtc, names, texts)


@contextmanager
def _single_threaded_blas() -> Iterator[None]:
    """Our OpenBLAS runs under the engine's threads, but would start a spinning one per core as it loads."""
    name = "OPENBLAS_NUM_THREADS"
    previous = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous


def kernel_cache() -> Path:
    if chosen := os.environ.get("CUDACONVNET_CACHE"):
        return Path(chosen)
    return user_cache() / "kernels"


def user_cache() -> Path:
    system = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(system or os.path.expanduser("~/.cache"), "cudaconvnet")


def find_library(name: str) -> str:
    """The path of "driver", "nvrtc", "cublas", "nccl" or "nvtx". CUDACONVNET_NVRTC and the like win."""
    if chosen := os.environ.get(f"CUDACONVNET_{name.upper()}"):
        return chosen
    if name == "driver":
        return "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    if name == "nvtx":
        folder = Path(find_library("nvrtc")).parent
        found = [*folder.glob("libnvtx3interop.so*"), *folder.glob("libnvToolsExt.so*")]
        return str(found[0]) if found else "libnvToolsExt.so.1"
    if name in _CUDA_12 and needs_cuda_12() and (found_12 := _find_cuda_12(*_CUDA_12[name])):
        return found_12

    from cuda import pathfinder  # it takes the newest CUDA, whatever the driver and the GPUs

    try:
        return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except RuntimeError as error:
        remedy = "install nvidia-nccl-cu12 or nvidia-nccl-cu13" if name == "nccl" else CUDA_REMEDY
        raise load().DeviceError(f"NVIDIA's library {name} was not found: {remedy}") from error


def needs_cuda_12() -> bool:
    """CUDA 13 needs a driver of its own, and has dropped the GPUs before Turing."""
    engine = load()
    with suppress(engine.DeviceError):
        dropped = any(OLDEST_CAPABILITY <= gpu.capability < OLDEST_FOR_CUDA_13 for gpu in engine.list_gpus())
        return bool(dropped or engine.driver_version() < 13000)
    return False


def _find_cuda_12(wheel: str, *file_names: str) -> str | None:
    """In its wheel, or else in a toolkit."""
    from importlib import metadata

    name, places = file_names[sys.platform == "win32"], []
    with suppress(metadata.PackageNotFoundError):
        places = [Path(file.locate()) for file in metadata.files(wheel) or () if file.name == name]
    for toolkit in filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))):
        places += Path(toolkit).glob(f"*/{name}")
    for place in [*places, Path(name)]:
        with suppress(OSError):
            # NVRTC asks for these by name alone, which finds them only once they are loaded.
            builtins = place.parent.glob("*nvrtc-builtins*12*") if place.is_absolute() else ()
            for file in [*builtins, place]:
                ctypes.CDLL(str(file), winmode=None if file.is_absolute() else 0)
            return str(place)
    return None


def stand_in(as_gpu: str | None) -> dict[str, Any]:
    """The arguments of the engine's Settings for that profile."""
    if as_gpu is None:
        return {}
    return {"as_gpu": load().GpuProperties(*PROFILES[as_gpu]), "exactly": as_gpu.endswith(EXACT)}


def precision_for(capability: int, wanted: str | None = None) -> Precision:
    """The fastest by default, and fp32 in place of one that the GPU lacks."""
    if capability >= BF16_CAPABILITY and wanted in (None, "bf16"):
        return "bf16"
    return "fp16" if capability >= FP16_CAPABILITY and wanted in (None, "fp16") else "fp32"


def throughput(gpu: "GpuProperties", precision: str | None = None) -> int:
    """Its peak multiply-adds per millisecond, in the arithmetic that it would train in."""
    if precision_for(gpu.capability, precision) != "fp32":
        rate = gpu.tensor_rate
    else:
        rate = 64 if gpu.capability in {60, 70, 72, 75, 80} else 128
    return rate * gpu.multiprocessors * gpu.clock_khz * (gpu.capability >= OLDEST_CAPABILITY)


def choose_device(
    device: str = "auto",
    gpu: int = -1,
    precision: str | None = None,
    as_gpu: str | None = None,
    stated: bool = True,
) -> Device:
    """Settles the flags of these names. A negative `gpu` takes the fastest.

    A precision that was not `stated`, but came from a checkpoint, gives way without a warning.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise ConvnetError(f"the device must be auto, cpu or cuda, not '{device}'")
    if precision not in (None, "fp32", "bf16", "fp16"):
        raise ConvnetError(f"the precision must be fp32, bf16 or fp16, not '{precision}'")
    if as_gpu and device == "cpu":
        raise ConvnetError(f"--as-gpu={as_gpu} runs on a GPU, so it cannot go with --device=cpu")
    if device == "cpu":
        return _cpu("CPU", precision if stated else None)

    engine = load()
    try:
        gpus = engine.list_gpus()
        if gpu >= len(gpus):
            raise ConvnetError(f"there is no GPU {gpu}: this machine has {len(gpus)}, numbered from 0")
        if gpu < 0:
            gpu = max(range(len(gpus)), key=lambda index: throughput(gpus[index], precision))
        _require_support(gpus[gpu])
    except engine.DeviceError as error:
        if device == "cuda" or as_gpu:
            raise ConvnetError(f"cannot use a GPU: {error}. --device=cpu runs without one.") from error
        return _cpu(f"CPU, because {error}", precision if stated else None)

    name, capability = gpus[gpu].name, gpus[gpu].capability
    if as_gpu:
        name, capability = f"{name}, as {PROFILES[as_gpu].name}", min(capability, PROFILES[as_gpu].capability)
    chosen = precision_for(capability, precision)
    if stated and precision not in (None, chosen):
        warn(f"{name} has no {precision}; using fp32")
    return Device(gpu, chosen, f"GPU {gpu} ({name}), {chosen}", as_gpu=as_gpu)


def _cpu(description: str, precision: str | None) -> Device:
    if precision not in (None, "fp32"):
        warn(f"the CPU has no {precision}; using fp32")
    return Device(-1, "fp32", description)


def _require_support(gpu: "GpuProperties") -> None:
    """Raises DeviceError unless the NVRTC at hand makes code that this GPU and driver can run."""
    engine = load()
    capability = f"{gpu.name} has compute capability {gpu.capability / 10}"
    if gpu.capability < OLDEST_CAPABILITY:
        raise engine.DeviceError(f"{capability}, and the oldest supported is {OLDEST_CAPABILITY / 10}")
    nvrtc, driver = engine.nvrtc_version() // 1000, engine.driver_version() // 1000
    if nvrtc > driver:
        raise engine.DeviceError(
            f"NVRTC {nvrtc} is too new for this CUDA {driver} driver: "
            f"update the driver, or install the extra `cuda{driver}`"
        )
    if gpu.capability < min(engine.nvrtc_capabilities()):
        raise engine.DeviceError(f"{capability}, too old for NVRTC {nvrtc}: install the extra `cuda12`")
