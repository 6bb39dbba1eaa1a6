"""`convnet check`: validates a cfg and prints what the net costs, without data, a GPU or weights."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from cudaconvnet.data import normalisation
from cudaconvnet.engine import native
from cudaconvnet.engine.lowering import lower
from cudaconvnet.engine.profiles import PROFILES, Profile
from cudaconvnet.net import catalogue
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.flat_cfg import flat_cfg
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.net.net import Net
from cudaconvnet.outputs.layer_table import layer_table
from cudaconvnet.runs import checkpoint


def _input_shapes(text: str) -> list[Shape]:
    items = [item.strip() for item in text.split(",")]
    if not all(re.fullmatch(r"[1-9][0-9]{0,17}((x[1-9][0-9]{0,17}){2})?", item) for item in items):
        raise argparse.ArgumentTypeError(f"expected sizes such as 3072,1 or 3x32x32,1, not {text!r}")
    return [Shape(*[*map(int, item.split("x")), 1, 1][:3]) for item in items]


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def _plan_on(profile: Profile, net: Net, minibatch: int) -> str:
    engine, precision = native.load(), native.precision_for(profile.capability)
    graph, gpu = lower(normalisation.with_any_statistics(net)).graph(), engine.GpuProperties(*profile)
    settings, goals = engine.Settings(minibatch=minibatch, precision=precision), [engine.Goal("train")]
    needed = engine.planned_memory(graph, settings, [*goals, engine.Goal("test")], gpu)
    verdict = "" if needed < profile.memory_bytes else ", so it needs a smaller minibatch"
    return (
        f"{engine.describe_plan(graph, settings, goals[0], gpu)}\n"
        f"In {precision}, training takes {needed / 2**20:,.0f} of the {profile.name}'s "
        f"{profile.memory_bytes >> 20:,} MiB, beside the data and the driver{verdict}."
    )


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="convnet check",
        description="Validate a cfg and show each layer's shape, parameters, FLOPs and memory.",
        epilog=f"The shipped nets are {', '.join(catalogue.names())}.",
        allow_abbrev=False,
    )
    named = parser.add_mutually_exclusive_group(required=True)
    named.add_argument(
        "net", nargs="?", metavar="NET", help="layer definition file, imported folder or shipped net"
    )
    named.add_argument("--layer-def", metavar="FILE", help="the same")
    parser.add_argument("--layer-params", metavar="FILE", help="layer parameter file, if there is one")
    parser.add_argument(
        "--input-dims",
        type=_input_shapes,
        metavar="SIZES",
        help="for each dataIdx, a size or CHANNELSxHEIGHTxWIDTH, as in 3072,1; a shipped net has its own",
    )
    parser.add_argument("--classes", type=_positive, metavar="N", help="classes that the data has")
    parser.add_argument("--mini", type=_positive, default=128, metavar="N", help="minibatch size (128)")
    parser.add_argument(
        "--set", action="append", default=[], metavar="LAYER.KEY=VALUE", help="override a key"
    )
    parser.add_argument(
        "--dialect", type=int, choices=(1, 2), help="version of cuda-convnet to follow; told from the files"
    )
    parser.add_argument("--as-gpu", choices=PROFILES, help="also show the kernels and memory on that GPU")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--keys", action="store_true", help="also list every key as it was understood")
    shown.add_argument("--expand", action="store_true", help="print one cfg with a section for each layer")
    shown.add_argument("--source", action="store_true", help="print the definition as it is, to edit a copy")
    arguments = parser.parse_args(argv)

    definition = CfgFile.read(catalogue.definition_in(arguments.net or arguments.layer_def or ""))
    parameters = None if arguments.layer_params is None else CfgFile.read(arguments.layer_params)
    if arguments.source:
        print("\n".join(definition.lines()), end="")
        return 0
    usual = catalogue.usual_data(definition.name) if definition.name in catalogue.names() else None
    if arguments.input_dims:
        inputs = {index: InputSpec(shape=shape) for index, shape in enumerate(arguments.input_dims)}
    elif usual:
        inputs = usual.inputs
    elif checkpoint.numbered_files(folder := Path(definition.name).parent):
        usual = checkpoint.load(folder).data
        inputs = usual.inputs
    else:
        parser.error("--input-dims is required, as in --input-dims=3x32x32,1")
    data = DataSpec(inputs=inputs, classes=arguments.classes or (usual.classes if usual else None))
    if arguments.expand:
        print(flat_cfg(definition, parameters, data, arguments.set, arguments.dialect), end="")
        return 0
    net = Net.from_cfg(definition, parameters, data, overrides=arguments.set, dialect=arguments.dialect)
    print(layer_table(net, arguments.mini))
    print(
        "\nFLOPs are of the forward pass; training takes about three times as many.\n"
        f"Memory is for float32 weights, momentum, gradients and {arguments.mini} cases of outputs, "
        "before the engine fuses layers and reuses buffers."
    )
    print(
        f"The files are read as {net.conventions.program}'s (--dialect={net.dialect}).",
        *net.placement_notes(),
        sep="\n",
    )
    if arguments.as_gpu:
        print(f"\n{_plan_on(PROFILES[arguments.as_gpu], net, arguments.mini)}")
    if arguments.keys:
        print()
        for name, settings in net.settings().items():
            print(f"[{name}]", *(f"{key}={value}" for key, value in settings.items()))
    return 0
