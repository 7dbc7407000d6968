"""A `SessionTrainer` as one safetensors file, with its settings in the file's metadata."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import safetensors.numpy
import torch
from torch import Tensor, nn

from warpedit.catalogue.classes import ClassEntry, Classes
from warpedit.catalogue.classifier import Classifier, HeadSpec
from warpedit.catalogue.examples import Examples, Pool
from warpedit.catalogue.file import part, with_answering_arrays
from warpedit.errors import WarpeditError
from warpedit.lazy import Lazy
from warpedit.records import Record, TuneMode, Tuning, resolve_tune
from warpedit.snapshot import Snapshot
from warpedit.store import codec, tuned
from warpedit.store.disk import write_atomically
from warpedit.tuning.plan import Plan
from warpedit.tuning.processes import Processes
from warpedit.tuning.weights import layer_in, shallow_copy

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
    plan = run.plan
    snapshot = run.snapshot
    examples = snapshot.classifier.examples
    pool = examples.pool
    parts = {
        "tuned": tuned.layer_arrays(plan.weights_in(snapshot.backbone)),
        "bases": tuned.basis_arrays(snapshot.spaces()),
        "masks": tuned.mask_arrays(snapshot.spaces()),
        "head": snapshot.classifier.tempered.state(),
        "pool": pool.head().state() if pool else {},
        "example": {"input": _stand_in(run.example).cpu().numpy()},
    } | {f"block{at}": codec.block_arrays(block) for at, block in enumerate(examples.blocks)}
    settings = _Settings(
        model=_fingerprint(snapshot.backbone, list(plan.layers)),
        head=plan.head.name,
        tune=plan.tune,  # type: ignore[arg-type]
        tuning=plan.tuning,
        layers=list(plan.layers),
        classes=snapshot.classes.entries,
        blocks=len(examples.blocks),
        pooled=[list(some) for some in pool.digests] if pool else None,
    )
    arrays = {f"{name}.{key}": array for name, some in parts.items() for key, array in some.items()}
    folder = Path(path).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / _FILE, codec.to_bytes(arrays, {"warpedit": settings.model_dump_json()}))


def read_run(path: str | os.PathLike[str], model: nn.Module, processes: Processes) -> Run:
    """`model` is a shallow copy of the caller's."""
    file = Path(path).expanduser() / _FILE
    if not file.is_file():
        raise WarpeditError(f"{path} has no {_FILE}. Give a folder that SessionTrainer.save wrote.")
    try:
        with safetensors.safe_open(file, "np") as opened:
            settings = _Settings.model_validate_json(opened.metadata()["warpedit"])
        arrays = safetensors.numpy.load(file.read_bytes())
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise WarpeditError(f"{file} is damaged, or comes from a newer warpedit: {str(error)[:300]}") from error
    modules = dict(model.named_modules())
    if not modules.keys() >= set(settings.layers) or _fingerprint(model, settings.layers) != settings.model:
        raise WarpeditError(f"{path} was trained on another model: the weights outside its tuned layers differ.")
    layers = [layer_in(model, name) for name in settings.layers]
    backbone = shallow_copy(model, tuned.weights_from(part(arrays, "tuned."), layers))
    spec = HeadSpec(settings.head)
    tune = resolve_tune(settings.head, settings.tune)
    example = torch.from_numpy(arrays["example.input"])
    plan = Plan.make(backbone, example, spec, tune, settings.tuning, processes, compact=False, layers=settings.layers)
    spaces = tuned.bases_from(part(arrays, "bases."), layers) if tune == "warp" else {}
    spaces = tuned.masked(spaces, part(arrays, "masks."))
    return Run(plan, Snapshot(backbone, _classifier(spec, settings, arrays), Lazy.of(spaces)), example)


def _classifier(spec: HeadSpec, settings: _Settings, arrays: codec.Arrays) -> Classifier:
    parts = [part(arrays, f"block{at}.") for at in range(settings.blocks)]
    blocks = tuple(Lazy.of(codec.block_from(one, [None] * len(one["features"]))) for one in parts)
    pool = None
    if settings.pooled:
        head = spec.kind.from_state(part(arrays, "pool."))
        pool = Pool(Lazy.of(head), settings.pooled, range(len(settings.pooled)))
    classes = Classes(settings.classes, len(settings.classes))
    return with_answering_arrays(Classifier(spec, classes, Examples(blocks, pool=pool)), arrays)


def _stand_in(example: Tensor) -> Tensor:
    """An input of the same shape that is none of the user's."""
    if not example.is_floating_point():
        return torch.ones_like(example)
    return torch.randn(example.shape, generator=torch.Generator().manual_seed(0))


def _fingerprint(model: nn.Module, layers: list[str]) -> str:
    digest = hashlib.sha256()
    changing = {id(layer_in(model, name).weight) for name in layers}
    for tensor in (*model.parameters(), *model.buffers()):
        digest.update(str(tuple(tensor.shape)).encode())
        if id(tensor) not in changing:
            digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]
