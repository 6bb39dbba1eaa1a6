"""Reads an ONNX model, and runs it in ONNX Runtime to check the result."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from cudaconvnet.importing import checking, onnx_names
from cudaconvnet.importing.graph import arithmetic, assembly, tensors
from cudaconvnet.importing.graph.nodes import Constant, Node, Place, Unsupported, at, here, require
from cudaconvnet.importing.graph.tensors import Index, Tensor
from cudaconvnet.importing.onnx_operators import OPERATORS, Call
from cudaconvnet.importing.origins import Binding, Origin
from cudaconvnet.net.inputs import InputSpec, Shape
from cudaconvnet.runs.typed_json import restore
from cudaconvnet.support.errors import ConvnetError

_VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}
_SLICES = {"Slice", "Split", "Gather", "GatherND"}
# What models work out their shapes with. None of these holds a graph, so none can loop.
_ON_CONSTANTS = (
    _VIEWS | _SLICES | {"Constant", "ConstantOfShape", "Identity", "Cast", "CastLike", "Concat", "Range"}
)
_ON_CONSTANTS |= {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Mod",
    "Neg",
    "Abs",
    "Pow",
    "Sqrt",
    "Reciprocal",
    "Ceil",
    "Floor",
    "Clip",
}
_ON_CONSTANTS |= {
    "Min",
    "Max",
    "ReduceProd",
    "Equal",
    "Less",
    "Greater",
    "Not",
    "And",
    "Or",
    "Where",
    "Pad",
    "Tile",
}
_BAD_METADATA = AttributeError, LookupError, RecursionError, TypeError, ValueError
_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE}


@dataclass(frozen=True, eq=False)
class _Unbatched:
    """A model for one case at a time may drop their axis between two rearrangements."""

    node: Node
    index: Index


Value = Tensor | Constant | _Unbatched


class OnnxFile:
    def __init__(
        self,
        path: Path,
        shape: Shape | None = None,
        mean: Sequence[float] = (),
        deviation: Sequence[float] = (),
    ) -> None:
        """`shape` is needed if the model leaves its input's open.

        With a `mean` or a `deviation`, the net takes pixels, and makes the model's input of them.
        """
        self._path, self._model = path, _load(path)
        graph = self._model.graph
        stored = {tensor.name for tensor in graph.initializer}
        inputs = [port for port in graph.input if port.name not in stored]
        for role, ports in ("input", inputs), ("output", graph.output):
            if len(ports) != 1:
                names = ", ".join(port.name for port in ports) or "none"
                raise ConvnetError(f"{path} must have one {role}, but has {len(ports)} ({names})")
        self._input, kind = inputs[0], inputs[0].type.tensor_type
        if kind.elem_type not in {*_FLOATS, onnx.TensorProto.UINT8}:
            raise ConvnetError(f"{path}: its input {self._input.name!r} is not a tensor of floats or bytes")
        cases, *extents = [each.dim_value for each in kind.shape.dim] or [0, 0, 0, 0]
        self._cases = cases if cases > 0 else 2
        self.is_channels_last = len(extents) == 3 and _turns_input(graph, self._input.name)
        self._is_flat = len(extents) == 1
        self._shape = self._input_shape(
            extents[2:] + extents[:2] if self.is_channels_last else extents, shape
        )
        self._opset = next(
            (each.version for each in self._model.opset_import if each.domain in ("", "ai.onnx")), 0
        )
        self._takes_pixels = kind.elem_type == onnx.TensorProto.UINT8 or self._input.doc_string.startswith(
            "pixels from 0 to 255"
        )
        self._takes_pixels |= bool(mean or deviation)
        if not {len(mean), len(deviation)} <= {0, 1, self._shape.channels}:
            raise ConvnetError(
                f"--mean and --deviation take one value, or one for each of {self._shape.channels} channels"
            )
        self._mean, self._deviation = (
            np.reshape(mean or 0, (-1, 1, 1)),
            np.reshape(deviation or 1, (-1, 1, 1)),
        )

    def _input_shape(self, extents: Sequence[int], given: Shape | None) -> Shape:
        if len(extents) not in (1, 3):
            raise ConvnetError(f"{self._path}: its input has {len(extents) + 1} axes, and must have 2 or 4")
        own = Shape(*[*extents, 1, 1][:3])
        text = "x".join(str(extent) if extent > 0 else "?" for extent in own)
        if given is None and min(own) < 1:
            raise ConvnetError(
                f"{self._path} takes inputs of {text}; say which with --input-shape, as in 3x224x224"
            )
        if given and any(0 < ours != theirs for ours, theirs in zip(own, given, strict=True)):
            raise ConvnetError(f"{self._path} takes inputs of {text}, which --input-shape cannot change")
        return given or own

    def _as_source_takes(self, cases: NDArray[Any]) -> NDArray[Any]:
        if self.is_channels_last:
            return np.moveaxis(cases, -3, -1)
        return cases[..., 0, 0] if self._is_flat else cases

    def conversion(self) -> assembly.Conversion:
        x = Tensor.of(assembly.data_node(self._shape))
        if self._mean.any() or (self._deviation != 1).any():
            with at(x.node.place):
                x = arithmetic.divide(arithmetic.add(x, Constant(self._mean), -1), Constant(self._deviation))
        values: dict[str, Value] = {self._input.name: Tensor(x.node, self._as_source_takes(x.index))}
        graph = self._model.graph
        uses = Counter(name for node in graph.node if node.op_type != "Identity" for name in node.input)
        for stored in graph.initializer:
            with at(Place("", f"the tensor {stored.name!r} of {self._path}")):
                values[stored.name] = _stored(stored.name, _array(stored), uses[stored.name] > 1)
        for number, (node, scope) in enumerate(zip(graph.node, onnx_names.scopes(graph), strict=True)):
            where = f"node {node.name!r}" if node.name else f"node {number}, which gives {list(node.output)}"
            where += f", in the module {scope}" if scope and not node.name.startswith("/") else ""
            with at(Place(scope, f"the operator {node.op_type} of {self._path} ({where})")):
                values.update(zip(node.output, self._outputs(node, values), strict=False))
        output = values.get(self._model.graph.output[0].name)
        if not isinstance(output, Tensor):
            raise ConvnetError(f"{self._path}: its output is no function of each case of its input")
        conversion = assembly.assemble(output, Origin(source=self._path.name))
        data = conversion.model.data
        spec = replace(data.inputs[0], channels_last=self.is_channels_last)
        spec = self._for_pictures(replace(spec, element="uint8")) if self._takes_pixels else spec
        data = replace(data, inputs=data.inputs | {0: spec}, label_names=self._label_names(data.classes))
        return conversion._replace(model=replace(conversion.model, data=data))

    def _metadata(self, key: str) -> Any:
        return json.loads({each.key: each.value for each in self._model.metadata_props}[key])

    def _for_pictures(self, spec: InputSpec) -> InputSpec:
        """As our own export says that they are prepared."""
        with suppress(*_BAD_METADATA):
            own = restore(InputSpec, self._metadata("picture") | {"shape": spec.shape})
            if not own.framing or 0.1 <= own.framing.share <= 1:
                return replace(spec, fit=own.fit, framing=own.framing, deep_range=own.deep_range)
        return spec

    def _label_names(self, classes: int | None) -> tuple[str, ...]:
        with suppress(*_BAD_METADATA):
            names = self._metadata("label_names")
            if isinstance(names, list) and len(names) == classes:
                return tuple(map(str, names))
        return ()

    def _outputs(self, node: onnx.NodeProto, values: dict[str, Value]) -> Sequence[Value]:
        require(node.domain in ("", "ai.onnx"), f"it belongs to the domain {node.domain!r}")
        missing = next((name for name in node.input if name and name not in values), None)
        require(missing is None, f"its input {missing!r} is no tensor that can be imported")
        try:
            return self._applied(node, [values.get(name) for name in node.input])
        except (
            ArithmeticError,
            AssertionError,
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise Unsupported(f"its inputs and attributes do not suit each other ({error})") from error

    def _applied(self, node: onnx.NodeProto, inputs: Sequence[Any]) -> Sequence[Value]:
        kind = node.op_type
        x: Any = inputs[0] if inputs else None
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if kind == "Shape":
            extents = x.values.shape if isinstance(x, Constant) else x.index.shape
            extents = (self._cases, *extents) if isinstance(x, Tensor) else extents
            return [Constant(np.array(extents[given.get("start") : given.get("end")], np.int64))]
        if kind in _VIEWS | _SLICES and not isinstance(x, Constant):
            return self._rearranged(node, x, inputs[1:])
        require(not any(isinstance(each, _Unbatched) for each in inputs), "its input has no axis of cases")
        if kind == "CastLike" and isinstance(x, Constant) and isinstance(inputs[1], Tensor):
            return [x.reshaped(x.values.astype(np.float32))]
        if not any(isinstance(each, Tensor) for each in inputs):
            require(kind in _ON_CONSTANTS, "no layer does that")
            return _of_constants(node, x, self._run(node, [each and each.values for each in inputs]))
        require(kind in OPERATORS, "no layer does that")
        if kind in {"Add", "Sub", "Mul", "Div"} and any(_is_input(each) for each in inputs):
            inputs = [replace(each, learnt=False) if isinstance(each, Constant) else each for each in inputs]
        attributes = {
            name: each.decode() if isinstance(each, bytes) else each for name, each in given.items()
        }
        return [OPERATORS[kind](Call(inputs, attributes, self._opset))]

    def _rearranged(
        self, node: onnx.NodeProto, x: Tensor | _Unbatched, others: Sequence[Any]
    ) -> Sequence[Value]:
        require(all(isinstance(each, Constant | None) for each in others), "it indexes by the input's values")

        def rearrange(index: Index) -> list[Index]:
            return self._run(node, [index, *(each and each.values for each in others)])

        if isinstance(x, Tensor):
            x = tensors.before_slicing(x) if node.op_type in _SLICES else x
            if self._cases > 1:
                return tensors.rearranged(x, self._cases, rearrange)
        results = rearrange(x.index[None] if isinstance(x, Tensor) else x.index)
        require(all(each.size for each in results), "its result is empty")
        return [
            Tensor(x.node, np.asarray(each[0]), False, here())
            if each.shape[:1] == (1,)
            else _Unbatched(x.node, each)
            for each in results
        ]

    def _run(self, node: onnx.NodeProto, inputs: Sequence[Any]) -> list[NDArray[Any]]:
        names = [name for name in dict.fromkeys(node.input) if name]
        ports = [
            [helper.make_empty_tensor_value_info(name) for name in each] for each in (names, node.output)
        ]
        graph = helper.make_graph([node], "node", ports[0], ports[1])
        feeds = {name: values for name, values in zip(node.input, inputs, strict=True) if name}
        return list(map(np.asarray, ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, feeds)))

    def check(self, conversion: assembly.Conversion) -> str:
        """Says how it went, unless they disagree."""
        try:
            import onnxruntime
        except ImportError:
            return "Not checked against the source, which takes the package onnxruntime"
        cases = checking.trial_cases(self._shape, self._cases, self._takes_pixels)
        given = (cases - self._mean) / self._deviation
        element = helper.tensor_dtype_to_np_dtype(self._input.type.tensor_type.elem_type)
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(
                self._model.SerializeToString(), settings, ["CPUExecutionProvider"]
            )
            (expected,) = session.run(
                None, {self._input.name: self._as_source_takes(given).astype(element, order="C")}
            )
        except Exception as error:  # its own have no common base
            return (
                f"Not checked against the source, which ONNX Runtime cannot run: {str(error).splitlines()[0]}"
            )
        difference = checking.require_agreement(conversion, cases, expected)
        return f"Checked against ONNX Runtime: the outputs differ by {difference:.0e} of the largest"


def _turns_input(graph: onnx.GraphProto, name: str) -> bool:
    """Whether the input's last axis becomes its channels, with at most arithmetic and padding before that."""
    same = {name}
    for node in graph.node:
        if same.isdisjoint(node.input):
            continue
        if any(each.name == "perm" and list(each.ints) == [0, 3, 1, 2] for each in node.attribute):
            return True
        if node.op_type in {"Add", "Sub", "Mul", "Div", "Cast", "Identity", "Pad", "Slice", "Gather", "Clip"}:
            same.update(node.output)
    return False


