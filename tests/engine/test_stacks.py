"""Whole nets with no outputs requested, so that the planner fuses all it can."""

import pytest

from oracle.stacks import stack

# bf16 holds every value of these nets, so results must be equal.
EXACT = {
    "tiny": "3x8x8 conv:16:3 relu max:3:2 conv:16:3 relu",
    "tiny_19pct": "3x16x16 conv:16:5 max:3:2 relu conv:16:5 relu average:2:2 conv:32:5 relu average:2:2",
    "tiny_odd": "3x11x13 conv:5:3 relu max:3:2 conv:20:5 relu conv:33:3 max:2:2 relu fc:9 relu",
    "tiny_dropout": "3x8x8+2 conv:16:3 dropout relu max:2:2 dropout conv:24:3 relu dropout fc:9 dropout relu",
    "tiny_local": "3x12x12+2 conv:16:5 relu max:3:2 conv:16:5 relu max:3:2 local:16:3 relu local:8:3 relu",
    "tiny_strided": "3x15x15 conv:16:3:1:2 relu conv:24:3:1:2 relu conv:8:1 relu",
    "tiny_pools_in_a_row": "1x16x16 max:2:2 conv:8:3 max:3:1 average:2:2 abs",
    "tiny_mlp": "1x10x10 fc:64 relu fc:33 relu",
    "19pct_halving": "3x32x32 conv:32:5 max:3:2 relu conv:32:5 relu average:2:2 conv:64:5 relu max:3:2",
    "80sec_max": "3x32x32 conv:32:5 max:3:2 relu conv:32:5 relu max:3:2 conv:64:5 relu max:3:2 fc:64 relu",
    "13pct": "3x24x24+4 conv:64:5 relu max:3:2 conv:64:5 relu max:3:2 local:32:3 relu local:32:3 relu",
    "lenet": "1x28x28 conv:20:5:0 max:2:2 conv:50:5:0 max:2:2 fc:500 relu",
    "64x64": "3x64x64 conv:32:5 relu max:3:2 conv:48:5 relu max:3:2 conv:64:3 relu average:2:2",
    "64x64_unpooled": "3x64x64 conv:32:3 relu conv:32:3 relu max:2:2",
    "128_filters": "3x32x32 conv:128:3 relu max:3:2 conv:128:5 relu max:3:2 conv:128:3 relu average:2:2",
    "7x7": "3x40x40 conv:24:7 relu max:3:2 conv:40:7 relu max:3:2 dropout fc:100 relu dropout",
    "rectangular": "3x24x56+2 conv:20:5 relu max:3:2 conv:36:3 relu max:3:2 conv:50:3 relu",
    "deep": "3x32x32 conv:16:3 relu conv:16:3 relu max:2:2 conv:32:3 relu conv:32:3 relu conv:64:3 relu",
}

# These divide, so their values get rounded.
ROUNDED = {
    "tiny_19pct": "3x16x16 conv:16:5 max:3:2 relu conv:16:5 relu average:3:2 conv:32:5 relu average:3:2",
    "tiny_18pct": "3x12x12 conv:16:5 max:3:2 relu pixels:3 conv:16:5 relu average:3:2 pixels:3 conv:8:3 relu",
    "tiny_11pct": "3x8x8+2 conv:16:5 relu max:3:2 channels:9 conv:24:3 relu channels:5 local:8:3 relu",
    "tiny_smooth": "3x9x9 conv:20:3 tanh average:3:2 conv:8:3 softrelu fc:33 dropout logistic",
    "19pct": "3x32x32 conv:32:5 max:3:2 relu conv:32:5 relu average:3:2 conv:64:5 relu average:3:2",
    "80sec": "3x32x32 conv:32:5 max:3:2 relu conv:32:5 relu average:3:2 conv:64:5 relu average:3:2 "
    "fc:64 relu",
    "18pct": "3x32x32 conv:32:5 max:3:2 relu pixels:3 conv:32:5 relu average:3:2 pixels:3 conv:64:5 relu "
    "average:3:2",
    "11pct": "3x24x24+4 conv:64:5 relu max:3:2 channels:9 conv:64:5 relu channels:9 max:3:2 local:64:3 relu "
    "local:32:3 relu",
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_step(backend, name):
    backend.check(stack(EXACT[name], 3), exact=True, mode="train")


@pytest.mark.parametrize(
    "name", ["tiny", "tiny_odd", "tiny_dropout", "tiny_local", "lenet", "64x64", "13pct"]
)
def test_exact_test_pass(backend, name):
    net = stack(EXACT[name], 3)
    backend.check(net, exact=True, mode="test", minibatch=2, outputs=(len(net.nodes) - 4,))


@pytest.mark.parametrize("description", ["3x8x8 conv:16:3 relu max:3:2 conv:8:3", EXACT["tiny"] + " fc:10"])
def test_exact_step_with_square_cost(backend, description):
    backend.check(stack(description, 3, head="square_cost", terms=2), exact=True, mode="train")


@pytest.mark.parametrize(("name", "cases"), [("tiny", 130), ("tiny_local", 130), ("19pct_halving", 20)])
def test_exact_step_of_many_cases(backend, name, cases):
    backend.check(stack(EXACT[name], cases), exact=True, mode="train")


@pytest.mark.parametrize("name", ["19pct_halving", "13pct"])
@pytest.mark.parametrize("minibatch", [128, 300])
def test_exact_step_of_a_full_minibatch(backend, name, minibatch):
    backend.check_copies(stack(EXACT[name].replace("+4", ""), 4), minibatch)


@pytest.mark.parametrize("name", ROUNDED)
def test_rounded_step(backend, name):
    """Sparse weights and well-placed biases keep rounding from moving values across kinks."""
    backend.check(stack(ROUNDED[name], 3), mode="train")


@pytest.mark.parametrize("name", ROUNDED)
def test_real_step(backend, name):
    """Sharp in float32. In bf16 some values cross kinks, so only gross faults show."""
    backend.check(stack(ROUNDED[name], 2, real=True, head="classifier"), mode="train")
