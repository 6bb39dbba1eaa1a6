"""Each promise of docs/reference/reliability.md, with the fault injected."""

import errno
import json
import math
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from cudaconvnet.cli.console import Console
from cudaconvnet.data.providers.dummy import Dummy
from cudaconvnet.data.providers.folder import batch_pickle
from cudaconvnet.engine import native
from cudaconvnet.engine.model import Model
from cudaconvnet.runs import checkpoint, checkpoint_file
from cudaconvnet.runs.history import Record
from cudaconvnet.runs.run_folder import RunFolder
from cudaconvnet.support import pickles
from cudaconvnet.training import ranking
from cudaconvnet.training.loop import Trainer
from projects import Result, assert_same_run, attempt, names, read_until, run, spawn

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals or limits")


def contents(folder):
    return {path.name: path.read_bytes() for _, path in checkpoint.numbered_files(folder)}


def on_call(monkeypatch, owner, name, number, action):
    """Runs `action` before that call of a function, counted from 1."""
    usual, calls = getattr(owner, name), []

    def counted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == number:
            action()
        return usual(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)


def raising(error):
    def action(*_):
        raise error

    return action


@pytest.mark.parametrize("damage", ["empty", "cut", "header", "weights"])
def test_a_damaged_newest_file_is_named_and_the_one_before_resumes(project, damage):
    folder = project.train("--test-freq=2").folder
    whole = (folder / "2.3").read_bytes()
    broken = {
        "empty": b"",
        "cut": whole[:-9],
        "header": bytes(99) + whole[99:],
        "weights": whole[:-4] + b"oops",
    }
    (folder / "2.3").write_bytes(broken[damage])
    attempt("-f", folder / "2.3").failed_with(folder / "2.3", "damaged")

    resumed = run("-f", folder, "--epochs=3")
    assert f"{folder / '2.3'} is damaged" in resumed.err and "trying 2.1" in resumed.err
    assert resumed.folder == folder
    assert_same_run(resumed.saved, project.train("--epochs=3").saved)


def test_a_folder_without_a_sound_checkpoint(project):
    folder = project.train().folder
    attempt("-f", project.saves).failed_with("holds no checkpoint", folder)
    (folder / "2.3").write_bytes(b"")
    attempt("-f", folder).failed_with("2.3 is damaged")


def test_nothing_that_the_run_did_not_write_is_deleted(project):
    folder, other = project.train().folder, project.train().saved.path.read_bytes()
    strangers = {"0.1": b"notes", "1.1": other, "3.1": b"in the way", "log.txt": b"log", ".x.partial": b"x"}
    for name, content in strangers.items():
        (folder / name).write_bytes(content)
    run("-f", folder / "2.3", "--epochs=3", "--test-freq=1")
    strangers["3.1.kept-1"] = strangers.pop("3.1")
    assert {name: (folder / name).read_bytes() for name in strangers} == strangers
    assert names(folder) == ["0.1", "1.1", "2.3", "3.2", "3.3"]


def test_a_file_is_flushed_then_renamed_and_only_then_is_its_predecessor_pruned(project, monkeypatch):
    folder, seen = project.train("--test-freq=5", "--test-range=5-6", "--test-one=1").folder, []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(names(folder)))
    run("-f", folder, "--epochs=3", "--test-one=1")
    assert seen[0] == ["2.2", "2.3"]
    assert seen[1:] == ([] if sys.platform == "win32" else [["2.2", "2.3", "3.3"]])
    assert names(folder) == ["2.3", "3.3"]


@pytest.mark.parametrize(("owner", "step"), [(os, "fsync"), (Path, "replace")])
def test_a_disk_that_fills_up_never_costs_the_last_good_file(anywhere, monkeypatch, owner, step):
    folder = anywhere.train().folder
    before = contents(folder)
    with monkeypatch.context() as full:
        full.setattr(owner, step, raising(OSError(errno.ENOSPC, "No space left on device")))
        result = attempt("-f", folder, "--epochs=9", "--test-freq=1")
    result.failed_with("No space left", f"{folder / '2.3'} is unharmed")
    assert "Saved checkpoint" not in result.out
    assert contents(folder) == before and not list(folder.glob("*.partial"))
    assert_same_run(run("-f", folder, "--epochs=3").saved, anywhere.train("--epochs=3").saved)


