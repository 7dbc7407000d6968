"""The parts of speed.py that load a model. Each runs in its own process, so that its peak memory is its own.

python -m recipes.measure.cost.speed_methods METHOD SCRATCH
"""

import json
import logging
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from recipes.measure.cost import paper_layers, photo_folders
from warpedit import Editor
from warpedit.classifier.examples import Examples, Pool
from warpedit.classifier.fitting import HeadSpec, spread_over_classes
from warpedit.classifier.snapshot import Snapshot, Spaces
from warpedit.data.items import Items, checked
from warpedit.data.sources import read_items
from warpedit.encoders.loading import read_stock
from warpedit.heads import Head, PrototypeHead
from warpedit.lazy import Lazy
from warpedit.progress import track
from warpedit.records import PAPER_TUNING, Tuning
from warpedit.rotation.subspace import Subspace
from warpedit.tuning.encoder import Cache, Encoder, Memo, chunks
from warpedit.tuning.learning import learn, revise
from warpedit.tuning.plan import Plan
from warpedit.tuning.prefix import Prefix, find_split, trainable
from warpedit.tuning.protection import find_bases, grow_masks, with_mask
from warpedit.tuning.samples import ItemSamples
from warpedit.tuning.twins import twin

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
    """Reads the time of each tuning step off the progress records."""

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
        editor = Editor.create(self.options["model"], base=photos, base_epochs=0, image_size=self.options["image_size"])
        editor.save(self.scratch / "work")
        return {"threads": torch.get_num_threads(), "device": str(editor._version.plan.processes.device)}

    def load(self) -> None:
        version = Editor.load(self.scratch / "work")._version
        self.start, self.model, self.processes = version.snapshot, version.backbone, version.plan.processes
        self.device, self.head = self.processes.device, self.start.fitted_head()
        self.catalogue = self.start.catalogue.with_classes(self.corpus.names[BASE_CLASSES:][:WAYS], 1)
        self.prototypes = PrototypeHead(self.head.state()["sums"], torch.tensor(1.0), torch.tensor(1.0))
        stages = ["model.layer3", "model.layer4"]
        self.two_stages: Any = stages if hasattr(self.model.model, "layer4") else "auto"
        known = set(self.corpus.names[:BASE_CLASSES])
        self.base = self._samples(Items([photo for photo in self.corpus.train if photo.label in known]))
        self.shots, self.test = (self._samples(read_items(self.scratch / name)) for name in ("new", "test"))

    def ours(self, tune: str = "warp", **settings: Any) -> dict[str, Any]:
        plan, cache = self._plan("whitened", tune, Tuning(**settings)), Cache()

        def protect() -> Spaces:
            reader = plan.reader(self.model, cache)
            chosen = spread_over_classes(self.base.labels, plan.tuning.score_photos)
            return grow_masks(plan, reader, find_bases(plan, reader, self.base), self.base, self.head, chosen, 1)

        setup, spaces = timed(protect) if tune == "warp" else (None, {})
        return self._session(plan, replace(self.start, spaces=Lazy.of(spaces)))[0] | {"setup": setup}

    def lora(self) -> dict[str, Any]:
        """The same session and prefix cache, with PEFT's rank-8 adapters under AdamW in place of the weights."""
        from peft import LoraConfig, inject_adapter_in_model

        plan, model, shots = self._plan("whitened", "full", Tuning()), twin(self.model), self.shots
        inject_adapter_in_model(LoraConfig(r=8, target_modules=list(plan.layers)), model)
        adapters = [weight for name, weight in model.eval().named_parameters() if "lora_" in name]
        prefix = Prefix(model, find_split(model, adapters, self.model.probe(1).to(self.device)))
        encoder = Encoder(prefix, self.processes, plan.batch_size, plan.bf16, Memo(prefix.split), None)
        steps = StepClock()

        def head() -> Head:
            return self.head.updated(encoder.features(shots, Head.views, "Reading examples"), shots.labels)

        def session() -> Head:
            logits, optimizer = head().training_logits(), torch.optim.AdamW(adapters, 1e-3)
            for step in track(range(plan.tuning.steps), "Tuning"):
                records = encoder.records(shots, [(index, step + 1) for index in range(len(shots.labels))])
                with trainable(model, adapters):
                    F.cross_entropy(logits(encoder.finish(records)), shots.labels).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            return head()

        seconds, tuned = timed(session)
        return {
            "setup": None,
            "session": seconds,
            "step": steps.step(),
            "accuracy": self._accuracy(plan, model, tuned),
            "state_mb": sum(weight.nbytes for weight in adapters) / 1e6,
            "bases_mb": 0,
            "bf16": plan.bf16,
        }

    def baseline(self) -> dict[str, Any]:
        plan = self._plan("prototype", "full", Tuning(layers=self.two_stages))
        names, steps = list(plan.layers), self.options["steps"]
        some = self.base.subset(spread_over_classes(self.base.labels, self.options["setup_photos"]))
        head, factor = self.prototypes, len(self.base.labels) / len(some.labels)

        def loss(inputs: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(head.training_logits(16)(self.model(inputs)), labels)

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
            head = head.updated(self.model(inputs).cpu()[:, None], labels)
        tuning, _ = timed(lambda: paper_layers.tune(layers, loss, inputs, labels, steps, 0.01))
        singly = zip(inputs.split(1), labels.split(1), strict=True)
        paper_layers.grow_masks(layers, paper_layers.score(layers, loss, singly), 0.1)
        session = clock() - started + tuning / steps * (PAPER_TUNING.steps - steps)

        shared |= {f"{name}/weight": one.folded() for name, one in layers.items()}
        safetensors.torch.save_file({k: v.contiguous() for k, v in shared.items()}, self.scratch / "paper.safetensors")
        for name, one in layers.items():
            one.layer.weight.copy_(shared[f"{name}/weight"])
            self.model.set_submodule(name, one.layer)
        return {
            "session": session,
            "step": tuning / steps,
            "setup": factor * (gather + scoring) + solve + masking,
            "accuracy": self._accuracy(plan, self.model, head) if steps == PAPER_TUNING.steps else None,
            "state_mb": sum(one.U.nbytes + one.mask.nbytes for one in layers.values()) / 1e6,
            "bases_mb": sum(one.U.nbytes for one in layers.values()) / 1e6,
        }

    def paper(self) -> dict[str, Any]:
        """Our paper-exact setting, from the baseline's bases and masks, so that the weights can be compared."""
        changes = {"layers": self.two_stages, "steps": self.options["steps"], "precision": "float32"}
        plan = self._plan("prototype", "warp", PAPER_TUNING.model_copy(update=changes), compact=False)
        theirs = safetensors.torch.load_file(self.scratch / "paper.safetensors", device=str(self.device))
        spaces = {}
        for one in plan.layers_in(self.model):
            basis, mask = theirs[f"{one.name}/U"][None], theirs[f"{one.name}/mask"][None]
            spaces[one.name] = with_mask(Subspace(one.view, basis, None, self.device), mask)
        pool = Pool(Lazy.of(self.prototypes), [[] for _ in range(BASE_CLASSES)], range(BASE_CLASSES))
        before = revise(plan, replace(self.start, spaces=Lazy.of(spaces)), self.start.catalogue, Examples(pool=pool))
        result, after = self._session(plan, before)
        start, ours = (
            torch.cat([weight.flatten() for weight in plan.weights_in(one.backbone).values()])
            for one in (before, after)
        )
        expected = torch.cat([theirs[f"{name}/weight"].flatten() for name in plan.layers])
        if left := PAPER_TUNING.steps - plan.tuning.steps:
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
        self.device = editor._version.plan.processes.device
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

    def _plan(self, head: str, tune: str, tuning: Tuning, compact: bool = True) -> Plan:
        plan = Plan.make(self.model, self.model.probe(1), HeadSpec(head), tune, tuning, self.processes, compact=compact)
        plan.split()  # found once for all sessions, so it is not timed
        return plan

    def _session(self, plan: Plan, before: Snapshot) -> tuple[dict[str, Any], Snapshot]:
        steps = StepClock()
        session, lesson = timed(lambda: learn(plan, before, self.catalogue, self.shots, 1))
        after, spaces = lesson.snapshot, lesson.snapshot.spaces().values()
        bases = sum(space.U.nbytes for space in spaces)
        return {
            "session": session,
            "step": steps.step(),
            "accuracy": self._accuracy(plan, after.backbone, after.fitted_head()),
            "state_mb": (bases + sum(space.mask.nbytes for space in spaces)) / 1e6,
            "bases_mb": bases / 1e6,
            "bf16": plan.bf16,
        }, after

    def _accuracy(self, plan: Plan, model: torch.nn.Module, head: Head) -> float:
        features = plan.reader(model, exact=True).features(self.test, 1, "Evaluating")[:, 0]
        return float((head.logits(features).argmax(1) == self.test.labels).double().mean())

    def _samples(self, photos: Items) -> ItemSamples:
        items = checked(photos).items
        return ItemSamples(items, [self.corpus.names.index(photo.label or "") for photo in items], self.model)

    def _batches(self, samples: ItemSamples) -> list[tuple[Tensor, Tensor]]:
        parts = chunks(range(len(samples.labels)), PAPER_TUNING.score_batch)
        return [(samples.batch([(i, 0) for i in part]).to(self.device), samples.labels[list(part)]) for part in parts]


if __name__ == "__main__":
    method, bench = sys.argv[1], Bench(Path(sys.argv[2]))
    if method not in ("prepare", "inference"):
        bench.load()
    variants: dict[str, Callable[[], dict[str, Any]]] = {
        "default": bench.ours,
        "default_float32": lambda: bench.ours(precision="float32"),
        "default_two_stages": lambda: bench.ours(layers=bench.two_stages),
        "unprotected": lambda: bench.ours(tune="full"),
    }
    outcome = variants[method]() if method in variants else getattr(bench, method)()
    (bench.scratch / f"{method}.json").write_text(json.dumps(outcome))
