"""Holds an imported net against its source, on one input."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.importing.graph.assembly import Conversion
from cudaconvnet.net.inputs import Shape
from cudaconvnet.support.errors import ConvnetError
from cudaconvnet.training import devices

_TOLERANCE = 1e-3  # of the largest output. Float32's rounding comes to a hundredth of that in deep nets.


def trial_cases(shape: Shape, count: int, are_pixels: bool = False) -> NDArray[np.float32]:
    random = np.random.default_rng(0)
    cases = (
        random.integers(256, size=(count, *shape)) if are_pixels else random.standard_normal((count, *shape))
    )
    return cases.astype(np.float32)


def require_agreement(conversion: Conversion, cases: NDArray[np.float32], expected: NDArray[Any]) -> float:
    """Returns the largest difference from the source's outputs, as a share of the largest of them."""
    model, cases = conversion.model, cases[:1].reshape(1, -1)
    run = model.as_run(minibatch=1)
    inputs = {index: replace(spec, element="float32") for index, spec in run.data.inputs.items()}
    run = replace(run, net=run.net.with_data(replace(run.data, inputs=inputs)))
    device = devices.choose_device(run.options.with_given(device="cpu"))
    engine, layer = devices.open_model(run, device), run.net.feature_layer(conversion.layer)
    found = engine.outputs(engine.upload([cases]), [layer], None)[layer].ravel()
    wanted = np.exp(expected[0].ravel()) if conversion.is_logarithm else expected[0].ravel()
    if not np.isfinite(wanted).all():
        raise ConvnetError(
            f"{model.origin.source} gives outputs that are not finite, so it cannot be checked"
        )
    difference = (
        np.abs(found - wanted).max() / (np.abs(wanted).max() or 1) if found.shape == wanted.shape else np.inf
    )
    if not difference <= _TOLERANCE:
        raise ConvnetError(
            f"the import does not compute what {model.origin.source} does: on a trial input, their outputs "
            f"differ by {difference:.2%} of the largest"
        )
    return float(difference)
