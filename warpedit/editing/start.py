"""Session 0: a model with its own classes, or with a new head for the base classes."""

import logging
from collections import defaultdict
from importlib.metadata import version
from typing import Any

import warpedit
from warpedit.backbones import imagenet
from warpedit.backbones.backbone import Backbone
from warpedit.data.items import Item, Items, checked, distinct
from warpedit.editing.state import State, fingerprint, put_tensors, shown
from warpedit.errors import WarpeditError
from warpedit.heads.appended import MOST_REFERENCES, AppendedHead
from warpedit.heads.statistics import class_sums
from warpedit.records import ClassEntry, Tuning
from warpedit.sessions.base import light_training, train_base
from warpedit.sessions.learner import Learner, resolve_tune
from warpedit.sessions.samples import ItemSamples, spread_over_classes
from warpedit.store.catalogue import Catalogue
from warpedit.store.manifest import Manifest, Setup, TunedLayer
from warpedit.store.workspace import Files, Workspace

logger = logging.getLogger(__name__)


def resolve_method(base: bool, reference: bool, head: str | None, tune: str | None, epochs: int) -> tuple[str, str]:
    """The head and tuning that these options mean. Refuses combinations that cannot work."""
    if base and reference:
        raise WarpeditError("Give --base (a new head) or --reference (keep the model's classes), not both.")
    if epochs < 0:
        raise WarpeditError(f"--base-epochs is {epochs}. It cannot be negative.")
    if base:
        if head == "appended":
            raise WarpeditError("The appended head keeps the model's own classes. Leave out --base to get it.")
        return head or "whitened", resolve_tune(head or "whitened", tune)
    if head not in (None, "appended") or epochs:
        option = "--base-epochs" if epochs else f"--head {head}"
        raise WarpeditError(f"{option} needs --base DATA. Without it the model keeps its own head.")
    if resolve_tune("appended", tune) != "none" and not reference:
        raise WarpeditError(
            f"--tune {tune} needs photos of what the model must go on recognising. Give --reference with a "
            "few hundred ordinary unlabelled photos, or --base with labelled ones."
        )
    return "appended", resolve_tune("appended", tune)


def within_backbone(tuning: Tuning) -> dict[str, Any]:
    """The settings with each layer named as the backbone, which wraps the user's model, knows it."""
    layers = tuning.layers if tuning.layers == "auto" else [f"model.{name}" for name in tuning.layers]
    return tuning.model_dump(exclude_unset=True) | {"layers": layers}


def fit_catalogue(learner: Learner, backbone: Backbone, photos: Items, epochs: int, seed: int) -> Catalogue:
    """Fit `learner` to the base classes, from `usable` photos."""
    catalogue = Catalogue().with_classes(photos.names, session=0)
    rows = catalogue.rows(photos.names)
    samples = ItemSamples(photos.items, [rows[photo.label or ""] for photo in photos.items], backbone, seed)
    if epochs and len(catalogue) > 1:
        tune_base(learner, samples, epochs, seed)
    learner.fit_base(samples)
    return catalogue.with_photos(digests_by_class(photos.items))


def own_labels(backbone: Backbone) -> list[str]:
    if backbone.labels is None or len(backbone.labels) < 2:
        raise WarpeditError("This checkpoint has no trained classes to keep. Give --base DATA to build a head.")
    return backbone.labels


def keep_classes(learner: Learner, backbone: Backbone, references: Items | None, seed: int) -> Catalogue:
    """Give `learner` the model's own head, and protect that head's answers on `references`."""
    labels = own_labels(backbone)
    if references is None:
        learner.head = AppendedHead.on(*backbone.stock_head())
    else:
        items = references.items
        if len(items) > MOST_REFERENCES:
            logger.warning("Using %d of the %d reference photos.", MOST_REFERENCES, len(items))
        samples = ItemSamples(items[:MOST_REFERENCES], [0] * len(items[:MOST_REFERENCES]), backbone, seed)
        features = learner.prepare(samples).features(samples, 1, learner.memo, "Reading reference photos")[:, 0]
        learner.head = AppendedHead.on(*backbone.stock_head(), features)
        samples.labels = learner.head.logits(features).argmax(1)
        learner.protect_base(samples)
    named = enumerate(zip(labels, imagenet.aliases(labels), strict=True))
    entries = [ClassEntry(id=i, name=name, session=0, builtin=True, aliases=more) for i, (name, more) in named]
    return Catalogue(entries, len(entries))


def first_session(
    learner: Learner,
    backbone: Backbone,
    catalogue: Catalogue,
    head: Any,
    model: str | None,
    seed: int,
    skipped: int = 0,
) -> State:
    files, (description, weights) = Files(), backbone.pack()
    setup = Setup(
        library=backbone.library,  # type: ignore[arg-type]
        model=model,
        head=head,
        tune=learner.tune,  # type: ignore[arg-type]
        tuning=learner.tuning,
        seed=seed,
        layers=[TunedLayer(name=shown(layer.name), fingerprint=fingerprint(layer)) for layer in learner.layers],
        versions={"warpedit": warpedit.__version__} | {name: version(name) for name in ("torch", backbone.library)},
        description=files.put_json("model", description),
        weights=files.put("start", "safetensors", weights),
        bases=put_tensors(files, "bases", learner.protection.bases()) if learner.protection else None,
    )
    for name, reason in learner.skipped.items():
        logger.info("Not tuning %s: %s", shown(name), reason)
    state = State(Workspace(Manifest(setup=setup, sessions=[]), files), backbone, learner)
    state.catalogue, state.calibration = catalogue, None
    photos = sum(entry.examples for entry in catalogue.entries)
    source = f"from {photos} photos" if photos else "of the model's own"
    source += f", skipping {skipped} file(s)" if skipped else ""
    state.commit("init", f"Started with {len(catalogue)} classes {source}")
    return state


def tune_base(learner: Learner, samples: ItemSamples, epochs: int, seed: int) -> None:
    """Train the last blocks on the base classes, before anything is protected."""
    from accelerate import Accelerator

    unprotected = Learner(learner.model, tune="full", layers=learner.tuning.layers)
    chosen = spread_over_classes(samples.labels, 8 * (int(samples.labels.max()) + 1))
    few = samples.subset(chosen)
    features = unprotected.prepare(few).features(few, 1, None, "Reading base photos")
    sums, counts = class_sums(features, few.labels, int(few.labels.max()) + 1)
    weights, means = [layer.weight for layer in unprotected.layers], (sums / counts[:, None]).float()
    settings, draw = light_training(epochs), samples.fresh_views()
    train_base(learner.model, draw, samples.labels, settings, Accelerator(), weights=weights, means=means, seed=seed)


def usable(photos: Items) -> Items:
    """Readable, distinct photos. Says what is left out."""
    photos = distinct(checked(photos))
    photos.warn_of_skips()
    return photos


def digests_by_class(photos: list[Item]) -> dict[str, list[str]]:
    digests = defaultdict(list)
    for photo in photos:
        digests[photo.label or ""].append(photo.digest)
    return digests
