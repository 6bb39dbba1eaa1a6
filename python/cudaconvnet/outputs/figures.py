"""A net's costs under the names that people know them by: loss and accuracy."""

from collections.abc import Mapping, Sequence

from cudaconvnet.net.layers import BinaryCost, Cost, LogisticCost
from cudaconvnet.net.layers.target_costs import CrossEntropyCost
from cudaconvnet.net.net import Net


def labelled(net: Net, means: Mapping[str, Sequence[float]]) -> dict[str, str]:
    """The figures' texts, by label. Where there are several costs, each label starts with its cost's name."""
    costs, figures = [cost for cost in net.costs if cost.name in means], {}
    for cost in costs:
        loss, *errors = means[cost.name]
        start = f"{cost.name} " if len(costs) > 1 else ""
        figures[f"{start}loss"] = format_loss(loss)
        for label, error in zip(_accuracies(cost), errors, strict=False):
            figures[start + label] = f"{1 - error:.2%}"
    return figures


def in_words(net: Net, means: Mapping[str, Sequence[float]]) -> str:
    return ", ".join(f"{label} {text}" for label, text in labelled(net, means).items())


def format_loss(loss: float) -> str:
    return f"{loss:.4f}" if 1e-3 <= abs(loss) < 1e4 else f"{loss:.2e}"


def _accuracies(cost: Cost) -> list[str]:
    """What its values after the first are the error rates of."""
    if cost.children:  # theirs are added to its own, and a sum of rates is no rate
        return []
    if isinstance(cost, LogisticCost):
        return ["accuracy", *([f"top-{cost.top_k} accuracy"] if cost.top_k > 1 else [])]
    if isinstance(cost, BinaryCost):
        return ["label accuracy"]
    return ["accuracy"] if isinstance(cost, CrossEntropyCost) else []
