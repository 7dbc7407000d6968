"""What a protected adapter learns from the old inputs: the answers to keep, and a scale for each factor."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.errors import WarpeditError, listing
from warpedit.progress import track
from warpedit.rotation.anchor import Anchor, LogitsFunction, answer, quantiles
from warpedit.rotation.basis import SecondMoment
from warpedit.rotation.batches import Batch
from warpedit.rotation.lora import Factors
from warpedit.rotation.modes import checkpointed, deterministic
from warpedit.rotation.processes import summed
from warpedit.rotation.scaling import Scale

logger = logging.getLogger(__name__)

MOST_DIRECTIONS = 256
BASIS_BYTES = 2**30  # the default number of directions falls until the bases fit in this
PASS_BYTES = 3 * 2**28  # layers whose moments need more than this are measured in several passes
_MOST_ROWS = 2048  # of one call; neighbouring patches of a photo overlap, so more would add little
_MOST_BATCHES = 64  # that the moments are measured on; the others only give their answers


@dataclass(frozen=True)
class Calibration:
    """`scales` holds those of A and B for each layer, or None where a factor is left as it is."""

    anchors: list[Anchor]
    scales: list[tuple[Scale | None, Scale | None]]


def calibrate(
    model: nn.Module,
    layers: Sequence[Factors],
    batches: Sequence[Batch],
    directions: int,
    logits_fn: LogitsFunction | None = None,
) -> Calibration:
    """Run `model` on `batches`, forward and backward. Its parameters and their gradients stay as they are."""
    anchors: dict[int, Anchor] = {}
    measured = sorted(Random(0).sample(range(len(batches)), min(len(batches), _MOST_BATCHES)))
    scales = []
    unreached = []
    passes = _passes(layers, directions)
    with deterministic(model), checkpointed(model, always=len(passes) > 1), _gradients_set_aside(model):
        for some in passes:
            moments = [_Moments(layer, directions) for layer in some]
            with _observing(moments):
                for number in track(measured, "Reading old inputs"):
                    anchors[number] = _run(model, batches[number], logits_fn, seed=number)
            for _ in track(some, "Finding bases"):
                finished = moments.pop(0)
                scales.append(finished.scales())
                if not finished.is_reached:
                    unreached.append(finished.layer.name)
    if len(unreached) == len(layers):
        raise WarpeditError("The model's answers to `old` depend on no LoRA layer, so nothing can be protected.")
    if unreached:
        logger.warning("The old inputs never reach these LoRA layers, so they train freely:%s", listing(unreached, 5))
    with deterministic(model), torch.no_grad():
        for number in track([number for number in range(len(batches)) if number not in anchors], "Keeping answers"):
            anchors[number] = Anchor.of(batches[number], answer(model, batches[number], logits_fn).logits)
    return Calibration([anchors[number] for number in range(len(batches))], scales)


def default_directions(layers: Sequence[Factors]) -> int:
    per_direction = sum(
        groups * width * _basis_dtype(layer).itemsize for layer in layers for groups, width in _sides(layer)
    )
    return max(1, min(MOST_DIRECTIONS, BASIS_BYTES // per_direction))


def basis_bytes(layer: Factors, directions: int) -> int:
    """The memory that a layer's scales hold throughout training."""
    floats = sum(groups * width * _rank(width, directions) for groups, width in _sides(layer))
    return floats * _basis_dtype(layer).itemsize


def moment_bytes(layer: Factors, directions: int) -> int:
    """The memory that a layer's moments hold while they are gathered. It is linear in the layer's width."""
    return sum(
        4 * groups * width * SecondMoment.width(width, _rank(width, directions)) for groups, width in _sides(layer)
    )


def _sides(layer: Factors) -> list[tuple[int, int]]:
    """The groups and width of the layer's inputs, and those of its outputs."""
    view_A, view_B = layer.views
    return [(1, view_A.d), (view_B.groups, view_B.out)]


