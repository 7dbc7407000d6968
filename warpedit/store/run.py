"""A `SessionTrainer` as one safetensors file, with its settings in the file's metadata."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
from torch import Tensor, nn

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.examples import Examples, Pool
from warpedit.classifier.fitting import HeadSpec
from warpedit.classifier.margin import MarginDetector
from warpedit.classifier.snapshot import Snapshot
from warpedit.errors import WarpeditError
from warpedit.heads import readout_from
from warpedit.lazy import Lazy
from warpedit.records import ClassEntry, Record, TuneMode, Tuning
from warpedit.store import codec
from warpedit.store.disk import write_atomically
from warpedit.store.rows import part
from warpedit.tuning.plan import Plan, resolve_tune
from warpedit.tuning.processes import Processes
from warpedit.tuning.twins import layer_in, twin

_FILE = "trainer.safetensors"


@dataclass(frozen=True)
class Run:
    plan: Plan
    snapshot: Snapshot
    example: Tensor  # a batch of one input, from which the plan finds the frozen prefix


class _Settings(Record):
    format: Literal[1] = 1
    model: str  # a hash of all but the tuned layers
    head: str
    tune: TuneMode
    tuning: Tuning
    layers: list[str]
    classes: list[ClassEntry]
    blocks: int
    pooled: list[list[str]] | None


def write_run(path: str | os.PathLike[str], run: Run) -> None:
    plan, snapshot, pool = run.plan, run.snapshot, run.snapshot.examples.pool
    parts = {
        "tuned": codec.layer_tensors(plan.weights_in(snapshot.backbone)),
        "bases": codec.basis_tensors(snapshot.spaces()),
        "masks": codec.mask_tensors(snapshot.spaces()),
        "head": snapshot.readout.state_dict(),
        "pool": pool.head().state() if pool else {},
        "example": {"input": _stand_in(run.example)},
    } | {f"block{at}": codec.block_tensors(block()) for at, block in enumerate(snapshot.examples.blocks)}
    settings = _Settings(
        model=_fingerprint(snapshot.backbone, list(plan.layers)),
        head=plan.head.name,
        tune=plan.tune,  # type: ignore[arg-type]
        tuning=plan.tuning,
        layers=list(plan.layers),
        classes=snapshot.catalogue.entries,
        blocks=len(snapshot.examples.blocks),
        pooled=[list(some) for some in pool.digests] if pool else None,
    )
    tensors = {f"{name}.{key}": tensor for name, some in parts.items() for key, tensor in some.items()}
    folder = Path(path).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / _FILE, codec.to_bytes(tensors, {"warpedit": settings.model_dump_json()}))


def read_run(path: str | os.PathLike[str], model: nn.Module, processes: Processes) -> Run:
    """`model` is a twin of the caller's."""
    file = Path(path).expanduser() / _FILE
    if not file.is_file():
        raise WarpeditError(f"{path} has no {_FILE}. Give a folder that SessionTrainer.save wrote.")
    try:
        with safetensors.safe_open(file, "pt") as opened:
            settings = _Settings.model_validate_json(opened.metadata()["warpedit"])
        tensors = safetensors.torch.load(file.read_bytes())
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise WarpeditError(f"{file} is damaged, or comes from a newer warpedit: {str(error)[:300]}") from error
    modules = dict(model.named_modules())
    if not modules.keys() >= set(settings.layers) or _fingerprint(model, settings.layers) != settings.model:
        raise WarpeditError(f"{path} was trained on another model: the weights outside its tuned layers differ.")
    layers = [layer_in(model, name) for name in settings.layers]
    backbone = twin(model, codec.weights_from(part(tensors, "tuned."), layers))
    spec, tune, example = HeadSpec(settings.head), resolve_tune(settings.head, settings.tune), tensors["example.input"]
    plan = Plan.make(backbone, example, spec, tune, settings.tuning, processes, compact=False, layers=settings.layers)

    parts = [part(tensors, f"block{at}.") for at in range(settings.blocks)]
    blocks = [Lazy.of(codec.block_from(one, [None] * len(one["features"]))) for one in parts]
    pooled = settings.pooled
    pool = Pool(Lazy.of(spec.kind(**part(tensors, "pool."))), pooled, range(len(pooled))) if pooled else None
    catalogue, examples = Catalogue(settings.classes, len(settings.classes)), Examples(blocks, pool=pool)
    spaces = (
        codec.masked(codec.bases_from(part(tensors, "bases."), layers), part(tensors, "masks."))
        if tune == "warp"
        else {}
    )
    head, readout = Lazy(lambda: spec.fitted(catalogue, examples)), readout_from(part(tensors, "head."))
    return Run(
        plan, Snapshot(backbone, catalogue, examples, head, readout, MarginDetector(0), Lazy.of(spaces)), example
    )


def _stand_in(example: Tensor) -> Tensor:
    """An input of the same shape that is none of the user's."""
    if not example.is_floating_point():
        return torch.ones_like(example)
    return torch.randn(example.shape, generator=torch.Generator().manual_seed(0))


def _fingerprint(model: nn.Module, layers: list[str]) -> str:
    digest, tuned = hashlib.sha256(), {id(layer_in(model, name).weight) for name in layers}
    for tensor in (*model.parameters(), *model.buffers()):
        digest.update(str(tuple(tensor.shape)).encode())
        if id(tensor) not in tuned:
            digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]
