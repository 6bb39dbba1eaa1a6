"""Random zooms: the engine against the oracle, and the oracle against the distribution that they promise."""

from types import SimpleNamespace

import numpy as np
import pytest

from oracle import ops
from oracle.backends import engine_graph
from oracle.builder import Builder

STREAM = 2**16


@pytest.mark.parametrize("mode", ["gradient", "test"])
@pytest.mark.parametrize(
    "channels, side, target, max_scale", [(3, 12, 6, 2), (10, 9, 8, 1.5), (1, 5, 5, 1), (2, 1, 1, 2)]
)
def test_zoom(backend, channels, side, target, max_scale, mode):
    net = Builder(24, real=True)
    y = net.add(ops.Zoom((channels, target, target), max_scale, STREAM), net.image((channels, side, side)))
    net.square_cost(net.probe(y))
    backend.check(net, mode=mode, outputs=(y,), minibatch=2)


def test_larger_sizes_are_likelier_by_the_square():
    zoom = ops.Zoom((1, 4, 4), 2, STREAM)
    steps = (SimpleNamespace(training=True, seed=1, number=number) for number in range(2000))
    sizes, scales, *corner = np.transpose([zoom.framing(step, 8) for step in steps])
    shares = np.bincount(sizes.astype(int))[4:] / len(sizes)
    assert shares == pytest.approx(np.arange(1, 6) ** 2 / 55, abs=0.033)  # three deviations
    assert np.all((np.maximum(1, 8 / (sizes + 1)) <= scales) & (scales <= 8 / sizes))
    assert np.all(corner <= sizes - 4) and np.max(corner) == 4


def test_nothing_below_a_zoom_may_learn():
    net = Builder(1)
    net.add(ops.Zoom((1, 2, 2), 2, STREAM), net.probe(net.image((1, 4, 4))))
    with pytest.raises(ValueError, match="'zoom2': it passes no gradient"):
        engine_graph(net)
