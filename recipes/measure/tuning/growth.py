"""Accuracy after a run of sessions, frozen and tuned, and with each part of tuning left out.

python -m recipes.measure.tuning.growth --data DATA --out runs/growth.jsonl --size 128 --draws 3 \
    grocery-4:frozen,tuned,first-only,no-drift,unprotected,at-once grocery-16 cifar100-5 ucmerced-4 own-30 five-shot

A draw shuffles the classes. No session sees an earlier one's photos, and test photos play no part in any choice.
`--validate` scores on the last quarter of each class's training photos instead, for choosing between designs.
Each result is appended to the file as it ends, and a result that the file has is not computed again.
"""

import argparse
import json
import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from recipes.measure.features import Split, read_split
from warpedit.catalogue import changes
from warpedit.catalogue.classifier import HeadSpec
from warpedit.catalogue.examples import Block
from warpedit.data.items import Item, Items, checked
from warpedit.editing.learners import Labelled
from warpedit.encoders.loading import load_backbone
from warpedit.lazy import Lazy
from warpedit.records import REFERENCE_TUNING, Tuning
from warpedit.snapshot import SessionResult, Snapshot
from warpedit.tuning import sessions
from warpedit.tuning.features import Cache
from warpedit.tuning.plan import Plan
from warpedit.tuning.processes import Processes
from warpedit.tuning.samples import ItemSamples

MODEL = "timm/resnet18.a1_in1k"
METHODS = ("frozen", "tuned", "first-only", "no-drift", "unprotected", "at-once")


@dataclass(frozen=True)
class Protocol:
    data: str
    sessions: int
    each: int | None = None  # training photos of a class; None takes all
    own_classes: bool = False  # keep the model's, with the even rows of flickr1k as references
    classes: int | None = None  # how many to teach; None takes all
    base: int = 0  # classes in a first session, after which the others have five photos each
    tested: int | None = None  # test photos of a class; None takes all


PROTOCOLS = {
    "grocery-4": Protocol("grocery", 4),
    "grocery-16": Protocol("grocery", 16),
    "cifar100-5": Protocol("cifar100", 5, each=30, tested=30),
    "ucmerced-4": Protocol("ucmerced", 4),
    "own-30": Protocol("grocery", 1, own_classes=True, classes=30),
    "five-shot": Protocol("grocery", 8, each=9, base=41),
}


