"""How the time and peak memory of `init` and `add` grow with the number of photos.

python recipes/growth.py --data DATA --out DIR

DATA is the Grocery Store data set of the `grocery` recipe. The larger sets are distinct crops of its photos.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from commands import measured, warpedit


def run(data: Path, model: list[str], scratch: Path) -> dict[str, dict[str, float]]:
    def folders(first: int, last: int, amount: str) -> Path:
        measured(Path(__file__).with_name("photo_folders.py"), data, "train", first, last, amount, scratch / amount)
        return scratch / amount

    results = {}
    for amount in ("1x", "10x"):
        results[f"init {amount}"] = warpedit(
            "init", scratch / f"work-{amount}", *model, "--base", folders(0, 40, amount)
        )
    for shots in ("10", "100"):
        work = shutil.copytree(scratch / "work-1x", scratch / f"work-{shots}")
        results[f"add {shots} shots"] = warpedit("add", work, folders(41, 45, shots))
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--image-size", default="224")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="warpedit-") as folder:
        found = run(options.data, ["--model", options.model, "--image-size", options.image_size], Path(folder))
    (options.out / "results.json").write_text(json.dumps(found, indent=1))
    print(json.dumps(found, indent=1))
