"""A bar for the time that kernels compile, in a terminal or a notebook."""

import sys
import threading
from typing import TYPE_CHECKING

from cudaconvnet.engine import compiling

if TYPE_CHECKING:
    from cudaconvnet._convnet import Compilation

_LAYOUT = "Compiling, once: {n}/{total} kernels |{bar:20}| {elapsed}"


def watch(compilation: "Compilation") -> None:
    in_notebook = "ipykernel" in sys.modules  # which paints standard error red
    file = sys.stdout if in_notebook else sys.stderr
    if compilation.wait_for(0.2) or not (in_notebook or (file and file.isatty())):
        compiling.wait(compilation)
        return
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # its own lock would import multiprocessing
    with tqdm(total=compilation.kernels, file=file, bar_format=_LAYOUT, leave=False, nrows=24) as bar:
        while not compilation.wait_for(0.1):
            bar.n = compilation.finished_kernels
            bar.refresh()
