"""LoRA's factors, trained in WaRP's bases.

With C the second moment of a layer's inputs and G that of its output gradients, the adapter is P_G B A P_C, where
P_M = ((M + m) / 2m)^(-1/2) shrinks the directions that old inputs use. M is kept as its leading eigenpairs and a
flat remainder m.

The model holds the products A P_C and P_G B, so it is plain LoRA at every moment. Multiplying a factor's gradient
by P before the optimizer sees it, and the optimizer's step by P afterwards, is the same as training A and B.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from warpedit.errors import WarpeditError
from warpedit.rotation.basis import SecondMoment
from warpedit.rotation.processes import from_first, local_part, whole
from warpedit.runtime import full_precision, has_native_bf16

_LEAST_REMAINDER = 1e-4  # of the mean eigenvalue; fewer rows than directions would leave none


@dataclass
class Scale:
    """P = I - basis · diag(shrinkage) · basisᵀ, for one factor.

    Attributes:
        basis: (groups, width, directions).
        shrinkage: (groups, 1, directions), each from 0 to 1.
        of_outputs: Whether P multiplies the factor from the left, as it does B.
    """

    basis: Tensor
    shrinkage: Tensor
    of_outputs: bool

    @classmethod
    def of(cls, moment: SecondMoment, of_outputs: bool, dtype: torch.dtype) -> "Scale":
        with full_precision(moment.sum.device):
            values, basis = moment.eigenpairs()
        width = basis.shape[1]
        trace = moment.trace[:, None]
        remainder = (trace - values.sum(1, keepdim=True)) / (width - moment.rank)
        remainder = remainder.maximum(_LEAST_REMAINDER * trace / width).clamp(min=torch.finfo(trace.dtype).tiny)
        shrinkage = 1 - (2 * remainder / (values.maximum(remainder) + remainder)).sqrt()
        # Eigensolvers round differently from machine to machine, and replicas must not drift apart.
        return cls(from_first(basis).to(dtype), from_first(shrinkage)[:, None], of_outputs)

    def apply(self, tensor: Tensor) -> Tensor:
        """P times `tensor`, which is shaped, and perhaps sharded, like the factor."""
        full = whole(tensor)
        self.basis = self.basis.to(full.device)
        self.shrinkage = self.shrinkage.to(full.device)
        groups, width, _ = self.basis.shape
        rows = full.reshape(groups, width, -1).mT if self.of_outputs else full.reshape(groups, -1, width)
        # One group takes a plain product, since a batched one in bf16 copies the whole basis first.
        rows = rows.squeeze(0)
        basis = self.basis.squeeze(0)
        if basis.dtype == torch.bfloat16 and not has_native_bf16(basis.device):
            basis = basis.float()
        with full_precision(full.device):
            coordinates = (rows.to(basis.dtype) @ basis).mul_(self.shrinkage.squeeze(0))
            rows = rows - coordinates @ basis.mT
        scaled = (rows.mT if self.of_outputs else rows).reshape(full.shape)
        return local_part(scaled.to(full.dtype), like=tensor)


@dataclass
class _Step:
    """A factor's step in progress. `depth` counts the optimizers that are taking it, one inside another."""

    start: Tensor
    gradient: Tensor
    version: int
    depth: int = 0


# By module and not by parameter, since sharding replaces parameters.
_SCALES: WeakKeyDictionary[nn.Module, Scale] = WeakKeyDictionary()
_STEPS: WeakKeyDictionary[nn.Module, _Step] = WeakKeyDictionary()


def scale_steps(factor: nn.Module, scale: Scale | None) -> None:
    """From now on, any torch optimizer's steps on `factor.weight` are multiplied by `scale`. None ends that."""
    _watch_optimizers()
    if scale is None:
        _SCALES.pop(factor, None)
    else:
        _SCALES[factor] = scale


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_scale_gradients)
    register_optimizer_step_post_hook(_scale_changes)


def _factors_of(optimizer: Optimizer) -> Iterator[tuple[Any, Scale]]:
    if not _SCALES:
        return
    owned = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for factor, scale in list(_SCALES.items()):
        if id(factor.weight) in owned:
            yield factor, scale


def _scale_gradients(optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    factors = list(_factors_of(optimizer))
    if not factors:
        return None
    if isinstance(optimizer, LBFGS):
        raise WarpeditError("LBFGS cannot train a protected adapter, as it moves within a step. Use AdamW or SGD.")
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is not None:  # it computes the gradients, so it must run first
        with torch.enable_grad():
            loss = closure()
        args = args[:1]
        kwargs = kwargs | {"closure": lambda: loss}
    with torch.no_grad():
        for factor, scale in factors:
            gradient = factor.weight.grad
            if gradient is None:
                continue
            step = _STEPS.get(factor)
            if step is None or step.gradient is not gradient or step.version != gradient._version:
                gradient.copy_(scale.apply(gradient))
                step = _STEPS[factor] = _Step(factor.weight.clone(), gradient, gradient._version)
            step.depth += 1
    return args, kwargs


@torch.no_grad()
def _scale_changes(optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
    for factor, scale in _factors_of(optimizer):
        step = _STEPS.get(factor)
        if step is None:
            continue
        step.depth -= 1
        if step.depth == 0:
            del _STEPS[factor]
            factor.weight.copy_(step.start + scale.apply(factor.weight - step.start))
