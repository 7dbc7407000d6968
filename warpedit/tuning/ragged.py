"""The frozen prefix of a model of text, whose batches differ in length. Its outputs are kept token by token."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from warpedit.encoders.text import PADDING, TextBackbone
from warpedit.tuning.prefix import WHOLE, Prefix, Split, find_split
from warpedit.tuning.spool import Spool

logger = logging.getLogger(__name__)

_LENGTH = -1  # in a slot's shape


def is_ragged(split: Split) -> bool:
    return split[0].shape == (_LENGTH,)


class RaggedPrefix(Prefix):
    """The first record is the token ids, and each of the others has a row for each token."""

    def finish(self, records: Sequence[Tensor], filler: float | None = None) -> Tensor:
        length = records[0].shape[1]
        shapes = (tuple(length if size == _LENGTH else size for size in slot.shape) for slot in self.split)
        sized = tuple(replace(slot, shape=shape) for slot, shape in zip(self.split, shapes, strict=True))
        return Prefix(self.model, sized).finish(records, filler)


class TokenSpool:
    """A spool of sentences' records, without their padding."""

    def __init__(self) -> None:
        self._tokens, self._ends = Spool(), [0]

    def append(self, batch: Sequence[Tensor]) -> range:
        real = batch[0] != PADDING
        self._tokens.append([tensor[real] for tensor in batch])
        self._ends += accumulate(real.sum(1).tolist(), initial=self._ends.pop())
        return range(len(self._ends) - 1 - len(real), len(self._ends) - 1)

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        spans = [range(self._ends[row], self._ends[row + 1]) for row in rows]
        tensors, lengths = self._tokens.read(token for span in spans for token in span), [len(span) for span in spans]
        return [
            nn.utils.rnn.pad_sequence(list(tensor.split(lengths)), True, 0 if index else PADDING)
            for index, tensor in enumerate(tensors)
        ]


def find_ragged_split(model: TextBackbone, weights: Sequence[Tensor], device: torch.device) -> Split:
    """`find_split` for any length. Splitting at two shows which sizes are the length."""
    batch = model.probe(3).to(device)
    short, long = (find_split(model, weights, row[row != PADDING][None]) for row in batch[:2])
    if WHOLE in (short, long):
        return WHOLE
    try:
        split = tuple(
            replace(one, shape=tuple(a if a == b else _LENGTH for a, b in zip(one.shape, other.shape, strict=True)))
            for one, other in zip(short, long, strict=True)
        )
        prefix, spool = RaggedPrefix(model, split), TokenSpool()
        with torch.no_grad():
            replayed = prefix.finish(spool.read(spool.append(prefix.record(batch))[::2]), filler=torch.nan)
            expected = model(batch[::2])
        if not (replayed - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise RuntimeError("replaying it changes the features")
    except Exception as error:  # a model that resists splitting is only slower
        logger.info("Running the whole model at every step, since its prefix is not one row a token: %s", error)
        return WHOLE
    return split
