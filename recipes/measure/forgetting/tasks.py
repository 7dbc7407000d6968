"""The benchmark's tasks. Each gives a model, old inputs, training steps, and the measures of a trained model."""

import copy
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from io import BytesIO
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any

import pyarrow.parquet as pq
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from warpedit import sample_inputs
from warpedit.finetuning.finetune import Settings, written_inputs
from warpedit.finetuning.packing import packed
from warpedit.finetuning.training import recall, shuffled_steps, token_loss
from warpedit.rotation.anchor import answer
from warpedit.rotation.batches import as_batch
from warpedit.rotation.sampling import interleaved
from warpedit.rotation.texts import Tokens, as_example, batches_of, collate, encode, encode_text
from warpedit.rotation.views import weight_attribute

RECIPES = Path(__file__).parents[2]
SPLITS = ("valid", "test")


@dataclass
class Task:
    """A trained model is measured on two splits: "valid", which chooses among a method's runs, and "test"."""

    data: Path
    cache: Path
    seed: int = 0

    steps = 200

    @property
    def layers(self) -> list[str]:
        """The layers that LoRA adapts: every matrix but the head."""
        names = [name for name, module in self.base.named_modules() if weight_attribute(module)]
        return names[:-1]

    @cached_property
    def base(self) -> Any:
        raise NotImplementedError

    @cached_property
    def old(self) -> list[Any]:
        """What the methods may protect."""
        raise NotImplementedError

    def new(self) -> list[Any]:
        """A batch for each step."""
        raise NotImplementedError

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        raise NotImplementedError

    def replay_loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self.loss(model, batch)

    def measure(self, model: nn.Module, split: str) -> dict[str, float]:
        raise NotImplementedError

    def model(self) -> Any:
        return copy.deepcopy(self.base)

    def stored(self, name: str, compute: Callable[[], Any]) -> Any:
        """Computed once for all the runs of a sweep."""
        path = self.cache / f"{name}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(compute(), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path, weights_only=False)

    @property
    def name(self) -> str:
        return f"{type(self).__name__}-{self.seed}"

    def drift(self, model: nn.Module, name: str, batches: Iterable[Any]) -> tuple[float, float]:
        """The KL divergence from the base model, and the share of top answers that are the same."""
        batches = [as_batch(batch) for batch in batches]
        originals = vars(self).setdefault("_originals", {})
        divergences = []
        same = []
        with torch.no_grad():
            if name not in originals:
                originals[name] = [answer(self.base, batch).logits.log_softmax(1) for batch in batches]
            for batch, before in zip(batches, originals[name], strict=True):
                after = answer(model, batch).logits.log_softmax(1)
                divergences.append(F.kl_div(after, before, log_target=True, reduction="none").sum(1))
                same.append(after.argmax(1) == before.argmax(1))
        return float(torch.cat(divergences).mean()), float(torch.cat(same).float().mean())


class Language(Task):
    """Old knowledge is measured on Wikipedia, which no method sees."""

    checkpoint = "distilbert/distilgpt2"
    samples = 128
    length = 64
    scored_texts = 16

    @cached_property
    def base(self) -> Any:
        config = {"activation_function": "gelu_pytorch_tanh"} if "gpt2" in self.checkpoint else {}  # GPT-2's, faster
        model = AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=torch.float32, **config)
        return model.eval().requires_grad_(False)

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
        options: dict[str, Any] = {"tokens_per_batch": self.texts_per_step * self.length, "seed": self.seed}
        return self.stored(f"{self.name}-old", lambda: sample_inputs(self.base, self.samples, self.length, **options))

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
        lines = (RECIPES / "facts.jsonl").read_text(encoding="utf-8").splitlines()
        return [json.loads(line) for line in lines]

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
        questions = (Path(__file__).parent / "questions.txt").read_text(encoding="utf-8").splitlines()

        def answers(prompts: list[str]) -> list[dict[str, Tensor]]:
            options = {"tokenizer": self.tokenizer, "prompts": prompts, "tokens_per_batch": 512}
            return sample_inputs(self.base, 0, self.answer_length, **options)

        return self.stored(
            "Chat-ordinary", lambda: {split: answers(questions[start::2]) for start, split in enumerate(SPLITS)}
        )

    def new(self) -> list[Any]:
        steps = shuffled_steps(self.texts, self.settings.batch_size, self.settings.steps, self.seed)
        return [packed(collate(some)) for some in steps]

    def measure(self, model: nn.Module, split: str) -> dict[str, float]:
        kl, kept = self.drift(model, f"ordinary-{split}", map(packed, self.ordinary[split]))
        taught = map(packed, batches_of(self.texts, 512))
        return {"recalled": recall(model, taught)["recalled"], "kl": kl, "kept": kept}


