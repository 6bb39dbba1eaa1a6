"""Layers that learn: a matrix for each input, whose results are summed, and one set of biases."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net.inputs import Shape
from cudaconvnet.net.layers.base import (
    CHANNELS_DOC,
    Layer,
    as_image,
    ceil_div,
    named_above,
    require,
    require_remappable,
)
from cudaconvnet.net.layers.functions import FUNCTION, UserFunction
from cudaconvnet.net.layers.keys import (
    BOOL,
    FLOAT,
    INT,
    INT_LIMIT,
    PAIR,
    ROUNDING,
    File,
    KeyFault,
    Kind,
    Pair,
    choice,
    expect,
    key,
    parameter,
    parse_int,
)
from cudaconvnet.net.layers.learning import Learner, Rule
from cudaconvnet.net.layers.ops import Ops
from cudaconvnet.net.layers.padding import PADDING, Margin, Padding


class Matrix(NamedTuple):
    """The weights of one input of a layer."""

    layer: str
    input: int

    @classmethod
    def parse(cls, text: str) -> "Matrix | None":
        match = re.fullmatch(r"(.*)\[\s*(\d{1,9})\s*\]", text, re.DOTALL)
        if match:
            return cls(match[1].strip(), int(match[2]))
        return cls(text, 0) if text else None

    @property
    def key(self) -> str:
        return f"{self.layer}/weights/{self.input}"

    def __str__(self) -> str:
        return f"{self.layer}[{self.input}]"


_SOURCE = Kind("layer or layer[i]", Matrix.parse, lambda source: str(source or ""), free_text=True)
_CONNECTIONS = Kind("ints", lambda text: tuple(map(parse_int, text.split())), lambda v: " ".join(map(str, v)))


def _parse_sparse(text: str) -> bool:
    expect(text.lower() not in {"yes", "on"}, "the original took that for false; write 1 or 0")
    return bool(BOOL.parse(text))


DEPTHWISE = "channels"


def _parse_groups(text: str) -> int | str:
    if text.lower() == DEPTHWISE:
        return DEPTHWISE
    expect(not text.isalpha(), f"expected a whole number, or the word {DEPTHWISE}")
    expect((groups := parse_int(text)) >= 1, "it must be at least 1")
    return groups


class WeightLayer(Learner):
    input_counts: ClassVar[tuple[int, float]] = (1, math.inf)
    slides: ClassVar[bool] = False  # whether one set of filters serves every position

    initial: str = key(
        "init",
        choice("initialisation", "normal", "he", "uniform", "identity", "whiten"),
        "How the [first weights](#first-weights) are chosen.",
        default="normal",
    )
    weight_deviation: tuple[float, ...] = key(
        "initW", FLOAT, "Standard deviation of `init=normal`.", default=0.01, per_input=True
    )
    first_bias: float = key("initB", FLOAT, "First value of every bias.", default=0.0, trains="biased")
    weight_function: UserFunction | None = key(
        "initWFunc", FUNCTION, "Gives the first weights.", default=None
    )
    bias_function: UserFunction | None = key("initBFunc", FUNCTION, "Gives the first biases.", default=None)
    borrowed: tuple[Matrix | None, ...] | None = key(
        "weightSource",
        _SOURCE,
        "For each input, nothing or an earlier matrix to share, as in `,conv1,conv2[1]`.",
        default=None,
        per_input=True,
        repeats=False,
    )

    def check(self) -> None:
        super().check()
        most = max(math.prod(self.weight_shape(i)) for i in range(len(self.inputs)))
        require(most <= INT_LIMIT, "", f"a matrix of {most} weights exceeds the limit of {INT_LIMIT}")
        needs_filters = self.initial in {"identity", "whiten"}
        require(self.slides or not needs_filters, "init", f"init={self.initial} is for conv layers")

    def check_among(self, above: Mapping[str, Layer], classes: int | None) -> None:
        for index, source in enumerate(self.borrowed or ()):
            if source:
                lender = self.lender(source, above)
                available = index if lender is self else len(lender.inputs)
                require(source.input < available, "weightSource", f"{source} is not an earlier matrix")
                needed, offered = self.weight_layout(index), lender.weight_layout(source.input)
                require(needed == offered, "weightSource", f"it needs {needed}, but {source} has {offered}")
        first = above[self.inputs[0]]
        problem = f"init=whiten needs a data layer as its input, but {first.name!r} is a {first.type}"
        require(self.initial != "whiten" or first.type == "data", "init", problem)

    def lender(self, source: Matrix, above: Mapping[str, Layer]) -> "WeightLayer":
        lender = self if source.layer == self.name else named_above(above, source.layer, "weightSource")
        if not isinstance(lender, type(self)):
            raise KeyFault("weightSource", f"a {self.type} layer cannot share with a {lender.type} layer")
        return lender

    @property
    def matrices(self) -> range:
        """The inputs that have weights, be they borrowed."""
        return range(len(self.inputs) if self.weighted else 0)

    def own_shapes(self) -> dict[str, tuple[int, int]]:
        """Of the weights and biases that a state holds in its name."""
        owned = (index for index in self.matrices if not self.source_of(index))
        shapes = {Matrix(self.name, index).key: self.weight_shape(index) for index in owned}
        return shapes | ({self.bias_key: self.bias_shape()} if self.biased else {})

    def own_rules(self) -> dict[str, Rule]:
        """For the same arrays."""
        rules = {Matrix(self.name, index).key: self.weight_rule(index) for index in self.matrices}
        return {key: rules.get(key) or self.bias_rule() for key in self.own_shapes()}

    def fan_in(self) -> int:
        """How many weights add to each output."""
        return sum(self.weight_shape(index)[0] for index in self.matrices)

    def first_values(self, entropy: list[int]) -> dict[str, NDArray[np.float32]]:
        """For the keys of `own_shapes`."""
        values = {}
        for index in self.matrices:
            matrix = Matrix(self.name, index)
            if function := self.weight_function:
                # Also for a borrowed matrix, as in the original: the function may count its calls.
                values[matrix.key] = function.array("initWFunc", self.weight_shape(index), *matrix)
            elif not self.source_of(index):
                values[matrix.key] = self.first_weights(index, np.random.default_rng([*entropy, index]))
        values[self.bias_key] = np.full(self.bias_shape(), self.first_bias, np.float32)
        if self.biased and self.bias_function:
            values[self.bias_key] = self.bias_function.array("initBFunc", self.bias_shape(), self.name)
        return {key: values[key] for key in self.own_shapes()}

    def first_weights(self, index: int, random: np.random.Generator) -> NDArray[np.float32]:
        shape = self.weight_shape(index)
        if self.initial in {"uniform", "identity"}:
            return (2 * random.random(shape, np.float32) - 1) / np.float32(math.sqrt(self.fan_in()))
        weights = random.standard_normal(shape, np.float32)
        weights *= math.sqrt(2 / self.fan_in()) if self.initial == "he" else self.weight_deviation[index]
        return weights

    def first_statistics(self) -> dict[str, NDArray[np.float32]]:
        """Arrays of a state that follow the data, not a gradient."""
        return {}

    def source_of(self, index: int) -> Matrix | None:
        return self.borrowed[index] if self.borrowed else None

    @property
    def bias_key(self) -> str:
        return f"{self.name}/biases"

    def weight_shape(self, index: int) -> tuple[int, int]:
        """Rows and columns, as the original stored them."""
        raise NotImplementedError

    def weight_layout(self, index: int) -> str:
        """In words. Matrices can be shared if they agree in this."""
        raise NotImplementedError

    def bias_shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def lower_product(self, ops: Ops, index: int, node: int) -> int:
        raise NotImplementedError

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        terms = [self.lower_product(ops, index, node) for index, node in enumerate(inputs)]
        total = ops.add("sum", terms, coefficients=(1.0,) * len(terms)) if len(terms) > 1 else terms[0]
        return ops.add("bias", [total], biases=self.lower_biases(ops)) if self.biased else total

    def lower_biases(self, ops: Ops) -> int:
        channels = self.shape.channels
        return ops.param(self.bias_key, channels, math.prod(self.bias_shape()) // channels)

    def yields_output(self) -> bool:
        return True

    def parameter_count(self) -> int:
        return sum(map(math.prod, self.own_shapes().values()))


class FullyConnected(WeightLayer, name="fc", title="fully-connected"):
    """Connects every input value to every output."""

    outputs: int = key(
        "outputs", INT, "Number of outputs, or `classes` for as many as the data has.", at_least=1
    )

    def output_shape(self) -> Shape:
        return Shape(self.outputs, 1, 1)

    def weight_shape(self, index: int) -> tuple[int, int]:
        return self.sources[index].size, self.outputs

    def weight_layout(self, index: int) -> str:
        return f"{self.sources[index].size} inputs by {self.outputs} outputs"

    def bias_shape(self) -> tuple[int, int]:
        return 1, self.outputs

    def lower_product(self, ops: Ops, index: int, node: int) -> int:
        node = ops.reshape(node, ops.owners_input(index) or ops.shape(node))
        _, height, width = ops.shape(node)
        return ops.product(index, node, self.shape, y=(height, 1, 0), x=(width, 1, 0))

    def flops(self) -> int:
        return (2 * sum(source.size for source in self.sources) + self.biased) * self.outputs


class FilterLayer(WeightLayer):
    """What `conv` and `local` share."""

    reads_images: ClassVar[bool] = True

    channels: tuple[int, ...] | None = key(
        "channels", INT, CHANNELS_DOC, default=None, per_input=True, at_least=1
    )
    given_filters: tuple[int, ...] | None = key(
        "filters",
        INT,
        "Filters in each group. It may be left out for `totalFilters`, or with `groups=channels` for 1.",
        default=None,
        per_input=True,
        at_least=1,
    )
    total_filters: int | None = key(
        "totalFilters",
        INT,
        "Filters of all groups together: the output's channels.",
        default=None,
        at_least=1,
    )
    sizes: tuple[Pair, ...] = key("filterSize", PAIR, "Side of a filter.", per_input=True, at_least=1)
    dilations: tuple[Pair, ...] = key(
        "dilation", PAIR, "Distance between a filter's taps.", default=Pair(1, 1), per_input=True, at_least=1
    )
    paddings: tuple[Padding, ...] = key(
        "padding", PADDING, "Zeros around the image.", default=Padding(), per_input=True
    )
    strides: tuple[Pair, ...] = key(
        "stride", PAIR, "Distance between positions.", default=Pair(1, 1), per_input=True, at_least=1
    )
    given_groups: tuple[int | str, ...] = key(
        "groups",
        Kind(f"`{DEPTHWISE}` or int", _parse_groups),
        "Each group of filters reads its share of the channels. `channels` makes the layer depthwise.",
        default=1,
        per_input=True,
    )
    rounding: str = key(
        "round", ROUNDING, "`down` leaves out positions that overhang the padding.", default="up"
    )
    forced_side: Pair = key(
        "modulesX", PAIR, "Side of the output; 0 is the usual one.", default=Pair(0, 0), at_least=0, only_in=2
    )
    sparse: tuple[bool, ...] = key(
        "randSparse",
        Kind("`1` or `0`", _parse_sparse, BOOL.show),
        "Each group reads channels picked at random.",
        default=False,
        per_input=True,
        only_in=1,
    )
    sparse_channels: tuple[int, ...] | None = key(
        "filterChannels",
        INT,
        "Channels that a `randSparse` group reads; `channels / groups` if left out.",
        default=None,
        per_input=True,
        at_least=1,
        switch="sparse",
        only_in=1,
    )
    connection_function: UserFunction | None = key(
        "initCFunc",
        FUNCTION,
        "Picks the channels for `randSparse`.",
        default=None,
        switch="sparse",
        only_in=1,
    )
    connections: tuple[tuple[int, ...], ...] | None = key(
        "filterConns", _CONNECTIONS, "The channels picked.", file=File.STORED, default=None, per_input=True
    )

    @cached_property
    def images(self) -> tuple[Shape, ...]:
        channels = self.channels or (None,) * len(self.inputs)
        return tuple(map(as_image, self.sources, channels, self.inputs))

    def input_images(self) -> tuple[Shape, ...]:
        return self.images

    @cached_property
    def groups(self) -> tuple[int, ...]:
        pairs = zip(self.given_groups, self.images, strict=True)
        return tuple(groups if isinstance(groups, int) else image.channels for groups, image in pairs)

    @cached_property
    def filters(self) -> tuple[int, ...]:
        """In each group."""
        if total := self.total_filters:
            require(not self.given_filters, "totalFilters", "give either filters or totalFilters, not both")
            for groups in self.groups:
                require(total % groups == 0, "totalFilters", f"{groups} groups do not divide {total} filters")
            return tuple(total // groups for groups in self.groups)
        require(self.given_filters or set(self.given_groups) == {DEPTHWISE}, "", "filters is missing")
        return self.given_filters or (1,) * len(self.inputs)

    def span(self, index: int, axis: int) -> int:
        """The pixels from a filter's first tap to its last."""
        return 1 + (self.sizes[index][axis] - 1) * self.dilations[index][axis]

    def margins(self, index: int) -> tuple[Margin, Margin]:
        """The padding above and below, and left and right."""
        y, x = (
            self.paddings[index].margin(axis, side, self.span(index, axis), self.strides[index][axis])
            for axis, side in enumerate(self.images[index][1:])
        )
        return y, x

    def filter_channels(self, index: int) -> int:
        if self.sparse[index] and self.sparse_channels:
            return self.sparse_channels[index]
        return self.images[index].channels // self.groups[index]

    def check(self) -> None:
        for index, image in enumerate(self.images):
            self._check_groups(index, image)
        shapes = list(map(self._output_of, range(len(self.inputs))))
        require(
            len(set(shapes)) == 1,
            "inputs",
            "the inputs must give one output shape, but give "
            + ", ".join(f"{s.height}x{s.width} with {s.channels} filters" for s in shapes),
        )
        super().check()

    def _check_groups(self, index: int, image: Shape) -> None:
        channels, groups, each = image.channels, self.groups[index], self.filter_channels(index)
        if not (self.sparse[index] and self.sparse_channels):
            require(channels % groups == 0, "groups", f"{groups} groups do not divide {channels} channels")
        if not self.sparse[index]:
            if any(self.sparse) and self.sparse_channels:
                problem = f"input {index} is not randSparse, so its filterChannels must be {each}"
                require(self.sparse_channels[index] == each, "filterChannels", problem)
            return
        require(groups > 1, "randSparse", "randSparse needs more than one group")
        require(
            channels % each == 0 and groups * each % channels == 0,
            "filterChannels",
            f"filterChannels ({each}) must divide channels ({channels}), "
            f"which must divide groups * filterChannels ({groups * each})",
        )
        require_remappable(image, image._replace(channels=groups * each))
        if self.connections is not None:
            picked = self.connections[index]
            runs = (sorted(picked[at : at + channels]) for at in range(0, len(picked), channels))
            require(
                len(picked) == groups * each and all(run == list(range(channels)) for run in runs),
                "initCFunc",
                f"the connections must be {groups * each} channel numbers, "
                f"of which every {channels} in a row are a permutation of 0 to {channels - 1}",
            )

    def _output_of(self, index: int) -> Shape:
        return Shape(self.filters[index] * self.groups[index], self._side(index, 0), self._side(index, 1))

    def _side(self, index: int, axis: int) -> int:
        side, span, stride = self.images[index][1 + axis], self.span(index, axis), self.strides[index][axis]
        before, after = self.margins(index)[axis]
        if forced := self.forced_side[axis]:
            least = 1 + ceil_div(side + before - span, stride)
            require(
                forced >= least, "modulesX", f"it takes {least} positions to cover the image, of side {side}"
            )
            return forced
        padded, size = before + side + after, self.sizes[index][axis]
        positions = self.paddings[index].positions(padded, span, stride, self.rounding)
        extent = f"filterSize {size}" + f", dilated to {span}," * (span != size)
        require(positions > 0, "filterSize", f"{extent} exceeds the padded input's side, {padded}")
        return positions

    def output_shape(self) -> Shape:
        return self._output_of(0)

    @property
    def positions(self) -> int:
        return self.shape.height * self.shape.width

    def filter_weights(self, index: int) -> int:
        return self.filter_channels(index) * self.sizes[index].y * self.sizes[index].x

    def fan_in(self) -> int:
        return sum(map(self.filter_weights, self.matrices))

    def weight_shape(self, index: int) -> tuple[int, int]:
        return (self.positions if self.local else 1) * self.filter_weights(index), self.shape.channels

    def weight_layout(self, index: int) -> str:
        size, where = self.sizes[index], f" at {self.positions} positions" if self.local else ""
        return f"{self.shape.channels} filters of {size.y}x{size.x}x{self.filter_channels(index)}{where}"

    def bias_shape(self) -> tuple[int, int]:
        return self.shape.size, 1

    def lower_product(self, ops: Ops, index: int, node: int) -> int:
        if self.sparse[index] and self.connections:
            every = np.eye(self.images[index].channels, dtype=np.float32)
            node = ops.remap(node, channels=every[list(self.connections[index])])
        axes = zip(self.sizes[index], self.strides[index], self.margins(index), strict=True)
        y, x = ((size, stride, -margin.before) for size, stride, margin in axes)
        return ops.product(
            index, node, self.shape, y, x, self.groups[index], self.local, self.dilations[index]
        )

    def flops(self) -> int:
        return (2 * self.fan_in() + self.biased) * self.shape.size


