"""The one training loop, for the command, the classic `ConvNet` and the Python API."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from cudaconvnet.data import whitening
from cudaconvnet.data.batch_order import Unfinished
from cudaconvnet.data.feed import Feed, Work
from cudaconvnet.engine.model import Costs, Model
from cudaconvnet.engine.team import FailedElsewhere
from cudaconvnet.runs.checkpoint import Checkpoint, Position
from cudaconvnet.runs.history import Record
from cudaconvnet.runs.run_folder import RunFolder, SaveFailed
from cudaconvnet.support.errors import ConvnetError, DivergenceError, warn
from cudaconvnet.support.stop_signals import StopSignals
from cudaconvnet.training import ranking
from cudaconvnet.training.divergence import first_faulty_layer
from cudaconvnet.training.passes import Passes
from cudaconvnet.training.scores import first_nan, first_non_finite, record_of, score

# Copies of the weights shorten the search for a divergence's cause. They may take this share of the time.
_SNAPSHOT_SHARE = 0.01


class Callback:
    """The loop's events, in the order of their calls. `tested` and `saved` come only when a test is due."""

    def run_started(self, trainer: "Trainer") -> None:
        pass

    def batch_started(self, trainer: "Trainer", epoch: int, batch: int) -> None:
        pass

    def batch_finished(self, trainer: "Trainer", record: Record) -> None:
        pass

    def tested(self, trainer: "Trainer", record: Record) -> None:
        """`trainer.snapshot` holds the weights that were tested."""

    def saved(self, trainer: "Trainer", writing: Future[None]) -> None:
        """The checkpoint is on the disk once `writing` is done, unless that is cancelled for a later one."""

    def batch_ended(self, trainer: "Trainer", seconds: float) -> None:
        pass

    def run_ended(self, trainer: "Trainer") -> None:
        """Comes after a failure too."""


