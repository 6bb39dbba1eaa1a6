"""The data layer, with the keys that say how the device prepares and augments its cases."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net.inputs import InputSpec, Shape, View
from cudaconvnet.net.layers import patches
from cudaconvnet.net.layers.base import Layer, describe, is_image, require, require_remappable
from cudaconvnet.net.layers.keys import (
    BOOL,
    FLOAT,
    INT,
    PAIR,
    File,
    Pair,
    choice,
    key,
    listed,
    parameter,
    parse_float,
)
from cudaconvnet.net.layers.ops import Ops
from cudaconvnet.support.errors import warn

_MOST_SHIFTS = 64
_MOST_EARLY_SIZES = 8  # each has kernels of its own
_LEAST_DEVIATION = 1e-30
_MOST_ALPHA = 1000  # Beta(alpha, alpha) is then all but one half
_MOST_RATIO = 100
_UNSHIFTED = (Pair(0, 0),)
_FLOATS = listed("floats", parse_float)
_SIZES = listed("sizes", PAIR.parse)


class Data(Layer, name="data", title="data"):
    """One matrix of the data provider. Labels are ordinary data: one class number, from 0, for each case.

    [Augmentation](augmentation.md) says how the keys from `resize` on work together.
    """

    input_counts: ClassVar[tuple[int, float]] = (0, 0)

    index: int = key("dataIdx", INT, "Which of the provider's matrices.", at_least=0)
    start: int = key("start", INT, "The first of its rows to take.", default=0, at_least=0, only_in=2)
    end: int | None = key(
        "end", INT, "The row after the last; all if left out.", default=None, at_least=1, only_in=2
    )
    resized: Pair | None = key(
        "resize",
        PAIR,
        "The size to which images are resampled, by a bicubic filter that does not alias.",
        default=None,
        at_least=1,
    )
    normalised: bool = key(
        "normalize",
        BOOL,
        "Gives each channel a mean of 0 and a deviation of 1 over the training data, "
        "in place of the provider's mean and scale.",
        default=False,
    )
    given_means: tuple[float, ...] | None = key(
        "mean",
        _FLOATS,
        "Is taken from the stored pixels, which go from 0 to 255, in place of the provider's mean and scale. "
        "One value, or one for each channel.",
        default=None,
    )
    given_deviations: tuple[float, ...] | None = key(
        "deviation", _FLOATS, "Then divides them. Either key works without the other.", default=None
    )
    means: tuple[float, ...] = key("channelMeans", _FLOATS, "As measured.", default=(), file=File.STORED)
    deviations: tuple[float, ...] = key(
        "channelDeviations", _FLOATS, "As measured.", default=(), file=File.STORED
    )
    shuffle: bool = parameter(
        "shuffle",
        BOOL,
        "Makes the training range one batch, shuffles it each epoch, and drops a short last minibatch.",
        default=False,
    )
    balance: bool = parameter(
        "balance", BOOL, "Shuffles likewise, and each epoch draws evenly from the classes.", default=False
    )
    skipped: float = parameter(
        "skipEasy",
        FLOAT,
        "Shuffles likewise, and each epoch replaces this share of the cases, the easiest, by others.",
        default=0.0,
        at_least=0,
        at_most=0.9,
    )
    pad: int = parameter(
        "pad", INT, "Training crops may reach this many pixels beyond the image.", default=0, at_least=0
    )
    pad_mode: str = parameter(
        "padMode", choice("padding", "reflect", "zeros"), "What lies beyond the image.", default="reflect"
    )
    flip: str | None = parameter(
        "flip",
        choice("flip", "none", "random", "alternate"),
        "Mirrors training images at random, or in every other epoch. The provider decides if it is left out.",
        default=None,
    )
    crop_areas: tuple[float, ...] = parameter(
        "cropScale",
        _FLOATS,
        "Training resizes a random crop. These are the least and the most share of the image's area in it.",
        default=(),
    )
    crop_ratios: tuple[float, ...] | None = parameter(
        "cropRatio",
        _FLOATS,
        "The least and the most of its width over its height, relative to the output's.",
        default=(0.75, 1.333),
        switch="crop_areas",
    )
    early_sizes: tuple[Pair, ...] = parameter(
        "grow", _SIZES, "Training starts on images of these smaller sizes, in turn.", default=()
    )
    given_growth: tuple[float, ...] = parameter(
        "growAt",
        _FLOATS,
        "The share of the run at which each gives way to the next; evenly spaced if left out.",
        default=(),
    )
    cutout: int = parameter(
        "cutout", INT, "Side of a square of zeros in each training image.", default=0, at_least=0
    )
    erase: float = parameter(
        "erase",
        FLOAT,
        "Share of the training images that get a random rectangle of zeros.",
        default=0.0,
        at_least=0,
        at_most=1,
    )
    saturation: float = parameter(
        "saturation",
        FLOAT,
        "Training multiplies the saturation by a factor within this of 1.",
        default=0.0,
        at_least=0,
        at_most=1,
    )
    hue: float = parameter(
        "hue",
        FLOAT,
        "Training turns the hue by up to this share of the colour circle, either way.",
        default=0.0,
        at_least=0,
        at_most=0.5,
    )
    brightness: float = parameter(
        "brightness", FLOAT, "Adds up to this, or takes it away, in training.", default=0.0, at_least=0
    )
    contrast: float = parameter(
        "contrast", FLOAT, "Then multiplies by a factor within this of 1.", default=0.0, at_least=0, at_most=1
    )
    mixup: float = parameter(
        "mixup",
        FLOAT,
        "Above 0, training blends each case with another, by a share from Beta(`mixup`, `mixup`).",
        default=0.0,
        at_least=0,
        at_most=_MOST_ALPHA,
    )
    cutmix: float = parameter(
        "cutmix",
        FLOAT,
        "The same, but the other case's share is a patch of the image.",
        default=0.0,
        at_least=0,
        at_most=_MOST_ALPHA,
    )
    test_crop: float = parameter(
        "testCrop",
        FLOAT,
        "Tests resize this central share of each side.",
        default=1.0,
        at_least=0.01,
        at_most=1,
    )
    test_shifts: tuple[Pair, ...] = parameter(
        "testShifts",
        _SIZES,
        "Tests average the logits over crops this far down and right of the central one.",
        default=_UNSHIFTED,
    )
    test_weights: tuple[float, ...] = parameter(
        "testWeights", _FLOATS, "The weight of each shift in that average; equal if left out.", default=()
    )
    test_flip: bool = parameter("testFlip", BOOL, "Also tests the mirror image of each.", default=False)

    @property
    def matrix(self) -> Shape:
        return self.sources[0]

    @property
    def rows(self) -> slice:
        return slice(self.start, self.end or self.matrix.size)

    @property
    def has_views(self) -> bool:
        return self.test_flip or self.test_shifts != _UNSHIFTED

    @property
    def mixes(self) -> bool:
        return self.mixup > 0 or self.cutmix > 0

    @property
    def resamples(self) -> bool:
        return bool(self.crop_areas) or self.test_crop < 1 or self.resized not in {None, self.matrix[1:]}

    @property
    def growth(self) -> tuple[float, ...]:
        """The share of the run at which each early size ends."""
        sizes = len(self.early_sizes)
        return self.given_growth or tuple((number + 1) / (sizes + 1) for number in range(sizes))

    def keys_at(self, size: Pair) -> dict[str, str]:
        """Those that differ while training has that early size."""
        cutout = self.cutout * max(size) / max(self.shape[1:])
        return {"resize": str(size), "cutout": str(round(cutout)), "grow": "", "growAt": ""}

    def resampled(self, image: Shape) -> Shape:
        return Shape(image.channels, *(self.resized or image[1:]))

    def test_box(self, image: Shape) -> tuple[float, float]:
        """Its height and width. Where training sees crops without distortion, so must a test."""
        output = self.resampled(image)
        whole = patches.largest_box(image, output.width / output.height) if self.crop_areas else image[1:]
        return self.test_crop * whole[0], self.test_crop * whole[1]

    @property
    def standardised(self) -> bool:
        """Whether it has means and deviations of its own, which replace the provider's mean and scale."""
        return bool(self.normalised or self.given_means or self.given_deviations)

    def statistics(self, channels: int) -> tuple[NDArray[np.float32], NDArray[np.float32]] | None:
        """Those means and deviations, once they are known. A vector is taken as equal runs, one for each."""
        if not (self.means or self.given_means or self.given_deviations):
            return None
        pair = self.means or self.given_means or (0.0,), self.deviations or self.given_deviations or (1.0,)
        means, deviations = (np.repeat(np.array(each, np.float32), channels // len(each)) for each in pair)
        return means, deviations

    def _given(self) -> dict[str, tuple[float, ...]]:
        pairs = ("mean", self.given_means), ("deviation", self.given_deviations)
        return {name: values for name, values in pairs if values}

    def check(self) -> None:
        for name in self._given():
            require(
                not self.normalised, name, f"normalize=1 measures the {name}, so give only one of the two"
            )
        require(
            min(self.given_deviations or [1]) >= _LEAST_DEVIATION, "deviation", "a deviation must be above 0"
        )
        shifts, weights = self.test_shifts, self.test_weights
        require(
            0 < len(shifts) <= _MOST_SHIFTS, "testShifts", f"there must be 1 to {_MOST_SHIFTS} testShifts"
        )
        require(
            len(weights) in {0, len(shifts)},
            "testWeights",
            f"there are {len(weights)} testWeights for {len(shifts)} testShifts",
        )
        require(min(weights, default=1) > 0, "testWeights", "every one of testWeights must be above 0")
        require(
            len(self.means) == len(self.deviations) and min(self.deviations, default=1) > 0,
            "channelDeviations",
            "its channels' means and deviations are damaged",
        )
        self._check_resampling()
        self._check_growth()
        # Of a longer vector, only the layers that read it can say whether it is an image.
        if is_image(self.matrix) or self.matrix.size == 1:
            self.check_image(self.matrix)

    def _check_resampling(self) -> None:
        for name, bounds, least, most, example in (
            ("cropScale", self.crop_areas, 0, 1, "0.6,1"),
            ("cropRatio", self.crop_ratios, 1 / _MOST_RATIO, _MOST_RATIO, "0.75,1.333"),
        ):
            require(
                not bounds or (len(bounds) == 2 and least < bounds[0] <= bounds[1] <= most),
                name,
                f"{name} takes the least and the most, above {least:g} and up to {most}, as in {example}",
            )
        for name, used in ("resize", self.resized), ("cutmix", self.cutmix):
            problem = f"{name} needs whole images, so leave out start and end"
            require(not used or self.rows == slice(0, self.matrix.size), name, problem)
        problem = "resize needs an image, and the data does not say that it is one"
        require(not self.resized or is_image(self.matrix), "resize", problem)

    def _check_growth(self) -> None:
        sizes, shares, (_, height, width) = self.early_sizes, self.growth, self.resampled(self.matrix)
        require(len(sizes) <= _MOST_EARLY_SIZES, "grow", f"grow takes at most {_MOST_EARLY_SIZES} sizes")
        problem = "grow needs an image, and the data does not say that it is one"
        require(not sizes or is_image(self.matrix), "grow", problem)
        problem = f"the sizes of grow must be from 1 to that of the layer's output, {height}x{width}"
        require(all(0 < size.y <= height and 0 < size.x <= width for size in sizes), "grow", problem)
        problem = f"growAt needs a share for each size of grow, and has {len(shares)} for {len(sizes)}"
        require(len(shares) == len(sizes) or not sizes, "growAt", problem)
        problem = "the shares of growAt must rise, from above 0 to below 1"
        require(all(early < late for early, late in pairwise((0, *shares, 1))), "growAt", problem)

    def check_image(self, image: Shape) -> None:
        for name, values in self._given().items():
            fits = len(values) in {1, image.channels} or (
                not is_image(image) and image.size % len(values) == 0
            )
            require(fits, name, f"{name} has {len(values)} values for {image.channels} channels")
        reaches = {
            "pad": self.pad,
            "testShifts": max(abs(offset) for shift in self.test_shifts for offset in shift),
        }
        others = {"flip": self.flip not in {None, "none"}, "cutout": self.cutout, "testFlip": self.test_flip}
        others |= {"brightness": self.brightness > 0, "contrast": self.contrast > 0}
        others |= {"cropScale": bool(self.crop_areas), "testCrop": self.test_crop < 1}
        others |= {"erase": self.erase > 0, "cutmix": self.cutmix > 0}
        for name, amount in ("saturation", self.saturation), ("hue", self.hue):
            problem = f"{name} needs images of red, green and blue, and the data has {describe(image)}"
            require(not amount or (is_image(image) and image.channels == 3), name, problem)
        for name, used in (reaches | others).items():
            require(is_image(image) or not used, name, f"{name} needs an image, and the data is not one")
        size, side = f"{image.height}x{image.width}", min(image.height, image.width)
        for name, reach in reaches.items():
            require(reach < side, name, f"{name} must stay below {side} for images of {size} pixels")
        output = self.resampled(image)
        problem = f"cutout exceeds the images of {output.height}x{output.width} pixels"
        require(self.cutout <= max(output[1:]), "cutout", problem)
        if self.resamples:
            require_remappable(image, output)

    def output_shape(self) -> Shape:
        start, end, pixels = self.rows.start, self.rows.stop, self.matrix.height * self.matrix.width
        require(end <= self.matrix.size, "end", f"matrix {self.index} has only {self.matrix.size} rows")
        require(start < end, "start", f"start must be below the end, {end}")
        if self.resized:
            return self.resampled(self.matrix)
        if start % pixels or end % pixels:
            return Shape(end - start, 1, 1)
        return self.matrix._replace(channels=(end - start) // pixels)

    def views(self, spec: InputSpec) -> list[tuple[View, float]]:
        """Of a test, with weights that add up to 1."""
        stored = spec.stored or spec.shape
        top, left = (stored.height - spec.shape.height) // 2, (stored.width - spec.shape.width) // 2
        weights = self.test_weights or (1.0,) * len(self.test_shifts)
        mirrors = [False, True] if self.test_flip else [False]
        return [
            (View(top + shift.y, left + shift.x, mirror), weight / (sum(weights) * len(mirrors)))
            for shift, weight in zip(self.test_shifts, weights, strict=True)
            for mirror in mirrors
        ]

    def input_options(self, spec: InputSpec, image: Shape, viewed: bool) -> dict[str, Any]:
        """For the engine's `input` op. `viewed` says that the net's test views are of this matrix."""
        self.check_image(image)
        options = {
            "source": self.index,
            "element": spec.element,
            "stored": tuple(spec.stored or image),
            "mean": None if spec.mean is None else np.ascontiguousarray(spec.mean, np.float32).reshape(-1),
            "scale": spec.scale,
            "random_crop": spec.random_crop or self.pad > 0,
            "random_mirror": spec.random_mirror if self.flip is None else self.flip == "random",
            "alternate_mirror": self.flip == "alternate",
            "follows_view": viewed or spec.stored is not None,
            "edge": self.pad_mode if viewed or self.pad else "none",
            "padding": self.pad,
            "cutout": 0 if self.resamples else self.cutout,
            "brightness": self.brightness,
            "contrast": self.contrast,
            "saturation": self.saturation,
            "hue": self.hue,
        }
        if spec.colour_noise:
            options |= {
                "colour_noise": spec.colour_noise,
                "colour_axes": np.array(spec.colour_axes, np.float32),
            }
        if statistics := self.statistics(image.channels):
            options |= {"mean": None, "scale": 1.0}
            options |= {"channel_means": statistics[0], "channel_deviations": statistics[1]}
        given = [value for values in self._given().values() for value in values]
        if spec.element == "uint8" and given and 0 < max(given) < 1:
            warn(
                f"layer {self.name!r}: mean and deviation suit pixels from 0 to 1, "
                "but these go from 0 to 255; multiply both by 255"
            )
        return options

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        node = self._lower_resampling(ops, ops.input())
        if self.erase > 0:
            sizes = patches.erased_sizes(ops.shape(node))
            node = ops.add("erase", [node], sizes=sizes, probability=self.erase, stream=ops.stream + 2)
        if self.shape.size == ops.shape(node).size:
            return node
        pixels = self.shape.height * self.shape.width
        whole = ops.reshape(node, self.shape._replace(channels=self.matrix.size // pixels))
        return ops.add("slice", [whole], self.shape, first=self.start // pixels)

    def _lower_resampling(self, ops: Ops, node: int) -> int:
        if not self.resamples:
            return node
        image = ops.shape(node)
        output, (height, width) = self.resampled(image), self.test_box(image)
        sizes = np.array([image[1:]], np.float32)
        if self.crop_ratios:
            sizes = patches.crop_sizes(image, output, self.crop_areas, self.crop_ratios)
        boxes = {"sizes": sizes, "test_height": height, "test_width": width}
        node = ops.add("resample", [node], output, **boxes, stream=ops.stream)
        if not self.cutout:
            return node
        square = np.array([[self.cutout] * 2], np.float32)
        return ops.add("erase", [node], sizes=square, overhangs=True, stream=ops.stream + 1)

    def flops(self) -> int:
        return 0
