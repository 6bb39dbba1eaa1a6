"""The weights of the layers that look at the data, as pictures."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net.layers import ChannelWeights, FilterLayer
from cudaconvnet.net.layers.base import is_image
from cudaconvnet.outputs import plots
from cudaconvnet.runs.checkpoint import Checkpoint

_MOST_FILTERS = 128


def filter_pictures(run: Checkpoint) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    """Each comes with its layer's name."""
    net, random = run.net, np.random.default_rng(0)
    sees_data = {layer.name for layer in net.data_layers}
    with_filters = [layer for layer in net.weight_layers if not isinstance(layer, ChannelWeights)]
    for layer in net.layers:
        if layer not in with_filters and sees_data.intersection(layer.inputs):
            sees_data.add(layer.name)
    for layer in with_filters:
        for index, source in enumerate(layer.inputs):
            if source in sees_data and (isinstance(layer, FilterLayer) or is_image(layer.sources[index])):
                weights, _ = plots.filters_of(run, layer.name, index, 0, random)
                yield layer.name, (255 * plots.mosaic(weights[:_MOST_FILTERS], rgb=True)).astype(np.uint8)
