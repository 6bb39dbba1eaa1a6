"""Prints a run's events as the original's log."""

from collections import deque
from concurrent.futures import Future

from cudaconvnet.options.settings import FLAGS, Options
from cudaconvnet.outputs import log_lines
from cudaconvnet.runs.history import Record
from cudaconvnet.training.loop import Callback, Trainer


def format_options(options: Options) -> str:
    rows = {}
    for name, flag in FLAGS.items():
        value = getattr(options, name)
        is_default = name not in options.given and (value == flag.default or (name, value) == ("dialect", 1))
        if flag.classic or not is_default:
            text = "" if value is None else flag.kind.write(value)
            rows[flag.help.partition(";")[0]] = f"{text} [DEFAULT]" if is_default else text
    return log_lines.format_settings(rows)


class Console(Callback):
    """Whatever follows a save waits until the file is on the disk, so `Saved checkpoint` is always true."""

    def __init__(self) -> None:
        self._held: deque[tuple[Future[None], list[str]]] = deque()
        self._in_line = self._noted_shortfall = False

    def run_started(self, trainer: Trainer) -> None:
        options, start = format_options(trainer.options), log_lines.format_start(trainer)
        self.write(f"{log_lines.RULE}\nTraining ConvNet\n{options}\n{start}\n")

    def batch_started(self, trainer: Trainer, epoch: int, batch: int) -> None:
        self.write(log_lines.format_batch(trainer, epoch, batch))

    def batch_finished(self, trainer: Trainer, record: Record) -> None:
        self.write(f" {log_lines.format_costs(record.costs, trainer.model.net)} ")

    def tested(self, trainer: Trainer, record: Record) -> None:
        recent = trainer.test_history[-len(trainer.options.test_batch_range) :]
        if trainer.tested_whole and trainer.options.test_one:  # it needs no earlier tests to fill the range
            recent = [record]
        self.write(log_lines.format_test(record.costs, trainer.snapshot.net, trainer.snapshot.state, recent))

    def saved(self, trainer: Trainer, writing: Future[None]) -> None:
        assert trainer.folder is not None
        self._held.append((writing, [log_lines.format_saved(trainer.folder.path)]))

    def batch_ended(self, trainer: Trainer, seconds: float) -> None:
        self.write(f"({seconds:.3f} sec)\n")
        if not self._noted_shortfall and (note := trainer.feed.shortfall()):
            self._noted_shortfall = True
            self.write(f"{note}\n")

    def run_ended(self, trainer: Trainer) -> None:
        self.write("")
        if self._in_line:
            print(flush=True)

    def write(self, text: str) -> None:
        if self._held:
            self._held[-1][1].append(text)
            text = ""
        while self._held and self._oldest_is_saved():
            text += "".join(self._held.popleft()[1])
        if text:
            self._in_line = not text.endswith("\n")
            print(text, end="", flush=True)

    def _oldest_is_saved(self) -> bool:
        """A cancelled save counts once the one that took its place is on the disk."""
        writing = next((writing for writing, _ in self._held if not writing.cancelled()), None)
        return writing is not None and writing.done() and writing.exception() is None
