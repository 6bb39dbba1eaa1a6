"""The normalisations, as operators of their own and as models spell them out."""

import math
from collections.abc import Mapping

import numpy as np

from cudaconvnet.importing.graph import neurons
from cudaconvnet.importing.graph.nodes import BIASES, WEIGHTS, Constant, Node, require
from cudaconvnet.importing.graph.tensors import DISORDER, Tensor

CHANNEL_MEAN = "a mean over the channels"
POWER = "this power or quotient of a tensor"
_CENTRED = "the difference from a mean over the channels"


def batch_norm(
    x: Tensor,
    scales: Constant | None,
    biases: Constant | None,
    mean: Constant | None,
    variance: Constant | None,
    epsilon: float,
    keep: float,
) -> Tensor:
    require(mean and variance, "it keeps no running statistics")
    source, laid_out = x.by_channels(0)
    arrays = {WEIGHTS: scales, BIASES: biases, "mean": mean, "variance": variance}
    return laid_out(_norm("batchnorm", source, arrays, epsilon=epsilon, momStats=keep))


def layer_norm(
    x: Tensor, axes: int, scales: Constant | None, biases: Constant | None, epsilon: float
) -> Tensor:
    """Over the last `axes`."""
    if axes > 1:
        require(axes == len(x.extents), "it must be over the channels alone, or over a whole case")
        return group_norm(x, 1, scales, biases, epsilon)
    source, laid_out = x.by_channels(len(x.extents) - 1)
    return laid_out(_norm("layernorm", source, {WEIGHTS: scales, BIASES: biases}, epsilon=epsilon))


def group_norm(
    x: Tensor, groups: int, scales: Constant | None, biases: Constant | None, epsilon: float
) -> Tensor:
    x = x.whole
    require(x.is_in_order and x.node.shape.channels % groups == 0, DISORDER)
    arrays = {WEIGHTS: scales, BIASES: biases}
    return x.with_node(_norm("groupnorm", x.node, arrays, groups=groups, epsilon=epsilon))


def response_norm(x: Tensor, size: int, scale: float, power: float, offset: float) -> Tensor:
    """Across channels: x / (offset + scale * the mean of `size` squares) ^ power."""
    return _response_norm("cmrnorm", Tensor.of(x.image()), size, scale, power, offset)


def _response_norm(kind: str, x: Tensor, size: int, scale: float, power: float, offset: float) -> Tensor:
    require(offset > 0, "its divisor can be 0")
    node = Node(kind, (x.node,), x.node.shape, {"size": size, "scale": scale / offset, "pow": power})
    return neurons.linear(x.with_node(node), offset**-power)


def _norm(kind: str, source: Node, arrays: Mapping[str, Constant | None], **keys: float) -> Node:
    given = {role: array for role, array in arrays.items() if array}
    sizes = {array.values.size for array in given.values()}
    require(sizes <= {source.shape.channels}, "its weights must have one value for each channel")
    return Node(kind, (source,), source.shape, keys, given)


def centred(x: Tensor, mean: Tensor) -> Tensor | None:
    """x - mean, if that is how a layer norm begins."""
    if mean.node.type != CHANNEL_MEAN or mean.node.inputs[0] is not x.whole.node or not _by_pixel(x, mean):
        return None
    return x.whole.with_node(Node(_CENTRED, mean.node.inputs, x.whole.node.shape))


def normalised(x: Tensor, factor: Tensor) -> Tensor | None:
    """x * factor, if the factor is a power of a mean of x's squares, as at the end of a norm."""
    if factor.node.type != POWER:
        return None
    x, power = x.whole, -factor.node.keys["exponent"]
    mean, scale, offset = factor.node.inputs[0].as_linear()
    squares = next(iter(mean.inputs), mean)
    across_channels = squares.shape == (1, x.node.shape.channels, x.node.pixels) != x.node.shape
    squares = squares.inputs[0] if across_channels else squares
    if not squares.is_neuron("square"):
        return None
    source = squares.inputs[0]
    if mean.type == CHANNEL_MEAN and (scale, power) == (1, 0.5) and _by_pixel(x, factor):
        if source.type == x.node.type == _CENTRED and source.inputs == x.node.inputs:
            return x.with_node(_norm("layernorm", source.inputs[0], {}, epsilon=offset))
    elif mean.type == "pool" and source is x.node and np.array_equal(x.index, factor.index):
        size = mean.keys["sizeX"][0] if isinstance(mean.keys["sizeX"], tuple) else 0
        margins = size // 2, (size - 1) // 2
        window = ((size, 1), (margins, (0, 0))) if across_channels else ((size, size), (margins, margins))
        keys = [mean.keys.get(key) for key in ("pool", "stride", "countBorder", "sizeX", "border")]
        if keys == ["avg", (1, 1), 1, *window]:
            return _response_norm("cmrnorm" if across_channels else "rnorm", x, size, scale, power, offset)
    return None


def _by_pixel(x: Tensor, other: Tensor) -> bool:
    """Whether broadcasting gives each element of x the other's value at its own pixel."""
    pixels = x.whole.node.pixels
    is_alike = len(other.extents) == len(x.extents) and math.prod(other.extents) == pixels
    return is_alike and bool((other.index == x.whole.index % pixels).all())
