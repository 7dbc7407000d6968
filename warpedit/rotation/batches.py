"""Whatever a loader yields, as a model call and a loss."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.rotation.wrappers import stock_model

LossFunction = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of a model, and the labels if there are any."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any

    def to(self, like: Tensor) -> "Batch":
        """The batch on the device of `like`, with floating inputs in its dtype."""
        args = tuple(_moved(value, like) for value in self.args)
        kwargs = {key: _moved(value, like) for key, value in self.kwargs.items()}
        labels = self.labels.to(like.device) if isinstance(self.labels, Tensor) else self.labels
        return Batch(args, kwargs, labels)

    def run(self, model: nn.Module, **options: Any) -> Any:
        if not self.args and _takes_one_dict(model):
            return model(dict(self.kwargs))  # a copy, since it adds its outputs to the dict
        return model(*self.args, **(self.kwargs | options))

    def loss(self, model: nn.Module, loss_fn: LossFunction | None) -> Tensor:
        """`loss_fn(outputs, labels)`, the model's own loss, or cross-entropy, in that order of choice."""
        if loss_fn is not None:
            return loss_fn(self.run(model), self.labels)
        if self.labels is not None and "labels" in inspect.signature(model.forward).parameters:
            # A transformers model knows how its labels line up; a language model shifts them by one.
            outputs = self.run(model, labels=self._targets)
            if getattr(outputs, "loss", None) is not None:
                return outputs.loss
        else:
            outputs = self.run(model)
        return self._cross_entropy(outputs)

    def without_padding(self, rows: Tensor) -> Tensor:
        """`rows` (groups, n, width) less the padding tokens, where there is one row for each token."""
        mask = self.kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel() == rows.shape[1]:
            return rows[:, mask.flatten().bool()]
        return rows

    @property
    def _targets(self) -> Any:
        """The labels as torch's losses take them: class numbers of any integer type become int64."""
        labels = self.labels
        whole = isinstance(labels, Tensor) and not labels.is_floating_point() and labels.dtype != torch.bool
        return labels.long() if whole else labels

    def _cross_entropy(self, outputs: Any) -> Tensor:
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        logits = logits[0] if isinstance(logits, tuple) else logits
        if not isinstance(logits, Tensor):
            raise WarpeditError(
                f"The model returned a {type(outputs).__name__} with no logits, so cross-entropy cannot "
                "score it. Pass loss_fn=lambda outputs, labels: ..."
            )
        if logits.ndim != 3:  # classes come second, as torch expects
            return F.cross_entropy(logits.float(), logits.argmax(1) if self.labels is None else self._targets)
        logits = logits.flatten(0, 1).float()  # (batch, tokens, classes)
        if self.labels is not None:
            return F.cross_entropy(logits, self._targets.flatten())
        logits = self.without_padding(logits[None])[0]
        return F.cross_entropy(logits, logits.argmax(1))


def read_batches(loader: Iterable[Any], like: Tensor, task: str) -> Iterator[Batch]:
    """The loader's items on the device of `like`, with floating inputs in its dtype."""
    for item in track(loader, task):
        yield as_batch(item).to(like)


def as_batch(item: Any) -> Batch:
    """One item of a loader: a tensor, an `(inputs, labels, ...)` tuple, or a dict for `model(**item)`."""
    labels = None
    if isinstance(item, (tuple, list)) and item:
        if len(item) > 2 and _is_attention_mask(item[1], item[0]):
            raise WarpeditError(
                f"The loader gave {len(item)} values, and the second looks like an attention mask, not labels. "
                "Yield dicts for model(**batch), with keys such as input_ids, attention_mask and labels."
            )
        labels = item[1] if len(item) > 1 else None
        item = item[0]
    if isinstance(item, Tensor):
        return Batch((item,), {}, labels)
    if isinstance(item, Mapping):
        kwargs = dict(item)
        labels = kwargs.pop("labels", kwargs.pop("label", labels))
        return Batch((), kwargs, labels)
    raise WarpeditError(
        f"The loader gave a {type(item).__name__}. It must yield tensors, (inputs, labels, ...) tuples "
        "or dicts for model(**batch)."
    )


def first_weight(model: nn.Module) -> Tensor:
    """A parameter whose device and dtype the model's inputs should have."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            return parameter
    raise WarpeditError("The model has no floating-point parameters; quantised layers cannot be rotated.")


def _takes_one_dict(model: nn.Module) -> bool:
    """A SentenceTransformer is called as model(batch), where a transformers model is called as model(**batch)."""
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(stock_model(model)).mro())


def _is_attention_mask(mask: Any, tokens: Any) -> bool:
    if not isinstance(mask, Tensor) or not isinstance(tokens, Tensor) or tokens.is_floating_point():
        return False
    return mask.shape == tokens.shape and bool(((mask == 0) | (mask == 1)).all())


def _moved(value: Any, like: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(like.device, like.dtype if value.is_floating_point() else value.dtype)
