"""Reads a PyTorch module by running it, and watching the functions that it calls.

Unlike symbolic tracing, that follows any Python in `forward`, and sees dropout although it does nothing.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cudaconvnet.importing import checking, torch_masks, torch_training
from cudaconvnet.importing.graph import assembly, operators, tensors
from cudaconvnet.importing.graph.nodes import Constant, Place, Unsupported, at, require
from cudaconvnet.importing.graph.tensors import Index, Tensor
from cudaconvnet.importing.imported import Imported
from cudaconvnet.importing.origins import COUNTER, Binding, Origin
from cudaconvnet.importing.torch_functions import COPIES, FUNCTIONS, SLICES, VIEWS
from cudaconvnet.importing.torch_masks import Mask
from cudaconvnet.net.inputs import Shape
from cudaconvnet.support.errors import ConvnetError, warn

_CASES = 2  # with one, an axis of cases could not be told from any other of length 1
_READS_VALUES = {
    "item",
    "tolist",
    "numpy",
    "array",
    "bool",
    "int",
    "float",
    "index",
    "setitem",
    "equal",
    "allclose",
}

_CASTS = {"float", "int", "bool"}
_DRAWS = ("rand", "normal", "bernoulli", "uniform", "multinomial", "poisson", "exponential", "dropout")

Value = Tensor | Constant | Mask | Unsupported


def read(module: Any, shape: Shape) -> Imported:
    """The result has been checked against the module, which is left as it was."""
    module = unwrapped(module)
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise ConvnetError("TorchScript hides what a module does; give the module as it was before scripting")
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        twin, cases = _twin(module), checking.trial_cases(shape, _CASES)
        try:
            expected = _only_tensor(twin(torch.from_numpy(cases.copy()))).numpy()
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise ConvnetError(f"the module fails on an input of shape {cases.shape}: {error}") from error
        changing, idle, lost = torch_training.differences(twin, torch.from_numpy(cases))

        def traced(in_training: Collection[str]) -> tuple[Imported, int]:
            tracer = _Tracer(copy.deepcopy(twin), in_training, idle)
            conversion = tracer.conversion(shape)
            checking.require_agreement(conversion, cases, expected)
            return conversion.model, tracer.outputs

        # Training's way is taken wherever layers can follow it, and in a test still give the same output.
        (model, outputs), followed = traced(()), list[str]()
        for paths in changing:
            try:
                model, outputs = traced([*followed, *paths])
                followed += paths
            except (ConvnetError, RuntimeError):
                lost.append(f"what {torch_training.described(twin, paths)} does only then")
    if outputs > 1:
        heads = ", ".join(torch_training.unused_parts(twin, model.origin.unused))
        lost.append("all outputs but the first" + (f", and so {heads}" if heads else ""))
    if lost:
        warn(f"the net tests as the module does, but its training leaves out {'; '.join(lost)}")
    return model


def unwrapped(module: Any) -> Any:
    """Without what DataParallel and torch.compile put around it."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def _twin(module: Any) -> Any:
    try:
        return copy.deepcopy(module).to("cpu", torch.float32).eval()
    except (NotImplementedError, RuntimeError, TypeError) as error:
        raise ConvnetError(f"the module cannot be copied to the CPU: {error}") from error


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def _only_tensor(output: Any) -> Any:
    found = list(_tensors_in(output))
    if len(found) != 1:
        raise ConvnetError(
            f"the module returns {len(found)} tensors; wrap it in one that returns the one you want"
        )
    return found[0]


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, convert) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, convert) for item in value)
    return convert(value) if isinstance(value, torch.Tensor) else value


