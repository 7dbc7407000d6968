import base64
import io
import zipfile

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import InferenceClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.builders import BASE, photo
from tests.serve.clients import encoded, files, ok, png, refused, sideways, until
from warpedit import Editor


def ranks(answer):
    return {one["label"]: one["score"] for one in answer}


def test_every_way_of_sending_a_turned_photo_gets_the_upright_answer(client):
    upright = photo("bread", 50)
    [wanted] = Editor.load(client.work).predict([upright])
    data = sideways(upright)
    text = base64.b64encode(data).decode()
    ways = [
        {"content": data},
        {"content": data, "headers": {"Content-Type": "image/png"}},
        {"content": data, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},  # curl's default
        {"files": {"files": ("a.jpg", data)}},
        {"json": {"inputs": text}},
        {"json": {"inputs": [f"data:image/png;base64,{text}"]}},
        {"json": {"inputs": base64.encodebytes(data).decode()}},
    ]
    for way in ways:
        [answer] = ok(client.post("/predict", **way))
        assert answer.keys() == {*wanted, "session"}
        assert ranks(answer["top"]) == pytest.approx(ranks(wanted["top"]), abs=1e-5)


def test_many_files_are_answered_in_order_with_the_options(client):
    sent = [("files", (f"{name}{index}.png", png(name, index))) for index in range(12) for name in BASE]
    answers = ok(client.post("/predict?top=2&explain=1", files=sent))
    assert [answer["input"] for answer in answers] == [name for _, (name, _) in sent]
    assert [answer["nearest"][0]["label"] for answer in answers[:18]] == list(BASE) * 6
    assert {len(answer["top"]) for answer in answers} == {2}


def test_a_bad_file_is_named_and_keep_going_answers_the_rest(client):
    sent = [("files", ("broken.jpg", b"nothing")), *files("apple", 1)]
    assert refused(client.post("/predict", files=sent)).count("broken.jpg") == 1
    bad, good = ok(client.post("/predict?keep_going=true", files=sent))
    assert (bad.keys(), good["label"]) == ({"input", "error"}, "apple")


def test_a_photo_of_12_megabytes_is_read(client):
    data = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 255, (2000, 2050, 3), np.uint8)), "BMP")
    assert len(data) > 12e6
    assert (
        ok(client.post("/predict", files={"files": data}))[0]["top"]
        == ok(client.post("/predict", content=data))[0]["top"]
    )


def test_a_wrong_request_gets_its_cause(client, tmp_path):
    photo("apple").save(path := tmp_path / "apple.png")
    for options, status, cause in [
        ({}, 400, "empty"),
        ({"json": {"inputs": []}}, 400, "at least one"),
        ({"json": {"inputs": str(path)}}, 400, "no paths or URLs"),
        ({"json": {"inputs": f"{client.url}/page/logo.svg"}}, 400, "no paths or URLs"),
        ({"json": {"image": "a"}}, 422, "inputs: Field required"),
        ({"content": b"{ oh"}, 400, "not JSON"),
        ({"files": {"file": png("apple")}}, 400, "takes only files"),
        ({"files": {"files": (None, str(path))}}, 400, "must be an uploaded file"),
        ({"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": png("apple"), "params": {"top": 0}}, 422, "top"),
        ({"content": png("apple"), "params": {"top_k": 2}}, 400, "It takes top, explain"),
    ]:
        assert cause in refused(client.post("/predict", **options), status)


def test_inference_client(client, hub):
    inference = InferenceClient(model=client.url, token="hf_dummy")
    [wanted] = Editor.load(client.work).predict([photo("cheese", 50)])
    assert ranks(inference.image_classification(png("cheese", 50))) == pytest.approx(ranks(wanted["top"]), abs=1e-5)
    assert [one.label for one in inference.image_classification(png("cheese", 50), top_k=1)] == [wanted["label"]]


