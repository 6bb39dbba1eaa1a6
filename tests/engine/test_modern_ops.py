"""Scales, gates, group norms, shuffles, stochastic depth and dilation against the oracle."""

import pytest

from oracle.builder import Builder

SHAPES = [(3, 5, 4), (20, 3, 3), (64, 4, 4), (37, 1, 1)]


def check(backend, graph, y, **job):
    graph.classifier(y)
    backend.check(graph, outputs=(y,), **job)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_scale(backend, shape):
    graph = Builder(5)
    y = graph.scale(graph.probe(graph.image(shape)))
    graph.square_cost(y)
    backend.check(graph, outputs=(y,), exact=True)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("second", ["image", "pixel", "itself"])
def test_gate(backend, shape, second):
    graph = Builder(5)
    x = graph.probe(graph.image(shape))
    other = {"image": shape, "pixel": (shape[0], 1, 1)}.get(second)
    y = graph.gate(x, graph.probe(graph.image(other)) if other else x)
    graph.square_cost(y)
    backend.check(graph, outputs=(y,), exact=True)


@pytest.mark.parametrize("function", ["logistic", "hardsigmoid"])
def test_squeeze_and_excite(backend, function):
    graph = Builder(4, real=True)
    x = graph.neuron(graph.conv(graph.image((3, 6, 5)), 24, 3, 1), "silu")
    squeezed = graph.neuron(graph.bias(graph.fc(graph.pool(x, "average", (6, 5), 1), 6)), "silu")
    check(backend, graph, graph.gate(x, graph.neuron(graph.bias(graph.fc(squeezed, 24)), function)))


@pytest.mark.parametrize("per_pixel", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((5, 3, 4), 1), ((21, 4, 3), 3), ((96, 2, 2), 1), ((64, 9, 9), 4), ((40, 1, 1), 2), ((37, 1, 1), 1)],
    ids=str,
)
def test_group_norm(backend, shape, groups, per_pixel):
    graph = Builder(3, real=True)
    y = graph.group_norm(graph.probe(graph.image(shape)), groups, per_pixel)
    check(backend, graph, graph.bias(graph.scale(y)))


def test_instance_norm(backend):
    graph = Builder(3, real=True)
    check(backend, graph, graph.group_norm(graph.probe(graph.image((6, 4, 5))), 6))


@pytest.mark.parametrize("per_pixel", [False, True])
def test_group_norm_far_from_zero(backend, per_pixel):
    """Squares about 0 would cancel."""
    graph = Builder(3)
    x = graph.probe(graph.input(200 + graph.rng.integers(-3, 4, (3, 19, 4, 4)).astype(float)))
    check(backend, graph, graph.group_norm(x, 1, per_pixel))


@pytest.mark.parametrize(("channels", "groups"), [(6, 2), (6, 3), (58, 2), (64, 8), (5, 1), (5, 5)])
def test_channel_shuffle(backend, channels, groups):
    graph = Builder(3)
    y = graph.shuffle(graph.probe(graph.image((channels, 3, 2))), groups)
    graph.square_cost(graph.scale(y))
    backend.check(graph, outputs=(y,), exact=True)


@pytest.mark.parametrize("mode", ["gradient", "test"])
@pytest.mark.parametrize("beside", ["nothing", "relu before", "relu after"])
def test_stochastic_depth(backend, mode, beside):
    graph = Builder(12)
    x = graph.probe(graph.image((11, 3, 3)))
    y = graph.dropout(graph.relu(x) if beside == "relu before" else x, 0.5, whole_cases=True)
    kept = graph.values[y].any(axis=(1, 2, 3))
    assert 0 < kept.sum() < 12
    y = graph.sum(x, graph.relu(y) if beside == "relu after" else y)
    graph.square_cost(y)
    backend.check(graph, mode=mode, outputs=(y,), exact=True)


@pytest.mark.parametrize(
    ("shape", "filters", "size", "pad", "stride", "dilation", "options"),
    [
        ((3, 9, 8), 5, 3, 2, 1, 2, {}),
        ((16, 11, 11), 32, 3, 2, 2, 2, {}),
        ((7, 13, 10), 9, (3, 2), (1, 4), (2, 3), (3, 2), {}),
        ((8, 14, 14), 8, 3, 3, (4, 6), (6, 4), {}),
        ((64, 6, 6), 64, 3, 4, 1, 4, {}),
        ((5, 3, 3), 4, 3, 1, 1, 2, {}),  # as many taps as pixels and one output, yet not fully connected
        ((4, 2, 2), 3, 2, 4, 1, 5, {}),  # some windows straddle the whole image
        ((12, 8, 7), 18, 3, 2, 2, 2, {"groups": 3}),
        ((21, 9, 9), 21, 3, 2, 1, 2, {"groups": 21}),
        ((32, 10, 9), 32, 5, 4, 2, (2, 3), {"groups": 32}),
        ((3, 7, 7), 4, 2, 1, 2, 3, {"local": True}),
    ],
    ids=str,
)
def test_dilation(backend, shape, filters, size, pad, stride, dilation, options):
    graph = Builder(3)
    x = graph.probe(graph.image(shape))
    y = graph.conv(x, filters, size, pad, stride, dilation=dilation, terms=4, **options)
    graph.exact_classifier(y)
    backend.check(graph, outputs=(y,))


@pytest.mark.parametrize("channels", [3, 20, 64])
@pytest.mark.parametrize(("size", "stride", "start"), [(3, 2, -1), (3, 1, -1), (2, 2, 0), (2, 3, 1)])
@pytest.mark.parametrize("before", ["nothing", "relu", "pool"])
def test_one_winner(backend, channels, size, stride, start, before):
    graph = Builder(3)
    x = graph.probe(graph.image((channels, 9, 7)))  # of three values, so ties abound
    if before != "nothing":
        x = graph.relu(x) if before == "relu" else graph.pool(x, "max", 2, 1, one_winner=True)
    y = graph.pool(x, "max", size, stride, start, (2, 2) if stride == 3 else None, one_winner=True)
    graph.square_cost(y)
    backend.check(graph, outputs=(y,), exact=True)
