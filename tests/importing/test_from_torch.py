"""`Network.from_torch` and `to_torch` on small modules, each with something that is easy to get wrong."""

import copy
import random

import numpy as np
import pytest
from torch_checks import (
    as_if_trained,
    assert_same_gradients,
    assert_same_outputs,
    inputs,
    through_onnx,
    torch,
)

from cudaconvnet import ConvnetError, ConvnetWarning, Network

nn, F = torch.nn, torch.nn.functional
SHAPE = (3, 9, 10)


class Around(nn.Module):
    """A convolution, then `middle(self, x)`, which may use the named parts, then a classifier."""

    def __init__(self, middle, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.head = nn.Conv2d(3, 6, 3, padding=1), middle, nn.LazyLinear(5)
        for name, part in parts.items():
            setattr(self, name, part)
        self(torch.zeros(2, *SHAPE))

    def forward(self, x):
        x = self.middle(self, self.first(x))
        return self.head(x.reshape(x.size(0), -1))


def of(*parts):
    return Around(lambda m, x: m.body(x), body=nn.Sequential(*parts))


def in_place(m, x):
    y = m.conv(F.relu(x, inplace=True))
    y += x  # which the ReLU has changed
    return y.mul_(0.5)


def spelt_layer_norm(m, x):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return m.gain[:, None, None] * ((x - mean) / torch.sqrt(variance + 1e-6)) + m.shift.view(1, -1, 1, 1)


def excited(m, x):
    cases, channels, _, _ = x.shape
    gate = m.fc(F.adaptive_avg_pool2d(x, 1).view(cases, channels)).sigmoid()
    return x * gate.view(cases, channels, 1, 1).expand_as(x)


def vector(size=6):
    return nn.Parameter(torch.ones(size))


MODULES = {
    "in place": lambda: Around(in_place, conv=nn.Conv2d(6, 6, 1)),
    "flattened channels last": lambda: Around(lambda m, x: x.permute(0, 2, 3, 1)),
    "linear on tokens": lambda: Around(
        lambda m, x: m.fc(m.norm(x.flatten(2).transpose(1, 2))).mean(1),
        fc=nn.Linear(6, 4),
        norm=nn.LayerNorm(6),
    ),
    "matrix product": lambda: Around(
        lambda m, x: x.mean(3).mean(2) @ m.w.t(), w=nn.Parameter(torch.randn(4, 6))
    ),
    "spelt layer norm": lambda: Around(spelt_layer_norm, gain=vector(), shift=vector()),
    "subtracted parameter": lambda: Around(lambda m, x: x.relu() - m.shift.view(6, 1, 1), shift=vector()),
    "squeeze and excite": lambda: Around(excited, fc=nn.Linear(6, 6)),
    "shared filters": lambda: Around(
        lambda m, x: m.conv(m.conv(x).tanh()), conv=nn.Conv2d(6, 6, 1, bias=False)
    ),
    "shortcut of zeros": lambda: Around(lambda m, x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 7, 2))),
    "channels reversed": lambda: Around(lambda m, x: x[:, [5, 4, 0, 1]].flip(3)),
    "maxout": lambda: Around(lambda m, x: torch.max(*x.chunk(2, dim=1))),
    "same padding": lambda: of(nn.Conv2d(6, 4, (2, 3), padding="same", dilation=(1, 2), groups=2)),
    "explicit padding": lambda: of(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(6, 12, 3, 2, groups=6)),
    "pools": lambda: of(
        nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 2, 1, True)
    ),
    "adaptive pools": lambda: of(nn.AdaptiveAvgPool2d((4, None)), nn.AdaptiveMaxPool2d(2)),
    "norms": lambda: of(
        nn.GroupNorm(2, 6),
        nn.ChannelShuffle(3),
        nn.InstanceNorm2d(6, affine=True),
        nn.LocalResponseNorm(3, 1, k=2),
    ),
    "batch norms": lambda: of(
        nn.BatchNorm2d(6, affine=False), nn.Flatten(), nn.BatchNorm1d(540, momentum=0.3)
    ),
    "neurons": lambda: of(nn.LeakyReLU(0.2), nn.GELU("tanh"), nn.Hardtanh(-0.1, 0.5), nn.Hardswish(True)),
    "dropout": lambda: of(nn.Dropout2d(0.25), nn.Dropout(0.5, inplace=True)),
}


@pytest.mark.parametrize("name", MODULES)
def test_outputs_and_gradients_agree(name):
    module = as_if_trained(MODULES[name](), SHAPE)
    assert_same_outputs(Network.from_torch(module, SHAPE, device="cpu"), module, SHAPE)
    assert_same_gradients(module, SHAPE, device="cpu")


