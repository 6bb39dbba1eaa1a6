"""Gives each layer its entries from the two cfg files and from --set."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from cudaconvnet.net import blocks, parameter_file, strays
from cudaconvnet.net.cfg import CfgFile, Entry, Outline, Section
from cudaconvnet.net.dialects import Dialect
from cudaconvnet.net.drafts import CLASSES, INPUTS, MAX_LAYERS, Draft
from cudaconvnet.net.expansion import expand
from cudaconvnet.net.layers import LAYER_TYPES, Data, Layer, Neuron, keys_of
from cudaconvnet.net.layers.keys import File, suggestion
from cudaconvnet.net.overrides import Override
from cudaconvnet.support.errors import ConvnetError, warn

Strays = list[tuple[Draft, Entry]]

_DEFINED = keys_of(Layer)["defined_parameters"]
# Left out, these are worked out by the layer, and the original's checkpoints hold the result.
_WORKED_OUT = {"channels", "filterChannels", "modulesX", "outputs", "outputsX", "startY", "end"}


def read_pair(
    definition: CfgFile, parameters: CfgFile | None, overrides: Sequence[str], dialect: Dialect
) -> list[Draft]:
    """The classic layer list: file order, with each `neuron=` a layer of its own."""
    short = is_short(definition)
    whole = short or not parameters
    drafts, unread, remaining = _read_definition(definition, overrides, dialect, whole)
    defined = [
        (draft, key, draft.entries.get(key.name)) for draft in drafts for key in draft.keys(File.PARAMETERS)
    ]
    _set_parameters(drafts, parameters, remaining, strays.refuse, short)
    strays.judge_keys(unread, File.DEFINITION, strays.refuse)
    said = set()
    for draft, key, entry in () if whole else defined:
        if entry is None or entry.place in said:
            continue
        start, winner = f"{entry.place}: layer {draft.name!r}: {entry.key}", draft.entries[key.name]
        if winner is entry and not key.former_file:
            said.add(entry.place)
            warn(f"{start}={entry.value} applies, although it belongs in the parameter file")
        elif winner is not entry and not entry.inherited:
            warn(f"{start} has no effect: {winner.place} sets it too")
    return drafts


def is_short(definition: CfgFile | None) -> bool:
    return definition is not None and blocks.is_short(definition.outline(quiet=True))


def change_parameters(
    drafts: Sequence[Draft], parameters: CfgFile | None, overrides: Sequence[str], known: bool, short: bool
) -> None:
    """A new file replaces every parameter: one that it leaves out is the definition's, or the default."""
    kept = []
    for draft in drafts if parameters else ():
        for key in draft.keys(File.PARAMETERS):
            if key.former_file:
                kept.append((draft, key.name, draft.entries[key.name]))
            else:
                draft.entries.pop(key.name, None)
        draft.remember(dict(draft.value(_DEFINED) or ()))
    objection = warn if known else strays.refuse
    _set_parameters(drafts, parameters, map(Override.parse, overrides), objection, short)
    for draft, name, entry in kept:
        if parameters and draft.entries[name] is entry and not short:
            warn(f"{parameters.name}: layer {draft.name!r} has no {name}, and keeps {entry.value}")


def redefine_parameters(
    drafts: Sequence[Draft], definition: CfgFile, parameters: CfgFile | None, overrides: Sequence[str]
) -> None:
    """Takes every parameter anew, from a definition of the same net that holds some or all of them."""
    read = {draft.name: draft for draft in read_pair(definition, parameters, overrides, drafts[0].dialect)}
    for draft in drafts:
        new = read[draft.name]
        draft.place, draft.via, draft.parameter_file = new.place, new.via, new.parameter_file
        for key in [_DEFINED, *draft.keys(File.PARAMETERS)]:
            draft.entries.pop(key.name, None)
            if key.name in new.entries:
                draft.entries[key.name] = new.entries[key.name]


