"""The rule for "unknown" that needs only logits: stock exports use it, and so do calibrations of format 1."""

from torch import Tensor, nn


def margin(logits: Tensor) -> Tensor:
    """The top logit less the mean logit. The top probability would hide that no class fits at all."""
    return (logits.amax(1) - logits.mean(1)).clamp(min=0)


class MarginDetector(nn.Module):
    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        lead = margin(logits)
        return lead / (lead + (self.threshold or 1.0)), lead >= self.threshold
