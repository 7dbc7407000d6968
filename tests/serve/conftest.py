import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from PIL import Image, ImageDraw

from tests.builders import new_editor, photos, tiny_timm, write_folders
from tests.encoders.text_builders import sentences, tiny_sentence_model
from tests.serve.clients import Gate
from warpedit import Editor
from warpedit.serve import listening
from warpedit.serve.app import create_app
from warpedit.serve.service import LiveWorkspace

MANY = [*(f"{number:03}.Bird" for number in range(47)), "047.American_Goldfinch"]


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """`originals(name)` is a workspace that is built once. Tests serve copies."""
    root = tmp_path_factory.mktemp("originals")
    builders = {
        "taught": lambda: new_editor(tune="none"),
        "empty": lambda: Editor.create(tiny_timm(), empty=True, image_size=32),
        "own": lambda: new_editor("appended"),
        "imagenet": lambda: Editor.create(tiny_timm(num_classes=1000), image_size=32),
        "many": lambda: Editor.create(tiny_timm(), base=photos(MANY, 1), tune="none", base_epochs=0, image_size=32),
        "text": lambda: Editor.create(
            tiny_sentence_model(root / "encoder"), base=sentences(["refund", "weather"]), tune="none"
        ),
    }

    def original(name):
        if not (root / name).exists():
            builders[name]().save(root / name)
        return root / name

    return original


@pytest.fixture
def serve(originals, tmp_path):
    """`serve(name, **options)` starts a server on loopback, and gives a client with `.work`, `.url` and `.service`."""

    def start(name="taught", **options):
        work = shutil.copytree(originals(name), tmp_path / name)
        app, listener = (
            create_app(LiveWorkspace(work), **options),
            stack.enter_context(listening.listen("127.0.0.1", 0)),
        )
        server, url = listening.server_for(app), listening.address(listener)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()

        def stop():
            server.should_exit = True
            thread.join()

        stack.callback(stop)
        client = stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False))
        client.work, client.url, client.service, client.stop = work, url, app.state.service, stop
        return client

    with ExitStack() as stack:
        yield start


@pytest.fixture
def client(serve):
    return serve()


@pytest.fixture
def library(tmp_path):
    """Twelve mugs among 36 other photos, under names that say which is which, and a damaged file."""
    folder = write_folders(tmp_path / "library", photos(["mug", "nut", "oil", "pear"], 12, first=10))
    (folder / "damaged.png").write_bytes(b"no photo")
    return folder


@pytest.fixture
def background():
    with ThreadPoolExecutor(12) as pool:
        yield pool.submit


@pytest.fixture
def gate(monkeypatch, serve, background):
    """`gate("add")` holds calls of that method. A failed test opens it before its servers and threads stop."""
    gates = []
    yield lambda method: gates.append(Gate(monkeypatch, method)) or gates[-1]
    for one in gates:
        one.open()


@pytest.fixture(scope="session")
def arrow():
    """What the fake camera shows: a left arrow, off centre, in a frame that any crop would cut."""
    image = Image.new("L", (1280, 720), 0)
    draw = ImageDraw.Draw(image)
    draw.rectangle((20, 20, 1259, 699), fill=255)
    draw.polygon([(60, 360), (360, 120), (360, 280), (800, 280), (800, 440), (360, 440), (360, 600)], fill=0)
    return image


@pytest.fixture(scope="module")
def browser(arrow, tmp_path_factory):
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH; .ci/browser installs it")
    from playwright.sync_api import expect, sync_playwright

    film = tmp_path_factory.mktemp("camera") / "arrow.y4m"
    grey = b"\x80" * (1280 * 720 // 2)
    film.write_bytes(b"YUV4MPEG2 W1280 H720 F4:1 Ip A1:1 C420jpeg\nFRAME\n" + arrow.tobytes() + grey)
    flags = [
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-video-capture={film}",
        "--deny-permission-prompts",
    ]
    flags += ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags, chromium_sandbox=not is_root)


@pytest.fixture
def visit(browser, serve):
    """`visit(client)` opens its page. A script error, or a request to anywhere else, fails the test."""
    contexts, faults = [], []

    def open_page(client, path="/", script="", **options):
        contexts.append(browser.new_context(reduced_motion="reduce", **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: client.url in request.url or faults.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.add_init_script(script)
        page.goto(client.url + path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
