"""Blocks, repeats and the layer above: what they expand to, and what is refused."""

import random
import re

import pytest

from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.editing import edited
from cudaconvnet.net.flat_cfg import flat_cfg
from cudaconvnet.net.net import Net
from cudaconvnet.support.errors import ConvnetError, ConvnetWarning
from nets import data_spec, meaning

pytestmark = pytest.mark.filterwarnings("error::cudaconvnet.support.errors.ConvnetWarning")

DATA = data_spec((4, 16, 16), 1, classes=5)
TOP = "[DEFAULT] epsW=0.1 epsB=0.1 momW=0.9 momB=0.9 wc=0 [data] type=data dataIdx=0"
UNIT = """
    [unit] type=block width= stride=1 project=0 keep=1
    [unit.conv] type=conv filters=%(width)s filterSize=3 padding=half stride=%(stride)s neuron=relu
    [unit.drop] type=droppath keep=%(keep)s
    [unit.side] if=project type=conv inputs=input filters=%(width)s filterSize=1 padding=half
        stride=%(stride)s
    [unit.add] type=eltsum inputs=drop,side
"""


def cfg(text, name="net.cfg"):
    """A line for each word, but `~` is a blank."""
    return CfgFile(name, "\n".join(text.split()).replace("~", " "))


def build(text, *overrides, parameters=None):
    parameters = parameters and cfg(parameters, "rates.cfg")
    return Net.from_cfg(cfg(f"{TOP} {text}"), parameters, DATA, overrides=overrides)


def line_of(word, text):
    return f"{TOP} {text}".split().index(word) + 1


def wiring(net):
    return {layer.name: ",".join(layer.inputs) for layer in net.layers if layer.inputs}


def test_the_first_repeat_differs():
    net = build(f"[a] type=unit repeat=2 width=2*4 stride=2~then~1 project=1~then~0 [y] type=softmax {UNIT}")
    assert wiring(net) == {
        "a.0.conv": "data",
        "a.0.conv_neuron": "a.0.conv",
        "a.0.drop": "a.0.conv_neuron",
        "a.0.side": "data",
        "a.0.add": "a.0.drop,a.0.side",
        "a.1.conv": "a.0.add",
        "a.1.conv_neuron": "a.1.conv",
        "a.1.drop": "a.1.conv_neuron",
        "a.1.add": "a.1.drop,a.0.add",
        "y": "a.1.add",
    }
    assert net["a.1.add"].shape == (8, 8, 8)


def test_a_use_stands_for_its_last_layer():
    net = build(f"{UNIT} [a] type=unit repeat=2 width=4 [b] type=unit width=4 [y] type=concat inputs=a,a.0,b")
    assert net["y"].inputs == ("a.1.add", "a.0.add", "b.add")
    assert [net.feature_layer(name) for name in ("a", "a.0", "b.conv")] == [
        "a.1.add",
        "a.0.add",
        "b.conv_neuron",
    ]


def test_blocks_nest_and_may_be_left_out_or_be_arguments():
    stage = """[stage] type=block depth= of=unit plain=no
        [stage.units] unless=plain type=%(of)s repeat=%(depth)s width=4 [stage.out] type=neuron neuron=abs"""
    net = build(
        f"{UNIT} {stage} [s.0] type=stage depth=2 [s.1] type=stage depth=9 plain=yes [s.2] type=stage depth=0"
    )
    assert [net[f"s.{n}.out"].inputs for n in range(3)] == [("s.0.units.1.add",), ("s.0.out",), ("s.1.out",)]


def test_a_ramp_runs_over_the_whole_net():
    net = build(f"{UNIT} [a] type=unit repeat=2 width=4 [b] type=unit repeat=3 width=4", "unit.keep=1 to 0.6")
    assert [layer.keep for layer in net.layers if layer.type == "droppath"] == [1, 0.9, 0.8, 0.7, 0.6]


def test_set_reaches_arguments_and_layers():
    net = build(f"{UNIT} [a] type=unit repeat=1 width=4", "a.repeat=3", "a.[12].conv.epsW=0.5", "*.keep=0.5")
    assert [layer.rates for layer in net.weight_layers] == [(0.1,), (0.5,), (0.5,)]
    assert net["a.2.drop"].keep == 0.5
    with pytest.raises(ConvnetError, match=re.escape("'a.*.epsW' means the layers in it")):
        build(f"{UNIT} [a] type=unit width=4", "a.epsW=0")


