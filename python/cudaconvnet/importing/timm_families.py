"""The cfg of one of timm's models: the shipped one of its family, with the sizes that its weights have."""

import re
from collections.abc import Callable, Mapping
from itertools import count, takewhile
from typing import Any

from cudaconvnet.net import catalogue
from cudaconvnet.net.cfg import CfgFile

Shapes = Mapping[str, tuple[int, ...]]  # of the weights, by the path of their module
Changes = dict[str, dict[str, Any]]  # as `editing.edited` takes them

FAMILIES = "ResNet, ResNeXt, MobileNetV2 and V3, EfficientNet and ConvNeXt"


def shipped(name: str) -> CfgFile:
    return CfgFile.read(catalogue.path_of(name) or name)


def _numbered(shapes: Shapes, parent: str) -> list[str]:
    paths = (f"{parent}.{number}" for number in count())
    return list(takewhile(lambda path: any(name.startswith(f"{path}.") for name in shapes), paths))


def _resnet(architecture: str, shapes: Shapes) -> tuple[str, Changes]:
    stages = [f"layer{number}" for number in range(1, 5)]
    changes: Changes = {stage: {"repeat": len(_numbered(shapes, stage))} for stage in stages}
    if architecture.startswith("resnet"):
        return "resnet50" if "layer1.0.conv3" in shapes else "resnet18", changes
    for stage in stages:
        changes[stage] |= {"width": shapes[f"{stage}.0.conv2"][1], "out": shapes[f"{stage}.0.conv3"][0]}
    filters, width, *_ = shapes["layer1.0.conv2"]
    return "resnext50_32x4d", changes | {"bottleneck": {"groups": filters // width}}


def _mobile(name: str) -> Callable[[str, Shapes], tuple[str, Changes]]:
    def describe(architecture: str, shapes: Shapes) -> tuple[str, Changes]:
        sections = shipped(name).outline().sections
        changes: Changes = {
            n: {"filters": shapes[n][0]} for n in sections if re.fullmatch(r"conv_\w+|blocks.*conv", n)
        }
        for stage in filter(sections.__contains__, _numbered(shapes, "blocks")):
            blocks, own = _numbered(shapes, stage), sections[stage].entries
            arguments = sections[own["type"].value].entries
            values = {
                "hidden": [shapes[f"{path}.conv_dw"][0] for path in blocks],
                "out": [(shapes.get(f"{path}.conv_pwl") or shapes[f"{path}.conv_pw"])[0] for path in blocks],
            }
            if f"{stage}.0.se.conv_reduce" in shapes:
                values["squeeze"] = [shapes[f"{path}.se.conv_reduce"][0] for path in blocks]
            stride = {**arguments, **own}.get("stride")
            halves = stride is not None and stride.value.startswith("2")
            keeps_shape = shapes[f"{stage}.0.conv_pw"][1] == values["out"][0] and not halves
            changes[stage] = {"repeat": len(blocks), "residual": 1 if keeps_shape else None}
            changes[stage] |= {key: each for key, each in values.items() if key in arguments}
        if architecture.startswith("tf_"):
            changes |= {"DEFAULT conv": {"padding": "same"}, "DEFAULT batchnorm": {"epsilon": 0.001}}
        return name, changes

    return describe


def _convnext(architecture: str, shapes: Shapes) -> tuple[str, Changes]:
    changes: Changes = {"stem.0": {"filters": shapes["stem.0"][0]}}
    for stage in _numbered(shapes, "stages"):
        changes[stage] = {
            "depth": len(_numbered(shapes, f"{stage}.blocks")),
            "width": shapes[f"{stage}.blocks.0.conv_dw"][0],
        }
    if architecture == "convnext_xxlarge":
        changes["DEFAULT layernorm"] = {"epsilon": 1e-5}
    return "convnext_tiny", changes


# Weights do not show a stride or a neuron, so only architectures that are known to have the cfg's will do.
_ARCHITECTURES = {
    r"resnet(18|26|34|50|101|152|200)|wide_resnet(50|101)_2|resnext(50|101)_\d+x\d+d": _resnet,
    r"mobilenetv2_\d+d?": _mobile("mobilenetv2_100"),
    r"(tf_)?mobilenetv3_small_\d+": _mobile("mobilenetv3_small_100"),
    r"(tf_)?mobilenetv3_large_\d+": _mobile("mobilenetv3_large_100"),
    r"(tf_)?efficientnet_(b[0-8]|l2)": _mobile("efficientnet_b0"),
    r"convnext_(atto|femto|pico|nano|tiny|small|base|x{0,2}large)": _convnext,
}


def family_of(architecture: str) -> Callable[[str, Shapes], tuple[str, Changes]] | None:
    """What gives the shipped cfg's name and the changes to it. It raises KeyError for a missing module."""
    return next((each for names, each in _ARCHITECTURES.items() if re.fullmatch(names, architecture)), None)
