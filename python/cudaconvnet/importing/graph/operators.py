"""The operators that are layers in their own right: products with weights, pooling, joining and dropout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cudaconvnet.importing.graph import arithmetic, neurons, norms, preparation
from cudaconvnet.importing.graph.nodes import BIASES, WEIGHTS, Constant, Node, Unsupported, here, require
from cudaconvnet.importing.graph.tensors import DISORDER, Tensor, sliced
from cudaconvnet.net.inputs import Shape
from cudaconvnet.net.layers.base import ceil_div

Pair = tuple[int, int]
Margins = tuple[Pair, Pair]  # before and after, of rows and then of columns

NO_MARGINS: Margins = ((0, 0), (0, 0))
_PADDING = "padding, other than of a convolution's or a pooling's input,"


def pair(given: ArrayLike) -> Pair:
    sides = np.ravel(given).tolist()
    require(len(sides) in (1, 2), "it is not two-dimensional")
    return sides[0], sides[-1]


def same_margins(sides: Sequence[int], spans: Sequence[int], stride: Pair) -> Margins:
    """As TensorFlow pads, for ceil(side / stride) outputs."""
    y, x = (
        max(0, (ceil_div(side, step) - 1) * step + span - side)
        for side, span, step in zip(sides, spans, stride, strict=True)
    )
    return (y // 2, y - y // 2), (x // 2, x - x // 2)


def conv(
    x: Tensor,
    weights: Constant,
    biases: Constant | None,
    stride: Pair,
    margins: Margins,
    dilation: Pair,
    groups: int,
) -> Tensor:
    """The weights are (filters, channels of a group, height, width)."""
    require(weights.values.ndim == 4, "it is not two-dimensional")
    source, (filters, channels, *size) = x.image(), weights.values.shape
    require(channels * groups == source.shape.channels, "its weights do not suit its input")
    if source.type == _PADDING and source.keys["value"] == 0:
        source, margins = source.inputs[0], _added(margins, source.keys["margins"])
    spans = [step * (side - 1) + 1 for side, step in zip(size, dilation, strict=True)]
    keys: dict[str, Any] = (
        {"filters": filters} if groups == 1 else {"totalFilters": filters, "groups": groups}
    )
    if groups == filters == source.shape.channels > 1:
        keys = {"groups": "channels"}
    padding = _margins_by_name(source, spans, stride, margins)
    keys |= {"filterSize": tuple(size), "stride": stride, "padding": padding, "dilation": dilation}
    shape = Shape(filters, *_positions(source, spans, stride, margins))
    return Tensor.of(_product("conv", source, shape, keys, weights, biases))


def linear(x: Tensor, weights: Constant, biases: Constant | None) -> Tensor:
    """Over the last axis. The weights are (outputs, inputs)."""
    require(weights.values.shape[1:] == x.extents[-1:] != (), "its weights do not suit its input")
    outputs = len(weights.values)
    if len(x.extents) > 1:
        source, laid_out = x.by_channels(len(x.extents) - 1)
        keys = {
            "filters": outputs,
            "filterSize": (1, 1),
            "stride": (1, 1),
            "padding": "half",
            "dilation": (1, 1),
        }
        return laid_out(
            _product("conv", source, source.shape._replace(channels=outputs), keys, weights, biases)
        )
    x = x.whole
    if not x.is_in_order:
        channels_last = Tensor.of(x.node).index.transpose(1, 2, 0)
        require(np.array_equal(x.index, channels_last.ravel()), DISORDER)
        binding = weights.binding and weights.binding._replace(pixels=x.node.pixels)
        weights = replace(weights, values=weights.values[:, np.argsort(x.index)], binding=binding)
    node = _product("fc", x.node, Shape(outputs, 1, 1), {"outputs": outputs}, weights, biases)
    return Tensor.of(node, [outputs])


def _product(
    kind: str, source: Node, shape: Shape, keys: dict[str, Any], weights: Constant, biases: Constant | None
) -> Node:
    require(not biases or biases.values.size == shape.channels, "it must have one bias for each output")
    return Node(kind, (source,), shape, keys, {WEIGHTS: weights} | ({BIASES: biases} if biases else {}))


def pool(
    x: Tensor,
    mode: str,
    size: Pair,
    stride: Pair,
    margins: Margins,
    rounds_up: bool,
    counts_border: bool = False,
) -> Tensor:
    source = x.image()
    if source.type == _PADDING and not rounds_up:
        inner, value = source.inputs[0], source.keys["value"]
        if mode == "max":
            is_rectified = inner.is_neuron("relu") or inner.is_neuron("relu6")
            merges = value <= (0 if is_rectified else np.finfo(np.float32).min)
        else:
            merges = value == 0 and (counts_border or margins == NO_MARGINS)
        if merges:
            source, margins, counts_border = inner, _added(margins, source.keys["margins"]), True
    if margins == NO_MARGINS and size == stride == (1, 1):
        return x
    if margins == NO_MARGINS and size == source.shape[1:]:
        return Tensor.of(_global_pool(source, mode))
    keys: dict[str, Any] = {"pool": mode, "sizeX": size, "stride": stride, "border": margins}
    if not rounds_up:
        keys["round"] = "down"
    if mode == "avg" and counts_border and margins != NO_MARGINS:
        keys["countBorder"] = 1
    shape = Shape(source.shape.channels, *_positions(source, size, stride, margins, rounds_up))
    return Tensor.of(Node("pool", (source,), shape, keys))


def adaptive_pool(x: Tensor, mode: str, outputs: Pair) -> Tensor:
    source = x.image()
    if outputs == (1, 1):
        return Tensor.of(_global_pool(source, mode))
    if mode == "avg":
        return Tensor.of(
            Node("adaptivepool", (source,), Shape(source.shape[0], *outputs), {"outputsX": outputs})
        )
    size, rest = np.divmod(source.shape[1:], outputs)
    require(not rest.any(), "its windows differ in size")
    return pool(x, mode, pair(size), pair(size), NO_MARGINS, False)


def resampled(x: Tensor, matrix: NDArray[Any], axis: int) -> Tensor | None:
    """For a matrix of outputs by an image's rows or columns: the crop or the pooling that it is, if any."""
    count, side = matrix.shape
    if x.extents != x.node.shape or not x.is_in_order or x.node.pixels == 1 or side != x.extents[axis]:
        return None
    if np.array_equal(matrix, np.arange(side) == matrix.argmax(1)[:, None]):
        return Tensor(x.node, x.index.take(matrix.argmax(1), axis), False, here())
    edges, pixels = side * np.arange(count + 1)[:, None], np.arange(side)
    covered = (edges[:-1] // count <= pixels) & (pixels < -(-edges[1:] // count))
    if not np.allclose(matrix, covered / covered.sum(1, keepdims=True)):
        return None
    return adaptive_pool(x, "avg", (count, x.extents[2]) if axis == 1 else (x.extents[1], count))


def _global_pool(source: Node, mode: str) -> Node:
    return Node("globalpool", (source,), Shape(source.shape.channels, 1, 1), {"pool": mode})


def reduce(x: Tensor, mode: str, axes: Sequence[int], keeps_axes: bool) -> Tensor:
    """The mode is "avg", "max" or "sum"."""
    x, reduced = x.whole, tuple(sorted({x.axis(axis) for axis in axes}))
    source, first = x.node, x.index.min(reduced, keepdims=True)
    count = x.index.size // first.size
    if count == source.pixels and (x.index // count == first // count).all():
        node = _global_pool(source, "max" if mode == "max" else "avg")
    elif count == source.shape.channels and (x.index % source.pixels == first).all():
        kind, keys = ("cmpool", {"size": count, "stride": 1}) if mode == "max" else (norms.CHANNEL_MEAN, {})
        node = Node(kind, (source,), source.shape._replace(channels=1), keys)
    else:
        require(
            x.is_in_order and len(x.extents) > 1 and x.extents == source.shape[: len(x.extents)], DISORDER
        )
        require(0 not in reduced, "it must be over the pixels")
        size = (count, 1) if reduced == (1,) else (1, count)
        node = pool(Tensor.of(source), "max" if mode == "max" else "avg", size, size, NO_MARGINS, False).node
    index = np.argsort(np.argsort(first.ravel())).reshape(first.shape)
    result = Tensor(node, index if keeps_axes else index.squeeze(reduced))
    return neurons.linear(result, count) if mode == "sum" else result


def pad(x: Tensor, margins: Sequence[Sequence[int]], value: float) -> Tensor:
    """Before and after, for each of the model's axes."""
    if not np.any(margins):
        return x
    source = x.image()
    require(np.min(margins) >= 0 and not any(margins[0]), "it must add channels or pixels")
    if any(margins[1]):
        count = source.shape.channels
        blank = neurons.linear(Tensor.of(source), 0, value).node
        before, after = (
            [sliced(blank, 0, min(count, n - at)) for at in range(0, n, count)] for n in margins[1]
        )
        source = concat([Tensor.of(part) for part in (*before, source, *after)], 1).node
    if np.any(margins[2:]):
        shape = Shape(source.shape.channels, *np.add(source.shape[1:], np.sum(margins[2:], 1)).tolist())
        source = Node(_PADDING, (source,), shape, {"margins": margins[2:], "value": value})
    return Tensor.of(source)


def concat(parts: Sequence[Any], axis: int) -> Tensor:
    require(all(isinstance(part, Tensor) for part in parts), "one of its inputs is a constant")
    tensors: list[Tensor] = [part.whole for part in parts]
    if len(tensors) == 1:
        return tensors[0]
    sources, joined = tuple(each.node for each in tensors), tensors[0].axis(axis)
    sizes = [source.shape.size for source in sources]
    shape = Shape(sum(sizes), 1, 1)
    if len({source.shape[1:] for source in sources}) == 1:
        shape = sources[0].shape._replace(channels=sum(source.shape.channels for source in sources))
    for each in tensors:
        by_channel = (
            each.index.take([0], joined).max() < each.node.pixels == each.index.size // each.extents[joined]
        )
        require(by_channel or each.extents[joined] == each.index.size, "it must join along the channels")
    index = np.concatenate([each.index + sum(sizes[:n]) for n, each in enumerate(tensors)], joined)
    return Tensor(preparation.rejoined(sources) or Node("concat", sources, shape), index, False)


def softmax(x: Tensor, axis: int) -> Tensor:
    require(x.extents[x.axis(axis)] == x.index.size, "it must be over all the values of a case")
    return x.whole.with_node(Node("softmax", (x.whole.node,), x.whole.node.shape))


def log_softmax(x: Tensor, axis: int) -> Tensor:
    return neurons.neuron(softmax(x, axis), "log", 0.0)


def dropout(x: Tensor, probability: float, kind: str = "dropout") -> Tensor:
    if probability == 0:
        return x
    return x.whole.with_node(Node(kind, (x.whole.node,), x.whole.node.shape, {"keep": 1 - probability}))


def channel_dropout(x: Tensor, probability: float) -> Tensor:
    if probability == 0:
        return x
    ones = neurons.linear(adaptive_pool(x, "avg", (1, 1)), 0, 1)
    return arithmetic.multiply(x, dropout(ones, probability))


def _added(margins: Margins, more: Sequence[Sequence[int]]) -> Margins:
    rows, columns = np.add(margins, more)
    return pair(rows), pair(columns)


def _margins_by_name(source: Node, spans: Sequence[int], stride: Pair, margins: Margins) -> Margins | str:
    """A name suits other sizes of picture and of filter too."""
    if all(before == after == (span - 1) / 2 for (before, after), span in zip(margins, spans, strict=True)):
        return "half"
    is_uneven = any(before != after for before, after in margins)
    return "same" if is_uneven and margins == same_margins(source.shape[1:], spans, stride) else margins


def _positions(
    source: Node, spans: Sequence[int], stride: Pair, margins: Margins, rounds_up: bool = False
) -> list[int]:
    counts = []
    for side, span, step, (before, after) in zip(source.shape[1:], spans, stride, margins, strict=True):
        room = side + before + after - span
        counts.append(
            min(1 + ceil_div(room, step), ceil_div(side + before, step)) if rounds_up else 1 + room // step
        )
    if min(counts) < 1:
        raise Unsupported(
            f"its window is larger than its input of {source.shape.height}x{source.shape.width}"
        )
    return counts
