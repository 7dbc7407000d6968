"""What is left of a forgotten or an erased input, on the disk and on the Hub."""

import copy
import shutil
from pathlib import Path

import pytest

from tests.builders import BASE, contents, new_editor, photo, photos, scores
from tests.encoders.text_builders import sentences, tiny_sentence_model
from tests.store.traces import Secret, all_commits
from warpedit import Editor, WarpeditError

SHOP = "me/shop"
FIXTURES = Path(__file__).parents[1] / "fixtures"
NAME = "Ada Lovelace"


@pytest.fixture
def secret(tmp_path):
    """`secret(editor)` is a photo of a mug in a file with a telling name."""
    photo("mug", 40).save(tmp_path / "passport.png")
    return lambda editor: Secret(editor, tmp_path / "passport.png")


def taught(secret, head="whitened", with_secret=True):
    """An editor with three sessions after its first, of which the second may bring the secret."""
    editor = new_editor(head, "none")
    one = secret(editor)
    editor.add(photos(["nut"]))
    editor.add({"mug": photos(["mug"], 3)["mug"] + [one.path] * with_secret})
    editor.add(photos(["oil"]))
    return editor, one


def at(editor, session):
    earlier = copy.copy(editor)
    earlier.rollback(session)
    return earlier


@pytest.mark.parametrize("head", ["whitened", "prototype", "logistic", "gkeal", "appended"])
def test_an_erased_example_is_in_no_file_and_its_sessions_come_back_without_it(tmp_path, secret, head):
    editor, one = taught(secret, head)
    never, _ = taught(secret, head, with_secret=False)
    work = tmp_path / "work"
    editor.save(work)
    (work / "local" / "thumbnails").mkdir()
    (work / "local" / "thumbnails" / f"{one.id}.jpg").write_bytes(b"photo")
    assert len(one.found_in(contents(work))) >= 3

    report = editor.forget([one.id], erase=True)
    assert (report["session"], report["erased"]) == (4, 1)
    assert "Hub" in report["cannot_reach"][0]
    editor.save(work)
    assert one.found_in(contents(work)) == []
    loaded = Editor.load(work)
    assert not any(entry["pruned"] for entry in loaded.log())
    for session in range(4):
        assert at(loaded, session).classes() == at(never, session).classes()
        assert scores(at(loaded, session)) == pytest.approx(scores(at(never, session)), abs=1e-4)
    loaded.rollback(2)
    loaded.add({"mug": [one.path]})
    loaded.save(work)
    assert Editor.load(work).examples("mug")[-1]["id"] == one.id


def test_erasing_from_a_tuned_workspace_says_that_the_weights_keep_a_trace(work, secret, cli):
    editor = Editor.load(work)
    path = secret(editor).path
    editor.add({"mug": [path, photo("mug"), photo("mug", 1)]})
    one = secret(editor)
    editor.add(photos(["nut"]))
    editor.save(work)
    outcome = cli("forget", work, path, "--erase")
    assert "Erased 1 input" in outcome.out
    assert "Tuned weights keep a trace" in outcome.out
    assert one.found_in(contents(work)) == []
    assert len(at(Editor.load(work), 1).examples("mug")) == 2


def held_out(editor, one):
    editor.calibrate(photos(BASE, 4, first=20) | {"apple": [one.path]} | photos(["bread"], 6, first=20))


USES = {
    "held out": held_out,
    "held out, and then replaced": lambda editor, one: (held_out(editor, one), editor.calibrate(photos(BASE, 4, 30))),
    "held out, and then taught": lambda editor, one: (held_out(editor, one), editor.add({"apple": [one.path]})),
    "a negative": lambda editor, one: editor.reject([one.path]),
    "a negative of a calibration": lambda editor, one: editor.calibrate(negatives=[one.path, photo("sky")]),
    "forgotten before": lambda editor, one: (editor.add({"apple": [one.path]}), editor.forget([one.path])),
    "rolled back": lambda editor, one: (editor.add({"apple": [one.path]}), editor.rollback(0)),
    "in a library": lambda editor, one: editor.find([one.path, photo("sky")]),
}


@pytest.mark.parametrize("use", USES)
def test_an_input_is_erased_however_it_was_used(tmp_path, secret, use):
    editor = new_editor(tune="none")
    one = secret(editor)
    work = tmp_path / "work"
    editor.save(work)
    USES[use](editor, one)
    editor.save(work)
    assert one.found_in(contents(work))
    editor = Editor.load(work)
    assert editor.forget([one.path], erase=True)["erased"] == 1
    editor.save(work)
    assert one.found_in(contents(work)) == []
    loaded = Editor.load(work)
    assert all(len(at(loaded, entry["session"]).classes()) == 3 for entry in loaded.log())
    with pytest.raises(WarpeditError, match="No such example"):
        editor.forget([one.path], erase=True)


@pytest.mark.parametrize("use", ["held out", "held out, and then taught", "a negative"])
def test_what_was_forgotten_is_gone_after_a_prune(tmp_path, secret, use):
    editor = new_editor(tune="none")
    one = secret(editor)
    USES[use](editor, one)
    editor.forget([one.path])
    editor.prune(keep=1)
    editor.save(tmp_path / "work")
    assert one.found_in(contents(tmp_path / "work")) == []


