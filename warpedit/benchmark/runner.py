"""`warpedit run`: each piece of work is saved as it ends, so a killed run resumes where it stopped."""

import hashlib
import json
import logging
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast

from warpedit.benchmark import base_model
from warpedit.benchmark.experiment import Experiment
from warpedit.benchmark.layouts import read_corpus, read_old_photos
from warpedit.benchmark.plots import write_plots
from warpedit.benchmark.protocol import Schedule
from warpedit.benchmark.recipe import Recipe
from warpedit.benchmark.results import markdown_table, summarise_draws
from warpedit.data.items import Item, Items, checked
from warpedit.errors import WarpeditError
from warpedit.runtime import choose_device
from warpedit.store.disk import write_atomically
from warpedit.store.manifest import MANIFEST
from warpedit.store.workspace import Workspace
from warpedit.tuning.processes import Processes
from warpedit.tuning.samples import ItemSamples

logger = logging.getLogger(__name__)


class _Run:
    def __init__(
        self,
        recipe: Recipe,
        data: Path,
        out: Path,
        weights: Path | None,
        splits: Path | None,
        tracker: str | None,
        device: str | None,
    ) -> None:
        if weights is not None and not weights.is_file():
            raise WarpeditError(f"No such file: {weights}")
        self.recipe = recipe
        self.out = out
        self.weights = weights
        self.schedule = Schedule(recipe, read_corpus(recipe.data, data), splits)
        old = read_old_photos(recipe.data, data) if recipe.protocol.base_classes == 0 else []
        wanted = choose_device(device)
        if ":" in str(wanted):
            raise WarpeditError("A run takes its GPUs from the launcher. Use --device cuda, with CUDA_VISIBLE_DEVICES.")
        try:
            # Without `cpu`, a launcher's CPU processes would each believe that they are alone.
            self.accelerator = Accelerator(cpu=wanted.type == "cpu", log_with=tracker, project_dir=out)
        except ValueError as error:
            raise WarpeditError(str(error)) from error
        if tracker and not self.accelerator.log_with:
            raise WarpeditError(f"The tracker {tracker!r} is not installed. Install it with pip.")
        self.accelerator.init_trackers("warpedit")
        self.backbone = base_model.build_backbone(recipe)
        if weights:
            base_model.load_weights(self.backbone, weights)
        groups = (self.schedule.base, old[::2], old[1::2] + self.schedule.test)
        self.base, self.references, self.test = (checked(Items(group)).items for group in groups)
        # Saved work is filed under all that it depends on, by content, so that nothing stale is ever reused.
        self.base_key = _digest(
            recipe.model_dump(include={"model", "base"}),
            recipe.protocol.seed,
            _contents(self.base),
            hashlib.sha256(safetensors.torch.save(self.backbone.plain_state())).hexdigest(),
        )
        self.test_key = _digest(recipe.protocol.evaluate, _contents(self.references), _contents(self.test))

    def part(self, name: str, draw: int) -> dict[str, Any]:
        method = self.recipe.methods[name]
        recipe = self.recipe
        key = _digest(
            self.base_key,
            method.model_dump(exclude={"versus", "published"}),
            method.settings(recipe.paper).model_dump(),
            recipe.adapts(method),
            [_contents(checked(Items(shots)).items) for shots in self.schedule.sessions(method, draw)],
            self.test_key,
        )
        path = self.out / "parts" / f"{name}-{draw}-{key}.json"
        done = path.exists()
        self.accelerator.wait_for_everyone()  # all must have looked before the first one writes
        if done:
            return json.loads(path.read_bytes())
        logger.info("Running %s, draw %d of %d", name, draw + 1, self.schedule.draws)
        leaves = draw == 0 and name == ("default" if "default" in recipe.methods else list(recipe.methods)[-1])
        staging = self.out / "parts" / "workspace" if leaves and self.accelerator.is_main_process else None
        if staging:
            shutil.rmtree(staging, ignore_errors=True)
        result = self.experiment.run(name, draw, staging)
        if staging:
            self._keep(staging)
        if self.accelerator.is_main_process:
            write_atomically(path, json.dumps(result).encode())
        return result

    @cached_property
    def experiment(self) -> Experiment:
        recipe = self.recipe
        schedule = self.schedule
        backbone = self.backbone
        photos = self.base
        rows = {name: row for row, name in enumerate(schedule.base_names)}
        base = ItemSamples(photos, [rows[photo.label or ""] for photo in photos], backbone, recipe.protocol.seed)
        if recipe.base and not self.weights:
            checkpoint = self.out / "parts" / f"base-{self.base_key}.pt"
            base_model.train(base, recipe.base, self.accelerator, checkpoint, recipe.protocol.seed)
            for buffer in backbone.buffers():  # BatchNorm statistics differ between processes after the last step
                buffer.copy_(broadcast(buffer))
            if self.accelerator.is_main_process:
                write_atomically(self.out / "base.safetensors", safetensors.torch.save(backbone.plain_state()))
        return Experiment(recipe, schedule, backbone, base, self.references, self.test, Processes(self.accelerator))

    def _keep(self, staging: Path) -> None:
        """An earlier run's workspace is set aside, not deleted: its owner may have added to it."""
        target = self.out / "workspace"
        if (target / MANIFEST).exists():
            target.replace(self.out / f"workspace-{_digest(Workspace.open(target).manifest.to_bytes().decode())}")
        staging.replace(target)


def run_recipe(
    recipe: Recipe,
    data: Path,
    out: Path,
    *,
    base_weights: Path | None = None,
    splits: Path | None = None,
    tracker: str | None = None,
    device: str | None = None,
) -> dict[str, Any] | None:
    """The contents of results.json in the first process, and None in the others."""
    run = _Run(recipe, data, out, base_weights, splits, tracker, device)
    (out / "parts").mkdir(parents=True, exist_ok=True)
    results = {name: [run.part(name, draw) for draw in range(run.schedule.draws)] for name in recipe.methods}
    for tracker_in_use in run.accelerator.trackers:
        tracker_in_use.finish()
    if not run.accelerator.is_main_process:
        return None
    summary = summarise_draws(recipe, results) | {"processes": run.accelerator.num_processes}
    summary["threads"] = torch.get_num_threads()
    write_atomically(out / "results.json", json.dumps(summary, indent=1).encode())
    write_atomically(out / "results.md", markdown_table(recipe, summary).encode())
    write_plots(summary, out)
    return summary


def _contents(photos: list[Item]) -> list[tuple[str, str | None]]:
    return [(photo.digest, photo.label) for photo in photos]


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]
