"""`convnet doctor --speed`: each family of kernels beside the plain ones, and the time of two nets' steps."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cudaconvnet.cli.diagnosis.findings import Finding
from cudaconvnet.data import normalisation
from cudaconvnet.engine import native, trial_nets
from cudaconvnet.engine.model import Model
from cudaconvnet.net import catalogue
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.net import Net
from cudaconvnet.support.errors import ConvnetError

# With the minibatch. One runs as chains and one in tiles.
TIMED_NETS = {"resnet20": 128, "resnet18": 32}
_STEPS, _SECONDS = 8, 0.5
# A timing has no length for a schedule to span, and random labels would make the usual rates diverge.
STEADY = ("*.schedW=constant", "*.schedB=constant", "*.epsW=0.0001", "*.epsB=0.0001")
_REPORT = "please report this with all of this output; meanwhile train with --kernels=plain or --device=cpu"


def examine(device: native.Device) -> Iterator[Finding]:
    topic, gpu = f"GPU {device.gpu}", native.load().list_gpus()[device.gpu]
    yield Finding(
        topic,
        f"{gpu.clock_khz // 1000} MHz, {gpu.gigabytes_per_second} GB/s, {gpu.l2_bytes / 2**20:g} MiB of L2, "
        f"{'a' if gpu.drives_screen else 'no'} watchdog; the rest is in {device.precision}",
    )
    try:
        for trial in trial_nets.TRIALS:
            found = trial_nets.difference(trial, device)
            text = f"{trial.family}: {found:.2%} from the plain kernels"
            yield Finding(topic, text, _REPORT if found > trial_nets.TOLERANCE else "")
        for name, minibatch in TIMED_NETS.items():
            seconds = step_seconds(name, minibatch, device)
            text = f"{name}, minibatch {minibatch}: {1000 * seconds:.3g} ms a step"
            yield Finding(topic, f"{text}, {minibatch / seconds:,.0f} images a second")
    except (ConvnetError, RuntimeError) as error:
        yield Finding(topic, str(error), _REPORT)


def step_seconds(name: str, minibatch: int, device: native.Device) -> float:
    data, random, cases = catalogue.usual_data(name), np.random.default_rng(0), _STEPS * minibatch
    data = replace(data, inputs=data.inputs | {0: replace(data.inputs[0], element="uint8")})
    net = normalisation.with_any_statistics(Net.from_cfg(CfgFile.read(name), None, data, overrides=STEADY))
    model = Model(net, net.initial_state(0), device, minibatch)
    pixels = random.integers(0, 256, (cases, data.inputs[0].shape.size), np.uint8)
    batch = model.upload([pixels, random.integers(0, 10, (cases, 1)).astype(np.float32)])
    model.submit_train(batch, 0)
    model.submit_train(batch, 0)
    model.finish()
    start, passes = time.perf_counter(), 0
    while time.perf_counter() - start < _SECONDS:  # with the next one queued, as in training
        model.submit_train(batch, 0)
        model.finish()
        passes += 1
    return (time.perf_counter() - start) / (passes * _STEPS)
