"""The phases of a run, each of which has its own plan: images grow, and the lowest layers stop learning."""

import math
from bisect import bisect_right
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, NamedTuple

from cudaconvnet.engine import native
from cudaconvnet.engine.program import Program
from cudaconvnet.net import sampling
from cudaconvnet.net.net import Net
from cudaconvnet.net.rates import Progress, has_ended

if TYPE_CHECKING:
    from cudaconvnet._convnet import Goal


class Phase(NamedTuple):
    variant: int  # of the program
    # The lowest Params, as far up as their schedules have ended: the backward pass can stop short.
    resting: tuple[int, ...] = ()

    def goal(self) -> "Goal":
        goal: Goal = native.load().Goal("train", resting=self.resting, variant=self.variant)
        return goal


class Phases:
    def __init__(self, net: Net, program: Program) -> None:
        grower = sampling.grower(net.layers)
        self._growth = grower.growth if grower else ()
        self._variants = [*range(1, len(self._growth) + 1), 0]
        self._schedules = {n: net.rules[p.key].schedule for n, p in enumerate(program.params) if p.trainable}

    def likely(self) -> list[Phase]:
        """The first, and those after the lowest layers have stopped. Others depend on the run's length."""
        resting = self._at(math.inf, Progress(epoch_steps=1)).resting
        later = (Phase(variant, resting) for variant in self._variants)
        return list(dict.fromkeys([Phase(self._variants[0]), *later]))

    def earliest(self) -> list[Phase]:
        """Those of them that a first data batch may reach, since a schedule can end within it."""
        return [phase for phase in self.likely() if phase.variant == self._variants[0]]

    def among(self, minibatches: range, first_step: int, progress: Progress) -> list[tuple[Phase, range]]:
        """Of a data batch whose minibatch 0 is `first_step`."""

        def phase_of(minibatch: int) -> Phase:
            return self._at(first_step + minibatch, progress)

        if (first := phase_of(minibatches.start)) == phase_of(minibatches.stop - 1):  # none comes back
            return [(first, minibatches)]
        runs = ((phase, list(run)) for phase, run in groupby(minibatches, phase_of))
        return [(phase, range(run[0], run[-1] + 1)) for phase, run in runs]

    def _at(self, step: float, progress: Progress) -> Phase:
        grown = bisect_right([round(share * progress.run_steps) for share in self._growth], step)
        resting = takewhile(lambda n: has_ended(self._schedules[n], step, progress), self._schedules)
        return Phase(self._variants[grown], tuple(resting))
