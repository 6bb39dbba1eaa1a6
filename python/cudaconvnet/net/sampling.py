"""The keys of one data layer that concern all the others: mixing, balancing, skipping, growing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudaconvnet.net.layers import Data, Layer, LogisticCost
from cudaconvnet.net.layers.base import is_image


class Fault(NamedTuple):
    layer: str
    key: str
    problem: str


def mixer(layers: Sequence[Layer]) -> Data | None:
    """The layer that asks for mixup or CutMix."""
    return next((layer for layer in layers if isinstance(layer, Data) and layer.mixes), None)


def grower(layers: Sequence[Layer]) -> Data | None:
    """The layer whose images are smaller early in a run."""
    return next((layer for layer in layers if isinstance(layer, Data) and layer.early_sizes), None)


def skipped_share(layers: Sequence[Layer]) -> float:
    return max((layer.skipped for layer in layers if isinstance(layer, Data)), default=0.0)


def label_layers(layers: Sequence[Layer]) -> list[Layer]:
    """Those that give a classifier its class numbers, in the order of the classifiers."""
    by_name = {layer.name: layer for layer in layers}
    names = dict.fromkeys(layer.inputs[0] for layer in layers if isinstance(layer, LogisticCost))
    return [by_name[name] for name in names]


def balanced_by(layers: Sequence[Layer]) -> int | None:
    """The dataIdx of the labels whose classes are drawn evenly, if any are."""
    labels = label_layers(layers)
    wanted = any(isinstance(layer, Data) and layer.balance for layer in layers)
    return labels[0].index if wanted and labels and isinstance(labels[0], Data) else None


def faults(layers: Sequence[Layer]) -> Iterator[Fault]:
    for layer in layers:
        if isinstance(layer, Data) and layer.balance:
            yield from (Fault(layer.name, "balance", problem) for problem in _against_balancing(layers))
        if isinstance(layer, Data) and layer.mixes:
            key = "cutmix" if layer.cutmix else "mixup"
            yield from (Fault(layer.name, key, f"{key} {why}") for why in _against_mixing(layer, layers))
        if isinstance(layer, Data) and layer.skipped:
            yield from (Fault(layer.name, "skipEasy", f"skipEasy {why}") for why in _against_skipping(layers))
        if isinstance(layer, Data) and layer.early_sizes and (first := grower(layers)) and first is not layer:
            yield Fault(layer.name, "grow", f"only one layer's images can grow, and {first.name!r} does")


def _against_balancing(layers: Sequence[Layer]) -> Iterator[str]:
    labels = label_layers(layers)
    if not labels:
        yield (
            "balance=1 needs one class for each case, as a cost.logreg has; "
            "with several labels for each, give the cost classWeights=balanced"
        )
    elif not isinstance(labels[0], Data) or labels[0].matrix.size != 1:
        yield f"balance=1 needs the labels in a matrix of their own, and {labels[0].name!r} is none"


def _against_skipping(layers: Sequence[Layer]) -> Iterator[str]:
    if balanced_by(layers) is not None:
        yield "and balance both choose an epoch's cases, so give only one of the two"
    if mixer(layers):
        yield "needs each case's own cost, which mixup and cutmix blend with another's"


def _against_mixing(own: Data, layers: Sequence[Layer]) -> Iterator[str]:
    if (first := mixer(layers)) and first is not own:
        yield f"mixes every data layer, and {first.name!r} asks for that already"
    for labels in label_layers(layers):
        if labels is own:
            yield "belongs on the layer of the pictures, and this one holds the labels"
        if not isinstance(labels, Data):
            yield f"needs a classifier's labels straight from a data layer, and {labels.name!r} is none"
        for layer in layers:
            if labels.name in layer.inputs[isinstance(layer, LogisticCost) :]:
                yield f"cannot blend the class numbers of {labels.name!r}, which {layer.name!r} reads too"
    for layer in (each for each in layers if isinstance(each, Data) and is_image(each.shape)):
        if own.cutmix and layer.shape[1:] != own.shape[1:]:
            yield f"cuts one patch out of every image, and those of {layer.name!r} have another size"
