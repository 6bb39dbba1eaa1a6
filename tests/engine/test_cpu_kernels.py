"""The CPU's own ways: Winograd's method, fused chains, packed weights, and threads that share one case."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oracle import ops
from oracle.backends import Backend
from oracle.builder import Builder
from oracle.graph import Pass

CPU = Backend(-1, "plain", "fp32")

# Each takes an image, filters, a size, padding, a stride and groups.
WINOGRAD = {
    "even": ((16, 8, 8), 16, 3, 1),
    "odd": ((19, 7, 9), 21, 3, 1),
    "unpadded": ((16, 14, 13), 40, 3, 0),
    "padded twice": ((33, 12, 11), 16, 3, 2),
    "padded unevenly": ((16, 12, 12), 16, 3, (0, 2)),
    "several blocks of tiles": ((16, 22, 20), 17, 3, 1),
    "several squares of weights": ((130, 4, 4), 140, 3, 1),
    "large weights": ((136, 4, 4), 200, 3, 1),
}
DIRECT = {
    "pointwise": ((24, 15, 14), 100, 1),
    "pointwise and deep": ((700, 3, 3), 50, 1),
    "pointwise with large weights": ((400, 2, 3), 520, 1),
    "strided": ((100, 9, 9), 70, 3, 1, 2),
    "windows in the padding": ((5, 3, 3), 9, 2, 3, 3),
    "groups": ((36, 6, 6), 60, 3, 1, 1, 3),
    "depthwise": ((75, 12, 11), 75, 3, 1, 1, 75),
    "depthwise and strided": ((40, 13, 13), 40, 5, 2, 2, 40),
    "depthwise in chunks": ((9, 11, 11), 9, 9, 4, 1, 9),
}
PRODUCTS = WINOGRAD | DIRECT


def product(net, name):
    image, filters, *window = PRODUCTS[name]
    groups = window.pop() if len(window) == 4 else 1
    return net.conv(net.probe(net.image(image)), filters, *window, groups=groups, terms=20)


def verified(net, threads=1, **job):
    """The plan, once the oracle has agreed."""
    job = Pass(minibatch=net.cases, **job)
    session = CPU.open(net, net.cases, threads=threads, debug=True)
    CPU.verify(session, job, exact=not net.real)
    return session.engine.describe(session.goal(job))


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(("cases", "threads"), [(3, 1), (3, 2), (1, 3)])
def test_products_of_integers_are_exact(name, cases, threads):
    net = Builder(cases)
    y = product(net, name)
    net.square_cost(y)
    assert verified(net, threads, outputs=(y,)).count("Winograd") == 3 * (name in WINOGRAD)


@pytest.mark.parametrize("name", WINOGRAD)
def test_winograd_is_as_accurate_as_the_oracle_asks(name):
    net = Builder(2, real=True)
    y = product(net, name)
    net.square_cost(y)
    verified(net, outputs=(y,))


@pytest.mark.parametrize(
    "name", ["odd", "large weights", "pointwise and deep", "groups", "depthwise", "windows in the padding"]
)
@pytest.mark.parametrize("neuron", [("relu",), ("brelu", 0.5), ("silu",)], ids=str)
def test_a_test_finishes_a_product_in_its_own_kernel(name, neuron):
    trial, net = Builder(1), Builder(2, real=True)
    shortcut = net.image(trial.shape(product(trial, name)))
    y = net.dropout(net.scale(net.batch_norm(net.bias(product(net, name)))), 0.25)
    y = net.neuron(net.sum(shortcut, net.neuron(y, "linear", 2, -0.5)), *neuron)
    plan = verified(net, threads=4, mode="test", costs=False, outputs=(y,))
    assert not any(f": {op}" in plan for op in ("batch_norm", "scale", "sum", "neuron")), plan


@pytest.mark.parametrize("neuron", ["relu", "silu", "logistic", "hardswish"])
@pytest.mark.parametrize("form", ["plain", "residual", "forked", "frozen", "dropped"])
def test_a_norm_and_its_neuron_share_their_kernels(neuron, form):
    net = Builder(3, real=True)
    x = net.probe(net.image((21, 9, 9)))
    y = z = net.batch_norm(x, frozen=form == "frozen")
    y = net.neuron(net.sum(y, x) if form == "residual" else y, neuron)
    y = net.dropout(y, 0.25) if form == "dropped" else net.gate(y, z) if form == "forked" else y
    net.classifier(y)
    plan = verified(net, threads=2, mode="train")
    assert form not in ("plain", "frozen") or ": neuron" not in plan, plan


@pytest.mark.parametrize("name", ["even", "pointwise", "depthwise"])
def test_a_fused_relu_lets_nan_through(name):
    net = Builder(1)
    y = net.relu(product(net, name))
    net.data[0][0, 0] = np.nan
    job = Pass(mode="test", minibatch=1, costs=False, outputs=(y,))
    assert np.isnan(CPU.open(net, 1).run(job).outputs[y].ravel()[0])


def small_resnet(cases):
    net = Builder(cases, real=True)
    x = net.relu(net.batch_norm(net.conv(net.image((3, 32, 32)), 32, 3, 1)))
    x = net.relu(net.sum(net.batch_norm(net.conv(x, 32, 3, 1)), x))
    x = net.neuron(net.conv(net.conv(x, 32, 3, 1, 2, groups=32), 160, 1), "silu")
    x = net.conv(net.pool(x, "average", 4, 4), 200, 3, 1)
    net.classifier(x)
    return net, Pass(mode="test", minibatch=cases, costs=False, outputs=(x,))


def test_a_prediction_has_the_same_bits_for_any_minibatch_and_threads():
    net, job = small_resnet(5)
    (expected,) = CPU.open(net, 5, threads=1).run(job).outputs.values()
    for minibatch, threads in (1, 1), (1, 2), (2, 7), (5, 2), (64, 3):
        session = CPU.open(net, minibatch, threads=threads, debug=True)
        assert_array_equal(*session.run(job).outputs.values(), expected)
        first = session.engine.upload([matrix[:1] for matrix in net.data])
        assert_array_equal(*session.run(job, first).outputs.values(), expected[:1])


def test_threads_share_out_a_single_case():
    net, job = small_resnet(1)
    session = CPU.open(net, 1, threads=2)
    session.run(job)
    lines = session.engine.describe(session.goal(job)).splitlines()
    heading = lines[next(i for i, line in enumerate(lines) if "Winograd" in line) - 1]
    assert heading == "in 2 tasks:"


def test_prepared_weights_never_go_stale():
    net, job = small_resnet(2)
    session = CPU.open(net, 2, threads=1)
    convs = [node.op.param for node in net.nodes if isinstance(node.op, ops.Conv)]

    def check():
        for number, weights in session.read("weights").items():
            net.params[number].weights = weights
        (expected,) = CPU.open(net, 2, threads=1).run(job).outputs.values()
        for _ in range(2):
            assert_array_equal(*session.run(job).outputs.values(), expected)

    check()
    session.engine.write(convs[1], "weights", 2 * net.params[convs[1]].weights)
    check()
    for other in Pass(mode="train", minibatch=2), Pass(minibatch=2), Pass(mode="test", minibatch=2):
        session.run(other)
        check()


@pytest.mark.parametrize("cases", [1, 4, 5])
def test_a_large_fc_layer_on_few_cases(cases):
    net = Builder(cases)
    y = net.fc(net.probe(net.image((37, 3, 5))), 365, terms=20)
    net.square_cost(y)
    assert "BLAS" in verified(net, threads=2, outputs=(y,))


@pytest.mark.parametrize("image", [(5, 3, 3), (45, 1, 1)])
def test_the_gradient_of_an_fc_layer_meets_each_channels_own_scale(image):
    net = Builder(2)
    net.square_cost(net.fc(net.neuron(net.probe(net.image(image)), "linear", 2, 1), 7))
    net.square_cost(net.fc(net.scale(net.probe(net.image(image)), trainable=False), 7))
    verified(net)
