"""Dropout as a layer of its own, in cuda-convnet2's two forms, and stochastic depth."""

from collections.abc import Sequence
from typing import ClassVar

from cudaconvnet.net.layers.base import Layer, require
from cudaconvnet.net.layers.keys import BOOL, FLOAT, FLOAT_LIMIT, parameter
from cudaconvnet.net.layers.ops import Ops


class _Dropping(Layer):
    can_overwrite: ClassVar[bool] = True
    whole_cases: ClassVar[bool] = False

    keep: float = parameter(
        "keep", FLOAT, "Probability of keeping a value.", default=0.5, at_least=0, at_most=1
    )
    enabled: bool = parameter("enable", BOOL, "Without it, training does as testing does.", default=True)

    def masked(self, ops: Ops, node: int) -> int:
        if self.keep == 1:
            return node
        mask = {"probability": 1 - self.keep, "stream": ops.stream, "whole_cases": self.whole_cases}
        return ops.add("dropout", [node], **mask)


class InvertedDropout(_Dropping, name="dropout", title="dropout"):
    """Training zeroes values at random and divides the others by `keep`. Testing changes nothing."""

    def check(self) -> None:
        require(
            not self.enabled or self.keep * FLOAT_LIMIT > 1,
            "keep",
            "keep must be above 0, since training divides by it",
        )

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        return ops.times(self.masked(ops, inputs[0]), 1 / self.keep) if self.enabled else inputs[0]


class DropPath(InvertedDropout, name="droppath", title="stochastic-depth"):
    """Stochastic depth: as `dropout`, but it keeps or zeroes all the values of a case together.

    It goes at the end of a residual branch, before the sum.
    """

    whole_cases: ClassVar[bool] = True


class PlainDropout(_Dropping, name="dropout2", title="dropout2"):
    """Training zeroes values at random. Testing multiplies by `keep`."""

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        return self.masked(ops, inputs[0]) if self.enabled else ops.times(inputs[0], self.keep)
