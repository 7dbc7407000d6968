"""Small data sets with the real layouts and shot lists."""

from functools import partial

import datasets

from tests.builders import photo

BASE, WAYS, CLASSES, TRAIN, TEST = 4, 2, 8, 6, 3
NAMES = [f"{index + 1:03}.Class_{index}" for index in range(CLASSES)]
PHOTOS = [(row, index) for index in range(TRAIN + TEST) for row in range(CLASSES)]  # classes are interleaved


def write(layout, root, other=None):
    """Returns the folder of shot lists. In the parquet layout, `other` names the photos that get other pixels."""
    lines = {"splits": partial(_parquet, other=other), "cub200": _cub200, "miniimagenet": _miniimagenet}[layout](root)
    (root / "lists").mkdir()
    for number, rows in enumerate([range(BASE), range(BASE, BASE + WAYS), range(BASE + WAYS, CLASSES)], start=1):
        listed = [lines[row, index] for row in rows for index in range(TRAIN if number == 1 else 5)]
        (root / "lists" / f"session_{number}.txt").write_text("\r\n".join(listed) + "\r\n")
    return root / "lists"


def _parquet(root, other):
    def picture(row, index):
        role = "test photos" if index >= TRAIN else "base photos" if row < BASE else "shots"
        return photo(NAMES[row - (role == other)], index + 100 * (role == other), (32, 32))

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    splits = {"train": PHOTOS[: TRAIN * CLASSES], "test": PHOTOS[TRAIN * CLASSES : -1]}  # 23 test images
    for split, keys in splits.items():
        columns = {"image": [picture(*key) for key in keys], "label": [row for row, _ in keys]}
        datasets.Dataset.from_dict(columns, features).to_parquet(root / f"{split}.parquet")
    return {key: str(number) for number, key in enumerate(splits["train"])}


def _cub200(root):
    files = {(row, index): f"{NAMES[row]}/Class_{row}_{index:04}.jpg" for row, index in PHOTOS}
    _save(root / "images", files)
    (root / "images.txt").write_text("".join(f"{n} {file}\n" for n, file in enumerate(files.values(), 1)))
    (root / "train_test_split.txt").write_text("".join(f"{n} {int(i < TRAIN)}\n" for n, (_, i) in enumerate(files, 1)))
    return {key: f"CUB_200_2011/images/{file}" for key, file in files.items()}


def _miniimagenet(root):
    wnids = [f"n{90 - row:08}" for row in range(CLASSES)]  # numbered by first appearance, not by name
    files = {(row, index): f"{wnids[row]}{index:08}.jpg" for row, index in PHOTOS}
    _save(root / "images", files)
    (root / "split").mkdir()
    for split in ("train", "test"):
        rows = [f"{file},{wnids[row]}\n" for (row, i), file in files.items() if (i < TRAIN) == (split == "train")]
        (root / "split" / f"{split}.csv").write_text("filename,label\n" + "".join(rows))
    return {(row, index): f"MINI-ImageNet/train/{wnids[row]}/{file}" for (row, index), file in files.items()}


def _save(folder, files):
    for (row, index), file in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        photo(NAMES[row], index).save(folder / file)
