"""The code that a model card gives."""

import contextlib
import io
import re


def example(card, language="python"):
    return re.search(f"```{language}\n(.*?)```", card, re.DOTALL)[1]


def run_example(card, folder):
    """The names that the card's Python leaves, with what it printed under "printed"."""
    code, found = example(card), {}
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, found)
    return found | {"printed": printed.getvalue().strip()}
