"""Today's nets as a PyTorch user has them: timm's module where there is one, and a fused optimiser."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from .cases import Case


def _conv(channels: int, filters: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)


def _norm_relu(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU()]


def _classifier(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


class _Residual(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = width // channels
        first = [_conv(channels, width, 3, stride), *_norm_relu(width)]
        self.branch = nn.Sequential(*first, _conv(width, width, 3), nn.BatchNorm2d(width))
        projection = [_conv(channels, width, 1, stride), nn.BatchNorm2d(width)] if stride > 1 else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.branch(x) + self.shortcut(x))


class _Dense(nn.Module):
    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        narrowing = [*_norm_relu(channels), _conv(channels, 4 * growth, 1)]
        self.branch = nn.Sequential(*narrowing, *_norm_relu(4 * growth), _conv(4 * growth, growth, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, self.branch(x)], 1)


def resnet20(classes: int, width: int = 16) -> nn.Module:
    widths = [width << block // 3 for block in range(9)]
    blocks = map(_Residual, [width, *widths], widths)
    return nn.Sequential(_conv(3, width, 3), *_norm_relu(width), *blocks, *_classifier(widths[-1], classes))


def plain6(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels, width in [(3, 32), (32, 64), (64, 128)]:
        layers += [_conv(channels, width, 3), *_norm_relu(width), _conv(width, width, 3), *_norm_relu(width)]
        layers += [nn.MaxPool2d(2)] * (width < 128)
    return nn.Sequential(*layers, *_classifier(128, classes))


def densenet40(classes: int, growth: int = 12) -> nn.Module:
    channels, layers = 2 * growth, [_conv(3, 2 * growth, 3)]
    for stage in range(3):
        layers += [_Dense(channels + i * growth, growth) for i in range(6)]
        channels += 6 * growth
        layers += _norm_relu(channels)
        if stage < 2:
            layers += [_conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
    return nn.Sequential(*layers, *_classifier(channels, classes))


SMALL: dict[str, Callable[..., nn.Module]] = {net.__name__: net for net in (resnet20, plain6, densenet40)}


def module_of(case: Case) -> nn.Module:
    assert case.native and case.classes
    name, options = case.native.name, dict(case.native.options)
    if name in SMALL:
        return SMALL[name](case.classes, **options)
    import timm

    module: nn.Module = timm.create_model(name, num_classes=case.classes, **options)
    return module


class Native:
    """One minibatch of random pictures, and a module that learns from it or scores it."""

    def __init__(self, case: Case, device: torch.device) -> None:
        assert case.native and case.classes
        self.module = (
            module_of(case).to(device, memory_format=torch.channels_last).train(case.mode == "train")
        )
        self.pixels = torch.randint(256, (case.minibatch, *case.inputs[0]), dtype=torch.uint8, device=device)
        self.pixels = self.pixels.contiguous(memory_format=torch.channels_last)
        self.labels = torch.randint(case.classes, (case.minibatch,), device=device)
        weights = self.module.parameters()
        self.optimiser: torch.optim.Optimizer = (
            torch.optim.AdamW(weights, 1e-4, fused=True, capturable=device.type == "cuda")
            if case.native.adamw
            else torch.optim.SGD(weights, 0.01, momentum=0.9, weight_decay=1e-4, fused=True)
        )

    def objective(self) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.pixels.is_cuda):
            return functional.cross_entropy(self.module((self.pixels - 127.5) / 64), self.labels)

    def step(self, objective: Callable[[], torch.Tensor]) -> torch.Tensor:
        with torch.set_grad_enabled(self.module.training):
            loss = objective()
        if self.module.training:
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
        return loss.detach()