def test_every_function_to_apply_gives_what_the_stock_export_would(client, tmp_path, hub):
    ok(client.post("/calibrate"))
    ok(client.post("/remove", json={"name": "apple"}))  # ids are no longer columns
    editor = Editor.load(client.work)
    editor.export(tmp_path / "model")
    model = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()
    with torch.no_grad():
        logits = model.get_classifier()(torch.from_numpy(editor.embed([photo("cheese", 50)])))[0]
    inference = InferenceClient(model=client.url, token="hf_dummy")
    for function, scores in {"none": logits, "sigmoid": logits.sigmoid(), "softmax": logits.softmax(0)}.items():
        found = inference.image_classification(png("cheese", 50), function_to_apply=function)
        assert [one.label for one in found] == ["cheese", "bread"]
        assert ranks(found) == pytest.approx(dict(zip(["bread", "cheese"], scores.tolist(), strict=True)), abs=1e-3)
    assert "softmax" in refused(client.post("/", json={"inputs": "", "parameters": {"function_to_apply": "x"}}), 422)


def test_the_frames_of_one_request_share_a_scale(client, tmp_path):
    pixels = np.asarray(photo("apple").convert("L"), np.uint16)
    frames = [encoded(Image.fromarray(pixels * gain)) for gain in (1, 250)]
    for index, frame in enumerate(frames):
        (tmp_path / f"{index}.png").write_bytes(frame)
    editor = Editor.load(client.work)
    wanted = editor.predict([tmp_path / "0.png", tmp_path / "1.png"])[0]["familiarity"]
    assert wanted != pytest.approx(editor.predict([frames[0]])[0]["familiarity"], rel=1e-3)
    answers = ok(client.post("/predict", files=[("files", ("frame.png", frame)) for frame in frames]))
    assert answers[0]["familiarity"] == pytest.approx(wanted, rel=1e-3)


def test_waiting_requests_share_a_batch_and_each_gets_its_own_answer(client, gate, background):
    sent = [png(name, 60 + index) for index in range(2) for name in BASE]
    wanted = Editor.load(client.work).predict(sent)
    held = gate("predict")
    first = background(client.post, "/predict", content=sent[0])
    until(lambda: held.calls)
    *good, bad = [background(client.post, "/predict", content=data) for data in [*sent[1:], b"broken"]]
    until(lambda: len(client.service.batcher._waiting) == 6)
    held.open()
    for reply, answer in zip([first, *good], wanted, strict=True):
        assert ranks(ok(reply.result())[0]["top"]) == pytest.approx(ranks(answer["top"]), abs=1e-5)
    assert "cannot be read" in refused(bad.result())
    assert [len(inputs) for inputs in held.calls] == [1, 6]


def test_an_empty_model_says_that_it_has_no_classes(serve):
    client = serve("empty")
    assert "no classes" in refused(client.post("/predict", content=png("apple")))
    assert "no classes" in refused(client.get("/export"))


def test_listings_are_the_commands_json(client, cli):
    for name in ("classes", "log", "examples"):
        assert ok(client.get(f"/{name}")) == cli(name, client.work, "--json").json
    assert {example["label"] for example in ok(client.get("/examples?name=bread"))} == {"bread"}


def test_the_export_is_a_zip_that_timm_loads(client, tmp_path):
    zipfile.ZipFile(io.BytesIO(client.get("/export?format=stock").content)).extractall(tmp_path / "model")
    model = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True)
    assert model.pretrained_cfg["label_names"] == list(BASE)
    assert "int8" in refused(client.get("/export?format=stock&int8=true"))


def test_every_prediction_names_its_session(client):
    ok(client.post("/rename", json={"old": "apple", "new": "pear"}))
    assert [answer["session"] for answer in ok(client.post("/predict", files=files("apple", 2)))] == [1, 1]
    assert client.post("/", content=png("apple")).headers["Warpedit-Session"] == "1"


def test_metrics_count_requests_their_time_and_unknown_answers(client):
    ok(client.post("/calibrate"))
    answers = ok(client.post("/predict", files=[*files("apple", 3), *files("oil", 1)]))
    assert [answer["label"] for answer in answers] == ["apple"] * 3 + [None]
    refused(client.post("/predict", content=b"broken"))
    refused(client.get("/a/name/of/the/clients"), 404)
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    assert samples["warpedit_requests_total", "/predict", "200"] == 1
    assert samples["warpedit_requests_total", "/predict", "400"] == 1
    assert samples["warpedit_requests_total", "other", "404"] == 1
    assert samples["warpedit_request_seconds_count", "/predict"] == 2
    assert samples["warpedit_request_seconds_sum", "/predict"] > 0
    totals = [samples[f"warpedit_{name}",] for name in ("answers_total", "unknown_answers_total", "unknown_share")]
    assert totals == [4, 1, 0.25]
