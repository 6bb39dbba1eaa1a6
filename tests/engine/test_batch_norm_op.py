"""Batch norm: alone, among the neighbours that it may be fused with, and over several steps."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cudaconvnet.engine import native
from oracle.backends import Backend
from oracle.builder import Builder
from oracle.graph import Pass
from oracle.rounding import to_bf16

SHAPES = {
    "one_channel": (3, (1, 5, 4)),
    "vectors": (9, (20, 1, 1)),
    "odd": (5, (13, 3, 7)),
    "aligned": (4, (64, 4, 4)),
    "wide": (6, (300, 2, 1)),
    "many_pixels": (2, (8, 31, 31)),
    "many_cases": (140, (16, 2, 2)),
}


def smooth(net, x):
    """Has no kink for rounding to move values across."""
    return net.neuron(x, "tanh", 1, 0.75)


def alone(cases, shape, **options):
    net = Builder(cases, real=True)
    y = net.batch_norm(net.probe(net.image(shape)), **options)
    net.square_cost(net.sum(y, net.image(shape)))
    return net, y


def conv_norm(net, x, filters, size=3, stride=1, **options):
    return net.batch_norm(net.conv(x, filters, size, size // 2, stride), **options)


def pooled_blocks(cases):
    """Whole numbers reach the pooling, so that rounding cannot change its winners."""
    net = Builder(cases)
    x = net.conv(net.pixels((3, 9, 9)), 16, 3, 1, terms=12, rate=2**-8)
    x = smooth(net, net.batch_norm(net.pool(x, "max", 2, 2, outputs=(4, 4)), scale=False))
    net.real = True
    net.classifier(net.pool(smooth(net, conv_norm(net, x, 24, scale=False)), "average", 4, 4))
    return net


def residual_blocks(cases):
    net = Builder(cases, real=True)
    x = smooth(net, conv_norm(net, net.pixels((3, 8, 8)), 16))
    x = smooth(net, net.sum(x, conv_norm(net, smooth(net, conv_norm(net, x, 16)), 16)))
    x = smooth(net, net.sum(conv_norm(net, x, 32, 3, 2), conv_norm(net, x, 32, 2, 2)))
    net.classifier(net.pool(x, "average", 5, 5))
    return net


def dense_layers(cases):
    """With norms on the data, in a row, and on the logits."""
    net = Builder(cases, real=True)
    x = smooth(net, net.batch_norm(net.fc(net.batch_norm(net.pixels((2, 4, 4))), 40)))
    net.logistic_cost(net.batch_norm(net.batch_norm(net.fc(net.dropout(x, 0.25), 10), bias=False)))
    return net


@pytest.mark.parametrize("mode", ["gradient", "train", "test"])
@pytest.mark.parametrize("name", SHAPES)
def test_alone(backend, name, mode):
    net, y = alone(*SHAPES[name])
    backend.check(net, mode=mode, outputs=(y,))


@pytest.mark.parametrize("mode", ["train", "test"])
@pytest.mark.parametrize(("scale", "bias"), [(False, False), (False, True), (True, False)])
def test_without_scale_or_bias(backend, scale, bias, mode):
    backend.check(alone(4, (12, 3, 3), scale=scale, bias=bias)[0], mode=mode)


@pytest.mark.parametrize("frozen", ["probe", "scale", "shift"])
def test_frozen_parts(backend, frozen):
    net, _ = alone(4, (12, 3, 3))
    next(param for param in net.params if param.name.startswith(frozen)).trainable = False
    backend.check(net, mode="train")


@pytest.mark.parametrize("mode", ["gradient", "train"])
@pytest.mark.parametrize("learnt", [True, False], ids=["scaled", "bare"])
@pytest.mark.parametrize("name", ["vectors", "odd", "aligned"])
def test_a_frozen_norm_keeps_to_its_stored_statistics(backend, name, learnt, mode):
    net, y = alone(*SHAPES[name], frozen=True, scale=learnt, bias=learnt)
    backend.check(net, mode=mode, outputs=(y,))


def test_frozen_norms_among_other_ops(backend):
    net = Builder(6, real=True)
    x = net.neuron(conv_norm(net, net.pixels((3, 8, 8)), 16, frozen=True), "silu")
    x = smooth(net, net.sum(x, conv_norm(net, smooth(net, conv_norm(net, x, 16)), 16, frozen=True)))
    net.classifier(net.pool(x, "average", 4, 4))
    backend.check(net, mode="train", minibatch=4)


def test_statistics_move_where_nothing_below_or_in_it_learns(backend):
    net = Builder(7, real=True)
    net.classifier(net.batch_norm(net.image((8, 3, 3)), scale=False, bias=False))
    backend.check(net, mode="train", minibatch=4)


def test_two_norms_may_share_a_scale_and_a_bias(backend):
    net = Builder(4, real=True)
    first = net.batch_norm(net.probe(net.image((8, 3, 3))))
    second = conv_norm(net, smooth(net, first), 8, scale=False, bias=False)
    net.nodes[second].op.scale, net.nodes[second].op.bias = (
        net.nodes[first].op.scale,
        net.nodes[first].op.bias,
    )
    net.classifier(second)
    backend.check(net)


@pytest.mark.parametrize(("cases", "minibatch"), [(11, 4), (3, 20), (9, 8)])
def test_short_last_minibatch(backend, cases, minibatch):
    backend.check(alone(cases, (16, 3, 3))[0], mode="train", minibatch=minibatch)


def test_single_value_gives_the_bias(backend):
    net, y = alone(1, (8, 1, 1), epsilon=0.25)
    backend.check(net, mode="train", outputs=(y,))


def test_constant_channel_stays_finite_with_a_tiny_epsilon(backend):
    net = Builder(5, real=True)
    y = net.batch_norm(net.input(np.full((5, 8, 3, 3), 0.75)), epsilon=1e-12)
    net.square_cost(y)
    backend.check(net, mode="train", outputs=(y,))


def test_mean_far_from_zero_costs_no_accuracy(backend):
    net = Builder(6, real=True)
    y = net.batch_norm(net.input(to_bf16(200 + 2 * net.rng.normal(size=(6, 8, 9, 9)))))
    net.square_cost(y)
    backend.check(net, mode="train", outputs=(y,))


@pytest.mark.parametrize("mode", ["gradient", "train", "test"])
@pytest.mark.parametrize("build", [pooled_blocks, residual_blocks, dense_layers])
def test_among_other_ops(backend, build, mode):
    backend.check(build(6), mode=mode)


@pytest.mark.parametrize("residual", [False, True])
def test_before_a_relu(backend, residual):
    """Each channel takes a few values, and its bias keeps them all clear of the kink."""
    net = Builder(6)
    x = net.probe(net.image((16, 4, 4)))
    y = net.batch_norm(x, scale=False)
    net.params[net.nodes[y].op.bias].weights[:] = 0.6
    net.exact_classifier(net.relu(net.sum(y, x) if residual else y))
    backend.check(net, mode="train")


def test_test_pass_follows_training(backend):
    """Whatever a backend derives from the weights and statistics for testing must not go stale."""
    net = residual_blocks(6)
    session, test = backend.open(net, 6), Pass(mode="test", minibatch=6)
    session.run(test)
    for i, weights in session.run(replace(test, mode="train")).weights.items():
        net.params[i].weights = weights
    backend.verify(session, test)


def test_only_training_moves_the_statistics(backend):
    net = pooled_blocks(4)
    session = backend.open(net, 4)
    for mode in "gradient", "test":
        session.run(Pass(mode=mode, minibatch=4))
    session.engine.profile(session.batch, session.goal(Pass(mode="train", minibatch=4)))
    for i, weights in session.read("weights").items():
        assert_array_equal(weights, net.params[i].weights, net.params[i].name)


def test_runs_repeat_to_the_bit(backend):
    net, job = residual_blocks(9), Pass(mode="train", minibatch=5)
    first, second = (backend.open(net, 5).run(job).weights for _ in range(2))
    for i, weights in first.items():
        assert_array_equal(weights, second[i])


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads(threads):
    cpu = Backend(-1, "plain", "fp32")
    cpu.verify(cpu.open(residual_blocks(13), 8, threads=threads, debug=True), Pass(mode="train", minibatch=8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variance": 0}, "cannot serve two purposes"),
        ({"mean": 2}, "cannot be trainable"),
        ({"bias": 3}, "is 1x5x1x1, not 1x4x1x1"),
        ({"scale": 9}, "no parameter 9"),
        ({"epsilon": 0}, "epsilon must be above 0"),
        ({"keep": 1.5}, "must be from 0 to 1"),
        ({}, "cannot share the running statistic 'p0' with layer 'first'"),
    ],
)
def test_graph_refuses(change, message):
    graph = native.load().Graph()
    for i, (channels, trainable) in enumerate([(4, False), (4, False), (4, True), (5, True)]):
        graph.param(f"p{i}", channels=channels, trainable=trainable)
    x = graph.add("input", "data", [], (4, 2, 2), source=0, element="float32", stored=(4, 2, 2))
    options = {"mean": 0, "variance": 1, "epsilon": 1e-5, "keep": 0.9}
    graph.add("batch_norm", "first", [x], (4, 2, 2), **options)
    with pytest.raises(ValueError, match=f"layer 'second': .*{message}"):
        graph.add("batch_norm", "second", [x], (4, 2, 2), **options | change)


@pytest.mark.parametrize(("size", "stride", "start"), [(3, 2, -1), (2, 2, 0)])
def test_max_pooling_after_a_norm_with_scales_of_both_signs(backend, size, stride, start):
    """Each image has every value once, so there are no ties."""
    net = Builder(5)
    values = net.rng.permuted(np.tile(np.arange(48.0), (5, 11, 1)), axis=2).reshape(5, 11, 6, 8)
    x = net.batch_norm(net.probe(net.input(values - 24)))
    net.params[net.nodes[x].op.scale].weights *= net.signs((1, 11, 1, 1), 1).astype(np.float32)
    net.real = True
    y = net.pool(x, "max", size, stride, start, outputs=(3, 4))
    net.classifier(net.neuron(y, "silu"))
    backend.check(net, mode="train", outputs=(y,))
