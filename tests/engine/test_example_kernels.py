"""Plans and compiles the example nets for GPUs that are not here. Compiling needs NVRTC, but no driver."""

import re

import pytest
from test_augmentation_ops import recipe

from cudaconvnet.engine import native
from cudaconvnet.engine.lowering import lower
from nets import EXAMPLE_PAIRS, MODERN_PAIRS, example_net
from oracle.backends import engine_graph

# Name, compute capability, multiprocessors, the most shared memory that a block can ask for, and memory.
GPUS = {
    "sm_52": ("GTX 970", 52, 13, 48 << 10, 4 << 30),
    "sm_75": ("T4", 75, 40, 64 << 10, 16 << 30),
    "sm_80": ("A100", 80, 108, 163 << 10, 40 << 30),
    "sm_86": ("GeForce RTX 3060", 86, 28, 99 << 10, 12 << 30),
    "sm_90a": ("H100", 90, 132, 227 << 10, 80 << 30),
    "sm_120": ("RTX 5090", 120, 170, 99 << 10, 32 << 30),
}


@pytest.fixture(params=GPUS)
def target(request):
    return native.load().GpuProperties(*GPUS[request.param])


def kernels(example, target, minibatch=128, precision="bf16", tier="hopper"):
    """Of training and testing, each once. The defaults are those of the train command."""
    engine, graph = native.load(), lower(example_net(example)).graph()
    if precision == "bf16" and target.capability == 75:
        precision = "fp16"
    settings = engine.Settings(minibatch=minibatch, precision=precision, tier=tier)
    plans = (engine.planned_kernels(graph, settings, engine.Goal(mode), target) for mode in ("train", "test"))
    return sorted({kernel for plan in plans for kernel in plan})


@pytest.mark.parametrize("example", EXAMPLE_PAIRS | MODERN_PAIRS)
def test_plans_fit_in_shared_memory(example, target):
    for minibatch in 1, 128, 1000:
        for precision in "bf16", "fp32":
            sizes = [size for _, _, size in kernels(example, target, minibatch, precision)]
            assert sizes and max(sizes) <= target.shared_bytes, (minibatch, precision)


def compile_for(target, sources):
    """Returns the compiler's log for each (name, text)."""
    engine = native.load()
    try:
        known = engine.nvrtc_capabilities()
    except engine.DeviceError as error:
        pytest.skip(str(error))
    if target.capability not in known:
        pytest.skip(f"this NVRTC cannot compile for the {target.name}")
    logs = engine.compile_kernels(sources, target.capability)
    for (name, _), log in zip(sources, logs, strict=True):
        assert f"'{name}' for 'sm_{target.capability}" in log, log
        assert all("Architectures prior to" in line for line in re.findall("(?i).*warning.*", log)), log
        assert "bytes smem" not in log, "the planner counts only dynamic shared memory"
    return logs


@pytest.mark.parametrize("example", EXAMPLE_PAIRS | MODERN_PAIRS)
def test_kernels_compile(example, target, request):
    if request.config.getoption("emulate_gpu"):
        pytest.skip("the emulator stands in for NVRTC")
    if example != "19pct" and not request.config.getoption("compile_examples"):
        pytest.skip("only 19pct is compiled without --compile-examples")
    if example in ("95pct", "96pct", "resnet18") or (
        example == "94pct" and target.capability not in (80, 90)
    ):
        pytest.skip("this takes minutes, and its kinds of kernel are compiled for other nets or GPUs")
    sources = sorted({(name, text) for name, text, _ in kernels(example, target)})
    for log in compile_for(target, sources):
        # Before Turing a spill costs only speed, and no tile is tuned for those GPUs.
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"} or target.capability < 75, log


@pytest.mark.parametrize("target", ["sm_75", "sm_90a"], indirect=True)
def test_a_recipes_kernels_compile_without_spills(target, request):
    if request.config.getoption("emulate_gpu"):
        pytest.skip("the emulator stands in for NVRTC")
    engine, net = native.load(), recipe()
    net.params[0].learning = {"clip": 1.0}
    plan = engine.planned_kernels(
        engine_graph(net), engine.Settings(minibatch=4), engine.Goal("train"), target
    )
    own = r"\b(resample|erase|mix|logistic_cost_gradient|add_up_squares|gradient_norm)<"
    sources = sorted({(name, text) for name, text, _ in plan if re.search(own, text)})
    assert len({found for _, text in sources for found in re.findall(own, text)}) == 6
    for log in compile_for(target, sources):
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
