"""The recipes `grocery` and `ucmerced` under each head on a frozen backbone, from cached vectors.

python -m recipes.measure.photos.heads measure --data DATA --cache CACHE

A frozen head is the same however its shots were split into sessions, so they all come in one.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from recipes.measure.choosing import accuracy, arguments, draws, over_draws
from recipes.measure.features import Features, read_split
from warpedit.catalogue import changes
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier, HeadSpec
from warpedit.catalogue.examples import Block

BASE_CLASSES = {"grocery": 41, "ucmerced": 11}
HEADS = ("prototype", "gkeal", "whitened")


def figures(data: Path, features: Features, domain: str, base_classes: int, spec: HeadSpec) -> list[list[float]]:
    """For each draw, the accuracy on all classes, on the base ones and on the novel ones."""
    train = read_split(data, domain, "train")
    test = read_split(data, domain, "test")
    names = train.label_order
    asked, truth = features.labelled(test, [test.rows[name] for name in names])
    is_base = truth < base_classes

    rows = [train.rows[name] for name in names[:base_classes]]
    views, founding = changes.base_views(spec, sum(map(len, rows)), spec.kind.views)
    block = Block.of(*features.labelled(train, rows, views), 0, founding=founding)
    base = changes.extended(Classifier(spec), Classes().with_classes(names[:base_classes], 0), block, None)
    classes = base.classes.with_classes(names[base_classes:], 1)
    found = []
    for draw in draws(final=True):
        rows = [train.shots(name, draw) for name in names[base_classes:]]
        vectors, labels = features.labelled(train, rows, spec.kind.views)
        grown = changes.extended(base, classes, Block.of(vectors, base_classes + labels, 1), None)
        logits = grown.head.logits(asked[:, 0])
        found.append([accuracy(logits[part], truth[part]) for part in (np.ones_like(is_base), is_base, ~is_base)])
    return found


def measure(data: Path, features: Features, base_classes: Mapping[str, int]) -> list[str]:
    """The lines of a Markdown table."""
    lines = ["| Data | Head | All | Base | Novel |", "|---" * 5 + "|"]
    for domain, count in base_classes.items():
        for head in HEADS:
            lines.append(
                f"| {domain} | {head} | {over_draws(figures(data, features, domain, count, HeadSpec(head)))} |"
            )
    return lines


if __name__ == "__main__":
    options = arguments(__doc__, ["measure"]).parse_args()
    print(*measure(options.data, Features(options.model, options.cache), BASE_CLASSES), sep="\n")
