"""What the editor needs from a model, whichever library built it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Protocol, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.runtime import device_of

_INPUTS: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("tapped_inputs", default=None)


class NameReader(Protocol):
    """Turns class names into directions among a model's features. `packed` gives its stored form."""

    packed: Callable[[], bytes]

    def __call__(self, names: Sequence[str]) -> Tensor: ...


class Backbone(nn.Module, ABC):
    """Maps a batch of photos or sentences to the input of the model's final linear layer.

    A model with several such layers, like distilled DeiT, averages their logits. Its features are their
    inputs side by side, which makes the whole head one linear map again.
    """

    library: ClassVar[str]
    kind: ClassVar[str] = "image"  # of its inputs: "image" or "text"
    unfit_head: str | None = None  # what the model's own head is for, if not for choosing one class
    text_tower: NameReader | None = None  # it is no part of the model, or of an export

    def __init__(self, model: nn.Module, classifiers: list[str], labels: list[str] | None) -> None:
        super().__init__()
        self.model: Any = model
        self.classifiers = classifiers
        self.labels = labels  # None if the checkpoint has no trained head
        for name in classifiers:
            tap(model.get_submodule(name))
        self.eval().requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        """A batch to (batch, width). It changes no module, so any number of threads may run it at once."""
        with listening() as seen:
            self.logits(inputs)
        return torch.cat([self._pooled(seen[layer], inputs) for layer in self.classifier_layers()], dim=1)

    def _pooled(self, seen: Tensor, inputs: Tensor) -> Tensor:
        """A last layer's input as (batch, width)."""
        return seen.flatten(1)

    def logits(self, inputs: Tensor) -> Tensor:
        """What the model itself answers."""
        outputs = self.model(inputs)
        return getattr(outputs, "logits", outputs)

    def stock_head(self) -> tuple[Tensor, Tensor]:
        """The model's own head over the features: weight (classes, width) and bias (classes,)."""
        if self.unfit_head:
            raise WarpeditError(
                f"This checkpoint is {self.unfit_head}, and warpedit gives each input one class, so its own classes "
                "cannot be kept. Give `base` to build a new head on its features."
            )
        layers = self.classifier_layers()
        weight = torch.cat([layer.weight.detach().flatten(1) for layer in layers], dim=1) / len(layers)
        biases = [weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach() for layer in layers]
        return weight, torch.stack(biases).mean(0)

    def head_parameters(self, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
        """The state-dict entries that make the model compute `features @ weight.T + bias`."""
        layers = self.classifier_layers()
        if any(layer.bias is None for layer in layers) and bias.any():
            weight = weight + torch.outer(bias, self._constant_direction())
        parts = (weight * len(layers)).split([layer.weight.shape[1] for layer in layers], dim=1)
        entries = {}
        for name, layer, part in zip(self.classifiers, layers, parts, strict=True):
            entries[f"{name}.weight"] = part.reshape(len(part), *layer.weight.shape[1:]).contiguous()
            if layer.bias is not None:
                entries[f"{name}.bias"] = bias.clone()
        return entries

    @torch.no_grad()
    def _constant_direction(self) -> Tensor:
        """A vector whose product with any features is 1, through which a layer without a bias can have one.

        Features from a LayerNorm have one: they are γ·n + β, where n sums to zero.
        """
        features = self(self.probe(3).to(device_of(self))).cpu()
        norms = [module for module in self.modules() if isinstance(module, nn.LayerNorm) and module.bias is not None]
        for norm in norms[-1:]:
            direction = (1 / norm.weight / (norm.bias / norm.weight).sum()).cpu()
            if direction.shape == features.shape[1:] and (features @ direction - 1).abs().max() < 1e-3:
                return direction
        raise WarpeditError(
            f"The last layer of {type(self.model).__name__} has no bias, and the added classes need one. "
            'Export with `format="onnx"`.'
        )

    def plain_state(self) -> dict[str, Tensor]:
        """The weights as safetensors accepts them."""
        return {key: value.cpu().contiguous() for key, value in self.model.state_dict().items()}

    def collate(self, prepared: Sequence[Tensor]) -> Tensor:
        """Outputs of `prepare` as one batch for `forward`."""
        return torch.stack(list(prepared))

    def probe(self, count: int = 2) -> Tensor:
        """A fixed batch of blotchy pictures, for checks that need pixels but no photos."""
        return torch.stack([self.prepare(picture) for picture in probe_pictures(count)])

    def classifier_layers(self) -> list[Any]:
        return [self.model.get_submodule(name) for name in self.classifiers]

    @property
    def stock_library(self) -> str:
        """The library that loads what `write_stock` writes."""
        return self.library

    @property
    def task(self) -> str:
        """The Hub's name for what the model does."""
        return f"{self.kind}-classification"

    def usage(self, source: str, revision: str | None = None) -> str:
        """Python that loads the stock export at `source`, a folder or a Hub id, and classifies one input."""
        example = '"photo.jpg"' if self.kind == "image" else '"A sentence.", truncation=True'
        return (
            "from transformers import pipeline\n\n"
            f'classify = pipeline("{self.task}", {source_arguments(source, revision)})\n'
            f"print(classify({example}))"
        )

    def preprocessing_in_words(self) -> str:
        settings = self.preprocessing()
        crop = "none" if settings["crop_mode"] == "squash" else f"{settings['crop_pct']:.3g}"
        return in_words(self.image_size, crop, settings["interpolation"], settings["mean"], settings["std"])

    @property
    @abstractmethod
    def image_size(self) -> int:
        """The longer side of the model's input, in pixels."""

    @abstractmethod
    def prepare(self, item: Any, /) -> Tensor:
        """The library's own preprocessing: an RGB image to (3, height, width), or a string to token ids."""

    @abstractmethod
    def preprocessing(self) -> dict[str, Any]:
        """The settings of `prepare`, as JSON."""

    @abstractmethod
    def pack(self) -> tuple[dict[str, Any], bytes]:
        """A JSON description and a safetensors file, from which the library's `unpack` rebuilds this."""

    @abstractmethod
    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        """Write the model with this head, as its library saves one. `notes` go under the key "warpedit"."""


def source_arguments(source: str, revision: str | None) -> str:
    """`source` and `revision` as the arguments of a call in Python."""
    return json.dumps(source) + (f", revision={json.dumps(revision)}" if revision else "")


def in_words(side: int, crop: str, interpolation: str, mean: Any, std: Any) -> str:
    means, stds = (",".join(f"{value:.4g}" for value in np.ravel(values)) for values in (mean, std))
    return f"{side} px, crop {crop}, {interpolation}, mean {means}, std {stds}"


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def probe_pictures(count: int) -> list[Image.Image]:
    blotches = np.random.default_rng(0).integers(0, 256, (count, 9, 12, 3), dtype=np.uint8)
    return [Image.fromarray(one).resize((320, 240), Image.Resampling.BICUBIC) for one in blotches]


def last_linear(root: nn.Module, part: nn.Module) -> str | None:
    """The name in `root` of the last linear layer within `part`."""
    layers = [module for module in part.modules() if isinstance(module, (nn.Linear, nn.Conv2d))]
    return next((name for name, module in root.named_modules() if layers and module is layers[-1]), None)


class _Tapped(nn.Module):
    """Reports its input to the thread that listens, where a hook would have to change the model while it runs."""

    def forward(self, inputs: Tensor) -> Tensor:
        if (seen := _INPUTS.get()) is not None:
            seen[self] = inputs
        return super().forward(inputs)

    def __reduce_ex__(self, protocol: Any) -> Any:  # pickle cannot find a class that was made at run time
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@cache
def _tapped(kind: type) -> type:
    return type(kind.__name__, (_Tapped, kind), {})


def _blank(kind: type) -> Any:
    return object.__new__(_tapped(kind))


def tap(layer: nn.Module) -> None:
    """Make `layer` report to `listening`. Its name, its tensors and its output stay as they are."""
    if not isinstance(layer, _Tapped):
        layer.__class__ = _tapped(cast(type, type(layer)))


@contextmanager
def listening() -> Iterator[dict[nn.Module, Tensor]]:
    """The input of each tapped layer that this thread runs."""
    seen: dict[nn.Module, Tensor] = {}
    token = _INPUTS.set(seen)
    try:
        yield seen
    finally:
        _INPUTS.reset(token)
