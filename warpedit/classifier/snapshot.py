"""A classifier at one moment. Snapshots never change, and share the tensors that they have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.classifier import Classifier
from warpedit.classifier.examples import Examples
from warpedit.classifier.margin import MarginDetector
from warpedit.errors import WarpeditError
from warpedit.heads import Head, linear, readout_from
from warpedit.lazy import Lazy
from warpedit.records import Calibration
from warpedit.rotation.subspace import Subspace

Spaces = Mapping[str, Subspace]  # each tuned layer's bases and mask, by the layer's name


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Answering needs only `backbone`, `readout` and `detector`. The rest is read when a change asks for it."""

    backbone: Any  # a Backbone, or for a SessionTrainer any module that gives features
    catalogue: Catalogue
    examples: Examples
    head: Lazy[Head | None]  # the examples' statistics; None where there are no classes
    readout: nn.Module  # what the head built, before any temperature
    detector: nn.Module
    spaces: Lazy[Spaces]  # empty unless sessions are protected
    calibration: Calibration | None = None
    held_out: Lazy[Mapping[str, Tensor]] | None = None  # what `calibrate` kept, to be fitted again after a change

    @classmethod
    def empty(cls, backbone: nn.Module) -> Self:
        readout = linear(torch.zeros(0, 0), torch.zeros(0))
        return cls(backbone, Catalogue(), Examples(), Lazy.of(None), readout, MarginDetector(0), Lazy.of({}))

    def fitted_head(self) -> Head:
        self.require_classes()
        head = self.head()
        assert head is not None
        return head

    def require_classes(self) -> None:
        if not len(self.catalogue):
            raise WarpeditError("There are no classes yet. Add some first.")

    @cached_property
    def classifier(self) -> Classifier:
        readout = self.readout
        if self.calibration:
            readout = readout_from(readout.state_dict(), self.calibration.temperature)
        return Classifier(self.backbone, readout, self.detector)
