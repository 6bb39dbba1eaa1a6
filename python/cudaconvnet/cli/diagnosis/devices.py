"""Loads the engine and tries each device. The doctor runs this as a program, so that it survives a crash."""

import importlib
import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import TYPE_CHECKING

from cudaconvnet.cli.diagnosis import tree
from cudaconvnet.cli.diagnosis.findings import Finding
from cudaconvnet.cli.diagnosis.installation import PACKAGE
from cudaconvnet.cli.diagnosis.loader import REINSTALL
from cudaconvnet.engine import native
from cudaconvnet.support.errors import ConvnetError

if TYPE_CHECKING:
    from cudaconvnet._convnet import GpuProperties

# Those with compiled parts, and the module that loads them.
_PACKAGES = {"numpy": "numpy", "safetensors": "safetensors", "pillow": "PIL.Image"}
_UPDATE_DRIVER = "install NVIDIA's current driver, and restart the machine"
# The driver's messages where nothing is broken: the machine has no NVIDIA GPU for us.
_NO_GPU = ("could not be loaded", "sees no GPU", "CUDA_ERROR_STUB_LIBRARY")


def examine(with_speed: bool = False) -> Iterator[Finding]:
    for package, module in _PACKAGES.items():
        try:
            importlib.import_module(module)
        except ImportError as error:
            reinstall = f'"{sys.executable}" -m pip install --force-reinstall {package}'
            yield from _explain(package, error.__cause__ or error, reinstall)
            if package == "numpy":
                return
    try:
        engine = native.load()
    except ConvnetError as error:
        if isinstance(error.__cause__, ModuleNotFoundError):
            others = [path.name for path in PACKAGE.glob("_convnet*") if path.suffix in (".so", ".pyd")]
            built = f"; {', '.join(others)} is for another Python" if others else ""
            yield Finding("Engine", f"there is no _convnet{EXTENSION_SUFFIXES[0]}{built}", REINSTALL)
        else:
            yield from _explain("Engine", error.__cause__ or error, REINSTALL)
        return
    yield Finding("Engine", f"{engine.__file__}, {engine.describe_build()}")
    threads = f"one thread under each of the engine's {engine.available_cores()}"
    yield Finding("BLAS", f"{' '.join(engine.describe_cpu_blas().split())}; {threads}")
    yield _self_test("CPU", native.choose_device("cpu"))
    yield from _gpus(with_speed)


def _explain(topic: str, error: BaseException, general_fix: str) -> Iterator[Finding]:
    """A failed import, by the libraries that its file lacks if that is the cause."""
    faults = []
    if isinstance(error, ImportError) and error.path:
        with suppress(ConvnetError, ImportError, OSError):
            faults = tree.faults(tree.follow(Path(error.path)))
    yield from (Finding(topic, node.complaint(), node.remedy) for node in faults)
    if not faults:
        yield Finding(topic, f"cannot be imported: {error}", general_fix)


def _gpus(with_speed: bool) -> Iterator[Finding]:
    engine = native.load()
    gpus: list[GpuProperties] = []
    try:
        gpus = engine.list_gpus()
        yield Finding("Driver", f"for CUDA {_dotted(engine.driver_version())}")
    except engine.DeviceError as error:
        if any(words in str(error) for words in _NO_GPU):
            yield Finding("Driver", f"no GPU, so the CPU trains: {error}")
        else:
            yield Finding("Driver", str(error), _UPDATE_DRIVER)

    complete = True
    for title, version in (("NVRTC", engine.nvrtc_version), ("cuBLAS", engine.cublas_version)):
        try:
            yield Finding(title, f"{_dotted(version())}, {native.find_library(title.lower())}")
        except engine.DeviceError as error:
            complete = False
            if gpus:
                yield Finding(title, str(error).partition(": install")[0], _install_cuda())
            else:
                yield Finding(title, "not found, and not needed without a GPU")

    for index, gpu in enumerate(gpus):
        yield Finding(
            f"GPU {index}",
            f"{gpu.name}, compute capability {gpu.capability / 10}, {gpu.multiprocessors} SMs, "
            f"{gpu.memory_bytes / 2**30:.1f} GiB, {gpu.shared_bytes // 1024} KiB of shared memory a block",
        )
        if complete:
            yield from _try_gpu(index, gpu, with_speed)


def _try_gpu(index: int, gpu: "GpuProperties", with_speed: bool) -> Iterator[Finding]:
    try:
        devices = {native.choose_device("cuda", index, "fp32"): 0, native.choose_device("cuda", index): 0}
    except ConvnetError as error:
        too_old = gpu.capability < native.OLDEST_CAPABILITY
        fix = "use --device=cpu, or a newer GPU" if too_old else _install_cuda()
        yield Finding(f"GPU {index}", str(error.__cause__), fix)
        return
    for device in devices:
        yield _self_test(f"GPU {index}", device)
    if with_speed:
        from cudaconvnet.cli.diagnosis import speed

        yield from speed.examine(native.choose_device("cuda", index))


def _install_cuda() -> str:
    return f'"{sys.executable}" -m pip install "cudaconvnet[cuda{12 if native.needs_cuda_12() else 13}]"'


def _self_test(topic: str, device: native.Device) -> Finding:
    from cudaconvnet.cli.diagnosis import self_test

    start = time.perf_counter()
    try:
        self_test.run(device)
    except (ArithmeticError, ConvnetError, RuntimeError) as error:
        fix = REINSTALL if device.gpu < 0 else f"close other programs that use the GPU, or {_UPDATE_DRIVER}"
        return Finding(topic, f"the {device.precision} self-test failed: {error}", fix)
    return Finding(topic, f"passed the {device.precision} self-test in {time.perf_counter() - start:.1f} s")


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


if __name__ == "__main__":
    for finding in examine("--speed" in sys.argv):
        print(json.dumps(asdict(finding)), flush=True)
