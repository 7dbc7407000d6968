"""What `calibrate` rejects when it is asked for 5% of known inputs, and the choice of its constants.

python -m recipes.measure.unknown.rejection measure --data DATA --cache CACHE [--model NAME --light]
python -m recipes.measure.unknown.rejection few --data DATA --cache CACHE
python -m recipes.measure.unknown.rejection choose --data DATA --cache CACHE

DATA holds grocery/, ucmerced/, cifar100/, flickr1k/, banking77/ and wikitext2/. The backbone is frozen and the head
is the default. In `measure`, each draw halves the known test inputs: one half calibrates, and the other
is scored. `few` calibrates on the examples alone, and scores both halves. `choose` reads no test split but flickr1k's
even rows, and scores on other training inputs.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recipes.measure.choosing import arguments, choose, draws, over_draws
from recipes.measure.features import TENS, TEXT_MODEL, Features, read_split
from warpedit.catalogue import changes
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier, HeadSpec
from warpedit.catalogue.examples import NO_CLASS, Block
from warpedit.catalogue.unknown import Constants, calibration_error, judgement

RATE = 0.05
NEGATIVES = 30
VIEWS = 6


class Case(NamedTuple):
    domain: str
    ways: int
    shots: int | None  # None is every training input, as a base set
    drawn: bool = True  # whether a draw picks the classes; if not, it picks the shots of the classes in `TENS`
    wrong: int = 0  # unrelated inputs that are taught as the first class

    def __str__(self) -> str:
        marks = " fixed" * (not self.drawn)
        mistakes = f", and {self.wrong} wrong" * bool(self.wrong)
        return f"`{self.domain}` | {self.ways}{marks} × {self.shots or 'all'}{mistakes}"


CASES = [
    *(Case("grocery", count, 5, drawn=False) for count in (3, 10)),
    *(Case("grocery", *sizes) for sizes in [(10, 5), (71, 5), (71, None), (81, None)]),
    *(Case("ucmerced", count, 5, drawn=False) for count in (3, 10)),
    Case("ucmerced", 21, None),
    *(Case("banking77", count, 8) for count in (10, 67)),
]
LIGHT = [Case("grocery", 10, 5), Case("grocery", 71, 5)]
FEW = [
    case
    for domain in ("grocery", "ucmerced", "cifar100", "banking77")
    for case in (Case(domain, 3, 5), Case(domain, 3, 5, wrong=1), Case(domain, 1, 5), Case(domain, 1, 1))
]
TO_CHOOSE_ON = [Case(domain, ways, 5) for domain in ("grocery", "ucmerced", "banking77") for ways in (3, 10)]


class Trial(NamedTuple):
    classifier: Classifier
    held_out: Block
    known: Block  # the other half of the known inputs
    unrelated: np.ndarray
    unseen: np.ndarray  # of the same data's other classes
    negatives: np.ndarray  # more of those

    def calibrated(self, held_out: bool, negatives: bool = False) -> Classifier:
        strangers = Block.of(self.negatives[:, None], [NO_CLASS] * len(self.negatives), 2)
        given = (self.held_out if held_out else None, strangers if negatives and len(strangers) else None)
        return changes.calibrate(self.classifier, RATE, 2, *given, called=strangers.ids if given[1] else ())[0]

    def rejected(self, classifier: Classifier, halves: int = 1) -> list[float]:
        """Of known, unrelated and unseen inputs, in %."""
        known = np.concatenate([half.vectors[:, 0] for half in (self.known, self.held_out)[:halves]])
        groups = (known, self.unrelated, self.unseen)
        return [100 * float(np.mean(~classifier.known(some))) if len(some) else math.nan for some in groups]


def trials(data: Path, features: Features, case: Case, final: bool = True, light: bool = False) -> Iterator[Trial]:
    text = case.domain not in TENS
    train = read_split(data, case.domain, "train")
    test = read_split(data, case.domain, "test") if final else train
    if text:
        others = read_split(data, "wikitext2", "test" if final else "valid")
    else:
        others = read_split(data, "flickr1k", "test")
    step = 10 if light else 4 if text else 1 if final else 2
    unrelated = features.of(others, range(0, min(1000, len(others.items)), step))[:, 0]
    most = 6 if light else 16 if text else None if final else 30  # inputs of a class that are asked about
    most_unseen = most if final else 640 // len(train.names)
    if case.domain == "cifar100":  # its test split is large
        most = 40
        most_unseen = 0
    views = VIEWS if case.shots and not (text or light) else 1

    for draw in draws(final):
        dice = random.Random(draw)
        names = dice.sample(train.names, case.ways) if case.drawn else TENS[case.domain].split()[: case.ways]
        taught = {name: train.shots(name, 0 if case.drawn else draw, case.shots) for name in names}
        asked = [[row for row in test.shots(name, 0, most) if final or row not in taught[name]] for name in names]
        asked += [test.shots(name, 0, most_unseen) for name in train.names if name not in taught]
        inputs, labels = features.labelled(test, asked)
        order = np.array(dice.sample(range(len(labels)), len(labels)))
        known = order[labels[order] < len(names)]
        unseen = inputs[order[labels[order] >= len(names)], 0]

        vectors, rows = features.labelled(train, list(taught.values()), views)
        if case.wrong:
            vectors = np.concatenate(
                [vectors, features.of(others, range(4 * draw + 1, 4 * draw + 1 + case.wrong), views)]
            )
            rows = np.append(rows, [0] * case.wrong)
        classes = Classes().with_classes(names, 1)
        block = Block.of(vectors, classes.ids[rows], 1, founding=not case.shots)
        classifier = changes.taught(Classifier(HeadSpec("whitened")), classes, block)
        held_out, scored = (Block.of(inputs[half], classes.ids[labels[half]], 2) for half in (known[::2], known[1::2]))
        yield Trial(classifier, held_out, scored, unrelated, unseen[NEGATIVES:], unseen[:NEGATIVES])


def figures(trial: Trial) -> list[float]:
    """A row of the table that `measure` prints."""
    with_data = trial.calibrated(held_out=True)
    answers = with_data.predictions(trial.known.vectors[:, 0], trial.known.ids, 2, 1, 0)
    right = np.array([one["top"][0]["id"] for one in answers]) == trial.known.class_ids
    error = calibration_error(np.array([one["score"] for one in answers]), right)
    with_negatives = trial.rejected(trial.calibrated(held_out=True, negatives=True))
    without_data = trial.rejected(trial.calibrated(held_out=False))
    return [*trial.rejected(with_data), with_negatives[2], 100 * error, *without_data[:2]]


def points(found: list[tuple[str, Trial, list[Classifier]]], constants: Constants) -> dict[str, float]:
    """Unseen inputs that are rejected, less five times the unrelated that pass and the known past the rate."""
    scores = defaultdict(list)
    for domain, trial, classifiers in found:
        for classifier in classifiers:
            detector = judgement(classifier, classifier.calibration, constants).detector
            known, unrelated, unseen = trial.rejected(classifier.keeping_head(detector=detector))
            scores[domain].append(unseen - 5 * (100 - unrelated) - 5 * max(0, known - 100 * RATE))
    return {domain: float(np.mean(some)) for domain, some in scores.items()}


def main() -> None:
    parser = arguments(__doc__, ("measure", "few", "choose"))
    parser.add_argument("--light", action="store_true", help="two cases, one view, and 6 test photos a class")
    options = parser.parse_args()
    photos = Features(options.model, options.cache)
    sentences = Features(TEXT_MODEL, options.cache)

    def trials_of(case: Case) -> Iterator[Trial]:
        features = photos if case.domain in TENS else sentences
        return trials(options.data, features, case, options.task != "choose", options.light)

    if options.task == "choose":
        ways = ((False, False), (True, False), (True, True))
        chosen = [
            (case.domain, trial, [trial.calibrated(*way) for way in ways])
            for case in TO_CHOOSE_ON
            for trial in trials_of(case)
        ]
        choose(Constants(), lambda constants: points(chosen, constants))
    elif options.task == "few":
        print("| Data | Classes × examples | Known | Unrelated | Unseen |\n" + "|---" * 5 + "|")
        for case in FEW:
            rows = [trial.rejected(trial.calibrated(held_out=False), halves=2) for trial in trials_of(case)]
            print("|", case, "|", over_draws(rows), "|", flush=True)
    else:
        print("| Data | Classes × examples | Known | Unrelated | Unseen | With negatives |", end=" ")
        print("Calibration error, % | Without DATA: known | Unrelated |\n" + "|---" * 9 + "|")
        for case in LIGHT if options.light else CASES:
            print("|", case, "|", over_draws([figures(trial) for trial in trials_of(case)]), "|", flush=True)


if __name__ == "__main__":
    main()
