"""Inputs that resemble the new data without being it. They are the ones that a new fact would damage.

An example is told apart from others like it by its subject, which is taken to be its rarest word with the rare words
beside it. A look-alike keeps the words before the subject, and the model writes another in its place.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from warpedit.rotation.texts import Chat, Tokens, as_prompt, encode, encode_prompt, encode_text
from warpedit.rotation.writing import Writer

_WORD = re.compile(r"\w+(?:[-'’]\w+)*")
_SHOWN_PROMPTS = 4  # before the one that the model finishes, so that it writes one of their kind
_LONGEST_SHOWN = 160  # characters
_WRITTEN_TOKENS = 12
_OPENING_WORDS = 4  # of a text


@dataclass(frozen=True)
class _Parts:
    """A prompt, cut around its subject. `key` is the subject's rarest word, in lower case."""

    opening: str
    subject: str
    ending: str
    key: str


def lookalike_prompts(writer: Writer, chats: Sequence[Chat], count: int, length: int) -> list[Tokens]:
    """About `count` prompts like those of `chats`, with answers of at most `length` tokens.

    Half have the model's own answer. The others have the answer of the example that they resemble: what is protected
    is the model's probability of each token, so they keep that answer as unlikely for another subject as it was.
    """
    tokenizer = writer.tokenizer
    prompts = [as_prompt(chat) for chat in chats]
    questions = [prompt[-1]["content"] for prompt in prompts]
    parts = [_parts(tokenizer, question) for question in questions]
    order = torch.randperm(len(chats), generator=writer.generator).tolist()
    sources = list(islice(cycle(order), math.ceil(count / 2)))  # each gives two variants
    contexts = [_context(writer, questions, parts[source].opening) for source in sources]
    written = writer.write(contexts, _WRITTEN_TOKENS, "Writing look-alikes")

    taught = {part.key for part in parts} - {""}
    found: dict[str, tuple[int, str]] = {}
    for source, tokens in zip(sources, written, strict=True):
        line = tokenizer.decode(tokens, skip_special_tokens=True).partition("\n")[0]
        subject = _new_subject(parts[source], line)
        for question in _variants(parts[source], line, subject):
            if question and question not in questions and taught.isdisjoint(_WORD.findall(question.lower())):
                found.setdefault(question, (source, subject))

    answer_length = min(length, _typical_answer_length(tokenizer, chats) or length)
    asked = []
    borrowed = []
    for question, (source, subject) in found.items():
        prompt = [*prompts[source][:-1], {"role": "user", "content": question}]
        ids = encode_prompt(tokenizer, prompt)
        if len(ids) >= writer.longest:
            continue
        last = chats[source][-1]
        # One token is predicted from the prompt alone, whichever token it is.
        if answer_length > 1 and last["role"] == "assistant" and writer.below(2):
            answer = _with_subject(last["content"], parts[source].subject, subject)
            text = encode(tokenizer, [*prompt, {"role": "assistant", "content": answer}])
            stop = min(len(ids) + length, writer.longest)
            borrowed.append(Tokens(text.ids[:stop], text.labels[:stop]))
        else:
            asked.append(ids)
    answers = writer.write(asked, answer_length, "Answering look-alikes", greedy=True, ends=writer.end_tokens)
    return [Tokens.of(prompt, answer) for prompt, answer in zip(asked, answers, strict=True)] + borrowed


def lookalike_texts(writer: Writer, texts: Sequence[str], count: int, length: int) -> list[Tokens]:
    """`count` texts of at most `length` tokens, which the model writes on from the first words of `texts`."""
    openings = []
    for _ in range(count):
        opening = _parts(writer.tokenizer, texts[writer.below(len(texts))][:_LONGEST_SHOWN]).opening
        words = re.findall(r"\s*\S+", opening)[:_OPENING_WORDS]
        openings.append(encode_text(writer.tokenizer, "".join(words))[: length - 1] or [writer.start_token])
    written = writer.write(openings, length - 1, "Writing look-alikes")
    return [Tokens.of(ids, more[: length - len(ids)]) for ids, more in zip(openings, written, strict=True)]


def _parts(tokenizer: Any, prompt: str) -> _Parts:
    words = list(_WORD.finditer(prompt))
    if not words:
        return _Parts("", prompt, "", "")
    spelt = tokenizer([f" {word[0]}" for word in words], add_special_tokens=False)["input_ids"]
    # Vocabularies list common tokens first, so by Zipf's law this is about the word's surprise.
    rarities = [sum(math.log(2 + token) for token in tokens) for tokens in spelt]
    rarest = rarities.index(max(rarities))

    def is_name(index: int) -> bool:
        if not 0 <= index < len(words):
            return False
        is_capitalised = words[index][0][0].isupper() and (index > 0 or rarest == 1)
        return is_capitalised or len(spelt[index]) > 1

    first = last = rarest
    while is_name(first - 1):
        first -= 1
    while is_name(last + 1):
        last += 1
    start = words[first].start()
    stop = words[last].end()
    return _Parts(prompt[:start].rstrip(" "), prompt[start:stop], prompt[stop:], words[rarest][0].lower())


def _context(writer: Writer, questions: Sequence[str], opening: str) -> list[int]:
    """A list of some of the questions, one on each line, whose last line is `opening`."""
    shown = [questions[writer.below(len(questions))] for _ in range(_SHOWN_PROMPTS)]
    lines = [" ".join(question.split())[:_LONGEST_SHOWN] for question in shown]
    ids = encode_text(writer.tokenizer, "\n".join([*lines, opening[-_LONGEST_SHOWN:]]))
    return ids[-max(1, writer.longest - _WRITTEN_TOKENS) :]


def _new_subject(parts: _Parts, line: str) -> str:
    """The start of what the model wrote, with as many words as the subject that it replaces."""
    words = list(_WORD.finditer(line))[: max(1, len(parts.subject.split()))]
    return line[: words[-1].end()] if words else ""


def _variants(parts: _Parts, line: str, subject: str) -> list[str]:
    """The prompt as the model finished it, and the prompt with only its subject replaced."""
    if not subject:
        return []
    return [(parts.opening + line).strip(), (parts.opening + subject + parts.ending).strip()]


def _with_subject(answer: str, old: str, new: str) -> str:
    return re.sub(rf"\b{re.escape(old)}\b", lambda _: new.strip(), answer, flags=re.IGNORECASE)


def _typical_answer_length(tokenizer: Any, chats: Sequence[Chat]) -> int:
    """In tokens. A look-alike is held for as long as the new answers last, since that is where they would show."""
    answers = [f" {chat[-1]['content'].strip()}" for chat in chats if chat[-1]["role"] == "assistant"]
    if not answers:
        return 0
    lengths = sorted(map(len, tokenizer(answers, add_special_tokens=False, verbose=False)["input_ids"]))
    return lengths[len(lengths) * 3 // 4]
