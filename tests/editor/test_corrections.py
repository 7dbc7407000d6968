"""Examples, what can be done to them, and starting again from them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.builders import BASE, PROBES, contents, new_editor, photo, photos, scores, tiny_timm, write_folders
from warpedit import Editor, WarpeditError
from warpedit.runtime import exact_float32

every_head = pytest.mark.parametrize("head", ["whitened", "prototype", "gkeal", "appended"])
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture(params=["small", "large"])
def base_size(request, monkeypatch):
    """A large base set chooses the head's settings, and so takes another path."""
    if request.param == "large":
        monkeypatch.setattr("warpedit.catalogue.changes._VIEW_BUDGET", 40)


@pytest.mark.parametrize("head", ["whitened", "prototype", "gkeal"])
def test_a_mistake_put_right_leaves_the_model_that_no_mistake_would_have_made(tmp_path, base_size, head):
    base, stray = photos(BASE, 6), photo("oil", 0)
    wrong = base | {"apple": [*base["apple"], stray, base["bread"][0]], "bread": base["bread"][1:]}
    editor = Editor.create(tiny_timm(), base=wrong, head=head, tune="none", image_size=32)
    editor.add({"mug": photos(["mug"], 3)["mug"], "mugs": [*photos(["mug"], 2, first=3)["mug"], photo("nut")]})
    editor.save(tmp_path / "work")
    editor, right = Editor.load(tmp_path / "work"), new_editor(head, "none")
    assert editor.forget([stray, photo("nut")])["exact"]
    editor.move(base["bread"][0], to="bread")
    assert editor.merge("mugs", into="mug")["removed"] == ["mugs"]
    right.add(photos(["mug"]))
    assert editor.classes() == right.classes()
    assert scores(editor) == pytest.approx(scores(right), abs=1e-4)


def test_a_small_base_set_counts_as_shots_do():
    later = Editor.create(tiny_timm(), empty=True, image_size=32)
    assert (later.classes(), later.examples(), later.embed(PROBES).shape) == ([], [], (7, 96))
    for call in (lambda: later.predict(PROBES), later.calibrate, lambda: later.export("out")):
        with pytest.raises(WarpeditError, match="no classes"):
            call()
    for name in BASE:
        later.add(photos([name], 6))
    assert scores(later) == pytest.approx(scores(new_editor(tune="none")), abs=1e-4)


@every_head
def test_examples_explanations_and_embeddings(tmp_path, head):
    editor, folder = new_editor(head), write_folders(tmp_path / "new", photos(["mug"], 3))
    added = editor.add(folder)["examples"]
    editor.save(tmp_path / "work")
    editor = Editor.load(tmp_path / "work")
    assert editor.examples("mug") == added == editor.examples()[-3:]
    assert {(Path(one["source"]).name, one["session"]) for one in added} == {(f"{i}.png", 1) for i in range(3)}
    (answer,) = editor.predict(added[0]["source"], explain=2)
    first, second = answer["nearest"]
    assert first == {key: added[0][key] for key in ("id", "label", "source")} | {
        "similarity": pytest.approx(1, abs=1e-3)  # a tuned session may read its examples in bfloat16
    }
    rows = editor.embed([first["source"], second["source"]])
    assert rows.dtype == np.float32
    assert second["similarity"] == pytest.approx(rows[0] @ rows[1] / np.linalg.norm(rows, axis=1).prod(), abs=5e-3)
    report = editor.forget(folder / "mug")
    assert (report["examples"], report["removed"]) == (3, ["mug"])
    assert report["exact"] == (head in ("gkeal", "appended"))
    assert report["exact"] or "rebuild" in report["note"]


def test_confusions_come_from_left_out_examples():
    editor = new_editor(tune="none")
    assert editor.confusions() == []
    editor.add(photos(["mug"], 4))
    (stray,) = editor.add({"mug": [photo("apple", 30)]})["examples"]
    assert editor.confusions() == [
        {"label": "mug", "taken_for": "apple", "count": 1, "of": 5, "examples": [stray["id"]]}
    ]


