"""Live modules: taking off their wrappers, and checking that a stock model can stand in for them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.runtime import uncompiled

NO_REBUILD = (
    "It cannot be rebuilt from its architecture's name, so no export of it would load. For a model "
    "made with extra arguments, pass them as model_args={...}"
)


def unwrapped(model: Any) -> Any:
    """The model inside compiled, parallel and PEFT wrappers. Adapters are merged into a copy."""
    model = uncompiled(model)
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(model.module)
    if any(hasattr(module, "parametrizations") for module in model.modules()):
        raise WarpeditError("The model has parametrized layers. If it is rotated, call fold_model first.")
    if not any(type(module).__module__.startswith("peft.") for module in model.modules()):
        return model
    model = private_copy(model)  # in float32, where merging loses nothing
    if hasattr(model, "merge_and_unload"):
        return model.merge_and_unload()
    if hasattr(model, "prompt_encoder"):
        raise WarpeditError("This PEFT adapter is a learned prompt, which cannot be merged into the model's weights.")
    return _merged(model)


def _merged(module: Any) -> Any:
    """For adapters that were put into a model with no wrapper around it, as by `add_adapter`."""
    if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
        return module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    if hasattr(module, "base_layer"):
        module.merge()
        return module.get_base_layer()
    for name, child in module.named_children():
        setattr(module, name, _merged(child))
    vars(module).pop("_hf_peft_config_loaded", None)  # or transformers would save the adapter alone
    return module


def private_copy(model: nn.Module) -> Any:
    return copy.deepcopy(model).cpu().float().eval()


def close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a - b).abs().max() <= 1e-3 * b.abs().max())


@torch.no_grad()
def check_same(live: nn.Module, stock: nn.Module, *inputs: Any, **named: Any) -> None:
    """Refuse `live` unless it answers with the logits of `stock`, or with their softmax."""
    outputs = (model(*inputs, **named) for model in (private_copy(live), stock.eval()))
    theirs, ours = (getattr(output, "logits", output) for output in outputs)
    theirs = theirs[0] if isinstance(theirs, tuple) else theirs
    if any(close(one, theirs) for one in (ours, ours.log_softmax(1), ours.softmax(1))):
        return
    if close(ours.sigmoid(), theirs):
        raise WarpeditError("The model ends in a sigmoid, so it is multi-label. warpedit gives each input one class.")
    raise WarpeditError(f"{NO_REBUILD}.")