class Bench:
    """One model at one size. All methods and draws share its frozen layers' outputs, and a draw's first session."""

    def __init__(self, data: Path, model: str, size: int, views: int | None, validate: bool) -> None:
        self.data = data
        self.views = views
        self.validate = validate
        self.backbone = load_backbone(model, image_size=size)
        self.cache = Cache()
        self._firsts: dict[tuple[Protocol, int], SessionResult] = {}
        self._photo = cache(self._checked_photo)

    def release(self) -> None:
        """Drop what only one draw can use. The vectors of the model as it came are kept."""
        known = {bf16: self.cache.features(self.backbone, bf16) for bf16 in (False, True)}
        self.cache = Cache()
        for bf16, vectors in known.items():
            self.cache.features(self.backbone, bf16).update(vectors)
        self._firsts = {(protocol, draw): one for (protocol, draw), one in self._firsts.items() if draw < 0}

    def measure(self, protocol: Protocol, method: str, draw: int) -> dict[str, Any]:
        started = time.process_time()
        plan = self._plan(protocol)
        snapshot = self._start(plan, protocol)
        groups = self._sessions(protocol, draw)
        if method == "at-once":
            groups = [[photo for group in groups for photo in group]]
        choices = []
        for number, photos in enumerate(groups, start=1):
            first = not len(snapshot.classes)
            if method == "frozen" or (method == "first-only" and not first):
                snapshot = self._counted(plan, snapshot, photos, number)
                continue
            if first and method != "at-once":
                if (protocol, draw) not in self._firsts:
                    self._firsts[protocol, draw] = self._learnt(plan, snapshot, photos, number)
                result = self._firsts[protocol, draw]
            else:
                result = self._learnt(*_ablated(plan, snapshot, method), photos, number)
            plan = plan.with_tuning(turned=True) if result.turned else plan
            snapshot = result.snapshot
            choices.append(result.choice)
        record = self._tested(plan, snapshot, protocol) | {"choices": choices}
        if protocol.own_classes:
            record["own_accuracy"] = self._own_accuracy(plan, snapshot)
        if protocol.base:
            record["staleness"] = self._staleness(plan, snapshot, groups[0])
        return record | {"cpu_seconds": time.process_time() - started}

    def _plan(self, protocol: Protocol) -> Plan:
        head = HeadSpec("appended" if protocol.own_classes else "whitened")
        tuning = (REFERENCE_TUNING if protocol.own_classes else Tuning()).model_copy(update={"views": self.views})
        return Plan.make(self.backbone, self.backbone.probe(1), head, "warp", tuning, Processes())

    def _start(self, plan: Plan, protocol: Protocol) -> Snapshot:
        if not protocol.own_classes:
            return Snapshot.empty(self.backbone, plan.head)
        if (protocol, -1) not in self._firsts:
            references = self._ordinary_photos()[:: 4 if self.validate else 2]
            samples = ItemSamples(references, [0] * len(references), self.backbone)
            snapshot = sessions.from_own_classes(plan, self.backbone, samples, self.cache)
            self._firsts[protocol, -1] = SessionResult(snapshot, snapshot.classifier)
        return self._firsts[protocol, -1].snapshot

    def _sessions(self, protocol: Protocol, draw: int) -> list[list[Item]]:
        split = read_split(self.data, protocol.data, "train")
        names = random.Random(draw).sample(split.names, len(split.names))[: protocol.classes]

        def photos(names: Sequence[str], each: int | None) -> list[Item]:
            rows = (row for name in names for row in self._taught_rows(split, name)[:each])
            return [self._photo(protocol.data, "train", row) for row in rows]

        later = np.array_split(names[protocol.base :], protocol.sessions)
        base = [photos(names[: protocol.base], protocol.each)] if protocol.base else []
        return base + [photos(some.tolist(), 5 if protocol.base else protocol.each) for some in later]

    def _taught_rows(self, split: Split, name: str) -> list[int]:
        held_out = set(_last_quarter(split.rows[name]) if self.validate else ())
        return [row for row in split.shots(name, 0, None) if row not in held_out]

    def _scored_photos(self, snapshot: Snapshot, protocol: Protocol) -> list[Item]:
        part = "train" if self.validate else "test"
        split = read_split(self.data, protocol.data, part)
        taught = [split.rows[name] for name in split.names if f"{protocol.data} {name}" in snapshot.classes.names]
        scored = [_last_quarter(rows) for rows in taught] if self.validate else taught
        return [self._photo(protocol.data, part, row) for rows in scored for row in rows[: protocol.tested]]

    def _checked_photo(self, data: str, split: str, row: int) -> Item:
        """Its class's name cannot clash with one of the model's own."""
        item = read_split(self.data, data, split).items[row]
        return checked(Items([replace(item, label=f"{data} {item.label}")])).items[0]

    def _ordinary_photos(self) -> list[Item]:
        count = len(read_split(self.data, "flickr1k", "test").items)
        return [self._photo("flickr1k", "test", row) for row in range(count)]

    def _labelled(self, snapshot: Snapshot, photos: list[Item], number: int) -> tuple[Labelled, ItemSamples]:
        items = Items(photos)
        labelled = Labelled.by_name(snapshot.classes.with_classes(items.names, number), items)
        return labelled, ItemSamples(photos, labelled.rows, self.backbone)

    def _learnt(self, plan: Plan, snapshot: Snapshot, photos: list[Item], number: int) -> SessionResult:
        labelled, samples = self._labelled(snapshot, photos, number)
        return sessions.learn(plan, snapshot, labelled.classes, samples, number, self.cache)

    def _counted(self, plan: Plan, snapshot: Snapshot, photos: list[Item], number: int) -> Snapshot:
        """What a frozen workspace does, through the shared cache and in the precision of a tuned one."""
        labelled, samples = self._labelled(snapshot, photos, number)
        reader = plan.reader(snapshot.backbone, self.cache)
        vectors = reader.features(samples, plan.views, "Reading examples").numpy()
        class_ids = labelled.classes.ids[samples.labels.numpy()]
        return snapshot.taught(labelled.classes, Block.of(vectors, class_ids, number, samples.digests))

    def _tested(self, plan: Plan, snapshot: Snapshot, protocol: Protocol) -> dict[str, Any]:
        """On the test photos of the taught classes: the accuracy, and the share that a calibration at 5% rejects."""
        photos = self._scored_photos(snapshot, protocol)
        vectors = plan.vectors(snapshot.backbone, photos, self.cache)
        right = snapshot.classifier.best_rows(vectors) == [snapshot.classes.row(photo.label or "") for photo in photos]
        calibrated, _ = changes.calibrate(snapshot.classifier, 0.05, 0)
        return {"accuracy": float(right.mean()), "rejected": 1 - float(calibrated.known(vectors).mean())}

    def _own_accuracy(self, plan: Plan, snapshot: Snapshot) -> float:
        scored = slice(2, None, 4) if self.validate else slice(1, None, 2)
        items = read_split(self.data, "flickr1k", "test").items[scored]
        rows = snapshot.classes.matched(sorted({item.label or "" for item in items}))
        vectors = plan.vectors(snapshot.backbone, self._ordinary_photos()[scored], self.cache)
        answers = snapshot.classifier.best_rows(vectors)
        return float(np.mean(answers == [rows[item.label or ""] for item in items]))

    def _staleness(self, plan: Plan, snapshot: Snapshot, photos: list[Item]) -> float:
        """How far the first session's stored vectors are from what the last weights give, relative to their spread."""
        fresh = plan.vectors(snapshot.backbone, photos, self.cache)
        stored = snapshot.classifier.examples.blocks[0].vectors[:, 0]
        return float(np.linalg.norm(stored - fresh) / np.linalg.norm(fresh - fresh.mean(0)))


