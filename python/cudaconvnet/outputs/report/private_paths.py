"""A report is meant to be mailed, so it shows no more of a path than tells it from the others."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from cudaconvnet.runs import checkpoint

_MOST_FOLDERS = 2


def short_names(paths: Sequence[str]) -> list[str]:
    """Equal paths get equal names, and different ones different names."""
    distinct = {path: _showable_parts(path) for path in paths}
    for count in range(1, _MOST_FOLDERS + 1):
        names = ["/".join(parts[-count - _needs_its_folder(parts[-1]) :]) for parts in distinct.values()]
        if len(set(names)) == len(names):
            break
    else:
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    return [names[list(distinct).index(path)] for path in paths]


def file_names(paths: Sequence[str]) -> list[str]:
    """Of a set's pictures: without the folders that they share, and with no more than tells them apart."""
    parts = [_showable_parts(path) for path in paths]
    levels = zip(*(each[:-1] for each in parts), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    for count in range(2, _MOST_FOLDERS + 2):
        names = ["/".join(each[shared:][-count:]) for each in parts]
        if len(set(names)) == len(names):
            break
    return names


def without_folders(value: str) -> str:
    """A cfg key's value, such as `initw.makew(PATH)`."""
    return re.sub(r"[^(,]*[/\\]", "", value)


def _showable_parts(path: str) -> list[str]:
    """Those below anyone's home folder. A run may come from Windows, whose paths have either slash."""
    whole, home, shown = PureWindowsPath(path), Path.home().name, list[str]()
    parts = whole.parts[bool(whole.anchor) :]
    for before, part in zip(("", *parts), parts, strict=False):
        shown = [] if before in ("home", "Users") or part == home else [*shown, part]
    return shown or ["."]


def _needs_its_folder(name: str) -> bool:
    return bool(checkpoint.number_of(name) or checkpoint.is_best_name(name))
