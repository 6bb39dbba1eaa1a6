"""ONNX's operators as the graph importer's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from cudaconvnet.importing.graph import arithmetic, neurons, norms, operators
from cudaconvnet.importing.graph.nodes import Constant, Unsupported, require
from cudaconvnet.importing.graph.operators import NO_MARGINS, Margins, pair
from cudaconvnet.importing.graph.tensors import Tensor


@dataclass(frozen=True)
class Call:
    inputs: Sequence[Tensor | Constant | None]
    attributes: Mapping[str, Any]
    opset: int

    @property
    def x(self) -> Tensor:
        if not isinstance(self.inputs[0], Tensor):
            raise Unsupported("its first input is a constant")
        return self.inputs[0]

    @property
    def operands(self) -> list[Any]:
        return [each for each in self.inputs if each is not None]

    def optional(self, position: int) -> Constant | None:
        given = self.inputs[position] if position < len(self.inputs) else None
        if isinstance(given, Tensor):
            raise Unsupported(f"its input {position} must be a constant")
        return given

    def constant(self, position: int) -> Constant:
        if (given := self.optional(position)) is None:
            raise Unsupported(f"its input {position} is missing")
        return given

    def weights(self, position: int) -> Constant | None:
        """A file does not say what was trained, but a layer's own weights surely were."""
        given = self.optional(position)
        return given and replace(given, learnt=True)

    def get(self, name: str, default: Any = None, position: int | None = None) -> Any:
        """An attribute, which later opsets may have made the input at `position`."""
        given = None if position is None else self.optional(position)
        return given.values.tolist() if given else self.attributes.get(name, default)


def _margins(call: Call, spans: Sequence[int]) -> Margins:
    how = call.get("auto_pad", "NOTSET")
    if how.startswith("SAME"):
        rows, columns = operators.same_margins(call.x.extents[1:], spans, pair(call.get("strides", 1)))
        return (rows, columns) if how == "SAME_UPPER" else (pair(rows[::-1]), pair(columns[::-1]))
    pads = call.get("pads")
    return (pair(pads[0::2]), pair(pads[1::2])) if pads and how != "VALID" else NO_MARGINS


def _conv(call: Call) -> Tensor:
    weights, dilation = replace(call.constant(1), learnt=True), pair(call.get("dilations", 1))
    require(weights.values.ndim == 4, "it is not two-dimensional")
    margins = _margins(call, (np.multiply(dilation, np.subtract(weights.values.shape[2:], 1)) + 1).tolist())
    stride = pair(call.get("strides", 1))
    return operators.conv(call.x, weights, call.weights(2), stride, margins, dilation, call.get("group", 1))


def _gemm(call: Call) -> Tensor:
    require(not call.get("transA"), "it works across the cases of a minibatch")
    weights = replace(call.constant(1), learnt=True)
    product = operators.linear(call.x, weights if call.get("transB") else weights.transposed(), None)
    product, biases = neurons.linear(product, call.get("alpha", 1.0)), call.optional(2)
    if biases and biases.values.size == product.index.size:
        biases = replace(biases, learnt=True)
    return arithmetic.add(product, biases, call.get("beta", 1.0)) if biases else product


def _matmul(call: Call) -> Tensor:
    """A matrix over the rows or the columns of an image is how our own export crops and pools."""
    on_rows = isinstance(call.inputs[0], Constant)
    x, matrix = call.inputs[on_rows], call.constant(not on_rows)
    require(matrix.values.ndim == 2, "its weights must be a matrix")
    assert isinstance(x, Tensor)
    rows = matrix.values if on_rows else matrix.values.T
    if len(x.extents) == 3 and (resampled := operators.resampled(x.whole, rows, 1 if on_rows else 2)):
        return resampled
    require(not on_rows, "it mixes the rows of an image, and no layer does that")
    return operators.linear(x, replace(matrix, learnt=True).transposed(), None)


def _pool(mode: str, call: Call) -> Tensor:
    require(pair(call.get("dilations", 1)) == (1, 1), "pooling has no dilation")
    size, stride = pair(call.get("kernel_shape")), pair(call.get("strides", 1))
    flags = bool(call.get("ceil_mode")), bool(call.get("count_include_pad"))
    return operators.pool(call.x, mode, size, stride, _margins(call, size), *flags)


def _reduce(mode: str, call: Call) -> Tensor:
    return operators.reduce(call.x, mode, call.get("axes", position=1) or [0], bool(call.get("keepdims", 1)))


def _batch_norm(call: Call) -> Tensor:
    arrays = call.weights(1), call.weights(2), call.optional(3), call.optional(4)
    # PyTorch's exporters write no momentum, or 1, for a model outside training.
    keep = call.get("momentum", 0.9)
    return norms.batch_norm(call.x, *arrays, call.get("epsilon", 1e-5), keep if keep < 1 else 0.9)


def _affine(call: Call) -> tuple[Constant | None, Constant | None]:
    """The operator demands scales. Nameless ones of 1 stand for none, and the model's own may follow."""
    scales, biases = call.constant(1), call.weights(2)
    is_neutral = (scales.values == 1).all() and not (biases and biases.values.any())
    is_named = scales.binding and scales.binding.name
    return (None, None) if is_neutral and not is_named else (call.weights(1), biases)


