"""`finetune`: a file of examples in; a protected LoRA adapter and a report out."""

import hashlib
import json
import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from warpedit.encoders.sources import locate
from warpedit.encoders.transformers_files import quietly
from warpedit.errors import CheckFailed, WarpeditError, listing
from warpedit.finetuning.examples import Example, each, read_examples
from warpedit.finetuning.packing import Texts, packer
from warpedit.finetuning.training import recall, shuffled_steps, token_loss, train
from warpedit.rotation.adapter import STRENGTH, check_strength, protect_adapter
from warpedit.rotation.anchor import IGNORED
from warpedit.rotation.forgetting import forgetting_report
from warpedit.rotation.sampling import interleaved, sample_inputs
from warpedit.rotation.texts import Tokens, as_prompt, batches_of, encode, encode_prompt
from warpedit.rotation.writing import Writer
from warpedit.runtime import choose_device, has_native_bf16

logger = logging.getLogger(__name__)

REPORT = "report.json"
RANK = 16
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
        return cls(steps, batch_size, float(f"{rate:.2g}"), STRENGTH, samples=min(512, max(32, steps // 2)))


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
    earlier_files = [] if adapter is None else _taught_files(adapter, data, is_replaced=keep is not None)
    earlier = _without_prompts_of(new, [example for path in earlier_files for example in read_examples(path)])
    taught = [_fingerprint(path, out) for path in (*earlier_files, data)]

    with _staging(out) as draft:
        torch.manual_seed(seed)
        tuned, tokenizer = _load(model, adapter, rank or RANK, four_bit, choose_device(device))
        longest = Writer(tuned, tokenizer).longest
        texts = _encoded(new, tokenizer, longest)
        are_answers = any(not isinstance(example.content, str) for example in new)
        settings = Settings.of(len(texts), are_answers, tuned.get_input_embeddings().embedding_dim, epochs)
        chosen = {"learning_rate": learning_rate, "strength": strength}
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
        report["out"] = str(_publish(draft, out, passed))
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


def _fingerprint(path: Path, out: Path) -> dict[str, str]:
    """How a later run finds a file again. The adapter's folder may be shared, so it holds none of the examples."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        place = os.path.relpath(path.resolve(), out.resolve())
    except ValueError:  # another drive
        place = str(path.resolve())
    return {"path": Path(place).as_posix(), "sha256": digest}


def _taught_files(adapter: Path, data: Path, is_replaced: bool) -> list[Path]:
    """The files that `adapter` was taught, but `data`. If `is_replaced`, the user names what must stay."""
    if not (adapter / "adapter_config.json").is_file():
        raise WarpeditError(f"{adapter} has no adapter_config.json. Give the folder of a PEFT adapter as `adapter`.")
    try:
        entries = json.loads((adapter / REPORT).read_bytes())["data"]
        recorded = {(adapter / entry["path"]).resolve(): entry["sha256"] for entry in entries}
    except (OSError, ValueError, KeyError, TypeError):
        if not is_replaced:
            logger.warning("%s does not say what it was taught. Give its prompts as `keep` to protect them.", adapter)
        return []
    recorded.pop(data.resolve(), None)
    found = [path for path in recorded if path.is_file() and _fingerprint(path, adapter)["sha256"] == recorded[path]]
    if len(found) < len(recorded) and not is_replaced:
        lost = [path for path in recorded if path not in found]
        raise WarpeditError(
            f"{adapter} was taught files that have moved or changed, so it would forget them. "
            f"Give their examples as `keep`:{listing(lost)}"
        )
    return found


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A folder beside `out`. It is made first, so that a place that cannot be written is known before training."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise WarpeditError(f"{out} exists and is not an empty folder. Choose another `out`.")
    parent = out.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".finetune-", dir=parent) as folder:
        yield Path(folder, "adapter")


def _publish(draft: Path, out: Path, passed: bool) -> Path:
    """Move `draft` to `out`, or to a free name beside it if it failed its check or `out` has been filled since."""
    place = out.resolve()
    if passed and not (place.exists() and (not place.is_dir() or any(place.iterdir()))):
        if place.exists():
            for file in draft.iterdir():
                file.rename(place / file.name)
        else:
            draft.rename(place)
        return out
    stem = f"{place.name}-{'new' if passed else 'rejected'}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return draft.rename(next(place.with_name(name) for name in names if not place.with_name(name).exists()))


def _load(name: str, adapter: Path | None, rank: int, four_bit: bool, device: torch.device) -> tuple[Any, Any]:
    source = locate(name)
    dtype = torch.bfloat16 if device.type == "cuda" and has_native_bf16(device) else torch.float32
    options: dict[str, Any] = {"revision": source.revision, "trust_remote_code": False}
    try:
        with quietly():
            tokenizer = AutoTokenizer.from_pretrained(source.name, **options)
            if four_bit:
                options["quantization_config"] = _four_bit_config(dtype)
            base, loading = AutoModelForCausalLM.from_pretrained(
                source.name, dtype=dtype, device_map=device, output_loading_info=True, **options
            )
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise WarpeditError(f"{name} cannot be loaded as a causal language model: {reason}") from error
    if loading["missing_keys"] or not getattr(base.config, "is_decoder", True):
        raise WarpeditError(f"{name} was not trained as a causal language model. Give one that writes text.")
    if adapter is None:
        is_transposed = any(type(module).__name__ == "Conv1D" for module in base.modules())
        config = LoraConfig(
            r=rank, lora_alpha=RANK, target_modules="all-linear", fan_in_fan_out=is_transposed, task_type="CAUSAL_LM"
        )
        return get_peft_model(base, config, revision=source.revision), tokenizer
    return _with_adapter(base, adapter, name), tokenizer


def _four_bit_config(dtype: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def _with_adapter(base: Any, adapter: Path, name: str) -> Any:
    try:
        model = PeftModel.from_pretrained(base, str(adapter), is_trainable=True)
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise WarpeditError(f"The adapter {adapter} does not fit {name}: {reason}") from error
    trained_on = json.loads((adapter / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    if trained_on and Path(trained_on).name != Path(base.name_or_path).name:
        logger.warning("%s was trained on %s, and this model is %s.", adapter, trained_on, name)
    return model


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
    guard = protect_adapter(model, map(pack, old), strength=settings.strength)
    before = recall(model, scored)

    def losses(step: list[Tokens]) -> Iterator[Tensor]:
        counted = sum(label != IGNORED for text in step for label in text.labels[1:])
        for batch in batches_of(step, _TOKENS_PER_PASS):
            yield token_loss(model, pack(batch), reduction="sum") / counted
        yield guard.loss()

    train(model, shuffled_steps(texts, settings.batch_size, settings.steps, seed), settings.learning_rate, losses)
    return {"before": before, "after": recall(model, scored)}
