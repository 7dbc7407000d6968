"""The editor on sentences: the same calls as on photos."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.builders import scores
from tests.encoders.text_builders import (
    MAX_LENGTH,
    saved,
    sentence,
    sentences,
    tiny_encoder,
    tiny_sentence_model,
    tiny_text_model,
    tiny_tokenizer,
)
from tests.text.conftest import BASE, PROBES, write_table
from warpedit import Editor, WarpeditError
from warpedit.tuning import plan
from warpedit.tuning.prefix import WHOLE, has_tokens

HEADS = ["logistic", "whitened", "prototype", "gkeal", "appended"]


def same(one, other, tolerance=1e-4):
    return scores(one, PROBES) == pytest.approx(scores(other, PROBES), abs=tolerance)


@pytest.mark.parametrize("head", HEADS)
def test_every_head_learns_is_saved_and_calibrates(start, tmp_path, head):
    editor = start(head, tune=None if head in ("gkeal", "appended") else "warp")
    report = editor.add(sentences(["weather", "food"], 8))
    assert [(one["name"], one["added"]) for one in report["classes"]] == [("weather", 8), ("food", 8)]
    assert editor.log()[-1]["summary"] == "Added 16 sentences: weather, food"
    held_out = sentences(["weather", "food", *(BASE if head != "appended" else ())], 12, 40)
    assert editor.evaluate(held_out)["accuracy"] > (0.6 if head == "appended" else 0.9)
    editor.calibrate(held_out, reject_rate=0.25)
    labels = [one["label"] for one in editor.predict([one for found in held_out.values() for one in found])]
    assert 0.15 < labels.count(None) / len(labels) < 0.35
    editor.save(tmp_path)
    loaded = Editor.load(tmp_path)
    assert loaded.kind == "text"
    expected = editor.predict(PROBES, explain=2)
    for neighbour in (one for answer in expected for one in answer["nearest"]):
        neighbour["similarity"] = pytest.approx(neighbour["similarity"], abs=1e-6)  # loading moves the vectors again
    assert loaded.predict(PROBES, explain=2) == expected
    assert loaded.predict(sentence("food", 3), explain=1)[0]["nearest"][0]["source"] == sentence("food", 3)


@pytest.mark.parametrize("head", HEADS)
def test_mistakes_put_right_by_id_and_by_sentence_leave_no_trace(start, head):
    clean, wrong, stray = start(head, tune="none"), sentences(["weather", "food"], 6), sentence("music")
    editor = copy.copy(clean)
    clean.add(wrong)
    wrong["weather"] += [stray, misplaced := wrong["food"].pop()]
    editor.add(wrong | {"meals": [wrong["food"].pop()]})
    assert not same(editor, clean)
    editor.forget([f" {stray}\n"])
    editor.move([one["id"] for one in editor.examples("weather") if one["source"] == misplaced], to="food")
    assert editor.merge("meals", into="food")["exact"]
    assert same(editor, clean)
    with pytest.raises(WarpeditError, match=f"(?s)No such example.*{stray}"):
        editor.forget(stray)


def test_text_gets_the_logistic_head_unless_another_is_named(start):
    assert same(start(tune="none"), start("logistic", tune="none"))
    assert not same(start(tune="none"), start("whitened", tune="none"))


@pytest.mark.parametrize("options", [{}, {"tune": "warp"}, {"base_epochs": 1}, {"layers": "encoder.layer.1"}])
def test_an_encoder_is_tuned_only_when_an_option_asks_for_that(start, options):
    editor = start(**options)
    before = editor.embed(PROBES)
    editor.add(sentences(["weather", "food"], 8))
    assert np.array_equal(editor.embed(PROBES), before) == (not options)


def test_a_telling_name_counts_whenever_it_is_given_and_is_no_example(start, tmp_path):
    taught, told = sentences(["weather"], 2)["weather"], "RainSunny_cold-wind weather"
    named, renamed = start(tune="none"), start(tune="none")
    named.add({told: taught})
    renamed.add({"class 4": taught})
    assert not same(named, renamed)
    renamed.save(tmp_path)
    renamed = Editor.load(tmp_path)
    renamed.rename("class 4", told)
    assert same(named, renamed)
    assert len(named.examples(told)) == 2


def test_an_empty_start_ends_where_a_base_set_does(start, encoder):
    editor = Editor.create(encoder, empty=True)
    for name in BASE:
        editor.add(sentences([name], 1))
        assert editor.predict(sentence(name))[0]["label"] == name
    editor.add(sentences(BASE, 8))
    assert same(editor, start(tune="none"))


@pytest.mark.parametrize("family", ["BertModel", "MPNetModel", "ModernBertModel"])
def test_tuning_through_the_kept_prefix_equals_running_the_whole_model(tmp_path, monkeypatch, family):
    layers = {"layer_types": ["full_attention", "sliding_attention"]} if family == "ModernBertModel" else {}
    model = saved(tiny_text_model(family, **layers), tmp_path)

    def tuned():
        editor = Editor.create(model, base=sentences(BASE, 8), tune="warp")
        before = editor.embed(PROBES)
        assert 0 < editor.add(sentences(["weather", "food"], 20))["frozen_share"] < 1
        return editor._version.origin.tuned.plan.split(), editor.embed(PROBES) - before

    split, change = tuned()
    monkeypatch.setattr(plan, "find_split", lambda *_: WHOLE)
    assert has_tokens(split)
    assert 0 < np.linalg.norm(change - tuned()[1]) + 1e-9 < 0.02 * np.linalg.norm(change)


def test_references_let_a_classifier_be_tuned(start):
    references = [one for found in sentences(BASE, 10).values() for one in found]
    editor = start("appended", reference=references, tune="warp")
    before = editor.embed(PROBES)
    assert editor.add(sentences(["weather"], 8))["frozen_share"] > 0
    assert not np.array_equal(editor.embed(PROBES), before)


def test_base_epochs_bring_an_intents_sentences_together(start):
    def contrast(editor):
        rows = torch.from_numpy(editor.embed([one for found in sentences(BASE, 8).values() for one in found]))
        grouped = rows.unflatten(0, (3, 8))
        return float(grouped.mean(1).var(0).sum() / grouped.var(1).sum())

    assert contrast(start(base_epochs=10)) > contrast(start())


def test_a_table_of_token_vectors_has_nothing_to_tune_and_needs_no_option():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    model = SentenceTransformer(modules=[StaticEmbedding(tiny_tokenizer(), embedding_dim=32)], device="cpu")
    editor = Editor.create(model, base=sentences(BASE))
    editor.add(sentences(["food"]))
    assert editor.predict(sentence("food", 50))[0]["label"] == "food"
    with pytest.raises(WarpeditError, match="no layer to tune"):
        Editor.create(model, base=sentences(BASE), base_epochs=1)


def test_rebuilding_from_a_table_on_another_encoder(start, tmp_path):
    editor, other = start(tune="none"), tiny_sentence_model(tmp_path / "other", "cls", dense=True)
    editor.add(sentences(["food"]))
    everything = sentences(BASE, 8) | sentences(["food"])
    with pytest.raises(WarpeditError, match=f"(?s)lacks 5 of the 29.*{sentence('food', 2)}"):
        editor.rebuild(other, write_table(tmp_path / "part.csv", sentences(BASE, 8)))
    assert editor.rebuild(other, write_table(tmp_path / "all.csv", everything))["examples"] == 29
    assert same(editor, Editor.create(other, base=everything, tune="none"))


def test_5000_words_are_cut_with_a_notice(start, caplog):
    editor, words = start(), (sentence("food").split() * 1000)[:5000]
    editor.add({"food": [" ".join(words)]})
    assert f"limit of {MAX_LENGTH} tokens" in caplog.text
    long, cut = editor.embed([" ".join(words), " ".join(words[: MAX_LENGTH - 2])])
    np.testing.assert_allclose(long, cut, atol=1e-6)


def test_a_blank_is_named_and_nothing_shifts(intents):
    editor, given = Editor.load(intents), [PROBES[0], " ", PROBES[1]]
    with pytest.raises(WarpeditError, match="sentence 1: the sentence is empty"):
        editor.predict(given)
    answers = editor.predict(given, on_error="report")
    assert [one.get("label") or one["error"] for one in answers] == ["refund", "the sentence is empty", "card"]


def test_one_sentence_under_two_labels_names_both(intents):
    editor = Editor.load(intents)
    for data in ({"food": [sentence("card")]}, {"food": ["pizza"], "card": ["pizza"]}):
        with pytest.raises(WarpeditError, match=r"(?s)sentence.*'food'.*'card'"):
            editor.add(data)
    assert len(editor.log()) == 1


def test_scores_are_the_same_alone_in_a_batch_and_in_eight_threads(tmp_path):
    editor = Editor.create(tiny_encoder(tmp_path), base=sentences(BASE))
    given = [sentence(name, index) + " please" * index for name in BASE for index in range(20, 36)]
    with ThreadPoolExecutor(8) as threads:
        alone = [answers[0]["score"] for answers in threads.map(editor.predict, given)]
    assert alone == pytest.approx([one["score"] for one in editor.predict(given)], abs=1e-5)


def test_a_classifier_that_is_opened_again_adds_as_it_would_have(start, tmp_path):
    editor = start("appended")
    editor.save(tmp_path)
    loaded = Editor.load(tmp_path)
    for one in (editor, loaded):
        one.add(sentences(["weather"], 8))
    assert same(editor, loaded)
    assert len(loaded._version.classifier.head.own.made_up)
