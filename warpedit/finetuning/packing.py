"""Short texts joined into one row, so that padding and a shared opening cost nothing.

A chat template's system prompt is often longer than a question with its answer. In a packed row it is there once,
and a mask lets each text see only that opening and itself.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from warpedit.rotation.anchor import IGNORED, answer
from warpedit.rotation.batches import as_batch
from warpedit.runtime import evaluating

Texts = dict[str, Tensor]

_MOST_TOKENS = 512  # attention over a row costs the square of its length


def packed(batch: Texts) -> Texts:
    """A batch that is padded on the right, as one row that gives the same answers in the same order."""
    ids = batch["input_ids"]
    present = batch["attention_mask"].bool()
    is_shared = ((ids == ids[0]) & present & (batch["labels"] == IGNORED)).all(0)
    # Each text keeps the last shared token, since that predicts its own first one.
    opening = max(0, int(is_shared.cumprod(0).sum()) - 1)
    present[1:, :opening] = False
    rows, positions = present.nonzero().T
    if len(ids) == 1 or len(rows) > _MOST_TOKENS:
        return batch
    sees = ((rows[:, None] == rows) | (positions < opening)) & (positions[:, None] >= positions)
    labels = batch["labels"][present].masked_fill(positions == 0, IGNORED)
    return {
        "input_ids": ids[present][None],
        "position_ids": positions[None],
        "attention_mask": torch.zeros(1, 1, *sees.shape).masked_fill(~sees, -torch.inf),
        "labels": labels[None],
    }


def packer(model: nn.Module) -> Callable[[Texts], Texts]:
    """`packed` if `model` answers a packed row as it does its texts, and otherwise a function that changes nothing.

    Recurrent layers, a short sliding window and some position encodings do not follow the mask.
    """
    config = model.config.get_text_config()  # type: ignore[operator,union-attr]
    if (getattr(config, "sliding_window", None) or _MOST_TOKENS) < _MOST_TOKENS:
        return dict
    ids = torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 8, 9]])
    probe = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.masked_fill(ids < 4, IGNORED)}
    with torch.no_grad(), evaluating(model):
        expected = answer(model, as_batch(probe)).logits.log_softmax(1)
        try:
            found = answer(model, as_batch(packed(probe))).logits.log_softmax(1)
        except (IndexError, RuntimeError, TypeError, ValueError):  # it takes no such mask, or no positions
            return dict
    agrees = found.shape == expected.shape and (found - expected).abs().max() <= 1e-3 * expected.std()
    return packed if agrees else dict
