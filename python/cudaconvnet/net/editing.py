"""Changes keys in the text of a cfg file, and leaves its comments and layout as they are."""

import re
from collections.abc import Mapping

from cudaconvnet.net.cfg import CfgFile


def edited(cfg: CfgFile, changes: Mapping[str, Mapping[str, object]]) -> CfgFile:
    """`changes` has keys by section. None deletes a key, and a list has a value for each repeat."""
    outline, lines = cfg.outline(quiet=True), dict(enumerate(cfg.lines(), start=1))
    sections = {**outline.sections, **{each.name: each for each in outline.defaults.values()}}
    added: dict[int, list[str]] = {}
    for name, keys in changes.items():
        section = sections[name]
        numbers = {key: entry.line for key, entry in section.entries.items()}
        for key, value in keys.items():
            number = numbers.get(key.lower())
            if value is None:
                lines.pop(number or 0, None)
            elif number:
                comment = re.search(r"\s+[#;].*", lines[number])
                lines[number] = f"{key}={_text(value)}{comment[0] if comment else ''}"
            else:
                last = max(numbers.values(), default=section.line)
                added.setdefault(last, []).append(f"{key}={_text(value)}")
    order = sorted({*lines, *added})
    kept = (line for n in order for line in [*([lines[n]] if n in lines else []), *added.get(n, ())])
    return CfgFile(cfg.name, "\n".join(kept))


def _text(value: object) -> str:
    values = list(value) if isinstance(value, list) else [value]
    while len(values) > 1 and values[-1] == values[-2]:
        values.pop()
    return " then ".join(str(int(each) if isinstance(each, bool) else each) for each in values)
