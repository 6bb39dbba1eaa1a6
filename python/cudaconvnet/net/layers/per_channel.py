"""Layers with a learnt scale and bias for each channel: alone, or after a norm of each case by itself."""

from collections.abc import Sequence
from dataclasses import field
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net.inputs import Shape
from cudaconvnet.net.layers.base import OTHER_IMAGE_DOC, as_image, describe, require
from cudaconvnet.net.layers.keys import BOOL, FLOAT, INT, key
from cudaconvnet.net.layers.ops import Ops
from cudaconvnet.net.layers.weighted import Matrix, WeightLayer


class ChannelWeights(WeightLayer):
    """A weight layer whose one matrix is a column of scales. Each element of a vector is a channel."""

    input_counts: ClassVar[tuple[int, float]] = (1, 1)

    initial: str = field(default="normal", init=False)
    borrowed: None = field(default=None, init=False)
    weighted: bool = key(
        "scale", BOOL, "0 leaves out the scales, and the keys that train them.", default=True
    )
    weight_deviation: tuple[float, ...] = key(
        "initW", FLOAT, "First value of every scale.", default=1.0, per_input=True
    )
    channels: int | None = key("channels", INT, OTHER_IMAGE_DOC, default=None, at_least=1)

    def check(self) -> None:
        super().check()
        problem = f"{self.optimiser.name} is for conv and fc layers; give the scales another optW"
        require(not (self.weighted and self.optimiser.needs_matrix), "optW", problem)

    @cached_property
    def image(self) -> Shape:
        return as_image(self.sources[0], self.channels, self.inputs[0])

    def input_images(self) -> tuple[Shape, ...]:
        return (self.image,)

    def output_shape(self) -> Shape:
        return self.image

    def weight_shape(self, index: int) -> tuple[int, int]:
        return self.image.channels, 1

    def bias_shape(self) -> tuple[int, int]:
        return self.image.channels, 1

    def first_weights(self, index: int, random: np.random.Generator) -> NDArray[np.float32]:
        return np.full(self.weight_shape(index), self.weight_deviation[index], np.float32)

    def lower_scales(self, ops: Ops) -> int:
        return ops.param(Matrix(self.name, 0).key, self.image.channels)

    def lower_product(self, ops: Ops, index: int, node: int) -> int:
        return ops.add("scale", [node], scales=self.lower_scales(ops)) if self.weighted else node

    def flops(self) -> int:
        return 2 * self.shape.size

    def startup_line(self) -> str:
        return f"Initialized {self.title} layer '{self.name}', producing {describe(self.shape)}"


class Scale(ChannelWeights, name="scale", title="scaling"):
    """x * scale + bias, for each channel or each element of a vector.

    The scales are the layer's weights, so `epsW`, `momW` and `wc` apply to them. It has no `init` and no
    `weightSource`.
    """

    biased: bool = key("bias", BOOL, "1 adds biases, and the keys that train them.", default=False)


class Normalisation(ChannelWeights):
    epsilon: float = key("epsilon", FLOAT, "Added to the variance.", default=1e-5, at_least=1e-30)


class LayerNorm(Normalisation, name="layernorm", title="layer-normalization"):
    """(x - mean) / sqrt(variance + epsilon), over the channels of each pixel, or over a vector.

    Then it scales and adds biases, as `scale` does.
    """

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        unit = ops.add("group_norm", inputs, groups=1, per_pixel=True, epsilon=self.epsilon)
        return super().lower(ops, [unit])

    def flops(self) -> int:
        return 7 * self.shape.size


class GroupNorm(Normalisation, name="groupnorm", title="group-normalization"):
    """(x - mean) / sqrt(variance + epsilon), over all pixels of each group of channels.

    Then it scales and adds biases, as `scale` does.
    """

    groups: int = key("groups", INT, "Number of groups.", at_least=1)

    def check(self) -> None:
        channels = self.image.channels
        require(
            channels % self.groups == 0, "groups", f"{self.groups} groups do not divide {channels} channels"
        )
        super().check()

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        unit = ops.add("group_norm", inputs, groups=self.groups, per_pixel=False, epsilon=self.epsilon)
        return super().lower(ops, [unit])

    def flops(self) -> int:
        return 7 * self.shape.size
