"""Layers that summarise a window around each position: pooling and the normalisations."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net.inputs import Shape
from cudaconvnet.net.layers.base import ImageLayer, RemappingLayer, ceil_div, require, require_remappable
from cudaconvnet.net.layers.keys import BOOL, FLOAT, INT, PAIR, ROUNDING, File, Pair, choice, key, parameter
from cudaconvnet.net.layers.ops import Ops, Window
from cudaconvnet.net.layers.padding import PADDING, Margin, Padding

Indices = NDArray[np.int64]


def _averaging(begins: Indices, ends: Indices, side: int) -> NDArray[np.float64]:
    """The matrix of windows by pixels that averages each. What a window has beyond the image counts as 0."""
    pixels = np.arange(side)
    return np.asarray(((begins[:, None] <= pixels) & (pixels < ends[:, None])) / (ends - begins)[:, None])


class Pool(ImageLayer, name="pool", title="pooling"):
    """The maximum or mean of windows of each channel.

    Windows are clipped to the image, and `avg` divides by the pixels that remain. An input of side S gives
    1 + ceil((S - start - sizeX) / stride) outputs, so the last window may overhang the edge.

    With a `border` it pools as PyTorch does: there are 1 + ceil((S + 2 * border - sizeX) / stride) outputs,
    less a last one that would hold no pixel. That is `ceil_mode=True`, and `round=down` is the opposite.
    And of several equal maxima only the first then gets the gradient, where otherwise all do.
    """

    mode: str = key(
        "pool",
        choice("pooling", "max", "avg", "maxabs"),
        "What to take of each window. `maxabs` is the value of largest magnitude, with its sign.",
    )
    size: Pair = key("sizeX", PAIR, "Side of a window.", at_least=1)
    stride: Pair = key("stride", PAIR, "Distance between windows.", at_least=1)
    start: Pair = key("start", PAIR, "Where the first window starts; may be negative.", default=Pair(0, 0))
    outputs: Pair = key(
        "outputsX", PAIR, "Side of the output; 0 covers the image.", default=Pair(0, 0), at_least=0
    )
    rounding: str = key(
        "round",
        ROUNDING,
        "`down` leaves out windows that overhang the far edge by more than the first does the near one.",
        default="up",
    )
    summed: bool = key("sum", BOOL, "`avg` does not divide.", default=False, only_in=2)
    border: Padding | None = key("border", PADDING, "Padding, in place of `start`.", default=None)
    counts_border: bool = key(
        "countBorder", BOOL, "`avg` counts the border as zeros, as with `count_include_pad`.", default=False
    )

    def check(self) -> None:
        require(not self.border or self.start == (0, 0), "border", "give either start or border, not both")
        require(
            not self.counts_border or (self.mode == "avg" and not self.summed),
            "countBorder",
            "countBorder is for pool=avg, and not for sums",
        )
        for axis in 0, 1:
            problem = f"the border must be narrower than a window, of side {self.size[axis]}"
            require(max(self._margin(axis)) < self.size[axis], "border", problem)
        if self._way() == "remap":
            require_remappable(self.image, self.shape)

    def _margin(self, axis: int) -> Margin:
        return (self.border or Padding()).margin(
            axis, self.image[1 + axis], self.size[axis], self.stride[axis]
        )

    def first(self, axis: int) -> int:
        """Where the first window starts."""
        return self.start[axis] - self._margin(axis).before

    def _side(self, axis: int) -> int:
        side, size, stride, start = self.image[1 + axis], self.size[axis], self.stride[axis], self.first(axis)
        require(-size < start < side, "start", f"the first window lies outside the image, of side {side}")
        most = ceil_div(side - start, stride)
        require(
            self.outputs[axis] <= most,
            "outputsX",
            f"only {most} windows touch the image, of side {side}; the others would be empty",
        )
        if self.border and not self.outputs[axis]:
            room = side + sum(self._margin(axis))
            count = self.border.positions(room, size, stride, self.rounding)
            require(count > 0, "sizeX", f"sizeX {size} exceeds the side of the image with its border, {room}")
            return min(count, most)
        if self.rounding == "down" and not self.outputs[axis]:
            room = side - start - min(start, 0)
            require(size <= room, "sizeX", f"with round=down no window fits the image, of side {side}")
            return 1 + (room - size) // stride
        return self.outputs[axis] or max(1, min(most, 1 + ceil_div(side - start - size, stride)))

    def output_shape(self) -> Shape:
        return Shape(self.image.channels, self._side(0), self._side(1))

    def _counted(self, axis: int) -> tuple[Indices, Indices]:
        """Where each window begins and ends, if it is clipped to the border."""
        begins = self.first(axis) + self.stride[axis] * np.arange(self.shape[1 + axis], dtype=np.int64)
        return begins, np.minimum(begins + self.size[axis], self.image[1 + axis] + self._margin(axis).after)

    def _way(self) -> str:
        """The engine's pooling, or "remap" where windows count the border but differ in size."""
        if not (self.counts_border and any(self._margin(0) + self._margin(1))):
            return self.mode if self.mode != "avg" else "sum" if self.summed else "average"
        windows = zip(map(self._counted, (0, 1)), self.size, strict=True)
        return "sum" if all(ends[-1] - begins[-1] == size for (begins, ends), size in windows) else "remap"

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        if (way := self._way()) == "remap":
            windows = zip(map(self._counted, (0, 1)), self.image[1:], strict=True)
            rows, columns = (_averaging(*bounds, side) for bounds, side in windows)
            return ops.remap(inputs[0], y=rows, x=columns)
        y, x = zip(self.size, self.stride, map(self.first, (0, 1)), strict=True)
        one_winner = way == "max" and self.border is not None
        pooled = ops.add("pool", inputs, self.shape, pooling=way, y=y, x=x, one_winner=one_winner)
        return (
            ops.times(pooled, 1 / (self.size.y * self.size.x)) if way == "sum" and not self.summed else pooled
        )

    def yields_output(self) -> bool:
        return self.dialect == 2 and self.mode == "avg"

    def flops(self) -> int:
        return self.shape.size * self.size.y * self.size.x

    def startup_line(self) -> str:
        return super().startup_line().replace(self.title, f"{self.mode}-{self.title}", 1)


