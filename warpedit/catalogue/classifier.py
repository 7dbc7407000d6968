"""A classifier as a value: its classes, its examples, the head that they give, and its answers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from scipy.special import softmax

from warpedit.catalogue.classes import Classes
from warpedit.catalogue.examples import GONE, NO_CLASS, Block, Drift, Example, Examples, spread_over_classes, unit
from warpedit.catalogue.heads import HEADS, Head, Readout, with_names
from warpedit.catalogue.results import ExampleInfo, NegativeInfo, Neighbour, Prediction, Ranked
from warpedit.errors import WarpeditError
from warpedit.lazy import Lazy

if TYPE_CHECKING:
    from warpedit.catalogue.detector import Detector

_SCALE_EXAMPLES = 128  # enough to fit one number
_VALUES_AT_ONCE = 2**22  # inputs × classes


@dataclass(frozen=True)
class HeadSpec:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)  # for `Head.fit`

    def __post_init__(self) -> None:
        if self.name not in HEADS:
            choices = ", ".join(name for name, kind in HEADS.items() if kind.from_examples)
            raise WarpeditError(f"There is no head {self.name!r}. Choose from {choices}.")

    @classmethod
    def new(cls, name: str) -> Self:
        """Of a head that is to be made from examples alone."""
        spec = cls(name)
        if not spec.kind.from_examples:
            raise WarpeditError(
                f"The {name} head extends a model's own classes. An Editor has it, without `base` or `empty`."
            )
        return spec

    @property
    def kind(self) -> type[Head]:
        return HEADS[self.name]


@dataclass(frozen=True)
class Calibration:
    session: int
    temperature: float
    threshold: float  # on the top logit less the mean logit, for exports that give only logits
    reject_rate: float
    stale: bool = False

    def __post_init__(self) -> None:
        if not (0 < self.temperature < np.inf and 0 <= self.threshold < np.inf and 0 <= self.reject_rate <= 1):
            raise ValueError("the calibration's numbers are out of range")


class Outputs(NamedTuple):
    logits: np.ndarray  # (inputs, classes), with the temperature folded in
    familiarity: np.ndarray  # (inputs,), from 0 to 1
    known: np.ndarray  # (inputs,); always true until the classifier is calibrated


class LeftOut(NamedTuple):
    places: np.ndarray  # among the examples
    labels: np.ndarray  # their rows
    logits: np.ndarray  # each from a head that does not count that example, before any temperature


@dataclass(frozen=True, eq=False)
class Classifier:
    """It never changes, so any number of threads may use it. `changes.py` makes the next one.

    Answering needs only `classes`, `readout` and `detector`. The rest is read when a change asks for it.
    """

    spec: HeadSpec
    classes: Classes = field(default_factory=Classes)
    examples: Examples = field(default_factory=Examples)
    held_out: Examples = field(default_factory=Examples)  # labelled inputs that calibrate it, and are not taught
    negatives: Examples = field(default_factory=Examples)  # each with the id of the class that it is not, or NO_CLASS
    name_vectors: Mapping[str, np.ndarray] = field(default_factory=dict)  # by class name, if the head reads names
    readout: Readout | None = None  # what the head built, before any temperature; None where there are no classes
    detector: "Detector | None" = None  # likewise
    calibration: Calibration | None = None
    fitted: Lazy[Head] | None = None  # the head, where it is at hand; otherwise it is fitted when it is needed

    @cached_property
    def head(self) -> Head:
        """The head of these examples, whatever history led to them."""
        self.require_classes()
        if self.fitted:
            return self.fitted()
        start = self._starting_head()
        shuffled = self.examples.shuffled
        rest = shuffled[~self.examples.founding[shuffled]]
        vectors = self.examples.views(rest)
        if start is None:
            return self._named(self._rescaled(self.spec.kind.of(vectors, self.labels(rest))))
        return self._named(start.updated(vectors, self.labels(rest)) if len(rest) else start)

    @cached_property
    def tempered(self) -> Readout:
        """The readout that answers, and that is exported."""
        self.require_classes()
        assert self.readout is not None
        return self.readout.tempered(self.calibration.temperature) if self.calibration else self.readout

    @property
    def width(self) -> int | None:
        """Of the vectors, or None before it has seen any."""
        if self.readout is None:
            blocks = self.examples.blocks + self.negatives.blocks
            return blocks[0].vectors.shape[-1] if blocks else None
        centres = self.readout.centres
        return (self.readout.weight if centres is None else centres).shape[1]

    def require_classes(self) -> None:
        if not len(self.classes):
            raise WarpeditError("There are no classes yet. Add some first.")

    def labels(self, places: np.ndarray) -> np.ndarray:
        """The rows of the classes of the examples at these places."""
        return self.classes.rows_of(self.examples.class_ids[places])

    def held_out_inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Their vectors (count, width) and their rows, in an order that does not depend on history."""
        places = self.held_out.shuffled
        vectors = self.held_out.plain(places).reshape(len(places), self.width or 0)
        return vectors, self.classes.rows_of(self.held_out.class_ids[places])

    def negative_inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Their vectors (count, width), and the row of the class that each is not, or −1 for "none of them"."""
        places = self.negatives.shuffled
        vectors = self.negatives.plain(places).reshape(len(places), self.width or 0)
        return vectors, self.classes.rows_of(self.negatives.class_ids[places])

    def changed(self, **parts: Any) -> Self:
        """With other classes, examples or names. The readout and the detector are stale until it is refitted."""
        return replace(self, fitted=None, **parts)

    def keeping_head(self, **parts: Any) -> Self:
        """With other parts that the head does not depend on."""
        at_hand = vars(self).get("head")
        return replace(self, fitted=self.fitted if at_hand is None else Lazy.of(at_hand), **parts)

    def extended(self, classes: Classes, block: Block, name_vectors: Mapping[str, np.ndarray]) -> Self:
        """`changed`, with one more block, whose new classes come last. The head so far saves work where it can."""
        examples = self.examples.with_block(block)
        after = self.changed(
            classes=classes.counted(examples.counted_class_ids), examples=examples, name_vectors=name_vectors
        )
        if not len(self.classes) or not (self._settled or self.spec.kind.incremental):
            return after
        return replace(after, fitted=Lazy.of(after._updated(self.head, block)))

    def drifted(self, drift: Drift) -> Self:
        """`changed`, with all stored vectors moved to match a tuned encoder."""
        names = self.name_vectors
        if self.spec.kind.reads_names == "sentences":  # the same encoder read them
            names = {name: drift(vector) for name, vector in names.items()}
        return self.changed(
            examples=self.examples.drifted(drift),
            held_out=self.held_out.drifted(drift),
            negatives=self.negatives.drifted(drift),
            name_vectors=names,
        )

    def outputs(self, vectors: np.ndarray) -> Outputs:
        """The one path from vectors (count, width) to answers."""
        logits = self.tempered(vectors)
        assert self.detector is not None
        return Outputs(logits, *self.detector(vectors, logits))

    def best_rows(self, vectors: np.ndarray) -> np.ndarray:
        return np.concatenate([self.tempered(part).argmax(1) for part in self._parts(vectors)])

    def known(self, vectors: np.ndarray) -> np.ndarray:
        return np.concatenate([self.outputs(part).known for part in self._parts(vectors)])

    def predictions(
        self, vectors: np.ndarray, inputs: Iterable[Any], session: int, top: int, explain: int
    ) -> list[Prediction]:
        """`inputs` are what to call each of `vectors`."""
        names = iter(inputs)
        found = []
        for part in self._parts(vectors):
            outputs = self.outputs(part)
            neighbours = self._nearest(part, explain) if explain else None
            for index, ranked in enumerate(self._ranked(outputs.logits, top)):
                prediction = Prediction(
                    input=next(names),
                    label=ranked[0]["label"] if outputs.known[index] else None,
                    score=ranked[0]["score"],
                    top=ranked,
                    familiarity=float(outputs.familiarity[index]),
                    session=session,
                )
                if neighbours is not None:
                    prediction["nearest"] = neighbours[index]
                found.append(prediction)
        return found

    def left_out(self, most: int, among: np.ndarray | None = None) -> LeftOut:
        """For up to `most` examples, or of the places `among`, spread over the classes that have more than one."""
        places = self.examples.shuffled if among is None else among
        places = places[self.classes.counts[self.labels(places)] > 1]
        places = places[spread_over_classes(self.labels(places), most)]
        founding = self.examples.founding[places]
        size = max(1, min(256, _VALUES_AT_ONCE // len(self.classes)))
        logits = np.zeros((len(places), len(self.classes)), dtype=np.float32)
        for base in (True, False):
            for part in _split(np.flatnonzero(founding == base), size):
                logits[part] = self.head.left_out(self.examples.views(places[part]), self.labels(places[part]), base)
        return LeftOut(places, self.labels(places), logits)

    def describe(self, examples: Iterable[Example]) -> list[ExampleInfo]:
        name_of = self.classes.name_of
        return [
            ExampleInfo(id=one.id, label=name_of(one.class_id), session=one.session, source=one.source)
            for one in examples
        ]

    def describe_negatives(self, negatives: Iterable[Example]) -> list[NegativeInfo]:
        return [
            NegativeInfo(
                id=one.id,
                label=None if one.class_id == NO_CLASS else self.classes.name_of(one.class_id),
                session=one.session,
                source=one.source,
            )
            for one in negatives
        ]

    def listed(self, name: str | None, rejected: bool = False) -> list[Any]:
        """The examples, or the negatives, of one class or of all."""
        inputs = self.negatives if rejected else self.examples
        places = inputs.named_places
        if name is not None:
            places = places[inputs.class_ids[places] == self.classes.entry(name).id]
        return (self.describe_negatives if rejected else self.describe)(inputs.at(places))

    @property
    def _settled(self) -> bool:
        """Whether a pool or a founding block has fixed the head's settings."""
        if self.examples.pool:
            return max(self.examples.pool.class_ids) != GONE
        return bool(self.examples.founding[self.examples.places].any())

    def _starting_head(self) -> Head | None:
        """The head of the pool or of the founding block, on the present rows."""
        if not self._settled:
            return None
        if pool := self.examples.pool:
            head = pool.head()
            return head.regrouped(self.classes.rows_of(np.array(pool.class_ids[: len(head)])), len(self.classes))
        places = self.examples.shuffled[self.examples.founding[self.examples.shuffled]]
        present, labels = np.unique(self.labels(places), return_inverse=True)
        kept = self.examples.blocks[0].fitted
        key = places.tobytes() + labels.tobytes()
        if (fitted := kept.get(key)) is None:
            fitted = self.spec.kind.fit(self.examples.views(places), labels, **self.spec.options)
            kept.clear()
            kept[key] = fitted
        return fitted.regrouped(present, len(self.classes))

    def _updated(self, earlier: Head, block: Block) -> Head:
        head = earlier.updated(block.vectors, self.classes.rows_of(block.class_ids))
        return self._named(head if self._settled else self._rescaled(head))

    def _rescaled(self, head: Head) -> Head:
        places = self.examples.shuffled
        several = places[self.classes.counts[self.labels(places)] > 1]
        sample = (several if len(several) else places)[:_SCALE_EXAMPLES]
        return head.rescaled(self.examples.views(sample), self.labels(sample), alone=not len(several))

    def _named(self, head: Head) -> Head:
        if not self.name_vectors:
            return head
        return with_names(head, np.stack([self.name_vectors[name] for name in self.classes.names]))

    def _parts(self, vectors: np.ndarray) -> list[np.ndarray]:
        self.require_classes()
        return _split(vectors, max(1, min(1024, _VALUES_AT_ONCE // len(self.classes))))

    def _ranked(self, logits: np.ndarray, top: int) -> list[list[Ranked]]:
        scores = softmax(logits, axis=1)
        entries = self.classes.entries
        return [
            [Ranked(id=entries[row].id, label=entries[row].name, score=float(scores[index, row])) for row in rows]
            for index, rows in enumerate(top_columns(logits, top).tolist())
        ]

    def _nearest(self, vectors: np.ndarray, count: int) -> list[list[Neighbour]]:
        places = self.examples.named_places
        found: list[list[Neighbour]] = []
        if not len(places):
            return [[] for _ in vectors]
        for part in _split(vectors, max(1, _VALUES_AT_ONCE // len(places))):
            cosines = (unit(part) @ self.examples.directions.T).clip(-1, 1)
            for its_cosines, columns in zip(cosines, top_columns(cosines, count), strict=True):
                pairs = zip(self.examples.at(places[columns]), its_cosines[columns].tolist(), strict=True)
                found.append([self._neighbour(example, cosine) for example, cosine in pairs])
        return found

    def _neighbour(self, example: Example, cosine: float) -> Neighbour:
        label = self.classes.name_of(example.class_id)
        return Neighbour(id=example.id, label=label, source=example.source, similarity=cosine)


def top_columns(scores: np.ndarray, count: int) -> np.ndarray:
    """For each row, the columns of its `count` highest scores, best first."""
    if count >= scores.shape[1]:
        return (-scores).argsort(axis=1, kind="stable")
    columns = np.sort(np.argpartition(-scores, count - 1, axis=1)[:, :count], axis=1)
    order = (-np.take_along_axis(scores, columns, axis=1)).argsort(axis=1, kind="stable")
    return np.take_along_axis(columns, order, axis=1)


def check_prediction_options(top: int, explain: int) -> None:
    if top < 1 or explain < 0:
        raise WarpeditError(f"`top` is {top} and `explain` is {explain}. They must be at least 1 and 0.")


def _split(array: np.ndarray, size: int) -> list[np.ndarray]:
    return [array[start : start + size] for start in range(0, len(array), size)]
