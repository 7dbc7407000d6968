"""Parquet files, what `datasets` saves and streams, and Hub datasets."""

from concurrent.futures import ThreadPoolExecutor

import datasets
import pandas as pd
import pytest

from tests.builders import photo
from tests.data.trees import counts, labels_of, pack, png, sentences_of, write
from tests.store.hub_standin import Repo, StandIn
from warpedit import WarpeditError
from warpedit.data.items import digest_of
from warpedit.data.sources import HELD_OUT_SPLITS, Columns, read_items, stream_items


def table(labels, names=None, image="image", label="label"):
    rows = datasets.Dataset.from_dict({image: [photo("a", i) for i in range(len(labels))], label: labels})
    return rows.cast_column(label, datasets.ClassLabel(names=names)) if names else rows


def test_tables_by_column_and_split(tmp_path):
    assert counts(table([1, 1, 0], ["007", "NA", "unused"], "picture", "kind")) == {"NA": 2, "007": 1}
    assert read_items(table([10, 2, 1]).with_format("torch")).names == ["1", "2", "10"]
    with pytest.raises(WarpeditError, match="`label_column` with one of: image, product"):
        counts(table(["b", "a"], label="product"))
    assert counts(table(["b", "a"], label="product"), Columns(label="product")) == {"a": 1, "b": 1}

    splits = datasets.DatasetDict(train=table(["a", "a"]), test=table(["b"]))
    for name, rows in splits.items():
        rows.to_parquet(tmp_path / "set" / "data" / f"{name}-00000-of-00001.parquet")
    root = (tmp_path / "set").rename(tmp_path / "set [1]")
    for data in (splits, root):
        assert counts(data) == {"a": 2}
        assert counts(data, usual=HELD_OUT_SPLITS) == counts(data, Columns("test")) == {"b": 1}
        with pytest.raises(WarpeditError, match="no split 'dev'"):
            counts(data, Columns("dev"))
    assert counts(root / "data" / "test-00000-of-00001.parquet") == {"b": 1}


def test_a_damaged_parquet_file_is_named(tmp_path):
    (tmp_path / "rows.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(WarpeditError, match=r"rows\.parquet"):
        counts(tmp_path / "rows.parquet")


@pytest.mark.parametrize(
    "path", ["./photso", "photso", "../a/photso", "/photso/a", "a/rows.parquet", "a/b.json", "a/b.tgz"]
)
def test_a_mistyped_path_never_reaches_the_hub(loopback_only, path):
    with pytest.raises(WarpeditError, match="No such folder"):
        counts(path)


def parquet(tmp_path, labels):
    table(labels, ["mug", "nut"]).to_parquet(tmp_path / "rows.parquet")
    return (tmp_path / "rows.parquet").read_bytes()


def test_a_label_of_minus_one_is_unlabelled_only_under_a_class_label():
    assert read_items(table([1, -1, 0])).names == ["-1", "0", "1"]
    names = ["mug", "nut"]
    found = read_items(table([1, -1, 1], names))
    assert (len(found), found.names) == (2, ["nut"])
    assert found.skipped[0].startswith("the data row 1: unlabelled")
    with pytest.raises(WarpeditError, match=r"Every row .* is unlabelled"):
        read_items(table([-1, -1], names))
    assert len(read_items(table([-1, -1], names), labelled=False)) == 2


@pytest.mark.parametrize(
    ("labels", "column", "message"),
    [
        ([[0], [0, 1]], "labels", r"(?s)multi-label.*row 1: 0, 1"),
        ([{"bbox": [[1, 2, 3, 4]]}], "objects", "detection"),
        ([photo("mask")], "label", "segmentation"),
        (["mug", None], "label", "row 1: None"),
        ([0.25], "label", "row 0: 0.25"),
    ],
)
def test_a_dataset_without_one_class_a_row_is_refused_by_cause(labels, column, message):
    with pytest.raises(WarpeditError, match=message):
        read_items(table(labels, label=column))


def test_saved_and_streaming_datasets_give_the_same_photos(tmp_path):
    splits = datasets.DatasetDict(train=table([1, 0, 1], ["mug", "nut"]), valid=table([0], ["mug", "nut"]))
    splits.save_to_disk(tmp_path / "wrapper" / "saved [1]")
    saved, rows = tmp_path / "wrapper" / "saved [1]", splits["train"]
    untyped = datasets.IterableDataset.from_generator(
        lambda: ({"image": photo("a", row), "label": name} for row, name in enumerate(["nut", "mug", "nut"]))
    )
    streams = datasets.IterableDatasetDict({name: one.to_iterable_dataset() for name, one in splits.items()})
    expected = [(label, digest_of(photo("a", row))) for label, row in [("mug", 1), ("nut", 0), ("nut", 2)]]
    for data in (rows.select([1, 0, 2]), saved, saved / "train", saved.parent, streams, streams["train"], untyped):
        items = read_items(data).items * 8
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(lambda one: (one.label, digest_of(one.open())), items)) == expected * 8
    assert counts(saved, usual=HELD_OUT_SPLITS) == counts(streams, usual=HELD_OUT_SPLITS) == {"mug": 1}


