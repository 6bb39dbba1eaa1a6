"""How well a classifier did, by class and in all: for `evaluate`, the report and a run's summary."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net.layers import Data, LogisticCost
from cudaconvnet.net.net import Net
from cudaconvnet.support.errors import ConvnetError
from cudaconvnet.support.tables import format_table

_TOP = 5
_LEAST_PROBABILITY = 2.0**-126  # as in the engine, so that one hopeless case leaves the loss finite
_MOST_ROWS = 50
CLASS_HEADINGS = ("Class", "Precision", "Recall", "F1", "Count")


class ClassScore(NamedTuple):
    """A ratio of no cases counts as 0."""

    name: str
    precision: float
    recall: float
    f1: float
    cases: int  # that are of this class
    predicted: int  # that were taken for it
    taken_for: str | None  # the class that most of its mistakes went to

    def cells(self) -> list[str]:
        """Under CLASS_HEADINGS."""
        ratios = (self.precision, self.predicted), (self.recall, self.cases), (self.f1, self.cases)
        return [self.name, *(f"{ratio:.1%}" if whole else "-" for ratio, whole in ratios), f"{self.cases:,}"]


class Metrics:
    """Of cases with one class each. They are added batch by batch, so memory does not grow with them."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self.counts: Counter[tuple[int, int]] = Counter()  # by true and predicted class
        self._in_top, self._loss = 0, 0.0

    def add(self, labels: NDArray[Any], probabilities: NDArray[Any]) -> None:
        """Of classes that tie, the first is ahead. A case with a negative label is left out."""
        labels = labels.reshape(-1, 1).astype(np.intp)
        labels, probabilities = labels[labels[:, 0] >= 0], probabilities[labels[:, 0] >= 0]
        right = np.take_along_axis(probabilities, labels, axis=1)
        ahead = (probabilities > right) | ((probabilities == right) & (np.arange(len(self.names)) < labels))
        self.counts.update(zip(labels[:, 0].tolist(), probabilities.argmax(axis=1).tolist(), strict=True))
        self._in_top += int((ahead.sum(axis=1) < _TOP).sum())
        self._loss -= float(np.log(np.maximum(right, _LEAST_PROBABILITY), dtype=np.float64).sum())

    @property
    def cases(self) -> int:
        return self.counts.total()

    @property
    def errors(self) -> int:
        return sum(count for (label, guess), count in self.counts.items() if label != guess)

    @property
    def accuracy(self) -> float:
        return _ratio(self.cases - self.errors, self.cases)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have cases."""
        recalls = [score.recall for score in self.classes if score.cases]
        return _ratio(sum(recalls), len(recalls))

    @property
    def top5_accuracy(self) -> float:
        return _ratio(self._in_top, self.cases)

    @property
    def loss(self) -> float:
        """The mean of -ln p of the true class, whatever cost the net was trained with."""
        return _ratio(self._loss, self.cases)

    @property
    def classes(self) -> list[ClassScore]:
        """Those that occur or were predicted, in the net's order."""
        return list(self._scores())

    @property
    def confusion_matrix(self) -> NDArray[np.int64]:
        """A row for each of `classes`, with how often it was taken for each."""
        places = {number: place for place, number in enumerate(self._occurring())}
        matrix = np.zeros((len(places), len(places)), np.int64)
        for (label, guess), count in self.counts.items():
            matrix[places[label], places[guess]] = count
        return matrix

    def weakest(self, count: int) -> list[ClassScore]:
        """Of the classes that have cases, by recall."""
        return sorted((score for score in self.classes if score.cases), key=lambda s: s.recall)[:count]

    def to_json(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "top5_accuracy": self.top5_accuracy,
            "loss": self.loss,
            "count": self.cases,
            "classes": [
                {"name": s.name, "precision": s.precision, "recall": s.recall, "f1": s.f1, "count": s.cases}
                for s in self.classes
            ],
            "confusion_matrix": self.confusion_matrix.tolist(),
        }

    def headline(self) -> dict[str, str]:
        """By label. The top five say nothing of a net with no more classes."""
        figures = {"Accuracy": f"{self.accuracy:.2%}", "Balanced accuracy": f"{self.balanced_accuracy:.2%}"}
        if len(self.names) > _TOP:
            figures["Top-5 accuracy"] = f"{self.top5_accuracy:.2%}"
        return figures | {"Loss": f"{self.loss:.4f}", "Cases": f"{self.cases:,}"}

    def listed(self) -> tuple[list[ClassScore], str]:
        """As many classes as can be read, and what they are if not all."""
        if len(classes := self.classes) <= _MOST_ROWS:
            return classes, ""
        shown, present = self.weakest(_MOST_ROWS), sum(score.cases > 0 for score in classes)
        which = f"the {len(shown)} weakest of the" if len(shown) < present else "the"
        return shown, f"These are {which} {present:,} classes that have cases."

    def __repr__(self) -> str:
        shown, remark = self.listed()
        rows = [[*score.cells(), score.taken_for or ""] for score in shown]
        classes = format_table([[*CLASS_HEADINGS, "Most confused with"], *rows])
        totals = format_table([[label, figure, ""] for label, figure in self.headline().items()])
        return "\n\n".join(filter(None, [classes, remark, totals]))

    def _occurring(self) -> list[int]:
        return sorted({number for pair in self.counts for number in pair})

    def _scores(self) -> Iterator[ClassScore]:
        cases, predicted, rivals = Counter[int](), Counter[int](), dict[int, str]()
        for (label, guess), count in sorted(self.counts.items(), key=lambda item: (-item[1], item[0])):
            cases[label] += count
            predicted[guess] += count
            if label != guess:
                rivals.setdefault(label, self.names[guess])
        for number in self._occurring():
            right, present, chosen = self.counts[number, number], cases[number], predicted[number]
            ratios = _ratio(right, chosen), _ratio(right, present), _ratio(2 * right, chosen + present)
            yield ClassScore(self.names[number], *ratios, present, chosen, rivals.get(number))


def label_index(net: Net, cost: LogisticCost | None = None) -> int:
    """The dataIdx of the labels that a classifier is judged by; the net's first, unless there is a `cost`."""
    cost = cost or next(iter(net.classifiers), None)
    labels = net[cost.inputs[0]] if cost else None
    if not isinstance(labels, Data) or labels.shape != labels.matrix:
        raise ConvnetError("the net has no cost.logreg layer that reads labels")
    return labels.index


def _ratio(part: float, whole: int) -> float:
    return part / whole if whole else 0.0