def _is_input(value: Value) -> bool:
    """Then the constants that it meets prepare it, and were never trained."""
    return isinstance(value, Tensor) and "data" in {
        value.node.type,
        *(n.type for n in value.node.inputs if value.node.type == "crop"),
    }


def _load(path: Path) -> onnx.ModelProto:
    """The package onnx reads a tensor's own file only if that is in the model's folder."""
    try:
        model = onnx.load(path, format="protobuf")
        if not model.graph.node:
            raise DecodeError
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except DecodeError as error:
        raise ConvnetError(f"{path} is not an ONNX model, or it is damaged") from error
    except (OSError, RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ConvnetError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _array(tensor: onnx.TensorProto) -> NDArray[Any]:
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise Unsupported(f"it is damaged ({error})") from error


def _stored(name: str, values: NDArray[Any], is_shared: bool = False) -> Constant:
    """One number is a part of a formula, unless its name says otherwise, and more are weights.

    An exporter stores equal tensors once, so the name of a shared one may be another module's.
    """
    is_named = onnx_names.is_parameter(name)
    learnt = values.dtype.kind == "f" and (is_named or values.size > 1)
    return Constant(values, Binding(name if is_named and not is_shared else "", values.shape), learnt)


def _of_constants(node: onnx.NodeProto, first: Any, results: Sequence[NDArray[Any]]) -> list[Constant]:
    """Weights stay weights under another name or shape."""
    kind, result = node.op_type, results[0]
    if kind in {"Identity", "Constant"}:
        return [_stored(node.output[0], result)]
    if kind == "Transpose" and result.ndim == 2 and np.array_equal(first.values.T, result):
        return [first.transposed()]
    if kind in _VIEWS | {"Cast"} and np.array_equal(first.values.ravel(), result.ravel()):
        return [first.reshaped(result)]
    return [Constant(values) for values in results]
