"""How the time to lay out a table and a zip grows with their number of photos.

python -m recipes.measure.cost.layout

Laying out finds each photo and its class and decodes nothing, so the photos here are all one tiny picture.
"""

import argparse
import io
import json
import tempfile
import time
import zipfile
from pathlib import Path

from PIL import Image

from warpedit.data.sources import read_items

_CLASSES = 100


def measure(count: int = 100_000) -> dict[str, dict[str, float]]:
    """CPU seconds for a tenth of `count` photos and for all of them. A `ratio` near 10 is linear."""
    sizes = (count // 10, count)
    with tempfile.TemporaryDirectory(prefix="warpedit-") as scratch:
        few, many = (_forms(Path(scratch) / str(size), size) for size in sizes)
        results = {}
        for form in few:
            rounds = [(_seconds(few[form], sizes[0]), _seconds(many[form], count)) for _ in range(2)]
            tenth, whole = map(min, zip(*rounds, strict=True))
            results[form] = {"photos": count, "seconds": whole, "seconds_for_a_tenth": tenth, "ratio": whole / tenth}
    return results


def _forms(root: Path, count: int) -> dict[str, Path]:
    picture = io.BytesIO()
    Image.new("RGB", (1, 1)).save(picture, "PNG")
    rows = [(f"{index}.png", f"class {index % _CLASSES}") for index in range(count)]
    (root / "table" / "images").mkdir(parents=True)
    (root / "table" / "labels.csv").write_text("file_name,label\n" + "".join(f"{a},{b}\n" for a, b in rows))
    with zipfile.ZipFile(root / "photos.zip", "w") as archive:
        for name, label in rows:
            (root / "table" / "images" / name).write_bytes(picture.getvalue())
            archive.writestr(f"photos/{label}/{name}", picture.getvalue())
    return {"table": root / "table", "zip": root / "photos.zip"}


def _seconds(data: Path, count: int) -> float:
    start = time.process_time()
    found = len(read_items(data))
    if found != count:
        raise RuntimeError(f"{data} gave {found} photos of {count}.")
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=100_000)
    print(json.dumps(measure(parser.parse_args().photos), indent=1))
