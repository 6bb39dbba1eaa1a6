"""Fractions of an epoch, the count of a run's steps, and the clock."""

import csv
import json
import re
import time

import pytest

from cudaconvnet.data.providers.image_batches import ImageBatches
from cudaconvnet.engine.model import Model
from cudaconvnet.runs import checkpoint
from cudaconvnet.training.loop import Trainer
from projects import attempt, bits, run

SHUFFLED = ["--set=data.shuffle=1", "--set=data.pad=2", "--set=data.flip=alternate"]
LAST_LINE = r"Test accuracy (\d+\.\d\d)% on (\d+) cases, after (\d+\.\d{3}) sec"


@pytest.fixture
def trainers(monkeypatch):
    seen = []

    def spy(trainer, usual=Trainer.run):
        seen.append(trainer)
        usual(trainer)

    monkeypatch.setattr(Trainer, "run", spy)
    return seen


@pytest.mark.parametrize(
    ("flags", "epoch_steps", "position"),
    [
        (["--epochs=2"], 12, (2, 3, 24)),
        (["--epochs=0.01"], 12, (1, 1, 1)),
        (["--epochs=1.5"], 12, (2, 2, 18)),
        (["--epochs=1.99"], 12, (2, 3, 24)),
        (["--epochs=2.6", *SHUFFLED], 9, (3, 3, 24)),
        (["--epochs=1.1", "--mini=15", *SHUFFLED], 10, (2, 3, 11)),  # in floats, 1.1 * 10 is above 11
    ],
)
def test_a_run_ends_at_the_step_that_it_foretold(project, trainers, flags, epoch_steps, position):
    assert project.train(*flags).saved.position == position
    assert (trainers[0].epoch_steps, trainers[0].run_steps) == (epoch_steps, position[2])


@pytest.mark.parametrize("flags", [[], SHUFFLED], ids=["in_order", "shuffled"])
def test_resuming_within_an_epoch_is_exact(anywhere, trainers, flags):
    folder = anywhere.train(*flags, "--epochs=0.2").folder
    for epochs in 0.7, 1.5, 2:
        resumed = run("-f", folder, f"--epochs={epochs}").saved
        straight = anywhere.train(*flags, f"--epochs={epochs}").saved
        assert (resumed.position, resumed.unfinished) == (straight.position, straight.unfinished)
        assert bits(resumed) == bits(straight) and trainers[-2].run_steps == straight.position.step
        assert sum(r.cases for r in resumed.train_history) == sum(r.cases for r in straight.train_history)
        assert "Nothing to train" in run("-f", folder).out
    steps = [line["step"] for line in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())]
    assert steps == sorted(steps) and resumed.unfinished is None


@pytest.mark.parametrize("change", ["--mini=2", "--mini=500", "--train-range=4-5", "--set=data.shuffle=0"])
def test_a_run_may_change_within_an_epoch(project, change):
    folder = project.train(*SHUFFLED, "--epochs=0.5").folder
    saved = run("-f", folder, "--epochs=2", change, "--lr-steps=0:0").saved
    assert saved.position.epoch == 2 and saved.unfinished is None


@pytest.mark.parametrize("epochs", ["-0.5", "nan", "inf", "1,5"])
def test_bad_epochs(project, epochs):
    project.attempt(f"--epochs={epochs}").failed_with("--epochs must be a number")


def test_the_clock_adds_a_last_line_and_changes_no_bit(anywhere):
    flags = [*SHUFFLED, "--epochs=2.5", "--test-range=5-6", "--set=data.testFlip=1"]
    timed, plain = anywhere.train(*flags, "--clock"), anywhere.train(*flags, "--test-one=0")
    assert (
        bits(timed.saved) == bits(plain.saved) and timed.saved.test_history[:] == plain.saved.test_history[:]
    )
    accuracy, cases, _ = re.fullmatch(LAST_LINE, timed.out.splitlines()[-1]).groups()
    error = timed.saved.test_history[-1].costs["logprob"][1]
    assert (float(accuracy), cases) == (pytest.approx(100 * (1 - error), abs=0.005), "100")
    assert "accuracy" not in plain.out.rpartition("Test output")[2]


