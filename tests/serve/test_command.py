import re
import subprocess
import sys

import httpx
import pytest
import uvicorn

from tests.serve.clients import add, counts, ok, until
from warpedit.cli import serving
from warpedit.serve import listening


def test_from_nothing_to_a_server_and_a_kill_during_an_add(model_folder, tmp_path, background):
    work = tmp_path / "work"
    command = [sys.executable, "-m", "warpedit", "serve", work, "--model", model_folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                assert ok(client.get("/classes")) == []
                ok(add(client, "mug"))
                doomed = background(add, client, "nut", 600)
                until(lambda: (ok(client.get("/health"))["change"] or {}).get("done"))
                process.kill()
                assert isinstance(doomed.exception(), httpx.TransportError)
        finally:
            process.kill()
    assert counts(work) == {"mug": 5}


def test_the_same_command_starts_it_again_and_another_model_is_refused(cli, model_folder, tmp_path, monkeypatch):
    def interrupted(server, sockets):
        raise KeyboardInterrupt

    monkeypatch.setattr(uvicorn.Server, "run", interrupted)
    command = ["serve", tmp_path / "work", "--port", 0, "--device", "cpu", "--model"]
    for _ in range(2):
        outcome = cli(*command, model_folder)
        assert (outcome.code, "http://127.0.0.1:" in outcome.out) == (0, True)
    assert "Leave --model out" in cli(*command, "owner/other").err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--model facebook/dinov2-small"),
        (["--model", "./none", "--read-only"], "--read-only"),
        (["--model", "./none", "--library", "./nowhere"], "No such folder or file: nowhere"),
        (["--host", "shop.example"], "WARPEDIT_TOKEN"),
    ],
)
def test_a_wrong_command_makes_nothing(options, cause, cli, tmp_path, monkeypatch):
    monkeypatch.delenv("WARPEDIT_TOKEN", raising=False)
    assert cause in cli("serve", tmp_path / "work", *options).err
    assert not (tmp_path / "work").exists()


def test_a_taken_port_and_a_missing_extra(cli, originals, monkeypatch):
    with listening.listen("127.0.0.1", 0) as taken:
        assert "another --port" in cli("serve", originals("empty"), "--port", taken.getsockname()[1]).err
    monkeypatch.setattr(serving, "find_spec", lambda name: None)
    assert 'pip install ".[serve]"' in cli("serve", originals("empty")).err
