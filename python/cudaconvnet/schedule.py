"""The order of data batches: each epoch goes through the range once."""

from collections.abc import Sequence


class Schedule:
    def __init__(self, batch_range: Sequence[int]) -> None:
        self.batch_range = batch_range
        self._places = {batch: place for place, batch in enumerate(batch_range)}

    def batches_done(self, epoch: int, batch: int) -> int:
        """Once this one is finished. As in the original, one outside the range counts as its first."""
        return len(self.batch_range) * (epoch - 1) + self._places.get(batch, 0) + 1 if epoch > 0 else 0

    def progress(self, epoch: int, batch: int, epochs: float) -> float:
        """The share of the run that lies before this batch."""
        return min(1.0, max(0, self.batches_done(epoch, batch) - 1) / max(1, epochs * len(self.batch_range)))

    def batch_at(self, done: int) -> tuple[int, int]:
        """The epoch and batch that bring the count to `done`."""
        epochs, place = divmod(done - 1, len(self.batch_range))
        return epochs + 1, self.batch_range[place]

    def after(self, epoch: int, batch: int) -> tuple[int, int]:
        return self.batch_at(self.batches_done(epoch, batch) + 1)
