"""What a timm model's config.json says: its architecture, its pictures and its classes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np

from cudaconvnet.net.inputs import Framing, InputSpec, Interpolation, Shape
from cudaconvnet.runs.typed_json import restore
from cudaconvnet.support.errors import ConvnetError

_IMAGENET_CLASSES = Path(__file__).with_name("imagenet_classes.txt")
_USUAL: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
_HARMLESS_ARGUMENTS = {"num_classes", "in_chans", "drop_rate", "drop_path_rate"}
_WHITE = 255


@dataclass(frozen=True, kw_only=True)
class Config:
    architecture: str
    picture: InputSpec
    means: tuple[float, ...]  # of pixels from 0 to 255, and so are the next
    deviations: tuple[float, ...]
    label_names: tuple[str, ...]
    licence: str

    def names_of(self, classes: int) -> tuple[str, ...]:
        if len(self.label_names) == classes:
            return self.label_names
        lines = _IMAGENET_CLASSES.read_text("utf-8").splitlines()
        names = tuple(line for line in lines if not line.startswith("#"))
        return names if len(names) == classes else ()


def read(path: Path, source: str) -> Config:
    try:
        stored = json.loads(path.read_bytes())
        if "architecture" not in stored:
            raise ConvnetError(f"{source} is not a model of timm: its {path.name} names no architecture")
        return _config(stored, source)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ConvnetError(f"{source}: its {path.name} is damaged: {error}") from error


def _config(stored: dict[str, Any], source: str) -> Config:
    own = stored.get("pretrained_cfg", stored)  # older files have one level
    settings = _USUAL | {key: value for key, value in own.items() if value is not None}
    arguments = stored.get("model_args") or {}
    changed = {key: value for key, value in arguments.items() if key not in _HARMLESS_ARGUMENTS}
    if (pooling := stored.get("global_pool") or "avg") != "avg":
        changed["global_pool"] = pooling
    for key, known in ("crop_mode", ("center", "squash")), ("interpolation", get_args(Interpolation)):
        if settings[key] not in known:
            changed[key] = settings[key]
    if changed:
        key, value = changed.popitem()
        raise ConvnetError(f"{source} has {key}={value!r}, which only Network.from_torch can follow")
    shape: Shape = restore(Shape, settings["input_size"])
    shape = shape._replace(channels=restore(int, arguments.get("in_chans", shape.channels)))
    if min(shape) < 1 or not 0.1 <= settings["crop_pct"] <= 1:
        raise ValueError("its input_size or crop_pct is impossible")
    means, deviations = (_of_pixels(settings[key], shape.channels) for key in ("mean", "std"))
    picture = InputSpec(
        shape=shape,
        element="uint8",
        fit="crop" if settings["crop_mode"] == "center" else "stretch",
        framing=Framing(float(settings["crop_pct"]), settings["interpolation"]),
    )
    names = stored.get("label_names") or own.get("label_names") or own.get("labels") or ()
    return Config(
        architecture=restore(str, stored["architecture"]),
        picture=picture,
        means=means,
        deviations=deviations,
        label_names=tuple(map(str, names.values() if isinstance(names, dict) else names)),
        licence=str(own.get("license") or ""),
    )


def _of_pixels(given: Any, channels: int) -> tuple[float, ...]:
    """A model for grey pictures may still list the values for colours."""
    values = _WHITE * np.ravel(given).astype(float)
    return tuple((values if len(values) == channels else np.full(channels, values.mean())).tolist())
