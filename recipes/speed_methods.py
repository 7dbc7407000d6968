"""The parts of speed.py that load a model. Each runs in its own process, so that its peak memory is its own.

python recipes/speed_methods.py METHOD SCRATCH
"""

import json
import logging
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paper_layers
import photo_folders
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from warpedit.editing.state import State
from warpedit.sessions.learner import Learner

from warpedit import Editor
from warpedit.backbones.loading import read_stock
from warpedit.data.items import Items, checked
from warpedit.data.sources import read_items
from warpedit.heads import Head, PrototypeHead
from warpedit.records import PAPER_TUNING
from warpedit.rotation.subspace import Subspace
from warpedit.sessions.encoder import Memo, chunks
from warpedit.sessions.prefix import trainable
from warpedit.sessions.protection import Protection
from warpedit.sessions.samples import ItemSamples, Samples, spread_over_classes
from warpedit.store.workspace import Workspace

BASE_CLASSES, WAYS = 41, 5


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = clock()
    result = work()
    return clock() - started, result


class StepClock(logging.Handler):
    """Reads the time of each tuning step off the learner's progress records."""

    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []
        logging.getLogger("warpedit.progress").addHandler(self)
        logging.getLogger("warpedit.progress").setLevel(logging.DEBUG)

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Tuning"):
            self.ends.append(clock())

    def step(self) -> float:
        return statistics.median(b - a for a, b in zip(self.ends, self.ends[1:], strict=False))


