"""What a step's kernels do before the one ahead has ended. The emulator cannot tell."""

import re

import pytest

from cudaconvnet.engine import native
from cudaconvnet.engine.lowering import lower
from nets import example_net

WAIT, START = "wait_for_previous_kernel", "let_next_kernel_start"


def last_kernel(example, *overrides, mode="train", capability=90):
    engine, graph = native.load(), lower(example_net(example).with_overrides(overrides)).graph()
    gpu = engine.GpuProperties("a GPU", capability, 132, 227 << 10, 80 << 30)
    kernels = engine.planned_kernels(
        graph, engine.Settings(minibatch=128, precision="bf16"), engine.Goal(mode), gpu
    )
    return kernels[-2][1]  # the very last only packs the weights


def waits(text):
    return [WAIT in body for body in re.findall(r"(?s)update<S\d+>\(.*?\{(.*?)\}\);", text)]


def starts_next_early(text):
    return text.index(START) < text.index(WAIT)


def test_only_weights_that_the_chain_has_summed_are_updated_early():
    text = last_kernel("19pct")
    assert waits(text) == [False, False, *[True] * 6]
    assert starts_next_early(text)


@pytest.mark.parametrize(("overrides", "mode"), [(["*.clipNorm=1"], "train"), ([], "gradient")])
def test_whatever_stores_or_applies_a_whole_gradient_waits(overrides, mode):
    text = last_kernel("19pct", *overrides, mode=mode)
    assert set(waits(text)) == {True}
    assert not starts_next_early(text)


def test_an_update_waits_for_a_chain_that_still_reads_the_weights():
    frozen = [f"{layer}.{rate}=0" for layer in ("conv2", "conv3", "fc10") for rate in ("epsW", "epsB")]
    text = last_kernel("19pct", *frozen)
    assert waits(text) == [True, True]
    assert not starts_next_early(text)


def test_before_hopper_kernels_do_not_overlap():
    text = last_kernel("19pct", capability=80)
    assert WAIT not in text and START not in text
