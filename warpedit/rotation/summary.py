"""Size and frozen share of each rotated layer."""

from collections.abc import Mapping
from dataclasses import dataclass

from warpedit.rotation.subspace import Subspace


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
