"""A linear layer's training step on few rows, with the frozen part taken off its outputs and not its weight.

With C = V (M ⊙ (Vᵀ Δ U − kept)), the output is x (W₀ + Δ)ᵀ − (x U) Cᵀ. Of the four products as large as the weight
that a step needs, that swaps two for products as large as the batch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.rotation.views import Layer
from warpedit.rotation.wrappers import refuse_sharded


def offer_shortcut(layer: Layer) -> None:
    """For a layer that has just been parametrized, and so has a class of its own, which folding takes away."""
    kind = type(layer.module)
    stock = kind.forward
    if stock is not nn.Linear.forward and not (layer.view.transposed and stock.__qualname__ == "Conv1D.forward"):
        return

    def forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
        if args and isinstance(module, kind) and _pays(module, args[0]):
            return _output(module, args[0])
        return stock(module, *args, **kwargs)

    kind.forward = forward


def _pays(module: Any, x: Tensor) -> bool:
    """Calibration watches the weight itself, in eval mode. Low precision would leave some of the frozen part in."""
    if torch.compiler.is_compiling() or not module.training or x.is_nested or torch.is_autocast_enabled(x.device.type):
        return False
    chain = module.parametrizations.weight
    if len(chain) > 1 or chain.original.requires_grad or chain[0].full or chain[0].space.U is None:
        return False
    view = chain[0].space.view
    few = x.numel() // view.d * (2 * view.d + 3 * view.out) < 2 * view.size
    return few and x.dtype == chain.original.dtype == chain[0].delta.dtype


def _output(module: Any, x: Tensor) -> Tensor:
    chain = module.parametrizations.weight
    change, space = chain[0], chain[0].space
    refuse_sharded(change)
    weight, frozen = _Parts.apply(change.delta, chain.original, change.kept, space)
    return F.linear(x, weight, module.bias) - F.linear(x @ space.U[0], frozen)


class _Parts(torch.autograd.Function):
    """W₀ + Δ and C. Written by hand, their gradients are summed within a product, which saves two passes over Δ."""

    generate_vmap_rule = True

    @staticmethod
    def forward(delta: Tensor, original: Tensor, kept: Tensor, space: Any) -> tuple[Tensor, Tensor]:
        # Copying transposes in blocks, in a third of the time that adding would take.
        weight = original.T.contiguous() if space.view.transposed else original
        return weight + delta[0], space.frozen(delta @ space.U, kept)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.space = inputs[3]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        """Both were made for this step alone, so they may be overwritten."""
        weight, frozen = (gradient[None] for gradient in gradients)
        return weight.baddbmm_(ctx.space.frozen(frozen), ctx.space.U.mT), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0][0].clone(), ctx.space.frozen(tangents[0] @ ctx.space.U)[0]
