"""What callers give a `Catalogue`, checked and brought to one form."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from warpedit.catalogue.changes import NameReader
from warpedit.catalogue.classifier import Classifier
from warpedit.errors import WarpeditError, listing

_LARGEST = 1e15  # the sum of a vector's squares must fit in float32


def as_views(vectors: Any, width: int | None, argument: str = "vectors") -> np.ndarray:
    """A float32 copy (count, views, width) of vectors (count, width) or (count, views, width)."""
    try:
        given = np.asarray(vectors)
    except (TypeError, ValueError, RuntimeError) as error:
        raise WarpeditError(f"`{argument}` must be an array of numbers: {error}") from error
    if given.dtype.kind not in "biuf":
        raise WarpeditError(f"`{argument}` must be an array of real numbers, and holds {given.dtype}.")
    if given.shape == (0,):
        return np.zeros((0, 1, width or 0), np.float32)
    if given.ndim not in (2, 3) or 0 in given.shape[1:]:
        raise WarpeditError(
            f"`{argument}` has the shape {given.shape}. It must be (count, width) or (count, views, width), "
            "even for one input."
        )
    if width is not None and given.shape[-1] != width:
        raise WarpeditError(
            f"`{argument}` has a width of {given.shape[-1]}, and this catalogue's vectors have {width}. "
            "Use the encoder that it was taught with."
        )
    with np.errstate(over="ignore"):
        views = np.array(given[:, None] if given.ndim == 2 else given, dtype=np.float32, order="C")
    in_range = (views.max((1, 2)) <= _LARGEST) & (views.min((1, 2)) >= -_LARGEST)
    if not in_range.all():
        rows = ", ".join(map(str, np.flatnonzero(~in_range)[:10]))
        raise WarpeditError(f"`{argument}` has NaN, infinity or a value past {_LARGEST:g}, in row {rows}.")
    return views


def as_name(label: Any) -> str:
    """A class name from a string or a whole number."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if not isinstance(label, (str, int)):
        raise WarpeditError(f"A label must be a string or a whole number, unlike {label!r:.100}.")
    return unicodedata.normalize("NFC", str(label))


def as_names(labels: Any, count: int) -> list[str]:
    """A class name for each of `count` inputs. One string names them all."""
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        return [as_name(labels)] * count
    names = [as_name(label) for label in labels]
    if len(names) != count:
        raise WarpeditError(f"There are {count} vectors and {len(names)} labels. Give one label for each.")
    return names


def as_ids(ids: Any) -> list[str]:
    """From one id, several, or entries of `examples`."""
    given = [ids] if isinstance(ids, (str, Mapping)) or not isinstance(ids, Iterable) else list(ids)
    given = [one.get("id") if isinstance(one, Mapping) else one for one in given]
    if wrong := [one for one in given if not (isinstance(one, str) and one)]:
        raise WarpeditError(f"An id must be a string that is not empty, unlike {wrong[0]!r:.100}.")
    return [str(one) for one in given]


def new_ids(ids: Any, count: int) -> list[str]:
    """One id for each of `count` inputs, all different."""
    given = as_ids(ids)
    if len(given) != count:
        raise WarpeditError(f"There are {count} vectors and {len(given)} ids. Give one id for each.")
    if repeated := [one for one, times in Counter(given).items() if times > 1]:
        raise WarpeditError(f"Each id must name one input, and these are repeated:{listing(repeated, 20)}")
    return given


def name_reader(classifier: Classifier, given: Any, names: Sequence[str], width: int | None) -> NameReader | None:
    """What looks class names up in a caller's `name_vectors`.

    Args:
        classifier: The one that is to be changed.
        given: A mapping from names to vectors, or an array with a row for each of `names` or for each different one.
        names: The class names in the call.
        width: Of the catalogue's vectors.
    """
    if given is None:
        return None
    if not classifier.spec.kind.reads_names:
        raise WarpeditError(f"The {classifier.spec.name} head does not read class names. Leave out `name_vectors`.")
    if isinstance(given, Mapping):
        keys = [as_name(name) for name in given]
        rows = as_views(list(given.values()), width, "name_vectors")[:, 0]
    else:
        rows = as_views([given] if np.ndim(given) == 1 else given, width, "name_vectors")[:, 0]
        keys = list(names if len(rows) == len(names) else dict.fromkeys(names))
        if len(rows) != len(keys):
            raise WarpeditError(f"`name_vectors` has {len(rows)} rows for {len(keys)} names. Give a dict by name.")
    vectors = dict(zip(keys, rows, strict=True))

    def read(wanted: Sequence[str]) -> np.ndarray:
        if missing := [name for name in wanted if name not in vectors]:
            raise WarpeditError(f"All classes or none must have `name_vectors`. These have none:{listing(missing, 20)}")
        return np.stack([vectors[name] for name in wanted])

    return read
