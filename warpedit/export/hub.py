"""Workspaces on the Hub: the export at the root, the state in a subfolder, a commit and a tag a session."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, try_to_load_from_cache

from warpedit.errors import WarpeditError
from warpedit.export.card_edits import with_edits
from warpedit.export.remote import MANIFEST_PATH, STATE_PATH, Remote, status_of
from warpedit.export.staging import EXPORTED, files_in
from warpedit.progress import track
from warpedit.store.disk import scratch_folder
from warpedit.store.files import Files
from warpedit.store.manifest import STORED_NAME, Manifest
from warpedit.store.workspace import Workspace

logger = logging.getLogger(__name__)

_A_MODEL = re.compile(
    r"config\.json|.*\.(safetensors|bin|pth?|pt2|pte|ckpt|tar|onnx|gguf|h5|keras|pb|tflite|msgpack|npz|ot|pkl|joblib|"
    r"skops|mlmodel|pdparams|nemo)",
    re.IGNORECASE,
)
_VECTORS = ("examples-", "heldout-", "pool-", "head-")  # the state files that hold examples' features
_STATE_FILE = re.compile(f"{STATE_PATH}(?:[0-9a-f]{{2}}/)?({STORED_NAME})")
_MOST_IN_FOLDER = 9_000  # the Hub allows 10,000 entries


@dataclass
class _Head:
    """The repo's last commit."""

    commit: str | None
    files: set[str]
    manifest: Manifest | None
    notes: dict[str, Any]


def push(
    workspace: Workspace,
    repo: str,
    private: bool,
    write_root: Callable[[int, Path], None],
    sessions: list[int],
    model_only: bool,
) -> dict[str, Any]:
    """Upload those of `sessions` that the repo lacks. `write_root(session, folder)` writes that session's export.

    Every step first looks at what the repo holds, so a push that failed anywhere can simply be run again.
    """
    advice = " With `last_only`, one commit holds all the sessions." if len(sessions) > 1 else ""
    remote = Remote(repo, advice)
    local = workspace.manifest
    with remote.talking("The push stopped. Nothing is lost: run it again"):
        url, head, is_private = _created(remote, private)
        last = _last_session(repo, head, local, model_only)
        new = [number for number in sessions if number > last]
        untagged = _check_tags(remote, local, last, new)
        pruned = head.manifest is not None and head.manifest.kept[0] < local.kept[0]
        if new and not (is_private or model_only):
            _warn_of_vectors(repo, local)
        if new:
            _warn_of_forgotten(repo, head, local, last)

        if untagged:  # an earlier push stopped between this commit and its tag
            remote.ask(remote.api.create_tag, tag=_tag(last), revision=head.commit)
        card = remote.card(head.commit) if head.commit and new else ""
        unedited = remote.card(remote.info(_tag(last)).sha) if card and last >= 0 else ""
        for number in track(new, "Pushing sessions"):
            with scratch_folder() as root:
                write_root(number, root)
                card = with_edits((root / "README.md").read_text(encoding="utf-8"), card, unedited)
                unedited = card
                export = files_in(root) | {"README.md": card.encode()}
                message = f"Session {number}: {local.sessions[number].action}"
                _commit(remote, head, message, export, None if model_only else workspace, number)
            remote.ask(remote.api.create_tag, tag=_tag(number), revision=head.commit)
        if pruned and not new:
            _commit(remote, head, f"Prune the sessions before {local.kept[0]}", {}, workspace, last)
        if pruned:
            logger.warning("The earlier commits of %s still hold the pruned sessions. A new repo would not.", repo)
    return {"repo": repo, "url": url, "sessions": [last] * untagged + new, "tag": _tag(workspace.current.number)}


def _created(remote: Remote, private: bool) -> tuple[str, _Head, bool]:
    """Make the repo if it is not there. Returns its address, its last commit, and whether it is private."""
    url = remote.ask(remote.api.create_repo, private=private, exist_ok=True)
    info = remote.info("main")
    is_private = (info or remote.ask(remote.api.repo_info)).private
    if private and is_private is False:
        raise WarpeditError(f"{remote.repo} is public. Name a private repo, or pass `private=False` to push there.")
    if is_private and not private:
        logger.warning("%s is private and stays so. Change that in its settings on the Hub.", remote.repo)
    head = _head(remote, info.sha) if info else _Head(None, set(), None, {})
    return str(url), head, bool(private or is_private)


