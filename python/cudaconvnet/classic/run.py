"""Reads a run (options, data, progress and folder) off a script's model, whose attributes are the truth."""

import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from cudaconvnet.classic.library import Library
from cudaconvnet.data.batch_order import Schedule
from cudaconvnet.data.feed import Feed
from cudaconvnet.data.providers import BUILT_IN, is_stock, user
from cudaconvnet.data.providers.as_trained import ClassOrder
from cudaconvnet.engine.model import Visit
from cudaconvnet.net.dialects import Dialect
from cudaconvnet.net.inputs import DataSpec, InputSpec
from cudaconvnet.net.net import Net, State
from cudaconvnet.options.merging import for_resumed_run
from cudaconvnet.options.settings import FLAGS, Options
from cudaconvnet.runs import checkpoint, classic_checkpoint
from cudaconvnet.runs.checkpoint import Checkpoint, Position
from cudaconvnet.runs.classic_layers import dialect_of, from_classic, to_classic
from cudaconvnet.runs.history import History, Record
from cudaconvnet.runs.run_folder import RunFolder
from cudaconvnet.support.errors import ConvnetError
from cudaconvnet.training import feeding, start
from cudaconvnet.training.loop import Trainer
from cudaconvnet.training.scores import score

_DATA_HOOKS = ("get_next_batch", "parse_batch_data", "start_batch")


