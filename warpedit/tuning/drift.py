"""Drift compensation: the linear map that takes stored vectors to where the tuned encoder would put them."""

import numpy as np
from scipy import linalg
from torch import Tensor

from warpedit.catalogue.examples import Drift

_RIDGE = 0.5  # of the mean variance of a feature
# Under the masks, old inputs follow a few shots only a little. A bolder map leaves them staler than no map would.
_STILL_SHARE = 0.9
_STILL_RIDGE = 1.0
_MOST_PAIRS = 4096
_MOST_RANK = 192
_KEPT_ENERGY = 0.99
_MOST_ERRORS = 64


def fit_drift(before: Tensor, after: Tensor, still: np.ndarray | None = None) -> Drift:
    """A ridge regression from vectors to how far they moved, cut to a low rank.

    Args:
        before: (..., width): some inputs' vectors under the old weights.
        after: The same inputs' vectors under the new ones.
        still: (count, width): vectors of inputs that the session was held to. They count as not having moved, and
            outweigh the others, so the map moves only what resembles the inputs that did move.
    """
    step = -(-before[..., 0].numel() // _MOST_PAIRS)
    points = before.flatten(0, -2)[::step].double().numpy()
    moves = after.flatten(0, -2)[::step].double().numpy() - points
    weights = np.full(len(points), 1 / len(points))
    ridge = _RIDGE
    if still is not None and len(still):
        ridge = _STILL_RIDGE
        points = np.concatenate([points, still])
        moves = np.concatenate([moves, np.zeros_like(still)])
        weights = np.concatenate([(1 - _STILL_SHARE) * weights, np.full(len(still), _STILL_SHARE / len(still))])
    centre = weights @ points
    mean_move = weights @ moves
    roots = np.sqrt(weights)[:, None]
    left, right = _reduced_rank_ridge(roots * (points - centre), roots * (moves - mean_move), ridge)
    shift = mean_move - centre @ left @ right
    return Drift(left, right, shift.astype(np.float32))


def with_errors(drift: Drift, errors: np.ndarray, vectors: np.ndarray) -> Drift:
    """`drift`, plus a random linear map that adds to each of `vectors` an error like those that `drift` makes.

    A fresh photo of an old class lies further from the moved examples than a moved held-out input does, by the part
    of its move that no linear map explains. Held-out inputs that carry such an error set the right threshold.

    Args:
        drift: The best guess.
        errors: (count, width): what it misses, on inputs that it was not fitted on.
        vectors: (others, width), from before the session.
    """
    errors = errors[:_MOST_ERRORS]
    centre = vectors.mean(0)
    mixing = np.random.default_rng(0).standard_normal((len(centre), len(errors)))
    mixing /= np.sqrt(np.square((vectors - centre) @ mixing).sum(1).mean()) + 1e-30
    _, sizes, directions = linalg.svd(errors, full_matrices=False)  # so that no one input's error is stored
    mixing = mixing[:, : len(sizes)] * sizes
    left = np.concatenate([drift.left, mixing], axis=1, dtype=np.float32)
    right = np.concatenate([drift.right, directions], dtype=np.float32)
    return Drift(left, right, (drift.shift - centre @ mixing @ directions).astype(np.float32))


def _reduced_rank_ridge(inputs: np.ndarray, targets: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The two factors of the coefficients, under a ridge of this share of the inputs' mean variance.

    Each mixes all the rows, so neither holds any one input's vector.
    """
    count, width = inputs.shape
    ridge = share * float(np.square(inputs).sum()) / width + 1e-30
    if count < width:
        gram = inputs @ inputs.T + ridge * np.eye(count)
        duals = linalg.solve(gram, targets, assume_a="pos")
        directions = _leading_directions(targets - ridge * duals)
        left = inputs.T @ (duals @ directions.T)
    else:
        moments = inputs.T @ inputs + ridge * np.eye(width)
        coefficients = linalg.solve(moments, inputs.T @ targets, assume_a="pos")
        directions = _leading_directions(inputs @ coefficients)
        left = coefficients @ directions.T
    return np.ascontiguousarray(left, np.float32), np.ascontiguousarray(directions, np.float32)


def _leading_directions(rows: np.ndarray) -> np.ndarray:
    """(rank, width): orthonormal directions that hold nearly all the energy of `rows`."""
    _, values, directions = linalg.svd(rows.astype(np.float32), full_matrices=False)
    energies = np.cumsum(np.square(values))
    rank = int(np.searchsorted(energies, _KEPT_ENERGY * energies[-1])) + 1
    return directions[: min(rank, _MOST_RANK)]
