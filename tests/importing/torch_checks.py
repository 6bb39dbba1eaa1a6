"""Holds imported nets against PyTorch modules. Importing it skips a test where there is no PyTorch."""

import copy
import warnings
from unittest import mock

import numpy as np
import pytest

from cudaconvnet import Network
from cudaconvnet.cli import main as cli

torch = pytest.importorskip("torch")

CASES = 4
RATE = 64  # so that a step is far above the rounding of the weights
WITHOUT_CHANCE = {"Dropout": "p", "Dropout2d": "p", "StochasticDepth": "p", "DropPath": "drop_prob"}


def inputs(shape, cases=CASES):
    return torch.randn(cases, *shape, generator=torch.Generator().manual_seed(1))


def logits(module, x):
    result = module(x)
    return result[0] if isinstance(result, tuple) else result


def as_if_trained(module, shape):
    """New modules have biases of 0, and scales of 1 or 0, which would hide mistakes."""
    torch.manual_seed(0)
    norms = [each for each in module.modules() if getattr(each, "track_running_stats", False)]
    momenta = [norm.momentum for norm in norms]
    with torch.no_grad():
        for name, values in module.named_parameters():
            if values.numel() == max(values.shape, default=1) and name.endswith("bias"):
                values.normal_(0, 0.1)
            elif values.numel() == max(values.shape, default=1):
                values.uniform_(0.3, 0.9)
        for norm in norms:
            norm.momentum = 1.0
        module.train()(torch.randn(CASES, *shape))
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
            norm.running_var += 0.1 * norm.running_var.mean()
    return module.eval()


def assert_same_outputs(net, module, shape, for_net=lambda x: x):
    x = inputs(shape)
    with torch.no_grad():
        expected = logits(module.eval(), x).log_softmax(1).numpy()
    np.testing.assert_allclose(np.log(net.predict(for_net(x.numpy()))), expected, atol=1e-3, rtol=0)


def without_chance(module):
    module = copy.deepcopy(module)
    for each in module.modules():
        setattr(each, WITHOUT_CHANCE.get(type(each).__name__, "drop_rate"), 0.0)  # as timm's models have it
    return module


def gradient_error(module, shape, **place):
    """Of one step, against PyTorch's in float64: the worst tensor's, relative to its norm."""
    module, x, labels = without_chance(module), inputs(shape), torch.arange(CASES)
    plain = [f"*.{key}" for key in (f"epsW={RATE}", f"epsB={RATE}", "momW=0", "momB=0")]
    net = Network.from_torch(module, shape, minibatch=CASES, overrides=plain, **place)
    net.fit(x.numpy(), labels.numpy(), shuffle=False)
    stepped, exact = copy.deepcopy(module), copy.deepcopy(module).double().train()
    net.to_torch(stepped)
    torch.nn.functional.cross_entropy(logits(exact, x.double()), labels).backward()
    wanted = {name: each.grad for name, each in exact.named_parameters() if each.grad is not None}
    # A bias before a batch norm has no gradient but rounding.
    floor, errors = 1e-2 * np.mean([float(each.norm()) for each in wanted.values()]), []
    for name, gradient in wanted.items():
        found = (module.get_parameter(name).double() - stepped.get_parameter(name).double()).detach() / RATE
        errors.append(float((found - gradient).norm()) / max(float(gradient.norm()), floor))
    used = {binding[0] for binding in net._run.origin["bindings"].values() if binding}
    for name in filter(used.__contains__, dict(exact.named_buffers())):
        torch.testing.assert_close(
            stepped.get_buffer(name), exact.get_buffer(name).float(), rtol=1e-3, atol=1e-4
        )
    return max(errors)


def assert_same_gradients(module, shape, **place):
    """Returns our error, and that without kinks if it was needed.

    In a deep net, rounding moves some value across the kink of a ReLU or a maximum, in PyTorch too, and
    gradients then differ by percents. That could hide a mistake, so a smooth twin must agree closely.
    """
    error = gradient_error(module, shape, **place)
    if error < 1e-3:
        return (error,)

    def smooth(x, *_, **__):
        return torch.nn.functional.silu(x)

    def average(x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, **_):
        return torch.nn.functional.avg_pool2d(x, kernel_size, stride, padding, ceil_mode, False)

    neurons = dict.fromkeys(("relu", "hardtanh", "leaky_relu"), smooth)
    with mock.patch.multiple(torch.nn.functional, max_pool2d=average, **neurons):
        smoothed = gradient_error(module, shape, **place)
    assert error < 0.15 and smoothed < 1e-3, (error, smoothed)
    return error, smoothed


def through_onnx(module, shape, folder, dynamo, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), (inputs(shape, 1),), folder / "model.onnx", dynamo=dynamo, verbose=False, **options
        )
    assert cli.main(["import", str(folder / "model.onnx"), "-o", str(folder / "net")]) == 0
    return Network.load(folder / "net", device="cpu")
