"""Photos that have no up, such as those from the air or under a microscope, are seen in all four turns."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warpedit.tuning.trial import Trial, answers

_MOST_TOLD = 0.65  # how often a turned photo may be told from an upright one, where guessing gives a half
_LEAST_KEPT = 0.85  # of the upright photos' accuracy, by turned ones


def turned(inputs: Tensor, quarters: Sequence[int]) -> Tensor:
    """Each square picture of a batch, turned by its number of quarters."""
    return torch.stack([one.rot90(count, (1, 2)) for one, count in zip(inputs, quarters, strict=True)])


def has_no_up(trial: Trial, among: Tensor, upright: Tensor, sideways: Tensor) -> bool:
    """From the features of the judged photos `among`, as they are and turned by a quarter.

    Turned photos must look like the others, and must keep their class, which arrows, say, do not. They are told
    apart on other classes than those learnt from, since photos of one place share a direction without having an up.
    """
    pairs, sides = torch.stack([upright[among], sideways[among]], dim=1), torch.arange(2)
    odd, told = trial.labels[among] % 2 == 1, []
    for fit, test in ((pairs[odd], pairs[~odd]), (pairs[~odd], pairs[odd])):
        told.append(answers(fit.flatten(0, 1), sides.repeat(len(fit)), test.flatten(0, 2)) == sides.repeat(len(test)))
    plain, asked = (trial.hits(upright, among, one).nanmean() for one in (upright, sideways))
    return bool(torch.cat(told).float().mean() < _MOST_TOLD and asked >= _LEAST_KEPT * plain)
