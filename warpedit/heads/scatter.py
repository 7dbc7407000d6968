"""Sums of outer products, which stay a few rows for as long as that is smaller than a width × width matrix.

A scatter is a float64 tensor (rows, width). With fewer rows than columns it is a factor R, and stands for RᵀR.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


def with_rows(scatter: Tensor, rows: Tensor) -> Tensor:
    """`scatter` plus rowsᵀ rows."""
    width = scatter.shape[1]
    if len(scatter) == width:
        return scatter.addmm(rows.T, rows)
    factor = torch.cat([scatter, rows])
    return factor if 2 * len(factor) < width else factor.T @ factor  # about where the two cost the same


def trace(scatter: Tensor) -> float:
    return float(scatter.trace() if len(scatter) == scatter.shape[1] else scatter.square().sum())


@dataclass(frozen=True)
class Precision:
    """Multiplies rows by (weight × scatter + ridge × I)⁻¹."""

    matrix: Tensor  # that inverse, or Q where the inverse is (I − QᵀQ) / ridge
    ridge: float

    @classmethod
    def of(cls, scatter: Tensor, weight: float, ridge: float) -> Self:
        whole = len(scatter) == scatter.shape[1]
        system = weight * (scatter if whole else scatter @ scatter.T)
        system.diagonal().add_(ridge)
        factor = torch.linalg.cholesky(system)
        if whole:
            return cls(torch.cholesky_inverse(factor), ridge)
        return cls(torch.linalg.solve_triangular(factor, weight**0.5 * scatter, upper=False), ridge)  # Woodbury

    def __call__(self, rows: Tensor) -> Tensor:
        if len(self.matrix) == self.matrix.shape[1]:
            return rows @ self.matrix
        return (rows - rows @ self.matrix.T @ self.matrix) / self.ridge

    def freedom(self) -> float:
        """The trace of weight × scatter × the inverse: how many directions the scatter fills."""
        if len(self.matrix) == self.matrix.shape[1]:
            return len(self.matrix) - self.ridge * float(self.matrix.trace())
        return float(self.matrix.square().sum())