class Convolution(FilterLayer, name="conv", title="convolutional"):
    """Slides filters over an image, without flipping them. There are `filters * groups` output channels.

    An input of side S gives 1 + ceil((S + 2 * padding - filterSize) / stride) outputs. Whatever a filter
    overhangs counts as 0. With `dilation`, read 1 + (filterSize - 1) * dilation for filterSize.
    """

    slides: ClassVar[bool] = True

    shared_biases: bool = key(
        "sharedBiases", BOOL, "One bias for each filter, not for each filter and position.", default=True
    )
    partial_sum: int = key(
        "partialSum", INT, "Tuned the original's kernels. Has no effect.", default=0, only_in=1, advisory=True
    )
    sum_width: int = key("sumWidth", INT, "The same in cuda-convnet2.", default=0, only_in=2, advisory=True)
    whitening_images: int = key(
        "whitenImages", INT, "Training images that `init=whiten` looks at.", default=1000, at_least=1
    )
    whitening_epsilon: float = key(
        "whitenEpsilon", FLOAT, "What it adds to each eigenvalue.", default=0.0005, at_least=1e-30
    )
    least_spreads: tuple[float, ...] = parameter(
        "wcNormMin",
        FLOAT,
        "The least [spread](learning.md#limits) of a filter.",
        default=0.0,
        per_input=True,
        only_in=2,
    )
    most_spreads: tuple[float, ...] = parameter(
        "wcNormMax", FLOAT, "The most; 0 turns both off.", default=0.0, per_input=True, only_in=2
    )

    def weight_rule(self, index: int) -> Rule:
        return (
            super().weight_rule(index)._replace(spread=(self.least_spreads[index], self.most_spreads[index]))
        )

    def check(self) -> None:
        for least, most in zip(self.least_spreads, self.most_spreads, strict=True):
            require(least <= most, "wcNormMin", f"wcNormMin ({least}) exceeds wcNormMax ({most})")
        super().check()
        if self.initial == "whiten":
            plain = len(self.inputs) == 1 and self.groups[0] == 1
            require(plain, "init", "init=whiten takes one input, and no groups")
            require(self.dilations[0] == (1, 1), "init", "init=whiten takes no dilation")
            values = self.fan_in()
            require(
                self.shape.channels in {values, 2 * values},
                "filters",
                f"a patch has {values} values, so init=whiten gives {values} filters, "
                f"or {2 * values} with their negatives",
            )

    def first_weights(self, index: int, random: np.random.Generator) -> NDArray[np.float32]:
        if self.initial == "whiten":  # until the data comes; see data/whitening.py
            return np.zeros(self.weight_shape(index), np.float32)
        weights = super().first_weights(index, random)
        if self.initial == "identity":
            channels, (height, width) = self.filter_channels(index), self.sizes[index]
            filters = weights.reshape(channels, height, width, self.groups[index], -1)
            copies = np.arange(min(channels, self.filters[index]))
            filters[..., copies] = 0
            filters[copies, height // 2, width // 2, :, copies] = 1
        return weights

    def bias_shape(self) -> tuple[int, int]:
        return (self.shape.channels, 1) if self.shared_biases else super().bias_shape()


class Local(FilterLayer, name="local", title="locally-connected"):
    """As `conv`, but with other filters and biases at each position."""

    local: ClassVar[bool] = True
