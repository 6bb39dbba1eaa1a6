"""The engine's settings, and kernels that compile in the background while other work goes on."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from cudaconvnet.engine import native

if TYPE_CHECKING:
    from cudaconvnet._convnet import Compilation, Goal, Graph, Settings

Tier = Literal["plain", "mma", "hopper"]
Watcher = Callable[["Compilation"], None]  # returns once it has ended

_started: "weakref.WeakSet[Compilation]" = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_started.clear)  # which has none of their threads


def settings_for(
    device: native.Device, minibatch: int, tier: Tier, debug: bool, threads: int = 0
) -> "Settings":
    settings: Settings = native.load().Settings(
        minibatch=minibatch,
        gpu=device.gpu,
        precision=device.precision,
        ranks=device.team.connection,
        tier=tier,
        debug=debug,
        threads=threads or device.team.cores,
        **native.stand_in(device.as_gpu),
    )
    return settings


def start(graph: "Graph", settings: "Settings", goals: Sequence["Goal"], learns: bool) -> "Compilation":
    """It goes on for as long as the result is kept. An engine that needs those kernels joins in."""
    compilation: Compilation = native.load().compile_ahead(graph, settings, goals, learns)
    _started.add(compilation)
    return compilation


def wait(compilation: "Compilation") -> None:
    while not compilation.wait_for(0.1):  # in short spells, which Ctrl-C can end
        pass


@atexit.register
def _cancel_all() -> None:
    """NVRTC must not be at work while the process ends."""
    for compilation in list(_started):
        compilation.cancel()
