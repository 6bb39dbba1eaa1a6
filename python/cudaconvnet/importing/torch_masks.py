"""Dropout and stochastic depth where a module spells them out: as a product with random numbers."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from cudaconvnet.importing.graph import neurons, operators
from cudaconvnet.importing.graph.nodes import Unsupported, require
from cudaconvnet.importing.graph.tensors import Tensor
from cudaconvnet.importing.torch_functions import COPIES, VIEWS

_DIGITS = 5  # to which a probability is found
_UNIFORM = (torch.arange(10**_DIGITS, dtype=torch.float64) + 0.5) / 10**_DIGITS
_BY_VALUE = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "floor", "lt", "le", "gt", "ge"}


@dataclass(frozen=True, eq=False)
class Mask:
    """A tensor of random numbers."""

    draws: int
    outcomes: Any  # of one draw, all equally likely


def drawn(name: str, args: Any, kwargs: Any, result: Any) -> Mask | None:
    """If the function is a source of random numbers that a layer might stand for."""
    if name in {"rand", "rand_like", "uniform"}:
        return Mask(result.numel(), _UNIFORM) if name != "uniform" or not (args[1:] or kwargs) else None
    if name == "bernoulli":
        given = kwargs.get("p", args[-1])
        chances = torch.as_tensor(0.5 if given is result else given).unique()
        return Mask(result.numel(), (chances > _UNIFORM).double()) if len(chances) == 1 else None
    return None


def changed(mask: Mask, name: str, func: Any, rest: Any, kwargs: Any) -> Mask | Unsupported:
    """By a function whose first argument it is."""
    if name in COPIES | VIEWS:
        return mask
    if name in _BY_VALUE and not kwargs and all(isinstance(each, int | float) for each in rest):
        return replace(mask, outcomes=func(mask.outcomes.clone(), *rest).double())
    return Unsupported(f"it uses `{name}` of random numbers")


def applied(x: Tensor, mask: Mask, shape: Any) -> Tensor:
    """Their product, where the mask has this shape."""
    kept = mask.outcomes[mask.outcomes != 0]
    require(len(kept.unique()) == 1, "its random factors do more than drop values")
    require(len(shape) == 1 + len(x.extents) and shape[0] > 1, "the cases share its random numbers")
    rate, draws = round(1 - len(kept) / len(mask.outcomes), _DIGITS), mask.draws // shape[0]
    # Our layers scale up what they keep, which the source does before or after, or within the mask.
    source, factor, offset = x.whole.node.as_linear()
    mean = float(mask.outcomes.mean())
    is_scaled = not offset and abs(factor * mean - 1) < 10 ** (1 - _DIGITS)
    x = x.whole.with_node(source) if is_scaled else neurons.linear(x, mean)
    if draws == 1:
        return operators.dropout(x, rate, "droppath")
    if draws == x.node.shape.size:
        return operators.dropout(x, rate)
    require(x.is_in_order and draws == shape[1] == x.node.shape.channels, "no layer drops such parts")
    return operators.channel_dropout(x, rate)
