"""The parametrization that holds frozen coordinates still under any optimizer."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from warpedit.errors import WarpeditError
from warpedit.rotation.subspace import Subspace
from warpedit.rotation.views import Layer
from warpedit.rotation.wrappers import refuse_sharded
from warpedit.runtime import full_precision


class RotatedChange(nn.Module):
    """Adds a trainable change to a frozen weight W₀.

    With a full basis, `delta` is in rotated coordinates: W = W₀ + V where(M, kept, D) Uᵀ.
    With a compact one it is in the weight's own: W = W₀ + Δ − V (M ⊙ (Vᵀ Δ U − kept)) Uᵀ.

    The change starts at zero, so rotating alters no bit. A frozen coordinate is read from `kept`, never from
    `delta`, so neither weight decay nor old momentum can move it.
    """

    kept: Tensor

    def __init__(self, space: Subspace, weight: Tensor, parameter_order: list[str]) -> None:
        super().__init__()
        view = space.view
        dtype = torch.promote_types(weight.dtype, torch.float32)
        self.space = space
        self.full = space.rank == view.d
        self.parameter_order = parameter_order
        self.delta = nn.Parameter(weight.new_zeros((view.groups, view.out, view.d), dtype=dtype))
        self.register_buffer("kept", torch.zeros_like(space.mask, dtype=dtype))

    def forward(self, original: Tensor) -> Tensor:
        refuse_sharded(self)
        space = self.space
        with full_precision(original.device):
            if self.full:
                change = space.matrix(torch.where(space.mask, self.kept, self.delta))
            else:
                change = space.free_matrix(self.delta, self.kept)
            change = space.view.weight(change)
            if space.view.transposed:  # copying transposes in blocks, in a third of the time that adding would take
                change = change.contiguous()
            return _read_only((original + change).to(original.dtype))

    @torch.no_grad()
    def freeze(self, mask: Tensor) -> None:
        """Hold the coordinates in `mask` at their present values, beside those already held."""
        with full_precision(self.delta.device):
            present = self.delta if self.full else self.space.coordinates(self.delta)
        self.kept.copy_(torch.where(self.space.mask, self.kept, present))
        self.space.mask |= mask

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast to 16 bits, as by Trainer's `bf16_full_eval`, would round the change and the bases for good."""

        def without_rounding(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            is_rounded = converted.is_floating_point() and converted.itemsize < 4
            return tensor.to(converted.device, torch.float32) if is_rounded else converted

        return super()._apply(without_rounding, recurse)


def attach(layer: Layer, space: Subspace) -> None:
    change = RotatedChange(space, layer.weight, list(layer.module._parameters))
    parametrize.register_parametrization(layer.module, layer.attribute, change, unsafe=True)
    _offer_shortcut(layer)


def rotated_layers(model: nn.Module) -> list[tuple[Layer, RotatedChange]]:
    return [
        (Layer(name, module, attribute, chain[0].space.view), chain[0])
        for name, module in model.named_modules()
        for attribute, chain in getattr(module, "parametrizations", {}).items()
        if isinstance(chain[0], RotatedChange)
    ]


@torch.no_grad()
def detach(layer: Layer, change: RotatedChange) -> None:
    """Write the changed weight into the original parameter, and make the module plain again.

    `parametrize.remove_parametrizations` edits a class that deep copies share, which breaks the other
    copies, and it reorders the state dict. This touches only the one instance.
    """
    module = layer.module
    original = module.get_parameter(f"parametrizations.{layer.attribute}.original")
    original.copy_(layer.weight)
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    parameters = module._parameters | {layer.attribute: original}
    module._parameters = {name: parameters[name] for name in change.parameter_order} | parameters


class _AnyTensor(torch._C._TensorMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        # torch.testing compares two tensors only if one is an instance of the other's type.
        return isinstance(instance, Tensor)


class ReadOnlyWeight(Tensor, metaclass=_AnyTensor):
    """A rotated weight is computed at each use, so a write to it would vanish. This type refuses the write.

    Like nn.Parameter, it adds nothing to an operation, and what is computed from it is a plain tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise WarpeditError(
            "A rotated layer's weight is computed, so writing to it would have no effect. Call fold_model(model) first."
        )

    data = property(lambda self: self.detach().as_subclass(ReadOnlyWeight), _refuse)
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __setitem__ = _refuse

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


for _name in dir(Tensor):
    if _name.endswith("_") and not _name.startswith("_") and _name not in ("requires_grad_", "detach_"):
        setattr(ReadOnlyWeight, _name, ReadOnlyWeight._refuse)


def _read_only(weight: Tensor) -> Tensor:
    traced = torch.compiler.is_compiling() or type(weight) is not Tensor
    return weight if traced else weight.as_subclass(ReadOnlyWeight)


def _offer_shortcut(layer: Layer) -> None:
    """On few rows, let a linear layer take the frozen part off its outputs and not off its weight.

    With C = V (M ⊙ (Vᵀ Δ U − kept)), the output is x (W₀ + Δ)ᵀ − (x U) Cᵀ. Of the four products as large as the
    weight that a step needs, that swaps two for products as large as the batch. The layer has just been
    parametrized, so it has a class of its own, which folding takes away.
    """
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
    change = chain[0]
    space = change.space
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
