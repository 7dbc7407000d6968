import json
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import timm

from tests.builders import BASE, PROBES, contents, new_editor, photos, scores, tiny_timm
from tests.encoders.test_architectures import assert_pipeline_agrees, build
from warpedit import Editor, WarpeditError
from warpedit.encoders.timm_models import TimmBackbone

STOCK_ONLY = """
import json, sys
sys.modules["warpedit"] = None  # any import of it now fails
import timm, torch
from PIL import Image
model = timm.create_model("local-dir:" + sys.argv[1], pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
scores = model(prepare(Image.open(sys.argv[2]))[None]).softmax(1)[0].tolist()
print(json.dumps(dict(zip(model.pretrained_cfg["label_names"], scores))))
"""


def test_the_export_is_the_stock_architecture_and_needs_no_warpedit(tmp_path):
    editor = new_editor("prototype")
    editor.add(photos(["Café crème", "007"]))
    editor.export(tmp_path / "out")
    saved = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    stock = tiny_timm(num_classes=5).state_dict()
    assert {key: value.shape for key, value in saved.items()} == {key: value.shape for key, value in stock.items()}
    assert not saved["layer4.0.conv1.weight"].equal(stock["layer4.0.conv1.weight"])
    PROBES[-1].save(tmp_path / "photo.png")
    command = [sys.executable, "-I", "-c", STOCK_ONLY, tmp_path / "out", tmp_path / "photo.png"]
    answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    expected = editor.predict(tmp_path / "photo.png")[0]["top"]
    assert answer == pytest.approx({one["label"]: one["score"] for one in expected}, abs=1e-5)


def test_a_single_class_exports(tmp_path):
    assert_pipeline_agrees(Editor.create(tiny_timm(), base=photos(["mug"], 1), image_size=32), tmp_path / "out")


def test_an_export_that_differs_is_discarded_and_the_last_one_stays(tmp_path, monkeypatch):
    editor = new_editor()
    editor.export(tmp_path / "out")
    editor.add(photos(["mug"]))
    editor.export(tmp_path / "out")
    before, honest = contents(tmp_path), TimmBackbone.head_parameters
    monkeypatch.setattr(TimmBackbone, "head_parameters", lambda self, weight, bias: honest(self, weight.flip(0), bias))
    with pytest.raises(WarpeditError, match="discarded"):
        editor.export(tmp_path / "out")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("room", [100, 100_000], ids=["config", "weights"])
def test_a_full_disk_gives_a_message_and_leaves_the_old_export(tmp_path, full_disk, room):
    editor = new_editor(tune="none")
    editor.export(tmp_path / "out")
    editor.add(photos(["mug"]))
    before = contents(tmp_path)
    with full_disk(room), pytest.raises(WarpeditError, match=r"Cannot write .*out: .*File too large"):
        editor.export(tmp_path / "out")
    assert contents(tmp_path) == before


def test_a_kernel_head_has_no_stock_export(tmp_path):
    with pytest.raises(WarpeditError, match=r"format=.onnx"):
        new_editor("gkeal").export(tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("head", ["gkeal", "appended"])
def test_onnx_gives_predicts_probabilities(tmp_path, monkeypatch, capsys, head):
    onnxruntime = pytest.importorskip("onnxruntime")
    editor = new_editor(head)
    editor.add(photos(["mug"]))
    editor.calibrate(photos(["mug"], 12, first=20))
    editor.export(tmp_path, format="onnx")
    config = json.loads((tmp_path / "config.json").read_text())
    prepare = timm.data.create_transform(**config["preprocessing"])
    pixels = np.stack([prepare(image) for image in PROBES])
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixel_values": pixels})
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    found = {(i, name): shares[i, j] for i in range(len(PROBES)) for j, name in enumerate(config["label_names"])}
    assert found == pytest.approx(scores(editor), abs=1e-4)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)[1], {})
    assert capsys.readouterr().out.strip() in config["label_names"]


def test_a_transformers_model_as_one_onnx_file(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    Editor.create(build("Dinov2Model")[0], base=photos(BASE, 3)).export(tmp_path / "a.onnx", format="onnx")
    notes = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(notes["label_names"]) == list(BASE)
