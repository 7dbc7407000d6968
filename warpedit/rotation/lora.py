"""The LoRA factors of a PEFT model, and the adapters that cannot be protected."""

from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from warpedit.errors import WarpeditError, listing
from warpedit.rotation.views import CONVOLUTIONS, View, as_layer, output_rows, patch_rows, weight_attribute


@dataclass(frozen=True, eq=False)
class Factors:
    """The two trainable modules of one LoRA layer, whose change is B A."""

    name: str
    A: Any
    B: Any
    base_dtype: torch.dtype

    @property
    def views(self) -> tuple[View, View]:
        return as_layer(self.name, self.A).view, as_layer(self.name, self.B).view

    def rows(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's input as (1, n, d), and the gradient at its output as (groups, n, out), row for row."""
        view_A, view_B = self.views
        gradients = output_rows(gradient, view_B)
        if not isinstance(self.A, CONVOLUTIONS):
            return x.reshape(1, -1, view_A.d), gradients
        return patch_rows(x, view_A, self.A.stride, self.A.padding, self.A.dilation), gradients


def trainable_factors(model: nn.Module) -> list[Factors]:
    """The factors that training will change. Any other kind of adapter is refused."""
    for name, config in getattr(model, "peft_config", {}).items():
        if config.peft_type != "LORA":
            raise WarpeditError(
                f"The adapter {name!r} is {config.peft_type.value}, and only LoRA can be protected. Use a LoraConfig."
            )
    layers = {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}
    if not layers:
        raise WarpeditError("The model has no LoRA layers. Call peft.get_peft_model(model, LoraConfig(...)) first.")
    refused = [f"{name}: {reason}" for name, layer in layers.items() if (reason := _refusal(layer))]
    if refused:
        raise WarpeditError(
            "Only plain LoRA on linear and convolutional layers can be protected. Change the LoraConfig to "
            f"leave these out:{listing(refused, 5)}"
        )
    states = (getattr(weight, "quant_state", None) for weight in model.parameters())
    if any(getattr(state, "packing_format_for_cpu", False) for state in states):
        raise WarpeditError(
            "This 4-bit model has run in eval mode on a CPU, where bitsandbytes repacks it so that no gradient passes. "
            "Load it again, and call protect_adapter before you use it."
        )
    found = [
        Factors(name, layer.lora_A[adapter], layer.lora_B[adapter], _base_dtype(layer))
        for name, layer in layers.items()
        for adapter in layer.active_adapters
        if adapter in layer.lora_B and layer.lora_B[adapter].weight.requires_grad
    ]
    if not found:
        raise WarpeditError("The adapter is frozen. Load it with PeftModel.from_pretrained(..., is_trainable=True).")
    return found


def _refusal(layer: Any) -> str | None:
    if not isinstance(layer, LoraLayer):
        return f"it is a {type(layer).__name__}"
    base = layer.get_base_layer()
    if layer.lora_variant:
        return f"it uses the variant {type(next(iter(layer.lora_variant.values()))).__name__}"
    if layer.lora_embedding_A or isinstance(base, nn.MultiheadAttention) or hasattr(layer, "parameter_name"):
        return f"it adapts a {type(base).__name__}"
    if not all(weight_attribute(factor) for factor in layer.lora_A.values()):
        return f"its factors are those of a {type(layer).__name__}"
    if layer.merged or layer.disable_adapters:
        return "it is merged or disabled"
    return None


def _base_dtype(layer: Any) -> torch.dtype:
    weight = getattr(layer.get_base_layer(), "weight", None)
    return weight.dtype if isinstance(weight, Tensor) else torch.uint8  # some quantised layers name it otherwise
