"""A history taken apart, to be changed and put together again. Pruning and erasing both work through it.

The sessions keep their numbers and ids, so other copies of the history still recognise it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial

import numpy as np

from warpedit.catalogue.classes import Classes
from warpedit.catalogue.examples import GONE, Block, Examples
from warpedit.store.codec import put_arrays, read_arrays
from warpedit.store.index import (
    Index,
    Inputs,
    Rows,
    put_class_ids,
    put_hashes,
    read_class_file,
    read_class_ids,
    read_hashes,
    read_index,
    with_classes,
)
from warpedit.store.manifest import Manifest, Session
from warpedit.store.reading import read_block, read_format_2_inputs
from warpedit.store.workspace import Workspace
from warpedit.store.writing import put_block, put_inputs

ERASED = "[erased]"  # in place of a class's name

# Where a session's summary names classes, and what stands between the names.
_NAMING = re.compile(r"(Added [^:]*: |Forgot .*? of |Moved .*? to |Rejected .*? as not |Removed |Renamed |Merged )(.*)")
_BETWEEN_NAMES = ", | and | to | into "


class History:
    """The indexes of some sessions of a workspace, which a caller changes in place before `rewritten`.

    Args:
        workspace: It is left as it is.
        numbers: The sessions to keep. By default, all that can be opened.
    """

    def __init__(self, workspace: Workspace, numbers: Iterable[int] | None = None) -> None:
        self.workspace = workspace
        self.sessions = list(workspace.manifest.sessions)
        self.hashes = cache(partial(read_hashes, workspace))
        self._class_file = cache(partial(read_class_file, workspace))
        self._blocks: dict[str, Block] = {}
        kept = workspace.manifest.kept if numbers is None else numbers
        self._stored = {number: read_index(workspace, self.sessions[number]) for number in kept}
        self._by_pool = {index.pool.head: index for index in self._stored.values() if index.pool}
        self.indexes = {number: self._upgraded(number, index) for number, index in self._stored.items()}

    def block(self, name: str) -> Block:
        if name not in self._blocks:
            self._blocks[name] = read_block(self.workspace, self._by_pool.get(name, Index()), name)
        return self._blocks[name]

    def collections(self) -> Iterator[Inputs]:
        """The examples, held-out inputs and negatives of every session."""
        return (inputs for index in self.indexes.values() for inputs in index.collections().values())

    def class_ids(self, inputs: Inputs, position: int) -> np.ndarray:
        """Those that the inputs of one block have in this collection."""
        if position in inputs.moved:
            return read_class_ids(self.workspace, inputs.moved[position])
        return self.block(inputs.blocks[position]).class_ids

    def pooled(self, index: Index) -> list[tuple[int, list[str]]]:
        """For each row of a session's pool, its present class id and its examples' hashes."""
        if not index.pool:
            return []
        hashes = self.hashes(index.pool.hashes)
        return list(zip(index.pool.class_ids or hashes, hashes.values(), strict=True))

    def classes(self, index: Index) -> Classes:
        filed = [entry for name in index.class_files for entry in self._class_file(name)]
        return Classes(filed + index.classes, self.sessions[-1].next_id, index.retired)

    def class_names(self) -> set[str]:
        """Every name that some session has for one of its classes."""
        files = {name for index in self.indexes.values() for name in index.class_files}
        lists = [*map(self._class_file, files), *(index.classes for index in self.indexes.values())]
        return {name for entries in lists for entry in entries for name in (entry.name, *entry.former)}

    def set_classes(self, number: int, classes: Classes) -> None:
        index = self.indexes[number]
        self.indexes[number] = with_classes(self.workspace, index, classes, self.classes(index))
        self.update_session(number, class_count=len(classes))

    def update_index(self, number: int, **fields: object) -> None:
        self.indexes[number] = self.indexes[number].model_copy(update=fields)

    def update_session(self, number: int, **fields: object) -> None:
        self.sessions[number] = self.sessions[number].model_copy(update=fields)

    def drop_names(self, names: Collection[str]) -> None:
        """Take the names of classes that no session has any more out of the log and the stored reports."""
        if not names:
            return
        choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        pattern = re.compile(f"(^|{_BETWEEN_NAMES})(?:{choices})(?=$|{_BETWEEN_NAMES})")
        for session in self.sessions:
            if naming := _NAMING.fullmatch(session.summary):
                self.update_session(session.number, summary=naming[1] + pattern.sub(rf"\g<1>{ERASED}", naming[2]))
            if session.number in self.indexes and session.report:
                self.update_session(session.number, report=self._report_without(session.report, names))

    def rewritten(self) -> Workspace:
        """The workspace of these sessions, whose files hold nothing that none of them uses."""
        self._drop_unused_inputs()
        self._drop_unused_classifier_rows()
        self._drop_unused_pool_rows()
        seen: set[str] = set()
        sessions = [self._with_files(session, seen) for session in self.sessions]
        return Workspace(Manifest(setups=self.workspace.manifest.setups, sessions=sessions), self.workspace.files)

    def _upgraded(self, number: int, index: Index) -> Index:
        """With format 2's held-out inputs and negatives as blocks like any other."""
        if not index.calibrated_on:
            return index
        found = read_format_2_inputs(self.workspace, self.sessions[number], index, self.classes(index), self.block)
        held_out, negatives = (put_inputs(self.workspace, inputs, Examples(), Inputs()) for inputs in found)
        return index.model_copy(update={"held_out": held_out, "negatives": negatives, "calibrated_on": None})

    def _report_without(self, name: str, class_names: Collection[str]) -> str:
        report = self.workspace.read_json(name)
        added = report.get("classes", [])
        kept = [
            one | {"nearest": [other for other in one["nearest"] if other not in class_names]}
            for one in added
            if one["name"] not in class_names
        ]
        return name if kept == added else self.workspace.files.put_json("report", report | {"classes": kept}).name

    def _drop_unused_inputs(self) -> None:
        whole: set[str] = set()
        used: dict[str, np.ndarray] = {}  # a mask for each block that a session has corrected
        for inputs in self.collections():
            whole.update(name for position, name in enumerate(inputs.blocks) if position not in inputs.moved)
            for position in inputs.moved:
                name = inputs.blocks[position]
                used[name] = (self.class_ids(inputs, position) != GONE) | used.get(name, False)
        rows = {name: np.flatnonzero(mask) for name, mask in used.items() if name not in whole and not mask.all()}
        if not rows:
            return
        renamed = {name: self._put_only(name, kept) for name, kept in rows.items()}
        for number, index in self.indexes.items():
            changed = {role: self._with_only(inputs, rows, renamed) for role, inputs in index.collections().items()}
            self.update_index(number, **changed)
            if index.pool and index.pool.head in renamed:
                self.update_index(number, pool=index.pool.model_copy(update={"head": renamed[index.pool.head]}))

    def _put_only(self, name: str, rows: np.ndarray) -> str:
        """The name of a block's file with only these rows. It is "" where no file is needed."""
        if name in self._by_pool:  # format 1 kept the appended head's examples in the head's own file
            arrays = read_arrays(self.workspace, name)
            return put_arrays(self.workspace, "head", arrays | {key: arrays[key][rows] for key in ("shots", "owners")})
        return put_block(self.workspace, self.block(name).only(rows)) if len(rows) else ""

    def _with_only(self, inputs: Inputs, rows: dict[str, np.ndarray], renamed: dict[str, str]) -> Inputs:
        if rows.keys().isdisjoint(inputs.blocks):
            return inputs
        kept = [position for position, name in enumerate(inputs.blocks) if name not in rows or len(rows[name])]
        blocks: list[str] = []
        moved = {}
        for position in kept:
            name = inputs.blocks[position]
            if name in rows:
                moved[len(blocks)] = put_class_ids(self.workspace, self.class_ids(inputs, position)[rows[name]])
            elif position in inputs.moved:
                moved[len(blocks)] = inputs.moved[position]
            blocks.append(renamed.get(name, name))
        drifts = [(int(np.searchsorted(kept, count)), name) for count, name in inputs.drifts]
        drifts = [(count, name) for count, name in drifts if count]
        return inputs.model_copy(update={"blocks": blocks, "moved": moved, "drifts": drifts})

    def _drop_unused_classifier_rows(self) -> None:
        """Later sessions share the files of a classifier that is dropped, and a row can be a single example."""
        suspects = {stored.name for one in self.sessions if one.number not in self.indexes for stored in one.files}
        for number, index in self._stored.items():
            if self.indexes[number].refit:
                suspects.update(name for runs in index.classifier.values() for name, _, _ in runs)
        used: dict[str, dict[str, set[tuple[int, int]]]] = defaultdict(lambda: defaultdict(set))
        for index in self.indexes.values():
            for key, runs in index.classifier.items():
                for name, start, stop in runs:
                    if name in suspects:
                        used[name][key].add((start, stop))
        moves: dict[tuple[str, tuple[str, int, int]], tuple[str, int, int]] = {}
        for name, ranges in used.items():
            moves |= self._put_ranges(name, ranges)
        for number, index in self.indexes.items():
            places: dict[str, Rows] = {
                key: [moves.get((key, run), run) for run in runs] for key, runs in index.classifier.items()
            }
            self.update_index(number, classifier=places)

    def _put_ranges(
        self, name: str, ranges: dict[str, set[tuple[int, int]]]
    ) -> dict[tuple[str, tuple[str, int, int]], tuple[str, int, int]]:
        """Store a classifier's file with only these ranges of each array. Gives the new run for each key and run."""
        arrays = read_arrays(self.workspace, name)
        kept = {}
        starts = {}
        for key, its_ranges in ranges.items():
            if (0, 0) in its_ranges:
                kept[key] = arrays[key]
                starts[key] = {start: start for start, _ in its_ranges}
                continue
            rows = np.unique(np.concatenate([np.arange(start, stop) for start, stop in its_ranges]))
            kept[key] = arrays[key][rows]
            starts[key] = {start: int(np.searchsorted(rows, start)) for start, _ in its_ranges}
        if sum(array.nbytes for array in kept.values()) == sum(array.nbytes for array in arrays.values()):
            return {}
        smaller = put_arrays(self.workspace, "classifier", kept)
        return {
            (key, (name, start, stop)): (smaller, starts[key][start], starts[key][start] + stop - start)
            for key, its_ranges in ranges.items()
            for start, stop in its_ranges
        }

    def _drop_unused_pool_rows(self) -> None:
        """A pool keeps a place for each of its classes. Those that no session counts are emptied."""
        used: dict[str, set[int]] = defaultdict(set)
        for index in self.indexes.values():
            if index.pool:
                used[index.pool.head] |= {row for row, (one, _) in enumerate(self.pooled(index)) if one != GONE}

        @cache
        def emptied(head: str, hashes: str, setup: int) -> dict[str, str]:
            old = self.hashes(hashes)
            new = {one: digests if row in used[head] else [] for row, (one, digests) in enumerate(old.items())}
            spec = self.workspace.manifest.setups[setup].spec
            if new != old and spec.kind.from_examples:  # a model's own rows hold nothing of an example
                rows = np.array([row if row in used[head] else -1 for row in range(len(old))])
                state = spec.kind.from_state(read_arrays(self.workspace, head)).regrouped(rows, len(rows)).state()
                head = put_arrays(self.workspace, "pool", state)
            return {"head": head, "hashes": put_hashes(self.workspace, new)}  # format 1's file has names in it too

        for number, index in self.indexes.items():
            if not index.pool or self._is_untouched_format_1(number):
                continue
            files = emptied(index.pool.head, index.pool.hashes, self.sessions[number].setup)
            self.update_index(number, pool=index.pool.model_copy(update=files) if used[index.pool.head] else None)

    def _is_untouched_format_1(self, number: int) -> bool:
        return not isinstance(self.sessions[number].state, str) and self.indexes[number] == self._stored[number]

    def _with_files(self, session: Session, seen: set[str]) -> Session:
        """With its state, and the files that it needs beyond `seen`, which they then join."""
        if session.number not in self.indexes:
            return session.model_copy(update={"state": None, "report": None, "files": []})
        index = self.indexes[session.number]
        state = session.state if index == self._stored[session.number] else index.put(self.workspace)
        names = [stored.name for stored in self.workspace.manifest.setups[session.setup].files]
        names += [*index.names(), *(name for name in (state, session.report) if isinstance(name, str))]
        needed = [name for name in dict.fromkeys(names) if name not in seen]
        seen.update(needed)
        return session.model_copy(update={"state": state, "files": [self.workspace.stored(name) for name in needed]})
