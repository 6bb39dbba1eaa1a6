"""The Python interface: a net with its weights, trained and used on a program's data."""

import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from cudaconvnet.data.arrays import Arrays, as_array, exceeds
from cudaconvnet.data.feed import Feed
from cudaconvnet.data.providers import Provider, checks
from cudaconvnet.engine import gpu_arrays, native
from cudaconvnet.net import catalogue, freezing
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.dialects import Dialect
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape, View
from cudaconvnet.net.net import Net, State
from cudaconvnet.net.states import as_tested, carried_over, with_averages
from cudaconvnet.nvmatrix import NVMatrix, wrap
from cudaconvnet.options.settings import DeviceName, Options, Precision
from cudaconvnet.outputs import given_data, gpu_results
from cudaconvnet.outputs.fit_progress import FitProgress
from cudaconvnet.outputs.given_data import Given
from cudaconvnet.outputs.layer_table import layer_table
from cudaconvnet.outputs.predictor import Floats, Predictor
from cudaconvnet.runs import checkpoint
from cudaconvnet.support.errors import ConvnetError
from cudaconvnet.training import feeding, start
from cudaconvnet.training.job import Job
from cudaconvnet.training.scores import Means, average

FilePath = str | os.PathLike[str]

_NEVER = 2**31 - 1
_MOST_BATCH_BYTES = 1 << 29


@dataclass(frozen=True)
class Epoch:
    """What one epoch of `Network.fit` gave. The costs are as `Network.evaluate` returns them."""

    number: int
    train: Means
    test: Means | None


