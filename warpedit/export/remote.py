"""One Hub repo, through the Hub's client: what it holds, and waiting when it says to."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import parse_ratelimit_headers
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from warpedit.errors import WarpeditError
from warpedit.limits import MAX_JSON_BYTES
from warpedit.locations import HUB_ID
from warpedit.store.manifest import MANIFEST, STATE, Manifest, read_manifest

logger = logging.getLogger(__name__)

T = TypeVar("T")

MANIFEST_PATH = f"warpedit/{MANIFEST}"
STATE_PATH = f"warpedit/{STATE}/"
_MOST_ATTEMPTS = 6  # for one request
_LONGEST_WAIT = 3600  # seconds


class Remote:
    def __init__(self, repo: str, advice: str = "") -> None:
        """`advice` is a sentence for the user when the Hub limits the rate."""
        if not HUB_ID.fullmatch(repo):
            raise WarpeditError(f"{repo!r} is not a Hub repo id. Write it as owner/name.")
        self.repo = repo
        self.api = HfApi()
        self._advice = advice

    def ask(self, method: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call a method of `api` on this repo. After a 429 that says how long to wait, wait and call it again."""
        # The client waits by itself in uploads and downloads, but not in commits, tags or lookups.
        retrying = Retrying(
            retry=retry_if_exception(lambda error: _told_to_wait(error) <= _LONGEST_WAIT),
            wait=lambda state: _told_to_wait(state.outcome.exception() if state.outcome else None),
            stop=stop_after_attempt(_MOST_ATTEMPTS),
            before_sleep=self._announce_wait,
            reraise=True,
        )
        return retrying(method, self.repo, *arguments, **options)

    def _announce_wait(self, state: RetryCallState) -> None:
        seconds = state.upcoming_sleep
        logger.warning("The Hub's rate limit is reached. Waiting %d s, as it asks.%s", seconds, self._advice)

    def info(self, revision: str) -> Any:
        try:
            return self.ask(self.api.repo_info, revision=revision)
        except RevisionNotFoundError:
            return None

    def download(self, path: str, revision: str) -> Path | None:
        try:
            return Path(str(self.ask(self.api.hf_hub_download, path, revision=revision)))
        except RemoteEntryNotFoundError:
            return None

    def manifest(self, commit: str) -> Manifest | None:
        path = self.download(MANIFEST_PATH, commit)
        return read_manifest(_json_bytes(path), f"{MANIFEST} in {self.repo}") if path else None

    def notes(self, commit: str) -> dict[str, Any]:
        """What warpedit wrote into the root's config.json, if it wrote that."""
        path = self.download("config.json", commit)
        try:
            return dict(json.loads(_json_bytes(path))["warpedit"]) if path else {}
        except (ValueError, KeyError, TypeError):
            return {}

    def card(self, commit: str) -> str:
        path = self.download("README.md", commit)
        return path.read_text(encoding="utf-8") if path else ""

    @contextmanager
    def talking(self, failure: str) -> Iterator[None]:
        try:
            yield
        except WarpeditError:
            raise
        except Exception as error:  # the client raises its own errors, its HTTP library's, and RuntimeError
            login = " Log in with `hf auth login`, or set HF_TOKEN."
            hints = {401: login, 403: login, 429: f" The Hub's rate limit is reached, so wait first.{self._advice}"}
            raise WarpeditError(f"{failure}.{hints.get(status_of(error) or 0, '')}\n{str(error).strip()}") from error


def status_of(error: Exception) -> int | None:
    """None if the Hub did not answer."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _told_to_wait(error: BaseException | None) -> float:
    """The seconds that a 429 asks for. After any other error, no wait is long enough."""
    if not isinstance(error, HfHubHTTPError) or status_of(error) != 429:
        return math.inf
    if (after := error.response.headers.get("Retry-After", "")).isdecimal():
        return int(after)
    limit = parse_ratelimit_headers(error.response.headers)
    return limit.reset_in_seconds + 1 if limit and not limit.remaining else math.inf


def _json_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_JSON_BYTES)
