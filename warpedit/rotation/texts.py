"""Texts, prompts with answers, and chats, as tokens for a causal language model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from warpedit.errors import WarpeditError
from warpedit.rotation.anchor import IGNORED

Chat = list[dict[str, str]]

PROMPT_KEYS = ("prompt", "question", "instruction")
ANSWER_KEYS = ("answer", "completion", "response", "output")
EXAMPLE_KEYS = frozenset({"text", "messages", "system", "input", *PROMPT_KEYS, *ANSWER_KEYS})
_MARK = "\ue000"  # a private-use character, to find where a template puts the user's words
_ROLES = ("system", "user", "assistant")
_FORMS = 'Give "text", or "prompt" and "answer", or "messages".'


@dataclass(frozen=True)
class Tokens:
    """One text. `labels` repeats `ids`, with -100 at each token that is given to the model and not asked of it."""

    ids: list[int]
    labels: list[int]

    @classmethod
    def of(cls, prompt: list[int], answer: list[int]) -> "Tokens":
        return cls(prompt + answer, [IGNORED] * len(prompt) + answer)

    def pieces(self, length: int) -> list["Tokens"]:
        """Pieces of at most `length` tokens. Each starts with the last token of the one before."""
        starts = range(0, len(self.ids) - 1, length - 1)
        return [Tokens(self.ids[start : start + length], self.labels[start : start + length]) for start in starts]


def as_example(row: Any) -> str | Chat:
    """A text or a chat, from any of the forms that users hold them in. A prompt and its answer are a chat."""
    if isinstance(row, str):
        return _text(row, "The text")
    if isinstance(row, (list, tuple)):
        return _chat(row)
    if not isinstance(row, Mapping):
        raise WarpeditError(f"An example is {row!r:.40}. {_FORMS}")
    given = {key: value for key, value in row.items() if key in EXAMPLE_KEYS and value not in (None, "")}
    if given.keys() == {"text"}:
        return _text(given["text"], '"text"')
    if given.keys() == {"messages"}:
        return _chat(given["messages"])
    prompts = [key for key in PROMPT_KEYS if key in given]
    answers = [key for key in ANSWER_KEYS if key in given]
    if len(prompts) != 1 or len(answers) > 1 or given.keys() & {"text", "messages"}:
        found = ", ".join(map(repr, given or row)) or "nothing"
        raise WarpeditError(f"An example has {found}{'' if given else ', and no text under a known name'}. {_FORMS}")
    chat = _turns("system", given, "system") + _turns("user", given, prompts[0])
    if "input" in given:  # what an instruction is about
        chat[-1]["content"] += "\n\n" + _text(given["input"], '"input"')
    return chat + (_turns("assistant", given, answers[0]) if answers else [])


def _turns(role: str, row: Mapping[str, Any], key: str) -> Chat:
    if key not in row:
        return []
    if isinstance(row[key], list):
        return _chat(row[key])
    return [{"role": role, "content": _text(row[key], f'"{key}"')}]


def _chat(messages: Any) -> Chat:
    if not isinstance(messages, (list, tuple)) or not messages:
        raise WarpeditError(f'A chat is {messages!r:.40}. Give a list of messages, each with "role" and "content".')
    for message in messages:
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise WarpeditError(f'A message is {message!r:.60}. Give it a "role" of system, user or assistant.')
    return [{"role": one["role"], "content": _text(one.get("content"), 'A message\'s "content"')} for one in messages]


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise WarpeditError(f"{what} is {value!r:.40}. It must be a string that is not empty.")
    try:
        value.encode()
    except UnicodeError as error:
        raise WarpeditError(f"{what} holds half of a Unicode surrogate pair. Remove it.") from error
    return value


def as_prompt(example: str | Chat) -> Chat:
    """The turns before an example's last answer. A text is one turn of the user's."""
    if isinstance(example, str):
        return [{"role": "user", "content": example}]
    prompt = example[:-1] if example[-1]["role"] == "assistant" else example
    if not prompt or prompt[-1]["role"] != "user":
        raise WarpeditError("A chat has no message of the user's before its last answer. Add one.")
    return prompt


def is_chat_model(tokenizer: Any) -> bool:
    return getattr(tokenizer, "chat_template", None) is not None


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """With a start token only if the tokenizer adds one, so that a model learns from the tokens it is later given."""
    start = [tokenizer.bos_token_id] if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []
    return start + tokenizer.encode(text, add_special_tokens=False, verbose=False)


def encode_prompt(tokenizer: Any, prompt: Chat) -> list[int]:
    """The tokens after which the model's answer begins."""
    if is_chat_model(tokenizer):
        return _encode_chat(tokenizer, prompt, add_generation_prompt=True)
    if len(prompt) > 1:
        raise WarpeditError("The model has no chat template, so it cannot read a chat. Use an instruct model.")
    return encode_text(tokenizer, prompt[0]["content"].rstrip(" "))


