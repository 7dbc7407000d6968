"""A backbone with the classifier that reads its vectors: all that a session leaves behind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from warpedit.catalogue import changes
from warpedit.catalogue.classes import ClassEntry, Classes
from warpedit.catalogue.classifier import Classifier, HeadSpec
from warpedit.catalogue.examples import Block, Examples, Pool
from warpedit.catalogue.heads import AppendedHead, Readout
from warpedit.catalogue.heads.appended import surest
from warpedit.encoders import imagenet
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.text import TextBackbone
from warpedit.errors import WarpeditError
from warpedit.lazy import Lazy

if TYPE_CHECKING:
    from warpedit.rotation.subspace import Subspace
    from warpedit.tuning.change import Change

Spaces = Mapping[str, "Subspace"]  # each tuned layer's bases and mask, by the layer's name


@dataclass(frozen=True, eq=False)
class Snapshot:
    """It never changes, and shares with other snapshots the tensors that they have in common."""

    backbone: Any  # a Backbone, or for a SessionTrainer any module that gives features
    classifier: Classifier
    spaces: Lazy[Spaces] = field(default_factory=lambda: Lazy.of({}))  # empty unless sessions are protected

    @classmethod
    def empty(cls, backbone: nn.Module, spec: HeadSpec) -> Self:
        return cls(backbone, Classifier(spec))

    @classmethod
    def of_own_classes(cls, backbone: Backbone, references: np.ndarray | None, frozen: bool) -> Self:
        """The model with its own head.

        Args:
            backbone: With trained classes.
            references: The vectors (count, width) of unlabelled inputs of those classes.
            frozen: Whether the backbone will stay as it is. Tuning would leave the made-up inputs' vectors behind.
        """
        labels = own_labels(backbone)
        weight, bias = (part.cpu().numpy() for part in backbone.stock_head())
        made_up = None
        if frozen and isinstance(backbone, TextBackbone):
            made_up = surest(backbone.read_nonsense().cpu().numpy(), weight, bias)
        entries = [
            ClassEntry(id=row, name=name, session=0, builtin=True, aliases=tuple(aliases))
            for row, (name, aliases) in enumerate(zip(labels, imagenet.aliases(labels), strict=True))
        ]
        head = AppendedHead.on(weight, bias, references, made_up)
        pool = Pool(Lazy.of(head), [[] for _ in labels], range(len(labels)))
        classifier = Classifier(HeadSpec("appended"), Classes(entries, len(entries)), Examples(pool=pool))
        return cls(backbone, changes.refitted(classifier))

    @property
    def classes(self) -> Classes:
        return self.classifier.classes

    @property
    def read_names(self) -> changes.NameReader | None:
        """What turns class names into vectors, if this head uses them with this backbone."""
        encoder = self.classifier.spec.kind.reads_names
        if encoder == "sentences" and isinstance(self.backbone, TextBackbone):
            return lambda names: self.backbone.read_names(names).cpu().numpy()
        if encoder == "tower" and isinstance(self.backbone, Backbone) and self.backbone.text_tower:
            return lambda names: self.backbone.text_tower(names).cpu().numpy()
        return None

    def with_classifier(self, classifier: Classifier) -> Self:
        return replace(self, classifier=classifier)

    def taught(self, classes: Classes, block: Block) -> Self:
        """With these examples counted, and the backbone as it is."""
        return self.with_classifier(changes.taught(self.classifier, classes, block, self.read_names))


class SessionResult(NamedTuple):
    """What teaching one session gave."""

    snapshot: Snapshot
    untuned: Classifier  # with the new examples as they were before tuning, which would flatter an estimate from them
    change: "Change | None" = None  # to the weights
    losses: Sequence[float] = ()  # at each step of a few shots' tuning
    choice: str | None = None  # how a large session changed the backbone, in words
    turned: bool = False  # whether this first session found that the photos have no up


def own_labels(backbone: Backbone) -> list[str]:
    if backbone.labels is None or len(backbone.labels) < 2:
        raise WarpeditError("This checkpoint has no trained classes to keep. Give `base` to build a head, or `empty`.")
    return backbone.labels


def readout_module(readout: Readout) -> nn.Module:
    """A copy of the readout as a torch module, which is an `nn.Linear` wherever the head is linear."""
    if not readout.is_linear:
        return _KernelReadout(readout)
    layer = nn.Linear(readout.weight.shape[1], len(readout.weight), device="meta")
    layer.weight = nn.Parameter(torch.tensor(readout.weight), requires_grad=False)
    layer.bias = nn.Parameter(torch.tensor(readout.bias), requires_grad=False)
    return layer


class _KernelReadout(nn.Module):
    def __init__(self, readout: Readout) -> None:
        super().__init__()
        for name, array in readout.state().items():
            self.register_parameter(name, nn.Parameter(torch.tensor(array), requires_grad=False))

    def forward(self, features: Tensor) -> Tensor:
        return Readout(**dict(self.named_parameters()))(features.double(), torch)
