"""A language model's own samples, to calibrate on in place of the data that it was trained on."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.rotation.processes import process_index
from warpedit.rotation.wrappers import unwrapped
from warpedit.runtime import device_of, evaluating

_DRAWN_TOGETHER = 64
# Scores add the absolute gradient of each batch, so small batches rank coordinates better than large ones.
_TOKENS_PER_BATCH = 256
_MOST_TOKENS = 2**24
_CACHE_NAMES = ("cache", "past_key_values")  # by version of transformers


def sample_inputs(model: nn.Module, count: int = 64, length: int = 64, *, seed: int = 0) -> list[dict[str, Tensor]]:
    """Batches of `count` texts of `length` tokens that a causal language model writes from its start token.

    They are drawn from the model's own distribution, whatever its generation config says, so the gradients
    of their loss are samples of its Fisher information. A text that ends runs on into the next, as in
    pretraining. Each process of a distributed job draws `count` texts of its own.
    """
    plain: Any = unwrapped(model)
    start = _start_token(plain)
    longest = getattr(plain.config.get_text_config(), "max_position_embeddings", None) or _MOST_TOKENS
    _check_number("length", length, 2, longest)
    _check_number("count", count, 1, _MOST_TOKENS // length)
    _check_number("seed", seed, 0, 2**32 - 1)
    generator = torch.Generator().manual_seed(seed + 1_000_003 * process_index())
    chances = torch.rand(count, length - 1, generator=generator)
    with torch.no_grad(), evaluating(plain):
        texts = torch.cat([_draw(plain, start, part) for part in chances.split(_DRAWN_TOGETHER)])
    batches = texts.split(max(1, _TOKENS_PER_BATCH // length))
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()} for ids in batches]


def _draw(model: Any, start: int, chances: Tensor) -> Tensor:
    """(texts, length) tokens. Each is the quantile `chances[text, position]` of the model's distribution."""
    tokens = torch.full((len(chances), 1), start, device=device_of(model))
    cache: dict[str, Any] = {}
    for chance in track(chances.T.contiguous().to(tokens.device), "Sampling"):
        unseen = tokens[:, -1:] if cache else tokens
        outputs = model(unseen, attention_mask=torch.ones_like(tokens), use_cache=True, return_dict=True, **cache)
        cache = {name: value for name, value in outputs.items() if name in _CACHE_NAMES}
        cumulative = outputs.logits[:, -1].to(tokens.device, torch.float32).softmax(-1).cumsum(-1)
        if not cumulative[:, -1].isfinite().all():
            raise WarpeditError("The model gave NaN or infinite logits. Check its weights and their dtype.")
        tokens = torch.cat([tokens, torch.searchsorted(cumulative, chance[:, None] * cumulative[:, -1:])], dim=1)
    return tokens.cpu()


def _start_token(model: Any) -> int:
    writes = getattr(model, "can_generate", lambda: False)() and not model.config.is_encoder_decoder
    if not writes or "input_ids" not in inspect.signature(model.forward).parameters:
        raise WarpeditError(
            f"sample_inputs needs a causal language model of transformers, and this is a {type(model).__name__}. "
            "Calibrate on a few hundred inputs like those it should go on handling; they need no labels."
        )
    for name in ("bos_token_id", "eos_token_id"):
        for config in (model.generation_config, model.config.get_text_config()):
            if (token := getattr(config, name, None)) is not None:
                return token[0] if isinstance(token, list) else token
    raise WarpeditError("The model names no token to start a text from. Set model.config.bos_token_id.")


def _check_number(name: str, value: int, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise WarpeditError(f"{name} is {value!r}. Use a whole number from {least} to {most:,}.")
