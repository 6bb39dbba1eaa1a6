"""Where a run starts: its options in full, and its net and weights before the first batch."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cudaconvnet.engine import native
from cudaconvnet.net import catalogue, freezing, sampling, surgery
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.dialects import CONVENTIONS, recognise
from cudaconvnet.net.inputs import DataSpec
from cudaconvnet.net.net import Net, State
from cudaconvnet.net.rates import spans_run
from cudaconvnet.net.reading import is_short
from cudaconvnet.net.states import as_tested, carried_over, without_optional_parts
from cudaconvnet.options import merging
from cudaconvnet.options.settings import Options
from cudaconvnet.runs import checkpoint
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.support.errors import ConvnetError, warn
from cudaconvnet.training import defaults
from cudaconvnet.training.ranking import carried_best

Say = Callable[[str], object]  # takes a line that the user should see
CfgFiles = Mapping[str, CfgFile]  # "definition" and, if there is one, "parameters"

_LEARNING_OPTIONS = ("dp_type", "data_path", "train_batch_range", "minibatch_size", "lr_steps", "color_noise")
_MIB = 1 << 20
_MOST_NAMES = 12
_HOST_COPIES_OF_STATE = 4  # a snapshot, one that waits for the disk, one being written, and its file's bytes


class Request(NamedTuple):
    """Settled options, with the files that they name: a checkpoint, or a new run's cfg pair."""

    options: Options
    resumed: Checkpoint | None = None
    cfg_files: CfgFiles | None = None
    donor: Checkpoint | None = None  # of a new run's weights, in place of a file that --init-from names


def resolve(asked: Options) -> Request:
    asked = with_save_file(
        replace(asked, layer_def=catalogue.definition_in(asked.layer_def, asked.layer_path))
    )
    if asked.load_file:
        resumed = checkpoint.load(asked.load_file)
        if not resumed.options.test_batch_range:  # it has never had data batches
            asked = defaults.from_data(asked)
        options = merging.for_resumed_run(asked, replace(resumed.options, dialect=resumed.net.dialect))
        return Request(settle(options, resumed), resumed)
    options = merging.for_new_run(defaults.from_data(asked))
    cfg_files = read_cfg_files(options)
    return Request(settle(options, None, cfg_files), None, cfg_files)


def with_save_file(asked: Options) -> Options:
    """A run that --save-file holds is resumed, so that the command which began it can be repeated."""
    folder = Path(asked.save_file_override)
    if not (asked.save_file_override and folder.exists()):
        return asked
    if not folder.is_dir():
        raise ConvnetError(f"--save-file names the run's folder, but {folder} is a file")
    holds_run = checkpoint.numbered_files(folder)
    return asked.with_given(init_from="", load_file=str(folder)) if holds_run else asked


def settle(options: Options, resumed: Checkpoint | None = None, cfg_files: CfgFiles | None = None) -> Options:
    """Fills in what depends on other options, on the checkpoint, on a new run's cfg files or on chance."""
    if resumed:
        options = replace(options, dialect=resumed.net.dialect)
    elif cfg_files and options.dialect is None:
        dialect = recognise(cfg_files["definition"], cfg_files.get("parameters"), options.dp_type)
        options = replace(options, dialect=dialect)
    if not resumed and "testing_freq" not in options.given and options.testing_freq == Options.testing_freq:
        options = replace(options, testing_freq=CONVENTIONS[options.dialect or 1].test_frequency)
    if options.seed is None:
        options = replace(options, seed=default_seed())
    if "precision" not in options.given and options.check_grads:
        options = replace(options, precision="fp32")
    elif "precision" not in options.given and options.test_only and resumed:
        options = replace(options, precision=resumed.trained_precision)
    if (options.keep_best or options.patience or options.clock) and not options.test_only:
        options = replace(options, test_one=False)  # only tests on the same cases can be ranked
    return options


def default_seed() -> int:
    if text := os.environ.get("CONVNET_RANDOM_SEED"):  # the fork read it with C's atoi
        digits = re.match(r"\s*[+-]?[0-9]{1,18}", text)
        return int(digits[0]) % (1 << 32) if digits else 0
    return int.from_bytes(os.urandom(4), "little") >> 1


