"""The oracle is checked too: its gradients against its values, and its tolerances against planted faults."""

import numpy as np
import pytest

from oracle import compare, ops, rounding
from oracle.builder import Builder
from oracle.draws import Draws
from oracle.graph import Pass, run
from oracle.stacks import stack


def net_of_every_op():
    net = Builder(2, real=True)
    x = net.bias(net.conv(net.probe(net.image((4, 7, 6))), 6, (3, 2), 1, (2, 1), groups=2))
    x = net.conv(net.pool(x, "max", 2, 1), 4, 3, 1, local=True)
    x = net.sum(
        *(net.neuron(x, name, 1.5, 0.5) for name in ops.FUNCTIONS if name not in ("sqrt", "lab", "log"))
    )
    positive = net.neuron(net.neuron(x, "square"), "linear", 1, 0.1)
    x = net.add(ops.Maximum(), net.neuron(positive, "sqrt"), net.neuron(positive, "lab", 0.5))
    x = net.concat(net.slice(x, 1, 3), net.slice(net.neuron(positive, "log", 0.5), 2, 1))
    x = net.sum(
        net.pool(x, "maxabs", 3, 1, -1, net.shape(x)[1:]),
        net.pool(x, "sum", 2, 1, 0, net.shape(x)[1:]),
        coefficients=[0.5, 0.125],
    )
    x = net.add(ops.Norm("channels", 2, 0.1, 0.75), net.dropout(x, 0.25))
    x = net.add(ops.Norm("pixels", 2, 0.1, 0.75), x, net.add(ops.Norm("channel_blocks", 3, 0.1, 0.5, 2), x))
    x = net.group_norm(net.scale(net.shuffle(net.conv(x, 4, 2, 1, dilation=2), 2)), 2)
    x = net.gate(net.group_norm(x, 1, per_pixel=True), net.gate(x, net.fc(x, 4)))
    x = net.pool(net.batch_norm(x), "average", 3, 2, -1)
    x = net.add(ops.Remap(*(net.rng.normal(size=(2, n)) for n in net.shape(x))), x)
    net.square_cost(x, 0.25)
    targets = net.input(net.rng.random((2, *net.shape(x))))
    net.add(ops.CrossEntropyCost(0.5), targets, net.add(ops.Softmax(), x))
    net.add(ops.BinaryCost(0.5, 3), targets, net.neuron(x, "logistic"))
    x = net.add(ops.Reshape((8, 1, 1)), x)
    net.logistic_cost(x, smoothing=0.25)
    net.classifier(x, coefficient=2.0)
    return net


def test_gradients_match_central_differences():
    net, job = net_of_every_op(), Pass(minibatch=2)
    gradients = run(net, job).gradients

    def objective(param, weights):
        param.weights = weights
        return sum(net.nodes[i].op.coefficient * values[0] for i, values in run(net, job).costs.items())

    for i in gradients:
        param = net.params[i]
        weights, step = param.weights, 1e-6 * net.rng.normal(size=param.weights.shape)
        fall = (objective(param, weights - step) - objective(param, weights + step)) / 2
        param.weights = weights
        assert fall == pytest.approx(np.sum(gradients[i] * step), rel=1e-5, abs=0), param.name


@pytest.mark.parametrize("count", [1, 2, 5, 16, 17, 1000])
def test_shuffle_is_a_permutation(count):
    assert sorted(Draws(1, 2, 3, 4).permutation(count)) == list(range(count))


def test_tolerance_admits_bf16_but_not_a_wrong_edge(monkeypatch):
    net = stack("3x12x12 conv:16:5 max:3:2 relu conv:16:5 relu average:3:2 conv:8:3 relu average:3:2", 3)
    job = Pass(minibatch=3)

    def complaints():
        def store(x, precision):
            return rounding.to_bf16(x) if precision == "bf16" else x

        with monkeypatch.context() as patch:
            if wrong_edge:
                patch.setattr(ops.Pool, "_counts", lambda self, x: np.maximum(counts(self, x), 5))
            actual = run(net, job, precision="bf16", store=store, tie_break=compare.TIE_BREAKS[5])
        return compare.complaints(net, job, "bf16", actual)

    counts, wrong_edge = ops.Pool._counts, False
    assert not complaints()
    wrong_edge = True  # only the corner window, of 4 pixels, divides by 5
    assert any("gradients of conv1" in complaint for complaint in complaints())
