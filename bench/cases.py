"""What gets timed: a net, the shape of its random data, and how it is run."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.data import normalisation
from cudaconvnet.engine.compiling import Tier
from cudaconvnet.engine.model import Mode
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.net.layers import Data, LogisticCost
from cudaconvnet.net.net import Net

LABELS = Shape(1, 1, 1)
ONE_VIEW = ("*.testShifts=0", "*.testWeights=1", "*.testFlip=0")


class Peer(NamedTuple):
    """A module that native.py can make."""

    name: str
    options: tuple[tuple[str, Any], ...] = ()
    adamw: bool = False


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    definition: CfgFile
    parameters: CfgFile | None
    overrides: tuple[str, ...] = ()
    classes: int | None = None
    native: Peer | None = None  # without one, PyTorch runs a twin of the cfg
    inputs: tuple[Shape, ...] = (Shape(3, 32, 32), LABELS)  # by dataIdx, as the net sees them
    border: int = 0  # images are stored this much larger on each side, and cropped and mirrored at random
    minibatch: int = 128
    mode: Mode = "train"
    device: str = "cuda"
    precision: str | None = None
    tier: Tier = "hopper"
    as_gpu: str | None = None
    threads: int = 0
    profiled: bool = False  # which compiles our kernels a second time
    target: float | None = None  # the ratio to reach
    group: str = ""  # cases of one group also get a geometric mean

    @property
    def title(self) -> str:
        notes = {
            f"minibatch {self.minibatch}": self.minibatch != 128,
            "inference": self.mode == "test",
            "CPU": self.device == "cpu",
            f"{self.tier} tier": self.device != "cpu" and self.tier != "hopper",
            f"{self.precision}": self.device != "cpu" and self.precision not in (None, "bf16"),
            f"as {self.as_gpu}": self.as_gpu is not None,
        }
        return ", ".join([self.name, *(note for note, applies in notes.items() if applies)])

    def for_peer(self) -> "Case":
        """Without what only we have, so that cases which differ in no more share one timing of the peer."""
        return replace(
            self, tier="hopper", precision=None, as_gpu=None, profiled=False, target=None, group=""
        )

    def _input_spec(self, shape: Shape) -> InputSpec:
        if shape.height * shape.width == 1:
            return InputSpec(shape=shape)
        stored = Shape(shape.channels, shape.height + 2 * self.border, shape.width + 2 * self.border)
        return InputSpec(
            shape=shape,
            stored=stored if self.border else None,
            element="uint8",
            mean=np.full(shape, 127.5, np.float32),
            random_crop=self.border > 0,
            random_mirror=self.border > 0,
        )

    def net(self) -> Net:
        data = DataSpec(inputs=dict(enumerate(map(self._input_spec, self.inputs))), classes=self.classes)
        net = Net.from_cfg(self.definition, self.parameters, data, overrides=ONE_VIEW + self.overrides)
        statistics = {
            name: normalisation.measure([[random_matrices(net, 4)[index]]], 0, channels)
            for name, (index, channels) in normalisation.unmeasured(net).items()
        }
        return normalisation.with_statistics(net, statistics)


def random_matrices(net: Net, cases: int) -> dict[int, NDArray[Any]]:
    rng = np.random.default_rng(0)
    matrices: dict[int, NDArray[Any]] = {}
    for index, spec in net.data.inputs.items():
        size = cases, (spec.stored or spec.shape).size
        is_image = spec.element == "uint8"
        matrices[index] = rng.integers(0, 256, size, np.uint8) if is_image else rng.random(size, np.float32)
    for cost in net.costs:
        if isinstance(cost, LogisticCost) and isinstance(labels := net[cost.inputs[0]], Data):
            matrices[labels.index] = rng.integers(0, cost.sources[1].size, (cases, 1)).astype(np.float32)
    return matrices
