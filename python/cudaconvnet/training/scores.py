"""From the costs of batches to the figures that a run records and ranks."""

import math
from collections.abc import Iterable, Sequence

from cudaconvnet.engine.model import Costs
from cudaconvnet.net.layers import LogisticCost
from cudaconvnet.net.net import Net
from cudaconvnet.runs.history import Record

Means = dict[str, tuple[float, ...]]


def record_of(epoch: int, batch: int, costs: Costs) -> Record:
    return Record(epoch, batch, costs.cases, means(costs))


def means(costs: Costs) -> Means:
    return {name: tuple(value / costs.cases for value in sums) for name, sums in costs.sums.items()}


def average(records: Sequence[Record]) -> Means:
    """Over all their cases."""
    sums = [Costs({n: [v * r.cases for v in vs] for n, vs in r.costs.items()}, r.cases) for r in records]
    return means(total(sums))


def total(parts: Sequence[Costs]) -> Costs:
    sums = {
        name: [sum(column) for column in zip(*(part.sums[name] for part in parts), strict=True)]
        for name in parts[0].sums
    }
    return Costs(sums, sum(part.cases for part in parts))


def first_non_finite(costs: Iterable[tuple[str, Sequence[float]]]) -> str | None:
    return next((name for name, values in costs if not all(map(math.isfinite, values))), None)


def first_nan(costs: Iterable[tuple[str, Sequence[float]]]) -> str | None:
    """For tests, whose cost is rightly infinite if one case's class gets a probability of 0."""
    return next((name for name, values in costs if any(map(math.isnan, values))), None)


def score(net: Net, record: Record, logreg_name: str = "") -> float:
    """What ranks tests, lowest first: the error rate, or without a classifier what training minimises."""
    costs = [cost for cost in net.costs if cost.name in record.costs]  # children are part of their parents
    classifiers = [cost.name for cost in costs if isinstance(cost, LogisticCost)]
    if classifiers:
        return record.costs[logreg_name if logreg_name in classifiers else classifiers[0]][1]
    value = sum(cost.coefficient * record.costs[cost.name][0] for cost in costs if cost.coefficient)
    return value if math.isfinite(value) else math.inf
