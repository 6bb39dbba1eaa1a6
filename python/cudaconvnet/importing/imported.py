"""What every import gives, and the run that it becomes."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cudaconvnet.importing.origins import Origin
from cudaconvnet.net import freezing
from cudaconvnet.net.catalogue import CFG_NAME
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import DataSpec
from cudaconvnet.net.net import Net, State, increment_key
from cudaconvnet.options.settings import Options
from cudaconvnet.runs import checkpoint
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.support.atomic_files import replacing
from cudaconvnet.support.errors import ConvnetError
from cudaconvnet.training import start

MINIBATCH = 32
RATE = 0.001  # of momentum SGD, at which fine-tuning does not undo what the net has learnt
_CHECKPOINT_NAME = "0.0"


@dataclass(frozen=True, kw_only=True, eq=False)
class Imported:
    cfg: CfgFile  # with both halves
    weights: State  # as `Network.get_weights` gives them
    data: DataSpec  # the input's shape, how pictures are brought to it, and the classes
    origin: Origin

    def as_run(self, minibatch: int = MINIBATCH, seed: int | None = None) -> Checkpoint:
        net = Net.from_cfg(self.cfg, None, self.data)
        state = {
            increment_key(key): np.zeros(shape, np.float32) for key, shape in net.learnt_shapes().items()
        }
        state |= self.weights
        net.check_state(state)
        given = {"layer_def": self.cfg.name, "minibatch_size": minibatch, "seed": seed, "precision": "fp32"}
        run = Checkpoint(
            net=freezing.decided(net, state),
            state=state,
            options=start.settle(Options.from_stored(given | {"dialect": net.dialect})),
            cfg_files={"definition": self.cfg},
            origin=self.origin.stored(),
        )
        if key := run.first_non_finite_array():
            raise ConvnetError(f"{self.origin.source} has values that are not finite, in {key}")
        return run


def require_room(folder: Path) -> None:
    """An import replaces nothing, and must not become the start of another run's folder."""
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise ConvnetError(f"{folder} is a file; -o names the folder to write")
    names = (path.name for path in folder.iterdir())
    taken = [
        n for n in names if n.lower() == CFG_NAME or checkpoint.number_of(n) or checkpoint.is_best_name(n)
    ]
    if taken:
        raise ConvnetError(f"{folder} already holds a net ({min(taken)}); give -o another folder")


def write_folder(run: Checkpoint, folder: Path) -> None:
    """The cfg and the checkpoint, or neither."""
    require_room(folder)
    path, is_new = folder / CFG_NAME, not folder.exists()
    cfg = replace(run.cfg_files["definition"], name=str(path))
    run = replace(
        run,
        options=replace(run.options, layer_def=cfg.name),
        cfg_files={"definition": cfg},
        parameters_origin=os.path.realpath(path),
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(cfg.text.encode())
        checkpoint.write(run, folder / _CHECKPOINT_NAME)
    except BaseException as error:
        with suppress(OSError):
            path.unlink(missing_ok=True)
            if is_new:
                folder.rmdir()
        if isinstance(error, OSError):
            raise ConvnetError(f"cannot write {folder}: {error.strerror}") from error
        raise
