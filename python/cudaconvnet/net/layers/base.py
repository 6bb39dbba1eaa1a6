"""What every layer type declares: its keys, its checks, its shape rule and the ops that it lowers to."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, cast

from cudaconvnet.net.dialects import Dialect
from cudaconvnet.net.inputs import Shape
from cudaconvnet.net.layers.keys import (
    FLOAT,
    INT,
    INT_LIMIT,
    File,
    Key,
    KeyFault,
    Kind,
    key,
    listed,
    parameter,
    parse_int,
    suggestion,
)
from cudaconvnet.net.layers.ops import Ops

if TYPE_CHECKING:  # it only informs the type checker, and Python 3.10 lacks it
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


# The engine takes a fixed linear map as one dense matrix per axis.
MAX_REMAPPED_EXTENT = 8192

LAYER_TYPES: dict[str, type["Layer"]] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _Declaration:
    """Makes each subclass a frozen dataclass, and registers one that has a name, its `type=`.

    Its `title` is what start-up lines call it.
    """

    type: ClassVar[str]
    title: ClassVar[str]

    def __init_subclass__(cls, name: str = "", title: str = "") -> None:
        # Writing the three methods below for each subclass would slow the start of every command.
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
        if name:
            cls.type, cls.title = name, title
            LAYER_TYPES[name] = cast("type[Layer]", cls)

    def _compared(self) -> tuple[object, ...]:
        return tuple(getattr(self, each.name) for each in fields(cast("Layer", self)) if each.compare)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    def __repr__(self) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(cast("Layer", self)))
        return f"{type(self).__name__}({', '.join(shown)})"


def require(condition: object, key_name: str, problem: str) -> None:
    if not condition:
        raise KeyFault(key_name, problem)


def named_above(above: Mapping[str, "Layer"], name: str, key_name: str, role: str = "") -> "Layer":
    if name not in above:
        hint = suggestion(name, above)
        raise KeyFault(key_name, f"its {role or key_name} {name!r} must be defined above it{hint}")
    return above[name]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def is_image(shape: Shape) -> bool:
    return shape.height * shape.width > 1


def describe(shape: Shape, image: bool = False) -> str:
    if image or is_image(shape):
        return f"{shape.height}x{shape.width} {shape.channels}-channel output"
    return f"{shape.size} outputs"


def as_image(source: Shape, channels: int | None, producer: str) -> Shape:
    """How a layer sees its input: in the producer's shape, or else as a square image of `channels`."""
    if channels is None or channels == source.channels:
        return source
    side = math.isqrt(source.size // channels)
    known = f"; it has {source.channels} channels" if is_image(source) else ""
    require(
        channels * side * side == source.size,
        "channels",
        f"the {source.size} outputs of {producer!r} are not a square image of {channels} channels{known}",
    )
    return Shape(channels, side, side)


def _parse_settings(text: str) -> tuple[tuple[str, str], ...]:
    return tuple((name, str(value)) for name, value in json.loads(text).items())


class Layer(_Declaration):
    """A layer that exists has passed its own checks. One in a Net has passed `check_among` too."""

    input_counts: ClassVar[tuple[int, float]] = (1, 1)  # least and most
    reads_images: ClassVar[bool] = False  # so it needs `channels` after a layer that has no image shape
    # The original let some layers write over their input and be written over, which its checkpoints record.
    can_overwrite: ClassVar[bool] = False

    name: str
    inputs: tuple[str, ...]
    sources: tuple[Shape, ...]  # the shapes of the inputs, or of a data layer's matrix
    dialect: Dialect = 1  # in which its keys are written
    foreign: Mapping[str, Any] = field(default_factory=dict, compare=False)  # keys of another fork
    dropout: float = parameter(
        "dropout",
        FLOAT,
        "Probability of zeroing each output in training, before any `neuron`. "
        "Testing multiplies by 1 - `dropout`.",
        default=0.0,
        at_most=1,
        only_in=1,
    )
    gpus: tuple[int, ...] = key(
        "gpu",
        listed("ints", parse_int),
        "The GPUs of its [replicas](convnet2.md#gpu-lists); its first input's if left out.",
        default=(),
        only_in=2,
        advisory=True,
    )
    defined_parameters: tuple[tuple[str, str], ...] | None = key(
        "definedParameters",
        Kind("keys", _parse_settings, lambda pairs: json.dumps(dict(pairs)), free_text=True),
        "Those that the definition file gave, which hold wherever a parameter file leaves them out.",
        file=File.STORED,
        default=None,
    )

    def __post_init__(self) -> None:
        require(len(set(self.gpus)) == len(self.gpus), "gpu", "a gpu list names each GPU once")
        self.check()
        require(
            self.shape.size <= INT_LIMIT, "", f"{self.shape.size} outputs exceed the limit of {INT_LIMIT}"
        )

    def check(self) -> None:
        """Raises KeyFault for keys that do not suit each other or the inputs."""

    def check_among(self, above: Mapping[str, "Layer"], classes: int | None) -> None:
        """The same for the layers above it, by name, and for the data's number of classes."""

    def require_one_size(self) -> None:
        sizes = ", ".join(f"{name!r} has {s.size}" for name, s in zip(self.inputs, self.sources, strict=True))
        require(len({s.size for s in self.sources}) == 1, "inputs", f"the inputs differ in size: {sizes}")

    @cached_property
    def shape(self) -> Shape:
        return self.output_shape()

    def output_shape(self) -> Shape:
        return self.sources[0]

    def input_images(self) -> tuple[Shape, ...]:
        """The shape in which it needs each input, or nothing if any shape of the right size will do."""
        return ()

    def lower(self, ops: Ops, inputs: Sequence[int]) -> int:
        """Adds its ops, dropout aside, and returns the last. The inputs are already as `input_images`."""
        raise NotImplementedError

    def flops(self) -> int:
        """Arithmetic of one case's forward pass, roughly; a multiply-add counts as two."""
        return sum(source.size for source in self.sources)

    def parameter_count(self) -> int:
        """Of its weights and biases. A shared matrix counts for its owner."""
        return 0

    def shape_text(self) -> str:
        return "x".join(map(str, self.shape)) if is_image(self.shape) else str(self.shape.size)

    def overwrites_input(self) -> bool:
        return self.can_overwrite

    def yields_output(self) -> bool:
        return self.can_overwrite

    def startup_line(self) -> str:
        output = describe(self.shape, image=True) if self.reads_images else f"{self.shape.size} outputs"
        return f"Initialized {self.title} layer '{self.name}', producing {output}"

    def settings(self, *files: File) -> dict[str, str]:
        """Its keys in those files, as the text that would give the same values."""
        keys = keys_of(type(self), self.dialect).items()
        values = ((spec, getattr(self, attribute)) for attribute, spec in keys if spec.file in files)
        return {
            spec.name: spec.show(value)
            for spec, value in values
            if value is not None and spec.is_read_in(self.dialect)
        }


def keys_of(cls: type[Layer], dialect: Dialect = 1) -> dict[str, Key]:
    """By the name of the field. Those that the dialect ignores are among them."""
    return {f.name: f.metadata["key"].in_dialect(dialect) for f in fields(cls) if "key" in f.metadata}


CHANNELS_DOC = "Channels of the input. May be left out if the input has an image shape."
OTHER_IMAGE_DOC = "Channels of the input, if it is to be seen as another image."


class ImageLayer(Layer):
    """A layer with one input, which it sees as an image."""

    reads_images: ClassVar[bool] = True

    channels: int | None = key("channels", INT, CHANNELS_DOC, default=None, at_least=1)

    @cached_property
    def image(self) -> Shape:
        return as_image(self.sources[0], self.channels, self.inputs[0])

    def input_images(self) -> tuple[Shape, ...]:
        return (self.image,)

    def output_shape(self) -> Shape:
        return self.image


class RemappingLayer(ImageLayer):
    """One that lowers to `Ops.remap`."""

    def check(self) -> None:
        require_remappable(self.image, self.shape)


def require_remappable(*shapes: Shape) -> None:
    extent = max(map(max, shapes))
    problem = f"it takes at most {MAX_REMAPPED_EXTENT} channels, rows and columns, but would have {extent}"
    require(extent <= MAX_REMAPPED_EXTENT, "", problem)
