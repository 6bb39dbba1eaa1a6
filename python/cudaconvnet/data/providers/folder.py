"""A data folder in the original's format, or in either layout of the CIFAR-10 download."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.data.providers import checks
from cudaconvnet.data.providers.base import Matrix
from cudaconvnet.support import pickles
from cudaconvnet.support.errors import ConvnetError

META_FILE = "batches.meta"
TEST_LIST = "test-files.txt"  # make-data's, with the pictures of the test batches in order
_TEXT_META_FILE = "batches.meta.txt"
_TEST_BATCH = 6


def require_folder(path: Path) -> None:
    if not path.is_dir():
        problem = "is a file, not a folder" if path.exists() else "does not exist"
        raise ConvnetError(
            f"the data path {path} {problem}; `convnet fetch-data` and `convnet make-data` make data folders"
        )


def read_meta(path: Path) -> dict[Any, Any]:
    require_folder(path)
    if (path / META_FILE).exists():
        meta = pickles.load(path / META_FILE)
        if not isinstance(meta, dict):
            raise ConvnetError(f"{path / META_FILE}: expected a dict, found a {type(meta).__name__}")
        return {key.decode("latin1") if isinstance(key, bytes) else key: value for key, value in meta.items()}
    if (path / _TEXT_META_FILE).is_file():
        lines = (path / _TEXT_META_FILE).read_text("utf-8-sig", "replace").splitlines()
        return {"label_names": [line.strip() for line in lines if line.strip()]}
    inner = sorted(path.glob(f"*/{META_FILE}*"))
    hint = f"; did you mean {inner[0].parent}?" if inner else ""
    raise ConvnetError(f"{path}: expected the file {META_FILE} in the data folder, found none{hint}")


class DataFolder:
    """Its meta file, whose values are checked as they are asked for, and its batches by number."""

    def __init__(self, path: Path) -> None:
        self.path, self.meta, self.where = path, read_meta(path), str(path / META_FILE)
        tests = [path / name for name in ("test_batch", "test_batch.bin") if (path / name).is_file()]
        self.batches = {_TEST_BATCH: tests[0]} if tests else {}  # CIFAR-10's test set
        for file in sorted(path.glob("data_batch_*"), reverse=True):  # a pickle wins over its .bin twin
            if match := re.fullmatch(r"data_batch_(0|[1-9][0-9]*)(\.bin)?", file.name):
                self.batches[int(match[1])] = file

    def require(self, numbers: Sequence[int]) -> list[Path]:
        present = sorted(self.batches)
        if missing := [number for number in numbers if number not in self.batches]:
            found = ", ".join(map(str, present if len(present) < 12 else [*present[:9], "...", present[-1]]))
            raise ConvnetError(
                f"{self.path / f'data_batch_{missing[0]}'}: expected batch {missing[0]}, but the file is "
                f"missing; the folder has {f'batches {found}' if present else 'no batches'}"
            )
        return [self.batches[number] for number in numbers]

    def entry(self, key: str) -> tuple[Any, str]:
        """A value of the meta file, and what a message calls it."""
        return checks.entry(self.meta, key, self.where), f"{self.where}: {key!r}"

    def numbers(self, key: str) -> Matrix:
        return checks.numbers(*self.entry(key))

    def whole_number(self, key: str) -> int:
        number = self.numbers(key)
        if number.size != 1 or not float(number.item()).is_integer():
            raise self.unexpected(key, "a whole number", f"{self.meta[key]!r:.60}")
        return int(number.item())

    def unexpected(self, key: str, expected: str, found: object) -> ConvnetError:
        return ConvnetError(f"{self.where}: {key!r}: expected {expected}, found {found}")


def mean_of_cases(batches: Iterable[Matrix]) -> NDArray[np.float32]:
    total, cases = np.zeros(1), 0
    for pixels in batches:
        fits_32_bits = pixels.dtype == np.uint8 and len(pixels) < 1 << 24  # exact, and faster than float64
        total = total + pixels.sum(axis=0, dtype=np.uint32 if fits_32_bits else np.float64)
        cases += len(pixels)
    return (total / cases).astype(np.float32)


def batch_pickle(pixels: Matrix, labels: Sequence[int]) -> bytes:
    """A batch file for pixels of (cases, features). Each case stays contiguous, as the engine wants it."""
    return pickles.dumps({"data": pixels.T, "labels": list(labels)})


def meta_pickle(mean: Matrix, label_names: Sequence[str], **extra: object) -> bytes:
    meta = {
        "label_names": list(label_names),
        "num_vis": mean.size,
        "data_mean": mean.astype(np.float32).reshape(-1, 1),
        "data_mean_computed": True,
    }
    return pickles.dumps(meta | extra)


def write_cifar(folder: Path, batches: Sequence[tuple[Matrix, Sequence[int]]], names: Sequence[str]) -> None:
    """Pixels and labels as batches from number 1. The last is for testing, and has no part in the mean."""
    for number, batch in enumerate(batches, 1):
        (folder / f"data_batch_{number}").write_bytes(batch_pickle(*batch))
    mean = mean_of_cases(pixels for pixels, _ in batches[:-1])
    (folder / META_FILE).write_bytes(meta_pickle(mean, names, dp_type="cifar"))
