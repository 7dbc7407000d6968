import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image

from tests.builders import BASE, PROBES, contents, new_editor, photo, photos, scores, tiny_timm, write_folders
from tests.export.browser import logged_by
from tests.export.cards import example, run_example
from tests.store.traces import Secret
from warpedit import Catalogue, Editor, WarpeditError
from warpedit.catalogue.detector import margin

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
app, weights = (pytest.importorskip(f"warpedit.export.{name}") for name in ("app", "weights"))

IMAGES = [*PROBES, *(photo(name, 50, size) for name in BASE for size in [(7, 5), (33, 90), (640, 480)])]


def answers(model, names=("probabilities", "known", "embedding"), images=IMAGES):
    """Each of these outputs for each image, from the file's bytes alone."""
    session = onnxruntime.InferenceSession(model.read_bytes())
    rows = [session.run(list(names), {"image": np.asarray(one)}) for one in images]
    return [np.stack(column) for column in zip(*rows, strict=True)]


def predicted(editor):
    found = scores(editor, IMAGES)
    return np.array([[found[index, one["name"]] for one in editor.classes()] for index in range(len(IMAGES))])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A calibrated kernel head, exported while another thread predicts: the editor, folder and that thread's scores."""
    editor, folder, done = new_editor("gkeal", "none"), tmp_path_factory.mktemp("app"), threading.Event()
    editor.add(photos(["Café crème"]))
    editor.calibrate(photos([*BASE, "Café crème"], 8, first=20), reject_rate=0.3)

    def keep_predicting():
        seen = []
        while not done.wait(0.1):
            seen.append(scores(editor))
        return seen

    with ThreadPoolExecutor(1) as pool:
        meanwhile = pool.submit(keep_predicting)
        try:
            editor.export(folder, format="app")
        finally:
            done.set()
    return editor, folder, meanwhile.result()


def test_raw_pixels_of_any_size_give_predicts_answer(exported):
    editor, folder, _ = exported
    probabilities, known, embedding = answers(folder / "model.onnx")
    assert probabilities == pytest.approx(predicted(editor), abs=5e-3)
    assert known.tolist() == [answer["label"] is not None for answer in editor.predict(IMAGES)]
    assert set(known) == {True, False}
    assert embedding == pytest.approx(editor.embed(IMAGES), abs=0.05)
    (familiarity,) = answers(folder / "model.onnx", ["familiarity"])
    assert familiarity == pytest.approx([answer["familiarity"] for answer in editor.predict(IMAGES)], abs=0.05)
    assert json.loads((folder / "config.json").read_bytes())["id2label"] == {
        str(index): name for index, name in enumerate([*BASE, "Café crème"])
    }


def test_known_is_decided_in_feature_space_and_not_by_the_logits(exported):
    editor, folder, _ = exported
    _, known, embedding = answers(folder / "model.onnx")
    classifier = editor._version.classifier
    assert known.tolist() == classifier.known(embedding).tolist()
    assert known.tolist() != (margin(classifier.tempered(embedding)) >= classifier.calibration.threshold).tolist()


@pytest.mark.parametrize("language", ["python", "js"])
def test_the_cards_example_gives_predicts_answer_on_a_turned_photo(exported, tmp_path, language):
    editor, folder = exported[0], shutil.copytree(exported[1], tmp_path / "app")
    upright = max(
        photos(["Café crème"], 8, first=20)["Café crème"], key=lambda one: editor.predict(one)[0]["familiarity"]
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(folder / "photo.jpg", exif=exif, quality=100, subsampling=0)
    card = (folder / "README.md").read_text(encoding="utf-8")
    assert "warpedit" not in example(card, language)
    if language == "python":
        label, _, score = run_example(card, folder)["printed"].rpartition(" ")
    else:
        label, score = logged_by(example(card, language), folder)
    assert label == "Café crème"
    assert float(score) == pytest.approx(editor.predict(folder / "photo.jpg")[0]["score"], abs=5e-3)


def test_the_file_holds_its_labels_and_no_float64_or_path(exported):
    data = (exported[1] / "model.onnx").read_bytes()
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(data), strict_mode=True)
    assert onnx.TensorProto.DOUBLE not in {value.type.tensor_type.elem_type for value in model.graph.value_info}
    assert json.loads({one.key: one.value for one in model.metadata_props}["id2label"])["0"] == "apple"
    assert b"site-packages" not in data
    assert b'.py"' not in data


def test_other_threads_go_on_predicting_during_an_export(exported):
    editor, _, meanwhile = exported
    assert meanwhile
    assert all(one == pytest.approx(scores(editor), abs=1e-5) for one in meanwhile)


def secrets(editor, folder, names, count):
    paths = sorted(write_folders(folder, photos(names, count)).glob("*/*"))
    return [Secret(editor, path) for path in paths]


