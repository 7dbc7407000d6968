"""Carries what an owner wrote in a model card over to the next one.

A card ends in a comment with a hash of each line, code block and metadata field that warpedit wrote. Those are
replaced, under the same headings. All else is the owner's, and stays where it is.
"""

import hashlib
import json
import re
from itertools import groupby
from typing import Any

from huggingface_hub import CardData
from huggingface_hub.repocard import RepoCard

_SIGNATURE = "<!-- A push replaces the lines with these hashes, and keeps your own: {} -->"
_SIGNED = re.compile(_SIGNATURE.format("([0-9a-f ]*)"))
_PIECE = re.compile(r"^```.*?^```$|^[^\n]*$", re.MULTILINE | re.DOTALL)  # a code block or a line


def with_edits(fresh: str, current: str, last_pushed: str) -> str:
    """The `fresh` card, with the owner's part of `current`. `last_pushed` serves where `current` is unsigned."""
    ours = _ours(current, last_pushed)
    fields, pieces = _read(current)
    fresh_fields, fresh_pieces = _read(fresh)
    owners_fields = {key: value for key, value in fields.items() if _hash([key, value]) not in ours}
    metadata = CardData(**fresh_fields | owners_fields).to_yaml()

    fresh_sections = dict(_sections(fresh_pieces))
    lines = []
    for heading, old in _sections(pieces):
        lines += _merged_section(old, fresh_sections.pop(heading, []), ours)
    for section in fresh_sections.values():
        lines += ["", *section]
    without_repeated_blanks = (piece for piece, run in groupby(lines) for _ in (run if piece else [""]))
    text = "\n".join(without_repeated_blanks).strip()
    signature = _SIGNATURE.format(" ".join(sorted(_hashes(fresh))))
    return f"---\n{metadata}\n---\n\n{text}\n\n{signature}\n"


def _merged_section(old: list[str], new: list[str], ours: set[str]) -> list[str]:
    """The pieces of `old`, with `new` in place of those that warpedit wrote. Each list starts with its heading."""
    first_of_ours = next((at for at, piece in enumerate(old) if at and _hash(piece) in ours), len(old))
    before = old[1:first_of_ours]
    after = [piece for piece in old[first_of_ours:] if _hash(piece) not in ours]
    heading_is_ours = _hash(old[0]) in ours
    if heading_is_ours and not new and not any(before + after):
        return []
    heading = new[0] if new and heading_is_ours else old[0]
    return [heading, *before, *new[1:], *after]


def _ours(current: str, last_pushed: str) -> set[str]:
    """The first release did not sign its cards, and wrote the whole of each."""
    signed = _SIGNED.search(current) or _SIGNED.search(last_pushed)
    return set(signed[1].split()) if signed else _hashes(last_pushed)


def _read(card: str) -> tuple[dict[str, Any], list[str]]:
    if not card:
        return {}, []
    parsed = RepoCard(_SIGNED.sub("", card), ignore_metadata_errors=True)
    return parsed.data.to_dict(), _PIECE.findall(parsed.text.strip())


def _sections(pieces: list[str]) -> list[tuple[str, list[str]]]:
    """Each heading with its pieces, of which it is the first. Any title counts as the heading "#"."""
    sections: list[tuple[str, list[str]]] = []
    for piece in pieces:
        if not sections or re.match("#+ ", piece):
            sections.append(("#" if piece.startswith("# ") else piece, []))
        sections[-1][1].append(piece)
    return sections


def _hashes(card: str) -> set[str]:
    fields, pieces = _read(card)
    return {_hash(one) for one in (*map(list, fields.items()), *filter(None, pieces))}


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:8]