def test_a_use_sets_the_rates_of_all_its_layers():
    text = f"{UNIT} [a] type=unit repeat=2 width=4 epsW=0 [b] type=unit repeat=2 width=4"
    assert [layer.rates[0] for layer in build(text).weight_layers] == [0, 0, 0.1, 0.1]
    net = build(text, parameters="[b.1.conv] epsW=4 [b] epsW=2 [a.1] epsW=3")
    assert [layer.rates[0] for layer in net.weight_layers] == [0, 3, 2, 4]
    with pytest.raises(ConvnetError, match=r"rates.cfg, line 2: \[b\] cannot set epsV.*'epsw'"):
        build(text, parameters="[b] epsV=2")


def test_an_argument_may_have_a_parameters_name():
    block = "[b] type=block dropout=0.25 [b.x] type=neuron neuron=abs dropout=%(dropout)s"
    assert build(f"{block} [y] type=b [z] type=batchnorm")["y.x"].dropout == 0.25


def test_weights_are_shared_within_a_copy():
    conv = "type=conv filters=4 filterSize=1"
    net = build(f"[b] type=block [b.x] {conv} [b.y] {conv} weightSource=x [u] type=b repeat=2")
    assert net.weight_keys("u.1.y") == ["u.1.x/weights/0"]


@pytest.mark.parametrize(
    "order", ["data labels x y cost", "labels data x y cost", "data x labels y cost", "data x y labels cost"]
)
def test_the_layer_above_is_never_the_labels(order):
    sections = {
        "data": "type=data dataIdx=0",
        "labels": "type=data dataIdx=1",
        "x": "type=fc outputs=classes epsW=1 epsB=%(epsW)s momW=0 momB=0 wc=0",
        "y": "type=softmax",
        "cost": "type=cost.logreg inputs=labels,y coeff=1",
    }
    net = Net.from_cfg(cfg(" ".join(f"[{name}] {sections[name]}" for name in order.split())), None, DATA)
    assert wiring(net) == {"x": "data", "y": "x", "cost": "labels,y"}
    assert (net["x"].outputs, net["x"].rates, net["x"].bias_rate) == (5, (1,), 1)


def test_a_types_defaults_lie_between_the_files_and_the_layers():
    text = "[DEFAULT~fc] wc=1 outputs=2 [a] type=fc [b] type=fc wc=2 [c] type=batchnorm"
    assert [layer.decays[0] for layer in build(text).weight_layers] == [1, 2, 0]
    net = build(text, parameters="[DEFAULT] epsW=5 [DEFAULT~batchnorm] epsW=6 [b] epsW=7")
    assert [layer.rates[0] for layer in net.weight_layers] == [5, 7, 6]


def test_a_message_gives_the_key_the_argument_and_the_uses():
    text = f"{UNIT} [pair] type=block n= [pair.u] type=unit repeat=2 width=4~then~%(n)s [a] type=pair n=-3"
    key, passed, given, inner, outer = (
        line_of(word, text) for word in ("filters=%(width)s", "width=4~then~%(n)s", "n=-3", "[pair.u]", "[a]")
    )
    with pytest.raises(ConvnetError) as error:
        build(text)
    assert str(error.value) == (
        f"net.cfg, line {key}, with width from line {passed}, with n from line {given}: layer 'a.u.1.conv' "
        f"(from [pair.u], line {inner}, from [a], line {outer}): filters=-3: it must be at least 1"
    )


