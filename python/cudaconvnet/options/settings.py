"""Every option of a training run, declared once: parsing, --help, checkpoints and the docs derive from it."""

import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, get_args

from cudaconvnet.options import kinds
from cudaconvnet.support.errors import ConvnetError

DeviceName = Literal["auto", "cpu", "cuda"]
Precision = Literal["bf16", "fp16", "fp32"]
_CARDS = ("t4", "rtx3060", "rtx4090", "rtx5090", "a100")
GPU_PROFILES = (*_CARDS, *(f"{card}-exact" for card in _CARDS))
RUNS = "runs"  # the folder of those that are given no other


@dataclass(frozen=True)
class Flag:
    name: str  # the field of Options
    default: Any
    flag: str  # with its dashes
    kind: kinds.Kind
    help: str
    classic: bool = False  # the original had it, so it may be shortened and always takes a value
    version_2: bool = False  # cuda-convnet2 had it; it may be shortened where no classic flag fits
    required: bool = False  # for a new run, as the original has it
    fixed: bool = False  # a resumed run keeps the stored value
    once: bool = False  # holds for one command, and is not stored
    alias: str = ""  # what cuda-convnet2 calls it
    usual: str = ""  # what --help says of a required one that may be left out


def _new(flag: str, kind: kinds.Kind, default: Any, help: str, **traits: Any) -> Any:
    return field(default=default, metadata={"flag": flag, "kind": kind, "help": help, **traits})


