"""All that a run needs in order to go on, whichever file it came from."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cudaconvnet.data.batch_order import Schedule, Unfinished
from cudaconvnet.data.easy_cases import CaseCosts
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import DataSpec
from cudaconvnet.net.net import Net, State
from cudaconvnet.options.settings import Options, Precision
from cudaconvnet.runs.history import History


class Position(NamedTuple):
    """The last data batch that was trained on, and how many minibatches there have been. All 0 at first."""

    epoch: int = 0
    batch: int = 0
    step: int = 0


class Best(NamedTuple):
    """The best test so far, of those that covered the whole test range."""

    score: float
    epoch: int
    batch: int
    tests_since: int = 0
    test_data: str = ""  # tells one test set from another; formats 1 and 2 do not say
    number: int = 1  # of that set among those that the run has had, each with a file of its own

    @property
    def file(self) -> str:
        return "best" if self.number == 1 else f"best-{self.number}"


def is_best_name(name: str) -> bool:
    return re.fullmatch(r"best(-[0-9]+)?", name) is not None


def new_run_id() -> str:
    return os.urandom(8).hex()


@dataclass(frozen=True, kw_only=True, eq=False)
class Checkpoint:
    net: Net
    state: State
    loss_scale: float | None = None  # of a run in fp16
    options: Options = field(default_factory=Options)
    position: Position = field(default_factory=Position)
    unfinished: Unfinished | None = None  # if the batch of `position` is
    case_costs: CaseCosts = field(default_factory=dict)  # for `skipEasy`
    train_history: History = field(default_factory=History)
    test_history: History = field(default_factory=History)
    best: Best | None = None
    resumed_from: tuple[str, ...] = ()  # the files at which a resume changed how the run learns
    cfg_files: Mapping[str, CfgFile] = field(default_factory=dict)  # "definition" and "parameters", as read
    parameters_origin: str = ""  # the absolute path that the parameter file was last read from
    origin: Mapping[str, Any] = field(default_factory=dict)  # of imported weights; see importing/origins.py
    extra: Mapping[str, Any] = field(default_factory=dict)  # what forks and scripts add to `model_state`
    run: str = field(default_factory=new_run_id)  # only files of the same run are ever pruned
    path: Path | None = None  # the file that it was read from
    classic: bool = False  # whether that file is in the original's format

    @property
    def data(self) -> DataSpec:
        """A file in the original's format gives only sizes."""
        return self.net.data

    @property
    def trained_precision(self) -> Precision:
        """Older formats store it only if it was asked for. Where it is unknown, fp32 does no harm."""
        return self.options.precision or ("bf16" if self.options.device == "cuda" else "fp32")

    @property
    def kept_files(self) -> tuple[str, ...]:
        """Those in the run's folder that it may not prune: the start of each stage, and of this resume."""
        return (*self.resumed_from, self.path.name) if self.path else self.resumed_from

    @property
    def is_best_file(self) -> bool:
        return self.path is not None and is_best_name(self.path.name)

    def next_batch(self, schedule: Schedule) -> tuple[int, int]:
        return schedule.after(*schedule.last_whole(*self.position[:2], self.unfinished))

    def first_non_finite_array(self) -> str | None:
        return next((key for key, values in self.state.items() if not np.isfinite(values).all()), None)
