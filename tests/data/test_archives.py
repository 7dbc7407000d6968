import io
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.data.trees import labels_of, pack, png, write
from warpedit import WarpeditError
from warpedit.data import files
from warpedit.data.images import open_image
from warpedit.data.sources import Columns, read_items, stream_items

RIGHT = {"a": "cup", "b": "mug"}


@pytest.mark.parametrize("name", ["photos.zip", "photos.tar.gz"])
@pytest.mark.parametrize("prefix", ["", "photos/", "./archive/photos/", "/photos/", "photos\\"])
def test_an_archive_is_read_through_its_wrapper_and_nothing_is_written(tmp_path, name, prefix):
    clutter = {"__MACOSX/photos/cup/._a.png": b"junk", f"{prefix}.DS_Store": b"junk"}
    path = pack(tmp_path / name, f"{prefix}cup/a.png {prefix}mug/b.png", clutter)
    with path.open("rb") as file:
        assert labels_of(path) == labels_of(file) == RIGHT
    assert list(tmp_path.iterdir()) == [path]


def test_an_archive_of_one_class_or_of_loose_photos(tmp_path):
    assert labels_of(pack(tmp_path / "one.zip", "photos/mug/a.png")) == {"a": "mug"}
    path = pack(tmp_path / "loose.zip", "b.png a.png")
    assert labels_of({"mug": [path]}) == {"a": "mug", "b": "mug"}
    assert [one.source for one in stream_items(path)] == [f"{path}/a.png", f"{path}/b.png"]
    assert labels_of(pack(tmp_path / "two.zip", "v1/nut/c.png v2/cup/a.png v2/mug/b.png"), Columns("v2")) == RIGHT


def test_names_that_macos_writes_without_the_utf8_flag(tmp_path):
    data = pack(tmp_path / "a.zip", ["CafeXX/a.png"]).read_bytes()
    (tmp_path / "a.zip").write_bytes(data.replace(b"XX", "\u0301".encode()))
    assert labels_of(tmp_path / "a.zip") == {"a": "Café"}
    (tmp_path / "a.zip").write_bytes(data.replace(b"XX", b"\x82\x82"))
    with pytest.raises(WarpeditError, match=r"not in UTF-8\. Unpack it"):
        read_items(tmp_path / "a.zip")


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_threads_each_get_their_own_member(tmp_path, name):
    names = [f"mug/{index:03}.png" for index in range(200)]
    items = read_items(pack(tmp_path / name, names)).items
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda one: one.open(), items)) == [open_image(png(one)) for one in names]


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
@pytest.mark.parametrize("limit", ["MAX_ARCHIVE_FILES", "MAX_ARCHIVE_BYTES", "MAX_FILE_BYTES"])
def test_an_archive_past_a_limit_is_refused(tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr(files, limit, 2)
    with pytest.raises(WarpeditError, match="past the limit of"):
        read_items(pack(tmp_path / name, "mug/a.png mug/b.png mug/c.png"))


def test_members_that_point_elsewhere_are_refused(tmp_path):
    write(tmp_path, "outside.png")
    (tmp_path / "in").mkdir()
    with pytest.raises(WarpeditError, match="points outside"):
        read_items(pack(tmp_path / "in" / "a.zip", "mug/a.png ../b.png"))
    with tarfile.open(tmp_path / "in" / "a.tar", "w") as archive:
        link = tarfile.TarInfo("mug/a.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "outside.png")
        archive.addfile(link)
    with pytest.raises(WarpeditError, match="a link"):
        read_items(tmp_path / "in" / "a.tar")
    for cell in (tmp_path / "outside.png", "../outside.png"):
        with pytest.raises(WarpeditError, match="no photo"):
            read_items(pack(tmp_path / "in" / "b.zip", "a.png", {"labels.csv": f"file,label\n{cell},mug"}))


def test_damage_is_named(tmp_path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("mug/a.png", png("a"))
    path = tmp_path / "a.zip"
    for data, message in {
        buffer.getvalue()[:-30]: "a.zip is damaged",
        buffer.getvalue().replace(b"IDAT", b"XXXX"): "a.zip/mug/a.png: .*cannot be unpacked",
    }.items():
        path.write_bytes(data)
        with pytest.raises(WarpeditError, match=message):
            labels_of(path)
