"""A library of unlabelled vectors, and what it shows about "everything else"."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from warpedit.catalogue.anchors import main_coordinates
from warpedit.catalogue.arguments import as_views
from warpedit.catalogue.examples import Examples, unit

_MOST_DIMENSIONS = 256
_MOST_FOR_COVARIANCE = 8192
_LARGEST_CELL = 4096  # neighbours are sought within cells of this size, so that the cost is linear
_VALUES_AT_ONCE = 2**22
_MOST_PLACED = 20_000  # examples whose places are remembered
_STEPS = 12  # of diffusion
_SAME = 1e-3  # of a vector's length: more than another batch or float16 changes it by
_SKETCH = 8  # dimensions in which equal vectors are sought


@dataclass(frozen=True)
class Constants:
    """`recipes/measure/unknown/finding.py choose` compares each with its neighbours."""

    shrinkage: float = 2.5  # of the covariance, in units of its mean variance
    neighbours: float = 8
    stay: float = 0.15  # the weight of an input's own vector, beside that of a typical input's neighbours
    example_stay: float = 3.0  # the same for an example, which may have nothing like it in the library
    sharpness: float = 2.0  # of the kernel
    ridge: float = 0.5
    strictness: float = 7.9  # scales the threshold for a match
    doubt: float = 0.25  # questions are about inputs that score within about this share of that threshold


class Library:
    """Unlabelled vectors to search, for `find` and `review`. It keeps what the first call computes about them.

    It never changes, so any number of catalogues and threads may share one.

    Args:
        vectors: (count, width), from the encoder that the catalogue was taught with.
    """

    constants = Constants()

    def __init__(self, vectors: Any) -> None:
        self.vectors = np.ascontiguousarray(as_views(vectors, None)[:, 0])
        self.vectors.flags.writeable = False
        self.inputs: Sequence[Any] = range(len(self.vectors))  # what results call each

    def __len__(self) -> int:
        return len(self.vectors)

    def __repr__(self) -> str:
        return f"<Library of {len(self):,} inputs>"

    @cached_property
    def space(self) -> "Space":
        """Where its inputs and a catalogue's examples are compared."""
        return Space.of(self.vectors, self.constants)

    def copies(self, inputs: Examples) -> tuple[np.ndarray, np.ndarray]:
        """The rows of this library that hold one of `inputs`, and the class id of that one."""
        pairs = [np.zeros((2, 0), np.int64)]
        for places in _parts(inputs.places, 4096):
            vectors = inputs.plain(places)
            radii = _SAME * np.linalg.norm(vectors, axis=1)
            near = self._tree.query_ball_point(vectors @ self._sketch, radii)
            which = np.repeat(np.arange(len(places)), [len(rows) for rows in near])
            rows = np.concatenate(near).astype(np.int64)
            same = np.linalg.norm(self.vectors[rows] - vectors[which], axis=1) <= radii[which]
            pairs.append(np.stack([rows[same], places[which[same]]]))
        rows, places = np.concatenate(pairs, axis=1)
        return rows, inputs.class_ids[places]

    def adopt_statistics(self, other: "Library") -> None:
        """Take what has been computed about `other`, which has the same vectors."""
        vars(self).update({name: value for name, value in vars(other).items() if name in ("space", "_tree")})

    @cached_property
    def _sketch(self) -> np.ndarray:
        """A few orthonormal directions, along which no two vectors are further apart than they really are."""
        directions = np.random.default_rng(0).standard_normal((self.vectors.shape[1], _SKETCH))
        return np.linalg.qr(directions)[0].astype(np.float32)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.vectors @ self._sketch)


