"""The editor: a classifier whose classes can be added, changed and shipped."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from warpedit.backbones.loading import hub_id, load_backbone
from warpedit.data.items import Items, class_name
from warpedit.data.sources import HELD_OUT_SPLITS, Columns, read_items
from warpedit.editing import adding, answers, start
from warpedit.editing.state import State, as_accuracy, now
from warpedit.errors import WarpeditError
from warpedit.locations import is_hub_id
from warpedit.records import REFERENCE_TUNING, Tuning
from warpedit.sessions.learner import Learner
from warpedit.store.catalogue import Catalogue
from warpedit.store.history import log_entries
from warpedit.store.workspace import Workspace

Location = str | os.PathLike[str]


class Editor:
    """Make one with `Editor.create` or `Editor.load`.

    Each change is a new session, numbered from 0, and a call that fails changes nothing. Nothing is written
    to a workspace until `save`. Results are plain dicts and lists, the same as the commands' `--json`.

    DATA is a folder of class folders, a parquet file, a Hub dataset id, a `datasets.Dataset`, or
    `{"name": [images]}`. `split`, `image_column` and `label_column` say how to read a table.
    """

    def __init__(self, state: State) -> None:
        self._state = state

    @classmethod
    def create(
        cls,
        model: Any,
        *,
        base: Any = None,
        reference: Any = None,
        head: str | None = None,
        tune: str | None = None,
        base_epochs: int = 0,
        image_size: int | None = None,
        seed: int = 0,
        layers: str | Sequence[str] = "auto",
        processor: Any = None,
        model_args: dict[str, Any] | None = None,
        split: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> Self:
        """Start from a Hub id, timm name, folder or live timm or transformers model, which is copied.

        Args:
            base: Labelled DATA. Its classes replace the model's own, under a new head.
            reference: Without `base`, unlabelled photos of what the model must go on recognising.
            head: With `base`: "whitened" (the default), "prototype" or "gkeal".
            tune: "warp", "none" or "full". The default is "warp" with `base` and a linear head, else "none".
            base_epochs: Epochs of training the last blocks on `base` first.
            seed: Seeds the augmentation.
            layers: The layers to tune, as for `rotate_model`.
            processor: The image processor of a live transformers model, if it is not the checkpoint's.
            model_args: The extra arguments that a live timm model was created with.
        """
        head, tune = start.resolve_method(base is not None, reference is not None, head, tune, base_epochs)
        columns = Columns(split, image_column, label_column)
        photos = None if base is None else read_items(base, columns)
        Catalogue().with_classes(photos.names if photos else [], 0)  # refuses bad names, or too many, at once
        references = None if reference is None else read_items(reference, columns, labelled=False)
        backbone = load_backbone(model, image_size=image_size, processor=processor, model_args=model_args)
        tuning = REFERENCE_TUNING if photos is None else Tuning()
        if layers != "auto":
            tuning = tuning.model_copy(update={"layers": [layers] if isinstance(layers, str) else list(layers)})
        learner = Learner(backbone, head=head, tune=tune, **start.within_backbone(tuning))
        if photos is None:
            start.own_labels(backbone)
            given = references and start.usable(references)
            catalogue = start.keep_classes(learner, backbone, given, seed)
        else:
            given = start.usable(photos)
            catalogue = start.fit_catalogue(learner, backbone, given, base_epochs, seed)
        skipped = len(given.skipped) if given else 0
        return cls(start.first_session(learner, backbone, catalogue, head, hub_id(model), seed, skipped))

    @classmethod
    def load(cls, source: Location, *, revision: str | None = None) -> Self:
        """Open a workspace folder, or a Hub repo at `revision` (a tag such as "session-2")."""
        if is_hub_id(source):
            from warpedit.shipping.hub import pull

            return cls(State.open(pull(os.fspath(source), revision)))
        if revision is not None:
            raise WarpeditError(f"revision is for Hub repos, and {source} is a path. Use rollback(session).")
        return cls(State.open(Workspace.open(source)))

    def save(self, path: Location) -> None:
        """Write the workspace, atomically. `path` is new, empty, or holds an earlier state of this one."""
        self._state.workspace.save(path)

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
    ) -> dict[str, Any]:
        """Teach new classes, or give known ones more photos. A photo that is already counted is skipped.

        Forgetting is measured on the labelled photos in `check`. If the old classes lose more than
        `max_drop` points there, `CheckFailed` is raised. With `dry_run`, only the report is made.
        """
        photos = read_items(data, Columns(split, image_column, label_column))
        held_out = None if check is None else _held_out(check, None, image_column, label_column)
        return adding.add(self._state, photos, held_out, max_drop, dry_run)

    def remove(self, name: str) -> None:
        """Retire a class. Its id is never used again. Write "#12" to name a class by its id."""
        state = self._state
        row = state.catalogue.row(class_name(name))
        summary, catalogue = f"Removed {state.catalogue.names[row]}", state.catalogue.without(row)
        with state.transaction():
            state.catalogue, state.learner.head = catalogue, state.head.without(row)
            state.make_calibration_stale()
            state.commit("remove", summary)
        answers.warn_if_stale(state)

    def rename(self, old: str, new: str) -> None:
        state = self._state
        row = state.catalogue.row(class_name(old))
        summary = f"Renamed {state.catalogue.names[row]} to {class_name(new)}"
        catalogue = state.catalogue.renamed(row, class_name(new))
        with state.transaction():
            state.catalogue = catalogue
            state.commit("rename", summary)

    def rollback(self, session: int) -> None:
        """Make the state after `session` current again. That is a new session, so it can be undone too."""
        workspace = self._state.workspace
        earlier, latest = workspace.session(session), workspace.current
        if earlier is latest:
            return
        for stored in workspace.manifest.files([earlier]).values():
            workspace.files.verified(stored)
        changes = {"number": latest.number + 1, "next_id": latest.next_id, "created": now(), "report": None}
        changes |= {"action": "rollback", "summary": f"Rolled back to session {session}"}
        with self._state.transaction():
            self._state.checkout(earlier)
            workspace.append(earlier.model_copy(update=changes))

    def calibrate(
        self,
        data: Any,
        *,
        reject_rate: float = 0.05,
        split: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> dict[str, Any]:
        """Fit a temperature, and an "unknown" threshold that rejects `reject_rate` of these held-out photos."""
        return answers.calibrate(self._state, _held_out(data, split, image_column, label_column), reject_rate)

    def predict(self, images: Any, *, top: int = 5) -> list[dict[str, Any]]:
        """`{"input", "label", "score", "top"}` for each path, PIL image or photo in a folder, in order.

        `label` is None when a calibrated model rejects the photo as unknown.
        """
        if isinstance(images, (list, tuple)) and not images:
            return []
        images = [images] if isinstance(images, str) else images  # a string here is never a Hub id
        return answers.predict(self._state, read_items(images, labelled=False, usual=HELD_OUT_SPLITS), top)

    def evaluate(
        self, data: Any, *, split: str | None = None, image_column: str | None = None, label_column: str | None = None
    ) -> dict[str, Any]:
        """Top-1 accuracy over all classes, matched by name. Base classes are those of session 0."""
        return answers.evaluate(self._state, _held_out(data, split, image_column, label_column))

    def classes(self) -> list[dict[str, Any]]:
        """`{"id", "name", "session", "examples"}` for each class, in the order of the exported outputs."""
        return self._state.catalogue.describe()

    def log(self) -> list[dict[str, Any]]:
        """One record for each session, oldest first."""
        return log_entries(self._state.workspace)

    def report(
        self,
        out: Location,
        *,
        data: Any = None,
        split: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> None:
        """Write a self-contained HTML page. With `data`, every session is measured on those photos."""
        from warpedit.editing.review import report_page

        path = Path(out).expanduser()
        if path.suffix.lower() not in (".html", ".htm"):
            raise WarpeditError(f"The report is a web page. End its name in .html, unlike {out}.")
        page = report_page(self._state, None if data is None else _held_out(data, split, image_column, label_column))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")

    def export(self, out: Location, *, format: str = "stock") -> None:
        """Write an ordinary model: "stock" for timm or transformers, or "onnx". It is reloaded and compared."""
        from warpedit.editing import shipping

        shipping.export(self._state, out, format)

    def push_to_hub(self, repo: str, *, private: bool = True, data: Any = None) -> dict[str, Any]:
        """Upload each session that `repo` lacks as a commit tagged `session-N`.

        With `data`, the model card states the accuracy on those photos. No photo is uploaded.
        """
        from warpedit.editing import shipping

        return shipping.push(self._state, repo, private, None if data is None else as_accuracy(self.evaluate(data)))


def _held_out(data: Any, split: str | None, image_column: str | None, label_column: str | None) -> Items:
    return read_items(data, Columns(split, image_column, label_column), usual=HELD_OUT_SPLITS)
