"""From make-data's sources to the pictures for training and for testing, with one spelling for each class."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cudaconvnet.data.datasets import class_folders, tables
from cudaconvnet.data.datasets.examples import Example, Listing, Role, class_names, first_of
from cudaconvnet.support.errors import ConvnetError

Spelling = Literal["exact", "merge"]
_UNSEEN = re.compile(r"\x1b\[[0-9;]*m|[\0\u200b\u2060\ufeff]")  # terminal colours, and blanks without width
_NO_VALUE = re.compile("#N/A|#[A-Z/0]+[!?]|N/A|n/a|NA|NaN|nan|NULL|null|<NA>")


@dataclass(frozen=True, kw_only=True)
class Sources:
    source: Path
    test: Path | None = None
    pictures: Path | None = None  # the folder of a table's pictures
    test_pictures: Path | None = None
    label_column: str | None = None
    labels: Spelling | None = None
    no_splits: bool = False
    test_fraction: float | None = None  # if given, the source's own test part is not used


def read(sources: Sources) -> Listing:
    """No file is in it twice, whatever links and paths lead to it."""
    source, test = sources.source, sources.test
    check_table_flags(sources)
    found = read_one(sources, source, "training", [sources.pictures or source.parent])
    if test:
        folders = [sources.test_pictures] if sources.test_pictures else [test.parent, sources.pictures]
        given = read_one(sources, test, "test", [folder for folder in folders if folder])
        found.tests, found.notes = given.tests or given.examples, found.notes + given.notes
    elif sources.test_fraction:
        found.tests = []
    _respell(found, source, sources.labels)
    keep_each_file_once(found, test or source)
    names = class_names(found.examples)
    if len(names) < 2:
        only = f"only {names[0]!r}" if names else "no picture that is not also a test picture"
        raise ConvnetError(f"{source}: expected two classes or more, found {only}")
    if unknown := sorted(set(class_names(found.tests)) - set(names)):
        raise ConvnetError(
            f"{test or source}: the class {unknown[0]!r} has test pictures, but none to train on"
        )
    return found


def check_table_flags(sources: Sources) -> None:
    source = sources.source
    if (sources.pictures or sources.label_column) and source.is_dir() and (sources.test or source).is_dir():
        raise ConvnetError(f"--pictures and --label-column are for a table, and {source} is a folder")


def read_one(sources: Sources, source: Path, role: Role, folders: Sequence[Path]) -> Listing:
    if not source.exists():
        raise ConvnetError(f"{source} does not exist")
    if source.is_dir():
        return class_folders.read(source, not sources.no_splits)
    found = tables.read(source, role, folders, sources.label_column)
    names = class_names(found.examples + found.tests)
    numbers = [name for name in names if tables.NUMBER.fullmatch(name)]
    fractions = [name for name in numbers if re.search("[.,][0-9]*[1-9]", name)]
    if sources.labels != "exact" and fractions and 2 * len(numbers) > len(names):
        raise ConvnetError(
            f"{source}: labels such as {fractions[0]} are measurements, which would make {len(names):,} "
            "classes; name another column with --label-column or, if they are classes, add --labels=exact"
        )
    if sources.labels != "exact" and (blank := next(filter(_NO_VALUE.fullmatch, names), None)):
        raise ConvnetError(
            f"{source}: the label {blank!r} usually marks a missing value; delete those rows or, if it is a "
            "class, add --labels=exact"
        )
    return found


def tidy(label: str) -> str:
    """Without what cannot be seen. A Mac writes an accent apart from its letter."""
    return " ".join(_UNSEEN.sub("", unicodedata.normalize("NFC", label)).split())


def loose(label: str) -> str:
    """The same for all spellings that may mean one class."""
    folded = unicodedata.normalize("NFKC", tidy(label)).casefold().rstrip(".")
    # Spreadsheets drop leading zeros, and data frames add a ".0".
    return re.sub("^0*([0-9]+)([.,]0+)?$", r"\1", folded)


def _respell(found: Listing, source: Path, spelling: Spelling | None) -> None:
    """The spellings of one class become the commonest among the training pictures."""
    training = Counter(example.label for example in found.examples)
    variants = defaultdict(list)
    for label in [*dict(training.most_common()), *sorted({each.label for each in found.tests} - {*training})]:
        variants[tidy(label) if spelling == "exact" else loose(label)].append(label)
    chosen = {}
    for labels in variants.values():
        name, *others = dict.fromkeys(map(tidy, labels))
        if not tables.NUMBER.fullmatch(name):
            doubtful = others
        else:  # 01 beside 1 may be a code
            name = name if spelling == "exact" else re.sub("[.,]0+$", "", name)
            doubtful = [
                each for each in map(tidy, training.keys() & labels) if each.isdigit() and each != name
            ]
        if doubtful and spelling is None:
            raise ConvnetError(
                f"{source}: are {name!r} and {doubtful[0]!r} one class, or two? For one, add "
                "--labels=merge; for two, --labels=exact"
            )
        chosen.update(dict.fromkeys(labels, name))
    for examples in found.examples, found.tests:
        examples[:] = [Example(path, chosen[label]) for path, label in examples]


def keep_each_file_once(found: Listing, source: Path) -> None:
    """The test pictures come first, so a file that is in both parts is only tested on."""
    seen: dict[Hashable, tuple[Example, list[Example]]] = {}
    repeated, tested = list[Path](), list[Path]()
    for examples in found.tests, found.examples:
        kept = []
        for example in examples:
            earlier, part = seen.setdefault(_identity(example.path), (example, examples))
            inside_test_folder = part is not examples and example.path.is_relative_to(source)
            if earlier is example:
                kept.append(example)
            elif earlier.label == example.label or inside_test_folder:
                (repeated if part is examples else tested).append(example.path)
            else:
                raise ConvnetError(
                    f"{example.path} is {example.label!r}, but the same file is {earlier.label!r} "
                    f"as {earlier.path}"
                )
        examples[:] = kept
    if repeated:
        found.notes.append(f"Counting once what is listed or linked again: {first_of(repeated)}")
    if tested:
        found.notes.append(f"Not training on what is also a test picture: {first_of(tested)}")


def _identity(path: Path) -> Hashable:
    try:
        status = path.stat()
    except (OSError, ValueError):  # it is reported when it is read
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)  # 0 on some shares


def split(
    examples: Sequence[Example], content: Callable[[Example], Hashable], test_fraction: float
) -> tuple[list[Example], list[Example]]:
    """Tests on that share of every class, but on at least one picture and never on all. Keeps the order.

    Copies, which have the same `content`, stay together unless their class has nothing else.
    """
    classes: dict[str, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, example in enumerate(examples):
        classes[example.label][content(example)].append(place)
    held_out: set[int] = set()
    for copies in classes.values():
        groups = list(copies.values())
        groups = groups if len(groups) > 1 else [[place] for place in groups[0]]
        count = min(max(1, round(len(groups) * test_fraction)), len(groups) - 1)
        held_out.update(place for number in range(count) for place in groups[number * len(groups) // count])
    train = [example for place, example in enumerate(examples) if place not in held_out]
    return train, [examples[place] for place in sorted(held_out)]
