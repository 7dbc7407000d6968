"""The editor: the current version of a classifier, and a lock that changes take in turn."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self, overload

import numpy as np

from warpedit.catalogue import finding, metrics, results
from warpedit.catalogue.catalogue import Catalogue
from warpedit.catalogue.file import State
from warpedit.data.items import Item, Items, class_name
from warpedit.data.names import read_names
from warpedit.data.sources import HELD_OUT_SPLITS, Columns, read_items, stream_items
from warpedit.editing import adding, answers, calibrating, correcting, erasing, measuring, rebuilding, start
from warpedit.editing.finding import InputLibrary, read_library
from warpedit.editing.version import Version, as_accuracy
from warpedit.encoders.loading import load_backbone
from warpedit.encoders.sources import hub_id, licence
from warpedit.errors import WarpeditError
from warpedit.locations import is_hub_id
from warpedit.runtime import choose_device
from warpedit.store.history import log_entries
from warpedit.store.workspace import Workspace

Location = str | os.PathLike[str]


class Editor:
    """A model with the classes that it has been taught, and their history. Make one with `create` or `load`.

    Each change is a new session, numbered from 0, and a call that fails or is interrupted changes nothing.
    Nothing is written to a workspace until `save`. Results are plain dicts and lists, as `--json` prints them.

    Any thread may call any method. Changes take turns; the rest never wait, and each sees one whole session.
    `copy.copy(editor)` is a cheap editor of its own, at the same session.

    DATA is a folder of class folders, an archive, a table, a dataset or `{"name": [inputs]}`, as
    docs/reference/input.md describes. Wherever a method takes DATA, `split` chooses the part of it to read, and
    `image_column`, `text_column` and `label_column` name a table's columns where they cannot be told apart.
    """

    def __init__(self, version: Version) -> None:
        self._version = version
        self._turn = threading.RLock()
        self._library: InputLibrary | None = None  # the last one, so that even an unsaved editor computes it once

    def __copy__(self) -> Self:
        return type(self)(self._version)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()  # a version never changes

    @classmethod
    def create(
        cls,
        model: Any,
        *,
        base: Any = None,
        reference: Any = None,
        head: str | None = None,
        tune: str | None = None,
        base_epochs: int | None = None,
        image_size: int | None = None,
        seed: int = 0,
        layers: str | Sequence[str] = "auto",
        processor: Any = None,
        model_args: dict[str, Any] | None = None,
        split: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        text_column: str | None = None,
        empty: bool = False,
        weights: Any = None,
        labels: Any = None,
        preprocessing: Mapping[str, Any] | None = None,
        device: Any = None,
        time_budget: float | None = None,
    ) -> Self:
        """Start a workspace from a pretrained model. By default the model keeps its own classes.

        Args:
            model: A Hub id, an architecture's name, a folder, or a live model, which is copied.
            base: Labelled DATA. Its classes replace the model's own, under a new head.
            reference: Without `base`, unlabelled inputs of what the model must go on recognising.
            empty: Start with no classes at all.
            head: With `base` or `empty`: "whitened" (the default), "logistic" (that for text), "prototype" or "gkeal".
            tune: "warp", "none" or "full". The default is "warp" with `base` photos and a linear head, else "none".
            base_epochs: Epochs of training the last blocks on `base` first. By default, trials on held-out base
                photos choose whether and how to adapt the model. 0 leaves it as it is.
            time_budget: About how many seconds those trials may take, and the training in each later large session.
            image_size: The side of the square that photos are resized to. The default is the model's own.
            seed: Seeds the augmentation.
            layers: The layers to tune, as for `rotate_model`.
            weights: A checkpoint file for `model`'s architecture.
            labels: The names of the model's own classes: a list, a dict by index, or a file.
            preprocessing: Any of `mean`, `std`, `crop` and `interpolation`, where the model's are not right.
            processor: The image processor or tokenizer of a live transformers model, if not the checkpoint's.
            model_args: The extra arguments that a live timm model was created with.
            device: Where the model runs. The default is CUDA if there is one, or else the CPU.
        """
        resolved = start.resolve_method(base is not None, reference is not None, empty, head, tune, base_epochs)
        method = start.Method(*resolved, layers, base_epochs, seed, time_budget)
        device = choose_device(device)
        if labels is not None and not method.keeps_own_classes:
            raise WarpeditError("`labels` names the model's own classes, which `base` and `empty` replace.")
        start.check_present(base, reference)
        loading = {"processor": processor, "model_args": model_args, "preprocessing": preprocessing}
        backbone, provenance = _load(model, weights, labels, image_size=image_size, **loading)
        method = method.usual_for(backbone.kind, head, tune)
        data = reference if base is None else base
        columns = Columns(split, image_column, label_column, text_column)
        given = None if data is None else read_items(data, columns, kind=backbone.kind, labelled=base is not None)
        return cls(start.begin(backbone, method, given, device, provenance))

    @classmethod
    def load(cls, source: Location, *, revision: str | None = None, device: Any = None) -> Self:
        """Open a workspace that was saved or pushed.

        Args:
            source: Its folder, or the id of its Hub repo.
            revision: For a Hub repo, a tag such as "session-2". The default is the last push.
            device: Where the model runs. The default is CUDA if there is one, or else the CPU.
        """
        device = choose_device(device)
        if is_hub_id(source):
            from warpedit.export.hub import pull

            return cls(Version.open(pull(os.fspath(source), revision), device))
        if revision is not None:
            raise WarpeditError(f"`revision` is for Hub repos, and {source} is a path. Use `rollback`.")
        return cls(Version.open(Workspace.open(source), device))

    def refresh(self, path: Location, *, discard: bool = False) -> None:
        """Take what a workspace holds now, as `load` would, but without loading the backbone again.

        Args:
            path: The workspace's folder.
            discard: Drop any sessions that this editor has not saved. Without it, they make the call fail.
        """
        with self._turn:
            version = self._version
            workspace = Workspace.open(path)
            unsaved = version.workspace.unsaved_sessions
            if unsaved and not discard and not workspace.manifest.continues(version.workspace.manifest):
                raise WarpeditError(
                    f"This editor has not saved session {unsaved[0]} or any after it, and {path} lacks them. "
                    "`save` them first, or pass `discard=True` to drop them."
                )
            if workspace.manifest != version.workspace.manifest:
                self._version = Version.open(workspace, version.device, near=version)

    def save(self, path: Location) -> None:
        """Write the workspace, atomically. `path` is new, empty, or holds an earlier state of this one."""
        with self._turn:
            self._version.save(path)

    @property
    def kind(self) -> str:
        """What the model reads: "image" or "text"."""
        return self._version.backbone.kind

    def add(
        self,
        data: Any,
        *,
        dry_run: bool = False,
        check: Any = None,
        max_drop: float | None = None,
        split: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        text_column: str | None = None,
        top_up: bool = False,
        time_budget: float | None = None,
    ) -> results.AddReport:
        """Teach new classes, or give known ones more examples. One that is already counted is skipped.

        Args:
            data: Labelled DATA.
            dry_run: Make the report, and change nothing.
            check: Labelled DATA of the old classes, on which forgetting is measured.
            max_drop: The most points of accuracy that the old classes may lose on `check`.
            top_up: Whether the name of one of the model's own classes means that class, and is no clash.
            time_budget: About how many seconds a large session may spend on training, in place of the workspace's.

        Returns:
            The new session's number, what each class gained, the examples' ids, and the forgetting that was measured.

        Raises:
            CheckFailed: If the old classes would lose more than `max_drop`. Nothing is changed then.
        """
        items = self._read(data, Columns(split, image_column, label_column, text_column))
        held_out = self._held_out(check, None, image_column, label_column, text_column)
        with self._turn:
            self._version, report = adding.add(self._version, items, held_out, max_drop, dry_run, top_up, time_budget)
        return report

    def forget(self, examples: Any, *, erase: bool = False) -> results.Correction:
        """Take back examples, held-out inputs or negatives. A class goes with its last example.

        Earlier sessions keep them, so this can be rolled back, but no later export, report or push holds them.

        Args:
            examples: Their ids, entries of `examples`, or the inputs themselves.
            erase: Also take them out of every session and every library's vectors, for good. `save` then deletes
                them from the disk. The result gains `"erased"`, a count, and `"cannot_reach"`, a list of sentences.
        """
        with self._turn:
            self._version, report = (erasing if erase else correcting).forget(self._version, examples)
        return report

    def move(self, examples: Any, to: str) -> results.Correction:
        """Put examples in another class.

        Args:
            examples: Their ids, entries of `examples`, or the inputs themselves.
            to: The class, which is made if it is not there.
        """
        with self._turn:
            self._version, report = correcting.move(self._version, examples, to)
        return report

    def merge(self, name: str, into: str) -> results.Correction:
        """Give all the examples of the class `name` to the class `into`, which keeps its id and name."""
        with self._turn:
            self._version, report = correcting.merge(self._version, name, into)
        return report

    def remove(self, name: str, *, erase: bool = False) -> results.Erasure | None:
        """Retire a class. Its id is never used again.

        Args:
            name: The class. Write "#12" to name one by its id.
            erase: Also take its name and its inputs out of every session, as `forget` does, and return the result
                that `forget` would. A class that was removed before can be erased too.
        """
        with self._turn:
            if not erase:
                self._version = correcting.remove(self._version, name)
                return None
            self._version, report = erasing.remove(self._version, name)
        return report

    def rename(self, old: str, new: str) -> None:
        """Give the class `old` the name `new`, which no other class may have. It keeps its id."""
        with self._turn:
            self._version = correcting.rename(self._version, old, new)

    def rollback(self, session: int) -> None:
        """Make the state after `session` current again. That is a new session, so it can be undone too."""
        with self._turn:
            self._version = self._version.restored(session)

    def prune(self, keep: int) -> results.Pruned:
        """Drop all but the last `keep` sessions' files, with any example that only those had. `save` deletes them."""
        with self._turn:
            self._version, report = correcting.prune(self._version, keep)
        return report

    def rebuild(
        self,
        model: Any,
        data: Any,
        *,
        allow_missing: bool = False,
        reference: Any = None,
        base_epochs: int | None = None,
        image_size: int | None = None,
        processor: Any = None,
        model_args: dict[str, Any] | None = None,
        weights: Any = None,
        labels: Any = None,
        preprocessing: Mapping[str, Any] | None = None,
        split: str | None = None,
        image_column: str | None = None,
        text_column: str | None = None,
    ) -> results.Rebuilt:
        """Learn the present classes again from their inputs, with their ids and names, on this model or another.

        It is a session, so it can be rolled back. The arguments that are not listed here are those of `create`.

        Args:
            model: As for `create`, or None for the weights that the workspace started with.
            data: DATA that holds the examples. They are found by their content, whatever their names or labels there.
            allow_missing: Go on without the examples that `data` lacks, where that would be an error.
        """
        loading = {"processor": processor, "model_args": model_args, "preprocessing": preprocessing}
        model_options = (*loading.values(), image_size, weights, labels, base_epochs)
        if model is None and any(option is not None for option in model_options):
            raise WarpeditError("Those options are for a new model. Name it with `model`.")
        items = self._read(data, Columns(split, image_column, None, text_column), labelled=False)
        references = self._unlabelled(reference, None, None)
        with self._turn:
            before = self._version
            found = rebuilding.located(before, items, allow_missing)
            backbone = None
            provenance: dict[str, Any] = {}
            if model is not None:
                backbone, provenance = _load(model, weights, labels, image_size=image_size, **loading)
                if size := rebuilding.inherited_size(before.origin.backbone, backbone, image_size):
                    backbone, provenance = _load(model, weights, labels, image_size=size, **loading)
            self._version = rebuilding.rebuild(before, found, backbone, references, base_epochs, provenance)
            session = self._version.session
        return {
            "session": session.number,
            "summary": session.summary,
            "examples": len(found.examples),
            "missing": found.missing,
        }

    def calibrate(
        self,
        data: Any = None,
        *,
        reject_rate: float = 0.05,
        split: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        text_column: str | None = None,
        negatives: Any = None,
    ) -> dict[str, Any]:
        """Turn on "unknown", and make the scores as sure as they are right. Later changes keep both up to date.

        Args:
            data: Labelled DATA that was not taught. Without it, that of an earlier call is used, or else each
                example is left out in turn.
            reject_rate: The share of known inputs that may be called unknown.
            negatives: Unlabelled inputs of no class, which are kept as by `reject`.
        """
        known = self._held_out(data, split, image_column, label_column, text_column)
        strangers = self._unlabelled(negatives, image_column, text_column)
        with self._turn:
            self._version, report = calibrating.calibrate(self._version, known, strangers, reject_rate)
        return report

    def library(
        self, source: Any, *, split: str | None = None, image_column: str | None = None, text_column: str | None = None
    ) -> InputLibrary:
        """Read a library once, for many calls of `find` and `review`. Unreadable inputs are listed and skipped.

        Vectors are computed only for new and changed inputs. They are kept in the workspace, if it has been saved
        or loaded, and are never pushed.

        Args:
            source: Unlabelled DATA, such as a folder. A library from this method is returned as it is, unless the
                encoder has changed since.
        """
        return self._read_library(self._version, source, Columns(split, image_column, None, text_column))

    def find(
        self, library: Any, label: str | None = None, top: int | None = 50, *, answered: bool = True
    ) -> list[results.Found]:
        """Rank unlabelled photos or sentences, most of which may belong to no class. It makes no session.

        Args:
            library: As for `Editor.library`, or what that gave.
            label: The class to find. With None, each input is listed once, under its best class.
            top: How many to list, or None for all.
            answered: Whether to list inputs that were taught or rejected, which score 1 or 0.

        Returns:
            `{"input", "label", "score", "match"}` for each, best first. `input` is the file's path or the sentence.
        """
        version = self._version
        name = None if label is None else class_name(label)
        finding.check_search(version.classifier, name, top=top)
        return finding.find(version.classifier, self._read_library(version, library, Columns()), name, top, answered)

    def review(self, library: Any, count: int = 20, label: str | None = None) -> list[results.Question]:
        """Choose the inputs whose yes or no would teach the most. Give a yes to `add`, and a no to `reject`.

        Args:
            library: As for `find`. Inputs that were taught or rejected are not asked about.
            count: How many questions.
            label: The class to ask about, or None for all.

        Returns:
            `{"input", "label", "score"}` for each, which asks whether that input is of that class.
        """
        version = self._version
        name = None if label is None else class_name(label)
        finding.check_search(version.classifier, name, count=count)
        return finding.review(version.classifier, self._read_library(version, library, Columns()), count, name)

    def reject(self, inputs: Any, label: str | None = None) -> results.Rejected:
        """Say "no" to inputs. They are kept, for finding and for "unknown", until they are forgotten or taught.

        Args:
            inputs: Photos or sentences, as for `predict`.
            label: The class that they are not. None means that they are of no class at all.
        """
        items = Items(list(self._stream(inputs)))
        if not items:
            raise WarpeditError("There is nothing to reject. Give at least one input.")
        name = None if label is None else class_name(label)
        with self._turn:
            self._version, report = calibrating.reject(self._version, items, name)
        return report

    @overload
    def predict(
        self, images: Any, *, top: int = 5, explain: int = 0, on_error: Literal["raise"] = "raise"
    ) -> list[results.Prediction]: ...

    @overload
    def predict(
        self, images: Any, *, top: int = 5, explain: int = 0, on_error: str
    ) -> list[results.Prediction | results.Failure]: ...

    def predict(self, images: Any, *, top: int = 5, explain: int = 0, on_error: str = "raise") -> Any:
        """Answer for each photo or sentence, in order.

        Args:
            images: One input or several: paths, folders, PIL images, arrays, bytes, or for a text model sentences.
            top: How many classes to list.
            explain: How many of the most similar examples to list, as `"nearest"`.
            on_error: "raise", or "report" to give an unreadable input the answer `{"input", "error"}` and go on.

        Returns:
            `{"input", "label", "score", "top", "familiarity", "session"}` for each. `label` is None when a calibrated
            model does not know the input.
        """
        return list(self.iter_predict(images, top=top, explain=explain, on_error=on_error))

    def iter_predict(
        self, images: Any, *, top: int = 5, explain: int = 0, on_error: str = "raise"
    ) -> Iterator[results.Prediction | results.Failure]:
        """`predict`, an answer at a time and in bounded memory, all from the session at which it was called."""
        return answers.predictions(self._version, self._stream(images), top, explain, on_error)

    def embed(self, images: Any, *, views: bool = False) -> np.ndarray:
        """The vectors that the head reads, as a float32 array (count, width).

        Args:
            images: Photos or sentences, as for `predict`.
            views: Give (count, views, width) instead: all that `add` would learn from, for `Catalogue.add`.
        """
        embedder = self._version.embedder
        items = self._stream(images)
        return embedder.with_views(items, "Embedding") if views else embedder.plain(items, "Embedding")

    def embed_names(self, names: Sequence[str]) -> dict[str, np.ndarray] | None:
        """The `name_vectors` for `Catalogue.add`, or None where this model's head does not read class names.

        Args:
            names: Class names.
        """
        read = self._version.snapshot.read_names
        wanted = [class_name(name) for name in dict.fromkeys([names] if isinstance(names, str) else names)]
        return dict(zip(wanted, read(wanted), strict=True)) if read and wanted else None

    def catalogue(self) -> Catalogue:
        """The present classes as a `Catalogue` of its own, which answers for the vectors that `embed` gives."""
        version = self._version
        return Catalogue.of(State(version.classifier, version.session.number, version.encoder))

    def evaluate(
        self,
        data: Any,
        *,
        split: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        text_column: str | None = None,
        negatives: Any = None,
    ) -> results.Evaluation:
        """Measure top-1 accuracy over all classes, and list the mistakes. Base classes are those of session 0.

        Args:
            data: Labelled DATA, whose classes are matched by name.
            negatives: Unlabelled inputs of no class. With them, the precision and recall of the answers other than
                "unknown" are reported too.
        """
        columns = Columns(split, image_column, label_column, text_column)
        items = self._read(data, columns, usual=HELD_OUT_SPLITS)
        return measuring.evaluate(self._version, items, self._unlabelled(negatives, image_column, text_column))

    def confusions(self) -> list[results.Confusion]:
        """Which classes are taken for which, worst first, judged on the examples with each left out in turn."""
        return metrics.confusions(self._version.classifier)

    def classes(self) -> list[results.ClassInfo]:
        """`{"id", "name", "session", "examples"}` for each class, in the order of the exported outputs."""
        return self._version.classifier.classes.describe()

    def examples(self, name: str | None = None, *, rejected: bool = False) -> list[results.ExampleInfo]:
        """`{"id", "label", "session", "source"}` for each example, oldest first.

        Args:
            name: A class, or None for all.
            rejected: List the negatives instead. The label of one is the class that it is not, or None.
        """
        return correcting.listed(self._version.classifier, None if name is None else class_name(name), rejected)

    def log(self) -> list[results.LogEntry]:
        """One record for each session, oldest first."""
        return log_entries(self._version.workspace)

    def report(
        self,
        out: Location,
        *,
        data: Any = None,
        split: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        text_column: str | None = None,
    ) -> None:
        """Write a self-contained HTML page on the history and the weakest classes.

        Args:
            out: The path of the page, which ends in .html.
            data: Labelled DATA, on which every session is measured.
        """
        from warpedit.editing.reporting import write_report

        write_report(self._version, out, self._held_out(data, split, image_column, label_column, text_column))

    def export(self, out: Location, *, format: str = "stock", int8: bool = False) -> dict[str, Any]:
        """Write an ordinary model, which needs no warpedit. It is loaded again and compared before it is kept.

        Args:
            out: A new or empty folder, or an earlier export in the same format. An ONNX model may be one .onnx file.
            format: "stock" for the model's own library, "onnx", or "app", which takes raw pixels and knows "unknown".
            int8: For "app", store the weights as integers, in about a quarter of the space.
        """
        from warpedit.editing import shipping

        return shipping.export(self._version, out, format, int8)

    def push_to_hub(
        self, repo: str, *, private: bool = True, data: Any = None, model_only: bool = False, last_only: bool = False
    ) -> dict[str, Any]:
        """Upload each session that the repo lacks, as a commit tagged `session-N`.

        No input or file name is uploaded, but the state has a vector for each example.

        Args:
            repo: Its id on the Hugging Face Hub, such as "me/shop".
            private: Whether a new repo is private, and a public one is refused.
            data: Labelled DATA. The model card states the accuracy on it.
            model_only: Send the export and its card without the state.
            last_only: Make one commit, for the last session.
        """
        from warpedit.editing import shipping

        version = self._version
        held_out = self._held_out(data)
        accuracy = as_accuracy(measuring.evaluate(version, held_out)) if held_out else None
        return shipping.push(version, repo, private, accuracy, model_only, last_only)

    def _read_library(self, version: Version, source: Any, columns: Columns) -> InputLibrary:
        library = read_library(version, source, columns, self._library)
        self._library = library if len(library) else self._library
        return library

    def _read(self, data: Any, columns: Columns, **options: Any) -> Items:
        return read_items(data, columns, kind=self.kind, white=self._version.session.white, **options)

    def _stream(self, inputs: Any) -> Iterator[Item]:
        return stream_items(inputs, kind=self.kind, white=self._version.session.white)

    def _unlabelled(self, data: Any, image_column: str | None, text_column: str | None) -> Items | None:
        columns = Columns(None, image_column, None, text_column)
        return None if data is None else self._read(data, columns, labelled=False)

    def _held_out(self, data: Any, *columns: str | None) -> Items | None:
        return None if data is None else self._read(data, Columns(*columns), usual=HELD_OUT_SPLITS)


def _load(model: Any, weights: Any, labels: Any, **loading: Any) -> tuple[Any, dict[str, Any]]:
    """The backbone, and what a workspace records of where it came from."""
    names = None if labels is None else read_names(labels)
    backbone = load_backbone(model, weights=weights, labels=names, **loading)
    if weights is not None:  # then `model` gave only the architecture
        return backbone, {"model": None}
    return backbone, {"model": hub_id(model), "licence": licence(model)}
