"""Rows of CSV in which a name stays a name, whichever spreadsheet opens it."""

import re
from collections.abc import Sequence

_PLAIN_NUMBER = re.compile(r"[+-]([0-9]+\.?[0-9]*|\.[0-9]+)")


def plain_cell(text: str) -> str:
    """Unchanged, unless a spreadsheet would run it as a formula. Then an apostrophe marks it as text."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def line(cells: Sequence[str]) -> bytes:
    """Python's writer would not quote a carriage return, nor what other countries separate cells with."""
    quoted = (
        '"' + cell.replace('"', '""') + '"' if re.search('[",;\t\r\n]|^ | $', cell) else cell
        for cell in map(plain_cell, cells)
    )
    return (",".join(quoted) + "\n").encode(errors="backslashreplace")  # for a name that is not UTF-8