@pytest.mark.parametrize(
    ("text", "word", "cause"),
    [
        ("[a] type=unit", "[a]", "width is missing"),
        ("[a] type=unit width=4 strid=2", "strid=2", "no argument 'strid'; did you mean 'stride'"),
        ("[a] type=unit width=4 repaet=2", "repaet=2", "did you mean 'repeat'"),
        ("[a] type=unti width=4", "type=unti", "did you mean 'unit'"),
        ("[a] type=unit width=4 repeat=-1", "repeat=-1", "at least 0"),
        ("[a] type=unit width=4 repeat=99999", "repeat=99999", "at most 4096"),
        ("[a] type=unit width=4 repeat=4000", "[a]", "makes the net too long"),
        ("[a] type=unit width=4 project=1,0", "project=1,0", "`then` between them"),
        ("[a] type=unit width=4 project=flase", "project=flase", "a condition is"),
        ("[a] type=unit width=%(w)s", "width=%(w)s", "no key 'w'"),
        ("[a] type=unit width=4 [a.add] type=softmax", "[a.add]", "has this name"),
        ("[a] type=softmax repeat=2", "repeat=2", "only for a use of a block"),
        ("[a] type=softmax if=x", "if=x", "only for a use of a block and for the layers inside"),
        ("[unti.x] type=softmax", "[unti.x]", r"did you mean \[unit.x\]"),
        ("[unit.x] type=softmax inputs=data [a] type=unit width=4", "inputs=data", "has no layer 'data'"),
        ("[unit.x] type=softmax inputs=x [a] type=unit width=4", "inputs=x", "no layer 'x' above it"),
        ("[unit.x] type=softmax if=projet [a] type=unit width=4", "if=projet", "did you mean 'project'"),
        ("[unit.x] type=softmax iff=project [a] type=unit width=4", "iff=project", "no such key"),
        ("[unit.x] type=softmax input=conv [a] type=unit width=4", "input=conv", "did you mean 'inputs'"),
        ("[unit.x] type=eltsum [a] type=unit width=4", "[unit.x]", "inputs is missing"),
        ("[unit.input] type=softmax", "[unit.input]", "the block's own input"),
        (
            "[unit.x] type=b [b] type=block [b.y] type=UNIT width=1 [a] type=unit width=4",
            "type=UNIT",
            "unit > b > unit",
        ),
        ("[b] type=block", "[b]", "has no layers"),
        ("[fc] type=block", "[fc]", "a type or another block has this name"),
        ("[b] type=block repeat=2", "repeat=2", "belongs where the block is used"),
        ("[a] type=b [b] size=1 [b.x] type=softmax", "type=b", "needs type=block"),
        ("[DEFAULT~cnov] bias=0", "[DEFAULT~cnov]", "did you mean 'conv'"),
        ("[a] type=fc outputs=1 [b] type=softmax input=data", "input=data", "did you mean 'inputs'"),
    ],
)
def test_refusals_point_at_the_line(text, word, cause):
    text = f"{UNIT} {text}"
    with pytest.raises(ConvnetError, match=rf"^net\.cfg, line {line_of(word, text)}:.*{cause}"):
        build(text)


@pytest.mark.parametrize(
    ("member", "levels", "cause"),
    [
        ("repeat=4096", 3, "too long"),
        ("inputs=input,input,input,input", 12, "more than 4096 inputs"),
        ("", 2000, "nested 16 deep"),
    ],
)
def test_growth_is_bounded(member, levels, cause):
    chain = " ".join(f"[b{n}] type=block [b{n}.x] type=b{n + 1} {member}" for n in range(levels))
    with pytest.raises(ConvnetError, match=cause):
        build(f"[y] type=b0 {chain} [b{levels}] type=block on=0 [b{levels}.x] type=softmax if=on")


def test_an_idle_argument_draws_a_warning():
    with pytest.warns(ConvnetWarning, match="block 'b': size has no effect"):
        build("[b] type=block size=1 [b.x] type=batchnorm [y] type=b")


@pytest.mark.parametrize("seed", range(10))
def test_a_random_net_of_blocks_equals_its_expanded_form(seed):
    chance, uses, depth = random.Random(seed), "", 0
    for n in range(chance.randint(1, 4)):
        count = chance.randint(0, 3)
        stride, width = chance.randint(1, 2), chance.randint(1, 9)
        uses += f" [s{n}] type=unit repeat={count} width={width} stride={stride}~then~1 project=1~then~0"
        depth += count
    text, overrides = f"{uses} [y] type=fc outputs=classes {UNIT}", ["unit.keep=1 to 0.5"]
    net = build(text, *overrides)
    assert sum(layer.type == "eltsum" for layer in net.layers) == depth
    flat = flat_cfg(cfg(f"{TOP} {text}"), None, DATA, overrides)
    assert meaning(Net.from_cfg(CfgFile("flat", flat), None, DATA)) == meaning(net)


def test_edits_leave_comments_and_layout():
    text = "# top\n[DEFAULT]\nwc=0\n[a]\nWidth = 4  # wide\ninputs=b,\n  c\n# next\n[b]\n"
    changes = {"a": {"width": [8, 6, 6], "inputs": None, "on": True}, "b": {"x": 1}, "DEFAULT": {"wc": 2}}
    expected = "# top\n[DEFAULT]\nwc=2\n[a]\nwidth=8 then 6  # wide\non=1\n# next\n[b]\nx=1\n"
    assert edited(CfgFile("f", text), changes).text == expected
