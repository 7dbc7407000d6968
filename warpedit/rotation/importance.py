"""Importance of each coordinate: s = Σ over batches of |∂L/∂W̃|, as if nothing were frozen."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.rotation.basis import Reduce
from warpedit.rotation.capture import Call, watching, with_gradients
from warpedit.rotation.subspace import Subspace
from warpedit.rotation.views import Layer
from warpedit.runtime import full_precision

# A function that runs the model and returns a loss, and the number of equal parts of its batch that are
# scored separately. The loss of a batch in several parts must be the sum of its parts' losses.
Probe = tuple[Callable[[], Tensor], int]


def gradient_scores(
    model: nn.Module,
    layers: Sequence[Layer],
    spaces: Mapping[str, Subspace],
    probes: Iterable[Probe],
    reduce: Reduce = lambda tensor: tensor,
) -> dict[str, Tensor]:
    """Scores shaped like each layer's mask.

    Gradients are built from each layer's inputs X and output gradients δ, so masks cannot hide them, no
    parameter's `.grad` is touched, and one backward pass scores every photo of a batch separately.
    """
    scores = {name: torch.zeros_like(space.mask, dtype=torch.float32) for name, space in spaces.items()}
    for compute_loss, parts in probes:
        calls: list[Call] = []
        with watching(model, layers, calls.append, gradients=True):
            loss = compute_loss()
        by_layer = defaultdict(list)
        for call, gradient in with_gradients(calls, loss):
            by_layer[call.layer.name].append((call, gradient))
        for name, uses in by_layer.items():
            with torch.no_grad(), full_precision(scores[name].device):
                _accumulate(scores[name], spaces[name], uses, parts)
    scores = {name: reduce(score) for name, score in scores.items()}
    if not all(score.isfinite().all() for score in scores.values()):
        raise WarpeditError("The loss gave NaN or infinite gradients. Check the data and the loss function.")
    return scores


def _accumulate(score: Tensor, space: Subspace, uses: list[tuple[Call, Tensor]], parts: int) -> None:
    dtype = score.dtype if space.U is None else space.U.dtype
    pairs = [(call.inputs().to(dtype), gradient.to(dtype)) for call, gradient in uses]
    if any(x.shape[1] % parts for x, _ in pairs):  # inputs that are not per sample, such as a position table
        parts = 1
    X, delta = (_in_parts(side, parts) for side in zip(*pairs, strict=True))
    if space.V is not None:
        delta = delta @ space.V[:, None]
    # Rotate the rows or the gradient, whichever takes fewer multiplications.
    _, _, rows, d = X.shape
    _, out, rank = space.mask.shape
    U = space.U
    if U is not None and rows * rank * (d + out) < out * d * (rows + rank):
        X = (X.flatten(1, 2) @ U).unflatten(1, (parts, rows))
        U = None
    for part in range(parts):
        gradient = delta[:, part].mT @ X[:, part]
        score += (gradient if U is None else gradient @ U).abs_()


def _in_parts(uses: Sequence[Tensor], parts: int) -> Tensor:
    """(groups, parts, rows, width), with the rows of a layer that is called several times joined."""
    split = [rows.unflatten(1, (parts, -1)) for rows in uses]
    return split[0] if len(split) == 1 else torch.cat(split, dim=2)
