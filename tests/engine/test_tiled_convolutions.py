"""The kernels that span the minibatch, at sizes where a block takes many tiles and its buffers go round."""

import pytest

from oracle.stacks import stack

NETS = {
    "pooled_pairs": (
        "3x32x32 conv:64:3 relu conv:64:3 relu max:2:2 conv:128:3 max:2:2 relu conv:256:3 relu",
        256,
    ),
    "rows_longer_than_a_tile": ("3x6x600 conv:16:3 relu conv:24:3 relu conv:16:5 relu max:2:2", 64),
    "strided": ("3x67x67 conv:64:11:0:4 relu conv:96:5 relu conv:64:3:1:2 relu conv:40:1 relu", 200),
    "wider_than_the_input": ("3x9x9 conv:32:3:2 relu conv:48:3:2 relu conv:24:5:0 relu", 1000),
    "fully_connected": ("3x12x12 conv:64:3 relu average:2:2 fc:1024 relu fc:1500 relu", 128),
    "fully_connected_first": ("3x32x32 fc:600 relu fc:2600 relu", 300),
}


@pytest.mark.parametrize(("description", "minibatch"), NETS.values(), ids=NETS.keys())
def test_exact_step_of_a_large_minibatch(tiled_backend, description, minibatch):
    tiled_backend.check_copies(stack(description, 4), minibatch)


@pytest.mark.parametrize("mode", ["train", "test"])
def test_pooling_in_registers(tiled_backend, mode):
    net = stack("3x12x8 conv:24:3 max:2:2 relu conv:40:3 relu max:2:2", 3)
    session = tiled_backend.open(net, 3)
    assert session.engine.describe(session.goal(net.job)).count("+ Pool") == 2
    tiled_backend.check(net, exact=True, mode=mode)
