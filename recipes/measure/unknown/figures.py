"""How the scripts here print their figures."""

import numpy as np


def over_draws(figures: np.ndarray) -> str:
    """Cells of a Markdown table: the mean and the standard deviation of each column of (draws, columns)."""
    columns = np.asarray(figures).T
    return " | ".join(f"{one.mean():.1f} ± {one.std(ddof=1):.1f}" if np.isfinite(one).all() else "" for one in columns)
