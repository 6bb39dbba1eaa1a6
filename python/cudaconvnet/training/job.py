"""The one way to train, for the command, sweeps, `Network` and classic scripts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from cudaconvnet.data.batch_order import Schedule
from cudaconvnet.data.feed import Feed
from cudaconvnet.engine import compiling
from cudaconvnet.engine.model import Model
from cudaconvnet.engine.team import ALONE, Team
from cudaconvnet.net import sampling
from cudaconvnet.net.net import Net
from cudaconvnet.options.settings import Options
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.runs.run_folder import RunFolder
from cudaconvnet.support.errors import ConvnetError, warn
from cudaconvnet.training import devices, feeding
from cudaconvnet.training.loop import Callback, Trainer
from cudaconvnet.training.recorders import JsonLines, TensorBoard
from cudaconvnet.training.start import (
    Request,
    Say,
    require_unedited_definition,
    scheduled_layer,
    starting_point,
    state_bytes,
)


class Job:
    """A starting point and the data that it trains on, made to suit each other.

    A caller that has a model or a folder already passes it to `trainer`. The command opens both:

        job = Job.open(start.resolve(options), print)
        job.trainer(job.open_model(), [console], job.open_folder()).run()
    """

    def __init__(self, start: Checkpoint, feed: Feed, team: Team = ALONE) -> None:
        require_length(start.net, start.options)
        if start.options.load_file and start.options.trains:
            team.from_leader(lambda: require_unedited_definition(start))
        feed.join(start.net.shuffles and not start.options.test_only)
        if sampling.skipped_share(start.net.layers) and not (feed.train.static or start.options.test_only):
            raise ConvnetError("skipEasy needs the same cases in every epoch, but this data is made anew")
        if start.net.shuffles and not feed.train.static:
            warn("this provider's batches cannot be joined, so shuffle=1 shuffles each of them on its own")
        self.start, self.feed, self._team = feeding.with_statistics(start, feed), feed, team
        self._ahead: object = None  # kernels that compile for as long as this is kept

    @classmethod
    def open(cls, request: Request, say: Say, team: Team = ALONE) -> "Job":
        """Only the leader reads the parameter file and draws the weights."""
        options, resumed, cfg_files, donor = request
        feed = feeding.open_feed(options, resumed, team)
        data, ahead = feed.train.spec, list[object]()

        def foresee(net: Net) -> None:
            if team is ALONE and options.trains and options.device != "cpu":
                ahead.append(devices.compile_ahead(options, net))

        job = cls(
            team.from_leader(lambda: starting_point(options, data, resumed, cfg_files, say, donor, foresee)),
            feed,
            team,
        )
        job._ahead = ahead
        return job

    def why_finished(self) -> str:
        """Empty if there is something to train."""
        start, schedule = self.start, Schedule(self.feed.train.batch_range)
        options, (epoch, batch, _), upcoming = start.options, start.position, start.next_batch(schedule)
        done, steps = start.unfinished if start.unfinished and upcoming == (epoch, batch) else (0, 1)
        if schedule.share(*upcoming, options.num_epochs) * steps <= done:
            return f"the run is at {epoch}.{batch}, and --epochs={options.num_epochs} names its last epoch"
        if start.best and 0 < options.patience <= start.best.tests_since:
            return f"the run stopped early at {epoch}.{batch}; --patience=0 lets it go on"
        return ""

    def open_model(self, watch: compiling.Watcher = compiling.wait) -> Model:
        """Opens the device and compiles while the first batches are read."""
        options = self.start.options
        cap = None if options.data_memory_mb is None else options.data_memory_mb << 20
        with self.feed.reading_early(self._batches_in_order(), cap):
            model = devices.open_model(self.start, devices.choose_device(options, self._team))
            model.prepare(not options.test_only, watch)
        # NCCL needs every rank to record the same passes, so all keep the same batches.
        self.feed.room = min(self._team.gather(feeding.default_room(model.device) if cap is None else cap))
        return model

    def open_folder(self, path: Path | None = None) -> RunFolder:
        """The one that the options name, unless there is a `path`."""
        options = self.start.options
        if chosen := path or options.save_file_override:
            folder = RunFolder(Path(chosen))
        else:
            folder = RunFolder.resume(self.start, Path(options.save_path))
        self.start = folder.adopt(self.start)
        return folder

    def trainer(
        self,
        model: Model,
        callbacks: Sequence[Callback] = (),
        folder: RunFolder | None = None,
        kind: Callable[..., Trainer] = Trainer,
    ) -> Trainer:
        """With a folder, the run is saved and recorded there. Running it closes the folder."""
        options = replace(self.start.options, precision=model.device.precision)
        if folder is not None:
            try:
                folder.require_space(state_bytes(self.start.net))
                recorders = [TensorBoard, JsonLines] if options.tensorboard else [JsonLines]
                callbacks = [*(each(folder.path, self.start.position.step) for each in recorders), *callbacks]
            except Exception:
                folder.close()
                raise
        return kind(replace(self.start, options=options), model, self.feed, folder, callbacks)

    def _batches_in_order(self) -> list[tuple[bool, int]]:
        options, feed = self.start.options, self.feed
        tests = [(False, batch) for batch in feed.test.batch_range] if feed.test else []
        if options.test_only:
            return tests[:1] if options.tests_one_batch(final=True) else tests
        batches = list(feed.train.batch_range)
        first = batches.index(self.start.next_batch(Schedule(batches))[1])
        order = [(True, batch) for batch in batches[first:] + batches[:first]]
        return order[:1] if options.profile else order[:1] + tests[:1] + order[1:] + tests[1:]


def require_length(net: Net, options: Options) -> None:
    """The default of --epochs stands for "until stopped", over which a schedule would never get going."""
    endless = options.num_epochs == Options.num_epochs and "num_epochs" not in options.given
    if endless and options.trains and (layer := scheduled_layer(net)):
        raise ConvnetError(f"the schedule of layer {layer!r} spans the run, so give its length with --epochs")
