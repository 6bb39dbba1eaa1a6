"""What `Network.fit` shows: a line for each epoch and, in a terminal or a notebook, a bar."""

import sys
from typing import TextIO

from tqdm import tqdm

from cudaconvnet.engine import compiling
from cudaconvnet.net.net import Net
from cudaconvnet.outputs import compile_progress, figures
from cudaconvnet.runs.history import Record
from cudaconvnet.training.loop import Callback, Trainer
from cudaconvnet.training.scores import Means

_LAYOUT = "{percentage:3.0f}%|{bar:20}| {remaining} left{postfix}"


class FitProgress(Callback):
    """Of a fit from epoch `first` to `last`. It keeps out of a script's own output, which may be parsed."""

    def __init__(self, first: int, last: float, wanted: bool) -> None:
        in_notebook = "ipykernel" in sys.modules  # which paints standard error red
        self._file: TextIO = sys.stdout if in_notebook else sys.stderr
        self._first, self._last, self._wanted = first, last, wanted
        self.watch_compilation = compile_progress.watch if wanted else compiling.wait
        self._bar = tqdm(
            total=last - first,
            file=self._file,
            bar_format=_LAYOUT,
            leave=False,
            disable=not (wanted and (in_notebook or (self._file and self._file.isatty()))),
        )

    def batch_finished(self, trainer: Trainer, record: Record) -> None:
        done = trainer.schedule.batches_done(record.epoch, record.batch) / len(trainer.schedule.batch_range)
        self._bar.set_postfix_str(figures.in_words(trainer.model.net, record.costs), refresh=False)
        self._bar.update(min(done, self._last) - self._first - self._bar.n)

    def epoch_finished(self, net: Net, number: int, train: Means, test: Means | None) -> None:
        tested = f"; test {figures.in_words(net, test)}" if test else ""
        line = f"Epoch {min(number, self._last):g}/{self._last:g}: {figures.in_words(net, train)}{tested}"
        if self._wanted and self._file:  # a program without a console has none
            tqdm.write(line, file=self._file)

    def close(self) -> None:
        self._bar.close()