def starting_point(
    options: Options,
    data: DataSpec,
    resumed: Checkpoint | None = None,
    cfg_files: CfgFiles | None = None,
    say: Say = lambda line: None,
    donor: Checkpoint | None = None,
    foresee: Callable[[Net], object] = lambda net: None,
) -> Checkpoint:
    """The run before its first batch: new, or the checkpoint with this command's changes.

    `foresee` gets a new net as soon as it is read, unless another run's weights may yet change it.
    """
    if resumed is None:
        cfg_files = cfg_files or read_cfg_files(options)
        net = build_net(options, data, cfg_files)
        if not (donor or options.init_from or options.conv_to_local or options.unshare_weights):
            foresee(net)
        start = _new_run(options, net, cfg_files)
    else:
        start = _resumed_run(options, data, resumed)
    with_rates = options.parameters_path or options.definition_path
    if options.train_batch_range and os.path.isfile(with_rates):
        start = replace(start, parameters_origin=os.path.realpath(with_rates))
    net, state = start.net, start.state
    if donor := checkpoint.load_trained(options.init_from) if options.init_from else donor:
        _check_range(net, donor)
        weights, copied, left = matching_weights(net, donor)
        if options.init_from:
            names = ", ".join(copied) if len(copied) <= _MOST_NAMES else f"{len(copied)} layers"
            say(f"Copied {names} from {donor.path}" + (f"; not {', '.join(left)}" if left else ""))
        state, start = without_optional_parts(state, weights) | weights, replace(start, origin=donor.origin)
    if options.conv_to_local:  # first, so that it also converts the layers that are about to be unshared
        net, state = surgery.conv_to_local(net, state, options.conv_to_local)
    if options.unshare_weights:
        net, state = surgery.unshare_weights(net, state, options.unshare_weights)
    net = freezing.decided(net, state, resumed.net if resumed else None)
    options = replace(start.options, dialect=net.dialect, logreg_name=logreg_name(net, options))
    start = replace(start, net=net, state=state, options=options)
    if resumed and resumed.path and _begins_stage(start, resumed):
        return replace(start, resumed_from=tuple(dict.fromkeys((*start.resumed_from, resumed.path.name))))
    return start


def _begins_stage(start: Checkpoint, resumed: Checkpoint) -> bool:
    """Whether the run now learns differently. A job that is only requeued does not."""
    names = [*_LEARNING_OPTIONS, *(["num_epochs"] if scheduled_layer(start.net) else [])]
    changed = any(getattr(start.options, name) != getattr(resumed.options, name) for name in names)
    return changed or start.net.to_json() != resumed.net.to_json()


def require_unedited_definition(start: Checkpoint) -> None:
    """Whoever edits the file and resumes expects the edit to count, even without repeating --layer-def."""
    path, stored = start.options.definition_path, start.cfg_files.get("definition")
    if stored and os.path.isfile(path):
        try:
            start.net.require_definition(
                CfgFile.read(path), start.options.overrides, stored, tunable=_holds_parameters(start)
            )
        except ConvnetError as error:
            advice = f"If {path} now serves another run, rename it, and -f goes on with the stored net"
            raise ConvnetError(f"{error}. {advice}") from error


def scheduled_layer(net: Net) -> str | None:
    """The first whose rates or images depend on the length of the run."""
    if grower := sampling.grower(net.layers):
        return grower.name
    scheduled = (layer for layer in net.weight_layers if any(map(spans_run, layer.own_rules().values())))
    return next((layer.name for layer in scheduled), None)


def read_cfg_files(options: Options) -> dict[str, CfgFile]:
    files = {"definition": _read_definition(options)}
    return files | ({"parameters": CfgFile.read(options.parameters_path)} if options.layer_params else {})


def _read_definition(options: Options) -> CfgFile:
    return CfgFile.read(options.layer_def if _is_shipped(options) else options.definition_path)


def _is_shipped(options: Options) -> bool:
    return options.layer_def in catalogue.names() and not os.path.isfile(options.definition_path)


def _holds_parameters(run: Checkpoint) -> bool:
    """Whether its definition is where its user would edit the rates."""
    definition = run.cfg_files.get("definition")
    return definition is not None and ("parameters" not in run.cfg_files or is_short(definition))


def build_net(options: Options, data: DataSpec, cfg_files: CfgFiles) -> Net:
    files, seed = (cfg_files["definition"], cfg_files.get("parameters")), options.seed or 0
    return Net.from_cfg(*files, data, overrides=options.overrides, seed=seed, dialect=options.dialect)


def _new_run(options: Options, net: Net, cfg_files: CfgFiles) -> Checkpoint:
    needed, free = _HOST_COPIES_OF_STATE * state_bytes(net), native.load().free_host_bytes()
    if needed > free:  # or the system would kill the process without a word
        raise ConvnetError(
            f"the net's weights, momentum and checkpoints need {needed // _MIB:,} MiB of main memory and "
            f"{free // _MIB:,} MiB are free, whatever the minibatch; `convnet check` shows the largest layers"
        )
    state = net.initial_state(options.seed or 0)
    return Checkpoint(net=net, state=state, options=options, cfg_files=cfg_files)


