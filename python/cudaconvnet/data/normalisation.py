"""Measures each channel's mean and deviation, for the data layers that have `normalize=1`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.data.providers import Matrix
from cudaconvnet.engine.gpu_arrays import GpuArray
from cudaconvnet.net.layers import Data
from cudaconvnet.net.net import Net
from cudaconvnet.support.errors import ConvnetError

# Enough for all of CIFAR-10. More would change no statistic that matters, and only delay a large run.
_MOST_VALUES = 1 << 28
# The squares of this many bytes add up to less than 2^32.
_CASES_AT_ONCE = 1 << 16

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # means and deviations


def unmeasured(net: Net) -> dict[str, tuple[int, int]]:
    """The dataIdx and the channels of each layer that still lacks its statistics."""
    waiting = [layer for layer in net.data_layers if layer.normalised and not layer.means]
    return {layer.name: (layer.index, net.input_shape(layer).channels) for layer in waiting}


def with_statistics(net: Net, found: dict[str, Statistics]) -> Net:
    layers = [
        replace(layer, means=found[layer.name][0], deviations=found[layer.name][1])
        if isinstance(layer, Data) and layer.name in found
        else layer
        for layer in net.layers
    ]
    return replace(net, layers=tuple(layers))


def with_any_statistics(net: Net) -> Net:
    """For planning, in which their values play no part."""
    found = {name: ((1.0,) * channels, (2.0,) * channels) for name, (_, channels) in unmeasured(net).items()}
    return with_statistics(net, found) if found else net


def measure(batches: Iterable[Sequence[Matrix]], index: int, channels: int) -> Statistics:
    """Over the first cases of matrix `index`. A constant channel gets a deviation of 1."""
    counts: list[int] = []
    means, variances = [], []
    for matrices in batches:
        features = matrices[index].shape[1]
        wanted = max(_MOST_VALUES // features, 1) - sum(counts)
        matrix = matrices[index][:wanted]
        for first in range(0, len(matrix), _CASES_AT_ONCE):
            piece = matrix[first : first + _CASES_AT_ONCE]
            mean, variance = _moments(piece)
            counts.append(len(piece))
            means.append(mean.reshape(channels, -1))
            variances.append(variance.reshape(channels, -1))
        if len(matrix) == wanted:
            break

    def overall(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.average(values.mean(axis=2), axis=0, weights=counts))

    mean = overall(np.array(means))
    variance = overall(np.array(variances) + np.square(np.array(means) - mean[:, None]))
    if not np.isfinite(variance).all():
        raise ConvnetError(f"matrix {index} of the training data is not finite, so it cannot be normalised")
    deviation = np.sqrt(variance)
    deviation[deviation <= np.maximum(1e-7 * np.abs(mean), 1e-30)] = 1
    return _as_float32(mean), _as_float32(deviation)


def _moments(matrix: Matrix | GpuArray) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each feature's mean and variance. Bytes are summed as integers, which is exact and far quicker."""
    if isinstance(matrix, GpuArray):
        return matrix.moments()
    if matrix.dtype != np.uint8:
        return matrix.mean(axis=0, dtype=np.float64), matrix.var(axis=0, dtype=np.float64)
    mean = matrix.sum(axis=0, dtype=np.uint32) / len(matrix)
    return mean, np.einsum("cf,cf->f", matrix, matrix, dtype=np.uint32) / len(matrix) - np.square(mean)


def _as_float32(values: NDArray[np.float64]) -> tuple[float, ...]:
    """With no more digits than the engine keeps, for they are stored as text."""
    return tuple(float(str(value)) for value in values.astype(np.float32))
