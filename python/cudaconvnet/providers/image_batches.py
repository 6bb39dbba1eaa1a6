"""The providers over folders of image batches: `cifar`, `image-set` and their cropping twins."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from cudaconvnet.errors import ConvnetError
from cudaconvnet.inputs import DataSpec, Fit, InputSpec, Shape, View
from cudaconvnet.providers import checks
from cudaconvnet.providers.base import Matrix
from cudaconvnet.providers.folder import META_FILE, BatchFolder, read_meta

CIFAR_SHAPE = Shape(3, 32, 32)
IMAGE_SET_VERSION = 1


class ImageBatches:
    static = True

    def __init__(
        self,
        folder: BatchFolder,
        batch_range: Sequence[int],
        *,
        border: int | None,
        mirror: bool = True,
        shuffle: bool = False,
        fit: Fit = "crop",
    ) -> None:
        folder.require(batch_range)
        self._folder, self.batch_range = folder, batch_range
        mean, computed = folder.mean()
        pixels = InputSpec(
            shape=Shape(*mean.shape), element=folder.element(), mean=mean, mean_computed=computed, fit=fit
        )
        self.spec = DataSpec(
            inputs={
                0: pixels if border is None else _cropped(pixels, border, mirror),
                1: InputSpec(shape=Shape(1, 1, 1)),
            },
            classes=len(folder.label_names),
            label_names=folder.label_names,
            views=() if border is None else corner_views(border, mirror),
            shuffle=shuffle,
        )

    def load(self, epoch: int, batch_number: int) -> list[Matrix]:
        self._folder.require([batch_number])
        file = self._folder.files[batch_number]
        pixels, labels = file.read()
        with np.errstate(invalid="ignore"):
            converted = pixels.astype(self.spec.inputs[0].element, copy=False)
        if converted is not pixels and not np.array_equal(converted, pixels):
            raise ConvnetError(
                f"{file.path}: expected whole numbers from 0 to 255, as in the folder's other batches, "
                f"found values from {pixels.min():g} to {pixels.max():g} that are not; store all in one type"
            )
        return [converted, labels]


def corner_views(border: int, mirror: bool = True) -> tuple[View, ...]:
    far = 2 * border
    offsets = (0, 0), (0, far), (border, border), (far, 0), (far, far)
    return tuple(View(*offset, flip) for flip in ([False, True] if mirror else [False]) for offset in offsets)


def _cropped(whole: InputSpec, border: int, mirror: bool) -> InputSpec:
    channels, height, width = whole.shape
    if not 0 <= 2 * border < min(height, width):
        raise ConvnetError(
            f"--crop-border={border} does not suit images of {width}x{height} pixels: "
            f"it must be from 0 to {(min(height, width) - 1) // 2}"
        )
    assert whole.mean is not None
    return replace(
        whole,
        shape=Shape(channels, height - 2 * border, width - 2 * border),
        stored=whole.shape,
        mean=whole.mean[:, border : height - border, border : width - border].copy(),
        random_crop=True,
        random_mirror=mirror,
    )


def open_cifar(path: Path, batch_range: Sequence[int], border: int | None) -> ImageBatches:
    return ImageBatches(BatchFolder(path, read_meta(path), CIFAR_SHAPE), batch_range, border=border)


def open_image_set(path: Path, batch_range: Sequence[int], border: int | None) -> ImageBatches:
    """Batches from `convnet make-data`, whose meta file states their geometry."""
    meta, where = read_meta(path), str(path / META_FILE)
    shape = checks.numbers(checks.entry(meta, "image_shape", where), f"{where}: 'image_shape'")
    if shape.shape != (3,) or shape.dtype.kind == "f" or shape.min() < 1:
        raise ConvnetError(f"{where}: expected 'image_shape' to be (channels, height, width), found {shape}")
    version, fit = meta.get("image_set_version", IMAGE_SET_VERSION), meta.get("fit", "crop")
    if str(version) != str(IMAGE_SET_VERSION) or str(fit) not in get_args(Fit):
        raise ConvnetError(f"{where}: a newer cudaconvnet wrote it (version {version}, fit {fit!r}); upgrade")
    folder = BatchFolder(path, meta, Shape(*shape.tolist()))
    mirror = meta.get("mirror") is not False
    return ImageBatches(folder, batch_range, border=border, mirror=mirror, shuffle=True, fit=fit)
