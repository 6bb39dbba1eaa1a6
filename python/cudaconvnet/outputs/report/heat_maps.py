"""Where a net looked, by occlusion (Zeiler and Fergus, 2014): what hiding each patch costs its answer.

It needs only forward passes, so it suits every net that reads a picture.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.data.providers import Matrix

_PLACES = 7  # along each side, for a patch of a quarter of it; so neighbours overlap by half
_LEAST_PROBABILITY = 2.0**-126
_LEAST_PEAK = 0.1  # of the log-odds; a map of less than that stays faint, or it would show only noise
_COLD, _HOT = np.array([255, 225, 0]), np.array([230, 20, 0])

Heat = NDArray[np.float64]


def occlusion(predict: Callable[[Matrix], Matrix], image: Matrix, fill: Matrix, chosen: int) -> Heat:
    """For each pixel, the mean fall in the class's log-odds when a patch that covers it is hidden.

    `image` is (channels, height, width), and `fill` has a value for each channel. Log-odds still move
    where a probability has rounded to 1.
    """
    rows, columns = _patches(image.shape[1]), _patches(image.shape[2])
    covers = (rows[:, None, :, None] & columns[None, :, None, :]).reshape(-1, *image.shape[1:])
    colour = (fill if image.dtype.kind == "f" else np.rint(fill)).astype(image.dtype)[:, None, None]
    probabilities = predict(np.concatenate([image[None], np.where(covers[:, None], colour, image)]))
    sides = probabilities[:, chosen], np.delete(probabilities, chosen, axis=1).sum(axis=1)
    own, others = np.log(np.maximum(sides, _LEAST_PROBABILITY), dtype=np.float64)
    odds = own - others
    return np.asarray(np.tensordot(odds[0] - odds[1:], covers, 1) / covers.sum(axis=0))


def _patches(side: int) -> NDArray[np.bool_]:
    """For each place along a side, the pixels that its patch covers."""
    size = -(-side // 4)
    starts = np.unique(np.linspace(0, side - size, _PLACES).round())[:, None]
    return np.asarray((starts <= np.arange(side)) & (np.arange(side) < starts + size))


def _smoothing(side: int) -> Heat:
    """Averages over the step between two patches, whose edges would otherwise show."""
    near = np.abs(np.subtract.outer(np.arange(side), np.arange(side))) <= side / (2 * _PLACES + 2)
    return np.asarray(near / near.sum(axis=1, keepdims=True))


def overlaid(pixels: NDArray[np.uint8], heat: Heat) -> NDArray[np.uint8]:
    """The picture in grey, with yellow and then red where it spoke for the class."""
    grey = (pixels if pixels.ndim == 2 else pixels.mean(axis=2))[..., None]
    heat = _smoothing(len(heat)) @ heat @ _smoothing(heat.shape[1]).T
    level = (heat.clip(0) / max(heat.max(), _LEAST_PEAK))[..., None]
    opacity = 0.75 * level
    return np.asarray((1 - opacity) * grey + opacity * (_COLD + level * (_HOT - _COLD)), np.uint8)
