"""Makes the cfg and the weights of the nodes that a model's output depends on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.importing.graph import neurons, operators
from cudaconvnet.importing.graph.folding import folded_lines
from cudaconvnet.importing.graph.naming import COST, LABELS, names_of
from cudaconvnet.importing.graph.nodes import BIASES, WEIGHTS, Node, Place, at, require
from cudaconvnet.importing.graph.preparation import MEAN_IMAGE
from cudaconvnet.importing.graph.sections import FILE_DEFAULTS, Section, text_of
from cudaconvnet.importing.graph.tensors import DISORDER, Tensor
from cudaconvnet.importing.imported import MINIBATCH, RATE, Imported
from cudaconvnet.importing.origins import Origin, in_our_layout
from cudaconvnet.net.catalogue import CFG_NAME
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.net.layers import LAYER_TYPES, WeightLayer

_RATES = {"epsW": RATE, "epsB": RATE, "momW": 0.9, "momB": 0.9, "wc": 0}
# Exporters fold batch norms into the filters. Without them, RATE ruins a ResNet-18 in a few steps, and a
# hundredth of it still ruins a MobileNetV3.
_RATE_WITHOUT_NORMS = 1e-6
_DEEP = 8  # convolutions


class Conversion(NamedTuple):
    """With what it takes to check it: the layer that gives the source's output, or else its exponential."""

    model: Imported
    layer: str
    is_logarithm: bool


def data_node(shape: Shape) -> Node:
    return Node("data", (), shape, {"dataIdx": 0}, place=Place("data", "the input"))


def assemble(
    output: Tensor, origin: Origin, *, titles: Mapping[str, str] | None = None, tied: bool = False
) -> Conversion:
    """`titles` has the classes of the modules. With `tied`, layers that use one tensor train it together."""
    with at(Place("", "the output")):
        require(output.whole.is_in_order, DISORDER)
        result = output.whole.node
        is_logarithm = result.is_neuron("log") and result.inputs[0].type == "softmax"
        result = result.inputs[0] if is_logarithm else result
        last = _with_probabilities(result)
    nodes = _needed(last)
    if piece := next((node for node in nodes if node.type not in LAYER_TYPES), None):
        raise piece.place.refusal(f"{piece.type} is no layer's job")
    if not any(node.arrays for node in nodes):
        raise Place("", origin.source).refusal("its output depends on no weights")
    layers = _Layers(nodes, result, tied)
    sections, data = list(layers.sections.values()), _data(nodes, last)
    kinds, rates = Counter(section.type for section in sections), _RATES
    if (
        not tied
        and kinds["conv"] >= _DEEP
        and kinds.keys().isdisjoint({"batchnorm", "layernorm", "groupnorm"})
    ):
        rates = _RATES | dict.fromkeys(("epsW", "epsB"), _RATE_WITHOUT_NORMS)
        head = max(n for n, each in enumerate(sections) if each.type in {"conv", "fc"})
        own = {key: text_of(RATE) for key in ("epsW", "epsB") if key not in sections[head].keys}
        sections[head] = replace(sections[head], keys={**sections[head].keys, **own})
    if last.pixels == 1:
        kind = "cost.logreg" if last.type == "softmax" else "cost.bce"
        sections.append(Section(LABELS, "data", (), {"dataIdx": "1"}))
        sections.append(Section(COST, kind, (LABELS, layers.names[last]), {"coeff": "1"}))
    origin = replace(origin, bindings=layers.bindings)
    cfg = CfgFile(
        CFG_NAME, "\n".join([*_opening(origin, sections, rates), *folded_lines(sections, titles or {}), ""])
    )
    model = Imported(cfg=cfg, weights=layers.weights, data=data, origin=origin)
    return Conversion(model, layers.names[result], is_logarithm)


def _with_probabilities(result: Node) -> Node:
    """A map of features is left as it is, and one logit is that of a yes or no."""
    if result.pixels > 1 or result.type == "softmax" or result.is_neuron("logistic"):
        return result
    logits = Tensor.of(result, [result.shape.size])
    return (
        operators.softmax(logits, 1) if result.shape.size > 1 else neurons.neuron(logits, "logistic")
    ).node


def _needed(last: Node) -> list[Node]:
    needed, waiting = {last}, [last]
    while waiting:
        found = set(waiting.pop().inputs) - needed
        needed |= found
        waiting += found
    return sorted(needed, key=lambda node: node.number)


