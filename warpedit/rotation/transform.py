"""The public life cycle: rotate, protect, train in any loop, fold."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar, get_args

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from warpedit.errors import WarpeditError
from warpedit.rotation.basis import OutputBasis, Rank, fit_subspaces
from warpedit.rotation.batches import Batch, LossFunction, first_weight, read_batches
from warpedit.rotation.checkpoints import add_checkpoint_hooks, remove_checkpoint_hooks
from warpedit.rotation.coordinates import RotatedChange, attach, detach, rotated_layers
from warpedit.rotation.importance import check_fraction, gradient_scores, top_masks
from warpedit.rotation.modes import freeze_statistics, release_statistics
from warpedit.rotation.processes import from_first, gathered, summed
from warpedit.rotation.selection import UNREACHED, refuse, select_layers
from warpedit.rotation.subspace import RotationSummary, Subspace, summarise
from warpedit.rotation.views import Layer
from warpedit.rotation.wrappers import (
    changing_parameters,
    is_from_peft,
    refuse_adapters,
    refuse_offloaded,
    unsharded,
    wrapper_prefix,
)

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)
_NOTES = "_warpedit_rotation"


@dataclass(frozen=True)
class _Notes:
    """What folding must give back. It lives on the model, so that deep copies carry their own."""

    trainable: list[nn.Parameter]
    skipped: dict[str, str]


def rotate_model(
    model: Model,
    layers: str | Sequence[str],
    calib_loader: Iterable[Any],
    *,
    rank: Rank = "compact",
    output_basis: OutputBasis = "identity",
    loss_fn: LossFunction | None = None,
) -> Model:
    """Rotate `layers` into the eigenbasis of their inputs, in place. Outputs do not change.

    Everything else is frozen, BatchNorm statistics included, until `fold_model`. A failed call leaves the
    model as it was. Under torch.distributed every process calls this and `protect`, each with its own shard.

    Args:
        model: Any torch model, without a PEFT adapter. For one with an adapter, see `protect_adapter`.
        layers: Module names or globs, or "auto" for the last blocks. A container selects the layers in it.
        calib_loader: Tensors, `(inputs, labels, ...)` tuples, or dicts for `model(**batch)`. Read once.
        rank: "compact" keeps an eighth of the basis, "full" is the paper's; an int is a number of columns
            and a float a share of them. A share never gives fewer than 32.
        output_basis: V is the "identity", or the eigenbasis of the output "gradient".
        loss_fn: The loss for `output_basis="gradient"`, as in `protect`.
    """
    plain = unsharded(model)
    check_plain(plain)
    if output_basis not in get_args(OutputBasis):
        raise WarpeditError(f"`output_basis` is {output_basis!r}. Use 'identity' or 'gradient'.")
    first, batches = _batches(plain, calib_loader, "Gathering statistics")
    selection = select_layers(plain, layers, first, wrapper_prefix(model))
    if len(set(gathered(tuple(layer.name for layer in selection.layers)))) > 1:
        raise WarpeditError("The processes chose different layers. Give each the same list of names.")
    spaces = fit_subspaces(
        plain, selection.layers, batches, rank=rank, output_basis=output_basis, loss_fn=loss_fn, reduce=summed
    )
    refuse({layer.name: UNREACHED for layer in selection.layers if layer.name not in spaces})
    for name, reason in selection.skipped.items():
        logger.warning("Skipped %s: %s", name, reason)
    for space in spaces.values():  # an eigensolver may give other signs on another machine
        for basis in (space.U, space.V):
            if basis is not None:
                basis.copy_(from_first(basis))
    with changing_parameters(model):
        install(plain, selection.layers, spaces, selection.skipped)
    return model


def check_plain(model: nn.Module) -> None:
    if rotated_layers(model):
        raise WarpeditError("This model is already rotated. Call fold_model(model) first.")
    refuse_adapters(model)
    refuse_offloaded(model)


def install(plain: nn.Module, layers: Sequence[Layer], spaces: Mapping[str, Subspace], skipped: dict[str, str]) -> None:
    """Give each of `layers` a trainable change in its space, and freeze the rest of the model."""
    setattr(plain, _NOTES, _Notes([p for p in plain.parameters() if p.requires_grad], skipped))
    plain.requires_grad_(False)
    plain.zero_grad()  # an optimizer steps any parameter that still has a gradient, frozen or not
    for layer in layers:
        attach(layer, spaces[layer.name])
    add_checkpoint_hooks(plain, layers)
    freeze_statistics(plain)
    _watch_for_adapters()


@cache
def _watch_for_adapters() -> None:
    register_module_module_registration_hook(_refuse_rotated_base)


def _refuse_rotated_base(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT takes a model in as a submodule before it changes anything."""
    if child is not None and name in ("model", "base_model") and is_from_peft(parent) and rotated_layers(child):
        raise WarpeditError(
            "This model is rotated, and its masks would not protect a PEFT adapter. Call fold_model(model), add the "
            "adapter, and then call protect_adapter(model, old)."
        )


