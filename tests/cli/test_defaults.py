"""The flags that a command may leave out, since its data tells them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from cudaconvnet import ConvnetError, Network
from cudaconvnet.data.providers import layout
from cudaconvnet.options import flags
from cudaconvnet.options.settings import Options
from cudaconvnet.support import pickles
from cudaconvnet.training import defaults
from projects import NET, assert_same_run, attempt, run

TOLD = "--save-path", "--data-provider", "--train-range", "--test-range"


def told(folder, *words):
    options = defaults.from_data(Options().with_given(data_path=str(folder), **flags.parse(words)))
    return options.dp_type, options.train_batch_range, options.test_batch_range


def folder_of(path, batches, **meta):
    (path / "batches.meta").write_bytes(pickles.dumps({"label_names": ["a", "b"], **meta}))
    for name in batches:
        (path / (name if isinstance(name, str) else f"data_batch_{name}")).touch()
    return path


def test_the_short_command_is_the_long_one_and_overwrites_nothing(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    short = [flag for flag in project.flags if not flag.startswith(TOLD)]
    first, second = run(*short, "--epochs=1"), run(*short, "--epochs=1")
    assert first.folder != second.folder and first.folder.parent == Path("runs")
    assert_same_run(first.saved, project.train("--train-range=1-5", "--epochs=1").saved)
    assert (first.saved.options.dp_type, first.saved.options.test_batch_range) == ("cifar", (6,))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], ("cifar", (1, 2, 3, 4, 5), (6,))),
        (["--test-range=5"], ("cifar", (1, 2, 3, 4), (5,))),
        (["--train-range=2-3"], ("cifar", (2, 3), (6,))),
        (["--crop-border=2"], ("cifar-cropped", (1, 2, 3, 4, 5), (6,))),
        (["--train-range=1-6", "--test-range=6"], ("cifar", (1, 2, 3, 4, 5, 6), (6,))),
    ],
)
def test_cifar(tiny_data, words, expected):
    assert told(tiny_data, *words) == expected


def test_no_default_overlaps_the_other_range(tiny_data):
    for first in range(1, 7):
        for last in range(first, 7):
            for flag in "--train-range", "--test-range":
                try:
                    _, train, test = told(tiny_data, f"{flag}={first}-{last}")
                except ConvnetError as error:
                    assert "give --t" in str(error)
                else:
                    assert train and test and not set(train) & set(test)
                    assert flag == "--train-range" or 6 not in train


@pytest.mark.parametrize(
    ("batches", "meta", "expected"),
    [
        ([1, 2, 3, 4, 5, "test_batch"], {"num_vis": 3072}, ("cifar", (1, 2, 3, 4, 5), (6,))),
        ([0, 1, 1000, 1001], {"dp_type": "image"}, ("image", (0, 1), (1000, 1001))),
        ([1, 2, 3], {"num_vis": 3072}, "give --test-range; it has batches 1-3"),
        ([1, 2, 3, 4, 5, 6], {"dp_type": "image-set", "fit": "crop"}, "give --test-range"),
        ([1, 2, 3, 4, 5, 6], {"dp_type": "planted:Provider"}, "may not import code"),
    ],
)
def test_other_layouts(tmp_path, batches, meta, expected):
    if isinstance(expected, str):
        with pytest.raises(ConvnetError, match=expected):
            told(folder_of(tmp_path, batches, **meta))
    else:
        assert told(folder_of(tmp_path, batches, **meta)) == expected


def test_mnist(tmp_path):
    for part, cases in ("train", 20_001), ("t10k", 5):
        for name, shape in ("images", (cases, 1, 1)), ("labels", (cases,)):
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            (tmp_path / f"{part}-{name}-idx{len(shape)}-ubyte").write_bytes(header + bytes(cases))
    assert told(tmp_path) == ("mnist", (1, 2, 3), (4,))


def test_make_datas_folder_with_several_test_batches(photo_project, tmp_path, monkeypatch):
    monkeypatch.setattr("cudaconvnet.data.datasets.batch_files._MOST_CASES", 25)
    source, data = photo_project.folder / "photos" / "labels.csv", tmp_path / "data"
    printed = run("make-data", source, "-o", data, "--size=4", "--test-fraction=0.4").out
    assert "--train-range=1-3 --test-range=4-5" in printed
    assert told(data) == ("image-set", (1, 2, 3), (4, 5))
    files, listed = layout.held_out_files(data), (data / "test-files.txt").read_text("utf-8").splitlines()
    assert files[4] + files[5] == listed
    (data / "test-files.txt").write_text("".join(f"{line}\n" for line in listed[1:]), "utf-8")
    assert layout.held_out_files(data) == {}


def test_a_dummy_needs_no_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg = f"--layer-def={NET / 'layers.cfg'}", f"--layer-params={NET / 'params.cfg'}"
    first = run(*cfg, "--data-provider=dummy-cn-192", "--epochs=1", "--device=cpu")
    assert run("-f", first.folder, "--epochs=2").saved.position.epoch == 2
    attempt(*cfg).failed_with("a new run needs --data-path (")
    attempt(*cfg, "--data-path=nowhere").failed_with("nowhere does not exist")


def test_a_net_from_python_goes_on_with_a_data_path_alone(tiny_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [shutil.copy(NET / name, tmp_path) for name in ("layers.cfg", "params.cfg")]
    Network.from_cfg(*files, [(3, 32, 32), 1], device="cpu").save("net")
    result = run("-f", "net", f"--data-path={tiny_data}", "--epochs=1")
    assert result.folder.parent == Path("runs") and result.saved.position[:2] == (1, 5)
