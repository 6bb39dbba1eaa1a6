"""Runs the commands and the code of the training pages, on a few generated images in CIFAR-10's place."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from cudaconvnet.data.providers.generated import write_generated
from cudaconvnet.options.settings import FLAGS
from projects import run

ROOT = Path(__file__).parents[2]


def blocks(page):
    text = next((ROOT / "docs").rglob(page)).read_text(encoding="utf-8")
    return re.findall(r"^```(sh|python)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


class Reader:
    """Types what a page shows, with the folders that its commands have made for RUN and SWEEP."""

    def __init__(self):
        self.words, self.variables, self.commands = {}, {}, 0

    def follow(self, language, code):
        if language == "python":
            exec(self.fill(code), self.variables)
        elif code.startswith("FLAGS="):
            self.words["$FLAGS"] = " ".join(shlex.split(code)[0].removeprefix("FLAGS=").split())
        else:
            for line in code.replace("\\\n", "").splitlines():
                self.type(line)

    def fill(self, code):
        for word, text in self.words.items():
            code = code.replace(word, text)
        return code

    def type(self, line):
        python, launcher, *arguments = shlex.split(self.fill(line))
        assert (python, launcher) == ("python", "convnet.py")
        result = run(*arguments)
        assert result.err == ""
        self.commands += 1
        if "\nSaving " in f"\n{result.out}":
            self.words["SWEEP" if arguments[0] == "sweep" else "RUN"] = result.folder.as_posix()


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "example-layers", "example-layers")
    write_generated("data/cifar-10-py-colmajor", cases=16)  # on 4, the example nets often diverge
    Path("tmp").mkdir()
    return Reader()


def test_training_and_checkpoints(reader):
    # At the rates for 50,000 images, 140 epochs on 80 diverge for some seeds.
    parameters = Path("example-layers/layer-params-19pct.cfg")
    parameters.write_text(parameters.read_text().replace("epsW=0.001", "epsW=0.0001"))
    first, *others = blocks("training.md")
    for block in [first, *blocks("checkpoints.md"), *others]:
        reader.follow(*block)
    assert reader.commands == 3 and "document" in reader.variables


def test_experiments(reader):
    for block in [*blocks("experiments.md"), *blocks("sweeps.md"), *blocks("runs.md")]:
        reader.follow(*block)
    assert reader.commands == 7 and "lines" in reader.variables


def test_augmentation(project):
    text = (ROOT / "docs/reference/augmentation.md").read_text(encoding="utf-8")
    definition, parameters = re.findall(r"^```ini\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    project.layers.write_text(
        project.layers.read_text().replace("[data]\ntype=data\ndataIdx=0\n", definition)
    )
    project.params.write_text(f"{project.params.read_text()}\n{parameters}")
    result = project.train()
    assert result.err == "" and result.saved.net["data"].means and result.saved.net.shuffles


def test_python(reader):
    for name, colour in ("cat/001.jpg", "red"), ("dog/rex.JPG", "blue"):
        Path("photos", name).parent.mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(Path("photos", name))
    shutil.copytree("photos", "new-photos")
    for block in blocks("python.md"):
        reader.follow(*block)
    assert reader.variables["probabilities"].sum(axis=1) == pytest.approx(1, abs=1e-5)


def test_every_flag_is_in_the_reference():
    text = (ROOT / "docs/reference/flags.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `(-[-\w]+)", text, re.MULTILINE) == [flag.flag for flag in FLAGS.values()]
