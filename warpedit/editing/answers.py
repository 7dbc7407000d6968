"""Predictions, a batch at a time, in memory that does not grow with the number of inputs."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from warpedit.catalogue.classifier import Classifier, check_prediction_options
from warpedit.catalogue.results import Failure, Prediction
from warpedit.data.items import Item, decoded
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError
from warpedit.progress import track

logger = logging.getLogger(__name__)

Batch = list[tuple[str, Tensor | WarpeditError]]  # each input's name, and what the model takes or why it cannot


def predictions(
    version: Version, items: Iterable[Item], top: int, explain: int, on_error: str
) -> Iterator[Prediction | Failure]:
    """The arguments are checked at once, and the inputs as the answers are asked for."""
    check_prediction_options(top, explain)
    if on_error not in ("raise", "report"):
        raise WarpeditError(f"`on_error` is {on_error!r}. Choose 'raise' or 'report'.")
    version.classifier.require_classes()
    warn_if_stale(version.classifier)
    batches = _batches(version, track(items, "Predicting"), on_error == "report")
    return (answer for batch in batches for answer in _answers(version, batch, top, explain))


def warn_if_stale(classifier: Classifier) -> None:
    if classifier.calibration and classifier.calibration.stale:
        logger.warning(
            "The calibration from session %d is stale, because the model has changed since. Run calibrate again.",
            classifier.calibration.session,
        )


def _batches(version: Version, items: Iterable[Item], keep_going: bool) -> Iterator[Batch]:
    batch: Batch = []
    try:
        for item, opened in map(_tried, items) if keep_going else decoded(items):
            prepared = opened if isinstance(opened, WarpeditError) else version.backbone.prepare(opened)
            batch.append((item.origin, prepared))
            if len(batch) == version.embedder.batch_size:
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


def _answers(version: Version, batch: Batch, top: int, explain: int) -> list[Prediction | Failure]:
    readable = [(origin, prepared) for origin, prepared in batch if isinstance(prepared, Tensor)]
    found: list[Prediction] = []
    if readable:
        vectors = version.embedder.encode([prepared for _, prepared in readable])
        origins = [origin for origin, _ in readable]
        found = version.classifier.predictions(vectors, origins, version.session.number, top, explain)
    answers = iter(found)
    return [
        next(answers) if isinstance(one, Tensor) else Failure(input=origin, error=str(one).removeprefix(f"{origin}: "))
        for origin, one in batch
    ]
