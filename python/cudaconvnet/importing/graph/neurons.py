"""Functions of single values.

Models spell one function in many ways, so neurons are recognised by their values and not by their form.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.importing.graph.nodes import Node, require
from cudaconvnet.importing.graph.tensors import Tensor
from cudaconvnet.net.layers.elementwise import Activation

Curve = NDArray[np.float64]

_FAR = np.geomspace(1e-9, 1e30, 160)
PROBES = np.r_[-1.0, 0.0, np.linspace(-8, 8, 257) + 0.013, -_FAR, _FAR]  # close to no neuron's kink but 0

erf = np.vectorize(math.erf)
_FORMULAS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "softrelu": lambda x: np.where(x > 4, x, np.logaddexp(x, 0)),
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "leakyrelu": lambda x, a: np.where(x < 0, a * x, x),
    "brelu": lambda x, a: np.clip(x, 0, a),
    "tanh": lambda x, a, b: a * np.tanh(b * x),
    "log": lambda x, a: np.log(a + x),
    "linear": lambda x, a, b: a * x + b,
}


def neuron(x: Tensor, function: str, *values: float) -> Tensor:
    return x.whole.with_node(_neuron(x.whole.node, Activation(function, values)))


def linear(x: Tensor, factor: float, offset: float = 0.0) -> Tensor:
    source, first_factor, first_offset = x.whole.node.as_linear()
    values = factor * first_factor, factor * first_offset + offset
    require(np.isfinite(values).all(), "its result is not finite")
    if values == (1, 0):
        return x.whole.with_node(source)
    return x.whole.with_node(
        known_as(_neuron(source, Activation("linear", values)), x.whole.node, factor, offset)
    )


def known_as(node: Node, x: Node, factor: float, offset: float) -> Node:
    """Notes that it is factor * x + offset, though it does not read x: it may be a part of a neuron of x."""
    curves = {
        each: factor * curve + offset for each, curve in {**x.curves, x: PROBES}.items() if each is not node
    }
    return replace(node, curves={**curves, **node.curves})


def clip(x: Tensor, low: float | None, high: float | None) -> Tensor:
    largest = float(np.finfo(np.float32).max)  # which stands for no limit in ONNX
    if low is not None and low > -largest:
        above = linear(x, 1, -low)
        bounded = (
            neuron(above, "relu") if high is None or high >= largest else neuron(above, "brelu", high - low)
        )
        return linear(bounded, 1, low)
    if high is not None and high < largest:
        return linear(neuron(linear(x, -1, high), "relu"), -1, high)
    return x


def piece(what: str, formula: Callable[..., Any], *operands: Tensor | float, **keys: Any) -> Tensor:
    """A function that is no neuron, but may be a part of one."""
    tensors = [operand.whole for operand in operands if isinstance(operand, Tensor)]
    require(
        all(np.array_equal(each.index, tensors[0].index) for each in tensors), "its inputs differ in shape"
    )

    def of_tensors(*curves: Curve) -> Any:
        given = iter(curves)
        return formula(*(next(given) if isinstance(operand, Tensor) else operand for operand in operands))

    node = Node(what, tuple(each.node for each in tensors), tensors[0].node.shape, keys)
    return tensors[0].with_node(simplified(node, of_tensors))


def simplified(node: Node, formula: Callable[..., Any]) -> Node:
    """The one neuron that does what `node` and those below it do, if there is one.

    `formula` is what the node does with one value of each input.
    """
    known = [{**each.curves, each: PROBES} for each in node.inputs]
    sources = [source for source in known[0] if all(source in each for each in known)]
    with np.errstate(all="ignore"):
        curves = {source: np.asarray(formula(*(each[source] for each in known)), float) for source in sources}
        for source, curve in curves.items():
            if found := next((a for a, values in _candidates(curve) if _agree(curve, values)), None):
                kept = {each: curves[each] for each in (*source.curves, source) if each in curves}
                return Node("neuron", (source,), source.shape, {"neuron": found}, curves=kept)
    return replace(node, curves=curves)


def _neuron(source: Node, activation: Activation) -> Node:
    node = Node("neuron", (source,), source.shape, {"neuron": activation})
    return simplified(node, lambda x: _FORMULAS[activation.function](x, *activation.values))


with np.errstate(all="ignore"):
    _PLAIN = [
        (Activation(name), _FORMULAS[name](PROBES))
        for name in _FORMULAS
        if name not in {"leakyrelu", "brelu", "tanh", "log", "linear"}
    ]


def _candidates(curve: Curve) -> Iterator[tuple[Activation, Curve]]:
    yield from _PLAIN
    slope, top = float(-curve[0]), float(curve[-1])
    if slope != 1 and math.isfinite(slope):
        yield Activation("leakyrelu", (slope,)), _FORMULAS["leakyrelu"](PROBES, slope)
    if 0 < top < _FAR[-2]:
        yield Activation("brelu", (top,)), _FORMULAS["brelu"](PROBES, top)


def _agree(curve: Curve, values: Curve) -> bool:
    """To the rounding of a model's float32 constants. At 0, even a tiny epsilon is a difference."""
    room = 1e-6 * np.abs(values) + 1e-7 * np.minimum(np.abs(PROBES), 1)
    return bool(np.all((np.abs(curve - values) <= room) | (np.isnan(curve) & np.isnan(values))))