def _layer_norm(call: Call) -> Tensor:
    axes = len(call.x.extents) - call.x.axis(call.get("axis", -1))
    affine = (call.weights(1), call.weights(2)) if call.optional(2) and axes == 1 else _affine(call)
    return norms.layer_norm(call.x, axes, *affine, call.get("epsilon", 1e-5))


def _group_norm(call: Call) -> Tensor:
    groups = call.get("num_groups", call.x.extents[0])
    return norms.group_norm(call.x, groups, *_affine(call), call.get("epsilon", 1e-5))


def _lrn(call: Call) -> Tensor:
    require(call.get("size") % 2, "its window must be of odd size")
    return norms.response_norm(
        call.x, call.get("size"), call.get("alpha", 1e-4), call.get("beta", 0.75), call.get("bias", 1.0)
    )


def _pad(call: Call) -> Tensor:
    pads, rank = np.reshape(call.get("pads", position=1), (2, -1)).T, 1 + len(call.x.extents)
    require(call.get("mode", "constant") == "constant" or not pads.any(), "padding is by a constant only")
    margins = np.zeros((rank, 2), int)
    margins[call.get("axes", list(range(rank)), position=3)] = pads
    return operators.pad(call.x, margins.tolist(), np.ravel(call.get("value", 0, position=2))[0])


def _softmax(kind: Callable[[Tensor, int], Tensor], call: Call) -> Tensor:
    if call.opset < 13 and call.x.axis(call.get("axis", 1)) == 0:  # then it took in all later axes too
        flat = Tensor(call.x.whole.node, call.x.whole.index.ravel())
        return call.x.whole.with_node(kind(flat, 1).node)
    return kind(call.x, call.get("axis", -1 if call.opset >= 13 else 1))


def _cast(call: Call) -> Tensor:
    require(call.get("to", 1) in (1, 10, 11), "its result is not of floats")
    return call.x


def _clip(call: Call) -> Tensor:
    limits = call.get("min", position=1), call.get("max", position=2)
    return neurons.clip(call.x, *(None if limit is None else float(np.ravel(limit)[0]) for limit in limits))


def _gelu(call: Call) -> Tensor:
    return (
        arithmetic.tanh_gelu(call.x) if call.get("approximate") == "tanh" else neurons.neuron(call.x, "gelu")
    )


def _neuron(function: str, *values: float) -> Callable[[Call], Tensor]:
    return lambda call: neurons.neuron(call.x, function, *values)


def _piece(what: str, formula: Callable[..., Any]) -> Callable[[Call], Tensor]:
    return lambda call: neurons.piece(
        what,
        formula,
        *(each if isinstance(each, Tensor) else arithmetic.number(each) for each in call.operands),
    )


OPERATORS: dict[str, Callable[[Call], Tensor]] = {
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "GlobalMaxPool": lambda call: operators.adaptive_pool(call.x, "max", (1, 1)),
    "GlobalAveragePool": lambda call: operators.adaptive_pool(call.x, "avg", (1, 1)),
    "ReduceMax": partial(_reduce, "max"),
    "ReduceMean": partial(_reduce, "avg"),
    "ReduceSum": partial(_reduce, "sum"),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LRN": _lrn,
    "Relu": _neuron("relu"),
    "Sigmoid": _neuron("logistic"),
    "HardSwish": _neuron("hardswish"),
    "Tanh": _neuron("tanh", 1.0, 1.0),
    "Abs": _neuron("abs"),
    "Sqrt": _neuron("sqrt"),
    "Log": _neuron("log", 0.0),
    "Gelu": _gelu,
    "Swish": lambda call: arithmetic.multiply(
        call.x, neurons.neuron(neurons.linear(call.x, call.get("alpha", 1.0)), "logistic")
    ),
    "LeakyRelu": lambda call: neurons.neuron(call.x, "leakyrelu", call.get("alpha", 0.01)),
    "HardSigmoid": lambda call: neurons.clip(
        neurons.linear(call.x, call.get("alpha", 0.2), call.get("beta", 0.5)), 0, 1
    ),
    "Clip": _clip,
    "Erf": _piece("erf, outside a GELU,", neurons.erf),
    "Softplus": _piece("softplus", lambda x: np.logaddexp(x, 0)),
    "Greater": _piece("a comparison", np.greater),
    "Where": _piece("a choice between tensors", np.where),
    "Neg": lambda call: neurons.linear(call.x, -1),
    "Reciprocal": lambda call: arithmetic.power(call.x, -1.0),
    "Pow": lambda call: arithmetic.power(call.x, arithmetic.number(call.constant(1))),
    "Add": lambda call: arithmetic.add(call.operands[0], call.operands[1]),
    "Sub": lambda call: arithmetic.add(call.operands[0], call.operands[1], -1),
    "Mul": lambda call: arithmetic.multiply(*call.operands),
    "Div": lambda call: arithmetic.divide(*call.operands),
    "Sum": lambda call: reduce(arithmetic.add, call.operands),
    "Max": lambda call: reduce(arithmetic.maximum, call.operands),
    "Min": lambda call: reduce(arithmetic.minimum, call.operands),
    "Concat": lambda call: operators.concat(call.operands, call.get("axis")),
    "Pad": _pad,
    "Softmax": partial(_softmax, operators.softmax),
    "LogSoftmax": partial(_softmax, operators.log_softmax),
    "Dropout": lambda call: operators.dropout(call.x, call.get("ratio", 0.5, position=1)),
    "Identity": lambda call: call.x,
    "Cast": _cast,
    "CastLike": lambda call: call.x,
}