def test_an_erased_sentence_is_in_no_file(tmp_path):
    pytest.importorskip("sentence_transformers")
    editor = Editor.create(tiny_sentence_model(tmp_path / "model"), base=sentences(["card", "refund"]))
    editor.add({"secrets": ["my password is tulip"], "card": ["hello tulip"]})
    editor.save(tmp_path / "work")
    assert b"password is tulip" in b"".join(contents(tmp_path / "work").values())
    assert editor.forget(["my password is tulip"], erase=True)["removed"] == ["secrets"]
    editor.save(tmp_path / "work")
    stored = b"".join(contents(tmp_path / "work").values())
    assert (b"password is tulip" in stored, b"secrets" in stored, b"hello tulip" in stored) == (False, False, True)
    assert scores(at(editor, 1), ["hello"]) == pytest.approx(scores(editor, ["hello"]), abs=1e-5)


def with_named_class(secret):
    editor = new_editor(tune="none")
    one = secret(editor)
    editor.add({"Ada": [one.path, photo("mug"), photo("apple", 50)]} | photos(["nut"]))
    editor.rename("Ada", NAME)
    editor.reject([photo("sky")], NAME)
    return editor, one


@pytest.mark.parametrize("earlier", [None, "move", "remove"])
def test_an_erased_class_leaves_neither_its_inputs_nor_its_names(tmp_path, secret, cli, earlier):
    editor, one = with_named_class(secret)
    if earlier == "move":
        editor.move([photo("apple", 50)], "apple")
    if earlier == "remove":
        editor.remove(NAME)
    editor.save(tmp_path / "work")
    assert cli("remove", tmp_path / "work", NAME, "--erase", "--json").json["erased"] == 4 - (earlier == "move")
    files = contents(tmp_path / "work")
    assert one.found_in(files) == []
    assert [name for name, data in files.items() if name.endswith(".json") and b"Ada" in data] == []
    loaded = Editor.load(tmp_path / "work")
    assert loaded.log()[1]["summary"] == "Added 8 photos: [erased], nut"
    left = ["[erased] 3"] if earlier == "move" else []
    assert [entry["name"] for entry in at(loaded, 3).classes()] == [*BASE, *left, "nut"]


@pytest.mark.parametrize("how", ["remove", "rollback"])
def test_a_pruned_class_leaves_no_name(tmp_path, secret, how):
    editor, one = with_named_class(secret)
    if how == "remove":
        editor.remove(NAME)
    else:
        editor.rollback(0)
    editor.prune(keep=1)
    editor.save(tmp_path / "work")
    files = contents(tmp_path / "work")
    assert one.found_in(files) == []
    assert [name for name, data in files.items() if name.endswith(".json") and b"Ada" in data] == []
    if how == "remove":  # old test data still has the class
        assert Editor.load(tmp_path / "work").evaluate(photos([NAME, "nut"], 2, first=9))["count"] == 2


@pytest.mark.parametrize("head", ["whitened", "gkeal"])
@pytest.mark.parametrize("options", [{}, {"last_only": True}])
def test_no_commit_holds_a_forgotten_example(hub, secret, caplog, head, options):
    editor, one = taught(secret, head)
    editor.push_to_hub("me/before", last_only=True)
    assert one.found_in(all_commits(hub.repos["me/before"]))
    editor.forget([one.path])
    assert editor.push_to_hub(SHOP, **options)["sessions"] == ([4] if options else [0, 1, 4])
    assert one.found_in(all_commits(hub.repos[SHOP])) == []
    assert scores(Editor.load(SHOP)) == pytest.approx(scores(editor), abs=1e-6)
    assert len(at(Editor.load(SHOP), 2).examples("mug")) == 3
    assert len(at(editor, 2).examples("mug")) == 4

    assert "may hold" not in caplog.text
    editor.push_to_hub("me/before")
    assert one.found_in(hub.repos["me/before"].files()) == []
    assert "earlier commits of me/before may hold" in caplog.text


def test_a_class_of_one_forgotten_example_is_in_no_pushed_model(hub, secret):
    editor = new_editor("prototype", "none")
    one = secret(editor)
    editor.add({"mug": [one.path]})
    editor.push_to_hub("me/before", model_only=True, last_only=True)
    assert one.found_in(all_commits(hub.repos["me/before"]))
    editor.remove("mug")
    assert editor.push_to_hub(SHOP, model_only=True)["sessions"] == [0, 2]
    assert one.found_in(all_commits(hub.repos[SHOP])) == []


