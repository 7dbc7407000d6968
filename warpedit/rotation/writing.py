"""A causal language model continues prompts, whatever its generation config says."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.rotation.anchor import is_causal, quantiles
from warpedit.rotation.modes import keep_differentiable
from warpedit.rotation.processes import gathered
from warpedit.rotation.wrappers import is_sharded, stock_model, unwrapped
from warpedit.runtime import device_of, evaluating

MOST_TOKENS = 2**24
_TEXTS_TOGETHER = 64
_TOKENS_TOGETHER = 8192  # bounds the cache of keys and values
_CACHE_NAMES = ("cache", "past_key_values")  # by version of transformers


class Writer:
    """Draws from its own generator, so the global random state is left alone."""

    def __init__(self, model: nn.Module, tokenizer: Any = None, seed: int = 0) -> None:
        self.model = unwrapped(model)
        self.tokenizer = tokenizer
        self.generator = torch.Generator().manual_seed(seed)
        self._stock = stock_model(model)
        self._parameters = inspect.signature(self._stock.forward).parameters
        if not is_causal(self._stock) or "input_ids" not in self._parameters:
            raise WarpeditError(
                f"Only a causal language model of transformers can write inputs, and this is a "
                f"{type(self._stock).__name__}. Use a few hundred inputs like those that it should go on handling; "
                "they need no labels."
            )
        if any(map(is_sharded, self.model.modules())) and len(gathered(None)) > 1:
            raise WarpeditError("A sharded model cannot write, since its processes would stop apart. Write first.")
        keep_differentiable(self.model)

    @property
    def longest(self) -> int:
        """The most tokens that the model can read."""
        return getattr(self._stock.config.get_text_config(), "max_position_embeddings", None) or MOST_TOKENS

    @property
    def start_token(self) -> int:
        tokens = self._named("bos_token_id") + self._named("eos_token_id")
        if not tokens:
            raise WarpeditError("The model names no token to start a text from. Set model.config.bos_token_id.")
        return tokens[0]

    @property
    def end_tokens(self) -> set[int]:
        return set(self._named("eos_token_id"))

    def _named(self, name: str) -> list[int]:
        tokens = []
        for source in (self._stock.generation_config, self._stock.config.get_text_config(), self.tokenizer):
            value = getattr(source, name, None)
            if value is not None:
                tokens += value if isinstance(value, list) else [value]
        return tokens

    def below(self, limit: int) -> int:
        """A random whole number from 0 to `limit` - 1."""
        return int(torch.randint(limit, (), generator=self.generator))

    def write(
        self,
        prompts: Sequence[list[int]],
        length: int,
        task: str,
        *,
        greedy: bool = False,
        ends: Collection[int] = (),
        loops: bool = True,
    ) -> list[list[int]]:
        """At most `length` tokens after each prompt, up to and including the first of `ends`.

        They are the likeliest tokens if `greedy`, and are otherwise drawn at temperature 1. `task` names the progress.
        Without `loops` no token comes three times in a row. A small model may otherwise fill a text with line breaks.
        """
        if not prompts:
            return []
        widest = max(map(len, prompts))
        if widest >= self.longest:
            raise WarpeditError(f"A prompt has {widest:,} tokens, and the model reads {self.longest:,}. Shorten it.")
        chances = torch.rand(len(prompts), length, generator=self.generator)
        order = torch.tensor([len(prompt) for prompt in prompts]).argsort(stable=True)
        together = max(1, min(_TEXTS_TOGETHER, _TOKENS_TOGETHER // (widest + length)))
        written: list[list[int]] = [[] for _ in prompts]
        with torch.no_grad(), evaluating(self.model):
            for rows in track(order.split(together), task):
                some = [prompts[row] for row in rows]
                for row, tokens in zip(rows, self._continue(some, chances[rows], greedy, ends, loops), strict=True):
                    stop = next((index + 1 for index, token in enumerate(tokens) if token in ends), None)
                    written[row] = tokens[:stop]
        return written

    def _continue(
        self, prompts: list[list[int]], chances: Tensor, greedy: bool, ends: Collection[int], loops: bool
    ) -> list[list[int]]:
        device = device_of(self.model)
        rows = [torch.tensor(prompt, device=device) for prompt in prompts]
        tokens = pad_sequence(rows, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        start = tokens.shape[1]
        end_tokens = torch.tensor(list(ends), dtype=torch.int64, device=device)
        cache: dict[str, Any] = {}
        for chance in chances.T[: self.longest - start].to(device):
            logits, cache = self._next_logits(tokens, mask, cache)
            if not loops and tokens.shape[1] > 1:
                doubled = tokens[:, -1] == tokens[:, -2]
                logits[doubled, tokens[doubled, -1]] = -torch.inf
            chosen = logits.argmax(1, keepdim=True) if greedy else quantiles(logits, chance[:, None])
            tokens = torch.cat([tokens, chosen], dim=1)
            mask = torch.cat([mask, torch.ones_like(chosen)], dim=1)
            if torch.isin(tokens[:, start:], end_tokens).any(1).all():
                break
        return tokens[:, start:].tolist()

    def _next_logits(self, tokens: Tensor, mask: Tensor, cache: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        unseen = slice(-1, None) if cache else slice(None)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        optional = {"position_ids": positions[:, unseen], "logits_to_keep": tokens.new_tensor([-1])}
        options = {name: value for name, value in optional.items() if name in self._parameters}
        outputs = self.model(
            input_ids=tokens[:, unseen], attention_mask=mask, use_cache=True, return_dict=True, **options, **cache
        )
        logits = outputs.logits[:, -1].to(tokens.device, torch.float32)
        if not logits.amax(1).isfinite().all():
            raise WarpeditError("The model gave NaN or infinite logits. Check its weights and their dtype.")
        return logits, {name: value for name, value in outputs.items() if name in _CACHE_NAMES}
