"""Labels that differ only in form, or that may stand for a model's own classes, through every way in."""

import numpy as np
import pytest

from tests.encoders.text_builders import sentence, sentences, tiny_encoder, tiny_sequence_classifier
from tests.text.conftest import write_table
from warpedit import Catalogue, Editor, WarpeditError
from warpedit.catalogue.classes import ClassEntry, Classes
from warpedit.spelling import loose_form, plain_form

FORMS = [("1", "1.0"), ("refund", "refund."), ("a b", "a  b\u200b"), ("-1", "−1"), ("B2", "Ｂ２")]
VECTORS = np.random.default_rng(0).normal(size=(8, 6))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def sentiment(tmp_path_factory):
    """Its classes are `negative` and `positive`."""
    return tiny_sequence_classifier(tmp_path_factory.mktemp("sentiment"))


def counts(classes):
    return {one["name"]: one["examples"] for one in classes}


def own_classes(names):
    return Classes([ClassEntry(row, name, 0, builtin=True) for row, name in enumerate(names)], len(names))


def test_forms_keep_what_can_be_meant():
    for names in (["C", "C++", "C#"], ["-1", "1", "1.5", "15"], ["?", "!", "."], ["ก", "กิ"]):
        assert len(set(map(loose_form, names))) == len(names)
    for names in (["a", "A"], ["007", "7", "+7"], ["Café-Crème", "cafe creme"], ["refund", "refunds"], ["1", "1.000"]):
        assert len(set(map(plain_form, names))) == len(names)
        assert len(set(map(loose_form, names))) == 1


@pytest.mark.parametrize(("usual", "other"), FORMS)
def test_a_catalogue_has_one_class_for_the_forms_of_a_name(caplog, usual, other):
    catalogue = Catalogue()
    catalogue.add(VECTORS[:4], [other, usual, "pen", "pen"])
    assert f"{other!r} is read as {usual!r}" in caplog.text
    catalogue.add(VECTORS[4:5], [other])
    catalogue.move(catalogue.examples("pen")[0], to=other)
    assert counts(catalogue.classes()) == {usual: 4, "pen": 1}
    assert catalogue.evaluate(VECTORS[:2], other) == catalogue.evaluate(VECTORS[:2], usual)
    with pytest.raises(WarpeditError, match="is taken"):
        catalogue.rename("pen", other)
    catalogue.rename(usual, "cup")
    assert catalogue.evaluate(VECTORS[:2], other) == catalogue.evaluate(VECTORS[:2], "cup")


@pytest.mark.parametrize(("first", "second"), [("refund", "Refund"), ("7", "007"), ("a b", "a_b"), ("cup", "cups")])
@pytest.mark.parametrize("together", [True, False])
def test_a_difference_that_may_be_meant_is_kept_and_named(caplog, first, second, together):
    catalogue = Catalogue()
    catalogue.add(VECTORS[:2], [first, second if together else first])
    catalogue.add(VECTORS[2:3], [second])
    assert list(counts(catalogue.classes())) == [first, second]
    assert caplog.text.count(f"{second!r} becomes a new class, separate from {first!r}") == 1


def test_stored_classes_keep_their_own_forms():
    classes = Classes([ClassEntry(0, "refund", 0), ClassEntry(1, "refund.", 0)], 2)
    assert classes.with_classes(["refund.", "refund"], 1).matched(["refund.", "refund"]) == {"refund.": 1, "refund": 0}
    assert classes.without([1]).matched(["refund.", "refund"]) == {"refund.": None, "refund": 0}
    with pytest.raises(WarpeditError, match="ambiguous"):
        classes.row("refund,")


def test_an_editor_has_one_class_for_the_forms_of_a_name(encoder, tmp_path, caplog):
    refunds = sentences(["refund"], 6)["refund"]
    base = {"refund.": refunds[:2], "refund": refunds[1:4], "1": [sentence("card")]}
    editor = Editor.create(encoder, base=write_table(tmp_path / "base.csv", base))
    assert counts(editor.classes()) == {"refund": 4, "1": 1}
    assert caplog.text.count("'refund.' is read as 'refund'") == 1
    report = editor.add({"refund ": refunds[3:5], "refund;": refunds[5:], 1.0: [sentence("card", 1)]})
    assert counts(editor.classes()) == {"refund": 6, "1": 2}
    assert report["skipped"] == 1
    assert editor.evaluate({"refund.": refunds}) == editor.evaluate({"refund": refunds})


@pytest.mark.parametrize("top_up", [False, True])
@pytest.mark.parametrize(
    "labels", [[0, 1], ["0.0", "1.0"], [1, 2], [-1, 1], ["LABEL_1", "neutral"], ["Positive", "no"]]
)
def test_labels_that_may_be_the_models_own_classes_are_refused(sentiment, labels, top_up):
    editor = Editor.create(sentiment)
    data = dict(zip(labels, sentences(["food", "music"]).values(), strict=True))
    both_readings = "(?s)new classes, or stand for the model's own.* could be 'positive'"
    with pytest.raises(WarpeditError, match=both_readings):
        editor.add(data, top_up=top_up)
    with pytest.raises(WarpeditError, match=both_readings):
        editor.catalogue().add(editor.embed(["food", "music"]), labels, top_up=top_up)
    assert counts(editor.classes()) == {"negative": 0, "positive": 0}


def test_numbers_beside_many_or_numbered_classes(caplog):
    assert own_classes(["1", "2", "3"]).with_classes(["0"], 1).names[3:] == ["0"]
    assert own_classes(["no", "yes"]).with_classes(["2", "0.5"], 1).names[2:] == ["2", "0.5"]
    assert not caplog.text
    assert own_classes([f"breed {index}" for index in range(100)]).with_classes(["42"], 1).names[100:] == ["42"]
    assert "'42' could be 'breed 42'" in caplog.text


def test_the_commands_follow_both_rules(cli, sentiment, tmp_path):
    work = tmp_path / "work"
    food, music = sentences(["food", "music"]).values()
    assert cli("init", work, "--model", sentiment).code == 0
    numbered = write_table(tmp_path / "numbered.csv", {0: food, 1: music})
    refused = cli("add", work, numbered)
    assert refused.code != 0
    assert "--top-up" in refused.err
    assert "'0' could be 'negative'" in refused.err
    assert "If it stands for 'positive'" in cli("evaluate", work, numbered).err
    named = write_table(tmp_path / "named.csv", {"negative.": food, "new 1": music})
    assert "already one of the model's own" in cli("add", work, named).err
    assert "'negative.' is read as 'negative'" in cli("add", work, named, "--top-up").err
    assert counts(Editor.load(work).classes()) == {"negative": 5, "positive": 0, "new 1": 5}
