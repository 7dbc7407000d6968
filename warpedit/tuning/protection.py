"""Finding the bases, and growing the masks. Sessions use SGD, where taking the frozen part out of each gradient
holds those coordinates exactly, at half the products of a parametrization."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.catalogue.heads import Head
from warpedit.progress import track
from warpedit.rotation.basis import fit_subspaces
from warpedit.rotation.batches import Batch
from warpedit.rotation.importance import Probe, gradient_scores
from warpedit.rotation.masks import top_masks
from warpedit.rotation.subspace import Subspace
from warpedit.snapshot import Spaces
from warpedit.tuning.encoder import Encoder, chunks
from warpedit.tuning.plan import Plan
from warpedit.tuning.prefix import trainable
from warpedit.tuning.samples import Samples, spread_over_classes
from warpedit.tuning.steps import training_logits


def find_bases(plan: Plan, encoder: Encoder, samples: Samples) -> Spaces:
    """Each tuned layer's space, with nothing frozen yet."""
    tuning, layers = plan.tuning, plan.layers_in(encoder.model)
    if tuning.basis == "standard":
        return {layer.name: Subspace(layer.view, None, None, plan.processes.device) for layer in layers}
    chosen = plan.processes.mine(spread_over_classes(samples.labels, tuning.basis_photos))
    batches = (
        _SuffixBatch((encoder, encoder.records(samples, pairs)), {}, [index for index, _ in pairs])
        for pairs in track(list(encoder.batches(chosen, [0])), "Gathering statistics")
    )
    return fit_subspaces(
        encoder.model,
        layers,
        batches,
        rank=tuning.rank,
        output_basis=tuning.output_basis,
        loss_fn=_random_readout,
        weighted=tuning.weighted_basis,
        reduce=plan.processes.sum,
    )


def grow_masks(
    plan: Plan, encoder: Encoder, spaces: Spaces, samples: Samples, head: Head, indices: Sequence[int], together: int
) -> Spaces:
    """`spaces` with the coordinates frozen too that matter most to `indices`, scored in groups of `together`."""
    tuning, layers = plan.tuning, plan.layers_in(encoder.model)
    logits = training_logits(head, tuning.cosine_scale)

    def loss(records: list[Tensor], labels: Tensor) -> Tensor:
        return F.cross_entropy(logits(encoder.finish(records)), labels, reduction="sum")

    def probes() -> Iterator[Probe]:
        groups = plan.processes.mine(chunks(indices, together))
        for batch in track(chunks(groups, encoder.batch_size if together == 1 else 1), "Scoring"):
            chosen = [index for group in batch for index in group]
            records = encoder.records(samples, [(index, 0) for index in chosen])
            yield partial(loss, records, samples.labels[chosen]), len(batch)

    scores = {name: torch.ones_like(space.mask, dtype=torch.float32) for name, space in spaces.items()}
    if tuning.score != "weight":
        with trainable(encoder.model, []):
            scores = gradient_scores(encoder.model, layers, spaces, probes(), plan.processes.sum)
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


class _SuffixBatch(Batch):
    """A batch whose prefix is already computed. Its arguments are the encoder and the records."""

    def run(self, model: nn.Module) -> Tensor:
        encoder, records = self.args
        return encoder.finish(records)


def _random_readout(features: Tensor, indices: list[int]) -> Tensor:
    """A loss whose gradients show what the features depend on, evenly over photos and feature directions."""
    noise = [torch.randn(features.shape[1], generator=torch.Generator().manual_seed(index)) for index in indices]
    return (features * torch.stack(noise).to(features)).sum()
