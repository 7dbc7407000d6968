"""`Catalogue`: the classifier for people who bring their own vectors."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from warpedit.catalogue import changes, file, finding, metrics, results
from warpedit.catalogue.arguments import as_ids, as_name, as_names, as_views, name_reader, new_ids
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier, HeadSpec, check_prediction_options
from warpedit.catalogue.examples import NO_CLASS, Block, Examples
from warpedit.catalogue.file import State
from warpedit.catalogue.library import Library
from warpedit.errors import WarpeditError, listing

# A head's statistics can be larger than a few examples, and are quick to compute from them again.
_FEW_EXAMPLES = 256


class Catalogue:
    """Classes that are taught from vectors, and answers about vectors. It needs neither torch nor a model.

    Any thread may call any method. Changes take turns, and the rest never wait. A call that fails changes nothing.
    Each change is a session, numbered from 1. A catalogue has no history: what is forgotten is not saved.

    Args:
        head: How classes are told apart: "whitened", "logistic" (the best for sentences), "prototype" or "gkeal".

    Examples:
        >>> catalogue = Catalogue()
        >>> _ = catalogue.add([[1.0, 0.1], [0.9, 0.0], [0.0, 1.0], [0.1, 0.8]], ["cup", "cup", "pen", "pen"])
        >>> catalogue.predict([[0.8, 0.2]])[0]["label"]
        'cup'
    """

    def __init__(self, head: str = "whitened") -> None:
        self._hold(State(Classifier(HeadSpec.new(head)), 0, None))

    @classmethod
    def of(cls, state: State) -> Self:
        """The catalogue in this state. `Editor.catalogue` and `load` make theirs in this way."""
        catalogue = cls.__new__(cls)
        catalogue._hold(state)
        return catalogue

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open the file that `save` wrote at `path`."""
        source = Path(path).expanduser()
        if not source.is_file():
            raise WarpeditError(f"No such file: {path}. Give one that `Catalogue.save` wrote.")
        return cls.of(file.from_bytes(source.read_bytes(), os.fspath(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file at `path`. An earlier one is replaced atomically."""
        target = Path(path).expanduser()
        if target.is_dir():
            raise WarpeditError(f"{path} is a folder. A catalogue is one file, such as 42.safetensors.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._lock:  # so that an earlier state never lands on a later one
            file.write(target, file.to_bytes(self._state))

    def __getstate__(self) -> bytes:
        return file.to_bytes(self._state)

    def __setstate__(self, data: bytes) -> None:
        self._hold(file.from_bytes(data, "The pickled catalogue"))

    def __copy__(self) -> Self:
        return self.of(self._state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.of(self._state)  # a state never changes

    def __repr__(self) -> str:
        classifier = self._state.classifier
        return f"<Catalogue of {len(classifier.classes)} classes, {classifier.spec.name} head>"

    @property
    def session(self) -> int:
        """The number of the last change."""
        return self._state.session

    @property
    def encoder(self) -> str | None:
        """Which encoder made the vectors, if the catalogue came from an editor. Equal encoders give equal strings."""
        return self._state.encoder

    def add(
        self, vectors: Any, labels: Any, ids: Any = None, *, name_vectors: Any = None, top_up: bool = False
    ) -> results.Added:
        """Teach new classes, or give known ones more examples. An example that is already counted is skipped.

        Args:
            vectors: (count, width), or (count, views, width) with the plain input as view 0.
            labels: A class name or whole number for each.
            ids: A string for each, to name it by later. By default it is a hash of the vector.
            name_vectors: A dict from class names to their vectors, as `Editor.embed_names` gives it, for a head that
                learns from names too. Either all classes have one, or none has.
            top_up: Whether the name of one of a model's own classes means that class, and is no clash.

        Returns:
            `{"session", "classes", "examples", "skipped"}`.
        """
        with self._lock:
            before = self._state.classifier
            session = self._state.session + 1
            views = self._some(vectors)
            names = as_names(labels, len(views))
            read_names = name_reader(before, name_vectors, names, views.shape[-1])
            classes = before.classes.with_classes(list(dict.fromkeys(names)), session, top_up)
            class_ids = {name: classes.entry(name).id for name in set(names)}
            given = None if ids is None else new_ids(ids, len(views))
            block = Block.of(views, [class_ids[name] for name in names], session, ids=given)
            block = _uncounted(block, before.examples, classes, by_id=given is not None)
            if not len(block):
                return results.Added(session=None, classes=[], examples=[], skipped=len(views))
            after = changes.taught(before, classes, block, read_names)
            report = results.Added(
                session=session,
                classes=metrics.added_classes(before, after),
                examples=after.describe(after.examples.newest),
                skipped=len(views) - len(block),
            )
            self._publish(after)
        return report

    def predict(self, vectors: Any, top: int = 5, explain: int = 0) -> list[results.Prediction]:
        """Answer for each vector, in order.

        Args:
            vectors: (count, width). Of (count, views, width), view 0 is used.
            top: How many classes to list.
            explain: How many of the most similar examples to list, as `"nearest"`.

        Returns:
            `{"input", "label", "score", "top", "familiarity", "session"}` for each. `input` is the row number, and
            `label` is None when a calibrated catalogue does not know the input.
        """
        check_prediction_options(top, explain)
        classifier, session, _ = self._state
        plain = as_views(vectors, classifier.width)[:, 0]
        return classifier.predictions(plain, range(len(plain)), session, top, explain)

    def probabilities(self, vectors: Any) -> np.ndarray:
        """The scores (count, classes) of `vectors` (count, width), with the columns in the order of `classes`."""
        return softmax(self.logits(vectors), axis=1)

    def logits(self, vectors: Any) -> np.ndarray:
        """As `probabilities`, before the softmax. They are what a stock export gives."""
        classifier = self._state.classifier
        readout = classifier.tempered
        exact = replace(readout, weight=readout.weight.astype(np.float64))  # so that batching does not show
        return exact(as_views(vectors, classifier.width)[:, 0]).astype(np.float64)

    def calibrate(
        self, vectors: Any = None, labels: Any = None, reject_rate: float = 0.05, *, negatives: Any = None
    ) -> dict[str, Any]:
        """Turn on "unknown", and make the scores as sure as they are right. Later changes keep both up to date.

        Args:
            vectors: Held-out inputs (count, width), which are not examples. Without them, those of an earlier call
                are used, or else each example is left out in turn.
            labels: The class of each.
            reject_rate: The share of known inputs that may be called unknown.
            negatives: Inputs (count, width) of no class, which are kept as by `reject`.
        """
        if (vectors is None) != (labels is None):
            raise WarpeditError("Give both `vectors` and `labels`, or neither.")
        with self._lock:
            before = self._state.classifier
            before.require_classes()
            session = self._state.session + 1
            held_out = strangers = None
            if vectors is not None:
                plain, rows = _labelled(before, vectors, labels)
                held_out = Block.of(plain[:, None], before.classes.ids[rows], session)
            if negatives is not None:
                strangers = self._negatives(negatives, NO_CLASS, None, "negatives")
            after, report = changes.calibrate(before, reject_rate, session, held_out, strangers, _rows(strangers))
            self._publish(after)
        return report

    def find(
        self, library: Any, label: Any = None, top: int | None = 50, *, answered: bool = True
    ) -> list[results.Found]:
        """Rank unlabelled vectors, most of which may belong to no class. It changes nothing.

        Args:
            library: Vectors (count, width), or a `Library` of them, which makes the next call much faster.
            label: The class to find. With None, each input is listed once, under its best class.
            top: How many to list, or None for all.
            answered: Whether to list inputs that were taught or rejected, which score 1 or 0.

        Returns:
            `{"input", "label", "score", "match"}` for each, best first. `input` is the row number.
        """
        name = None if label is None else as_name(label)
        return finding.find(self._state.classifier, _as_library(library), name, top, answered)

    def review(self, library: Any, count: int = 20, label: Any = None) -> list[results.Question]:
        """Choose the inputs whose yes or no would teach the most. Give a yes to `add`, and a no to `reject`.

        Args:
            library: As for `find`. Inputs that were taught or rejected are not asked about.
            count: How many questions.
            label: The class to ask about, or None for all.

        Returns:
            `{"input", "label", "score"}` for each, which asks whether that row is of that class.
        """
        name = None if label is None else as_name(label)
        return finding.review(self._state.classifier, _as_library(library), count, name)

    def reject(self, vectors: Any, label: Any = None, ids: Any = None) -> results.Rejected:
        """Say "no" to inputs. They are kept, for finding and for "unknown", until they are forgotten or taught.

        Args:
            vectors: (count, width).
            label: The class that they are not. None means that they are of no class at all.
            ids: A string for each, to `forget` it by. By default it is a hash of the vector.
        """
        with self._lock:
            before = self._state.classifier
            class_id = NO_CLASS if label is None else before.classes.entry(as_name(label)).id
            block = self._negatives(vectors, class_id, ids, "vectors")
            after, report = changes.reject(before, block, _rows(block), self._state.session + 1)
            if report["session"]:
                self._publish(after)
        return report

    def forget(self, ids: Any) -> results.Correction:
        """Take back the examples or negatives with these `ids`. A class goes with its last example."""
        return self._correct(lambda before: changes.forget(before, _selected(before, ids)))

    def move(self, ids: Any, to: Any, *, name_vectors: Any = None) -> results.Correction:
        """Put examples in another class.

        Args:
            ids: Of the examples.
            to: The class, which is made if it is not there.
            name_vectors: As for `add`, if the class is new.
        """
        name = as_name(to)

        def moved(before: Classifier) -> changes.Edit:
            read_names = name_reader(before, name_vectors, [name], before.width)
            return changes.move(before, _selected(before, ids), name, self._state.session + 1, read_names)

        return self._correct(moved)

    def merge(self, name: Any, into: Any) -> results.Correction:
        """Give all the examples of the class `name` to the class `into`, which keeps its id and name."""
        return self._correct(lambda before: changes.merge(before, as_name(name), as_name(into)))

    def remove(self, name: Any) -> None:
        """Take away the class `name` and its examples. Its id is never used again."""
        self._correct(lambda before: changes.remove(before, as_name(name)))

    def rename(self, old: Any, new: Any, *, name_vectors: Any = None) -> None:
        """Give a class another name.

        Args:
            old: Its present name.
            new: A name that no other class has.
            name_vectors: As for `add`, with the new name's vector.
        """
        name = as_name(new)

        def renamed(before: Classifier) -> changes.Edit:
            return changes.rename(before, as_name(old), name, name_reader(before, name_vectors, [name], before.width))

        self._correct(renamed)

    def evaluate(self, vectors: Any, labels: Any, *, negatives: Any = None) -> results.Evaluation:
        """Measure top-1 accuracy, and list the mistakes.

        Args:
            vectors: (count, width).
            labels: The class of each.
            negatives: Inputs (count, width) of no class. With them, precision and recall are reported too.
        """
        classifier = self._state.classifier
        classifier.require_classes()
        plain, rows = _labelled(classifier, vectors, labels)
        strangers = None if negatives is None else as_views(negatives, classifier.width, "negatives")[:, 0]
        return metrics.evaluated(classifier, plain, rows, range(len(rows)), strangers)

    def confusions(self) -> list[results.Confusion]:
        """Which classes are taken for which, worst first, judged on the examples with each left out in turn."""
        return metrics.confusions(self._state.classifier)

    def classes(self) -> list[results.ClassInfo]:
        """`{"id", "name", "session", "examples"}` for each class."""
        return self._state.classifier.classes.describe()

    def examples(self, name: Any = None, *, rejected: bool = False) -> list[results.ExampleInfo]:
        """`{"id", "label", "session", "source"}` for each example, oldest first.

        Args:
            name: A class, or None for all.
            rejected: List the negatives instead. The label of one is the class that it is not, or None.
        """
        return self._state.classifier.listed(None if name is None else as_name(name), rejected)

    def _hold(self, state: State) -> None:
        self._state = state
        self._lock = threading.RLock()

    def _publish(self, classifier: Classifier) -> None:
        if len(classifier.examples) <= _FEW_EXAMPLES:
            classifier = classifier.changed()
        self._state = self._state._replace(classifier=classifier, session=self._state.session + 1)

    def _correct(self, make: Callable[[Classifier], changes.Edit]) -> results.Correction:
        with self._lock:
            edit = make(self._state.classifier)
            if edit.count:
                self._publish(edit.classifier)
            return edit.report(self._state.session)

    def _some(self, vectors: Any, argument: str = "vectors") -> np.ndarray:
        views = as_views(vectors, self._state.classifier.width, argument)
        if not len(views):
            raise WarpeditError(f"`{argument}` is empty. Give at least one input.")
        return views

    def _negatives(self, vectors: Any, class_id: int, ids: Any, argument: str) -> Block:
        plain = self._some(vectors, argument)[:, :1]
        given = None if ids is None else new_ids(ids, len(plain))
        block = Block.of(plain, [class_id] * len(plain), self._state.session + 1, ids=given)
        stored = changes.selected(self._state.classifier, block.ids).all
        _refuse_reused_ids(block, {one.id: one.digest for one in stored})
        return block


def _as_library(given: Any) -> Library:
    return given if isinstance(given, Library) else Library(given)


def _uncounted(block: Block, examples: Examples, classes: Classes, by_id: bool) -> Block:
    """Without the examples that are counted already. An example is known by its id, or else by its vector."""
    stored = examples.with_ids(block.ids) if by_id else examples.with_digests(block.digests)
    _refuse_reused_ids(block, {one.id: one.digest for one in stored})
    owners = {one.id if by_id else one.digest: one.class_id for one in stored}
    rows = []
    conflicts = []
    for row, (key, class_id) in enumerate(zip(block.ids if by_id else block.digests, block.class_ids, strict=True)):
        if key not in owners:
            owners[key] = class_id
            rows.append(row)
        elif owners[key] != class_id:
            conflicts.append(
                f"row {row} is given for {classes.name_of(class_id)!r} and {classes.name_of(owners[key])!r}"
            )
    if conflicts:
        raise WarpeditError(
            "An example can be in one class only. Leave these out, `move` them, or give them `ids` of their own:"
            + listing(conflicts, 20)
        )
    return block if len(rows) == len(block) else block.only(rows)


def _refuse_reused_ids(block: Block, digests: dict[str, str]) -> None:
    pairs = zip(block.ids, block.digests, strict=True)
    if reused := [one for one, digest in pairs if digests.get(one, digest) != digest]:
        raise WarpeditError(f"These ids already name other vectors. `forget` those first:{listing(reused, 20)}")


def _selected(classifier: Classifier, ids: Any) -> changes.Selection:
    wanted = as_ids(ids)
    if not wanted:
        raise WarpeditError("No example was named. Give ids, as `examples` lists them.")
    chosen = changes.selected(classifier, wanted)
    found = {one.id for one in chosen.all}
    if missing := [one for one in wanted if one not in found]:
        raise WarpeditError(f"No such example. `examples` lists the ids. Not found:{listing(missing, 20)}")
    return chosen


def _labelled(classifier: Classifier, vectors: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Test inputs (count, width) and the rows of their classes."""
    plain = as_views(vectors, classifier.width)[:, 0]
    if not len(plain):
        raise WarpeditError("`vectors` is empty. Give at least one input.")
    names = as_names(labels, len(plain))
    rows = classifier.classes.matched(dict.fromkeys(names))
    if removed := [name for name, row in rows.items() if row is None]:
        raise WarpeditError(f"These classes have been removed. Leave their inputs out:{listing(removed, 20)}")
    return plain, np.array([rows[name] for name in names], dtype=np.int64)


def _rows(block: Block | None) -> Sequence[str]:
    return [f"row {row}" for row in range(len(block or ()))]
