"""A language model's own texts and chats, to protect in place of the data that it was trained on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.rotation.lookalikes import lookalike_prompts, lookalike_texts
from warpedit.rotation.processes import process_index
from warpedit.rotation.texts import (
    Chat,
    Tokens,
    around_question,
    as_example,
    as_prompt,
    batches_of,
    encode_prompt,
    is_chat_model,
)
from warpedit.rotation.writing import MOST_TOKENS, Writer

TOKENS_PER_BATCH = 128
_LOOKALIKES_PER_EXAMPLE = 24
_LOOKALIKES_PER_SAMPLE = 8  # at most


def sample_inputs(
    model: nn.Module,
    count: int = 64,
    length: int = 64,
    *,
    tokenizer: Any = None,
    prompts: Iterable[Any] | None = None,
    like: Iterable[Any] | None = None,
    tokens_per_batch: int = TOKENS_PER_BATCH,
    seed: int = 0,
) -> list[dict[str, Tensor]]:
    """Batches of inputs that a causal language model writes itself, for `protect_adapter` or `protect`.

    Args:
        model: A causal language model of transformers, with or without an adapter.
        count: How many texts it writes unprompted, at temperature 1. They are whole chats if `tokenizer` has a
            chat template. It may be 0 if there are `prompts`.
        length: The most tokens that it writes for one text, chat or answer.
        tokenizer: The model's tokenizer. Chats, `prompts` and `like` need it.
        prompts: Your own prompts whose answers must stay, as strings or chats. The model answers each.
        like: The new data: strings, chats, or dicts with "text", "prompt" and "answer", "messages" or "input_ids".
            The model also writes inputs that resemble these but have other subjects.
        tokens_per_batch: The most tokens in a batch. A protected step runs one batch, so this sets its cost.
        seed: Seeds the writing. Each process of a distributed job writes texts of its own.

    Returns:
        Dicts of `input_ids`, `attention_mask` and `labels`, with the kinds of input spread evenly among them. The
        tokens of a prompt have the label -100.
    """
    _check_number("seed", seed, 0, 2**32 - 1)
    writer = Writer(model, tokenizer, seed + 1_000_003 * process_index())
    kept = _examples("prompts", prompts, tokenizer)
    new = _examples("like", like, tokenizer)
    _check_number("length", length, 2 if count else 1, writer.longest)
    _check_number("count", count, 0 if kept and not new else 1, MOST_TOKENS // length)
    _check_number("tokens_per_batch", tokens_per_batch, 1, MOST_TOKENS)
    kinds = [
        own_inputs(writer, count, length),
        answered(writer, [as_prompt(example) for example in kept], length),
        lookalikes(writer, new, count, length),
    ]
    return interleaved([list(batches_of(texts, tokens_per_batch)) for texts in kinds], writer.generator)


def own_inputs(writer: Writer, count: int, length: int) -> list[Tokens]:
    """Chats if the model has a chat template, and otherwise texts."""
    return _own_chats(writer, count, length) if is_chat_model(writer.tokenizer) else _own_texts(writer, count, length)


def _own_texts(writer: Writer, count: int, length: int) -> list[Tokens]:
    """One that ends runs on into the next.

    Every other text loses its start token. Many tokenizers add none, and if all protected texts had one, training could
    keep those and change every real input.
    """
    start = [writer.start_token]
    written = writer.write([start] * count, length, "Writing texts", loops=False)
    texts = [(tokens if number % 2 else start + tokens)[:length] for number, tokens in enumerate(written)]
    return [Tokens(text, text) for text in texts]


def _own_chats(writer: Writer, count: int, length: int) -> list[Tokens]:
    tokenizer = writer.tokenizer
    opening = tokenizer.encode(around_question(tokenizer)[0], add_special_tokens=False) or [writer.start_token]
    question_length = max(1, length // 3)
    written = writer.write([opening] * count, question_length, "Writing questions", ends=writer.end_tokens)
    questions = [_first_sentences(tokenizer.decode(tokens, skip_special_tokens=True)) for tokens in written]
    asked = [encode_prompt(tokenizer, as_prompt(question)) for question in questions]
    answers = writer.write(asked, length - question_length, "Writing answers", ends=writer.end_tokens)
    return [Tokens.of(prompt, answer) for prompt, answer in zip(asked, answers, strict=True)]


def _first_sentences(text: str) -> str:
    """`text` without a last sentence that was cut short."""
    end = max(text.rfind(mark) for mark in ".?!。？！")
    return (text[: end + 1] if end > 0 else text).strip()


def answered(writer: Writer, prompts: Sequence[Chat], length: int) -> list[Tokens]:
    """Each prompt with the model's likeliest answer."""
    asked = [encode_prompt(writer.tokenizer, prompt) for prompt in prompts]
    answers = writer.write(asked, length, "Answering prompts", greedy=True, ends=writer.end_tokens)
    return [Tokens.of(prompt, answer) for prompt, answer in zip(asked, answers, strict=True)]


def lookalikes(writer: Writer, new: Sequence[str | Chat], count: int, length: int) -> list[Tokens]:
    """Look-alikes of the new data, in proportion to `count` unprompted inputs."""
    texts = [example for example in new if isinstance(example, str)]
    chats = [example for example in new if not isinstance(example, str)]
    found = []
    if texts:
        found += lookalike_texts(writer, texts, max(1, count // 8), length)
    if chats:
        wanted = min(max(count, _LOOKALIKES_PER_EXAMPLE * len(chats)), _LOOKALIKES_PER_SAMPLE * count)
        found += lookalike_prompts(writer, chats, wanted, length)
    return found


def interleaved(kinds: Sequence[Sequence[Any]], generator: torch.Generator) -> list[Any]:
    """The items of all `kinds` in one list, with each kind shuffled and spread evenly along it."""
    placed = []
    for kind in kinds:
        for place, index in enumerate(torch.randperm(len(kind), generator=generator).tolist()):
            placed.append(((place + 0.5) / len(kind), kind[index]))
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def _examples(name: str, rows: Iterable[Any] | None, tokenizer: Any) -> list[str | Chat]:
    if rows is None:
        return []
    if tokenizer is None:
        raise WarpeditError(f"`{name}` needs the model's `tokenizer`. Pass that too.")
    if isinstance(rows, (str, Mapping)):
        raise WarpeditError(f"`{name}` is one {type(rows).__name__}. Give a list of them.")
    examples: list[str | Chat] = []
    for number, row in enumerate(rows):
        try:
            if isinstance(row, Mapping) and "input_ids" in row:
                examples += _decoded(tokenizer, row["input_ids"])
            else:
                examples.append(as_example(row))
        except WarpeditError as error:
            raise WarpeditError(f"Item {number} of `{name}`: {error}") from error
    if not examples:
        raise WarpeditError(f"`{name}` is empty. Give at least one example, or leave it out.")
    return examples


def _decoded(tokenizer: Any, ids: Any) -> list[str]:
    return tokenizer.batch_decode(torch.atleast_2d(torch.as_tensor(ids)), skip_special_tokens=True)


def _check_number(name: str, value: int, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise WarpeditError(f"`{name}` is {value!r}. Use a whole number from {least} to {most:,}.")
