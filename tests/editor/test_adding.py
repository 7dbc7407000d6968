"""A catalogue that changes."""

import json
import random

import pytest
import timm

from tests.builders import BASE, PROBES, new_editor, photo, photos, scores, tiny_timm, write_folders
from warpedit import CheckFailed, Editor, WarpeditError

HEADS = ["whitened", "prototype", "gkeal", "appended"]
every_head = pytest.mark.parametrize("head", HEADS)


def ids(editor):
    return {one["name"]: one["id"] for one in editor.classes()}


@every_head
def test_topping_up_equals_adding_all_at_once_and_a_repeat_counts_nothing(tmp_path, head):
    editor, at_once = new_editor(head, "none"), new_editor(head, "none")
    editor.add(photos(["mug"], 5))
    editor.save(tmp_path / "work")
    editor = Editor.load(tmp_path / "work")
    assert editor.add(photos(["mug"], 3, first=5))["classes"][0]["examples"] == 8
    repeat = editor.add(photos(["mug"], 3, first=5))
    assert (repeat["session"], repeat["classes"], repeat["skipped"]) == (None, [], 3)
    at_once.add(photos(["mug"], 8))
    assert editor.classes() == at_once.classes()
    assert scores(editor) == pytest.approx(scores(at_once), abs=1e-4)


@every_head
def test_the_order_of_sessions_and_files_does_not_matter_when_frozen(head):
    results = []
    for sessions in (["mug"], ["nut"]), (["nut"], ["mug"]), (["nut", "mug"],):
        editor = new_editor(head, "none")
        for names in sessions:
            editor.add({name: random.Random(len(results)).sample(some, 5) for name, some in photos(names).items()})
        results.append(scores(editor))
    assert results[0] == pytest.approx(results[1], abs=1e-4)
    assert results[0] == pytest.approx(results[2], abs=1e-4)


@pytest.mark.parametrize("head", HEADS[:3])
def test_remove_rename_add_export(tmp_path, head):
    editor = new_editor(head)
    editor.remove("bread")
    editor.rename("cheese", "brie")
    editor.add(photos(["mug"]))
    assert ids(editor) == {"apple": 0, "brie": 2, "mug": 3}
    answers = [one["label"] for one in editor.predict(PROBES)]
    assert [answers[index] for index in (0, 2, 3)] == ["apple", "brie", "mug"]
    assert "bread" not in answers
    if head != "gkeal":
        editor.export(tmp_path / "out")
        config = json.loads((tmp_path / "out" / "config.json").read_text())
        assert (config["label_names"], config["warpedit"]["class_ids"]) == (["apple", "brie", "mug"], [0, 2, 3])


def test_rollback_restores_everything_and_reuses_no_id():
    editor, never = new_editor(), new_editor()
    for one in (editor, never):
        one.add(photos(["mug"]))
    editor.add(photos(["nut"]))
    with_nut = scores(editor)
    editor.rollback(1)
    assert scores(editor) == scores(never)
    for one in (editor, never):
        one.add(photos(["oil"]))
    assert scores(editor) == pytest.approx(scores(never), abs=1e-6)  # so the masks went back too
    assert ids(editor)["oil"] == 5
    editor.rollback(2)
    assert scores(editor) == with_nut
    assert [entry["action"] for entry in editor.log()] == ["init", "add", "add", "rollback", "add", "rollback"]


def test_the_report_and_a_dry_run():
    editor = new_editor()
    before, dry = scores(editor), editor.add(photos(["mug", "nut"]) | photos(["oil"], 1), dry_run=True)
    assert (scores(editor), len(editor.log())) == (before, 1)
    real = editor.add(photos(["mug", "nut"]) | photos(["oil"], 1))
    assert real == dry | {"session": 1}
    assert [(one["name"], one["leave_one_out"]) for one in real["classes"]] == [("mug", 1), ("nut", 1), ("oil", None)]
    assert set(real["classes"][0]["nearest"]) == set(BASE)
    assert real["forgetting"] == "not measured"
    assert real["frozen_share"] > editor.log()[0]["frozen_share"]


@pytest.mark.parametrize("tune", ["warp", "none"])
def test_a_look_alike_over_the_limit_commits_nothing(folders, tune):
    editor, old = new_editor(tune=tune), folders("old", BASE, 10, first=20)
    # Apples in dim light, which the base photos lack, look more like the new class than like their own.
    dim = [image.point(lambda value: 0.9 * value) for image in photos(["apple"], 10, first=40)["apple"]]
    write_folders(old, {"apple": dim[:5]})
    before, twin = scores(editor), {"pear": dim[5:]}
    with pytest.raises(CheckFailed, match=r"'pear' took .*apple.\d\.png from 'apple'") as failure:
        editor.add(twin, check=old, max_drop=1)
    assert (scores(editor), len(editor.log())) == (before, 1)
    forgetting = failure.value.report["forgetting"]
    assert failure.value.report["classes"][0]["nearest"][0] == "apple"
    assert editor.add(twin, check=old, max_drop=100)["forgetting"] == forgetting
    assert editor.evaluate(old)["accuracy"] == forgetting["after"] < forgetting["before"]


