"""Classifies picture files, prepared as the net's training pictures were."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.data import images
from cudaconvnet.net.inputs import InputSpec
from cudaconvnet.net.layers.base import is_image
from cudaconvnet.outputs import inference
from cudaconvnet.outputs.predictor import Floats, Predictor
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.support.errors import ConvnetError, warn

_CHUNK_BYTES = 32 << 20
_MOST_OF_UNIT_RANGE = 5  # a data layer's mean or deviation above this is surely one of pixels to 255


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


def picture_input(run: Checkpoint, any_range: bool = False) -> InputSpec:
    """With `any_range`, the net is yet to learn what values its pixels have."""
    spec = run.data.inputs.get(0)
    if spec is None or not is_image(spec.stored or spec.shape):
        raise ConvnetError("the net's input with dataIdx=0 is no image, so it cannot classify pictures")
    # A checkpoint from arrays or from floats shows its pixels' range only by their mean.
    layers = [layer for layer in run.net.data_layers if layer.index == 0]
    means = [mean for layer in layers for mean in layer.means]
    given = [
        value for layer in layers for value in (*(layer.given_means or ()), *(layer.given_deviations or ()))
    ]
    brightest = max(means) if means else None if spec.mean is None else spec.mean.max()
    shows_pixels = (
        max(given) > _MOST_OF_UNIT_RANGE
        if given
        else brightest is not None and (brightest == 0 or 1 < brightest <= 255)
    )
    if spec.element != "uint8" and not (shows_pixels or (any_range and not given and brightest is None)):
        if run.origin and not run.position.step:
            raise ConvnetError(
                "pictures have values from 0 to 255, and the net takes what its source took; say how "
                "pixels become that with --mean and --deviation of `convnet import`, or call "
                "Network.predict on arrays"
            )
        raise ConvnetError(
            "pictures have values from 0 to 255, and the net's may have had another range; prepare them as "
            "for training and call Network.predict or, if it was this one, save Network.load(RUN, mean=0)"
        )
    return spec


def prepared(
    spec: InputSpec, paths: Sequence[images.Picture], threads: int, progress: bool
) -> Iterator[NDArray[np.uint8] | ConvnetError]:
    """Each picture as a case, or why it cannot be read."""
    settings = spec.stored or spec.shape, spec.fit, spec.deep_range, spec.framing
    return images.read_each(lambda path: images.prepare_image(path, *settings), paths, threads, progress)


def chunk_cases(spec: InputSpec) -> int:
    return max(1, min(4096, _CHUNK_BYTES // (spec.stored or spec.shape).size))


def probabilities(
    net: Predictor, spec: InputSpec, paths: Sequence[Path], multiview: bool, threads: int, progress: bool
) -> Iterator[Floats | ConvnetError]:
    """Of each picture's classes, or why it cannot be read. Works in chunks, so memory stays bounded."""
    outcomes = prepared(spec, paths, threads, progress)
    while chunk := list(islice(outcomes, chunk_cases(spec))):
        cases = [outcome for outcome in chunk if not isinstance(outcome, ConvnetError)]
        rows = iter(net.predict(np.array(cases), multiview=multiview) if cases else ())
        yield from (outcome if isinstance(outcome, ConvnetError) else next(rows) for outcome in chunk)
