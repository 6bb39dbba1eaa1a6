"""The data layer, with the keys that say how the device prepares and augments its cases."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net.inputs import InputSpec, Shape, View
from cudaconvnet.net.layers.base import Layer, is_image, require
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
_LEAST_DEVIATION = 1e-30
_UNSHIFTED = (Pair(0, 0),)
_FLOATS = listed("floats", parse_float)


class Data(Layer, name="data", title="data"):
    """One matrix of the data provider. Labels are ordinary data: one class number, from 0, for each case.

    [Augmentation](augmentation.md) says how the keys from `normalize` on work together.
    """

    input_counts: ClassVar[tuple[int, float]] = (0, 0)

    index: int = key("dataIdx", INT, "Which of the provider's matrices.", at_least=0)
    start: int = key("start", INT, "The first of its rows to take.", default=0, at_least=0, only_in=2)
    end: int | None = key(
        "end", INT, "The row after the last; all if left out.", default=None, at_least=1, only_in=2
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
    cutout: int = parameter(
        "cutout", INT, "Side of a square of zeros in each training image.", default=0, at_least=0
    )
    brightness: float = parameter(
        "brightness", FLOAT, "Adds up to this, or takes it away, in training.", default=0.0, at_least=0
    )
    contrast: float = parameter(
        "contrast", FLOAT, "Then multiplies by a factor within this of 1.", default=0.0, at_least=0, at_most=1
    )
    test_shifts: tuple[Pair, ...] = parameter(
        "testShifts",
        listed("sizes", PAIR.parse),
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
        # Of a longer vector, only the layers that read it can say whether it is an image.
        if is_image(self.matrix) or self.matrix.size == 1:
            self.check_image(self.matrix)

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
        for name, used in (reaches | others).items():
            require(is_image(image) or not used, name, f"{name} needs an image, and the data is not one")
        size, side = f"{image.height}x{image.width}", min(image.height, image.width)
        for name, reach in reaches.items():
            require(reach < side, name, f"{name} must stay below {side} for images of {size} pixels")
        require(self.cutout <= max(image[1:]), "cutout", f"cutout exceeds the images of {size} pixels")

    def output_shape(self) -> Shape:
        start, end, pixels = self.rows.start, self.rows.stop, self.matrix.height * self.matrix.width
        require(end <= self.matrix.size, "end", f"matrix {self.index} has only {self.matrix.size} rows")
        require(start < end, "start", f"start must be below the end, {end}")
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
            "cutout": self.cutout,
            "brightness": self.brightness,
            "contrast": self.contrast,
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
        node = ops.input()
        if self.shape == self.matrix:
            return node
        pixels = self.shape.height * self.shape.width
        whole = ops.reshape(node, self.shape._replace(channels=self.matrix.size // pixels))
        return ops.add("slice", [whole], self.shape, first=self.start // pixels)

    def flops(self) -> int:
        return 0