def test_evaluation_matches_by_name():
    editor = new_editor()
    editor.add(photos(["mug"]))
    record = editor.evaluate({"mug": [photo("mug", 50), photo("apple", 50)], "cheese": [photo("cheese", 50)]})
    assert record == {
        "count": 3,
        "accuracy": pytest.approx(2 / 3),
        "base_accuracy": 1,
        "novel_accuracy": 0.5,
        "harmonic_mean": pytest.approx(2 / 3),
        "per_class": {"cheese": 1, "mug": 0.5},
        "confusion": {"cheese": {"cheese": 1}, "mug": {"apple": 1, "mug": 1}},
        "mistakes": [{"input": "'mug' image 1", "label": "mug", "predicted": "apple"}],
    }
    with pytest.raises(WarpeditError, match=r"'aple'.*Did you mean 'apple'"):
        editor.evaluate(photos(["aple", "mug"], 1))


def test_imagenets_names(tmp_path):
    editor = Editor.create(tiny_timm(num_classes=1000), image_size=32)
    names = [one["name"] for one in editor.classes()]
    assert len({one["id"] for one in editor.classes()}) == 1000
    with pytest.raises(WarpeditError, match=r"(?s)ambiguous.*#134 crane.*#517 crane"):
        editor.remove("crane")
    for clash in ("banana", "tench", "n01440764"):
        with pytest.raises(WarpeditError, match="model's own classes"):
            editor.add(photos([clash]))
    record = editor.evaluate({"#134": [photo("a")], "n03126707_crane": [photo("b")], "tench": [photo("c")]})
    assert list(record["per_class"]) == ["tench, Tinca tinca", "crane #134", "crane #517"]
    for name in ("#517", "goldfish", "banana"):
        editor.remove(name)
    editor.add(photos(["banana", "mug", "nut"]))
    editor.export(tmp_path / "out")
    exported = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).pretrained_cfg["label_names"]
    assert exported == [name for row, name in enumerate(names) if row not in (1, 517, 954)] + ["banana", "mug", "nut"]
    assert [one["name"] for one in Editor.create(tmp_path / "out").classes()] == exported


@pytest.mark.parametrize("tune", ["none", "warp"])
def test_reference_photos(tune):
    editor = new_editor("appended", tune, reference=[photo(f"scene {index}") for index in range(40)])
    report = editor.add(photos(["mug"]))
    assert editor.predict(photo("mug", 50))[0]["label"] == "mug"
    if tune == "warp":
        assert (report["frozen_share"] > 0.05, report["forgetting"]) == (True, "not measured")
    else:
        assert (report["forgetting"]["measured_on"], report["forgetting"]["count"]) == ("reference", 40)


def test_repeated_base_photos_are_counted_once_and_reported():
    editor = Editor.create(tiny_timm(), base={"mug": [photo("mug")] * 5, "nut": [photo("nut")]}, image_size=32)
    assert editor.log()[0]["summary"] == "Started with 2 classes from 2 photos, skipping 4 file(s)"
    assert [one["label"] for one in editor.predict([photo("mug", 1), photo("nut", 1)])] == ["mug", "nut"]


def test_base_epochs_change_the_last_block_only(tmp_path):
    new_editor(base_epochs=2).export(tmp_path / "out")
    stock, tuned = tiny_timm().state_dict(), timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
    changed = {key.split(".")[0] for key, value in tuned.state_dict().items() if not value.equal(stock[key])}
    assert changed == {"layer4", "fc"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": "warp"}, "`reference`"),
        ({"head": "gkeal"}, "`base`"),
        ({"base_epochs": 1}, "`base`"),
        ({"base": "a", "reference": "b"}, "not both"),
        ({"base": "a", "head": "gkeal", "tune": "warp"}, "frozen"),
        ({"image_size": 5000}, "1024"),
    ],
)
def test_options_that_cannot_work_say_what_they_need(options, message):
    with pytest.raises(WarpeditError, match=message):
        Editor.create(tiny_timm(), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.add({"mug": [photo("apple", 0)]}), "'mug' and is in 'apple'"),
        (lambda e: e.add({"mug": [photo("mug"), b"junk"]}), "cannot be read"),
        (lambda e: e.add({" ": [photo("mug")]}), "class name"),
        (lambda e: e.add({str(index): [b""] for index in range(50_000)}), "limit is 50,000"),
        (lambda e: e.add(photos(["mug"]), max_drop=1), "`check`"),
        (lambda e: e.rename("apple", "bread"), "merged only by `merge`"),
        (lambda e: e.remove("pear"), "no class 'pear'"),
        (lambda e: e.rollback(4), "from 0 to 0"),
        (lambda e: e.predict([PROBES[0], b"junk", 5]), "2 image"),
    ],
)
def test_a_failed_call_changes_nothing(call, message):
    editor = new_editor()
    before = scores(editor)
    with pytest.raises(WarpeditError, match=message):
        call(editor)
    assert (scores(editor), len(editor.log())) == (before, 1)
