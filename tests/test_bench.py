"""The benchmark runs, and what it times in PyTorch is the same training step as ours."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cudaconvnet import native
from cudaconvnet.model import Model

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def bench_is_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def bench(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)


def test_times_our_step_and_its_kernels(tmp_path):
    flags = "--only=ours", "--device=cpu", "--minibatch=2", "--threads=1", "--profile"
    done = bench("bench", "narrow", *flags, "--json", tmp_path / "r.json")
    assert done.returncode == 0, done.stderr
    assert "| narrow, minibatch 2, CPU |" in done.stdout
    (result,) = json.loads((tmp_path / "r.json").read_text())
    assert 0 < result["ours"]["fastest"] <= result["ours"]["microseconds"]
    assert result["ours"]["finite"]
    assert any("conv1" in kernel["layers"] for kernel in result["ours"]["kernels"])


def test_a_failing_case_costs_only_its_own_row():
    from bench import suites, workers

    good = replace(suites.edited("narrow"), device="cpu", minibatch=2, threads=1)
    bad = replace(good, device="abacus")
    timings = dict(workers.measure_all([("ours", bad), ("ours", good)], 2, 300))
    assert "abacus" in timings["ours", bad]["error"]
    assert timings["ours", good]["microseconds"] > 0


def test_summary_and_chart(tmp_path):
    from bench import tables

    def timing(micro):
        return {"microseconds": micro, "fastest": micro, "slowest": micro, "finite": True}

    results = [
        {"title": title, "target": 3, "group": "nets", "ours": timing(10), "peer": timing(peer)}
        for title, peer in [("slow", 20), ("fast", 80)]
    ]
    assert tables.summary(results).splitlines()[2:] == [
        "| slow | 10.0 us | 20.0 us | 2.00 | 3, missed |",
        "| fast | 10.0 us | 80.0 us | 8.00 | 3 |",
        "| Geometric mean of 2 nets |  |  | 4.00 |  |",
    ]
    pytest.importorskip("matplotlib")
    from bench import chart

    chart.draw(results, tmp_path / "chart.svg")
    assert "8.0x   10.0 us against 80.0 us" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    "name", ["19pct", "80sec", "18pct", "conv-local-11pct", "odd-widths", "7x7", "norms"]
)
def test_the_pytorch_twin_takes_the_same_step(name):
    torch = pytest.importorskip("torch")
    from bench import cases, peer, suites, twin

    (case,) = suites.named()[name]
    net = replace(case, border=0).net()
    state, matrices = net.initial_state(0), cases.random_matrices(net, 4)
    model = Model(net, state, native.choose_device("cpu"), 4)
    model.submit_train(model.upload(matrices), 0)
    other = twin.Twin(net, state, matrices, torch.device("cpu"), train=True)
    assert peer.eager_step(other)().item() == pytest.approx(model.finish().sums["logprob"][0], rel=1e-5)
    ours = model.state()
    for key, weights in other.state().items():
        step, last_bit = ours[key] - state[key], np.spacing(np.abs(state[key]).max())
        assert np.abs(weights - ours[key]).max() <= 1e-3 * np.abs(step).max() + last_bit, key
