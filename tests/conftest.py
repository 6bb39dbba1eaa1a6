"""Fixtures for every test: the backends, and the data sets that are too large to ship."""

import hashlib
import os
import signal
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import emulator
from cudaconvnet.engine import native
from cudaconvnet.engine.profiles import PROFILES
from oracle.backends import GPU_BACKENDS, Backend

pytest_plugins = ["shared_fixtures"]


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", action="store_true", help="run the GPU tests on tests/emulator")
    parser.addoption(
        "--emulator-limit",
        type=float,
        default=10,
        metavar="MILLIONS",
        help="with --emulate-gpu, skip nets of more multiply-adds a forward pass (default: %(default)s)",
    )
    parser.addoption("--as-gpu", choices=PROFILES, help="run the engine's tests as for that GPU")
    parser.addoption(
        "--cases", type=int, metavar="N", help="run only N of each test's cases, always the same"
    )
    parser.addoption(
        "--compile-examples", action="store_true", help="compile every example net for four kinds of GPU"
    )
    parser.addoption(
        "--compile-profiles", action="store_true", help="compile every shipped net for every profile's GPU"
    )
    parser.addoption(
        "--fuzz-rounds",
        type=int,
        default=2000,
        metavar="N",
        help="damaged files to try (default: %(default)s)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "every_kernel: together these run every GPU kernel")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    os.environ.setdefault("CONVNET_RANDOM_SEED", "1")  # for commands from the docs, which name no seed
    if config.getoption("emulate_gpu"):
        if problem := emulator.missing():
            raise pytest.UsageError(problem)
        os.environ.update(emulator.environment())


@pytest.hookimpl(trylast=True)  # after -k
def pytest_collection_modifyitems(config, items):
    if not (most := config.getoption("cases")):
        return
    counts, dropped = Counter(), set()
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        test = item.nodeid.partition("[")[0]
        counts[test] += 1
        if counts[test] > most:
            dropped.add(item)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def _own_picture_cache(tmp_path_factory):
    os.environ["CUDACONVNET_PICTURE_CACHE"] = str(tmp_path_factory.mktemp("picture-cache"))


@pytest.fixture(scope="session")
def gpu():
    """The properties of the first GPU."""
    engine = native.load()
    try:
        gpus = engine.list_gpus()
    except engine.DeviceError as error:
        pytest.skip(f"no usable GPU: {error}")
    if not gpus:
        pytest.skip("no GPU")
    return gpus[0]


@pytest.fixture(params=["cpu", *GPU_BACKENDS])
def backend(request):
    return _backend(request)


@pytest.fixture(params=["cpu", "gpu-plain-fp32"])
def float32_backend(request):
    return _backend(request)


@pytest.fixture(params=["gpu-mma-tiled", "gpu-hopper-tiled"])
def tiled_backend(request):
    return _backend(request)


def _backend(request):
    if request.param == "cpu":
        return Backend(-1, "plain", "fp32")
    tier, precision, capabilities = GPU_BACKENDS[request.param]
    gpu = request.getfixturevalue("gpu")
    as_gpu = request.config.getoption("as_gpu")
    capability = min(gpu.capability, PROFILES[as_gpu].capability) if as_gpu else gpu.capability
    if precision == "bf16" and capability == 75 and tier != "hopper":
        precision = "fp16"
    elif capability not in capabilities:
        pytest.skip(f"{as_gpu or gpu.name} lacks the {tier} tier in {precision}")
    backend = Backend(0, tier, precision, tiled=request.param.endswith("tiled"), as_gpu=as_gpu)
    if request.config.getoption("emulate_gpu", default=False):
        return replace(backend, work_limit=1e6 * request.config.getoption("emulator_limit"))
    return backend


@pytest.fixture(scope="session")
def test_data():
    """The folder that holds cifar10/ and samples/."""
    folder = os.environ.get("CUDACONVNET_TEST_DATA")
    if not folder:
        pytest.skip("CUDACONVNET_TEST_DATA does not name the folder of large test data")
    return Path(folder)


@pytest.fixture(scope="session")
def samples(test_data):
    """Real users' cfg files, and a checkpoint of the original program."""
    return test_data / "samples"


@pytest.fixture(scope="session")
def fuzz_rounds(request):
    return request.config.getoption("fuzz_rounds")
