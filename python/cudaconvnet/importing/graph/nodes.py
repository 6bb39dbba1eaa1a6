"""The layers of a net that is being imported, and where in the model each came from."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.importing.origins import Binding
from cudaconvnet.net.inputs import Shape
from cudaconvnet.support.errors import ConvnetError

WEIGHTS, BIASES = "weights/0", "biases"


class Unsupported(Exception):
    """Says why no layer can do what an operator does. `at` adds which operator it is."""


class Place(NamedTuple):
    scope: str  # the module's path, such as "layer1.0.conv1"
    description: str  # for messages

    def refusal(self, cause: object) -> ConvnetError:
        return ConvnetError(f"cannot import {self.description}: {cause}")


_place: ContextVar[Place] = ContextVar("place")
_numbers = itertools.count()


@contextmanager
def at(place: Place) -> Iterator[None]:
    """The place of the nodes that are made meanwhile, and of any refusal."""
    token = _place.set(place)
    try:
        yield
    except Unsupported as cause:
        raise place.refusal(cause) from None
    finally:
        _place.reset(token)


def here() -> Place:
    return _place.get()


def require(condition: object, cause: str) -> None:
    if not condition:
        raise Unsupported(cause)


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor that does not depend on the input."""

    values: NDArray[Any]
    binding: Binding | None = None  # if the model stores it under a name
    learnt: bool = False
    frozen: bool = False  # learnt once, but no longer

    def reshaped(self, values: NDArray[Any]) -> "Constant":
        return replace(self, values=values)

    def transposed(self) -> "Constant":
        """Of a matrix."""
        binding = self.binding and self.binding._replace(transposed=not self.binding.transposed)
        return replace(self, values=self.values.T, binding=binding)


@dataclass(frozen=True, eq=False)
class Node:
    """A layer, or else a piece of one, which has no such `type` and is an error if it is still used."""

    type: str
    inputs: tuple["Node", ...]
    shape: Shape
    keys: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, Constant] = field(default_factory=dict)  # each with its outputs along the first axis
    # For each node of which this one is a function, value by value: its results at `neurons.PROBES`.
    curves: Mapping["Node", NDArray[np.float64]] = field(default_factory=dict)
    place: Place = field(default_factory=here)
    number: int = field(default_factory=lambda: next(_numbers), init=False)

    @property
    def pixels(self) -> int:
        return self.shape.height * self.shape.width

    def with_array(self, role: str, array: Constant) -> "Node":
        return replace(self, arrays={**self.arrays, role: array})

    def is_neuron(self, function: str) -> bool:
        return self.type == "neuron" and self.keys["neuron"].function == function

    def as_linear(self) -> tuple["Node", float, float]:
        """x, a and b, where this node is a * x + b."""
        if not self.is_neuron("linear"):
            return self, 1.0, 0.0
        factor, offset = self.keys["neuron"].values
        return self.inputs[0], factor, offset
