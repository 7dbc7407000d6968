"""DistilBERT learns new intents of BANKING77 under transformers.Trainer, with and without `protect`."""

import copy
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
import transformers
from sklearn.linear_model import LogisticRegression

from warpedit import fold_model, protect, rotate_model

MODEL = "distilbert/distilbert-base-uncased"
LAYERS = ["distilbert.transformer.layer.5"]


def compare(data: Path, old: int, new: int, per_class: int, steps: int) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    collate = transformers.DataCollatorWithPadding(tokenizer)

    def examples(split: str, classes: range, most: int) -> list[dict[str, Any]]:
        seen: Counter[int] = Counter()
        rows = [row for row in pq.read_table(data / f"{split}.parquet").to_pylist() if row["label"] in classes]
        kept = [row for row in rows if seen.update([row["label"]]) or seen[row["label"]] <= most]
        return sorted(({**tokenizer(r["text"]), "labels": r["label"]} for r in kept), key=lambda r: len(r["input_ids"]))

    def batches(rows: list[dict[str, Any]]) -> list[Any]:
        return [collate(rows[start : start + 25]) for start in range(0, len(rows), 25)]

    groups = {"old": range(old), "new": range(old, old + new)}
    base = examples("train", groups["old"], per_class)
    shots = examples("train", groups["new"], 5)
    tests = {name: batches(examples("test", classes, per_class)) for name, classes in groups.items()}
    start = classifier(batches(base + shots), old + new)
    results = {"frozen": accuracies(start, tests)}
    for name, fraction in (("unprotected", 0.0), ("warp", 0.1)):
        model = rotate_model(copy.deepcopy(start), LAYERS, batches(base))
        if fraction:
            protect(model, batches(base), fraction)
        with tempfile.TemporaryDirectory() as folder:
            settings = transformers.TrainingArguments(
                folder, max_steps=steps, learning_rate=2e-4, per_device_train_batch_size=25, save_strategy="no"
            )
            transformers.Trainer(model, settings, data_collator=collate, train_dataset=shots).train()
        results[name] = accuracies(fold_model(model).cpu(), tests)
    return results


@torch.no_grad()
def classifier(batches: list[Any], classes: int) -> Any:
    """The pretrained encoder under a class-balanced logistic head."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=classes, seq_classif_dropout=0.0
    ).eval()
    # The checkpoint has no trained pre_classifier. This one lifts its input clear of the ReLU after it, an
    # offset that the head takes off again and that dropout would therefore wreck.
    torch.nn.init.eye_(model.pre_classifier.weight)
    model.pre_classifier.bias.fill_(10)
    features = torch.cat([model.distilbert(b["input_ids"], b["attention_mask"])[0][:, 0] for b in batches])
    labels = torch.cat([batch["labels"] for batch in batches])
    head = LogisticRegression(C=3, class_weight="balanced", max_iter=500).fit(features.double(), labels)
    model.classifier.weight.copy_(torch.from_numpy(head.coef_))
    model.classifier.bias.copy_(torch.from_numpy(head.intercept_ - 10 * head.coef_.sum(1)))
    return model


@torch.no_grad()
def accuracies(model: Any, tests: dict[str, list[Any]]) -> dict[str, float]:
    model.eval()
    hits = {name: [model(**b).logits.argmax(1) == b["labels"] for b in batches] for name, batches in tests.items()}
    return {name: float(torch.cat(parts).double().mean()) for name, parts in hits.items()}
