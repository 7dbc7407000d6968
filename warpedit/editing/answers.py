"""Predictions, and what is measured from them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from warpedit.data.items import Item, Items, checked, decoded
from warpedit.editing.state import State
from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.records import Calibration
from warpedit.runtime import exact_float32
from warpedit.sessions.encoder import Memo, batch_size_for
from warpedit.sessions.metrics import accuracy_record, calibration_error, evidence, fit_temperature
from warpedit.sessions.samples import ItemSamples
from warpedit.store.catalogue import Catalogue

logger = logging.getLogger(__name__)

_FEWEST_TO_CALIBRATE = 10
_MOST_CALIBRATION_LOGITS = 50_000_000


@dataclass(frozen=True)
class TestSet:
    """Checked photos with the id of each one's class. Ids, unlike rows, hold across sessions."""

    photos: list[Item]
    ids: list[int]

    @classmethod
    def of(cls, photos: Items, catalogue: Catalogue) -> "TestSet":
        rows = catalogue.rows(photos.names)
        photos = checked(photos)
        photos.warn_of_skips()
        return cls(photos.items, [catalogue.entries[rows[photo.label or ""]].id for photo in photos.items])

    def rows(self, catalogue: Catalogue) -> Tensor:
        """Each photo's row in `catalogue`, or −1 where it lacks that class."""
        rows = {entry.id: row for row, entry in enumerate(catalogue.entries)}
        return torch.tensor([rows.get(one, -1) for one in self.ids])

    def trained_on(self, catalogue: Catalogue) -> list[bool]:
        seen = {digest for entry in catalogue.entries for digest in entry.photos}
        return [photo.digest in seen for photo in self.photos]


def features_of(state: State, photos: Sequence[Item], memo: Memo | None = None) -> Tensor:
    samples = ItemSamples(photos, [0] * len(photos), state.backbone)
    with exact_float32():
        return state.encoder.features(samples, 1, memo, "Evaluating")[:, 0]


def best_rows(state: State, features: Tensor) -> Tensor:
    return torch.cat([state.classifier(part).argmax(1) for part in features.split(512)])


def score(catalogue: Catalogue, predicted: Tensor, rows: Tensor) -> dict[str, Any]:
    is_base = [entry.session == 0 for entry in catalogue.entries]
    return accuracy_record(predicted[rows >= 0], rows[rows >= 0], catalogue.unique_names, is_base)


def evaluate(state: State, photos: Items) -> dict[str, Any]:
    test = TestSet.of(photos, state.catalogue)
    if seen := sum(test.trained_on(state.catalogue)):
        logger.warning("%d of these photos were used for training, which flatters the accuracy.", seen)
    return score(state.catalogue, best_rows(state, features_of(state, test.photos)), test.rows(state.catalogue))


@torch.no_grad()
def predict(state: State, photos: Items, top: int) -> list[dict[str, Any]]:
    if top < 1:
        raise WarpeditError(f"top is {top}. It must be at least 1.")
    photos.warn_of_skips()
    warn_if_stale(state)
    entries, backbone = state.catalogue.entries, state.backbone
    threshold = state.calibration.threshold if state.calibration else 0
    prepared = ((photo.origin, backbone.prepare(image)) for photo, image in decoded(track(photos.items, "Predicting")))
    answers, size = [], batch_size_for(backbone.probe(1))
    while batch := list(islice(prepared, size)):
        origins, pixels = zip(*batch, strict=True)
        with exact_float32():
            features = backbone(torch.stack(pixels).to(state.learner.processes.device))
        logits = state.classifier(features.cpu())
        scores, rows = logits.softmax(1).topk(min(top, len(entries)))
        known = (evidence(logits) >= threshold).tolist()
        for origin, its_scores, its_rows, accepted in zip(origins, scores.tolist(), rows.tolist(), known, strict=True):
            ranked = zip(its_rows, its_scores, strict=True)
            best = [{"id": entries[row].id, "label": entries[row].name, "score": p} for row, p in ranked]
            label = best[0]["label"] if accepted else None
            answers.append({"input": origin, "label": label, "score": its_scores[0], "top": best})
    return answers


def calibrate(state: State, photos: Items, reject_rate: float) -> dict[str, Any]:
    """Fit a temperature and an "unknown" threshold, and commit them as a session."""
    if not 0 <= reject_rate < 1:
        raise WarpeditError(f"The reject rate is {reject_rate}. It is a share, such as 0.05 for 5%.")
    test = TestSet.of(photos, state.catalogue)
    fresh = [index for index, seen in enumerate(test.trained_on(state.catalogue)) if not seen]
    if len(fresh) < len(test.photos):
        logger.warning("Leaving out %d photo(s) that were used for training.", len(test.photos) - len(fresh))
    if len(fresh) < _FEWEST_TO_CALIBRATE:
        raise WarpeditError(
            f"Calibration needs at least {_FEWEST_TO_CALIBRATE} photos that the model was not trained on, "
            f"and got {len(fresh)}. A few hundred are better."
        )
    features, rows = features_of(state, [test.photos[i] for i in fresh]), test.rows(state.catalogue)[fresh]
    before = _confidence(state, features)
    some = slice(None, None, 1 + len(rows) * len(state.catalogue) // _MOST_CALIBRATION_LOGITS)
    temperature = fit_temperature(state.head.logits(features[some]), rows[some])
    number = state.workspace.current.number + 1
    fitted = Calibration(session=number, temperature=temperature, threshold=0, reject_rate=reject_rate)
    with state.transaction():
        state.calibration = fitted
        confidence, predicted = _confidence(state, features), best_rows(state, features)
        support = torch.cat([evidence(state.classifier(part)) for part in features.split(512)]).double()
        threshold = float(support.quantile(reject_rate)) if reject_rate else 0.0
        state.calibration = fitted.model_copy(update={"threshold": threshold})
        report = {
            "session": number,
            "count": len(rows),
            "temperature": temperature,
            "threshold": threshold,
            "rejected": float((support < threshold).double().mean()),
            "calibration_error_before": calibration_error(before, predicted == rows),
            "calibration_error": calibration_error(confidence, predicted == rows),
        }
        accuracy = score(state.catalogue, predicted, rows)
        state.commit("calibrate", f"Calibrated on {len(rows)} photos", report=report, accuracy=accuracy)
    return report


def warn_if_stale(state: State) -> None:
    if state.calibration and state.calibration.stale:
        logger.warning(
            "The calibration from session %d is stale, because the model has changed since. Run calibrate again.",
            state.calibration.session,
        )


def _confidence(state: State, features: Tensor) -> Tensor:
    return torch.cat([state.classifier(part).softmax(1).amax(1) for part in features.split(512)]).double()
