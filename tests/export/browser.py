"""Runs a JavaScript module in Chromium, with onnxruntime-web and a folder served on loopback."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

RUNTIME = Path(__file__).parents[2] / ".venv" / "web" / "node_modules" / "onnxruntime-web" / "dist"
PAGE = """<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,">
<script type="importmap">{"imports": {"onnxruntime-web": "/runtime/ort.wasm.min.mjs"}}</script>
<script type="module" src="example.mjs"></script>"""


def logged_by(script, folder):
    """The arguments of the script's first `console.log`."""
    if not (RUNTIME.is_dir() and shutil.which("chromium") and find_spec("playwright")):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("needs onnxruntime-web, Chromium and playwright: run .ci/web and .ci/browser")
    from playwright.sync_api import sync_playwright

    (folder / "index.html").write_text(PAGE)
    (folder / "example.mjs").write_text(script)
    (folder / "runtime").symlink_to(RUNTIME)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        page = browser.new_page()
        page.add_init_script("onerror = (message) => console.log('error', message)")
        try:
            with page.expect_console_message(lambda message: message.type == "log", timeout=120_000) as logged:
                page.goto(f"http://127.0.0.1:{server.server_port}/")
            return [argument.json_value() for argument in logged.value.args]
        finally:
            server.shutdown()
