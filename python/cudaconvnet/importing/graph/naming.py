"""Names the imported layers after the model's modules and parameters."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from cudaconvnet.importing.graph.nodes import Node
from cudaconvnet.importing.graph.sections import unused_name

LABELS, COST = "labels", "logprob"

_PLAIN_NAMES = {"eltsum": "add", "eltprod": "gate", "globalpool": "global_pool", "softmax": "probs"}


def names_of(nodes: Sequence[Node]) -> dict[Node, str]:
    """A layer takes its module's name if it has that module's weights, or is alone in it."""
    paths = {node: _cleaned(_module_of(node) or node.place.scope) for node in nodes}
    counts = Counter(".".join(p.split(".")[:n]) for p in paths.values() for n in range(1, p.count(".") + 2))
    taken, names = {LABELS, COST, "default"}, {}
    for node in sorted(nodes, key=lambda node: (not _module_of(node), not node.arrays)):
        path = paths[node]
        is_owner = _module_of(node) or node.type == "data" or (node.arrays and node.type != "scale")
        if path and (is_owner or counts[path] == 1):
            name = path
        elif path and _gathers_inputs(node, paths):
            name = f"{path}_input"  # outside the module, which so has one input and can be a block
        else:
            kind = node.keys["neuron"].function if node.type == "neuron" else node.type
            name = _cleaned(f"{path}.{_PLAIN_NAMES.get(kind, kind)}")
        names[node] = unused_name(name, taken)
        taken.add(f"{names[node].lower()}_neuron")
    return names


def _gathers_inputs(node: Node, paths: Mapping[Node, str]) -> bool:
    """As DenseNet's modules do. A neuron that is only a key has no path of its own."""
    if node.type != "concat":
        return False
    sources = (paths[each] if each in paths else paths[each.inputs[0]] for each in node.inputs)
    return not any(f"{source}.".startswith(f"{paths[node]}.") for source in sources)


def _module_of(node: Node) -> str:
    """By the names of its tensors. A parameter that is no module's weight or bias stands for itself."""
    name = next(
        (array.binding.name for array in node.arrays.values() if array.binding and array.binding.name), ""
    )
    return re.sub(r"[._](weight|bias|running_mean)$", "", name)


def _cleaned(path: str) -> str:
    return ".".join(filter(None, re.sub(r"[^\w.-]+", "_", path).split(".")))
