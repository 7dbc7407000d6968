"""The routes behind the page, without a browser."""

import base64
import io
import json
import zipfile

from tests.builders import photo
from tests.serve.clients import add, ok, png, refused
from warpedit import Editor


def read(client, contents, names=()):
    arguments = json.dumps({"names": list(names), "labelled": True}).encode()
    form = [("arguments", ("arguments.json", arguments)), *(("files", one) for one in contents.items())]
    return client.post("/page/read", files=form)


def test_the_state_is_paged(serve):
    client = serve("many")
    state = ok(client.get("/page/state"))
    assert [card["id"] for card in state["cards"]] == list(range(20))
    assert state["totals"]["classes"] == state["found"]["taught"] == 48
    state = ok(client.get("/page/state", params={"count": 2, "pinned": [30, 99], "named": ["040.Bird", "new"]}))
    assert [card["id"] for card in state["cards"]] == [0, 1, 30, 40]


def test_what_the_page_shows_is_computed_once_a_session(client, background, monkeypatch):
    calls = []
    for method in ("classes", "examples", "confusions"):
        original = getattr(Editor, method)
        monkeypatch.setattr(
            Editor,
            method,
            lambda *given, original=original, **options: calls.append(original.__name__) or original(*given, **options),
        )

    def look():
        calls.clear()
        for reply in [background(client.get, f"/page/{route}") for route in ["state", "mixups"] * 5]:
            ok(reply.result())
        return calls.count("classes"), calls.count("confusions")

    assert look() == (1, 1)
    assert (look(), calls) == ((0, 0), [])
    ok(add(client, "mug"))
    assert look() == (1, 1)


def test_a_drop_is_read_from_its_names_and_its_tables(client):
    names = ["shop/train/mug/0.png", "shop/train/nut/0.png", "shop/test/mug/1.png"]
    reply = ok(read(client, {}, names))
    assert reply["inputs"] == [{"label": "mug", "place": 0}, {"label": "nut", "place": 1}]
    assert reply["notes"] == ["shop/test/mug/1.png: it is held out, or has no class"]
    table = {"shop/labels.csv": b"file_name,label\na.png,mug\nb.png,nut\n"}
    reply = ok(read(client, table, ["shop/b.png", "shop/a.png"]))
    assert reply["inputs"] == [{"label": "mug", "place": 1}, {"label": "nut", "place": 0}]


def test_a_dropped_zip_is_unpacked(client):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("mug/0.png", png("mug"))
    [found] = ok(read(client, {"shop.zip": file.getvalue()}))["inputs"]
    assert (found["label"], base64.b64decode(found["data"])) == ("mug", png("mug"))


def test_a_dropped_table_never_reads_a_file_of_the_servers(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo("mug").save(tmp_path / "mine.png")
    for path in (tmp_path / "mine.png", "mine.png", "../mine.png"):
        reply = read(client, {"labels.csv": f"file_name,label\n{path},mug\n".encode()})
        assert "mine.png" in refused(reply)
