"""Sees each use of a weight, at the level of torch functions.

Forward hooks miss layers whose parent reads `.weight` itself, and see a convolution's input before the
padding that some layers add by hand. The functional call has neither problem.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from warpedit.errors import WarpeditError
from warpedit.rotation.modes import deterministic
from warpedit.rotation.views import Layer, output_rows, patch_rows

_CONV_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation")
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    torch.addmm: ("bias", "input", "weight"),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONV_ARGUMENTS),
}


@dataclass
class Call:
    """One application of a layer's weight."""

    layer: Layer
    arguments: dict[str, Any]
    output: Tensor
    attention_batch: int | None  # inside nn.MultiheadAttention, where tokens come first: the batch size

    def inputs(self, most_patches: int | None = None) -> Tensor:
        """(groups, n, d), with the rows of each sample together."""
        view = self.layer.view
        get = self.arguments.get
        x = self.arguments["input"].detach()
        if len(view.shape) > 2:
            return patch_rows(x, view, get("stride", 1), get("padding", 0), get("dilation", 1), most_patches)
        return self._by_sample(x.reshape(1, -1, view.d))

    def gradients(self, gradient: Tensor) -> Tensor:
        """The gradient at this call's output as (groups, n, out), in the order of `inputs`."""
        return self._by_sample(output_rows(gradient, self.layer.view))

    def _by_sample(self, rows: Tensor) -> Tensor:
        if self.attention_batch is None:
            return rows
        return rows.unflatten(1, (-1, self.attention_batch)).transpose(1, 2).flatten(1, 2)


class Capture(TorchFunctionMode):
    """Hands each call of the watched layers to `on_call`, and notes other computations on their weights."""

    def __init__(self, layers: Sequence[Layer], on_call: Callable[[Call], None], gradients: bool) -> None:
        super().__init__()
        self.weights = [layer.weight for layer in layers]  # held, so that their ids stay theirs
        self.layers = {id(weight): layer for weight, layer in zip(self.weights, layers, strict=True)}
        self.on_call = on_call
        self.gradients = gradients
        self.transformed: set[str] = set()
        self.attention_batch: int | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            self.attention_batch = args[0].shape[1] if args[0].ndim == 3 else None
            try:
                with self:
                    return torch.overrides.redispatch_function(func, types, args, kwargs)
            finally:
                self.attention_batch = None
        # Gradient checkpointing would run its block again in the backward pass, unwatched and so with another
        # graph. The innermost hooks win, and these keep what the operation saves.
        with saved_tensors_hooks(Tensor.detach, lambda saved: saved) if self.gradients else nullcontext():
            output = func(*args, **kwargs)
        arguments = dict(zip(_ARGUMENTS.get(func, ()), args, strict=False)) | kwargs
        layer = self.layers.get(id(arguments.get("weight"))) if func in _ARGUMENTS else None
        if layer is None:
            if isinstance(output, Tensor):
                self.transformed.update(self.layers[id(a)].name for a in args if id(a) in self.layers)
            return output
        if self.gradients and not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled():
            raise WarpeditError(
                f"{layer.name} runs inside a reentrant checkpoint, which hides its gradients. Checkpoint with "
                "use_reentrant=False, or turn checkpointing on after this call."
            )
        if self.gradients and not output.requires_grad:
            output.requires_grad_()
        self.on_call(Call(layer, arguments, output, self.attention_batch))
        # The model may change its copy in place, which would move the point where the gradient is read.
        return output.clone() if self.gradients else output


@contextmanager
def watching(
    model: nn.Module, layers: Sequence[Layer], on_call: Callable[[Call], None], *, gradients: bool = False
) -> Iterator[Capture]:
    """Run `model` in eval mode and report its calls of `layers`, with or without an autograd graph."""
    with ExitStack() as stack:
        if any(module._compiled_call_impl is not None for module in model.modules()):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for context in (deterministic(model), torch.set_grad_enabled(gradients), parametrize.cached()):
            stack.enter_context(context)
        yield stack.enter_context(Capture(layers, on_call, gradients))


def with_gradients(calls: Sequence[Call], loss: Tensor) -> list[tuple[Call, Tensor]]:
    """Each call that `loss` depends on, with the gradient at its output as (groups, n, out)."""
    if not calls or not loss.requires_grad:
        return []
    found = torch.autograd.grad(loss, [call.output for call in calls], allow_unused=True)
    return [(call, call.gradients(g)) for call, g in zip(calls, found, strict=True) if g is not None]
