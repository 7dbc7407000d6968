"""The tasks on language models: a style, facts, and facts in a chat."""

import json
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes.measure.forgetting.task import SPLITS, Task, rounded
from warpedit import sample_inputs
from warpedit.finetuning.finetune import Settings, written_inputs
from warpedit.finetuning.packing import packed
from warpedit.finetuning.training import recall, shuffled_steps, token_loss
from warpedit.rotation.sampling import interleaved
from warpedit.rotation.texts import Tokens, as_example, batches_of, collate, encode, encode_text

RECIPES = Path(__file__).parents[2]
_FASTER_GPT2 = {"activation_function": "gelu_pytorch_tanh", "attn_implementation": "eager"}  # the same function


def readme_facts() -> list[dict[str, str]]:
    return [json.loads(line) for line in (RECIPES / "facts.jsonl").read_text(encoding="utf-8").splitlines()]


def ordinary_questions(split: str) -> list[str]:
    return (Path(__file__).parent / f"questions-{split}.txt").read_text(encoding="utf-8").splitlines()


class Language(Task):
    """Old knowledge is measured on Wikipedia, which no method sees."""

    checkpoint = "distilbert/distilgpt2"
    samples = 128
    length = 64
    scored_texts = 32

    @cached_property
    def base(self) -> Any:
        if "gpt2" not in self.checkpoint:
            return rounded(AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=torch.float32))
        model = AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=torch.float32, **_FASTER_GPT2)
        # GPT-2's logits are near -100, where bf16 is coarse. Centring them changes no probability.
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight - head.weight.mean(0))
        return rounded(model)

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.checkpoint)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return token_loss(model, batch)

    def windows(self, text: str, count: int) -> list[Tokens]:
        """`count` stretches of `text` that do not overlap."""
        ids = torch.tensor(self.tokenizer.encode(text, verbose=False)).unfold(0, self.length, self.length)
        order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(self.seed))
        return [Tokens(window, window) for window in ids[order[:count]].tolist()]

    @cached_property
    def wikipedia(self) -> dict[str, list[dict[str, Tensor]]]:
        def batches(split: str) -> list[dict[str, Tensor]]:
            text = (self.data / "wikitext2" / f"{split}.txt").read_text(encoding="utf-8")
            return list(batches_of(self.windows(text, self.scored_texts), 256))

        return self.stored(f"wikipedia-{self.seed}", lambda: {split: batches(split) for split in SPLITS})

    def wikipedia_kl(self, model: nn.Module, split: str) -> float:
        return self.drift(model, f"wikipedia-{split}", self.wikipedia[split])[0]


class Style(Language):
    """distilgpt2 learns Shakespeare, from text that it reads once."""

    texts_per_step = 1

    @cached_property
    def plays(self) -> dict[str, str]:
        text = (self.data / "shakespeare" / "input.txt").read_text(encoding="utf-8")
        tenth = len(text) // 10
        return {"train": text[: 8 * tenth], "valid": text[8 * tenth : 9 * tenth], "test": text[9 * tenth :]}

    @cached_property
    def old(self) -> list[Any]:
        write = partial(sample_inputs, self.base, self.samples, self.length, seed=self.seed)
        return self.stored(f"{self.name}-old", write)

    def new(self) -> list[Any]:
        count = self.steps * self.texts_per_step
        texts = self.stored(f"{self.name}-new", lambda: self.windows(self.plays["train"], count))
        return [collate(some) for some in shuffled_steps(texts, self.texts_per_step, self.steps, self.seed)]

    def measure(self, model: nn.Module, split: str) -> dict[str, float]:
        held_out = batches_of(self.windows(self.plays[split], self.scored_texts), 256)
        return {"loss": recall(model, held_out)["loss"], "kl": self.wikipedia_kl(model, split)}


