"""Streamed statistics of each layer's inputs, and the eigenbases that they give."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.limits import MAX_BASIS_BYTES
from warpedit.progress import track
from warpedit.rotation.batches import Batch, LossFunction
from warpedit.rotation.capture import Call, watching, with_gradients
from warpedit.rotation.subspace import Subspace
from warpedit.rotation.views import Layer
from warpedit.runtime import full_precision

Rank = Literal["compact", "full"] | int | float
OutputBasis = Literal["identity", "gradient"]
Reduce = Callable[[Tensor], Tensor]  # sums a tensor over processes

_COMPACT_SHARE = 1 / 8
_LEAST_COMPACT_RANK = 32
_PATCHES_PER_IMAGE = 64  # neighbouring patches overlap, so a compact basis learns little from more
_WIDEST_EXACT = 1024
_PROBES: WeakValueDictionary[tuple, Tensor] = WeakValueDictionary()


def resolve_rank(rank: Rank, d: int) -> int:
    """How many columns of the basis to keep for inputs of width `d`."""
    if rank == "full":
        return d
    rank = _COMPACT_SHARE if rank == "compact" else rank
    if type(rank) is int and rank >= 1:
        return min(d, rank)
    if type(rank) is float and 0 < rank <= 1:
        return min(d, max(_LEAST_COMPACT_RANK, math.ceil(d * rank)))
    raise WarpeditError(
        f"rank is {rank!r}. Use 'compact', 'full', a number of columns, or a share between 0.0 and 1.0."
    )


class SecondMoment:
    """The running sum of xᵀx over rows x, for its leading eigenvectors.

    For a few eigenvectors of a wide layer, only the product with a fixed random matrix Ω is kept. That costs
    d × 2·rank instead of d × d, and the Nyström approximation recovers the eigenvectors from it.
    """

    def __init__(self, groups: int, d: int, rank: int, like: Tensor) -> None:
        self.rank = rank
        self.sum = like.new_zeros((groups, d, self.width(d, rank)), dtype=_working_dtype(like))
        self.trace = self.sum.new_zeros(groups)
        self.probe = _probe(self.sum) if self.sum.shape[-1] < d else None

    @staticmethod
    def width(d: int, rank: int) -> int:
        """How many columns are kept for rows of width `d`."""
        return 2 * rank if d > _WIDEST_EXACT and 4 * rank <= d else d

    def update(self, rows: Tensor) -> None:
        """Add `rows`, shaped (groups, n, d)."""
        with full_precision(rows.device):
            rows = rows.to(self.sum.dtype)
            self.sum.baddbmm_(rows.mT, rows if self.probe is None else rows @ self.probe)
            self.trace += rows.square().sum((1, 2))

    def eigenpairs(self) -> tuple[Tensor, Tensor]:
        """Eigenvalues (groups, rank) and orthonormal eigenvectors (groups, d, rank), strongest first."""
        if self.probe is None:
            # float64 costs twice the time, and only narrow layers are cheap enough not to care.
            moment = self.sum.cpu().double() if self.sum.shape[-1] <= _WIDEST_EXACT else self.sum
            values, vectors = _leading(moment, self.rank)
            return values.to(self.sum), vectors.to(self.sum).contiguous()
        # With Y = CΩ = QR, C ≈ Y (ΩᵀY)⁺ Yᵀ = Q [R (ΩᵀY)⁺ Rᵀ] Qᵀ.
        Q, R = torch.linalg.qr(self.sum)
        R = R.cpu().double()
        inner = (self.probe.T @ self.sum).cpu().double()
        core = R @ torch.linalg.pinv(inner, rtol=1e-6, hermitian=True) @ R.mT
        values, vectors = _leading(core, self.rank)
        return values.to(Q), Q @ vectors.to(Q)

    def eigenvectors(self) -> Tensor:
        return self.eigenpairs()[1]


def _probe(sketch: Tensor) -> Tensor:
    """Ω for `sketch`. Layers of one width share it."""
    key = (sketch.shape[1:], sketch.dtype, sketch.device)
    probe = _PROBES.get(key)
    if probe is None:
        probe = torch.randn(sketch.shape[1:], generator=torch.Generator().manual_seed(0)).to(sketch)
        _PROBES[key] = probe
    return probe


def _leading(moment: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # Inputs that are always zero, such as padding, give many equal eigenvalues, on which LAPACK can fail to
    # converge. A ramp at the level of rounding error sets them apart.
    diagonal = moment.diagonal(dim1=-2, dim2=-1)
    ramp = torch.linspace(16, 8, diagonal.shape[-1]).to(moment) * torch.finfo(moment.dtype).eps
    separated = moment.diagonal_scatter(diagonal + ramp * diagonal.mean(-1, keepdim=True), dim1=-2, dim2=-1)
    values, vectors = torch.linalg.eigh(separated)
    return values[..., -count:].flip(-1), vectors[..., -count:].flip(-1)


def check_basis_memory(layers: Sequence[Layer], rank: Rank, output_basis: OutputBasis = "identity") -> None:
    floats = 0
    for layer in layers:
        view = layer.view
        floats += view.groups * view.d * SecondMoment.width(view.d, resolve_rank(rank, view.d))
        floats += view.groups * view.out**2 if output_basis == "gradient" else 0
    if 4 * floats > MAX_BASIS_BYTES:
        raise WarpeditError(
            f"The bases of these layers need {4 * floats / 2**30:.1f} GiB, and the limit is "
            f"{MAX_BASIS_BYTES / 2**30:g} GiB. Choose fewer layers or a lower rank."
        )


def fit_subspaces(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Iterable[Batch],
    *,
    rank: Rank = "compact",
    output_basis: OutputBasis = "identity",
    loss_fn: LossFunction | None = None,
    weighted: bool = False,
    reduce: Reduce = lambda tensor: tensor,
) -> dict[str, Subspace]:
    """A subspace with an empty mask for each layer that `batches` reach, in one pass over them.

    If `weighted`, each input counts by the length of the gradient at its output. A transformer's class token
    is one row in hundreds, and would otherwise leave no trace in a compact basis.
    """
    check_basis_memory(layers, rank, output_basis)
    gradients = weighted or output_basis == "gradient"
    most_patches = None if rank == "full" else _PATCHES_PER_IMAGE
    inputs = {}
    outputs = {}
    for layer in layers:
        view = layer.view
        inputs[layer.name] = SecondMoment(view.groups, view.d, resolve_rank(rank, view.d), layer.weight)
        if output_basis == "gradient":
            outputs[layer.name] = SecondMoment(view.groups, view.out, view.out, layer.weight)
    reached = dict.fromkeys(inputs, 0)

    def observe(batch: Batch) -> None:
        calls = []

        def on_call(call: Call) -> None:
            reached[call.layer.name] += 1
            if not weighted:
                inputs[call.layer.name].update(batch.without_padding(call.inputs(most_patches)))
            if gradients:
                calls.append(call)

        with watching(model, layers, on_call, gradients=gradients):
            result = batch.loss(model, loss_fn) if gradients else batch.run(model)
        for call, rows in with_gradients(calls, result):
            if weighted:
                weights = rows.norm(dim=(0, 2))[:, None]
                inputs[call.layer.name].update(batch.without_padding(call.inputs() * weights))
            if outputs:
                outputs[call.layer.name].update(batch.without_padding(rows))

    for batch in batches:
        observe(batch)

    spaces = {}
    for layer in track(layers, "Finding bases"):
        device = layer.weight.device
        if reduce(torch.tensor(reached[layer.name], device=device)):
            U = _solve(inputs.pop(layer.name), layer, reduce)
            V = _solve(outputs.pop(layer.name), layer, reduce) if layer.name in outputs else None
            spaces[layer.name] = Subspace(layer.view, U, V, device)
    return spaces


def _solve(moment: SecondMoment, layer: Layer, reduce: Reduce) -> Tensor:
    moment.sum = reduce(moment.sum)
    if not moment.sum.isfinite().all():
        raise WarpeditError(f"{layer.name} saw NaN or infinite values. Check the calibration data.")
    with full_precision(moment.sum.device):
        return moment.eigenvectors()


def _working_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)