class Network(Predictor):
    """Made by `from_cfg`, `from_torch` or `load`. One thread at a time may use each.

    Methods take one array for each `dataIdx` of the cfg, in order, with a case per row: usually images of
    (cases, channels, height, width), then class numbers. DLPack tensors work as well, and on the net's GPU
    they stay there, as do their predictions. In place of the arrays they take a Dataset, a DataLoader, an
    iterable of batches, or a folder; in place of the first, Pillow images or paths.
    """

    @classmethod
    def from_cfg(
        cls,
        definition: FilePath,
        parameters: FilePath | None = None,
        shapes: Sequence[int | tuple[int, int, int]] | None = None,
        *,
        classes: int | None = None,
        mean: Any = None,
        label_names: Sequence[str] = (),
        overrides: Sequence[str] = (),
        dialect: Dialect | None = None,
        seed: int | None = None,
        minibatch: int = 128,
        device: DeviceName = "auto",
        gpu: int = -1,
        precision: Precision | None = None,
        threads: int = 0,
    ) -> "Network":
        """A new net. `shapes` gives one case of each array, as a size or (channels, height, width).

        The net subtracts `mean` from every case of the first array. `definition` may name a shipped net,
        which has usual shapes and classes. A string with a line break is a cfg's text, not its path.
        """
        name = os.fspath(definition)
        definition = definition if _is_text(definition) else catalogue.definition_in(name)
        files = {"definition": _cfg_file(definition, "the cfg text")}
        if parameters:
            files["parameters"] = _cfg_file(parameters, "the parameter text")
        if shapes is None:
            if name not in catalogue.names():
                raise ConvnetError("shapes is missing; give one for each array, as in [(3, 32, 32), 1]")
            usual = catalogue.usual_data(name)
            shapes = [spec.shape for spec in usual.inputs.values()]
            classes = classes or len(label_names) or usual.classes
        if classes is not None and (classes < 1 or len(label_names) not in (0, classes)):
            raise ConvnetError(f"classes must be positive, and the number of any label_names, not {classes}")
        given = {
            "layer_def": "" if _is_text(definition) else os.fspath(definition),
            "layer_params": "" if _is_text(parameters) else os.fspath(parameters or ""),
            "overrides": overrides,
            "dialect": dialect,
            "seed": seed,
            "minibatch_size": minibatch,
            "precision": precision or _usual_precision(device, gpu),
        }
        options = start.settle(Options.from_stored(given))
        inputs = {index: InputSpec(shape=_shape(shape)) for index, shape in enumerate(shapes)}
        names = tuple(map(str, label_names))
        data = DataSpec(inputs=inputs, classes=classes or len(names) or None, label_names=names)
        return cls(
            start.starting_point(options, _with_mean(data, mean), None, files),
            device,
            gpu,
            precision,
            threads,
        )

    @classmethod
    def from_torch(
        cls,
        module: Any,
        shape: tuple[int, int, int],
        *,
        label_names: Sequence[str] = (),
        overrides: Sequence[str] = (),
        seed: int | None = None,
        minibatch: int = 32,
        device: DeviceName = "auto",
        gpu: int = -1,
        precision: Precision | None = None,
        threads: int = 0,
    ) -> "Network":
        """A copy of a PyTorch module for inputs of (channels, height, width). Logits gain a softmax."""
        _require_module(module)
        from cudaconvnet.importing import torch_reader

        model, names = torch_reader.read(module, _shape(shape)), tuple(map(str, label_names))
        if names and len(names) != model.data.classes:
            raise ConvnetError(f"there are {len(names)} label_names for {model.data.classes or 'no'} classes")
        run = replace(model, data=replace(model.data, label_names=names)).as_run(minibatch, seed)
        net = cls(run, device, gpu, precision, threads)
        if overrides:
            net.override(*overrides)
        return net

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        mean: Any = None,
        device: DeviceName = "auto",
        gpu: int = -1,
        precision: Precision | None = None,
        threads: int = 0,
    ) -> "Network":
        """Opens a checkpoint, or a run folder's newest; with --keep-best, its best.

        One in the original's format holds no mean: give the one it was trained with, or centred images.
        """
        run = checkpoint.load_trained(path)
        net = run.net.with_data(_with_mean(run.data, mean))
        return cls(
            replace(run, net=net, options=start.settle(run.options, run)), device, gpu, precision, threads
        )

    def fit(
        self,
        *arrays: Any,
        epochs: float = 1,
        total_epochs: float | None = None,
        test: Any = None,
        shuffle: bool = True,
        rate_factor: float = 1.0,
        callbacks: Sequence[Callable[[Epoch], bool | None]] = (),
        progress: bool = True,
    ) -> list[Epoch]:
        """Trains for `epochs` more, at `rate_factor` times the cfg's rates, and tests after each.

        Schedules span `total_epochs`, counted from the net's first; the net remembers it for later calls.
        Callbacks run after each epoch and may use the net. One that returns True ends the training.
        """
        if not (np.isfinite(rate_factor) and rate_factor >= 0):
            raise ConvnetError(f"rate_factor must be 0 or more, not {rate_factor}")
        for name, value in ("epochs", epochs), ("total_epochs", total_epochs or 0):
            if not np.isfinite(value):
                raise ConvnetError(f"{name} must be a finite number, not {value}")
        end = float(self._run.position.epoch + Fraction(str(epochs)))
        self._run, train, test = given_data.for_training(self._run, arrays, test)
        tests = None if test is None else self._provider(test)
        feed = self._feed(train, tests, shuffle)
        if self._run.position.step == 0:  # `set_weights` may have brought a batch norm's statistics
            self._change(freezing.decided(self._run.net, self._run.state, None), self._run.state)
        results: list[Epoch] = []
        with closing(FitProgress(self._run.position.epoch, end, progress)) as shown:
            for _ in range(math.ceil(epochs)):
                length = self._length(end, total_epochs, begins=not results)
                if results and train.renews:
                    del feed  # and its batches, before the next take their room
                    feed = self._feed(train, tests, shuffle)
                if not (results or self._run.options.test_batch_range):  # a provider's record holds
                    self._record_pixels(feed.train)
                results.append(epoch := self._train_epoch(feed, shuffle, rate_factor, end, length, shown))
                shown.epoch_finished(self._run.net, epoch.number, epoch.train, epoch.test)
                wishes = [callback(epoch) for callback in callbacks]
                if any(wishes):
                    break
        return results

    def get_weights(self) -> dict[str, Floats]:
        """Copies in the original's layouts, under keys such as "conv1/weights/0" and "conv1/biases"."""
        net, state = self._run.net, as_tested(self._run.state)
        return {key: state[key].copy() for key in net.learnt_shapes() | net.statistic_shapes()}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Takes any of the keys of `get_weights`. Momentum stays as it is."""
        arrays = {key: as_array(values, key) for key, values in weights.items()}
        self._run.net.check_state(arrays, partial=True)
        changed = {key: checks.finite_floats(a, key, "row {}, column {}").copy() for key, a in arrays.items()}
        changed = with_averages(changed, self._run.net.rules)
        if self._model is not None:
            self._model.load_state(changed)
        self._run = replace(self._run, state=self._run.state | changed)

    def to_torch(self, module: Any) -> None:
        """Copies the weights into the PyTorch module that they came from, or into one like it."""
        _require_module(module)
        from cudaconvnet.importing import torch_writer

        torch_writer.load_into(module, self._run)

    @property
    def cfg(self) -> str:
        """The text of its definition file, without any overrides. Empty if the checkpoint lacks it."""
        file = self._run.cfg_files.get("definition")
        return file.text if file else ""

    def override(self, *overrides: str) -> None:
        """Changes keys of the parameter file, as `--set` does: "conv1.epsW=0.01"."""
        run = self._run
        options = replace(run.options, overrides=(*run.options.overrides, *overrides))
        net = run.net.with_overrides(overrides)
        state = carried_over(run.state, run.net.rules, net.rules)
        self._run = replace(run, options=options)
        self._change(freezing.decided(net, state, run.net), state)

    def save(self, path: FilePath) -> None:
        """Writes a checkpoint, whole or not at all. `load` and every command can read it."""
        try:
            checkpoint.write(replace(self._run, run=checkpoint.new_run_id()), path)
        except OSError as error:
            raise ConvnetError(f"cannot write the checkpoint {path}: {error.strerror}") from error

    def __repr__(self) -> str:
        run = self._run
        learnt = f"{run.position.epoch} epoch{'s' * (run.position.epoch != 1)} of training"
        title = f"Network after {learnt}, on {self._device.description}"
        return f"{title}\n{layer_table(run.net, run.options.minibatch_size)}"

    def __copy__(self) -> "Network":
        """Independent, though it shares the run: that is never changed, only replaced."""
        return type(self)(self._run, *self._placing)

    def __deepcopy__(self, memo: object) -> "Network":
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        """It holds a checkpoint, so that later releases can open the pickle."""
        with TemporaryDirectory() as folder:
            self.save(path := Path(folder, "net"))
            return {"checkpoint": path.read_bytes(), "classic": self._run.classic, "placing": self._placing}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        with TemporaryDirectory() as folder:
            (path := Path(folder, "net")).write_bytes(state["checkpoint"])
            run = replace(checkpoint.load(path), path=None, classic=state["classic"])
        super().__init__(run, *state["placing"])

    def _chunks(self, arrays: Sequence[Any], layers: Sequence[str]) -> Iterator[Sequence[Any]]:
        for chunk in given_data.Reader(self._run, layers).given(arrays).chunks():
            self._require_mean(chunk)
            yield chunk

    def _outputs(self, layer: str, arrays: Sequence[Any], views: Sequence[View | None]) -> Any:
        if not len(arrays) or gpu_arrays.gpu_of(arrays[0]) != self._device.gpu:
            return super()._outputs(layer, arrays, views)
        result: NVMatrix = wrap(gpu_results.outputs(self._batches(arrays, [layer]), layer, views))
        return sys.modules["torch"].from_dlpack(result) if gpu_arrays.is_torch_tensor(arrays[0]) else result

    def _provider(self, given: Given, seed: int | None = None) -> Arrays:
        arrays, most_cases = given.whole(), 0
        self._require_mean(arrays)
        if not given.in_memory:  # so it may be larger than memory
            minibatch = self._run.options.minibatch_size
            size = minibatch * sum(array[0].nbytes for array in arrays if array is not None)
            most_cases = minibatch * max(1, _MOST_BATCH_BYTES // size)
        return Arrays(self._run.net, arrays, self.layers, seed, most_cases, self._device.gpu)

    def _feed(self, train: Given, tests: Arrays | None, shuffle: bool) -> Feed:
        seed = self._run.options.seed if shuffle and not self._run.net.shuffles else None
        feed = Feed(self._provider(train, seed), tests)
        feed.room = feeding.default_room(self._device)
        return feed

    def _require_mean(self, arrays: Sequence[Any]) -> None:
        first = self._run.data.inputs.get(0)
        is_unknown = self._run.classic and first and first.mean is None
        if (
            is_unknown
            and len(arrays)
            and as_array(arrays[0], "the first array", self._device.gpu).dtype == np.uint8
        ):
            raise ConvnetError(
                "a checkpoint in the original's format holds no mean, and uint8 pixels are not centred; "
                "give Network.load the mean= that the net was trained with, or mean=0 if there was none"
            )

    def _record_pixels(self, train: Provider) -> None:
        """Whether the net learns from pixels of 0 to 255, as `convnet predict` has to know."""
        if spec := train.spec.inputs.get(0):
            is_pixels = spec.element == "uint8" and exceeds(train.load(1, 1)[0], 1)
            inputs = self._run.data.inputs | {0: spec if is_pixels else replace(spec, element="float32")}
            self._run = replace(
                self._run, net=self._run.net.with_data(replace(self._run.data, inputs=inputs))
            )

    def _change(self, net: Net, state: State) -> None:
        self._run = replace(self._run, net=net, state=state)
        if self._model is not None:
            self._model.reset(
                net.with_data(self._model.net.data), state, self._model.seed, self._run.loss_scale
            )

    def _length(self, end: float, total: float | None, begins: bool) -> float:
        """Of the whole training, in which this `fit` ends at `end`. It is kept as the run's --epochs."""
        run, layer = self._run, start.scheduled_layer(self._run.net)
        if total is None and layer is None:
            return end
        if total is None and run.options.num_epochs != Options.num_epochs:
            total = run.options.num_epochs
        elif total is None:  # only a first fit can be the whole training
            total = end if run.position.step == 0 or not begins else run.position.epoch
        if total < end:
            spanned = f", which the schedule of layer {layer!r} spans" if layer else ""
            raise ConvnetError(
                f"this fit would end at epoch {end:g}, beyond the {total:g} of the whole training{spanned}; "
                "state that length as total_epochs, from the first fit on"
            )
        self._run = replace(run, options=replace(run.options, num_epochs=total))
        return total

    def _train_epoch(
        self, feed: Feed, shuffle: bool, rate_factor: float, end: float, length: float, shown: FitProgress
    ) -> Epoch:
        run = self._run
        options = Options(testing_freq=_NEVER, test_one=False, lr_steps=((0, rate_factor),))
        options = options.with_given(num_epochs=min(run.position.epoch + 1, end))
        job = Job(replace(run, options=options, unfinished=None), feed)
        if job.start.net is not run.net:  # it has measured the data
            self._change(job.start.net, run.state)
        job.start = replace(job.start, position=run.position._replace(batch=feed.train.batch_range[-1]))
        specs = [provider.spec for provider in (feed.train, feed.test) if provider]
        inputs = {
            i: min((s.inputs[i] for s in specs), key=lambda x: x.element == "uint8") for i in specs[0].inputs
        }
        model = self._model_for(replace(specs[0], inputs=inputs, shuffle=shuffle))
        if model.device.gpu >= 0:
            model.prepare(watch=shown.watch_compilation)
        trainer = job.trainer(model, [shown])
        trainer.planned_epochs = length
        try:
            trainer.run()
        except BaseException:
            self._model = None  # it may be ahead of the snapshot, or broken
            raise
        finally:
            options = replace(run.options, precision=self._device.precision)
            self._run = replace(trainer.snapshot, net=job.start.net, options=options, best=None)
        if trainer.signals.received:
            signal.raise_signal(trainer.signals.received)  # the caller's own handler is back in place
        train = average(trainer.train_history[len(run.train_history) :])
        return Epoch(trainer.position.epoch, train, trainer.test_history[-1].costs if feed.test else None)


