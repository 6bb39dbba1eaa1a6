"""Takes a run's batches through the device in order, and counts their steps."""

import math
from collections import deque
from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from cudaconvnet.data import easy_cases
from cudaconvnet.data.batch_order import Schedule
from cudaconvnet.data.feed import Feed, Work
from cudaconvnet.engine.model import Costs, Model, Order, Training, Visit
from cudaconvnet.net import sampling
from cudaconvnet.net.rates import Progress, needs_run_length
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.training.output_files import write_predictions
from cudaconvnet.training.scores import first_non_finite, total


class Pass(NamedTuple):
    work: Work
    train: bool
    first_step: int


class Passes:
    """Batches are started without waiting, and finished in the same order."""

    def __init__(self, start: Checkpoint, model: Model, feed: Feed, source: object) -> None:
        """Files of predictions name `source` as their origin."""
        self.model, self.feed, self.options = model, feed, start.options
        self.schedule = Schedule(feed.train.batch_range)
        self.planned_epochs: float | None = None  # where this run is only one part of the training
        self.latest: Pass | None = None  # of those that have finished
        self._running: deque[Pass] = deque()
        self._source, self._team = source, model.device.team
        self._began = start.position, start.unfinished
        self._fetched = self.schedule.last_whole(*start.position[:2], start.unfinished)
        self._tests_fetched = 0
        self.case_costs = start.case_costs if sampling.skipped_share(model.net.layers) else {}
        self._orders: dict[int, Order] = {}  # of the epochs that are running, with `skipEasy`
        self._next_step = start.position.step
        self._first_cases = start.train_history[0].cases if start.train_history else 0

    def next_batch(self) -> Work | None:
        """For training. None after the last epoch."""
        self._fetched = epoch, batch = self.schedule.after(*self._fetched)
        if not self.schedule.share(epoch, batch, self.options.num_epochs):
            return None
        return self.feed.get(self.model, True, epoch, batch)

    def minibatches(self, work: Work) -> range:
        """Those of a training batch that this run takes."""
        steps, (position, unfinished) = self.steps(work.data.cases), self._began
        end = math.ceil(self.schedule.share(work.epoch, work.batch, self.options.num_epochs) * steps)
        if unfinished is None or (work.epoch, work.batch) != position[:2]:
            return range(end)
        # The bounds matter only if the minibatch or the data has changed since.
        return range(min(unfinished.done * steps // unfinished.steps, end - 1, position.step), end)

    @cached_property
    def epoch_steps(self) -> int:
        return self._steps_in(Fraction(len(self.schedule.batch_range)))

    @cached_property
    def run_steps(self) -> int:
        """The step that the run will end at."""
        position, unfinished = self._began
        steps = self._steps_in(self.schedule.batches_in(self.planned_epochs or self.options.num_epochs))
        if not self.feed.repeatable:
            return steps
        # Earlier epochs may have had another minibatch or range.
        missing = 1 - Fraction(*unfinished) if unfinished else Fraction(0)
        return position.step + steps - self._steps_in(self.schedule.batches_done(*position[:2]) - missing)

    def progress(self, work: Work) -> Progress:
        share = self.schedule.progress(work.epoch, work.batch, self.planned_epochs or self.options.num_epochs)
        net = self.model.net
        if not (net.early_nets or any(map(needs_run_length, net.rules.values()))):
            return Progress(share)  # counting the steps reads every batch
        return Progress(share, self.epoch_steps, self.run_steps)

    def steps(self, cases: int) -> int:
        return self.model.steps(cases, only_whole=self.feed.joined)

    def start_batch(self, work: Work, train: bool = True) -> None:
        self.submit(work, train)
        self._running.append(Pass(work, train, self._next_step))
        if train:
            self._next_step += len(self.minibatches(work))

    def finish_batch(self) -> Costs:
        """Waits for the oldest batch that was started."""
        self.latest = work, train, _ = self._running.popleft()
        costs = self.collect(work, train)
        if train and (order := self._orders.pop(work.epoch, None)):
            self.case_costs = easy_cases.with_costs(self.case_costs, work.epoch, order.costs)
        return costs

    def submit(self, work: Work, train: bool) -> None:
        if train:
            self.submit_training(work, self._next_step)
        elif not self.options.multiview_test:
            self.model.submit_test(work.data)

    def submit_training(self, work: Work, first_step: int) -> None:
        rate_factor, visit = self.options.rate_factor(work.epoch), self._visit(work)
        if share := sampling.skipped_share(self.model.net.layers):
            cases = easy_cases.order_of(work.epoch, work.data.cases, share, self.case_costs, self.model.seed)
            self._orders[work.epoch] = Order(cases, np.full(len(cases), np.nan, np.float32))
            visit = visit._replace(order=self._orders[work.epoch])
        self.model.submit_train(work.data, first_step, rate_factor, visit, self.progress(work))

    def collect(self, work: Work, train: bool) -> Costs:
        if train or not self.options.multiview_test:
            return self.model.finish()
        costs, probabilities = self.model.multiview(work.data, self.options.logreg_name, work.by_view)
        if self.options.test_out and self._team.leads:
            write_predictions(self.options.test_out, work.batch, probabilities, self._source)
        return costs

    def test_batches(self, whole: bool) -> Iterable[tuple[Work, Costs]]:
        """Those of the whole range, or the one whose turn it is."""
        if self._running:  # `_queue_test` has started them all
            yield from [(each.work, self.finish_batch()) for each in list(self._running)]
            return
        upcoming = self._next_test_batch()
        for remaining in reversed(range(len(self.feed.provider(False).batch_range) if whole else 1)):
            work = upcoming
            self.start_batch(work, train=False)
            if remaining:
                upcoming = self._next_test_batch()
            yield work, self.finish_batch()

    def test(self, whole: bool) -> Costs:
        parts = []
        for _, costs in self.test_batches(whole):
            parts.append(costs)
            if first_non_finite(costs.sums.items()):
                break
        return total(parts)

    def _next_test_batch(self) -> Work:
        """They go round for ever."""
        batches = self.feed.provider(False).batch_range
        epochs, place = divmod(self._tests_fetched, len(batches))
        self._tests_fetched += 1
        return self.feed.get(self.model, False, epochs + 1, batches[place])

    def _steps_in(self, batches: Fraction) -> int:
        """In a run's first so many batches. Those that cannot be read ahead count as the first does."""
        numbers = self.schedule.batch_range
        cases = map(self.feed.cases, numbers) if self.feed.repeatable else [self._first_cases] * len(numbers)
        steps = list(map(self.steps, cases))
        whole, share = divmod(batches, 1)
        epochs, place = divmod(whole, len(steps))
        return epochs * sum(steps) + sum(steps[:place]) + math.ceil(share * steps[place])

    def _visit(self, work: Work) -> Visit:
        return Visit(work.epoch, work.batch, self.minibatches(work))

    def _rehearse(self) -> None:
        """Brings to the device as much data as it keeps, and has the engine record every kind of pass."""
        last = math.ceil(self.schedule.batches_in(self.options.num_epochs))
        first = self.schedule.batches_done(*self._fetched)
        order = list(map(self.schedule.batch_at, range(first, last + 1)))
        data = {work.batch: work for work in self._resident(True, order[: len(self.schedule.batch_range)])}
        training, step = [], self._next_step
        for epoch, batch in takewhile(lambda place: place[1] in data, order):
            work = data[batch]._replace(epoch=epoch)
            training.append(Training(work.data, step, self._visit(work), self.progress(work)))
            step += len(self.minibatches(work))
        self.model.rehearse(training, [work.data for work in self._resident(False, self._test_range())])

    def _resident(self, train: bool, batches: Iterable[tuple[int, int]]) -> list[Work]:
        works = (
            self.feed.get(self.model, train, *batch) for batch in batches if self.feed.provider(train).static
        )
        return list(takewhile(lambda work: self.feed.is_resident(train, work.batch), works))

    def _test_range(self) -> list[tuple[int, int]]:
        return [(1, batch) for batch in self.feed.test.batch_range] if self.feed.test else []

    def _queue_test(self) -> None:
        """Puts a whole test behind the training batch, so that the device need not wait for it."""
        batches = self._test_range()
        if not self.options.multiview_test and all(self.feed.is_resident(False, b) for _, b in batches):
            for work in self._resident(False, batches):
                self.start_batch(work, train=False)
