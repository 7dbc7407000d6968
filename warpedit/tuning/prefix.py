"""Splits any model into a frozen prefix, run once, and a suffix that is run at every step.

No architecture is named here. One traced pass shows which modules finish without touching a trainable
weight; their outputs, the activations, are recorded, and later replayed in place of their `forward`.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.encoders.text import PADDING, TextBackbone
from warpedit.tuning.spool import TokenSpool
from warpedit.tuning.weights import trainable

logger = logging.getLogger(__name__)

_LENGTH = -1  # in a slot's shape, the number of tokens


class _Recorded(Exception):
    """Ends a forward pass once the prefix is done."""


@dataclass(frozen=True)
class Slot:
    """A replayed module by name, or the model's input where `name` is None."""

    name: str | None
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    rest: tuple[Any, ...] | None = None  # what follows the tensor, where the module returns a tuple
    needed: bool = True


Split = tuple[Slot, ...]  # it names modules, so it holds for every copy of a model
WHOLE: Split = (Slot(None),)


class Prefix:
    """`finish(record(x))` equals `model(x)` while only the tuned weights change. The model must be in eval mode.

    Unless the split is `WHOLE`, both steps alter the model while they run, so nothing else may be using it.
    """

    def __init__(self, model: nn.Module, split: Split) -> None:
        self.model = model
        self.split = split
        self._modules = [None if slot.name is None else model.get_submodule(slot.name) for slot in split]

    def parameters(self) -> list[Tensor]:
        """Those of the modules that are replayed."""
        return [one for module in self._modules if module is not None for one in module.parameters()]

    @torch.no_grad()
    def record(self, inputs: Tensor) -> list[Tensor]:
        needed = [module for module, slot in zip(self._modules, self.split, strict=True) if slot.needed]
        activations: dict[nn.Module | None, Tensor] = {None: inputs} if None in needed else {}

        def keep(module: nn.Module, _: Any, output: Any) -> None:
            activations[module] = _main_tensor(output).clone()  # ResNets go on to add and activate in place
            if len(activations) == len(needed):
                raise _Recorded

        if len(activations) < len(needed):
            with ExitStack() as hooks, suppress(_Recorded):
                for module in needed:
                    if module is not None:
                        hooks.enter_context(module.register_forward_hook(keep))
                self.model(inputs)
        return [activations[module] for module in needed]

    def finish(self, activations: Sequence[Tensor], filler: float | None = None) -> Tensor:
        """Run the suffix. It may change `activations` in place. `filler` stands for those that it does not need."""
        remaining = iter(activations)
        values = [next(remaining) if slot.needed else _blank(slot, activations[0], filler) for slot in self.split]
        with ExitStack() as restore:
            for module, slot, value in zip(self._modules[1:], self.split[1:], values[1:], strict=True):
                restore.enter_context(_replaying(module, value if slot.rest is None else (value, *slot.rest)))
            return self.model(values[0])


def has_tokens(split: Split) -> bool:
    """Whether the first activation is token ids, and each of the others has a row for each token."""
    return split[0].shape == (_LENGTH,)


def find_split(model: nn.Module, weights: Sequence[Tensor], example: Tensor) -> Split:
    """The modules of `model` whose outputs can be kept while `weights` change. `example` is a batch of inputs."""
    try:
        if isinstance(model, TextBackbone):
            return _split_for_any_length(model, weights, example.device)
        return _checked_split(model, weights, example)
    except Exception as error:  # a model that resists splitting is only slower
        logger.info("Running the whole model at every step, since its prefix cannot be cached: %s", error)
        return WHOLE


def _blank(slot: Slot, first: Tensor, filler: float | None) -> Tensor:
    shape = [first.shape[1] if size == _LENGTH else size for size in slot.shape]
    blank = first.new_empty((len(first), *shape), dtype=slot.dtype)
    return blank.fill_(filler) if filler is not None and blank.is_floating_point() else blank


def _split_for_any_length(model: TextBackbone, weights: Sequence[Tensor], device: torch.device) -> Split:
    """Splitting at two lengths shows which sizes are the length."""
    batch = model.probe(3).to(device)
    short, long = (_checked_split(model, weights, row[row != PADDING][None]) for row in batch[:2])
    split = tuple(
        replace(one, shape=tuple(a if a == b else _LENGTH for a, b in zip(one.shape, other.shape, strict=True)))
        for one, other in zip(short, long, strict=True)
    )
    prefix = Prefix(model, split)
    spool = TokenSpool()
    with torch.no_grad():
        rows = spool.append(prefix.record(batch))
        _check_replay(prefix.finish(spool.read(rows[::2]), filler=torch.nan), model(batch[::2]))
    return split


def _check_replay(replayed: Tensor, expected: Tensor) -> None:
    if not (replayed - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise RuntimeError("replaying it changes the features")


def _checked_split(model: nn.Module, weights: Sequence[Tensor], example: Tensor) -> Split:
    batch = example[:1].repeat_interleave(3, dim=0)
    with trainable(model, weights):
        expected, frozen = _trace(model, batch)
    everything = Prefix(model, (Slot(None, batch.shape[1:], batch.dtype), *frozen))
    # An activation matters only if the features have a gradient with respect to it.
    leaves = [one.detach().requires_grad_(one.is_floating_point()) for one in everything.record(batch)]
    with trainable(model, []):
        features = everything.finish([leaf.clone() for leaf in leaves])
        floats = [leaf for leaf in leaves if leaf.requires_grad]
        gradients = iter(torch.autograd.grad(features.sum(), floats, allow_unused=True))
    needed = [not leaf.requires_grad or next(gradients) is not None for leaf in leaves]
    prefix = Prefix(model, tuple(replace(s, needed=n) for s, n in zip(everything.split, needed, strict=True)))
    with torch.no_grad():  # at another batch size, with NaN in place of all that was dropped
        _check_replay(prefix.finish(prefix.record(batch[:2]), filler=torch.nan), expected[:2])
    return prefix.split


def _trace(model: nn.Module, batch: Tensor) -> tuple[Tensor, list[Slot]]:
    """The features, and the outermost modules that are called once and owe nothing to the weights."""
    calls: Counter[nn.Module] = Counter()
    frozen: dict[nn.Module, Slot] = {}
    names = {module: name for name, module in model.named_modules()}

    def note(module: nn.Module, _: Any, output: Any) -> None:
        calls[module] += 1
        tensor = _main_tensor(output)
        if isinstance(tensor, Tensor) and not tensor.requires_grad and tensor.shape[:1] == batch.shape[:1]:
            rest = output[1:] if type(output) is tuple else None
            frozen[module] = Slot(names[module], tensor.shape[1:], tensor.dtype, rest)

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(note))
        features = model(batch).detach()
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