class LoraLearner(Learner):
    """The same session and prefix cache, with PEFT's rank-8 adapters under AdamW in place of the weights."""

    def adapt(self, samples: Samples) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        self.adapters: list[Tensor] = []
        self.prepare(samples)
        inject_adapter_in_model(LoraConfig(r=8, target_modules=[layer.name for layer in self.layers]), self.model)
        self.adapters = [weight for name, weight in self.model.eval().named_parameters() if "lora_" in name]
        self.encoder = None
        self.prepare(samples)

    def _weights(self) -> list[Tensor]:
        return self.adapters

    def _tune(self, samples: Samples, head: Head, memo: Memo | None) -> list[float]:
        from warpedit.progress import track

        encoder, logits, losses = self.prepare(samples), self._training_logits(head), []
        optimizer = torch.optim.AdamW(self.adapters, 1e-3)
        for step in track(range(self.tuning.steps), "Tuning"):
            pairs = [(index, (step + 1) % head.views) for index in range(len(samples.labels))]
            with trainable(self.model, self.adapters):
                features = encoder.finish(encoder.records(samples, pairs, memo))
                loss = F.cross_entropy(logits(features), self._labels(samples, pairs))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        return losses


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.options = scratch, json.loads((scratch / "options.json").read_bytes())
        self.corpus = photo_folders.catalogue_data(Path(self.options["data"]))

    def prepare(self) -> dict[str, Any]:
        """A base head from seven photos a class, which all methods share, and the folders."""
        base, new = range(BASE_CLASSES), range(BASE_CLASSES, BASE_CLASSES + WAYS)
        photo_folders.write(self.corpus, "train", new, "5", self.scratch / "new")
        photo_folders.write(self.corpus, "test", range(new.stop), "4", self.scratch / "test")
        photos = {n: [p.open() for p in self.corpus.train if p.label == n][:7] for n in self.corpus.names[: base.stop]}
        editor = Editor.create(self.options["model"], base=photos, image_size=self.options["image_size"])
        editor.save(self.scratch / "work")
        return {"threads": torch.get_num_threads(), "device": str(editor._state.learner.processes.device)}

    def load(self) -> None:
        state = State.open(Workspace.open(self.scratch / "work"))
        self.model, self.head, self.device = state.backbone, state.head, state.learner.processes.device
        self.prototypes = PrototypeHead(state.head.state()["sums"], torch.tensor(1.0), torch.tensor(1.0))
        stages = ["model.layer3", "model.layer4"]
        self.two_stages = stages if hasattr(self.model.model, "layer4") else "auto"
        known = set(self.corpus.names[:BASE_CLASSES])
        self.base = self._samples(Items([photo for photo in self.corpus.train if photo.label in known]))
        self.shots, self.test = (self._samples(read_items(self.scratch / name)) for name in ("new", "test"))

    def ours(self, learner_type: Any = Learner, **settings: Any) -> dict[str, Any]:
        learner = learner_type(self.model, **settings)
        learner.head = self.head
        if isinstance(learner, LoraLearner):
            learner.adapt(self.shots)
        setup, _ = timed(lambda: learner.protect_base(self.base))
        return self._session(learner) | {"setup": setup if learner.protection else None}

    def baseline(self) -> dict[str, Any]:
        chooser = Learner(self.model, tune="full", layers=self.two_stages)
        chooser.prepare(self.shots)
        names, steps = [layer.name for layer in chooser.layers], self.options["steps"]
        some = self.base.subset(spread_over_classes(self.base.labels, self.options["setup_photos"]))
        head, factor = self.prototypes, len(self.base.labels) / len(some.labels)

        def loss(inputs: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(head.training_logits(self.device, 16)(self.model(inputs)), labels)

        gather, moments = timed(
            lambda: paper_layers.second_moments(self.model, names, (x for x, _ in self._batches(some)))
        )
        solve, layers = timed(lambda: paper_layers.rotate(self.model, moments))
        moments.clear()
        scoring, scores = timed(lambda: paper_layers.score(layers, loss, self._batches(some)))
        masking, _ = timed(lambda: paper_layers.grow_masks(layers, scores, 0.1))
        shared = {f"{n}/{key}": getattr(one, key).clone() for n, one in layers.items() for key in ("U", "mask")}

        started = clock()
        ((inputs, labels),) = self._batches(self.shots)
        with torch.no_grad():
            head = head.updated(self.model(inputs).cpu()[:, None], labels.cpu())
        tuning, _ = timed(lambda: paper_layers.tune(layers, loss, inputs, labels, steps, 0.01))
        singly = zip(inputs.split(1), labels.split(1), strict=True)
        paper_layers.grow_masks(layers, paper_layers.score(layers, loss, singly), 0.1)
        session = clock() - started + tuning / steps * (PAPER_TUNING.steps - steps)

        shared |= {f"{name}/weight": one.folded() for name, one in layers.items()}
        safetensors.torch.save_file({k: v.contiguous() for k, v in shared.items()}, self.scratch / "paper.safetensors")
        for name, one in layers.items():
            one.layer.weight.copy_(shared[f"{name}/weight"])
            self.model.set_submodule(name, one.layer)
        chooser.head = head
        return {
            "session": session,
            "step": tuning / steps,
            "setup": factor * (gather + scoring) + solve + masking,
            "accuracy": chooser.evaluate(self.test)["accuracy"] if steps == PAPER_TUNING.steps else None,
            "state_mb": sum(one.U.nbytes + one.mask.nbytes for one in layers.values()) / 1e6,
            "bases_mb": sum(one.U.nbytes for one in layers.values()) / 1e6,
        }

    def paper(self) -> dict[str, Any]:
        """Our paper-exact setting, from the baseline's bases and masks, so that the weights can be compared."""
        changes = {"layers": self.two_stages, "steps": self.options["steps"], "precision": "float32"}
        learner = Learner(self.model, head="prototype", **PAPER_TUNING.model_dump() | changes)
        learner.prepare(self.shots)
        theirs = safetensors.torch.load_file(self.scratch / "paper.safetensors", device=str(self.device))
        spaces = {
            one.name: Subspace(one.view, theirs[f"{one.name}/U"][None], None, self.device) for one in learner.layers
        }
        for name, space in spaces.items():
            space.mask = theirs[f"{name}/mask"][None]
        learner.head, learner.protection = self.prototypes, Protection(learner.layers, spaces)
        start = torch.cat([layer.weight.flatten() for layer in learner.layers])
        result = self._session(learner)
        ours = torch.cat([layer.weight.flatten() for layer in learner.layers])
        expected = torch.cat([theirs[f"{layer.name}/weight"].flatten() for layer in learner.layers])
        if left := PAPER_TUNING.steps - learner.tuning.steps:
            result |= {"session": result["session"] + left * result["step"], "accuracy": None}
        return result | {
            "setup": None,
            "weight_difference": float((ours - expected).norm() / (expected - start).norm()),
        }

    @torch.no_grad()
    def inference(self) -> dict[str, Any]:
        """`predict` against the stock library on the same files, and the export against the untouched model."""
        editor, files = Editor.load(self.scratch / "work"), sorted((self.scratch / "test").glob("*/*"))[:64]
        editor.export(self.scratch / "export")
        self.device = editor._state.learner.processes.device
        folded = read_stock(self.scratch / "export").to(self.device)
        stock = read_stock(self.options["model"], self.options["image_size"]).to(self.device)
        pixels = stock.probe(1).to(self.device)

        def stock_predict() -> None:
            for batch in chunks(files, 32):
                prepared = torch.stack([stock.prepare(Image.open(file).convert("RGB")) for file in batch])
                stock.logits(prepared.to(self.device)).softmax(1).topk(2)

        def ratio(ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> float:
            return statistics.median(timed(ours)[0] / timed(theirs)[0] for _ in range(rounds))

        return {
            "predict_throughput": 1 / ratio(lambda: editor.predict(files), stock_predict, 3),
            "folded_latency": ratio(lambda: folded.logits(pixels), lambda: stock.logits(pixels), 41),
        }

    def _session(self, learner: Learner) -> dict[str, Any]:
        steps = StepClock()
        session, _ = timed(lambda: learner.fit_session(self.shots))
        protection = learner.protection
        bases = sum(tensor.nbytes for tensor in protection.bases().values()) if protection else 0
        others = protection.masks().values() if protection else getattr(learner, "adapters", [])
        return {
            "session": session,
            "step": steps.step(),
            "accuracy": learner.evaluate(self.test)["accuracy"],
            "state_mb": (bases + sum(tensor.nbytes for tensor in others)) / 1e6,
            "bases_mb": bases / 1e6,
            "bf16": learner.prepare(self.shots).bf16,
        }

    def _samples(self, photos: Items) -> ItemSamples:
        items = checked(photos).items
        return ItemSamples(items, [self.corpus.names.index(photo.label or "") for photo in items], self.model)

    def _batches(self, samples: ItemSamples) -> list[tuple[Tensor, Tensor]]:
        return [
            (
                torch.cat([samples.inputs(i, [0]) for i in part]).to(self.device),
                samples.labels[list(part)].to(self.device),
            )
            for part in chunks(range(len(samples.labels)), PAPER_TUNING.score_batch)
        ]


if __name__ == "__main__":
    method, bench = sys.argv[1], Bench(Path(sys.argv[2]))
    if method not in ("prepare", "inference"):
        bench.load()
    variants: dict[str, Callable[[], dict[str, Any]]] = {
        "default": bench.ours,
        "default_float32": lambda: bench.ours(precision="float32"),
        "default_two_stages": lambda: bench.ours(layers=bench.two_stages),
        "unprotected": lambda: bench.ours(tune="full"),
        "lora": lambda: bench.ours(LoraLearner, tune="full"),
    }
    outcome = variants[method]() if method in variants else getattr(bench, method)()
    (bench.scratch / f"{method}.json").write_text(json.dumps(outcome))
