"""The report's maps of where a net looked."""

import numpy as np
import pytest

from cudaconvnet.outputs.report import heat_maps


def watching(row, column, gain):
    """A net whose log-odds for class 1 are one pixel of the last channel."""

    def predict(images):
        logits = np.stack([np.zeros(len(images)), gain * images[:, -1, row, column].astype(float)], axis=1)
        return (np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)).astype(np.float32)

    return predict


@pytest.mark.parametrize("gain", [0.01, 0.3])  # the second makes the probability 1 in float32
@pytest.mark.parametrize(
    ("shape", "row", "column"), [((3, 32, 32), 5, 22), ((1, 9, 50), 8, 0), ((5, 2, 3), 0, 1)]
)
def test_the_map_peaks_at_the_pixel_that_decides(shape, row, column, gain):
    image, fill = np.full(shape, 200, np.uint8), np.full(shape[0], 99.7)
    heat = heat_maps.occlusion(watching(row, column, gain), image, fill, 1)
    assert heat[row, column] == pytest.approx(100 * gain, rel=1e-4) == heat.max()
    rows, columns = np.indices(shape[1:])
    far = (abs(rows - row) > shape[1] / 4) | (abs(columns - column) > shape[2] / 4)
    assert far.any() and not heat[far].any()
    red, _, blue = heat_maps.overlaid(image[0], heat)[row, column]
    assert red > 200 > 100 > blue


def test_what_speaks_against_the_class_stays_grey():
    image = np.full((1, 8, 8), 200, np.uint8)
    heat = heat_maps.occlusion(watching(3, 3, 0.01), image, np.zeros(1), 0)
    assert heat.min() < 0 and (heat_maps.overlaid(image[0], heat) == 200).all()
