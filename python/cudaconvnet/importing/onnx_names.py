"""What an ONNX file still tells of the modules that it was exported from."""

import re
from collections import defaultdict
from itertools import takewhile

import onnx


def is_parameter(name: str) -> bool:
    """Whether a tensor has kept the name of one, and is not called `onnx::Conv_12` or `val_7`."""
    return bool(re.fullmatch(r"([\w.]+[._])?(weight|bias|gamma|beta|scale|running_mean|running_var)", name))


def scopes(graph: onnx.GraphProto) -> list[str]:
    """The path of each node's module. One that has lost it belongs to the module of all that read it."""
    readers, found = defaultdict[str, list[list[str]]](list), []
    for node in reversed(graph.node):
        parts = _stated(node)
        if parts is None:
            levels = map(set, zip(*(each for name in node.output for each in readers[name]), strict=False))
            parts = [level.pop() for level in takewhile(lambda level: len(level) == 1, levels)]
        for name in node.input:
            readers[name].append(parts)
        found.append(".".join(parts))
    return found[::-1]


def _stated(node: onnx.NodeProto) -> list[str] | None:
    """PyTorch's newer exporter lists the modules, and others have them in the node's name."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            *modules, _ = ["", "", *re.findall(r"'([^']*)'", entry.value)]
            return list(filter(None, modules[-1].split(".")))
    if "/" not in node.name:
        return None
    parts: list[str] = []
    for part in filter(None, node.name.split("/")[:-1]):
        # A numbered module repeats its parent's name, as in /layer1/layer1.0/conv1.
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return [each for part in parts for each in part.split(".")]
