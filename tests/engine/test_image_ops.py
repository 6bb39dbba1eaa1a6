"""The ops without weights, one at a time, between a probe and a classifier that add no rounding."""

import numpy as np
import pytest

from oracle import ops
from oracle.builder import Builder
from oracle.graph import Pass
from oracle.rounding import to_bf16


def named(**table):
    return pytest.mark.parametrize("case", table.values(), ids=table.keys())


def check(backend, net, y, **options):
    net.exact_classifier(y)
    backend.check(net, outputs=(y,), **options)


def tie_free(net, shape):
    """No two pixels of a channel are equal. Most are negative, so padding with zeros would show."""
    pixels = np.broadcast_to(np.arange(shape[1] * shape[2]), (net.cases, shape[0], shape[1] * shape[2]))
    values = net.rng.permuted(pixels, axis=2) - pixels.shape[2] * 3 // 4
    return net.input(values.reshape(net.cases, *shape))


# Image, size, stride, start and, where they do not just cover the image, the outputs.
POOLS = named(
    classic=((32, 16, 16), 3, 2),
    halving=((20, 8, 8), 2, 2),
    odd_image=((5, 7, 9), 3, 2),
    halving_odd_image=((8, 7, 5), 2, 2),
    one_channel=((1, 6, 6), 3, 2),
    stride_1=((24, 5, 5), 3, 1),
    one_pixel_windows=((3, 4, 4), 1, 1),
    whole_image=((64, 6, 6), 6, 6),
    large_window=((33, 11, 11), 5, 3),
    starts_outside=((8, 8, 8), 3, 2, -1),
    starts_inside=((8, 9, 9), 3, 2, 2),
    stops_early=((8, 10, 10), 3, 2, 0, (3, 2)),
    skips_pixels=((8, 11, 11), 2, 3),
    rectangular_window=((8, 8, 9), (2, 4), (1, 3)),
)


@POOLS
def test_max_pool(backend, case):
    net = Builder(3)
    check(backend, net, net.pool(net.probe(tie_free(net, case[0])), "max", *case[1:]), exact=True)


@POOLS
def test_average_pool(backend, case):
    net = Builder(3)
    check(backend, net, net.pool(net.probe(net.image(case[0])), "average", *case[1:]))


@named(classic=((20, 8, 8), 3, 2), starts_outside=((5, 7, 6), 3, 2, -1), large_window=((8, 9, 9), 6, 3))
@pytest.mark.parametrize("pooling", ["maxabs", "sum"])
def test_maxabs_and_sum_pool(backend, case, pooling):
    net = Builder(3)
    x = net.input(net.rng.integers(-3, 4, (3, *case[0])))  # ties of one sign and of both
    check(backend, net, net.pool(net.probe(x), pooling, *case[1:]), exact=True)


def test_max_pool_ties(backend):
    net = Builder(3)
    check(backend, net, net.pool(net.probe(net.image((8, 9, 9))), "max", 3, 2), exact=True)


@named(
    logistic=("logistic",),
    relu=("relu",),
    brelu=("brelu", 2),
    brelu_at_a_limit_that_rounds_down=("brelu", 1.3),
    softrelu=("softrelu",),
    abs=("abs",),
    square=("square",),
    sqrt=("sqrt",),
    tanh=("tanh", 1.7159, 0.6667),
    negative_tanh=("tanh", -1, 0.5),
    linear=("linear", -1.5, 0.25),
    lab=("lab", -0.138),
    gelu=("gelu",),
    silu=("silu",),
    hardswish=("hardswish",),
    hardsigmoid=("hardsigmoid",),
    leakyrelu=("leakyrelu", 0.25),
    leakyrelu_that_rises=("leakyrelu", -0.5),
    log=("log", 0.5),
    drelu=("drelu", 1.5),
)
@pytest.mark.parametrize("after_conv", [False, True], ids=["alone", "after_conv"])
def test_neuron(backend, case, after_conv):
    net = Builder(3)
    positive = case[0] in ("sqrt", "lab", "log")
    if after_conv:
        x = net.conv(net.probe(net.image((8, 5, 6))), 20, 3, 1, terms=10, factor=0.25)
        x = net.bias(x, 0.125 - net.values[x].min(axis=(0, 2, 3))) if positive else net.bias(x)
        net.exact_classifier(net.neuron(x, *case))
        backend.check(net)
    else:
        values = net.rng.integers(-48, 49, (3, 5, 6, 7)) / 8  # meets every kink exactly
        x = net.input(to_bf16(2**values / 16) if positive else values)
        check(backend, net, net.neuron(net.probe(x), *case))


