"""Sums, products, powers and maxima, of tensors with each other and with constants."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.importing.graph import neurons, norms, preparation
from cudaconvnet.importing.graph.nodes import BIASES, WEIGHTS, Constant, Node, Unsupported, require
from cudaconvnet.importing.graph.tensors import Tensor

Operand = Tensor | Constant | float

_NORMS = {"batchnorm", "layernorm", "groupnorm"}


def add(a: Operand, b: Operand, factor: float = 1.0) -> Tensor:
    """a + factor * b"""
    if not isinstance(b, Tensor):
        assert isinstance(a, Tensor)
        if factor not in (0, 1) and _constant(b).learnt:  # so that the layer holds the parameter as it is
            return neurons.linear(add(neurons.linear(a, 1 / factor), b), factor)
        return _with_constant(a.whole, BIASES, _computed(b, lambda values: factor * values))
    if not isinstance(a, Tensor):
        return add(neurons.linear(b, factor), a)
    if factor == -1 and (centred := norms.centred(a, b)):
        return centred
    x, y = _matched(a, b)
    if x.node.shape.size < y.node.shape.size:
        x = multiply(neurons.linear(y, 0, 1), x)
    elif y.node.shape.size < x.node.shape.size:
        y = multiply(neurons.linear(x, 0, 1), y)
    node = Node("eltsum", (x.node, y.node), x.node.shape, {} if factor == 1 else {"coeffs": [1, factor]})
    return x.with_node(neurons.simplified(node, lambda u, v: u + factor * v))


def multiply(a: Operand, b: Operand) -> Tensor:
    if not isinstance(a, Tensor):
        a, b = b, a
    assert isinstance(a, Tensor)
    if not isinstance(b, Tensor):
        return _with_constant(a.whole, WEIGHTS, _constant(b))
    if normalised := norms.normalised(a, b) or norms.normalised(b, a):
        return normalised
    x, y = sorted(_matched(a, b), key=lambda each: -each.node.shape.size)
    return x.with_node(neurons.simplified(Node("eltprod", (x.node, y.node), x.node.shape), np.multiply))


def divide(a: Operand, b: Operand) -> Tensor:
    return multiply(a, power(b, -1.0) if isinstance(b, Tensor) else _computed(b, lambda values: 1 / values))


def power(x: Tensor, exponent: float) -> Tensor:
    if exponent in (1, 2, 3):
        return x if exponent == 1 else multiply(x, power(x, exponent - 1))
    if exponent == 0.5:
        return neurons.neuron(x, "sqrt")
    x = x.whole
    if exponent == -1 and (x.node.is_neuron("sqrt") or x.node.type == norms.POWER):
        x, exponent = x.with_node(x.node.inputs[0]), -x.node.keys.get("exponent", 0.5)
    return neurons.piece(norms.POWER, np.power, x, exponent, exponent=exponent)


def maximum(a: Operand, b: Operand) -> Tensor:
    if not isinstance(a, Tensor):
        a, b = b, a
    assert isinstance(a, Tensor)
    if not isinstance(b, Tensor):
        return neurons.clip(a, number(b), None)
    x, y = _matched(a, b)
    require(x.extents == y.extents, "its inputs differ in shape")
    return x.with_node(neurons.simplified(Node("eltmax", (x.node, y.node), x.node.shape), np.maximum))


def minimum(a: Operand, b: Operand) -> Tensor:
    a, b = (neurons.linear(each, -1) if isinstance(each, Tensor) else -number(each) for each in (a, b))
    return neurons.linear(maximum(a, b), -1)


def tanh_gelu(x: Tensor) -> Tensor:
    """The approximation, which is too far from GELU to pass for it."""
    curve = neurons.neuron(add(x, power(x, 3), 0.044715), "tanh", 0.5, math.sqrt(2 / math.pi))
    return multiply(x, neurons.linear(curve, 1, 0.5))


def number(given: Operand) -> float:
    """Of an argument that must be one fixed number."""
    if isinstance(given, Tensor) or (constant := _constant(given)).learnt or constant.values.size != 1:
        raise Unsupported("it needs one fixed number where the model has a tensor")
    return float(constant.values.item())


def _constant(given: Constant | float) -> Constant:
    return given if isinstance(given, Constant) else Constant(np.asarray(given, float))


def _computed(given: Constant | float, formula: Any) -> Constant:
    constant = _constant(given)
    with np.errstate(divide="ignore"):
        values = np.asarray(formula(constant.values.astype(float)))
    return constant if formula(2.0) == 2 else replace(constant, values=values, binding=None)


def _matched(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two that are laid out alike, or an image and one value for each of its channels."""
    require(a.index.ndim == b.index.ndim, "its inputs differ in their number of axes")
    x, y = _unexpanded(a).whole, _unexpanded(b).whole
    large, small = sorted((x, y), key=lambda each: -each.index.size)
    wanted = large.index if small.index.size == large.index.size else large.index // large.node.pixels
    require(
        np.broadcast_shapes(a.extents, b.extents) == large.extents and (small.index == wanted).all(),
        "its inputs must be laid out alike, or one must have a value for each channel of the other",
    )
    return x, y