@pytest.mark.parametrize(("opset", "dynamo"), [(11, False), (17, False), (None, True)])
@pytest.mark.parametrize("name", [name for name in MODULES if name not in {"adaptive pools", "norms"}])
def test_the_same_modules_come_in_through_onnx(name, opset, dynamo, tmp_path):
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    module = as_if_trained(MODULES[name](), SHAPE)
    axes = {} if dynamo else {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    assert_same_outputs(
        through_onnx(module, SHAPE, tmp_path, dynamo, opset_version=opset, **axes), module, SHAPE
    )


def test_the_module_and_the_random_numbers_are_left_as_they_were():
    module = MODULES["batch norms"]().double().train()
    module.body[0].eval()
    before, chance = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        Network.from_torch(nn.DataParallel(module), SHAPE)
    assert [each.training for each in module.body] == [False, True, True]
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), chance) and not module._forward_hooks


class DropPath(nn.Identity):
    drop_prob = 0.125


def test_names_norms_and_dropout_are_kept():
    parts = {"bn": nn.BatchNorm2d(6, eps=1e-3, momentum=0.01), "drop": nn.Dropout(0.3), "path": DropPath()}
    module = Around(lambda m, x: x + m.path(m.drop(x)) + m.bn(x), **parts)
    net = Network.from_torch(module, SHAPE, label_names="abcde")
    layers = net._run.net
    assert net.layers == (
        "data",
        "first",
        "drop",
        "path",
        "add",
        "bn",
        "add_2",
        "head",
        "probs",
        "labels",
        "logprob",
    )
    assert layers["add"].inputs == ("first", "path") and layers["bn"].inputs == ("first",)
    assert (layers["drop"].keep, layers["path"].keep, layers["bn"].keep, layers["bn"].epsilon) == (
        0.7,
        0.875,
        0.99,
        1e-3,
    )
    assert (layers["path"].type, net.label_names) == ("droppath", tuple("abcde"))


def in_training(change, **parts):
    return Around(lambda m, x: x + (change(m, x.tanh()) if m.training else x.tanh()), **parts)


def mask(x, *extents):
    return x.new_empty(len(x), *extents).bernoulli_(0.75).div_(0.75)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda m, x: F.dropout(x, 0.25), "dropout"),
        (lambda m, x: m.drop(x), "dropout"),
        (lambda m, x: x * mask(x, *x.shape[1:]), "dropout"),
        (lambda m, x: x * mask(x, 6, 1, 1), "dropout"),
        (lambda m, x: mask(x, 1, 1, 1) * x, "droppath"),
        (lambda m, x: x.div(0.75) * (0.75 + torch.rand(len(x), 1, 1, 1)).floor_(), "droppath"),
        (lambda m, x: x * (torch.rand_like(x) > 0.25).float() / 0.75, "dropout"),
        (lambda m, x: x / 0.75 * torch.bernoulli(torch.full((len(x), 1, 1, 1), 0.75)), "droppath"),
    ],
)
def test_dropout_that_runs_only_in_training_is_kept_however_it_is_spelt(change, kind):
    module = in_training(change, drop=nn.Dropout(0.25))
    net = Network.from_torch(module, SHAPE, device="cpu")
    assert [(each.type, each.keep) for each in net._run.net.layers if "drop" in each.type] == [(kind, 0.75)]
    assert_same_outputs(net, module, SHAPE)


def test_dropout_that_is_never_on_is_left_out():
    assert "dropout" not in Network.from_torch(Around(lambda m, x: F.dropout(x, 0.5, False)), SHAPE).cfg


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn(x.shape[1], 1, 1) if self.training else x


class WithAuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aux = of(nn.ReLU()), of(nn.Tanh())

    def forward(self, x):
        return (self.main(x), self.aux(x)) if self.training else self.main(x)


class FixedNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (WithAuxiliaryHead, "all outputs but the first, and so aux$"),
        (lambda: of(Noise(), nn.ReLU(), Noise()), r"what body\.0, body\.2 \(Noise\) does only then$"),
        (lambda: in_training(lambda m, x: x * mask(x, 1, 9, 10)), r"what Around\.forward does"),
        (lambda: in_training(lambda m, x: x * (torch.rand_like(x) > 0.5)), r"what Around\.forward does"),
        (lambda: in_training(lambda m, x: 0 * x if torch.rand(1).item() > 2 else x), "Around.forward"),
        (lambda: in_training(lambda m, x: 0 * x if random.random() > 2 else x), "Python's or NumPy's"),
        (lambda: in_training(lambda m, x: 2 * x), r"what Around\.forward does"),
        (lambda: of(FixedNorm(6)), r"body\.0 \(FixedNorm\) learns with its statistics fixed"),
    ],
)
def test_the_rest_of_what_runs_only_in_training_is_named(make, message):
    module = make()
    with pytest.warns(ConvnetWarning, match=message):
        net = Network.from_torch(module, SHAPE, device="cpu")
    assert_same_outputs(net, module, SHAPE)


