"""A net's structure and hyperparameters: typed layers, with no weights and no engine."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net import reading, replicas, sampling
from cudaconvnet.net.building import at_early_size, build_layers, check_idle_parts
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.dialects import CONVENTIONS, Conventions, Dialect, recognise
from cudaconvnet.net.drafts import Draft, drafts_of
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.net.layers import (
    BinaryCost,
    Cost,
    Data,
    Layer,
    LogisticCost,
    Matrix,
    Neuron,
    Softmax,
    WeightLayer,
)
from cudaconvnet.net.layers.base import ceil_div, describe, is_image
from cudaconvnet.net.layers.functions import calling_user_functions
from cudaconvnet.net.layers.keys import File, faults_of, suggestion
from cudaconvnet.net.layers.learning import Rule
from cudaconvnet.net.layers.optimisers import Part
from cudaconvnet.net.overrides import Override
from cudaconvnet.net.states import OPTIONAL, part_key, parts_of
from cudaconvnet.support.errors import ConvnetError

JSON_VERSION = 1

# Weights, biases and their increments, in the original's shapes, and the running averages of batch norms.
# A shared matrix is there once.
State = dict[str, NDArray[np.float32]]

_MOST_LISTED = 50  # layers, in a message


def increment_key(key: str) -> str:
    """Where a state holds the momentum of these weights or biases."""
    return part_key(key, "increments")


def function_folders(definition: CfgFile) -> tuple[str, ...]:
    """Where the modules of its init functions may be."""
    return str(Path(definition.name).absolute().parent), str(Path.cwd())


@dataclass(frozen=True, eq=False)
class Net:
    layers: tuple[Layer, ...]  # the classic list: file order, with each `neuron=` a layer of its own
    data: DataSpec
    folders: tuple[str, ...] = ()  # where the modules of init functions may be

    @classmethod
    def from_cfg(
        cls,
        definition: CfgFile,
        parameters: CfgFile | None,
        data: DataSpec,
        *,
        overrides: Sequence[str] = (),
        seed: int = 0,
        dialect: Dialect | None = None,
    ) -> "Net":
        """Overrides read "conv1.epsW=0.01". The seed picks the channels of randSparse layers.

        Without a parameter file, the definition holds both halves.
        """
        drafts = reading.read_pair(
            definition, parameters, overrides, dialect or recognise(definition, parameters)
        )
        folders = function_folders(definition)
        with calling_user_functions(folders, seed):
            layers = build_layers(drafts, data, seed)
        check_idle_parts(drafts, layers)
        return cls(layers, data, folders)

    @property
    def dialect(self) -> Dialect:
        """The format of its files. For what follows from that, see `conventions`."""
        return self.layers[0].dialect if self.layers else 1

    @property
    def conventions(self) -> Conventions:
        return CONVENTIONS[self.dialect]

    def with_parameters(
        self,
        parameters: CfgFile | None,
        overrides: Sequence[str] = (),
        *,
        known: bool = False,
        definition: CfgFile | None = None,
    ) -> "Net":
        """A `known` file is the one that the net was trained with, so its stray keys only draw a warning.

        The `definition` that the net was made from decides which layers need a section of their own.
        """
        drafts = drafts_of(self.layers)
        reading.change_parameters(drafts, parameters, overrides, known, reading.is_short(definition))
        return replace(self, layers=self.from_drafts(drafts, self._shapes()).layers)

    def with_parameters_of(
        self, definition: CfgFile, parameters: CfgFile | None, overrides: Sequence[str]
    ) -> "Net":
        """For an edited definition that holds parameters, and has passed `require_definition`."""
        drafts = drafts_of(self.layers)
        reading.redefine_parameters(drafts, definition, parameters, overrides)
        return replace(self, layers=self.from_drafts(drafts, self._shapes()).layers)

    def parameter_overrides(self, overrides: Iterable[str]) -> list[str]:
        """Those that set a parameter. A run's overrides of the definition are part of its net."""
        drafts = drafts_of(self.layers)
        return [text for text in overrides if Override.parse(text).apply(drafts, File.PARAMETERS)]

    def require_definition(
        self, given: CfgFile, overrides: Sequence[str], stored: CfgFile | None, *, tunable: bool = False
    ) -> None:
        """Refuses a file that means another net. `stored` is the one that the run started with, if known.

        A `tunable` file may differ in its parameters.
        """
        reading.require_definition(drafts_of(self.layers), given, overrides, stored, tunable)

    def with_overrides(self, overrides: Sequence[str]) -> "Net":
        return self.with_parameters(None, overrides)

    def with_data(self, data: DataSpec) -> "Net":
        """The same layers, fed by other data of the same sizes."""
        for layer in self.data_layers:
            start = f"layer {layer.name!r} was built for {describe(layer.matrix)}, but the data"
            if layer.index not in data.inputs:
                raise ConvnetError(f"{start} has no matrix {layer.index}")
            shape = data.inputs[layer.index].shape
            both_images = is_image(shape) and is_image(layer.matrix)
            if shape.size != layer.matrix.size or (both_images and shape != layer.matrix):
                raise ConvnetError(f"{start} gives {describe(shape)}")
        for cost in self.classifiers:
            with faults_of(f"layer {cost.name!r}"):
                cost.check_among(self._by_name, data.classes)
        return replace(self, data=data)

    def _shapes(self) -> dict[int, Shape]:
        return {layer.index: layer.matrix for layer in self.data_layers}

    def to_json(self) -> dict[str, Any]:
        """All of it but `data`, of which only the shapes are kept. Values are the text of cfg keys."""
        return {
            "version": JSON_VERSION,
            "dialect": self.dialect,
            "shapes": {str(index): list(shape) for index, shape in self._shapes().items()},
            "layers": [
                {
                    "name": layer.name,
                    "type": layer.type,
                    "inputs": list(layer.inputs),
                    "keys": layer.settings(*File),
                    "foreign": {key: value for key, value in layer.foreign.items() if _is_plain(value)},
                }
                for layer in self.layers
            ],
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], data: DataSpec | None = None) -> "Net":
        """Runs no init function."""
        try:
            if stored["version"] > JSON_VERSION:
                raise ConvnetError("the checkpoint's net was written by a later release; upgrade cudaconvnet")
            dialect: Dialect = 2 if stored.get("dialect") == 2 else 1
            drafts = []
            for layer in stored["layers"]:
                drafts.append(
                    Draft.stored(str(layer["name"]), layer["type"], layer["inputs"], layer["keys"], dialect)
                )
                drafts[-1].foreign = dict(layer["foreign"])
            net = cls.from_drafts(drafts, {int(i): Shape(*map(int, s)) for i, s in stored["shapes"].items()})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ConvnetError(f"the checkpoint's net is damaged: {type(error).__name__}: {error}") from error
        return net.with_data(data) if data else net

    @classmethod
    def from_drafts(cls, drafts: Sequence[Draft], shapes: Mapping[int, Shape]) -> "Net":
        """For a stored net, whose data is known only by its shapes."""
        if any(min(shape) < 1 for shape in shapes.values()):
            raise ConvnetError("the checkpoint's net is damaged: a data layer has no outputs")
        data = DataSpec(inputs={index: InputSpec(shape=shape) for index, shape in shapes.items()})
        return cls(build_layers(drafts, data), data)

    def settings(self) -> dict[str, dict[str, str]]:
        """Every cfg key of every layer, defaults included."""
        return {
            layer.name: {"type": layer.type}
            | ({"inputs": ",".join(layer.inputs)} if layer.inputs else {})
            | layer.settings(File.DEFINITION, File.PARAMETERS)
            for layer in self.layers
        }

    def startup_lines(self) -> list[str]:
        ordered = sorted(self.layers, key=lambda layer: isinstance(layer, Neuron) and layer.detached)
        gpus = replicas.gpu_lists(self.layers) if self.conventions.detailed_console else {}
        return [
            replicas.with_gpus(layer.startup_line(), layer, gpus.get(layer.name, ())) for layer in ordered
        ]

    def placement_notes(self) -> list[str]:
        """What becomes of `gpu` lists that name several GPUs."""
        return replicas.notes(self.layers)

    @cached_property
    def _by_name(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.layers}

    @cached_property
    def _consumers(self) -> dict[str, list[Layer]]:
        consumers: dict[str, list[Layer]] = {name: [] for name in self._by_name}
        for layer in self.layers:
            for name in layer.inputs:
                consumers[name].append(layer)
        return consumers

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def __getitem__(self, name: str) -> Layer:
        if name not in self._by_name:
            is_short = len(self._by_name) <= _MOST_LISTED
            known = f"; it has {', '.join(self._by_name)}" if is_short else "; `convnet check` lists them"
            hint = suggestion(name, self._by_name) or known
            raise ConvnetError(f"the net has no layer {name!r}{hint}")
        return self._by_name[name]

    @property
    def data_layers(self) -> list[Data]:
        return [layer for layer in self.layers if isinstance(layer, Data)]

    def layers_below(self, names: Iterable[str]) -> list[Layer]:
        """These layers and all that they depend on, in order."""
        wanted = {self[name].name for name in names}
        for layer in reversed(self.layers):
            if layer.name in wanted:
                wanted.update(layer.inputs)
        return [layer for layer in self.layers if layer.name in wanted]

    def data_layers_of(self, names: Iterable[str]) -> list[Data]:
        return [layer for layer in self.layers_below(names) if isinstance(layer, Data)]

    @property
    def shuffles(self) -> bool:
        """Whether the cfg asks for it; `data.shuffle` says whether the provider does."""
        return any(layer.shuffle or layer.balance or layer.skipped for layer in self.data_layers)

    @cached_property
    def early_nets(self) -> list["Net"]:
        """This net at each size that its images have before they are fully grown."""
        if not (grower := sampling.grower(self.layers)):
            return []
        drafts = (at_early_size(drafts_of(self.layers), grower, size) for size in grower.early_sizes)
        return [replace(self, layers=self.from_drafts(each, self._shapes()).layers) for each in drafts]

    def input_shape(self, layer: Data) -> Shape:
        """In which the engine reads the layer's matrix."""
        spec = self.data.inputs[layer.index]
        if is_image(spec.shape) or spec.stored is not None or spec.random_mirror:
            return spec.shape
        # The provider knows only a size, so the matrix can be read as what its consumers take it for.
        wanted = self.images_of(layer.name) if layer.shape == layer.matrix else set()
        return wanted.pop() if len(wanted) == 1 else layer.matrix

    @property
    def costs(self) -> list[Cost]:
        return [layer for layer in self.layers if isinstance(layer, Cost)]

    @property
    def classifiers(self) -> list[LogisticCost]:
        return [layer for layer in self.layers if isinstance(layer, LogisticCost)]

    def reported(self, values: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
        """Each cost's values with its children's added, and without the children."""
        totals: dict[str, list[float]] = {}
        for cost in self.costs:
            totals[cost.name] = list(values[cost.name])
            if cost.children:
                family = zip(totals[cost.name], *(totals[child] for child in cost.children), strict=False)
                totals[cost.name] = list(map(math.fsum, family))[: cost.additive_values()]
        children = {child for cost in self.costs for child in cost.children}
        return {name: sums for name, sums in totals.items() if name not in children}

    @property
    def weight_layers(self) -> list[WeightLayer]:
        return [layer for layer in self.layers if isinstance(layer, WeightLayer)]

    def weight_layer(self, name: str) -> WeightLayer:
        layer = self[name]
        if not isinstance(layer, WeightLayer):
            raise ConvnetError(f"layer {name!r} is a {layer.type} layer, which has no weights")
        return layer

    def output_layer(self) -> str:
        """The layer that gives the class probabilities."""
        names = [cost.inputs[1] for cost in self.classifiers]
        names += [layer.name for layer in reversed(self.layers) if isinstance(layer, Softmax)]
        names += [cost.inputs[1] for cost in self.costs if isinstance(cost, BinaryCost)]
        if not names:
            raise ConvnetError("the net has no softmax layer, so it gives no class probabilities")
        return names[0]

    def images_of(self, name: str) -> set[Shape]:
        """The image shapes in which this layer's consumers read it."""
        return {
            image
            for consumer in self._consumers[name]
            for source, image in zip(consumer.inputs, consumer.input_images(), strict=False)
            if source == name
        }

    def private_inputs(self, layer: Layer) -> list[int]:
        """The positions of the inputs that have this layer's size and no other use."""
        return [
            index
            for index, name in enumerate(layer.inputs)
            if self[name].shape.size == layer.shape.size and len(self._consumers[name]) == 1
        ]

    def overwritten_input(self, layer: Layer) -> int | None:
        """The input whose buffer the original reused for this layer's output."""
        candidates = self.private_inputs(layer) if layer.overwrites_input() else []
        return max((index for index in candidates if self[layer.inputs[index]].yields_output()), default=None)

    def feature_layer(self, name: str) -> str:
        """Whose values are this layer's features: those of its own `neuron=`, if it has one.

        A use of a block stands for its last layer.
        """
        if name not in self:
            name = next((each for each in reversed(self._by_name) if each.startswith(f"{name}.")), name)
        users = self._consumers[self[name].name]
        return next((user.name for user in users if isinstance(user, Neuron) and user.detached), name)

    def owner(self, matrix: Matrix) -> Matrix:
        while source := self.weight_layer(matrix.layer).source_of(matrix.input):
            matrix = source
        return matrix

    def weight_keys(self, name: str) -> list[str]:
        """For each input of a layer, where a state holds its matrix, be it its own or borrowed."""
        return [self.owner(Matrix(name, index)).key for index in self.weight_layer(name).matrices]

    def arrays_of(self, name: str) -> dict[str, str]:
        """Where a state holds each array that a layer uses, by the key that it would have unshared."""
        layer = self.weight_layer(name)
        arrays = {Matrix(name, index).key: key for index, key in enumerate(self.weight_keys(name))}
        return arrays | {key: key for key in (*layer.own_shapes(), *layer.first_statistics())}

    def learnt_shapes(self) -> dict[str, tuple[int, int]]:
        """Of the weights and biases in a state, in layer order."""
        return {key: shape for layer in self.weight_layers for key, shape in layer.own_shapes().items()}

    def statistic_shapes(self) -> dict[str, tuple[int, int]]:
        """Of the batch norms' running averages, which have no increments."""
        return {key: layer.bias_shape() for layer in self.weight_layers for key in layer.first_statistics()}

    @cached_property
    def rules(self) -> dict[str, Rule]:
        """For the keys of `learnt_shapes`. A shared matrix follows its owner's."""
        passes = replicas.passes(self.layers)  # which is what updatePeriod counts
        return {
            key: rule._replace(period=ceil_div(rule.period, passes))
            for layer in self.weight_layers
            for key, rule in layer.own_rules().items()
        }

    @cached_property
    def state_parts(self) -> dict[str, tuple[str, Part]]:
        """For each array of a state: the weights, biases or statistics that it belongs to, and as what."""
        places = [(key, part) for key, rule in self.rules.items() for part in parts_of(rule)]
        places += [(key, "weights") for key in self.statistic_shapes()]
        return {part_key(*place): place for place in places}

    def state_shapes(self) -> dict[str, tuple[int, int]]:
        shapes = self.learnt_shapes() | self.statistic_shapes()
        return {name: shapes[key] for name, (key, _) in self.state_parts.items()}

    def check_state(self, state: Mapping[str, NDArray[Any]], *, partial: bool = False) -> None:
        shapes = self.state_shapes()
        for key, values in state.items():
            if key not in shapes:
                raise ConvnetError(f"the net has no array {key!r}{suggestion(key, shapes)}")
            if values.shape != shapes[key]:
                raise ConvnetError(f"{key} must have shape {shapes[key]}, but has {values.shape}")
        for name, (_, part) in self.state_parts.items():
            if not (partial or name in state or part in OPTIONAL):
                raise ConvnetError(f"the net's weights are incomplete: {name} is missing")

    def initial_state(self, seed: int) -> State:
        state: State = {}
        with calling_user_functions(self.folders, seed):
            for position, layer in enumerate(self.weight_layers):
                with faults_of(f"layer {layer.name!r}"):
                    state |= layer.first_values([seed, position])
        state |= {increment_key(key): np.zeros(values.shape, np.float32) for key, values in state.items()}
        for layer in self.weight_layers:
            state |= layer.first_statistics()
        return state


def _is_plain(value: object, depth: int = 0) -> bool:
    """Whether JSON can hold it. The depth is bounded because old pickles may be circular."""
    if isinstance(value, list | tuple):
        return depth < 4 and all(_is_plain(item, depth + 1) for item in value)
    if isinstance(value, dict):
        return depth < 4 and all(isinstance(k, str) and _is_plain(v, depth + 1) for k, v in value.items())
    return (
        value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    )
