"""The study of forgetting.py on language models."""

import copy
from functools import cached_property
from typing import Any

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.measure.forgetting.studies import Batch, Study, mean
from warpedit import sample_inputs

# The Hub id, and the path of the list of blocks.
LANGUAGE_MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "transformer.h"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", "model.layers"),
}


class LastBlocks(nn.Module):
    """A language model from the output of its frozen blocks to the logits of all words, or of the `words` given."""

    def __init__(self, body: Any, embedding: Tensor) -> None:
        super().__init__()
        # Centring changes no probability, and keeps precision in GPT-2's logits, which are near -100.
        self.body, self.embedding = body, nn.Parameter(embedding - embedding.mean(0), requires_grad=False)

    def features(self, x: Tensor) -> Tensor:
        return self.body(inputs_embeds=x, use_cache=False).last_hidden_state

    def forward(self, x: Tensor, words: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        return F.linear(self.features(x), self.embedding if words is None else self.embedding[words], offsets)


class Language(Study):
    """A language model learns Shakespeare. Old knowledge is its own samples, Wikipedia and banking questions.

    Every method trains through a softmax sampled from about WORDS words. Every result is from the whole softmax.
    """

    BLOCKS, LENGTH, STEPS, TEXTS_PER_STEP, SAMPLES, WORDS = 2, 64, 16, 3, 64, 4096
    HELD_OUT = (("new", 12), ("wikipedia", 12), ("banking", 4))

    @cached_property
    def whole(self) -> Any:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODELS[self.name][0], dtype=torch.float32)
        return model.eval().requires_grad_(False)

    @cached_property
    def tail(self) -> LastBlocks:
        body = copy.deepcopy(self.whole.base_model)
        body.set_input_embeddings(None)
        del body.get_submodule(LANGUAGE_MODELS[self.name][1].partition(".")[2])[: -self.BLOCKS]
        if hasattr(body, "wpe"):  # the frozen blocks have seen the positions
            body.wpe.weight.zero_()
        return LastBlocks(body, self.whole.get_output_embeddings().weight).eval()

    @property
    def layers(self) -> list[str]:
        matrices = [name for name, weight in self.tail.named_parameters() if weight.ndim == 2]
        return [name.removesuffix(".weight") for name in matrices if any(map(str.isdigit, name.split(".")))]

    def model(self) -> LastBlocks:
        return copy.deepcopy(self.tail, {id(self.tail.embedding): self.tail.embedding})

    @cached_property
    def old(self) -> list[Batch]:
        return self.stored(f"{self.seed}-old", lambda: [self._for_training(some) for some in self._samples[:-1]])

    @cached_property
    def wikipedia(self) -> list[Batch]:
        """Real text to calibrate on, in place of the samples. It is part of the "valid" split."""
        return self._training_batches("wikipedia", "valid", self.SAMPLES, 4)

    def tasks(self, count: int) -> list[list[Batch]]:
        if count != 1:
            raise SystemExit("The language models have one task. Use --model resnet18 for several.")
        return [self._training_batches("new", "train", self.STEPS * self.TEXTS_PER_STEP, self.TEXTS_PER_STEP)]

    @torch.no_grad()
    def measure(self, model: Any, tasks: int) -> dict[str, float]:
        """The new loss, and for each old text the rise in loss and the divergence from the original model."""
        found: dict[str, float] = {}
        for name, originals in self._originals.items():
            losses, rises, divergences = [], [], []
            for batch, (features, before) in zip(self._held_out[name], originals, strict=True):
                # From the change of the logits, so that rounding is relative to that change.
                change = F.linear((model.features(batch["x"]) - features).flatten(0, 1), self.tail.embedding)
                labels = batch["labels"].reshape(-1, 1)
                at_label, expected = change.gather(1, labels)[:, 0], (before * change).sum(1)
                normaliser = change.exp_().mul_(before).sum(1).log()
                rises.append((normaliser - at_label).mean())
                divergences.append((normaliser - expected).mean())
                losses.append(rises[-1] - before.gather(1, labels).log().mean())
            found |= {name: mean(losses)} if name == "new" else {name: mean(rises), f"{name}_kl": mean(divergences)}
        return found

    @cached_property
    def _samples(self) -> list[Batch]:
        """The last batch is held out."""

        def draw() -> list[Batch]:
            texts = [some["input_ids"] for some in sample_inputs(self.whole, self.SAMPLES, self.LENGTH, seed=self.seed)]
            return self._batches(torch.cat(texts), 4)

        return self.stored(f"{self.seed}-samples", draw)

    @cached_property
    def _held_out(self) -> dict[str, list[Batch]]:
        def texts() -> dict[str, list[Batch]]:
            return {name: self._batches(self._windows(name, self.split, count), 4) for name, count in self.HELD_OUT}

        return self.stored(f"{self.seed}-{self.split}", texts) | {"own": self._samples[-1:]}

    @cached_property
    def _originals(self) -> dict[str, list[tuple[Tensor, Tensor]]]:
        """The original model's features and probabilities for each held-out batch."""

        def original(batch: Batch) -> tuple[Tensor, Tensor]:
            features = self.tail.features(batch["x"])
            chances = F.linear(features, self.tail.embedding).softmax(-1).flatten(0, 1)
            return features, chances.div_(chances.sum(1, keepdim=True))  # softmax's own sum is off by 1e-5

        return {name: [*map(original, batches)] for name, batches in self._held_out.items()}

    def _windows(self, name: str, split: str, count: int) -> Tensor:
        """`count` stretches of a text that do not overlap, chosen by the seed."""

        def tokens() -> Tensor:
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODELS[self.name][0], model_max_length=10**9)
            return torch.tensor(tokenizer(self._text(name, split))["input_ids"])

        windows = self.stored(f"{name}-{split}-tokens", tokens).unfold(0, self.LENGTH, self.LENGTH)
        return windows[self.shuffled(len(windows))[:count]]

    def _text(self, name: str, split: str) -> str:
        if name == "wikipedia":
            return (self.data / "wikitext2" / f"{split}.txt").read_text(encoding="utf-8")
        if name == "banking":
            table = pq.read_table(self.data / "banking77" / ("test.parquet" if split == "test" else "train.parquet"))
            rows = torch.randperm(len(table), generator=torch.Generator().manual_seed(0))
            return "\n".join(table["text"].take(rows.numpy()).to_pylist())
        plays = (self.data / "shakespeare" / "input.txt").read_text(encoding="utf-8")
        first, last = {"train": (0, 8), "valid": (8, 9), "test": (9, 10)}[split]
        return plays[len(plays) * first // 10 : len(plays) * last // 10]

    def _batches(self, ids: Tensor, size: int) -> list[Batch]:
        """The frozen blocks' output for each token but the last, and the tokens that follow."""
        frozen = len(self.whole.get_submodule(LANGUAGE_MODELS[self.name][1])) - self.BLOCKS
        outputs = (self.whole.base_model(some[:, :-1], output_hidden_states=True) for some in ids.split(16))
        hidden = torch.cat([some.hidden_states[frozen] for some in outputs])
        return [
            {"x": x, "labels": labels} for x, labels in zip(hidden.split(size), ids[:, 1:].split(size), strict=True)
        ]

    def _training_batches(self, name: str, split: str, count: int, size: int) -> list[Batch]:
        def compute() -> list[Batch]:
            return [self._for_training(batch) for batch in self._batches(self._windows(name, split, count), size)]

        return self.stored(f"{self.seed}-{name}-{split}-training", compute)

    def _for_training(self, batch: Batch) -> Batch:
        """Keeps the labels and a sample of the other words, each counted by the inverse of its chance to be kept.

        That estimates the softmax's sum without bias, at a tenth of the cost of the whole vocabulary.
        """
        likelihood = self.log_probabilities(self.tail, {"x": batch["x"]}).mul_(2).exp_().sum(0).sqrt()
        if len(likelihood) <= self.WORDS:
            return batch
        chance = likelihood
        for _ in range(30):
            chance = (chance * self.WORDS / chance.sum()).clamp(max=1)
        chance[batch["labels"]] = 1
        draws = torch.rand(len(chance), generator=torch.Generator().manual_seed(int(batch["labels"].sum())))
        words = (draws < chance).nonzero()[:, 0]
        labels = torch.searchsorted(words, batch["labels"].contiguous())
        return batch | {"words": words, "offsets": -chance[words].log(), "labels": labels}