@pytest.mark.parametrize("function", ["gelu", "silu"])
def test_smooth_neurons_hold_their_tails(backend, function):
    """The oracle's tolerance follows a tensor's largest values. Here each is held to its own size."""
    net = Builder(1)
    x = np.arange(-160, 160).reshape(1, 8, 5, 8) / 16
    y = net.neuron(net.probe(net.input(x)), function)
    total = net.conv(y, 1, (5, 8))
    net.params[-1].weights[:] = 1
    # So little of the total reaches the cost that its gradient is a constant.
    net.add(ops.CrossEntropyCost(), net.labels([1]), net.neuron(total, "linear", 2.0**-40, 1))
    session = backend.open(net, 1)
    session.engine.set_loss_scale(2.0**50)  # with which fp16 holds that gradient's tails too
    actual = session.run(Pass(minibatch=1, outputs=(y,)))
    value, slope = ops.FUNCTIONS[function]
    # A gradient is stored to 2^-8 in bf16, and more finely in fp16. Approximations may add a tenth of that.
    close = (
        {"rtol": 1.1 * 2**-8, "atol": 1e-6} if backend.precision != "fp32" else {"rtol": 4e-6, "atol": 1e-7}
    )
    np.testing.assert_allclose(actual.outputs[y].ravel(), value(x, 0, 0).ravel(), **close)
    np.testing.assert_allclose(
        actual.gradients[0].ravel() * 2**40, slope(x, None, 0, 0).ravel(), rtol=close["rtol"], atol=1e-6
    )


def test_neurons_stay_finite_far_from_zero(backend):
    net = Builder(1)
    x = net.probe(net.input(np.reshape([-256.0, -100, -30, 0, 30, 100, 256, 1], (1, 8, 1, 1))))
    ys = (net.neuron(x, "logistic"), net.neuron(x, "softrelu"), net.neuron(x, "tanh", 1, 1))
    ys += (net.neuron(x, "gelu"), net.neuron(x, "silu"), net.neuron(x, "drelu", 0.5))
    for y in ys:
        net.square_cost(y)
    with np.errstate(over="ignore"):
        backend.check(net, outputs=ys)


@named(
    image=((5, 6, 7), 0.5), wide_image=((32, 4, 4), 0.25), vector=((130, 1, 1), 0.75), all=((8, 2, 2), 1.0)
)
@pytest.mark.parametrize("mode", ["gradient", "test"])
def test_dropout(backend, case, mode):
    net = Builder(7)
    y = net.dropout(net.probe(net.image(case[0])), case[1])
    check(backend, net, y, exact=True, mode=mode, minibatch=4, seed=2**63 + 5, first_step=2**33)


def test_dropout_hides_an_infinite_slope(backend):
    net = Builder(3)
    values = 4 * np.ones((3, 8, 2, 2))
    y = net.dropout(net.neuron(net.probe(net.input(values)), "sqrt"), 0.5)
    net.data[0][net.values[y].reshape(3, -1) == 0] = 0
    check(backend, net, y, exact=True)


# Image, neighbours, size, scale, power, offset. The scales are large, so that the neighbours matter.
@named(
    classic_pixels=((32, 8, 8), "pixels", 3, 0.1, 0.75),
    even_pixels=((5, 7, 9), "pixels", 4, 0.1, 0.75),
    all_pixels=((3, 5, 5), "pixels", 5, 0.2, 0.5),
    one_pixel=((8, 3, 3), "pixels", 1, 0.5, 1.0),
    classic_channels=((64, 4, 4), "channels", 9, 0.1, 0.75),
    even_channels=((20, 3, 5), "channels", 4, 0.2, 0.6),
    two_channels=((33, 2, 2), "channels", 2, 0.3, 0.75),
    all_channels=((5, 3, 3), "channels", 5, 0.2, 0.75),
    many_channels=((48, 2, 2), "channels", 21, 0.1, 0.75),
    offset=((24, 3, 3), "channels", 5, 0.2, 0.75, 2.0),
    blocks=((32, 3, 3), "channel_blocks", 8, 0.1, 0.75),
    short_last_block=((20, 3, 3), "channel_blocks", 3, 0.3, 0.75),
)
def test_norm(backend, case):
    net = Builder(4, real=True)
    check(backend, net, net.add(ops.Norm(*case[1:]), net.probe(net.image(case[0]))))


@named(pixels=("pixels", 4), channels=("channels", 4))
def test_norm_by_another_tensor(backend, case):
    net = Builder(3, real=True)
    x, u = (net.probe(net.image((9, 5, 6))) for _ in range(2))
    check(backend, net, net.add(ops.Norm(*case, 0.2, 0.75), x, u))


@named(
    colours=((3, 5, 5), (3, None, None)),
    more_channels=((5, 4, 4), (20, None, None)),
    same_size=((8, 6, 7), (None, 6, 7)),
    shrinking=((20, 9, 8), (None, 4, 3)),
    all_axes=((5, 4, 6), (9, 7, 2)),
)
def test_remap(backend, case):
    net = Builder(3)
    maps = [
        np.eye(n) if m is None else net.signs((m, n), min(2 / n, 0.7)) for n, m in zip(*case, strict=True)
    ]
    check(backend, net, net.add(ops.Remap(*maps), net.probe(net.image(case[0]))), exact=True)


