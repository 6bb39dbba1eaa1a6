"""Layers that join, split, shuffle or pool along the channels."""

import math
from collections.abc import Sequence
from typing import ClassVar

from cudaconvnet.net.inputs import Shape
from cudaconvnet.net.layers.base import OTHER_IMAGE_DOC, ImageLayer, Layer, ceil_div, require
from cudaconvnet.net.layers.keys import INT, choice, key
from cudaconvnet.net.layers.ops import Ops
from cudaconvnet.net.layers.weighted import FullyConnected


class Concatenation(Layer, name="concat", title="concatenation"):
    """Joins its inputs in order. Images of one size give an image with all their channels."""

    input_counts: ClassVar[tuple[int, float]] = (1, math.inf)

    def input_images(self) -> tuple[Shape, ...]:
        if len({source[1:] for source in self.sources}) == 1:
            return self.sources
        return tuple(Shape(source.size, 1, 1) for source in self.sources)

    def output_shape(self) -> Shape:
        parts = self.input_images()
        return parts[0]._replace(channels=sum(part.channels for part in parts))

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        return ops.concat(inputs)

    def flops(self) -> int:
        return 0


class PassThrough(Concatenation, name="pass", title="pass-through"):
    """The same as `concat`."""


class _Rearrangement(ImageLayer):
    """Of an image's channels, or of a vector's elements."""

    reads_images: ClassVar[bool] = False

    channels: int | None = key("channels", INT, OTHER_IMAGE_DOC, default=None, at_least=1)

    def flops(self) -> int:
        return 0


class ChannelSlice(_Rearrangement, name="slice", title="slicing"):
    """A run of an image's channels, or of a vector's elements."""

    start: int = key("start", INT, "The first to take, counted from 0.", default=0, at_least=0)
    end: int | None = key("end", INT, "The one after the last; all if left out.", default=None, at_least=1)

    def output_shape(self) -> Shape:
        channels = self.image.channels
        end = self.end or channels
        require(end <= channels, "end", f"{self.inputs[0]!r} has only {channels} channels")
        require(self.start < end, "start", f"start must be below the end, {end}")
        return self.image._replace(channels=end - self.start)

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        return (
            inputs[0] if self.shape == self.image else ops.add("slice", inputs, self.shape, first=self.start)
        )


class ChannelShuffle(_Rearrangement, name="shuffle", title="channel-shuffling"):
    """Interleaves equal groups of channels: first comes the first of each group, then the second of each."""

    groups: int = key("groups", INT, "Number of groups.", at_least=1)

    def check(self) -> None:
        channels = self.image.channels
        require(
            channels % self.groups == 0, "groups", f"{self.groups} groups do not divide {channels} channels"
        )

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        return ops.add("channel_shuffle", inputs, groups=self.groups)


class SplitFullyConnected(FullyConnected, name="sfc", title="split fully-connected"):
    """Cuts each input into equal parts, and connects each part to `outputs` outputs of its own."""

    parts: int = key("parts", INT, "Number of parts.", at_least=1, at_most=1024)

    def check(self) -> None:
        for name, source in zip(self.inputs, self.sources, strict=True):
            problem = f"{self.parts} parts do not divide the {source.size} outputs of {name!r}"
            require(source.size % self.parts == 0, "parts", problem)
        super().check()

    def output_shape(self) -> Shape:
        return Shape(self.outputs * self.parts, 1, 1)

    def weight_layout(self, index: int) -> str:
        return f"{super().weight_layout(index)} in {self.parts} parts"

    def fan_in(self) -> int:
        return super().fan_in() // self.parts

    def bias_shape(self) -> tuple[int, int]:
        return 1, self.shape.size

    def lower_product(self, ops: Ops, index: int, node: int) -> int:
        # With a part in each row of an image, a local layer's matrix is laid out as this one's is.
        length, part = self.sources[index].size // self.parts, Shape(self.outputs, 1, 1)
        rows = ops.reshape(node, Shape(1, self.parts, length))
        shape = part._replace(height=self.parts)
        products = ops.product(index, rows, shape, y=(1, 1, 0), x=(length, 1, 0), local=True)
        return ops.concat(
            [
                ops.add("pool", [products], part, pooling="average", y=(1, 1, row), x=(1, 1, 0))
                for row in range(self.parts)
            ]
        )

    def startup_line(self) -> str:
        return f"{super().startup_line()} in {self.parts} parts"


class CrossMapPool(ImageLayer, name="cmpool", title="cross-map max-pooling"):
    """The maximum over windows of channels, at each pixel. Windows are clipped to the channels."""

    mode: str = key("pool", choice("pooling", "max"), "What to take of each window.", default="max")
    size: int = key("size", INT, "Channels in a window.", at_least=1)
    stride: int = key("stride", INT, "Distance between windows.", at_least=1)
    start: int = key("start", INT, "Where the first window starts.", default=0, at_most=0)
    outputs: int = key("outputs", INT, "Channels of the output; 0 covers the input.", default=0, at_least=0)

    def output_shape(self) -> Shape:
        channels = self.image.channels
        require(self.start > -self.size, "start", "the first window holds no channel")
        most = ceil_div(channels - self.start, self.stride)
        least = max(1, min(most, 1 + ceil_div(channels - self.start - self.size, self.stride)))
        allowed = f"from {least} to {most}" if least < most else str(least)
        problem = f"to cover {channels} channels with no empty window, outputs must be {allowed}"
        require(least <= (self.outputs or least) <= most, "outputs", problem)
        return self.image._replace(channels=self.outputs or least)

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        channels, height, width = self.image
        rows = ops.reshape(inputs[0], Shape(1, channels, height * width))
        shape, window = Shape(1, self.shape.channels, height * width), (self.size, self.stride, self.start)
        return ops.reshape(ops.add("pool", [rows], shape, pooling="max", y=window, x=(1, 1, 0)), self.shape)

    def flops(self) -> int:
        return self.shape.size * self.size
