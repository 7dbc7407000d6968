"""What the tests send, and a way to hold the editor in the middle of a call."""

import io
import threading
import time

from PIL import Image

from tests.builders import photo
from warpedit import Editor


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(name, index=0):
    return encoded(photo(name, index))


def sideways(image, format="PNG"):
    """As a phone saves it: turned, with a tag that says so."""
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "Maker of cameras"
    return encoded(image.transpose(Image.Transpose.ROTATE_90), format, exif=exif)


def files(name, count=5, first=0):
    return [("files", (f"{index}.png", png(name, index))) for index in range(first, first + count)]


def add(client, label, count=5, first=0, **options):
    return client.post("/add", data={"label": label}, files=files(label, count, first), **options)


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def refused(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def counts(work):
    """What is on disk."""
    return {entry["name"]: entry["examples"] for entry in Editor.load(work).classes()}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Gate:
    """Calls of a method of Editor wait here until `open`. `calls` has the first argument of each."""

    def __init__(self, monkeypatch, method):
        self.calls, self._open, original = [], threading.Event(), getattr(Editor, method)

        def gated(editor, first, **options):
            self.calls.append(first)
            assert self._open.wait(60)
            return original(editor, first, **options)

        monkeypatch.setattr(Editor, method, gated)

    def open(self):
        self._open.set()
