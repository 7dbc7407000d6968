"""From a photo to normalised pixels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor


class Pixels:
    """`steps`, then the numbers of torchvision's ToTensor and Normalize, without their copies and checks."""

    def __init__(self, steps: Sequence[Callable[..., Image.Image]], mean: Sequence[float], std: Sequence[float]):
        self.steps = list(steps)
        self.mean, self.std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (mean, std))

    def __call__(self, image: Image.Image) -> Tensor:
        for step in self.steps:
            image = step(image)
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels /= 255
        pixels -= self.mean
        pixels /= self.std
        return torch.from_numpy(pixels)
