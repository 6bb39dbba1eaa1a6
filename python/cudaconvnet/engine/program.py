"""The engine's op graph as plain data, so that it can be compared, counted and exported without an engine.

cudaconv/ir/ops.h says what each op means.
"""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from cudaconvnet.engine import native
from cudaconvnet.net.inputs import Shape

if TYPE_CHECKING:
    from cudaconvnet._convnet import Graph


@dataclass(frozen=True, kw_only=True)
class Param:
    key: str  # in a state
    positions: int = 1
    channels: int
    taps: int = 1
    filters: int = 1
    trainable: bool
    learning: dict[str, Any] = field(default_factory=dict)  # further arguments of Graph.param


@dataclass(frozen=True, eq=False)
class Node:
    op: str  # its name in cudaconv/ir/ops.h, in snake case
    layer: str
    inputs: tuple[int, ...]
    shape: Shape
    attributes: dict[str, Any]  # its fields

    def meaning(self) -> object:
        """Equal for equal nodes, which arrays among the attributes would not be."""
        values = {k: v.tobytes() if isinstance(v, np.ndarray) else v for k, v in self.attributes.items()}
        return self.op, self.layer, self.inputs, self.shape, values


@dataclass(eq=False)
class Program:
    params: list[Param] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[str, int] = field(default_factory=dict)  # each layer's last node
    variants: list["Program"] = field(default_factory=list)  # on the same params

    def same_as(self, other: "Program") -> bool:
        ours, theirs = (
            [[node.meaning() for node in each.nodes] for each in (program, *program.variants)]
            for program in (self, other)
        )
        return self.params == other.params and ours == theirs

    def graph(self) -> "Graph":
        """The same in the engine's terms, with the same numbers for nodes and params."""
        graph: Graph = native.load().Graph()
        for p in self.params:
            fields = asdict(p)
            graph.param(fields.pop("key"), **fields.pop("learning"), **fields)
        for node in self.nodes:
            graph.add(node.op, node.layer, node.inputs, node.shape, **node.attributes)
        for variant in self.variants:
            graph.add_variant(variant.graph())
        return graph