def test_buffers_are_not_trained_and_the_input_is_prepared_by_the_data_layer():
    class Prepared(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.tensor([120.0, 110, 100]).view(3, 1, 1))
            self.register_buffer("factor", torch.arange(1.0, 7).view(6, 1, 1))
            self.net = Around(lambda m, x: x)
            self.unused = nn.Linear(2, 2)

        def forward(self, x):
            x = self.net.first((x - self.mean) / 64) * self.factor
            return {"logits": self.net.head(x.flatten(1))}

    module = Prepared()
    net = Network.from_torch(module, SHAPE)
    assert "mean=120,110,100\ndeviation=64,64,64" in net.cfg
    net.fit(inputs(SHAPE).numpy(), np.arange(4))
    net.to_torch(module)
    assert module.factor.ravel().tolist() == [1, 2, 3, 4, 5, 6]


def test_frozen_parameters_stay_so_unless_all_are():
    module = MODULES["in place"]()
    for frozen, expected in (module.first, {"conv", "head"}), (module, {"first", "conv", "head"}):
        frozen.requires_grad_(False)
        net = Network.from_torch(module, SHAPE)
        before = net.get_weights()
        net.fit(inputs(SHAPE).numpy(), np.arange(4))
        changed = {key for key, values in net.get_weights().items() if (values != before[key]).any()}
        assert {key.partition("/")[0] for key in changed} == expected


def test_weights_go_back_after_saving_and_only_into_a_module_that_they_fit(tmp_path):
    module = MODULES["flattened channels last"]()
    net = Network.from_torch(module, SHAPE)
    net.fit(inputs(SHAPE).numpy(), np.arange(4), rate_factor=100)
    net.save(tmp_path / "net")
    Network.load(tmp_path / "net").to_torch(module)
    assert_same_outputs(net, module, SHAPE)
    for other, message in (
        (MODULES["maxout"](), "head.weight is"),
        (MODULES["in place"](), "no weights for conv"),
    ):
        before = copy.deepcopy(other.state_dict())
        with pytest.raises(ConvnetError, match=message):
            net.to_torch(other)
        torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)


def through_a_view(m, x):
    x[:, :2].relu_()
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: of(nn.ReLU(), nn.ELU()), r"`elu` in the module body\.1 \(ELU\): no layer does that"),
        (lambda: of(nn.ConvTranspose2d(6, 6, 2)), "`conv_transpose2d` in the module body.0"),
        (lambda: of(nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect")), "not 'reflect'"),
        (lambda: of(nn.BatchNorm2d(6, track_running_stats=False)), "no running statistics"),
        (lambda: of(nn.utils.parametrizations.spectral_norm(nn.Conv2d(6, 6, 1))), "of the parameter body.0"),
        (lambda: Around(lambda m, x: x if x.max() > 0 else -x), r"`max` in Around\.forward"),
        (lambda: Around(lambda m, x: x * x.tolist()[0][0][0][0]), "reads or sets the values"),
        (lambda: Around(lambda m, x: x - x.mean(0)), "across the cases"),
        (lambda: Around(lambda m, x: x.flip(0)), "across the cases"),
        (lambda: Around(through_a_view), "changed in place"),
        (lambda: Around(lambda m, x: m.conv(m.conv(x)), conv=nn.Conv2d(6, 6, 1)), "conv.bias is used twice"),
        (lambda: Around(lambda m, x: x * m.gain, gain=vector(1)), "one value for each channel"),
        (lambda: Around(lambda m, x: x / m.gain.view(6, 1, 1), gain=vector()), "hold its parameter as it is"),
        (lambda: nn.Conv2d(4, 4, 1), r"fails on an input of shape \(2, 3, 9, 10\)"),
        (lambda: "resnet18", "expected a torch.nn.Module, not str"),
    ],
)
def test_what_cannot_come_in_is_named_with_its_place(make, message):
    with pytest.raises(ConvnetError, match=message):
        Network.from_torch(make(), SHAPE)
