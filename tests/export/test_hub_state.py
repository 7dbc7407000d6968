"""What a push carries and what it leaves behind: `model_only`, pruning, and repos of format 1."""

import json
import shutil
from pathlib import Path

import pytest

from tests.builders import contents, new_editor, photo, photos, scores
from tests.store.hub_standin import Repo
from warpedit import Editor, WarpeditError

SHOP = "me/shop"
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1" / "whitened"


@pytest.fixture
def editor():
    editor = new_editor(tune="none")
    editor.add(photos(["mug"]))
    return editor


def state_in(files):
    return {path.removeprefix("warpedit/state/") for path in files if path.startswith("warpedit/state/")}


def test_model_only_sends_the_export_and_can_be_continued(hub, cli, editor, tmp_path):
    editor.save(tmp_path / "work")
    outcome = cli("push", tmp_path / "work", SHOP, "--public", "--model-only", "--json")
    assert (outcome.json["sessions"], "vectors" in outcome.err) == ([0, 1], False)
    editor.add(photos(["nut"]))
    assert [editor.push_to_hub(SHOP, private=False, model_only=True)["sessions"] for _ in range(2)] == [[2], []]
    names = {path for files in hub.repos[SHOP].commits.values() for path in files}
    assert names == {"README.md", "config.json", "model.safetensors"}
    assert scores(Editor.create(SHOP)) == pytest.approx(scores(editor), abs=1e-4)
    with pytest.raises(WarpeditError, match=r"without its state.*`model` of a new"):
        Editor.load(SHOP)


def test_model_only_never_mixes_with_state_or_another_history(hub, editor):
    editor.push_to_hub("me/whole", last_only=True)
    editor.push_to_hub("me/bare", last_only=True, model_only=True)
    hub.calls = []
    for one, repo, model_only, message in (
        (editor, "me/whole", True, "already holds a workspace's state"),
        (editor, "me/bare", False, "Pass `model_only`"),
        (new_editor("prototype", "none"), "me/bare", True, "sessions that this workspace lacks"),
        (new_editor("gkeal"), "me/kernel", True, "made of its examples' vectors"),
    ):
        with pytest.raises(WarpeditError, match=message):
            one.push_to_hub(repo, model_only=model_only)
    assert not {"preupload", "put", "commit", "tag"} & set(hub.calls)


def test_only_a_public_push_of_vectors_warns(hub, editor, caplog):
    editor.push_to_hub("me/private", last_only=True)
    assert "vector" not in caplog.text
    editor.push_to_hub("me/public", private=False, last_only=True)
    assert "examples' vectors" in caplog.text
    assert "`model_only`" in caplog.text
    editor.add(photos(["lone"], 1))
    editor.push_to_hub("me/bare", model_only=True, last_only=True)
    assert "one example" in caplog.records[-1].message
    assert "lone" in caplog.records[-1].message


def test_a_pruned_workspace_pushes_and_takes_the_dropped_files_off_the_head(hub, editor, tmp_path, caplog):
    editor.push_to_hub(SHOP)
    editor.forget([photo("mug", 0)])
    editor.push_to_hub(SHOP)
    caplog.clear()
    editor.save(tmp_path / "unpruned")
    before = state_in(hub.repos[SHOP].files())
    editor.prune(keep=1)
    editor.save(tmp_path / "pruned")
    assert editor.push_to_hub(SHOP)["sessions"] == []
    assert "earlier commits" in caplog.text
    assert editor.push_to_hub("me/fresh")["sessions"] == [2]
    for repo in (SHOP, "me/fresh"):
        assert state_in(hub.repos[repo].files()) == set(contents(tmp_path / "pruned" / "state")) != before
    with pytest.raises(WarpeditError, match="has been pruned"):
        Editor.load(tmp_path / "unpruned").push_to_hub(SHOP)

    for name in ("nut", "oil"):
        editor.add(photos([name]))
    editor.prune(keep=1)
    assert editor.push_to_hub(SHOP)["sessions"] == [4]
    assert scores(Editor.load(SHOP)) == pytest.approx(scores(editor), abs=1e-6)
    assert len(Editor.load(SHOP, revision="session-1").examples("mug")) == 5


@pytest.mark.parametrize("source", ["folder", "repo"])
def test_format_1_goes_on_in_the_repo_that_it_came_from(hub, tmp_path, source):
    old = {f"warpedit/{path}": data for path, data in contents(FORMAT_1).items()}
    last = len(json.loads(old["warpedit/warpedit.json"])["sessions"]) - 1
    card = f"---\ntags:\n- warpedit\n---\n\n# me/shop\n\nThis is session {last}.\n".encode()
    repo = hub.repos[SHOP] = Repo(private=True)
    repo.tags[f"session-{last}"] = repo.change(old | {"config.json": b"{}", "README.md": card})
    repo.change({"README.md": card + b"\nOur shelves.\n"})

    editor = Editor.load(shutil.copytree(FORMAT_1, tmp_path / "work") if source == "folder" else SHOP)
    assert editor.push_to_hub(SHOP)["sessions"] == []
    editor.add(photos(["nut"]))
    assert editor.push_to_hub(SHOP)["sessions"] == [last + 1]
    assert not {hub.blobs[oid] for oid in hub.uploads} & set(old.values())
    card = repo.files()["README.md"].decode()
    assert ("Our shelves." in card, card.count("This is session")) == (True, 1)
    assert scores(Editor.load(SHOP)) == pytest.approx(scores(editor), abs=1e-6)
    assert Editor.load(SHOP, revision=f"session-{last}").classes() == editor.classes()[:-1]
