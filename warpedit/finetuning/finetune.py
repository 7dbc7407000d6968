"""`finetune`: a file of examples in; a protected LoRA adapter and a report out."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from warpedit.errors import CheckFailed, WarpeditError, listing
from warpedit.finetuning.examples import Example, each, read_examples
from warpedit.finetuning.folders import REPORT, fingerprint, publish, staging, taught_files
from warpedit.finetuning.loading import RANK, load
from warpedit.finetuning.packing import Texts, packer
from warpedit.finetuning.training import mixed_precision, recall, shuffled_steps, token_loss, train
from warpedit.rotation.adapter import STRENGTH, check_strength, protect_adapter
from warpedit.rotation.anchor import IGNORED
from warpedit.rotation.forgetting import forgetting_report
from warpedit.rotation.sampling import interleaved, sample_inputs
from warpedit.rotation.texts import Tokens, as_prompt, batches_of, encode, encode_prompt
from warpedit.rotation.writing import Writer
from warpedit.runtime import choose_device, device_of

TOKENS_PER_BATCH = 256  # of old inputs
_TOKENS_PER_PASS = 2048  # a larger step is accumulated
_TEXT_PIECE = 128  # tokens
_WRITTEN_TOKENS = 48
_MOST_SCORED = 256  # examples
_HELD_OUT_SHARE = 1 / 6  # of what the model writes


@dataclass(frozen=True)
class Settings:
    """How long and how fast to train. `samples` is the number of inputs that the model writes unprompted."""

    steps: int
    batch_size: int
    learning_rate: float
    strength: float
    samples: int

    @classmethod
    def of(cls, examples: int, are_answers: bool, width: int, epochs: int | None = None) -> "Settings":
        """A few answers are repeated until they are known by heart. Prose is not, since its style is what counts."""
        batch_size = min(examples, 4 if examples < 128 else 8)
        usual_epochs = min(10, max(3, 2000 // examples)) if are_answers else 2
        steps = math.ceil((epochs or usual_epochs) * examples / batch_size)
        if epochs is None:
            steps = max(steps, 40)
        # Wider models and longer runs want lower rates.
        rate = 6e-3 * min(1, 768 / width) ** 0.75 * min(1, 200 / steps) ** 0.5
        strength = 2 * STRENGTH if are_answers else STRENGTH  # what is learnt by heart spreads further
        return cls(steps, batch_size, float(f"{rate:.2g}"), strength, samples=min(512, max(64, steps // 2)))


def finetune(
    model: str,
    data: Path,
    out: Path,
    *,
    adapter: Path | None = None,
    keep: Path | None = None,
    max_kl: float | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    strength: float | None = None,
    rank: int | None = None,
    four_bit: bool = False,
    device: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Teach a causal language model the examples in `data`, and write a plain LoRA adapter and a report to `out`.

    Args:
        model: A Hub id or a folder.
        data: A file of texts, prompts with answers, or chats.
        out: A folder that is new or empty. It appears whole or not at all.
        adapter: An earlier adapter to go on from. The examples that it was taught are protected.
        keep: A file of prompts whose answers must stay, or of texts.
        max_kl: Past this divergence on held-out inputs, the adapter goes beside `out` and CheckFailed is raised.
        epochs: Passes over the examples. The default depends on their number and kind.
        learning_rate: The highest rate. The default depends on the model's width and the number of steps.
        strength: As in `protect_adapter`.
        rank: That of a new adapter.
        four_bit: Load the model in 4 bits, with bitsandbytes.
        device: Where to train.
        seed: Seeds the adapter, the order of the examples, and what the model writes.

    Returns:
        The report, as it is written to report.json.
    """
    _check_numbers(max_kl=max_kl, epochs=epochs, learning_rate=learning_rate, rank=rank)
    check_strength(STRENGTH if strength is None else strength)
    if adapter is not None and rank is not None:
        raise WarpeditError("An earlier `adapter` has its own rank. Leave `rank` out.")
    new = read_examples(data)
    kept = [] if keep is None else read_examples(keep, lines_are_prompts=True)
    _refuse_conflicts(new, kept)
    earlier_files = [] if adapter is None else taught_files(adapter, data, is_replaced=keep is not None)
    earlier = _without_prompts_of(new, [example for path in earlier_files for example in read_examples(path)])
    taught = [fingerprint(path, out) for path in (*earlier_files, data)]

    with staging(out) as draft:
        torch.manual_seed(seed)
        tuned, tokenizer = load(model, adapter, rank or RANK, four_bit, choose_device(device))
        longest = Writer(tuned, tokenizer).longest
        texts = _encoded(new, tokenizer, longest)
        are_answers = any(not isinstance(example.content, str) for example in new)
        settings = Settings.of(len(texts), are_answers, tuned.get_input_embeddings().embedding_dim, epochs)
        chosen: dict[str, Any] = {"learning_rate": learning_rate, "strength": strength}
        settings = replace(settings, **{name: value for name, value in chosen.items() if value is not None})

        named = _named_inputs(tuned, tokenizer, kept, earlier, longest)
        written, held_out = written_inputs(tuned, tokenizer, [one.content for one in new], settings.samples, seed)
        learned = _teach(tuned, texts, _mixed(written, named, seed), settings, seed)
        report = {
            "model": model,
            "data": taught,
            "examples": len(new),
            "settings": asdict(settings) | {"seed": seed},
            "learned": learned,
            **forgetting_report(tuned, held_out, tokenizer, worst=3),
        }
        passed = max_kl is None or report["kl"] <= max_kl
        tuned.save_pretrained(draft)
        (draft / REPORT).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
        report["out"] = str(publish(draft, out, passed))
    if not passed:
        raise CheckFailed(
            f"The KL divergence is {report['kl']:.3g}, past the `max_kl` of {max_kl:g}, so nothing was written to "
            f"{out}. The adapter is in {report['out']}. Try a higher `strength` or fewer `epochs`.",
            report,
        )
    return report


