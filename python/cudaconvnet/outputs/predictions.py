"""Classifies picture files, prepared as the net's training pictures were."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from cudaconvnet.data import images
from cudaconvnet.net.inputs import InputSpec
from cudaconvnet.net.layers.base import is_image
from cudaconvnet.outputs import inference
from cudaconvnet.outputs.predictor import Floats, Predictor
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.support.errors import ConvnetError, warn

_CHUNK_BYTES = 32 << 20


def with_preparation(run: Checkpoint, data_path: str | None, provider: str | None) -> Checkpoint:
    """Only a checkpoint of ours with a built-in provider says by itself how pictures became its input."""
    if any(spec.raw_pixels for spec in run.data.inputs.values()):
        if data_path or provider:
            warn("--data-path and --data-provider have no effect: the checkpoint holds all that is needed")
        return run
    if not (run.classic or provider):
        if not run.options.test_batch_range:  # from the Python interface
            return run
        raise ConvnetError(
            f"the provider {run.options.dp_type!r} prepared the net's input in a way that the checkpoint "
            "does not record; --data-provider names a built-in one that prepares pictures alike"
        )
    try:
        run, _ = inference.with_test_data(run, data_path, provider)
    except ConvnetError as error:
        raise ConvnetError(
            f"{run.path} holds no mean, so it needs its data (--data-path): {error}"
        ) from error
    if not any(spec.raw_pixels for spec in run.data.inputs.values()):
        raise ConvnetError("only a built-in provider of images can prepare pictures; see --data-provider")
    return run


def picture_input(run: Checkpoint) -> InputSpec:
    spec = run.data.inputs.get(0)
    if spec is None or not is_image(spec.stored or spec.shape):
        raise ConvnetError("the net's input with dataIdx=0 is no image, so it cannot classify pictures")
    # A checkpoint from arrays or from floats shows its pixels' range only by their mean.
    means = [mean for layer in run.net.data_layers if layer.index == 0 for mean in layer.means]
    brightest = max(means) if means else None if spec.mean is None else spec.mean.max()
    if spec.element != "uint8" and (brightest is None or not (brightest == 0 or 1 < brightest <= 255)):
        raise ConvnetError(
            "pictures have values from 0 to 255, and the net's may have had another range; prepare them as "
            "for training and call Network.predict or, if it was this one, save Network.load(RUN, mean=0)"
        )
    return spec


def probabilities(
    net: Predictor, spec: InputSpec, paths: Sequence[Path], multiview: bool, threads: int, progress: bool
) -> Iterator[Floats | ConvnetError]:
    """Of each picture's classes, or why it cannot be read. Works in chunks, so memory stays bounded."""
    shape = spec.stored or spec.shape
    prepare = partial(
        images.prepare_image, shape=shape, fit=spec.fit, deep_range=spec.deep_range, framing=spec.framing
    )
    outcomes = images.read_each(prepare, paths, threads, progress)
    while chunk := list(islice(outcomes, max(1, min(4096, _CHUNK_BYTES // shape.size)))):
        cases = [outcome for outcome in chunk if not isinstance(outcome, ConvnetError)]
        rows = iter(net.predict(np.array(cases), multiview=multiview) if cases else ())
        yield from (outcome if isinstance(outcome, ConvnetError) else next(rows) for outcome in chunk)
