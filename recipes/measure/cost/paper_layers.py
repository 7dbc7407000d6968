"""WaRP as the paper describes its implementation, kept as the baseline for speed.

Each rotated layer is three layers (Uᵀ, the masked W̃, V), everything is float32, the whole network runs at
every step, and each basis is whole. Layers before the rotated ones take no gradient.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Loss = Callable[[Tensor, Tensor], Tensor]


class ThreeLayers(nn.Module):
    def __init__(self, layer: Any, U: Tensor) -> None:
        super().__init__()
        self.layer = layer
        self.scoring = False
        self.U = nn.Buffer(U)
        self.V = nn.Buffer(torch.eye(len(layer.weight), device=U.device))
        self.coordinates = nn.Parameter(layer.weight.detach().flatten(1) @ U)
        self.mask = nn.Buffer(torch.zeros_like(self.coordinates, dtype=torch.bool))
        self.filters = nn.Buffer(U.T.reshape(-1, *layer.weight.shape[1:]).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        free = self.coordinates
        W = free if self.scoring else torch.where(self.mask, free.detach(), free)
        if isinstance(layer, nn.Linear):
            return F.linear(F.linear(F.linear(x, self.filters), W), self.V, layer.bias)
        x = F.conv2d(x, self.filters, None, layer.stride, layer.padding, layer.dilation)
        return F.conv2d(F.conv2d(x, W[..., None, None]), self.V[..., None, None], layer.bias)

    def folded(self) -> Tensor:
        """The tuned weight. Only the change is rotated back: W U Uᵀ differs from W by more than a short tuning does."""
        weight = self.layer.weight.detach()
        change = self.coordinates.detach() - weight.flatten(1) @ self.U
        return weight + (self.V @ change @ self.U.T).reshape(weight.shape)


@torch.no_grad()
def second_moments(model: nn.Module, names: list[str], batches: Iterable[Tensor]) -> dict[str, Tensor]:
    moments: dict[str, Any] = dict.fromkeys(names, 0)
    layers = {model.get_submodule(name): name for name in names}

    def gather(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        if isinstance(layer, nn.Conv2d):
            x = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT  # type: ignore[arg-type]
        rows = x.flatten(0, -2)
        moments[layers[layer]] += rows.T @ rows

    hooks = [layer.register_forward_pre_hook(gather) for layer in layers]
    for batch in batches:
        model(batch)
    for hook in hooks:
        hook.remove()
    return moments


def rotate(model: nn.Module, moments: dict[str, Tensor]) -> dict[str, ThreeLayers]:
    model.requires_grad_(False)
    layers = {}
    for name, moment in moments.items():
        basis = torch.linalg.eigh(moment.double()).eigenvectors.float()
        layers[name] = ThreeLayers(model.get_submodule(name), basis)
        model.set_submodule(name, layers[name])
    return layers


def score(layers: dict[str, ThreeLayers], loss: Loss, batches: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
    coordinates = [layer.coordinates for layer in layers.values()]
    scores = [torch.zeros_like(one) for one in coordinates]
    for layer in layers.values():
        layer.scoring = True
    for inputs, labels in batches:
        for total, gradient in zip(scores, torch.autograd.grad(loss(inputs, labels), coordinates), strict=True):
            total += gradient.abs()
    for layer in layers.values():
        layer.scoring = False
    return scores


def grow_masks(layers: dict[str, ThreeLayers], scores: list[Tensor], fraction: float) -> None:
    flat = torch.cat([one.flatten() for one in scores])
    threshold = flat.kthvalue(len(flat) - round(fraction * len(flat))).values
    for layer, one in zip(layers.values(), scores, strict=True):
        layer.mask.logical_or_(one > threshold)


def tune(layers: dict[str, ThreeLayers], loss: Loss, inputs: Tensor, labels: Tensor, steps: int, lr: float) -> None:
    optimizer = torch.optim.SGD([layer.coordinates for layer in layers.values()], lr, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(inputs, labels).backward()
        optimizer.step()
