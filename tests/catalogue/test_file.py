"""A catalogue's one file, and its pickle."""

import pickle

import numpy as np
import pytest
import safetensors.numpy

from tests.catalogue.clusters import HEADS, PROBES, cluster, labelled, scores, taught
from warpedit import Catalogue, WarpeditError
from warpedit.catalogue import file


def through_a_file(catalogue, folder):
    catalogue.save(folder / "42.safetensors")
    return Catalogue.load(folder / "42.safetensors")


def through_a_pickle(catalogue, _):
    return pickle.loads(pickle.dumps(catalogue))


@pytest.mark.parametrize("through", [through_a_file, through_a_pickle])
@pytest.mark.parametrize("head", HEADS)
def test_it_comes_back_whole_and_goes_on_as_if_it_had_never_stopped(tmp_path, head, through):
    catalogue = taught(head)
    catalogue.calibrate(*labelled(count=8, first=20), negatives=cluster("other", 3))
    catalogue.remove("key")
    loaded = through(catalogue, tmp_path)
    assert loaded.predict(PROBES, explain=2) == catalogue.predict(PROBES, explain=2)
    assert loaded.examples(rejected=True) == catalogue.examples(rejected=True)

    for one in (catalogue, loaded):
        one.add(cluster("mug"), "mug")
        one.forget("cup-1")
    assert loaded.classes() == catalogue.classes()
    assert loaded.examples() == catalogue.examples()
    assert scores(loaded) == pytest.approx(scores(catalogue), abs=1e-5)
    assert [one["label"] for one in loaded.predict(PROBES)] == [one["label"] for one in catalogue.predict(PROBES)]


def test_an_empty_one_comes_back_with_its_head(tmp_path):
    assert repr(through_a_file(Catalogue("gkeal"), tmp_path)) == "<Catalogue of 0 classes, gkeal head>"


@pytest.mark.parametrize("head", HEADS)
def test_what_was_forgotten_or_removed_is_not_in_the_file(tmp_path, head):
    catalogue = taught(head)
    private = cluster("private", 3)
    catalogue.add(private[:2], ["cup", "secret class"], ids=["secret-0", "secret-1"])
    catalogue.reject(private[2:], ids=["secret-2"])
    path = tmp_path / "42.safetensors"

    def traces():
        catalogue.save(path)
        data = path.read_bytes()
        return [part in data for part in (b"secret", *(vector.tobytes() for vector in private))]

    assert traces() == [True] * 4
    catalogue.forget(["secret-0", "secret-2"])
    catalogue.remove("secret class")
    assert traces() == [False] * 4


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = tmp_path / "42.safetensors"
    catalogue = taught()
    catalogue.save(path)
    catalogue.remove("cup")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        catalogue.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert len(Catalogue.load(path).classes()) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(cluster("cup")[0].tobytes(), cluster("pen")[0].tobytes()),
        lambda data: data.replace(b'"pen"', b'"pan"'),
        lambda data: safetensors.numpy.save({"weight": np.ones(3)}),
    ],
)
def test_a_damaged_or_foreign_file_is_named(tmp_path, damage):
    path = tmp_path / "42.safetensors"
    taught().save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(WarpeditError, match=r"42\.safetensors is damaged"):
        Catalogue.load(path)


def test_a_file_of_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(file, "FORMAT", file.FORMAT + 1)
        taught().save(tmp_path / "42.safetensors")
    with pytest.raises(WarpeditError, match="Upgrade warpedit"):
        Catalogue.load(tmp_path / "42.safetensors")