def _check_numbers(**numbers: float | None) -> None:
    for name, value in numbers.items():
        if value is not None and not (0 < value < math.inf or (name == "max_kl" and value == 0)):
            raise WarpeditError(f"`{name}` is {value!r}. Use a number above 0.")


def _prompt_key(example: Example) -> str:
    """Equal for two examples that differ only in their last answer."""
    content = example.content
    is_answered = not isinstance(content, str) and content[-1]["role"] == "assistant"
    return json.dumps(content[:-1] if is_answered else content)


def _without_prompts_of(new: Sequence[Example], others: Sequence[Example]) -> list[Example]:
    taught = set(map(_prompt_key, new))
    return [example for example in others if _prompt_key(example) not in taught]


def _refuse_conflicts(new: Sequence[Example], kept: Sequence[Example]) -> None:
    taught = set(map(_prompt_key, new))
    if both := [example.where for example in kept if _prompt_key(example) in taught]:
        raise WarpeditError(f"These prompts of `keep` are also taught. Remove each from one file:{listing(both, 10)}")


def _encoded(examples: Sequence[Example], tokenizer: Any, longest: int) -> list[Tokens]:
    """Prose is cut into pieces. A chat is never cut, since that would part an answer from its prompt."""

    def pieces(content: Any) -> list[Tokens]:
        text = encode(tokenizer, content)
        if len(text.ids) < 2 or set(text.labels[1:]) == {IGNORED}:
            raise WarpeditError("It has no token to learn.")
        if isinstance(content, str):
            return text.pieces(min(_TEXT_PIECE, longest))
        if len(text.ids) > longest:
            raise WarpeditError(f"It has {len(text.ids):,} tokens, and the model reads {longest:,}.")
        return [text]

    return [piece for some in each(((one.where, one.content) for one in examples), pieces) for piece in some]


def written_inputs(model: Any, tokenizer: Any, new: Sequence[Any], samples: int, seed: int) -> tuple[list, list]:
    """What the model writes, look-alikes of `new` included: batches to protect, and batches to measure on."""
    length = min(_WRITTEN_TOKENS, Writer(model, tokenizer).longest)
    with mixed_precision(device_of(model)):
        batches = sample_inputs(
            model, samples, length, tokenizer=tokenizer, like=new, tokens_per_batch=TOKENS_PER_BATCH, seed=seed
        )
    held_out = max(1, round(_HELD_OUT_SHARE * len(batches)))
    return batches[held_out:], batches[:held_out]


def _named_inputs(
    model: Any, tokenizer: Any, kept: Sequence[Example], earlier: Sequence[Example], longest: int
) -> list[Texts]:
    """The user's prompts with the model's answers, and the user's texts and earlier examples as they are."""

    def checked(chat: Any) -> Any:
        if len(encode_prompt(tokenizer, as_prompt(chat))) >= longest:
            raise WarpeditError(f"It is longer than the {longest:,} tokens that the model reads.")
        return chat

    texts = [example for example in kept if isinstance(example.content, str)]
    batches = list(batches_of(_encoded([*texts, *earlier], tokenizer, longest), TOKENS_PER_BATCH))
    if prompts := each(((one.where, one.content) for one in kept if not isinstance(one.content, str)), checked):
        length = min(_WRITTEN_TOKENS, longest)
        options = {"tokenizer": tokenizer, "prompts": prompts, "tokens_per_batch": TOKENS_PER_BATCH}
        batches += sample_inputs(model, 0, length, **options)
    return batches


def _mixed(written: list[Texts], named: list[Texts], seed: int) -> list[Texts]:
    """What the user named is repeated until it is about half of the batches."""
    repeats = max(1, len(written) // max(1, len(named)))
    return interleaved([written, named * repeats], torch.Generator().manual_seed(seed))


def _teach(model: Any, texts: list[Tokens], old: list[Texts], settings: Settings, seed: int) -> dict[str, Any]:
    """Train under a guard. Returns the measures of `recall` before and after, on a sample of `texts`."""
    pack = packer(model)
    scored = list(batches_of(Random(seed).sample(texts, min(len(texts), _MOST_SCORED)), TOKENS_PER_BATCH))
    old_per_step = math.ceil(len(old) / settings.steps)  # so that every prompt to keep is used
    before = recall(model, scored)

    def losses(step: list[Tokens]) -> Iterator[Tensor]:
        counted = sum(label != IGNORED for text in step for label in text.labels[1:])
        for batch in batches_of(step, _TOKENS_PER_PASS):
            yield token_loss(model, pack(batch), reduction="sum") / counted
        for _ in range(old_per_step):
            yield guard.loss() / old_per_step

    steps = shuffled_steps(texts, settings.batch_size, settings.steps, seed)
    with mixed_precision(device_of(model)):
        guard = protect_adapter(model, map(pack, old), strength=settings.strength)
        train(model, steps, settings.learning_rate, losses)
    return {"before": before, "after": recall(model, scored)}
