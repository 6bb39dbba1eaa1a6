"""What a command asks for, completed for a new run or laid over a stored run's options."""

import os
from dataclasses import replace
from typing import Any

from cudaconvnet.options.settings import FLAGS, RUNS, Options
from cudaconvnet.support.errors import ConvnetError, warn


def for_new_run(asked: Options) -> Options:
    _check(asked)
    waived: dict[str, Any] = {"save_path": RUNS}
    if asked.save_file_override or not asked.trains:
        waived["save_path"] = os.path.dirname(os.path.normpath(asked.save_file_override))
    if asked.check_grads:
        waived |= {"data_path": "", "train_batch_range": (0,), "test_batch_range": (0,)}
    known = asked.given.union(waived)
    missing = [flag for name, flag in FLAGS.items() if flag.required and name not in known]
    if "data_path" not in known:  # the data may then tell the others
        missing = [flag for flag in missing if not flag.usual]
    if missing:
        names = ", ".join(flag.flag for flag in missing)
        raise ConvnetError(f"a new run needs {names} (or -f to resume one); see --help")
    return _consistent(replace(asked, **{name: waived[name] for name in known - asked.given}))


def for_resumed_run(asked: Options, stored: Options) -> Options:
    _check(asked)
    if asked.init_from:  # it would replace the run's weights, and then its checkpoint
        raise ConvnetError("--init-from starts a new run and -f resumes an old one; give one of them")
    changes = {name: getattr(asked, name) for name in sorted(asked.given)}
    for name, value in changes.items():
        # A definition may have another name, for it is compared by the net that it describes.
        if FLAGS[name].fixed and name != "layer_def" and value != getattr(stored, name):
            raise ConvnetError(
                f"{FLAGS[name].flag} cannot change when a run is resumed; it is {getattr(stored, name)}"
            )
    if asked.overrides:
        changes["overrides"] = (*(o for o in stored.overrides if o not in asked.overrides), *asked.overrides)
    if changes.get("device", stored.device) != stored.device:
        changes.setdefault("precision", None)  # it was chosen for the other device
    if ":" in stored.dp_type and "dp_type" not in asked.given:
        raise ConvnetError(
            f"a checkpoint may not import code, so repeat --data-provider={stored.dp_type} if you trust it"
        )
    if not (stored.save_path or stored.train_batch_range):  # an import, or from Python
        changes.setdefault("save_path", RUNS)
    options = replace(stored, **changes, given=asked.given)
    if not options.test_batch_range or not (options.train_batch_range or options.test_only):
        raise ConvnetError(
            "the checkpoint names no data, so give --data-path, and --data-provider and both ranges unless "
            "the data tells them"
        )
    return _consistent(options)


def _check(asked: Options) -> None:
    for name in ("layer_def", "layer_params"):
        if name in asked.given and not getattr(asked, name):  # as an unset shell variable leaves it
            raise ConvnetError(f"{FLAGS[name].flag} is empty, and must name a cfg file")
    if asked.num_gpus > 1:
        warn("--num-gpus has no effect; a run uses one GPU unless --gpu lists several")


def _consistent(options: Options) -> Options:
    if options.write_features and not (options.test_only and options.feature_path):
        raise ConvnetError("--write-features needs --test-only=1 and --feature-path")
    if options.feature_path and not options.write_features:
        warn("--feature-path has no effect without --write-features")
    if options.test_out and not options.multiview_test:
        raise ConvnetError("--test-out needs --multiview-test=1")
    return options
