"""BANKING77 as the text scripts here use it: 8 sentences an intent, 37 base intents, then 8 sessions of 5."""

import random
from collections import defaultdict
from pathlib import Path

from warpedit.data.sources import read_items

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SHOTS = 8
BASE = 37
WAYS = 5
Sentences = dict[str, list[str]]


def read(data: Path, split: str) -> Sentences:
    """DATA/banking77/SPLIT.parquet by intent, in the data set's own order."""
    found: Sentences = defaultdict(list)
    for item in read_items(data / "banking77" / f"{split}.parquet", kind="text").items:
        found[item.label or ""].append(item.open())
    return dict(found)


def shuffled(train: Sentences, draw: int) -> Sentences:
    """Each intent's distinct sentences in this draw's order. The first `SHOTS` are its shots."""
    distinct = {name: sorted({one.strip() for one in found}) for name, found in train.items()}
    return {name: random.Random(f"{draw}/{name}").sample(found, len(found)) for name, found in distinct.items()}


def shots(train: Sentences, draw: int) -> Sentences:
    return {name: found[:SHOTS] for name, found in shuffled(train, draw).items()}


def sessions(taught: Sentences) -> list[Sentences]:
    names = list(taught)
    groups = [names[:BASE], *(names[start : start + WAYS] for start in range(BASE, len(names), WAYS))]
    return [{name: taught[name] for name in group} for group in groups]


def flat(sentences: Sentences) -> tuple[list[str], list[str]]:
    """The sentences, shortest first so that batches need little padding, and the intent of each."""
    pairs = sorted(((one, name) for name, found in sentences.items() for one in found), key=lambda pair: len(pair[0]))
    return [one for one, _ in pairs], [name for _, name in pairs]
