"""A setup as a running model: the backbone that it starts from, and the layers that its sessions tune."""

from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Self

import torch

import warpedit
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.loading import unpack
from warpedit.records import Tuning, resolve_tune
from warpedit.snapshot import SessionResult, Snapshot
from warpedit.store.manifest import Setup
from warpedit.store.workspace import Workspace

if TYPE_CHECKING:
    from warpedit.store.tuned import TunedLayers
    from warpedit.tuning.plan import Plan


@dataclass(frozen=True)
class Origin:
    setup: Setup
    backbone: Backbone
    tuned: "TunedLayers | None"  # None where the backbone is frozen

    @classmethod
    def put(cls, workspace: Workspace, first: Snapshot, tuning: Tuning, plan: "Plan | None", **provenance: Any) -> Self:
        """Store the backbone and bases of a snapshot that no session has tuned. `provenance` goes to `Setup`."""
        backbone = first.backbone
        files = workspace.files
        tuned = None
        if plan and plan.layers:
            from warpedit.store.tuned import TunedLayers

            tuned = TunedLayers(plan, backbone, first.spaces())
        description, weights = backbone.pack()
        tower = backbone.text_tower if first.read_names else None
        bases = tuned.put_bases(workspace) if tuned else None
        setup = Setup(
            library=backbone.library,
            head=first.classifier.spec.name,
            head_options=dict(first.classifier.spec.options),
            tune=plan.tune if plan else "none",  # type: ignore[arg-type]
            tuning=tuning,
            layers=tuned.described() if tuned else [],
            versions={"warpedit": warpedit.__version__} | {name: version(name) for name in ("torch", backbone.library)},
            description=files.put_json("model", description),
            weights=files.put("start", "safetensors", weights),
            bases=workspace.stored(bases) if bases else None,
            text_tower=files.put("tower", "safetensors", tower.packed()) if tower else None,
            **provenance,
        )
        return cls(setup, backbone, tuned)

    def after(self, workspace: Workspace, result: SessionResult) -> "Origin":
        """This origin, unless the session was an empty workspace's first, which finds the bases and the views."""
        setup = self.setup
        finds_bases = setup.tune == "warp" and not setup.bases
        if not self.tuned or not (finds_bases or result.turned):
            return self
        tuned = type(self.tuned)(
            self.tuned.plan.with_tuning(turned=result.turned), self.backbone, result.snapshot.spaces()
        )
        bases = tuned.put_bases(workspace)
        found = {"tuning": tuned.plan.tuning, "bases": workspace.stored(bases) if bases else None}
        return Origin(setup.model_copy(update=found), self.backbone, tuned)

    @classmethod
    def read(cls, workspace: Workspace, setup: Setup, device: torch.device) -> Self:
        files = workspace.files
        resolve_tune(setup.head, setup.tune)  # refuses a head that this version lacks
        if setup.bases:
            files.verified(setup.bases)
        backbone = unpack(setup.library, files.read_json(setup.description), files.read(setup.weights)).to(device)
        if setup.text_tower:
            from warpedit.encoders.text_towers import TextTower

            backbone.text_tower = TextTower(partial(files.read, setup.text_tower))
        if not setup.layers:
            return cls(setup, backbone, None)
        from warpedit.store.tuned import TunedLayers

        return cls(setup, backbone, TunedLayers.read(setup, backbone, device))
