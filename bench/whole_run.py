"""Measures what surrounds the steps of `19pct`: the whole command, and GPU memory."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cudaconvnet.cli.main import guarded
from cudaconvnet.engine import native
from cudaconvnet.engine.model import Model
from cudaconvnet.support.errors import ConvnetError

from . import ROOT, suites
from .cases import Case, random_matrices
from .tables import markdown


@contextmanager
def training(case: Case, *flags: str, **variables: str) -> Iterator[subprocess.Popen[str]]:
    """The training command on this case's cfg pair, with these further flags and environment variables."""
    command = [sys.executable, str(ROOT / "convnet.py"), f"--layer-def={case.definition.name}"]
    command += [f"--layer-params={case.parameters.name}", *flags]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True) as process:
        yield process
    if process.returncode:
        raise ConvnetError(f"the training command failed with status {process.returncode}")


def seconds_of_command(case: Case, scratch: Path, *flags: str) -> float:
    flags += f"--save-path={scratch}", "--data-provider=cifar", "--train-range=1-5", "--test-range=6"
    start = time.perf_counter()
    with training(case, *flags, "--test-freq=13") as process:
        process.communicate()
    return time.perf_counter() - start


def gpu_megabytes(case: Case) -> float:
    """What the driver says is gone once the net has trained and tested, with six batches resident."""
    net, device, engine = case.net(), native.choose_device("cuda"), native.load()
    before: int = engine.free_gpu_bytes(device.gpu)
    model = Model(net, net.initial_state(0), device)
    matrices = random_matrices(net, 10_000)
    batches = [model.upload(matrices) for _ in range(6)]
    model.submit_train(batches[0], 0)
    model.submit_test(batches[-1])
    model.finish(), model.finish()
    after: int = engine.free_gpu_bytes(device.gpu)
    return (before - after) / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.whole_run", description=__doc__)
    parser.add_argument("--data-path", default=ROOT / "data" / "cifar-10-py-colmajor", help="CIFAR-10")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--epochs", type=int, default=140)
    options = parser.parse_args()
    case, flags = suites.example("19pct"), [f"--data-path={options.data_path}", f"--device={options.device}"]
    with tempfile.TemporaryDirectory() as scratch:
        seconds_of_command(case, Path(scratch), *flags, "--epochs=1")  # fills the cache
        whole = seconds_of_command(case, Path(scratch), *flags, f"--epochs={options.epochs}")
    rows = [[f"Launch to exit, {options.epochs} epochs, kernels cached", f"{whole:.2f} s"]]
    if options.device == "cuda":
        rows.append(["GPU memory beyond the context, data included", f"{gpu_megabytes(case):.0f} MB"])
    print(markdown(["`19pct`", "Measured"], rows))
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
