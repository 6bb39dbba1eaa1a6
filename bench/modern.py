"""Today's nets: the shipped cfgs and two more small ones, each with the native module that is its peer."""

from dataclasses import replace
from typing import Any

from cudaconvnet.cli.diagnosis.speed import STEADY
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import Shape

from . import ROOT
from .cases import LABELS, Case, Peer

# With the ratio to reach.
SMALL = {"resnet20": 5, "plain6": 3.5, "densenet40": 3.5}
LARGE = {
    "resnet18": 1.9,
    "resnet50": 1.5,
    "resnext50_32x4d": 1.5,
    "mobilenetv2_100": 2,
    "mobilenetv3_large_100": 2,
    "efficientnet_b0": 2,
    "convnext_tiny": 1.3,
}


def case_of(name: str, side: int = 0, changes: tuple[str, ...] = (), **options: Any) -> Case:
    """`changes` are ours, and `options` the same for the peer."""
    own = ROOT / "bench" / "nets" / f"{name}.cfg"
    side = side or (32 if name in SMALL else 224)
    return Case(
        name=f"{name} on {side}x{side}",
        definition=CfgFile.read(own if own.exists() else name),
        parameters=None,
        overrides=STEADY + changes,
        inputs=(Shape(3, side, side), LABELS),
        classes=10 if name in SMALL else 1000,
        native=Peer(name, tuple(options.items()), adamw=name.startswith("convnext")),
    )


def _widths(*widths: int) -> tuple[str, ...]:
    return tuple(f"layer{stage}.width={width}" for stage, width in enumerate(widths, 1))


def named() -> dict[str, list[Case]]:
    nets = {name: replace(case_of(name), target=target) for name, target in (SMALL | LARGE).items()}
    wide = case_of("resnet20", changes=("conv1.filters=32", *_widths(32, 64, 128)), width=32)
    narrow = case_of("resnet50", 192, _widths(48, 96, 192, 384), channels=(48, 96, 192, 384))
    grouped = case_of("resnext50_32x4d", changes=_widths(6, 12, 24, 48), base_width=6)
    variants = [
        *(replace(case, minibatch=32) for case in nets.values()),
        replace(wide, name=f"{wide.name}, twice as wide"),
        replace(narrow, name=f"{narrow.name}, 3/4 as wide"),
        replace(grouped, name=f"{grouped.name}, groups 3/2 as wide"),
        case_of("efficientnet_b0", 160),
        case_of("mobilenetv3_small_100"),
        case_of("convnext_atto"),
    ]
    inference = [
        replace(nets[name], mode="test", minibatch=minibatch, target=target)
        for minibatch, target in [(128, 1.3), (1, 1.5)]
        for name in LARGE
    ]
    on_cpu = [
        replace(nets[name], device="cpu", minibatch=128 if name in SMALL else 32, target=1.5)
        for name in ("resnet20", "resnet18", "mobilenetv2_100")
    ]
    on_cpu += [
        replace(case, mode="test", minibatch=minibatch, target=1)
        for case in on_cpu
        for minibatch in (case.minibatch, 1)
    ]
    suites = {
        "modern": list(nets.values()),
        "modern-variants": [replace(case, target=1.2) for case in variants],
        "modern-inference": inference,
        "modern-cpu": on_cpu,
    }
    # The example of that name is for 32x32 pictures.
    nets["resnet18-224"] = nets.pop("resnet18")
    return suites | {name: [case] for name, case in nets.items()}
