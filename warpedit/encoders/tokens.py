"""From a sentence to token ids, by a tokenizer whose settings never change, so that threads can share it."""

import logging
import random
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from tokenizers import Encoding, Tokenizer, normalizers, processors

from warpedit.encoders.backbone import write_json
from warpedit.errors import WarpeditError

logger = logging.getLogger(__name__)

_USUAL_LIMIT = 512  # where neither the model nor its tokenizer states one
LONGEST = 2**20
_SENTENCES = (
    "Where is my order?",
    "The café opens at 7:30, but I would rather have had my breakfast at home today.",
    "Thanks!",
    "please SEND two more of those to the usual address",
)


def probe_sentences(count: int) -> list[str]:
    """Fixed sentences of different lengths."""
    return [_SENTENCES[index % 4] + " again" * (index // 4) for index in range(count)]


class TokenSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    tokenizer: str  # the text of a tokenizer.json
    max_length: int = Field(ge=1, le=LONGEST)
    pad_token_id: int = Field(ge=0)
    special_tokens: dict[str, str] = {}
    truncation_side: Literal["left", "right"] = "right"
    prompt: str = ""


class Tokens:
    def __init__(self, settings: TokenSettings) -> None:
        self.settings = settings
        self.tokenizer = self._build()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tokens":
        return self

    @classmethod
    def of(cls, tokenizer: Any, model: Any, prompt: str = "") -> "Tokens":
        """From a transformers tokenizer, and the model whose positions limit it."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise WarpeditError(
                f"{type(tokenizer).__name__} is not a tokenizer with a tokenizer.json, which is needed."
            )
        pads = (getattr(model.config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        settings = TokenSettings(
            tokenizer=tokenizer.backend_tokenizer.to_str(),
            max_length=_limit(tokenizer, model),
            pad_token_id=next(pad for pad in pads if pad is not None and pad >= 0),
            special_tokens={key: one for key, one in tokenizer.special_tokens_map.items() if isinstance(one, str)},
            truncation_side=tokenizer.truncation_side,
            prompt=prompt,
        )
        return cls(settings)

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise WarpeditError(f"This model reads text, and was given a {type(text).__name__}.")
        encoding = self.encode(text)
        if not text.strip() or not encoding.ids:
            raise WarpeditError(f"The sentence {text[:40]!r} is blank.")
        if encoding.overflowing:
            logger.warning("Cut to the model's limit of %d tokens: %r...", self.settings.max_length, text[:40])
        if self._is_mostly_unknown(encoding):
            logger.warning("The model does not know the words of %r, so it cannot tell what that means.", text[:100])
        return encoding.ids

    def encode(self, text: str) -> Encoding:
        return self.tokenizer.encode(self.settings.prompt + text)

    def nonsense(self, count: int) -> list[str]:
        """The same strings of 1 to 10 random words each time. Vocabularies list common words early, so those lead."""
        dice = random.Random(0)
        size = self.tokenizer.get_vocab_size()
        drawn = self.tokenizer.decode_batch([[int(size * dice.random() ** 3)] for _ in range(20 * count)])
        words = [word for word in map(str.strip, drawn) if word.isalpha()] or list(_SENTENCES)
        return [" ".join(dice.choices(words, k=1 + index % 10)) for index in range(count)]

    def prompt_length(self) -> int:
        """How many tokens come before a sentence's own."""
        encoding = self.encode("")
        return len(encoding.ids) - encoding.special_tokens_mask[-1] if self.settings.prompt else 0

    def write_stock(self, folder: Path) -> None:
        """For transformers, under the one class that takes tokenizer.json as it is. The prompt is not in it."""
        plain = self._build()
        plain.no_truncation()
        plain.save(str(folder / "tokenizer.json"))
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": self.settings.max_length,
            "truncation_side": self.settings.truncation_side,
            "pad_token": plain.id_to_token(self.settings.pad_token_id),
        }
        write_json(folder / "tokenizer_config.json", self.settings.special_tokens | settings)

    def write_whole(self, folder: Path) -> None:
        """A tokenizer.json that also adds the prompt, truncates and pads."""
        sentences = probe_sentences(4)
        pad = self.settings.pad_token_id
        for add_prompt in (self._prompt_as_tokens, self._prompt_as_text):
            tokenizer = self._build()
            if self.settings.prompt:
                add_prompt(tokenizer)
            whole = [self.encode(sentence).ids for sentence in sentences]
            if [tokenizer.encode(sentence).ids for sentence in sentences] == whole:
                tokenizer.enable_padding(pad_id=pad, pad_token=tokenizer.id_to_token(pad))
                tokenizer.save(str(folder / "tokenizer.json"))
                return
        raise WarpeditError(f"The prompt {self.settings.prompt!r} cannot be built into this model's tokenizer.")

    def _is_mostly_unknown(self, encoding: Encoding) -> bool:
        """Of the sentence's own tokens, less punctuation. A script that the vocabulary lacks is all unknown tokens."""
        unknown = self.settings.special_tokens.get("unk_token") or getattr(self.tokenizer.model, "unk_token", None)
        start = len(self.settings.prompt)
        own = [one for one, (_, end) in zip(encoding.ids, encoding.offsets, strict=True) if end > start]
        words = [token for token in map(self.tokenizer.id_to_token, own) if any(map(str.isalnum, token or ""))]
        return not own or 2 * words.count(unknown) > len(words)

    def _prompt_as_tokens(self, tokenizer: Tokenizer) -> None:
        """Exact for any sentence, where a token cannot span the prompt's end."""
        encoding = tokenizer.encode(self.settings.prompt.rstrip(" "))
        end = len(encoding.ids) - encoding.special_tokens_mask[::-1].index(0)
        parts = {"before": slice(end), "after": slice(end, None)}
        special = [{"id": key, "ids": encoding.ids[at], "tokens": encoding.tokens[at]} for key, at in parts.items()]
        tokenizer.post_processor = processors.TemplateProcessing(single="before $A after", special_tokens=special)

    def _prompt_as_text(self, tokenizer: Tokenizer) -> None:
        steps = [normalizers.Prepend(self.settings.prompt), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def _build(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.settings.tokenizer)
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.settings.max_length, direction=self.settings.truncation_side)
        return tokenizer


def _limit(tokenizer: Any, model: Any) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa's positions start after it
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    return min(
        (int(one) for one in (tokenizer.model_max_length, positions) if 0 < one <= LONGEST), default=_USUAL_LIMIT
    )


def in_words(name: str) -> str:
    """`red_pepper`, `Red-Pepper` and `RedPepper` all give "red pepper"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[\s_-]+", " ", name).strip().lower()
