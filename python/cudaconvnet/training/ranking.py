"""Which of a run's tests is the best. Only tests on the same data are compared."""

import math
import os

from cudaconvnet.data.feed import Feed
from cudaconvnet.options.settings import Options
from cudaconvnet.runs.checkpoint import Best, Checkpoint
from cudaconvnet.runs.history import Record


def ranked(best: Best | None, record: Record, score: float, test_data: str) -> Best | None:
    """The best after one more test. An infinite score is never that."""
    if math.isinf(score):
        return best and best._replace(tests_since=best.tests_since + 1)
    latest = Best(score, record.epoch, record.batch, 0, test_data, best.number if best else 1)
    if best and best.test_data not in ("", test_data):  # the scores cannot be compared
        return latest._replace(number=best.number + 1)
    if best is None or score < best.score:
        return latest
    return best._replace(tests_since=best.tests_since + 1, test_data=test_data)


def describe_test_data(record: Record, options: Options, feed: Feed) -> str:
    """Batches are known by their contents, or if a provider makes them anew, by their source."""
    checksums = feed.test_checksums.values()
    source = options.dp_type, os.path.abspath(options.data_path), options.test_batch_range
    cases = f"{record.cases} cases {f'{sum(checksums):x}' if checksums else source}"
    return f"{cases} {'multiview' if options.multiview_test else 'plain'} {options.logreg_name}".rstrip()


def carried_best(resumed: Checkpoint, options: Options) -> Best | None:
    """The loop tells test sets apart by their contents. Formats 1 and 2 left only the options to go by."""
    best, stored = resumed.best, resumed.options
    if best is None:
        return None
    if not (best.test_data or stored.keep_best or stored.patience):  # it may have been judged on one batch
        has_file = resumed.path and resumed.path.with_name(best.file).exists()
        return best._replace(tests_since=0, test_data="unknown") if has_file else None
    names = ["test_batch_range", "multiview_test", "logreg_name", *([] if best.test_data else ["data_path"])]
    if all(getattr(options, name) == getattr(stored, name) for name in names):
        return best
    return best._replace(tests_since=0, test_data=best.test_data or "unknown")
