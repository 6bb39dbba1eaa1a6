"""Puts a net on the device that its options name."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from cudaconvnet.data import normalisation
from cudaconvnet.engine import compiling, first_run, native
from cudaconvnet.engine.lowering import lower
from cudaconvnet.engine.model import Model
from cudaconvnet.engine.native import Device
from cudaconvnet.engine.phases import Phases
from cudaconvnet.engine.team import ALONE, Team
from cudaconvnet.net.net import Net
from cudaconvnet.options.settings import Options
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.support.errors import ConvnetError, warn
from cudaconvnet.training.ranks.connecting import choose_own_device, device_for

if TYPE_CHECKING:
    from cudaconvnet._convnet import Compilation


def choose_device(options: Options, team: Team = ALONE) -> Device:
    """What the command does not state came from a checkpoint, perhaps written on another machine."""
    inherited = not options.given & {"device", "gpu"}
    if team is not ALONE:
        return choose_own_device(options, team, inherited)
    try:
        return device_for(options, options.device, (*options.gpu, -1)[0])
    except ConvnetError:
        if not inherited:
            raise
    device = device_for(options, "auto", -1)
    warn("the GPU that the checkpoint names is not here, so the device is chosen anew")
    return device


def compile_ahead(options: Options, net: Net) -> "Future[Compilation | None]":
    """Begins a new net's training kernels, while its weights are drawn, its data read and the GPU opened."""

    def start() -> "Compilation | None":
        device = native.choose_device(
            options.device, (*options.gpu, -1)[0], options.precision, options.as_gpu, stated=False
        )
        if device.gpu < 0:
            return None
        settings = compiling.settings_for(device, options.minibatch_size, options.kernels, options.debug)
        program = lower(normalisation.with_any_statistics(net))
        goals = [phase.goal() for phase in Phases(net, program).earliest()]
        return compiling.start(program.graph(), settings, goals, learns=True)

    # Nobody asks for the result. Whoever opens the model meets any fault again, and reports it.
    thread = ThreadPoolExecutor(1, "planner")
    started = thread.submit(start)
    thread.shutdown(wait=False)
    return started


def open_model(start: Checkpoint, device: Device) -> Model:
    options = start.options
    if options.kernels != "plain":
        first_run.check(device)
    model = Model(
        start.net,
        start.state,
        device,
        options.minibatch_size,
        options.seed or 0,
        options.kernels,
        options.debug,
        options.threads,
    )
    model.loss_scale = start.loss_scale
    return model
