"""Keeps the training loop's modes, such as dropout and moving BatchNorm statistics, away from what is protected."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint

from warpedit.runtime import evaluating


def freeze_statistics(model: nn.Module) -> None:
    """Keep running statistics still, even after `model.train()`."""
    for module in model.modules():
        if isinstance(module, _NormBase) and module.track_running_stats:
            module.register_forward_pre_hook(_leave_training)


def release_statistics(model: nn.Module) -> None:
    for module in model.modules():
        if _leave_training in module._forward_pre_hooks.values():
            remove_hook(module._forward_pre_hooks, _leave_training)
            module.training = model.training


def _leave_training(module: nn.Module, _: Any) -> None:
    module.training = False


def keep_differentiable(model: nn.Module) -> None:
    """On a CPU, bitsandbytes repacks a 4-bit layer that runs in eval mode, and no gradient passes through it after."""
    for module in model.modules():
        if vars(module).get("support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def remove_hook(hooks: dict[int, Any], function: Any) -> None:
    """Found by identity, since a handle would not follow the module into a deep copy."""
    for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) is function]:
        del hooks[key]


@contextmanager
def deterministic(model: nn.Module) -> Iterator[None]:
    """Eval mode without the model's own checkpointing, which would run blocks again later, in another mode."""
    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        for module in model.modules():  # timm's switch. That of transformers does nothing in eval mode.
            if vars(module).get("grad_checkpointing") is True:
                stack.callback(setattr, module, "grad_checkpointing", True)
                vars(module)["grad_checkpointing"] = False
        yield


@contextmanager
def checkpointed(model: nn.Module, always: bool = False) -> Iterator[None]:
    """Checkpoint the blocks of a transformers model in eval mode: those that it checkpoints in training, or all."""
    with ExitStack() as stack:
        for module in model.modules():
            if not any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__):
                continue
            if always or module.gradient_checkpointing:
                attributes = vars(module)
                if "forward" in attributes:
                    stack.callback(attributes.__setitem__, "forward", module.forward)
                else:
                    stack.callback(attributes.pop, "forward")
                attributes["forward"] = partial(checkpoint, _run_in_eval, module, module.forward, use_reentrant=False)
        yield


def _run_in_eval(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with evaluating(module):
        return forward(*args, **kwargs)