def _last_quarter(rows: list[int]) -> list[int]:
    """Neighbouring photos are often of one scene, so a stretch is a fairer test than a random sample."""
    return rows[len(rows) * 3 // 4 :]


def _ablated(plan: Plan, snapshot: Snapshot, method: str) -> tuple[Plan, Snapshot]:
    if method == "no-drift":
        return plan.with_tuning(drift=False), snapshot
    if method == "unprotected":
        return replace(plan, tune="full"), replace(snapshot, spaces=Lazy.of({}))
    return plan, snapshot


def read_runs(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def measure(bench: Bench, name: str, methods: Sequence[str], draws: int, out: Path, model: str) -> None:
    setting = {"protocol": name, "model": model, "size": bench.backbone.image_size, "views": bench.views}
    setting["validate"] = bench.validate
    for draw in range(draws):
        for method in methods:
            key = setting | {"method": method, "draw": draw}
            if not any(key.items() <= run.items() for run in read_runs(out)):
                record = key | bench.measure(PROTOCOLS[name], method, draw)
                with out.open("a") as file:
                    print(json.dumps(record), file=file)
        bench.release()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="PROTOCOL[:METHOD,...]", help="By default, frozen and tuned.")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--views", type=int, help="Of each photo. By default, the editor's six.")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--validate", action="store_true", help="Score on held-out training photos.")
    options = parser.parse_args(arguments)
    runs = [
        (name, (methods or "frozen,tuned").split(",")) for name, _, methods in (r.partition(":") for r in options.runs)
    ]
    if any(name not in PROTOCOLS or not set(methods) <= set(METHODS) for name, methods in runs):
        parser.error(f"The protocols are {', '.join(PROTOCOLS)}, and the methods are {', '.join(METHODS)}.")
    bench = Bench(options.data, options.model, options.size, options.views, options.validate)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name, methods in runs:
        measure(bench, name, methods, options.draws, options.out, options.model)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("warpedit.tuning").setLevel(logging.DEBUG)
    main()