def test_unreadable_inputs_are_reported_in_their_places():
    editor, inputs = new_editor(), [PROBES[0], b"junk", PROBES[1]]
    first, failure, last = editor.predict(inputs, on_error="report")
    assert (first["label"], sorted(failure), last["label"]) == ("apple", ["error", "input"], "bread")
    answers = editor.iter_predict(inputs)
    assert next(answers)["label"] == "apple"
    with pytest.raises(WarpeditError, match="cannot be read"):
        next(answers)


def test_names_that_look_like_ids_and_names_that_are_gone(caplog):
    editor, held_out = new_editor(tune="none"), photos([*BASE, "mug"], 2, first=20)
    with pytest.raises(WarpeditError, match="no class 'Shelf #1'"):
        editor.remove("Shelf #1")
    editor.add(photos(["mug"]))
    editor.rename("apple", "fruit")
    editor.remove("bread")
    editor.merge("mug", into="cheese")
    forgetting = editor.add(photos(["nut"]), check=held_out, max_drop=50)["forgetting"]
    assert (forgetting["count"], forgetting["retired"], "bread" in caplog.text) == (6, ["bread"], True)
    editor.add({"apple": photos(["oil"])["oil"]})  # a present name comes before a former one
    assert list(editor.evaluate(photos(["apple"], 1, first=20))["per_class"]) == ["apple"]


def test_the_only_class_stays_unless_the_workspace_started_empty(tmp_path):
    with pytest.raises(WarpeditError, match="only class"):
        Editor.create(tiny_timm(), base=photos(["mug"], 1), image_size=32).forget(photo("mug"))
    editor = Editor.create(tiny_timm(), empty=True, image_size=32)
    editor.add(photos(["mug"]))
    editor.remove("mug")
    editor.save(tmp_path)
    editor = Editor.load(tmp_path)
    editor.add(photos(["nut"]))
    assert editor.classes() == [{"id": 1, "name": "nut", "session": 3, "examples": 5}]


def test_rebuilding_takes_the_trace_of_a_forgotten_example_out_of_the_weights(tmp_path):
    editor, right, everything = new_editor(), new_editor(), photos([*BASE, "mug", "nut", "oil"], 6)
    editor.add({"mug": [*everything["mug"], photo("oil")], "nut": everything["nut"]})
    right.add({name: everything[name] for name in ("mug", "nut")})
    editor.forget(photo("oil"))
    for one in (editor, right):
        one.rename("mug", "cup")
    assert not np.allclose(editor.embed(PROBES), right.embed(PROBES), atol=1e-5)
    traced = scores(editor)
    editor.rebuild(None, write_folders(tmp_path / "all", everything))
    editor.save(tmp_path / "work")
    editor = Editor.load(tmp_path / "work")
    assert editor.classes() == right.classes()
    assert np.allclose(editor.embed(PROBES), right.embed(PROBES), atol=1e-5)
    assert scores(editor) == pytest.approx(scores(right), abs=1e-4)
    editor.rollback(3)
    assert scores(editor) == pytest.approx(traced, abs=1e-6)


@every_head
def test_rebuilding_on_another_backbone_lists_what_is_missing_first(tmp_path, head):
    editor, everything = new_editor(head, "none"), photos([*BASE, "mug"], 6)
    editor.add({"mug": everything["mug"]})
    editor.remove(editor.classes()[1]["name"])
    other, classes, data = tiny_timm("test_resnet", channels=[8, 8, 16, 24]), editor.classes(), tmp_path / "all"
    (write_folders(data, everything) / "mug" / "0.png").unlink()
    options = {"model_args": {"channels": [8, 8, 16, 24]}}
    with pytest.raises(WarpeditError, match=r"(?s)lacks 1 of .* of 'mug'"):
        editor.rebuild(other, data, **options)
    assert editor.rebuild(other, data, allow_missing=True, **options)["missing"] == 1
    assert editor.classes() == [*classes[:-1], classes[-1] | {"examples": 5}]
    assert (editor.embed(PROBES).shape[1], editor.predict(photo("mug", 50))[0]["label"]) == (24, "mug")
    editor.prune(keep=1)
    editor.save(tmp_path / "work")
    assert len(list((tmp_path / "work" / "state").glob("start-*"))) == 1
    assert scores(Editor.load(tmp_path / "work")) == scores(editor)


