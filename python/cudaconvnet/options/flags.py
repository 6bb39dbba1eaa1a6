"""The original's flag syntax, which the commands and classic scripts share."""

import difflib
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from cudaconvnet.options import kinds
from cudaconvnet.options.settings import FLAGS, Flag
from cudaconvnet.support.errors import ConvnetError

_HELP_COLUMN = 32
_NAMES_ELSEWHERE = {
    "--batch-size": "--mini",
    "--minibatch": "--mini",
    "--num-epochs": "--epochs",
    "--resume": "-f",
    "--lr": "--set=*.epsW=RATE",
    "--learning-rate": "--set=*.epsW=RATE",
}


def wants_help(argv: Sequence[str]) -> bool:
    return "--help" in argv or "-h" in argv


def parse(argv: Sequence[str], flags: Collection[Flag] = FLAGS.values()) -> dict[str, Any]:
    """The values given, by option name."""
    given, words = parse_with_words(argv, flags)
    refuse_words(words)
    return given


def parse_with_words(argv: Sequence[str], flags: Collection[Flag]) -> tuple[dict[str, Any], list[str]]:
    """Also gives the words that are neither a flag nor a flag's value."""
    given: dict[str, Any] = {}
    words, others = deque(argv), []
    while words and words[0] != "--":
        if not words[0].startswith("-") or words[0] == "-":
            others.append(words.popleft())
            continue
        spelling, text = _split(words.popleft())
        flag = _find(spelling, flags)
        text = _take_value(flag, words) if text is None else text
        try:
            value = flag.kind.read(text)
        except ValueError:
            raise ConvnetError(f"{flag.flag} must be {flag.kind.expected}, not '{text}'") from None
        given[flag.name] = given.get(flag.name, ()) + value if flag.kind.repeats else value
    return given, others + [word for word in words if word != "--"]


def refuse_words(stray: Sequence[str]) -> None:
    if stray:
        raise ConvnetError(
            f"'{stray[0]}' is neither a flag nor a flag's value; write --flag=value, with no blank in a "
            "range or a list, and with quotes around a path that has one"
        )


def describe(flags: Iterable[Flag]) -> str:
    """The table of --help."""
    rows = []
    for flag in flags:
        usage = f"{flag.flag}{'=' if flag.flag.startswith('--') else ' '}{flag.kind.name}"
        default = flag.usual or ("" if flag.default is None else flag.kind.write(flag.default))
        note = " (required)" if flag.required and not flag.usual else f" [{default}]" if default else ""
        note += f"; also {flag.alias}" if flag.alias else ""
        start = f"  {flag.flag if _is_switch(flag) else usage}"
        if len(start) + 2 > _HELP_COLUMN:
            rows.append(start)
            start = ""
        rows.append(f"{start:<{_HELP_COLUMN}}{flag.help}{note}")
    return "\n".join(rows)


def _is_switch(flag: Flag) -> bool:
    return flag.kind is kinds.BOOLEAN and not flag.classic


def _split(word: str) -> tuple[str, str | None]:
    if not word.startswith("--"):
        return word[:2], word[2:] or None
    spelling, equals, text = word.partition("=")
    return spelling, text if equals else None


def _find(spelling: str, flags: Collection[Flag]) -> Flag:
    # The older a flag, the stronger its claim to a prefix, so none added later changes what a command means.
    matches = [flag for flag in flags if flag.flag == spelling]
    matches = matches or [flag for flag in flags if flag.classic and flag.flag.startswith(spelling)]
    matches = matches or [
        flag for flag in flags if (flag.flag if flag.version_2 else flag.alias).startswith(spelling)
    ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ConvnetError(f"{spelling} could mean {' or '.join(flag.flag for flag in matches)}")
    names = {flag.flag: flag.flag for flag in flags}
    names |= {other: ours for other, ours in _NAMES_ELSEWHERE.items() if ours.partition("=")[0] in names}
    likely = sorted((name for name in names if name.startswith(spelling)), key=len)
    likely = likely or difflib.get_close_matches(spelling, names, cutoff=0.7)
    advice = f"did you mean {names[likely[0]]}?" if likely else "see --help"
    raise ConvnetError(f"there is no flag {spelling}; {advice}")


def _take_value(flag: Flag, words: deque[str]) -> str:
    if _is_switch(flag) and not (words and words[0] in ("0", "1")):
        return "1"
    if not words or words[0].startswith("--"):  # as an unset shell variable leaves it
        raise ConvnetError(f"{flag.flag} needs a value: {flag.kind.expected}")
    return words.popleft()