def require_definition(
    net: Sequence[Draft], given: CfgFile, overrides: Sequence[str], first: CfgFile | None, tunable: bool
) -> None:
    """It must mean the same as the run's `first` file. Without one, or after surgery, the same as the net.

    The parameters of a `tunable` one may differ.
    """
    if first and first.text == given.text:
        return
    drafts, unread, _ = _read_definition(given, overrides, net[0].dialect, tunable)
    problem = _difference(drafts, net, given.name)
    if first:
        started = _read_definition(first, overrides, net[0].dialect, tunable)[0]
        if problem or not _difference(started, net, first.name):
            problem = _difference(drafts, started, given.name, exact=True, tunable=tunable)
    if problem:
        raise ConvnetError(
            f"{problem}. A run keeps its net: undo the change, or start a new run, "
            "to which --init-from can copy the weights"
        )
    strays.judge_keys(unread, File.DEFINITION, strays.refuse if first else warn)


def _difference(
    given: Sequence[Draft], stored: Sequence[Draft], file: str, exact: bool = False, tunable: bool = False
) -> str:
    """The first, in words. Only another file has the keys `exact`ly as they were written."""
    written = ([draft for draft in each if not _is_detached(draft)] for each in (given, stored))
    for new, old in itertools.zip_longest(*written):
        if new is None:
            return f"{file} lacks the stored net's layer {old.name!r}"
        if old is None or new.name != old.name:
            return new.message("", f"the stored net has {repr(old.name) if old else 'no layer'} in its place")
        for key in old.keys(File.DEFINITION, *[File.PARAMETERS] * (exact and not tunable)):
            entry, was = new.entries.get(key.name), old.entries.get(key.name)
            worked_out = not exact and key.name in _WORKED_OUT and (entry is None or entry.value == "0")
            worked_out |= (
                key.name == "outputs" and bool(entry and entry.value.lower() == CLASSES) and not exact
            )
            if not worked_out and old.would_change(key, entry):
                now, before = (
                    f"{key.name}={each.value}" if each else f"no {key.name}" for each in (entry, was)
                )
                return new.message(key.name, f"it has {now}, but the stored net has {before}")
    return ""


def _is_detached(draft: Draft) -> bool:
    return draft.cls is Neuron and draft.value(keys_of(Neuron)["detached"])


def _read_definition(
    definition: CfgFile, overrides: Sequence[str], dialect: Dialect, whole: bool
) -> tuple[list[Draft], Strays, list[Override]]:
    """Also gives the entries that no layer took, and the overrides that are not of the definition.

    A `whole` file is meant to hold parameters too.
    """
    outline, parsed = definition.outline(), list(map(Override.parse, overrides))
    _require_length(definition, len(outline.sections))
    if not any("type" in each.entries for each in [*outline.sections.values(), *outline.defaults.values()]):
        raise ConvnetError(f"{definition.name}: no section has a type; is this the parameter file?")
    expansion = expand(outline, parsed)
    sections = expansion.layers
    _require_length(definition, len(sections))
    read = [(Draft(s.name, s.place, dialect=dialect, via=s.via), s) for s in sections.values()]
    for draft, section in read:
        if entry := section.entries.get("type", section.on_header):
            draft.entries["type"] = entry
    variables = definition.variables() - (expansion.arguments - outline.inherited().keys())
    by_chance = variables & _variables_of_structure(outline) if whole else variables
    drafts, unread = [draft for draft, _ in read], _take(read, File.DEFINITION, variables, by_chance)
    for draft in drafts:
        _drop_comments_after_names(draft, sections)
        keys = (key.name for key in draft.keys(File.PARAMETERS) if not key.former_file)
        if defined := {name: draft.entries[name].value for name in keys if name in draft.entries}:
            draft.remember({_DEFINED.name: json.dumps(defined)})
    remaining = [
        override
        for override in parsed
        if not override.apply(drafts, File.DEFINITION)
        and (override not in expansion.applied or override.apply(drafts, File.PARAMETERS))
    ]
    for draft in drafts:
        if draft.cls is not Data:
            draft.inputs = draft.value(INPUTS)
    return _detach_neurons(drafts), unread, remaining


