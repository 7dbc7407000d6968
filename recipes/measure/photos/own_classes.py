"""What a model's own classes lose when it learns new ones, and the choice of the appended head's constants.

python -m recipes.measure.photos.own_classes measure --data DATA --cache CACHE
python -m recipes.measure.photos.own_classes choose --data DATA --cache CACHE

DATA holds grocery/, ucmerced/, cifar100/, flickr1k/ and banking77/. `measure` scores on test splits and on the odd
rows of flickr1k. `choose` reads neither: it scores on other training inputs, and on the even rows, with a second
backbone beside --model.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
from sklearn.linear_model import LogisticRegression

from recipes.measure.choosing import SECOND_MODEL, arguments, choose, draws, over_draws
from recipes.measure.features import TENS, TEXT_MODEL, Features, Split, read_split
from warpedit.catalogue.heads.appended import AppendedHead, Constants, surest
from warpedit.catalogue.heads.statistics import Array, normalized
from warpedit.encoders.text import TextBackbone

Labelled = tuple[Array, Array]  # vectors (inputs, views, width) and labels
Layer = tuple[Array, Array]  # a weight and a bias

SMALL_DRAWS = 40
VARIED_SHOTS = (5, 30)
_FAMILY_PHOTOS = 35  # among the even rows of flickr1k
_TRAINED_ON = 16  # inputs of each class of a small checkpoint
_COST_OF_A_POINT = 5  # of the own classes' accuracy, in points of the new classes'


class Trial(NamedTuple):
    domain: str
    setting: str
    head: AppendedHead  # with the shots counted
    new: Labelled
    old: Labelled

    def figures(self, constants: Constants) -> list[float]:
        """New accuracy, old points lost, and new accuracy if only the added classes could win."""
        head = replace(self.head, constants=constants)
        own = len(head.own.weight)
        new = head.logits(self.new[0][:, 0])
        old = head.logits(self.old[0][:, 0])
        found = np.mean(new.argmax(1) == own + self.new[1])
        lost = np.mean(old[:, :own].argmax(1) == self.old[1]) - np.mean(old.argmax(1) == self.old[1])
        among_added = np.mean(new[:, own:].argmax(1) == self.new[1])
        return [100 * found, 100 * lost, 100 * among_added]


def trial(domain: str, setting: str, start: AppendedHead, shots: Labelled, new: Labelled, old: Labelled) -> Trial:
    return Trial(domain, setting, start.updated(shots[0], len(start) + shots[1]), new, old)


def regression(vectors: Array, labels: Array) -> Layer:
    """A logistic regression, fitted to its minimum."""
    fitted = LogisticRegression(C=100 / float(np.square(vectors).sum(1).mean()), max_iter=500).fit(vectors, labels)
    if len(fitted.coef_) > 1:
        return fitted.coef_, fitted.intercept_
    return np.r_[-fitted.coef_, fitted.coef_] / 2, np.r_[-fitted.intercept_, fitted.intercept_] / 2


def briefly_trained(vectors: Array, labels: Array) -> Layer:
    """A layer that starts from random weights and takes 60 steps of Adam, so that much of its start remains."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(vectors.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-3 / float(vectors.std()))
    for batch in torch.randint(len(labels), (60, 32)).numpy():
        optimizer.zero_grad()
        logits = layer(torch.from_numpy(vectors[batch]))
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels[batch])).backward()
        optimizer.step()
    return layer.weight.detach().numpy(), layer.bias.detach().numpy()


def families(weight: Array, labels: Array, dice: np.random.Generator) -> Array:
    """For each row of `weight`, its family from 0 to 4, or −1. A family is the rows most like one drawn at random."""
    directions = normalized(weight - weight.mean(0))
    counts = np.bincount(labels, minlength=len(weight))
    family_of = np.full(len(weight), -1)
    for family in range(5):
        free = np.flatnonzero((family_of < 0) & (counts > 0))
        nearest = free[np.argsort(-directions[free] @ directions[dice.choice(free)])]
        enough = np.searchsorted(counts[nearest].cumsum(), _FAMILY_PHOTOS) + 1
        family_of[nearest[:enough]] = family
    return family_of


