"""The text of a training log, in the original's words."""

import math
import signal
import time
from collections.abc import Mapping, Sequence

import numpy as np

from cudaconvnet.engine.native import Device
from cudaconvnet.net.layers.costs import format_values
from cudaconvnet.net.net import Net, State, increment_key
from cudaconvnet.runs.history import Record
from cudaconvnet.training.loop import Trainer
from cudaconvnet.training.scores import average, score

RULE = "=" * 25
TEST_HEADING = f"{'=' * 22}Test output{'=' * 22}"
AVERAGES_HEADING = f"{'-' * 22}Averages{'-' * 25}"
_THIN_RULE = "-" * 55
_THICK_RULE = "=" * 55


def format_settings(texts: Mapping[str, str]) -> str:
    width = max(map(len, texts), default=0)
    return "\n".join(f"{label:<{width}}: {text.lstrip()}" for label, text in sorted(texts.items()))


def format_start(trainer: Trainer) -> str:
    lines = [RULE, format_device(trainer.model.device), f"Current time: {time.asctime()}"]
    if trainer.folder is not None:
        lines.append(f"Saving checkpoints to {trainer.folder.path}")
    return "\n".join([*lines, RULE])


def format_batch(trainer: Trainer, epoch: int, batch: int) -> str:
    if not trainer.model.net.conventions.detailed_console:
        return f"{epoch}.{batch}..."
    return f"{epoch}.{batch} ({trainer.schedule.progress(epoch, batch, trainer.options.num_epochs):.2%})..."


def format_costs(means: Mapping[str, Sequence[float]], net: Net) -> str:
    parts, costs = [], {cost.name: cost for cost in net.costs}
    for name, values in means.items():
        text = costs[name].format(values, net.data.label_names) if name in costs else format_values(values)
        parts.append(f"{name}:  {text}")
        if not all(map(math.isfinite, values)):
            parts.append("<- error nan or inf!" if net.conventions.detailed_console else "^ got nan or inf!")
        if any(map(math.isnan, values)):
            break
    return " ".join(parts)


def format_test(
    means: Mapping[str, Sequence[float]], net: Net, state: State, recent: Sequence[Record] = ()
) -> str:
    """From the line break before `Test output` to the last `Layer` line, which it does not end.

    A detailed console also gives the average of the `recent` tests.
    """
    lines = ["", TEST_HEADING, f"{format_costs(means, net)} "]
    if net.conventions.detailed_console and recent:
        lines += [AVERAGES_HEADING, f"{format_costs(average(recent), net)} "]
    return "\n".join([*lines, format_weights(net, state)])


def format_weights(net: Net, state: State) -> str:
    lines = [f"{_THIN_RULE} "]

    def sizes(key: str, with_ratio: bool = False) -> str:
        size, step = np.abs(state[key]).mean(), np.abs(state[increment_key(key)]).mean()
        return f"{size:e} [{step:e}]" + (f" [{step / size if size else 0:e}]" if with_ratio else "")

    for layer in net.weight_layers:
        for index, key in enumerate(net.weight_keys(layer.name)):
            lines.append(
                f"Layer '{layer.name}' weights[{index}]: {sizes(key, net.conventions.detailed_console)}"
            )
        lines[-1] = f"{lines[-1].rstrip()} "
        if layer.biased:
            lines.append(f"Layer '{layer.name}' biases: {sizes(layer.bias_key)} ")
    return "\n".join(lines)


def format_saved(folder: object) -> str:
    return f"\n{_THIN_RULE}\nSaved checkpoint to {folder}\n{_THICK_RULE} "


def format_device(device: Device) -> str:
    if device.gpu < 0:
        return f"Running on {device.description}"
    gpus = ", ".join(map(str, device.team.gpus or [device.gpu]))
    return f"Running on CUDA device(s) {gpus}\nUsing {device.description}"


def format_ending(trainer: Trainer) -> str:
    """Whole lines, or none, on how a run ended."""
    if trainer.folder is None:  # as on every rank but the leader
        return ""
    lines = [f"Stopped early: {trainer.stop_reason}."] if trainer.stop_reason else []
    best, folder = trainer.best, trainer.folder.path
    if trainer.options.keep_best and best and (folder / best.file).exists():
        lines.append(f"Best test: {best.score:f} at {best.epoch}.{best.batch}, kept as {folder / best.file}")
    if received := trainer.signals.received:
        lines.append(f'Stopped by {signal.Signals(received).name}. To go on: -f "{folder}"')
    elif trainer.options.clock:
        lines.append(format_clock(trainer))
    return "".join(f"{line}\n" for line in lines)


def format_clock(trainer: Trainer) -> str:
    net, test = trainer.model.net, trainer.test_history[-1]
    value = score(net, test, trainer.options.logreg_name)
    result = f"accuracy {1 - value:.2%}" if net.classifiers else f"cost {value:f}"
    return f"Test {result} on {test.cases} cases, after {trainer.seconds:.3f} sec"
