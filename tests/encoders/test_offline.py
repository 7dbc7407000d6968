"""A file that the Hub could not be asked for is never taken for one that the model lacks."""

import pytest
import torch
from huggingface_hub import constants

from tests.encoders import text_builders as tiny
from tests.store.hub_standin import Repo
from warpedit import WarpeditError
from warpedit.encoders.loading import load_backbone


@pytest.fixture
def cached(hub, tmp_path, monkeypatch):
    """Publishes a folder, loads it once, and goes offline. Gives its vectors and its folder in the cache."""

    def publish(folder):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        hub.repos["me/encoder"] = Repo(private=False, commits={"1" * 40: files})
        vectors = vectors_of("me/encoder")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        return vectors, tmp_path / "cache" / "models--me--encoder"

    return publish


def vectors_of(model):
    backbone = load_backbone(model)
    return backbone(backbone.probe())


def test_a_file_that_the_cache_lacks_is_an_error(cached, tmp_path):
    folder = tiny.tiny_sentence_model(tmp_path / "model", pooling="cls", prompt="query: ")
    vectors, cache = cached(folder)
    assert torch.equal(vectors_of("me/encoder"), vectors)
    assert torch.equal(vectors_of(folder), vectors)
    for name in ("modules.json", "1_Pooling/config.json", "config_sentence_transformers.json", "tokenizer_config.json"):
        path = cache / "snapshots" / ("1" * 40) / name
        moved = path.rename(path.with_suffix(".gone"))
        with pytest.raises(WarpeditError, match=f"Hub cannot be reached.*has a {name}"):
            load_backbone("me/encoder")
        moved.rename(path)


def test_a_file_that_the_hub_said_is_absent_stays_absent(cached, tmp_path):
    vectors, cache = cached(tiny.tiny_encoder(tmp_path / "model"))
    assert torch.equal(vectors_of("me/encoder"), vectors)
    (cache / ".no_exist" / ("1" * 40) / "README.md").unlink()  # a card may state a prompt
    with pytest.raises(WarpeditError, match=r"has a README\.md"):
        load_backbone("me/encoder")


@pytest.mark.parametrize("status", [404, 502])
def test_a_mirror_may_say_that_a_file_is_absent_and_its_failure_does_not(hub, tmp_path, monkeypatch, status):
    folder = tiny.tiny_encoder(tmp_path / "model")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.repos["me/encoder"] = Repo(private=False, commits={"1" * 40: files})
    follow = hub._follow

    def without_headers(*arguments):
        reply = follow(*arguments)
        return (status, {}, {}) if reply[0] == 404 else reply

    monkeypatch.setattr(hub, "_follow", without_headers)
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client waits between its retries
    if status == 404:
        assert torch.equal(vectors_of("me/encoder"), vectors_of(folder))
    else:
        with pytest.raises(WarpeditError, match="Hub cannot be reached"):
            load_backbone("me/encoder")
