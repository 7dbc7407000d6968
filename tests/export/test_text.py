"""A workspace of text through every way out of warpedit."""

import html
import json

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from tokenizers import Tokenizer

from tests.builders import contents, scores
from tests.encoders import text_builders as tiny
from tests.export.cards import example, run_example
from warpedit import Editor, WarpeditError

pytest.importorskip("sentence_transformers")

TEXTS = ["please", tiny.sentence("card", 51), tiny.sentence("weather", 50), "rain money " * 100]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    model = tiny.tiny_sentence_model(tmp_path_factory.mktemp("encoder"), "cls", dense=True, prompt="query: ")
    editor = Editor.create(model, base=tiny.sentences(["card", "refund"]), tune="none")
    editor.add(tiny.sentences(["weather"]))
    return editor


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    editor = Editor.create(tiny.tiny_sequence_classifier(tmp_path_factory.mktemp("classifier")))
    editor.add(tiny.sentences(["weather"]))
    return editor


def card_in(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def assert_same(editor, names, logits):
    rows = torch.as_tensor(logits).softmax(1).tolist()
    found = {(index, name): share for index, row in enumerate(rows) for name, share in zip(names, row, strict=True)}
    assert found == pytest.approx(scores(editor, TEXTS), abs=1e-4)


def test_a_sequence_classifier_runs_in_the_pipeline_of_its_card(classifier, tmp_path):
    classifier.export(tmp_path)
    card = ModelCard(card_in(tmp_path))
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", "text-classification")
    assert "warpedit" not in example(card.text)
    assert "photo" not in card.text.lower()
    answers = run_example(card.text, tmp_path)["classify"](TEXTS, top_k=None, truncation=True)
    found = {(index, one["label"]): one["score"] for index, answer in enumerate(answers) for one in answer}
    assert found == pytest.approx(scores(classifier, TEXTS), abs=1e-4)


def test_an_encoder_runs_in_sentence_transformers_over_another_librarys_export(encoder, classifier, tmp_path):
    for editor, out in ((classifier, "over"), (encoder, "over"), (encoder, "fresh")):
        editor.export(tmp_path / out)
    assert contents(tmp_path / "over") == contents(tmp_path / "fresh")
    assert ModelCard(card_in(tmp_path / "over")).data.library_name == "sentence-transformers"
    found = run_example(card_in(tmp_path / "over"), tmp_path / "over")
    assert found["printed"] == encoder.predict("A sentence.")[0]["label"]
    assert_same(encoder, found["names"], found["model"].encode(TEXTS))

    (tmp_path / "over" / "notes.txt").write_text("mine")
    classifier.export(tmp_path / "over")
    left = {path.name for path in (tmp_path / "over").iterdir()}
    assert left - {"tokenizer.json", "tokenizer_config.json"} == {
        "README.md",
        "config.json",
        "model.safetensors",
        "notes.txt",
    }


def test_onnx_comes_with_its_tokenizer_and_takes_any_batch(encoder, tmp_path):
    pytest.importorskip("onnxruntime")
    encoder.export(tmp_path, format="onnx")
    found = run_example(card_in(tmp_path), tmp_path)
    assert found["printed"] == encoder.predict("A sentence.")[0]["label"]
    batch = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(TEXTS)
    ids, mask = np.array([[one.ids for one in batch], [one.attention_mask for one in batch]])
    assert_same(encoder, found["names"], found["session"].run(None, {"input_ids": ids, "attention_mask": mask})[0])


def test_formats_that_text_cannot_have(encoder, tmp_path):
    for name, kind, message in (("out", "app", "reads text"), ("one.onnx", "onnx", "needs its tokenizer")):
        with pytest.raises(WarpeditError, match=message):
            encoder.export(tmp_path / name, format=kind)
    assert contents(tmp_path) == {}


def test_the_report_quotes_the_sentences_that_went_wrong(encoder, tmp_path):
    odd = "<script>a</script> rain sunny cold wind"
    answer = encoder.predict(odd)[0]["label"]
    encoder.report(tmp_path / "report.html", data={"card" if answer != "card" else "refund": [odd]})
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"<div>{html.escape(odd)}</div>" in page
    assert "<script" not in page
    assert "Photo" not in page


def test_a_push_has_the_nested_modules_and_no_sentence(hub, encoder, tmp_path):
    encoder.save(tmp_path / "work")
    editor, taught = Editor.load(tmp_path / "work"), tiny.sentences(["food"])
    wrong = {"card": [tiny.sentence("refund", 40)]}
    editor.add(taught, check=wrong)
    editor.move([taught["food"][0]], to="card")
    editor.forget([taught["food"][1]])
    editor.calibrate(tiny.sentences(["card", "refund"], 6, first=20))
    editor.push_to_hub("me/intents", data=wrong, last_only=True)

    files = hub.repos["me/intents"].files()
    assert {module["path"] for module in json.loads(files["modules.json"])} >= {"1_Pooling", "2_Dense"}
    assert {"1_Pooling/config.json", "2_Dense/model.safetensors"} <= files.keys()
    said = [text.encode() for texts in tiny.sentences(tiny.TOPICS, 50).values() for text in texts]
    assert [path for path, data in files.items() if any(text in data for text in said)] == []
    found = run_example(files["README.md"].decode(), tmp_path)
    assert_same(editor, found["names"], found["model"].encode(TEXTS))
    pulled = Editor.load("me/intents")
    assert scores(pulled, TEXTS) == pytest.approx(scores(editor, TEXTS), abs=1e-6)
    assert {one["source"] for one in pulled.examples()} == {None}


def test_an_encoder_with_no_classes_gives_its_embeddings(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    editor = Editor.create(tiny.tiny_sentence_model(tmp_path / "model"), empty=True)
    editor.export(tmp_path / "out", format="onnx")
    batch = Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json")).encode_batch(TEXTS)
    inputs = {"input_ids": [one.ids for one in batch], "attention_mask": [one.attention_mask for one in batch]}
    (vectors,) = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx").run(["embedding"], inputs)
    assert vectors == pytest.approx(editor.embed(TEXTS), abs=1e-4)
    card = (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert run_example(card, tmp_path / "out")["embedding"].shape == (1, vectors.shape[1])
