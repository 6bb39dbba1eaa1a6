"""Puts a net's weights back into the PyTorch module that they came from."""

from typing import Any

import torch

from cudaconvnet.importing.origins import COUNTER, Origin, source_tensors
from cudaconvnet.importing.torch_reader import unwrapped
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.support.errors import ConvnetError


def load_into(module: Any, run: Checkpoint) -> None:
    """All of them, or none."""
    module = unwrapped(module)
    ours, theirs = source_tensors(run), dict((*module.named_parameters(), *module.named_buffers()))
    ours = {name: values for name, values in ours.items() if name in theirs or not name.endswith(COUNTER)}
    for name, values in ours.items():
        if name not in theirs:
            raise ConvnetError(
                f"the module has no tensor {name}, so it is not the one that the net came from"
            )
        if _extents(values) != _extents(theirs[name]):
            raise ConvnetError(
                f"{name} is {values.shape} in the net and {tuple(theirs[name].shape)} in the module; "
                "if the net has a new head, give the module one too"
            )
    known = {*ours, *Origin.of(run).unused}
    if missing := next((name for name, _ in module.named_parameters() if name not in known), None):
        raise ConvnetError(f"the net has no weights for {missing}, so it did not come from this module")
    with torch.no_grad():
        for name, values in ours.items():
            theirs[name].copy_(torch.from_numpy(values).reshape(theirs[name].shape))


def _extents(tensor: Any) -> list[int]:
    """A Linear on channels last is a 1x1 convolution here."""
    return [extent for extent in tensor.shape if extent != 1]
