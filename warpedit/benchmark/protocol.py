"""Which photos each session gets. Test photos play no part in any choice."""

import random
from collections import Counter, defaultdict
from pathlib import Path

from warpedit.benchmark.layouts import Corpus, list_entry
from warpedit.benchmark.recipe import Method, Recipe
from warpedit.data.items import Item
from warpedit.errors import WarpeditError, listing, suggest
from warpedit.tuning.features import chunks


class Schedule:
    def __init__(self, recipe: Recipe, corpus: Corpus, splits: Path | None) -> None:
        self.protocol = protocol = recipe.protocol
        self.base_names = corpus.names[: protocol.base_classes]
        self.new_names = protocol.new_classes or corpus.names[protocol.base_classes :]
        for name in self.new_names:
            if name not in corpus.names[protocol.base_classes :] or self.new_names.count(name) > 1:
                raise WarpeditError(f"{name!r} is not a new class of this data.{suggest(name, corpus.names)}")
        if not self.new_names:
            raise WarpeditError(
                f"The data has {len(corpus.names)} classes, and the recipe needs more than {protocol.base_classes}."
            )
        self._pool: dict[str | None, list[Item]] = defaultdict(list)
        for photo in corpus.train:
            self._pool[photo.label].append(photo)
        self.draws = protocol.draws
        if splits is not None:
            self._pool = self._listed(corpus, splits)
            self.draws = 1
        self.base = [photo for name in self.base_names for photo in self._pool[name][: recipe.data.base_per_class]]
        wanted = {*self.base_names, *self.new_names}
        self.test = [photo for photo in corpus.test if photo.label in wanted]

    def sessions(self, method: Method, draw: int) -> list[list[Item]]:
        """A draw's shots depend on the seed and the class alone, so methods are paired.

        A class with fewer photos than `shots` gives them all.
        """
        shots = {}
        for name in self.new_names:
            photos = self._pool[name]
            shuffled = random.Random(f"{self.protocol.seed}/{draw}/{name}").sample(photos, len(photos))
            shots[name] = shuffled[: method.shots or self.protocol.shots]
        groups = chunks(self.new_names, method.ways or self.protocol.ways)
        return [[photo for name in group for photo in shots[name]] for group in groups]

    def _listed(self, corpus: Corpus, folder: Path) -> dict[str | None, list[Item]]:
        """The photos that session_1.txt (the base), session_2.txt, ... name, checked against the data."""
        known = corpus.by_list_entry()
        pool = defaultdict(list)
        for number, names in enumerate([self.base_names, *chunks(self.new_names, self.protocol.ways)], start=1):
            path = folder / f"session_{number}.txt"
            if not path.is_file():
                raise WarpeditError(f"{path} is missing. --splits needs one list for each session.")
            lines = [line for line in path.read_text("utf-8-sig", errors="replace").splitlines() if line.strip()]
            if unknown := [line for line in lines if list_entry(line) not in known]:
                raise WarpeditError(f"{path} names photos that the training data lacks:{listing(unknown, most=5)}")
            photos = [known[entry] for entry in dict.fromkeys(map(list_entry, lines))]
            counts = Counter(photo.label for photo in photos)
            if set(counts) != set(names) or (number > 1 and set(counts.values()) != {self.protocol.shots}):
                raise WarpeditError(
                    f"{path} does not fit this data. It should give {self.protocol.shots if number > 1 else 'the'} "
                    f"photos of each of {names[0]!r} to {names[-1]!r}, and gives:{listing(counts.items(), most=8)}"
                )
            for photo in photos:
                pool[photo.label].append(photo)
        return pool