def test_only_what_cannot_be_pooled_is_shipped_and_that_is_named(tmp_path, caplog):
    editor = new_editor("prototype", "none")
    editor.add(photos(["mug"], 7) | photos(["lone"], 1))
    editor.reject(photos(["sky"], 3)["sky"])
    editor.calibrate()
    assert editor.export(tmp_path / "out", format="app")["unpooled"] == ["lone"]
    assert "single inputs' vectors, for:\n  lone" in caplog.text
    model = {"model.onnx": (tmp_path / "out" / "model.onnx").read_bytes()}
    assert [one.found_in(model) for one in secrets(editor, tmp_path / "lone", ["lone"], 1)] == [["model.onnx"]]
    assert not any(one.found_in(model) for one in secrets(editor, tmp_path / "pooled", [*BASE, "mug", "sky"], 7))


def test_the_single_anchors_of_format_2_are_not_shipped(tmp_path, caplog):
    editor = Editor.load(Path(__file__).parents[1] / "fixtures" / "format-2" / "gkeal")
    assert editor.export(tmp_path, format="app")["unpooled"][0].startswith("the gkeal head's centres")
    assert "uses their means" in caplog.text
    stored = editor._version.classifier.detector.anchors
    shipped = [onnx.numpy_helper.to_array(one) for one in onnx.load(tmp_path / "model.onnx").graph.initializer]
    assert len(stored) > 4
    assert not any(array.size == stored.size for array in shipped if sorted(array.shape) == sorted(stored.shape))


def test_a_catalogue_learns_from_the_export_of_an_encoder_alone(tmp_path):
    editor = Editor.create(tiny_timm(), empty=True, image_size=32)
    with pytest.raises(WarpeditError, match="no classes yet"):
        editor.export(tmp_path)
    editor.export(tmp_path, format="app")
    taught = photos(BASE, 3)
    (vectors,) = answers(tmp_path / "model.onnx", ["embedding"], [one for name in BASE for one in taught[name]])
    catalogue = Catalogue()
    catalogue.add(vectors, np.repeat(BASE, 3))
    assert [one["label"] for one in catalogue.predict(editor.embed(PROBES[:3]))] == list(BASE)
    assert json.loads((tmp_path / "config.json").read_bytes())["warpedit"]["encoder"] == editor.catalogue().encoder
    PROBES[0].save(tmp_path / "photo.jpg")
    assert run_example((tmp_path / "README.md").read_text(encoding="utf-8"), tmp_path)["printed"] == "(96,)"


def assert_int8_is_small_and_keeps_the_answers(editor, file, full_size):
    result = editor.export(file, format="app", int8=True)
    assert file.stat().st_size <= 0.3 * full_size
    assert result["size_ratio"] <= 0.3
    assert 0.9 <= result["agreement"] < 1
    assert np.minimum(answers(file)[0], predicted(editor)).sum(1).mean() > 0.95


def test_int8_on_a_resnet_is_kept_if_it_agrees_and_refused_if_not(tmp_path, monkeypatch):
    editor, traced, trace, store = new_editor(tune="none"), [], app.trace, weights._store
    monkeypatch.setattr(app, "trace", lambda *arguments: traced.append(trace(*arguments)) or traced[0])
    size = sum(parameter.nbytes for parameter in tiny_timm().parameters())
    assert_int8_is_small_and_keeps_the_answers(editor, tmp_path / "model.onnx", size)

    before = contents(tmp_path)
    monkeypatch.setattr(app, "trace", lambda *_: traced[0])  # tracing takes seconds
    monkeypatch.setattr(weights, "_store", lambda weight, *rest: store(np.sign(weight) * weight.std(), *rest))
    with pytest.raises(WarpeditError, match=r"does not survive int8.*agreement .* \d+\.\d%.*without `int8`"):
        editor.export(tmp_path / "model.onnx", format="app", int8=True)
    assert contents(tmp_path) == before


def test_int8_on_a_pretrained_mobilenet(tmp_path):
    """With random weights, a MobileNet is either constant or chaotic."""
    try:
        model = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True)
    except OSError:
        pytest.skip("needs to download timm/mobilenetv3_small_100.lamb_in1k")
    editor = Editor.create(model, base=photos(BASE, 3), image_size=96, tune="none")
    size = sum(parameter.nbytes for name, parameter in model.named_parameters() if "classifier" not in name)
    assert_int8_is_small_and_keeps_the_answers(editor, tmp_path / "model.onnx", size)


@pytest.mark.parametrize("kind", ["stock", "onnx"])
def test_int8_is_refused_where_it_would_be_ignored(exported, tmp_path, kind):
    with pytest.raises(WarpeditError, match="`int8` does not apply"):
        exported[0].export(tmp_path, format=kind, int8=True)


@pytest.mark.parametrize(("kind", "name"), [("onnx", "big.onnx"), ("app", "big.onnx"), ("app", "folder")])
def test_weights_too_large_for_one_file_are_refused(exported, tmp_path, monkeypatch, kind, name):
    monkeypatch.setattr("warpedit.export.formats.MAX_ONNX_FILE_BYTES", 100_000)
    with pytest.raises(WarpeditError, match=r"one \.onnx file may hold.*Export to a folder"):
        exported[0].export(tmp_path / name, format=kind)
    assert contents(tmp_path) == {}
