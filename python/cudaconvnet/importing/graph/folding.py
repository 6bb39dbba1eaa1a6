"""Writes the modules that a model repeats as blocks, to keep its cfg short. No layer's name changes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from cudaconvnet.importing.graph.sections import Section, lines_of, unused_name
from cudaconvnet.net.blocks import BLOCK, INPUT, all_learning_keys
from cudaconvnet.net.layers import LAYER_TYPES

_LEAST_SAVING = 12  # lines, below which the layers are easier to read as they are

Column = list[str | None]  # a value for each module, or None where it does not matter


@dataclass(frozen=True)
class _Module:
    """A run of layers under one path, with one input and one output."""

    path: str
    source: str
    positions: range
    members: dict[str, Section]  # with their names and inputs as a block has them

    def suits(self, block: "_Module") -> bool:
        """Whether it is that one with some layers left out, each of which then stands for its first input."""
        stands_for, kept = {INPUT: INPUT}, []
        for name, section in block.members.items():
            inputs = tuple(stands_for[each] for each in section.inputs)
            stands_for[name] = name if name in self.members else inputs[0]
            if own := self.members.get(name):
                if (own.type, own.inputs, own.keys.keys()) != (section.type, inputs, section.keys.keys()):
                    return False
                kept.append(name)
        is_whole = kept == list(self.members) and 2 * len(kept) >= len(block.members)
        return is_whole and stands_for[list(block.members)[-1]] == kept[-1]


@dataclass(frozen=True)
class _Folded:
    definition: list[str]
    uses: dict[range, Section]  # by the positions of the layers that each stands for


def folded_lines(sections: Sequence[Section], titles: Mapping[str, str]) -> list[str]:
    """`titles` has the class of each module, after which its block is named."""
    modules, definitions, uses = list(_modules(sections)), list[str](), dict[range, Section]()
    taken = {BLOCK, *LAYER_TYPES, *(section.name.partition(".")[0].lower() for section in sections)}

    def saving(family: Sequence[_Module]) -> int:
        folded = _folded(family, "")
        before = sum(len(list(lines_of(module.members.values(), INPUT))) for module in family)
        return before - len(folded.definition) - sum(2 + len(use.keys) for use in folded.uses.values())

    while (family := max(_families(modules), key=saving, default=None)) and saving(family) >= _LEAST_SAVING:
        title = re.sub(r"\W", "", titles.get(family[0].path, ""), flags=re.ASCII)
        folded = _folded(family, unused_name(title or "unit", taken))
        definitions += ["", *folded.definition]
        uses |= folded.uses
        used = {position for module in family for position in module.positions}
        modules = [module for module in modules if used.isdisjoint(module.positions)]
    top = dict(enumerate(sections))
    for positions, use in uses.items():
        top = {n: use if n == positions[0] else each for n, each in top.items() if n not in positions[1:]}
    return [*lines_of(top.values()), *definitions]


def _modules(sections: Sequence[Section]) -> Iterator[_Module]:
    positions, readers = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for position, section in enumerate(sections):
        for dot in re.finditer(r"\.", section.name):
            positions[section.name[: dot.start()]].append(position)
        for name in section.inputs:
            readers[name].append(position)
    names = {section.name for section in sections}
    for path, own in positions.items():
        inside, span = [sections[position] for position in own], range(own[0], own[-1] + 1)
        local = {section.name: section.name[len(path) + 1 :] for section in inside}
        sources = {name for section in inside for name in section.inputs} - local.keys()
        is_closed = all(reader in span for section in inside[:-1] for reader in readers[section.name])
        is_plain = names.isdisjoint([path, path.rpartition(".")[0]]) and INPUT not in local.values()
        is_plain &= not any("weightSource" in section.keys for section in inside)
        if len(own) == len(span) > 1 and len(sources) == 1 and is_closed and is_plain:
            members = [
                replace(each, name=local[each.name], inputs=tuple(local.get(n, INPUT) for n in each.inputs))
                for each in inside
            ]
            yield _Module(path, sources.pop(), span, {member.name: member for member in members})


def _families(modules: Sequence[_Module]) -> list[list[_Module]]:
    """Of modules that one block can stand for. The first of each has all its layers."""
    families: list[list[_Module]] = []
    for module in sorted(modules, key=lambda each: -len(each.members)):
        for family in families:
            if module.suits(family[0]) and not any(module.positions[0] in each.positions for each in family):
                family.append(module)
                break
        else:
            families.append([module])
    return [family for family in families if len(family) > 1]


def _folded(family: Sequence[_Module], block: str) -> _Folded:
    modules = sorted(family, key=lambda module: module.positions[0])
    arguments, members = _Arguments(), {}

    def lateness(name: str) -> tuple[int, bool]:
        """The first values to differ become the arguments: best those of convolutions that all have."""
        return sum(name not in each.members for each in modules), family[0].members[name].type != "conv"

    for name in sorted(family[0].members, key=lateness):
        own, keys = [module.members.get(name) for module in modules], {}
        if not all(own):
            keys["if"] = arguments.condition(name, ["1" if each else "0" for each in own])
        for key in family[0].members[name].keys:
            keys[key] = arguments.value(name, key, [each.keys[key] if each else None for each in own])
        members[name] = replace(family[0].members[name], keys=keys)
    uses = dict(_uses(modules, block, arguments.columns))
    defaults = {}
    for name in arguments.columns:
        ((value, count),) = Counter(use.keys[name] for use in uses.values()).most_common(1)
        defaults[name] = value if 2 * count > len(uses) else ""
    return _Folded(
        [
            f"[{block}]",
            f"type={BLOCK}",
            *(f"{name}={value}" for name, value in defaults.items()),
            *lines_of((members[name] for name in family[0].members), INPUT, f"{block}."),
        ],
        {
            positions: replace(use, keys={k: text for k, text in use.keys.items() if defaults.get(k) != text})
            for positions, use in uses.items()
        },
    )


class _Arguments:
    """As few as give every value in which the modules differ."""

    def __init__(self) -> None:
        self.columns: dict[str, list[str]] = {}
        self._taken = {"type", "inputs", "repeat", "if", "unless", *all_learning_keys()}

    def condition(self, layer: str, column: list[str]) -> str:
        same = (name for name, values in self.columns.items() if values == column)
        return next(same, None) or self._new(f"has_{layer.partition('.')[0]}", column)

    def value(self, layer: str, key: str, column: Column) -> str:
        given = [value for value in column if value]
        if len(set(given)) == 1:
            return given[0]
        for name, values in self.columns.items():
            pairs = [(ours, theirs) for ours, theirs in zip(column, values, strict=True) if ours]
            if all(ours == theirs for ours, theirs in pairs):
                return f"%({name})s"
            if all(each.isdigit() and int(each) for pair in pairs for each in pair):
                ratio, *others = {divmod(int(ours), int(theirs)) for ours, theirs in pairs}
                if not (others or ratio[1]):
                    return f"{ratio[0]}*%({name})s"
        wanted = f"{layer}_{key}" if key.lower() in self._taken else key
        return f"%({self._new(wanted, [value or given[0] for value in column])})s"

    def _new(self, wanted: str, column: list[str]) -> str:
        name = unused_name(re.sub(r"\W", "_", wanted), self._taken)
        self.columns[name] = column
        return name


def _uses(
    modules: Sequence[_Module], block: str, columns: Mapping[str, list[str]]
) -> Iterator[tuple[range, Section]]:
    """Modules that are numbered from 0 and feed each other are repeats of one use."""
    outputs = [f"{module.path}.{list(module.members)[-1]}" for module in modules]
    for parent, group in groupby(range(len(modules)), lambda n: modules[n].path.rpartition(".")[0]):
        numbers = list(group)
        is_numbered = [modules[n].path for n in numbers] == [f"{parent}.{n}" for n in range(len(numbers))]
        is_chain = all(
            modules[n].source == outputs[n - 1]
            and modules[n].positions.start == modules[n - 1].positions.stop
            for n in numbers[1:]
        )
        repeats = is_numbered and is_chain and len(numbers) > 1
        for run in [numbers] if repeats else [[n] for n in numbers]:
            first, last = modules[run[0]], modules[run[-1]]
            keys = {"repeat": str(len(run))} if repeats else {}
            keys |= {name: _for_repeats([values[n] for n in run]) for name, values in columns.items()}
            use = Section(parent if repeats else first.path, block, (first.source,), keys, outputs[run[-1]])
            yield range(first.positions.start, last.positions.stop), use


def _for_repeats(values: list[str]) -> str:
    while len(values) > 1 and values[-1] == values[-2]:
        values.pop()
    return " then ".join(values)
