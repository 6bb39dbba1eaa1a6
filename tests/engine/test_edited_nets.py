"""Seeded nets of the sizes that users try, at whole minibatches, where the planner is at its boldest."""

import random

import pytest

from cudaconvnet.engine import native
from oracle.backends import Backend, engine_graph
from oracle.stacks import stack

SEEDS = range(48)
# Compute capability, multiprocessors and shared memory.
GPUS = {"H100": (90, 132, 232448), "A100": (80, 108, 166912), "RTX 3050": (86, 20, 101376)}


def edited_net(seed):
    """Returns a description for `stack`, and a minibatch."""
    rng = random.Random(seed)
    height = rng.choice([20, 24, 28, 32, 37, 48, 64])
    width = rng.choice([height, height, rng.randint(20, 64)])
    words, side = [f"{rng.choice([1, 3, 3, 4])}x{height}x{width}"], min(height, width)
    for _ in range(rng.randint(2, 3)):
        size = rng.choice([size for size in (1, 3, 3, 4, 5, 5, 7) if size <= side])
        padding, stride = rng.choice([size // 2, size // 2, 0]), rng.choice([1, 1, 1, 1, 2])
        filters = rng.choice([16, 32, 48, 64, 96, 128, rng.randint(9, 140)])
        words += [f"conv:{filters}:{size}:{padding}:{stride}", "relu"]
        side = (side + 2 * padding - size) // stride + 1
        if side >= 4 and rng.random() < 0.8:
            words.append(rng.choice(["max:3:2", "max:2:2"]))
            side //= 2
        if seed % 3 == 0 and rng.random() < 0.5:
            words.append("dropout")
    if side <= 8:
        words += rng.choice([[], [], ["fc:100", "relu"], ["local:24:1", "relu"]])
    return " ".join(words), rng.choice([16, 32, 64, 64, 100, 128, 128, 192, 256])


@pytest.mark.parametrize("seed", SEEDS)
def test_exact_step(backend, seed):
    if backend.precision == "fp32" or backend.tier == "plain":
        pytest.skip("only tensor-core kernels are tiled by the size of the minibatch")
    description, minibatch = edited_net(seed)
    net = stack(description, 4)
    if "dropout" in description:  # each place has its own mask, so this is one short minibatch
        backend.check(net, exact=True, mode="train", minibatch=minibatch)
    else:
        backend.check_copies(net, minibatch)


@pytest.fixture(scope="module")
def graphs():
    return [(engine_graph(stack(text, 1)), minibatch) for text, minibatch in map(edited_net, SEEDS)]


def planned_kernels(graphs, name):
    engine = native.load()
    gpu = engine.GpuProperties(name, *GPUS[name], 2**34)
    for graph, minibatch in graphs:
        settings = Backend(0, "hopper", "bf16").settings(minibatch)
        yield from engine.planned_kernels(graph, settings, engine.Goal("train"), gpu)


@pytest.mark.parametrize("name", GPUS)
def test_plans_fit_shared_memory(graphs, name):
    assert max(shared_bytes for _, _, shared_bytes in planned_kernels(graphs, name)) <= GPUS[name][2]


def test_the_nets_reach_every_way_to_convolve(graphs):
    texts = [text for _, text, _ in planned_kernels(graphs, "H100")]
    for mark in [
        "::convolve<",
        "::convolve_in_warpgroups<",
        "produce_weights<",
        "fetch_band<",
        "produce_bands<",
    ]:
        assert sum(mark in text for text in texts) >= 5, mark
