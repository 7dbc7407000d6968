"""From examples to a head, and to how that head does on examples that it has not counted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.examples import GONE, Examples
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.text import TextBackbone
from warpedit.heads import HEADS, Head
from warpedit.heads.logistic import LogisticHead
from warpedit.heads.named import NamedHead, NamesAsExamples
from warpedit.heads.whitened import WhitenedHead

_LEFT_OUT_VALUES = 2**22  # examples × classes at a time


@dataclass(frozen=True)
class HeadSpec:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)  # for `Head.fit`

    @property
    def kind(self) -> type[Head]:
        return HEADS[self.name]

    def name_reader(self, backbone: nn.Module) -> Callable[[Sequence[str]], Tensor] | None:
        """What turns class names into vectors, if this head uses them with this backbone."""
        if self.kind is LogisticHead and isinstance(backbone, TextBackbone):
            return backbone.read_names
        return backbone.text_tower if self.kind is WhitenedHead and isinstance(backbone, Backbone) else None

    def fitted(self, catalogue: Catalogue, examples: Examples) -> Head | None:
        """The head of these examples, whatever history led to them. None where there are no classes."""
        if not len(catalogue):
            return None
        start, rest = self._start(catalogue, examples), examples.group(catalogue, founding=False)
        if start is None:
            assert rest is not None
            return _named(self.kind.of(rest.features, rest.labels, None, rest.labels >= 0), catalogue, examples)
        return _named(start if rest is None else start.updated(rest.features, rest.labels), catalogue, examples)

    def extended(self, before: Head | None, catalogue: Catalogue, examples: Examples) -> Head:
        """`fitted`, at less cost, where `before` counts all but the last block and has the same first rows."""
        last = examples.blocks[-1]()
        if before is not None and _anchored(examples):
            labels = torch.tensor([catalogue.row_of[one] for one in last.class_ids])
            return _named(before.updated(last.features, labels), catalogue, examples)
        rest = examples.group(catalogue, founding=False)
        assert rest is not None
        head = self.kind.of(rest.features, rest.labels, before, rest.blocks == len(examples.blocks) - 1)
        return _named(head, catalogue, examples)

    def _start(self, catalogue: Catalogue, examples: Examples) -> Head | None:
        """The head of the pool or of the founding block, on the catalogue's rows."""
        if not _anchored(examples):
            return None
        if examples.pool:
            head = examples.pool.head()
            rows = [catalogue.row_of.get(one, GONE) for one in examples.pool.class_ids[: len(head)]]
            return head.regrouped(torch.tensor(rows), len(catalogue))
        base, block = examples.group(catalogue, founding=True), examples.blocks[0]()
        assert base is not None
        present, labels = base.labels.unique(return_inverse=True)
        key = (torch.tensor(examples.class_ids(0)) == GONE).numpy().tobytes() + labels.numpy().tobytes()
        if (fitted := block.fitted.get(key)) is None:
            fitted = self.kind.fit(base.features, labels, **self.options)
            block.fitted.clear()
            block.fitted[key] = fitted
        return fitted.regrouped(present, len(catalogue))


def _named(head: Head, catalogue: Catalogue, examples: Examples) -> Head:
    if not examples.names or not isinstance(head, WhitenedHead):
        return head
    kind = NamesAsExamples if isinstance(head, LogisticHead) else NamedHead
    return kind(head, torch.stack([examples.names[name] for name in catalogue.names]))


def _anchored(examples: Examples) -> bool:
    """Whether a pool or a founding block has fixed the head's settings."""
    if examples.pool:
        return max(examples.pool.class_ids) != GONE
    return examples.blocks[0]().founding and max(examples.class_ids(0)) != GONE


class LeftOut(NamedTuple):
    features: Tensor  # (examples, width), of the plain inputs
    labels: Tensor
    logits: Tensor  # each from a head that does not count that example


def left_out(head: Head, catalogue: Catalogue, features: Tensor, labels: Tensor, most: int, base: bool) -> LeftOut:
    """For up to `most` of these counted examples, spread over the classes that have more than one."""
    counts = torch.tensor([entry.examples for entry in catalogue.entries])
    able = (counts[labels] > 1).nonzero()[:, 0]
    chosen = able[spread_over_classes(labels[able], most)]
    size = max(1, min(256, _LEFT_OUT_VALUES // len(head)))
    logits = [head.left_out(features[part], labels[part], base) for part in chosen.split(size) if len(part)]
    return LeftOut(features[chosen, 0], labels[chosen], torch.cat(logits) if logits else torch.zeros(0, len(head)))


def all_left_out(head: Head, catalogue: Catalogue, examples: Examples, most: int) -> LeftOut:
    """`left_out` for up to `most` examples of the founding block, and as many of the others."""
    groups = {base: examples.group(catalogue, founding=base) for base in (True, False)}
    parts = [left_out(head, catalogue, g.features, g.labels, most, base) for base, g in groups.items() if g]
    if not parts:
        return LeftOut(torch.zeros(0, 0), torch.zeros(0).long(), torch.zeros(0, len(head)))
    return LeftOut(*map(torch.cat, zip(*parts, strict=True)))


def spread_over_classes(labels: Tensor, most: int | None) -> list[int]:
    """Up to `most` indices, in their own order, taken from each class in turn."""
    seen: dict[int, int] = {}
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tolist()
    turns = {}
    for index, label in zip(order, labels[order].tolist(), strict=True):
        turns[index] = seen[label] = seen.get(label, 0) + 1
    return sorted(sorted(turns, key=turns.__getitem__)[:most])
