"""Examples pooled into anchors: means of three or more alike examples of a class, or of a whole class.

The app export ships the anchors, and the mean of three reveals far less of a photo than its own vector does.
"""

from typing import NamedTuple

import numpy as np

from warpedit.catalogue.detector import rooted
from warpedit.catalogue.examples import NO_CLASS, Examples, ranks_in_class, rounded

FEWEST_POOLED = 3

_PLAIN_SHARE = 0.3  # of an input's point; the rest is the mean of its views
_KEY_BITS = 32
_INPUTS_AT_ONCE = 2048


class Anchors(NamedTuple):
    means: np.ndarray  # (count, width), rooted
    keys: np.ndarray  # (count,): that of each one's class, from `class_keys`

    @property
    def class_ids(self) -> np.ndarray:
        return class_ids_of(self.keys)


def class_keys(inputs: Examples) -> np.ndarray:
    """For each class that has inputs, in the order of the ids, a number that changes whenever those inputs do.

    Its high bits hold the id. Its low bits look random and depend on the vectors alone.
    """
    if not len(inputs):
        return np.zeros(0, np.int64)
    slots = inputs.class_ids[inputs.places] - NO_CLASS
    fractions = np.concatenate([block.shuffle_keys for block in inputs.blocks])[inputs.places]
    sums = np.bincount(slots, np.ceil(fractions.astype(np.float64) * 2**_KEY_BITS)).astype(np.int64)
    present = np.flatnonzero(np.bincount(slots))
    return (present << _KEY_BITS) + sums[present] % 2**_KEY_BITS


def class_ids_of(keys: np.ndarray) -> np.ndarray:
    return (keys >> _KEY_BITS) + NO_CLASS


def sampled_classes(inputs: Examples, most: int) -> np.ndarray:
    """The ids of up to `most` classes, in an order that does not depend on history."""
    keys = class_keys(inputs)
    return class_ids_of(keys[(keys % 2**_KEY_BITS).argsort()[:most]])


def places_by_class(inputs: Examples, class_ids: np.ndarray, most: int | None) -> list[np.ndarray]:
    """The places of up to `most` inputs of each of these classes."""
    if not len(class_ids):
        return []
    places = inputs.shuffled[np.isin(inputs.class_ids[inputs.shuffled], class_ids)]
    if most is not None:
        places = places[ranks_in_class(inputs.class_ids[places]) < most]
    places = places[inputs.class_ids[places].argsort(kind="stable")]
    starts = np.searchsorted(inputs.class_ids[places], class_ids)
    stops = np.searchsorted(inputs.class_ids[places], class_ids, side="right")
    return [places[start:stop] for start, stop in zip(starts, stops, strict=True)]


def pooled(inputs: Examples, earlier: Anchors, most_groups: int, most_inputs: int | None = None) -> Anchors:
    """The anchors of `inputs`. Those of `earlier` are kept for each class whose inputs are still the same.

    Args:
        inputs: Examples or negatives.
        earlier: Anchors of the same width, which may be none.
        most_groups: How many anchors a class may have.
        most_inputs: How many inputs of a class are used, or None for all.
    """
    keys = class_keys(inputs)
    kept = np.isin(earlier.keys, keys)
    changed = keys[~np.isin(keys, earlier.keys)]
    classes = places_by_class(inputs, class_ids_of(changed), most_inputs)
    means = []
    new_keys = []
    for key, points in zip(changed, _points_by_class(inputs, classes), strict=True):
        groups = grouped(points, most_groups)
        means += [points[group].mean(0) for group in groups]
        new_keys += [key] * len(groups)
    old_means = earlier.means if kept.all() else earlier.means[kept]
    if not means:
        return Anchors(old_means, earlier.keys[kept])
    return Anchors(np.concatenate([old_means, rounded(np.stack(means))]), np.append(earlier.keys[kept], new_keys))


def points_of(views: np.ndarray) -> np.ndarray:
    """One point (inputs, width) for the rooted views (inputs, views, width) of each input."""
    return _PLAIN_SHARE * views[:, 0] + (1 - _PLAIN_SHARE) * views.mean(1)


def grouped(points: np.ndarray, most: int) -> list[np.ndarray]:
    """The indices of `points` in up to `most` groups of alike ones. Groups that are alike come next to each other.

    The points are cut in two across their main direction, and each part again, while both sides can keep three.
    """
    count = len(points)
    if count < 2 * FEWEST_POOLED or most < 2:
        return [np.arange(count)]
    along = main_coordinates(points)
    order = along.argsort(kind="stable")
    sizes = np.arange(FEWEST_POOLED, count - FEWEST_POOLED + 1)
    separation = np.square(along[order].cumsum()[sizes - 1]) / (sizes * (count - sizes))
    sides = np.split(order, [sizes[separation.argmax()]])
    return [side[group] for side in sides for group in grouped(points[side], most // 2)]


def main_coordinates(points: np.ndarray) -> np.ndarray:
    """Where each point lies along the direction in which they vary most, by a few steps of the power method."""
    deviations = points - points.mean(0)
    along = deviations @ deviations[np.einsum("ij,ij->i", deviations, deviations).argmax()]
    for _ in range(5):
        along = deviations @ (along @ deviations)
        along /= np.abs(along).max() + 1e-30
    return along


def _points_by_class(inputs: Examples, classes: list[np.ndarray]) -> list[np.ndarray]:
    if not classes:
        return []
    places = np.concatenate(classes)
    parts = np.split(places, range(_INPUTS_AT_ONCE, len(places), _INPUTS_AT_ONCE))
    points = np.concatenate([points_of(rooted(inputs.views(part))) for part in parts])
    return np.split(points, np.cumsum([len(one) for one in classes[:-1]], dtype=np.int64))
