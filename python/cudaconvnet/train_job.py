"""What the training command does once its flags are read."""

import signal
from collections.abc import Mapping
from typing import Any

from . import checkpoint, command_line, console, session
from .checkpoint import Checkpoint
from .errors import ConvnetError
from .feed import Feed
from .model import Model
from .options import Options
from .run_folder import BEST_FILE
from .stop_signals import answering_ctrl_c
from .training import Trainer, first_non_finite, record_of, total


def run(given: Mapping[str, Any]) -> int:
    resumed = checkpoint.load(given["load_file"]) if given.get("load_file") else None
    options = _options(given, resumed)
    cfg_files = None if resumed else session.read_cfg_files(options)
    options = session.settle(options, resumed, cfg_files)

    test = None if options.check_grads or options.profile else session.open_data(options, test=True)
    training = test if test and options.test_only else session.open_data(options, test=False, resumed=resumed)
    start = session.starting_point(options, training.spec, resumed, cfg_files)
    if resumed is None:
        print("\n".join(start.net.startup_lines()))
    print(f"{console.RULE}\nImporting _convnet C++ module", flush=True)

    feed = Feed(training, test)
    if options.check_grads:
        return _check_gradients(start, feed)
    if test and not options.test_only and (reason := session.why_finished(start, feed)):
        print(f"Nothing to train: {reason}.")
        return 0
    model = session.open_engine(start, feed, resumed is not None and not given.keys() & {"device", "gpu"})
    if options.profile:
        return _profile(model, feed, options)
    if options.test_only:
        return _test(start, model, feed)
    return train(session.open_trainer(start, model, feed, [console.open_console(given)]))


def _options(given: Mapping[str, Any], resumed: Checkpoint | None) -> Options:
    return (
        command_line.resumed_options(given, resumed.options) if resumed else command_line.new_options(given)
    )


def train(trainer: Trainer) -> int:
    """Runs it, says why it ended, and returns the exit status."""
    with answering_ctrl_c():
        trainer.run()
    assert trainer.folder is not None
    if trainer.stop_reason:
        print(f"Stopped early: {trainer.stop_reason}.")
    if trainer.options.keep_best and (best := trainer.best):
        file = trainer.folder.path / BEST_FILE
        print(f"Best test: {best.score:f} at {best.epoch}.{best.batch}, kept as {file}")
    if received := trainer.signals.received:
        print(f'Stopped by {signal.Signals(received).name}. To go on: -f "{trainer.folder.path}"')
        return 128 + received
    return 0


def _test(start: Checkpoint, model: Model, feed: Feed) -> int:
    print(console.format_device(model.device))
    parts = []
    for batch, costs in Trainer(start, model, feed).test_batches():
        print(f"batch {batch}: {tuple(costs)!r}", flush=True)
        parts.append(costs)
    means = record_of(0, 0, total(parts)).costs
    print(console.format_test(means, start.net, start.state))
    if cost := first_non_finite(means.items()):
        raise ConvnetError(f"the cost {cost!r} is not finite on the test data")
    return 0


def _check_gradients(start: Checkpoint, feed: Feed) -> int:
    from .gradient_check import check_gradients

    options, device = start.options, session.choose_device(start.options)
    print(console.format_device(device))
    matrices = feed.train.load(1, feed.train.batch_range[0])
    passed = check_gradients(
        start.net, start.state, matrices, device, options.minibatch_size, options.seed or 0
    )
    return 0 if passed else 1


def _profile(model: Model, feed: Feed, options: Options) -> int:
    from .profile_table import format_profile

    print(console.format_device(model.device))
    data = feed.get(model, True, 1, feed.train.batch_range[0]).data
    kernels = model.profile(data, "test" if options.test_only else "train")
    print(format_profile(kernels, min(model.minibatch, data.cases)))
    return 0
