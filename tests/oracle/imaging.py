"""The layers that are no single op of the engine, from their formulas. ops.py gives the protocol."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from oracle import ops


@dataclass
class Blur:
    size: int
    deviation: float

    def forward(self, step, x):
        radius, (height, width) = self.size // 2, x.shape[2:]
        taps = np.exp(-((np.arange(self.size) - radius) ** 2) / (2 * self.deviation**2))
        taps /= taps.sum()
        x = np.pad(x, [(0, 0), (0, 0), (radius, radius), (radius, radius)])
        places = product(range(self.size), repeat=2)
        return sum(taps[i] * taps[j] * x[..., i : i + height, j : j + width] for i, j in places)

    def backward(self, step, g, y, x):
        return [self.forward(step, g)]


@dataclass
class Nailbed:
    stride: int

    def _nails(self, x):
        starts = ((side - self.stride * ((side - 1) // self.stride)) // 2 for side in x.shape[2:])
        return ..., *(slice(start, None, self.stride) for start in starts)

    def forward(self, step, x):
        return x[self._nails(x)]

    def backward(self, step, g, y, x):
        gx = np.zeros_like(x)
        gx[self._nails(x)] = g
        return [gx]


class _Differenced:
    """For layers that the original could not train through: slopes by a complex step, exact to rounding."""

    def backward(self, step, g, y, x):
        nudges = 1e-30j * np.eye(x[0].size).reshape(-1, *x.shape[1:])
        slopes = [self.forward(step, case + nudges).imag * 1e30 for case in x]
        return [np.einsum("nicyx,ncyx->ni", slopes, g).reshape(x.shape)]


@dataclass
class Resize(_Differenced):
    scale: float

    def forward(self, step, x):
        for _ in "xy":
            side = x.shape[3]
            count = int(side / self.scale)
            at = np.clip(np.arange(count) * self.scale + (side - count * self.scale) / 2, 0, side - 1.01)
            left = np.floor(at).astype(int)
            x = (x[..., left] * (left + 1 - at) + x[..., left + 1] * (at - left)).swapaxes(2, 3)
        return x


@dataclass
class RgbToYuv(_Differenced):
    def forward(self, step, x):
        r, g, b = x.swapaxes(0, 1)
        y = 0.2126 * r + 0.7152 * g + 0.0722 * b
        u = -0.09991 * r - 0.33609 * g + 0.436 * b
        v = 0.615 * r - 0.55861 * g - 0.05639 * b
        return np.stack([y, u, v], axis=1)


@dataclass
class RgbToLab(_Differenced):
    center: bool

    def forward(self, step, x):
        def h(v):
            with np.errstate(invalid="ignore"):
                return np.where(v.real > 0.0088564517, v**0.3333, 7.787037 * v + 0.13793103)

        r, g, b = x.swapaxes(0, 1)
        hx = h(0.49 * r + 0.31 * g + 0.2 * b)
        hy = h(0.17697 * r + 0.8124 * g + 0.01063 * b)
        hz = h(0.01 * g + 0.99 * b)
        return np.stack([116 * hy - 16 - 50 * self.center, 500 * (hx - hy), 200 * (hy - hz)], axis=1)


@dataclass
class ContrastNorm:
    size: int
    scale: float
    power: float

    def _parts(self, step, x):
        norm = ops.Norm("pixels", self.size, self.scale, self.power)
        windows = norm.window_sum(x)
        counts = windows.forward(step, np.ones_like(x))
        return norm, windows, counts, x - windows.forward(step, x) / counts

    def forward(self, step, x):
        norm, _, _, centred = self._parts(step, x)
        return norm.forward(step, x, centred)

    def backward(self, step, g, y, x):
        norm, windows, counts, centred = self._parts(step, x)
        direct, through_centred = norm.backward(step, g, y, x, centred)
        return [direct + through_centred - windows.backward(step, through_centred / counts, None, None)[0]]


@dataclass
class PickChannels:
    channels: list

    def forward(self, step, x):
        return x[:, self.channels]

    def backward(self, step, g, y, x):
        gx = np.zeros_like(x)
        np.add.at(gx, (slice(None), self.channels), g)
        return [gx]
