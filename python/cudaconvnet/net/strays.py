"""Keys and sections that no layer reads: an error where their author meant something, or else a warning.

Real files carry many that mean nothing, such as another fork's keys and the sections of removed layers.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from cudaconvnet.net.cfg import DEFAULT, ON_HEADER, Entry, Section
from cudaconvnet.net.dialects import CONVENTIONS
from cudaconvnet.net.drafts import Draft
from cudaconvnet.net.layers import keys_of
from cudaconvnet.net.layers.keys import File, closest, suggestion
from cudaconvnet.support.errors import ConvnetError, warn

Objection = Callable[[str], None]  # what becomes of a stray that would change the result


def refuse(message: str) -> None:
    raise ConvnetError(message)


class Verdict(NamedTuple):
    matters: bool  # read as it was meant, it would change the result
    why: str  # it is not read


def verdict(draft: Draft, entry: Entry, file: File) -> Verdict:
    """On an entry that this layer does not read from `file`."""
    keys = {
        key.name: key for key in keys_of(draft.cls, draft.dialect).values() if key.file is not File.STORED
    }
    keys |= {key.name: key for key in draft.keys(File.DEFINITION)}
    unknown = f"a {draft.cls.type} layer has no such key"
    if not (key := keys.get(closest(entry.key, keys))):
        # No fork had blocks, and a misspelt `if` would keep a layer that was to be left out.
        return Verdict(bool(draft.via) and not entry.inherited, unknown)
    present = draft.entries.get(key.name)
    matters = draft.would_change(key, entry) and not (present and present.place.startswith("--set"))
    if entry.fault == ON_HEADER:
        return Verdict(matters, ON_HEADER)
    if key.name.lower() != entry.key.lower():
        # Beside the key itself it is a value that was put aside, as in `epsW_old`.
        put_aside = present is not None and not present.inherited and key.file is file
        return Verdict(matters and not put_aside, f"{unknown}; did you mean {key.name!r}?")
    if key.only_in and not key.is_read_in(draft.dialect):
        return Verdict(matters, f"only {CONVENTIONS[key.only_in].program} reads it; see --dialect")
    where = f" in dialect {draft.dialect}" if "file" in key.version_2 else ""
    return Verdict(matters, f"it belongs in the {key.file.value} file{where}")


def judge_keys(strays: Iterable[tuple[Draft, Entry]], file: File, objection: Objection) -> None:
    """One in [DEFAULT] comes with each layer that inherits it, and is reported once."""
    verdicts: dict[str, list[tuple[Verdict, Draft, Entry]]] = {}
    for draft, entry in strays:
        verdicts.setdefault(entry.place, []).append((verdict(draft, entry, file), draft, entry))
    for place, each in verdicts.items():
        (matters, why), draft, entry = max(each, key=lambda item: item[0].matters)
        where = f" in [{DEFAULT}]" * entry.inherited
        outcome = "would be ignored" if matters and objection is refuse else "has no effect"
        (objection if matters else warn)(
            f"{place}: layer {draft.name!r}{draft.via}: {entry.key}{where} {outcome}: {why}"
        )


def judge_section(
    section: Section,
    unserved: Mapping[str, Draft],
    drafts: Sequence[Draft],
    objection: Objection,
    strict: bool,
) -> None:
    """For a parameter section that names no layer. The `unserved` layers have none.

    It is `strict` where a layer with weights may do without a section, so that nothing else shows a slip.
    """
    start = f"{section.place}: [{section.name}]"
    entries = [entry for entry in section.entries.values() if not entry.inherited]
    for name in (name for name in [*unserved, DEFAULT] if _is_slip(section.name, name)):
        meant = drafts if name == DEFAULT else [unserved[name]]
        if any(verdict(draft, entry, File.PARAMETERS).matters for draft in meant for entry in entries):
            objection(f"{start} names no layer; did you mean {name!r}?")
            return
    hint = suggestion(section.name, [*unserved][:1000])
    if strict and entries:
        objection(f"{start} names no layer{hint}")
    else:
        warn(f"{start} has no effect: the net has no such layer{hint}")


def _is_slip(typed: str, name: str) -> bool:
    """Case, punctuation, order and one letter may differ, but another number is another layer."""
    if re.findall(r"\d+", typed) not in ([], re.findall(r"\d+", name)):
        return False
    ours, theirs = (Counter(filter(str.isalpha, each.lower())) for each in (typed, name))
    wrong = max((ours - theirs).total(), (theirs - ours).total())
    return wrong == 0 or (wrong == 1 and (ours & theirs).total() > 1)
