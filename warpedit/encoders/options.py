"""What the user says about a model, besides which one it is."""

import logging
from dataclasses import dataclass, field
from typing import Any

from warpedit.encoders.checkpoints import Checkpoint
from warpedit.encoders.pixels import Overrides
from warpedit.errors import WarpeditError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    weights: Checkpoint | None = None
    image_size: int | None = None
    processor: Any = None
    model_args: dict[str, Any] = field(default_factory=dict)
    preprocessing: Overrides | None = None

    def refuse(self, model: str, *names: str) -> None:
        """Refuse those of the options `names` that were given, since `model` has no use for them."""
        if given := [name for name in names if getattr(self, name)]:
            raise WarpeditError(f"{model} has no use for {' or '.join(given)}. Leave that out.")

    def pass_over(self, model: str, name: str) -> None:
        """For an option that `model` has no use for, but that programs may already give."""
        if getattr(self, name):
            logger.warning("%s has no use for %s.", model, name)
