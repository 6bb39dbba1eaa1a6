"""Makes the ranks' engines look like one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.engine.shares import Share
from cudaconvnet.engine.team import Team
from cudaconvnet.support.errors import ConvnetError

if TYPE_CHECKING:
    from cudaconvnet._convnet import Batch, Engine, Goal


class _Result(NamedTuple):
    cases: int
    costs: Sequence[Sequence[float]]
    outputs: Sequence[NDArray[np.float32]]
    case_costs: NDArray[np.float32]


class TeamEngine:
    """An Engine whose results cover the cases of every rank, with the same bits on each."""

    def __init__(self, engine: "Engine", team: Team, minibatch: int) -> None:
        self._engine, self._team, self._minibatch = engine, team, minibatch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def submit(self, batch: "Batch", goal: "Goal", **details: Any) -> None:
        cases = self._team.gather(batch.cases)
        if len(set(cases)) > 1:  # they would wait for each other's steps
            raise ConvnetError(f"the ranks must see the same data, but their batches have {cases} cases")
        self._engine.submit(batch, goal, **details)

    def finish(self) -> _Result:
        own = self._engine.finish()
        parts = self._team.gather(_Result(own.cases, own.costs, own.outputs, own.case_costs))
        cases = sum(part.cases for part in parts)
        costs = [np.sum(values, axis=0).tolist() for values in zip(*(p.costs for p in parts), strict=True)]
        outputs = [np.empty((cases, rows.shape[1]), np.float32) for rows in parts[0].outputs]
        case_costs = np.empty(cases if costs else 0, np.float32)
        for rank, part in enumerate(parts):
            places = Share(self._minibatch, rank, len(parts)).places(cases)
            if costs:
                case_costs[places] = part.case_costs
            for output, rows in zip(outputs, part.outputs if part.cases else (), strict=False):
                output[places] = rows
        return _Result(cases, costs, outputs, case_costs)
