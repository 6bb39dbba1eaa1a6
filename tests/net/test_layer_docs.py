"""The pages on layers, cfg files, examples and export are current, and their code runs."""

import re
import runpy
import shlex
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.net import Net
from cudaconvnet.runs import checkpoint
from nets import EXAMPLE_PAIRS, EXAMPLES, MODERN_PAIRS, ROOT, build, convnet, data_spec, example_net

DOCS = ROOT / "docs"
SHORT_RUN = ["--train-range=1", "--epochs=1", "--mini=8", "--device=cpu", "--seed=1"]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", next(DOCS.rglob(page)).read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


def arguments(command):
    return shlex.split(re.sub(r"^(python convnet\.py|convnet) ", "", command))


def example_command(name):
    (command,) = [c for c in blocks("examples.md", "sh") if f"/layer-params-{name}.cfg " in c]
    return command


def train(command, *flags):
    out, err = convnet(*arguments(command), *SHORT_RUN, *flags)
    assert not err
    return out.split("Saved checkpoint to ")[1].splitlines()[0]


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch, small_cifar):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.copytree(EXAMPLES, "example-layers")
    shutil.copytree(small_cifar, "data/cifar-10-py-colmajor")


def test_the_layer_reference_is_current():
    page = runpy.run_path(str(DOCS / "make_layers.py"))["page"]()
    assert (DOCS / "reference/layers.md").read_text("utf-8") == page, "run `python docs/make_layers.py`"


def test_the_command_in_the_readme():
    command, on_photos = blocks("../README.md", "sh")
    assert on_photos.split()[2:] == ["train", "photos", "-o", "run"]  # which the guide's test runs
    assert checkpoint.load(Path(train(command))).state


def test_the_init_functions_and_the_gradient_check():
    Path("my_init.py").write_text(*blocks("layers.md", "python"))
    functions = "initWFunc=my_init.weights(2) initBFunc=my_init.biases initCFunc=my_init.connections"
    net = build(
        f"y conv inputs=data channels=4 filters=99 groups=2 randSparse=1 filterSize=2 {functions}", 16
    )
    assert net["y"].connections == ((0, 1, 2, 3),)
    assert net.initial_state(0)["y/weights/0"].std() == pytest.approx(0.5, rel=0.1)
    (command,) = blocks("layers.md", "sh")
    assert convnet(*arguments(command), "--device=cpu", "--seed=1")[0].endswith("ALL 6 TESTS PASSED\n")


def test_the_pair_gives_the_table_shown():
    *pair, _ = blocks("nets.md", "ini")
    for name, text in zip(["layers.cfg", "params.cfg"], pair, strict=True):
        Path(name).write_text(text)
    out, err = convnet(*arguments(*blocks("nets.md", "sh")))
    assert out.startswith(*blocks("nets.md", "text"))
    assert not err


def write_mnist(folder):
    folder.mkdir()
    for part in "train", "t10k":
        pixels = np.random.default_rng(0).bytes(10 * 28 * 28)
        (folder / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 10, 28, 28) + pixels)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 10) + bytes(range(10)))
    return [f"--data-path={folder}", "--test-range=2"]


@pytest.mark.parametrize("name", [name for name in EXAMPLE_PAIRS if name != "gc"])
def test_each_example_trains_by_its_command(name):
    command, (_, parameters, provider) = example_command(name), EXAMPLE_PAIRS[name]
    assert re.search("# Train with (.*)", parameters.read_text())[1] in command
    run = checkpoint.load(train(command, *(write_mnist(Path("mnist")) if provider == "mnist" else [])))
    assert run.options.dp_type == provider
    assert all(values.any() for values in run.state.values())


@pytest.mark.parametrize("name", MODERN_PAIRS)
def test_each_modern_example_trains_by_its_command(name):
    """For two steps, which leave no time for a warm-up, so at a lower rate."""
    command = example_command(name)
    assert re.search("# Train with (.*)", MODERN_PAIRS[name][1].read_text())[1] in command
    out, err = convnet(*arguments(command), *SHORT_RUN, "--lr-steps=0:0.01", "--set=data.testFlip=0")
    assert not err and out.splitlines()[-1].startswith("Test accuracy")
    run = checkpoint.load(out.split("Saved checkpoint to ")[1].splitlines()[0])
    assert [key for key, values in run.state.items() if not values.any()] == ["whiten/weightsInc/0"] * (
        name != "resnet18"
    )


def test_the_residual_block():
    stem = "[data]\ntype=data\ndataIdx=0\n[stem]\ntype=conv\ninputs=data\nfilters=16\nfilterSize=1\nbias=0\n"
    rules = "[DEFAULT]\nepsW=0.1\nmomW=0.9\nwc=0\n[stem]\n[conv1]\n[norm1]\nepsB=0.1\nmomB=0.9\n"
    _, _, block = blocks("nets.md", "ini")
    net = Net.from_cfg(CfgFile("layers", stem + block), CfgFile("params", rules), data_spec((3, 8, 8)))
    assert net["block1_neuron"].shape == (16, 8, 8)


def test_every_example_file_is_covered():
    large = {path for name in ("alexnet", "vgg16") for path in EXAMPLES.glob(f"*-{name}.cfg")}
    small = {path for *pair, _ in (EXAMPLE_PAIRS | MODERN_PAIRS).values() for path in pair}
    assert small | large == set(EXAMPLES.glob("*.cfg"))  # tests/data/test_large_nets.py has the large


def test_the_twins_differ_only_in_dropout():
    twin = example_net("no-dropout").layers
    assert (
        example_net("dropout").layers != twin == example_net("dropout").with_overrides(["*.dropout=0"]).layers
    )


def test_export(capsys):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    folder = train(example_command("conv-local-13pct"))
    for command in blocks("export.md", "sh"):
        convnet(*(folder if word == "RUN" else word for word in arguments(command)))
    assert checkpoint.load("classic").classic
    exec(*blocks("export.md", "python"), {})
    assert capsys.readouterr().out.count("'generated ") == 5
