"""What leaves a workspace of text: exports, the report and a push."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.builders import scores
from tests.encoders.text_builders import sentence, sentences, tiny_sentence_model
from tests.text.conftest import BASE, PROBES
from warpedit import Editor

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def table_of(editor, given=PROBES):
    found = scores(editor, given)
    return np.array([[found[index, one["name"]] for one in editor.classes()] for index in range(len(given))])


@pytest.mark.parametrize("settings", [{"pooling": "cls", "dense": True}, {"prompt": "query: "}], ids=str)
def test_sentence_transformers_gives_the_same_vectors_and_probabilities(tmp_path, settings):
    from sentence_transformers import SentenceTransformer

    model = tiny_sentence_model(tmp_path / "model", **settings)
    editor = Editor.create(model, base=sentences(BASE), tune="warp")
    np.testing.assert_allclose(editor.embed(PROBES), SentenceTransformer(str(model)).encode(PROBES), atol=1e-5)
    editor.add(sentences(["food"]))
    editor.calibrate(sentences([*BASE, "food"], 10, 40))
    editor.export(tmp_path / "out")
    logits = SentenceTransformer(str(tmp_path / "out")).encode(PROBES, convert_to_tensor=True)
    np.testing.assert_allclose(logits.softmax(1).cpu(), table_of(editor), atol=1e-4)
    assert json.loads((tmp_path / "out" / "config.json").read_bytes())["label_names"] == [*BASE, "food"]


def test_onnx_runs_with_its_tokenizer(tmp_path):
    import onnxruntime
    from tokenizers import Tokenizer

    model = tiny_sentence_model(tmp_path / "model", dense=True, prompt="query: ")
    editor, given = Editor.create(model, base=sentences(BASE)), [*PROBES, "refund " * 500]
    editor.export(tmp_path / "out", format="onnx")
    encoded = Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json")).encode_batch(given)
    inputs = {"input_ids": [one.ids for one in encoded], "attention_mask": [one.attention_mask for one in encoded]}
    logits = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx").run(None, inputs)[0]
    np.testing.assert_allclose(torch.from_numpy(logits).softmax(1), table_of(editor, given), atol=1e-4)


def assert_gains_a_class(model, taught, given, folder):
    """The export's answers, once they are known to be the editor's and to keep the old logits."""
    editor = Editor.create(model, device="cpu")
    editor.add(taught)
    editor.export(folder)
    old, new = (transformers.pipeline("text-classification", str(one), device="cpu") for one in (model, folder))
    batch = old.tokenizer(given, padding=True, return_tensors="pt", return_token_type_ids=False)
    assert torch.equal(new.model.classifier.weight[:2], old.model.classifier.weight)
    torch.testing.assert_close(new.model(**batch).logits[:, :2], old.model(**batch).logits, atol=1e-5, rtol=0)
    answers, expected = new(given), editor.predict(given)
    assert [one["score"] for one in answers] == pytest.approx([one["score"] for one in expected], abs=1e-4)
    return [one["label"] for one in answers]


def test_a_classifier_gains_a_class_and_runs_in_the_pipeline(classifier, tmp_path):
    taught = sentences(["food"], 8)
    assert assert_gains_a_class(classifier, taught, [*PROBES, *taught["food"]], tmp_path).count("food") > 4


def test_sst2_distilbert_gains_questions(tmp_path):
    taught = [
        "What time does the film start?",
        "Who directed it?",
        "Is there an interval?",
        "How long is the second part?",
        "Where can I buy tickets?",
        "Which actor plays the captain?",
        "Does it have subtitles?",
        "When does the sequel come out?",
    ]
    given = ["A warm and funny film.", "Dull from start to finish.", "Which cinema is showing it?"]
    assert assert_gains_a_class(SST2, {"QUESTION": taught}, given, tmp_path) == ["POSITIVE", "NEGATIVE", "QUESTION"]
    # To this model a question is a mildly bad review, so the really bad ones are the first that it could lose.
    bad = [form.format(word) for word in ("dull", "awful", "clumsy", "messy") for form in ("A {} film.", "It is {}.")]
    answers = transformers.pipeline("text-classification", str(tmp_path), device="cpu")(bad)
    assert [one["label"] for one in answers] == ["NEGATIVE"] * len(bad)


def test_the_report_shows_mistaken_sentences_as_text(intents, tmp_path):
    misfiled = f"<script>{sentence('card', 50)}"
    Editor.load(intents).report(tmp_path / "report.html", data=sentences(BASE, 4, 40) | {"refund": [misfiled]})
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert sentence("card", 50) in page
    assert misfiled not in page


@pytest.mark.parametrize("head", [None, "appended"])
def test_a_push_carries_the_model_and_no_sentence(hub, start, head):
    editor, secret = start(head), "pizza order for Quillfeather"
    editor.add({"food": [secret, *sentences(["food"])["food"]]})
    editor.forget(sentence("food"))
    held_out = {"food": [f"{sentence('card', index)} Quillfeather" for index in range(30)]}
    editor.calibrate(held_out)
    editor.push_to_hub("me/intents", data=held_out)
    sent = b"".join(data for files in hub.repos["me/intents"].commits.values() for data in files.values())
    local = [one["source"] for one in editor.examples()]
    assert secret in local
    assert [one for one in [*local, sentence("food"), "Quillfeather"] if one.encode() in sent] == []
    pulled = Editor.load("me/intents")
    assert {one["source"] for one in pulled.examples()} == {None}
    np.testing.assert_allclose(table_of(pulled), table_of(editor), atol=1e-6)
    assert pulled.forget(secret)["examples"] == 1
    if head is None:
        assert "1_Pooling/config.json" in hub.repos["me/intents"].files()
