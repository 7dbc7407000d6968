"""What is kept of each input: its vectors, class, id, hash and session. A head is a function of these."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from warpedit.catalogue.heads import Head
from warpedit.lazy import Lazy

# In place of a class id.
GONE = -1  # forgotten
NO_CLASS = -2  # of a negative that belongs to none of the classes

ID_LENGTH = 12
_WIDE = 1024
_MOST_ROUNDING = 1e-3  # of a vector's length; one that is out of float16's range has more


@dataclass(frozen=True, eq=False)
class Block:
    """Inputs that arrived together. It never changes."""

    vectors: np.ndarray  # (inputs, views, width) in float32, where view 0 is the plain input
    class_ids: np.ndarray  # (inputs,), as they were given
    sessions: np.ndarray  # (inputs,)
    ids: Sequence[str]  # what users name them by; "" for those of format 1, whose hashes a pool holds
    digests: Sequence[str]  # hashes of their content
    sources: Sequence[str | None]  # file names or sentences, which stay on this machine
    founding: bool = False  # a base set large enough to choose the head's settings once and for all
    rehashed: bool = False  # `digests` are each a `rehash` of one, as format 2 kept its held-out inputs
    fitted: dict[bytes, Head] = field(default_factory=dict, init=False)  # a founding block's last head, by labels

    @classmethod
    def of(
        cls,
        vectors: np.ndarray,
        class_ids: Sequence[int] | np.ndarray,
        session: int,
        digests: Sequence[str] | None = None,
        sources: Sequence[str | None] | None = None,
        ids: Sequence[str] | None = None,
        founding: bool = False,
    ) -> Self:
        """By default the hashes are the vectors' own, and the ids come from the hashes."""
        vectors = rounded(np.asarray(vectors, dtype=np.float32))
        digests = vector_digests(vectors) if digests is None else digests
        return cls(
            vectors=vectors,
            class_ids=np.asarray(class_ids, dtype=np.int64),
            sessions=np.full(len(vectors), session),
            ids=ids_from(digests) if ids is None else ids,
            digests=digests,
            sources=sources or [None] * len(vectors),
            founding=founding,
        )

    def __len__(self) -> int:
        return len(self.vectors)

    def only(self, rows: Sequence[int] | np.ndarray) -> Self:
        """With these inputs and no others."""
        return replace(
            self,
            vectors=self.vectors[rows],
            class_ids=self.class_ids[rows],
            sessions=self.sessions[rows],
            ids=[self.ids[row] for row in rows],
            digests=[self.digests[row] for row in rows],
            sources=[self.sources[row] for row in rows],
        )

    @cached_property
    def shuffle_keys(self) -> np.ndarray:
        """A number for each input that looks random, depends on its vector alone, and seldom feels rounding."""
        plain = self.vectors[:, 0]
        direction = np.random.RandomState(0).standard_normal(plain.shape[1])  # a stream that NumPy keeps fixed
        along = np.einsum("ij,j->i", plain, direction)
        return 10 * along / np.linalg.norm(plain, axis=1).clip(min=1e-30) % 1

    @cached_property
    def named(self) -> np.ndarray:
        return np.array([bool(one) for one in self.ids], dtype=bool)

    @cached_property
    def rows_by_id(self) -> Mapping[str, list[int]]:
        return _rows_by(self.ids)

    @cached_property
    def rows_by_digest(self) -> Mapping[str, list[int]]:
        return _rows_by(self.digests)


class Drift(NamedTuple):
    """How vectors move when the encoder is tuned: x becomes x + (x @ left) @ right + shift."""

    left: np.ndarray  # (width, rank)
    right: np.ndarray  # (rank, width)
    shift: np.ndarray  # (width,)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        flat = vectors.reshape(-1, vectors.shape[-1])
        return (flat + flat @ self.left @ self.right + self.shift).reshape(vectors.shape).astype(np.float32)


@dataclass(frozen=True)
class Pool:
    """Classes that a head knows without their examples: a model's own, or those that an old workspace summed up."""

    head: Lazy[Head]  # its rows are the first of `class_ids`
    digests: Sequence[Sequence[str]]  # of the summed examples, for each of `class_ids`
    class_ids: Sequence[int]


class Example(NamedTuple):
    place: int  # among all inputs of its collection, forgotten ones included
    id: str
    digest: str
    class_id: int
    session: int
    source: str | None


