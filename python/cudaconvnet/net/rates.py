"""What the schedules of layers/learning.py give at some point of a run."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net.layers.learning import Rate, Rule, StepSchedule
from cudaconvnet.net.layers.optimisers import Interval
from cudaconvnet.support.errors import ConvnetError

_LARGEST_RATE = float(np.finfo(np.float32).max)


class Progress(NamedTuple):
    """Where a data batch stands in its run. Without the run's length, steps have no schedule."""

    share: float = 0.0  # of the run's data batches that came before it
    epoch_steps: float = 0.0
    run_steps: float = 0.0


UNKNOWN_PROGRESS = Progress()


def needs_run_length(rule: Rule) -> bool:
    first, last = rule.optimiser.rescaling
    return rule.schedule.varies or first != last or rule.lookahead > 0


def spans_run(rule: Rule) -> bool:
    """Whether what it learns depends on how many epochs the whole run has."""
    first, last = rule.optimiser.rescaling
    stretched = rule.schedule.varies and not rule.schedule.epochs
    return rule.rate > 0 and (stretched or first != last or rule.lookahead > 0 or isinstance(rule.rate, Rate))


def varies(rule: Rule) -> bool:
    return isinstance(rule.rate, Rate) or needs_run_length(rule) or any(rule.optimiser.rescaling)


def engine_learning(rule: Rule) -> dict[str, Any]:
    """The part of a rule that decides the kernels, as arguments of Graph.param."""
    return {
        "optimiser": rule.optimiser.name,
        **rule.optimiser.kernel_arguments(),
        "period": rule.period,
        "averaged": rule.average > 0,
        "spread": rule.spread,
        "ball": rule.ball,
        "ball_by_position": rule.ball_by_position,
        "clip": rule.clip,
    }


def engine_rule(key: str, rule: Rule, factor: float, steps: range, progress: Progress) -> dict[str, Any]:
    """The arguments of Engine.set_rule for a data batch, whose minibatches are those steps."""
    optimiser, rate = rule.optimiser, batch_rate(rule.rate, progress.share) * factor
    factors = step_factors(rule.schedule, steps, progress) if rule.schedule.varies else np.empty(0)
    if rate * float(factors.max(initial=1)) > _LARGEST_RATE:
        raise ConvnetError(f"{factor:g} times the learning rate of {key} is beyond float32")
    return {
        "rate": rate,
        "momentum": rule.momentum,
        "decay": rule.decay,
        **optimiser.step_arguments(),
        "average_keeps": rule.average,
        "rates": rate * factors,
        "rescales": rescales(optimiser.rescaling, steps, progress) if any(optimiser.rescaling) else (),
        "pulls": pulls(rule, steps, progress) if rule.lookahead else (),
    }


def pulls(rule: Rule, steps: range, progress: Progress) -> NDArray[np.float64]:
    """For each step, the share of the way that lookahead takes the average towards the weights."""
    step = np.arange(steps.start, steps.stop)
    done = np.minimum(step / progress.run_steps, 1) if progress.run_steps else 1.0
    is_due = ((step + 1) % (rule.lookahead * rule.period) == 0) | (step + 1 == progress.run_steps)
    return np.where(is_due, 1 - rule.average**rule.lookahead * done**3, 0.0)


def batch_rate(rate: float, share: float) -> float:
    base = max(float(rate), 0.0)
    if not isinstance(rate, Rate):
        return base
    if rate.kind == "linear":
        return base * (1 - share) + base / rate.target * share
    if rate.kind == "dexp":
        # The product may be rounded up across a whole number, so the neighbour below is tried too.
        stair = max(math.ceil(share * rate.stairs) - 1, 0)
        stair -= stair > 0 and share <= stair / rate.stairs
        share = stair / (rate.stairs - 1) if rate.stairs > 1 else 1.0
    return base / math.pow(rate.target, share)


def has_ended(schedule: StepSchedule, step: float, progress: Progress) -> bool:
    """Whether its own `epochs` are over, and have left a rate of 0."""
    return schedule.final == 0 and 0 < schedule.epochs * progress.epoch_steps <= step


@lru_cache(maxsize=16)  # most layers of a net have the same
def step_factors(schedule: StepSchedule, steps: range, progress: Progress) -> NDArray[np.float64]:
    length = math.ceil(schedule.epochs * progress.epoch_steps) if schedule.epochs else progress.run_steps
    if not length:
        return np.ones(len(steps))
    step = np.arange(steps.start, steps.stop, dtype=np.float64)
    warm = math.floor(schedule.warmup * length + 0.5)
    fallen = np.clip((step - warm) / max(length - warm, 1), 0, 1)
    if schedule.name == "cosine":
        fallen = (1 - np.cos(np.pi * fallen)) / 2
    elif schedule.name == "constant":
        fallen[:] = 0
    factors = 1 + (schedule.final - 1) * fallen
    if schedule.name == "step":
        factors = schedule.factor ** np.sum([step >= share * length for share in schedule.at], axis=0)
    factors = np.where(
        step < warm, schedule.start + (1 - schedule.start) * (step + 1) / max(warm, 1), factors
    )
    return np.where(step < length, factors, schedule.final)


def rescales(interval: Interval, steps: range, progress: Progress) -> list[bool]:
    """For each step, whether a whole interval has passed since the last for which this was so."""
    if interval.first == interval.last or not progress.run_steps:
        return [(step + 1) % interval.first == 0 for step in steps]
    chosen = _rescaling_steps(interval, int(progress.run_steps))
    return [step in chosen for step in steps]


@lru_cache(maxsize=4)
def _rescaling_steps(interval: Interval, length: int) -> frozenset[int]:
    chosen, latest = set(), 0
    for done in range(1, length + 1):
        if done - latest >= interval.first + (interval.last - interval.first) * done // length:
            chosen.add(done - 1)
            latest = done
    return frozenset(chosen)