def _data(nodes: Sequence[Node], last: Node) -> DataSpec:
    first, *others = (node for node in nodes if node.type == "data")
    if any(MEAN_IMAGE in node.arrays for node in (first, *others)) and others:
        raise first.place.refusal("it is used both with and without a mean image")
    mean = first.arrays[MEAN_IMAGE].values.astype(np.float32) if first.arrays else None
    inputs = {0: InputSpec(shape=first.shape, mean=mean)}
    if last.pixels == 1:
        inputs[1] = InputSpec(shape=Shape(1, 1, 1) if last.type == "softmax" else last.shape)
    return DataSpec(inputs=inputs, classes=last.shape.size if last.type == "softmax" else None)


def _opening(origin: Origin, sections: Sequence[Section], rates: Mapping[str, object]) -> list[str]:
    lines = [f"# Imported from {origin.source!a}. The rates are for fine-tuning with --mini={MINIBATCH}."]
    defaults: dict[str, Mapping[str, object]] = {"DEFAULT": rates}
    defaults |= {
        f"DEFAULT {t}": keys for t, keys in FILE_DEFAULTS.items() if any(s.type == t for s in sections)
    }
    for name, keys in defaults.items():
        lines += [f"[{name}]", *(f"{key}={value}" for key, value in keys.items())]
    return [*lines, ""]


class _Layers:
    """A section for each node, but for a neuron that can be a key of the layer before it."""

    def __init__(self, nodes: Sequence[Node], result: Node, tied: bool) -> None:
        self.sections: dict[str, Section] = {}
        self.weights: dict[str, NDArray[np.float32]] = {}
        self.bindings: dict[str, Any] = {}
        self._owners: dict[str, Node] | None = {} if tied else None  # by the name of the source's tensor
        self._vectors: set[Node] = set()
        uses = Counter([result, *(source for node in nodes for source in node.inputs)])
        keys = {
            node
            for node in nodes
            if node.type == "neuron"
            and uses[node.inputs[0]] == 1
            and node.inputs[0].type not in {"data", "neuron"}
        }
        self.names = names_of([node for node in nodes if node not in keys])
        for node in nodes:
            if node in keys:
                name = self.names[node] = self.names[node.inputs[0]]
                section = self.sections[name]
                self.sections[name] = replace(
                    section, keys={**section.keys, "neuron": text_of(node.keys["neuron"])}
                )
            else:
                self._add(node)
            if node.pixels == 1 and (
                node.type in {"fc", "data"}
                or not (
                    LAYER_TYPES[node.type].reads_images or any(self._is_point(each) for each in node.inputs)
                )
            ):
                self._vectors.add(node)

    def _is_point(self, node: Node) -> bool:
        """Whether a cfg takes it for an image of one pixel."""
        return node.pixels == 1 and node not in self._vectors

    def _add(self, node: Node) -> None:
        name, keys, cls = self.names[node], dict(node.keys), LAYER_TYPES[node.type]
        if cls.reads_images and node.inputs[0] in self._vectors:
            keys.setdefault("channels", node.inputs[0].shape.channels)
        if issubclass(cls, WeightLayer):
            keys |= self._add_arrays(node, name)
        inputs = tuple(self.names[source] for source in node.inputs)
        self.sections[name] = Section(
            name, node.type, inputs, {key: text_of(value) for key, value in keys.items()}
        )

    def _add_arrays(self, node: Node, name: str) -> dict[str, object]:
        """Returns the keys that they call for."""
        keys: dict[str, object] = {"bias": BIASES in node.arrays}
        if WEIGHTS not in node.arrays:
            keys["scale"] = False
        for role, array in node.arrays.items():
            if (array.frozen or not array.learnt) and role in (WEIGHTS, BIASES):
                keys["epsW" if role == WEIGHTS else "epsB"] = 0
            if self._owners is not None and array.learnt and not array.binding:
                raise node.place.refusal("no layer can hold its parameter as it is, and train it")
            if self._owners is not None and array.binding:
                owner = self._owners.setdefault(array.binding.name, node)
                if owner is not node and (array.learnt or node.type == "batchnorm"):
                    if not (role == WEIGHTS and node.type == owner.type in {"conv", "fc"}):
                        cause = (
                            f"{array.binding.name} is used twice, and layers share only filters and matrices"
                        )
                        raise node.place.refusal(cause)
                    keys["weightSource"] = self.names[owner]
                    continue
            is_row = node.type == "fc" or (node.type, role) == ("conv", WEIGHTS)
            columns = node.shape.channels if is_row else 1
            self.weights[f"{name}/{role}"] = in_our_layout(
                array.values, (array.values.size // columns, columns)
            )
            self.bindings[f"{name}/{role}"] = array.binding
        return keys
