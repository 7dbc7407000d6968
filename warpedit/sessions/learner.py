"""The session loop: a base, then few-shot sessions on a frozen, protected or unprotected backbone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.heads import HEADS, Head
from warpedit.progress import track
from warpedit.records import TuneMode, Tuning, parse
from warpedit.rotation.basis import check_basis_memory, fit_subspaces
from warpedit.rotation.batches import Batch
from warpedit.rotation.importance import Probe
from warpedit.rotation.selection import select_layers
from warpedit.rotation.subspace import Subspace
from warpedit.rotation.views import Layer
from warpedit.runtime import evaluating, has_native_bf16, uncompiled
from warpedit.sessions.encoder import Encoder, Memo, chunks
from warpedit.sessions.metrics import accuracy_record
from warpedit.sessions.prefix import trainable
from warpedit.sessions.processes import Processes
from warpedit.sessions.protection import Protection
from warpedit.sessions.samples import Samples, spread_over_classes
from warpedit.sessions.steps import Stepper

# Base photos get further views while the total stays below this; a large base set has variety of its own.
_BASE_VIEW_BUDGET = 4000


@dataclass(frozen=True)
class SessionResult:
    features: Tensor  # (samples, views, width), before tuning
    losses: list[float]  # at each step


class Learner:
    """The model, its head and its masks. The editor and the benchmarks call these steps directly."""

    def __init__(
        self,
        model: nn.Module,
        *,
        head: str = "whitened",
        tune: str | None = None,
        accelerator: Any = None,
        **settings: Any,
    ) -> None:
        self.tune = resolve_tune(head, tune)
        self.tuning = parse(Tuning, settings, "The tuning settings")
        self.processes = Processes(accelerator)
        self.model = uncompiled(model).to(self.processes.device, torch.float32)
        self.head_type = HEADS[head]
        self.head: Head | None = None
        self.base_classes = 0
        self.layers: list[Layer] = []
        self.skipped: dict[str, str] = {}
        self.protection: Protection | None = None
        self.memo: Memo | None = None  # benchmarks keep prefix outputs between calls
        self.encoder: Encoder | None = None

    def fit_base(self, samples: Samples) -> None:
        """Build the head from the base classes, and protect what they need."""
        _check_labels(samples.labels, known=0)
        with evaluating(self.model):
            features = self.prepare(samples).features(samples, self.base_views(samples), None, "Reading base photos")
            self.head = self.head_type.fit(features, samples.labels)
            self.base_classes = len(self.head)
            self.protect_base(samples)

    def fit_session(self, samples: Samples) -> SessionResult:
        """Count these shots, tune against the head held fixed, and grow the masks."""
        before = self.fitted_head()
        _check_labels(samples.labels, known=len(before))
        views = before.views if samples.augmented else 1
        with evaluating(self.model):
            encoder = self.prepare(samples)
            memo = self.memo or (Memo() if self.layers else None)
            features = encoder.features(samples, views, memo, "Reading photos")
            head, losses = before.updated(features, samples.labels), []
            if self.layers and len(head) > 1:
                losses = self._tune(samples, head, memo)
                if self.tuning.refresh:
                    head = before.updated(encoder.features(samples, views, memo, "Refreshing"), samples.labels)
                self._grow_masks(samples, head, range(len(samples.labels)), 1, memo)
        self.head = head
        return SessionResult(features, losses)

    def evaluate(self, samples: Samples) -> dict[str, Any]:
        head = self.fitted_head()
        if int(samples.labels.max()) >= len(head):
            raise WarpeditError(f"Label {int(samples.labels.max())} is not one of the {len(head)} classes seen.")
        with evaluating(self.model):
            exact = Encoder(self.model, [], samples.inputs(0, [0]), self.processes, bf16=False)
            features = exact.features(samples, 1, None, "Evaluating")[:, 0]
        predicted = torch.cat([head.logits(part).argmax(1) for part in features.split(1024)])
        rows = range(len(head))
        return accuracy_record(predicted, samples.labels, list(map(str, rows)), [r < self.base_classes for r in rows])

    def prepare(self, samples: Samples) -> Encoder:
        """Choose the layers and find the frozen prefix, once. Refuses what cannot work."""
        if self.encoder is None:
            example, device = samples.inputs(0, [0]), self.processes.device
            if self.tune != "none" and not self.layers:
                selection = select_layers(self.model, self.tuning.layers, Batch((example.to(device),), {}, None))
                self.layers, self.skipped = selection.layers, selection.skipped
            if self.tune == "warp":
                self.tuning = self.tuning.sized_for(sum(layer.view.size for layer in self.layers))
            if self.tune == "warp" and self.tuning.basis == "rotated":
                check_basis_memory(self.layers, self.tuning.rank, self.tuning.output_basis)
            # A frozen backbone promises the same scores however photos are batched, which bf16 would blur.
            automatic = self.tuning.precision == "auto" and self.tune != "none" and has_native_bf16(device)
            bf16 = automatic or self.tuning.precision == "bf16"
            self.encoder = Encoder(self.model, self._weights(), example, self.processes, bf16)
        return self.encoder

    def base_views(self, samples: Samples) -> int:
        affordable = _BASE_VIEW_BUDGET // len(samples.labels) if samples.augmented else 1
        return max(1, min(self.head_type.base_views, affordable))

    def protect_base(self, samples: Samples, bases: Mapping[str, Subspace] | None = None) -> None:
        """Find the bases on `samples`, unless given, and freeze what the head needs in order to classify them."""
        if self.tune != "warp":
            return
        head, memo, device = self.fitted_head(), self.memo or Memo(), self.processes.device
        self.prepare(samples)
        spaces = bases or self._find_bases(samples, memo)
        self.protection = Protection(self.layers, {n: Subspace(s.view, s.U, s.V, device) for n, s in spaces.items()})
        chosen = spread_over_classes(samples.labels, self.tuning.score_photos)
        self._grow_masks(samples, head, chosen, self.tuning.score_batch, memo)

    def _find_bases(self, samples: Samples, memo: Memo) -> Mapping[str, Subspace]:
        tuning, encoder = self.tuning, self.prepare(samples)
        if tuning.basis == "standard":
            return {layer.name: Subspace(layer.view, None, None, self.processes.device) for layer in self.layers}
        chosen = self.processes.mine(spread_over_classes(samples.labels, tuning.basis_photos))
        batches = (
            _SuffixBatch((encoder, encoder.records(samples, pairs, memo)), {}, [index for index, _ in pairs])
            for pairs in track(list(encoder.batches(chosen, [0])), "Gathering statistics")
        )
        return fit_subspaces(
            self.model,
            self.layers,
            batches,
            rank=tuning.rank,
            output_basis=tuning.output_basis,
            loss_fn=_random_readout,
            weighted=tuning.weighted_basis,
            reduce=self.processes.sum,
        )

    def _tune(self, samples: Samples, head: Head, memo: Memo | None) -> list[float]:
        encoder, weights, total = self.prepare(samples), self._weights(), len(samples.labels)
        logits, stepper = self._training_logits(head), Stepper(weights, self.tuning, samples.labels)
        varied = self.tuning.augment and samples.augmented
        spaces = [space.trimmed() for space in self.protection.spaces.values()] if self.protection else []
        losses = []
        for step in track(range(self.tuning.steps), "Tuning"):
            view = (step + 1) % Head.views if varied else 0
            loss = torch.zeros(())
            gradients: list[Tensor] = []
            for pairs in encoder.batches(self.processes.mine(range(total)), [view]):
                records = encoder.records(samples, pairs, memo)
                with trainable(self.model, weights):
                    part = _summed_loss(logits, encoder.finish(records), self._labels(samples, pairs)) / total
                    more = list(torch.autograd.grad(part, weights))
                gradients = [a.add_(b) for a, b in zip(gradients, more, strict=True)] if gradients else more
                loss += part.detach().cpu()
            gradients = [self.processes.sum(g) for g in gradients or map(torch.zeros_like, weights)]
            if spaces:
                gradients = [space.free_part(g) for space, g in zip(spaces, gradients, strict=True)]
            losses.append(float(self.processes.sum(loss)))
            stepper.step(losses[-1], gradients)
        return losses

    def _grow_masks(
        self, samples: Samples, head: Head, indices: Sequence[int], together: int, memo: Memo | None
    ) -> None:
        """Score `indices` in groups of `together` photos."""
        if self.protection is None:
            return
        encoder, logits = self.prepare(samples), self._training_logits(head)

        def loss(records: list[Tensor], labels: Tensor) -> Tensor:
            return _summed_loss(logits, encoder.finish(records), labels)

        def probes() -> Iterator[Probe]:
            groups = self.processes.mine(chunks(indices, together))
            for batch in track(chunks(groups, encoder.batch_size if together == 1 else 1), "Scoring"):
                pairs = [(index, 0) for group in batch for index in group]
                yield partial(loss, encoder.records(samples, pairs, memo), self._labels(samples, pairs)), len(batch)

        with trainable(self.model, []):
            self.protection.grow(self.model, probes(), self.tuning, self.processes.sum)

    def _training_logits(self, head: Head) -> Callable[[Tensor], Tensor]:
        return head.training_logits(self.processes.device, self.tuning.cosine_scale)

    def _labels(self, samples: Samples, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return samples.labels[[index for index, _ in pairs]].to(self.processes.device)

    def _weights(self) -> list[Tensor]:
        return [layer.weight for layer in self.layers]

    def fitted_head(self) -> Head:
        if self.head is None:
            raise WarpeditError("There are no classes yet. Call fit_base(loader) first.")
        return self.head


class _SuffixBatch(Batch):
    """A batch whose prefix is already computed. Its arguments are the encoder and the records."""

    def run(self, model: nn.Module) -> Tensor:
        encoder, records = self.args
        return encoder.finish(records)


def resolve_tune(head: str, tune: str | None) -> str:
    if head not in HEADS:
        raise WarpeditError(f"There is no head {head!r}. Choose whitened, prototype or gkeal.")
    if tune is not None and tune not in get_args(TuneMode):
        raise WarpeditError(f"tune is {tune!r}. Choose warp, none or full.")
    if head == "gkeal" and tune not in (None, "none"):
        raise WarpeditError("The gkeal head is exact only on a frozen backbone. Use --tune none, or another head.")
    return tune or ("warp" if head in ("whitened", "prototype") else "none")


def _summed_loss(logits: Callable[[Tensor], Tensor], features: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits(features), labels, reduction="sum")


def _random_readout(features: Tensor, indices: list[int]) -> Tensor:
    """A loss whose gradients show what the features depend on, evenly over photos and feature directions."""
    noise = [torch.randn(features.shape[1], generator=torch.Generator().manual_seed(index)) for index in indices]
    return (features * torch.stack(noise).to(features)).sum()


def _check_labels(labels: Tensor, known: int) -> None:
    present = labels.unique().tolist()
    new = [label for label in present if not 0 <= label < known]
    if new != list(range(known, known + len(new))):
        raise WarpeditError(f"New classes must be numbered from {known} without gaps, not {new[:10]}.")
