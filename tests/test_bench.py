"""The benchmark runs, and what it times in PyTorch is the same training step as ours."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from cudaconvnet.data.providers.generated import write_generated
from cudaconvnet.engine import native
from cudaconvnet.engine.model import Model
from cudaconvnet.net.inputs import Shape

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
    from bench import suites

    assert_same_step(replace(*suites.named()[name], border=0).net())


VERSION_2_LAYERS = {
    "data": "type=data dataIdx=0",
    "labels": "type=data dataIdx=1",
    "targets": "type=data dataIdx=2 start=1 end=7",
    "conv": "type=conv inputs=data gpu=0 filters=8 filterSize=3 stride=2 initW=0.004 neuron=drelu[1]",
    "norm": "type=cmrnorm inputs=conv size=3",
    "signed": "type=pool pool=maxabs inputs=norm sizeX=3 stride=2",
    "summed": "type=pool pool=avg sum=1 inputs=norm sizeX=3 stride=2",
    "joined": "type=concat inputs=signed,summed",
    "across": "type=cmpool pool=max inputs=joined channels=16 size=3 stride=2 outputs=8",
    "mixed": "type=fc inputs=across outputs=6 initW=0.1",
    "marks": "type=neuron inputs=mixed neuron=logistic",
    "logs": "type=neuron inputs=marks neuron=log[1]",
    "scores": "type=sfc inputs=logs parts=2 outputs=3 initW=1",
    "probs": "type=softmax inputs=scores",
    "logprob": "type=cost.logreg inputs=labels,probs gpu=0",
    "soft": "type=cost.crossent inputs=targets,probs gpu=0",
    "binary": "type=cost.bce inputs=targets,marks gpu=0",
}


def test_the_twin_of_version_2s_layers():
    from bench import cases, suites

    rules = dict.fromkeys(["conv", "mixed", "scores"], "epsW=0.01 epsB=0.01 momW=0.9 momB=0.9 wc=0.01")
    rules |= {"norm": "scale=0.5 pow=0.75 minDiv=2", "logprob": "coeff=1", "soft": "coeff=1"}
    rules |= {"binary": "coeff=1 posWeight=2"}
    inputs = Shape(3, 18, 18), cases.LABELS, Shape(8, 1, 1)
    case = suites.written_case("version 2", VERSION_2_LAYERS, rules, inputs=inputs)
    assert_same_step(case.net())


MODERN_LAYERS = {
    "data": "type=data dataIdx=0 normalize=1",
    "labels": "type=data dataIdx=1",
    "stem": "type=conv inputs=data filters=8 filterSize=3 padding=1 stride=2 round=down bias=0 init=he",
    "first": "type=batchnorm inputs=stem neuron=gelu",
    "conv": "type=conv inputs=first filters=8 filterSize=3 padding=1 bias=0 init=he",
    "second": "type=batchnorm inputs=conv scale=0",
    "block": "type=eltsum inputs=first,second neuron=silu",
    "pool": "type=pool pool=avg inputs=block sizeX=2 stride=2 round=down",
    "mean": "type=globalpool pool=avg inputs=pool",
    "scores": "type=fc inputs=mean outputs=5 init=he",
    "probs": "type=softmax inputs=scores",
    "logprob": "type=cost.logreg inputs=labels,probs",
}


def test_the_twin_of_modern_layers_and_optimisers():
    from bench import cases, suites

    weights, biases = "epsW=0.1 momW=0.9 wc=0.1", "epsB=0.1 momB=0.8 wcB=0.1"
    rules = {"stem": f"{weights} optW=nesterov", "conv": weights, "second": f"{biases} optB=nesterov"}
    rules |= dict.fromkeys(["first", "scores"], f"{weights} {biases}") | {"logprob": "coeff=1 smoothing=0.2"}
    case = suites.written_case("modern", MODERN_LAYERS, rules, inputs=(Shape(3, 10, 10), cases.LABELS))
    assert_same_step(case.net(), steps=3)


def assert_same_step(net, steps=1):
    torch = pytest.importorskip("torch")
    from bench import cases, peer, twin

    state, matrices = net.initial_state(0), cases.random_matrices(net, 4)
    model = Model(net, state, native.choose_device("cpu"), 4)
    other = twin.Twin(net, state, matrices, torch.device("cpu"), train=True)
    for number in range(steps):
        model.submit_train(model.upload(matrices), number)
        cost = sum(values[0] for values in model.finish().sums.values())
        assert peer.eager_step(other)().item() == pytest.approx(cost, rel=1e-5)
    ours = model.state()
    for key, weights in other.state().items():
        step, last_bit = ours[key] - state[key], np.spacing(np.abs(state[key]).max())
        assert np.abs(weights - ours[key]).max() <= 1e-3 * np.abs(step).max() + last_bit, key


def test_the_jpeg_benchmark_on_small_crops(tmp_path):
    if sys.platform != "linux":
        pytest.skip("it reads /proc")
    write_generated(tmp_path, cases=4)
    flags = [
        "--device=cpu",
        "--batches=3",
        "--cases=4",
        "--mini=4",
        "--epochs=2",
        "--seconds=0.1",
        "--inner-size=67",
    ]
    flags += ["--set=fc6.outputs=8", "--set=fc7.outputs=8", *([] if find_spec("torch") else ["--only=ours"])]
    done = bench("bench.jpeg", f"--data-path={tmp_path}", *flags)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^\| 2 \| [\d.]+% \| [1-9][\d,]* \| [1-9][\d,]* MB \|", done.stdout, re.MULTILINE)
    assert re.search(r"Ours, while AlexNet trains \| [1-9]", done.stdout)


def test_starts_are_timed_through_the_command():
    done = bench("bench.starts", "narrow", "--device=cpu")
    name, *seconds = done.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert name == "narrow" and len(seconds) == 3 and min(map(float, seconds)) > 0, done.stderr
