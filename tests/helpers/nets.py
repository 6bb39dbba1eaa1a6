"""Short ways to write nets and run them."""

import io
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

from cudaconvnet.cli import main as cli
from cudaconvnet.engine.model import Model
from cudaconvnet.engine.native import Device
from cudaconvnet.net.building import why_idle
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.net.layers import Data, keys_of
from cudaconvnet.net.net import Net
from cudaconvnet.support.errors import ConvnetWarning

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "example-layers"
CPU = Device(-1, "fp32", "CPU")
RULE = "epsW=0.1 epsB=0.1 momW=0 momB=0 wc=0"
RULE_PARTS = {"scale=0": "epsW=0.1 momW=0 wc=0", "bias=0": "epsB=0.1 momB=0"}  # by what makes them idle
CLASSIFIER = """
    labels data dataIdx=1
    probs softmax inputs=scores
    logprob cost.logreg inputs=labels,probs
"""


def sections(text):
    """From a line for each layer: `name type key=value ... | key=value ...`, parameters after the bar."""
    layers = {}
    for line in filter(str.strip, text.splitlines()):
        definition, _, parameters = line.partition("|")
        name, kind, *keys = definition.split()
        usual = (
            RULE if kind in ("fc", "sfc", "conv", "local") else "coeff=1" if kind.startswith("cost.") else ""
        )
        if kind in ("batchnorm", "scale", "layernorm", "groupnorm") or "bias=0" in keys:
            absent = [*keys, *["bias=0"] * (kind == "scale" and "bias=1" not in keys)]
            usual = " ".join(rule for part, rule in RULE_PARTS.items() if part not in absent)
        layers[name] = (
            dict(key.split("=", 1) for key in [f"type={kind}", *keys]),
            dict(key.split("=", 1) for key in f"{usual} {parameters}".split()),
        )
    return layers


def cfg_pair(text):
    return [
        CfgFile(
            file_name,
            "".join(
                f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in keys[which].items())
                for name, keys in sections(text).items()
            ),
        )
        for which, file_name in enumerate(["layers.cfg", "params.cfg"])
    ]


def data_spec(*shapes, classes=None):
    """Each shape is a size, or (channels, height, width)."""
    shapes = [Shape(shape, 1, 1) if isinstance(shape, int) else Shape(*shape) for shape in shapes]
    return DataSpec(inputs={i: InputSpec(shape=shape) for i, shape in enumerate(shapes)}, classes=classes)


def build(text, *shapes, classes=None, **options):
    """The first layer, `data`, is implied."""
    return Net.from_cfg(
        *cfg_pair(f"data data dataIdx=0\n{text}"), data_spec(*shapes, classes=classes), **options
    )


def meaning(net):
    """All that two nets must share to be the same: every key but those that are turned off, and the rules."""
    settings = net.settings()
    for layer in net.layers:
        for key in keys_of(type(layer)).values():
            if why_idle(key, layer):
                settings[layer.name].pop(key.name, None)
    return settings, net.rules, [layer.shape for layer in net.layers]


def read_quietly(definition, parameters, data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvnetWarning)
        return Net.from_cfg(CfgFile.read(definition), CfgFile.read(parameters), data)


def random_state(net, seed=0):
    """Unlike a new net's, its biases and increments differ from each other and from 0."""
    random = np.random.default_rng(seed)
    state = {
        key: values if "/weights/" in key else random.normal(0, 0.1, values.shape).astype(np.float32)
        for key, values in net.initial_state(seed).items()
    }
    return state | {key: np.exp(5 * values) for key, values in state.items() if key.endswith("/variance")}


def random_data(net, cases, classes=3, seed=0):
    """Matrices of one feature are labels."""
    random = np.random.default_rng(seed)
    sizes = {layer.index: layer.matrix.size for layer in net.layers if isinstance(layer, Data)}
    return {
        index: (
            random.integers(classes, size=(cases, 1)) if size == 1 else random.normal(size=(cases, size))
        ).astype(np.float32)
        for index, size in sizes.items()
    }


def outputs(net, state, data, *layers):
    model = Model(net, state, CPU, minibatch=8, threads=1)
    return model.outputs(model.upload(data), layers)


def train(model, data, first_step=0, rate_factor=1.0):
    model.submit_train(model.upload(data), first_step, rate_factor)
    return model.finish()


def convnet(*arguments, status=0):
    """Runs the command in this process, and returns what it wrote to stdout and to stderr."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), warnings.catch_warnings():
        warnings.simplefilter("always")
        try:
            actual = cli.main(list(map(str, arguments)))
        except SystemExit as refusal:
            actual = refusal.code
    assert actual == status, out.getvalue() + err.getvalue()
    return out.getvalue(), err.getvalue()


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_array_equal(actual[key], expected[key], err_msg=key)


# Each example's definition file, parameter file and data provider.
EXAMPLE_PAIRS = {
    name: (EXAMPLES / f"layers-{name}.cfg", EXAMPLES / f"layer-params-{name}.cfg", provider)
    for provider, names in {
        "cifar": ["80sec", "19pct", "18pct", "dropout", "example"],
        "cifar-cropped": ["conv-local-13pct", "conv-local-11pct"],
        "mnist": ["lenet"],
    }.items()
    for name in names
} | {
    "no-dropout": (EXAMPLES / "layers-dropout.cfg", EXAMPLES / "layer-params-no-dropout.cfg", "cifar"),
    "gc": (EXAMPLES / "layers.gc.cfg", EXAMPLES / "layer-params.gc.cfg", "dummy-cn-192"),
}
# Too large for most tests of the above.
MODERN_PAIRS = {
    name: (EXAMPLES / f"layers-{name}.cfg", EXAMPLES / f"layer-params-{name}.cfg", "cifar")
    for name in ("94pct", "95pct", "96pct", "resnet18")
}


def example_net(name):
    """On data of the kind that its provider gives."""
    definition, parameters, provider = (EXAMPLE_PAIRS | MODERN_PAIRS)[name]
    side = 24 if provider == "cifar-cropped" else 32
    mean = np.random.default_rng(0).uniform(100, 140, (3, side, side)).astype(np.float32)
    pixels = {
        "mnist": InputSpec(shape=Shape(1, 28, 28), element="uint8", scale=1 / 255),
        "dummy-cn-192": InputSpec(shape=Shape(192, 1, 1)),
    }.get(provider, InputSpec(shape=Shape(*mean.shape), stored=Shape(3, 32, 32), element="uint8", mean=mean))
    data = DataSpec(inputs={0: pixels, 1: InputSpec(shape=Shape(1, 1, 1))}, classes=10)
    return Net.from_cfg(CfgFile.read(definition), CfgFile.read(parameters), data)
