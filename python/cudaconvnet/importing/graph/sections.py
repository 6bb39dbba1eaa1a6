"""Cfg sections, before they are text."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaconvnet.net.layers.elementwise import Activation

# The sections of a type leave these out, as the layer itself or the file's [DEFAULT type] has them.
FILE_DEFAULTS = {
    "conv": {"init": "he", "padding": "half", "round": "down", "bias": "0"},
    "fc": {"init": "uniform"},
}
_LAYER_DEFAULTS = {
    "stride": "1",
    "dilation": "1",
    "epsilon": "1e-05",
    "momStats": "0.9",
    "bias": "1",
    "scale": "1",
}
_OTHER_DEFAULTS = {"scale": {"bias": "0"}, "pool": {"stride": ""}, "cmpool": {"stride": ""}}
_OTHER_DEFAULTS |= {"rnorm": {"scale": ""}, "cmrnorm": {"scale": ""}}


@dataclass(frozen=True)
class Section:
    name: str
    type: str
    inputs: tuple[str, ...]
    keys: Mapping[str, str]
    output: str = ""  # of a use of a block: its last layer


def text_of(value: Any) -> str:
    """A list has commas, and a pair is a size, or margins before and after."""
    if isinstance(value, Activation):
        return value.function + (f"[{text_of(list(value.values))}]" if value.values else "")
    if isinstance(value, list):
        return ",".join(map(text_of, value))
    if isinstance(value, tuple):
        sides = [":".join(dict.fromkeys(map(str, s))) if isinstance(s, tuple) else str(s) for s in value]
        return "x".join(dict.fromkeys(sides))
    if isinstance(value, float):
        return str(np.float32(value + 0)).removesuffix(".0")
    return str(int(value) if isinstance(value, bool) else value)


def lines_of(sections: Iterable[Section], above: str = "", prefix: str = "") -> Iterator[str]:
    for section in sections:
        yield f"[{prefix}{section.name}]"
        yield f"type={section.type}"
        if section.inputs and section.inputs != (above,):
            yield f"inputs={','.join(section.inputs)}"
        usual = _LAYER_DEFAULTS | _OTHER_DEFAULTS.get(section.type, {}) | FILE_DEFAULTS.get(section.type, {})
        for key, value in section.keys.items():
            if section.output or usual.get(key) != value:
                yield f"{key}={value}"
        # After a second data layer, a cfg's default is not simply the one above.
        above = "" if section.type == "data" and above else section.output or section.name


def unused_name(wanted: str, taken: set[str]) -> str:
    """Adds it to `taken`, which is in lower case."""
    name, number = wanted, 1
    while name.lower() in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name.lower())
    return name
