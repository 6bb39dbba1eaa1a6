"""The kernels that span the minibatch, at sizes where a block takes many tiles and its buffers go round."""

import numpy as np
import pytest

from oracle.builder import Builder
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
    assert tiled_backend.plan(net).count("+ Pool") == 2
    tiled_backend.check(net, exact=True, mode=mode)


@pytest.mark.parametrize(
    ("shape", "size", "pad", "stride"),
    [
        ((24, 8, 8), 3, 1, 2),
        ((16, 9, 7), 3, 1, 2),
        ((40, 6, 10), 1, 0, 2),
        ((16, 8, 7), 2, 0, 2),
        ((8, 11, 6), (4, 3), (2, 0), (3, 1)),
    ],
    ids=str,
)
def test_a_strided_gradient_by_phases(tiled_backend, shape, size, pad, stride):
    net = Builder(3)
    x = net.relu(net.probe(net.image(shape)))
    net.square_cost(net.conv(x, 64, size, pad, stride, terms=4))
    assert "by phases" in tiled_backend.plan(net)
    tiled_backend.check(net, exact=True)


@pytest.mark.parametrize("channels", [40, 132])
def test_a_residual_block_with_staged_operands_and_resident_weights(tiled_backend, channels):
    net = Builder(4)
    x = net.relu(net.bias(net.conv(net.image((8, 7, 7)), channels, 1, terms=2)))
    y = net.conv(net.relu(net.conv(x, 16, 1, terms=2)), channels, 1, terms=2)
    net.square_cost(net.sum(x, y))
    tiled_backend.check(net, exact=True, minibatch=3)
    if tiled_backend.tier == "hopper" and not tiled_backend.as_gpu:  # staging takes a producer warp
        assert "weights resident, operands staged" in tiled_backend.plan(net, 2000)
    tiled_backend.check_copies(net, 2000)


@pytest.mark.parametrize("read_twice", [False, True])
@pytest.mark.parametrize(
    ("channels", "size", "pad", "stride"),
    [(3, 7, 3, 2), (3, 3, 1, 2), (3, 4, 0, 4), (1, 5, 0, (3, 2)), (4, (2, 6), (0, 4), (1, 3))],
    ids=str,
)
def test_a_strided_stem_is_folded(tiled_backend, channels, size, pad, stride, read_twice):
    net = Builder(3)
    x = net.pixels((channels, 17, 14), 2, random_crop=True, random_mirror=True)
    net.square_cost(net.conv(x, 20, size, pad, stride, terms=6))
    if read_twice:
        net.square_cost(net.bias(x))
    plan = tiled_backend.plan(net)
    assert ": unfold" not in plan
    assert (": fold" in plan) == read_twice
    tiled_backend.check(net, exact=True, mode="train")


@pytest.mark.parametrize(("shape", "stride"), [((20, 7, 9), 1), ((24, 10, 6), 2), ((16, 9, 7), 2)], ids=str)
def test_a_relu_after_a_sum_keeps_only_signs(tiled_backend, shape, stride):
    net = Builder(4)
    x = net.pool(net.probe(net.image(shape)), "sum", 1, 1)
    x = net.relu(net.sum(net.pool(net.image(shape), "sum", 1, 1), x))
    net.square_cost(net.conv(x, 32, 3, 1, stride, terms=3))
    tiled_backend.check(net, exact=True, minibatch=3)
    tiled_backend.check_copies(net, 700)


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "stride"),
    [(96, 96, 4, 1), (72, 72, 3, 2), (48, 48, 16, 1), (16, 32, 16, 2), (15, 10, 5, 1)],
)
def test_groups_of_any_width_are_merged(tiled_backend, channels, filters, groups, stride):
    net = Builder(3)
    x = net.relu(net.probe(net.image((channels, 6, 5))))
    net.square_cost(net.conv(x, filters, 3, 1, stride, groups=groups, terms=4))
    assert "plainly" not in tiled_backend.plan(net)
    tiled_backend.check(net, exact=True, mode="train")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("mode", ["gradient", "test"])
def test_concatenating_whole_planes_copies_nothing(tiled_backend, nested, mode):
    net = Builder(3)
    parts = [net.conv(net.image((8, 5, 6)), 16, 1, terms=2)]
    whole = parts[0]
    for filters in 8, 24, 5:
        parts.append(net.relu(net.conv(whole, filters, 3, 1, terms=2)))
        whole = net.concat(whole, parts[-1]) if nested else net.concat(*parts)
    net.square_cost(net.conv(whole, 16, 1, terms=2))
    assert "AddShifted" not in tiled_backend.plan(net)
    tiled_backend.check(net, exact=True, mode=mode, minibatch=2)


@pytest.mark.parametrize("seed", range(12))
def test_any_slices_and_concatenations(tiled_backend, seed):
    rng = np.random.default_rng(seed)
    net = Builder(2)
    values = [net.conv(net.image((8, 3, 4)), filters, 1, terms=2) for filters in (16, 8, 20)]
    for _ in range(5):
        chosen = [values[index] for index in rng.integers(len(values), size=rng.integers(1, 4))]
        channels = net.shape(chosen[0])[0]
        first = 8 * int(rng.integers(-(-channels // 8)))
        count = min(int(rng.choice([4, 8, 16, 99])), channels - first)
        values.append(net.concat(*chosen) if len(chosen) > 1 else net.slice(chosen[0], first, count))
    for value in values[-3:]:
        net.square_cost(net.conv(value, 8, 1, terms=2))
    tiled_backend.check(net, exact=True)
