"""Runs the oracle's graphs on the real engine."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

from cudaconvnet.engine import native
from oracle import compare, ops
from oracle.graph import Graph, Outcome, Pass

# Each GPU backend's tier, precision and the compute capabilities that have it.
GPU_BACKENDS = {
    "gpu-plain-fp32": ("plain", "fp32", range(1000)),
    "gpu-mma-fp32": ("mma", "fp32", range(1000)),
    "gpu-plain-bf16": ("plain", "bf16", range(80, 1000)),
    "gpu-mma-bf16": ("mma", "bf16", range(80, 1000)),
    "gpu-hopper-bf16": ("hopper", "bf16", range(90, 1000)),
    "gpu-mma-tiled": ("mma", "bf16", range(80, 1000)),
    "gpu-hopper-tiled": ("hopper", "bf16", range(90, 1000)),
}


def _add_node(graph, node):
    fields = {key: value for key, value in vars(node.op).items() if key not in ("shape", "per_element")}
    if "param" in fields:
        fields[{ops.Conv: "weights", ops.Bias: "biases", ops.Scale: "scales"}[type(node.op)]] = fields.pop(
            "param"
        )
    name = re.sub("(?<=.)([A-Z])", r"_\1", type(node.op).__name__).lower()
    graph.add(name, node.name, node.inputs, node.shape, **fields)


def engine_graph(graph):
    built = native.load().Graph()
    for param in graph.params:
        extents = dict(zip(("positions", "channels", "taps", "filters"), param.weights.shape, strict=True))
        built.param(param.name, trainable=param.trainable, **extents, **param.learning)
    for node in graph.nodes:
        _add_node(built, node)
    return built


def multiply_adds(graph):
    """Of one forward pass over the graph's data."""
    convs = [node.op for node in graph.nodes if isinstance(node.op, ops.Conv)]
    uses = [1 if op.local else op.shape[1] * op.shape[2] for op in convs]
    return len(graph.data[0]) * sum(
        n * graph.params[op.param].weights.size for op, n in zip(convs, uses, strict=True)
    )


class Session:
    """An Engine that holds a graph's weights, rules and data."""

    def __init__(self, graph, settings):
        self.graph = graph
        self.engine = native.load().Engine(engine_graph(graph), settings)
        self.batch = self.engine.upload(graph.data)
        self.reset()

    def reset(self):
        self.engine.set_loss_scale(2)  # so that exact gradients of some thousands stay within fp16
        for i, param in enumerate(self.graph.params):
            self.engine.write(i, "weights", param.weights)
            self.engine.write(i, "increments", np.full(param.weights.shape, param.increments, np.float32))
            self.engine.set_rule(i, rate=param.rate, momentum=param.momentum, decay=param.decay)

    @staticmethod
    def goal(job):
        return native.load().Goal(job.mode, costs=job.costs, outputs=job.outputs)

    def read(self, part, trainable_only=False):
        params = [
            (i, param) for i, param in enumerate(self.graph.params) if param.trainable or not trainable_only
        ]
        return {i: self.engine.read(i, part).reshape(param.weights.shape) for i, param in params}

    def submit(self, job, batch=None):
        options = {"seed": job.seed, "first_step": job.first_step, "view": job.view, "shuffle": job.shuffle}
        options |= {"epoch": job.epoch, "batch_number": job.batch_number, "minibatches": job.minibatches}
        self.engine.submit(batch or self.batch, self.goal(job), **options)

    def finish(self, job):
        result = self.engine.finish()
        outcome = Outcome(outputs=dict(zip(job.outputs, result.outputs, strict=True)))
        if job.costs:
            outcome.costs = dict(zip(self.graph.costs(), result.costs, strict=True))
        if job.mode == "gradient":
            outcome.gradients = self.read("gradient", trainable_only=True)
        if job.mode == "train":
            outcome.weights, outcome.increments = self.read("weights"), self.read("increments")
        return outcome

    def run(self, job, batch=None):
        self.submit(job, batch)
        return self.finish(job)


@dataclass(frozen=True)
class Backend:
    gpu: int
    tier: str
    precision: str
    work_limit: float = np.inf  # in multiply-adds; graphs above it are skipped
    tiled: bool = False
    as_gpu: str | None = None

    def settings(self, minibatch, **more):
        options = {"gpu": self.gpu, "precision": self.precision, "tier": self.tier, "tiled": self.tiled}
        options |= native.stand_in(self.as_gpu)
        return native.load().Settings(minibatch=minibatch, **options, **more)

    def skip_if_slow(self, graph):
        if multiply_adds(graph) > self.work_limit:
            pytest.skip(f"{multiply_adds(graph) / 1e6:.0f} million multiply-adds exceed --emulator-limit")

    def open(self, graph, minibatch, **settings):
        self.skip_if_slow(graph)
        return Session(graph, self.settings(minibatch, **settings))

    def plan(self, graph, minibatch=None):
        session = self.open(graph, minibatch or graph.cases)
        return session.engine.describe(session.goal(graph.job))

    def check(self, graph, *, exact=False, **job):
        """Fails unless the oracle agrees on one Pass, by default for the gradient of all cases at once."""
        __tracebackhide__ = True
        job = Pass(**{"minibatch": len(graph.data[0]), **job})
        return self.verify(self.open(graph, job.minibatch), job, exact=exact)

    def check_copies(self, graph, minibatch):
        """An exact step on copies of a few cases, which have the mean gradient of those few."""
        cases = len(graph.data[0])
        order = graph.rng.permutation(minibatch) % cases
        copies = Graph(graph.nodes, graph.params, [matrix[order] for matrix in graph.data])
        job = Pass(mode="train", minibatch=minibatch)
        actual = self.open(copies, minibatch).run(job)
        actual.costs = {node: np.multiply(values, cases / minibatch) for node, values in actual.costs.items()}
        found = compare.complaints(graph, job, self.precision, actual, exact=True)
        assert not found, "\n".join(found)

    def verify(self, session, job, *, exact=False):
        __tracebackhide__ = True
        actual = session.run(job)
        found = compare.complaints(session.graph, job, self.precision, actual, exact)
        if found:
            plan = session.engine.describe(session.goal(job))
            pytest.fail(
                "\n".join([*found[:8], self._forward_diagnosis(session, job), "Plan:", plan]), pytrace=False
            )
        return actual

    def _forward_diagnosis(self, session, job):
        nodes = tuple(i for i in range(len(session.graph.nodes)) if i not in session.graph.costs())
        job = replace(job, mode="test" if job.mode == "test" else "gradient", outputs=nodes)
        session.reset()
        found = compare.complaints(session.graph, job, self.precision, session.run(job))
        return "With every node as an output, which undoes fusion: " + (found[0] if found else "all agrees")
