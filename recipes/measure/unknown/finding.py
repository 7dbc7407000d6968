"""How well four classes of five examples are found in a library, with and without forty answers.

python -m recipes.measure.unknown.finding measure --data DATA --cache CACHE
python -m recipes.measure.unknown.finding choose --data DATA --cache CACHE

The examples come from the training split, and the library is the test split. `choose` reads only the training
split, which it divides in two ways. In one, the first and last inputs of each class give the examples, and those
between them are the library. In the other, each class is clustered into scenes, and no scene is on both sides.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from recipes.measure.choosing import arguments, choose, over_draws
from recipes.measure.features import TEXT_MODEL, Features, read_split
from warpedit import Catalogue, Library
from warpedit.catalogue.examples import unit
from warpedit.catalogue.library import Constants

DOMAINS = ("grocery", "ucmerced", "banking77")
WAYS = 4
SHOTS = 5
ROUNDS = 2
QUESTIONS = 20  # in each round
SMALL = 150  # inputs of other classes in a small library
ENDS = 6  # inputs at each end of a training class, from which `choose` draws examples
MOST_OF_A_CLASS = 40  # in the library of `choose`
SCENES = 5  # of each class
MOST_IN_SCENES = 60


class Labelled(NamedTuple):
    vectors: np.ndarray
    labels: np.ndarray


class Trial(NamedTuple):
    examples: Labelled
    library: Labelled

    @property
    def names(self) -> list[str]:
        return sorted(set(self.examples.labels.tolist()))

    def taught(self) -> Catalogue:
        catalogue = Catalogue()
        catalogue.add(*self.examples)
        return catalogue

    def by_cosine(self) -> np.ndarray:
        """The baseline's scores (inputs, classes)."""
        means = [unit(self.examples.vectors[self.examples.labels == name]).mean(0) for name in self.names]
        return unit(self.library.vectors) @ np.stack(means).T

    def scores(self, catalogue: Catalogue, library: Library) -> np.ndarray:
        scores = np.zeros((len(library), len(self.names)))
        for column, name in enumerate(self.names):
            for found in catalogue.find(library, name, top=None):
                scores[found["input"], column] = found["score"]
        return scores

    def precision(self, scores: np.ndarray, without: list[int] | None = None) -> float:
        """Mean average precision in %, over the classes that have an input left."""
        kept = np.setdiff1d(np.arange(len(scores)), without or [])
        truths = self.library.labels[kept, None] == np.array(self.names)
        pairs = zip(scores[kept].T, truths.T, strict=True)
        return 100 * float(np.mean([average_precision(*pair) for pair in pairs if pair[1].any()]))

    def f1(self, scores: np.ndarray) -> float:
        """Of `match`, averaged over the classes."""
        truths = self.library.labels[:, None] == np.array(self.names)
        matches = scores >= 0.5
        return float(np.mean(2 * (matches & truths).sum(0) / (matches.sum(0) + truths.sum(0))))

    def best_f1(self, scores: np.ndarray) -> float:
        """The same at each class's best threshold, which takes the true labels. No rule for `match` can beat it."""
        truths = self.library.labels[:, None] == np.array(self.names)
        hits = np.take_along_axis(truths, (-scores).argsort(0, kind="stable"), axis=0).cumsum(0)
        listed = np.arange(1, len(scores) + 1)[:, None]
        return float((2 * hits / (listed + truths.sum(0))).max(0).mean())

    def false_matches(self, catalogue: Catalogue, constants: Constants) -> float:
        """The % of the library that matches any class, once those classes' inputs are taken out of it."""
        others = library_of(self.library.vectors[~np.isin(self.library.labels, self.names)], constants)
        return 100 * float(np.mean([found["match"] for found in catalogue.find(others, top=None)]))

    def reviewed(self, library: Library) -> tuple[np.ndarray, list[int]]:
        """The scores after a yes or a no to each of `review`'s questions, and the rows that were asked about."""
        catalogue = self.taught()
        asked = []
        for _ in range(ROUNDS):
            questions = catalogue.review(library, QUESTIONS)
            rows = np.array([question["input"] for question in questions])
            labels = np.array([question["label"] for question in questions])
            yes = self.library.labels[rows] == labels
            if yes.any():
                catalogue.add(library.vectors[rows[yes]], labels[yes])
            for name in sorted(set(labels[~yes].tolist())):
                catalogue.reject(library.vectors[rows[~yes & (labels == name)]], name)
            asked += rows.tolist()
        return self.scores(catalogue, library), asked

    def at_random(self, library: Library, draw: int) -> np.ndarray:
        """The scores after as many random inputs are given their class, or "none of them", which says more."""
        catalogue = self.taught()
        rows = np.random.default_rng(draw).permutation(len(library))[: ROUNDS * QUESTIONS]
        ours = np.isin(self.library.labels[rows], self.names)
        if ours.any():
            catalogue.add(library.vectors[rows[ours]], self.library.labels[rows[ours]])
        catalogue.reject(library.vectors[rows[~ours]])
        return self.scores(catalogue, library)


def average_precision(scores: np.ndarray, truths: np.ndarray) -> float:
    ranks = 1 + np.flatnonzero(truths[(-scores).argsort(kind="stable")])
    return float(np.mean(np.arange(1, len(ranks) + 1) / ranks))


def library_of(vectors: np.ndarray, constants: Constants) -> Library:
    library = Library(vectors)
    library.constants = constants
    return library


