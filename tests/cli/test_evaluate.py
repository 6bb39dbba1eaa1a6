"""`convnet evaluate`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cudaconvnet import Network
from pictures import convnet, last_test, read_csv
from projects import attempt, run

# Its answer is the brightest channel.
BY_COLOUR = """
[DEFAULT]
epsW=0\nepsB=0\nmomW=0\nmomB=0\nwc=0
[data]\ntype=data\ndataIdx=0
[colour]\ntype=globalpool\npool=avg
[scores]\ntype=fc\noutputs=3\ninitW=0.1
[probs]\ntype=softmax
[labels]\ntype=data\ndataIdx=1
[logprob]\ntype=cost.logreg\ninputs=labels,probs\ncoeff=1
"""
COLOURS = {"red": ["red", "red", "red", "lime"], "green": ["lime", "blue"], "blue": ["blue"]}


def save_net(names=("red", "green", "blue")):
    net = Network.from_cfg(BY_COLOUR, shapes=[(3, 4, 4), 1], mean=0, label_names=names, device="cpu")
    net.set_weights({"scores/weights/0": np.eye(3) * np.log(2) / 255})  # so 1/2, 1/4 and 1/4
    net.save("net")


@pytest.fixture
def colours(tmp_path, monkeypatch):
    """The net's classes are not in the order of their names."""
    monkeypatch.chdir(tmp_path)
    save_net()
    for label, painted in COLOURS.items():
        Path("photos", label).mkdir(parents=True)
        for number, colour in enumerate(painted):
            Image.new("RGB", (6, 5), colour).save(f"photos/{label}/{label}{number}.png")


def evaluate(net, source, *flags, output="metrics.json"):
    result = run("evaluate", net, source, "-o", output, "--device=cpu", "--threads=1", *flags)
    return json.loads(Path(output).read_text("utf-8")), result


def test_values_by_hand(colours):
    found, result = evaluate("net", "photos", "--predictions=files.csv")
    assert found["confusion_matrix"] == [[3, 1, 0], [0, 1, 1], [0, 0, 1]]
    assert found["classes"] == [
        {"name": "red", "precision": 1, "recall": 3 / 4, "f1": 6 / 7, "count": 4},
        {"name": "green", "precision": 1 / 2, "recall": 1 / 2, "f1": 1 / 2, "count": 2},
        {"name": "blue", "precision": 1 / 2, "recall": 1, "f1": 2 / 3, "count": 1},
    ]
    assert (found["accuracy"], found["balanced_accuracy"], found["top5_accuracy"]) == (5 / 7, 3 / 4, 1)
    assert found["loss"] == pytest.approx(9 * np.log(2) / 7, rel=1e-5)
    assert "green 50.0% 50.0% 50.0% 2 blue" in " ".join(result.out.split())
    header, *rows = read_csv(Path("files.csv").read_text("utf-8"))
    assert header[:3] == ["path", "true_class", "predicted_class"] and len(rows) == 7
    assert [str(Path("photos/red/red3.png")), "red", "green", "0.500000", "0.250000"] in rows
    assert Network.load("net", device="cpu").metrics("photos").to_json().items() <= found.items()


def test_a_pipe_gets_only_the_json(colours, capsys):
    assert convnet("evaluate", "net", "photos", "-o", "-", "--device=cpu") == 0
    assert json.loads(capsys.readouterr().out)["count"] == 7


def test_every_form_of_source_gives_the_same(colours):
    expected, _ = evaluate("net", "photos")
    files = [(path.stem, path.parent.name) for path in Path("photos").glob("*/*")]
    rows = [f"{name};x;{label.title()} " for name, label in [*files, files[0]]]
    Path("table.csv").write_text("\r\n".join(["id;note;kind", *rows]), "utf-8-sig", newline="")
    found, result = evaluate("net", "table.csv", "--label-column=kind", "--pictures=photos")
    assert found == expected and "'Blue' as 'blue'" in result.err and "Counting once" in result.err
    attempt("evaluate", "net", "table.csv", "--labels=exact").failed_with("no class 'Blue'")

    shutil.copytree("photos", "parts/val")
    shutil.copytree("photos", "parts/train", ignore=lambda _, names: [n for n in names if "1" in n])
    found, result = evaluate("net", "parts")
    assert found == expected and "not its 5 training pictures" in result.err