class LastStage(nn.Module):
    """ResNet-18 from its last stage on. It gives the ImageNet logits, or centred cosines to the class `means`."""

    def __init__(self, resnet: Any) -> None:
        super().__init__()
        self.layer4 = resnet.layer4
        self.fc = resnet.fc

    def features(self, x: Tensor) -> Tensor:
        return self.layer4(x).mean((2, 3))

    def forward(self, x: Tensor, means: Tensor | None = None) -> Tensor:
        features = self.features(x)
        if means is None:
            return self.fc(features)
        centre = means.mean(0)
        return 16 * F.normalize(features - centre) @ F.normalize(means - centre).T


class Groceries(Task):
    """ResNet-18's last stage learns groceries, under a fixed cosine head. Old knowledge is its ImageNet answers."""

    checkpoint = "hf-hub:timm/resnet18.a1_in1k"
    size = 128
    classes = 30
    shots = 10
    scored_per_class = 8
    photos_per_step = 8
    old_photos = 256

    @cached_property
    def whole(self) -> Any:
        return timm.create_model(self.checkpoint, pretrained=True).eval().requires_grad_(False)

    @cached_property
    def base(self) -> Any:
        return LastStage(self.whole).eval()

    @cached_property
    def old(self) -> list[Any]:
        return [{"x": some} for some in self._everyday("old").split(self.photos_per_step)]

    def new(self) -> list[Any]:
        photos, labels = self._groceries("taught")
        generator = torch.Generator().manual_seed(self.seed)
        order = torch.cat([torch.randperm(len(photos), generator=generator) for _ in range(self.steps)])
        return [(photos[rows], labels[rows]) for rows in order.split(self.photos_per_step)[: self.steps]]

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        photos, labels = batch
        return F.cross_entropy(model(photos, self._means), labels)

    def replay_loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Old photos have no labels, so replay takes the base model's answers."""
        answers = vars(self).setdefault("_answers", {})
        if id(batch) not in answers:
            answers[id(batch)] = self.base(**batch).argmax(1)
        return F.cross_entropy(model(**batch), answers[id(batch)])

    @torch.no_grad()
    def measure(self, model: nn.Module, split: str) -> dict[str, float]:
        photos, labels = self._groceries(split)
        logits = torch.cat([model(some, self._means) for some in photos.split(64)])
        kl, kept = self.drift(model, split, self._everyday(split).split(64))
        accuracy = float((logits.argmax(1) == labels).float().mean())
        return {"loss": float(F.cross_entropy(logits, labels)), "accuracy": accuracy, "kl": kl, "kept": kept}

    @cached_property
    def _means(self) -> Tensor:
        photos, _ = self._groceries("taught")
        return self.base.features(photos).unflatten(0, (-1, self.shots)).mean(1)

    def _everyday(self, part: str) -> Tensor:
        start = self.old_photos * ("old", *SPLITS).index(part)
        rows = list(range(start, start + self.old_photos))
        return self.stored(f"everyday-{part}", lambda: self._hidden(self.data / "flickr1k" / "test.parquet", rows))

    def _groceries(self, part: str) -> tuple[Tensor, Tensor]:
        """Photos and their classes. The "taught" and "valid" ones come from the training set."""
        paths = {name: self.data / "grocery" / f"{name}.parquet" for name in ("train", "test")}
        rows = {name: _rows_by_class(path) for name, path in paths.items()}
        needed = self.shots + self.scored_per_class
        products = [product for product, own in rows["train"].items() if len(own) >= needed][: self.classes]
        source = "test" if part == "test" else "train"
        share = {"taught": slice(self.shots), "valid": slice(self.shots, needed), "test": slice(self.scored_per_class)}
        chosen = [rows[source][product][share[part]] for product in products]
        photos = self.stored(f"groceries-{part}", lambda: self._hidden(paths[source], list(chain(*chosen))))
        return photos, torch.tensor([label for label, own in enumerate(chosen) for _ in own])

    def _hidden(self, table: Path, rows: list[int]) -> Tensor:
        """The third stage's output for these rows of a table of photos."""
        prepare = timm.data.create_transform(self.size, interpolation="bicubic", crop_pct=0.95)
        files = pq.read_table(table)["image"].take(rows).to_pylist()
        photos = torch.stack([prepare(Image.open(BytesIO(file["bytes"])).convert("RGB")) for file in files])
        stages = nn.Sequential(*list(self.whole.children())[:7])
        return torch.cat([stages(some) for some in photos.split(16)])


def _rows_by_class(table: Path) -> dict[int, list[int]]:
    """Each class's rows, shuffled."""
    labels = pq.read_table(table, columns=["label"])["label"].to_pylist()
    rows: dict[int, list[int]] = {label: [] for label in sorted(set(labels))}
    for row in Random(0).sample(range(len(labels)), len(labels)):
        rows[labels[row]].append(row)
    return rows


TASKS = {"style": Style, "facts": Facts, "facts-with-prompts": FactsWithPrompts, "chat": Chat, "groceries": Groceries}
