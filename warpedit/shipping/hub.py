"""Workspaces on the Hub: the export at the root, the state in a subfolder, a commit and a tag a session."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError

from warpedit.errors import WarpeditError
from warpedit.limits import MAX_JSON_BYTES
from warpedit.locations import HUB_ID
from warpedit.progress import track
from warpedit.store.files import Files
from warpedit.store.manifest import MANIFEST, STATE, Manifest, read_manifest
from warpedit.store.workspace import Workspace

logger = logging.getLogger(__name__)

_FOLDER = "warpedit"


def push(workspace: Workspace, repo: str, private: bool, write_root: Callable[[int, Path], None]) -> dict[str, Any]:
    """Upload each session that the repo lacks. `write_root(session, folder)` writes that session's export.

    Every step first looks at what the repo holds, so a push that failed anywhere can simply be run again.
    """
    remote, local = _Remote(repo), workspace.manifest
    with remote.talking("The push stopped. Nothing is lost: run it again"):
        url = remote.api.create_repo(repo, private=private, exist_ok=True)
        head = remote.info("main")
        is_private = (head or remote.api.repo_info(repo)).private
        if private and is_private is False:
            raise WarpeditError(f"{repo} is public. Pass --public to push there, or name a private repo.")
        if is_private and not private:
            logger.warning("%s is private and stays so. Change that in its settings on the Hub.", repo)
        parent = head.sha if head else None
        there = remote.manifest(parent) if parent else None
        if there is None and parent and remote.download("config.json", parent):
            raise WarpeditError(f"{repo} holds another model, which a push would replace. Name a new repo.")
        if there and not local.continues(there):
            raise WarpeditError(f"{repo} holds sessions that this workspace lacks. Pull it, or name a new repo.")
        done = len(there.sessions) if there else 0
        tags = {number: remote.info(_tag(number)) for number in local.kept if number >= done - 1}
        for number, tagged in tags.items():
            if tagged and (number >= done or not _ends_at(remote.manifest(tagged.sha), local, number)):
                raise WarpeditError(f"The tag {_tag(number)} in {repo} holds other content. Name a new repo.")

        uploaded = set(there.files() if there else ())
        for number in track([number for number, tagged in tags.items() if not tagged], "Pushing sessions"):
            if number >= done:  # otherwise an earlier push stopped between this commit and its tag
                parent = _commit(remote, workspace, number, uploaded, parent, write_root)
            remote.api.create_tag(repo, tag=_tag(number), revision=parent)
    pushed = [number for number, tagged in tags.items() if not tagged]
    return {"repo": repo, "url": str(url), "sessions": pushed, "tag": _tag(workspace.current.number)}


def pull(repo: str, revision: str | None) -> Workspace:
    """The workspace at `revision`, with each file checked against the manifest."""
    remote, files = _Remote(repo), Files()
    with remote.talking(f"No such folder: {repo}. It could not be pulled from the Hub either"):
        # Resolved first: given a name, the client falls back to a stale cache when the lookup fails.
        info = remote.info(revision or "main")
        if info is None:
            raise WarpeditError(f"{repo} has no revision {revision or 'main'!r}. Tags look like 'session-2'.")
        manifest = remote.manifest(info.sha)
        if manifest is None:
            raise WarpeditError(f"{repo} was not pushed by warpedit. To start from it, use `init --model`.")
        for name, stored in track(manifest.files().items(), "Pulling"):
            path = remote.download(f"{_FOLDER}/{STATE}/{name}", info.sha)
            role, suffix = name.partition("-")[0], name.partition(".")[2]
            if not path or path.stat().st_size != stored.size or files.put(role, suffix, path.read_bytes()) != stored:
                raise WarpeditError(f"{_FOLDER}/{STATE}/{name} in {repo} is missing or damaged.")
    return Workspace(manifest, files)


def _commit(
    remote: "_Remote",
    workspace: Workspace,
    number: int,
    uploaded: set[str],
    parent: str | None,
    write_root: Callable[[int, Path], None],
) -> str:
    """Files are listed from the manifest and a fresh export, never from a folder, so nothing stray goes up."""
    manifest = workspace.manifest.up_to(number)
    new = {name: stored for name, stored in manifest.files().items() if name not in uploaded}
    with tempfile.TemporaryDirectory(prefix="warpedit-") as root:
        write_root(number, Path(root))
        sources: dict[str, Path | bytes] = {file.name: file for file in sorted(Path(root).iterdir())}
        sources |= {f"{_FOLDER}/{STATE}/{name}": workspace.files.verified(one) for name, one in new.items()}
        sources[f"{_FOLDER}/{MANIFEST}"] = manifest.to_bytes()
        commit = remote.api.create_commit(
            remote.repo,
            [CommitOperationAdd(path, source) for path, source in sources.items()],
            commit_message=f"Session {number}: {manifest.sessions[-1].action}",
            parent_commit=parent,
        )
    uploaded.update(new)
    return commit.oid


def _ends_at(there: Manifest | None, local: Manifest, number: int) -> bool:
    return there is not None and len(there.sessions) == number + 1 and local.continues(there)


def _tag(number: int) -> str:
    return f"session-{number}"


class _Remote:
    def __init__(self, repo: str) -> None:
        if not HUB_ID.fullmatch(repo):
            raise WarpeditError(f"{repo!r} is not a Hub repo id. Write it as owner/name.")
        self.repo, self.api = repo, HfApi()

    def info(self, revision: str) -> Any:
        try:
            return self.api.repo_info(self.repo, revision=revision)
        except RevisionNotFoundError:
            return None

    def download(self, path: str, commit: str) -> Path | None:
        try:
            return Path(self.api.hf_hub_download(self.repo, path, revision=commit))
        except RemoteEntryNotFoundError:
            return None

    def manifest(self, commit: str) -> Manifest | None:
        path = self.download(f"{_FOLDER}/{MANIFEST}", commit)
        if path is None:
            return None
        with path.open("rb") as file:
            return read_manifest(file.read(MAX_JSON_BYTES), f"{MANIFEST} in {self.repo}")

    @contextmanager
    def talking(self, failure: str) -> Iterator[None]:
        try:
            yield
        except WarpeditError:
            raise
        except Exception as error:  # the client raises its own errors, its HTTP library's, and RuntimeError
            status = getattr(getattr(error, "response", None), "status_code", None)
            hint = " Log in with `hf auth login`, or set HF_TOKEN." if status in (401, 403) else ""
            raise WarpeditError(f"{failure}.{hint}\n{str(error).strip()}") from error
