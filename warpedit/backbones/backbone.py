"""What the editor needs from a model, whichever library built it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from warpedit.backbones.taps import listening, tap


class Backbone(nn.Module, ABC):
    """Maps pixels to the input of the model's final linear layer.

    A model with several such layers, like distilled DeiT, averages their logits. Its features are their
    inputs side by side, which makes the whole head one linear map again.
    """

    library: ClassVar[str]
    kind: ClassVar[str] = "image"  # of its inputs: "image" or "text"

    def __init__(self, model: nn.Module, classifiers: list[str], labels: list[str] | None) -> None:
        super().__init__()
        self.model: Any = model
        self.classifiers = classifiers
        self.labels = labels  # None if the checkpoint has no trained head
        for layer in self._classifier_layers():
            tap(layer)
        self.eval().requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        """A batch to (batch, width). It changes no module, so any number of threads may run it at once."""
        with listening() as seen:
            self.logits(inputs)
        return torch.cat([seen[layer].flatten(1) for layer in self._classifier_layers()], dim=1)

    def logits(self, pixels: Tensor) -> Tensor:
        """What the model itself answers."""
        outputs = self.model(pixels)
        return getattr(outputs, "logits", outputs)

    def stock_head(self) -> tuple[Tensor, Tensor]:
        """The model's own head over the features: weight (classes, width) and bias (classes,)."""
        layers = self._classifier_layers()
        weight = torch.cat([layer.weight.detach().flatten(1) for layer in layers], dim=1) / len(layers)
        return weight, torch.stack([layer.bias.detach() for layer in layers]).mean(0)

    def head_parameters(self, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
        """The state-dict entries that make the model compute `features @ weight.T + bias`."""
        layers = self._classifier_layers()
        parts = (weight * len(layers)).split([layer.weight.shape[1] for layer in layers], dim=1)
        entries = {}
        for name, layer, part in zip(self.classifiers, layers, parts, strict=True):
            entries[f"{name}.weight"] = part.reshape(len(part), *layer.weight.shape[1:]).contiguous()
            entries[f"{name}.bias"] = bias.clone()
        return entries

    def plain_state(self) -> dict[str, Tensor]:
        """The weights as safetensors accepts them."""
        return {key: value.cpu().contiguous() for key, value in self.model.state_dict().items()}

    def collate(self, prepared: Sequence[Tensor]) -> Tensor:
        """Outputs of `prepare` as one batch for `forward`."""
        return torch.stack(list(prepared))

    def probe(self, count: int = 2) -> Tensor:
        """A fixed batch of blotchy pictures, for checks that need pixels but no photos."""
        return torch.stack([self.prepare(picture) for picture in probe_pictures(count)])

    def _classifier_layers(self) -> list[Any]:
        return [self.model.get_submodule(name) for name in self.classifiers]

    @property
    @abstractmethod
    def image_size(self) -> int:
        """The longer side of the model's input, in pixels."""

    @abstractmethod
    def prepare(self, image: Image.Image) -> Tensor:
        """The library's own preprocessing: an RGB image to (3, height, width)."""

    @abstractmethod
    def preprocessing(self) -> dict[str, Any]:
        """The settings of `prepare`, as JSON."""

    @abstractmethod
    def pack(self) -> tuple[dict[str, Any], bytes]:
        """A JSON description and a safetensors file, from which the library's `unpack` rebuilds this."""

    @abstractmethod
    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        """Write the model with this head, as its library saves one. `notes` go under the key "warpedit"."""


def probe_pictures(count: int) -> list[Image.Image]:
    blotches = np.random.default_rng(0).integers(0, 256, (count, 9, 12, 3), dtype=np.uint8)
    return [Image.fromarray(one).resize((320, 240), Image.Resampling.BICUBIC) for one in blotches]


def last_linear(root: nn.Module, part: nn.Module) -> str | None:
    """The name in `root` of the last linear layer within `part`."""
    layers = [module for module in part.modules() if isinstance(module, (nn.Linear, nn.Conv2d))]
    return next((name for name, module in root.named_modules() if layers and module is layers[-1]), None)
