import errno
import io
import logging
import shutil

import pytest
from PIL import Image

from tests.builders import contents, photo, photos
from tests.serve.clients import add, counts, files, ok, png, refused, sideways, until
from warpedit import Editor, progress
from warpedit.store.workspace import locked

BEFORE = {"apple": 6, "bread": 6, "cheese": 6}


def test_each_change_is_on_disk_when_it_is_acknowledged(client):
    report = ok(add(client, "mug"))
    assert sorted(example["source"] for example in report["examples"]) == [f"{index}.png" for index in range(5)]
    assert counts(client.work) == BEFORE | {"mug": 5}
    first, second, *_ = (example["id"] for example in report["examples"])
    steps = [
        ("forget", {"examples": [first]}, BEFORE | {"mug": 4}),
        ("move", {"examples": [second], "to": "apple"}, BEFORE | {"apple": 7, "mug": 3}),
        ("rename", {"old": "mug", "new": "a/b"}, BEFORE | {"apple": 7, "a/b": 3}),
        ("merge", {"name": "a/b", "into": "bread"}, {"apple": 7, "bread": 9, "cheese": 6}),
        ("remove", {"name": "cheese"}, {"apple": 7, "bread": 9}),
        ("rollback", {"session": 0}, BEFORE),
        ("calibrate", None, BEFORE),
    ]
    for session, (route, arguments, wanted) in enumerate(steps, start=2):
        assert ok(client.post(f"/{route}", json=arguments))["session"] == session
        assert counts(client.work) == wanted
    assert Editor.load(client.work).log()[-1]["calibration"]["reject_rate"] == 0.05


def test_a_repeat_counts_nothing_twice_and_a_correction_moves(client):
    ok(add(client, "mug"))
    assert ok(add(client, "mug"))["session"] is None
    correction = {"data": {"label": "cup"}, "files": files("mug", 2, first=4)}
    assert "mug" in refused(client.post("/add", **correction))
    assert ok(client.post("/add?move=true", **correction))["moved"] == 1
    assert counts(client.work) == BEFORE | {"mug": 4, "cup": 2}


def test_a_refused_change_leaves_nothing(client):
    before = contents(client.work)
    broken = [*files("apple", 1), *files("mug"), ("files", ("broken.jpg", b""))]
    for route, options, status, cause in [
        ("add?move=true", {"data": {"label": "mug"}, "files": broken}, 400, "broken.jpg"),
        ("add", {"files": files("mug")}, 400, "needs one label"),
        ("add", {"data": {"label": " "}, "files": files("mug")}, 400, "class name"),
        ("add", {"content": png("mug")}, 400, "label"),
        ("remove", {"json": {"name": "aple"}}, 400, "Did you mean 'apple'"),
        ("remove", {"data": {"name": "apple"}}, 422, "application/json"),
        ("rename", {"json": {"old": "apple", "new": "b", "force": True}}, 422, "force"),
        ("rollback", {"json": {"session": 9}}, 400, "no session 9"),
        ("forget", {"json": {"examples": ["photos/apple.png"]}}, 422, "pattern"),
        ("calibrate", {"json": {"data": "photos"}}, 422, "data"),
    ]:
        assert cause in refused(client.post(f"/{route}", **options), status)
    assert contents(client.work) == before
    assert ok(client.get("/health"))["session"] == 0


def test_an_id_is_never_tried_as_a_path(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "0123456789ab").write_bytes(png("apple"))
    assert "No such example" in refused(client.post("/forget", json={"examples": ["0123456789ab"]}))


def test_a_change_that_cannot_be_saved_is_never_seen(client, monkeypatch):
    def full(editor, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Editor, "save", full)
        assert "disk is full" in refused(add(client, "mug"), 507)
    assert [entry["name"] for entry in ok(client.get("/classes"))] == list(BEFORE)
    assert not list(client.work.glob("local/thumbnails/*"))
    assert ok(add(client, "mug"))["session"] == 1


def test_it_answers_and_shows_progress_during_a_slow_add(client, gate, background, caplog):
    caplog.set_level(logging.DEBUG, progress.logger.name)
    held = gate("save")
    adds = [background(add, client, name) for name in ("mug", "nut")]
    until(lambda: held.calls)
    health = ok(client.get("/health"))
    assert health["session"] == 0
    assert health["change"]["done"] == health["change"]["total"] > 0
    assert len(ok(client.post("/predict", content=png("mug")))[0]["top"]) == 3
    held.open()
    assert {ok(reply.result())["session"] for reply in adds} == {1, 2}
    assert ok(client.get("/health"))["change"] is None
    assert not [record for record in caplog.records if record.name == progress.logger.name]


