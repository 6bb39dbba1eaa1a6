"""Shapes, wiring and refusals, none of which needs the engine."""

import json

import numpy as np
import pytest

from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.net import Net
from cudaconvnet.support.errors import ConvnetError, ConvnetWarning
from layer_cases import ALL, FEATURES
from nets import CLASSIFIER, build, cfg_pair, data_spec

pytestmark = pytest.mark.filterwarnings("error::cudaconvnet.support.errors.ConvnetWarning")
CONV = "conv inputs=data channels=3 filters=4 filterSize=3"
POOL = "pool inputs=data channels=3 pool=max"
SCORES = "scores fc inputs=data outputs=3"


@pytest.mark.parametrize(
    ("layer", "size", "shape"),
    [
        ("conv channels=3 filters=96 filterSize=11 stride=4", 150528, (96, 55, 55)),
        ("conv channels=6 filters=5 groups=2 filterSize=12 padding=2", 384, (10, 1, 1)),
        ("pool channels=3 pool=max sizeX=3 stride=2", 3072, (3, 16, 16)),
        ("pool channels=3 pool=max sizeX=40 stride=1", 3072, (3, 1, 1)),
        ("pool channels=3 pool=max sizeX=1 stride=5", 3072, (3, 7, 7)),
        ("pool channels=12 pool=avg sizeX=2 stride=2 start=4", 3072, (12, 6, 6)),
        ("nailbed channels=3 stride=3", 3072, (3, 11, 11)),
        ("resize channels=3 scale=1.5", 3072, (3, 21, 21)),
        ("conv filters=2 filterSize=3x5 stride=1x2", (1, 10, 21), (2, 8, 9)),
        ("pool channels=3 pool=max sizeX=2 stride=2", (3, 8, 18), (3, 4, 9)),
    ],
)
def test_output_shapes(layer, size, shape):
    assert build(f"y {layer} inputs=data", size)["y"].shape == shape


def test_weights_have_the_original_shapes():
    net = build(f"a {CONV}\nb {CONV} sharedBiases=0\nc {CONV} type=local\nd fc inputs=a outputs=7", 75)
    assert list(net.learnt_shapes().values()) == [
        *[(27, 4), (4, 1)],
        *[(27, 4), (36, 1)],
        *[(243, 4), (36, 1)],
        *[(36, 7), (1, 7)],
    ]


def test_neurons_become_layers_that_consumers_read():
    net = build(
        """
        a fc inputs=data outputs=2 neuron=relu
        a_neuron neuron inputs=a neuron=abs
        b fc inputs=a,a_neuron outputs=2 neuron=
        c eltsum inputs=b neuron=ident""",
        4,
    )
    assert [(layer.name, layer.inputs) for layer in net.layers[1:]] == [
        ("a", ("data",)),
        ("a_neuron.1", ("a",)),
        ("a_neuron", ("a_neuron.1",)),
        ("b", ("a_neuron.1", "a_neuron")),
        ("c", ("b",)),
        ("c_neuron", ("c",)),
    ]


def test_startup_lines_put_detached_neurons_last():
    net = build(f"c {CONV} neuron=relu\nscores fc inputs=c outputs=3{CLASSIFIER}", 75, 1)
    assert net.startup_lines() == [
        "Initialized data layer 'data', producing 75 outputs",
        "Initialized convolutional layer 'c', producing 3x3 4-channel output",
        "Initialized fully-connected layer 'scores', producing 3 outputs",
        "Initialized data layer 'labels', producing 1 outputs",
        "Initialized softmax layer 'probs', producing 3 outputs",
        "Initialized logistic regression cost 'logprob'",
        "Initialized neuron layer 'c_neuron', producing 36 outputs",
    ]


def test_names_may_hold_comment_characters():
    assert build("a#1 neuron inputs=data neuron=abs\nb softmax inputs=a#1", 3)["b"].inputs == ("a#1",)