class ScriptRun:
    def __init__(self, script: Any, origin: Checkpoint | None = None) -> None:
        """`origin` is the file behind `load_dic`."""
        self.script, self.origin = script, origin
        self.trainer: Trainer | None = None  # while the package's loop runs
        self.kept = origin  # for all that a script's model has no attribute for
        self.feed: Feed | None = None  # of built-in providers
        self._proposed_folder, self._adopted_by = "", Path()
        self._parser = getattr(script, "op", None)
        self._stored = Options().with_given(**getattr(self._parser, "_newer_values", {}))
        if origin:  # the script's attributes name the data, so the checkpoint need not
            stored = replace(origin.options, dp_type="", train_batch_range=(0,), test_batch_range=(0,))
            self._stored = for_resumed_run(self._stored, stored)
        self._stored = replace(self._stored, dialect=self._first_dialect())
        if self._stored.seed is None:
            self._stored = replace(self._stored, seed=start.default_seed())

    def _first_dialect(self) -> Dialect | None:
        """None where it takes the cfg files that the script has yet to name."""
        if load_dic := getattr(self.script, "load_dic", None):
            return dialect_of(load_dic["model_state"].get("layers"))
        options = self.options()
        cfg_files = options.definition_path, options.parameters_path or options.definition_path
        if options.dialect or not all(map(os.path.isfile, cfg_files)):
            return options.dialect
        return 2 if start.settle(options, None, start.read_cfg_files(options)).dialect == 2 else None

    @property
    def net(self) -> Net:
        return self.kept.net if self.kept else from_classic(self.script.layers)[0]

    @property
    def dialect(self) -> Dialect:
        return self.kept.net.dialect if self.kept else self._stored.dialect or 1

    @cached_property
    def trained(self) -> DataSpec | None:
        """What the data must match. A classifier that is copied lends only its order of classes."""
        if self._stored.init_from:
            return DataSpec(inputs={}, label_names=checkpoint.load(self._stored.init_from).data.label_names)
        return self.origin.data if self.origin else None

    def options(self) -> Options:
        classic = [name for name, flag in FLAGS.items() if flag.classic]
        values = Options.from_stored({name: getattr(self.script, name, None) for name in classic})
        own = getattr(self.script, "options", {})
        ours = classic_checkpoint.flags_of(self.dialect)
        extra = {name: option.value for name, option in own.items() if name not in ours and option.save}
        stated = FLAGS.keys() & getattr(self._parser, "_stated", set())
        options = replace(self._stored, **{name: getattr(values, name) for name in classic}, extra=extra)
        options = replace(options, given=options.given | stated)
        return start.settle(options, self.origin)

    def adopt_providers(self) -> None:
        training = getattr(self.script, "train_data_provider", None)
        if built_in := self._built_in_providers():
            self.feed = Feed(*(provider.source for provider in built_in))
        elif training and self.trained and ClassOrder(self._describe([]).label_names, self.trained).changed:
            raise ConvnetError(
                "the provider's 'label_names' are in another order than the net's; the command, with "
                "--data-provider=module:Class, matches them by name, but a script's labels are its own"
            )
        if training and self._is_resumed():
            training.advance_batch()

    def adopt_library(self) -> None:
        library = getattr(self.script, "libmodel", None)
        if isinstance(library, Library):
            library.options = self.options()
            library.built_in_data = self.script.train_data_provider.spec if self.feed else None
            library.visit = lambda: Visit(self.script.epoch, self.script.batchnum)
            library.step = self.origin.position.step if self.origin else 0
            if self.origin and self.kept:
                library.before_training = partial(start.require_unedited_definition, self.kept)

    def build_layers(self, definition: str, parameters: str, layers: Any) -> Any:
        """Takes and gives the layer dicts in the form of the net's dialect."""
        options = replace(self.options(), layer_def=str(definition), layer_params=str(parameters))
        named = [getattr(self.script, name, "") for name in ("layer_def", "layer_params")]
        if [options.layer_def, options.layer_params] != named:
            options = replace(options, layer_path="")  # the script has made the paths itself
        if layers:
            net, state = from_classic(layers)
            before = self.kept or Checkpoint(net=net, state=state, options=options)
            before = replace(before, net=net, state=state)
            self.kept = start.starting_point(options, self._data_of(net), before)
        else:
            asked = replace(self._describe([]), inputs=_AskedInputs(self.script.train_data_provider))
            new = start.starting_point(options, asked, say=print)
            self.kept = feeding.whitened(feeding.with_statistics(new, self.feed))
            print("\n".join(self.kept.net.startup_lines()))
        return to_classic(self.kept.net, _copied(self.kept.state))

    def next_batch(self, train: bool) -> tuple[int, int, Any]:
        """Where no code of the script's would see the matrices, the batch stays on the device instead."""
        script, providers = self.script, self._built_in_providers()
        unseen = (
            self.feed is not None
            and [provider.source for provider in providers] == [self.feed.train, self.feed.test]
            and all(provider.untouched and _is_ours(provider.get_next_batch) for provider in providers)
            and all(_is_ours(getattr(script, hook)) for hook in _DATA_HOOKS)
            and _is_ours(script.driver.on_start_batch if hasattr(script, "driver") else script.start_batch)
        )
        if self.feed is None or not unseen:
            batch: tuple[int, int, Any] = script.get_next_batch(train=train)
            return batch
        provider = providers[0 if train else 1]
        epoch, number = provider.curr_epoch, provider.curr_batchnum
        provider.advance_batch()
        model = script.libmodel.plan_for(script.libmodel.built_in_data)
        return epoch, number, self.feed.get(model, train, epoch, number)

    def keep_data_on_device(self) -> None:
        cap, device = self._stored.data_memory_mb, self.script.libmodel.model.device
        if self.feed is not None:
            self.feed.room = feeding.default_room(device) if cap is None else cap << 20

    def checkpoint(self) -> Checkpoint:
        """Of the model as it stands, with the weights in its `layers`."""
        script = self.script
        net, state = from_classic(script.layers)
        kept = self.kept or Checkpoint(net=net, state=state)
        extra = {k: v for k, v in script.model_state.items() if k not in classic_checkpoint.KNOWN_STATE}
        now = replace(
            kept,
            net=net.with_data(self._data_of(net)),
            state=_copied(state),
            options=self._options_to_store(),
            extra=extra,
        )
        if self.trainer is not None:
            return self.trainer.with_progress(now)
        if not (self._is_resumed() or script.train_outputs):
            return replace(now, position=Position())
        step = script.libmodel.step if hasattr(script, "libmodel") else kept.position.step
        return replace(
            now,
            position=Position(int(script.epoch), int(script.batchnum), step),
            train_history=self._history(kept.train_history, script.train_outputs, 1),
            test_history=self._history(kept.test_history, script.test_outputs, now.options.testing_freq),
        )

    def _options_to_store(self) -> Options:
        options, device = self.options(), getattr(getattr(self.script, "libmodel", None), "device", None)
        kind = user.registered.get(options.dp_type)
        if kind and options.dp_type in BUILT_IN and not is_stock(kind, options.dp_type):
            options = replace(options, dp_type=class_path(kind))  # or commands would open the built-in one
        return replace(options, precision=device.precision) if device else options

    def test_score(self) -> float:
        sums, cases, *_ = self.script.test_outputs[-1]
        costs: Any = classic_checkpoint.scaled(sums, 1 / cases if self.dialect == 2 else 1)
        return score(self.net, Record(0, 0, cases, costs), self.options().logreg_name)

    @property
    def folder_path(self) -> Path:
        return Path(self.script.save_path or "", self.script.save_file)

    def propose_folder(self, prefix: str) -> str:
        """The first `save_file`. Nothing is created until the model trains or saves."""
        if self._stored.save_file_override:
            return os.path.abspath(self._stored.save_file_override)
        new = Path(self.script.save_path or "", f"{prefix}_{time.strftime('%Y-%m-%d_%H.%M.%S')}")
        self._proposed_folder = str(self._home.absolute()) if self._home else self._as_save_file(new)
        return self._proposed_folder

    @property
    def _home(self) -> Path | None:
        """The folder of the checkpoint, if the run may go on there."""
        origin = self.origin
        stays = origin and (not origin.classic or origin.net.conventions.resumes_in_place)
        return origin.path.parent if stays and origin and origin.path else None

    def _as_save_file(self, folder: Path) -> str:
        """Scripts for version 1 join it to `save_path`, and those for version 2 use it as it is."""
        return folder.name if self.dialect == 1 else str(folder.absolute())

    def open_folder(self, run: Checkpoint) -> tuple[Checkpoint, RunFolder]:
        if self.script.save_file != self._proposed_folder:
            folder = RunFolder(self.folder_path)
        elif self.origin and self._home:
            folder = RunFolder.resume(self.origin, Path(run.options.save_path))
        else:
            folder = self._new_folder(Path(run.options.save_path))
        if folder.path.absolute() != self.folder_path.absolute():
            self.script.save_file = self._as_save_file(folder.path)
        self.kept = run if folder.path.absolute() == self._adopted_by else folder.adopt(run)
        self._proposed_folder, self._adopted_by = "", folder.path.absolute()
        return self.kept, folder

    def save(self) -> None:
        now = self.checkpoint()
        if self.trainer is not None:
            self.trainer.snapshot, self.trainer.options = now, now.options
            self.trainer.extra = dict(now.extra)
            Trainer.save(self.trainer)
            return
        now, folder = self.open_folder(now)
        with closing(folder):
            folder.save(now).result()

    def _new_folder(self, save_path: Path) -> RunFolder:
        """The proposed one, in which the script may have put files already, unless another run has it."""
        if not RunFolder.was_used(self.folder_path):
            with suppress(ConvnetError):
                return RunFolder(self.folder_path)
        return RunFolder.create(save_path, self.script.model_name)

    def _is_resumed(self) -> bool:
        return bool(self.script.load_dic) and not (self.origin and self.origin.position.epoch == 0)

    def _built_in_providers(self) -> list[Any]:
        """The training and the test provider, if both are."""
        providers = [getattr(self.script, f"{part}_data_provider", None) for part in ("train", "test")]
        return providers if all("untouched" in vars(type(provider)) for provider in providers) else []

    def _data_of(self, net: Net) -> DataSpec:
        if not hasattr(self.script, "train_data_provider"):
            return self.kept.data if self.kept else net.data
        return self._describe(list(net.data.inputs))

    def _describe(self, indices: Sequence[int]) -> DataSpec:
        provider = self.script.train_data_provider
        if self._built_in_providers():
            spec: DataSpec = provider.spec
            further = {index: spec.inputs[1] for index in indices if index not in spec.inputs}
            return replace(spec, inputs=spec.inputs | further)
        return user.describe(provider, indices, bool(getattr(self.script, "multiview_test", False)))

    def _history(self, known: History, outputs: Sequence[Any], interval: int) -> History:
        """A script's own loop does not say when it measured, so its outputs are counted back from now."""
        schedule = Schedule(self.script.train_batch_range or (self.script.batchnum,))
        done = schedule.batches_done(self.script.epoch, self.script.batchnum)
        history = known.copy() if len(known) <= len(outputs) else History()
        new = outputs[len(history) :]
        for record in classic_checkpoint.history_of(new, schedule, done, interval, self.dialect):
            history.append(record)
        return history


class _AskedInputs(dict[int, InputSpec]):
    """A classic provider does not say how many matrices it has, so each data layer asks for its own."""

    def __init__(self, provider: Any) -> None:
        super().__init__()
        self._provider = provider

    def __contains__(self, index: object) -> bool:
        return True

    def __missing__(self, index: int) -> InputSpec:
        return self.setdefault(index, user.describe(self._provider, [index], False).inputs[index])


def class_path(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _is_ours(method: Any) -> bool:
    code = getattr(method, "__code__", None)  # which, unlike `__module__`, a decorator does not copy
    return code is not None and Path(code.co_filename).parent == Path(__file__).parent / "modules"


def _copied(state: State) -> State:
    return {key: values.copy() for key, values in state.items()}
