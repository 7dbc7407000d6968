"""Writes the folders that the speed and growth benchmarks hand to the command line.

python -m recipes.measure.cost.photo_folders DATA SPLIT FIRST_CLASS LAST_CLASS PHOTOS OUT

PHOTOS is a number for each class, or a multiple of what it has, such as 10x. Photos past those that a class
has are distinct crops of them.
"""

import sys
from pathlib import Path

from warpedit.benchmark.layouts import Corpus, read_corpus
from warpedit.benchmark.recipe import DataSet


def catalogue_data(data: Path) -> Corpus:
    return read_corpus(DataSet(folder="grocery"), data)


def write(corpus: Corpus, split: str, classes: range, amount: str, out: Path) -> None:
    for name in (corpus.names[index] for index in classes):
        photos = [photo for photo in getattr(corpus, split) if photo.label == name]
        count = int(amount[:-1]) * len(photos) if amount.endswith("x") else int(amount)
        images = [photo.open() for photo in photos[:count]]
        (out / name).mkdir(parents=True)
        for index in range(count):
            inset, which = divmod(index, len(images))
            image = images[which]
            image.crop((inset, inset, *image.size)).save(out / name / f"{index}.jpg", quality=95)


if __name__ == "__main__":
    folder, which_split, first, last, photos, target = sys.argv[1:]
    write(catalogue_data(Path(folder)), which_split, range(int(first), int(last) + 1), photos, Path(target))