@dataclass(frozen=True, eq=False)
class Examples:
    """A collection of inputs, such as the examples, the held-out inputs or the negatives.

    Stored blocks never change. A correction is an entry in `moved`, and tuning adds one to `drifts`. An input's
    place is its position when the blocks are laid end to end.
    """

    stored: tuple[Lazy[Block], ...] = ()
    moved: Mapping[int, np.ndarray] = field(default_factory=dict)  # present class ids, by the block's position
    drifts: tuple[tuple[int, Lazy[Drift]], ...] = ()  # each with how many blocks there were, which are those it moves
    pool: Pool | None = None

    def __len__(self) -> int:
        return len(self.places)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """With the vectors as they are now. The drifts are composed from the last, so that each is used once."""
        blocks = [block() for block in self.stored]
        if not self.drifts:
            return tuple(blocks)
        width = blocks[0].vectors.shape[-1]
        matrix = np.eye(width, dtype=np.float32)
        shift = np.zeros(width, dtype=np.float32)
        starts = [0, *(count for count, _ in self.drifts[:-1])]
        for start, (count, read) in zip(reversed(starts), reversed(self.drifts), strict=True):
            drift = read()
            shift = shift + drift.shift @ matrix
            matrix = matrix + drift.left @ (drift.right @ matrix)
            for position in range(start, count):
                vectors = blocks[position].vectors
                moved = vectors.reshape(-1, width) @ matrix + shift
                blocks[position] = replace(blocks[position], vectors=moved.reshape(vectors.shape).astype(np.float32))
        return tuple(blocks)

    @cached_property
    def class_ids(self) -> np.ndarray:
        """At each place."""
        return _joined(self.moved.get(position, block.class_ids) for position, block in enumerate(self.blocks))

    @cached_property
    def founding(self) -> np.ndarray:
        """At each place, whether the input is of a founding block."""
        return np.repeat([block.founding for block in self.blocks], np.diff(self._starts)).astype(bool)

    @cached_property
    def places(self) -> np.ndarray:
        """Of the inputs that are not forgotten, oldest first."""
        return np.flatnonzero(self.class_ids != GONE)

    @cached_property
    def shuffled(self) -> np.ndarray:
        """`places` in an order that looks random and depends on the vectors alone, so that no history shows in it."""
        keys = _joined(block.shuffle_keys for block in self.blocks)
        return self.places[keys[self.places].argsort()]

    @cached_property
    def named_places(self) -> np.ndarray:
        """Those of `places` that have an id."""
        named = _joined(block.named for block in self.blocks).astype(bool)
        return self.places[named[self.places]]

    @property
    def newest(self) -> list[Example]:
        """Those of the last block."""
        return self.at(range(self._starts[-2], self._starts[-1]))

    @property
    def pooled(self) -> list[tuple[str, int]]:
        """The hash and class id of each example that the pool counts."""
        classes = zip(self.pool.digests, self.pool.class_ids, strict=True) if self.pool else ()
        return [(digest, class_id) for digests, class_id in classes if class_id != GONE for digest in digests]

    @property
    def counted_class_ids(self) -> np.ndarray:
        """One for each example, pooled or not."""
        pooled = np.array([class_id for _, class_id in self.pooled], dtype=np.int64)
        return np.concatenate([pooled, self.class_ids[self.named_places]])

    @cached_property
    def directions(self) -> np.ndarray:
        """The plain vectors of `named_places` at unit length."""
        return unit(self.plain(self.named_places))

    def views(self, places: np.ndarray) -> np.ndarray:
        """(places, views, width). An input with fewer views than another has its own repeated."""
        positions, _ = self._located(places)
        return self._gathered(places, max((self.blocks[one].vectors.shape[1] for one in set(positions)), default=1))

    def plain(self, places: np.ndarray) -> np.ndarray:
        """(places, width): the first view of each."""
        return self._gathered(places, 1)[:, 0]

    def at(self, places: Iterable[int]) -> list[Example]:
        places = np.fromiter(places, dtype=np.int64)
        found = []
        for place, position, row in zip(places.tolist(), *self._located(places), strict=True):
            block = self.blocks[position]
            class_id = int(self.class_ids[place])
            session = int(block.sessions[row])
            found.append(Example(place, block.ids[row], block.digests[row], class_id, session, block.sources[row]))
        return found

    def with_ids(self, ids: Collection[str]) -> list[Example]:
        """The inputs that have these ids and are not forgotten."""
        wanted = set(ids)
        places = [
            start + row
            for start, block in zip(self._starts.tolist(), self.blocks, strict=False)
            for one in block.rows_by_id.keys() & wanted
            for row in block.rows_by_id[one]
        ]
        return [one for one in self.at(sorted(places)) if one.class_id != GONE]

    def with_digests(self, digests: Collection[str]) -> list[Example]:
        """The inputs that have these hashes and are not forgotten."""
        same = {digest: digest for digest in digests}
        found: dict[int, str] = {}
        for start, block in zip(self._starts.tolist(), self.blocks, strict=False):
            wanted = {rehash(digest): digest for digest in digests} if block.rehashed else same
            for key in block.rows_by_digest.keys() & wanted.keys():
                found |= {start + row: wanted[key] for row in block.rows_by_digest[key]}
        return [one._replace(digest=found[one.place]) for one in self.at(sorted(found)) if one.class_id != GONE]

    def owners(self, digests: Collection[str]) -> dict[str, list[int]]:
        """The ids of the classes that hold each of these hashes, in the pool too. Unheld ones are left out."""
        wanted = set(digests)
        pairs = [pair for pair in self.pooled if pair[0] in wanted]
        pairs += [(one.digest, one.class_id) for one in self.with_digests(wanted)]
        owners = defaultdict(list)
        for digest, class_id in pairs:
            owners[digest].append(class_id)
        return dict(owners)

    def with_block(self, block: Block) -> Self:
        if not len(block):
            return self
        return self._changed((*self.blocks, block), stored=(*self.stored, Lazy.of(block)))

    def drifted(self, drift: Drift) -> Self:
        if not self.stored:
            return self
        blocks = tuple(replace(block, vectors=drift(block.vectors)) for block in self.blocks)
        return self._changed(blocks, drifts=(*self.drifts, (len(blocks), Lazy.of(drift))))

    def reassigned(self, places: Iterable[int], class_id: int) -> Self:
        """With the inputs at these places in the class `class_id`, which may be `GONE`."""
        places = np.fromiter(places, dtype=np.int64)
        if not len(places):
            return self
        class_ids = self.class_ids.copy()
        class_ids[places] = class_id
        positions, _ = self._located(places)
        changed = {one: class_ids[self._starts[one] : self._starts[one + 1]].copy() for one in set(positions)}
        return self._changed(self.blocks, moved={**self.moved, **changed})

    def with_classes_as(self, old: Collection[int], new: int) -> Self:
        """With all of the classes `old`, pooled examples too, in the class `new`, which may be `GONE`."""
        changed = self.reassigned(np.flatnonzero(np.isin(self.class_ids, list(old))), new)
        if not self.pool or set(old).isdisjoint(self.pool.class_ids):
            return changed
        class_ids = [new if one in old else one for one in self.pool.class_ids]
        return changed._changed(self.blocks, pool=replace(self.pool, class_ids=class_ids))

    @cached_property
    def _starts(self) -> np.ndarray:
        """The first place of each block, and then the place after the last."""
        return np.cumsum([0, *map(len, self.blocks)])

    def _located(self, places: np.ndarray) -> tuple[list[int], list[int]]:
        """The position of each one's block, and its row there."""
        positions = np.searchsorted(self._starts, places, side="right") - 1
        return positions.tolist(), (places - self._starts[positions]).tolist()

    def _gathered(self, places: np.ndarray, views: int) -> np.ndarray:
        width = self.blocks[0].vectors.shape[-1] if self.blocks else 0
        found = np.empty((len(places), views, width), dtype=np.float32)
        positions = np.searchsorted(self._starts, places, side="right") - 1
        order = positions.argsort(kind="stable")
        present, firsts = np.unique(positions[order], return_index=True)
        for position, targets in zip(present.tolist(), np.split(order, firsts[1:]), strict=False):
            vectors = self.blocks[position].vectors
            rows = places[targets] - self._starts[position]
            found[targets] = vectors[rows[:, None], np.arange(views) % vectors.shape[1]]
        return found

    def _changed(self, blocks: tuple[Block, ...], **changes: Any) -> Self:
        """`replace`, where the present blocks are known and need not be computed again."""
        changed = replace(self, **changes)
        vars(changed)["blocks"] = blocks
        return changed


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def rounded(vectors: np.ndarray) -> np.ndarray:
    """Wide vectors rounded to float16, so that they can be stored in half the room. Each is judged alone."""
    if vectors.shape[-1] <= _WIDE:
        return vectors
    with np.errstate(over="ignore"):
        short = vectors.astype(np.float16).astype(np.float32)
    error = np.linalg.norm(short - vectors, axis=-1, keepdims=True)
    return np.where(error <= _MOST_ROUNDING * np.linalg.norm(vectors, axis=-1, keepdims=True), short, vectors)


