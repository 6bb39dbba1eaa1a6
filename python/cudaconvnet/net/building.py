"""Builds typed layers from Drafts, with the checks that involve more than one layer."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cudaconvnet.net import sampling
from cudaconvnet.net.cfg import Entry
from cudaconvnet.net.drafts import CLASSES, Draft
from cudaconvnet.net.inputs import DataSpec, Shape
from cudaconvnet.net.layers import (
    Cost,
    Data,
    FilterLayer,
    FullyConnected,
    Layer,
    LogisticCost,
    Pool,
    RandomScale,
    Softmax,
    WeightLayer,
)
from cudaconvnet.net.layers.base import is_image, keys_of, require
from cudaconvnet.net.layers.costs import BALANCED, WeightedCost
from cudaconvnet.net.layers.keys import Key, KeyFault, Pair
from cudaconvnet.net.strays import refuse
from cudaconvnet.support.errors import ConvnetError, warn


def build_layers(drafts: Sequence[Draft], data: DataSpec, seed: int | None = None) -> tuple[Layer, ...]:
    """With a seed the net is a new one, and its randSparse layers pick their channels."""
    layers: dict[str, Layer] = {}
    learnt: set[str] = set()  # the layers that depend on weights
    images: set[str] = set()  # those that give one, be it of a single pixel
    uses = Counter(name for draft in drafts for name in draft.inputs)
    for position, draft in enumerate(drafts):
        try:
            require(draft.name not in layers, "", "there are two layers of this name")
            sources = _sources(draft, layers, data)
            if draft.cls.reads_images and "channels" in keys_of(draft.cls).keys() - draft.entries.keys():
                for name in draft.inputs:
                    require(
                        name in images, "channels", f"channels is missing, and {name!r} has no image shape"
                    )
            layer = _with_classes(draft, data.classes).build(sources)
            if _gives_image(layer, images):
                images.add(layer.name)
            layer.check_among(layers, data.classes)
            if isinstance(layer, FilterLayer) and any(layer.sparse) and layer.connections is None:
                require(seed is not None, "randSparse", "its filterConns are missing")
                layer = _connect(layer, layers, np.random.default_rng([seed or 0, position, 1 << 16]))
            if isinstance(layer, WeightLayer) or learnt.intersection(layer.inputs):
                problem = "rscale passes no gradient on, so it must come before every layer with weights"
                require(not isinstance(layer, RandomScale), "inputs", problem)
                learnt.add(layer.name)
            if isinstance(layer, Softmax) and layer.dropout > 0 and uses[layer.name] == 1:
                costs = [d for d in drafts if d.cls is LogisticCost and layer.name in d.inputs]
                require(
                    not costs, "dropout", "dropping probabilities makes the cost infinite; drop the input"
                )
        except KeyFault as fault:
            raise ConvnetError(draft.message(fault.key, str(fault))) from fault.__cause__
        layers[layer.name] = layer
    built = tuple(layers.values())
    if objection := next(sampling.faults(built), None):
        draft = next(draft for draft in drafts if draft.name == objection.layer)
        raise ConvnetError(draft.message(objection.key, objection.problem))
    if grower := sampling.grower(built):
        _check_growth(drafts, built, grower, data, seed)
    return built


def at_early_size(drafts: Sequence[Draft], grower: Data, size: Pair) -> list[Draft]:
    copies = [replace(draft, entries=dict(draft.entries)) for draft in drafts]
    own = next(draft for draft in copies if draft.name == grower.name)
    place = own.entries["grow"].place
    own.entries |= {key: Entry(key, text, place) for key, text in grower.keys_at(size).items()}
    return copies


def _check_growth(
    drafts: Sequence[Draft], layers: Sequence[Layer], grower: Data, data: DataSpec, seed: int | None
) -> None:
    own = next(draft for draft in drafts if draft.name == grower.name)
    for size in grower.early_sizes:
        start = own.message("grow", f"the net cannot take images of size {size}")
        try:
            smaller = build_layers(at_early_size(drafts, grower, size), data, seed)
        except ConvnetError as error:
            raise ConvnetError(f"{start}: {error}") from error
        for whole, early in zip(layers, smaller, strict=True):
            if _weight_shapes(whole) != _weight_shapes(early):
                raise ConvnetError(
                    f"{start}, as {whole.name!r} would have other weights; put a globalpool layer below it"
                )


def _weight_shapes(layer: Layer) -> object:
    return layer.own_shapes() if isinstance(layer, WeightLayer) else None


def check_idle_parts(drafts: Sequence[Draft], layers: Sequence[Layer]) -> None:
    """For what a cfg pair says in so many words, to no effect."""
    used = {name for layer in layers for name in layer.inputs}
    has_costs = any(isinstance(layer, Cost) for layer in layers)
    balances = sampling.balanced_by(layers) is not None
    for draft, layer in zip(drafts, layers, strict=True):
        if has_costs and layer.name not in used and not isinstance(layer, Cost):
            warn(draft.message("", "no layer takes it as an input"))
        if isinstance(layer, Data) and layer.dropout > 0:
            advice, given = "put it on a layer of type=neuron with neuron=ident", draft.entries["dropout"]
            objection = warn if given.inherited or given.place.startswith("--set") else refuse
            objection(draft.message("dropout", f"dropout has no effect on a data layer; {advice}"))
        if isinstance(layer, Pool) and layer.summed and layer.mode != "avg":
            warn(draft.message("sum", "sum has no effect without pool=avg"))
        if isinstance(layer, WeightedCost) and layer.class_weights == BALANCED and balances:
            warn(
                draft.message("classWeights", "with balance=1 as well, rare classes are favoured twice over")
            )
        for key in keys_of(draft.cls).values():
            entry = draft.entries.get(key.name)
            by_pattern = key.trains and entry and entry.place.startswith("--set")
            if entry and not entry.inherited and not by_pattern and (why := why_idle(key, layer)):
                warn(draft.message(key.name, f"{key.name} has no effect {why}"))


def why_idle(key: Key, layer: Layer) -> str:
    """Nothing, unless another key of the layer turns this one off."""
    keys = keys_of(type(layer))
    if key.switch and not any(getattr(layer, key.switch)):
        return f"without {keys[key.switch].name}"
    if key.trains and not getattr(layer, key.trains):
        return f"with {keys[key.trains].name}=0"
    if key.name == "initW" and isinstance(layer, WeightLayer) and layer.initial != "normal":
        return f"with init={layer.initial}"
    return ""


def _with_classes(draft: Draft, classes: int | None) -> Draft:
    entry = draft.entries.get("outputs")
    if not (entry and entry.value.lower() == CLASSES):
        return draft
    problem = f"outputs={CLASSES} needs their number: write it here, or give --classes (in Python, classes=)"
    require(classes, "outputs", problem)
    return replace(draft, entries=draft.entries | {"outputs": replace(entry, value=str(classes))})


def _sources(draft: Draft, layers: Mapping[str, Layer], data: DataSpec) -> list[Shape]:
    least, most = draft.cls.input_counts
    wanted = f"{least} input{'s' * (least != 1)}{' or more' if math.isinf(most) else ''}"
    count = len(draft.inputs)
    require(least <= count <= most, "inputs", f"a {draft.cls.type} layer takes {wanted}, but has {count}")
    if draft.cls is Data:
        index = draft.value(keys_of(Data)["index"])
        known = ", ".join(map(str, sorted(data.inputs)))
        require(index in data.inputs, "dataIdx", f"the data has no matrix {index}, only {known}")
        return [data.inputs[index].shape]
    for name in draft.inputs:
        require(name in layers, "inputs", f"its input {name!r} must be defined above it")
        require(
            not isinstance(layers[name], Cost), "inputs", f"its input {name!r} is a cost, which has no output"
        )
    return [layers[name].shape for name in draft.inputs]


def _gives_image(layer: Layer, images: set[str]) -> bool:
    """A shape cannot tell a 1x1 map from a vector, which may be a whole picture whose shape was not given."""
    if is_image(layer.shape) or layer.reads_images:
        return True
    flattens = isinstance(layer, FullyConnected) or any(map(is_image, layer.sources))
    return not flattens and not images.isdisjoint(layer.inputs)


def _connect(layer: FilterLayer, layers: Mapping[str, Layer], random: np.random.Generator) -> FilterLayer:
    picked: list[tuple[int, ...]] = []
    for index, image in enumerate(layer.images):
        geometry = groups, channels, each = layer.groups[index], image.channels, layer.filter_channels(index)
        source = layer.source_of(index)
        lender = layer.lender(source, layers) if source else None
        if not layer.sparse[index]:
            picked.append(())
        elif layer.connection_function:
            result = np.asarray(
                layer.connection_function.call("initCFunc", layer.name, index, geometry), object
            )
            whole = result.ndim == 1 and all(isinstance(value, int | np.integer) for value in result)
            require(whole, "initCFunc", f"{layer.connection_function} must return a list of whole numbers")
            picked.append(tuple(map(int, result)))
        elif source and isinstance(lender, FilterLayer) and lender.sparse[source.input]:
            same = (lender.groups[source.input], lender.images[source.input].channels) == (groups, channels)
            require(
                same,
                "weightSource",
                f"to take the channels of {source} it needs the same groups and channels",
            )
            picked.append((lender.connections or picked)[source.input])
        else:
            rounds = [random.permutation(channels) for _ in range(groups * each // channels)]
            picked.append(tuple(np.concatenate(rounds).tolist()))
    return replace(layer, connections=tuple(picked))