@pytest.mark.parametrize("name", ["whitened", "prototype", "gkeal", "appended", "appended-warp"])
def test_examples_of_format_1_can_be_merged_and_rebuilt_but_not_addressed(tmp_path, name):
    work = shutil.copytree(FORMAT_1 / name, tmp_path / "work")
    editor = Editor.load(work)
    with pytest.raises(WarpeditError, match="until `rebuild`"):
        editor.forget([photo("mug", 0)])
    editor.add({"cup": [photo("mug", 9)]})
    editor.merge("Café", into="cup")
    editor.prune(keep=1)
    editor.save(work)
    editor, merged = Editor.load(work), scores(editor)
    editor.add(photos(["nut"], 1))
    editor.forget(photo("nut"))
    assert name not in ("gkeal", "appended") or scores(editor) == pytest.approx(merged, abs=1e-5)
    assert [one["examples"] for one in editor.classes() if one["name"] == "cup"] == [4]
    reference = [photo(f"scene {index}") for index in range(12)] if name == "appended-warp" else None
    editor.rebuild(None, photos([*BASE, "mug", "oil"], 10), reference=reference)
    assert len(editor.examples("cup")) == 4
    assert editor.forget([photo("mug", 0)])["examples"] == 1


@every_head
def test_pruning_takes_a_forgotten_example_off_the_disk(tmp_path, head):
    editor, work = new_editor(head, "none"), tmp_path / "work"
    folder = write_folders(tmp_path / "new", photos(["mug"], 3))
    photo("nut").save(folder / "mug" / "private.png")
    editor.add(folder)
    editor.save(work)
    (secret,) = [one for one in editor.examples("mug") if "private" in one["source"]]
    (work / "local" / "thumbnails").mkdir()
    (work / "local" / "thumbnails" / f"{secret['id']}.jpg").write_bytes(b"its thumbnail")
    features = editor._version.classifier.examples.blocks[-1].vectors[
        [one["id"] for one in editor.examples("mug")].index(secret["id"])
    ]
    traces = [b"private.png", b"its thumbnail", bytes.fromhex(secret["id"]), features[0].tobytes()]
    editor.forget(secret["id"])
    editor.save(work)
    assert all(trace in b"".join(contents(work).values()) for trace in traces)
    before, stale = scores(editor), Editor.load(work)
    editor.prune(keep=1)
    editor.save(work)
    assert not any(trace in b"".join(contents(work).values()) for trace in traces)
    assert (scores(Editor.load(work)), len(editor.log())) == (before, 3)
    assert all(one["source"] for one in Editor.load(work).examples("mug"))
    with pytest.raises(WarpeditError, match="pruned"):
        stale.save(work)


def test_the_callers_global_settings_are_left_alone(monkeypatch):
    from accelerate.state import AcceleratorState, PartialState

    for state in (AcceleratorState, PartialState):
        monkeypatch.setattr(state, "_shared_state", {})
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    editor = new_editor(base_epochs=1)
    assert not AcceleratorState._shared_state and not PartialState._shared_state
    assert editor._version.device.type == "cpu"
    with torch.autocast("cpu", torch.bfloat16):
        inside = scores(editor)
    assert inside == scores(editor)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has no fp32_precision")
def test_tf32_is_off_only_while_cuda_answers(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert new_editor(tune="none").predict(PROBES[0])[0]["label"] == "apple"
    with exact_float32(torch.device("cuda")):
        with exact_float32(torch.device("cuda")):
            pass
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert (torch.backends.fp32_precision, torch.backends.cudnn.conv.fp32_precision) == ("tf32", "tf32")
