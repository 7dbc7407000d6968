"""Open files, uploads, arrays and tensors, and inputs one at a time."""

import io
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.builders import photo
from tests.data.trees import pack, png, write
from warpedit import WarpeditError
from warpedit.data.items import Item
from warpedit.data.sources import read_items, stream_items

IMAGE = photo("mug")
PIXELS = np.array(IMAGE)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


def written():
    """As `save` leaves it: at its end."""
    buffer = io.BytesIO()
    IMAGE.save(buffer, "PNG")
    return buffer


def starlette_upload():
    return pytest.importorskip("starlette.datastructures").UploadFile(written(), filename="mug.png")


def flask_upload():
    return pytest.importorskip("werkzeug.datastructures").FileStorage(written(), filename="mug.png", name="field")


def streamlit_upload():
    buffer = written()
    buffer.name = "mug.png"
    return buffer


FORMS = {
    "a buffer": (written, None),
    "bytes": (lambda: written().getvalue(), None),
    "a memory view": (lambda: written().getbuffer(), None),
    "a response": (lambda: SimpleNamespace(read=io.BytesIO(written().getvalue()).read), None),
    "a dataset cell": (lambda: {"bytes": written().getvalue(), "path": None}, None),
    "Starlette": (starlette_upload, "mug.png"),
    "Flask": (flask_upload, "mug.png"),
    "Django": (lambda: SimpleNamespace(file=written(), name="mug.png"), "mug.png"),
    "Streamlit": (streamlit_upload, "mug.png"),
    "an item": (lambda: Item("mug.png", written().getvalue), "mug.png"),
    "an array": (lambda: PIXELS, None),
    "channels first": (lambda: PIXELS.transpose(2, 0, 1), None),
    "int64": (lambda: PIXELS.astype(np.int64), None),
    "16 bits": (lambda: PIXELS.astype(np.uint16) * 257, None),
    "floats to 1": (lambda: PIXELS / 255, None),
    "floats to 255": (lambda: PIXELS.astype(np.float32), None),
    "a tensor": (lambda: TENSOR, None),
    "a tensor with a gradient": (lambda: (TENSOR / 255).requires_grad_(), None),
    "a bfloat16 tensor": (lambda: TENSOR.bfloat16(), None),
    "a batch of one": (lambda: TENSOR[None], None),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_one_image(name):
    make, source = FORMS[name]
    items = [*stream_items(make()), *stream_items([make()])]
    items += read_items({"mug": make()}).items + read_items({"mug": [make()]}).items
    assert [(one.open().tobytes(), one.source) for one in items] == [(IMAGE.tobytes(), source)] * 4


def test_an_open_file_is_left_as_it_was_and_may_be_closed_afterwards(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    with (tmp_path / "a.png").open("rb") as file, (tmp_path / "a.png").open() as text:
        good, bad = stream_items([file, text])
        assert file.tell() == 0
    assert good.open().tobytes() == IMAGE.tobytes()
    for item, message in [(bad, 'a.png: .* "rb"'), (next(stream_items(file)), "closed")]:
        with pytest.raises(WarpeditError, match=message):
            item.open()


def test_batches_and_grey_arrays():
    batch = np.stack([PIXELS, PIXELS[::-1]])
    for data in (batch, torch.from_numpy(batch).permute(0, 3, 1, 2)):
        assert np.array_equal([np.asarray(one.open()) for one in stream_items(data)], batch)
    for grey in (PIXELS[:, :, 0], PIXELS[:, :, :1], TENSOR[:1]):
        assert np.array_equal(next(stream_items(grey)).open(), PIXELS[:, :, [0, 0, 0]])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (PIXELS / 128 - 1, "not normalised"),
        (PIXELS * np.nan, "floats from 0 to 1"),
        (np.zeros((8, 8, 8), np.uint8), r"shape \(8, 8, 8\)"),
        (np.zeros((0, 0, 3), np.uint8), r"shape \(0, 0, 3\)"),
    ],
)
def test_an_array_that_is_no_picture_is_refused(array, message):
    with pytest.raises(WarpeditError, match=f"image 0: .*{message}"):
        next(stream_items(array)).open()


def test_paths_come_in_order_and_a_missing_one_keeps_its_place(tmp_path, monkeypatch, caplog, loopback_only):
    monkeypatch.chdir(write(tmp_path, "z.png in/b.png in/a/c.png", {"in/notes.md": "x", "cut.zip": "PK"}))
    items = list(stream_items(["z.png", "me/gone", "cut.zip", "in"]))
    assert [one.source for one in items] == ["z.png", "me/gone", "cut.zip", "in/a/c.png", "in/b.png"]
    assert "in/notes.md: not an image" in caplog.text
    assert [one.source for one in stream_items(np.array(["z.png"]))] == ["z.png"]
    with pytest.raises(WarpeditError, match="me/gone: No such folder or file"):
        items[1].open()
    for lone in ("me/gone", ["me/gone"], "x" * 5000):
        with pytest.raises(WarpeditError, match="No such folder or file"):
            stream_items(lone)
    (tmp_path / "empty").mkdir()
    with pytest.raises(WarpeditError, match="No photos found in empty"):
        list(stream_items("empty"))
    assert list(stream_items([])) == []


def test_a_table_gives_its_photos_in_its_order(tmp_path):
    write(tmp_path, "images/a.png images/b.png", {"test.csv": "id\nb\ngone\na\n"})
    first, gone, last = stream_items(tmp_path / "test.csv")
    assert (first.origin, last.origin) == (f"{tmp_path}/images/b.png", f"{tmp_path}/images/a.png")
    with pytest.raises(WarpeditError, match="line 3: there is no photo 'gone'"):
        gone.open()


def test_a_stream_keeps_nothing_of_what_it_has_given(tmp_path):
    def peak(data, **options):
        tracemalloc.start()
        count = sum(1 for _ in stream_items(data, **options))
        return count, tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    write(tmp_path, "images/a.png", {f"{size}.csv": "file,text\n" + "a.png,one\n" * size for size in (300, 3000)})
    for make, kind in [
        (lambda size: tmp_path / f"{size}.csv", "image"),
        (lambda size: tmp_path / f"{size}.csv", "text"),
        (lambda size: (bytes(1000) for _ in range(size)), "image"),
    ]:
        few, many = peak(make(300), kind=kind), peak(make(3000), kind=kind)
        assert (few[0], many[0]) == (300, 3000)
        assert many[1] < few[1] + 30_000


def test_reading_data_imports_no_model_library(tmp_path):
    path = pack(tmp_path / "a.zip", "", {"a.png": png("a"), "labels.csv": "file,label\na.png,mug"})
    script = f"import sys, warpedit.data.sources as s; s.read_items({str(path)!r}).items[0].open(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "datasets", "pandas"}.intersection(loaded)
