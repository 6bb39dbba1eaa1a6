"""What the training command does once its flags are read."""

import sys
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from cudaconvnet.cli import launchers
from cudaconvnet.cli.console import Console
from cudaconvnet.data.providers.picture_list import PROVIDER
from cudaconvnet.engine.model import Model
from cudaconvnet.engine.team import ALONE, Team
from cudaconvnet.options.settings import Options
from cudaconvnet.outputs import compile_progress
from cudaconvnet.outputs.log_lines import RULE, format_device, format_ending, format_test
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.support.errors import ConvnetError
from cudaconvnet.support.stop_signals import answering_ctrl_c
from cudaconvnet.training import devices, feeding, scores, start
from cudaconvnet.training.job import Job
from cudaconvnet.training.output_files import FeatureFolder

if TYPE_CHECKING:
    from cudaconvnet.recipes.wishes import Wishes

_IMPORTING = "Importing _convnet C++ module"


def run(asked: Options, wishes: "Wishes | None", arguments: Sequence[str], team: Team) -> int:
    """`arguments` are the flags as typed, for starting a rank on each of several GPUs."""
    launches = team is ALONE and not (asked.check_grads or asked.profile or asked.write_features)
    if wishes and launches and (gpus := launchers.gpus_to_launch(asked)):  # or both would prepare a run
        return launchers.launch(gpus, arguments)
    request = team.from_leader(lambda: _request(asked, wishes))  # no other rank need see those files
    options = request.options
    # mpirun shows its ranks a terminal, wherever their output goes. No old script reads a run on files.
    on_terminal = (team is ALONE and sys.stdout.isatty()) or options.dp_type.startswith(PROVIDER)
    if options.check_grads or options.profile or options.write_features:  # these are work for one process
        if not team.leads:
            return 0
        team = ALONE
    elif (
        launches
        and "gpu" not in (asked.given if wishes else ())
        and (gpus := launchers.gpus_to_launch(options))
    ):
        return launchers.launch(gpus, arguments)

    job = Job.open(request, print, team)
    net, open_model = job.start.net, partial(job.open_model, compile_progress.watch)
    lines = list(net.placement_notes())
    if not on_terminal:
        lines = [*([] if request.resumed else net.startup_lines()), *lines, RULE, _IMPORTING]
    print(*(f"{line}\n" for line in lines), sep="", end="", flush=True)
    if options.check_grads:
        return _check_gradients(job)
    if options.profile:
        return _profile(job, open_model())
    if options.test_only:
        _test(job, open_model(), request.resumed, on_terminal)
    elif reason := job.why_finished():
        print(f"Nothing to train: {reason}.")
    elif on_terminal:
        return _train_on_terminal(job, open_model(), team, is_described=bool(wishes and not request.resumed))
    else:
        return _train(job, open_model(), team)
    if options.force_save and team.leads:  # training always ends with a save, so it matters only here
        with closing(job.open_folder()) as folder:
            folder.save(job.start).result()
        print(f"Saved checkpoint to {folder.path}")
    return 0


def _request(asked: Options, wishes: "Wishes | None") -> start.Request:
    if wishes is None:
        return start.resolve(asked)
    from cudaconvnet.cli.progress import format_rows
    from cudaconvnet.recipes.preparation import prepare

    request, choices = prepare(wishes, asked, partial(print, flush=True))
    if choices:  # now, since compiling for a GPU may take a while
        print(format_rows(choices), flush=True)
    return request


def _train(job: Job, model: Model, team: Team) -> int:
    trainer = job.trainer(model, [Console()], job.open_folder()) if team.leads else job.trainer(model)
    with answering_ctrl_c():
        trainer.run()
    print(format_ending(trainer), end="")
    return trainer.signals.exit_status if team.leads else 0


def _train_on_terminal(job: Job, model: Model, team: Team, is_described: bool) -> int:
    from cudaconvnet.cli import progress, summary

    display = progress.ProgressDisplay(not is_described, with_bar=team is ALONE and sys.stdout.isatty())
    trainer = job.trainer(model, [display], job.open_folder()) if team.leads else job.trainer(model)
    with answering_ctrl_c():
        trainer.run()
    if not team.leads:
        return 0
    summary.after_training(trainer, len(job.start.test_history))
    return trainer.signals.exit_status


def _test(job: Job, model: Model, stored: Checkpoint | None, on_terminal: bool) -> None:
    options, net, trainer = job.start.options, job.start.net, job.trainer(model)
    if on_terminal:
        from cudaconvnet.cli import progress, summary
    print(progress.format_start(trainer) if on_terminal else format_device(model.device), flush=True)
    layer = options.write_features
    features = FeatureFolder(options.feature_path, options.data_path) if layer else None
    parts, clock = [], time.perf_counter()
    whole = not options.tests_one_batch(final=True)
    for work, costs in trainer.test_batches(whole):
        if features:
            matrices = work.matrices or job.feed.provider(False).load(work.epoch, work.batch)
            labels = matrices[1].T if len(matrices) > 1 else None
            file = features.write_batch(work.batch, model.features(work.data, layer), labels)
            print(f"Wrote feature file {file}")
        previous, clock = clock, time.perf_counter()
        ending = f" ({clock - previous:.3f} sec)" if net.conventions.detailed_console else ""
        if not on_terminal:
            print(f"batch {work.batch}: {tuple(costs)!r}{ending}", flush=True)
        parts.append(costs)
    if features:
        features.write_meta(options.load_file, net[layer].shape.size)
    test = scores.record_of(*job.start.position[:2], scores.total(parts))
    if not on_terminal:
        print(format_test(test.costs, net, job.start.state))
    if cost := scores.first_nan(test.costs.items()):
        raise ConvnetError(f"the cost {cost!r} is not finite on the test data")
    if on_terminal:
        summary.after_test(trainer, test, stored, by_class=whole and not features)


def _check_gradients(job: Job) -> int:
    from cudaconvnet.engine.gradient_check import check_gradients

    run, training = feeding.whitened(job.start), job.feed.train
    options, device = run.options, devices.choose_device(run.options)
    print(format_device(device))
    matrices = training.load(1, training.batch_range[0])
    passed = check_gradients(run.net, run.state, matrices, device, options.minibatch_size, options.seed or 0)
    return 0 if passed else 1


def _profile(job: Job, model: Model) -> int:
    from cudaconvnet.cli.profile_table import format_profile

    print(format_device(model.device))
    data = job.feed.get(model, True, 1, job.feed.train.batch_range[0]).data
    kernels = model.profile(data, "test" if job.start.options.test_only else "train")
    print(format_profile(kernels, min(model.minibatch, data.cases)))
    return 0