class Trainer(Passes):
    """`run` does all its work through public methods, so a subclass can change any step.

    The device is kept busy: the next batch is fetched while one runs, and with `look_ahead` queued behind it.
    """

    def __init__(
        self,
        start: Checkpoint,
        model: Model,
        feed: Feed,
        folder: RunFolder | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        super().__init__(start, model, feed, folder.path if folder else start.options.load_file)
        self.folder, self.callbacks = folder, list(callbacks)
        self.position, self.unfinished, self.best = start.position, start.unfinished, start.best
        self.train_history, self.test_history = start.train_history.copy(), start.test_history.copy()
        self.extra = dict(start.extra)
        self.snapshot = start  # the latest finite copy of the run
        self.look_ahead = self.background_saves = self.is_fast()
        self.signals = StopSignals()
        self.stop_reason = ""
        self.tested_whole = False  # whether the latest test covered the whole range
        self.seconds = 0.0  # from the start of training to the end of the latest test
        self._started = 0.0
        self._saved = start.position
        self._best_at: Position | None = None
        self._ending = False  # whether the next save is the last
        self._next_snapshot = 0.0
        self._data_failure: Exception | None = None

    def run(self) -> None:
        """Trains to the last epoch, or until it is stopped, and ends with a test and a checkpoint."""
        with self.signals:
            try:
                for callback in self.callbacks:
                    callback.run_started(self)
                self._train()
                if self.folder is not None:
                    self.folder.wait()
                self._team.wait()  # or a rank's failure could end the job during the save
            except (DivergenceError, SaveFailed):
                raise
            except Exception:
                if self._team.count == 1:  # other ranks would not know to take part
                    self._save_what_is_sound()
                raise
            finally:
                self.feed.stop_decoding()
                if self.folder is not None:
                    self.folder.close()
                for callback in self.callbacks:
                    callback.run_ended(self)
        if self._data_failure is not None:
            raise self._data_failure

    def is_fast(self) -> bool:
        """On the CPU queueing would hide next to nothing, and make Ctrl-C wait for two long batches."""
        return self.model.device.gpu >= 0

    def stop(self, reason: str) -> None:
        """Asks the loop to finish what it has started, test and save."""
        self.stop_reason = self.stop_reason or reason

    def take_snapshot(self) -> None:
        """Waits for the device. Raises DivergenceError unless every weight is finite."""
        started = time.perf_counter()
        snapshot = replace(
            self.with_progress(self.snapshot),
            net=self.model.net,
            state=self.model.state(),
            loss_scale=self.model.loss_scale,
        )
        if key := snapshot.first_non_finite_array():
            self._diverged(key.rpartition("/weights")[0] or key.rpartition("/")[0])
        self.snapshot = snapshot
        self._next_snapshot = started + (time.perf_counter() - started) / _SNAPSHOT_SHARE

    def save(self) -> None:
        """Writes the latest snapshot."""
        if self.folder is None:
            return
        saved = replace(self.snapshot, options=self.options, extra=dict(self.extra))
        writing = self.folder.save(saved, best=saved.position == self._best_at, final=self._ending)
        self._saved = saved.position
        if not self.background_saves:
            self.folder.wait()
        for callback in self.callbacks:
            callback.saved(self, writing)

    def _train(self) -> None:
        upcoming = self._begin()
        clock = self._started
        while upcoming is not None:
            work = upcoming
            for callback in self.callbacks:
                callback.batch_started(self, work.epoch, work.batch)
            if not self._running:
                self.start_batch(work)
            upcoming = self._fetch()
            due = self.schedule.batches_done(work.epoch, work.batch) % self.options.testing_freq == 0
            # Batches that cannot be had again cannot be replayed, so they need a recent copy of the weights.
            if not due and (self.feed.repeatable or not self._snapshot_is_due()):
                self._queue(upcoming)
            scheduled = due or (upcoming is None and self._data_failure is None)
            if scheduled and (self.options.clock or self.look_ahead) and self._tests_whole(upcoming is None):
                self._queue_test()
            record = self._advance(work, self.finish_batch())
            for callback in self.callbacks:
                callback.batch_finished(self, record)
            if cost := first_non_finite(record.costs.items()):
                self._diverged(cost)

            saving = scheduled or upcoming is None or (self._stopping() and not self._running)
            if saving:
                self._ending = upcoming is None or self._stopping()
                self._test_and_save(upcoming, scheduled)
            elif not self._running and self._snapshot_is_due():
                self.take_snapshot()
            if self.folder is not None:
                self.folder.check()
            previous, clock = clock, time.perf_counter()
            for callback in self.callbacks:
                callback.batch_ended(self, clock - previous)
            if saving and self._stopping() and not self._running:
                return

    def _begin(self) -> Work | None:
        """Starts the clock, and gives the first batch."""
        unwhitened, static = whitening.pending(self.model.net, self.snapshot.state), self.feed.train.static
        # Before the batch goes to the device, so that it is read only once.
        sample = self.feed.sample(whitening.cases_needed(unwhitened)) if unwhitened and static else None
        first = self.next_batch()
        if first is not None and not self._first_cases:
            self._first_cases = first.data.cases
        if self.options.clock and static:
            self._rehearse()
            self._next_snapshot = math.inf
        self._started = time.perf_counter()
        if unwhitened and first is not None:
            matrices = sample or first.matrices or self.feed.train.load(first.epoch, first.batch)
            filters = self._team.from_leader(lambda: whitening.filters(self.model.net, unwhitened, matrices))
            self.model.load_state(filters)
            self.snapshot = replace(self.snapshot, state=self.snapshot.state | filters)
        return first

    def _stopping(self) -> bool:
        if received := max(self._team.gather(self.signals.received)):
            self.signals.received = received
        return bool(self.stop_reason or received)

    def _snapshot_is_due(self) -> bool:
        return self._team.any(time.perf_counter() > self._next_snapshot)

    def _fetch(self) -> Work | None:
        work = None
        try:
            work = self.next_batch()
        except Exception as error:  # the run ends with it, but only after saving what has been learnt
            self._data_failure = error
        if not self._team.any(self._data_failure is not None):
            return work
        self._data_failure = self._data_failure or FailedElsewhere()
        return None

    def _queue(self, upcoming: Work | None) -> None:
        if self.look_ahead and upcoming is not None and not self._stopping():
            self.start_batch(upcoming)

    def _advance(self, work: Work, costs: Costs) -> Record:
        minibatches, steps = self.minibatches(work), self.steps(work.data.cases)
        self.position = Position(work.epoch, work.batch, self.position.step + len(minibatches))
        self.unfinished = Unfinished(minibatches.stop, steps) if minibatches.stop < steps else None
        record = record_of(work.epoch, work.batch, costs)
        self.train_history.append(record)
        return record

    def _tests_whole(self, final: bool) -> bool:
        test = self.feed.test
        return test is None or len(test.batch_range) == 1 or not self.options.tests_one_batch(final)

    def _test_and_save(self, upcoming: Work | None, scheduled: bool) -> None:
        trained, test = self.latest, self.feed.test
        whole = self._tests_whole(final=scheduled and upcoming is None)
        queued = self._timed_test(whole) if self._running else None
        self.latest = trained  # for weights that are not finite are the fault of that one
        self.take_snapshot()
        if test is not None:
            record = record_of(self.position.epoch, self.position.batch, queued or self._timed_test(whole))
            cost = first_nan(record.costs.items())
            if cost is None:
                self._explain_infinity(record)
                self.test_history.append(record)
                # Stopping and resuming adds a test, which must change neither the best nor an early stop.
                if scheduled and whole:
                    self._judge(record)
                self.snapshot = self.with_progress(self.snapshot)
                self._queue(upcoming)
            for callback in self.callbacks:
                callback.tested(self, record)
            if cost is not None:
                self._diverged(cost)
        self._ending |= bool(self.stop_reason)
        self.save()

    def _explain_infinity(self, test: Record) -> None:
        """It is no divergence, which would show in the weights or in training's own costs."""
        is_known = self.test_history and first_non_finite(self.test_history[-1].costs.items())
        if (cost := first_non_finite(test.costs.items())) and not is_known and self._team.leads:
            warn(
                f"the test's cost {cost!r} is infinite, as when some case's class gets a probability of 0. "
                "That is common early on, while batch norms' averages lag behind the weights"
            )

    def _timed_test(self, whole: bool) -> Costs:
        costs, self.tested_whole = self.test(whole), whole
        self.seconds = time.perf_counter() - self._started
        return costs

    def _judge(self, record: Record) -> None:
        value = score(self.model.net, record, self.options.logreg_name)
        test_data = ranking.describe_test_data(record, self.options, self.feed)
        # Only the leader is sure to know the folder's files.
        self.best = best = self._team.from_leader(lambda: ranking.ranked(self.best, record, value, test_data))
        if best is None:
            return
        if not best.tests_since:
            self._best_at = self.position
        if 0 < self.options.patience <= best.tests_since:
            self.stop(f"no test has improved on {best.epoch}.{best.batch}")

    def with_progress(self, snapshot: Checkpoint) -> Checkpoint:
        return replace(
            snapshot,
            position=self.position,
            unfinished=self.unfinished,
            case_costs=self.case_costs,
            best=self.best,
            train_history=self.train_history.copy(),
            test_history=self.test_history.copy(),
        )

    def _save_what_is_sound(self) -> None:
        """After a failure that is no fault of the net's, such as a closed pipe or a provider's exception."""
        self.callbacks, watchers, self._ending = [], self.callbacks, True
        with suppress(Exception):  # the first failure is the one to report
            while self._running:
                work, train, _ = self._running[0]
                costs = self.finish_batch()
                if train:
                    self._advance(work, costs)
            # The two differ if the device failed in a batch, which leaves the weights in doubt.
            if self.position.step == self._next_step and self.position != self._saved:
                self.take_snapshot()
                self.save()
                if self.folder is not None:
                    self.folder.wait()
                    warn(f"the run failed, but its work is saved in {self.folder.newest()}")
        self.callbacks = watchers

    def _diverged(self, noticed_in: str) -> NoReturn:
        cause = f"layer {noticed_in!r} has nan or inf"
        with suppress(ConvnetError):
            if layer := first_faulty_layer(self, self.snapshot, self.train_history):
                cause = f"layer {layer!r} was the first to give nan or inf"
        self.model.reset(self.model.net, self.snapshot.state, self.model.seed, self.snapshot.loss_scale)
        message = (
            f"training diverged in batch {self.position.epoch}.{self.position.batch}: {cause}. "
            "Lower the learning rates epsW and epsB (try a tenth), or momW or initW"
        )
        if self.model.device.precision == "fp16":
            message += ". Or an output has passed 65504, where fp16 ends: --precision=fp32 has no such limit"
        if self.folder is not None:
            self.folder.wait()
            if newest := self.folder.newest():
                message += f". The last good checkpoint is {newest}"
        self._team.wait()
        raise DivergenceError(message)
