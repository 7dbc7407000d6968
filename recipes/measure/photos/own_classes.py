"""Benchmark B on three domains, small checkpoints that gain a class, and the choice of the appended head's constants.

python -m recipes.measure.photos.own_classes measure --data DATA --cache CACHE
python -m recipes.measure.photos.own_classes choose --data DATA --cache CACHE

DATA holds grocery/, ucmerced/, cifar100/, flickr1k/ and banking77/. `measure` scores on test splits and on the odd
rows of flickr1k. `choose` reads neither: it scores on other training inputs, and on the even rows, with a second
backbone beside --model.
"""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from recipes.measure.choosing import SECOND_MODEL, arguments, choose, draws, over_draws
from recipes.measure.features import TENS, TEXT_MODEL, Features, read_split
from warpedit.encoders.text import TextBackbone
from warpedit.heads.appended import AppendedHead, Constants
from warpedit.heads.own import surest

Labelled = tuple[Tensor, Tensor]  # features (inputs, views, width) and labels


class Trial(NamedTuple):
    domain: str
    setting: str
    head: AppendedHead  # with the shots counted
    new: Labelled
    old: Labelled

    def figures(self, constants: Constants) -> list[float]:
        """New accuracy, old points lost, and new accuracy if only the added classes could win."""
        head, own = replace(self.head, constants=constants), len(self.head.own.weight)
        new, old = (head.logits(features[:, 0]) for features, _ in (self.new, self.old))
        lost = (old[:, :own].argmax(1) == self.old[1]).float() - (old.argmax(1) == self.old[1]).float()
        shares = new.argmax(1) == own + self.new[1], lost, new[:, own:].argmax(1) == self.new[1]
        return [100 * float(share.float().mean()) for share in shares]


def trial(domain: str, setting: str, start: AppendedHead, shots: Labelled, new: Labelled, old: Labelled) -> Trial:
    return Trial(domain, setting, start.updated(shots[0], len(start) + shots[1]), new, old)


def imagenet_trials(data: Path, features: Features, final: bool) -> Iterator[Trial]:
    scenes = read_split(data, "flickr1k", "test")
    everything = features.of(scenes, range(len(scenes.items)))
    truth = torch.tensor(pq.read_table(data / "flickr1k" / "test.parquet", columns=["label"])["label"].to_pylist())
    scored, given = (slice(1, None, 2), slice(0, None, 2)) if final else (slice(0, None, 4), slice(2, None, 4))
    stock = features.backbone.stock_head()
    alone, referenced = AppendedHead.on(*stock), AppendedHead.on(*stock, everything[given, 0])
    olds = [(everything[part], truth[part]) for part in (scored if final else slice(0, None, 2), scored)]
    for domain, ten in TENS.items():
        train, names = read_split(data, domain, "train"), ten.split()
        test = read_split(data, domain, "test") if final else train
        for draw in draws(final):
            rows = [train.shots(name, draw) for name in names]
            asked = [
                test.rows[name] if final else [row for row in train.shots(name, 0, 30) if row not in taken]
                for name, taken in zip(names, rows, strict=True)
            ]
            shots, new = features.labelled(train, rows, 6), features.labelled(test, asked)
            yield trial(domain, "1000 + 10", alone, shots, new, olds[0])
            yield trial(domain, "1000 + 10, references", referenced, shots, new, olds[1])
            one = features.labelled(train, [rows[2 * draw]], 6), features.labelled(test, [asked[2 * draw]])
            yield trial(domain, "1000 + 1", alone, *one, olds[0])


def small_trials(data: Path, features: Features, domain: str, own: int, final: bool) -> Iterator[Trial]:
    """The checkpoint is a logistic head on 16 inputs of each of its classes. Those are the references too."""
    train, views = read_split(data, domain, "train"), 6 if domain in TENS else 1
    test = read_split(data, domain, "test") if final else train
    plenty = [name for name in train.names if len(train.rows[name]) >= 24]
    nonsense = features.backbone.read_nonsense() if isinstance(features.backbone, TextBackbone) else None
    for draw in range(10):
        dice = random.Random(draw)
        added = TENS[domain].split()[draw] if domain in TENS else dice.choice(plenty)
        names = [*dice.sample([name for name in plenty if name != added], own), added]
        asked = [test.rows[name][:20] if final else train.shots(name, 0, 24)[16:] for name in names]
        inputs, labels = features.labelled(train, [train.shots(name, 0, 16) for name in names[:-1]])
        probe = LogisticRegression(C=100 / float(inputs.square().sum(2).mean()), max_iter=500).fit(inputs[:, 0], labels)
        weight, bias = torch.tensor(probe.coef_).float(), torch.tensor(probe.intercept_).float()
        stock = (torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2) if own == 2 else (weight, bias)
        made_up = None if nonsense is None else surest(nonsense, *stock)
        parts = features.labelled(train, [train.shots(added, 0)], views), features.labelled(test, asked[-1:])
        old = features.labelled(test, asked[:-1])
        yield trial(domain, f"{own} + 1", AppendedHead.on(*stock, None, made_up), *parts, old)
        yield trial(domain, f"{own} + 1, references", AppendedHead.on(*stock, inputs[:, 0], made_up), *parts, old)


def trials(data: Path, cache: Path, model: str, final: bool) -> list[Trial]:
    photos, sentences = Features(model, cache), Features(TEXT_MODEL, cache)
    found = list(imagenet_trials(data, photos, final))
    if not final:
        second = imagenet_trials(data, Features(SECOND_MODEL, cache), final)
        found += [one._replace(setting=f"{one.setting}, second model") for one in second]
    for features, domain, own in [(photos, "grocery", 12), (photos, "ucmerced", 12), (sentences, "banking77", 2)]:
        found += small_trials(data, features, domain, own, final)
    return found


def by_setting(found: list[Trial], constants: Constants) -> dict[tuple[str, str], list[list[float]]]:
    figures = defaultdict(list)
    for one in found:
        figures[one.domain, one.setting].append(one.figures(constants))
    return figures


def points(found: list[Trial], constants: Constants) -> dict[str, float]:
    """New accuracy less the old points lost, which count five times among 1000 classes and twice among a few.

    A domain's points are the mean over its settings.
    """
    scores = defaultdict(list)
    for (domain, setting), figures in by_setting(found, constants).items():
        new, lost, _ = torch.tensor(figures).mean(0).tolist()
        scores[domain].append(new - lost * (5 if setting.startswith("1000") else 2))
    return {domain: sum(some) / len(some) for domain, some in scores.items()}


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    chosen = trials(options.data, options.cache, options.model, options.task == "measure")
    if options.task == "choose":
        choose(Constants(), lambda constants: points(chosen, constants))
    else:
        print("| Data | Setting | New accuracy | Old points lost | Among the added alone |\n|---|---|---|---|---|")
        for key, values in by_setting(chosen, Constants()).items():
            print("|", " | ".join(key), "|", over_draws(values), "|")
