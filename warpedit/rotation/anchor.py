"""The anchor: a model's answers to old inputs, kept so that training can be held to them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.rotation.batches import Batch, first_weight
from warpedit.rotation.wrappers import stock_model

LogitsFunction = Callable[[Any], Tensor]

IGNORED = -100  # the label of a token that does not count
KEPT_CLASSES = 256  # of each answer; all the others are kept as one


@dataclass(frozen=True)
class Answers:
    """A model's answers to one batch: one for each input of a classifier, or each counted token of a text.

    Attributes:
        logits: (answers, classes).
        places: (answers, 2). The input that each answer belongs to, and its position in that input.
    """

    logits: Tensor
    places: Tensor


def answer(model: nn.Module, batch: Batch, logits_fn: LogitsFunction | None = None) -> Answers:
    """Run `model` on `batch`. Padding does not count, nor does a token whose label is -100."""
    batch = batch.to(first_weight(model))
    stock = stock_model(model)
    parameters = inspect.signature(stock.forward).parameters
    options: dict[str, Any] = {"use_cache": False} if "use_cache" in parameters else {}
    counted = batch.kwargs.get("attention_mask")
    if getattr(getattr(stock, "config", None), "is_encoder_decoder", False) and batch.labels is not None:
        options["labels"] = batch.labels  # they are the decoder's inputs
        counted = batch.labels != IGNORED
    elif is_causal(stock) and (counted is not None or batch.labels is not None):
        counted = _predicts_counted_token(batch)
        if not counted.any():
            raise WarpeditError(f"A batch has no token that counts: each is padding, or has the label {IGNORED}.")
        if "logits_to_keep" in parameters:
            # The logits of a prompt would be much of the work. A count in place of these indices gives a strided
            # slice, for which torch copies the whole head once for each row.
            options["logits_to_keep"] = counted.any(0).nonzero()[:, 0]
            counted = counted[:, options["logits_to_keep"]]
    logits = _logits(batch.run(model, **options), logits_fn)

    if counted is None or counted.shape != logits.shape[:2]:  # one answer for each input, and not for each token
        counted = torch.ones(logits.shape[:2], dtype=torch.bool)
    places = counted.nonzero().to(logits.device)
    chosen = logits.flatten(0, 1).index_select(0, places[:, 0] * logits.shape[1] + places[:, 1])
    if "logits_to_keep" in options:
        places[:, 1] = options["logits_to_keep"].to(places.device)[places[:, 1]]
    return Answers(chosen.to(torch.promote_types(chosen.dtype, torch.float32)), places)


def is_causal(model: Any) -> bool:
    """Whether `model` is a transformers model that predicts each next token."""
    return getattr(model, "can_generate", lambda: False)() and not model.config.is_encoder_decoder


def quantiles(logits: Tensor, chances: Tensor) -> Tensor:
    """Classes drawn from `logits` (n, classes), given uniform `chances` (n, 1)."""
    cumulative = logits.softmax(-1).cumsum(-1)
    return torch.searchsorted(cumulative, chances * cumulative[:, -1:])


def _predicts_counted_token(batch: Batch) -> Tensor:
    mask = batch.kwargs.get("attention_mask")
    if batch.labels is None:
        return mask.bool()  # type: ignore[union-attr]
    counted = batch.labels != IGNORED
    if mask is not None and mask.ndim == 2:  # that of a packed row says which tokens see which
        counted = counted & mask.bool()
    return F.pad(counted[:, 1:], (0, 1))


def _logits(outputs: Any, logits_fn: LogitsFunction | None) -> Tensor:
    """(inputs, positions, classes)."""
    if logits_fn is not None:
        logits = logits_fn(outputs)
    else:
        logits = outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "logits", outputs)
    if not isinstance(logits, Tensor) or logits.ndim == 0:
        raise WarpeditError(
            f"The model returned a {type(outputs).__name__} with no logits, so it has no answers to keep. "
            "Pass `logits_fn`, a function from its outputs to a tensor of scores with the classes last."
        )
    if logits.ndim > 3:  # a map of classes, which come second
        logits = logits.movedim(1, -1)
    if logits.ndim == 1:
        logits = logits[:, None]
    if logits.shape[-1] == 1:  # the softmax of one score is constant, so read it as yes against no
        logits = F.pad(logits, (1, 0))
    return logits.reshape(len(logits), -1, logits.shape[-1])


@dataclass(frozen=True)
class Anchor:
    """One batch of old inputs and the answers that it must keep, on the CPU.

    Attributes:
        classes: (answers, kept). The likeliest classes of each answer.
        log_probabilities: (answers, kept + 1). Theirs, and last that of all the other classes together.
    """

    batch: Batch
    classes: Tensor
    log_probabilities: Tensor

    @classmethod
    def of(cls, batch: Batch, logits: Tensor) -> "Anchor":
        logits = logits.detach()
        classes = logits.topk(min(KEPT_CLASSES, logits.shape[1] - 1), sorted=False).indices
        log_probabilities = _pooled(logits, classes)
        if log_probabilities.isnan().any():
            raise WarpeditError("The model gave NaN or infinite logits on `old`. Check the inputs and the dtype.")
        return cls(batch, classes.int().cpu(), log_probabilities.cpu())

    def divergence(self, logits: Tensor) -> Tensor:
        """The mean KL divergence of `logits` from the kept answers."""
        present = _pooled(logits, self.classes.to(logits.device, torch.int64))
        return F.kl_div(present, self.log_probabilities.to(present), reduction="batchmean", log_target=True)


def _pooled(logits: Tensor, classes: Tensor) -> Tensor:
    lowest = torch.finfo(logits.dtype).min / 4  # finite, so that a class that a model rules out gives no NaN
    others = logits.scatter(1, classes, lowest).logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, classes).clamp(min=lowest), others], dim=1).log_softmax(1)
