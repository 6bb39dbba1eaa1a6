"""`convnet import`: makes a run folder of a pretrained model, with a cfg to edit and a checkpoint."""

import argparse
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from cudaconvnet.importing import imported, pretrained
from cudaconvnet.importing.imported import Imported
from cudaconvnet.net.catalogue import CFG_NAME
from cudaconvnet.net.inputs import Shape
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.support.errors import ConvnetError

_PICKLES = {".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth", ".tar"}


def _shape(text: str) -> Shape:
    if not re.fullmatch(r"([1-9][0-9]{0,4}[x,]){2}[1-9][0-9]{0,4}", text):
        raise argparse.ArgumentTypeError(f"expected CHANNELSxHEIGHTxWIDTH, not {text!r}")
    return Shape(*map(int, re.split("[x,]", text)))


def numbers(text: str) -> tuple[float, ...]:
    values = tuple(map(float, text.split(",")))
    if not all(map(math.isfinite, values)):
        raise ValueError(text)
    return values


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="convnet import",
        description="Turn a pretrained model into a folder with a cfg and a checkpoint.",
        epilog="Example: convnet import timm/resnet18.a1_in1k -o resnet18",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a timm model's name on the hub, a folder of its files, or an ONNX file",
    )
    add("-o", "--output", required=True, type=Path, metavar="FOLDER", help="where to write the net")
    add("--no-check", action="store_true", help="do not run the source to compare their outputs")
    add = parser.add_argument_group("for ONNX").add_argument
    add("--input-shape", type=_shape, metavar="CxHxW", help="if the model leaves it open")
    add(
        "--mean", type=numbers, default=(), metavar="R,G,B", help="take pixels of 0 to 255, and subtract this"
    )
    add("--deviation", type=numbers, default=(), metavar="R,G,B", help="then divide by this")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    suffix = "" if os.path.isdir(flags.source) else Path(flags.source).suffix.lower()
    is_onnx = suffix == ".onnx" or (os.path.isfile(flags.source) and suffix not in {".safetensors", ".json"})
    if suffix in _PICKLES:
        raise ConvnetError(
            f"{flags.source} is named as a pickle, which could run code, and holds no cfg; "
            "load it into its module, and call Network.from_torch"
        )
    if not is_onnx and (flags.input_shape or flags.mean or flags.deviation):
        parser.error("--input-shape, --mean and --deviation are for ONNX files")
    if min(flags.deviation, default=1) <= 0:
        parser.error("--deviation must be above 0")
    imported.require_room(flags.output)
    model, notes = _from_onnx(flags) if is_onnx else _from_timm(flags)
    run = model.as_run()
    imported.write_folder(run, flags.output)
    print(*notes, *_summary(run, flags.output), sep="\n")
    return 0


def _from_timm(flags: argparse.Namespace) -> tuple[Imported, list[str]]:
    model = pretrained.pretrained(flags.source)
    licence = f"Licence of the weights: {model.origin.licence or 'not stated in their files'}"
    return model, [licence, *([] if flags.no_check else [pretrained.check(model)])]


def _from_onnx(flags: argparse.Namespace) -> tuple[Imported, list[str]]:
    if importlib.util.find_spec("onnx") is None:
        raise ConvnetError(
            "reading ONNX needs the package onnx: install the extra `onnx`, or `pip install onnx`"
        )
    from cudaconvnet.importing.onnx_reader import OnnxFile

    file = OnnxFile(Path(flags.source), flags.input_shape, flags.mean, flags.deviation)
    conversion = file.conversion()
    notes = [] if flags.no_check else [file.check(conversion)]
    if file.is_channels_last:
        notes.append(
            "Arrays may have their channels last, as the source's had. In the cfg and exports they are first"
        )
    return conversion.model, notes


def _summary(run: Checkpoint, folder: Path) -> list[str]:
    spec, data = run.data.inputs[0], run.net.data_layers[0]
    values = "pixels from 0 to 255" if spec.element == "uint8" else "values as the source does"
    weights = sum(layer.parameter_count() for layer in run.net.layers)
    result = f"gives {run.data.classes:,} classes" if run.data.classes else "has no softmax"
    return [
        f"Wrote {folder}: the cfg {CFG_NAME}, and a checkpoint of {weights:,} weights",
        f"The net takes {data.shape_text()} {values}, and {result}",
    ]