def test_it_notices_a_command_and_waits_for_one(client, cli, background):
    assert cli("rename", client.work, "apple", "pear").code == 0
    assert ok(client.post("/predict", content=png("apple")))[0]["label"] == "pear"
    with locked(client.work):
        waiting = background(add, client, "mug")
        until(lambda: ok(client.get("/health"))["change"])
        editor = Editor.load(client.work)
        editor.add(photos(["nut"]))
        editor.save(client.work)
    assert ok(waiting.result())["session"] == 3
    assert list(counts(client.work)) == ["pear", "bread", "cheese", "nut", "mug"]


def test_a_lost_workspace_is_reported_while_predictions_go_on(client):
    away = shutil.move(client.work, client.work.with_name("away"))
    assert ok(client.post("/predict", content=png("apple")))[0]["label"] == "apple"
    assert "No such folder" in ok(client.get("/health"))["problem"]
    assert "No such folder" in refused(add(client, "mug"))
    shutil.move(away, client.work)
    assert ok(client.get("/health"))["status"] == "ok"


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_a_thumbnail_is_small_upright_and_bare(format, client):
    sent = {"files": ("C:\\Users\\me\\mug.png", sideways(photo("mug", size=(1024, 512)), format))}
    [example] = ok(client.post("/add", data={"label": "mug"}, files=sent))["examples"]
    assert example["source"] == "mug.png"
    data = client.get(f"/page/thumbnails/{example['id']}").content
    assert Image.open(io.BytesIO(data)).size == (256, 128)
    assert b"Maker of cameras" not in data
    assert contents(client.work / "local" / "thumbnails") == {f"{example['id']}.jpg": data}


def test_every_change_is_refused_unless_the_session_is_the_one_expected(client):
    example = ok(add(client, "mug", params={"expected_session": 0}))["examples"][0]["id"]
    before = contents(client.work)
    assert "is at session 1" in refused(add(client, "nut", params={"expected_session": 0}), 409)
    for route, arguments in [
        ("forget", {"examples": [example]}),
        ("move", {"examples": [example], "to": "apple"}),
        ("rename", {"old": "mug", "new": "cup"}),
        ("merge", {"name": "mug", "into": "bread"}),
        ("remove", {"name": "mug"}),
        ("rollback", {"session": 0}),
        ("calibrate", None),
    ]:
        assert "is at session 1" in refused(client.post(f"/{route}?expected_session=0", json=arguments), 409)
    assert contents(client.work) == before


def test_a_built_in_class_takes_examples_only_with_top_up(serve):
    client = serve("imagenet")
    ok(add(client, "thing", 2))
    moving = {"data": {"label": "carton"}, "files": files("thing", 1)}
    assert "top_up" in refused(client.post("/add?move=true", **moving))
    assert ok(client.post("/add?move=true&top_up=true", **moving))["moved"] == 1
    assert counts(client.work)["carton"] == 1


def test_inputs_are_rejected_listed_and_forgotten(client):
    ok(client.post("/reject", content=png("oil")))
    ok(client.post("/reject", data={"label": "apple"}, files=files("nut", 1)))
    rejected = ok(client.get("/examples?rejected=true"))
    assert [one["label"] for one in rejected] == [None, "apple"]
    ok(client.post("/forget", json={"examples": [rejected[0]["id"]]}))
    assert Editor.load(client.work).examples(rejected=True) == rejected[1:]


@pytest.mark.parametrize("route", ["forget", "remove"])
def test_what_is_erased_is_in_no_file_and_no_earlier_session(route, client):
    [example] = ok(client.post("/add", data={"label": "mug"}, files={"files": ("private.png", png("mug"))}))["examples"]
    arguments = {"forget": {"examples": [example["id"]]}, "remove": {"name": "mug"}}[route]
    assert client.get(f"/page/thumbnails/{example['id']}").status_code == 200
    assert ok(client.post(f"/{route}", json=arguments | {"erase": True}))["erased"] == 1
    refused(client.get(f"/page/thumbnails/{example['id']}"), 404)
    assert not [name for name, content in contents(client.work).items() if b"private.png" in content]
    ok(client.post("/rollback", json={"session": 1}))
    assert counts(client.work) == BEFORE
