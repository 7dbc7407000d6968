"""What methods and draws share, so that each photo passes through the frozen layers once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warpedit.backbones.backbone import Backbone
from warpedit.rotation.views import Layer
from warpedit.sessions.encoder import Encoder, Memo
from warpedit.sessions.processes import Processes
from warpedit.sessions.samples import ItemSamples, Samples


class Caches:
    def __init__(self, backbone: Backbone, processes: Processes) -> None:
        self.backbone, self.processes = backbone, processes
        self._prefixes: dict[tuple[tuple[str, ...], bool], tuple[Encoder, Memo]] = {}

    def prefix(self, layers: Sequence[Layer], bf16: bool) -> tuple[Encoder, Memo]:
        key = (tuple(layer.name for layer in layers), bf16)
        if key not in self._prefixes:
            weights = [layer.weight for layer in layers]
            encoder = Encoder(self.backbone, weights, self.backbone.probe(1), self.processes, bf16)
            self._prefixes[key] = encoder, Memo()
        return self._prefixes[key]


class FrozenEncoder(Encoder):
    """Features of the base model, remembered. It must be called only while the weights are the base model's."""

    def __init__(self, caches: Caches, layers: Sequence[Layer]) -> None:
        backbone = caches.backbone
        super().__init__(backbone, [layer.weight for layer in layers], backbone.probe(1), caches.processes, bf16=False)
        self._memo = caches.prefix(layers, bf16=False)[1] if layers else None
        self._known: dict[str, Tensor] = {}

    def features(self, samples: Samples, views: int, memo: Memo | None, task: str) -> Tensor:
        assert isinstance(samples, ItemSamples)
        keys = [samples.key(index) for index in range(len(samples.labels))]
        if missing := [index for index, key in enumerate(keys) if len(self._known.get(key, ())) < views]:
            computed = super().features(samples.subset(missing), views, self._memo, task)
            self._known.update(zip((keys[index] for index in missing), computed, strict=True))
        return torch.stack([self._known[key][:views] for key in keys])
