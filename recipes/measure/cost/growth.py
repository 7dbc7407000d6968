"""How time and peak memory grow with the number of photos, in `init`, `add` and `predict`, and in reading a layout.

python -m recipes.measure.cost.growth --data DATA --out DIR [--only PART]

DATA is the Grocery Store data set of the `grocery` recipe. The larger sets are distinct crops of its photos.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from recipes.measure.cost.commands import measured, warpedit

_PARTS = ("learning", "predict", "layout")


def run(data: Path, model: list[str], parts: Sequence[str], scratch: Path) -> dict[str, dict[str, float]]:
    @cache
    def folders(first: int, last: int, amount: str) -> Path:
        measured(Path(__file__).with_name("photo_folders.py"), data, "train", first, last, amount, scratch / amount)
        return scratch / amount

    results = {}
    if "learning" in parts:
        for amount in ("1x", "10x"):
            base = folders(0, 40, amount)
            results[f"init {amount}"] = warpedit("init", scratch / f"work-{amount}", *model, "--base", base)
        for shots in ("10", "100"):
            work = shutil.copytree(scratch / "work-1x", scratch / f"work-{shots}")
            results[f"add {shots} shots"] = warpedit("add", work, folders(41, 45, shots))
    if "predict" in parts:
        warpedit("init", scratch / "own", *model)
        for amount in ("1x", "10x"):
            results[f"predict {amount}"] = warpedit("predict", scratch / "own", folders(0, 40, amount), "--csv")
    if "layout" in parts:
        from recipes.measure.cost.layout import (
            measure,  # last, since it runs in this process, whose memory every child starts from
        )

        results |= {f"layout of a {form}": figures for form, figures in measure().items()}
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--image-size", default="224")
    parser.add_argument("--only", action="append", choices=_PARTS, help="repeatable")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="warpedit-") as folder:
        model_options = ["--model", options.model, "--image-size", options.image_size]
        found = run(options.data, model_options, options.only or _PARTS, Path(folder))
    (options.out / "results.json").write_text(json.dumps(found, indent=1))
    print(json.dumps(found, indent=1))