def _warn_of_vectors(repo: str, local: Manifest) -> None:
    if any(name.startswith(_VECTORS) for name in local.files()):
        logger.warning(
            "%s is public, and the state holds the examples' vectors, which can show what they were. "
            "To publish the model without them, push with `model_only`, to another repo.",
            repo,
        )


def _warn_of_forgotten(repo: str, head: _Head, local: Manifest, last: int) -> None:
    """Say what this push leaves out, and what it cannot take back. The repo has the sessions up to `last`."""
    unsent = local.sessions[last + 1 :]
    if withheld := [session.number for session in unsent if session.withheld]:
        logger.warning(
            "%d session(s), from session %d on, counted inputs that have been forgotten since, and so get no commit.",
            len(withheld),
            withheld[0],
        )
    sent = head.manifest.sessions if head.manifest else []
    newly_withheld = any(local.sessions[one.number].withheld and not one.withheld for one in sent)
    if newly_withheld or (sent and any(session.erases for session in unsent)):
        logger.warning(
            "The earlier commits of %s may hold inputs that were forgotten since. A new repo would not.", repo
        )


def pull(repo: str, revision: str | None) -> Workspace:
    """The workspace at `revision`, with each file checked against the manifest. Offline, it is the cached one."""
    remote = Remote(repo)
    files = Files()
    revision = revision or "main"
    with remote.talking(f"No such folder: {repo}. It could not be pulled from the Hub either"):
        commit, online = _resolved(remote, revision)
        manifest = remote.manifest(commit)
        if manifest is None:
            cause = "holds a model without its state" if remote.notes(commit) else "was not pushed by warpedit"
            raise WarpeditError(f"{repo} {cause}. To start from it, give it as the `model` of a new workspace.")
        places = _state_places(_listed(remote, commit, online))
        for name, stored in track(manifest.files().items(), "Pulling"):
            path = remote.download(places.get(name, STATE_PATH + name), commit)
            role = name.partition("-")[0]
            suffix = name.partition(".")[2]
            if not path or path.stat().st_size != stored.size or files.put(role, suffix, path.read_bytes()) != stored:
                raise WarpeditError(f"{STATE_PATH}{name} in {repo} is missing or damaged.")
        if online:  # a download by name makes the cache remember that name's commit, which is now whole
            remote.download(MANIFEST_PATH, revision)
    workspace = Workspace(manifest, files)
    workspace.mark_stored()
    return workspace


def _listed(remote: Remote, commit: str, online: bool) -> Iterable[str]:
    """The paths of a commit's files or, offline, of those that the cache has."""
    if online:
        return remote.ask(remote.api.list_repo_files, revision=commit)
    cached = try_to_load_from_cache(remote.repo, MANIFEST_PATH, revision=commit)
    return files_in(Path(str(cached)).parents[1])


def _state_places(paths: Iterable[str]) -> dict[str, str]:
    """The path of each state file among these, by its name."""
    return {match[1]: path for path in paths if (match := _STATE_FILE.fullmatch(path))}


def _new_places(names: Iterable[str], taken: Iterable[str]) -> dict[str, str]:
    """Paths for new state files. Once the state folder is nearly full, they go into subfolders, by their hashes."""
    room = _MOST_IN_FOLDER - sum("/" not in path.removeprefix(STATE_PATH) for path in taken)
    places = {}
    for count, name in enumerate(names):
        subfolder = "" if count < room else name.partition("-")[2][:2] + "/"
        places[name] = STATE_PATH + subfolder + name
    return places


def _resolved(remote: Remote, revision: str) -> tuple[str, bool]:
    """The commit, and whether the Hub named it. Given a name, the client would use a stale cache on any error."""
    try:
        info = remote.info(revision)
    except Exception as error:
        cached = try_to_load_from_cache(remote.repo, MANIFEST_PATH, revision=revision)
        if status_of(error) or not isinstance(cached, str):
            raise
        logger.warning("The Hub is out of reach, so %s comes from the cache, and may be out of date.", remote.repo)
        return Path(cached).parents[1].name, False
    if info is None:
        raise WarpeditError(f"{remote.repo} has no revision {revision!r}. Tags look like 'session-2'.")
    return info.sha, True


