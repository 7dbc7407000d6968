"""`forgetting_report`: how far an adapter has moved a model's answers."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.rotation.anchor import LogitsFunction, answer, is_causal
from warpedit.rotation.batches import Batch, as_batch
from warpedit.rotation.modes import keep_differentiable
from warpedit.rotation.sampling import TOKENS_PER_BATCH, answered
from warpedit.rotation.texts import as_example, as_prompt, batches_of, encode, is_chat_model, prompt_text
from warpedit.rotation.wrappers import stock_model, unwrapped
from warpedit.rotation.writing import Writer
from warpedit.runtime import evaluating

_ANSWER_TOKENS = 32


@dataclass(frozen=True)
class _Change:
    """How the answers to one input changed. `before` and `after` are the top classes where they changed most."""

    number: int
    kl: float
    before: int
    after: int
    prompt: list[int] | None


def forgetting_report(
    model: nn.Module,
    held_out: Iterable[Any],
    tokenizer: Any = None,
    *,
    worst: int = 5,
    logits_fn: LogitsFunction | None = None,
) -> dict[str, Any]:
    """Compare a PEFT model's answers with those that it gives without its adapter.

    Args:
        model: A `PeftModel`. The adapter need not have been protected.
        held_out: Inputs that were neither taught nor protected, as batches of the kinds that `protect_adapter`
            takes. With a `tokenizer` they may be strings, which a chat model answers and any other model reads.
        tokenizer: With it, the worst inputs and their answers are shown as text.
        worst: How many of the most changed inputs to show.
        logits_fn: As in `protect_adapter`.

    Returns:
        "kl" is the mean KL divergence of an answer, in nats, where each token of a text is one answer. "changed" is
        the share of top answers that differ. "worst" lists dicts of "input", "kl", "before" and "after", most
        changed first. Without a tokenizer those hold the input's number, counted across batches, and class numbers.
    """
    plain = unwrapped(model)
    if not hasattr(type(plain), "disable_adapter"):
        raise WarpeditError(f"`model` is a {type(plain).__name__}. Pass the PeftModel, before its adapter is merged.")
    if type(worst) is not int or worst < 0:
        raise WarpeditError(f"`worst` is {worst!r}. Use a whole number that is 0 or more.")
    keep_differentiable(plain)
    divergences = []
    differences = []
    changes: list[_Change] = []
    seen = 0
    with torch.no_grad(), evaluating(plain):
        for batch in track(_batches(plain, held_out, tokenizer), "Comparing answers"):
            after = answer(plain, batch, logits_fn)
            with without_adapter(plain):
                before = answer(plain, batch, logits_fn)
            divergence = _divergences(before.logits, after.logits).cpu()
            tops = torch.stack([before.logits.argmax(1), after.logits.argmax(1)], dim=1).cpu()
            divergences.append(divergence)
            differences.append(tops[:, 0] != tops[:, 1])
            changes += _changes(batch, after.places.cpu(), divergence, tops, seen, is_causal(stock_model(plain)))
            seen += len(next(value for value in (*batch.args, *batch.kwargs.values()) if isinstance(value, Tensor)))
    changes.sort(key=lambda change: -change.kl)
    return {
        "kl": float(torch.cat(divergences).mean()),
        "changed": float(torch.cat(differences).float().mean()),
        "worst": _shown(plain, changes[:worst], tokenizer),
    }


@contextmanager
def without_adapter(model: Any) -> Iterator[None]:
    """PEFT's own context makes a frozen adapter trainable as it ends, and undoes a merge."""
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise WarpeditError("The adapter is merged. Call model.unmerge_adapter() first.")
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        with model.disable_adapter():
            yield
    finally:
        for parameter, flag in flags:
            parameter.requires_grad_(flag)


def _batches(model: nn.Module, held_out: Iterable[Any], tokenizer: Any) -> list[Batch]:
    if isinstance(held_out, (Tensor, Mapping, str)):
        raise WarpeditError(f"`held_out` is one {type(held_out).__name__}. Give a list or a loader.")
    items = list(held_out)
    if not items:
        raise WarpeditError("`held_out` is empty. Give inputs that were neither taught nor protected.")
    if not all(isinstance(item, str) for item in items):
        return [as_batch(item) for item in items]
    if tokenizer is None:
        raise WarpeditError("`held_out` holds strings, which need the model's `tokenizer`. Pass that too.")
    strings = [as_example(item) for item in items]
    if not is_causal(stock_model(model)):
        return [as_batch(tokenizer(text, truncation=True, return_tensors="pt")) for text in strings]
    writer = Writer(model, tokenizer)
    if is_chat_model(tokenizer):
        with without_adapter(model):
            texts = answered(writer, [as_prompt(text) for text in strings], _ANSWER_TOKENS)
    else:
        texts = [piece for text in strings for piece in encode(tokenizer, text).pieces(min(writer.longest, 512))]
    return [as_batch(batch) for batch in batches_of(texts, TOKENS_PER_BATCH)]


def _divergences(before: Tensor, after: Tensor) -> Tensor:
    old = before.log_softmax(1)
    terms = old.exp() * (old - after.log_softmax(1))
    return terms.where(old > -torch.inf, 0).sum(1).clamp(min=0)


def _changes(
    batch: Batch, places: Tensor, divergences: Tensor, tops: Tensor, seen: int, causal: bool
) -> Iterator[_Change]:
    ids = batch.kwargs.get("input_ids", batch.args[0] if batch.args else None)
    mask = batch.kwargs.get("attention_mask")
    for row in places[:, 0].unique().tolist():
        own = places[:, 0] == row
        positions = places[own, 1]
        most = int(divergences[own].argmax())
        prompt = None
        if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point():
            # An answer is shown from its start, and a plain text from where it changed most.
            stop = (int(positions[0]) or int(positions[most])) + 1 if causal else None
            tokens = ids[row, :stop]
            prompt = (tokens if mask is None else tokens[mask[row, :stop].bool()]).tolist()
        before, after = tops[own][most].tolist()
        yield _Change(seen + row, float(divergences[own].mean()), before, after, prompt)


def _shown(model: nn.Module, changes: list[_Change], tokenizer: Any) -> list[dict[str, Any]]:
    shown: list[dict[str, Any]] = [
        {"input": change.number, "kl": change.kl, "before": change.before, "after": change.after} for change in changes
    ]
    prompts = [change.prompt for change in changes if change.prompt]
    if tokenizer is None or len(prompts) < len(changes):
        return shown
    for entry, prompt in zip(shown, prompts, strict=True):
        entry["input"] = prompt_text(tokenizer, prompt)
    if is_causal(stock_model(model)):
        writer = Writer(model, tokenizer)
        prompts = [prompt[1 - writer.longest :] for prompt in prompts]
        for name, context in (("before", without_adapter(model)), ("after", nullcontext())):
            with context:
                written = writer.write(prompts, _ANSWER_TOKENS, "Answering", greedy=True, ends=writer.end_tokens)
            for entry, tokens in zip(shown, written, strict=True):
                entry[name] = tokenizer.decode(tokens, skip_special_tokens=True).strip()
    return shown
