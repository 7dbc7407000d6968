"""Predictions and embeddings, a batch at a time, in memory that does not grow with the number of inputs."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from warpedit.classifier.results import Failure, Neighbour, Prediction, Ranked
from warpedit.classifier.snapshot import Snapshot
from warpedit.data.items import Item, decoded
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.runtime import exact_float32, full_precision

logger = logging.getLogger(__name__)

Batch = list[tuple[str, Tensor | WarpeditError]]  # each input's name, and what the model takes or why it cannot


def predictions(
    version: Version, items: Iterable[Item], top: int, explain: int, on_error: str
) -> Iterator[Prediction | Failure]:
    """The arguments are checked at once, and the inputs as the answers are asked for."""
    if top < 1 or explain < 0:
        raise WarpeditError(f"top is {top} and explain is {explain}. They must be at least 1 and 0.")
    if on_error not in ("raise", "report"):
        raise WarpeditError(f"on_error is {on_error!r}. Choose 'raise' or 'report'.")
    version.snapshot.require_classes()
    warn_if_stale(version.snapshot)
    batches = _batches(version, track(items, "Predicting"), on_error == "report")
    return (answer for batch in batches for answer in _answers(version, batch, top, explain))


def embed(version: Version, items: Iterable[Item]) -> np.ndarray:
    parts = [_features(version, batch) for batch in _batches(version, track(items, "Embedding"), False)]
    return (torch.cat(parts) if parts else _features(version, [("", version.backbone.probe(1)[0])])[:0]).numpy()


def warn_if_stale(snapshot: Snapshot) -> None:
    if snapshot.calibration and snapshot.calibration.stale:
        logger.warning(
            "The calibration from session %d is stale, because the model has changed since. Run calibrate again.",
            snapshot.calibration.session,
        )


def _batches(version: Version, items: Iterable[Item], keep_going: bool) -> Iterator[Batch]:
    batch: Batch = []
    try:
        for item, opened in map(_tried, items) if keep_going else decoded(items):
            batch.append(
                (item.origin, opened if isinstance(opened, WarpeditError) else version.backbone.prepare(opened))
            )
            if len(batch) == version.plan.batch_size:
                yield batch
                batch = []
    except WarpeditError:
        if batch:  # what came before the failure is answered first
            yield batch
        raise
    if batch:
        yield batch


def _tried(item: Item) -> tuple[Item, Any]:
    try:
        return item, item.open()
    except WarpeditError as error:
        return item, error


@torch.no_grad()
def _features(version: Version, batch: Batch) -> Tensor:
    backbone, device = version.backbone, version.plan.processes.device
    inputs = backbone.collate([prepared for _, prepared in batch if isinstance(prepared, Tensor)])
    with exact_float32(device), full_precision(device):
        return backbone(inputs.to(device)).cpu()


@torch.no_grad()
def _answers(version: Version, batch: Batch, top: int, explain: int) -> list[Prediction | Failure]:
    snapshot, found = version.snapshot, []
    if origins := [origin for origin, prepared in batch if isinstance(prepared, Tensor)]:
        with full_precision(torch.device("cpu")):
            outputs = snapshot.classifier.from_features(_features(version, batch))
        entries = snapshot.catalogue.entries
        scores, rows = (part.tolist() for part in outputs.logits.softmax(1).topk(min(top, len(entries))))
        for i, (familiarity, known) in enumerate(
            zip(outputs.familiarity.tolist(), outputs.known.tolist(), strict=True)
        ):
            ranked = zip(rows[i], scores[i], strict=True)
            best = [Ranked(id=entries[row].id, label=entries[row].name, score=score) for row, score in ranked]
            label = best[0]["label"] if known else None
            found.append(
                Prediction(input=origins[i], label=label, score=scores[i][0], top=best, familiarity=familiarity)
            )
        for answer, nearest in zip(
            found, _nearest(snapshot, outputs.features, explain) if explain else (), strict=False
        ):
            answer["nearest"] = nearest
    answers = iter(found)
    return [
        next(answers) if isinstance(one, Tensor) else Failure(input=origin, error=str(one).removeprefix(f"{origin}: "))
        for origin, one in batch
    ]


def _nearest(snapshot: Snapshot, features: Tensor, count: int) -> list[list[Neighbour]]:
    table, name_of = snapshot.examples.table, snapshot.catalogue.name_of
    if not table:
        return [[] for _ in features]
    cosines, places = (F.normalize(features, dim=1) @ snapshot.examples.directions.T).topk(min(count, len(table)))
    return [
        [
            Neighbour(id=table[at].id, label=name_of(table[at].class_id), source=table[at].source, similarity=cosine)
            for at, cosine in zip(its_places, its_cosines, strict=True)
        ]
        for its_places, its_cosines in zip(places.tolist(), cosines.clamp(-1, 1).tolist(), strict=True)
    ]
