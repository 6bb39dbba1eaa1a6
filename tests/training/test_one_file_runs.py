"""Runs of a net whose one file holds blocks and rates."""

import shutil
from pathlib import Path

import pytest

from cudaconvnet.runs import checkpoint
from projects import assert_same_run, attempt, run

NET = """[DEFAULT]\nepsW=0.01\nepsB=0.01\nmomW=0.9\nmomB=0.9\nwc=0
[data]\ntype=data\ndataIdx=0\nnormalize=1
[labels]\ntype=data\ndataIdx=1
[body]\ntype=unit\nrepeat=2\nwidth=4
[scores]\ntype=fc\noutputs=classes
[probs]\ntype=softmax
[logprob]\ntype=cost.logreg\ninputs=labels,probs\ncoeff=1
[unit]\ntype=block\nwidth=
[unit.conv]\ntype=conv\nfilters=%(width)s\nfilterSize=3\nstride=3\ninit=he\nneuron=relu
"""


@pytest.fixture
def single(project):
    project.layers.write_text(NET)
    project.flags.remove(f"--layer-params={project.params}")
    return project


def rates(saved):
    return [layer.rates[0] for layer in saved.net.weight_layers]


def test_it_resumes_to_the_bit_with_or_without_its_file(single):
    whole = single.train("--epochs=3", "--set=body.repeat=3")
    first = single.train("--epochs=1", "--set=body.repeat=3")
    run("-f", first.folder, "--epochs=2")
    single.layers.unlink()
    assert run("-f", first.folder, "--epochs=3").err == whole.err == ""
    assert_same_run(first.saved, whole.saved)


@pytest.mark.parametrize("named", [False, True])
def test_edited_rates_count_on_resuming(single, named):
    folder = single.train("--epochs=1", "--set=scores.epsW=0.005").folder
    single.layers.write_text(
        NET.replace("epsW=0.01", "epsW=0.002").replace("normalize=1", "normalize=1\npad=1")
    )
    saved = run("-f", folder, "--epochs=2", *[f"--layer-def={single.layers}"] * named).saved
    assert rates(saved) == [0.002, 0.002, 0.005] and saved.net["data"].pad == 1
    single.layers.write_text(NET)
    saved = run("-f", folder, "--epochs=3").saved
    assert rates(saved) == [0.01, 0.01, 0.005] and saved.net["data"].pad == 0


def test_an_edited_net_stops_training_but_not_a_test(single):
    folder = single.train("--epochs=1").folder
    single.layers.write_text(NET.replace("width=4", "width=5").replace("epsW=0.01", "epsW=0.002"))
    attempt("-f", folder, "--epochs=2").failed_with("filters=5", "A run keeps its net")
    run("-f", folder, "--test-only=1")
    single.layers.write_text(NET.replace("epsW=0.01", "epsW=fast"))
    attempt("-f", folder, "--epochs=2").failed_with("line 2", "expected a number")


def test_a_parameter_file_may_be_added_and_both_edited(single):
    folder = single.train("--epochs=1").folder
    single.params.write_text("[DEFAULT]\nepsW=0.003\n[body]\nepsW=0\n")
    assert rates(run("-f", folder, "--epochs=2", f"--layer-params={single.params}").saved) == [0, 0, 0.003]
    single.params.write_text("[body.1]\nepsW=0\n")
    single.layers.write_text(NET.replace("epsW=0.01", "epsW=0.002"))
    assert rates(run("-f", folder, "--epochs=3").saved) == [0.002, 0, 0.002]


def test_another_projects_file_does_not_lend_its_rates(single, monkeypatch):
    monkeypatch.chdir(single.folder)
    folder = single.train("--epochs=1", "--layer-def=layers.cfg").folder
    Path("other").mkdir()
    monkeypatch.chdir("other")
    Path("layers.cfg").write_text(NET.replace("epsW=0.01", "epsW=0.002"))
    attempt("-f", folder, "--epochs=2").failed_with("name the right one with --layer-def")


def test_a_sweep_over_an_argument_resumes(single):
    run("sweep", *single.flags, "--epochs=1", "--grid=body.repeat=1,2")
    (sweep,) = single.saves.iterdir()
    shutil.rmtree(checkpoint.runs_in(sweep)[-1])
    run("sweep", "-f", sweep)
    assert [len(rates(checkpoint.load(folder))) for folder in checkpoint.runs_in(sweep)] == [2, 3]


def test_it_exports(single):
    pytest.importorskip("onnx")
    folder = single.train("--epochs=1").folder
    run("export", folder, "--format=onnx", "-o", single.folder / "net.onnx")
    assert b"body.1.conv" in (single.folder / "net.onnx").read_bytes()


def test_a_shipped_net_trains_and_resumes_by_name(single):
    flags = ["--layer-def=resnet20", "--layer-path=absent", "--set=layer?.repeat=1", "--train-range=1"]
    flags += [f"--save-file={single.folder / 'run'}"]
    single.train(*flags, "--epochs=1")
    resumed = single.train(*flags, "--epochs=2")
    assert resumed.err == "" and resumed.saved.position.epoch == 2 and "layer3.0.add" in resumed.saved.net