def narrowed(array: np.ndarray) -> np.ndarray:
    """In float16, where that loses nothing."""
    if array.dtype != np.float32:
        return array
    with np.errstate(over="ignore"):
        short = array.astype(np.float16)
    return short if np.array_equal(short, array) else array


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def vector_digests(vectors: np.ndarray) -> list[str]:
    """For inputs (count, views, width) of which only the vectors are known."""
    return [hashlib.sha256(one[0].tobytes()).hexdigest()[:24] for one in vectors]


def ids_from(digests: Iterable[str]) -> list[str]:
    """Large data sets hold the odd photo under two labels, and the second gets a suffix."""
    seen: Counter[str] = Counter()
    ids = []
    for digest in digests:
        seen[digest] += 1
        ids.append(digest[:ID_LENGTH] + (f"-{seen[digest]}" if seen[digest] > 1 else ""))
    return ids


def rehash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:14]


def spread_over_classes(labels: np.ndarray, most: int | None) -> np.ndarray:
    """Up to `most` indices into `labels`, in their own order, drawn from each class in turn."""
    order = np.random.RandomState(0).permutation(len(labels))
    return np.sort(order[ranks_in_class(labels[order]).argsort(kind="stable")[:most]])


def ranks_in_class(labels: np.ndarray) -> np.ndarray:
    """How many of its class come before each."""
    order = labels.argsort(kind="stable")
    ranks = np.empty(len(labels), dtype=np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _rows_by(keys: Sequence[str]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, key in enumerate(keys):
        if key:
            rows.setdefault(key, []).append(row)
    return rows


def _joined(columns: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype=np.int64), *columns])