_old, _second = partial(_new, classic=True), partial(_new, version_2=True)
_FILE, _FOLDER, _NAME = kinds.text("FILE"), kinds.text("FOLDER"), kinds.text("NAME")
_COUNT, _POSITIVE, _BOOLEAN = kinds.integer(0), kinds.integer(1), kinds.BOOLEAN
_TOLD = "from the data"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The fields carry the names that the original stores in its checkpoints."""

    load_file: str = _old(
        "-f", kinds.text("PATH"), "", "Checkpoint or run folder to resume", once=True, alias="--load-file"
    )
    data_path: str = _old("--data-path", _FOLDER, "", "Folder of data batches", required=True)
    save_path: str = _old("--save-path", _FOLDER, "", "Parent of the run folder", required=True, usual=RUNS)
    train_batch_range: tuple[int, ...] = _old(
        "--train-range",
        kinds.RANGE,
        (),
        "Batches to train on",
        required=True,
        usual="all but those to test on",
    )
    test_batch_range: tuple[int, ...] = _old(
        "--test-range", kinds.RANGE, (), "Batches to test on", required=True, usual=_TOLD
    )
    dp_type: str = _old("--data-provider", _NAME, "", "Data provider", required=True, usual=_TOLD)
    layer_def: str = _old(
        "--layer-def", _FILE, "", "Layer definition file, or a shipped net", required=True, fixed=True
    )
    layer_params: str = _old(
        "--layer-params", _FILE, "", "Layer parameter file, unless the definition has them"
    )
    num_epochs: float = _old("--epochs", kinds.EPOCHS, 50000, "Number of the last epoch")
    minibatch_size: int = _old("--mini", kinds.integer(1, 1 << 20), 128, "Minibatch size")
    testing_freq: int = _old("--test-freq", _POSITIVE, 50, "Data batches between tests and saves")
    test_one: bool = _old(
        "--test-one", _BOOLEAN, True, "Test on one batch at a time; the last test takes all"
    )
    test_only: bool = _old("--test-only", _BOOLEAN, False, "Test once and exit", once=True)
    max_filesize_mb: int = _old("--max-filesize", _COUNT, 0, "MiB to fill with older checkpoints")
    zip_save: bool = _old("--zip-save", _BOOLEAN, False, "Compress checkpoints")
    gpu: tuple[int, ...] = _old(
        "--gpu", kinds.INTEGERS, (-1,), "GPUs that share each minibatch; -1 takes the fastest"
    )
    num_gpus: int = _old("--num-gpus", _COUNT, 1, "Number of GPUs; without effect")
    crop_border: int = _old("--crop-border", _COUNT, 4, "Pixels cropped from each side", fixed=True)
    multiview_test: bool = _old("--multiview-test", _BOOLEAN, False, "Test on the average of several crops")
    logreg_name: str = _old("--logreg-name", _NAME, "", "Cost that multiview tests and rankings use")
    check_grads: bool = _old("--check-grads", _BOOLEAN, False, "Check the gradients and exit", once=True)
    conv_to_local: tuple[str, ...] = _old(
        "--conv-to-local", kinds.LAYERS, (), "Turn these conv layers into local ones", once=True
    )
    unshare_weights: tuple[str, ...] = _old(
        "--unshare-weights", kinds.LAYERS, (), "Give these layers their own weights", once=True
    )
    conserve_mem: bool = _old("--conserve-mem", _BOOLEAN, False, "Conserve memory; without effect")

    inner_size: int = _second("--inner-size", _COUNT, 0, "Side of the crops; 0 sets none", fixed=True)
    scalar_mean: float = _second("--scalar-mean", kinds.REAL, -1.0, "Number to subtract from every pixel")
    color_noise: float = _second("--color-noise", kinds.REAL, 0.0, "Strength of random colour shifts")
    layer_path: str = _second("--layer-path", _FOLDER, "", "Folder of both cfg files")
    save_file_override: str = _second(
        "--save-file", _FOLDER, "", "The run folder itself; resumed if it holds a run", once=True
    )
    force_save: bool = _second("--force-save", _BOOLEAN, False, "Save even if nothing is trained", once=True)
    test_out: str = _second("--test-out", _FOLDER, "", "Write multiview probabilities here", once=True)
    write_features: str = _second(
        "--write-features", _NAME, "", "Write this layer's outputs in a test", once=True
    )
    feature_path: str = _second("--feature-path", _FOLDER, "", "Folder to write them to", once=True)

    dialect: Literal[1, 2] | None = _new(
        "--dialect", kinds.DIALECT, None, "Version of cuda-convnet to follow; told from the cfg", fixed=True
    )
    device: Literal["auto", "cpu", "cuda"] = _new(
        "--device", kinds.choice("auto", "cpu", "cuda"), "auto", "Where to run"
    )
    precision: Literal["bf16", "fp16", "fp32"] | None = _new(
        "--precision", kinds.choice(*get_args(Precision)), None, "Arithmetic; the fastest that the GPU has"
    )
    as_gpu: str | None = _new(
        "--as-gpu", kinds.choice(*GPU_PROFILES), None, "Plan and compile as for that GPU", once=True
    )
    seed: int | None = _new("--seed", kinds.integer(0, 2**63 - 1), None, "Random seed; drawn if not given")
    lr_steps: tuple[tuple[int, float], ...] = _new(
        "--lr-steps", kinds.RATE_STEPS, (), "After each epoch, this fraction of the cfg's rates"
    )
    threads: int = _new("--threads", kinds.integer(0, 1024), 0, "CPU threads; 0 takes every core")
    kernels: Literal["plain", "mma", "hopper"] = _new(
        "--kernels", kinds.choice("plain", "mma", "hopper"), "hopper", "Newest kind of GPU kernel to use"
    )
    data_memory_mb: int | None = _new(
        "--data-memory", _COUNT, None, "MiB of data to keep in memory; half of what is free"
    )
    profile: bool = _new("--profile", _BOOLEAN, False, "Time each kernel and exit", once=True)
    debug: bool = _new("--debug", _BOOLEAN, False, "Check every launch, without CUDA graphs", once=True)
    overrides: tuple[str, ...] = _new("--set", kinds.OVERRIDES, (), "Override a cfg key; may be repeated")
    init_from: str = _new(
        "--init-from", kinds.text("PATH"), "", "Checkpoint whose matching layers to copy", once=True
    )
    keep_best: bool = _new("--keep-best", _BOOLEAN, False, "Rank every test, and use the best checkpoint")
    patience: int = _new("--patience", _COUNT, 0, "Stop after this many tests without a new best")
    clock: bool = _new("--clock", _BOOLEAN, False, "End with the test accuracy and the time it took to reach")
    tensorboard: bool = _new("--tensorboard", _BOOLEAN, False, "Write TensorBoard events too")

    extra: Mapping[str, Any] = field(default_factory=dict)  # options of forks and scripts, kept as they are
    given: frozenset[str] = field(default=frozenset(), compare=False)  # those that this very command states

    def with_given(self, **values: Any) -> "Options":
        return replace(self, **values, given=self.given.union(values))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Options":
        """Options that are missing or None take their defaults."""
        known = {}
        for name, value in stored.items():
            if name in FLAGS and value is not None:
                flag = FLAGS[name]
                try:
                    known[name] = flag.kind.restore(value)
                except (ValueError, TypeError, AttributeError, OverflowError):
                    found = " ".join(reprlib.repr(value).split())
                    raise ConvnetError(f"{flag.flag} must be {flag.kind.expected}, not {found}") from None
        for name in known.keys() & {"data_path", "save_path"}:
            if not os.path.exists(known[name]):  # the run may come from Windows
                known[name] = known[name].replace("\\", os.sep)
        return cls(**known, extra={name: value for name, value in stored.items() if name not in FLAGS})

    def stored(self) -> dict[str, Any]:
        return {**self.extra, **{name: getattr(self, name) for name, flag in FLAGS.items() if not flag.once}}

    @property
    def definition_path(self) -> str:
        return self.layer_def and os.path.join(self.layer_path, self.layer_def)

    @property
    def parameters_path(self) -> str:
        return self.layer_params and os.path.join(self.layer_path, self.layer_params)

    @property
    def trains(self) -> bool:
        return not (self.test_only or self.check_grads or self.profile)

    def tests_one_batch(self, final: bool) -> bool:
        """The figure that a command ends on covers the whole range, unless the command itself says not."""
        return self.test_one and ("test_one" in self.given or not (final or self.test_only))

    def rate_factor(self, epoch: int) -> float:
        return next((factor for after, factor in reversed(self.lr_steps) if epoch > after), 1.0)


FLAGS = {
    each.name: Flag(each.name, each.default, **each.metadata) for each in fields(Options) if each.metadata
}
