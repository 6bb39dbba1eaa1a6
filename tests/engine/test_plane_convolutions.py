"""Depthwise and narrow-group convolutions, and the tensors that their readers work out again."""

import numpy as np
import pytest

from oracle.builder import Builder

# The input, the channels of a group, and the filter's size, padding and stride.
LAYERS = {
    "3x3": ((24, 7, 7), 1, 3, 1, 1),
    "strided": ((13, 9, 12), 1, 3, 1, 2),
    "5x5_strided": ((16, 14, 14), 1, 5, 2, 2),
    "7x7": ((8, 10, 9), 1, 7, 3, 1),
    "bands": ((8, 61, 70), 1, 3, 1, 1),
    "strided_bands": ((8, 70, 61), 1, 3, 1, 2),
    "pairs": ((22, 6, 5), 2, (3, 2), (0, 1), (1, 3)),
    "fours": ((32, 8, 8), 4, 3, 1, 2),
    "eights": ((16, 5, 5), 8, 3, 1, 1),
    "1x1": ((12, 4, 5), 4, 1, 0, 2),
    "one_output": ((16, 3, 3), 1, 3, 0, 1),
    "wide_padding": ((9, 2, 3), 1, 2, 3, 2),
}


def layer(shape, width, size, pad, stride, *, cases=3, probed=True, **options):
    net = Builder(cases)
    x = net.probe(net.image(shape)) if probed else net.image(shape)
    y = net.bias(net.conv(x, shape[0], size, pad, stride, groups=shape[0] // width, terms=6, **options))
    net.square_cost(y)
    return net, y


@pytest.mark.parametrize("name", LAYERS)
def test_exact_gradients(backend, name):
    net, y = layer(*LAYERS[name])
    backend.check(net, exact=True, outputs=(y,))


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("columns", [5, 6, 11])
def test_wide_filters_share_their_sums_among_the_lanes(tiled_backend, width, columns):
    net, _ = layer((24, 5, 13), width, (2, columns), 1, 1)
    assert tiled_backend.plan(net).count(": convolve_planes") == 2
    tiled_backend.check(net, exact=True)


@pytest.mark.parametrize("options", [{"probed": False}, {"trainable": False}], ids=["weights", "input"])
def test_one_gradient_alone(tiled_backend, options):
    tiled_backend.check(layer(*LAYERS["strided"], **options)[0], exact=True)


@pytest.mark.parametrize(("name", "minibatch"), [("3x3", 1000), ("strided_bands", 300), ("fours", 1400)])
def test_many_tiles_for_each_block(tiled_backend, name, minibatch):
    tiled_backend.check_copies(layer(*LAYERS[name], cases=4)[0], minibatch)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape(tiled_backend, seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 1, 2, 4, 8]))
    size, pad, stride, dilation = (tuple(map(int, rng.integers(1, most, 2))) for most in (5, 4, 4, 3))
    shape = (width * int(rng.integers(2, 5)), *map(int, rng.integers(7, 20, 2)))
    net, y = layer(shape, width, size, pad, stride, cases=5, dilation=dilation)
    assert tiled_backend.plan(net).count(": convolve_planes") == 2
    tiled_backend.check(net, exact=True, outputs=(y,), minibatch=4)


def inverted_bottleneck(stride=1, channels=20):
    net = Builder(5, real=True)
    x = net.batch_norm(net.conv(net.pixels((3, 9, 8)), 8, 3, 1))
    y = net.neuron(net.batch_norm(net.conv(x, channels, 1)), "silu")
    y = net.neuron(net.batch_norm(net.conv(y, channels, 3, 1, stride, groups=channels)), "silu")
    squeezed = net.neuron(net.bias(net.fc(net.pool(y, "average", net.shape(y)[1:], 1), 6)), "silu")
    y = net.gate(y, net.neuron(net.bias(net.fc(squeezed, channels)), "logistic"))
    y = net.batch_norm(net.conv(y, 8, 1))
    net.classifier(net.sum(x, net.dropout(y, 0.25, whole_cases=True)) if stride == 1 else y)
    return net


@pytest.mark.parametrize("mode", ["train", "test"])
@pytest.mark.parametrize(("stride", "channels"), [(1, 20), (2, 32)])
def test_inverted_bottleneck(backend, stride, channels, mode):
    backend.check(inverted_bottleneck(stride, channels), mode=mode, minibatch=3)


def test_the_norms_around_a_depthwise_layer_take_no_pass_of_their_own(tiled_backend):
    plan = tiled_backend.plan(inverted_bottleneck())
    assert plan.count("copy + Normalize") == 2  # of the narrow tensors
    assert plan.count("copy + ThroughStatistics") == 3  # and of the wide one, which two kernels read