def test_a_forget_can_be_undone_after_a_push_and_a_pull(hub, secret, tmp_path, cli):
    editor, one = taught(secret)
    editor.add({"mug": [write(tmp_path / "kept.png", "mug", 41)]})
    editor.forget([one.path])
    editor.save(tmp_path / "home")
    editor.push_to_hub(SHOP, last_only=True)
    away = Editor.load(SHOP)
    away.add(photos(["pen"]))
    away.push_to_hub(SHOP)
    for _ in range(2):
        assert cli("pull", SHOP, tmp_path / "home", "--json").json["session"] == 6
    home = Editor.load(tmp_path / "home")
    assert scores(home) == scores(away)
    assert home.examples("mug")[-1]["source"].endswith("kept.png")
    assert one.id in [example["id"] for example in at(home, 3).examples()]
    home.add(photos(["rug"]))
    assert home.push_to_hub(SHOP)["sessions"] == [7]
    assert one.found_in(all_commits(hub.repos[SHOP])) == []


def test_an_erasure_reaches_other_copies_and_none_brings_it_back(hub, secret, tmp_path, cli):
    editor = new_editor(tune="none")
    one = secret(editor)
    editor.add({"mug": [one.path, write(tmp_path / "kept.png", "mug", 41)]})
    editor.save(tmp_path / "home")
    editor.push_to_hub(SHOP)
    stale = Editor.load(shutil.copytree(tmp_path / "home", tmp_path / "other"))
    stale.find([one.path, photo("sky")])

    editor.forget([one.id], erase=True)
    editor.save(tmp_path / "home")
    assert "would lose them" in cli("pull", SHOP, tmp_path / "home").err
    with pytest.raises(WarpeditError, match="would lose them"):
        stale.save(tmp_path / "home")
    assert editor.push_to_hub(SHOP)["sessions"] == [2]
    with pytest.raises(WarpeditError, match="Pull it"):
        stale.push_to_hub(SHOP)
    assert cli("pull", SHOP, tmp_path / "other").code == 0
    for files in (contents(tmp_path / "home"), contents(tmp_path / "other"), hub.repos[SHOP].files()):
        assert one.found_in(files) == []
    assert Editor.load(tmp_path / "other").examples("mug")[0]["source"].endswith("kept.png")


def write(path, name, index):
    photo(name, index).save(path)
    return path


def test_a_report_does_not_name_a_forgotten_photo_among_its_mistakes(secret, tmp_path):
    editor, one = taught(secret)
    data = {"nut": [one.path, write(tmp_path / "other.png", "mug", 41)]}
    editor.forget([one.path])
    editor.report(tmp_path / "report.html", data=data)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert ("other.png" in page, "passport" in page) == (True, False)


@pytest.mark.parametrize(
    "fixture",
    sorted(path.parent for path in FIXTURES.glob("format-[12]/*/warpedit.json")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_a_class_is_erased_from_an_older_workspace(tmp_path, fixture):
    work = shutil.copytree(fixture, tmp_path / "work")
    editor = Editor.load(work)
    one = Secret(at(editor, 1), write(tmp_path / "mug.png", "mug", 0))
    before = [at(editor, entry["session"]).classes() for entry in editor.log()]
    (erased,) = (entry["id"] for entry in editor.classes() if entry["name"] == "Café")
    assert one.found_in(contents(work))
    editor.remove("Café", erase=True)
    editor.save(work)
    files = contents(work)
    assert one.found_in(files) == []
    assert [name for name, data in files.items() if name.endswith(".json") and (b"mug" in data or b"Caf" in data)] == []
    loaded = Editor.load(work)
    for session, classes in enumerate(before):
        assert at(loaded, session).classes() == [entry for entry in classes if entry["id"] != erased]
    assert scores(loaded) == pytest.approx(scores(editor), abs=1e-6)
    loaded.add(photos(["nut"]))
    assert loaded.classes()[-1]["examples"] == 5


@pytest.mark.parametrize("erase", [False, True])
def test_a_held_out_input_of_format_2_goes_too(tmp_path, erase):
    work = shutil.copytree(FIXTURES / "format-2" / "gkeal", tmp_path / "work")
    editor = Editor.load(work)
    one = Secret(editor, write(tmp_path / "passport.png", "mug", 20))
    assert [name[:13] for name in one.found_in(contents(work))] == ["state/heldout"]
    if not erase:
        editor.add({"Café": [one.path]})
    editor.forget([one.path], erase=erase)
    if not erase:
        editor.prune(keep=1)
    editor.save(work)
    assert one.found_in(contents(work)) == []
    assert len(Editor.load(work)._version.classifier.held_out) == 9


@pytest.mark.parametrize("fixture", ["transformers", "appended"])
def test_a_pooled_example_is_erased_once_it_is_rebuilt(tmp_path, fixture):
    work = shutil.copytree(FIXTURES / "format-1" / fixture, tmp_path / "work")
    editor = Editor.load(work)
    one = Secret(at(editor, 1), write(tmp_path / "passport.png", "mug", 0))
    with pytest.raises(WarpeditError, match="pooled"):
        editor.forget([one.path], erase=True)
    editor.rebuild(None, photos([*BASE, "mug"], 4))
    assert "older release" in editor.forget([one.path], erase=True)["cannot_reach"][-1]
    editor.save(work)
    assert one.found_in(contents(work)) == []
    loaded = Editor.load(work)
    assert len(loaded.examples("Café")) == 2
    assert [entry["name"] for entry in at(loaded, 1).classes()[-1:]] == ["gone"]
