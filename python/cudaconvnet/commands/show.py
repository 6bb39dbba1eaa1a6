"""`convnet show`, which a checkout calls `shownet.py`."""

from collections.abc import Sequence

from .. import classic_path
from . import run


def main(argv: Sequence[str]) -> int:
    return run.main([str(classic_path.FOLDER / "shownet.py"), *argv])