def _require_length(definition: CfgFile, sections: int) -> None:
    if not 0 < sections <= MAX_LAYERS:
        raise ConvnetError(f"{definition.name} has {sections} sections; a net has 1 to {MAX_LAYERS} layers")


def _variables_of_structure(outline: Outline) -> set[str]:
    """Those that a key other than a parameter refers to. In `epsB=%(epsW)s`, epsW is still a rate."""
    keys = (key for cls in LAYER_TYPES.values() for key in keys_of(cls).values())
    parameters = {key.name.lower() for key in keys if key.file is File.PARAMETERS}
    sections = [*outline.sections.values(), *outline.defaults.values()]
    entries = (entry for each in sections for key, entry in each.entries.items() if key not in parameters)
    return {name for entry in entries for name in entry.variables}


def _take(
    sections: Iterable[tuple[Draft, Section]],
    file: File,
    variables: set[str],
    by_chance: Collection[str] = (),
) -> Strays:
    """Gives each layer its keys, and returns the rest. The definition may hold parameters too.

    A variable may have a parameter's name `by_chance`, as in padding=%(pad)s.
    """
    unread, used = [], set()
    for draft, section in sections:
        taken = set(variables)
        for key in draft.keys(File.DEFINITION, File.PARAMETERS):
            defined = file is File.DEFINITION and key.name.lower() not in by_chance
            names = [name for name in (key.name.lower(), key.former_name.lower()) if name in section.entries]
            if names and (defined or file in {key.file, key.former_file}):
                draft.entries[key.name] = section.entries[names[0]]
                taken.add(names[0])
        used |= taken
        unread += [(draft, entry) for name, entry in section.entries.items() if name not in taken]
        if section.on_header:
            unread.append((draft, section.on_header))
    return [(draft, entry) for draft, entry in unread if not (entry.inherited and entry.key.lower() in used)]


def _set_parameters(
    drafts: Sequence[Draft],
    parameters: CfgFile | None,
    overrides: Iterable[Override],
    objection: strays.Objection,
    short: bool,
) -> None:
    if parameters:
        served = parameter_file.serve(drafts, parameters, short, objection)
        unread = _take(served.sections, File.PARAMETERS, parameters.variables())
        strays.judge_keys(unread, File.PARAMETERS, objection)
        for section in served.nameless:
            strays.judge_section(section, served.unnamed, drafts, objection, served.by_default)
    for override in overrides:
        if not override.apply(drafts, File.PARAMETERS):
            raise override.refusal(drafts)


def _drop_comments_after_names(draft: Draft, layers: Collection[str]) -> None:
    """'#' and ';' with no blank before them may instead be part of a name, or a comma's misspelling."""
    for key in {"inputs", "weightSource"} & draft.entries.keys():
        before, *after = re.split("[#;]", draft.entries[key].value)
        if not after or any(re.search("[#;]", name) for name in layers):
            continue
        if re.split("[,[]", after[0])[0].strip() not in layers:
            draft.entries[key] = replace(draft.entries[key], value=before)


def _detach_neurons(drafts: Sequence[Draft]) -> list[Draft]:
    names = {draft.name for draft in drafts}
    activated: dict[str, str] = {}
    layers = []
    for draft in drafts:
        for name in draft.inputs:
            if name not in names:
                raise ConvnetError(
                    draft.message("inputs", f"there is no layer {name!r}{suggestion(name, names)}")
                )
        draft.inputs = tuple(activated.get(name, name) for name in draft.inputs)
        layers.append(draft)
        entry = draft.entries.get("neuron") if draft.takes_neuron else None
        if entry and entry.value:
            candidates = (f"{draft.name}_neuron{f'.{n}' if n else ''}" for n in itertools.count())
            activated[draft.name] = name = next(name for name in candidates if name not in names)
            neuron = Draft(name, entry.place, (draft.name,), {"neuron": entry}, dialect=draft.dialect)
            neuron.remember({"type": Neuron.type, "detached": "1"})
            layers.append(neuron)
    return layers
