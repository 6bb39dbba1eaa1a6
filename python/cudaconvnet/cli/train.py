"""`convnet train [SOURCE] [FLAGS]`: trains, resumes, tests, profiles or checks the gradients of a net."""

import gc
import os
import threading
from collections.abc import Sequence
from contextlib import suppress

from cudaconvnet.cli import source_flags
from cudaconvnet.cli.launchers import launched_ranks
from cudaconvnet.cli.usage import usage
from cudaconvnet.engine import native
from cudaconvnet.engine.team import ALONE, Team
from cudaconvnet.options import flags
from cudaconvnet.options.settings import FLAGS, Options


def main(argv: Sequence[str]) -> int:
    if not argv or flags.wants_help(argv):
        print(usage())
        return 0 if argv else 1
    if count := launched_ranks():
        from cudaconvnet.cli import rank_process

        return rank_process.run(lambda team: _train(argv, team), count)
    return _train(argv, ALONE)


def _train(argv: Sequence[str], team: Team) -> int:
    given = source_flags.parse(argv, [*FLAGS.values()])
    asked = Options().with_given(**{name: value for name, value in given.items() if name in FLAGS})
    if team is ALONE and len(asked.gpu) < 2:
        wake_gpu(asked)

    gc.disable()  # imports make many objects and no garbage
    try:
        from cudaconvnet.cli.train_actions import run
    finally:
        gc.enable()

    return run(asked, source_flags.wishes(given) if "source" in given else None, argv, team)


def wake_gpu(asked: Options) -> None:
    """Opens the GPU while the rest of the package is imported and the data is opened, which take as long."""
    if asked.device == "cpu" or asked.load_file or os.path.exists(asked.save_file_override):
        return  # a stored run may name another device
    engine, gpu = native.load(), (*asked.gpu, -1)[0]

    def wake() -> None:
        with suppress(Exception):  # whoever needs the GPU meets the same fault, and reports it
            engine.free_gpu_bytes(native.choose_device("cuda", gpu).gpu)

    threading.Thread(target=wake, name="wake GPU").start()
