"""Arithmetic on a model's input, which the data layer can do as it reads the cases."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.importing.graph.nodes import WEIGHTS, Constant, Node

MEAN_IMAGE = "mean image"


def folded(node: Node, role: str, values: NDArray[np.float64]) -> Node | None:
    """The node times or plus `values`, which have its shape; None unless a data layer can give that."""
    is_by_channel = (values == values[:, :1, :1]).all()
    if node.type == "crop" and role != WEIGHTS and not is_by_channel:
        top, left, whole = node.keys["startY"], node.keys["startX"], np.zeros(node.inputs[0].shape)
        whole[:, top : top + node.shape.height, left : left + node.shape.width] = values
        source = folded(node.inputs[0], role, whole)
        return source and replace(node, inputs=(source,))
    if node.type != "data" or node.arrays:
        return None
    if not is_by_channel:
        return (
            None if role == WEIGHTS or "mean" in node.keys else node.with_array(MEAN_IMAGE, Constant(-values))
        )
    return _mapped(node, values[:, 0, 0], 0) if role == WEIGHTS else _mapped(node, 1, values[:, 0, 0])


def rejoined(parts: Sequence[Node]) -> Node | None:
    """For the input's channels, taken apart only to be scaled and shifted one by one."""
    slices, factors, offsets = zip(*(part.as_linear() for part in parts), strict=True)
    if any(each.type != "slice" or each.keys != {"start": n, "end": n + 1} for n, each in enumerate(slices)):
        return None
    data, *others = {each.inputs[0] for each in slices}
    if others or data.type != "data" or data.arrays or data.shape.channels != len(parts):
        return None
    return _mapped(data, np.array(factors), np.array(offsets))


def _mapped(
    data: Node, factors: NDArray[np.float64] | int, offsets: NDArray[np.float64] | int
) -> Node | None:
    if np.min(factors) <= 0:
        return None
    deviations = np.ones(data.shape.channels) * data.keys.get("deviation", 1) / factors
    means = data.keys.get("mean", 0) - offsets * deviations
    return replace(data, keys={**data.keys, "mean": means.tolist(), "deviation": deviations.tolist()})