def test_some_of_the_classes_keep_their_names(colours):
    shutil.rmtree("photos/red")
    shutil.rmtree("photos/green")
    found, _ = evaluate("net", "photos")
    assert found["accuracy"] == 1 and [each["name"] for each in found["classes"]] == ["blue"]


@pytest.mark.parametrize(
    ("names", "phrase"),
    [
        (["red", "green", "cyan"], "no class 'blue'"),
        ([], "no class 'blue', 'green', 'red'"),
        (["Blue", "BLUE", "red"], "may be the net's class 'Blue' or its 'BLUE'"),
    ],
)
def test_classes_are_never_matched_by_position(colours, names, phrase):
    save_net(names)
    attempt("evaluate", "net", "photos", "-o", "metrics.json").failed_with(phrase)
    assert not Path("metrics.json").exists()


def test_ids_that_two_folders_share_need_their_folder(colours):
    for folder, colour in ("train", "red"), ("test", "blue"):
        Path(folder).mkdir()
        for name in "a", "b":
            Image.new("RGB", (4, 4), colour).save(f"{folder}/{name}.png")
    Path("answers.csv").write_text("id,label\na,blue\nb,blue\n")
    attempt("evaluate", "net", "answers.csv").failed_with("--pictures")
    assert evaluate("net", "answers.csv", "--pictures=test")[0]["accuracy"] == 1


def test_an_unreadable_picture_is_named_and_left_out(colours):
    Path("photos/red/red3.png").write_bytes(b"no picture")
    result = attempt("evaluate", "net", "photos", "-o", "metrics.json", "--device=cpu").err
    found = json.loads(Path("metrics.json").read_text())
    assert "red3.png" in result and "Error: 1 of 7 pictures" in result
    assert (found["count"], found["unreadable"], found["accuracy"]) == (6, 1, 5 / 6)


@pytest.mark.parametrize(
    "flags",
    [["-o", "net"], ["-o", "photos/red/red0.png"], ["--predictions=photos"], ["-o=x", "--predictions=x"]],
)
def test_no_input_is_overwritten(colours, flags):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    attempt("evaluate", "net", "photos", *flags).failed_with()
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("multiview", [False, True])
def test_the_test_pictures_give_the_runs_own_figure(photo_project, tmp_path, monkeypatch, multiview):
    monkeypatch.chdir(tmp_path)
    with open("held-out.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([path, photo_project.labels[path]] for path in photo_project.test_files)
    folder = photo_project.runs[multiview]
    found, result = evaluate(folder, "held-out.csv", "--predictions=files.csv", *["--multiview"] * multiview)
    assert (found["loss"], 1 - found["accuracy"]) == pytest.approx(last_test(folder), abs=1e-5)
    assert (found["trained_on"], found["chose_checkpoint"]) == (0, 0) and "lower" not in result.out
    assert "'=1+1" in {row[1] for row in read_csv(Path("files.csv").read_text("utf-8"))}


def test_it_says_which_pictures_trained_the_net_or_chose_it(photo_project, tmp_path):
    source, output = photo_project.folder / "photos" / "labels.csv", tmp_path / "metrics.json"
    found, result = evaluate(photo_project.runs[0], source, output=output)
    assert (found["trained_on"], found["chose_checkpoint"]) == (72, 0)
    assert f"other 48 its accuracy is {1 - last_test(photo_project.runs[0])[1]:.2%}" in result.out
    found, result = evaluate(photo_project.runs[0] / "best", source, output=output)
    assert found["chose_checkpoint"] == 48 and "chosen by its score on 48 of these 120" in result.out
    found, result = evaluate(photo_project.runs[0] / "best", source, "--data-path=gone", output=output)
    assert found["trained_on"] is found["chose_checkpoint"] is None and "was not checked" in result.out


def test_batches_of_jpegs_are_recognised_and_reported(colours):
    run("make-data", "photos", "-o", "data", "--jpeg", "--size=8")
    Path("net.cfg").write_text(BY_COLOUR.replace("initW=0.1", "initW=0.001"))
    run("--data-path=data", "--layer-def=net.cfg", "--epochs=1", "--save-file=jpeg", "--device=cpu")
    assert evaluate("jpeg", "photos")[0]["trained_on"] >= 3
    pytest.importorskip("matplotlib")
    run("report", "jpeg", "--device=cpu")
    assert "Where the net looked" in Path("report.html").read_text("utf-8")