class GlobalPool(ImageLayer, name="globalpool", title="global pooling"):
    """The maximum or mean of each whole channel."""

    mode: str = key("pool", choice("pooling", "max", "avg"), "What to take of each channel.")

    def output_shape(self) -> Shape:
        return Shape(self.image.channels, 1, 1)

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        y, x = ((side, side, 0) for side in self.image[1:])
        return ops.add(
            "pool", inputs, self.shape, pooling="max" if self.mode == "max" else "average", y=y, x=x
        )


class AdaptivePool(RemappingLayer, name="adaptivepool", title="adaptive pooling"):
    """Averages windows of each channel, so that any input gives an output of the wanted size.

    Of N outputs from an input of side S, number i covers the pixels from floor(i * S / N) to below
    ceil((i + 1) * S / N).
    """

    outputs: Pair = key("outputsX", PAIR, "Side of the output.", at_least=1)

    def output_shape(self) -> Shape:
        return Shape(self.image.channels, *self.outputs)

    def _windows(self, axis: int) -> tuple[Indices, Indices]:
        side, count = self.image[1 + axis], self.outputs[axis]
        edges = side * np.arange(count + 1, dtype=np.int64)
        return edges[:-1] // count, -(-edges[1:] // count)

    def _regular(self, axis: int) -> Window | None:
        """One that gives them all, if they are of one size and evenly spaced."""
        begins, ends = self._windows(axis)
        sizes, strides = set((ends - begins).tolist()), set(np.diff(begins).tolist()) or {1}
        return (min(sizes), min(strides), 0) if len(sizes) == len(strides) == 1 and 0 not in strides else None

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        if self.shape == self.image:
            return inputs[0]
        if (y := self._regular(0)) and (x := self._regular(1)):
            return ops.add("pool", inputs, self.shape, pooling="average", y=y, x=x)
        windows = zip(map(self._windows, (0, 1)), self.image[1:], strict=True)
        rows, columns = (_averaging(*bounds, side) for bounds, side in windows)
        return ops.remap(inputs[0], y=rows, x=columns)


class Norm(ImageLayer):
    size: int = key("size", INT, "Extent of the window.", at_least=1, former_name="sizeX")
    scale: float = parameter("scale", FLOAT, "Weight of the squares.", former_file=File.DEFINITION)
    power: float = parameter("pow", FLOAT, "The exponent.", former_file=File.DEFINITION)
    offset: float = parameter("minDiv", FLOAT, "Replaces the 1 in the divisor.", default=1.0, only_in=2)

    @property
    def window(self) -> int:
        """How many values a whole window holds."""
        return self.size**2

    @property
    def neighbours(self) -> str:
        return "pixels"

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        formula = {"scale": self.scale / self.window, "power": self.power, "offset": self.offset}
        return ops.add("norm", inputs, neighbours=self.neighbours, size=self.size, **formula)

    def flops(self) -> int:
        return self.shape.size * (2 * self.window + 3)


class ResponseNorm(Norm, name="rnorm", title="response-normalization"):
    """Divides x by (1 + scale / size^2 * sum of the squares in a window around it)^pow, within its channel.

    Windows are clipped to the image. One of even size reaches further up and to the left.
    """


class ContrastNorm(Norm, RemappingLayer, name="cnorm", title="contrast-normalization"):
    """As `rnorm`, but squares each pixel's difference from the mean of its own window."""

    def _window_mean(self, side: int) -> NDArray[np.float64]:
        offset = np.arange(side) - np.arange(side)[:, None] + self.size // 2
        inside = (offset >= 0) & (offset < self.size)
        return np.asarray(inside / inside.sum(axis=1, keepdims=True))

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        (x,) = inputs
        mean = ops.remap(x, y=self._window_mean(self.image.height), x=self._window_mean(self.image.width))
        return super().lower(ops, [x, ops.add("sum", [x, mean], coefficients=(1.0, -1.0))])


class CrossMapNorm(Norm, name="cmrnorm", title="cross-map response-normalization"):
    """Divides x by (1 + scale / size * sum of the squares in `size` channels around it)^pow, at its pixel."""

    blocked: bool = key("blocked", BOOL, "Use fixed blocks of channels, not a sliding window.", default=False)

    @property
    def window(self) -> int:
        return self.size

    @property
    def neighbours(self) -> str:
        return "channel_blocks" if self.blocked else "channels"