def _unexpanded(x: Tensor) -> Tensor:
    index = x.index
    for axis in range(0 if x.is_whole else index.ndim):
        if (index == (first := index.take([0], axis))).all():
            index = first
    return x if index.shape == x.extents else Tensor(x.node, index, False)


def _with_constant(x: Tensor, role: str, constant: Constant) -> Tensor:
    """The role is WEIGHTS for a factor, and BIASES for a term."""
    node, shape = x.node, (1, *x.extents)
    require(
        np.broadcast_shapes(shape, constant.values.shape) == shape, "its constant is larger than its input"
    )
    require(np.isfinite(constant.values).all(), "its constant is not finite")
    values = np.empty(node.shape)
    values.reshape(-1)[x.index] = np.broadcast_to(constant.values, shape)[0]
    if not constant.learnt and (prepared := preparation.folded(node, role, values)):
        if constant.values.size == 1:
            line = (number(constant), 0.0) if role == WEIGHTS else (1.0, number(constant))
            prepared = neurons.known_as(prepared, node, *line)
        return x.with_node(prepared)
    if not constant.learnt and constant.values.size == 1:
        value = number(constant)
        return neurons.linear(x, value) if role == WEIGHTS else neurons.linear(x, 1, value)
    if constant.values.size == node.shape.channels and (values == values[:, :1, :1]).all():
        return x.with_node(_with_channel_array(node, role, _ordered(constant, values[:, 0, 0])))
    if (
        constant.values.size == node.shape.size
        and (role, node.type) == (BIASES, "conv")
        and role not in node.arrays
    ):
        unshared = replace(node, keys={**node.keys, "sharedBiases": 0})
        return x.with_node(unshared.with_array(role, _ordered(constant, values.ravel())))
    raise Unsupported("its constant must be one fixed number, or have one value for each channel")


def _ordered(constant: Constant, values: NDArray[Any]) -> Constant:
    is_same = np.array_equal(values, constant.values.ravel())
    return replace(constant, values=values, binding=constant.binding if is_same else None)


def _with_channel_array(node: Node, role: str, array: Constant) -> Node:
    """It joins the layer that made the node if that has room for it, and learns as it does."""
    learns_alike = all(each.learnt == array.learnt for name, each in node.arrays.items() if name == WEIGHTS)
    if role == WEIGHTS:
        joins = node.type in _NORMS and not {WEIGHTS, BIASES} & node.arrays.keys()
    else:
        joins = node.type in {"conv", "fc", "scale", *_NORMS} and BIASES not in node.arrays and learns_alike
    if not joins:
        node = Node("scale", (node,), node.shape, arrays={WEIGHTS: Constant(np.ones(node.shape.channels))})
    return node.with_array(role, array)
