"""The original's console lines."""

import math
import sys
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from .callbacks import Callback
from .history import Record
from .native import Device
from .net import Net, State, increment_key
from .options import FLAGS, Options
from .training import Trainer

RULE = "=" * 25
TEST_HEADING = f"{'=' * 22}Test output{'=' * 22}"
_THIN_RULE = "-" * 55
_THICK_RULE = "=" * 55


def format_costs(means: Mapping[str, Sequence[float]]) -> str:
    parts = []
    for name, values in means.items():
        parts.append(f"{name}:  {', '.join(f'{value:f}' for value in values)}")
        if not all(map(math.isfinite, values)):
            parts.append("^ got nan or inf!")
            break
    return " ".join(parts)


def format_test(means: Mapping[str, Sequence[float]], net: Net, state: State) -> str:
    """From the line break before `Test output` to the last `Layer` line, which it does not end."""
    return f"\n{TEST_HEADING}\n{format_costs(means)} \n{format_weights(net, state)}"


def format_weights(net: Net, state: State) -> str:
    lines = [f"{_THIN_RULE} "]

    def sizes(key: str) -> str:
        return f"{np.abs(state[key]).mean():e} [{np.abs(state[increment_key(key)]).mean():e}]"

    for layer in net.weight_layers:
        for index, key in enumerate(net.weight_keys(layer.name)):
            lines.append(f"Layer '{layer.name}' weights[{index}]: {sizes(key)}")
        lines[-1] = f"{lines[-1].rstrip()} "
        if layer.biased:
            lines.append(f"Layer '{layer.name}' biases: {sizes(layer.bias_key)} ")
    return "\n".join(lines)


def format_saved(folder: object) -> str:
    return f"\n{_THIN_RULE}\nSaved checkpoint to {folder}\n{_THICK_RULE} "


def format_options(options: Options, given: Collection[str]) -> str:
    rows = {}
    for name, flag in FLAGS.items():
        value = getattr(options, name)
        is_default = value == flag.default and name not in given
        if flag.classic or not is_default:
            text = "" if value is None else flag.kind.write(value)
            rows[flag.help.partition(";")[0]] = f"{text} [DEFAULT]".lstrip() if is_default else text
    width = max(map(len, rows))
    return "\n".join(f"{label:<{width}}: {text}" for label, text in sorted(rows.items()))


def format_device(device: Device) -> str:
    if device.gpu < 0:
        return f"Running on {device.description}"
    return f"Running on CUDA device(s) {device.gpu}\nUsing {device.description}"


def open_console(given: Collection[str] = ()) -> "Console":
    if sys.stdout.isatty():
        from .progress import ProgressConsole

        return ProgressConsole(given)
    return Console(given)


class Console(Callback):
    """Whatever follows a save waits until the file is on the disk, so `Saved checkpoint` is always true."""

    def __init__(self, given: Collection[str] = ()) -> None:
        self._given = given
        self._held: deque[tuple[Future[None], list[str]]] = deque()
        self._in_line = False

    def run_started(self, trainer: Trainer) -> None:
        lines = [RULE, "Training ConvNet", format_options(trainer.options, self._given), RULE]
        lines += [format_device(trainer.model.device), f"Current time: {time.asctime()}"]
        if trainer.folder is not None:
            lines.append(f"Saving checkpoints to {trainer.folder.path}")
        self.write("\n".join([*lines, RULE, ""]))

    def batch_started(self, trainer: Trainer, epoch: int, batch: int) -> None:
        self.write(f"{epoch}.{batch}...")

    def batch_finished(self, trainer: Trainer, record: Record) -> None:
        self.write(f" {format_costs(record.costs)} ")

    def tested(self, trainer: Trainer, record: Record) -> None:
        self.write(format_test(record.costs, trainer.snapshot.net, trainer.snapshot.state))

    def saved(self, trainer: Trainer, writing: Future[None]) -> None:
        assert trainer.folder is not None
        self._held.append((writing, [format_saved(trainer.folder.path)]))

    def batch_ended(self, trainer: Trainer, seconds: float) -> None:
        self.write(f"({seconds:.3f} sec)\n")

    def run_ended(self, trainer: Trainer) -> None:
        self.write("")
        if self._in_line:
            self.show("\n")

    def write(self, text: str) -> None:
        if self._held:
            self._held[-1][1].append(text)
            text = ""
        while self._held and self._oldest_is_saved():
            text += "".join(self._held.popleft()[1])
        if text:
            self._in_line = not text.endswith("\n")
            self.show(text)

    def _oldest_is_saved(self) -> bool:
        """A cancelled save counts once the one that took its place is on the disk."""
        writing = next((writing for writing, _ in self._held if not writing.cancelled()), None)
        return writing is not None and writing.done() and writing.exception() is None

    def show(self, text: str) -> None:
        print(text, end="", flush=True)
