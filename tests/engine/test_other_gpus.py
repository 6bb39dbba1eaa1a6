"""What is planned for GPUs other than the one at hand: their copies, rates, watchdog and first run."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import emulator
from cudaconvnet.engine import first_run, native, trial_nets
from cudaconvnet.engine.lowering import lower
from cudaconvnet.engine.profiles import PROFILES
from cudaconvnet.support.errors import ConvnetError
from nets import example_net
from oracle.backends import Backend, Session, engine_graph
from oracle.graph import Pass
from oracle.stacks import stack

# The second layer's weights outgrow 99 KB, and its few pixels leave time to wait for them.
LARGE_WEIGHTS = ["3x8x8 conv:40:3 relu conv:56:5 relu max:2:2", "3x6x6 conv:96:1 relu conv:80:3 relu"]


def stand_in(gpu, card, **more):
    if gpu.capability < 75:
        pytest.skip("needs tensor cores")
    turing = min(gpu.capability, PROFILES[card].capability) == 75
    return Backend(0, "hopper", "fp16" if turing else "bf16", as_gpu=card, **more)


def texts(graph, card, minibatch=128, precision=None, **changes):
    engine, profile = native.load(), PROFILES[card]._replace(**changes)
    precision = precision or native.precision_for(profile.capability)
    plan = graph, engine.Settings(minibatch=minibatch, precision=precision), engine.Goal("train")
    return [text for _, text, _ in engine.planned_kernels(*plan, engine.GpuProperties(*profile))]


@pytest.mark.every_kernel
@pytest.mark.parametrize("card", ["t4", "rtx3060"])
@pytest.mark.parametrize("description", LARGE_WEIGHTS)
def test_weights_that_find_no_room_are_read_in_place(gpu, card, description):
    backend, net = stand_in(gpu, card), stack(description, 2)
    backend.check(net, exact=True, mode="train", minibatch=128)
    if gpu.multiprocessors >= 128:  # or the layer might be tiled
        assert backend.plan(net, 128).count("weights read in place") >= 2, "forward and backward"


def test_a_stand_in_can_be_debugged(gpu):
    backend, net, job = stand_in(gpu, "t4"), stack("3x4x4 conv:8:3", 2), Pass(mode="train", minibatch=2)
    backend.verify(backend.open(net, 2, debug=True), job, exact=True)


@pytest.mark.parametrize("card", ["t4-exact", "rtx3060-exact"])
def test_a_cards_own_plan_runs_on_its_number_of_multiprocessors(gpu, card):
    if native.load().driver_version() < 12050:
        pytest.skip("green contexts need a driver for CUDA 12.5")
    backend, net = stand_in(gpu, card), stack("3x8x8 conv:16:3 relu max:3:2 conv:16:3 relu", 3)
    backend.check(net, exact=True, mode="train", minibatch=128)
    (blocks,) = re.findall(r"gradients\w+: (\d+) blocks", backend.plan(net, 128))
    assert int(blocks) <= PROFILES[card].multiprocessors


@pytest.mark.parametrize(
    "change", [{"name": "A professional card"}, {"gigabytes_per_second": 40}, {"l2_bytes": 1 << 27}]
)
def test_the_plan_follows_the_gpus_rates(change):
    graph = lower(example_net("conv-local-11pct")).graph()
    assert texts(graph, "rtx3060", **change) != texts(graph, "rtx3060")


def test_a_slow_gpus_weight_gradients_do_not_share_one_long_launch():
    graph = engine_graph(stack("256x56x56" + " conv:256:3" * 4, 1))

    def most_in_one(**changes):
        return max(
            text.count("At<") * ("weight_gradient_floats<" in text)
            for text in texts(graph, "t4", 64, "fp32", **changes)
        )

    assert most_in_one(clock_khz=1_000_000, multiprocessors=13) <= 2 < most_in_one(multiprocessors=1000)


@pytest.mark.parametrize("tier", ["plain", "mma"])
def test_launches_are_cut_short_for_a_watchdog_and_give_the_same_bits(gpu, tier):
    engine, net, job = (
        native.load(),
        stack("3x8x8 conv:8:3 relu conv:8:3", 7),
        Pass(mode="train", minibatch=7),
    )
    results = []
    for watched in True, False:
        # So slow that every product would take seconds.
        slow = PROFILES["t4"]._replace(multiprocessors=2, clock_khz=1, drives_screen=watched)
        card = engine.GpuProperties(*slow)
        planned = engine.Settings(minibatch=7, tier=tier)
        kernels = engine.planned_kernels(engine_graph(net), planned, engine.Goal("train"), card)
        assert any("slots, true)" in text for _, text, _ in kernels) == watched
        settings = engine.Settings(minibatch=7, tier=tier, gpu=0, as_gpu=card, exactly=True)
        session = Session(net, settings)
        results.append(Backend(0, tier, "fp32").verify(session, job, exact=True).weights)
    np.testing.assert_equal(*results)


@pytest.mark.skipif(bool(emulator.missing()), reason=str(emulator.missing()))
def test_a_screen_keeps_some_memory():
    def free_mebibytes(watchdog):
        script = "from cudaconvnet.engine import native; print(native.load().free_gpu_bytes(0) >> 20)"
        machine = emulator.environment() | {"EMULATED_WATCHDOG": watchdog, "EMULATED_MEMORY_MIB": "6144"}
        return int(subprocess.check_output([sys.executable, "-c", script], env=os.environ | machine))

    assert (free_mebibytes("0"), free_mebibytes("1")) == (6144, 5632)


def test_the_trial_nets_use_every_family_on_every_card():
    for card in "t4", "rtx3060", "rtx5090", "a100":
        used = set()
        for trial in trial_nets.TRIALS:
            found = texts(lower(trial.net()).graph(), card, trial.cases, "fp32" if trial.in_fp32 else None)
            used.update(re.findall(r"(\w+)<S\d+>\(", "".join(found)))
        kinds = "", "_tiled", "_floats"
        assert used >= {f"{product}{kind}" for product in ("convolve", "weight_gradient") for kind in kinds}
        assert used >= {"convolve_planes", "multiply_across", "multiply_dense", "weight_gradient_across"}


@pytest.mark.parametrize("trial", trial_nets.TRIALS, ids=lambda trial: trial.family)
def test_the_tiers_agree_on_a_trial_net(gpu, trial, pytestconfig):
    if pytestconfig.getoption("emulate_gpu"):
        pytest.skip("this takes the emulator minutes")
    device = native.choose_device("cuda", 0, as_gpu=pytestconfig.getoption("as_gpu"))
    assert 0 < trial_nets.difference(trial, device) < trial_nets.TOLERANCE / 5


@pytest.mark.parametrize(("factor", "least"), [(1.2, 0.1), (np.nan, np.inf)])
def test_a_trial_notices_one_wrong_array(monkeypatch, factor, least):
    class Faulty(trial_nets.Model):
        def __init__(self, net, state, *more, tier):
            super().__init__(net, state, *more, tier=tier)
            self.first, self.factor = state, factor if tier != "plain" else 1

        def state(self):
            state, key = super().state(), "layer1/biases"
            return state | {key: self.first[key] + self.factor * (state[key] - self.first[key])}

    monkeypatch.setattr(trial_nets, "Model", Faulty)
    assert trial_nets.difference(trial_nets.CHAINS, native.choose_device("cpu")) >= least


@pytest.fixture
def untried(monkeypatch, tmp_path):
    """Starts a process's first run on a card, and returns the trials that it made."""
    engine = native.load()
    monkeypatch.setenv("CUDACONVNET_CACHE", str(tmp_path))
    monkeypatch.setattr(engine, "nvrtc_version", lambda: 13000)

    def run(capability=86, difference=0.001, driver=13000):
        trials, card = [], engine.GpuProperties(*PROFILES["rtx3060"]._replace(capability=capability))
        monkeypatch.setattr(engine, "list_gpus", lambda: [card])
        monkeypatch.setattr(engine, "driver_version", lambda: driver)
        monkeypatch.setattr(trial_nets, "difference", lambda trial, _: trials.append(trial) or difference)
        first_run._check_once.cache_clear()
        first_run.check(replace(native.choose_device("cpu"), gpu=0, precision="bf16"))
        return trials

    yield run
    first_run._check_once.cache_clear()


def test_an_untried_architecture_is_checked_once_for_each_driver(untried):
    assert not untried(capability=90)
    assert untried() and not untried()
    assert untried(driver=13010)


def test_kernels_that_differ_stop_every_run(untried):
    for _ in range(2):
        with pytest.raises(ConvnetError, match=r"RTX 3060.*differs by 40%.*8\.6.*--kernels=plain"):
            untried(difference=0.4)
