"""Models of text, against sentence-transformers and transformers themselves."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.encoders import text_builders as tiny
from tests.encoders.stock import assert_exports, with_one_more_class
from warpedit import Editor, WarpeditError
from warpedit.encoders.loading import load_backbone, unpack
from warpedit.encoders.tokens import Tokens, TokenSettings

library = pytest.importorskip("sentence_transformers")
modules = library.sentence_transformer.modules
pytestmark = pytest.mark.usefixtures("loopback_only")

LONG = "send money please " * 1700
TEXTS = ["My CARD is lost", "pizza", "where is the [SEP] song, please?", LONG]


def batch(backbone, texts=TEXTS):
    return backbone.collate([backbone.prepare(text) for text in texts])


def encoded(folder, **options):
    return library.SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True, **options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def assert_tokenizer_is_whole(backbone, folder):
    backbone.write_tokenizer(folder)
    encodings = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(TEXTS)
    inputs = backbone.onnx_inputs(batch(backbone))
    assert inputs["input_ids"].tolist() == [encoding.ids for encoding in encodings]
    assert inputs["attention_mask"].tolist() == [encoding.attention_mask for encoding in encodings]
    assert torch.equal(backbone.from_onnx_inputs(**inputs), batch(backbone))


def static_model(folder):
    table = modules.StaticEmbedding(tiny.tiny_tokenizer().backend_tokenizer, embedding_dim=16)
    library.SentenceTransformer(modules=[table], device="cpu").save(str(folder), create_model_card=False)
    return folder


ENCODERS = {
    "plain": tiny.tiny_encoder,
    "masked language model": lambda folder: tiny.saved(tiny.tiny_text_model("BertForMaskedLM"), folder),
    "cls, dense and a prompt": lambda folder: tiny.tiny_sentence_model(folder, "cls", dense=True, prompt="the food: "),
    "prompt not pooled": lambda folder: tiny.tiny_sentence_model(folder, prompt="the food: ", include_prompt=False),
    "static": static_model,
}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_gives_the_vectors_of_sentence_transformers(tmp_path, name):
    backbone = load_backbone(ENCODERS[name](tmp_path / "model"))
    assert (backbone.kind, backbone.labels) == ("text", None)
    assert_close(backbone(batch(backbone)), encoded(tmp_path / "model"))
    assert_close(backbone(batch(backbone, TEXTS[1:2])), backbone(batch(backbone))[1:2])
    assert_exports(backbone, tmp_path / "out")
    assert_tokenizer_is_whole(backbone, tmp_path)


def test_e5_gets_its_prompt_once_in_the_editor_and_in_an_export_of_an_export(tmp_path):
    expected = encoded(tiny.tiny_sentence_model(tmp_path / "e5-small-v2"), prompt="query: ")
    backbone = load_backbone(tmp_path / "e5-small-v2")
    assert_close(backbone(batch(backbone)), expected)
    with_one_more_class(backbone, tmp_path / "out")
    again = load_backbone(tmp_path / "out")
    assert again.labels == ["a", "b", "added"]
    assert_close(again(batch(again)), expected)
    with_one_more_class(again, tmp_path / "twice")
    assert_close(encoded(tmp_path / "twice")[:, :3], again.logits(batch(again)))


def test_live_encoders_are_copied(tmp_path):
    expected = encoded(tiny.tiny_encoder(tmp_path))
    whole, bare = library.SentenceTransformer(str(tmp_path), device="cpu").train(), tiny.tiny_text_model().train()
    for backbone in (load_backbone(whole), load_backbone(bare, processor=tiny.tiny_tokenizer())):
        assert_close(backbone(batch(backbone)), expected)
    assert all(model.training and next(model.parameters()).requires_grad for model in (whole, bare))


@pytest.mark.parametrize(("family", "limit"), [("DistilBert", 48), ("Roberta", 47), ("GPT2", 48)])
def test_a_sequence_classifier_keeps_its_classes(tmp_path, family, limit):
    model = tiny.tiny_text_model(f"{family}ForSequenceClassification", id2label={0: "no", 1: "yes"}, label2id=None)
    if family == "GPT2":  # its head has no bias, and a trained one's last norm has
        model.transformer.ln_f.bias.data.uniform_(0, 1)
    backbone = load_backbone(tiny.saved(model, tmp_path / "model"))
    assert (backbone.labels, backbone.max_length) == (["no", "yes"], limit)
    alone = [tiny.tiny_tokenizer()(text, truncation=True, max_length=limit, return_tensors="pt") for text in TEXTS]
    weight, bias = backbone.stock_head()
    expected = torch.cat([model(one["input_ids"]).logits for one in alone])
    assert_close(backbone(batch(backbone)) @ weight.T + bias, expected)
    assert_exports(backbone, tmp_path / "out")
    assert_tokenizer_is_whole(backbone, tmp_path)


def test_a_head_that_cannot_take_a_bias_is_refused_at_export(tmp_path):
    model = tiny.tiny_text_model("LlamaForSequenceClassification", num_key_value_heads=2, head_dim=16)
    with pytest.raises(WarpeditError, match=r"no bias.*onnx"):
        with_one_more_class(load_backbone(model, processor=tiny.tiny_tokenizer()), tmp_path / "out")


def test_a_checkpoint_gives_a_bare_encoder_its_classes(tmp_path):
    model = tiny.tiny_text_model("BertForSequenceClassification")
    model.bert.embeddings.word_embeddings.weight.data.normal_()
    backbone = load_backbone(tiny.tiny_encoder(tmp_path), weights=model.state_dict(), labels=["no", "yes"])
    assert backbone.labels == ["no", "yes"]
    assert_close(backbone.logits(batch(backbone)), model(**backbone.onnx_inputs(batch(backbone))).logits)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return load_backbone(tiny.tiny_encoder(tmp_path_factory.mktemp("encoder")))


def test_only_a_long_text_is_cut_with_a_notice_in_any_thread(encoder, caplog):
    expected = [encoder.prepare(text) for text in TEXTS]
    assert [len(ids) for ids in expected] == [6, 3, 10, tiny.MAX_LENGTH]
    assert caplog.text.count("limit of 48 tokens") == 1
    with ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(encoder.prepare, TEXTS * 8), expected * 8))


def test_what_is_not_text_is_refused(encoder, tmp_path):
    for item, message in {" \n": "blank", b"bytes": "reads text"}.items():
        with pytest.raises(WarpeditError, match=message):
            encoder.prepare(item)
    with pytest.raises(WarpeditError, match="no use for `image_size`"):
        load_backbone(tiny.tiny_encoder(tmp_path), image_size=32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "Transformer", "config": {"model_name_or_path": "me/other"}}, "'Transformer'"),
        ({"type": "Dense", "config": {"in_features": 1, "out_features": 1, "activation_function": "a.b"}}, "'b'"),
        ({"type": "Dense", "config": {"in_features": 900_000, "out_features": 900_000}}, "far larger"),
    ],
)
def test_a_stored_description_cannot_load_files_or_demand_memory(encoder, change, message):
    description, weights = encoder.pack()
    with pytest.raises(WarpeditError, match=message):
        unpack(encoder.library, description | {"stages": [change]}, weights)


def test_a_prompt_whose_space_joins_the_next_word_is_built_in_too(tmp_path):
    letters = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(letters | {"Ġp": len(letters)}, [("Ġ", "p")]))
    tokenizer.pre_tokenizer, tokenizer.post_processor = pre_tokenizers.ByteLevel(False), processors.ByteLevel()
    Tokens(TokenSettings(tokenizer=tokenizer.to_str(), max_length=99, pad_token_id=0, prompt="q: ")).write_whole(
        tmp_path
    )
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("pie").ids == tokenizer.encode("q: pie").ids


@pytest.mark.parametrize("name", ["cls, dense and a prompt", "static"])
def test_an_encoder_learns_saves_and_exports_through_the_editor(tmp_path, name):
    tune = "none" if name == "static" else None
    editor = Editor.create(ENCODERS[name](tmp_path / "model"), base=tiny.sentences(["card", "refund"]), tune=tune)
    editor.add(tiny.sentences(["weather"]))
    editor.save(tmp_path / "work")
    Editor.load(tmp_path / "work").export(tmp_path / "out")
    stock = encoded(tmp_path / "out").softmax(1)
    for answer, row in zip(editor.predict(TEXTS), stock.tolist(), strict=True):
        expected = dict(zip(["card", "refund", "weather"], row, strict=True))
        assert {one["label"]: one["score"] for one in answer["top"]} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("prompt", ["", "query: "])
def test_a_sentence_of_unknown_tokens_is_named(tmp_path, caplog, prompt):
    backbone = load_backbone(tiny.tiny_sentence_model(tmp_path, prompt=prompt))
    for sentence in ("my card is lost!", "my card is pilfered", "?"):
        backbone.prepare(sentence)
    assert "does not know" not in caplog.text
    for sentence in ("ขอเงินคืน", "🙂 🙃 ?", "my zzz qqq"):
        backbone.prepare(sentence)
        assert f"does not know the words of {sentence!r}" in caplog.messages[-1]
