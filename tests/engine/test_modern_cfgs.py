"""What the keys and layer types of today's nets mean, against plain loops and, if it is there, PyTorch."""

import itertools
import math
import re
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cudaconvnet.engine.lowering import lower
from cudaconvnet.engine.model import Model
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.runs.classic_layers import beyond_the_original
from cudaconvnet.support.errors import ConvnetError, ConvnetWarning
from layer_cases import ALL, FEATURES
from nets import CPU, build, outputs, random_data, random_state, train

pytestmark = pytest.mark.filterwarnings("error::cudaconvnet.support.errors.ConvnetWarning")


def run(text, shape, cases=2):
    """The input, the output of `y`, and the state."""
    net = build(text, shape)
    state, data = random_state(net), random_data(net, cases)
    y = outputs(net, state, data, "y")["y"]
    return data[0].reshape(cases, *shape), y.reshape(cases, *net["y"].shape), state


def pooling_case(seed):
    random = Random(seed)
    size = random.randint(1, 5)
    shape = 2, random.randint(size, 9), random.randint(size, 9)
    stride, border, rounds_up = random.randint(1, 4), random.randint(0, size // 2), random.random() < 0.6
    way = random.choice(["max", "avg", "avg countBorder=1", "avg countBorder=1"])
    keys = f"pool={way} sizeX={size} stride={stride} border={border} round={'up' if rounds_up else 'down'}"
    return *run(f"y pool inputs=data {keys}", shape)[:2], way, (size, stride, border), rounds_up


@pytest.mark.parametrize("seed", range(40))
def test_pooling_with_a_border(seed):
    x, y, way, (size, stride, border), rounds_up = pooling_case(seed)

    def starts(side):
        count = 1 + (math.ceil if rounds_up else math.floor)((side + 2 * border - size) / stride)
        return [start for start in range(0, count * stride, stride) if start < side + border]

    filling = 0 if "countBorder" in way else np.nan
    padded = np.pad(x, [(0, 0), (0, 0), (border, border), (border, border)], constant_values=filling)
    take = np.nanmax if way == "max" else np.nanmean
    expected = [
        [take(padded[..., top : top + size, left : left + size], axis=(2, 3)) for left in starts(x.shape[3])]
        for top in starts(x.shape[2])
    ]
    assert_allclose(y, np.transpose(expected, (2, 3, 0, 1)), atol=1e-6)


def test_pooling_agrees_with_pytorch():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    functional = torch.nn.functional
    for x, y, way, window, rounds_up in map(pooling_case, range(100)):
        if way == "max":
            expected = functional.max_pool2d(torch.tensor(x), *window, ceil_mode=rounds_up)
        else:
            expected = functional.avg_pool2d(torch.tensor(x), *window, rounds_up, "countBorder" in way)
        assert_allclose(y, expected.numpy(), atol=1e-6)
    for side, count in itertools.product(range(1, 9), repeat=2):
        x, y, _ = run(f"y adaptivepool inputs=data channels=2 outputsX={count}x3", (2, side, 7))
        assert_allclose(y, functional.adaptive_avg_pool2d(torch.tensor(x), (count, 3)).numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "ops"),
    [
        ("pool pool=avg sizeX=3 stride=2 border=1 countBorder=1 round=down", ["pool", "neuron"]),
        ("pool pool=avg sizeX=3 stride=2 border=1 countBorder=1", ["remap"]),
        ("pool pool=avg sizeX=3 stride=2 border=0 countBorder=1", ["pool"]),
        ("adaptivepool outputsX=2x4", ["pool"]),
        ("adaptivepool outputsX=7", ["pool"]),
        ("adaptivepool outputsX=3", ["remap"]),
        ("adaptivepool outputsX=8", []),
        ("droppath | keep=1", []),
        ("slice", []),
    ],
)
def test_layers_lower_to_the_cheapest_ops(layer, ops):
    kind, _, keys = layer.partition(" ")
    assert [node.op for node in lower(build(f"y {kind} inputs=data {keys}", (2, 8, 8))).nodes[1:]] == ops


