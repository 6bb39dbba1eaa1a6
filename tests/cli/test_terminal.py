"""What training shows on a terminal."""

import io
import os
import re
import signal
import sys
from contextlib import redirect_stdout, suppress

import numpy as np
import pytest

from cudaconvnet import Network
from cudaconvnet.cli import main as cli
from cudaconvnet.engine.model import Model
from cudaconvnet.runs import checkpoint
from cudaconvnet.support import pickles
from projects import assert_same_run, spawn, to_dialect_2


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def wide(monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")


def shown(*arguments, status=0):
    """The lines that stay, with single blanks."""
    with redirect_stdout(Terminal()) as terminal:
        assert cli.main(list(map(str, arguments))) == status
    return [" ".join(line.rpartition("\r")[2].split()) for line in terminal.getvalue().split("\n")]


def only_run(project):
    (folder,) = project.saves.iterdir()
    return folder


def words(record):
    loss, error = record.costs["logprob"]
    return f"loss {loss:.4f}, accuracy {1 - error:.2%}, on {record.cases} cases."


def test_labelled_figures_after_a_short_start(anywhere):
    lines = shown(*anywhere.flags, "--test-freq=3")
    saved = checkpoint.load(folder := only_run(anywhere))
    top = lines.index("Epoch loss accuracy loss accuracy Time")
    assert top < 10 and f"Run {folder}" in lines and not re.search("logprob|weights\\[", "".join(lines))
    train = np.mean([record.costs["logprob"] for record in saved.train_history[3:]], axis=0)
    test = saved.test_history[-1].costs["logprob"]
    assert lines[top + 2].startswith(f"2 {train[0]:.4f} {1 - train[1]:.2%} {test[0]:.4f} {1 - test[1]:.2%} ")
    assert f"Last test: {words(saved.test_history[-1])}" in lines and "also" not in "".join(lines)
    assert re.findall(r"convnet (\w+) ", "\n".join(lines[lines.index("Next:") :])) == [
        "report",
        "evaluate",
        "predict",
    ]
    assert_same_run(saved, anywhere.train("--test-freq=3").saved)


def test_the_best_checkpoint_is_summed_up_and_said_to_be_chosen(project):
    lines = shown(*project.flags, "--test-freq=1", "--lr-steps=1:30", "--keep-best")
    folder, batch = only_run(project), pickles.load(project.data / "data_batch_6")
    best = checkpoint.load(folder / "best")
    assert best.position != checkpoint.load(folder).position
    result = lines.index(f"Best test, in epoch {best.position.epoch}: {words(best.test_history[-1])}")
    assert "also chose this checkpoint" in lines[result + 1]
    weakest = Network.load(folder, device="cpu").metrics(batch["data"].T, batch["labels"]).weakest(3)
    assert lines[result + 4 : result + 7] == [
        f"{s.name} {s.recall:.0%} {s.cases} {s.taken_for}" for s in weakest
    ]

    again = shown("-f", folder / "best", "--test-only=1")
    assert f"Test: {words(best.test_history[-1])}" in again and lines[result + 1] in again
    assert "also" not in "".join(shown("-f", folder / "best", "--test-only=1", "--test-range=5"))
    assert "also trained on" in "".join(shown("-f", folder, "--test-only=1", "--test-range=3-4"))


def test_overfitting_and_the_clock(project):
    batch = pickles.load(file := project.own_data() / "data_batch_6")
    file.write_bytes(pickles.dumps(batch | {"labels": batch["labels"][::-1]}))  # nothing learnt carries over
    lines = shown(*project.flags, "--train-range=1", "--epochs=60", "--clock")
    assert any(line.startswith("The net overfits") for line in lines)
    assert lines[-2].startswith("Test accuracy ")


def test_other_kinds_of_run(project):
    lines = shown(*project.flags, "--data-provider=dummy-cn-192", "--epochs=0.5", "--test-range=1")
    assert any(line.startswith("0.5 ") for line in lines) and "also" not in "".join(lines)
    assert "evaluate" not in lines[-2]  # it takes no pictures

    lines = shown(*to_dialect_2(project).flags, "--multiview-test=1", "--epochs=1")
    assert any(line.startswith("Weakest classes") for line in lines)

    sections = (
        "[data]\ntype=data\ndataIdx=0\n[out]\ntype=fc\noutputs=2\ninitW=0.0001\n[size]\ntype=cost.sum2\n"
    )
    project.layers.write_text(sections)
    project.params.write_text("[out]\nepsW=1e-9\nepsB=0\nmomW=0\nmomB=0\nwc=0\n[size]\ncoeff=1\n")
    lines = shown(*project.flags)
    assert "Epoch loss loss Time" in lines and not re.search("accuracy|Weakest", "".join(lines))


def test_ctrl_c_says_how_to_go_on(project, monkeypatch):
    usual = Model.finish
    monkeypatch.setattr(Model, "finish", lambda self: signal.raise_signal(signal.SIGINT) or usual(self))
    lines = shown(*project.flags, status=130)
    assert lines[-3] == "Stopped by SIGINT." and str(only_run(project)) in lines[-2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_real_terminal_gets_a_progress_bar(project):
    import pty

    ours, theirs = pty.openpty()
    with spawn(*project.flags, stdout=theirs) as process:
        os.close(theirs)
        text = b""
        with suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                text += chunk
        os.close(ours)
        assert process.wait() == 0, process.stderr.read()
    assert all(word in text for word in (b"epoch 2/2", b" left, loss ", b"Last test: loss", b"Next:"))
    assert b"1.2..." not in text