def test_what_the_clock_covers(anywhere, trainers, monkeypatch):
    """Each call moves a false clock by one second, so the time counts the calls that it covers."""
    calls = []
    names = "prepare", "upload", "rehearse", "submit_train", "submit_test", "finish", "state"
    for owner, name in [(ImageBatches, "load"), *((Model, name) for name in names)]:

        def noted(*arguments, name=name, usual=getattr(owner, name), **keywords):  # noqa: B008
            calls.append(name)
            return usual(*arguments, **keywords)

        monkeypatch.setattr(owner, name, noted)
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(calls)))
    result = anywhere.train(*SHUFFLED, "--set=data.normalize=1", "--epochs=2.5", "--clock")
    before, covered = (
        calls[: calls.index("submit_train")],
        calls[calls.index("submit_train") : calls.index("state")],
    )
    assert sorted(before) == [*["load"] * 4, "prepare", "rehearse", "upload", "upload"]
    assert sorted(covered) == [*["finish"] * 4, "submit_test", *["submit_train"] * 3]
    assert result.out.endswith(f"after {len(covered)}.000 sec\n")
    if trainers[0].look_ahead:  # there is always more work behind the pass that is waited for
        assert covered[:6] == [
            "submit_train",
            "submit_train",
            "finish",
            "submit_train",
            "finish",
            "submit_test",
        ]


def test_a_test_is_queued_behind_its_batch_and_gives_the_same(project, monkeypatch):
    flags, calls = ["--epochs=2", "--test-freq=2"], []
    waiting = project.train(*flags).saved
    monkeypatch.setattr(Trainer, "is_fast", lambda self: True)
    for name, letter in ("submit_train", "b"), ("submit_test", "t"), ("finish", "."):

        def noted(*arguments, letter=letter, usual=getattr(Model, name), **keywords):  # noqa: B008
            calls.append(letter)
            return usual(*arguments, **keywords)

        monkeypatch.setattr(Model, name, noted)
    queued = project.train(*flags).saved
    assert "".join(calls) == "bb..t.bb.t..bb.t.."  # the first test has to upload its batch
    assert bits(queued) == bits(waiting) and list(queued.test_history) == list(waiting.test_history)


def test_the_clock_works_on_data_that_is_not_kept(anywhere):
    timed = anywhere.train("--clock", "--data-memory=0", "--test-freq=2")
    assert re.fullmatch(LAST_LINE, timed.out.splitlines()[-1]) and bits(timed.saved) == bits(
        anywhere.train().saved
    )


def test_a_timed_run_that_diverges_says_so(anywhere):
    anywhere.attempt(*SHUFFLED, "--clock", "--epochs=1", "--set=scores.epsW=1e9").failed_with("diverged")


def test_a_sweep_times_variants_that_equal_their_own_commands(anywhere):
    variants = {
        "": [],
        "data.shuffle=1 data.normalize=1 --epochs=1.5": [
            "--set=data.shuffle=1",
            "--set=data.normalize=1",
            "--epochs=1.5",
        ],
        "--mini=10 data.testShifts=0,1": ["--mini=10", "--set=data.testShifts=0,1"],
    }
    result = run(
        "sweep", *anywhere.flags, "--clock", "--seeds=1-2", *(f"--variant={text}" for text in variants)
    )
    with (result.folder / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["variant"] for row in rows[::2]] == list(variants) and "Seconds" in result.out
    for row in rows[1::2]:
        alone = anywhere.train(*variants[row["variant"]], "--seed=2").saved
        assert (
            bits(checkpoint.load(result.folder / row["folder"])) == bits(alone) and float(row["seconds"]) > 0
        )
        assert float(row["score"]) == pytest.approx(alone.test_history[-1].costs["logprob"][1], abs=1e-6)
    assert run("sweep", "-f", result.folder).out.count("--mini=10") == 3  # two trials, and their rank


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("--seed=3", "--variant must be"),
        ("--mini=0", "--mini must be"),
        ("--epochs=0", "above 0"),
        ("data.cutuot=1", "did you mean 'cutout'"),
    ],
)
def test_bad_variants(project, variant, message):
    attempt("sweep", *project.flags, f"--variant={variant}").failed_with(message)