def test_norm_keys_from_before_june_2012():
    old = build("n rnorm inputs=data channels=3 sizeX=3 scale=0.5 pow=0.75", 75)
    assert old.layers == build("n rnorm inputs=data channels=3 size=3 | scale=0.5 pow=0.75", 75).layers
    with pytest.warns(ConvnetWarning, match=r"layers.cfg, line 9: .*no effect: params.cfg, line 3 sets it"):
        assert build("n rnorm inputs=data channels=3 size=3 scale=0.5 pow=1 | scale=2", 75)["n"].scale == 2


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("y fc inputs=dta outputs=1", "no layer 'dta'; did you mean 'data'"),
        ("y fc inputs=z outputs=1\nz softmax inputs=data", "'z' must be defined above it"),
        ("y fc inputs=y outputs=1", "'y' must be defined above it"),
        ("a fc inputs=data outputs=1 neuron=relu\ny softmax inputs=a_neuron", "no layer 'a_neuron'"),
        ("c cost.sum2 inputs=data\ny softmax inputs=c", "'c' is a cost"),
        ("y eltsum", "inputs is missing"),
        ("y fc inputs=data", "outputs is missing"),
        ("y fc inputs=data outputs=0", "at least 1"),
        ("y fc inputs=data outputs=2000000000", "exceeds the limit"),
        ("y fc inputs=data,data outputs=1 | epsW=0.1,0.1,0.1", "3 values for 2 inputs"),
        ("y fc inputs=data,data outputs=1 | wc=0,004", "decimal comma"),
        ("y fc inputs=data outputs=1 | dropout=50", "at most 1"),
        ("y data dataIdx=2", "no matrix 2, only 0, 1"),
        ("y softmax inputs=data,data", "takes 1 input, but has 2"),
        ("y eltmax inputs=data", "takes 2 inputs or more"),
        ("y eltsum inputs=data,data coeffs=1", "1 value for 2 inputs"),
        (f"{SCORES}\ny eltsum inputs=data,scores", "differ in size: 'data' has 75, 'scores' has 3"),
        (f"y {CONV} channels=5", "75 outputs of 'data' are not a square image of 5 channels"),
        ("y conv inputs=data filters=1 filterSize=1", "channels is missing"),
        (f"y {CONV} filterSize=8 padding=1", "filterSize 8 exceeds the padded input's side, 7"),
        (f"y {CONV} groups=2", "2 groups do not divide 3 channels"),
        (f"y {CONV} padding=-1", "at least 0"),
        (f"y {CONV} randSparse=1", "more than one group"),
        (f"y {CONV} randSparse=1 groups=2 filterChannels=1", "must divide groups . filterChannels"),
        (f"y {CONV} inputs=data,data filterSize=3,2", "3x3 with 4 filters, 4x4 with 4 filters"),
        (f"y {CONV} weightSource=y", r"y\[0\] is not an earlier matrix"),
        (f"a {CONV}\ny {CONV} weightSource=a[1]", r"a\[1\] is not an earlier matrix"),
        (f"a {CONV}\ny {CONV} weightSource=b", "'b' must be defined above"),
        (f"a {CONV}\ny {CONV} type=local weightSource=a", "cannot share with a conv"),
        (f"a {CONV}\ny {CONV} filters=5 weightSource=a", r"5 filters of 3x3x3, but a\[0\] has 4 filters"),
        (f"y {POOL} sizeX=2 stride=2 outputsX=4", "only 3 windows touch the image"),
        (f"y {POOL} sizeX=2 stride=2 start=-2", "first window lies outside"),
        (f"y {POOL} sizeX=2 stride=2 pool=mean", "expected one of avg, max"),
        ("y rnorm inputs=data channels=3 size=3", "scale is missing"),
        ("y blur inputs=data channels=3 filterSize=3 stdev=0", "must not be 0"),
        ("y resize inputs=data channels=3 scale=6", "nothing is left"),
        ("y cost.sum2 inputs=data | dropout=0.5", "no outputs to drop"),
        ("p softmax inputs=data\ny cost.logreg inputs=p,p", "first input must be the labels"),
        ("l data dataIdx=1\ny cost.logreg inputs=l,data", "second input must be a softmax"),
        ("l data dataIdx=1\np softmax inputs=data\ny cost.logreg inputs=l,p", "75 outputs, .* 3 classes"),
        ("l data dataIdx=1\ny softmax inputs=data | dropout=0.1\nc cost.logreg inputs=l,y", "infinite"),
    ],
)
def test_refusals_name_file_line_layer_and_cause(lines, cause):
    with pytest.raises(ConvnetError, match=rf"^(layers|params)\.cfg, line \d+: layer 'y': .*{cause}"):
        build(lines, 75, 1, classes=3)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("y softmax inputs=data\nc cost.sum2 inputs=data", "no layer takes it as an input"),
        ("y eltsum inputs=data coeffs=1,2", "the surplus has no effect"),
        ("y fc inputs=data,data outputs=1 | momW=0,9", "decimal comma"),
        (f"y {CONV} filterChannels=1", "filterChannels has no effect without randSparse"),
        (f"y {CONV} filterChannels=0,x", "filterChannels has no effect without randSparse"),
        (f"y {CONV} initCFunc=none", "initCFunc has no effect without randSparse"),
    ],
)
def test_what_has_no_effect_draws_a_warning(lines, cause):
    with pytest.warns(ConvnetWarning, match=rf"line \d+: layer 'y': .*{cause}"):
        build(lines, 75)


@pytest.mark.parametrize(
    "below",
    [
        "a conv inputs=data filters=4 filterSize=2",
        "b pool inputs=data pool=max sizeX=2 stride=2\na batchnorm inputs=b neuron=relu",
        "b globalpool inputs=data pool=avg\nc dropout inputs=b\na eltsum inputs=b,c",
        "b globalpool inputs=data pool=avg\na concat inputs=b,b",
    ],
)
@pytest.mark.parametrize("line", ["conv filters=4 groups=2 filterSize=3 padding=1", "globalpool pool=avg"])
def test_a_map_of_one_pixel_is_still_an_image(below, line):
    net = build(f"{below}\ny {line} inputs=a", (4, 2, 2))
    assert net["y"].input_images() == ((net["a"].shape.size, 1, 1),)
    assert Net.from_json(net.to_json()).layers == net.layers


