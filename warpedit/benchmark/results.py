"""Draws averaged into results, and results as a table."""

from statistics import fmean, stdev
from typing import Any

from warpedit.benchmark.recipe import Recipe
from warpedit.export.card import markdown_text

MEASURES = {"accuracy": "All", "base_accuracy": "Base", "novel_accuracy": "Novel", "harmonic_mean": "HM"}


def summarise_draws(recipe: Recipe, results: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    methods = {}
    for name, draws in results.items():
        method = recipe.methods[name]
        mean = _averaged(draws)
        last = [{key: draw["sessions"][-1][key] for key in MEASURES} for draw in draws]
        gain = None
        if method.versus in results:
            pairs = zip(last, results[method.versus or ""], strict=True)
            gains = [ours["accuracy"] - theirs["sessions"][-1]["accuracy"] for ours, theirs in pairs]
            gain = {"versus": method.versus, "mean": fmean(gains), "std": _spread(gains), "draws": gains}
        every = recipe.protocol.evaluate == "every"
        methods[name] = mean | {
            "average": {key: _averaged([s[key] for s in mean["sessions"]]) for key in MEASURES} if every else None,
            "last_by_draw": last,
            "std": {key: _spread([one[key] for one in last]) for key in MEASURES},
            "gain": gain,
            "published": method.published,
            "tuning": method.settings(recipe.paper).model_dump(mode="json"),
        }
    return {"title": recipe.title, "recipe": recipe.model_dump(mode="json"), "methods": methods}


def markdown_table(recipe: Recipe, summary: dict[str, Any]) -> str:
    header = ["Method", "First", *MEASURES.values(), "Average", "Paired gain", "Published"]
    rows = [header, ["---"] * len(header)]
    for name, method in summary["methods"].items():
        gain = method["gain"]
        published = method["published"]
        sessions = method["sessions"]
        rows.append(
            [
                name,
                _cell(sessions[0]["accuracy"]),
                *(_cell(sessions[-1][key], method["std"][key]) for key in MEASURES),
                _cell(method["average"] and method["average"]["accuracy"]),
                f"{_cell(gain['mean'], gain['std'], '+')} over {gain['versus']}" if gain else "–",
                "{:.2f} → {:.2f}".format(*published) if published else "–",
            ]
        )
    draws = len(next(iter(summary["methods"].values()))["last_by_draw"])
    caption = f"Accuracy in % after the last session: the mean ± standard deviation of {draws} shot draw(s)."
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"# {markdown_text(recipe.title)}\n\n{caption} {markdown_text(recipe.note)}".rstrip() + f"\n\n{table}\n"


def _averaged(values: list[Any]) -> Any:
    """The mean of records that have one shape. Counts, session numbers and words are the same in all."""
    values = [value for value in values if value is not None]
    if not values or isinstance(values[0], int | str):
        return values[0] if values else None
    if isinstance(values[0], dict):
        return {key: _averaged([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], list):
        return [_averaged(list(column)) for column in zip(*values, strict=True)]
    return fmean(values)


def _spread(values: list[Any]) -> float | None:
    return stdev(values) if len(values) > 1 and None not in values else None


def _cell(mean: float | None, spread: float | None = None, sign: str = "") -> str:
    if mean is None:
        return "–"
    return f"{100 * mean:{sign}.2f}" + ("" if spread is None else f" ± {100 * spread:.2f}")
