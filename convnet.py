"""Trains a net: `python convnet.py --help`. Imported, it is the original's module `convnet`."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parent / "python" / "launch.py"))["launch"](__name__)
