"""WaRP's bases and masks for the tuned layers: finding the first, and growing the second."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.catalogue.heads import Head
from warpedit.progress import track
from warpedit.rotation.basis import fit_subspaces
from warpedit.rotation.batches import Batch
from warpedit.rotation.importance import Probe, gradient_scores, top_masks
from warpedit.rotation.subspace import Subspace
from warpedit.snapshot import Spaces
from warpedit.tuning.features import Extractor, chunks
from warpedit.tuning.few_shot import training_logits
from warpedit.tuning.plan import Plan
from warpedit.tuning.samples import Samples, spread_over_classes
from warpedit.tuning.weights import trainable


def find_bases(plan: Plan, reader: Extractor, samples: Samples) -> Spaces:
    """Each tuned layer's space, with nothing frozen yet."""
    tuning = plan.tuning
    layers = plan.layers_in(reader.model)
    if tuning.basis == "standard":
        return {layer.name: Subspace(layer.view, None, None, plan.processes.device) for layer in layers}
    chosen = plan.processes.shard(spread_over_classes(samples.labels, tuning.basis_photos))
    batches = (
        _SuffixBatch((reader, reader.activations(samples, [(index, 0) for index in indices])), {}, indices)
        for indices in track(chunks(chosen, reader.batch_size), "Gathering statistics")
    )
    return fit_subspaces(
        reader.model,
        layers,
        batches,
        rank=tuning.rank,
        output_basis=tuning.output_basis,
        loss_fn=_random_readout,
        weighted=tuning.weighted_basis,
        reduce=plan.processes.sum,
    )


def grow_masks(
    plan: Plan, reader: Extractor, spaces: Spaces, samples: Samples, head: Head, group_size: int = 1
) -> Spaces:
    """`spaces` with the coordinates frozen too that `head` needs most in order to classify `samples`.

    The gradients of `group_size` samples are summed before their size is taken.
    """
    tuning = plan.tuning
    layers = plan.layers_in(reader.model)
    if tuning.score == "weight":
        scores = {name: torch.ones_like(space.mask, dtype=torch.float32) for name, space in spaces.items()}
    else:
        with trainable(reader.model, []):
            probes = _probes(plan, reader, samples, head, group_size)
            scores = gradient_scores(reader.model, layers, spaces, probes, plan.processes.sum)
    if tuning.score != "gradient":
        for layer in layers:
            scores[layer.name] *= spaces[layer.name].coordinates(layer.view.matrix(layer.weight.detach())).abs()
    masks = top_masks(scores, spaces, tuning.fraction, tuning.mask_shape)
    return {name: with_mask(space, space.mask | masks[name]) for name, space in spaces.items()}


def with_mask(space: Subspace, mask: Tensor) -> Subspace:
    """A new space on the same bases. Those of a snapshot are never changed."""
    masked = Subspace(space.view, space.U, space.V, space.mask.device)
    masked.mask = mask.to(space.mask.device)
    return masked


def _probes(plan: Plan, reader: Extractor, samples: Samples, head: Head, group_size: int) -> Iterator[Probe]:
    logits = training_logits(head, plan.tuning.cosine_scale)

    def loss(activations: list[Tensor], labels: Tensor) -> Tensor:
        return F.cross_entropy(logits(reader.finish(activations)), labels, reduction="sum")

    indices = spread_over_classes(samples.labels, plan.tuning.score_photos)
    groups = plan.processes.shard(chunks(indices, group_size))
    for batch in track(chunks(groups, reader.batch_size if group_size == 1 else 1), "Scoring"):
        chosen = [index for group in batch for index in group]
        activations = reader.activations(samples, [(index, 0) for index in chosen])
        yield partial(loss, activations, samples.labels[chosen]), len(batch)


class _SuffixBatch(Batch):
    """A batch whose prefix is already computed. Its arguments are the extractor and the activations."""

    def run(self, model: nn.Module, **options: Any) -> Tensor:
        reader, activations = self.args
        return reader.finish(activations)


def _random_readout(features: Tensor, indices: list[int]) -> Tensor:
    """A loss whose gradients show what the features depend on, evenly over photos and feature directions."""
    noise = [torch.randn(features.shape[1], generator=torch.Generator().manual_seed(index)) for index in indices]
    return (features * torch.stack(noise).to(features)).sum()
