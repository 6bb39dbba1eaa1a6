"""Holds the fast kernels to the plain ones, before their first run on an architecture that we never had."""

import hashlib
import math
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from cudaconvnet.engine import native
from cudaconvnet.engine.native import Device
from cudaconvnet.engine.team import ALONE
from cudaconvnet.support.errors import ConvnetError

TRIED_CAPABILITIES = {90}


def check(device: Device) -> None:
    if device.gpu >= 0:
        _check_once(replace(device, team=ALONE, as_gpu=None, description=""))


@cache
def _check_once(device: Device) -> None:
    engine = native.load()
    gpu = engine.list_gpus()[device.gpu]
    if gpu.capability in TRIED_CAPABILITIES:
        return
    # Another compiler, driver or build of ours makes other code.
    built = Path(engine.__file__).stat()
    setting = gpu.name, device.precision, engine.driver_version(), engine.nvrtc_version()
    digest = hashlib.sha256(repr((*setting, built.st_size, built.st_mtime_ns)).encode()).hexdigest()
    mark = native.kernel_cache() / f"passed-{digest[:16]}"
    if mark.is_file():
        return
    from cudaconvnet.engine import trial_nets

    for trial in trial_nets.CHAINS, trial_nets.TILES:
        if (found := trial_nets.difference(trial, device)) > trial_nets.TOLERANCE:
            fault = f"differs by {found:.0%} from the plain kernels'" if found < math.inf else "gives nan"
            raise ConvnetError(
                f"on the {gpu.name}, one step of our {trial.family} {fault}, so nothing was run. We have "
                f"never had a GPU of compute capability {gpu.capability / 10}: please report this, with the "
                "output of `convnet doctor --speed`. Meanwhile use --kernels=plain or --device=cpu"
            )
    with suppress(OSError):  # the next process then checks again
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
