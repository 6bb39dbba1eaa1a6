"""--set, the best checkpoint, early stopping, --init-from and `convnet sweep`."""

import csv
import math
import signal
import statistics

import numpy as np
import pytest

from cudaconvnet.data.providers.image_batches import ImageBatches
from cudaconvnet.engine.model import Model
from cudaconvnet.runs import checkpoint
from cudaconvnet.training.recorders import JsonLines
from projects import assert_same_run, attempt, bits, names, run


def errors(saved):
    return [test.costs["logprob"][1] for test in saved.test_history]


def test_set_equals_editing_the_files(project):
    overridden = project.train("--set=hidden.outputs=12", "--set=conv.epsW=0.00001").saved
    project.layers.write_text(project.layers.read_text().replace("outputs=16", "outputs=12"))
    project.params.write_text(project.params.read_text().replace("0.00002", "0.00001"))
    assert_same_run(overridden, project.train().saved)


def test_the_best_checkpoint_is_kept_across_a_resume(anywhere):
    first = anywhere.train("--keep-best", "--test-freq=3", "--epochs=12")
    result = run("-f", first.folder, "--epochs=14", "--lr-steps=12:0")  # nothing can improve any more
    best, history = checkpoint.load(first.folder / "best"), errors(result.saved)
    assert best.position[:2] == (history.index(min(history)) + 1, 3)
    assert f"Best test: {min(history):f} at {best.position.epoch}.3" in result.out
    assert_same_run(best, anywhere.train(f"--epochs={best.position.epoch}").saved)
    assert run("-f", first.folder / "best", "--epochs=14").folder != first.folder


def test_early_stopping(anywhere):
    result = anywhere.train("--patience=3", "--test-freq=3", "--epochs=99", "--lr-steps=0:0")
    assert "Stopped early: no test has improved on 1.3" in result.out
    assert names(result.folder)[-1] == "4.3"
    assert "stopped early" in run("-f", result.folder).out
    assert run("-f", result.folder, "--patience=0", "--epochs=5").saved.position.epoch == 5


def test_init_from_copies_what_matches_in_name_and_shape(project):
    donor = project.train()
    frozen = ["--set=hidden.outputs=12", "--lr-steps=0:0", "--seed=8"]
    result, fresh = project.train(*frozen, f"--init-from={donor.folder}"), project.train(*frozen).saved
    assert "Copied conv from" in result.out and "not hidden, scores" in result.out
    copied = {key: bits(donor.saved)[key] for key in ("conv/weights/0", "conv/biases")}
    assert bits(result.saved) == bits(fresh) | copied
    other = ["--set=conv.filters=4", "--set=pool.channels=4", f"--init-from={donor.folder}"]
    project.attempt(*frozen, *other).failed_with("no layer of")
    attempt("-f", result.folder, "--epochs=3", f"--init-from={donor.folder}").failed_with("give one of them")


GRID = ["--grid=scores.epsW=0.004,0.001", "--grid=hidden.outputs=16,12", "--seeds=1-2"]


