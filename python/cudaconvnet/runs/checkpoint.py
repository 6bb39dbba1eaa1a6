"""Finds, reads and writes checkpoints; see docs/reference/checkpoints.md."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from cudaconvnet.data.batch_order import Unfinished
from cudaconvnet.data.providers.picture_list import LIST_FILE, PROVIDER
from cudaconvnet.net.catalogue import CFG_NAME
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import DataSpec, InputSpec
from cudaconvnet.net.net import Net
from cudaconvnet.options.settings import Options
from cudaconvnet.runs import checkpoint_file, foreign_values
from cudaconvnet.runs.checkpoint_file import DamagedCheckpoint, Tensors, is_new_format
from cudaconvnet.runs.contents import Best, Checkpoint, Position, is_best_name, new_run_id
from cudaconvnet.runs.history import HistoryLog
from cudaconvnet.runs.typed_json import restore
from cudaconvnet.support.errors import ConvnetError, warn

__all__ = ["Best", "Checkpoint", "Position", "is_best_name", "is_new_format", "new_run_id"]

_STATE = "state/"
_CASE_COSTS = "case_costs/"


def number_of(name: str) -> tuple[int, int] | None:
    """The epoch and batch in a checkpoint's file name."""
    match = re.fullmatch(r"([0-9]+)\.([0-9]+)", name)
    return (int(match[1]), int(match[2])) if match else None


def numbered_files(folder: Path) -> list[tuple[tuple[int, int], Path]]:
    """Oldest first."""
    return sorted((n, path) for path in folder.iterdir() if (n := number_of(path.name)) and path.is_file())


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a file of either format, or the newest undamaged one in a run folder."""
    path = Path(path)
    try:
        return _load_newest(path) if path.is_dir() else _load_file(path)
    except OSError as error:
        raise ConvnetError(
            f"cannot read the checkpoint {error.filename or path}: {error.strerror}"
        ) from error


def load_trained(path: str | os.PathLike[str]) -> Checkpoint:
    """For using a run's weights: of a folder, the best checkpoint if the run was asked to keep the best."""
    run = load(path)
    if Path(path).is_dir() and run.options.keep_best and run.best and Path(path, run.best.file).exists():
        return load(Path(path, run.best.file))
    return run


def runs_in(folder: Path) -> list[Path]:
    """The run folders that hold a checkpoint, in this folder or in its sweeps."""
    inside = [*folder.glob("*"), *folder.glob("Sweep__*/*")]
    runs = [path for path in inside if path.is_dir() and os.access(path, os.R_OK) and numbered_files(path)]
    return sorted(runs, key=lambda path: (path.parent, len(path.name), path.name))


def _load_newest(folder: Path) -> Checkpoint:
    files = [path for _, path in numbered_files(folder)]
    if not files:
        runs = runs_in(folder)
        hint = f"; name a run inside it, such as {runs[-1]}" if runs else ""
        raise ConvnetError(f"{folder} holds no checkpoint (a file named EPOCH.BATCH){hint}")
    while True:
        path = files.pop()
        try:
            return _load_file(path)
        except DamagedCheckpoint as error:
            if not files:
                raise
            warn(f"{error}; trying {files[-1].name}, the one before")
        except FileNotFoundError:  # the run is going on, and has just replaced it
            return _load_newest(folder)


