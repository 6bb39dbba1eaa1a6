"""From cfg text to numbers: every layer against the reference, forward and backward."""

import numpy as np
import pytest
from layer_cases import ALL, FEATURES, NAMED
from nets import CLASSIFIER, CPU, build, outputs, random_data, random_state, sections
from reference_layers import forward

from cudaconvnet.gradient_check import compare_gradients
from cudaconvnet.layers import LAYER_TYPES, Cost
from cudaconvnet.layers.elementwise import FUNCTIONS
from cudaconvnet.model import Model

pytestmark = pytest.mark.filterwarnings("error::cudaconvnet.errors.ConvnetWarning")
CASES = 5


class Case:
    def __init__(self, text):
        self.net = build(text, FEATURES, 1)
        self.state, self.data = random_state(self.net), random_data(self.net, CASES)
        self.sections = sections(f"data data dataIdx=0\n{text}")

    def reference(self, state):
        sparse = {layer.name: getattr(layer, "connections", None) for layer in self.net.layers}
        return forward(self.sections, state, self.data, {name: c for name, c in sparse.items() if c})

    def objective(self, key, change):
        values = self.reference(self.state | {key: self.state[key] + change})
        return sum(cost.coefficient * values[cost.name][:, 0].sum() for cost in self.net.costs)


def test_the_cases_cover_every_type_and_neuron():
    layers = [layer for name in NAMED for layer in build(ALL[name], FEATURES, 1).layers]
    assert {layer.type for layer in layers} == set(LAYER_TYPES)
    assert {layer.activation.function for layer in layers if layer.type == "neuron"} == set(FUNCTIONS)


@pytest.mark.parametrize("name", ALL)
def test_agrees_with_the_reference(name, fp32_device):
    case = Case(ALL[name])
    model = Model(case.net, case.state, fp32_device, minibatch=CASES, threads=1)
    batch, expected = model.upload(case.data), case.reference(case.state)
    names = [layer.name for layer in case.net.layers if not isinstance(layer, Cost)]
    for layer, values in model.outputs(batch, names).items():
        # A few dozen float32 roundings of the tensor's largest value; CIELAB's differences lose more.
        tolerance = (5e-5 if "rgb2lab" in ALL[name] else 5e-6) * np.abs(expected[layer]).max()
        np.testing.assert_allclose(values, expected[layer], rtol=0, atol=tolerance, err_msg=layer)
    model.submit_test(batch)
    for cost, sums in model.finish().sums.items():
        np.testing.assert_allclose(sums, expected[cost].sum(axis=0), rtol=1e-5, err_msg=cost)

    if "dropout" in ALL[name]:
        return  # The reference has no masks. The engine's own differences cover these below.
    random, step = np.random.default_rng(1), 1e-7
    for key, gradient in model.gradients(batch)[1].items():
        direction = random.normal(size=gradient.shape)
        slope = (case.objective(key, -step * direction) - case.objective(key, step * direction)) / (2 * step)
        # The last term is the rounding of float64 differences.
        assert abs((gradient * direction).sum() - slope) <= 1e-4 * np.linalg.norm(gradient) + 1e-7, key


@pytest.mark.parametrize("name", NAMED)
def test_passes_the_gradient_check(name, monkeypatch):
    monkeypatch.setattr("cudaconvnet.gradient_check.MOST_PROBES", 8)
    case = Case(ALL[name])
    errors = {c.key: c.error for c in compare_gradients(case.net, case.state, case.data, CPU, CASES)}
    assert errors.keys() == case.net.learnt_shapes().keys()
    assert max(errors.values()) < 0.02, errors


def test_rectangles_are_the_transpose_of_their_transpose():
    text = """
        c conv inputs=data filters=2 filterSize={} padding={} stride={} initW=0.3
        p pool inputs=c pool=avg sizeX={} stride=2
        n cnorm inputs=p size=3 | scale=1 pow=0.5
        b blur inputs=n filterSize=3 stdev=1
        y resize inputs=b scale=0.7"""
    wide = build(text.format("2x3", "0x1", "1x2", "3x2"), (3, 9, 14))
    tall = build(text.format("3x2", "1x0", "2x1", "2x3"), (3, 14, 9))
    assert (wide["y"].shape, tall["y"].shape) == ((2, 5, 5), (2, 5, 5))
    assert (wide["c"].shape, tall["c"].shape) == ((2, 8, 8), (2, 8, 8))

    def turned(values, *shape):
        return values.reshape(shape).swapaxes(1, 2).reshape(values.shape)

    state, images = random_state(wide), random_data(wide, 2)[0]
    other = state | {"c/weights/0": turned(state["c/weights/0"], 3, 2, 3, 2)}
    expected = turned(outputs(wide, state, [images], "y")["y"], -1, 5, 5)
    actual = outputs(tall, other, [turned(images, -1, 9, 14)], "y")["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_classes_that_tie_share_the_credit():
    model = Model(build("scores neuron inputs=data neuron=ident" + CLASSIFIER, 4, 1), {}, CPU)
    model.submit_test(model.upload([np.array([[1, 1, 1, 0], [0, 2, 2, 0]]), np.array([[2.9], [0]])]))
    assert model.finish().sums["logprob"][1] == pytest.approx(2 / 3 + 1)


@pytest.mark.parametrize(
    ("lines", "source"),
    [
        ("a fc inputs=data outputs=4 neuron=relu", "a_neuron"),
        ("a fc inputs=data outputs=4 neuron=abs", "a"),
        ("a pool inputs=data channels=1 pool=max sizeX=1 stride=1 neuron=relu", "a"),
        ("a fc inputs=data outputs=4 neuron=ident\nb blur inputs=a channels=1 filterSize=3 stdev=1", "b"),
        ("a fc inputs=data outputs=4\nb nailbed inputs=a channels=1 stride=2", "a"),
        ("a fc inputs=data outputs=4\nb neuron inputs=a neuron=relu\nc softmax inputs=a", "a"),
        ("a fc inputs=data outputs=4\nb fc inputs=data outputs=4\nc eltsum inputs=a,b", "a"),
        ("a fc inputs=data outputs=4\nb fc inputs=data outputs=4\nc eltsum inputs=b,a", "c"),
    ],
)
def test_features_are_what_the_original_left_in_the_buffer(lines, source):
    net = build(lines, 4)
    model = Model(net, random_state(net), CPU)
    batch = model.upload(random_data(net, 6))
    assert net.feature_layer("a") == source
    np.testing.assert_array_equal(model.features(batch, "a"), model.outputs(batch, [source])[source])
