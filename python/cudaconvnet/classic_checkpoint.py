"""Reads a checkpoint of the original."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import pickles
from .checkpoint import Checkpoint, Position
from .checkpoint_file import DamagedCheckpoint
from .classic_layers import from_classic
from .errors import ConvnetError, warn
from .history import History, Record
from .options import FLAGS, Options
from .schedule import Schedule

_KNOWN_STATE = ("layers", "epoch", "batchnum", "train_outputs", "test_outputs")


def read(path: Path) -> Checkpoint:
    try:
        contents = pickles.load(path)
    except ConvnetError as error:
        raise DamagedCheckpoint(path, str(error).removeprefix(f"{path}: ")) from error
    if not (
        isinstance(contents, dict) and isinstance(contents.get("model_state"), dict) and "op" in contents
    ):
        raise DamagedCheckpoint(path, "it is a pickle, but without a checkpoint's 'model_state' and 'op'")
    try:
        values = {name: option.value for name, option in contents["op"].options.items()}
        return replace(from_model_state(contents["model_state"], options_of(values)), path=path, classic=True)
    except ConvnetError as error:
        raise ConvnetError(f"{path}: {error}") from error
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(path, f"its contents make no sense ({error!r})") from error


def options_of(values: Mapping[str, Any]) -> Options:
    """A fork's own option is only kept, even if one of ours has the same name."""
    known, extra = {}, {}
    for name, value in values.items():
        flag = FLAGS.get(name)
        if flag is None or not flag.classic:
            extra[name] = value
        elif not flag.once and not isinstance(value, pickles.StandIn):  # a default never evaluated
            try:
                known[name] = getattr(Options.from_stored({name: value}), name)
            except ConvnetError as error:
                warn(f"the checkpoint's {error}; taking the default")
    return Options(**known, extra=extra)


def from_model_state(stored: Mapping[str, Any], options: Options) -> Checkpoint:
    if isinstance(stored["layers"], dict):
        raise ConvnetError("cuda-convnet2 wrote it, and its checkpoints are not supported")
    net, state = from_classic(stored["layers"])
    epoch, batch = int(stored["epoch"]), int(stored["batchnum"])
    schedule = Schedule(options.train_batch_range or (batch,))
    done, frequency = schedule.batches_done(epoch, batch), options.testing_freq
    train = _history(stored.get("train_outputs", ()), schedule, done, 1)
    test = _history(stored.get("test_outputs", ()), schedule, done - done % frequency, frequency)
    steps = sum(-(-record.cases // options.minibatch_size) for record in train)
    return Checkpoint(
        net=net,
        state=state,
        options=options,
        position=Position(epoch, batch, steps),
        train_history=train,
        test_history=test,
        extra={name: value for name, value in stored.items() if name not in _KNOWN_STATE},
    )


def _history(outputs: Sequence[Any], schedule: Schedule, last: int, interval: int) -> History:
    """The original does not say when each was measured, so count back from the last."""
    history = History()
    for number, (costs, cases, *_) in enumerate(outputs, start=1):
        epoch, batch = schedule.batch_at(max(1, last - (len(outputs) - number) * interval))
        means = {str(name): tuple(map(float, values)) for name, values in costs.items()}
        history.append(Record(epoch, batch, int(cases), means))
    return history
