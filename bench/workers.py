"""A process for each measurement. They compile side by side and are then timed one at a time.

A crash or a hang costs only its own row.
"""

import functools
import importlib
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from .cases import Case

Side = Literal["ours", "peer"]
Job = tuple[Side, Case]
READY = "ready"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _work(job: Job, connection: Any, compile_threads: int) -> None:
    @functools.cache
    def wait_for_turn() -> None:
        connection.send(READY)
        connection.recv()

    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(compile_threads))
    side, case = job
    try:
        connection.send(importlib.import_module(f"{__package__}.{side}").measure(case, wait_for_turn))
    except Exception as error:
        traceback.print_exc()
        connection.send({"error": f"{type(error).__name__}: {error}".splitlines()[0]})


class _Worker:
    def __init__(self, job: Job, compile_threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(job, theirs, compile_threads))
        self.process.start()
        theirs.close()

    def answer(self, deadline: float) -> Any:
        try:
            if self.connection.poll(max(0, deadline - time.monotonic())):
                return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return {"error": f"crashed with exit code {self.process.exitcode}"}
        self.stop()
        return {"error": "timed out"}

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def measure_all(jobs: Sequence[Job], at_once: int, timeout: float) -> Iterator[tuple[Job, dict[str, Any]]]:
    """`timeout` bounds the compilation of each wave of `at_once` jobs, and then each timing."""
    for first in range(0, len(jobs), at_once):
        wave = jobs[first : first + at_once]
        compilers = sum(side == "peer" and case.device != "cpu" for side, case in wave)
        print(f"Preparing {len(wave)} measurements ...", file=sys.stderr, flush=True)
        workers = [_Worker(job, min(8, max(1, cores() // max(1, compilers)))) for job in wave]
        try:
            deadline = time.monotonic() + timeout
            answers = [worker.answer(deadline) for worker in workers]
            for job, worker, answer in zip(wave, workers, answers, strict=True):
                if answer == READY and worker.process.is_alive():
                    worker.connection.send(None)
                result = worker.answer(time.monotonic() + timeout) if answer == READY else answer
                worker.stop()
                yield job, result
        finally:
            for worker in workers:
                worker.stop()
