"""A classifier's metrics against values that were worked out by hand, and the remarks beside them."""

import numpy as np
import pytest

from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.net.net import Net
from cudaconvnet.options.settings import Options
from cudaconvnet.outputs import caveats, figures
from cudaconvnet.outputs.metrics import Metrics
from cudaconvnet.runs.history import History, Record
from projects import NET

# Class a is never wrong, c is never predicted, e is predicted but absent, and d and f play no part.
LABELS = np.array([0, 0, 0, 1, 1, 2])
PROBABILITIES = np.array(
    [
        [0.5, 0.1, 0.1, 0.1, 0.1, 0.1],
        [0.5, 0.1, 0.1, 0.1, 0.1, 0.1],
        [0.25, 0.25, 0.2, 0.1, 0.1, 0.1],  # a tie goes to the first
        [0.2, 0.5, 0.1, 0.1, 0.05, 0.05],
        [0.5, 0.25, 0.1, 0.05, 0.05, 0.05],
        [0.125, 0.125, 0.0625, 0.125, 0.4375, 0.125],  # its own class is the sixth
    ]
)


def measured(labels=LABELS, probabilities=PROBABILITIES, names="abcdef"):
    metrics = Metrics(names)
    metrics.add(labels, probabilities)
    return metrics


def test_values_by_hand():
    found = measured().to_json()
    assert found.pop("confusion_matrix") == [[3, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    assert [list(each.values()) for each in found.pop("classes")] == [
        ["a", 3 / 4, 1, 6 / 7, 3],
        ["b", 1, 1 / 2, 2 / 3, 2],
        ["c", 0, 0, 0, 1],
        ["e", 0, 0, 0, 0],
    ]
    bits = 1 + 1 + 2 + 1 + 2 + 4
    expected = {"accuracy": 4 / 6, "balanced_accuracy": 1.5 / 3, "top5_accuracy": 5 / 6, "count": 6}
    assert found == pytest.approx(expected | {"loss": bits * np.log(2) / 6})


def test_the_table():
    lines = [" ".join(line.split()) for line in str(measured()).splitlines()]
    assert lines[2:5] == ["b 100.0% 50.0% 66.7% 2 a", "c - 0.0% 0.0% 1 e", "e 0.0% - - 0"]
    assert {"Accuracy 66.67%", "Balanced accuracy 50.00%", "Top-5 accuracy 83.33%"} <= set(lines)
    assert [score.name for score in measured().weakest(2)] == ["c", "b"]


def test_batches_order_and_unlabelled_cases_change_nothing():
    random = np.random.default_rng(0)
    labels, probabilities = random.integers(-1, 70, 400), random.dirichlet(np.ones(70), 400)
    names = list(map(str, range(70)))
    whole, parts = measured(labels[labels >= 0], probabilities[labels >= 0], names), Metrics(names)
    for part in np.array_split(random.permutation(400), 7):
        parts.add(labels[part, None].astype(np.float32), probabilities[part])
    assert (parts.counts, parts.top5_accuracy) == (whole.counts, whole.top5_accuracy)
    assert parts.loss == pytest.approx(whole.loss) and str(parts) == str(whole)
    assert "the 50 weakest of the" in str(whole)


def test_a_net_that_knows_nothing_gets_no_credit_for_its_ties():
    metrics = measured(np.arange(10), np.full((10, 10), 0.1), "abcdefghij")
    assert (metrics.accuracy, metrics.top5_accuracy) == (0.1, 0.5)
    assert np.isfinite(measured(np.array([1]), np.array([[1.0, 0.0]]), "ab").loss)


def small_net(more=""):
    data = DataSpec(inputs={0: InputSpec(shape=Shape(3, 32, 32)), 1: InputSpec(shape=Shape(1, 1, 1))})
    definition, parameters = (CfgFile.read(NET / name) for name in ("layers.cfg", "params.cfg"))
    parameters = CfgFile("rates", parameters.text + "\n[size]\ncoeff=0\n" * bool(more))
    return Net.from_cfg(CfgFile("net", definition.text + more), parameters, data)


def test_figures_are_labelled():
    assert figures.in_words(small_net(), {"logprob": (2.91, 0.57)}) == "loss 2.9100, accuracy 43.00%"
    both = small_net("\n[size]\ntype=cost.sum2\ninputs=hidden\n")
    assert figures.labelled(both, {"logprob": (1, 0.5), "size": (2e-5,)}) == {
        "logprob loss": "1.0000",
        "logprob accuracy": "50.00%",
        "size loss": "2.00e-05",
    }


@pytest.mark.parametrize(
    ("training", "tests", "cases", "words"),
    [
        ([(1, 0.3), (0.5, 0.25)], [(1, 0.3), (1.3, 0.3)], 1000, "since epoch 1 the test loss has risen"),
        ([(1, 0.3), (0.1, 0.02)], [(1, 0.3), (0.9, 0.3)], 1000, "98% right in training, but 70%"),
        ([(1, 0.3), (0.1, 0.02)], [(1, 0.3), (0.9, 0.3)], 10, ""),  # chance explains that much
        ([(1, 0.3), (0.5, 0.15)], [(1, 0.3), (0.6, 0.2)], 1000, ""),
        ([(1, 0.3), (2, 0.6)], [(1, 0.3), (2, 0.6)], 1000, ""),  # too high a rate is no overfitting
    ],
)
def test_overfitting(training, tests, cases, words):
    training, tests = (
        [Record(epoch, 1, cases, {"logprob": costs}) for epoch, costs in enumerate(part, 1)]
        for part in (training, tests)
    )
    said = caveats.overfitting(small_net(), Options(train_batch_range=(1,)), History(training), tests)
    assert words in said and bool(said) == bool(words)