@dataclass
class Trials:
    """Draws trials for one model. Unless `final`, they read training inputs only."""

    data: Path
    features: Features
    final: bool

    def ten_more(self, domain: str) -> Iterator[Trial]:
        """The model keeps its 1000 classes, and learns ten, or one of them."""
        train = read_split(self.data, domain, "train")
        names = TENS[domain].split()
        for draw in draws(self.final):
            rows = [train.shots(name, draw) for name in names]
            asked = [self._asked(domain, [name], taken) for name, taken in zip(names, rows, strict=True)]
            shots = self.features.labelled(train, rows, 6)
            new = self.features.labelled(self._scored(domain), asked)
            yield self._beside_imagenet(domain, "1000 + 10", shots, new)
            yield self._beside_imagenet(domain, "1000 + 10", shots, new, referenced=True)
            shots = self.features.labelled(train, [rows[2 * draw]], 6)
            new = self.features.labelled(self._scored(domain), [asked[2 * draw]])
            yield self._beside_imagenet(domain, "1000 + 1", shots, new)

    def varied(self, domain: str) -> Iterator[Trial]:
        """The model learns five classes, each a mixture of up to four of the data's, from plain photos."""
        train = read_split(self.data, domain, "train")
        for draw in draws(self.final):
            dice = random.Random(draw)
            names = dice.sample(train.names, min(20, len(train.names)))
            mixtures = [names[start::5] for start in range(5)]
            for count in VARIED_SHOTS:
                rows = [dice.sample([row for name in some for row in train.rows[name]], count) for some in mixtures]
                asked = [self._asked(domain, some, taken) for some, taken in zip(mixtures, rows, strict=True)]
                shots = self.features.labelled(train, rows)
                new = self.features.labelled(self._scored(domain), asked)
                for referenced in (False, True):
                    yield self._beside_imagenet(domain, f"1000 + 5 varied, {count} photos", shots, new, referenced)

    def withheld(self) -> Iterator[Trial]:
        """The model loses the rows of five families of its classes, and learns each family again as one class.

        These classes are as varied as materials are, and their photos are of the same kind as the old ones.
        """
        weight, bias = self.features.stock_head()
        vectors, labels = self._scenes
        even = np.arange(len(labels)) % 2 == 0
        for draw in draws(self.final):
            dice = np.random.default_rng(draw)
            family_of = families(weight, labels[even], dice)
            kept = family_of < 0
            family = family_of[labels]
            members = [dice.permutation(np.flatnonzero(even & (family == one))) for one in range(5)]
            others = np.flatnonzero(even & (family < 0))
            odd_others = np.flatnonzero(~even & (family < 0))
            references, scored = (others, odd_others) if self.final else (others[::2], others[1::2])
            old = vectors[scored], (np.cumsum(kept) - 1)[labels[scored]]
            for count in VARIED_SHOTS:
                taught = np.concatenate([rows[:count] for rows in members])
                asked = np.setdiff1d(np.flatnonzero((even != self.final) & (family >= 0)), taught)
                shots = vectors[taught], family[taught]
                new = vectors[asked], family[asked]
                setting = f"5 withheld families, {count} photos"
                for given, suffix in ((None, ""), (vectors[references, 0], ", references")):
                    start = AppendedHead.on(weight[kept], bias[kept], given)
                    yield trial("flickr1k", setting + suffix, start, shots, new, old)

    def one_more(self, domain: str, own: int, train_head: Callable[[Array, Array], Layer]) -> Iterator[Trial]:
        """A small checkpoint learns one class. The inputs that its head was trained on are the references."""
        train = read_split(self.data, domain, "train")
        test = self._scored(domain)
        plenty = [name for name in train.names if len(train.rows[name]) >= _TRAINED_ON + 8]
        backbone = self.features.backbone
        nonsense = backbone.read_nonsense().numpy() if isinstance(backbone, TextBackbone) else None
        setting = f"{own} + 1, {train_head.__name__.replace('_', ' ')}"
        for draw in range(SMALL_DRAWS):
            dice = random.Random(draw)
            added = TENS[domain].split()[draw % 10] if domain in TENS else dice.choice(plenty)
            names = dice.sample([name for name in plenty if name != added], own)
            given = [train.shots(name, 0, _TRAINED_ON) for name in names]
            vectors, labels = self.features.labelled(train, given)
            layer = train_head(vectors[:, 0], labels)
            made_up = None if nonsense is None else surest(nonsense, *layer)
            rows = train.shots(added, draw // 10)
            shots = self.features.labelled(train, [rows], 6 if domain in TENS else 1)
            new = self.features.labelled(test, [self._asked(domain, [added], rows)[:20]])
            asked = [self._asked(domain, [name], taken)[:20] for name, taken in zip(names, given, strict=True)]
            old = self.features.labelled(test, asked)
            yield trial(domain, setting, AppendedHead.on(*layer, None, made_up), shots, new, old)
            yield trial(
                domain, f"{setting}, references", AppendedHead.on(*layer, vectors[:, 0], made_up), shots, new, old
            )

    def _scored(self, domain: str) -> Split:
        return read_split(self.data, domain, "test" if self.final else "train")

    def _asked(self, domain: str, names: Sequence[str], taken: Sequence[int]) -> list[int]:
        """The rows of these classes to score on, which are never the training rows `taken`."""
        split = self._scored(domain)
        if self.final:
            return [row for name in names for row in split.rows[name]]
        return [row for name in names for row in split.shots(name, 0, 40) if row not in taken]

    def _beside_imagenet(
        self, domain: str, setting: str, shots: Labelled, new: Labelled, referenced: bool = False
    ) -> Trial:
        start, old = self._imagenet[referenced]
        return trial(domain, setting + ", references" * referenced, start, shots, new, old)

    @cached_property
    def _scenes(self) -> Labelled:
        """All of flickr1k, with the rows of the model's own classes as labels."""
        labels = pq.read_table(self.data / "flickr1k" / "test.parquet", columns=["label"])["label"].to_numpy()
        return self.features.of(read_split(self.data, "flickr1k", "test"), range(len(labels))), labels

    @cached_property
    def _imagenet(self) -> list[tuple[AppendedHead, Labelled]]:
        """Without references and with them: the model's own head, and the photos that score it."""
        vectors, labels = self._scenes
        rows = np.arange(len(labels))

        def photos(some: Array) -> Labelled:
            return vectors[some], labels[some]

        given = rows[::2] if self.final else rows[2::4]
        scored = (rows[1::2], rows[1::2]) if self.final else (rows[::2], rows[::4])
        layer = self.features.stock_head()
        return [
            (AppendedHead.on(*layer), photos(scored[0])),
            (AppendedHead.on(*layer, photos(given)[0][:, 0]), photos(scored[1])),
        ]


def all_trials(data: Path, cache: Path, models: Sequence[str], text_model: str, final: bool) -> list[Trial]:
    found = list(Trials(data, Features(text_model, cache), final).one_more("banking77", 2, regression))
    for number, model in enumerate(models):
        trials = Trials(data, Features(model, cache), final)
        its = [one for domain in TENS for one in trials.ten_more(domain)]
        its += trials.withheld()
        for domain in ("grocery", "ucmerced"):
            its += trials.varied(domain)
            its += trials.one_more(domain, 12, regression)
            its += trials.one_more(domain, 12, briefly_trained)
        found += [one._replace(setting=one.setting + f", {model}" * bool(number)) for one in its]
    return found


def by_setting(found: list[Trial], constants: Constants) -> dict[tuple[str, str], list[list[float]]]:
    figures = defaultdict(list)
    for one in found:
        figures[one.domain, one.setting].append(one.figures(constants))
    return figures


def points(found: list[Trial], constants: Constants) -> dict[str, float]:
    """New accuracy less the cost of the old points lost. A domain's points are the mean over its settings."""
    scores = defaultdict(list)
    for (domain, _), figures in by_setting(found, constants).items():
        new, lost, _ = np.mean(figures, axis=0)
        scores[domain].append(new - _COST_OF_A_POINT * lost)
    return {domain: float(np.mean(some)) for domain, some in scores.items()}


def table(found: list[Trial]) -> list[str]:
    """The lines of a Markdown table."""
    header = ["| Data | Setting | New accuracy | Old points lost | Among the added alone |", "|---" * 5 + "|"]
    figures = by_setting(found, Constants())
    return header + [f"| {' | '.join(key)} | {over_draws(figures[key])} |" for key in sorted(figures)]


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    if options.task == "choose":
        drawn = all_trials(options.data, options.cache, [options.model, SECOND_MODEL], TEXT_MODEL, final=False)
        choose(Constants(), lambda constants: points(drawn, constants))
    else:
        drawn = all_trials(options.data, options.cache, [options.model], TEXT_MODEL, final=True)
        print(*table(drawn), sep="\n")
