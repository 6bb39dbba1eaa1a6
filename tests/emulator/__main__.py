"""Runs a command on the emulated GPU: `python tests/emulator python convnet.py ...`."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import emulator

if problem := emulator.missing() or (len(sys.argv) < 2 and __doc__):
    sys.exit(problem)
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | emulator.environment())
