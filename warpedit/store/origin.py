"""A setup as a running model: the starting backbone, its bases, and the plan that all its sessions follow."""

import hashlib
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any, Self

import warpedit
from warpedit.classifier.fitting import HeadSpec
from warpedit.classifier.snapshot import Snapshot, Spaces
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.loading import unpack
from warpedit.errors import WarpeditError
from warpedit.lazy import Lazy
from warpedit.rotation.views import Layer, as_layer, weight_attribute
from warpedit.store.codec import bases_from, basis_tensors, put_tensors, read_tensors
from warpedit.store.manifest import Setup, TunedLayer
from warpedit.store.workspace import Workspace
from warpedit.tuning.plan import Plan, resolve_tune
from warpedit.tuning.processes import Processes


@dataclass(frozen=True)
class Origin:
    setup: Setup
    backbone: Backbone
    plan: Plan
    bases: Lazy[Spaces]  # whatever masks they have mean nothing

    @classmethod
    def put(cls, workspace: Workspace, first: Snapshot, plan: Plan, **provenance: Any) -> Self:
        """Store the backbone and bases of a snapshot that no session has tuned. `provenance` goes to `Setup`."""
        backbone, spaces, files = first.backbone, first.spaces(), workspace.files
        description, weights = backbone.pack()
        tower = backbone.text_tower if plan.head.name_reader(backbone) else None
        setup = Setup(
            library=backbone.library,
            head=plan.head.name,
            head_options=dict(plan.head.options),
            tune=plan.tune,  # type: ignore[arg-type]
            tuning=plan.tuning,
            layers=[
                TunedLayer(name=shown(one.name), fingerprint=_fingerprint(one)) for one in plan.layers_in(backbone)
            ],
            versions={"warpedit": warpedit.__version__} | {name: version(name) for name in ("torch", backbone.library)},
            description=files.put_json("model", description),
            weights=files.put("start", "safetensors", weights),
            bases=workspace.stored(put_tensors(workspace, "bases", basis_tensors(spaces))) if spaces else None,
            text_tower=files.put("tower", "safetensors", tower.packed()) if tower else None,
            **provenance,
        )
        return cls(setup, backbone, plan, first.spaces)

    @classmethod
    def read(cls, workspace: Workspace, setup: Setup, processes: Processes) -> Self:
        files, tune = workspace.files, resolve_tune(setup.head, setup.tune)
        if setup.bases:
            files.verified(setup.bases)
        backbone = unpack(setup.library, files.read_json(setup.description), files.read(setup.weights))
        if setup.text_tower:
            from warpedit.encoders.text_towers import TextTower

            backbone.text_tower = TextTower(partial(files.read, setup.text_tower))
        names, head = [_find_layer(backbone, one) for one in setup.layers], HeadSpec(setup.head, setup.head_options)
        plan = Plan.make(
            backbone.to(processes.device), backbone.probe(1), head, tune, setup.tuning, processes, layers=names
        )

        def bases() -> Spaces:
            return (
                bases_from(read_tensors(workspace, setup.bases.name), plan.layers_in(backbone)) if setup.bases else {}
            )

        return cls(setup, backbone, plan, Lazy(bases))


def shown(name: str) -> str:
    """A layer's name in the user's model, which the backbone wraps."""
    return name.removeprefix("model.")


def _fingerprint(layer: Layer) -> str:
    return hashlib.sha256(layer.weight.detach().cpu().contiguous().numpy().data).hexdigest()[:16]


def _find_layer(backbone: Backbone, wanted: TunedLayer) -> str:
    layers = [as_layer(name, module) for name, module in backbone.named_modules() if weight_attribute(module)]
    for layer in sorted(layers, key=lambda layer: shown(layer.name) != wanted.name):
        if _fingerprint(layer) == wanted.fingerprint:
            return layer.name
    raise WarpeditError(f"The stored model has no layer like {wanted.name}. Check its library's version.")
