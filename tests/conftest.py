import hashlib
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from threadpoolctl import threadpool_limits

from tests.builders import BASE, new_editor, photos, tiny_timm, write_folders
from tests.store.hub_standin import StandIn
from warpedit.cli import main
from warpedit.encoders.loading import load_backbone
from warpedit.rotation.basis import SecondMoment

SHARED = Path(os.environ.get("WARPEDIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)
    threadpool_limits(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for libraries that load later, and for the processes that tests start


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def bases_solved_once():
    """Hundreds of tests start the same tiny workspace, and most of that time goes into the same eigenvectors."""
    solve = SecondMoment.eigenvectors
    solved = {}

    def eigenvectors(moment):
        content = hashlib.sha256(moment.sum.cpu().numpy().tobytes()).digest()
        key = (content, moment.sum.shape, moment.sum.device, moment.rank)
        if key not in solved:
            solved[key] = solve(moment)
        return solved[key].clone()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SecondMoment, "eigenvectors", eigenvectors)
        yield


@pytest.fixture(scope="session")
def real_data():
    if not SHARED.is_dir():
        pytest.skip("needs the real data sets in ../shared/data; see docs/explanation/development.md")
    return SHARED


@pytest.fixture
def loopback_only(monkeypatch):
    """Stops any connection that is not to this machine before it is made, and lists the attempts."""
    import huggingface_hub

    attempts, resolve = [], socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            attempts.append(host)
            raise OSError(f"this test may not reach {host}")
        return resolve(host, *args, **kwargs)

    huggingface_hub.close_session()
    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield attempts
    assert attempts == []


@pytest.fixture
def hub(loopback_only, monkeypatch, tmp_path):
    """Points the Hub client at a stand-in, with a dummy token and an empty cache."""
    from huggingface_hub import constants, hf_api

    with StandIn() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_DISABLE_XET": True}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # its client outlives a test
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        yield server
        server.shutdown()


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. An exception that would be a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny timm model with twelve classes, saved as timm saves one."""
    folder, backbone = tmp_path_factory.mktemp("model"), load_backbone(tiny_timm(), image_size=32)
    backbone.write_stock(folder, *backbone.stock_head(), [f"own {index}" for index in range(12)], {})
    return folder


@pytest.fixture
def work(tmp_path):
    """A saved workspace on BASE, with WaRP."""
    new_editor().save(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def folders(tmp_path):
    """`folders("name", classes, count, first)` writes class folders."""
    return lambda name, classes=BASE, count=5, first=0: write_folders(tmp_path / name, photos(classes, count, first))
