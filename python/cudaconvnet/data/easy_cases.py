"""`skipEasy`: each epoch repeats some cases in place of those whose cost was lowest."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

# For each of the last few epochs, every case's latest cost at its end. NaN for a case not yet seen.
CaseCosts = Mapping[int, NDArray[np.float32]]

_LAG = 2  # epochs, since one is queued while the one before it runs
_STREAM = 1 << 17


def order_of(epoch: int, cases: int, share: float, known: CaseCosts, seed: int) -> NDArray[np.int32]:
    """The case at each of the epoch's places."""
    kept = np.arange(cases, dtype=np.int32)
    if (costs := known.get(epoch - _LAG)) is not None and len(costs) == cases:
        costs, skipped = np.where(np.isnan(costs), np.inf, costs), int(share * cases)
        kept = kept[costs >= np.partition(costs, skipped)[skipped]]
    random = np.random.default_rng([seed, epoch, _STREAM])
    repeated = np.resize(random.permutation(kept), cases)
    return repeated if len(kept) == cases else random.permutation(repeated)


def with_costs(known: CaseCosts, epoch: int, found: NDArray[np.float32]) -> CaseCosts:
    """After an epoch, or a part of one, which has `found` the costs that are not NaN."""
    earlier = known.get(epoch, known.get(epoch - 1))
    if earlier is not None and len(earlier) == len(found):
        found = np.where(np.isnan(found), earlier, found)
    return {number: costs for number, costs in known.items() if number >= epoch - _LAG} | {epoch: found}
