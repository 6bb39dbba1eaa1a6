"""MNIST and its look-alikes, from their four IDX files."""

import gzip
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cudaconvnet.data.providers.as_trained import ClassOrder
from cudaconvnet.data.providers.base import Matrix
from cudaconvnet.data.providers.folder import require_folder
from cudaconvnet.data.providers.image_batches import labelled
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.support.errors import ConvnetError
from cudaconvnet.support.pickles import MAX_UNPACKED_BYTES

_BATCH_CASES = 10_000


def _read_idx(folder: Path, name: str, axes: int) -> tuple[Path, Matrix]:
    # Some tools unpack `train-images-idx3-ubyte.gz` as `train-images.idx3-ubyte`.
    stems = f"{name}-idx{axes}-ubyte", f"{name}.idx{axes}-ubyte"
    paths = (folder / (stem + ending) for stem in stems for ending in ("", ".gz"))
    if not (path := next(filter(Path.is_file, paths), None)):
        raise ConvnetError(f"{folder}: expected {stems[0]} or {stems[0]}.gz, found neither")
    try:
        with path.open("rb") as raw:
            # By content, since browsers unpack a download and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            header, magic = file.read(4 + 4 * axes), bytes([0, 0, 8, axes])
            if len(header) < 4 + 4 * axes or not header.startswith(magic):
                found = header.hex(" ") or "an empty file"
                raise ConvnetError(f"{path}: expected an IDX header from {magic.hex(' ')}, found {found}")
            shape = struct.unpack(f">{axes}I", header[4:])
            if not 0 < (size := math.prod(shape)) <= MAX_UNPACKED_BYTES:
                raise ConvnetError(f"{path}: shape {shape} is empty, or above {MAX_UNPACKED_BYTES >> 30} GiB")
            data = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ConvnetError(f"{path}: the file is truncated, damaged or unreadable ({error})") from error
    if len(data) != size:
        found = f"{len(data):,}; the file seems to be truncated" if len(data) < size else "more"
        raise ConvnetError(f"{path}: expected {size:,} bytes for shape {shape}, found {found}")
    return path, np.frombuffer(data, np.uint8).reshape(shape)


class Mnist:
    """The training set in batches of 10,000 from number 1, and the test set after them."""

    static = True

    def __init__(self, path: Path, batch_range: Sequence[int], trained: DataSpec | None) -> None:
        require_folder(path)
        self._path, self.batch_range = path, batch_range
        self._labels = {part: _read_idx(path, f"{part}-labels", 1) for part in ("train", "t10k")}
        self._images = {"t10k": _read_idx(path, "t10k-images", 3)}  # the larger file waits until it is needed
        self._shape = Shape(1, *self._images["t10k"][1].shape[1:])
        train, test = (
            [(part, slice(first, first + _BATCH_CASES)) for first in range(0, len(labels), _BATCH_CASES)]
            for part, (_, labels) in self._labels.items()
        )
        self._batches = dict(enumerate(train + test, 1))
        if missing := [number for number in batch_range if number not in self._batches]:
            raise ConvnetError(
                f"{path}: there is no batch {missing[0]}; the training set is batches 1-{len(train)} "
                f"and the test set {len(train) + 1}-{len(self._batches)}"
            )
        classes = max(10, *(int(labels.max()) + 1 for _, labels in self._labels.values()))
        self._classes = ClassOrder(tuple(map(str, range(classes))), trained)
        pixels = InputSpec(shape=self._shape, element="uint8", scale=1 / 255)
        self.spec = labelled(pixels, self._classes.names)

    def numbers(self) -> tuple[list[int], list[int]]:
        """Of all the batches, and of the test set's."""
        return list(self._batches), [number for number, (part, _) in self._batches.items() if part == "t10k"]

    def load(self, epoch: int, batch_number: int) -> list[Matrix]:
        part, rows = self._batches[batch_number]
        if part not in self._images:
            self._images[part] = _read_idx(self._path, f"{part}-images", 3)
        (file, images), (label_file, labels) = self._images[part], self._labels[part]
        if images.shape != (expected := (len(labels), *self._shape[1:])):
            raise ConvnetError(
                f"{file}: expected shape {expected}, an image of the test set's size for each label in "
                f"{label_file.name}, found {images.shape}"
            )
        pixels = images[rows].reshape(-1, self._shape.size)
        return [pixels, self._classes.renumbered(labels[rows, None].astype(np.float32))]
