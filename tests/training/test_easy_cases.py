"""The key `skipEasy`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cudaconvnet import Network
from cudaconvnet.data import easy_cases
from cudaconvnet.engine.model import Model, Order, Visit
from cudaconvnet.engine.native import Device
from cudaconvnet.runs import checkpoint
from cudaconvnet.support.errors import ConvnetError
from mpi_runs import assert_same_within_rounding, needs_mpi, run_on
from nets import CLASSIFIER, CPU, assert_same_state, build, cfg_pair, random_data, random_state
from projects import CASES, assert_same_run, bits, run

LAYERS = f"scores fc inputs=data outputs=3 initW=0.3\n{CLASSIFIER}"
SKIPPING = "--set=data.skipEasy=0.25"


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.integers(1, 60), st.floats(0, 0.9), st.integers(0, 2**32))
def test_an_order_leaves_out_the_lowest_costs_and_repeats_the_others_evenly(cases, share, seed):
    costs = np.random.default_rng(seed).permutation(cases).astype(np.float32)
    order = easy_cases.order_of(5, cases, share, {3: costs, 4: -costs}, seed)
    visits = np.bincount(order, minlength=cases)
    assert len(order) == cases
    assert_array_equal(visits == 0, costs < int(share * cases))
    assert np.ptp(visits[visits > 0]) <= 1


@pytest.mark.parametrize(
    "known", [{}, {1: np.full(8, np.nan)}, {1: np.ones(8)}, {1: np.arange(9.0)}], ids=str
)
def test_without_a_reason_to_skip_any_case_all_are_shuffled(known):
    order = easy_cases.order_of(3, 8, 0.5, known, 0)
    assert sorted(order) == list(range(8)) != list(order)


def test_a_skipped_case_keeps_its_last_cost_and_old_epochs_are_forgotten():
    known = {epoch: np.full(2, epoch, np.float32) for epoch in (1, 2, 3)}
    later = easy_cases.with_costs(known, 4, np.array([np.nan, 9], np.float32))
    assert {epoch: list(costs) for epoch, costs in later.items()} == {2: [2, 2], 3: [3, 3], 4: [3, 9]}


def test_an_order_trains_on_its_cases_and_gets_their_costs(backend):
    device, net = Device(backend.gpu, backend.precision, "", as_gpu=backend.as_gpu), build(LAYERS, 6, 1)
    state, data = random_state(net), random_data(net, 10)
    order = Order(np.array([7, 7, 0, 1, 9, 4, 2, 8, 5, 3], np.int32), np.full(10, np.nan, np.float32))
    ordered, copied = (Model(net, state, device, 4, tier=backend.tier, threads=1) for _ in "ab")
    first = copied.values(copied.upload(data), ["logprob"], "test")["logprob"][:, 0]
    ordered.submit_train(ordered.upload(data), 1, visit=Visit(minibatches=range(1, 3), order=order))
    copied.submit_train(copied.upload({i: matrix[order.cases[4:]] for i, matrix in data.items()}), 1)
    assert ordered.finish() == copied.finish()
    assert_same_state(ordered.state(), copied.state())
    assert np.flatnonzero(np.isnan(order.costs)).tolist() == [0, 1, 6, 7]
    assert_allclose(order.costs[[9, 4, 2, 8]], first[[9, 4, 2, 8]], rtol=1e-6)


@pytest.mark.parametrize("cases", [[0, 1, 2], [0, 1, 2, 4], [0, 1, 2, -1]], ids=str)
def test_the_engine_refuses_an_order_beyond_the_batch(cases):
    net = build(LAYERS, 6, 1)
    model, order = Model(net, random_state(net), CPU), Order(np.array(cases, np.int32), np.zeros(4))
    with pytest.raises(ValueError, match="an order needs a case"):
        model.submit_train(model.upload(random_data(net, 4)), 0, visit=Visit(order=order))


@pytest.mark.parametrize(("key", "message"), [("balance=1", "only one of the two"), ("mixup=1", "own cost")])
def test_keys_that_conflict_are_refused(key, message):
    with pytest.raises(ConvnetError, match=f"layer 'data': skipEasy .*{message}"):
        build(LAYERS, 6, 1, overrides=["data.skipEasy=0.3", f"data.{key}"])


def test_a_run_skips_from_its_third_epoch_and_resumes_exactly(anywhere):
    straight = anywhere.train(SKIPPING, "--epochs=5").saved
    assert {epoch: costs.shape for epoch, costs in straight.case_costs.items()} == dict.fromkeys(
        (3, 4, 5), (3 * CASES,)
    )
    easiest = np.argsort(straight.case_costs[3])[: 3 * CASES // 4]
    assert_array_equal(straight.case_costs[5][easiest], straight.case_costs[4][easiest])
    folder = anywhere.train(SKIPPING, "--epochs=2").folder
    almost_none = anywhere.train("--set=data.skipEasy=1e-9", "--epochs=2").saved
    assert_same_run(checkpoint.load(folder), almost_none)
    for epochs in 3.5, 5:
        resumed = run("-f", folder, f"--epochs={epochs}").saved
    assert bits(resumed) == bits(straight)


@needs_mpi
def test_ranks_skip_the_same_cases(project):
    flags = SKIPPING, "--epochs=4"
    assert_same_within_rounding(run_on(2, *project.flags, *flags).saved, project.train(*flags).saved)


def test_fits_that_share_a_run_skip_and_grow_as_one_does():
    layers = "one conv filters=4 filterSize=3\nall globalpool pool=avg\nscores fc outputs=3" + CLASSIFIER
    files = [file.text for file in cfg_pair(f"data data dataIdx=0 | skipEasy=0.5 grow=4\n{layers}")]
    nets = [
        Network.from_cfg(*files, [(1, 6, 6), 1], seed=3, minibatch=4, device="cpu", threads=1) for _ in "ab"
    ]
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(16, 1, 6, 6)).astype(np.float32), random.integers(3, size=16)]
    nets[0].fit(*arrays, epochs=5)
    for epochs in 2, 3:
        nets[1].fit(*arrays, epochs=epochs, total_epochs=5)
    assert_same_state(*(net.get_weights() for net in nets))