@dataclass(frozen=True, eq=False)
class Space:
    """Vectors are centred and whitened by the library, and then each is blended with its nearest neighbours.

    Whitening makes what is common in the library count for little. Blending draws together the inputs that are
    joined by a chain of look-alikes, as those of one class tend to be.
    """

    centre: np.ndarray  # (width,)
    whitening: np.ndarray  # (width, dimensions)
    whitened: np.ndarray  # (count, dimensions), at unit length
    blended: np.ndarray  # likewise
    blended_lengths: np.ndarray  # (count,), before they were scaled
    pull: float  # the weight of a typical input's neighbours
    constants: Constants
    _placed: dict[bytes, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, vectors: np.ndarray, constants: Constants) -> Self:
        """For a library's vectors (count, width), of which there is at least one."""
        centre, whitening = _whitening(vectors, constants.shrinkage)
        whitened = np.concatenate([unit((unit(part) - centre) @ whitening) for part in _parts(vectors, 4096)])
        links = _links(whitened, round(constants.neighbours))
        pull = max(float(np.median(links.sum(1))), 1e-6)
        links = links + links.T
        stay = constants.stay * pull
        totals = (links.sum(1) + stay)[:, None].astype(np.float32)
        blended = np.empty_like(whitened)
        for columns in _parts(np.arange(whitened.shape[1]), 32):  # a few columns stay in the processor's cache
            own = np.ascontiguousarray(whitened[:, columns])
            spread = own
            for _ in range(_STEPS):
                spread = (stay * own + links @ spread) / totals
            blended[:, columns] = spread
        lengths = np.sqrt(np.einsum("ij,ij->i", blended, blended)).clip(min=1e-12)
        blended /= lengths[:, None]
        return cls(centre, whitening, whitened, blended, lengths, pull, constants)

    def whiten(self, vectors: np.ndarray) -> np.ndarray:
        """Vectors (count, width), as `whitened` has the library's own."""
        return unit((unit(vectors) - self.centre) @ self.whitening)

    def placed(self, vectors: np.ndarray) -> np.ndarray:
        """Examples' vectors (count, width), blended as the library's own are. Each is computed once."""
        keys = [vector.tobytes() for vector in vectors]
        known = {key: point for key in keys if (point := self._placed.get(key)) is not None}
        missing = np.array([index for index, key in enumerate(keys) if key not in known], np.int64)
        for part in _parts(missing, max(1, _VALUES_AT_ONCE // len(self.whitened))):
            own = self.whiten(vectors[part])
            nearest, weights = _nearest(own @ self.whitened.T, round(self.constants.neighbours))
            around = np.einsum("ij,ijk->ik", weights * self.blended_lengths[nearest], self.blended[nearest])
            points = unit(self.constants.example_stay * self.pull * own + around)
            copies, columns = np.nonzero(weights > 1 - _SAME)  # an input of the library keeps its place there
            points[copies] = self.blended[nearest[copies, columns]]
            known.update(zip((keys[index] for index in part), points, strict=True))
        if len(self._placed) > _MOST_PLACED:
            self._placed.clear()
        self._placed.update(known)
        return np.array([known[key] for key in keys], np.float32).reshape(len(keys), self.blended.shape[1])

    def kernel(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        """(points, others): 1 for equal points, 0 for unrelated ones, and rising steeply between."""
        sharpness = np.float32(self.constants.sharpness)
        values = points @ (sharpness * others).T
        np.exp(values, out=values)
        values -= 1
        values /= np.expm1(sharpness)
        return values


def _whitening(vectors: np.ndarray, shrinkage: float) -> tuple[np.ndarray, np.ndarray]:
    sample = unit(vectors[:: -(-len(vectors) // _MOST_FOR_COVARIANCE)])
    centre = sample.mean(0)
    sample -= centre
    variances, axes = np.linalg.eigh((sample.T @ sample).astype(np.float64) / len(sample))
    # A small library shows its covariance poorly, and is believed less.
    ridge = (shrinkage + 2 * sample.shape[1] / len(sample)) * variances.mean() + 1e-12
    whitening = axes / np.sqrt(variances.clip(min=0) + ridge)
    return centre, whitening[:, -_MOST_DIMENSIONS:].astype(np.float32)


def _links(points: np.ndarray, neighbours: int) -> sparse.csr_array:
    """(count, count): the weight of each point's link to each of its nearest neighbours."""
    sources = []
    targets = []
    weights = []
    for cell in _cells(points, np.arange(len(points))):
        members = points[cell]
        for part in _parts(np.arange(len(cell)), 512):
            cosines = members[part] @ members.T
            cosines[np.arange(len(part)), part] = -1
            nearest, their_weights = _nearest(cosines, neighbours)
            sources.append(np.repeat(cell[part], nearest.shape[1]))
            targets.append(cell[nearest].ravel())
            weights.append(their_weights.ravel())
    entries = np.concatenate(weights), (np.concatenate(sources), np.concatenate(targets))
    return sparse.csr_array(entries, shape=(len(points), len(points)))


def _cells(points: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """`rows`, halved across their main direction until each part is small enough."""
    if len(rows) <= _LARGEST_CELL:
        yield rows
        return
    for half in np.array_split(rows[main_coordinates(points[rows]).argsort(kind="stable")], 2):
        yield from _cells(points, half)


def _nearest(cosines: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns of each row's `count` highest cosines, and a weight for each."""
    count = min(count, cosines.shape[1])
    columns = np.argpartition(cosines, -count, axis=1)[:, -count:]
    return columns, np.take_along_axis(cosines, columns, axis=1).clip(min=0) ** 3


def _parts(array: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (array[start : start + size] for start in range(0, len(array), size))
