"""Today's nets compile without spills for the real architecture of each profile."""

import re

import pytest
from test_example_kernels import compile_for

from cudaconvnet.engine import native
from cudaconvnet.engine.lowering import lower
from cudaconvnet.engine.profiles import EXACT, PROFILES
from cudaconvnet.net import catalogue
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.net import Net
from nets import example_net

# The minibatches that their recipes have. The other shipped nets take 128.
EXAMPLES = {"94pct": 1536, "95pct": 1024, "96pct": 1024, "resnet18": 512}
NETS = [*catalogue.names(), *(f"example {name}" for name in EXAMPLES)]

# The kernels with the fewest registers to spare: a net, a card and a pattern for their text.
TIGHTEST = {
    "7x7 depthwise": ("convnext_tiny", "rtx5090", r"has_other = true.*Shape = Dims<768, 7, 7>"),
    "5x5 depthwise": ("efficientnet_b0", "t4", r"Axis<5.*Dims<672, 14, 14>;.*has_other = true"),
    "5x5 forward": ("mobilenetv3_small_100", "a100", r"Axis<5, 2.*Result = Dims<288, 7, 7>"),
    "3x3 forward": ("mobilenetv2_100", "rtx5090", r"groups = 960;.*backward = false.*Result = Dims<960, 7"),
    "one turn a tile": ("resnext50_32x4d", "a100", r"groups = 32;.*Result = Dims<1024, 7, 7>.*strips"),
    "a wide 1x1 tile": ("convnext_atto", "a100", r"channels = 640;.*filters = 160;.*strips"),
    "a wide tile's totals": ("example resnet18", "rtx3060", r"Result = Dims<512, 4, 4>.*totals = 2"),
    "four strips' taps": ("example resnet18", "a100", r"Result = Dims<64, 32, 32>.*strips = 4"),
    "a long epilogue": ("example 96pct", "rtx3060", r"Result = Dims<384, 7, 7>.*Fused<AddScaled"),
}


def spilling_kernels(name, card, pattern, config):
    if config.getoption("emulate_gpu"):
        pytest.skip("the emulator stands in for NVRTC")
    if (example := name.removeprefix("example ")) != name:
        net, minibatch = example_net(example), EXAMPLES[example]
    else:
        net = Net.from_cfg(CfgFile.read(name), None, catalogue.usual_data(name))
        minibatch = 512 if name == "scratch" else 128
    engine, graph = native.load(), lower(net).graph()
    gpu = engine.GpuProperties(*PROFILES[card])
    settings = engine.Settings(minibatch=minibatch, precision=native.precision_for(gpu.capability))
    plans = (engine.planned_kernels(graph, settings, engine.Goal(mode), gpu) for mode in ("train", "test"))
    sources = sorted({kernel[:2] for plan in plans for kernel in plan if re.search(pattern, kernel[1], re.S)})
    assert sources
    logs = zip(sources, compile_for(gpu, sources), strict=True)
    return [text for (_, text), log in logs if set(re.findall(r"(\d+) bytes spill", log)) != {"0"}]


@pytest.mark.parametrize("case", TIGHTEST.values(), ids=TIGHTEST)
def test_the_tightest_kernels_compile_without_spills(case, pytestconfig):
    if not pytestconfig.getoption("compile_examples"):
        pytest.skip("this runs with --compile-examples")
    assert not spilling_kernels(*case, pytestconfig)


@pytest.mark.parametrize("card", [name for name in PROFILES if not name.endswith(EXACT)])
@pytest.mark.parametrize("name", NETS)
def test_whole_nets(name, card, pytestconfig):
    if not pytestconfig.getoption("compile_profiles"):
        pytest.skip("these take half an hour; they run with --compile-profiles")
    assert not spilling_kernels(name, card, "", pytestconfig)