def _usual_precision(device: str, gpu: int) -> Precision:
    place = Options.from_stored({"device": device, "gpu": (gpu,)})
    return native.choose_device(place.device, place.gpu[0]).precision


def _is_text(cfg: object) -> bool:
    return isinstance(cfg, str) and "\n" in cfg


def _cfg_file(cfg: FilePath, name: str) -> CfgFile:
    return CfgFile(name, str(cfg)) if _is_text(cfg) else CfgFile.read(cfg)


def _require_module(module: Any) -> None:
    """Whoever has one has imported PyTorch, so we need not."""
    if not ((torch := sys.modules.get("torch")) and isinstance(module, torch.nn.Module)):
        raise ConvnetError(f"expected a torch.nn.Module, not {type(module).__name__}")


def _shape(given: int | Sequence[int]) -> Shape:
    sides = np.atleast_1d(given)
    if sides.shape not in ((1,), (3,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise ConvnetError(f"a shape must be a positive size or (channels, height, width), not {given!r}")
    return Shape(*[*sides.tolist(), 1, 1][:3])


def _with_mean(data: DataSpec, mean: Any) -> DataSpec:
    if mean is None:
        return data
    if 0 not in data.inputs:
        raise ConvnetError("the mean is for the array with dataIdx=0, and the net has none")
    shape, values = data.inputs[0].shape, as_array(mean, "the mean")
    is_flat = values.size == max(values.shape, default=1)
    if values.size == shape.size and (
        is_flat or shape.size == shape.channels or values.shape in (shape, shape[1:])
    ):
        values = values.reshape(shape)
    elif is_flat and values.size in (1, shape.channels):
        values = np.broadcast_to(values.reshape(-1, 1, 1), shape)
    else:
        raise ConvnetError(
            f"the mean must be a number, one per channel or of shape {tuple(shape)}, not {values.shape}"
        )
    values = checks.finite_floats(values, "the mean", "channel {}, row {}, column {}").copy()
    return replace(data, inputs=data.inputs | {0: replace(data.inputs[0], mean=values)})
