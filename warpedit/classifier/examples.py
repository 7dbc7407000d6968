"""What is kept of each example: its features, class, session and hash. A head is a function of these."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from warpedit.classifier.catalogue import Catalogue
from warpedit.heads import Head
from warpedit.lazy import Lazy

GONE = -1  # in place of a class id
ID_LENGTH = 12


@dataclass(frozen=True, eq=False)
class Block:
    """The examples that one session counted."""

    features: Tensor  # (examples, views, width)
    class_ids: Sequence[int]  # as they were given
    digests: Sequence[str]  # empty where a pool holds the hashes, and not which belongs to which
    sources: Sequence[str | None]  # file names or sentences, which stay on this machine
    session: int
    founding: bool = False  # a base set large enough to choose the head's settings once and for all
    fitted: dict[bytes, Head] = field(default_factory=dict)  # a founding block's last head, by its labels

    @cached_property
    def ids(self) -> list[str]:
        """Large data sets hold the odd photo under two labels, and the second gets a suffix."""
        seen: Counter[str] = Counter()
        ids = []
        for digest in self.digests:
            seen[digest] += 1
            ids.append(digest[:ID_LENGTH] + (f"-{seen[digest]}" if seen[digest] > 1 else ""))
        return ids


@dataclass(frozen=True)
class Pool:
    """Classes whose examples cannot be addressed: a model's own, those of format 1, or those of a huge base set."""

    head: Lazy[Head]  # its rows are the first of `class_ids`
    digests: Sequence[Sequence[str]]  # for each of `class_ids`
    class_ids: Sequence[int]


class Example(NamedTuple):
    id: str
    digest: str
    class_id: int
    session: int
    source: str | None
    block: int
    row: int


class Group(NamedTuple):
    features: Tensor  # (examples, views, width)
    labels: Tensor  # head rows
    blocks: Tensor  # the position of each one's block


@dataclass(frozen=True, eq=False)
class Examples:
    """Blocks never change. A correction is an entry in `moved`: the present class ids of that block's examples."""

    blocks: Sequence[Lazy[Block]] = ()
    moved: Mapping[int, Sequence[int]] = field(default_factory=dict)
    pool: Pool | None = None
    names: Mapping[str, Tensor] = field(default_factory=dict)  # each class's, as a text tower read it, if one did

    def class_ids(self, position: int) -> Sequence[int]:
        return self.moved.get(position) or self.blocks[position]().class_ids

    @cached_property
    def table(self) -> list[Example]:
        """Those that can be addressed, oldest first."""
        return [
            Example(block.ids[row], block.digests[row], class_id, block.session, block.sources[row], position, row)
            for position, block in enumerate(lazy() for lazy in self.blocks)
            for row, class_id in enumerate(self.class_ids(position) if block.digests else ())
            if class_id != GONE
        ]

    @property
    def pooled(self) -> list[tuple[str, int]]:
        """The hash and class id of each of the others."""
        rows = zip(self.pool.digests, self.pool.class_ids, strict=True) if self.pool else ()
        return [(digest, class_id) for digests, class_id in rows if class_id != GONE for digest in digests]

    @property
    def held(self) -> list[tuple[str, int]]:
        """The hash and class id of every example."""
        return self.pooled + [(one.digest, one.class_id) for one in self.table]

    @cached_property
    def directions(self) -> Tensor:
        """The unit-length features (len(table), width) of the plain inputs."""
        return F.normalize(torch.stack([self.blocks[one.block]().features[one.row, 0] for one in self.table]), dim=1)

    def group(self, catalogue: Catalogue, *, founding: bool) -> Group | None:
        """The examples of the founding block, or all the others, in the order of their hashes."""
        places = sorted(
            (block.digests[row] if block.digests else "", position, row, catalogue.row_of[class_id])
            for position, block in enumerate(lazy() for lazy in self.blocks)
            for row, class_id in enumerate(self.class_ids(position) if block.founding == founding else ())
            if class_id != GONE
        )
        if not places:
            return None
        _, positions, rows, labels = zip(*places, strict=True)
        features = torch.stack([self.blocks[at]().features[row] for at, row in zip(positions, rows, strict=True)])
        return Group(features, torch.tensor(labels), torch.tensor(positions))

    def with_block(self, block: Block) -> Self:
        return replace(self, blocks=(*self.blocks, Lazy.of(block)))

    def with_names(self, names: Sequence[str], read: Callable[[Sequence[str]], Tensor]) -> Self:
        """With the vectors of these names and no others. Only new ones are read."""
        new = [name for name in names if name not in self.names]
        vectors = {**self.names, **dict(zip(new, read(new) if new else (), strict=True))}
        return replace(self, names={name: vectors[name] for name in names})

    def reassigned(self, examples: Sequence[Example], class_id: int) -> Self:
        changed = {position: list(self.class_ids(position)) for position in {one.block for one in examples}}
        for one in examples:
            changed[one.block][one.row] = class_id
        return replace(self, moved={**self.moved, **changed})

    def with_class_as(self, old: int, new: int) -> Self:
        """With all of class `old`, pooled examples too, in class `new`, which may be `GONE`."""

        def swapped(class_ids: Sequence[int]) -> list[int]:
            return [new if one == old else one for one in class_ids]

        blocks = {position: self.class_ids(position) for position in range(len(self.blocks))}
        changed = {position: swapped(class_ids) for position, class_ids in blocks.items() if old in class_ids}
        pool = self.pool
        if pool and old in pool.class_ids:
            pool = replace(pool, class_ids=swapped(pool.class_ids))
        return replace(self, moved={**self.moved, **changed}, pool=pool)
