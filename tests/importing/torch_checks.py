"""Holds imported nets against PyTorch modules. Importing it skips a test where there is no PyTorch."""

import copy
import warnings

import numpy as np
import pytest

from cudaconvnet import Network
from cudaconvnet.cli import main as cli

torch = pytest.importorskip("torch")

CASES = 4
RATE = 64  # so that a step is far above the rounding of the weights
WITHOUT_CHANCE = {"Dropout": "p", "Dropout2d": "p", "StochasticDepth": "p", "DropPath": "drop_prob"}


def inputs(shape, cases=CASES, seed=1):
    return torch.randn(cases, *shape, generator=torch.Generator().manual_seed(seed))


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


def assert_same_outputs(net, module, shape):
    x = inputs(shape)
    with torch.no_grad():
        expected = logits(module.eval(), x).log_softmax(1).numpy()
    np.testing.assert_allclose(np.log(net.predict(x.numpy())), expected, atol=1e-3, rtol=0)


def without_chance(module):
    module = copy.deepcopy(module)
    for each in module.modules():
        if name := WITHOUT_CHANCE.get(type(each).__name__):
            setattr(each, name, 0.0)
    return module


def gradient_errors(module, shape, seed, **place):
    """Of one step, against float64: the worst tensor's relative error, ours and that of PyTorch's float32."""
    module, x, labels = without_chance(module), inputs(shape, seed=seed), torch.arange(CASES)
    plain = [f"*.{key}" for key in (f"epsW={RATE}", f"epsB={RATE}", "momW=0", "momB=0")]
    net = Network.from_torch(module, shape, minibatch=CASES, overrides=plain, **place)
    net.fit(x.numpy(), labels.numpy(), shuffle=False)
    stepped = copy.deepcopy(module)
    net.to_torch(stepped)
    single, double = copy.deepcopy(module).train(), copy.deepcopy(module).double().train()
    for twin, cases in (single, x), (double, x.double()):
        torch.nn.functional.cross_entropy(logits(twin, cases), labels).backward()
    ours, theirs = [], []
    wanted = {name: each.grad for name, each in double.named_parameters() if each.grad is not None}
    # A bias before a batch norm has no gradient but rounding.
    floor = 1e-3 * np.median([float(each.norm()) for each in wanted.values()])
    for name, gradient in wanted.items():
        found = (module.get_parameter(name).double() - stepped.get_parameter(name).double()).detach() / RATE
        size = max(float(gradient.norm()), floor)
        ours.append(float((found - gradient).norm()) / size)
        theirs.append(float((single.get_parameter(name).grad - gradient).norm()) / size)
    used = {binding[0] for binding in net._run.origin["bindings"].values() if binding}
    for name in filter(used.__contains__, dict(double.named_buffers())):
        torch.testing.assert_close(stepped.get_buffer(name), single.get_buffer(name), rtol=1e-3, atol=1e-4)
    return max(ours), max(theirs)


def assert_same_gradients(module, shape, **place):
    """Rounding sometimes moves a value across a ReLU's kink, in PyTorch too. A mistake shows always."""
    errors = []
    for seed in range(1, 5):
        ours, theirs = gradient_errors(module, shape, seed, **place)
        if ours < max(1e-4, 2 * theirs):
            return ours, theirs
        errors.append((ours, theirs))
    raise AssertionError(f"our gradients' errors, and PyTorch's: {errors}")


def through_onnx(module, shape, folder, dynamo, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), (inputs(shape, 1),), folder / "model.onnx", dynamo=dynamo, verbose=False, **options
        )
    assert cli.main(["import", str(folder / "model.onnx"), "-o", str(folder / "net")]) == 0
    return Network.load(folder / "net", device="cpu")