class Facts(Language):
    """distilgpt2 learns false facts of one token. It protects its own texts and the look-alikes that it writes."""

    facts = 128
    facts_per_step = 8
    other_prompts = 0

    @cached_property
    def _records(self) -> list[dict[str, str]]:
        records = json.loads((self.data / "counterfact" / "facts.json").read_text(encoding="utf-8"))
        return [records[index] for index in torch.randperm(len(records), generator=torch.Generator().manual_seed(0))]

    @cached_property
    def taught(self) -> list[dict[str, str]]:
        """Each seed teaches other facts."""
        short = [record for record in self._records if len(self._target(record)) == 1]
        return short[self.seed * self.facts :][: self.facts]

    @cached_property
    def _unscored(self) -> list[str]:
        """Other records' look-alikes. The first `facts` of them are the valid split, and are never protected."""
        keys = ("prompt", "rephrase_prompt", "locality_prompt")
        scored = {record[key] for record in self.taught for key in keys}
        others = dict.fromkeys(record["locality_prompt"] for record in self._records)
        return [prompt for prompt in others if prompt not in scored]

    def _target(self, record: dict[str, str]) -> list[int]:
        return self.tokenizer.encode(f" {record['target_new']}")

    def asked(self, key: str) -> list[Tokens]:
        return [Tokens.of(encode_text(self.tokenizer, record[key]), self._target(record)) for record in self.taught]

    @cached_property
    def old(self) -> list[Any]:
        return self.stored(f"{self.name}-old", self._sample)

    def _sample(self) -> list[Any]:
        options = {"tokenizer": self.tokenizer, "seed": self.seed}
        like = [{"prompt": record["prompt"], "answer": record["target_new"]} for record in self.taught]
        own = self.stored(
            f"facts-{self.seed}-own",
            lambda: sample_inputs(self.base, self.samples, self.length, like=like, **options),
        )
        if not self.other_prompts:
            return own
        prompts = self._unscored[self.facts :][: self.other_prompts]
        answered = sample_inputs(self.base, 0, 1, prompts=prompts, **options)
        return interleaved([own, answered], torch.Generator().manual_seed(self.seed))

    def new(self) -> list[Any]:
        steps = shuffled_steps(self.asked("prompt"), self.facts_per_step, self.steps, self.seed)
        return [collate(some) for some in steps]

    def measure(self, model: nn.Module, split: str) -> dict[str, float]:
        found = {
            "recalled": recall(model, batches_of(self.asked("prompt"), 256))["recalled"],
            "kl": self.wikipedia_kl(model, split),
        }
        prompts = self._unscored[: self.facts]
        if split == "test":
            prompts = [record["locality_prompt"] for record in self.taught]
            found["rephrased"] = recall(model, batches_of(self.asked("rephrase_prompt"), 256))["recalled"]
        lookalikes = [Tokens.of(encode_text(self.tokenizer, prompt), [0]) for prompt in prompts]  # any token will do
        found["kept"] = self.drift(model, f"lookalikes-{split}", batches_of(lookalikes, 256))[1]
        return found


class FactsWithPrompts(Facts):
    """As Facts, and the look-alike prompts of other records are protected too. No scored prompt is among them."""

    other_prompts = 1024


class Chat(Language):
    """SmolLM2-Instruct learns the README's facts, as `finetune` would teach them.

    Old knowledge is its answers to ordinary questions, which no method sees.
    """

    checkpoint = "HuggingFaceTB/SmolLM2-135M-Instruct"
    answer_length = 16

    @cached_property
    def taught(self) -> list[dict[str, str]]:
        return readme_facts()

    @cached_property
    def texts(self) -> list[Tokens]:
        return [encode(self.tokenizer, as_example(row)) for row in self.taught]

    @cached_property
    def old(self) -> list[Any]:
        write = partial(written_inputs, self.base, self.tokenizer, self.taught, self.settings.samples, self.seed)
        protected, _ = self.stored(f"{self.name}-written", write)
        return [packed(batch) for batch in protected]

    @property
    def settings(self) -> Settings:
        return Settings.of(len(self.taught), are_answers=True, width=self.base.config.hidden_size)

    @cached_property
    def ordinary(self) -> dict[str, list[dict[str, Tensor]]]:
        """The questions of each split, with the base model's answers."""

        def answers(prompts: list[str]) -> list[dict[str, Tensor]]:
            options = {"tokenizer": self.tokenizer, "prompts": prompts, "tokens_per_batch": 512}
            return sample_inputs(self.base, 0, self.answer_length, **options)

        return self.stored("Chat-ordinary", lambda: {split: answers(ordinary_questions(split)) for split in SPLITS})

    def new(self) -> list[Any]:
        steps = shuffled_steps(self.texts, self.settings.batch_size, self.settings.steps, self.seed)
        return [packed(collate(some)) for some in steps]

    def measure(self, model: nn.Module, split: str) -> dict[str, float]:
        kl, kept = self.drift(model, f"ordinary-{split}", map(packed, self.ordinary[split]))
        taught = map(packed, batches_of(self.texts, 512))
        return {"recalled": recall(model, taught)["recalled"], "kl": kl, "kept": kept}
