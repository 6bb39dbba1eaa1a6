"""Times our step as training runs it: whole resident batches of uint8 pixels, with the next one queued."""

import math
import time
from dataclasses import replace
from typing import Any

from cudaconvnet.cli.profile_table import format_profile
from cudaconvnet.engine import native
from cudaconvnet.engine.model import Model, Visit
from cudaconvnet.engine.team import ALONE, Team

from .cases import Case, random_matrices
from .timing import Turn, microseconds_per_step

BATCH_CASES = 10_000
BATCH_BYTES = 2**28
PROFILE_FIELDS = ("name", "layers", "microseconds", "flops", "bytes", "registers", "occupancy", "stages")


def measure(case: Case, turn: Turn, team: Team = ALONE) -> dict[str, Any]:
    start = time.perf_counter()
    net, device = (
        case.net(),
        replace(native.choose_device(case.device, precision=case.precision, as_gpu=case.as_gpu), team=team),
    )
    case_size = sum((spec.stored or spec.shape).size for spec in net.data.inputs.values())
    cases = min(BATCH_CASES, BATCH_BYTES // case_size) if device.gpu >= 0 else 0
    steps = max(2, cases // case.minibatch)
    model = Model(net, net.initial_state(0), device, case.minibatch, tier=case.tier, threads=case.threads)
    matrices = random_matrices(net, steps * case.minibatch)
    batch = model.upload(matrices)
    if case.mode == "train":  # which compiles
        model.submit_train(batch, 0, visit=Visit(minibatches=range(1)))
    else:
        model.submit_test(batch)
    model.finish()
    plan = model.describe(case.mode)
    startup = time.perf_counter() - start
    costs: list[float] = []

    def run(passes: int) -> None:
        for number in range(passes + 1):
            if number < passes and case.mode == "train":
                model.submit_train(batch, number * steps)
            elif number < passes:
                model.submit_test(batch)
            if number > 0:
                costs[:] = [values[0] for values in model.finish().sums.values()]

    turn.to_be_timed()
    times = microseconds_per_step(run, steps)
    kernels = model.profile(batch, case.mode) if case.profiled and team is ALONE else []
    if device.gpu >= 0:  # What the driver gets back, and like PyTorch one minibatch of the data.
        free = native.load().free_gpu_bytes(device.gpu)
        model = None  # type: ignore[assignment]
        data = sum(matrix.nbytes for matrix in matrices.values()) // steps
        times["gpu_bytes"] = native.load().free_gpu_bytes(device.gpu) - free + data
    return times | {
        "device": device.description,
        "startup_seconds": startup,
        "finite": all(map(math.isfinite, costs)),
        "plan": plan,
        "profile": format_profile(kernels, case.minibatch) if kernels else "",
        "kernels": [{field: getattr(kernel, field) for field in PROFILE_FIELDS} for kernel in kernels],
    }
