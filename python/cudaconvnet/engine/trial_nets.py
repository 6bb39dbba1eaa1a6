"""Small nets that between them use each family of fast kernels, to be held against the plain tier."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cudaconvnet.engine.compiling import Tier
from cudaconvnet.engine.model import Model
from cudaconvnet.engine.native import Device
from cudaconvnet.engine.team import ALONE
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.net.net import Net, State

# The tiers round at different places, which in bf16 parts them by about 1%. A wrong kernel does far more.
TOLERANCE = 0.05
_CLASSES = 10


class Trial(NamedTuple):
    family: str
    side: int
    cases: int
    layers: str  # a line for each. Their neurons have no kink, at which a rounding would change a gradient.
    in_fp32: bool = False

    def net(self) -> Net:
        sections = [
            "[DEFAULT] epsW=0.1 epsB=0.1 momW=0 momB=0 wc=0",
            "[data] type=data dataIdx=0",
            *(f"[layer{number}] type={keys}" for number, keys in enumerate(self.layers.splitlines(), 1)),
            f"[scores] type=fc outputs={_CLASSES} init=he",
            "[probs] type=softmax",
            "[labels] type=data dataIdx=1",
            "[logprob] type=cost.logreg inputs=labels,probs coeff=1",
        ]
        shapes = Shape(3, self.side, self.side), Shape(1, 1, 1)
        data = DataSpec(inputs={index: InputSpec(shape=shape) for index, shape in enumerate(shapes)})
        return Net.from_cfg(CfgFile(self.family, "\n".join(" ".join(sections).split())), None, data)


_CONV = "conv init=he padding=half"
_CLASSIC = f"""{_CONV} filters=32 filterSize=5 neuron=tanh[1,1]
pool pool=avg sizeX=3 stride=2
{_CONV} filters=32 filterSize=3 neuron=tanh[1,1]
cmrnorm size=5 scale=0.01 pow=0.75"""
CHAINS = Trial("chains and their weight gradients", 8, 128, _CLASSIC)
TILES = Trial(
    "tiled and depthwise convolutions",
    16,
    16,
    f"""{_CONV} filters=32 filterSize=3 stride=2 bias=0
batchnorm neuron=silu
{_CONV} filters=1 filterSize=3 groups=32 neuron=silu
{_CONV} filters=48 filterSize=3 stride=2""",
)
TRIALS = (
    CHAINS,
    TILES,
    Trial(
        "chains with batch norm",
        8,
        64,
        f"""{_CONV} filters=16 filterSize=3 bias=0
batchnorm neuron=silu
{_CONV} filters=32 filterSize=3 stride=2""",
    ),
    Trial(
        "local and large fully connected layers",
        8,
        16,
        """local init=he filters=32 filterSize=3 padding=1 neuron=silu
fc init=he outputs=768 neuron=silu
fc init=he outputs=256 neuron=silu""",
    ),
    Trial("register tiles in fp32", 8, 64, _CLASSIC, in_fp32=True),
)


def difference(trial: Trial, device: Device) -> float:
    """Between the two tiers' changes to an array in one step, relative to their size. The largest counts."""
    device = replace(device, team=ALONE, precision="fp32" if trial.in_fp32 else device.precision)
    net, random = trial.net(), np.random.default_rng(0)
    first = net.initial_state(0)
    images = random.standard_normal((trial.cases, 3 * trial.side**2), np.float32)
    labels = random.integers(0, _CLASSES, (trial.cases, 1)).astype(np.float32)

    def after_step(tier: Tier) -> State:
        model = Model(net, first, device, trial.cases, tier=tier)
        model.submit_train(model.upload([images, labels]), first_step=0)
        model.finish()
        return model.state()

    fast, plain = after_step("hopper"), after_step("plain")
    with np.errstate(all="ignore"):
        shares = [
            np.linalg.norm(fast[key] - plain[key]) / np.linalg.norm(plain[key] - first[key])
            for key in net.learnt_shapes()
        ]
    return float(np.nan_to_num(shares, nan=math.inf, posinf=math.inf).max())