def _load_file(path: Path) -> Checkpoint:
    checkpoint_file.refuse_other_formats(path)
    try:
        if is_new_format(path):
            return _from_document(*checkpoint_file.read(path), path)
        from cudaconvnet.runs import classic_checkpoint  # which most commands need not wait for

        return classic_checkpoint.read(path)
    except DamagedCheckpoint:
        raise
    except ConvnetError as error:
        raise ConvnetError(f"{path}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(path, f"its contents make no sense ({error!r})") from error


def write(saved: Checkpoint, path: str | os.PathLike[str], log: HistoryLog | None = None) -> None:
    """With a `log`, the older rows of a long history go there and not into the file."""
    if key := saved.first_non_finite_array():
        raise ConvnetError(f"{key} is not finite, so {path} was not written")
    tensors: dict[str, NDArray[Any]] = {_STATE + key: values for key, values in saved.state.items()}
    tensors |= {f"{_CASE_COSTS}{epoch}": costs for epoch, costs in saved.case_costs.items()}
    histories = {"train": saved.train_history, "test": saved.test_history}
    logged = {name: log.store(name, history) for name, history in histories.items()} if log else {}
    for name, history in histories.items():
        tensors[f"history/{name}"] = history.table(logged[name]["rows"] if logged else 0)
    document = {
        "run": saved.run,
        "net": saved.net.to_json(),
        "data": _data_to_json(saved.data, tensors),
        "options": replace(saved.options, extra={}).stored(),
        "position": saved.position._asdict(),
        "unfinished": saved.unfinished and saved.unfinished._asdict(),
        "best": saved.best and saved.best._asdict(),
        "history": {name: history.widths for name, history in histories.items()},
        "logged_history": logged,
        "resumed_from": saved.resumed_from,
        "cfg": {role: asdict(file) for role, file in saved.cfg_files.items()},
        "parameters_origin": saved.parameters_origin,
        "origin": saved.origin,
        "loss_scale": saved.loss_scale,
        "extra_options": foreign_values.pack(saved.options.extra, tensors),
        "extra_state": foreign_values.pack(saved.extra, tensors),
    }
    checkpoint_file.write(Path(path), document, tensors, run=saved.run, zipped=saved.options.zip_save)


def _loss_scale(stored: object) -> float | None:
    scale: float | None = restore(float | None, stored)
    if scale is not None and not (math.frexp(scale)[0] == 0.5 and 2**-100 < scale < 2**100):
        raise ValueError(f"{scale} is no loss scale")
    return scale


def _from_document(document: Mapping[str, Any], tensors: Tensors, path: Path) -> Checkpoint:
    net = Net.from_json(document["net"], _data_from_json(document["data"], tensors))
    state = {key.removeprefix(_STATE): values for key, values in tensors.items() if key.startswith(_STATE)}
    net.check_state(state)
    log, logged = HistoryLog(path.parent), document.get("logged_history", {})
    train, test = (
        log.whole(name, document["history"][name], logged.get(name), tensors[f"history/{name}"])
        for name in ("train", "test")
    )
    options = _where_it_is(Options.from_stored(document["options"]), path.parent)
    extra_options = {**options.extra, **foreign_values.unpack(document["extra_options"], tensors)}
    unfinished = restore(Unfinished | None, document.get("unfinished"))
    if unfinished and unfinished.done >= unfinished.steps:
        raise ValueError(f"a batch of {unfinished.steps} minibatches has no rest after {unfinished.done}")
    return Checkpoint(
        net=net,
        state=state,
        loss_scale=_loss_scale(document.get("loss_scale")),
        options=replace(options, extra=extra_options),
        position=Position(*(restore(int, document["position"][name]) for name in Position._fields)),
        unfinished=unfinished,
        case_costs={
            int(key.removeprefix(_CASE_COSTS)): costs.ravel()
            for key, costs in tensors.items()
            if key.startswith(_CASE_COSTS)
        },
        train_history=train,
        test_history=test,
        best=restore(Best | None, document["best"]),
        resumed_from=restore(tuple[str, ...], document.get("resumed_from", ())),
        cfg_files=restore(dict[str, CfgFile], document["cfg"]),
        parameters_origin=restore(str, document.get("parameters_origin", "")),
        origin=dict(document.get("origin", {})),
        extra=foreign_values.unpack(document["extra_state"], tensors),
        run=str(document["run"]),
        path=path,
    )


def _where_it_is(options: Options, folder: Path) -> Options:
    """A run on picture files has its list and its cfg with it, or with its sweep, wherever that has moved."""
    if not options.dp_type.startswith(PROVIDER):
        return options
    places = [folder, *([folder.absolute().parent] if folder.name.startswith("setting-") else [])]
    if (home := next((place for place in places if (place / LIST_FILE).is_file()), None)) is None:
        return options
    has_cfg = Path(options.layer_def) == Path(options.data_path, CFG_NAME)
    return replace(
        options, data_path=str(home), layer_def=str(home / CFG_NAME) if has_cfg else options.layer_def
    )


def _data_to_json(data: DataSpec, tensors: dict[str, NDArray[Any]]) -> dict[str, Any]:
    stored = asdict(data)
    for index, spec in stored["inputs"].items():
        for key in "framing", "channels_last":
            if not spec[key]:  # the first release cannot pass over it
                del spec[key]
        if (mean := spec.pop("mean")) is not None:
            tensors[f"mean/{index}"] = mean
    return stored


def _data_from_json(stored: Mapping[str, Any], tensors: Tensors) -> DataSpec:
    inputs = {}
    for index, entries in stored["inputs"].items():
        spec, mean = restore(InputSpec, {"deep_range": None} | entries), tensors.get(f"mean/{index}")
        inputs[int(index)] = spec if mean is None else replace(spec, mean=mean.reshape(spec.shape))
    data: DataSpec = restore(DataSpec, {**stored, "inputs": {}})
    return replace(data, inputs=inputs)
