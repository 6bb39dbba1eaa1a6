"""The nets and suites that can be named on the command line."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import Shape

from . import ROOT, modern
from .cases import LABELS, Case

EXAMPLES = ("19pct", "80sec", "18pct", "conv-local-13pct", "conv-local-11pct")
CLASSIC = ("19pct", "80sec", "18pct", "conv-local-11pct")
LARGE = {"alexnet": 1.4, "vgg16": 1, "resnet18": 1}  # with the ratio to reach
# The ratios to reach on ResNet-20 and ResNet-18. On all of one GPU, rtx4090 has the plans of rtx3060.
STAND_INS = {"rtx3060": (3.5, 1.2), "rtx5090": (3.5, 1.2), "t4": (2.5, 0.8)}
# The side that a net sees, and the border that is cropped away.
CROPS = {"conv-local-13pct": (24, 4), "conv-local-11pct": (24, 4), "alexnet": (224, 16), "vgg16": (224, 16)}

# Nets as a user might edit them: the image's side, the minibatch and the layers before the classifier.
EDITED = {
    "narrow": (24, 256, "conv:16:5 max conv:16:5 avg conv:32:5 avg"),
    "wide": (32, 128, "conv:64:5 max conv:128:5 avg conv:128:5 avg"),
    "odd-widths": (32, 128, "conv:20:5 max conv:50:5 avg conv:72:3 avg"),
    "deep-3x3": (32, 128, "conv:32:3 conv:32:3 max conv:64:3 conv:64:3 max conv:128:3 avg"),
    "7x7": (40, 96, "conv:24:7 max conv:48:7 max conv:48:5 avg"),
    "large-images": (64, 64, "conv:32:5 max conv:48:5 max conv:64:3 avg conv:64:3 avg"),
    "dropout-fc": (32, 128, "conv:32:5 max conv:64:5 max conv:64:5 avg dropout fc:256 dropout"),
    "dropout-conv": (48, 192, "conv:40:3 max dropout conv:80:3 max dropout conv:100:3 avg"),
    "norms": (28, 100, "conv:48:5 max cmrnorm conv:96:5 cmrnorm max fc:128"),
}

# Nets that suit us badly: large products, which cuDNN does well, and no convolution at all.
HARD = {
    "heavy": (64, 64, "conv:128:7 max conv:128:7 max conv:128:5 avg"),
    "128x128": (128, 32, "conv:32:5 max conv:64:5 max conv:128:3 max conv:128:3 avg"),
    "mlp": (32, 128, "fc:2048 fc:2048"),
}


def read_case(name: str, definition: Path, parameters: Path) -> Case:
    return Case(name=name, definition=CfgFile.read(definition), parameters=CfgFile.read(parameters))


def example(name: str) -> Case:
    folder = ROOT / "example-layers"
    case = read_case(name, folder / f"layers-{name}.cfg", folder / f"layer-params-{name}.cfg")
    side, border = CROPS.get(name, (32, 0))
    return replace(case, inputs=(Shape(3, side, side), LABELS), border=border)


def written_case(name: str, layers: dict[str, str], rules: dict[str, str], **others: Any) -> Case:
    """Each section is its keys with blanks between."""

    def file(prefix: str, sections: dict[str, str]) -> CfgFile:
        lines = (f"[{title}] {keys} ".replace(" ", "\n") for title, keys in sections.items())
        return CfgFile(f"{prefix}-{name}.cfg", "".join(lines))

    return Case(
        name=name, definition=file("layers", layers), parameters=file("layer-params", rules), **others
    )


def edited(name: str) -> Case:
    side, minibatch, words = (EDITED | HARD)[name]
    learning = "epsW=0.001 epsB=0.002 momW=0.9 momB=0.9 wc=0.004"
    layers = {"labels": "type=data dataIdx=1", "data": "type=data dataIdx=0"}
    rules = {"logprob": "coeff=1"}
    top = "data"
    for number, word in enumerate(words.split(), 1):
        kind, *sizes = word.split(":")
        layer = f"{kind}{number}"
        match kind, [*map(int, sizes)]:
            case "conv", [filters, size]:
                keys = f"type=conv filters={filters} filterSize={size} padding={size // 2} neuron=relu"
                keys += " initW=0.0001" if top == "data" else ""
                rules[layer] = learning
            case "fc", [outputs]:
                keys, rules[layer] = f"type=fc outputs={outputs} neuron=relu", learning
            case "cmrnorm", []:
                keys, rules[layer] = "type=cmrnorm size=5", "scale=0.001 pow=0.75"
            case "dropout", []:
                rules[top] = f"{rules.get(top, '')} dropout=0.5"
                continue
            case _:
                keys = f"type=pool pool={kind} sizeX=3 stride=2"
        layers[layer], top = f"{keys} inputs={top}", layer
    layers["fc10"], rules["fc10"] = f"type=fc outputs=10 inputs={top}", learning
    layers |= {"probs": "type=softmax inputs=fc10", "logprob": "type=cost.logreg inputs=labels,probs"}
    return written_case(name, layers, rules, inputs=(Shape(3, side, side), LABELS), minibatch=minibatch)


def stand_ins(nets: dict[str, list[Case]]) -> list[Case]:
    cases = []
    for gpu, targets in STAND_INS.items():
        cases += [replace(nets[name][0], as_gpu=gpu, group=f"classic nets as {gpu}") for name in CLASSIC]
        for name, target in zip(("resnet20", "resnet18-224"), targets, strict=True):
            cases.append(replace(nets[name][0], as_gpu=gpu, target=target))
    return cases


def named() -> dict[str, list[Case]]:
    nets = {name: example(name) for name in (*EXAMPLES, *LARGE)}
    nets |= {name: replace(edited(name), group="edited nets") for name in EDITED}
    nets |= {name: edited(name) for name in HARD}
    hard = [*(nets[name] for name in HARD), replace(nets["19pct"], precision="fp32")]
    classic = [
        replace(nets["19pct"], target=7),
        replace(nets["80sec"], target=7),
        replace(nets["18pct"], target=5),
        replace(nets["conv-local-11pct"], target=5),
        replace(nets["19pct"], minibatch=1024, target=5),
        replace(nets["19pct"], tier="mma", target=6),
        replace(nets["19pct"], mode="test", target=4),
    ]
    changed = [replace(nets[name], target=2) for name in EDITED]
    cpu = [replace(nets[name], device="cpu", target=1) for name in ("19pct", "conv-local-11pct")]
    large = [replace(nets[name], target=target) for name, target in LARGE.items()]
    suites = {"classic": classic, "edited": changed, "large": large, "hard": hard, "cpu": cpu}
    suites["targets"] = classic + changed + large + cpu
    every = suites | {name: [case] for name, case in nets.items()} | modern.named()
    return every | {"stand-ins": stand_ins(every)}
