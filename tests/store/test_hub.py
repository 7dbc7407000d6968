import io
import re
import shutil
import socket
import tempfile
from collections import Counter
from types import SimpleNamespace

import pytest
import timm
import torch
from huggingface_hub import HfApi, ModelCard, constants
from PIL import Image

from tests.builders import BASE, PROBES, contents, new_editor, photos, scores
from tests.store.hub_standin import Repo
from warpedit import Editor, WarpeditError

SHOP = "me/shop"


def one_session(head="whitened"):
    editor = new_editor(head)
    editor.add(photos(["mug"]))
    return editor


def assert_one_commit_and_tag_each(repo, sessions):
    assert list(repo.tags.items()) == [(f"session-{n}", commit) for n, commit in enumerate(list(repo.commits)[1:])]
    assert len(repo.tags) == sessions


@pytest.mark.parametrize("head", ["whitened", "gkeal", "appended"])
def test_push_pull_add_push_equals_never_having_left(hub, cli, tmp_path, head):
    stayed = one_session(head)
    stayed.save(tmp_path / "home")
    assert cli("push", tmp_path / "home", SHOP, "--json").json["sessions"] == [0, 1]
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert cli("pull", SHOP, tmp_path / "away").code == 0
    away, first = Editor.load(tmp_path / "away"), scores(stayed)
    for editor in (stayed, away):
        editor.add(photos(["nut"]))
    assert away.push_to_hub(SHOP)["sessions"] == [2]
    assert away.push_to_hub(SHOP)["sessions"] == []

    assert hub.repos[SHOP].private
    assert_one_commit_and_tag_each(hub.repos[SHOP], 3)
    assert len(hub.uploads) == len(set(hub.uploads))  # the starting weights and the bases went up once
    assert scores(Editor.load(SHOP)) == pytest.approx(scores(stayed), abs=1e-5)
    assert scores(Editor.load(SHOP, revision="session-1")) == pytest.approx(first, abs=1e-6)
    assert cli("pull", SHOP, tmp_path / "home", "--json").json["session"] == 2
    assert "would lose them" in cli("pull", SHOP, tmp_path / "home", "--revision", "session-1").err


