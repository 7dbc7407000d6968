"""Benchmark E: what `calibrate` rejects when asked for 5% of known inputs, and the choice of its constants.

python -m recipes.measure.unknown.rejection measure --data DATA --cache CACHE [--model NAME --light]
python -m recipes.measure.unknown.rejection choose --data DATA --cache CACHE

DATA holds grocery/, ucmerced/, flickr1k/, banking77/ and wikitext2/. The backbone is frozen and the head is the
default. Each draw halves the known test inputs: one half calibrates, and the other is scored. `choose` reads no
test split but flickr1k's even rows, and scores on other training inputs.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from recipes.measure.choosing import SECOND_MODEL, arguments, choose, draws, over_draws
from recipes.measure.features import TENS, TEXT_MODEL, Features, Split, read_split
from warpedit.classifier.anchors import Constants
from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.examples import Block, Examples
from warpedit.classifier.fitting import HeadSpec
from warpedit.classifier.held_out import HeldOut
from warpedit.classifier.metrics import calibration_error
from warpedit.classifier.snapshot import Snapshot
from warpedit.classifier.unknown import calibrated, fresh_logits, judgement, on_logits
from warpedit.records import Calibration
from warpedit.tuning.learning import with_head

ASKED = Calibration(session=1, temperature=1, threshold=0, reject_rate=0.05)
NEGATIVES = 30


class Case(NamedTuple):
    domain: str
    ways: int
    shots: int | None  # None is every training input, as a base set
    drawn: bool = True  # whether a draw picks the classes; if not, it picks the shots of benchmark B's classes

    def __str__(self) -> str:
        classes = f"{self.ways} at random" if self.drawn else f"{self.ways} of benchmark B's"
        return f"{self.domain} | {classes} | {self.shots or 'all'}"


CASES = [
    *(Case(domain, count, 5, drawn=False) for domain in ("grocery", "ucmerced") for count in (3, 10)),
    *(Case("grocery", *sizes) for sizes in [(10, 5), (71, 5), (71, None), (81, None)]),
    Case("ucmerced", 21, None),
    *(Case("banking77", count, 8) for count in (10, 67)),
]
FOR_BOTH_MODELS = [Case(domain, ways, 5, drawn=False) for domain in TENS for ways in (3, 10)]
TO_CHOOSE_ON = [*FOR_BOTH_MODELS, Case("grocery", 10, 5), Case("grocery", 71, 5), *CASES[-2:]]
LIGHT = [Case("grocery", 10, 5), Case("grocery", 71, 5)]


class Trial(NamedTuple):
    snapshot: Snapshot
    halves: list[tuple[Tensor, Tensor]]  # features and rows, to calibrate on and to score
    unrelated: Tensor
    unseen: Tensor  # of the same data's other classes
    negatives: Tensor  # more of those

    def rejected(self, detector: nn.Module) -> list[float]:
        """Of known, unrelated and unseen inputs, in %."""
        groups = self.halves[1][0], self.unrelated, self.unseen
        known = [detector(some, self.snapshot.readout(some))[1] for some in groups]
        return [100 * float((~some).float().mean()) if len(some) else math.nan for some in known]

    def calibrate(self, held_out: bool, negatives: bool) -> Snapshot:
        features, rows = (part[: None if held_out else 0] for part in self.halves[0])
        strangers = self.negatives[: None if negatives else 0]
        held = HeldOut.of(features, rows, ["held out"] * len(rows), strangers, self.snapshot.catalogue)
        return calibrated(self.snapshot, on_logits(ASKED, *fresh_logits(self.snapshot, features, rows)), held)[0]


def trials(data: Path, features: Features, case: Case, final: bool, light: bool) -> Iterator[Trial]:
    text = case.domain not in TENS
    train = read_split(data, case.domain, "train")
    test = read_split(data, case.domain, "test") if final else train
    others = (
        read_split(data, "wikitext2", "test" if final else "valid") if text else read_split(data, "flickr1k", "test")
    )
    unrelated = features.of(others, range(0, 1000, 10 if light else 4 if text else 1 if final else 2))[:, 0]
    most = 6 if light else 16 if text else None if final else 30  # inputs of a class that are asked about
    most_unseen = most if final else 640 // len(train.names)
    for draw in draws(final):
        dice = random.Random(draw)
        names = dice.sample(train.names, case.ways) if case.drawn else TENS[case.domain].split()[: case.ways]
        taught = {name: train.shots(name, 0 if case.drawn else draw, case.shots) for name in names}
        asked = {
            name: [row for row in test.shots(name, 0, most) if final or row not in taken]
            for name, taken in taught.items()
        }
        asked |= {name: test.shots(name, 0, most_unseen) for name in train.names if name not in taught}
        inputs, labels = features.labelled(test, list(asked.values()))
        order = torch.tensor(dice.sample(range(len(labels)), len(labels)))
        known, unseen = order[labels[order] < len(names)], inputs[order[labels[order] >= len(names)], 0]
        halves = [(inputs[half, 0], labels[half]) for half in (known[::2], known[1::2])]
        views = 6 if case.shots and not (text or light) else 1
        snapshot = taught_with(features, train, taught, views, founding=not case.shots)
        yield Trial(snapshot, halves, unrelated, unseen[NEGATIVES:], unseen[:NEGATIVES])


def taught_with(features: Features, train: Split, rows: dict[str, list[int]], views: int, founding: bool) -> Snapshot:
    inputs, labels = features.labelled(train, list(rows.values()), views)
    digests = [train.digest(row) for some in rows.values() for row in some]
    examples = Examples().with_block(Block(inputs, labels.tolist(), digests, [None] * len(digests), 0, founding))
    catalogue = Catalogue().with_classes(list(rows), 0).counted(labels.tolist())
    head = HeadSpec("whitened").fitted(catalogue, examples)
    return with_head(Snapshot.empty(nn.Identity()), catalogue, examples, head)


def figures(trial: Trial) -> list[float]:
    held_out, (features, rows) = trial.calibrate(True, False), trial.halves[1]
    logits = held_out.classifier.head(features)
    error = calibration_error(logits.softmax(1).amax(1).double(), logits.argmax(1) == rows)
    negatives, left_out = (trial.rejected(trial.calibrate(both, both).detector) for both in (True, False))
    return [*trial.rejected(held_out.detector), negatives[2], 100 * error, *left_out[:2]]


def points(found: list[tuple[Case, Trial]], constants: Constants) -> dict[str, float]:
    """Rejected inputs of unseen classes, with and without negatives, less five times the unrelated that pass."""
    scores = defaultdict(list)
    for case, trial in found:
        features, rows = (torch.cat(parts) for parts in zip(*trial.halves, strict=True))
        for negatives in (None, trial.negatives):
            detector = judgement(trial.snapshot, ASKED, features, rows, negatives, constants).detector
            _, unrelated, unseen = trial.rejected(detector)
            scores[case.domain].append(unseen - 5 * (100 - unrelated))
    return {domain: sum(some) / len(some) for domain, some in scores.items()}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--light", action="store_true", help="two cases, one view, and 6 test photos a class")
    options = parser.parse_args()
    photos, sentences = Features(options.model, options.cache), Features(TEXT_MODEL, options.cache)

    def trials_of(case: Case, photos: Features = photos) -> Iterator[Trial]:
        features = photos if case.domain in TENS else sentences
        return trials(options.data, features, case, options.task == "measure", options.light)

    if options.task == "choose":
        second = Features(SECOND_MODEL, options.cache)
        chosen = [(case, trial) for case in TO_CHOOSE_ON for trial in trials_of(case)]
        chosen += [(case, trial) for case in FOR_BOTH_MODELS for trial in trials_of(case, second)]
        choose(Constants(), lambda constants: points(chosen, constants))
    else:
        print("| Data | Classes | Examples of each | Known | Unrelated | Unseen | Unseen, with negatives |", end=" ")
        print("Calibration error | Left out: known | Left out: unrelated |\n" + "|---" * 10 + "|")
        for case in LIGHT if options.light else CASES:
            print("|", case, "|", over_draws([figures(trial) for trial in trials_of(case)]), "|", flush=True)
