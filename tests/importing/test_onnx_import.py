"""`convnet import` of ONNX files: our own export, models as other programs spell them, and bad ones."""

import math
import sys
from random import Random

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from cudaconvnet import Network
from cudaconvnet.cli.main import main
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.net import Net
from cudaconvnet.runs import checkpoint
from layer_cases import ALL, FEATURES, NAMED
from nets import build, convnet, data_spec, outputs, random_data, random_state

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
to_onnx = pytest.importorskip("cudaconvnet.outputs.onnx_export").to_onnx

SHAPE = (4, 6, 6)


class Graph:
    """`graph.Relu(x)` adds a node. Inputs that are no names become initializers."""

    def __init__(self, shape=SHAPE, cases="batch", opset=18):
        self.shape, self.cases, self.opset, self.scope = shape, cases, opset, ""
        self.nodes, self.stored, self.random = [], [], np.random.default_rng(0)

    def __getattr__(self, op):
        def add(*inputs, results=1, **attributes):
            names = [each if isinstance(each, str) else self.named("", each) for each in inputs]
            name = f"{self.scope}{op}_{len(self.nodes)}"
            made = [f"{name}:{number}" for number in range(results)]
            self.nodes.append(onnx.helper.make_node(op, names, made, name, **attributes))
            return made if results > 1 else made[0]

        return add

    def named(self, name, values):
        values = np.asarray(values)
        values = values.astype(np.int64 if values.dtype.kind == "i" else np.float32)
        self.stored.append(onnx.numpy_helper.from_array(values, name or f"val_{len(self.stored)}"))
        return self.stored[-1].name

    def weights(self, *shape, name=""):
        return self.named(name, self.random.normal(0, 0.4, shape))

    def start(self):
        return self.Conv("x", self.weights(6, self.shape[0], 3, 3, name="first.weight"), pads=[1] * 4)

    def save(self, path, output, **options):
        helper = onnx.helper
        port = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [self.cases, *self.shape])
        results = [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "model", [port], results, self.stored)
        onnx.save(
            helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", self.opset)]),
            path,
            **options,
        )
        return path


def imported(graph, output, folder, *flags):
    """The command has then held it against ONNX Runtime."""
    out, _ = convnet("import", graph.save(folder / "model.onnx", output), "-o", folder / "net", *flags)
    assert "Checked against ONNX Runtime" in out
    return checkpoint.load(folder / "net")


def kinds(run):
    """Of the layers after the first convolution."""
    settings = list(run.net.settings().values())[2:]
    return " ".join(keys["neuron"] if keys["type"] == "neuron" else keys["type"] for keys in settings)


def refusal(graph, output, folder, *flags):
    _, err = convnet(
        "import", graph.save(folder / "model.onnx", output), "-o", folder / "net", *flags, status=1
    )
    assert err.count("\n") == 1 and not (folder / "net").exists()
    return err


def classifier(graph, x, channels=6):
    pooled = graph.Flatten(graph.GlobalAveragePool(x))
    return graph.Gemm(
        pooled, graph.weights(3, channels, name="fc.weight"), graph.weights(3, name="fc.bias"), transB=1
    )


def spelt_layer_norm(g, x, axis=1):
    centred = g.Sub(x, g.ReduceMean(x, [axis]))
    return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [axis]), 1e-6)))


