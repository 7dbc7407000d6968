"""What `calibrate` keeps, so that it can be fitted again after a change with no input at hand."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.fitting import spread_over_classes
from warpedit.classifier.snapshot import Snapshot

_MOST_VALUES = 2**20  # inputs × width, which bounds the time that each later change spends on them


class HeldOut(NamedTuple):
    features: Tensor  # (inputs, width); empty where examples were left out instead
    class_ids: Tensor
    names: Tensor  # a hash of each one's class name, which finds the class that it was merged into
    digests: Tensor  # a hash of each one's own, which shows when it becomes an example
    negatives: Tensor  # (inputs, width)

    @classmethod
    def of(
        cls, features: Tensor, rows: Tensor, digests: Sequence[str], negatives: Tensor, catalogue: Catalogue
    ) -> Self:
        entries = [catalogue.entries[row] for row in rows.tolist()]
        class_ids = torch.tensor([entry.id for entry in entries]).long()
        return cls(features, class_ids, _hashes([entry.name for entry in entries]), _hashes(digests), negatives)

    def stored(self) -> Mapping[str, Tensor]:
        kept = spread_over_classes(self.class_ids, max(256, _MOST_VALUES // self.features.shape[1]))
        return {name: part if name == "negatives" else part[kept] for name, part in self._asdict().items()}

    def standing(self, snapshot: Snapshot) -> tuple[Tensor, Tensor]:
        """The features and present rows of those whose class remains, and which are still not examples."""
        row_of, taught = snapshot.catalogue.row_of, [digest for digest, _ in snapshot.examples.held]
        former = [(name, row) for row, entry in enumerate(snapshot.catalogue.entries) for name in entry.former]
        heirs = {_hash(name): row for name, row in former}
        pairs = zip(self.class_ids.tolist(), self.names.tolist(), strict=True)
        rows = torch.tensor([row_of.get(class_id, heirs.get(name, -1)) for class_id, name in pairs]).long()
        kept = (rows >= 0) & ~torch.isin(self.digests, _hashes(taught if len(rows) else []))
        return self.features[kept], rows[kept]


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:7], "big")


def _hashes(texts: Sequence[str]) -> Tensor:
    return torch.tensor([_hash(text) for text in texts], dtype=torch.long)
