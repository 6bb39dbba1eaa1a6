"""Times the training command from its launch to the end of its first batch, as kernels compile or not."""

import argparse
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from cudaconvnet.cli.main import guarded
from cudaconvnet.net.inputs import Shape
from cudaconvnet.support.errors import ConvnetError

from . import ROOT, suites
from .cases import Case
from .tables import markdown

BATCH_CASES, BATCH_BYTES = 10_000, 31_000_000  # as in CIFAR-10
USUAL = (*suites.CLASSIC, *suites.EDITED, "94pct", "resnet20", "resnet50", "mobilenetv2_100")


def write_data(folder: Path, shape: Shape, classes: int) -> None:
    """Six batches of random pixels."""
    rng, cases = np.random.default_rng(0), min(BATCH_CASES, BATCH_BYTES // shape.size)
    meta = {
        "image_shape": tuple(shape),
        "label_names": [str(number) for number in range(classes)],
        "data_mean": np.full((shape.size, 1), 127.5, np.float32),
    }
    pixels, labels = rng.integers(0, 256, (shape.size, cases), np.uint8), rng.integers(0, classes, cases)
    folder.mkdir()
    (folder / "batches.meta").write_bytes(pickle.dumps(meta))
    for number in range(1, 7):
        (folder / f"data_batch_{number}").write_bytes(pickle.dumps({"data": pixels, "labels": labels}))


def flags_of(case: Case, scratch: Path) -> list[str]:
    channels, side, _ = case.inputs[0]
    stored, classes = side + 2 * case.border, case.classes or 10
    if not (data := scratch / f"data-{channels}-{stored}-{classes}").exists():
        write_data(data, Shape(channels, stored, stored), classes)
    flags = [f"--data-path={data}", f"--mini={case.minibatch}", f"--save-path={scratch / 'runs'}"]
    flags += [f"--data-provider=image-set{'-cropped' * bool(case.border)}", f"--crop-border={case.border}"]
    for flag, file in ("layer-def", case.definition), ("layer-params", case.parameters):
        if file:
            text = re.sub(r"(?m)^channels=.*", "", file.text)  # so that they follow an edit
            (scratch / f"{flag}.cfg").write_text(text, encoding="utf-8")
            flags.append(f"--{flag}={scratch / flag}.cfg")
    return [*flags, "--train-range=1-5", "--test-range=6", "--epochs=100", f"--device={case.device}"]


def seconds_to_first_batch(flags: Sequence[str], cache: Path, cores: int) -> float:
    variables = os.environ | {"CUDACONVNET_CACHE": str(cache), "CUDA_CACHE_DISABLE": "1"}
    command, start = [sys.executable, str(ROOT / "convnet.py"), *flags], time.perf_counter()
    with psutil.Popen(command, env=variables, stdout=subprocess.PIPE) as process:
        if cores:
            process.cpu_affinity(process.cpu_affinity()[:cores])
        shown = b""
        while more := process.stdout.read1():
            shown += more
            if re.search(rb"\n1\.\d\.\.\. \S", shown):
                seconds = time.perf_counter() - start
                process.kill()
                return seconds
    raise ConvnetError(f"the training command failed with status {process.returncode}")


def wider(case: Case) -> str:
    """A flag that gives the middle convolution 16 more filters."""
    layers = [layer for layer in case.net().layers if layer.type == "conv"]
    layer = layers[len(layers) // 2]
    return f"--set={layer.name}.filters={layer.shape.channels + 16}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.starts", description=__doc__)
    parser.add_argument("names", nargs="*", default=USUAL, metavar="NAME", help="nets of python -m bench")
    parser.add_argument("--cores", type=int, default=0, help="the command gets only so many")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    named = suites.named() | {"94pct": [replace(suites.example("94pct"), minibatch=1536)]}
    print(markdown(["Seconds", "Nothing cached", "One layer wider", "All cached"], []), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            case, scratch = replace(named[name][0], device=options.device), Path(folder)
            flags = flags_of(case, scratch)
            # In a net of blocks, no one layer's filters can change alone.
            runs = flags, None if case.native else [*flags, wider(case)], flags
            cells = [
                f"{seconds_to_first_batch(run, scratch / name, options.cores):.2f}" if run else ""
                for run in runs
            ]
            print(f"| {' | '.join([name, *cells])} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