def protect(
    model: nn.Module, loader: Iterable[Any], fraction: float = 0.1, *, loss_fn: LossFunction | None = None
) -> RotationSummary:
    """Freeze the `fraction` of rotated weights that matter most on `loader`. Masks accumulate over calls.

    Args:
        model: A rotated model.
        loader: Batches of the inputs whose answers must stay, as for `rotate_model`. Read once.
        fraction: The share of all rotated weights to add to the masks.
        loss_fn: Takes the outputs and the labels, which are None if the loader gives none, and returns a scalar.
            The default is cross-entropy, on the model's own predictions when there are no labels.
    """
    check_fraction(fraction)
    plain = unsharded(model)
    rotated = _rotated(plain)
    spaces = {layer.name: change.space for layer, change in rotated}
    _, batches = _batches(plain, loader, "Scoring")
    probes = ((partial(batch.loss, plain, loss_fn), 1) for batch in batches)
    scores = gradient_scores(plain, [layer for layer, _ in rotated], spaces, probes, summed)
    if not any(score.any() for score in scores.values()):
        raise WarpeditError("The loss has no gradient in any rotated layer, so nothing can be ranked.")
    masks = top_masks(scores, spaces, fraction)
    for layer, change in rotated:
        change.freeze(masks[layer.name])
    return rotation_summary(model)


def fold_model(model: Model) -> Model:
    """Fold W = V W̃ Uᵀ back in place: plain layers, the original state-dict keys, and nothing frozen anew."""
    plain = unsharded(model)
    with changing_parameters(model):
        rotated = _rotated(plain)
        remove_checkpoint_hooks(plain)
        for layer, change in rotated:
            detach(layer, change)
        release_statistics(plain)
        for module in plain.modules():
            if notes := vars(module).pop(_NOTES, None):
                for parameter in notes.trainable:
                    parameter.requires_grad_(True)
    return model


def rotation_summary(model: nn.Module) -> RotationSummary:
    """The size, rank and frozen share of each rotated layer. Print it for a table."""
    plain = unsharded(model)
    notes = vars(plain).get(_NOTES)
    spaces = {layer.name: change.space for layer, change in _rotated(plain)}
    return summarise(spaces, notes.skipped if notes else {})


def _rotated(model: nn.Module) -> list[tuple[Layer, RotatedChange]]:
    if found := rotated_layers(model):
        return found
    raise WarpeditError("This model has no rotated layers. Call rotate_model(model, layers, loader) first.")


def _batches(model: nn.Module, loader: Iterable[Any], task: str) -> tuple[Batch, Iterator[Batch]]:
    """The first batch, and all batches including it."""
    batches = read_batches(loader, first_weight(model), task)
    first = next(batches, None)
    empty = gathered(first is None)  # all stop together, or the others would wait for the one that did
    if first is None or any(empty):
        whose = f" of process {empty.index(True)}" if len(empty) > 1 else ""
        raise WarpeditError(f"The loader{whose} is empty. It must yield at least one batch.")
    return first, chain([first], batches)