def channels_last(g, x, middle):
    return g.Transpose(middle(g.Transpose(x, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])


def shuffled(g, x):
    cases = g.Slice(g.Shape(x), [0], [1])
    grouped = g.Reshape(x, g.Concat(cases, [2, 3, 6, 6], axis=0))
    return g.Reshape(g.Transpose(grouped, perm=[0, 2, 1, 3, 4]), [0, -1, 6, 6])


SPELLINGS = {
    "silu": lambda g, x: g.Mul(g.Sigmoid(x), x),
    "gelu": lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5),
    "linear[3.0,0.0] gelu": lambda g, x: SPELLINGS["gelu"](g, g.Mul(x, 3.0)),
    "hardswish": lambda g, x: g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0),
    "hardsigmoid": lambda g, x: g.HardSigmoid(x, alpha=1 / 6),
    "relu6": lambda g, x: g.Min(g.Relu(x), 6.0),
    "brelu[100.0]": lambda g, x: g.Clip(x, 0.0, 100.0),
    "leakyrelu[0.25]": lambda g, x: g.Max(x, g.Mul(x, 0.25)),
    "square linear[1.0,0.0009765625] sqrt": lambda g, x: g.Sqrt(g.Add(g.Mul(x, x), 2.0**-10)),
    "layernorm": lambda g, x: g.Add(g.Mul(spelt_layer_norm(g, x), g.weights(6, 1, 1)), g.weights(6, 1, 1)),
    "layernorm conv scale": lambda g, x: channels_last(
        g,
        x,
        lambda y: g.Mul(
            g.Add(g.MatMul(spelt_layer_norm(g, y, -1), g.weights(6, 5)), g.weights(5)), g.weights(5)
        ),
    ),
    "groupnorm": lambda g, x: g.Mul(
        g.Reshape(g.InstanceNormalization(g.Reshape(x, [0, 2, -1]), [1.0, 1.0], [0.0, 0.0]), g.Shape(x)),
        g.weights(6, 1, 1),
    ),
    "shuffle": shuffled,
    "shuffle slice relu slice concat": lambda g, x: g.Concat(
        *(lambda a, b: (a, g.Relu(b)))(*g.Split(shuffled(g, x), [2, 4], axis=1, results=2)), axis=1
    ),
    "globalpool logistic eltprod": lambda g, x: g.Mul(
        g.Expand(g.Sigmoid(g.ReduceMean(x, [2, 3])), g.Shape(x)), x
    ),
    "conv": lambda g, x: g.Conv(
        g.Pad(x, [0, 0, 0, 1, 0, 0, 1, 2]), g.weights(2, 6, 3, 2), strides=[2, 1], dilations=[1, 2]
    ),
    "conv conv": lambda g, x: g.Conv(
        g.Conv(x, g.weights(6, 1, 2, 2), group=6, auto_pad="SAME_LOWER"),
        g.weights(4, 3, 3, 3),
        group=2,
        strides=[2, 2],
        auto_pad="SAME_UPPER",
    ),
    "pool": lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "pool slice linear[0.0,0.0] concat": lambda g, x: g.Pad(
        g.Slice(x, [0, 0], [6, 6], [2, 3], [2, 2]), [0, 2, 0, 0] + [0] * 4
    ),
    "crop": lambda g, x: g.Slice(x, [1, 2], [4, 6], [2, 3]),
    "cmrnorm": lambda g, x: g.LRN(x, size=3, alpha=0.5),
}


@pytest.mark.parametrize("cases", ["batch", 1])
@pytest.mark.parametrize("expected", SPELLINGS)
def test_a_pattern_becomes_the_layers_that_it_spells(expected, cases, tmp_path):
    graph = Graph(cases=cases)
    found = kinds(imported(graph, SPELLINGS[expected](graph, graph.start()), tmp_path))
    assert sorted(found.split()) == sorted(expected.split())


# These are exported as matrices of pixels or as comparisons, which do not tell what they were.
ONE_WAY = {"local", "sfc", "cnorm", "blur", "resize", "rgb2lab", "cmpool", "rscale"}
ONE_WAY_CASES = {
    "pool that overhangs its border",
    "cmrnorm in blocks",
    "rows of the data",
    "pools of dialect 2",
}


@pytest.mark.parametrize("name", NAMED)
def test_our_own_export_comes_back_or_is_refused(name, tmp_path):
    net = build(ALL[name], FEATURES, 1)
    state, data, layer = random_state(net), random_data(net, 3), "scores" if "scores" in net else "y"
    (tmp_path / "model.onnx").write_bytes(to_onnx(net, state, layer).SerializeToString())
    is_one_way = name in ONE_WAY_CASES or any(each.type in ONE_WAY for each in net.layers_below([layer]))
    _, err = convnet(
        "import", tmp_path / "model.onnx", "-o", tmp_path / "net", "--no-check", status=int(is_one_way)
    )
    if is_one_way:
        assert "cannot import the operator" in err
        return
    (logits,) = outputs(net, state, data, net.feature_layer(layer)).values()
    expected = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        Network.load(tmp_path / "net", device="cpu").predict(data[0]), expected, atol=1e-5
    )


