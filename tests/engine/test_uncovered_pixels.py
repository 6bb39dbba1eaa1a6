"""Windows that round down leave the last pixels unread, and those must get a gradient of 0."""

import pytest

from oracle import ops
from oracle.builder import Builder


@pytest.mark.parametrize(
    ("shape", "filters", "size", "stride", "padding"),
    [
        ((16, 8, 8), 32, 1, 2, 0),
        ((64, 8, 8), 64, 1, 2, 0),
        ((16, 8, 8), 32, 3, 2, 1),
        ((64, 4, 4), 128, 3, 2, 1),
        ((3, 10, 11), 5, 3, 3, 0),
        ((8, 5, 5), 16, 3, 4, 0),
    ],
)
def test_conv(backend, shape, filters, size, stride, padding):
    net = Builder(3)
    x = net.probe(net.image(shape))
    weights = net.param("conv", net.weights((1, shape[0], size * size, filters), 20))
    sides = [(side + 2 * padding - size) // stride + 1 for side in shape[1:]]
    window = size, stride, -padding
    net.exact_classifier(net.add(ops.Conv((filters, *sides), weights, window, window), x))
    backend.check(net, exact=True)


@pytest.mark.parametrize(("side", "size"), [(7, 2), (15, 2), (3, 3), (8, 8)])
@pytest.mark.parametrize("pooling", ["max", "average"])
def test_pooling_after_a_conv(backend, pooling, side, size):
    net = Builder(3)
    x = net.conv(net.probe(net.image((8, side, side))), 16, 3, 1, terms=6)
    net.exact_classifier(net.pool(x, pooling, size, size, outputs=(side // size,) * 2))
    backend.check(net)