def test_a_slow_disk_does_not_hold_up_training(project, monkeypatch):
    flags = "--test-freq=1", "--epochs=3"
    usual = project.train(*flags)
    trained, waits = threading.Event(), []
    monkeypatch.setattr(Trainer, "is_fast", lambda self: True)
    on_call(monkeypatch, os, "fsync", 1, lambda: waits.append(trained.wait(60)))
    on_call(monkeypatch, Console, "batch_finished", 9, trained.set)
    slow = project.train(*flags)
    assert slow.out.count("Saved checkpoint") == 9 and names(slow.folder) == ["3.2", "3.3"]
    assert_same_run(slow.saved, usual.saved)
    assert_same_run(*(checkpoint.load(result.folder / "best") for result in (slow, usual)))
    assert waits == [True]


def test_a_slow_disk_skips_no_checkpoint_that_is_to_be_kept(project, monkeypatch):
    monkeypatch.setattr(Trainer, "is_fast", lambda self: True)
    on_call(monkeypatch, os, "fsync", 1, lambda: time.sleep(0.3))
    assert len(names(project.train("--test-freq=1", "--max-filesize=99").folder)) == 6


@posix
def test_a_write_that_the_system_cuts_short(project):
    import resource

    folder = project.train().folder
    before = contents(folder)
    limit = (len(before["2.3"]) // 2,) * 2
    process = spawn(
        "-f", folder, "--epochs=3", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    out, err = process.communicate()
    Result(process.returncode, out, err).failed_with("File too large", "unharmed")
    assert contents(folder) == before


def test_a_full_disk_is_found_before_training(project, monkeypatch):
    usage = shutil.disk_usage(project.folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    assert "1.1..." not in project.attempt().failed_with("too full", "are free").out


@pytest.mark.parametrize("below", ["", "deeper"])
def test_an_unwritable_save_path_is_found_before_training(project, below):
    result = project.attempt(f"--save-path={project.layers / below}")
    assert "1.1..." not in result.failed_with("cannot save checkpoints in", project.layers).out


def test_runs_started_in_one_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    folders = []
    threads = [threading.Thread(target=lambda: folders.append(RunFolder.create(tmp_path))) for _ in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    for folder in folders:
        folder.close()
    assert len({folder.path for folder in folders}) == 8


def test_two_processes_cannot_write_one_run_and_a_dead_one_holds_no_lock(project):
    folder = project.train().folder
    with spawn("-f", folder, "--epochs=999999", "--test-freq=999999") as first:
        try:
            read_until(first, "3.1...")
            attempt("-f", folder, "--epochs=3").failed_with("another process is writing")
        finally:
            first.kill()
    assert run("-f", folder, "--epochs=3").saved.position[:2] == (3, 3)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("frequency", [2, 50])
def test_a_signal_ends_with_a_test_and_a_save_that_resumes_exactly(anywhere, monkeypatch, number, frequency):
    on_call(monkeypatch, Console, "batch_finished", 2, lambda: signal.raise_signal(number))
    handler = signal.getsignal(number)
    stopped = anywhere.attempt("--epochs=3", f"--test-freq={frequency}")
    assert stopped.status == 128 + number and signal.getsignal(number) is handler
    saved = stopped.saved
    assert saved.position[:2] in [(1, 2), (1, 3)]  # the second if a batch was queued already
    assert (saved.test_history[-1].epoch, saved.test_history[-1].batch) == saved.position[:2]
    assert_same_run(run("-f", stopped.folder).saved, anywhere.train("--epochs=3").saved)


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_from_outside(project, name):
    with spawn(*project.flags, "--epochs=999999", "--test-freq=999999") as process:
        out = read_until(process, "1.2...")
        process.send_signal(signal.Signals[name])
        rest, err = process.communicate()
    result = Result(process.returncode, out + rest, err)
    assert (result.status, result.err) == (128 + signal.Signals[name], "")
    assert f"Stopped by {name}" in rest and len(result.saved.test_history) == 1


@posix
def test_a_second_ctrl_c_does_not_wait_for_a_long_batch(project):
    file = project.own_data() / "data_batch_1"
    file.write_bytes(batch_pickle(np.zeros((10_000, 3072), np.uint8), [0] * 10_000))
    slow = ["conv.filters=256", "pool.channels=256", "conv.filterSize=31", "conv.padding=15", "conv.stride=1"]
    with spawn(*project.flags, *(f"--set={override}" for override in slow)) as process:
        try:
            read_until(process, "Saving checkpoints")
            for pause in (0.2, 2):
                time.sleep(pause)
                assert process.poll() is None
                process.send_signal(signal.SIGINT)
            assert process.wait(timeout=20) == 128 + signal.SIGINT
            assert "logprob" not in process.stdout.read()
        finally:
            process.kill()


@posix
def test_a_closed_pipe_loses_nothing(project):
    with spawn(*project.flags, "--epochs=999999", "--test-freq=999999") as process:
        folder = Result(0, read_until(process, "1.2..."), "").folder
        process.stdout.close()
        assert "its work is saved" in process.stderr.read()
    assert process.returncode == 1
    assert checkpoint.load(folder).position.step >= 8


@posix
def test_a_lost_terminal_saves_too(project, monkeypatch, request):
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup would have ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, usual))
    on_call(monkeypatch, Console, "batch_finished", 2, lambda: signal.raise_signal(signal.SIGHUP))
    assert project.attempt().saved.position[:2] == (1, 2)


@pytest.mark.parametrize(
    ("override", "layer"), [("conv.epsW=1e38", "conv"), ("hidden.epsB=3e38", None), ("scores.epsW=1e6", None)]
)
def test_divergence_names_a_layer_and_leaves_the_checkpoint(anywhere, override, layer):
    folder = anywhere.train().folder
    before = contents(folder)
    result = attempt("-f", folder, "--epochs=9", "--test-freq=1", f"--set={override}")
    result.failed_with(
        "diverged in batch 3.1", "was the first to give nan or inf", "Lower", "epsW", folder / "2.3"
    )
    assert layer is None or f"layer '{layer}'" in result.err
    assert "^ got nan or inf!" in result.out
    assert contents(folder) == before


def test_a_late_divergence_is_traced_to_its_layer(anywhere):
    result = anywhere.attempt(
        "--epochs=9",
        "--lr-steps=3:1e44",
        "--set=*.epsW=0",
        "--set=*.epsB=0",
        "--set=hidden.epsW=1e-6",
        "--set=hidden.wc=1000",
        "--set=hidden.momW=0",
    )
    result.failed_with("batch 4.1", "layer 'hidden' was the first")
    assert names(result.folder) == []


def test_weights_that_overflow_in_the_last_step_are_not_saved(anywhere):
    result = anywhere.attempt(
        "--epochs=1", "--train-range=1", "--mini=50", "--set=scores.epsW=3e38", "--set=scores.wc=99"
    )
    result.failed_with("layer 'scores' was the first")
    assert names(result.folder) == []


def test_an_infinite_test_cost_is_no_divergence(anywhere, tmp_path):
    """The first step makes the weights far larger, which the norm's averages learn only in the second."""
    (cfg := tmp_path / "lagging.cfg").write_text(
        "[DEFAULT]\nepsW=0.001\nepsB=0.001\nmomW=0\nmomB=0\nwc=0\n[data]\ntype=data\ndataIdx=0\n"
        "[fc]\ntype=fc\noutputs=10\ninitW=1e-5\nepsW=1\n[norm]\ntype=batchnorm\n[probs]\ntype=softmax\n"
        "[labels]\ntype=data\ndataIdx=1\n[logprob]\ntype=cost.logreg\ninputs=labels,probs\ncoeff=1\n"
    )
    flags = [flag for flag in anywhere.flags if "--layer-" not in flag]
    result = run(*flags, f"--layer-def={cfg}", "--train-range=1", "--mini=50", "--epochs=1", "--keep-best")
    saved, folder = result.saved, result.folder
    cost, error = saved.test_history[-1].costs["logprob"]
    assert cost == math.inf and saved.best.score == error
    assert result.err.count("Warning") == 1 and "cost 'logprob' is infinite" in result.err
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["costs"] == {"logprob": [None, error]}
    assert f"inf, {error:f}" in run("-f", folder, "--test-only=1").out
    assert math.isfinite(run("-f", folder, "--epochs=2").saved.test_history[-1].costs["logprob"][0])
    pytest.importorskip("matplotlib")
    assert not run("show", "-f", folder, "--show-cost=logprob", f"--save-plot={tmp_path / 'cost.png'}").err
    assert not run("report", folder, "-o", tmp_path / "report.html").err.count("Warning")


def test_an_infinite_score_is_never_the_best():
    test = Record(1, 1, 10, {})
    assert ranking.ranked(None, test, math.inf, "data") is None
    best = ranking.ranked(None, test, 5.0, "data")
    assert ranking.ranked(best, test, math.inf, "other data") == best._replace(tests_since=1)


def test_a_net_that_cannot_fit_is_refused_with_a_minibatch_that_would(project, device):
    wide = ["--set=pool.sizeX=17", "--set=pool.stride=17", "--set=hidden.outputs=400000"]
    result = project.attempt(*wide, "--mini=1000000", f"--device={device}")
    result.failed_with("the net needs", "are free", "would fit")
    assert not project.saves.exists()


def test_weights_that_cannot_fit_are_refused_before_they_are_drawn(project, monkeypatch):
    monkeypatch.setattr(native.load(), "free_host_bytes", lambda: 1 << 20)
    project.attempt("--set=hidden.outputs=10000").failed_with("MiB of main memory and 1 MiB are free")


def test_a_providers_failure_ends_the_run_with_its_cause_after_a_save(anywhere, monkeypatch):
    on_call(monkeypatch, Dummy, "load", 4, raising(OSError("the data server went away")))
    result = anywhere.attempt("--data-provider=dummy-cn-3072", "--epochs=9").failed_with("went away")
    assert result.saved.position.epoch == 3


def test_a_truncated_batch_is_found_before_training(project):
    file = project.own_data() / "data_batch_3"
    file.write_bytes(file.read_bytes()[:9999])
    assert "1.1..." not in project.attempt().failed_with(file, "truncated").out


def test_a_test_batch_that_fails_late_costs_no_training(anywhere):
    file = anywhere.own_data() / "data_batch_6"
    file.write_bytes(pickles.dumps(pickles.load(file) | {"labels": [10] * 50}))
    assert anywhere.attempt("--data-memory=0").failed_with(file, "0 to 9").saved.position[:2] == (2, 3)


def test_a_device_error_ends_the_run_and_saves_nothing_doubtful(anywhere, monkeypatch):
    folder = anywhere.train().folder
    before = contents(folder)
    error = native.load().DeviceError("CUDA_ERROR_ILLEGAL_ADDRESS while waiting")
    on_call(monkeypatch, Model, "finish", 2, raising(error))
    attempt("-f", folder, "--epochs=9").failed_with("CUDA_ERROR_ILLEGAL_ADDRESS")
    assert contents(folder) == before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("checkpoints")]


def test_a_checkpoint_that_names_code_is_refused_by_name(tmp_path):
    (tmp_path / "1.1").write_bytes(b"cbuiltins\nprint\n(S'ran'\ntR.")
    assert "ran" not in attempt("-f", tmp_path).failed_with("builtins.print").out


def test_a_zip_that_unpacks_past_the_limit_is_refused(project, monkeypatch):
    folder = project.train("--zip-save=1").folder
    monkeypatch.setattr(checkpoint_file, "_LARGEST_UNZIPPED", 1000)
    attempt("-f", folder).failed_with("unpacks to over")
