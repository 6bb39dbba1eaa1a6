"""What lies around an image, for filters and pooling windows: so many pixels, or a rule for how many."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from cudaconvnet.net.layers.base import ceil_div
from cudaconvnet.net.layers.keys import Kind, Pair, expect, parse_int

_RULES = ("half", "same")


class Margin(NamedTuple):
    """Along one axis."""

    before: int = 0
    after: int = 0

    def __str__(self) -> str:
        return str(self.before) if self.before == self.after else f"{self.before}:{self.after}"


_NONE = Margin()


@dataclass(frozen=True)
class Padding:
    y: Margin = _NONE
    x: Margin = _NONE
    rule: str = ""  # in place of those. Its windows never overhang the padding.

    def __str__(self) -> str:
        return self.rule or (str(self.x) if self.y == self.x else f"{self.y}x{self.x}")

    @property
    def even(self) -> Pair | None:
        """Its numbers, if it has one for both sides of each axis."""
        alike = not self.rule and all(margin.before == margin.after for margin in (self.y, self.x))
        return Pair(self.y.before, self.x.before) if alike else None

    def margin(self, axis: int, side: int, span: int, stride: int) -> Margin:
        """For windows that span so many pixels."""
        if self.rule == "half":
            return Margin((span - 1) // 2, (span - 1) // 2)
        if self.rule == "same":
            total = max(0, (ceil_div(side, stride) - 1) * stride + span - side)
            return Margin(total // 2, total - total // 2)
        return (self.y, self.x)[axis]

    def positions(self, room: int, span: int, stride: int, rounding: str) -> int:
        """How many windows the padded side, `room`, takes."""
        overhangs = rounding == "up" and not self.rule
        return 1 + (ceil_div(room - span, stride) if overhangs else (room - span) // stride)


def _parse_margin(text: str) -> Margin:
    before, colon, after = text.partition(":")
    margin = Margin(parse_int(before), parse_int(after if colon else before))
    expect(min(margin) >= 0, "it must be at least 0")
    return margin


def _parse(text: str) -> Padding:
    if text.lower() in _RULES:
        return Padding(rule=text.lower())
    expect(not re.fullmatch("[A-Za-z]+", text), "expected a whole number, half or same")
    y, cross, x = text.partition("x")
    return Padding(_parse_margin(y), _parse_margin(x if cross else y))


PADDING = Kind("[padding](#padding)", _parse)
