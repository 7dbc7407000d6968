import pytest
from huggingface_hub import InferenceClient

from tests.encoders.text_builders import sentences
from tests.serve.clients import counts, ok, png, refused
from warpedit import Editor


@pytest.fixture
def client(serve):
    return serve("text")


def test_every_way_of_sending_a_sentence_gets_the_editors_answer(client, hub):
    sentence = "où is my refund"
    [wanted] = Editor.load(client.work).predict([sentence])
    for way in [
        {"content": sentence.encode()},
        {"content": sentence.encode(), "headers": {"Content-Type": "text/plain; charset=utf-8"}},
        {"json": {"inputs": sentence}},
        {"files": {"texts": (None, sentence)}},
        {"files": {"files": ("list.txt", f"{sentence}\r\n\r\n".encode("utf-8-sig"))}},
    ]:
        [answer] = ok(client.post("/predict", **way))
        assert (answer["input"], answer["score"]) == (wanted["input"], pytest.approx(wanted["score"], abs=1e-5))
    [best] = InferenceClient(model=client.url, token="hf_dummy").text_classification(sentence, top_k=1)
    assert (best.label, best.score) == (wanted["label"], pytest.approx(wanted["score"], abs=1e-5))
    assert [len(ranks) for ranks in ok(client.post("/", json={"inputs": [sentence] * 3}))] == [2, 2, 2]


def test_the_protocols_options_and_truncation_are_taken(client):
    long = "where is my refund " * 200
    [wanted] = Editor.load(client.work).predict([long])
    parameters = {"truncation": True, "padding": True, "function_to_apply": "softmax", "top_k": 1}
    body = {"inputs": long, "parameters": parameters, "options": {"wait_for_model": True, "use_cache": False}}
    assert ok(client.post("/", json=body)) == [[{"label": wanted["label"], "score": pytest.approx(wanted["score"])}]]


def test_sentences_are_kept_as_written(client):
    odd = ["null", "007", str(client.work / "warpedit.json")]
    report = ok(client.post("/add", json={"label": "NA", "inputs": odd}))
    assert sorted(example["source"] for example in report["examples"]) == sorted(odd)
    ok(
        client.post(
            "/add", data={"label": "food"}, files=[("texts", (None, one)) for one in sentences(["food"])["food"]]
        )
    )
    assert ok(client.post("/add?move=true", json={"label": "food", "inputs": "007"}))["moved"] == 1
    assert counts(client.work) == {"refund": 5, "weather": 5, "NA": 2, "food": 6}


def test_what_is_no_sentence_is_refused_by_cause(client):
    for options, cause in [
        ({"json": {"inputs": ["fine", " "]}}, "sentence 1"),
        ({"content": png("apple"), "headers": {"Content-Type": "image/png"}}, "reads text"),
        ({"files": {"files": ("a.png", png("apple"))}}, "a.png is not UTF-8"),
        ({"data": {"text": "hello"}}, "text/plain"),
    ]:
        assert cause in refused(client.post("/predict", **options))