def _rank(width: int, directions: int) -> int:
    return min(directions, width // 2)  # the other half sets the level that the leading ones are shrunk to


def _basis_dtype(layer: Factors) -> torch.dtype:
    return layer.base_dtype if layer.base_dtype in (torch.float32, torch.float64) else torch.bfloat16


def _passes(layers: Sequence[Factors], directions: int) -> list[list[Factors]]:
    passes: list[list[Factors]] = [[]]
    used = 0
    for layer in layers:
        needed = moment_bytes(layer, directions) if directions else 0
        if used and used + needed > PASS_BYTES:
            passes.append([])
            used = 0
        passes[-1].append(layer)
        used += needed
    return passes


class _Moments:
    """The second moments of one layer's inputs and output gradients."""

    def __init__(self, layer: Factors, directions: int) -> None:
        self.layer = layer
        self.is_reached = False
        self.like = torch.empty(0, dtype=layer.A.weight.dtype, device=layer.A.weight.device)
        self.sides = [
            SecondMoment(groups, width, rank, self.like) if (rank := _rank(width, directions)) else None
            for groups, width in _sides(layer)
        ]
        self._input: Tensor | None = None

    def see_input(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._input = args[0].detach()

    def see_output(self, module: nn.Module, args: Any, output: Tensor) -> None:
        if output.requires_grad and self._input is not None:
            output.register_hook(partial(self._update, self._input))
        self._input = None

    def _update(self, x: Tensor, gradient: Tensor) -> None:
        self.is_reached = True
        if not any(self.sides):
            return
        inputs, gradients = self.layer.rows(x, gradient)
        # An input counts by how much the answers depend on it, so padding counts for nothing.
        weights = torch.linalg.vector_norm(gradients, dim=(0, 2), dtype=torch.promote_types(x.dtype, torch.float32))
        rows = weights.nonzero()[:, 0]
        if len(rows) > _MOST_ROWS:
            rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS]]
        input_moment, gradient_moment = self.sides
        if input_moment is not None:
            input_moment.update(inputs[:, rows] * weights[rows, None].sqrt())
        if gradient_moment is not None:
            gradient_moment.update(gradients[:, rows])

    def scales(self) -> tuple[Scale | None, Scale | None]:
        """Every process must call this, since it sums over them."""
        self.is_reached = bool(summed(self.like.new_tensor(float(self.is_reached))))
        return self._scale(self.sides[0], of_outputs=False), self._scale(self.sides[1], of_outputs=True)

    def _scale(self, moment: SecondMoment | None, of_outputs: bool) -> Scale | None:
        if moment is None:
            return None
        moment.sum = summed(moment.sum)
        moment.trace = summed(moment.trace)
        if not moment.trace.isfinite().all():
            raise WarpeditError(f"{self.layer.name} saw NaN or infinite values. Check `old` and the model's dtype.")
        return Scale.of(moment, of_outputs, _basis_dtype(self.layer)) if moment.trace.any() else None


@contextmanager
def _observing(moments: Sequence[_Moments]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code would miss new hooks
        for moment in moments:
            stack.enter_context(moment.layer.A.register_forward_pre_hook(moment.see_input))
            stack.enter_context(moment.layer.B.register_forward_hook(moment.see_output))
        yield


@contextmanager
def _gradients_set_aside(model: nn.Module) -> Iterator[None]:
    """FSDP needs an ordinary backward pass, which writes to `grad`."""
    gradients = [(parameter, parameter.grad) for parameter in model.parameters() if parameter.requires_grad]
    model.zero_grad()
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


def _run(model: nn.Module, batch: Batch, logits_fn: LogitsFunction | None, seed: int) -> Anchor:
    """With labels drawn from the model's own answers, the gradients are samples of the anchor's curvature."""
    logits = answer(model, batch, logits_fn).logits
    anchor = Anchor.of(batch, logits)
    chances = torch.rand(len(logits), 1, generator=torch.Generator().manual_seed(seed))
    labels = quantiles(logits.detach(), chances.to(logits))[:, 0]
    if logits.requires_grad:
        (F.cross_entropy(logits, labels, reduction="sum") / len(logits) ** 0.5).backward()
    return anchor
