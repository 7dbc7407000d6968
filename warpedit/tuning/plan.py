"""What is decided once for all sessions: the head, the tuned layers, the frozen prefix and the precision."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from warpedit.catalogue.classifier import HeadSpec
from warpedit.data.items import Item
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.embedding import batch_size_for, fewer_views
from warpedit.encoders.text import TextBackbone
from warpedit.errors import WarpeditError
from warpedit.lazy import Lazy
from warpedit.records import Tuning
from warpedit.rotation.basis import check_basis_memory
from warpedit.rotation.batches import Batch
from warpedit.rotation.selection import select_layers
from warpedit.rotation.views import Layer
from warpedit.runtime import has_native_bf16, too_small_for_bf16
from warpedit.tuning.features import Cache, Extractor
from warpedit.tuning.prefix import WHOLE, Prefix, Split, find_split
from warpedit.tuning.processes import Processes
from warpedit.tuning.samples import ItemSamples
from warpedit.tuning.weights import layer_in, shallow_copy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    head: HeadSpec
    tune: str
    tuning: Tuning
    layers: Sequence[str]  # the tuned modules' names
    processes: Processes
    compact: bool  # whether a session's change is cut down to the small form that a workspace stores
    batch_size: int
    split: Lazy[Split]

    @classmethod
    def make(
        cls,
        model: nn.Module,
        example: Tensor,
        head: HeadSpec,
        tune: str,
        tuning: Tuning,
        processes: Processes,
        *,
        compact: bool = True,
        layers: Sequence[str] | None = None,
    ) -> Self:
        """Refuses what cannot work. `example` is a batch of one input, and `layers` are those chosen earlier."""
        example = example.to(processes.device)
        if isinstance(model, TextBackbone) and model.static and tune != "none":
            if tune == "full" or tuning.layers != "auto":
                raise WarpeditError("Static embeddings have no layer to tune or train. Leave those options out.")
            tune = "none"
        if layers is None:
            if tuning.views is None and head.kind.spares_views:
                tuning = tuning.model_copy(update={"views": fewer_views(model)})
            if tuning.precision == "auto" and too_small_for_bf16(example):
                tuning = tuning.model_copy(update={"precision": "float32"})
            layers, tuning = _choose_layers(model, example, tune, tuning)
        split = _lazy_split(model, layers, example)
        return cls(head, tune, tuning, layers, processes, compact, batch_size_for(example[0]), split)

    def with_tuning(self, **settings: Any) -> Self:
        return replace(self, tuning=self.tuning.model_copy(update=settings))

    def deepened(self, backbone: Backbone, share: float) -> Self:
        """This plan for the last `share` of the layers of `backbone`."""
        example = backbone.probe(1).to(self.processes.device)
        selection = select_layers(shallow_copy(backbone), "auto", Batch((example,), {}, None), share=share)
        layers = [layer.name for layer in selection.layers]
        return replace(self, layers=layers, split=_lazy_split(backbone, layers, example))

    @property
    def bf16(self) -> bool:
        # A frozen backbone promises the same scores however inputs are batched, which bf16 would blur.
        automatic = self.tuning.precision == "auto" and self.tune != "none" and has_native_bf16(self.processes.device)
        return automatic or self.tuning.precision == "bf16"

    @property
    def views(self) -> int:
        """Of each photo that the head counts."""
        return self.tuning.views_for(self.head)

    def layers_in(self, model: nn.Module) -> list[Layer]:
        return [layer_in(model, name) for name in self.layers]

    def weights_in(self, model: nn.Module) -> dict[str, Tensor]:
        return {layer.name: layer.weight for layer in self.layers_in(model)}

    def reader(self, model: nn.Module, cache: Cache | None = None, *, exact: bool = False) -> Extractor:
        """Leaves `model` alone. `exact` is float32, whatever the tuning uses. Without `cache`, nothing is kept."""
        bf16 = self.bf16 and not exact
        if cache is None:
            return Extractor(Prefix(model, WHOLE), self.processes, self.batch_size, bf16)
        extractor = self._extractor(shallow_copy(model) if self.layers else model, cache, bf16)
        return replace(extractor, known=cache.features(model, bf16))

    def tuner(self, model: nn.Module, cache: Cache) -> Extractor:
        """Over a copy of `model` whose tuned weights are its own to change."""
        return self._extractor(shallow_copy(model, self.weights_in(model)), cache, self.bf16)

    def vectors(self, backbone: Backbone, items: Sequence[Item], cache: Cache) -> np.ndarray:
        """(items, width) in float32, for checked inputs. With the same cache, other tuned weights cost less."""
        samples = ItemSamples(items, [0] * len(items), backbone)
        return self.reader(backbone, cache, exact=True).features(samples, 1, "Evaluating")[:, 0].numpy()

    def _extractor(self, model: nn.Module, cache: Cache, bf16: bool) -> Extractor:
        prefix = Prefix(model, self.split())
        cached = None if prefix.split == WHOLE else cache.activations(prefix, bf16)
        return Extractor(prefix, self.processes, self.batch_size, bf16, cached)


def _lazy_split(model: nn.Module, layers: Sequence[str], example: Tensor) -> Lazy[Split]:
    def split() -> Split:
        own = shallow_copy(model)
        return find_split(own, [layer_in(own, name).weight for name in layers], example)

    return Lazy(split) if layers else Lazy.of(WHOLE)


def _choose_layers(model: nn.Module, example: Tensor, tune: str, tuning: Tuning) -> tuple[list[str], Tuning]:
    if tune == "none":
        return [], tuning
    selection = select_layers(shallow_copy(model), tuning.layers, Batch((example,), {}, None))
    for name, reason in selection.skipped.items():
        logger.info("Not tuning %s: %s", name, reason)
    if tune == "warp":
        tuning = tuning.sized_for(sum(layer.view.size for layer in selection.layers))
        if tuning.basis == "rotated":
            check_basis_memory(selection.layers, tuning.rank, tuning.output_basis)
    return [layer.name for layer in selection.layers], tuning
