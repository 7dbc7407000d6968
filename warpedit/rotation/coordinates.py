"""The parametrization that holds frozen coordinates still under any optimizer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from warpedit.rotation.modes import remove_hook
from warpedit.rotation.read_only import read_only
from warpedit.rotation.shortcut import offer_shortcut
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
            return read_only((original + change).to(original.dtype))

    @torch.no_grad()
    def freeze(self, mask: Tensor) -> None:
        """Hold the coordinates in `mask` at their present values, beside those already held."""
        with full_precision(self.delta.device):
            present = self.delta if self.full else self.space.coordinates(self.delta)
        self.kept.copy_(torch.where(self.space.mask, self.kept, present))
        self.space.mask |= mask


def attach(layer: Layer, space: Subspace) -> None:
    change = RotatedChange(space, layer.weight, list(layer.module._parameters))
    parametrize.register_parametrization(layer.module, layer.attribute, change, unsafe=True)
    offer_shortcut(layer)
    layer.module.register_state_dict_post_hook(_add_stock_key)
    layer.module.register_load_state_dict_pre_hook(_read_stock_key)


@torch.no_grad()
def _add_stock_key(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """With the folded weight under its stock key, a checkpoint also loads as the plain model that was trained."""
    for attribute in module.parametrizations:
        state[prefix + attribute] = getattr(module, attribute).detach()


def _read_stock_key(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A rotated checkpoint is read from its own keys. A plain one gives a new W₀, under the present masks."""
    for attribute, chain in module.parametrizations.items():
        weight, own = state.pop(prefix + attribute, None), f"{prefix}parametrizations.{attribute}."
        if weight is not None and f"{own}original" not in state:
            change = chain[0]
            state.update(chain.state_dict(prefix=own))
            state[f"{own}original"] = weight
            state[f"{own}0.delta"], state[f"{own}0.kept"] = (
                torch.zeros_like(change.delta),
                torch.zeros_like(change.kept),
            )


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
    remove_hook(module._state_dict_hooks, _add_stock_key)
    remove_hook(module._load_state_dict_pre_hooks, _read_stock_key)
    parameters = module._parameters | {layer.attribute: original}
    module._parameters = {name: parameters[name] for name in change.parameter_order} | parameters
