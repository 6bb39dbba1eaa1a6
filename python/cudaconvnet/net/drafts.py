"""Layers while they are still text. Cfg files, checkpoints and old layer dicts all become Drafts first."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cudaconvnet.net.cfg import Entry
from cudaconvnet.net.dialects import Dialect
from cudaconvnet.net.inputs import Shape
from cudaconvnet.net.layers import LAYER_TYPES, Activation, Cost, Data, Layer, Neuron, keys_of
from cudaconvnet.net.layers.keys import File, Key, Kind, choice, listed, typing_hint
from cudaconvnet.support.errors import ConvnetError, warn

MAX_LAYERS = 4096
CLASSES = "classes"  # as a number of outputs

_STORED = "the checkpoint"
# The keys that are no fields of a layer.
_TYPE = Key(name="type", kind=choice("layer type", *LAYER_TYPES), doc="")
INPUTS = Key(name="inputs", kind=replace(listed("names", str), free_text=True), doc="")
_NEURON = Key(
    name="neuron",
    kind=Kind("neuron", lambda text: Activation.parse(text) if text else None),
    doc="",
    default=None,
)


@dataclass
class Draft:
    name: str
    place: str  # of its header
    inputs: tuple[str, ...] = ()
    entries: dict[str, Entry] = field(default_factory=dict)  # of both files, by the key's declared name
    parameter_file: str = ""  # the place of its parameter section, or else that file's name
    foreign: Mapping[str, Any] = field(default_factory=dict)
    dialect: Dialect = 1
    via: str = ""  # as in Section

    @classmethod
    def stored(
        cls, name: str, kind: str, inputs: Iterable[str], settings: Mapping[str, str], dialect: Dialect = 1
    ) -> "Draft":
        draft = cls(name, _STORED, inputs=tuple(inputs), parameter_file=_STORED, dialect=dialect)
        draft.remember({**settings, "type": kind})
        return draft

    @property
    def cls(self) -> type[Layer]:
        return LAYER_TYPES[self.value(_TYPE)]

    def remember(self, settings: Mapping[str, str]) -> None:
        self.entries |= {key: Entry(key, text, _STORED) for key, text in settings.items()}

    def keys(self, *files: File) -> list[Key]:
        """All that it may have in those files."""
        keys = [_TYPE] if self.cls is Data else [_TYPE, INPUTS]
        if self.takes_neuron:
            keys.append(_NEURON)
        keys += keys_of(self.cls, self.dialect).values()
        return [key for key in keys if key.file in files and key.is_read_in(self.dialect)]

    @property
    def takes_neuron(self) -> bool:
        return not issubclass(self.cls, Data | Cost | Neuron)

    def message(self, key_name: str, problem: str) -> str:
        place = self.entries[key_name].place if key_name in self.entries else self.place
        return f"{place}: layer {self.name!r}{self.via}: {problem}"

    def value(self, key: Key) -> Any:
        entry = self.entries.get(key.name) if key.is_read_in(self.dialect) else None
        if entry is None:
            if not key.required:
                return key.default_for(len(self.inputs))
            place, advice = self.place, ""
            if key.file is File.PARAMETERS:
                place = self.parameter_file or place
                advice = "" if self.parameter_file else "; set it here, in [DEFAULT] or in a parameter file"
            raise ConvnetError(f"{place}: layer {self.name!r}{self.via}: {key.name} is missing{advice}")

        def about(problem: str) -> str:
            text = entry.value if len(entry.value) < 80 else f"{entry.value[:77]}..."
            return self.message(key.name, f"{entry.key}={' '.join(text.split())}: {problem}")

        if entry.fault:
            raise ConvnetError(about(entry.fault))
        try:
            return key.parse(entry.value, len(self.inputs), lambda problem: warn(about(problem)))
        except ValueError as error:
            raise ConvnetError(about(typing_hint(entry.value, str(error)))) from None

    def would_change(self, key: Key, entry: Entry | None) -> bool:
        """Whether the layer would compute or learn something else with that entry, or without any."""

        def meaning(entry: Entry | None) -> object:
            if entry is None:
                return key.default_for(len(self.inputs))
            try:
                return key.parse(entry.value, len(self.inputs), lambda _: None)
            except ValueError:
                return entry.value

        if key.switch and not self.would_change(keys_of(self.cls)[key.switch], None):
            return False  # the switch is off
        return not key.advisory and meaning(entry) != meaning(self.entries.get(key.name))

    def lacks_parameters(self) -> bool:
        keys = keys_of(self.cls, self.dialect)
        absent = (key for key in self.keys(File.PARAMETERS) if key.required and key.name not in self.entries)
        return any(key.trains not in keys or self.value(keys[key.trains]) for key in absent)

    def build(self, sources: Sequence[Shape]) -> Layer:
        """Raises KeyFault for what the layer itself refuses."""
        values: dict[str, Any] = {}
        for attribute, key in keys_of(self.cls, self.dialect).items():
            if key.switch and not any(values[key.switch]):
                values[attribute] = None
            elif key.required and key.name not in self.entries and not values.get(key.trains, True):
                values[attribute] = key.parse("0", len(self.inputs), warn)
            else:
                values[attribute] = self.value(key)
        return self.cls(
            name=self.name,
            inputs=self.inputs,
            sources=tuple(sources),
            dialect=self.dialect,
            foreign=self.foreign,
            **values,
        )


def drafts_of(layers: Sequence[Layer]) -> list[Draft]:
    """With `inputs` and `neuron` as the definition file had them."""
    drafts: dict[str, Draft] = {}
    written: dict[str, str] = {}  # a layer's name for its own neuron
    for layer in layers:
        draft = Draft.stored(layer.name, layer.type, layer.inputs, layer.settings(*File), layer.dialect)
        draft.foreign, drafts[layer.name] = layer.foreign, draft
        draft.remember({"inputs": ",".join(written.get(name, name) for name in layer.inputs)})
        if isinstance(layer, Neuron) and layer.detached:
            written[layer.name] = layer.inputs[0]
            drafts[layer.inputs[0]].remember({"neuron": str(layer.activation)})
    return list(drafts.values())
