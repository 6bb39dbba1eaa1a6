"""Layers that need no image: neurons, softmax, and sums, products and maxima of several inputs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from cudaconvnet.net.inputs import Shape
from cudaconvnet.net.layers.base import Layer, describe, is_image, require
from cudaconvnet.net.layers.keys import BOOL, FLOAT, File, Kind, key, parse_float, unknown
from cudaconvnet.net.layers.ops import Ops


class Function(NamedTuple):
    parameters: str  # a letter for each
    formula: str
    gradient_reads: str = "xy"  # of its input and output, in the original, whose checkpoints record that


# The engine knows each by the same name, but for `ident` and `relu6`.
FUNCTIONS = {
    "ident": Function("", "x", ""),
    "logistic": Function("", "1 / (1 + exp(-x))", "y"),
    "relu": Function("", "max(0, x)", "y"),
    "brelu": Function("a", "min(a, max(0, x))", "y"),
    "relu6": Function("", "min(6, max(0, x))", "y"),
    "leakyrelu": Function("a", "x, or a * x below 0", "x"),
    "softrelu": Function("", "ln(1 + exp(x)), or x above 4", "y"),
    "abs": Function("", "abs(x)", "x"),
    "square": Function("", "x * x", "x"),
    "sqrt": Function("", "sqrt(x)", "y"),
    "tanh": Function("ab", "a * tanh(b * x)", "y"),
    "linear": Function("ab", "a * x + b", "y"),
    "gelu": Function("", "x * (1 + erf(x / sqrt(2))) / 2"),
    "silu": Function("", "x / (1 + exp(-x))"),
    "hardswish": Function("", "x * min(6, max(0, x + 3)) / 6"),
    "hardsigmoid": Function("", "min(6, max(0, x + 3)) / 6"),
    "log": Function("a", "ln(a + x)", "x"),
    "drelu": Function("a", "x - a * tanh(x / a)", "x"),
}


# cuda-convnet2 parses it and then refuses to run it, so its noise was never defined. Files hold it anyway.
_NOISY_RELU = "nrelu"


def _doubt_neuron(text: str) -> str:
    return "it runs as relu, without noise" if text.lower() == _NOISY_RELU else ""


def function_syntax(name: str) -> str:
    letters = FUNCTIONS[name].parameters
    return f"{name}[{','.join(letters)}]" if letters else name


@dataclass(frozen=True)
class Activation:
    function: str
    values: tuple[float, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Activation":
        if (text := text.lower()) == _NOISY_RELU:
            return cls("relu")
        match = re.fullmatch(r"(\w+)\s*(?:\[([^]]*)\])?", text)
        if not match or match[1] not in FUNCTIONS:
            spellings = list(map(function_syntax, FUNCTIONS))
            if not match and text.startswith(tuple(FUNCTIONS)):
                raise ValueError(f"expected one of {', '.join(spellings)}")
            raise unknown("neuron", match[1] if match else text, FUNCTIONS, spellings)
        items = match[2].split(",") if match[2] else []
        wanted = len(FUNCTIONS[match[1]].parameters)
        if len(items) != wanted:
            advice = ", with a point for any decimal comma" if 0 < wanted < len(items) else ""
            raise ValueError(f"expected {function_syntax(match[1])}{advice}")
        values = tuple(map(parse_float, items))
        if match[1] == "drelu" and abs(values[0]) < 1e-30:
            raise ValueError("drelu divides by its parameter, which must not be 0")
        return cls(match[1], values)

    @property
    def parameters(self) -> dict[str, float]:
        return dict(zip(FUNCTIONS[self.function].parameters, self.values, strict=True))

    def __str__(self) -> str:
        return f"{self.function}[{','.join(map(repr, self.values))}]" if self.values else self.function


class Neuron(Layer, name="neuron", title="neuron"):
    """Applies a function to each value."""

    activation: Activation = key(
        "neuron", Kind("neuron", Activation.parse, doubt=_doubt_neuron), "The function."
    )
    detached: bool = key(
        "detached", BOOL, "Made from its input's `neuron=`.", file=File.STORED, default=False
    )

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        if self.activation.function == "ident":
            return inputs[0]
        if self.activation.function == "relu6":
            return ops.add("neuron", inputs, function="brelu", a=6.0)
        return ops.add("neuron", inputs, function=self.activation.function, **self.activation.parameters)

    def overwrites_input(self) -> bool:
        return "x" not in FUNCTIONS[self.activation.function].gradient_reads

    def yields_output(self) -> bool:
        return "y" not in FUNCTIONS[self.activation.function].gradient_reads


class Softmax(Layer, name="softmax", title="softmax"):
    """Turns all the values of a case into probabilities."""

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        # Flat beforehand, so that nothing stands between it and its cost.
        return ops.add("softmax", [ops.reshape(inputs[0], Shape(self.shape.size, 1, 1))])


class _Combination(Layer):
    def check(self) -> None:
        self.require_one_size()

    def output_shape(self) -> Shape:
        return max(self.sources, key=is_image)

    @staticmethod
    def aligned(ops: Ops, inputs: Sequence[int]) -> list[int]:
        shape = max(map(ops.shape, inputs), key=is_image)
        return [ops.reshape(node, shape) for node in inputs]


class ElementSum(_Combination, name="eltsum", title="elementwise sum"):
    """A weighted sum of inputs of one size."""

    input_counts: ClassVar[tuple[int, float]] = (1, math.inf)
    can_overwrite: ClassVar[bool] = True

    coefficients: tuple[float, ...] = key(
        "coeffs",
        FLOAT,
        "The weights. Give one for every input.",
        default=1.0,
        per_input=True,
        repeats=False,
        surplus=True,
        version_2={"file": File.PARAMETERS},
    )

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        return ops.add("sum", self.aligned(ops, inputs), coefficients=self.coefficients)


class ElementMaximum(_Combination, name="eltmax", title="elementwise max"):
    """The maximum of inputs of one size. Every input that equals it gets the whole gradient."""

    input_counts: ClassVar[tuple[int, float]] = (2, math.inf)

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        return ops.add("maximum", self.aligned(ops, inputs))


class ElementProduct(_Combination, name="eltprod", title="elementwise product"):
    """The product of two inputs of one size, or of an image and a value for each of its channels.

    The second form is the gate of a squeeze-and-excite block. Either input may be the image.
    """

    input_counts: ClassVar[tuple[int, float]] = (2, 2)

    @property
    def broadcasts(self) -> bool:
        return self.sources[0].size != self.sources[1].size

    def check(self) -> None:
        sizes = " and ".join(
            f"{name!r} has {describe(s)}" for name, s in zip(self.inputs, self.sources, strict=True)
        )
        require(
            not self.broadcasts
            or (is_image(self.shape) and Shape(self.shape.channels, 1, 1) in self.sources),
            "inputs",
            f"the inputs must be of one size, or an image and a value for each of its channels: {sizes}",
        )

    def output_shape(self) -> Shape:
        return max(self.sources, key=lambda source: (source.size, is_image(source)))

    def input_images(self) -> tuple[Shape, ...]:
        return self.sources if self.broadcasts else ()

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        if self.broadcasts:
            return ops.add("gate", sorted(inputs, key=lambda node: -ops.shape(node).size))
        return ops.add("gate", self.aligned(ops, inputs))