@pytest.mark.parametrize(
    ("outputs_x", "windows"),
    [
        (2, [(0, 3), (2, 5)]),
        (3, [(0, 2), (1, 4), (3, 5)]),
        (6, [(0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 5)]),
    ],
)
def test_adaptive_pooling(outputs_x, windows):
    x, y, _ = run(f"y adaptivepool inputs=data outputsX=1x{outputs_x}", (3, 2, 5))
    expected = np.stack([x[..., begin:end].mean(axis=(2, 3)) for begin, end in windows], axis=-1)
    assert_allclose(y[:, :, 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "margins", "sides"),
    [
        ("filterSize=3 stride=2 padding=same", ((0, 1), (1, 1)), (4, 4)),
        ("filterSize=5x1 stride=2 padding=SAME", ((1, 2), (0, 0)), (4, 4)),
        ("filterSize=1 stride=3 padding=same", ((0, 0), (0, 0)), (3, 3)),
        ("filterSize=2 dilation=3 padding=same", ((1, 2), (1, 2)), (8, 7)),
        ("filterSize=3 stride=2 padding=half", ((1, 1), (1, 1)), (4, 4)),
        ("filterSize=1x7 padding=half", ((0, 0), (3, 3)), (8, 7)),
        ("filterSize=3 dilation=2x1 padding=half", ((2, 2), (1, 1)), (8, 7)),
        ("filterSize=3 stride=2 padding=0:1 round=down", ((0, 1), (0, 1)), (4, 3)),
        ("filterSize=3 padding=2:0x1", ((2, 0), (1, 1)), (8, 7)),
    ],
)
def test_padding(keys, margins, sides):
    text = f"y conv inputs=data filters=2 bias=0 init=he {keys}"
    (x, y, state), layer = run(text, (3, 8, 7)), build(text, (3, 8, 7))["y"]
    assert (layer.margins(0), y.shape[2:]) == (margins, sides)
    (down, across), (stride, _) = layer.dilations[0], layer.strides[0]
    padded = np.pad(x, [(0, 0), (0, 0), *margins])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (layer.span(0, 0), layer.span(0, 1)), (2, 3))
    weights = state["y/weights/0"].reshape(3, *layer.sizes[0], 2)
    expected = np.einsum("ncyxij,cijf->nfyx", patches[:, :, ::stride, ::stride, ::down, ::across], weights)
    assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("groups=channels", "groups=6 filters=1"),
        ("groups=channels filters=2", "groups=6 filters=2"),
        ("groups=channels totalFilters=12", "groups=6 filters=2"),
        ("groups=3 totalFilters=12", "groups=3 filters=4"),
    ],
)
def test_short_ways_to_count_filters(short, long):
    first, second = (
        lower(build(f"y conv inputs=data filterSize=3 {keys}", (6, 5, 5))) for keys in (short, long)
    )
    assert first.same_as(second)


def test_norms_scale_and_shift_each_channel():
    for kind, grouped, axes in ("layernorm", (2, 1, 6, 12), 2), ("groupnorm groups=2", (2, 2, 3, 12), (2, 3)):
        x, y, state = run(f"y {kind} inputs=data epsilon=0.5", (6, 3, 4))
        x = x.reshape(grouped)
        unit = (x - x.mean(axis=axes, keepdims=True)) / np.sqrt(x.var(axis=axes, keepdims=True) + 0.5)
        expected = unit.reshape(2, 6, 12) * state["y/weights/0"] + state["y/biases"]
        assert_allclose(y.reshape(2, 6, 12), expected, atol=1e-5)


def test_a_scale_starts_at_initw_and_has_no_biases():
    x, y, state = run("y scale inputs=data initW=0.25", (3, 2, 2))
    assert_allclose(y, x * state["y/weights/0"][..., None], atol=1e-6)
    first = build("y scale inputs=data initW=0.25", (3, 2, 2)).initial_state(0)
    assert first["y/weights/0"].tolist() == [[0.25]] * 3 and "y/biases" not in first


@pytest.mark.parametrize("kind", ["scale bias=1", "layernorm", "groupnorm groups=2"])
@pytest.mark.parametrize("frozen", ["y/weights/0", "y/biases"])
def test_a_rate_of_0_freezes_only_its_own_array(kind, frozen):
    rate = "epsW" if "weights" in frozen else "epsB"
    net = build(f"y {kind} inputs=data | {rate}=0\nc cost.sum2 inputs=y", (4, 2, 2))
    state = random_state(net)
    model = Model(net, state, CPU, minibatch=3)
    train(model, random_data(net, 3))
    assert [key for key in net.learnt_shapes() if np.array_equal(model.state()[key], state[key])] == [frozen]


@pytest.mark.parametrize("inputs", ["data,g", "g,data"])
def test_a_gate_serves_all_pixels(inputs):
    x, y, _ = run(f"g globalpool inputs=data pool=max\ny eltprod inputs={inputs}", (3, 2, 4))
    assert_allclose(y, x * x.max(axis=(2, 3), keepdims=True), atol=1e-6)


def test_slice_and_shuffle():
    x, y, _ = run("a slice inputs=data start=1 end=7\ny shuffle inputs=a groups=2", (8, 1, 2))
    assert_array_equal(y, x[:, [1, 4, 2, 5, 3, 6]])


def test_stochastic_depth_keeps_whole_cases_and_their_mean():
    text = "y droppath inputs=data | keep=0.25\nc cost.sum2 inputs=y"
    x, y, _ = run(text, (3, 2, 2))
    assert_array_equal(x, y)
    model = Model(build(text, (3, 2, 2)), {}, CPU, minibatch=400)
    kept = train(model, [np.ones((400, 12), np.float32)]).sums["c"][0] / (12 * 4**2)
    assert kept == round(kept) and 70 < kept < 130