@named(
    to_vector=((5, 3, 4), (60, 1, 1)),
    to_image=((60, 1, 1), (3, 5, 4)),
    other_channels=((8, 6, 6), (32, 3, 3)),
    same_channels=((8, 2, 6), (8, 4, 3)),
)
def test_reshape(backend, case):
    net = Builder(3)
    check(backend, net, net.add(ops.Reshape(case[1]), net.probe(net.image(case[0]))), exact=True)


@named(
    whole_planes=([16, 8, 24], (3, 4)),
    ragged=([3, 10, 1, 7], (2, 3)),
    vectors=([130, 5], (1, 1)),
    one_input=([5], (2, 2)),
)
def test_concat(backend, case):
    net = Builder(3)
    xs = [net.probe(net.image((channels, *case[1]))) for channels in case[0]]
    check(backend, net, net.concat(*xs), exact=True)


def test_concat_of_one_input_twice(backend):
    net = Builder(3)
    x, other = (net.conv(net.probe(net.image((8, 3, 3))), 12, 1, terms=3) for _ in range(2))
    check(backend, net, net.concat(x, net.relu(other), x), exact=True)


# Image, first channel, channels.
@named(
    whole_planes=((32, 3, 4), 8, 16),
    part_of_a_plane=((32, 3, 4), 8, 3),
    ragged=((21, 2, 3), 5, 14),
    end_of_a_vector=((130, 1, 1), 127, 3),
)
def test_slice(backend, case):
    net = Builder(3)
    check(backend, net, net.slice(net.probe(net.image(case[0])), *case[1:]), exact=True)


@named(one=([0], [-2.0]), three=([0, 1, 2], [1.0, -0.5, 3.0]), one_twice=([0, 1, 0], [1.0, -1.0, 2.0]))
def test_sum(backend, case):
    net = Builder(3)
    xs = [net.probe(net.image((5, 3, 4))) for _ in set(case[0])]
    check(backend, net, net.sum(*(xs[i] for i in case[0]), coefficients=case[1]), exact=True)


@named(two=[0, 1], three=[0, 1, 2], one_twice=[0, 1, 0])
def test_maximum_with_ties(backend, case):
    net = Builder(3)
    xs = [net.probe(net.image((20, 3, 4))) for _ in set(case)]
    check(backend, net, net.add(ops.Maximum(), *(xs[i] for i in case)), exact=True)


@named(vector=(10, 1, 1), image=(5, 3, 4), one_element=(1, 1, 1), long=(1000, 1, 1))
def test_softmax_before_another_layer(backend, case):
    net = Builder(3, real=True)
    y = net.add(ops.Softmax(), net.probe(net.image(case)))
    net.square_cost(net.sum(y, net.image(case)))
    backend.check(net, outputs=(y,))


@named(classic=(10, 130), two_classes=(2, 3), one_class=(1, 3), odd=(33, 20), labels_beyond_bf16=(1000, 20))
def test_logistic_cost_with_tied_maxima(backend, case):
    classes, cases = case
    net = Builder(cases)
    logits = net.input(net.rng.integers(-2, 3, (cases, classes, 1, 1)) + 200.0)  # would overflow a plain exp
    labels = net.rng.integers(classes, size=cases) + 0.75 * (np.arange(cases) % 2)
    cost = net.logistic_cost(net.probe(logits), labels, coefficient=-0.5)
    backend.check(net, outputs=(net.nodes[cost].inputs[1],))


def test_softmax_with_two_consumers(backend):
    net = Builder(5, real=True)
    cost = net.logistic_cost(net.probe(net.image((10, 1, 1))))
    net.square_cost(net.nodes[cost].inputs[1], 2.0)
    backend.check(net)


@pytest.mark.parametrize("label", [-1, 10, 1e20, np.nan])
def test_label_out_of_range_gives_nan_and_no_gradient(backend, label):
    net = Builder(3, real=True)
    net.logistic_cost(net.probe(net.image((10, 1, 1))), [3, label, 9])
    backend.check(net)


@named(vector=(7, 1, 1), image=(20, 5, 6))
def test_square_cost(backend, case):
    net = Builder(20)
    net.square_cost(net.probe(net.image(case)), 1.5)
    backend.check(net, exact=True)


def test_regression_targets_keep_their_bits(backend):
    net = Builder(3)
    targets = net.rng.uniform(1000, 1001, (3, 4, 1, 1)).astype(np.float32)
    y = net.bias(net.fc(net.image((8, 2, 2)), 4), np.full(4, 1000.5))
    cost = net.square_cost(net.sum(y, net.input(targets), coefficients=[1.0, -1.0]))
    actual = backend.open(net, 3).run(Pass(minibatch=3))
    # float32 holds these targets to 6e-5. bf16 would hold them to 2.
    assert actual.costs[cost] == pytest.approx([net.values[cost].sum()], rel=1e-4)
