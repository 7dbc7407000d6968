"""The requests in the guide, as they are written, against a server."""

import json
import shutil
import subprocess

import pytest

from tests.builders import photo
from tests.pages import blocks, run_page
from tests.serve.clients import counts

GUIDE = "docs/guides/page.md"


@pytest.fixture(autouse=True)
def photos_at_hand(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate(["one", "two", "photo"]):
        photo("mug", index).save(f"{name}.jpg")


def test_the_inference_client(client, cli, capsys, hub):
    photo("bread", 50).save("photo.jpg")
    printed, _ = run_page(GUIDE, cli, capsys, {"http://127.0.0.1:8000": client.url})
    assert printed == "bread\n"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_commands(client):
    [block] = [block for block in blocks(GUIDE) if block.code.startswith("curl")]
    block.code = block.code.replace("localhost:8000", client.url)
    replies = [subprocess.check_output([*words, "--silent", "--noproxy", "*"]) for words in block.commands()]
    [answer] = json.loads(replies[1])
    assert (answer["label"], len(answer["nearest"])) == ("mug", 3)
    assert counts(client.work)["cup"] == 2