def test_timm_loads_a_tagged_session(hub):
    editor = one_session()
    expected = [one["score"] for one in editor.predict(PROBES)]
    editor.add(photos(["nut"]))
    editor.push_to_hub(SHOP)
    model = timm.create_model(f"hf-hub:{SHOP}@session-1", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert model.pretrained_cfg["label_names"] == [*BASE, "mug"]
    best = model(torch.stack([prepare(image) for image in PROBES])).softmax(1).amax(1)
    assert best.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("head", ["whitened", "gkeal"])
def test_the_card_is_inert_and_its_snippet_runs(hub, tmp_path, monkeypatch, capsys, head):
    editor = one_session(head)
    editor.add(photos(["<b>x</b> | [a](b) # c"]))
    editor.push_to_hub(SHOP, data=photos(["apple", "mug"], 4, first=30))
    card = ModelCard(hub.repos[SHOP].files()["README.md"].decode())
    assert card.data.pipeline_tag == "image-classification"
    assert "| 2 | 8 | 100.0% | 100.0% | 100.0% |" in card.text
    assert "| 3 | mug | 1 | 5 |" in card.text
    assert not re.search(r"<b>|\[a\]|\n# c", card.text)
    monkeypatch.chdir(tmp_path)
    PROBES[3].save("photo.jpg")
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    assert re.search("'label': '(.*?)'", capsys.readouterr().out)[1] == "mug"


def test_a_failure_at_any_step_then_a_rerun_gives_one_commit_and_tag_a_session(hub, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    editor = one_session("gkeal")  # no export to write, so that dozens of pushes stay quick
    editor.push_to_hub("me/first")
    steps, stopped = list(hub.calls), set()
    for index, step in enumerate(steps):
        for takes_effect in [False, True] if step in ("create", "commit", "tag") else [False]:
            repo = f"me/try-{index}-{takes_effect}"
            hub.calls, hub.failure = [], (index, (429, 503)[index % 2], takes_effect)
            try:
                editor.push_to_hub(repo)
            except WarpeditError as error:
                assert "run it again" in str(error)
                stopped.add(step)
            hub.failure = None
            editor.push_to_hub(repo)
            assert_one_commit_and_tag_each(hub.repos[repo], 2)
    assert {"commit", "tag"} <= stopped


@pytest.mark.parametrize(
    ("repo", "message"),
    [
        (lambda: Repo(private=False), "is public"),
        (lambda: Repo(private=True, tags={"session-1": "0" * 40}), "session-1 .* other content"),
        (lambda: Repo(private=True, commits={"1" * 40: {"config.json": b"{}"}}), "another model"),
        (lambda: Repo(private=True, commits={"1" * 40: {"model.safetensors": b"theirs"}}), "another model"),
        (lambda: Repo(private=True, commits={"1" * 40: {"runs/best.PT": b"theirs"}}), r"model \(runs/best\.PT"),
    ],
)
def test_refused_before_any_upload(hub, repo, message):
    hub.repos[SHOP] = repo()
    with pytest.raises(WarpeditError, match=message):
        one_session("gkeal").push_to_hub(SHOP)
    assert not {"preupload", "put", "commit", "tag"} & set(hub.calls)


def test_a_diverged_history_is_refused_and_public_is_explicit(hub, work):
    ours, theirs = Editor.load(work), Editor.load(work)
    ours.add(photos(["mug"]))
    theirs.add(photos(["nut"]))
    theirs.push_to_hub(SHOP, private=False)
    assert not hub.repos[SHOP].private
    with pytest.raises(WarpeditError, match="Pull it"):
        ours.push_to_hub(SHOP, private=False)


def test_no_photo_path_or_stray_file_goes_up(hub, cli, tmp_path, folders, model_folder):
    work = tmp_path / "work"
    cli("init", work, "--model", model_folder, "--base", folders("private-base"))
    (folders("private-new", ["mug"]) / "private-notes.txt").write_text("secret")
    cli("add", work, tmp_path / "private-new", "--check", folders("private-check", first=20))
    cli("forget", work, tmp_path / "private-new" / "mug" / "0.png")
    (work / "local" / "thumbnails").mkdir(exist_ok=True)
    for stray in (".env", "notes.txt", "state/photo.png", "local/thumbnails/0.jpg"):
        (work / stray).write_text("secret")
    assert b"private-new" in b"".join(contents(work / "local").values())
    assert cli("push", work, SHOP).code == 0
    for path, data in hub.repos[SHOP].files().items():
        assert re.fullmatch(r"README\.md|config\.json|model\.safetensors|warpedit/(warpedit|state/\w+-\w+)\.\w+", path)
        assert not re.search(rb"secret|private-|\d\.png|" + re.escape(tempfile.gettempdir().encode()), data)
        with pytest.raises(OSError, match="cannot identify"):
            Image.open(io.BytesIO(data))


def test_what_cannot_be_pulled(hub):
    one_session().push_to_hub(SHOP)
    HfApi().create_repo("me/plain")
    files = hub.repos[SHOP].files()
    name = next(path for path in files if "/masks-" in path)
    files[name] = files[name][:-1] + b"?"
    for repo, revision, message in (
        (SHOP, None, f"{name} .* damaged"),
        (SHOP, "session-9", "no revision"),
        ("me/plain", None, "not pushed by warpedit"),
        ("me/none", None, "No such folder"),
    ):
        with pytest.raises(WarpeditError, match=message):
            Editor.load(repo, revision=revision)
    hub.calls = []
    with pytest.raises(WarpeditError, match="No such folder"):
        Editor.load("./wrok")
    assert hub.calls == []


def test_a_full_cache_loads_offline_with_no_request(hub, monkeypatch, caplog):
    editor = one_session("gkeal")
    editor.push_to_hub(SHOP)
    for revision in (None, "session-0"):
        Editor.load(SHOP, revision=revision)
    hub.calls = []
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert scores(Editor.load(SHOP)) == pytest.approx(scores(editor), abs=1e-6)
        assert len(Editor.load(SHOP, revision="session-0").classes()) == len(BASE)
        with pytest.raises(WarpeditError, match="offline"):
            Editor.load("me/never-loaded")
    assert hub.calls == []

    def unplugged(*_, **__):
        raise OSError("Network is unreachable")

    caplog.clear()
    with monkeypatch.context() as offline:
        offline.setattr(socket, "create_connection", unplugged)
        assert len(Editor.load(SHOP).log()) == 2
    assert "may be out of date" in caplog.text
    del hub.repos[SHOP]  # a Hub that answers is believed
    with pytest.raises(WarpeditError, match="could not be pulled"):
        Editor.load(SHOP)


def test_a_push_waits_as_a_429_tells_it_and_says_so(hub, monkeypatch, caplog):
    waits, editor = [], one_session("gkeal")
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=waits.append))
    hub.limits = {"commit": [{"Retry-After": "1800"}, {"RateLimit": '"api";r=0;t=41'}], "tag": [{"Retry-After": "7"}]}
    assert editor.push_to_hub(SHOP)["sessions"] == [0, 1]
    assert waits == [1800, 42, 7]
    assert re.search("Waiting 1800 s.*`last_only`", caplog.text)
    assert_one_commit_and_tag_each(hub.repos[SHOP], 2)

    hub.limits = {"commit": [{"Retry-After": "86400"}]}
    with pytest.raises(WarpeditError, match=r"run it again.*rate limit.*`last_only`"):
        editor.push_to_hub("me/tomorrow")
    assert len(waits) == 3


def test_a_long_history_spreads_over_folders_and_loads_offline(hub, monkeypatch):
    monkeypatch.setattr("warpedit.export.hub._MOST_IN_FOLDER", 5)
    editor = one_session("gkeal")
    editor.push_to_hub(SHOP)
    folders = Counter(path.rpartition("/")[0] for path in hub.repos[SHOP].files())
    assert folders["warpedit/state"] == 5 == max(folders.values())
    assert folders.total() > 10
    assert scores(Editor.load(SHOP)) == pytest.approx(scores(editor), abs=1e-6)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert scores(Editor.load(SHOP)) == pytest.approx(scores(editor), abs=1e-6)


def test_200_sessions_go_up_in_one_commit_with_last_only(hub, cli, tmp_path):
    editor = new_editor(tune="none")
    editor.add(photos(["mug"]))
    for number in range(198):
        editor.rollback(number % 2)
    editor.save(tmp_path / "work")
    assert cli("push", tmp_path / "work", SHOP, "--last-only", "--json").json["sessions"] == [199]
    assert (hub.calls.count("commit"), list(hub.repos[SHOP].tags)) == (1, ["session-199"])
    assert len(hub.calls) < 40
    pulled = Editor.load(SHOP)
    assert scores(pulled) == pytest.approx(scores(editor), abs=1e-6)
    pulled.rollback(0)
    assert pulled.push_to_hub(SHOP)["sessions"] == [200]