@pytest.mark.parametrize(
    ("neuron", "expected"),
    [
        ("relu6", [0, 0, 0, 1.5, 3, 6]),
        ("leakyrelu[0.25]", [-1, -0.375, 0, 1.5, 3, 7]),
        ("hardsigmoid", [0, 0.25, 0.5, 0.75, 1, 1]),
    ],
)
def test_neurons(neuron, expected):
    x = np.float32([[-4, -1.5, 0, 1.5, 3, 7]])
    y = outputs(build(f"y neuron inputs=data neuron={neuron}", 6), {}, [x], "y")["y"]
    assert_allclose(y, [expected], atol=1e-6)


def with_pixels(keys):
    """Of a provider that has its own centring."""
    spec = InputSpec(
        shape=Shape(3, 2, 2), element="uint8", mean=np.full((3, 2, 2), 99, np.float32), scale=0.5
    )
    net = build(f"a data dataIdx=0 {keys}\ny neuron inputs=a neuron=ident", (3, 2, 2))
    return net.with_data(DataSpec(inputs={0: spec}))


@pytest.mark.parametrize(
    ("keys", "mean", "deviation"),
    [
        ("mean=10,20,30 deviation=2,4,8", [10, 20, 30], [2, 4, 8]),
        ("mean=128", 128, 1),
        ("deviation=255", 0, 255),
    ],
)
def test_a_given_mean_and_deviation_replace_the_providers(keys, mean, deviation):
    pixels = np.arange(0, 240, 10, dtype=np.uint8).reshape(2, 12)
    y = outputs(with_pixels(keys), {}, [pixels], "y")["y"]
    expected = (pixels.reshape(2, 3, 4) - np.reshape(mean, (-1, 1))) / np.reshape(deviation, (-1, 1))
    assert_allclose(y.reshape(2, 3, 4), expected, rtol=1e-6)


def test_statistics_for_pixels_up_to_1_draw_a_warning():
    with pytest.warns(ConvnetWarning, match="multiply both by 255"):
        lower(with_pixels("mean=0.485,0.456,0.406 deviation=0.229,0.224,0.225"))


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ("conv filterSize=3", "filters is missing"),
        ("conv filterSize=3 filters=2 totalFilters=2", "not both"),
        ("conv filterSize=3 groups=3 totalFilters=4", "3 groups do not divide 4 filters"),
        ("conv filterSize=3 groups=all", "or the word channels"),
        ("conv filters=1 filterSize=3 padding=valid", "half or same"),
        ("conv filters=1 filterSize=3 padding=1:-1", "at least 0"),
        ("conv filters=1 filterSize=3 dilation=3", "dilated to 7, exceeds the padded input's side, 5"),
        ("pool pool=max sizeX=2 stride=2 border=2", "narrower than a window"),
        ("pool pool=max sizeX=2 stride=2 border=1 start=-1", "not both"),
        ("pool pool=max sizeX=3 stride=2 border=1 countBorder=1", "is for pool=avg"),
        ("pool pool=max sizeX=9 stride=1 border=1", "exceeds the side of the image with its border, 7"),
        ("groupnorm groups=4", "4 groups do not divide 6 channels"),
        ("shuffle groups=4", "4 groups do not divide 6 channels"),
        ("slice end=7", "only 6 channels"),
        ("slice start=6", "below the end, 6"),
        ("droppath | keep=0", "above 0"),
    ],
)
def test_keys_that_cannot_work_are_refused(layer, cause):
    kind, _, keys = layer.partition(" ")
    with pytest.raises(ConvnetError, match=f"line \\d+: layer 'y': .*{cause}"):
        build(f"y {kind} inputs=data {keys}", (6, 5, 5))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a fc inputs=data outputs=5\ny eltprod inputs=data,a", "a value for each of its channels"),
        ("y data dataIdx=0 mean=1,2", "2 values for 6 channels"),
        ("y data dataIdx=0 deviation=0", "above 0"),
        ("y data dataIdx=0 mean=1 normalize=1", "only one of the two"),
    ],
)
def test_inputs_that_cannot_work_are_refused(text, cause):
    with pytest.raises(ConvnetError, match=f"line \\d+: layer 'y': .*{cause}"):
        build(text, (6, 5, 5))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("conv, dilated", "'y' has dilation=2x3, which the original would ignore"),
        ("pool with a border", "border=half"),
        ("given mean and deviation", "mean="),
        ("layernorm", "of type layernorm, which the original lacks"),
        ("squeeze and excite", "of type eltprod"),
        ("relu6", "the neuron relu6"),
        ("conv, same", "^$"),
    ],
)
def test_what_the_classic_export_refuses(name, cause):
    assert re.search(cause, beyond_the_original(build(ALL[name], FEATURES, 1)))