def encode(tokenizer: Any, example: str | Chat) -> Tokens:
    """An example to learn from: all of a text, or the assistant's turns of a chat."""
    if isinstance(example, str):
        ids = encode_text(tokenizer, example)
        return Tokens.of(ids[:1], ids[1:])
    if example[-1]["role"] != "assistant":
        raise WarpeditError("An example has no answer. End it with one.")
    prompt = encode_prompt(tokenizer, as_prompt(example))
    if not is_chat_model(tokenizer):
        text = example[-1]["content"]
        joined = text[0].isspace() or example[0]["content"].endswith("\n")
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return Tokens.of(prompt, tokenizer.encode(text if joined else f" {text}", add_special_tokens=False) + end)
    ids = _encode_chat(tokenizer, example)
    labels = [IGNORED] * len(ids)
    for turn, message in enumerate(example):
        if turn and message["role"] == "assistant":
            start = _shared_length(ids, encode_prompt(tokenizer, example[:turn]))
            stop = _shared_length(ids, _encode_chat(tokenizer, example[: turn + 1]))
            labels[start:stop] = ids[start:stop]
    return Tokens(ids, labels)


def around_question(tokenizer: Any) -> tuple[str, str]:
    """What the chat template writes before a user's only message, and between that and the answer."""
    template = tokenizer.apply_chat_template(as_prompt(_MARK), tokenize=False, add_generation_prompt=True)
    before, _, after = template.partition(_MARK)
    return before, after


def prompt_text(tokenizer: Any, ids: list[int]) -> str:
    """A prompt as its user would write it."""
    if is_chat_model(tokenizer):
        before, after = around_question(tokenizer)
        text = tokenizer.decode(ids)
        if text.startswith(before) and text.endswith(after):
            return text.removeprefix(before).removesuffix(after)
    return tokenizer.decode(ids, skip_special_tokens=True)


def _encode_chat(tokenizer: Any, chat: Chat, **options: bool) -> list[int]:
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, **options)
    except TemplateError as error:
        raise WarpeditError(f"The model's chat template refuses a chat: {error}") from error
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


def collate(texts: Sequence[Tokens]) -> dict[str, Tensor]:
    """A batch for `model(**batch)`, padded on the right."""

    def padded(rows: Iterable[list[int]], value: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

    return {
        "input_ids": padded((text.ids for text in texts), 0),
        "attention_mask": padded(([1] * len(text.ids) for text in texts), 0),
        "labels": padded((text.labels for text in texts), IGNORED),
    }


def batches_of(texts: Iterable[Tokens], tokens: int) -> Iterator[dict[str, Tensor]]:
    """Batches of texts of like length, each of at most `tokens` tokens with its padding, or of one text."""
    batch: list[Tokens] = []
    for text in sorted(texts, key=lambda text: len(text.ids)):
        if batch and (len(batch) + 1) * len(text.ids) > tokens:
            yield collate(batch)
            batch = []
        batch.append(text)
    if batch:
        yield collate(batch)
