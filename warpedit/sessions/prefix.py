"""Splits any model into a frozen prefix, run once, and a suffix that is run at every step.

No architecture is named here. One traced pass shows which modules finish without touching a trainable
weight; their outputs are recorded, and later replayed in place of their `forward`.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)


class _Recorded(Exception):
    """Ends a forward pass once the prefix is done."""


@dataclass
class _Slot:
    """A replayed module, or the model's input where `module` is None."""

    module: nn.Module | None
    shape: torch.Size
    dtype: torch.dtype
    wrap: Callable[[Tensor], Any] = lambda tensor: tensor
    needed: bool = True


@contextmanager
def trainable(model: nn.Module, weights: Sequence[Tensor]) -> Iterator[None]:
    """Only `weights` take gradients inside this context."""
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    model.requires_grad_(False)
    try:
        for weight in weights:
            weight.requires_grad_(True)
        with torch.enable_grad():
            yield
    finally:
        for parameter, flag in before:
            parameter.requires_grad_(flag)


class Prefix:
    """`finish(record(x))` equals `model(x)` while only `weights` change. The model must be in eval mode."""

    def __init__(self, model: nn.Module, weights: Sequence[Tensor], example: Tensor) -> None:
        self.model = model
        batch = example[:1].repeat_interleave(3, dim=0)
        whole = [_Slot(None, batch.shape[1:], batch.dtype)]
        self._slots = whole
        if not weights:
            return
        try:
            self._split(weights, batch)
        except Exception as error:  # a model that resists splitting is only slower
            logger.info("Running the whole model at every step, since its prefix cannot be cached: %s", error)
            self._slots = [_Slot(None, batch.shape[1:], batch.dtype)]

    @torch.no_grad()
    def record(self, inputs: Tensor) -> list[Tensor]:
        needed = [slot.module for slot in self._slots if slot.needed]
        records: dict[nn.Module | None, Tensor] = {None: inputs} if None in needed else {}

        def keep(module: nn.Module, _: Any, output: Any) -> None:
            records[module] = _main_tensor(output).clone()  # ResNets go on to add and activate in place
            if len(records) == len(needed):
                raise _Recorded

        if len(records) < len(needed):
            with ExitStack() as hooks, suppress(_Recorded):
                for module in needed:
                    if module is not None:
                        hooks.enter_context(module.register_forward_hook(keep))
                self.model(inputs)
        return [records[module] for module in needed]

    def finish(self, records: Sequence[Tensor], filler: float | None = None) -> Tensor:
        """Run the suffix. It may change `records` in place."""
        remaining, first = iter(records), records[0]
        values = [
            next(remaining) if slot.needed else first.new_empty((len(first), *slot.shape), dtype=slot.dtype)
            for slot in self._slots
        ]
        for slot, value in zip(self._slots, values, strict=True):
            if filler is not None and not slot.needed and value.is_floating_point():
                value.fill_(filler)
        with ExitStack() as restore:
            for slot, value in zip(self._slots[1:], values[1:], strict=True):
                restore.enter_context(_replaying(slot.module, slot.wrap(value)))
            return self.model(values[0])

    def _split(self, weights: Sequence[Tensor], batch: Tensor) -> None:
        with trainable(self.model, weights):
            expected, frozen = self._trace(batch)
        self._slots = [*self._slots, *frozen]
        # A record matters only if the features have a gradient with respect to it.
        leaves = [r.detach().requires_grad_(r.is_floating_point()) for r in self.record(batch)]
        with trainable(self.model, []):
            features = self.finish([leaf.clone() for leaf in leaves])
            floats = [(slot, leaf) for slot, leaf in zip(self._slots, leaves, strict=True) if leaf.requires_grad]
            gradients = torch.autograd.grad(features.sum(), [leaf for _, leaf in floats], allow_unused=True)
        for (slot, _), gradient in zip(floats, gradients, strict=True):
            slot.needed = gradient is not None
        with torch.no_grad():  # at another batch size, with NaN in place of all that was dropped
            replayed = self.finish(self.record(batch[:2]), filler=torch.nan)
        if not (replayed - expected[:2]).abs().max() <= 1e-3 * expected.abs().max():
            raise RuntimeError("replaying it changes the features")

    def _trace(self, batch: Tensor) -> tuple[Tensor, list[_Slot]]:
        """The features, and the outermost modules that are called once and owe nothing to the weights."""
        calls: Counter[nn.Module] = Counter()
        frozen: dict[nn.Module, _Slot] = {}

        def note(module: nn.Module, _: Any, output: Any) -> None:
            calls[module] += 1
            tensor = _main_tensor(output)
            if isinstance(tensor, Tensor) and not tensor.requires_grad and tensor.shape[:1] == batch.shape[:1]:
                rest = output[1:] if type(output) is tuple else None
                wrap = (lambda t: t) if rest is None else (lambda t: (t, *rest))
                frozen[module] = _Slot(module, tensor.shape[1:], tensor.dtype, wrap)

        with ExitStack() as hooks:
            for module in self.model.modules():
                hooks.enter_context(module.register_forward_hook(note))
            features = self.model(batch).detach()
        once = [module for module in frozen if calls[module] == 1]
        inner = {part for module in once for part in module.modules() if part is not module}
        return features, [frozen[module] for module in once if module not in inner]


def _main_tensor(output: Any) -> Any:
    """The tensor in `tensor` or in `(tensor, None, ...)`. Anything else is left as it is."""
    if type(output) is tuple and output and not any(isinstance(rest, Tensor) for rest in output[1:]):
        return output[0]
    return output


@contextmanager
def _replaying(module: Any, output: Any) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = lambda *args, **kwargs: output
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own
