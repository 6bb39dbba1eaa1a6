"""A Net with weights, on a device."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.engine import compiling, gpu_arrays, native
from cudaconvnet.engine.compiling import Tier
from cudaconvnet.engine.gpu_arrays import GpuArray
from cudaconvnet.engine.lowering import lower
from cudaconvnet.engine.phases import Phase, Phases
from cudaconvnet.engine.rank_engine import TeamEngine
from cudaconvnet.engine.shares import OwnCases, Share
from cudaconvnet.net.inputs import View
from cudaconvnet.net.layers import BatchNorm, Cost, LogisticCost
from cudaconvnet.net.layers.optimisers import Part
from cudaconvnet.net.net import Net, State
from cudaconvnet.net.rates import UNKNOWN_PROGRESS, Progress, engine_rule, varies
from cudaconvnet.net.states import completed
from cudaconvnet.net.views import Views, averaged_layer, combined, views_of
from cudaconvnet.support.errors import ConvnetError

if TYPE_CHECKING:
    from cudaconvnet._convnet import Batch, Compilation, Goal, KernelProfile, Matrix, Result

Mode = Literal["train", "test", "gradient"]
Matrices = Sequence[NDArray[Any] | None] | Mapping[int, NDArray[Any]]  # by dataIdx, each (cases, features)
ByView = Callable[[int], "Batch"]  # for data of which no one batch holds every view


class Costs(NamedTuple):
    sums: dict[str, list[float]]  # each cost's values, summed over the cases
    cases: int


class Order(NamedTuple):
    """In place of a shuffle."""

    cases: NDArray[np.int32]  # at each place of the batch
    costs: NDArray[np.float32]  # by case; the pass fills in the first cost of those that it runs


class Visit(NamedTuple):
    """Which of a run's batches a training pass is, and the minibatches of it that run if not all do."""

    epoch: int = 0
    batch: int = 0
    minibatches: range | None = None
    order: Order | None = None


class Training(NamedTuple):
    """The arguments of `submit_train` that decide which kernels run."""

    batch: "Batch"
    first_step: int
    visit: Visit
    progress: Progress


class _Parts(NamedTuple):
    """Passes whose costs add up."""

    number: int = 1
    order: Order | None = None  # from the first place that runs


_LEAST_NORM_VALUES = 16  # in a channel. With 3, a small net's test error rose from 7% to 12%.
_ANY_VISIT = Visit()


def by_index(matrices: Matrices) -> dict[int, NDArray[Any]]:
    pairs = matrices.items() if isinstance(matrices, Mapping) else enumerate(matrices)
    return {index: matrix for index, matrix in pairs if matrix is not None}


