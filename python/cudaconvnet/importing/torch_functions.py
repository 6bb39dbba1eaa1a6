"""PyTorch's functions and methods as the graph importer's operators, with PyTorch's own arguments.

They go by name, less any underscores around it: `relu` stands for torch.relu, F.relu and Tensor.relu_.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cudaconvnet.importing.graph import neurons, norms, operators
from cudaconvnet.importing.graph.arithmetic import (
    add,
    divide,
    maximum,
    minimum,
    multiply,
    number,
    power,
    tanh_gelu,
)
from cudaconvnet.importing.graph.nodes import Constant, require
from cudaconvnet.importing.graph.operators import Margins, pair
from cudaconvnet.importing.graph.tensors import Tensor

COPIES = {"clone", "contiguous", "cpu", "float", "to", "type", "type_as"}
VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"}
VIEWS |= {
    "expand_as",
    "permute",
    "transpose",
    "swapaxes",
    "movedim",
    "moveaxis",
    "mT",
    "flip",
    "channel_shuffle",
}
SLICES = {
    "getitem",
    "chunk",
    "split",
    "split_with_sizes",
    "tensor_split",
    "narrow",
    "select",
    "index_select",
    "unbind",
}


def _margins(padding: Any) -> Margins:
    rows, columns = pair(padding)
    return (rows, rows), (columns, columns)


def _conv2d(
    input: Tensor,
    weight: Constant,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if padding == "same":
        spans = np.multiply(pair(dilation), np.subtract(weight.values.shape[2:], 1)) + 1
        margins = operators.same_margins(input.extents[1:], spans.tolist(), (1, 1))
    else:
        margins = _margins(0 if padding == "valid" else padding)
    return operators.conv(input, weight, bias, pair(stride), margins, pair(dilation), groups)


def _max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    require(pair(dilation) == (1, 1), "pooling has no dilation")
    return operators.pool(
        input, "max", pair(kernel_size), pair(stride or kernel_size), _margins(padding), ceil_mode
    )


def _avg_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    require(divisor_override is None, "pooling has no divisor_override")
    windows = pair(kernel_size), pair(stride or kernel_size), _margins(padding)
    return operators.pool(input, "avg", *windows, ceil_mode, count_include_pad)


def _adaptive_pool(mode: str, input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    rows, columns = pair(output_size)
    return operators.adaptive_pool(input, mode, (rows or input.extents[-2], columns or input.extents[-1]))


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    # Outside training, a module that averages over all minibatches alike passes a momentum of 0.
    return norms.batch_norm(input, weight, bias, running_mean, running_var, eps, 1 - (momentum or 0.1))


def _instance_norm(
    input: Tensor,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    eps: float = 1e-5,
    **_: Any,
) -> Tensor:
    require(use_input_stats, "it must not keep running statistics")
    return norms.group_norm(input, input.extents[0], weight, bias, eps)


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return neurons.neuron(input, "gelu") if approximate == "none" else tanh_gelu(input)


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    require(mode == "constant" or not any(pad), f"padding is by a constant, not {mode!r}")
    margins = np.zeros((1 + len(input.extents), 2), int)
    margins[::-1][: len(pad) // 2] = np.reshape(pad, (-1, 2))
    return operators.pad(input, margins.tolist(), value or 0)


def _reduce(mode: str, input: Tensor, dim: Any = 0, keepdim: bool = False, **others: Any) -> Tensor:
    axes = np.ravel(others.get("axis", dim)).tolist()
    return operators.reduce(input, mode, axes, others.get("keepdims", keepdim))


def _max(input: Tensor, *rest: Any, **others: Any) -> Tensor:
    is_of_two = "other" in others or (rest and isinstance(rest[0], Tensor | Constant))
    return maximum(input, *rest, *others.values()) if is_of_two else _reduce("max", input, *rest, **others)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return neurons.clip(input, *(None if limit is None else number(limit) for limit in (min, max)))


def _concat(tensors: Sequence[Any], dim: int = 0, axis: int = 0) -> Tensor:
    return operators.concat(tensors, dim or axis)


def _softmax(
    kind: Callable[[Tensor, int], Tensor], input: Tensor, dim: int | None = None, **_: Any
) -> Tensor:
    return kind(input, 1 if dim is None else dim)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, train: bool = True) -> Tensor:
    return operators.dropout(input, p)


def _neuron(function: str, *values: float) -> Callable[[Tensor], Tensor]:
    return lambda input: neurons.neuron(input, function, *values)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "conv2d": _conv2d,
    "linear": lambda input, weight, bias=None: operators.linear(input, weight, bias),
    **dict.fromkeys(("matmul", "mm"), lambda input, other: operators.linear(input, other.transposed(), None)),
    "max_pool2d": _max_pool2d,
    "avg_pool2d": _avg_pool2d,
    "adaptive_avg_pool2d": partial(_adaptive_pool, "avg"),
    "adaptive_max_pool2d": partial(_adaptive_pool, "max"),
    "mean": partial(_reduce, "avg"),
    "sum": partial(_reduce, "sum"),
    "amax": partial(_reduce, "max"),
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: norms.layer_norm(
        input, np.size(normalized_shape), weight, bias, eps
    ),
    "group_norm": lambda input, num_groups, weight=None, bias=None, eps=1e-5: norms.group_norm(
        input, num_groups, weight, bias, eps
    ),
    "local_response_norm": lambda input, size, alpha=1e-4, beta=0.75, k=1.0: norms.response_norm(
        input, size, alpha, beta, k
    ),
    **{
        name: _neuron(name)
        for name in ("relu", "relu6", "silu", "hardswish", "hardsigmoid", "abs", "square", "sqrt")
    },
    "sigmoid": _neuron("logistic"),
    "tanh": _neuron("tanh", 1.0, 1.0),
    "log": _neuron("log", 0.0),
    "gelu": _gelu,
    "leaky_relu": lambda input, negative_slope=0.01: neurons.neuron(input, "leakyrelu", negative_slope),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: neurons.clip(input, min_val, max_val),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "erf": partial(neurons.piece, "erf, outside a GELU,", neurons.erf),
    "neg": lambda input: neurons.linear(input, -1),
    **dict.fromkeys(("add", "radd", "iadd"), lambda input, other, alpha=1: add(input, other, alpha)),
    **dict.fromkeys(("sub", "isub"), lambda input, other, alpha=1: add(input, other, -alpha)),
    "rsub": lambda input, other: add(other, input, -1),
    **dict.fromkeys(("mul", "rmul", "imul", "multiply"), lambda input, other: multiply(input, other)),
    **dict.fromkeys(("div", "truediv", "itruediv", "true_divide"), lambda input, other: divide(input, other)),
    "pow": lambda input, exponent: power(input, number(exponent)),
    "rsqrt": lambda input: power(input, -0.5),
    **dict.fromkeys(("max", "maximum"), _max),
    "minimum": minimum,
    **dict.fromkeys(("cat", "concat", "concatenate"), _concat),
    "pad": _pad,
    "softmax": partial(_softmax, operators.softmax),
    "log_softmax": partial(_softmax, operators.log_softmax),
    "dropout": _dropout,
    "dropout2d": lambda input, p=0.5, training=True: operators.channel_dropout(input, p),
}