def test_a_stream_is_read_only_as_far_as_it_is_used():
    def rows():
        yield from ({"image": {"bytes": png(name), "path": None}} for name in "ab")
        raise AssertionError("read too far")

    items = stream_items(datasets.IterableDataset.from_generator(rows))
    assert next(items).open().size == next(items).open().size == (2, 2)


@pytest.mark.parametrize(
    "shards",
    [
        "data/train-00000-of-00002.parquet data/train-00001-of-00002-9a1f.parquet data/test-00000-of-00001.parquet",
        "default/train/0000.parquet default/train/0001.parquet default/test/0000.parquet",
        "train_0.parquet train_1.parquet test_0.parquet",
        "part-00000-c000.snappy.parquet part-00001-c000.snappy.parquet",
    ],
)
def test_parquet_shards_are_one_split(tmp_path, shards):
    files = dict(zip(shards.split(), [parquet(tmp_path, [0]), parquet(tmp_path, [1, 1]), b"not read"], strict=False))
    for data in (write(tmp_path / "set", "", files), pack(tmp_path / "set.zip", "", files)):
        assert counts(data) == {"mug": 1, "nut": 2}


def test_a_config_is_chosen_through_the_split(tmp_path):
    files = {"en/train.parquet": [0], "fr/train.parquet": [1], "fr/test.parquet": [1, 1]}
    root = write(tmp_path / "set", "", {name: parquet(tmp_path, labels) for name, labels in files.items()})
    with pytest.raises(WarpeditError, match=r"several configs\. Pass `split` with one of: en/train, fr/test, fr/train"):
        read_items(root)
    assert (counts(root, Columns("en")), counts(root, Columns("fr/test"))) == ({"mug": 1}, {"nut": 2})


def test_a_parquet_file_or_a_data_frame_may_list_files(tmp_path):
    write(tmp_path, "images/a.png images/b.png")
    frame = pd.DataFrame({"file_name": ["a.png", "b.png"], "label": [10, 2]})
    frame.to_parquet(tmp_path / "metadata.parquet")
    frame["file_name"] = [str(tmp_path / "images" / name) for name in frame["file_name"]]
    assert labels_of(tmp_path) == labels_of(frame) == {"a": "10", "b": "2"}


def test_sentences_in_datasets(tmp_path):
    rows = datasets.Dataset.from_dict({"sentence": ["null", "007"], "intent": [1, 0], "idx": [0, 1]})
    rows = rows.cast_column("intent", datasets.ClassLabel(names=["NA", "refund"]))
    rows.to_parquet(tmp_path / "train.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for data in (rows, rows.to_iterable_dataset(), tmp_path, tmp_path / "saved"):
        assert sentences_of(data) == [("007", "NA"), ("null", "refund")]
        assert [one.source for one in stream_items(data, kind="text")] == ["null", "007"]


@pytest.fixture
def downloads(hub, tmp_path, monkeypatch):
    """The files that were asked of the stand-in."""
    settings = {"HF_ENDPOINT": hub.url, "HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}
    for name, value in (settings | {"HF_DATASETS_CACHE": tmp_path, "DOWNLOADED_DATASETS_PATH": tmp_path}).items():
        monkeypatch.setattr(datasets.config, name, value)
    asked = set()

    def answer(request, body):
        if request.startswith("GET") and request.endswith(".parquet"):
            asked.add(request.rpartition("/")[2])
        return StandIn.answer(hub, request, body)

    hub.answer = answer
    return asked


def test_only_the_split_in_use_is_fetched_from_the_hub_and_it_stays_cached(hub, downloads, tmp_path, monkeypatch):
    files = {"train.parquet": parquet(tmp_path, [1, 1, 0]), "test.parquet": parquet(tmp_path, [0])}
    hub.repos["me/photos"] = Repo(private=False, commits={"1" * 40: files})
    assert counts("me/photos") == {"mug": 1, "nut": 2}
    assert downloads == {"train.parquet"}
    assert counts("me/photos", Columns("test")) == {"mug": 1}
    with pytest.raises(WarpeditError, match="me/other"):
        counts("me/other")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert counts("me/photos") == {"mug": 1, "nut": 2}


def test_a_hub_dataset_with_several_configs(hub, downloads, tmp_path):
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.parquet\n" for name in ("en", "fr"))
    files = {"en.parquet": parquet(tmp_path, [0]), "fr.parquet": parquet(tmp_path, [1])}
    files["README.md"] = f"---\nconfigs:\n{configs}---\n".encode()
    hub.repos["me/both"] = Repo(private=False, commits={"2" * 40: files})
    with pytest.raises(WarpeditError, match=r"several configs: en, fr\. Pass `split` as in en/train"):
        counts("me/both")
    assert counts("me/both", Columns("fr/train")) == counts("me/both", Columns("fr")) == {"nut": 1}
    assert downloads == {"fr.parquet"}