def _resumed_run(options: Options, data: DataSpec, resumed: Checkpoint) -> Checkpoint:
    stored, net = resumed.options, resumed.net
    cfg_files, parameters = dict(resumed.cfg_files), None
    edited = _edited_definition(options, resumed)
    path = options.parameters_path
    if path != stored.parameters_path or Path(path).is_file():
        cfg_files["parameters"] = parameters = CfgFile.read(path)
        if path == stored.parameters_path and not options.given & {"layer_params", "layer_path"}:
            _require_own_parameters(parameters, resumed)
    elif path:
        warn(f"the parameter file {path} is gone, so the checkpoint's values hold")
    earlier = resumed.cfg_files.get("parameters")
    known = bool(parameters and earlier and parameters.text == earlier.text)
    # Stored overrides of the definition are part of the net by now.
    again = net.parameter_overrides(stored.overrides)
    overrides = [text for text in options.overrides if text not in stored.overrides or text in again]
    net = net.with_parameters(parameters, overrides, known=known, definition=cfg_files.get("definition"))
    if edited:
        net = net.with_parameters_of(edited, cfg_files.get("parameters"), options.overrides)
        cfg_files["definition"] = edited
    net = net.with_data(data)
    _check_range(net, resumed)
    return replace(
        resumed,
        net=net,
        state=carried_over(resumed.state, resumed.net.rules, net.rules),
        options=options,
        cfg_files=cfg_files,
        best=carried_best(resumed, options),
    )


def _edited_definition(options: Options, run: Checkpoint) -> CfgFile | None:
    """If it now has other parameters for the same net."""
    stored, tunable = run.cfg_files.get("definition"), _holds_parameters(run)
    named = "layer_def" in options.given
    if not (named or (tunable and os.path.isfile(options.definition_path))):
        return None
    if _is_shipped(options) and stored and stored.name == options.layer_def:
        return None  # a later release's recipe is no edit of the user's
    try:
        found = _read_definition(options)
        run.net.require_definition(found, options.overrides, stored, tunable=tunable)
    except ConvnetError:
        if named:
            raise
        return None  # it matters only to a run that trains; see require_unedited_definition
    if not (tunable and stored) or found.text == stored.text:
        return None
    if not (named or run.options.layer_params or "layer_path" in options.given):
        _require_own_parameters(found, run, "--layer-def")
    return found


def _require_own_parameters(found: CfgFile, run: Checkpoint, flag: str = "--layer-params") -> None:
    """From another working folder, the stored relative path may name another project's file."""
    if run.path is None or os.path.realpath(found.name) == run.parameters_origin:
        return
    # A project that was moved or copied with its runs has its own file above them.
    places = [*(folder / found.name for folder in run.path.resolve().parents), Path(run.parameters_origin)]
    own = next(filter(os.path.isfile, places), None)
    if own and CfgFile.read(own).text != found.text:
        raise ConvnetError(
            f"the run's parameter file {found.name} may be {own} or, from this folder, "
            f"{os.path.abspath(found.name)}, and they differ; name the right one with {flag}"
        )


def _check_range(net: Net, source: Checkpoint) -> None:
    """An import from ONNX or PyTorch cannot know how pixels became its source's input."""
    ours, theirs = net.data.inputs.get(0), source.data.inputs.get(0)
    is_unknown = source.origin and theirs and not theirs.raw_pixels
    if is_unknown and ours and ours.raw_pixels and not any(layer.standardised for layer in net.data_layers):
        warn(
            f"the data has pixels from 0 to 255, and {source.path} takes what its source took; say how "
            "pixels become that in a new run, as in --set=data.mean=123.7,116.3,103.5 --set=data.deviation=58"
        )


def matching_weights(net: Net, donor: Checkpoint) -> tuple[State, list[str], list[str]]:
    """Of the layers whose every array has a twin of the same name and shape; then those, and the others.

    Momentum starts from rest.
    """
    shapes, donors = net.state_shapes(), {layer.name for layer in donor.net.weight_layers}
    tested, weights = as_tested(donor.state), State()
    copied, left = [], []
    for layer in net.weight_layers:
        ours = net.arrays_of(layer.name)
        theirs = donor.net.arrays_of(layer.name) if layer.name in donors else {}
        wanted = {use: shapes[key] for use, key in ours.items()}
        if wanted == {use: donor.state[key].shape for use, key in theirs.items()}:
            weights = {key: tested[theirs[use]] for use, key in ours.items()} | weights
            copied.append(layer.name)
        else:
            left.append(layer.name)
    if not copied:
        raise ConvnetError(f"--init-from: no layer of {donor.path} matches one of this net in name and shape")
    return weights, copied, left


def logreg_name(net: Net, options: Options) -> str:
    names = [cost.name for cost in net.classifiers]
    evident = len(names) == 1 or (names and net.conventions.every_classifier_averages)
    if options.multiview_test and not options.logreg_name and evident:
        return names[0]
    if (options.logreg_name or options.multiview_test) and options.logreg_name not in names:
        raise ConvnetError(
            f"--logreg-name must name a cost.logreg layer, not {options.logreg_name!r}; "
            f"the net has {', '.join(names) or 'none'}"
        )
    return options.logreg_name


def state_bytes(net: Net) -> int:
    return np.float32().itemsize * sum(map(math.prod, net.state_shapes().values()))
