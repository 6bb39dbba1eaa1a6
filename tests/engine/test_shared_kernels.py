"""A kernel's text depends only on what it computes, so equal layers compile once."""

import re

import pytest
from test_example_kernels import GPUS, compile_for

from cudaconvnet.engine import native
from oracle.builder import Builder

RESNET_50 = (3, 4, 6, 3)


def resnet(blocks, prefix="layer"):
    """Of bottleneck blocks, on 224x224 images."""
    graph, shapes = native.load().Graph(), []

    def add(op, inputs, shape=None, **fields):
        shapes.append(shape or shapes[inputs[0]])
        return graph.add(op, f"{prefix}{len(shapes)}", inputs, shapes[-1], **fields)

    def param(channels, trainable=True, **extents):
        return graph.param(f"{prefix}{len(shapes)}", channels=channels, trainable=trainable, **extents)

    def conv(x, filters, size, stride=1):
        channels, side, _ = shapes[x]
        weights, window = param(channels, taps=size**2, filters=filters), (size, stride, -(size // 2))
        return add(
            "conv", [x], (filters, side // stride, side // stride), weights=weights, y=window, x=window
        )

    def conv_norm(x, filters, *window):
        params = {"mean": param(filters, False), "variance": param(filters, False)}
        params |= {"scale": param(filters), "bias": param(filters)}
        return add("batch_norm", [conv(x, filters, *window)], epsilon=1e-5, keep=0.9, **params)

    def relu(x):
        return add("neuron", [x], function="relu")

    x = add("input", [], (3, 224, 224), source=0, element="uint8", stored=(3, 224, 224))
    x = add("pool", [relu(conv_norm(x, 64, 7, 2))], (64, 56, 56), pooling="max", y=(3, 2, -1), x=(3, 2, -1))
    for stage, count in enumerate(blocks):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage > 0 and block == 0 else 1
            y = conv_norm(relu(conv_norm(relu(conv_norm(x, width, 1)), width, 3, stride)), 4 * width, 1)
            shortcut = conv_norm(x, 4 * width, 1, stride) if block == 0 else x
            x = relu(add("sum", [y, shortcut], coefficients=[1, 1]))
    x = add("pool", [x], (2048, 1, 1), pooling="average", y=(7, 7, 0), x=(7, 7, 0))
    probabilities = add("softmax", [add("bias", [conv(x, 1000, 1)], biases=param(1000))])
    add("logistic_cost", [add("input", [], (1, 1, 1), source=1), probabilities], (2, 1, 1))
    return graph


def planned(graph, gpu="sm_90a", mode="train"):
    engine = native.load()
    settings, target = engine.Settings(minibatch=128, precision="bf16"), engine.GpuProperties(*GPUS[gpu])
    return [kernel[:2] for kernel in engine.planned_kernels(graph, settings, engine.Goal(mode), target)]


@pytest.mark.parametrize("mode", ["train", "test"])
def test_a_deeper_resnet_with_other_names_needs_no_other_kernel(mode):
    def of_layers(graph):
        """Without the grouped kernels, which each take whichever layers come together."""
        return {text for _, text in planned(graph, mode=mode) if "find_problem<" not in text}

    assert of_layers(resnet((3, 8, 12, 3), "other")) == of_layers(resnet(RESNET_50))


def test_most_of_resnet_50s_launches_share_a_kernel():
    kernels = planned(resnet(RESNET_50))
    assert len(set(kernels)) < len(kernels) / 2


@pytest.mark.parametrize("gpu", ["sm_90a", "sm_120"])
def test_resnet_50_compiles(gpu, request):
    if not request.config.getoption("compile_examples"):
        pytest.skip("this takes minutes; it runs with --compile-examples")
    target = native.load().GpuProperties(*GPUS[gpu])
    logs = compile_for(target, sorted(set(planned(resnet(RESNET_50), gpu))))
    # A spill costs only speed. A few tiled epilogues have a small one.
    spilled = max(int(size) for log in logs for size in re.findall(r"(\d+) bytes spill", log))
    assert spilled <= 128


def test_a_kernel_with_more_arrays_than_slots(float32_backend):
    net = Builder(2)
    x = net.image((8, 1, 1))
    for _ in range(500):
        x = net.bias(x)
    float32_backend.check(net, exact=True, mode="test", outputs=(x,))


def test_a_net_that_only_predicts_holds_neither_masters_nor_momentum():
    engine, graph, weights = native.load(), resnet(RESNET_50), 25.6e6
    settings, gpu = engine.Settings(minibatch=1, precision="bf16"), engine.GpuProperties(*GPUS["sm_90a"])
    assert 2 * weights < engine.planned_memory(graph, settings, [engine.Goal("test")], gpu) < 2.5 * weights
    assert engine.planned_memory(graph, settings, [engine.Goal("train")], gpu) > 10 * weights