def test_a_trained_run_comes_back_with_its_mean_its_crop_and_its_classes(photo_project, tmp_path):
    run = photo_project.runs[0]
    convnet("export", run, "--format=onnx", "-o", tmp_path / "model.onnx")
    convnet("import", tmp_path / "model.onnx", "-o", tmp_path / "net")
    before, after = Network.load(run, device="cpu"), Network.load(tmp_path / "net", device="cpu")
    pictures = list(photo_project.labels)[::10]
    assert after.label_names == before.label_names
    np.testing.assert_allclose(after.predict(pictures), before.predict(pictures), atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_repeated_modules_become_blocks_that_mean_the_same(seed, tmp_path):
    random, graph, width, names = Random(seed), Graph(), 6, []
    x = graph.start()
    for stage in range(3):
        for number in range(random.randint(2, 3)):
            path, source, before = f"stage{stage}.{number + seed % 2}", x, width
            graph.scope, width = f"/{path}/", random.choice([width, 4, 8])
            x = graph.Relu(graph.Conv(x, graph.weights(2 * width, before, 1, 1, name=f"{path}.wide.weight")))
            size = random.choice([1, 3])
            weights = graph.weights(width, 2 * width, size, size, name=f"{path}.narrow.weight")
            x = graph.Conv(x, weights, pads=[size // 2] * 4)
            names += [f"{path}.wide", f"{path}.narrow"]
            if width != before:
                source = graph.Conv(source, graph.weights(width, before, 1, 1, name=f"{path}.side.weight"))
                names.append(f"{path}.side")
            x = graph.Add(x, source) if width != before or random.random() < 0.7 else x
    graph.scope = ""
    run = imported(graph, classifier(graph, x, width), tmp_path)
    cfg = CfgFile.read(tmp_path / "net/layers.cfg")
    assert "type=block" in cfg.text and cfg.text.count("type=conv") < len(names)
    assert [layer.name for layer in run.net.weight_layers] == ["first", *names, "fc"]
    assert Net.from_cfg(cfg, None, data_spec(SHAPE, 1)).settings() == run.net.settings()


def test_a_batch_norm_stays_one_and_the_net_learns(tmp_path):
    graph = Graph()
    arrays = [
        graph.named(f"bn.{name}", np.full(6, 0.5))
        for name in ("weight", "bias", "running_mean", "running_var")
    ]
    run = imported(
        graph, classifier(graph, graph.BatchNormalization(graph.start(), *arrays, momentum=0.75)), tmp_path
    )
    assert run.net.settings()["bn"]["momStats"] == "0.75"
    net, labels = Network.load(tmp_path / "net", device="cpu"), np.arange(96) % 3
    cases = (
        np.random.default_rng(0).normal(size=(96, *SHAPE))
        + (labels[:, None] == np.arange(4))[..., None, None]
    )
    before, epochs = net.get_weights(), net.fit(cases, labels, epochs=8, rate_factor=50)
    assert epochs[-1].train["logprob"][0] < epochs[0].train["logprob"][0] / 2
    assert all((values != before[key]).any() for key, values in net.get_weights().items())


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (lambda g, x: x, "softmax data cost.logreg"),
        (lambda g, x: g.Softmax(x), "softmax data cost.logreg"),
        (lambda g, x: g.LogSoftmax(x), "softmax data cost.logreg"),
        (lambda g, x: g.Sigmoid(x), "logistic data cost.bce"),
        (lambda g, x: g.MatMul(x, g.weights(3, 1)), "fc logistic data cost.bce"),
    ],
)
def test_only_logits_gain_a_softmax(ending, expected, tmp_path):
    graph = Graph()
    assert (
        kinds(imported(graph, ending(graph, classifier(graph, graph.start())), tmp_path))
        == f"globalpool fc {expected}"
    )


def test_a_model_with_channels_last_takes_them_first_and_flattens_as_it_did(tmp_path):
    graph = Graph((5, 6, 3))
    x = graph.Conv(graph.Transpose("x", perm=[0, 3, 1, 2]), graph.weights(2, 3, 2, 2))
    matrix = graph.random.normal(size=(40, 3)).astype(np.float32)
    x = graph.MatMul(
        graph.Flatten(graph.Transpose(x, perm=[0, 2, 3, 1])), graph.named("dense.weight", matrix)
    )
    assert imported(graph, x, tmp_path).data.inputs[0].shape == (3, 5, 6)
    convnet("export", tmp_path / "net", "--format=safetensors", "-o", tmp_path / "back")
    np.testing.assert_array_equal(load_file(tmp_path / "back")["dense.weight"], matrix)


@pytest.mark.parametrize("shape", [(5, 6, 3), (3, 3, 3), (3, 5, 4), (4, 4, 1)])
def test_an_array_with_channels_last_gives_what_it_gave_the_source(shape, tmp_path):
    graph = Graph(shape)
    x = graph.Transpose(graph.Mul("x", 0.5), perm=[0, 3, 1, 2])
    imported(
        graph, graph.Softmax(classifier(graph, graph.Conv(x, graph.weights(6, shape[2], 2, 2)))), tmp_path
    )
    cases = graph.random.normal(size=(2, *shape)).astype(np.float32)
    (expected,) = onnxruntime.InferenceSession(str(tmp_path / "model.onnx")).run(None, {"x": cases})
    net = Network.load(tmp_path / "net")
    np.testing.assert_allclose(net.predict(cases), expected, atol=1e-6)
    np.testing.assert_allclose(net.predict(iter([cases[:1], cases[1:]])), expected, atol=1e-6)
    if len(set(shape)) > 1:
        np.testing.assert_allclose(net.predict(cases.transpose(0, 3, 1, 2)), expected, atol=1e-6)
    net.fit(cases, [0, 1], rate_factor=0, progress=False)
    np.testing.assert_allclose(net.predict(cases), expected, atol=1e-6)


def test_pictures_need_to_be_told_how_pixels_become_the_input(tmp_path):
    graph, picture = Graph((3, 6, 6)), tmp_path / "picture.png"
    pixels = graph.random.integers(256, size=(6, 6, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(picture)
    to_file = "-o", tmp_path / "rows.csv"
    imported(graph, classifier(graph, graph.start()), tmp_path)
    assert "--mean and --deviation" in convnet("predict", tmp_path / "net", picture, *to_file, status=1)[1]
    convnet(
        "import", tmp_path / "model.onnx", "-o", tmp_path / "pixels", "--mean=120,110,100", "--deviation=60"
    )
    expected = Network.load(tmp_path / "net").predict([((pixels - [120, 110, 100]) / 60).transpose(2, 0, 1)])
    convnet("predict", tmp_path / "pixels", picture, *to_file)
    row = (tmp_path / "rows.csv").read_text().splitlines()[1].split(",")
    assert (int(row[-2]), float(row[-1])) == (expected.argmax(), pytest.approx(expected.max(), abs=1e-5))


def test_training_on_pixels_asks_how_they_become_the_input(small_cifar, tmp_path):
    graph, net = Graph((3, 32, 32)), tmp_path / "net"
    imported(graph, classifier(graph, graph.start()), tmp_path)
    flags = [f"--layer-def={net}", f"--init-from={net}", "--set=fc.outputs=classes", "--epochs=0"]
    flags += [f"--data-path={small_cifar}", "--data-provider=cifar", "--train-range=1", "--test-range=2"]
    assert "takes what its source took" in convnet("train", *flags, "--device=cpu")[1]
    assert not convnet("train", *flags, "--device=cpu", "--set=data.deviation=58")[1]


@pytest.mark.parametrize(("depth", "rate"), [(2, 1e-3), (9, 1e-6)])
def test_a_deep_net_without_norms_gets_rates_that_it_stands(depth, rate, tmp_path):
    graph = Graph()
    x = graph.start()
    for _ in range(depth):
        x = graph.Relu(graph.Conv(x, graph.weights(6, 6, 1, 1)))
    rates = {
        key: rule.rate for key, rule in imported(graph, classifier(graph, x), tmp_path).net.rules.items()
    }
    assert rates.pop("fc/weights/0") == rates.pop("fc/biases") == 1e-3 and set(rates.values()) == {rate}


def test_an_open_size_must_be_given(tmp_path):
    graph = Graph((4, "height", "width"))
    output = classifier(graph, graph.start())
    assert "takes inputs of 4x?x?; say which with --input-shape" in refusal(graph, output, tmp_path)
    assert "cannot change" in refusal(graph, output, tmp_path, "--input-shape=3x8x8")
    assert imported(graph, output, tmp_path, "--input-shape=4x8x9").data.inputs[0].shape == (4, 8, 9)


@pytest.mark.parametrize(
    ("middle", "operator", "cause"),
    [
        (lambda g, x: g.Elu(x), "Elu", "no layer does that"),
        (lambda g, x: g.Erf(x), "Erf", "erf, outside a GELU, is no layer's job"),
        (lambda g, x: g.Div(x, g.Sigmoid(x)), "Div", "power or quotient"),
        (lambda g, x: g.Concat(x, x, axis=2), "Concat", "along the channels"),
        (lambda g, x: g.Softmax(x, axis=1), "Softmax", "all the values of a case"),
        (lambda g, x: g.ReduceMean(x, [0]), "ReduceMean", "across the cases"),
        (lambda g, x: g.Reshape(x, [-1, 3, 6, 6]), "Reshape", "across the cases"),
        (lambda g, x: g.Reshape(x, [0, 7, 7]), "Reshape", "do not suit each other"),
        (lambda g, x: g.Pad(x, [0, 0, 1, 1] * 2, mode="reflect"), "Pad", "by a constant only"),
        (lambda g, x: g.MaxPool(g.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[3, 3]), "Pad", "padding"),
        (
            lambda g, x: g.Conv(g.Transpose(x, perm=[0, 1, 3, 2]), g.weights(6, 6, 1, 1)),
            "Conv",
            "in an order",
        ),
        (lambda g, x: g.Conv(x, g.weights(6, 5, 1, 1)), "Conv", "do not suit its input"),
        (lambda g, x: g.Mul(x, g.weights(6, 6)), "Mul", "one value for each channel"),
    ],
)
def test_an_unsupported_operator_is_named_with_its_place(middle, operator, cause, tmp_path):
    graph = Graph()
    x, graph.scope = graph.start(), "/body/body.2/"
    x, graph.scope = middle(graph, x), ""
    message = refusal(graph, classifier(graph, x), tmp_path)
    assert (
        f"the operator {operator} " in message and f"/body/body.2/{operator}_" in message and cause in message
    )


def test_an_import_that_disagrees_is_not_written(tmp_path, monkeypatch):
    from cudaconvnet.importing.onnx_operators import OPERATORS

    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["Abs"])
    graph = Graph()
    assert "does not compute what model.onnx does" in refusal(graph, graph.Relu(graph.start()), tmp_path)


def test_without_a_runtime_it_says_that_it_has_not_checked(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    graph = Graph()
    out, _ = convnet("import", graph.save(tmp_path / "model.onnx", graph.start()), "-o", tmp_path / "net")
    assert "Not checked against the source" in out


def test_weights_in_a_file_of_their_own_must_lie_beside_the_model(tmp_path):
    graph, folder = Graph(), tmp_path / "inner"
    folder.mkdir()
    path = graph.save(
        folder / "m.onnx", graph.start(), save_as_external_data=True, location="w", size_threshold=0
    )
    convnet("import", path, "-o", tmp_path / "net")
    (folder / "w").rename(tmp_path / "w")
    for location in "w", "../w", str(tmp_path / "w"):
        model = onnx.load(path, load_external_data=False)
        next(e for e in model.graph.initializer[0].external_data if e.key == "location").value = location
        path.write_bytes(model.SerializeToString())
        assert "cannot read" in convnet("import", path, "-o", tmp_path / "other", status=1)[1]


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_file_gets_one_message_or_comes_in(seed, tmp_path):
    random, graph = Random(seed), Graph()
    path = graph.save(
        tmp_path / "m.onnx", classifier(graph, random.choice([*SPELLINGS.values()])(graph, graph.start()))
    )
    content = bytearray(path.read_bytes())
    for _ in range(2):
        content[random.randrange(400) if random.random() < 0.7 else -random.randrange(120)] = (
            random.randrange(128)
        )
    path.write_bytes(content[: random.choice([len(content)] * 7 + [0, 100])])
    assert main(["import", str(path), "-o", str(tmp_path / "net"), "--no-check"]) == (
        not (tmp_path / "net").exists()
    )
