"""Imports one of timm's models from its files alone, with no PyTorch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from cudaconvnet.importing import checking, hub, timm_config, timm_families
from cudaconvnet.importing.graph.assembly import Conversion
from cudaconvnet.importing.graph.sections import text_of
from cudaconvnet.importing.imported import MINIBATCH, RATE, Imported
from cudaconvnet.importing.origins import (
    COUNTER,
    Binding,
    Origin,
    in_our_layout,
    source_tensors,
    usual_bindings,
)
from cudaconvnet.net.catalogue import CFG_NAME
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.editing import edited
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.net.net import Net
from cudaconvnet.support.errors import ConvnetError

Tensors = Mapping[str, NDArray[Any]]

_ELEMENTS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}


def pretrained(source: str) -> Imported:
    """Of a name on the hub, or a folder of the same files. The cfg suits pictures of any size.

    The classifier is the last layer with weights, and its `outputs` may be overridden.
    """
    files = hub.ModelFiles(source)
    config = timm_config.read(files.required(hub.CONFIG), files.name)
    if not (family := timm_families.family_of(config.architecture)):
        raise ConvnetError(
            f"{files.name} has the architecture {config.architecture}, and without PyTorch only the usual "
            f"sizes of {timm_families.FAMILIES} come in; try Network.from_torch on timm's module"
        )
    tensors = _read_tensors(files.required(hub.WEIGHTS))
    shapes = {
        name.removesuffix(".weight"): each.shape for name, each in tensors.items() if name.endswith(".weight")
    }
    licence = _licence(files.card()) or config.licence
    misfit = f"the weights of {files.name} are not those of {config.architecture}"
    try:
        name, changes = family(config.architecture, shapes)
        cfg = edited(timm_families.shipped(name), changes)
        head = next(name for name, section in cfg.outline().sections.items() if "outputs" in section.entries)
        classes = shapes[head][0]
    except (ArithmeticError, LookupError, ValueError) as error:
        raise ConvnetError(f"{misfit}: they lack {error}") from error
    cfg = _for_fine_tuning(edited(cfg, {head: {"outputs": classes}}), config, files.name, licence)
    inputs = {0: config.picture, 1: InputSpec(shape=Shape(1, 1, 1))}
    data = DataSpec(inputs=inputs, classes=classes, label_names=config.names_of(classes))
    net = Net.from_cfg(cfg, None, data)
    bindings = _bindings(net, tensors, misfit)
    counters = {name: int(each.sum()) for name, each in tensors.items() if name.endswith(COUNTER)}
    origin = Origin(
        source=files.name,
        licence=licence,
        architecture=config.architecture,
        bindings={**bindings},
        counters=counters,
    )
    shapes_here = net.state_shapes()
    weights = {key: in_our_layout(tensors[each.name], shapes_here[key]) for key, each in bindings.items()}
    return Imported(cfg=cfg, weights=weights, data=data, origin=origin)


def _read_tensors(path: Path) -> Tensors:
    """safetensors' own loader for NumPy lacks bfloat16, which is the high half of a float32."""
    tensors = {}
    try:
        for name, stored in safetensors.deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
            if stored["dtype"] not in _ELEMENTS:
                raise ConvnetError(f"{path}: {name} is of {stored['dtype']}, and weights must be floats")
            values = np.frombuffer(stored["data"], _ELEMENTS[stored["dtype"]]).reshape(stored["shape"])
            tensors[name] = (
                (values.astype(np.uint32) << 16).view(np.float32) if stored["dtype"] == "BF16" else values
            )
    except safetensors.SafetensorError as error:
        raise ConvnetError(f"{path} is not a whole safetensors file ({error})") from error
    return tensors


def _licence(card: str) -> str:
    """From the metadata at the top of a model card. One that the hub does not list has a name of its own."""
    metadata = card.split("---")[1] if card.startswith("---") else ""
    found = dict(re.findall(r"(?m)^(license|license_name):[\s-]*['\"]?(\w[\w .+-]*)", metadata))
    return str(found.get("license_name") or found.get("license", "")).strip()


def _for_fine_tuning(cfg: CfgFile, config: timm_config.Config, source: str, licence: str) -> CfgFile:
    """It then trains as timm's module does, without the recipe for a start from nothing."""
    outline = cfg.outline()
    optimiser = outline.defaults[""].entries.get("optw")
    rate = RATE / 10 if optimiser and optimiser.value.startswith("adam") else RATE
    changes: timm_families.Changes = {
        "DEFAULT": {"epsW": rate, "epsB": rate, "schedW": None, "schedB": None},
        "data": dict.fromkeys(("normalize", "shuffle", "flip")),
        "logprob": {"smoothing": None},
    }
    changes["data"] |= {"mean": text_of(list(config.means)), "deviation": text_of(list(config.deviations))}
    for name, section in outline.sections.items():
        if "keep" in section.entries and not section.entries["keep"].variables:
            changes[name] = {"keep": 1}
    text = re.sub(r"(?m)^(keep=1)\s+#.*", r"\1", edited(cfg, changes).text)
    opening = (
        f"# Imported from {source!a}, whose licence is {ascii(licence) if licence else 'not stated'}.\n"
        f"# The rates are for fine-tuning with --mini={MINIBATCH}.\n"
    )
    return CfgFile(CFG_NAME, opening + text[text.index("[DEFAULT]") :])


def _bindings(net: Net, tensors: Tensors, misfit: str) -> dict[str, Binding]:
    bindings = {key: each for layer in net.weight_layers for key, each in usual_bindings(layer).items()}
    for key, usual in bindings.items():
        if usual.name not in tensors:
            raise ConvnetError(f"{misfit}: they lack {usual.name}")
        shape = tensors[usual.name].shape
        if usual.shape not in (shape, (*shape, 1, 1)):
            raise ConvnetError(f"{misfit}: {usual.name} is {shape}, not {usual.shape}")
        bindings[key] = usual._replace(shape=shape)
    used = {each.name for each in bindings.values()}
    if others := sorted(name for name in tensors if name not in used and not name.endswith(COUNTER)):
        raise ConvnetError(f"{misfit}: they also have {others[0]}")
    return bindings


def check(model: Imported) -> str:
    """Against timm's own module, if timm is here. Says how it went, unless they disagree."""
    try:
        import timm
        import torch
    except (ImportError, OSError, RuntimeError):
        return "Not checked against the source, which takes the packages timm and torch"
    run, shape = model.as_run(), model.data.inputs[0].shape
    if not timm.is_model(model.origin.architecture):
        return f"Not checked against the source: this release of timm has no {model.origin.architecture}"
    module = timm.create_model(
        model.origin.architecture, num_classes=model.data.classes, in_chans=shape.channels
    )
    try:
        module.load_state_dict({name: torch.from_numpy(each) for name, each in source_tensors(run).items()})
    except RuntimeError as error:
        raise ConvnetError(
            f"timm's {model.origin.architecture} has other shapes than {model.origin.source}"
        ) from error
    cases = checking.trial_cases(shape, 1, are_pixels=True)
    means, deviations = np.reshape(run.net.data_layers[0].statistics(shape.channels) or (), (2, -1, 1, 1))
    with torch.no_grad():
        expected = module.eval()(torch.from_numpy((cases - means) / deviations)).numpy()
    difference = checking.require_agreement(
        Conversion(model, run.net.weight_layers[-1].name, False), cases, expected
    )
    return f"Checked against timm: the outputs differ by {difference:.0e} of the largest"