def labelled(data: Path, features: Features, domain: str, part: str) -> Labelled:
    split = read_split(data, domain, part)
    groups = [split.rows[name] for name in split.names]
    vectors, labels = features.labelled(split, groups)
    return Labelled(vectors[:, 0], np.array(split.names)[labels])


def divided(train: Labelled, by_scene: bool) -> tuple[Labelled, Labelled]:
    """A training split as what the examples are drawn from, and a library."""
    dice = np.random.default_rng(0)
    pool = []
    library = []
    for name in np.unique(train.labels):
        rows = np.flatnonzero(train.labels == name)
        if not by_scene:
            pool += [*rows[:ENDS], *rows[-ENDS:]]
            library += [*rows[ENDS:-ENDS][:MOST_OF_A_CLASS]]
            continue
        rows = rows[:MOST_IN_SCENES]
        scenes = fcluster(linkage(unit(train.vectors[rows]), "ward"), SCENES, "maxclust")
        taken = np.zeros(len(rows), bool)
        for scene in dice.permutation(np.unique(scenes)):
            if taken.sum() < max(SHOTS, len(rows) // SCENES):
                taken |= scenes == scene
        pool += [*rows[taken]]
        library += [*rows[~taken]]
    return Labelled(train.vectors[pool], train.labels[pool]), Labelled(train.vectors[library], train.labels[library])


def trials(pool: Labelled, library: Labelled, draws: int) -> Iterator[Trial]:
    for draw in range(draws):
        dice = np.random.default_rng(draw)
        names = dice.choice(np.intersect1d(pool.labels, library.labels), WAYS, replace=False)
        rows = np.concatenate([dice.permutation(np.flatnonzero(pool.labels == name))[:SHOTS] for name in names])
        yield Trial(Labelled(pool.vectors[rows], pool.labels[rows]), library)


def figures(trial: Trial, library: Library, draw: int) -> list[float]:
    catalogue = trial.taught()
    first = trial.scores(catalogue, library)
    after, asked = trial.reviewed(library)
    ranked = [trial.by_cosine(), first, after, trial.at_random(library, draw)]
    unanswered = [trial.precision(scores, asked) for scores in (first, after)]
    matched = [100 * trial.f1(first), trial.false_matches(catalogue, library.constants), 100 * trial.f1(after)]
    return [*map(trial.precision, ranked), *unanswered, *matched, 100 * trial.best_f1(first)]


def measure(pool: Labelled, inputs: Labelled, draws: int, constants: Constants = Constants()) -> np.ndarray:  # noqa: B008
    """(draws, columns of the table)."""
    library = library_of(inputs.vectors, constants)
    return np.array([figures(trial, library, draw) for draw, trial in enumerate(trials(pool, inputs, draws))])


def harder(pool: Labelled, inputs: Labelled, draws: int) -> dict[str, list[list[float]]]:
    """F1 and false matches in %, for each draw, with one example of each class and with a small library."""
    library = Library(inputs.vectors)
    found = defaultdict(list)
    for draw, trial in enumerate(trials(pool, inputs, draws)):
        order = np.random.default_rng(draw).permutation(len(inputs.labels))
        others = order[~np.isin(inputs.labels[order], trial.names)][:SMALL]
        rows = np.concatenate([others, *(order[inputs.labels[order] == name][:SHOTS] for name in trial.names)])
        one = Trial(Labelled(*(part[::SHOTS] for part in trial.examples)), inputs)
        small = Trial(trial.examples, Labelled(inputs.vectors[rows], inputs.labels[rows]))
        for name, case, searched in (("one example", one, library), ("small", small, Library(small.library.vectors))):
            catalogue = case.taught()
            f1 = 100 * case.f1(case.scores(catalogue, searched))
            found[name].append([f1, case.false_matches(catalogue, library.constants)])
    return found


def points(train: Labelled, draws: int, constants: Constants) -> float:
    """Precision before and after the answers, and F1, less ten points for each % of false matches past 0.95."""
    found = [measure(*divided(train, by_scene), draws, constants).mean(0) for by_scene in (False, True)]
    _, first, after, _, _, _, f1, false_matches, _, _ = np.transpose(found)
    return float(np.mean(first + after + f1) / 3 - 10 * max(0.0, false_matches.max() - 0.95))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--draws", type=int, default=5)
    options = parser.parse_args()

    photos = Features(options.model, options.cache)
    sentences = Features(TEXT_MODEL, options.cache)

    @cache
    def split(domain: str, part: str) -> Labelled:
        return labelled(options.data, sentences if domain == "banking77" else photos, domain, part)

    def sets_of(domain: str) -> tuple[Labelled, Labelled]:
        return split(domain, "train"), split(domain, "test")

    if options.task == "choose":
        choose(Constants(), lambda tried: {one: points(split(one, "train"), options.draws, tried) for one in DOMAINS})
        return
    print("| Library | Cosine | `find` | Reviewed | Random answers | Unanswered: before | After |", end=" ")
    print("F1, % | False matches, % | F1, reviewed | F1, best threshold |\n" + "|---" * 11 + "|")
    for domain in DOMAINS:
        print(f"| `{domain}` | {over_draws(measure(*sets_of(domain), options.draws))} |", flush=True)
    print("\n| Library | One example: F1, % | False matches, % | Small library: F1, % | False matches, % |")
    print("|---" * 5 + "|")
    for domain in DOMAINS:
        cells = map(over_draws, harder(*sets_of(domain), options.draws).values())
        print(f"| `{domain}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
