"""Folders and archives, built from a short description."""

import io
import json
import tarfile
import zipfile
import zlib
from collections import Counter

import openpyxl
from PIL import Image

from warpedit.data.items import checked
from warpedit.data.sources import read_items


def png(name):
    """A tiny picture that only this name has."""
    buffer = io.BytesIO()
    Image.frombytes("L", (2, 2), zlib.crc32(name.encode()).to_bytes(4)).save(buffer, "PNG")
    return buffer.getvalue()


def files_of(photos, others=None):
    """`photos` are paths with spaces between them. `others` maps a path to its text, bytes or JSON value."""
    files = {name: png(name) for name in (photos.split() if isinstance(photos, str) else photos)}
    for name, content in (others or {}).items():
        text = content if isinstance(content, (str, bytes)) else json.dumps(content, indent=1)
        files[name] = text.encode() if isinstance(text, str) else text
    return files


def write(root, photos="", others=None):
    for name, data in files_of(photos, others).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def pack(path, photos="", others=None):
    files = files_of(photos, others)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def workbook(merged=(), **sheets):
    """The bytes of an .xlsx file with these rows on each sheet."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def counts(data, *args, **options):
    return Counter(one.label for one in checked(read_items(data, *args, **options)).items)


def labels_of(data, *args, **options):
    """Each photo's class by its file's stem, after decoding them all."""
    items = checked(read_items(data, *args, **options)).items
    labels = {one.origin.rpartition("/")[2].partition(".")[0]: one.label for one in items}
    assert len(labels) == len(items)
    return labels


def sentences_of(data, *args, **options):
    return [(one.open(), one.label) for one in checked(read_items(data, *args, kind="text", **options)).items]
