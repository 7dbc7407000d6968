"""Rows of tensors that stay in memory while they are few, and move to a temporary file beyond that."""

import tempfile
import weakref
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from warpedit.encoders.text import PADDING

_IN_MEMORY = 256 * 2**20


class Spool:
    """A row is one sample's slice of each tensor in a batch."""

    def __init__(self, in_memory: int = _IN_MEMORY) -> None:
        self._file = tempfile.SpooledTemporaryFile(in_memory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.layout: list[tuple[torch.Size, torch.dtype]] = []
        self._row_bytes = 0
        self._rows = 0

    @property
    def nbytes(self) -> int:
        return self._rows * self._row_bytes

    def append(self, batch: Sequence[Tensor]) -> range:
        """Store the batch and return the numbers of its rows."""
        if not self._rows:
            self.layout = [(tensor.shape[1:], tensor.dtype) for tensor in batch]
            self._row_bytes = sum(tensor[0].nbytes for tensor in batch)
        parts = [as_bytes(tensor.detach().cpu().contiguous()) for tensor in batch]
        self._file.seek(self._rows * self._row_bytes)
        self._file.write((parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).numpy().data)
        self._rows += len(batch[0])
        return range(self._rows - len(batch[0]), self._rows)

    def read(self, rows: Iterable[int]) -> list[Tensor]:
        rows = list(rows)
        batch = [torch.empty(len(rows), *shape, dtype=dtype) for shape, dtype in self.layout]
        targets = [as_bytes(tensor).numpy() for tensor in batch]
        for index, row in enumerate(rows):
            self._file.seek(row * self._row_bytes)
            for target in targets:
                self._file.readinto(target[index])
        return batch


class TokenSpool:
    """A spool for sentences, which keeps no padding. The first tensor of a batch is the token ids."""

    def __init__(self) -> None:
        self._tokens = Spool()
        self._ends = [0]

    @property
    def nbytes(self) -> int:
        return self._tokens.nbytes

    def append(self, batch: Sequence[Tensor]) -> range:
        real = batch[0] != PADDING
        first = len(self._ends) - 1
        self._tokens.append([tensor[real] for tensor in batch])
        self._ends += accumulate(real.sum(1).tolist(), initial=self._ends.pop())
        return range(first, first + len(real))

    def read(self, rows: Iterable[int]) -> list[Tensor]:
        spans = [range(self._ends[row], self._ends[row + 1]) for row in rows]
        lengths = [len(span) for span in spans]
        ids, *others = self._tokens.read(token for span in spans for token in span)
        padded = [pad_sequence(list(tensor.split(lengths)), batch_first=True) for tensor in others]
        return [pad_sequence(list(ids.split(lengths)), batch_first=True, padding_value=PADDING), *padded]


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(len(tensor), -1).view(torch.uint8)
