"""State dicts of a rotated model. They load into the stock model too, and back exactly however they were stored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError, listing
from warpedit.rotation.coordinates import rotated_layers
from warpedit.rotation.modes import remove_hook
from warpedit.rotation.views import Layer

_ARRIVALS = "_warpedit_arrivals"
_ROTATION_KEY = re.compile(r"parametrizations\.\w+\.0\.(delta|space\.V)$")


def add_checkpoint_hooks(model: nn.Module, layers: Sequence[Layer]) -> None:
    model.register_load_state_dict_pre_hook(_read_model)
    for layer in layers:
        layer.module.register_state_dict_post_hook(_add_stock_key)
        layer.module.register_load_state_dict_pre_hook(_read_layer)


def remove_checkpoint_hooks(model: nn.Module) -> None:
    for module in model.modules():
        remove_hook(module._state_dict_hooks, _add_stock_key)
        remove_hook(module._load_state_dict_pre_hooks, _read_model)
        remove_hook(module._load_state_dict_pre_hooks, _read_layer)


@torch.no_grad()
def _add_stock_key(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """With the folded weight under its stock key, a checkpoint also loads as the plain model that was trained."""
    for attribute in module.parametrizations:
        state[prefix + attribute] = getattr(module, attribute).detach()


def _read_model(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A Trainer loads with `strict=False`, so a key under another name would be passed over in silence."""
    own = model.state_dict()
    names = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    unknown = {name: state[prefix + name] for name in names if name not in own}
    if not unknown:
        return
    in_files = _names_in_files(model, own)
    for name in unknown.keys() & in_files.keys():
        del state[prefix + name]
        state[prefix + in_files[name]] = unknown.pop(name)
    if foreign := list(filter(_ROTATION_KEY.search, unknown)):
        raise WarpeditError(
            "The checkpoint holds a rotation that this model lacks. Rotate it with the same `layers` and "
            f"`output_basis` as the one that was saved:{listing(foreign, 3)}"
        )
    converted = own.keys() - in_files.values() if in_files else set()
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if unknown and (lost := sorted(converted & trained - set(names))):
        raise WarpeditError(
            "transformers stores these trained weights in another shape, so they cannot be loaded back. Save with "
            f"`save_original_format=False`:{listing(lost, 3)}"
        )


def _names_in_files(model: nn.Module, state: dict[str, Any]) -> dict[str, str]:
    """The key of `state` for each name that `save_pretrained` writes, but for tensors that it splits or joins."""
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    stand_ins = {key: value.to("meta") for key, value in state.items() if isinstance(value, Tensor)}
    keys = {id(tensor): key for key, tensor in stand_ins.items()}
    written = revert_weight_conversion(model, dict(stand_ins))
    return {name: keys[id(tensor)] for name, tensor in written.items() if id(tensor) in keys}


@dataclass
class _Arrivals:
    """What a layer has had of a checkpoint that is loaded one shard at a time, in any order."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    awaits_folded_weight: bool = False


def _read_layer(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A rotated checkpoint is read from its own keys. A plain one gives a new W₀, under the present masks.

    A shard with only the folded weight looks like a plain checkpoint. So the layer's own tensors are kept until the
    last has come, and are then all loaded again.
    """
    for layer, change in rotated_layers(module):
        if layer.module is not module:
            continue
        own = f"{prefix}parametrizations.{layer.attribute}."
        present = layer.module.get_submodule(f"parametrizations.{layer.attribute}").state_dict()
        arrivals = vars(change).setdefault(_ARRIVALS, _Arrivals())
        arrived = {name: state[own + name] for name in present if own + name in state}
        weight = state.pop(prefix + layer.attribute, None)
        if arrived:
            arrivals.tensors |= arrived
            if len(arrivals.tensors) == len(present):
                state.update({own + name: tensor for name, tensor in arrivals.tensors.items()})
                vars(change)[_ARRIVALS] = _Arrivals(awaits_folded_weight=weight is None)
        elif weight is not None:
            if not (arrivals.awaits_folded_weight and _is_same(weight, layer.weight)):
                unchanged = {name: torch.zeros_like(present[name]) for name in ("0.delta", "0.kept")}
                present |= unchanged | {"original": weight}
            state.update({own + name: tensor for name, tensor in present.items()})
            arrivals.awaits_folded_weight = False


@torch.no_grad()
def _is_same(saved: Tensor, computed: Tensor) -> bool:
    """But for the rounding of another machine."""
    tolerance = 4 * torch.finfo(computed.dtype).eps * computed.abs().max()
    return saved.shape == computed.shape and bool((saved.to(computed) - computed).abs().max() <= tolerance)
