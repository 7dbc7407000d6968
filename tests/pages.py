"""Runs the code on a page of the docs as it is written, in the current folder.

The `sh` and `python` blocks run in order, and the Python blocks share their names. A block directly under a comment
such as `<!-- not run: it serves until Ctrl-C -->` is passed over, and so is any `text` block, which shows output.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from tests.builders import contents
from tests.store.hub_standin import Repo

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"(?P<excuse><!-- not run: .+? -->\s*)?^```(?P<language>sh|python)\n(?P<code>.*?)^```", re.M | re.S)


@dataclass
class Block:
    language: str
    code: str
    is_run: bool

    def commands(self):
        """The words of each command in an `sh` block."""
        lines = self.code.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return [Block(found["language"], found["code"], not found["excuse"]) for found in _BLOCK.finditer(text)]


def publish(hub, name, folder):
    """Has the stand-in Hub serve the tiny model in `folder` under a pretrained model's name."""
    hub.repos[name] = Repo(private=False, commits={"1" * 40: contents(folder)})


def run_page(page, cli, capsys, replacements=None):
    """Runs a page, named from the repository's root. Returns all that it printed, and its Python names.

    `replacements` maps text in the page's code to what runs in its place, such as a smaller number of steps.
    """
    names = {"__name__": "__main__"}
    printed = []
    for block in blocks(page):
        if not block.is_run:
            continue
        for written, smaller in (replacements or {}).items():
            block.code = block.code.replace(written, smaller)
        if block.language == "python":
            exec(compile(block.code, str(page), "exec"), names)
            printed.append(capsys.readouterr().out)
            continue
        for program, *arguments in block.commands():
            assert program == "warpedit", f"{page} runs {program}. Mark that block with <!-- not run: why -->"
            outcome = cli(*arguments)
            assert outcome.code == 0, f"warpedit {shlex.join(arguments)}: {outcome.err}"
            printed.append(outcome.out)
    return "".join(printed), names
