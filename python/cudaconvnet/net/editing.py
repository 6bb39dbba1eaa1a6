"""Changes keys in the text of a cfg file, and leaves its comments and layout as they are."""

import re
from collections.abc import Mapping

from cudaconvnet.net.cfg import CfgFile, Entry


def edited(cfg: CfgFile, changes: Mapping[str, Mapping[str, object]]) -> CfgFile:
    """`changes` has keys by section. None deletes a key, and a list has a value for each repeat."""
    outline, lines = cfg.outline(quiet=True), {n: [line] for n, line in enumerate(cfg.lines(), start=1)}
    sections = {**outline.sections, **{each.name: each for each in outline.defaults.values()}}
    for name, keys in changes.items():
        section, added = sections[name], []
        for key, value in keys.items():
            new = [] if value is None else [f"{key}={_text(value)}"]
            if entry := section.entries.get(key.lower()):
                comment = re.search(r"\s+[#;].*", lines[entry.line][0])
                lines |= {number: [] for number in _lines_of(entry, cfg)}
                lines[entry.line] = [line + (comment[0] if comment else "") for line in new]
            else:
                added += new
        ends = (_lines_of(entry, cfg)[-1] for entry in section.entries.values())
        lines[max(ends, default=section.line)] += added
    return CfgFile(cfg.name, "\n".join(line for each in lines.values() for line in each))


def _lines_of(entry: Entry, cfg: CfgFile) -> list[int]:
    """Its own, and those that continue its value."""
    later = enumerate(cfg.lines()[entry.line :], start=entry.line + 1)
    texts = [number for number, line in later if line.strip()[:1] not in "#;"]
    return [entry.line, *texts[: entry.value.count("\n")]]


def _text(value: object) -> str:
    values = list(value) if isinstance(value, list) else [value]
    while len(values) > 1 and values[-1] == values[-2]:
        values.pop()
    return " then ".join(str(int(each) if isinstance(each, bool) else each) for each in values)
