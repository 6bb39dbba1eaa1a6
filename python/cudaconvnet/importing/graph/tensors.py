"""A model's tensors, as views of layers' outputs.

A tensor knows which output each of its elements is. Reshaping, permuting and slicing only rearrange those
numbers, however they are spelt. What they add up to is worked out when a layer reads the tensor: nothing for
a trip to channels last and back, and otherwise a slice, a shuffle or a crop.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.importing.graph.nodes import Node, Place, at, here, require
from cudaconvnet.net.inputs import Shape

Index = NDArray[np.integer[Any]]

DISORDER = "the axes of its input are in an order that no layer reads"


@dataclass(frozen=True, eq=False)
class Tensor:
    node: Node
    index: Index  # in the tensor's shape, less the axis of cases
    is_whole: bool = (
        True  # it has each output of the node once, and meets channels, rows and columns in order
    )
    place: Place | None = None  # of the operator that rearranged it, after which a slice or shuffle is named

    @classmethod
    def of(cls, node: Node, extents: Sequence[int] | None = None) -> "Tensor":
        return cls(node, np.arange(node.shape.size, dtype=np.int32).reshape(extents or node.shape))

    @property
    def extents(self) -> tuple[int, ...]:
        return self.index.shape

    @cached_property
    def is_in_order(self) -> bool:
        return np.array_equal(self.index.ravel(), np.arange(self.node.shape.size, dtype=np.int32))

    @property
    def whole(self) -> "Tensor":
        """The same values, as all of a node."""
        return self if self.is_whole else self._selected

    @cached_property
    def _selected(self) -> "Tensor":
        if self.is_in_order:
            return Tensor(self.node, self.index)
        coordinates = np.unravel_index(self.index.ravel(), self.node.shape)
        (channels, rows, columns), ranks = zip(*map(_as_met, coordinates, self.node.shape), strict=True)
        with at(self.place or here()):
            node = _of_channels(_of_pixels(self.node, rows, columns), channels)
        index = np.ravel_multi_index(ranks, node.shape).astype(np.int32)
        require(index.size == node.shape.size and np.bincount(index).max() == 1, DISORDER)
        return Tensor(node, index.reshape(self.extents))

    def with_node(self, node: Node) -> "Tensor":
        """Of a whole tensor, for a node of the same shape."""
        return Tensor(node, self.index)

    def axis(self, number: int) -> int:
        """Of `index`, for one of the model's, where 0 is that of the cases."""
        rank = self.index.ndim + 1
        require(-rank <= number < rank and number % rank, "it works across the cases of a minibatch")
        return number % rank - 1

    def image(self) -> Node:
        """For a layer that reads (channels, height, width)."""
        require(self.index.ndim == 3, f"its input has {self.index.ndim + 1} axes, and an image has 4")
        return _in_shape(self._in_order(), Shape(*self.extents))

    def by_channels(self, axis: int) -> tuple[Node, Callable[[Node], "Tensor"]]:
        """For a layer that takes this axis for the channels; and what lays its result out alike."""
        moved = self if axis == 0 else Tensor(self.node, np.moveaxis(self.index, axis, 0), False)
        node, (channels, *rest) = moved._in_order(), moved.extents
        if node.shape.channels != channels:
            node = _in_shape(node, Shape(channels, math.prod(rest[:-1]), math.prod(rest[-1:])))

        def laid_out(result: Node) -> Tensor:
            return Tensor(result, np.moveaxis(Tensor.of(result, (-1, *rest)).index, 0, axis))

        return node, laid_out

    def _in_order(self) -> Node:
        require(self.whole.is_in_order, DISORDER)
        return self.whole.node


def rearranged(x: Tensor, cases: int, rearrange: Callable[[Index], Sequence[Index]]) -> list[Tensor]:
    """`rearrange` is the model's own operator, which is run on the numbers of a minibatch's elements."""
    size = x.node.shape.size
    firsts = np.arange(cases, dtype=np.int32 if cases * size < 2**31 else np.int64) * size
    results = []
    for result in rearrange(np.ascontiguousarray(np.add.outer(firsts, x.index))):
        is_by_case = result.shape[:1] == (cases,) and np.array_equal(result, np.add.outer(firsts, result[0]))
        require(is_by_case and result[0].max(initial=0) < size, "it works across the cases of a minibatch")
        require(result.size, "its result is empty")
        results.append(Tensor(x.node, np.asarray(result[0]), False, here()))
    return results


def before_slicing(x: Tensor) -> Tensor:
    """So that the parts of shuffled channels share one shuffle."""
    return x.whole if x.index.ndim == 3 and x.index.size == x.node.shape.size else x


def _as_met(coordinates: Index, extent: int) -> tuple[Index, Index]:
    """The values that occur, in the order of their first occurrence; and each element's place among them."""
    count = len(coordinates)
    first = np.full(extent, count)
    np.minimum.at(first, coordinates, np.arange(count))
    order = np.argsort(first)
    return order[: np.count_nonzero(first < count)], np.argsort(order)[coordinates]


def _of_pixels(node: Node, rows: Index, columns: Index) -> Node:
    shape = node.shape._replace(height=len(rows), width=len(columns))
    if len(columns) > 1 and columns[0] > columns[1]:
        node, columns = Node("href", (node,), node.shape), node.shape.width - 1 - columns
    steps = [set(np.diff(taken).tolist()) or {1} for taken in (rows, columns)]
    require(all(len(step) == 1 and min(step) > 0 for step in steps), "it takes pixels at uneven steps")
    strides, start = tuple(map(min, steps)), (int(rows[0]), int(columns[0]))
    if shape == node.shape:
        return node
    if strides == (1, 1):
        return Node("crop", (node,), shape, {"startY": start[0], "startX": start[1], "sizeX": shape[1:]})
    keys = {"pool": "avg", "sizeX": 1, "stride": strides, "start": start, "outputsX": shape[1:]}
    return Node("pool", (node,), shape, keys)


def _of_channels(node: Node, channels: Index) -> Node:
    count = node.shape.channels
    width = int(channels[1]) if len(channels) == count > 2 else 0  # of a group, if they are shuffled
    is_even = width > 1 and count % width == 0
    if is_even and np.array_equal(channels, np.arange(count).reshape(-1, width).T.ravel()):
        return Node("shuffle", (node,), node.shape, {"groups": count // width})
    runs = np.split(channels, np.flatnonzero(np.diff(channels) != 1) + 1)
    parts = tuple(sliced(node, int(run[0]), int(run[-1]) + 1) for run in runs)
    return parts[0] if len(parts) == 1 else Node("concat", parts, node.shape._replace(channels=len(channels)))


def sliced(node: Node, start: int, end: int) -> Node:
    if end - start == node.shape.channels:
        return node
    return Node("slice", (node,), node.shape._replace(channels=end - start), {"start": start, "end": end})


def _in_shape(node: Node, shape: Shape) -> Node:
    if shape == node.shape:
        return node
    if shape.height != shape.width:
        return Node("an image reshaped to one that is not square", (node,), shape)
    return Node("pool", (node,), shape, {"channels": shape.channels, "pool": "avg", "sizeX": 1, "stride": 1})
