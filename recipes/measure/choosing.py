"""What the scripts that choose constants share: their arguments, and the search."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

SECOND_MODEL = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"  # its features are signed, unlike a ResNet's

_STEP = 1.25
_WORTH_A_MOVE = 0.2  # points; a smaller gain is noise


def arguments(description: str | None, tasks: Sequence[str] = ("measure", "choose")) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    return parser


def draws(final: bool) -> range:
    return range(5 if final else 3)


def accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    """In %, of scores (inputs, classes)."""
    return 100 * float((scores.argmax(1) == labels).mean())


def over_draws(figures: list[list[float]] | np.ndarray) -> str:
    """Cells of a Markdown table: each column's mean and standard deviation."""
    columns = np.array(figures, dtype=float).T
    cells = (f"{one.mean():.1f} ± {one.std(ddof=len(one) > 1):.1f}" for one in columns)
    return " | ".join("" if "nan" in cell else cell for cell in cells)


def choose(start: Any, scores: Callable[[Any], Mapping[str, float]], rounds: int = 4) -> None:
    """Climb from the dataclass `start`, a constant at a time, and then check by leaving each domain out.

    `scores` gives each domain's points. A setting's merit is half its mean gain over `start`, and half its worst.
    """
    tried = {start: scores(start)}
    best = start
    domains = list(tried[start])

    def gains(setting: Any, among: list[str]) -> np.ndarray:
        return np.array([tried[setting][domain] - tried[start][domain] for domain in among])

    def merit(setting: Any, among: list[str]) -> float:
        return float(gains(setting, among).mean() + gains(setting, among).min()) / 2

    for _ in range(rounds):
        before = best
        for name in asdict(start):
            near = [replace(best, **{name: round(getattr(best, name) * factor, 3)}) for factor in (1 / _STEP, _STEP)]
            tried |= {one: scores(one) for one in near if one not in tried}
            other = max(near, key=lambda one: merit(one, domains))
            best = other if merit(other, domains) > merit(best, domains) + _WORTH_A_MOVE else best
        if best == before:
            break
    for setting, points in tried.items():
        changes = {name: value for name, value in asdict(setting).items() if value != getattr(start, name)}
        print(", ".join(f"{domain} {value:.1f}" for domain, value in points.items()), changes or "as shipped")
    print("Chosen:", best)
    for domain in domains:
        others = [one for one in domains if one != domain]
        _, blind = max(((merit(one, others), one) for one in tried), key=lambda pair: pair[0])
        print(f"Chosen without {domain}, it gains {gains(blind, [domain])[0]:+.1f} there: {blind}")
