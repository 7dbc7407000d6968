"""What is rejected when three classes are each taught from one burst of a camera, at the 5% level.

python -m recipes.measure.unknown.bursts --data DATA

A burst is made from one grocery photo: five frames that a hand shakes by 1% of the width, with sensor noise. The
same photo is then shown tilted, dimmer, nearer, and all three at once. Unrelated photos are from flickr1k.
"""

import argparse
import copy
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from recipes.measure.choosing import over_draws
from recipes.measure.features import read_split
from warpedit import Editor

FRAMES = 5
UNRELATED = 100


def burst(photo: Image.Image, seed: int) -> list[Image.Image]:
    dice = np.random.default_rng(seed)
    frames = []
    for _ in range(FRAMES):
        pixels = np.asarray(_framed(photo, 0.96, dice.uniform(-0.01, 0.01, 2))).astype(float)
        frames.append(Image.fromarray((pixels + dice.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)))
    return frames


def moved(photo: Image.Image) -> list[Image.Image]:
    """The same thing a moment later: tilted each way, dimmer, nearer, and all three."""
    tilted = [_framed(photo.rotate(degrees, Image.Resampling.BICUBIC), 0.85) for degrees in (-12, 12)]
    dimmer = [ImageEnhance.Brightness(one).enhance(0.6) for one in (photo, _framed(tilted[0], 0.85))]
    return [*tilted, _framed(photo, 0.7), *dimmer]


def _framed(photo: Image.Image, share: float, shift: np.ndarray | float = 0.0) -> Image.Image:
    """The middle `share` of each side, moved by `shift` of it, at the photo's size."""
    corner = ((1 - share) / 2 + shift) * np.array(photo.size)
    return photo.resize(photo.size, box=(*corner, *(corner + share * np.array(photo.size))))


def measure(data: Path, model: str, draws: int) -> list[list[float]]:
    """For each draw, the % that are unknown of the moved photos and of the unrelated ones."""
    groceries = read_split(data, "grocery", "train")
    empty = Editor.create(model, empty=True, device="cpu")
    unrelated = empty.embed(read_split(data, "flickr1k", "test").items[:UNRELATED])
    rows = []
    for draw in range(draws):
        names = random.Random(draw).sample(groceries.names, 3)
        things = {name: groceries.items[groceries.shots(name, draw, 1)[0]].open() for name in names}
        editor = copy.copy(empty)
        editor.add({name: burst(photo, draw) for name, photo in things.items()})
        editor.calibrate(reject_rate=0.05)
        later = editor.embed([one for photo in things.values() for one in moved(photo)])
        answers = (editor.catalogue().predict(some) for some in (later, unrelated))
        rows.append([100 * float(np.mean([one["label"] is None for one in some])) for some in answers])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--draws", type=int, default=5)
    options = parser.parse_args()
    print("| Moved | Unrelated |\n|---|---|\n|", over_draws(measure(options.data, options.model, options.draws)), "|")
