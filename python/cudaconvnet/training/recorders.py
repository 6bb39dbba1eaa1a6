"""A run's costs for other programs: JSON Lines in the run folder, and TensorBoard events."""

import importlib
import json
import math
import time
from pathlib import Path

from cudaconvnet.runs.history import Record
from cudaconvnet.support.errors import ConvnetError, warn
from cudaconvnet.training.loop import Callback, Trainer

METRICS_FILE = "metrics.jsonl"


class _Recorder(Callback):
    def batch_finished(self, trainer: Trainer, record: Record) -> None:
        self.write("train", trainer, record)

    def tested(self, trainer: Trainer, record: Record) -> None:
        self.write("test", trainer, record)

    def write(self, kind: str, trainer: Trainer, record: Record) -> None:
        raise NotImplementedError


class JsonLines(_Recorder):
    def __init__(self, folder: Path, step: int) -> None:
        self._file = (folder / METRICS_FILE).open("ab", buffering=0)
        self._file.truncate(_length_up_to(folder / METRICS_FILE, step))

    def run_ended(self, trainer: Trainer) -> None:
        self._file.close()

    def write(self, kind: str, trainer: Trainer, record: Record) -> None:
        if self._file.closed:
            return
        line = {
            "kind": kind,
            "epoch": record.epoch,
            "batch": record.batch,
            "step": trainer.position.step,
            "cases": record.cases,
            "costs": {
                name: [v if math.isfinite(v) else None for v in vs] for name, vs in record.costs.items()
            },
            "rate_factor": trainer.options.rate_factor(record.epoch),
            "time": round(time.time(), 4),
        }
        try:
            self._file.write(json.dumps(line).encode() + b"\n")
        except OSError as error:  # no reason to stop: checkpoints hold the history too
            warn(f"{METRICS_FILE} ends here: {error.strerror}")
            self._file.close()


def _length_up_to(path: Path, step: int) -> int:
    """The bytes that a checkpoint at this step vouches for. A killed run may have written more."""
    length = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            length += len(line)
    return length


class TensorBoard(_Recorder):
    def __init__(self, folder: Path, step: int) -> None:
        try:
            library = importlib.import_module("tensorboardX")
        except ImportError as error:
            raise ConvnetError(
                "--tensorboard needs an extra: pip install 'cudaconvnet[tensorboard]'"
            ) from error
        self._writer = library.SummaryWriter(str((folder / "tensorboard").resolve()), purge_step=step + 1)

    def run_ended(self, trainer: Trainer) -> None:
        self._writer.close()

    def write(self, kind: str, trainer: Trainer, record: Record) -> None:
        for name, values in record.costs.items():
            for label, value in zip(("cost", "error"), values, strict=False):
                if math.isfinite(value):
                    self._writer.add_scalar(f"{name}/{kind}_{label}", value, trainer.position.step)