def results(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def ranking(result):
    return [line.split() for line in result.out.partition("\nRank ")[2].splitlines()[1:-1]]


def test_each_trial_equals_its_own_command_and_they_are_ranked(anywhere):
    result = run("sweep", *anywhere.flags, *GRID)
    rows, scores = results(result.folder), {}
    assert len({row["folder"] for row in rows}) == 8
    for row in rows:
        overrides = tuple(f"{key}={row[key]}" for key in ("scores.epsW", "hidden.outputs"))
        alone = anywhere.train(*(f"--set={text}" for text in overrides), f"--seed={row['seed']}").saved
        assert_same_run(checkpoint.load(result.folder / row["folder"]), alone)
        assert float(row["score"]) == pytest.approx(errors(alone)[-1], abs=1e-6)
        scores.setdefault(overrides, []).append(errors(alone)[-1])
    table = ranking(result)
    assert [float(line[2]) for line in table] == sorted(float(line[2]) for line in table)
    for _, _, mean, deviation, *_, first, second in table:
        expected = statistics.mean(scores[first, second]), statistics.stdev(scores[first, second])
        assert (float(mean), float(deviation)) == pytest.approx(expected, abs=1e-6)


def test_a_sweep_reads_its_data_once_and_keeps_its_engine(anywhere, monkeypatch):
    calls = []
    for owner, name in [(ImageBatches, "load"), (Model, "upload"), (Model, "_start_engine")]:

        def counted(*arguments, name=name, usual=getattr(owner, name)):  # noqa: B008
            calls.append(name)
            return usual(*arguments)

        monkeypatch.setattr(owner, name, counted)
    run("sweep", *anywhere.flags, "--grid=*.epsW=0.00001,0.00002", "--grid=*.wc=0,0.1", "--seeds=1,5")
    assert [calls.count(name) for name in ("load", "upload", "_start_engine")] == [4, 4, 1]


def test_a_sweep_ranks_an_infinite_score_last(project, monkeypatch):
    scores = iter([math.inf, 1.0, 2.0, 3.0])
    monkeypatch.setattr("cudaconvnet.training.sweep.score", lambda *_: next(scores))
    result = run("sweep", *project.flags, "--grid=scores.epsW=0.001,0.004", "--seeds=1-2", "--epochs=1")
    assert [line[2] for line in ranking(result)] == ["2.500000", "inf"]


def test_a_sweep_survives_a_diverging_trial(anywhere):
    result = run("sweep", *anywhere.flags, "--grid=scores.epsW=1e9,0.004")
    assert [row["status"] for row in results(result.folder)] == ["diverged", "finished"]
    assert [line[-1] for line in ranking(result)] == ["scores.epsW=0.004", "scores.epsW=1e9"]
    assert_same_run(checkpoint.load(result.folder / "setting-2-seed-7"), anywhere.train().saved)
    assert ranking(run("sweep", "-f", result.folder)) == ranking(result)
    attempt("sweep", *anywhere.flags, "--grid=scores.epsW=1e9").failed_with("every trial diverged")


@pytest.mark.parametrize("provider", ["cifar", "dummy-cn-3072"])
def test_a_stopped_sweep_resumes_and_can_grow(project, monkeypatch, provider):
    flags = ["sweep", *project.flags, *GRID, f"--data-provider={provider}", "--epochs=4"]
    unbroken, usual, steps = run(*flags, "--epochs=5", "--seeds=1-3").folder, JsonLines.batch_finished, []

    def interrupt(self, trainer, record):
        usual(self, trainer, record)
        steps.append(record)
        if len(steps) == 14:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(JsonLines, "batch_finished", interrupt)
    stopped = attempt(*flags)
    assert stopped.status == 130 and "convnet sweep -f" in stopped.out
    project.params.write_text("edited meanwhile")
    run("sweep", "-f", stopped.folder)
    assert len(steps) == 8 * 4 * (3 if provider == "cifar" else 1)  # no batch was trained twice
    run("sweep", "-f", stopped.folder, "--epochs=5", "--seeds=1-3")
    assert results(stopped.folder) == results(unbroken)
    for row in results(unbroken):
        assert_same_run(*(checkpoint.load(folder / row["folder"]) for folder in (stopped.folder, unbroken)))
    attempt("sweep", "-f", stopped.folder, "--mini=8").failed_with("--mini cannot change")


def test_values_with_commas_are_separated_by_semicolons(project):
    result = run("sweep", *project.flags, "--grid=hidden.neuron=relu;tanh[1,1]")
    assert [row["hidden.neuron"] for row in results(result.folder)] == ["relu", "tanh[1,1]"]


def test_with_keep_best_the_best_test_is_ranked(project):
    result = run("sweep", *project.flags, "--keep-best", "--test-freq=1", "--epochs=4")
    (row,) = results(result.folder)
    assert float(row["score"]) == pytest.approx(
        np.min(errors(checkpoint.load(result.folder / row["folder"])))
    )


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--grid=scores.epsW=0.1,O.2"], "O.2"),
        (["--grid=score.epsW=0.1"], "no layer 'score'"),
        (["--grid=scores.epsW="], "0 trials"),
        (["--grid=scores.wc=1", "--grid=scores.WC=2"], "twice"),
        (["--seeds=3-1"], "--seeds must be"),
        (["--epochs=0"], "needs --epochs"),
        (["-fnowhere"], "a sweep's folder"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_trial(project, flags, phrase):
    attempt("sweep", *project.flags, *flags).failed_with(phrase)
    assert not project.saves.exists()