@pytest.mark.parametrize(
    "below",
    [
        "a neuron inputs=data neuron=relu",
        "b globalpool inputs=data channels=1 pool=avg\na fc inputs=b outputs=4",
        "b href inputs=data channels=1\nc globalpool inputs=b pool=avg\na concat inputs=b,c",
    ],
)
def test_a_vector_is_not_taken_for_one_pixel(below):
    with pytest.raises(ConvnetError, match="layer 'y': channels is missing"):
        build(f"{below}\ny conv inputs=a filters=1 filterSize=1", 16)


def test_first_weights():
    net = build("a fc inputs=data,data outputs=100 initW=0.5,0 initB=2\nb fc inputs=data outputs=100", 100)
    state = net.initial_state(3)
    assert state["a/weights/0"].std() == pytest.approx(0.5, rel=0.03)
    assert state["b/weights/0"].std() == pytest.approx(0.01, rel=0.03)
    assert abs(np.corrcoef(state["a/weights/0"].ravel(), state["b/weights/0"].ravel())[0, 1]) < 0.04
    assert (state["a/biases"] == 2).all()
    assert not any(state[key].any() for key in ("a/weights/1", "b/biases", "a/weightsInc/0", "a/biasesInc"))
    assert (net.initial_state(3)["b/weights/0"] == state["b/weights/0"]).all()
    assert (net.initial_state(4)["b/weights/0"] != state["b/weights/0"]).any()


def test_sparse_connections_are_permutations_that_follow_the_seed_and_the_lender():
    sparse = "conv inputs=data channels=8 filters=1 groups=4 randSparse=true filterChannels=4 filterSize=1"
    text = f"a {sparse}\nb {sparse}\nc {sparse} weightSource=a"
    net = build(text, 32, seed=1)
    (picked,) = net["a"].connections
    assert sorted(picked[:8]) == sorted(picked[8:]) == list(range(8))
    assert net["c"].connections == net["a"].connections != net["b"].connections
    assert build(text, 32, seed=1).layers == net.layers != build(text, 32, seed=2).layers


@pytest.mark.parametrize("name", ALL)
def test_json_keeps_everything(name):
    net = build(ALL[name], FEATURES, 1)
    assert Net.from_json(json.loads(json.dumps(net.to_json()))).layers == net.layers


def test_damaged_and_later_json_is_refused():
    stored = build(SCORES, 4).to_json()
    for change, cause in ({"version": 2}, "later release"), ({"layers": [{}]}, "damaged"):
        with pytest.raises(ConvnetError, match=cause):
            Net.from_json(stored | change)


def test_overrides_reach_both_files_and_take_patterns():
    overrides = ["a.OUTPUTS=5", "a.neuron=relu", "*.wc=0.25", "a_neuron.dropout=0.5"]
    net = build("a fc inputs=data outputs=2\nb.1 fc inputs=a outputs=2", 4, overrides=overrides)
    assert (net["a"].outputs, net["a_neuron"].dropout) == (5, 0.5)
    assert net["a"].decays == net["b.1"].decays == (0.25,)
    assert net.with_overrides(["b.1.epsW=2"])["b.1"].rates == (2,)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("score.epsW=1", "did you mean 'scores'"),
        ("scores.eps=1", "no such key"),
        ("scores.epsW=fast", "expected a number"),
        ("scores.outputs=4", "fixed once the net exists"),
        ("epsW=1", "expected LAYER.KEY=VALUE"),
    ],
)
def test_bad_overrides(override, cause):
    with pytest.raises(ConvnetError, match=f"--set={override}: .*{cause}"):
        build(SCORES, 4).with_overrides([override])


def test_a_new_parameter_file_replaces_every_parameter():
    net = build(f"{SCORES} | dropout=0.5", 4)
    changed = net.with_parameters(cfg_pair(f"{SCORES} | epsW=7")[1])
    assert (changed["scores"].rates, changed["scores"].dropout) == ((7,), 0)
    with pytest.raises(ConvnetError, match="epsW is missing"):
        net.with_parameters(CfgFile("empty", ""))


def test_other_data_must_have_the_same_sizes():
    net = build(SCORES + CLASSIFIER, (3, 2, 4), 1)
    assert net.with_data(data_spec(24, 1, classes=3)).layers == net.layers
    for data, cause in [
        (data_spec(25, 1), "gives 25 outputs"),
        (data_spec((3, 4, 2), 1), "gives 4x2 3-channel"),
        (data_spec(24), "has no matrix 1"),
        (data_spec(24, 1, classes=4), "has 4 classes"),
    ]:
        with pytest.raises(ConvnetError, match=cause):
            net.with_data(data)