def _head(remote: Remote, commit: str) -> _Head:
    files = set(remote.ask(remote.api.list_repo_files, revision=commit))
    manifest = remote.manifest(commit) if MANIFEST_PATH in files else None
    return _Head(commit, files, manifest, remote.notes(commit) if "config.json" in files else {})


def _position(manifest: Manifest | None, notes: dict[str, Any]) -> tuple[Any, Any]:
    """The number and the id of a commit's session."""
    if manifest:
        return manifest.sessions[-1].number, manifest.sessions[-1].id
    return notes.get("session"), notes.get("session_id")


def _last_session(repo: str, head: _Head, local: Manifest, model_only: bool) -> int:
    """The last of our sessions that the repo holds, or −1. A repo that this push must not touch is refused."""
    number, identity = _position(head.manifest, head.notes)
    if identity is None:
        if found := sorted(filter(_A_MODEL.fullmatch, head.files)):
            raise WarpeditError(
                f"{repo} holds another model ({found[0]}), which a push would replace. Name a new repo."
            )
        return -1
    if model_only and head.manifest:
        raise WarpeditError(
            f"{repo} already holds a workspace's state, and its commits would keep that. Name a new repo for "
            "`model_only`."
        )
    if (number, identity) not in [(session.number, session.id) for session in local.sessions]:
        mend = "Pull it, or name" if head.manifest else "Name"
        raise WarpeditError(f"{repo} holds sessions that this workspace lacks. {mend} a new repo.")
    if not (model_only or head.manifest):
        raise WarpeditError(f"{repo} holds the model without its state. Pass `model_only`, or name a new repo.")
    if head.manifest and head.manifest.kept[0] > local.kept[0]:
        raise WarpeditError(
            f"{repo} has been pruned, and this push would bring back what was dropped. First `prune` this "
            f"workspace with `keep={len(local.sessions) - head.manifest.kept[0]}`."
        )
    return number


def _check_tags(remote: Remote, local: Manifest, last: int, new: list[int]) -> bool:
    """Refuse a tag that is in the way. Returns whether the repo's last session lacks its own."""
    tagged = remote.info(_tag(last)) if last >= 0 else None
    wrong = [number for number in new if remote.info(_tag(number))]
    if tagged:
        manifest = remote.manifest(tagged.sha)
        if _position(manifest, {} if manifest else remote.notes(tagged.sha)) != (last, local.sessions[last].id):
            wrong.append(last)
    if wrong:
        raise WarpeditError(f"The tag {_tag(min(wrong))} in {remote.repo} holds other content. Name a new repo.")
    return last >= 0 and not tagged


def _commit(
    remote: Remote, head: _Head, message: str, export: dict[str, Any], workspace: Workspace | None, number: int
) -> None:
    """Move `head` on to this export, if there is one, and the workspace's state after session `number`.

    Files are listed from the manifest and a fresh export, never from the workspace's folder, so nothing stray or
    local goes up. Only what warpedit wrote is deleted.
    """
    sources = dict(export)
    stale = set(filter(EXPORTED.fullmatch, head.files)) if export and head.notes.get("format") == "stock" else set()
    if workspace:
        manifest = workspace.manifest.up_to(number)
        listed = manifest.files()
        there = _state_places(head.files)
        stale |= {path for name, path in there.items() if name not in listed}
        places = _new_places([name for name in listed if name not in there], set(there.values()) - stale)
        sources |= {path: workspace.files.read(listed[name]) for name, path in places.items()}
        sources[MANIFEST_PATH] = manifest.to_bytes()
    stale -= sources.keys()
    operations = [*map(CommitOperationAdd, sources, sources.values()), *map(CommitOperationDelete, sorted(stale))]
    commit = remote.ask(remote.api.create_commit, operations, commit_message=message, parent_commit=head.commit)
    head.commit = commit.oid
    head.files = (head.files - stale) | sources.keys()
    head.notes = {"format": "stock"} if "config.json" in export else {}


def _tag(number: int) -> str:
    return f"session-{number}"