class _Tracer(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, module: Any, in_training: Collection[str], idle: Collection[str]) -> None:
        """Both name modules: those that are to run as in training, and those whose dropout is never on."""
        super().__init__()
        self._module, self._idle, self.outputs = module, idle, 0
        for path in in_training:
            module.get_submodule(path).training = True
        self._paths = {each: path for path, each in module.named_modules()}
        self._running = [module]
        # By id. The tensor itself keeps that unique, and its version shows a change through another view.
        self._values: dict[int, tuple[Any, int, Value]] = {}
        # A module with nothing to train was made ready for inference, and says nothing about training.
        trains = any(each.requires_grad for each in module.parameters())
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            learnt = isinstance(tensor, torch.nn.Parameter)
            binding, frozen = Binding(name, tuple(tensor.shape)), trains and not tensor.requires_grad
            self._bind(tensor, Constant(tensor.detach().numpy(), binding, learnt, frozen))
        for each in self._paths:
            each.register_forward_pre_hook(self._enter)
            each.register_forward_hook(self._leave)

    def conversion(self, shape: Shape) -> assembly.Conversion:
        x = torch.zeros(_CASES, *shape)
        self._bind(x, Tensor.of(assembly.data_node(shape)))
        with self:
            results = list(_tensors_in(self._module(x)))
        self.outputs = len(results)
        with at(Place("", "the module's output")):
            output: Any = self._value(results[0]) if results else None
            require(isinstance(output, Tensor), "it does not depend on the input")
        origin = Origin(source=type(self._module).__name__)
        titles = {path: type(each).__name__ for each, path in self._paths.items()}
        conversion = assembly.assemble(output, origin, titles=titles, tied=True)
        used = {binding.name for binding in conversion.model.origin.bindings.values() if binding}
        origin = replace(
            conversion.model.origin,
            counters={
                name: int(count) for name, count in self._module.named_buffers() if name.endswith(COUNTER)
            },
            unused=tuple(name for name, _ in self._module.named_parameters() if name not in used),
        )
        return conversion._replace(model=replace(conversion.model, origin=origin))

    def _bind(self, tensor: Any, value: Value) -> None:
        self._values[id(tensor)] = tensor, tensor._version, value

    def _value(self, tensor: Any) -> Any:
        if id(tensor) not in self._values:
            return Constant(tensor.detach().numpy().copy())
        _, version, value = self._values[id(tensor)]
        if isinstance(value, Unsupported):
            raise value
        require(version == tensor._version, "its input was changed in place, through another view of it")
        return value

    def _kind(self, tensor: Any) -> Value | None:
        return self._values[id(tensor)][2] if id(tensor) in self._values else None

    def _place(self, operator: str) -> Place:
        path, title = self._paths[self._running[-1]], type(self._running[-1]).__name__
        return Place(
            path, f"`{operator}` in " + (f"the module {path} ({title})" if path else f"{title}.forward")
        )

    def _enter(self, module: Any, _: object) -> None:
        self._running.append(module)

    def _leave(self, module: Any, _: object, output: Any) -> Any:
        if rate := torch_training.drop_path_rate(module):
            with at(self._place(type(module).__name__)):
                is_usual = getattr(module, "mode", "row") == "row" and getattr(module, "scale_by_keep", True)
                require(is_usual, "it must drop each case by itself, and scale up the others")
                dropped = operators.dropout(self._value(output), rate, "droppath")
            output = output.clone()
            self._bind(output, dropped)
        self._running.pop()
        return output

    def __torch_function__(self, func: Any, _: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, given = kwargs or {}, list(_tensors_in([args, kwargs]))
        spelling = (func.__self__ if func.__name__ == "__get__" else func).__name__
        name = spelling.strip("_")
        with at(self._place(spelling)):
            kinds = [self._kind(each) for each in given]
            if (
                any(isinstance(kind, Tensor | Mask | Unsupported) for kind in kinds)
                and spelling not in _CASTS
            ):
                require(name not in _READS_VALUES, "Python code reads or sets the values of a tensor")
            if name.startswith("new_") or name.endswith("_like"):  # which take only its size and type
                return self._on_constants(name, func, args, kwargs, [])
            if not any(isinstance(kind, Tensor) for kind in kinds):
                return self._on_constants(name, func, args, kwargs, kinds)
            values = _mapped([list(args), kwargs], self._value)
            result = func(*args, **kwargs)
            if not any(True for _ in _tensors_in(result)):
                return result  # a size or a type
            in_place = kwargs.get("inplace") or (
                result is given[0] and self._values[id(result)][1] != result._version
            )
            if "dropout" in name and not in_place:
                result = result.clone()  # outside training it is the input itself, which may have other uses
            outcomes = self._outcomes(name, func, args, kwargs, values)
            for tensor, outcome in zip(_tensors_in(result), outcomes, strict=False):
                require(tensor.dtype == torch.float32, f"its result is {tensor.dtype}, not float32")
                require(tensor.shape == (_CASES, *outcome.extents), "no layer gives a result of its shape")
                self._bind(tensor, outcome)
            return result

    def _outcomes(self, name: str, func: Any, args: Sequence[Any], kwargs: Any, values: Any) -> list[Tensor]:
        if masks := [each for each in _tensors_in([args, kwargs]) if isinstance(self._kind(each), Mask)]:
            require(name in {"mul", "multiply"} and len(args) == 2, "no layer does that with random numbers")
            mask, factor = values[0] if masks[0] is args[0] else values[0][::-1]
            self._bind(masks[0], Unsupported("its random numbers are used twice"))
            return [torch_masks.applied(factor, mask, masks[0].shape)]
        if "dropout" in name and self._paths[self._running[-1]] in self._idle:
            return [values[0][0] if args else values[1]["input"]]
        if name in FUNCTIONS:
            try:
                return [FUNCTIONS[name](*values[0], **{k: v for k, v in values[1].items() if k != "inplace"})]
            except (AttributeError, TypeError) as error:
                raise Unsupported("no layer takes these arguments") from error
        x: Any = values[0][0] if args else None
        require(isinstance(x, Tensor) and name in COPIES | VIEWS | SLICES, "no layer does that")
        if name in COPIES:
            return [x]
        others = [] if name.endswith("_as") else _tensors_in([args[1:], kwargs])
        require(
            not any(isinstance(self._kind(each), Tensor) for each in others),
            "it indexes by the input's values",
        )

        def rearrange(index: Index) -> list[Index]:
            return [each.numpy() for each in _tensors_in(func(torch.from_numpy(index), *args[1:], **kwargs))]

        return tensors.rearranged(tensors.before_slicing(x) if name in SLICES else x, _CASES, rearrange)

    def _on_constants(
        self, name: str, func: Any, args: Sequence[Any], kwargs: Any, kinds: Sequence[Value | None]
    ) -> Any:
        """A parameter can be trained only if a layer holds it as it is, but for its shape."""
        result = func(*args, **kwargs)
        for tensor in _tensors_in(result):
            value: Value | None = next((kind for kind in kinds if isinstance(kind, Unsupported)), None)
            if name.startswith(_DRAWS) and ("dropout" not in name or self._running[-1].training):
                value = torch_masks.drawn(name, args, kwargs, tensor) or Unsupported(
                    "it draws random numbers"
                )
            elif mask := next((kind for kind in kinds if isinstance(kind, Mask)), None):
                value = torch_masks.changed(mask, name, func, args[1:], kwargs)
            learnt = next((kind for kind in kinds if isinstance(kind, Constant) and kind.learnt), None)
            if learnt and learnt.binding and not value:
                values = tensor.detach().numpy()
                is_view = name in COPIES | VIEWS | SLICES and learnt is kinds[0]
                if (
                    name in {"t", "T", "mT", "transpose", "permute"}
                    and values.ndim == 2
                    and not tensor.is_contiguous()
                ):
                    value = learnt.transposed()
                elif is_view and np.array_equal(values.ravel(), learnt.values.ravel()):
                    value = learnt.reshaped(values)
                else:
                    value = Unsupported(
                        f"it uses `{name}` of the parameter {learnt.binding.name}, and not that itself"
                    )
            if value:
                self._bind(tensor, value)
        return result
