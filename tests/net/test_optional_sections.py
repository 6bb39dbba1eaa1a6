"""A parameter file needs no empty sections, and pairs that the original could read keep their meaning."""

import warnings

import pytest

from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.flat_cfg import flat_cfg
from cudaconvnet.net.net import Net
from cudaconvnet.support.errors import ConvnetError, ConvnetWarning
from nets import EXAMPLE_PAIRS, MODERN_PAIRS, cfg_pair, data_spec, example_net, meaning

DATA = data_spec(6, 1)
RATES = "epsW=0.1\nepsB=0.1\nmomW=0.9\nmomB=0.9\nwc=0\n"
LAYERS = """[data]\ntype=data\ndataIdx=0
[fc1]\ntype=fc\ninputs=data\noutputs=2
[bend]\ntype=neuron\ninputs=fc1\nneuron=abs
[fc2]\ntype=fc\ninputs=bend\noutputs=2\n"""


def build(parameters, layers=LAYERS):
    return Net.from_cfg(CfgFile("layers.cfg", layers), parameters and CfgFile("rates.cfg", parameters), DATA)


def test_defaults_reach_the_layers_that_need_them_and_no_others():
    net = build(f"[DEFAULT]\n{RATES}dropout=0.5\n")
    assert [layer.dropout for layer in net.layers] == [0, 0.5, 0, 0.5]
    assert net["fc2"].rates == (0.1,)
    assert net.with_parameters(CfgFile("new.cfg", f"[DEFAULT]\n{RATES}".replace("0.1", "2")))[
        "fc2"
    ].rates == (2,)


def test_a_layer_that_had_its_rates_in_the_definition_keeps_them():
    with pytest.warns(ConvnetWarning) as caught:
        net = build(f"[DEFAULT]\n{RATES}[fc1]\n", LAYERS + RATES.replace("0.1", "0"))
    assert net["fc2"].rates == (0,)
    assert any("has no effect on layer 'fc2'" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("parameters", [None, "[DEFAULT]\nmomW=0.9\n"])
def test_a_layer_without_rates_is_refused(parameters):
    with pytest.raises(ConvnetError, match="layer 'fc1': epsW is missing"):
        build(parameters)


@pytest.mark.parametrize("name", ["Fc2", "fc22", "classifier"])
def test_a_misspelt_section_is_not_hidden_by_the_defaults(name):
    with pytest.raises(ConvnetError, match=rf"rates.cfg, line 7: \[{name}\] names no layer"):
        build(f"[DEFAULT]\n{RATES}[{name}]\nepsW=0\n")


def test_one_file_holds_both_halves_without_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert build(None, f"[DEFAULT]\n{RATES}{LAYERS}wc=3\n")["fc2"].decays == (3,)
    with pytest.raises(ConvnetError, match="did you mean 'epsW'"):
        build(None, f"[DEFAULT]\n{RATES}{LAYERS}epsV=3\n")


@pytest.mark.parametrize("name", EXAMPLE_PAIRS | MODERN_PAIRS)
def test_an_example_equals_its_expanded_form(name):
    files = [CfgFile.read(path) for path in (EXAMPLE_PAIRS | MODERN_PAIRS)[name][:2]]
    data = example_net(name).data if name in EXAMPLE_PAIRS else data_spec((3, 32, 32), 1)
    flat = CfgFile(files[0].name, flat_cfg(*files, data))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert meaning(Net.from_cfg(flat, None, data)) == meaning(Net.from_cfg(*files, data))


def test_the_expanded_form_keeps_a_neurons_dropout_and_the_dialect():
    layers, rates = cfg_pair(
        "data data dataIdx=0\na fc inputs=data outputs=2 neuron=relu\nb softmax inputs=a"
    )
    dropping = CfgFile("rates", f"{rates.text}[a_neuron]\ndropout=0.5\n")
    net = Net.from_cfg(CfgFile("flat", flat_cfg(layers, dropping, DATA)), None, DATA)
    assert net.settings() == Net.from_cfg(layers, dropping, DATA).settings()
    assert flat_cfg(layers, rates, DATA, dialect=2).startswith("# Give --dialect=2")
