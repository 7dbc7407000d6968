import http.client

import pytest

from tests.builders import contents
from tests.serve.clients import add, ok, png, refused, until
from warpedit.errors import WarpeditError
from warpedit.serve import guard, listening, service

CHANGES = [
    "add",
    "reject",
    "remove",
    "rename",
    "forget",
    "move",
    "merge",
    "rollback",
    "calibrate",
    "page/teach",
    "page/reject",
    "page/library/answer",
]


def test_only_its_own_page_may_use_it_from_a_browser(client):
    port = client.base_url.port
    for headers in (
        {"Origin": "https://shop.example"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert "another site" in refused(add(client, "mug", 1, headers=headers), 403)
        assert "another site" in refused(client.get("/export", headers=headers), 403)
    assert client.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200  # a link to the page
    assert ok(add(client, "mug", 1, headers={"Origin": client.url}))["session"] == 1
    for host in ("shop.example", f"localhost.example:{port}", "127.0.0.1.example"):
        assert "WARPEDIT_TOKEN" in refused(client.get("/classes", headers={"Host": host}), 403)
    for host in (f"localhost:{port}", f"[::1]:{port}"):
        ok(client.get("/classes", headers={"Host": host}))


def test_with_a_token_every_route_that_holds_data_needs_it(serve):
    client = serve(token="secret")
    paths = ok(client.get("/openapi.json"))["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    for method, path in [*routes, ("get", "/"), ("get", "/page/state"), ("get", "/page/thumbnails/0123456789ab")]:
        for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer sécret".encode()}):
            assert "token" in refused(client.request(method, path, headers=headers), 403)
    ok(add(client, "mug", 1, headers={"Authorization": "Bearer secret", "Host": "shop.example"}))


def test_any_host_but_loopback_needs_a_token(monkeypatch):
    monkeypatch.setenv("WARPEDIT_TOKEN", " ")
    assert [listening.token_for(host) for host in ("127.0.0.1", "localhost", "::1")] == [None] * 3
    for host in ("0.0.0.0", "::", "", "shop.example"):
        with pytest.raises(WarpeditError, match="Set WARPEDIT_TOKEN"):
            listening.token_for(host)
    monkeypatch.setenv("WARPEDIT_TOKEN", "secret")
    assert listening.token_for("0.0.0.0") == "secret"


def test_read_only_answers_and_refuses_every_change(serve):
    client = serve(read_only=True)
    before = contents(client.work)
    for route in CHANGES:
        assert "read-only" in refused(client.post(f"/{route}", json={}), 403)
    ok(client.post("/predict", content=png("apple")))
    assert contents(client.work) == before


def test_a_gigabyte_is_refused_before_it_is_sent(client):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request("POST", "/add", headers={"Content-Length": str(10**9)})
    reply = connection.getresponse()
    assert (reply.status, b"limit of 100 MB" in reply.read()) == (413, True)
    connection.close()


def test_limits_on_a_body_of_unstated_length_and_on_files(client, monkeypatch):
    many = [("files", (f"{index}.png", b"x")) for index in range(5000)]
    assert "1,000 inputs" in refused(client.post("/add", data={"label": "mug"}, files=many), 413)
    assert "1,000 inputs" in refused(client.post("/predict", json={"inputs": [""] * 1001}), 413)
    monkeypatch.setattr(guard, "MAX_BODY_BYTES", 10**6)
    for route in ("/predict", "/remove"):
        assert "limit of 1 MB" in refused(client.post(route, content=iter([b" " * 400_000] * 3)), 413)


def test_a_full_queue_says_so_and_recovers(serve, gate, background, monkeypatch):
    monkeypatch.setattr(service, "MAX_PREDICTIONS", 1)
    client, held = serve(), gate("predict")
    first = background(client.post, "/predict", content=png("apple"))
    until(lambda: held.calls)
    second = client.post("/predict", content=png("apple"))
    assert "limit of 1 waiting predictions" in refused(second, 503)
    assert second.headers["Retry-After"] == "1"
    held.open()
    assert ok(first.result()) == ok(client.post("/predict", content=png("apple")))


def test_stalled_uploads_time_out_and_free_the_queue(serve, monkeypatch):
    monkeypatch.setattr(service, "MAX_CHANGES", 2)
    monkeypatch.setattr(guard, "MAX_STALL_SECONDS", 0.5)
    client = serve()
    connections = [http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60) for _ in range(2)]
    for connection in connections:
        headers = {"Content-Length": "5000", "Content-Type": "multipart/form-data; boundary=part"}
        connection.request("POST", "/add", b"--part\r\n", headers)
    for connection in connections:
        reply = connection.getresponse()
        assert (reply.status, b"stalled" in reply.read()) == (408, True)
        connection.close()
    assert ok(add(client, "mug"))["session"] == 1
