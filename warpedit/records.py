"""Settings and history as validated, frozen records. Nothing here imports torch."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from warpedit.catalogue.classifier import HeadSpec
from warpedit.errors import WarpeditError, listing

TuneMode = Literal["warp", "none", "full"]
Share = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), allow_inf_nan=False)


R = TypeVar("R", bound=Record)


def parse(kind: type[R], values: Any, origin: str) -> R:
    """`values` as a `kind`, or an error that names `origin` and each wrong key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        lines = (
            f"{'.'.join(map(str, e['loc']))}: {e['msg']}"
            + ("" if e["type"] == "missing" else f" (got {e['input']!r:.60})")
            for e in error.errors()[:10]
        )
        raise WarpeditError(f"{origin} is not valid:{listing(lines)}") from error


def resolve_tune(head: str, tune: str | None) -> str:
    """`tune`, or the default for this head. Refuses what the head cannot do."""
    kind = HeadSpec(head).kind
    if tune is not None and tune not in get_args(TuneMode):
        raise WarpeditError(f"`tune` is {tune!r}. Choose warp, none or full.")
    if not kind.tunable and tune not in (None, "none"):
        raise WarpeditError(f"The {head} head is exact only on a frozen backbone. Set `tune` to none, or use another.")
    return tune or ("warp" if kind.tunable and kind.from_examples else "none")


class SessionSize(NamedTuple):
    """At least so many photos, in at least so many classes that have so many each."""

    photos: int
    classes: int
    each: int

    def holds(self, labels: Iterable[int]) -> bool:
        """Whether a session with these labels, one for each photo, has this size."""
        counts = [count for count in Counter(labels).values() if count >= self.each]
        return len(counts) >= self.classes and sum(counts) >= self.photos


# From here on there are enough photos to train for some epochs, and to hold some out for a trial.
LARGE_SESSION = SessionSize(photos=100, classes=4, each=10)

# What the old classes need does not shrink with the model, so a small one must freeze a larger share.
_LEAST_FROZEN = 2**15
_MOST_FRACTION = 0.3


class Tuning(Record):
    """How a session tunes the backbone. Baselines and ablations are settings here, not subclasses."""

    layers: Literal["auto"] | list[str] = "auto"
    rank: Literal["compact", "full"] | Annotated[int, Field(ge=1)] | Share = 1 / 32
    fraction: Share = 0.02
    basis: Literal["rotated", "standard"] = "rotated"
    weighted_basis: bool = True  # count each input by how much the features depend on its output
    output_basis: Literal["identity", "gradient"] = "identity"
    score: Literal["gradient", "weight", "snip"] = "gradient"
    mask_shape: Literal["element", "column", "filter", "channel"] = "element"
    steps: int = Field(default=5, ge=0, le=1000)
    lr: Annotated[float, Field(gt=0)] | None = None  # None takes the step size from the loss
    momentum: Share = 0.0
    cosine_scale: Annotated[float, Field(gt=0)] | None = None  # None leaves it to the head
    views: Annotated[int, Field(ge=1, le=6)] | None = None  # of each photo; None leaves it to the model
    augment: bool = True  # a different view of each photo at each step
    refresh: bool = True  # count the new photos as the tuned backbone sees them
    drift: bool = True  # with `refresh`, also move the stored vectors to match the tuned backbone
    time_budget: Annotated[float, Field(ge=0)] | None = None  # seconds for a large session; 0 treats it as a few shots
    basis_photos: int = Field(default=256, ge=1)
    score_photos: Annotated[int, Field(ge=1)] | None = 256  # None scores on every photo
    score_batch: int = Field(default=1, ge=1, le=1024)  # base photos whose gradients are summed before |·|
    precision: Literal["auto", "bf16", "float32"] = "auto"
    turned: bool = False  # view v of a photo is turned by v quarters, unless its class has an up

    def views_for(self, head: HeadSpec) -> int:
        """How many views of each photo this head counts."""
        return min(head.kind.views, self.views or head.kind.views)

    def sized_for(self, weights: int) -> Self:
        """With `rank` and `fraction` raised together for layers of so few weights, unless either was chosen."""
        if {"rank", "fraction"} & self.model_fields_set or isinstance(self.rank, str):
            return self
        factor = min(_LEAST_FROZEN / weights, _MOST_FRACTION) / self.fraction
        changes = {"rank": self.rank * factor, "fraction": self.fraction * factor}
        return self.model_copy(update=changes) if factor > 1 else self


# A model's own thousand classes use far more directions than a base set's few dozen.
REFERENCE_TUNING = Tuning(rank="compact", fraction=0.1)


def usual_tuning(head: str) -> Tuning:
    """The default settings under this head."""
    return Tuning() if HeadSpec(head).kind.from_examples else REFERENCE_TUNING


PAPER_TUNING = Tuning(
    rank="full",
    fraction=0.1,
    weighted_basis=False,
    steps=30,
    lr=0.01,
    momentum=0.9,
    cosine_scale=16,
    augment=False,
    refresh=False,
    time_budget=0,
    basis_photos=2560,
    score_photos=None,
    score_batch=60,
)


MOST_EPOCHS = 10_000


class BaseTraining(Record):
    """Training on the base classes. The defaults are the WaRP paper's."""

    epochs: int = Field(ge=0, le=MOST_EPOCHS)
    optimizer: Literal["sgd", "adam", "muon"] = "sgd"  # with "adam", lr is relative to each layer's weights
    lr: float = Field(default=0.1, gt=0)
    weight_decay: float = Field(default=5e-4, ge=0)
    batch_size: int = Field(default=128, ge=2, le=4096)
    schedule: Literal["drops", "cosine"] = "drops"
    drops_before_end: list[int] = [90, 60, 30]  # lr ÷ 10 at each
    cosine_scale: Annotated[float, Field(gt=0)] | None = None  # None is a bias-free linear head
    augmentation: Literal["auto", "pad", "relit", "resized", "views"] = "pad"
    rotations: bool = False  # quarter turns of each class count as further classes
    contrast: float = Field(default=0, ge=0)  # weight of matching two views of each photo; doubles an epoch's cost
    closeness: float = Field(default=0, ge=0)  # weight of a reward for the cosine between different classes

    @model_validator(mode="after")
    def _cosines(self) -> Self:
        if (self.contrast or self.closeness) and self.cosine_scale is None:
            raise ValueError("contrast and closeness need a cosine_scale")
        return self
