"""Where a net's weights came from, so that they can go back under the same names and in the same layouts."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net.layers import Convolution, FullyConnected, WeightLayer
from cudaconvnet.net.states import as_tested
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.runs.typed_json import restore
from cudaconvnet.support.errors import ConvnetError

_PYTORCH_NAMES = {"weights/0": "weight", "biases": "bias", "mean": "running_mean", "variance": "running_var"}
COUNTER = "num_batches_tracked"


class Binding(NamedTuple):
    """The source's tensor for one of our arrays. It has the outputs along its first axis, and we do not."""

    name: str  # empty if the source has lost it, and the usual one will do
    shape: tuple[int, ...]
    transposed: bool = False  # it is (inputs, outputs) after all
    pixels: int = 1  # above 1, the inputs are an image of that many, flattened with its channels last


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What `Checkpoint.origin` holds. A run that starts with --init-from takes over the donor's."""

    source: str = ""
    licence: str = ""
    architecture: str = ""  # timm's name for it
    bindings: dict[str, Binding | None] = field(default_factory=dict)  # by key; None for a constant
    counters: dict[str, int] = field(default_factory=dict)  # of minibatches, which PyTorch's batch norms keep
    unused: tuple[str, ...] = ()  # the source's parameters that its output does not depend on

    @classmethod
    def of(cls, run: Checkpoint) -> "Origin":
        try:
            origin: Origin = restore(cls, run.origin)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ConvnetError(f"the checkpoint's record of its origin is damaged: {error}") from error
        return origin

    def stored(self) -> dict[str, Any]:
        return asdict(self)


def in_our_layout(values: NDArray[Any], shape: tuple[int, int]) -> NDArray[np.float32]:
    return np.array(values.reshape(shape[::-1]).T, np.float32, order="C")


def usual_bindings(layer: WeightLayer) -> dict[str, Binding]:
    """As PyTorch names and shapes the tensors of a module that is called as the layer is."""
    shapes = layer.own_shapes() | {key: values.shape for key, values in layer.first_statistics().items()}
    bindings = {}
    for key, (rows, columns) in shapes.items():
        role, shape = key.removeprefix(f"{layer.name}/"), [rows * columns]
        if role == "weights/0" and isinstance(layer, Convolution):
            shape = [columns, layer.filter_channels(0), *layer.sizes[0]]
        elif role == "weights/0" and isinstance(layer, FullyConnected):
            shape = [columns, rows]
        if role not in _PYTORCH_NAMES or layer.type in {"local", "sfc"}:
            raise ConvnetError(f"layer {layer.name!r} has weights that no module of PyTorch has")
        is_bare = layer.type == "scale" and not layer.biased  # a parameter of the module around it
        bindings[key] = Binding(
            layer.name if is_bare else f"{layer.name}.{_PYTORCH_NAMES[role]}", tuple(shape)
        )
    return bindings


def source_tensors(run: Checkpoint) -> dict[str, NDArray[Any]]:
    """The weights that tests use, as a `state_dict` of the module that they came from."""
    origin, state, tensors = Origin.of(run), as_tested(run.state), dict[str, NDArray[Any]]()
    bindings = _with_renamed_head(run, origin.bindings)
    for layer in run.net.weight_layers:
        for key, usual in usual_bindings(layer).items():
            if binding := bindings.get(key, usual):
                binding = binding if binding.name else usual._replace(pixels=binding.pixels)
                tensors[binding.name] = _in_source_layout(state[key], binding, usual.shape)
                counter = binding.name.removesuffix(_PYTORCH_NAMES["mean"]) + COUNTER
                if key == f"{layer.name}/mean" and (counter in origin.counters or not origin.bindings):
                    tensors[counter] = np.array(origin.counters.get(counter, 0) + run.position.step)
    return tensors


def _with_renamed_head(run: Checkpoint, bindings: Mapping[str, Binding | None]) -> dict[str, Binding | None]:
    """A new last layer stands for the old one, whatever it is called."""
    last = run.net.weight_layers[-1].name if run.net.weight_layers else ""
    old = next(reversed(list(bindings)), "").partition("/")[0]
    if not old or old in run.net or f"{last}/weights/0" in bindings:
        return dict(bindings)
    return {
        last + key[len(old) :] if key.startswith(f"{old}/") else key: each for key, each in bindings.items()
    }


def _in_source_layout(values: NDArray[Any], binding: Binding, usual: tuple[int, ...]) -> NDArray[Any]:
    if binding.pixels > 1 and len(values) % binding.pixels == 0:
        values = values.reshape(-1, binding.pixels, values.shape[1]).swapaxes(0, 1).reshape(values.shape)
    if binding.transposed:
        return np.array(values, order="C")
    shape = binding.shape
    if math.prod(shape) != values.size:  # as of a new head
        shape = usual[:2] if len(shape) == 2 and math.prod(usual[2:]) == 1 else usual
    return np.array(values.T.reshape(shape), order="C")
