"""cuda-convnet2's package `python_util`, for scripts in this folder. Its code is in python/classic."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parent / "python" / "launch.py"))["launch"](__name__)
