"""One layer's rotated space: its bases, which coordinates in them are frozen, and a summary of that."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from warpedit.rotation.views import View


class Subspace(nn.Module):
    """The coordinates Vᵀ W U of a weight W (groups, out, d), and the mask over them.

    U is (groups, d, rank), V is (groups, out, out) and `mask` is (groups, out, rank). None stands for an
    identity basis. Directions outside U's columns have no coordinates and are always free.
    """

    U: Tensor | None
    V: Tensor | None
    mask: Tensor

    def __init__(self, view: View, U: Tensor | None, V: Tensor | None, device: torch.device) -> None:
        super().__init__()
        self.view = view
        self.rank = view.d if U is None else U.shape[-1]
        self.register_buffer("U", U)
        self.register_buffer("V", V)
        self.register_buffer("mask", torch.zeros(view.groups, view.out, self.rank, device=device).bool())

    def coordinates(self, matrix: Tensor) -> Tensor:
        matrix = matrix if self.U is None else matrix @ self.U
        return matrix if self.V is None else self.V.mT @ matrix

    def matrix(self, coordinates: Tensor) -> Tensor:
        """V W̃ Uᵀ, the inverse of `coordinates` within the span of U."""
        coordinates = coordinates if self.V is None else self.V @ coordinates
        return coordinates if self.U is None else coordinates @ self.U.mT

    def trimmed(self) -> "Subspace":
        """The same frozen coordinates, without the columns of U that hold none: about half of a full basis."""
        used = self.mask.flatten(0, 1).any(0)
        if self.U is None or used.all() or not used.any():
            return self
        space = Subspace(self.view, self.U[..., used], self.V, self.mask.device)
        space.mask = self.mask[..., used]
        return space

    def free_part(self, change: Tensor) -> Tensor:
        """`change`, shaped like the weight, less its frozen coordinates: G − V (M ⊙ Vᵀ G U) Uᵀ.

        It may overwrite `change`. This runs at every step, where a copy costs about as much as a product.
        """
        U = self.U
        if U is None:
            return self.view.weight(self.free_matrix(self.view.matrix(change)))
        channels_last = change.ndim > 2 and change.stride(1) == 1 and self.rank < self.view.out
        if channels_last:  # reorder the basis, which is the smaller of the two
            U = U.unflatten(1, (change.shape[1], -1)).transpose(1, 2).flatten(1, 2)
            change = change.movedim(1, -1)
        matrix = self.view.matrix(change)
        matrix.baddbmm_(self.frozen(matrix @ U), U.mT, alpha=-1)
        return matrix.reshape(change.shape).movedim(-1, 1) if channels_last else self.view.weight(matrix)

    def free_matrix(self, change: Tensor, held: Tensor | None = None) -> Tensor:
        """`free_part` of a (groups, out, d) `change`, out of place. Its frozen coordinates become `held`, or zero."""
        if self.U is None:
            return change - self.frozen(change.clone(), held)
        return change.baddbmm(self.frozen(change @ self.U, held), self.U.mT, alpha=-1)

    def frozen(self, rotated: Tensor, held: Tensor | None = None) -> Tensor:
        """V (M ⊙ (Vᵀ G U − held)) from G U, which it may overwrite. Every projection removes this, times Uᵀ."""
        coordinates = rotated if self.V is None else self.V.mT @ rotated
        frozen = (coordinates if held is None else coordinates - held).mul_(self.mask)
        return frozen if self.V is None else self.V @ frozen

    @property
    def basis_bytes(self) -> int:
        return sum(basis.nbytes for basis in (self.U, self.V) if basis is not None)


@dataclass(frozen=True)
class LayerSummary:
    name: str
    shape: tuple[int, ...]
    rank: int
    weights: int
    frozen: int
    basis_bytes: int
    freezable: int  # out × rank

    @property
    def frozen_share(self) -> float:
        return self.frozen / self.weights

    @property
    def frozen_of_freezable(self) -> float:
        """The share frozen of the coordinates within the basis. At 1, `protect` has nothing left to add."""
        return self.frozen / self.freezable


@dataclass(frozen=True)
class RotationSummary:
    """`layers` are rotated; `skipped` maps each layer that "auto" could not rotate to the reason."""

    layers: list[LayerSummary]
    skipped: dict[str, str]

    @property
    def frozen_share(self) -> float:
        return sum(layer.frozen for layer in self.layers) / sum(layer.weights for layer in self.layers)

    @property
    def frozen_of_freezable(self) -> float:
        return sum(layer.frozen for layer in self.layers) / sum(layer.freezable for layer in self.layers)

    def __str__(self) -> str:
        width = max(len("layer"), *(len(layer.name) for layer in self.layers))
        lines = [f"{'layer':<{width}} {'weights':>11} {'rank':>6} {'basis MB':>9} {'frozen':>7} of freezable"]
        lines += [
            f"{layer.name:<{width}} {layer.weights:>11,} {layer.rank:>6} "
            f"{layer.basis_bytes / 1e6:>9.1f} {layer.frozen_share:>7.1%} {layer.frozen_of_freezable:>12.1%}"
            for layer in self.layers
        ]
        return "\n".join(lines + [f"skipped {name}: {reason}" for name, reason in self.skipped.items()])


def summarise(spaces: Mapping[str, Subspace], skipped: Mapping[str, str]) -> RotationSummary:
    layers = [
        LayerSummary(name, s.view.shape, s.rank, s.view.size, int(s.mask.sum()), s.basis_bytes, s.mask.numel())
        for name, s in spaces.items()
    ]
    return RotationSummary(layers, dict(skipped))
