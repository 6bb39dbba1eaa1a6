"""Finds the parts of a PyTorch module that behave otherwise in training, by running it both ways."""

import copy
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_MOST_NAMES = 3


class Differences(NamedTuple):
    """Modules go by their paths."""

    changing: list[list[str]]  # those that call other functions in training, class by class
    idle: set[str]  # those whose dropout is off even then
    lost: list[str]  # in words, what no net can follow


def drop_path_rate(module: Any) -> float:
    """Stochastic depth calls nothing outside training, but its usual classes say what they would do."""
    key = {"DropPath": "drop_prob", "StochasticDepth": "p"}.get(type(module).__name__)
    return getattr(module, key, 0) if key else 0


def differences(original: Any, x: Any) -> Differences:
    """Of a module that is not in training, and is left so."""
    module = copy.deepcopy(original)
    parts, calls = dict(module.named_modules()), _Calls(module)
    usual = calls.of_run(x)
    module.train()
    norms = {path: each for path, each in parts.items() if getattr(each, "track_running_stats", False)}
    fixed = [p for p, n in norms.items() if not n.training and any(w.requires_grad for w in n.parameters())]
    lost = [f"that {described(module, fixed)} learns with its statistics fixed"] if fixed else []
    for each in (*norms.values(), *filter(drop_path_rate, parts.values())):
        each.training = False  # their layers stand for both ways
    chance = random.getstate(), np.random.get_state()
    try:
        trained = calls.of_run(x)
        if random.getstate() != chance[0] or not all(map(np.array_equal, np.random.get_state(), chance[1])):
            lost.append("what it decides by Python's or NumPy's random numbers")
    except Exception as error:  # the module's own code may raise anything
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        return Differences([], set(), [f"whatever else it does then, since it fails on this input ({cause})"])
    finally:
        random.setstate(chance[0])
        np.random.set_state(chance[1])
    changing = defaultdict(list)
    for path, each in parts.items():
        if each.training and path in trained and trained[path] != usual.get(path):
            changing[type(each)].append(path)
    return Differences(list(changing.values()), trained.keys() - calls.dropping, lost)


def described(module: Any, paths: Sequence[str]) -> str:
    title = type(module.get_submodule(paths[0])).__name__
    more = f" and {len(paths) - _MOST_NAMES} more" if len(paths) > _MOST_NAMES else ""
    return f"{', '.join(paths[:_MOST_NAMES])}{more} ({title})" if paths[0] else f"{title}.forward"


def unused_parts(module: Any, unused: Sequence[str]) -> list[str]:
    """The outermost modules that have parameters, and only `unused` ones."""
    found: list[str] = []
    for path, each in module.named_modules():
        names = {name for name, _ in each.named_parameters(path)}
        if names and names <= set(unused) and not any(path.startswith(f"{outer}.") for outer in found):
            found.append(path)
    return found


class _Calls(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module, self._paths = module, {each: path for path, each in module.named_modules()}
        self._running = [""]
        self._calls: dict[str, list[object]] = defaultdict(list)
        self.dropping: set[str] = set()
        for each in self._paths:
            each.register_forward_pre_hook(self._enter)
            each.register_forward_hook(self._leave)

    def of_run(self, x: Any) -> dict[str, list[object]]:
        """What each module itself calls: modules, and functions with the numbers that they are given."""
        self._calls, x = defaultdict(list), x.clone()
        with self:
            self._module(x)
        return self._calls

    def _enter(self, module: Any, _: object) -> None:
        self._calls[self._running[-1]].append(self._paths[module])
        self._running.append(self._paths[module])

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def __torch_function__(self, func: Any, _: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        numbers = [each for each in (*args, *kwargs.values()) if type(each) in (int, float)]
        self._calls[self._running[-1]].append((func.__name__, numbers))
        is_on = kwargs.get("training", kwargs.get("train", any(each is True for each in args)))
        if "dropout" in func.__name__ and is_on:
            self.dropping.add(self._running[-1])
        return func(*args, **kwargs)
