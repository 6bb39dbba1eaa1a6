"""Writes a net's cfg files out as one, with a section for each layer and no blocks or defaults."""

from collections.abc import Sequence

from cudaconvnet.net import reading
from cudaconvnet.net.building import build_layers, check_idle_parts, why_idle
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.dialects import Dialect, recognise
from cudaconvnet.net.drafts import Draft
from cudaconvnet.net.inputs import DataSpec
from cudaconvnet.net.layers import Data, Layer, Neuron
from cudaconvnet.net.layers.functions import calling_user_functions
from cudaconvnet.net.layers.keys import File
from cudaconvnet.net.net import function_folders


def flat_cfg(
    definition: CfgFile,
    parameters: CfgFile | None,
    data: DataSpec,
    overrides: Sequence[str] = (),
    dialect: Dialect | None = None,
) -> str:
    """It gives the same net as those arguments of `Net.from_cfg`, and is checked as they are."""
    dialect = dialect or recognise(definition, parameters)
    drafts = reading.read_pair(definition, parameters, overrides, dialect)
    with calling_user_functions(function_folders(definition), 0):
        layers = build_layers(drafts, data, seed=0)
    check_idle_parts(drafts, layers)
    sections: dict[str, dict[str, str]] = {}
    written: dict[str, str] = {}  # the layer whose `neuron=` made each
    for draft, layer in zip(drafts, layers, strict=True):
        keys = _keys(draft, layer)
        if isinstance(layer, Neuron) and layer.detached:
            if keys.keys() <= {"type", "neuron"}:
                written[layer.name] = layer.inputs[0]
                continue
            del sections[layer.inputs[0]]["neuron"]  # it has parameters, so it needs a section
        inputs = (
            {"inputs": ",".join(written.get(name, name) for name in layer.inputs)} if layer.inputs else {}
        )
        sections[layer.name] = {"type": layer.type} | inputs | keys
    text = "\n".join(
        f"[{name}]\n" + "".join(f"{key}={_escaped(value)}\n" for key, value in keys.items())
        for name, keys in sections.items()
    )
    evident = recognise(CfgFile(definition.name, text), None) == dialect
    return text if evident else f"# Give --dialect={dialect} with this file.\n\n{text}"


def _keys(draft: Draft, layer: Layer) -> dict[str, str]:
    """As they were typed, but without those that would only draw a warning."""
    idle = {"inputs", *["dropout"] * isinstance(layer, Data)}
    keys = (key for key in draft.keys(File.DEFINITION, File.PARAMETERS) if key.name in draft.entries)
    return {k.name: draft.entries[k.name].value for k in keys if not (k.name in idle or why_idle(k, layer))}


def _escaped(value: str) -> str:
    return value.replace("%", "%%").replace("\n", "\n  ")