class Model:
    """`submit_train` and `submit_test` return at once, and `finish` gives their results in order.

    The other methods wait for those passes, and leave their results for `finish`.
    """

    def __init__(
        self,
        net: Net,
        state: Mapping[str, NDArray[Any]],
        device: native.Device,
        minibatch: int = 128,
        seed: int = 0,
        tier: Tier = "hopper",
        debug: bool = False,
        threads: int = 0,
    ) -> None:
        self.net, self.device, self.minibatch, self.seed = net, device, minibatch, seed
        net.check_state(state)
        self._native = native.load()
        self._settings = compiling.settings_for(device, minibatch, tier, debug, threads)
        self._running: deque[Views | _Parts] = deque()  # a test in several views is as many passes
        self._finished: deque[Costs] = deque()
        self._program = lower(net)
        self._phases = Phases(net, self._program)
        self._start_engine()
        self.load_state(completed(state, net.rules))

    def _start_engine(self) -> None:
        try:
            self._engine = self._native.Engine(self._program.graph(), self._settings)
        except ValueError as error:
            raise ConvnetError(f"the engine cannot run this net: {error}") from error
        if self.device.team.connection:
            self._engine = TeamEngine(self._engine, self.device.team, self.minibatch)
        self._rules_set_for: object = None
        self._compilations: list[Compilation] = []
        self._prepared_to_train = False

    def reset(
        self, net: Net, state: Mapping[str, NDArray[Any]], seed: int, loss_scale: float | None = None
    ) -> None:
        """Starts another run. New rates, momenta, decays, weights and seeds need no new kernels.

        Results that were not collected are dropped. Uploaded batches stay valid.
        """
        net.check_state(state)
        self._wait()
        self._finished.clear()
        previous, self._program = self._program, lower(net)
        self.net, self.seed, self._rules_set_for = net, seed, None
        self._phases = Phases(net, self._program)
        if not self._program.same_as(previous):
            self._start_engine()
        self.load_state(completed(state, net.rules))
        self.loss_scale = loss_scale

    @property
    def loss_scale(self) -> float | None:
        """Only fp16 has one. None sets that of a new run."""
        return float(self._engine.loss_scale()) if self.device.precision == "fp16" else None

    @loss_scale.setter
    def loss_scale(self, scale: float | None) -> None:
        self._engine.set_loss_scale(scale)

    def prepare(self, train: bool = True, watch: compiling.Watcher = compiling.wait) -> None:
        """Optional: finds a lack of memory before any work is done, and waits for the first batch's kernels.

        Those of later passes then compile in the background.
        """
        goals = [*(phase.goal() for phase in self._phases.likely() if train), self._test_goal()]
        if self.device.gpu < 0:
            self._engine.prepare(goals)
            return
        if self._compilations and self._prepared_to_train >= train:
            return
        start = partial(compiling.start, self._program.graph(), self._settings, learns=train)
        early = len(self._phases.earliest()) if train else 1
        first = start(goals[:early])
        self._engine.prepare(goals)
        watch(first)
        self._compilations, self._prepared_to_train = [first, start(goals[early:])], train

    def rehearse(self, training: Iterable[Training], tests: Sequence["Batch"]) -> None:
        """Optional: does now what those passes would otherwise stop for. All the tests may then be queued."""
        views = views_of(self.net)
        queued = 2 + len(tests) * (len(views.views) if views else 1)
        passes = {(each.batch, *part): None for each in training for part in self._parts_of(each)}
        queued += len({phase for _, phase, _ in passes})
        for batch, phase, part in passes:
            self._engine.rehearse(batch, phase.goal(), minibatches=(part.start, part.stop), queued=queued)
        for batch in tests:
            self._engine.rehearse(batch, self._test_goal(), queued=queued)

    def upload(self, matrices: Matrices) -> "Batch":
        """Copies a data batch to the device. Matrices that no layer reads are left behind."""
        given = by_index(matrices)
        used: dict[int, Any] = {}
        for layer in self.net.data_layers:
            if layer.index in given:
                spec, matrix = self.net.data.inputs[layer.index], given[layer.index]
                features = (spec.stored or spec.shape).size
                if matrix.ndim != 2 or matrix.shape[1] != features:
                    raise ConvnetError(
                        f"layer {layer.name!r} needs a matrix of (cases, {features}), not {matrix.shape}"
                    )
                if spec.element == "uint8" and matrix.dtype != np.uint8:
                    raise ConvnetError(f"layer {layer.name!r} needs uint8 pixels, not {matrix.dtype}")
                used[layer.index] = matrix
        cases = matrices.cases if isinstance(matrices, OwnCases) else None
        if cases is None and (share := self.share):
            cases = max(map(len, used.values()), default=0)
            places = share.places(cases)
            used = {index: matrix[places] for index, matrix in used.items()}
        ready = {index: _ready(m, self.net.data.inputs[index].element) for index, m in used.items()}
        listed = [ready.get(index) for index in range(max(ready, default=-1) + 1)]
        batch: Batch = self._engine.upload(listed, share_of=cases)
        return batch

    @property
    def share(self) -> Share | None:
        """This rank's part of each batch, unless it needs all."""
        team = self.device.team
        if team.count == 1 or self._shuffles or any(layer.mixes for layer in self.net.data_layers):
            return None
        return Share(self.minibatch, team.rank, team.count)

    @property
    def _shuffles(self) -> bool:
        """Then any case may come to a rank's places, so each holds the whole batch."""
        return self.net.data.shuffle or self.net.shuffles

    def steps(self, cases: int, only_whole: bool = False) -> int:
        """To train on a batch. A short last minibatch is left out where its statistics would be noise."""
        whole, rest = divmod(cases, self.minibatch)
        norms = (layer for layer in self.net.layers if isinstance(layer, BatchNorm) and not layer.frozen)
        least = (_LEAST_NORM_VALUES / (norm.image.height * norm.image.width) for norm in norms)
        noisy = any(rest < enough <= self.minibatch for enough in least)
        return (
            whole if whole and (only_whole or (noisy and 2 * rest < self.minibatch)) else whole + (rest > 0)
        )

    def submit_train(
        self,
        batch: "Batch",
        first_step: int,
        rate_factor: float = 1.0,
        visit: Visit = _ANY_VISIT,
        progress: Progress = UNKNOWN_PROGRESS,
    ) -> None:
        """The i-th minibatch that runs draws its crops and masks as step `first_step + i`."""
        parts = self._parts_of(Training(batch, first_step, visit, progress))
        first_step -= parts[0][1].start
        self._set_rules(
            rate_factor, range(first_step, first_step - (-batch.cases // self.minibatch)), progress
        )
        order = visit.order
        if len(parts) > 1:  # so that a lack of memory leaves no part running
            self._engine.prepare([phase.goal() for phase, _ in parts])
        for phase, part in parts:
            self._engine.submit(
                batch,
                phase.goal(),
                seed=self.seed,
                first_step=first_step,
                shuffle=self._shuffles and not order,
                order=order.cases if order else None,
                epoch=visit.epoch,
                batch_number=visit.batch,
                minibatches=(part.start, part.stop),
            )
        rest = order._replace(cases=order.cases[parts[0][1].start * self.minibatch :]) if order else None
        self._running.append(_Parts(len(parts), rest))

    def _parts_of(self, training: Training) -> list[tuple[Phase, range]]:
        batch, first_step, visit, progress = training
        minibatches = (
            range(-(-batch.cases // self.minibatch)) if visit.minibatches is None else visit.minibatches
        )
        return self._phases.among(minibatches, first_step - minibatches.start, progress)

    def submit_test(self, batch: "Batch") -> None:
        """In each of the net's test views, if it has any."""
        views, goal = views_of(self.net), self._test_goal()
        for view in views.views if views else [None]:
            self._engine.submit(batch, goal, view=view)
        self._running.append(views or _Parts())

    def finish(self) -> Costs:
        """Waits for the oldest submitted pass."""
        return self._finished.popleft() if self._finished else self._collect()

    def test(self, batch: "Batch") -> Costs:
        """Waits for the result, and refuses one that an overflow has made meaningless."""
        self._wait()
        self.submit_test(batch)
        costs = self._collect()
        for name, sums in costs.sums.items():
            _finite(name, np.where(np.isnan(sums), np.nan, 0))  # a cost is infinite where p is 0
        return costs

    def _collect(self) -> Costs:
        passes = self._running.popleft() if self._running else _Parts()
        sums, cases = self._costs_of(passes) if isinstance(passes, _Parts) else self._costs_over(passes)
        return Costs(self.net.reported(sums), cases)

    def _costs_of(self, passes: _Parts) -> Costs:
        results = [self._engine.finish() for _ in range(passes.number)]
        if passes.order:
            found = np.concatenate([result.case_costs for result in results])
            passes.order.costs[passes.order.cases[: len(found)]] = found
        parts = list(map(self._costs, results))
        columns = {name: zip(*(part.sums[name] for part in parts), strict=True) for name in parts[0].sums}
        return Costs(
            {name: list(map(sum, each)) for name, each in columns.items()}, sum(p.cases for p in parts)
        )

    def _test_goal(self) -> "Goal":
        goal: Goal = self._native.Goal("test", outputs=self._nodes(self._viewed_layers()))
        return goal

    def _viewed_layers(self) -> list[str]:
        """With test views, the classifiers' labels, and what is averaged for them."""
        classifiers = self.net.classifiers if views_of(self.net) else ()
        return [name for c in classifiers for name in (c.inputs[0], averaged_layer(self.net, c.inputs[1]))]

    def _nodes(self, layers: Sequence[str]) -> list[int]:
        return sorted({self._program.outputs[name] for name in layers})

    def _by_layer(self, layers: Sequence[str], result: "Result") -> State:
        values = dict(zip(self._nodes(layers), result.outputs, strict=True))
        return {name: values[self._program.outputs[name]] for name in layers}

    def _costs_over(self, views: Views) -> Costs:
        """A classifier judges the views' mean logits. Any other cost is the mean of the views' costs."""
        results = [self._engine.finish() for _ in views.views]
        values = [self._by_layer(self._viewed_layers(), result) for result in results]
        sums = {
            cost.name: np.dot(views.weights, [result.costs[number] for result in results]).tolist()
            for number, cost in enumerate(self.net.costs)
        }
        for cost in self.net.classifiers:
            labels, scores = cost.inputs
            logits = [view[averaged_layer(self.net, scores)] for view in values]
            sums[cost.name] = cost.sums(values[0][labels], combined(self.net, scores, logits, views.weights))
        return Costs(sums, results[0].cases)

    def _wait(self) -> None:
        while self._running:
            self._finished.append(self._collect())

    def _run(self, batch: "Batch", goal: "Goal", **details: Any) -> "Result":
        self._wait()
        self._engine.submit(batch, goal, seed=self.seed, **details)
        result: Result = self._engine.finish()
        return result

    def _costs(self, result: "Result") -> Costs:
        names = (cost.name for cost in self.net.costs)
        return Costs(dict(zip(names, map(list, result.costs), strict=True)), result.cases)

    def _set_rules(self, rate_factor: float, steps: range, progress: Progress) -> None:
        rules = self.net.rules
        wanted = (rate_factor, steps, progress) if any(map(varies, rules.values())) else rate_factor
        if wanted == self._rules_set_for:
            return
        self._rules_set_for = None
        nominal_cases = self.minibatch if self.net.conventions.proportional_steps else 0
        for number, param in enumerate(self._program.params):
            if param.key in rules:
                arguments = engine_rule(param.key, rules[param.key], rate_factor, steps, progress)
                self._engine.set_rule(number, cases=nominal_cases, **arguments)
        self._rules_set_for = wanted

    def values(self, batch: "Batch", layers: Sequence[str], mode: Mode, **details: Any) -> State:
        """Of any pass, be they nan. A cost's values come case by case, like any layer's."""
        costs = mode != "test" or any(isinstance(self.net[name], Cost) for name in layers)
        goal = self._native.Goal(mode, costs=costs, outputs=self._nodes(layers))
        return self._by_layer(layers, self._run(batch, goal, **details))

    def outputs(self, batch: "Batch", layers: Sequence[str], view: View | None = None) -> State:
        """Each layer's own values in a test pass, as (cases, outputs). Needs only the data below them."""
        for name in layers:
            if isinstance(self.net[name], Cost):
                raise ConvnetError(f"layer {name!r} is a cost, which has no output")
        values = self.values(batch, layers, "test", view=view)
        return {name: _finite(name, values[name]) for name in layers}

    def outputs_on_gpu(self, batch: "Batch", layer: str, view: View | None = None) -> "Matrix":
        """The same for one layer, without a trip through the host."""
        if isinstance(self.net[layer], Cost):
            raise ConvnetError(f"layer {layer!r} is a cost, which has no output")
        rows: Matrix = self._native.Matrix(batch.cases, self.net[layer].shape.size, self.device.gpu)
        goal = self._native.Goal("test", costs=False, outputs=self._nodes([layer]))
        self._run(batch, goal, view=view, rows_to=rows)
        if not gpu_arrays.of_matrix(rows).lies_within():
            _finite(layer, rows.read())
        return rows

    def predict(self, batch: "Batch", layer: str) -> NDArray[np.float32]:
        """A layer's outputs as a test sees them, so over the net's test views if it has any."""
        views, source = views_of(self.net), averaged_layer(self.net, layer)
        if views is None:
            return self.outputs(batch, [layer])[layer]
        values = [self.outputs(batch, [source], view)[source] for view in views.views]
        return _finite(layer, combined(self.net, layer, values, views.weights))

    def features(self, batch: "Batch", layer: str, view: View | None = None) -> NDArray[np.float32]:
        """A layer's values after its own `neuron=`, if it has one."""
        source = self.net.feature_layer(layer)
        return self.outputs(batch, [source], view)[source]

    def multiview(
        self, batch: "Batch", cost: str, by_view: ByView | None = None
    ) -> tuple[Costs, NDArray[np.float32]]:
        """Computes `cost` on the probabilities averaged over the views, and gives those too.

        Other costs report the last view, unless the net's conventions have every cost.logreg average.
        """
        layer, data = self.net[cost], self.net.data
        if not isinstance(layer, LogisticCost):
            raise ConvnetError(f"a multiview test needs a cost.logreg layer, but {cost!r} is a {layer.type}")
        stacked = 1 if data.views else data.stacked_views
        if not data.views and stacked == 1:
            raise ConvnetError("a multiview test needs a data provider that has views, such as cifar-cropped")
        if batch.cases % stacked:
            raise ConvnetError(f"a batch of {batch.cases} cases cannot hold {stacked} views of each")
        cases, names = batch.cases // stacked, [other.name for other in self.net.costs]
        classifiers = self.net.classifiers if self.net.conventions.every_classifier_averages else [layer]
        inputs = [name for each in classifiers for name in each.inputs]
        views: Sequence[View | None] = data.views or [None]
        totals = {each.inputs[1]: np.zeros((cases, each.sources[1].size)) for each in classifiers}
        for number, view in enumerate(views):
            values = self.values(by_view(number) if by_view else batch, [*inputs, *names], "test", view=view)
            for name, total in totals.items():
                total += values[name].reshape(stacked, cases, -1).sum(axis=0, dtype=np.float64)
        sums = {name: values[name][-cases:].sum(axis=0, dtype=np.float64).tolist() for name in names}
        averages = {
            name: _finite(name, (total / (stacked * len(views))).astype(np.float32))
            for name, total in totals.items()
        }
        for each in classifiers:
            labels, probabilities = each.inputs
            sums[each.name] = each.sums(values[labels][-cases:], averages[probabilities])
        return Costs(self.net.reported(sums), cases), averages[layer.inputs[1]]

    def training_costs(self, batch: "Batch", step: int = 0) -> Costs:
        """With that step's crops and masks, but without its update, and with children apart from parents."""
        return self._costs(self._run(batch, self._native.Goal("gradient"), first_step=step))

    def gradients(self, batch: "Batch", step: int = 0) -> tuple[Costs, State]:
        """-dE/dW, summed over the cases of one minibatch, for all that is not frozen. Updates nothing."""
        if batch.cases > self.minibatch:
            raise ConvnetError(
                f"gradients are for one minibatch of {self.minibatch}, not {batch.cases} cases"
            )
        costs, shapes = self.training_costs(batch, step), self.net.learnt_shapes()
        return costs, {
            param.key: self._engine.read(number, "gradient").reshape(shapes[param.key])
            for number, param in enumerate(self._program.params)
            if param.trainable
        }

    def _places(self) -> dict[str, tuple[int, Part]]:
        numbers = {param.key: number for number, param in enumerate(self._program.params)}
        return {name: (numbers[key], part) for name, (key, part) in self.net.state_parts.items()}

    def state(self) -> State:
        """A copy, after every pass submitted so far."""
        shapes = self.net.state_shapes()
        return {key: self._engine.read(*place).reshape(shapes[key]) for key, place in self._places().items()}

    def load_state(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Arrays that it leaves out stay as they are."""
        self.net.check_state(state, partial=True)
        places = self._places()
        for key, values in state.items():
            self._engine.write(*places[key], np.ascontiguousarray(values, np.float32))

    def describe(self, mode: Mode = "train") -> str:
        return str(self._engine.describe(self._native.Goal(mode)))

    def profile(self, batch: "Batch", mode: Mode = "train") -> list["KernelProfile"]:
        self._wait()
        return list(self._engine.profile(batch, self._native.Goal(mode)))

    def first_non_finite_layer(
        self,
        matrices: Matrices,
        first_step: int,
        rate_factor: float = 1.0,
        progress: Progress = UNKNOWN_PROGRESS,
    ) -> str | None:
        """Trains on a data batch one minibatch at a time until an output, cost or weight is not finite.

        Starts from the present weights, so load the last good ones first, and puts them back afterwards.
        """
        given, saved = by_index(matrices), self.state()
        names = [layer.name for layer in self.net.layers]
        try:
            for step, start in enumerate(range(0, min(map(len, given.values())), self.minibatch), first_step):
                cases = slice(start, start + self.minibatch)
                batch = self.upload({index: matrix[cases] for index, matrix in given.items()})
                self._set_rules(rate_factor, range(step, step + 1), progress)
                suspects = list(self.values(batch, names, "train", first_step=step).items())
                state = self.state()
                for layer in self.net.weight_layers:
                    suspects += [(layer.name, state[key]) for key in self.net.arrays_of(layer.name).values()]
                for name, values in suspects:
                    if not np.isfinite(values).all():
                        return name
        finally:
            self.load_state(saved)
        return None


def _ready(matrix: NDArray[Any] | GpuArray, element: str) -> Any:
    """As Engine.upload takes it."""
    if isinstance(matrix, GpuArray):
        return matrix.packed(element), element, *matrix.shape
    return matrix.astype(element, copy=False)


def _finite(layer: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(values).all():
        raise ConvnetError(
            f"layer {layer!r} gives nan or inf: the net's numbers overflow on this data. "
            "Is it scaled as the training data was?"
        )
    return values
