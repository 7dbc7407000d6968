import threading

import pytest

from tests.serve.clients import add, counts, ok, refused
from warpedit import Editor


@pytest.fixture
def client(serve, library):
    client = serve("empty", library=library)
    ok(add(client, "mug"))
    return client


def ranking(client):
    while "progress" in (reply := ok(client.get("/page/library?class_id=0"))):
        pass
    return reply


def answer(client, scan, rows, session):
    body = {"scan": scan, "rows": rows, "label": "mug", "is_yes": True}
    return client.post(f"/page/library/answer?expected_session={session}", json=body)


def test_find_and_review_give_the_editors_answers(client, library):
    editor = Editor.load(client.work)
    for route, wanted in [
        ("/find?label=mug&top=7", editor.find(library, label="mug", top=7)),
        ("/review?count=3", editor.review(library, count=3)),
    ]:
        assert ok(client.get(route)) == [pytest.approx(one, abs=1e-4) for one in wanted]


def test_no_route_takes_a_path(client, serve, library):
    assert "no option 'library'" in refused(client.get("/find", params={"library": str(library)}))
    assert "--library" in refused(serve("taught").get("/find"), 404)
    scan = ranking(client)["scan"]
    assert client.get(f"/page/library/{scan}/0").headers["Content-Type"] == "image/jpeg"
    for row, status in [("damaged.png", 422), (-1, 422), (48, 404)]:
        refused(client.get(f"/page/library/{scan}/{row}"), status)


def test_rows_of_an_earlier_scan_are_refused_and_a_lost_file_spoils_no_other(client, library):
    first = ranking(client)
    lost, kept = first["shown"][:2]
    (library / lost["input"]).unlink()
    outcome = ok(answer(client, first["scan"], [lost["row"], kept["row"]], 1))
    assert [one["input"] for one in outcome["refused"]] == [lost["input"]]
    ok(client.post("/page/library/rescan"))
    assert ranking(client)["size"] == 47
    assert "has changed" in refused(answer(client, first["scan"], [0], outcome["session"]), 404)
    assert counts(client.work) == {"mug": 6}


def test_teaching_goes_on_while_the_library_is_read(serve, library, monkeypatch):
    may_finish, read = threading.Event(), Editor.library
    monkeypatch.setattr(Editor, "library", lambda editor, source: may_finish.wait(60) and read(editor, source))
    client = serve("empty", library=library)
    try:
        ok(add(client, "mug"))
        assert "progress" in ok(client.get("/page/library?class_id=0"))
    finally:
        may_finish.set()
    assert len(ranking(client)["shown"]) == 48
