"""Tells a Hub id from a local path, so that a mistyped path never becomes a request."""

import re
from pathlib import Path

HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(
    r"\.(parquet|csv|tsv|jsonl|zip|pth|ckpt|jpe?g|png|heic|webp|avif|toml|safetensors)$", re.IGNORECASE
)


def is_hub_id(name: object) -> bool:
    """Whether `name` is a string `owner/repo` that cannot be meant as a path here."""
    if not isinstance(name, str) or not HUB_ID.fullmatch(name) or _FILE_SUFFIX.search(name):
        return False
    return not Path(name.partition("/")[0]).is_dir()
