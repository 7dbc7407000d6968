"""The papers' small ResNets, registered with timm so that the timm backbone serves them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from timm.models import build_model_with_cfg, register_model
from timm.models.resnet import BasicBlock, downsample_conv
from torch import Tensor, nn

NAMES = ("warpedit_resnet20", "warpedit_resnet18", "warpedit_resnet12")

_CIFAR = {
    "input_size": (3, 32, 32),
    "crop_pct": 1.0,
    "interpolation": "bilinear",
    "mean": (0.507, 0.487, 0.441),
    "std": (0.267, 0.256, 0.276),
}
default_cfgs = dict.fromkeys(NAMES, _CIFAR)  # timm reads this name


class SmallResNet(nn.Module):
    def __init__(self, stem: nn.Module, stages: Sequence[nn.Module], width: int, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.stem = stem
        self.stages = nn.Sequential(*stages)
        self.fc = nn.Linear(width, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def get_classifier(self) -> nn.Module:
        return self.fc

    def forward(self, pixels: Tensor) -> Tensor:
        return self.fc(self.stages(self.stem(pixels)).mean((2, 3)))


class _TripleBlock(nn.Module):
    """ResNet-12's block: three 3×3 convolutions, a projected shortcut, and max pooling."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_conv_norm(inputs, width, 3), nn.LeakyReLU(0.1),
            *_conv_norm(width, width, 3), nn.LeakyReLU(0.1),
            *_conv_norm(width, width, 3),
        )  # fmt: skip
        self.shortcut = nn.Sequential(*_conv_norm(inputs, width, 1))
        self.finish = nn.Sequential(nn.LeakyReLU(0.1), nn.MaxPool2d(2))

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.body(x) + self.shortcut(x))


def _conv_norm(inputs: int, width: int, kernel: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, width, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(width)]


def _basic(widths: Sequence[int], depth: int, num_classes: int) -> SmallResNet:
    stages = []
    for inputs, width in pairwise([widths[0], *widths]):
        shortcut = downsample_conv(inputs, width, 1, stride=2) if inputs != width else None
        first = BasicBlock(inputs, width, stride=2 if shortcut else 1, downsample=shortcut)
        stages.append(nn.Sequential(first, *(BasicBlock(width, width) for _ in range(depth - 1))))
    return SmallResNet(nn.Sequential(*_conv_norm(3, widths[0], 3), nn.ReLU()), stages, widths[-1], num_classes)


def _registered(name: str, build: Callable[[int], SmallResNet], pretrained: bool, **options: Any) -> Any:
    return build_model_with_cfg(lambda num_classes=100, **_: build(num_classes), name, pretrained, **options)


@register_model
def warpedit_resnet20(pretrained: bool = False, **options: Any) -> Any:
    """Three stages of 16, 32 and 64 channels."""
    return _registered("warpedit_resnet20", lambda n: _basic((16, 32, 64), 3, n), pretrained, **options)


@register_model
def warpedit_resnet18(pretrained: bool = False, **options: Any) -> Any:
    """ResNet-18 with a 3×3 stem and no max pooling, for 32 px images."""
    return _registered("warpedit_resnet18", lambda n: _basic((64, 128, 256, 512), 2, n), pretrained, **options)


@register_model
def warpedit_resnet12(pretrained: bool = False, **options: Any) -> Any:
    """Four blocks of 64, 160, 320 and 640 channels."""

    def build(classes: int) -> SmallResNet:
        blocks = [_TripleBlock(*pair) for pair in pairwise((3, 64, 160, 320, 640))]
        return SmallResNet(nn.Identity(), blocks, 640, classes)

    return _registered("warpedit_resnet12", build, pretrained, **options)
