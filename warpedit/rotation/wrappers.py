"""The user's model inside the wrappers that training code puts around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from warpedit.errors import WarpeditError, listing
from warpedit.runtime import uncompiled


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside any compile and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise WarpeditError(f"`model` is a {type(model).__name__}. Pass a torch.nn.Module.")
    return _shells(model)[-1]


def unsharded(model: nn.Module) -> nn.Module:
    """As `unwrapped`, for code that needs whole weights."""
    plain = unwrapped(model)
    for module in model.modules():
        refuse_sharded(module)
    return plain


def stock_model(model: nn.Module) -> Any:
    """The library's own model, inside a PeftModel too."""
    plain: Any = unwrapped(model)
    return plain.get_base_model() if hasattr(type(plain), "get_base_model") else plain


def is_sharded(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)  # both versions of FSDP set this on all that they wrap


def wrapper_prefix(model: nn.Module) -> str:
    """What the wrappers put before the names of the layers, such as "module."."""
    plain = unwrapped(model)
    name = next(name for name, module in uncompiled(model).named_modules() if module is plain)
    return f"{name}." if name else ""


def refuse_sharded(module: nn.Module) -> None:
    if is_sharded(module):
        raise WarpeditError(
            "This model is sharded by FSDP, which the transform does not support: it projects whole weights. "
            "Use protect_adapter, train with DistributedDataParallel, or call fold_model before sharding."
        )


def refuse_offloaded(model: nn.Module) -> None:
    if offloaded := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise WarpeditError(
            "Some weights are offloaded, or were never loaded, so they cannot be trained or saved. Load the model "
            f"with a `device_map` that keeps all of it in memory:{listing(offloaded, 3)}"
        )


def refuse_adapters(model: nn.Module) -> None:
    """PEFT saves and trains its adapter alone, so a rotation beside one would be lost or do nothing."""
    if any(map(is_from_peft, model.modules())):
        raise WarpeditError(
            "This model has a PEFT adapter, which cannot be used with a rotation. Call protect_adapter(model, old) "
            "to protect the adapter, or merge it first with model.merge_and_unload()."
        )


def is_from_peft(module: nn.Module) -> bool:
    """Matched by name, so that the transform never imports PEFT."""
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


@contextmanager
def changing_parameters(model: nn.Module) -> Iterator[None]:
    """Afterwards, a DistributedDataParallel wrapper averages the gradients of what is trainable then.

    It lists the parameters once, when it is made, so the processes would otherwise drift apart.
    """
    wrappers: list[Any] = [shell for shell in _shells(model) if isinstance(shell, DistributedDataParallel)]
    try:
        states = [wrapper.__getstate__() for wrapper in wrappers]
    except RuntimeError as error:
        raise WarpeditError(
            "This DistributedDataParallel wrapper has a process group of its own, so it cannot be renewed. "
            "Pass the model inside it, and wrap that again afterwards."
        ) from error
    yield
    for wrapper, state in zip(wrappers, states, strict=True):
        wrapper.__setstate__(state | {"_comm_hooks": [], "_has_rebuilt_buckets": False})
        for hook, hook_state in state["_comm_hooks"]:
            wrapper.register_comm_hook(hook_state, hook)


def _shells(model: nn.Module) -> list[nn.Module]:
    inner = model.module if isinstance(model, (DataParallel, DistributedDataParallel)) else uncompiled(model)
    return [model] if inner is model else [model, *_shells(inner)]
