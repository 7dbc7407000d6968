"""How well `calibrate` holds on other photos, and what it rejects.

python recipes/calibration.py --data DATA --work runs/grocery/workspace

DATA holds grocery/ and flickr1k/. The workspace is taken back to --session, in memory, so that later products
are unseen. The even test rows of the others calibrate it, and the odd rows measure it.
"""

import argparse
import json
from pathlib import Path

import torch
from warpedit.sessions.metrics import calibration_error

from warpedit import Editor
from warpedit.data.items import Item, Items
from warpedit.data.sources import read_items


def measure(data: Path, work: Path, session: int) -> dict[str, float]:
    editor = Editor.load(work)
    editor.rollback(session)
    names, test = {one["name"] for one in editor.classes()}, read_items(data / "grocery" / "test.parquet").items
    known, unseen = ([photo for photo in test if (photo.label in names) == wanted] for wanted in (True, False))
    editor.calibrate(Items(known[::2]), reject_rate=0.05)
    answers = editor.predict(Items(known[1::2]))
    right = [answer["top"][0]["label"] == photo.label for answer, photo in zip(answers, known[1::2], strict=True)]

    def rejected(photos: list[Item]) -> int:
        return sum(answer["label"] is None for answer in editor.predict(Items(photos))) if photos else 0

    scenes = read_items(data / "flickr1k" / "test.parquet").items
    return {
        "calibration_error": calibration_error(torch.tensor([one["score"] for one in answers]), torch.tensor(right)),
        "known": len(answers),
        "known_rejected": sum(answer["label"] is None for answer in answers),
        "unseen_products": len(unseen),
        "unseen_products_rejected": rejected(unseen),
        "flickr1k": len(scenes),
        "flickr1k_rejected": rejected(scenes),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--session", type=int, default=6)
    options = parser.parse_args()
    print(json.dumps(measure(options.data, options.work, options.session), indent=1))
