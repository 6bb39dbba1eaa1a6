"""What the `gpu=` lists of a cuda-convnet2 net mean here, where every device runs the whole graph."""

from collections.abc import Sequence

from .layers import Blur, ColourSpace, Crop, Layer, Mirror, RandomScale, Resize

_NAME_NO_GPUS = Blur | ColourSpace | Crop | Mirror | RandomScale | Resize


def gpu_lists(layers: Sequence[Layer]) -> dict[str, tuple[int, ...]]:
    """Of all but the data layers. One that gives no list has its first input's, or else the first GPU."""
    lists: dict[str, tuple[int, ...]] = {}
    for layer in layers:
        if layer.inputs:
            lists[layer.name] = layer.gpus or lists.get(layer.inputs[0], (0,))
    return lists


def least_periods(layers: Sequence[Layer]) -> dict[str, int]:
    """How many passes each layer needs to see as many cases as its replicas see at once.

    A layer with fewer replicas takes theirs in turn, one pass each, and can update after every pass.
    """
    counts = {name: len(gpus) for name, gpus in gpu_lists(layers).items()}
    fewest = min(counts.values(), default=1)
    return {name: count // fewest for name, count in counts.items()}


def passes(layers: Sequence[Layer]) -> int:
    """In one minibatch."""
    return max(least_periods(layers).values(), default=1)


def with_gpus(line: str, layer: Layer, gpus: Sequence[int]) -> str:
    """A start-up line as version 2 words it."""
    if not gpus or isinstance(layer, _NAME_NO_GPUS):
        return line
    name = f"'{layer.name}'"
    return line.replace(name, f"{name} on GPUs {', '.join(map(str, gpus))}", 1)


def notes(layers: Sequence[Layer]) -> list[str]:
    """What becomes of lists that name several GPUs."""
    lists = set(gpu_lists(layers).values())
    count = len({gpu for gpus in lists for gpu in gpus})
    if count < 2:
        return []
    if len(lists) == 1:
        return [f"The net has {count} replicas. It runs as the equivalent single graph, on any device."]
    lines = [f"The net is model-parallel over {count} GPUs. It runs as the equivalent single graph."]
    if (parts := passes(layers)) > 1:
        lines.append(
            f"A minibatch takes {parts} passes; the layers with fewest replicas may update after each."
        )
    return lines
