import pytest
import timm
import torch
from torch.testing import assert_close

from tests.builders import PROBES, new_editor, photos, scores
from tests.rotation.cases import every_case, train
from warpedit import Editor, fold_model, protect, rotate_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@every_case
def test_the_transform_on_a_gpu_equals_the_cpu(case):
    results = []
    for device in ("cpu", "cuda"):
        model = rotate_model(case.model().to(device), case.layers, case.batches(), rank=4)
        protect(model, case.batches(), 0.02)
        steps = [(inputs.to(device), labels.to(device)) for inputs, labels in case.batches(1)]
        train(model, steps, torch.optim.SGD(model.parameters(), 0.05))
        results.append(fold_model(model)(steps[0][0]).cpu())
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("head", ["whitened", "prototype", "appended"])
def test_a_gpu_session_saves_and_exports_for_the_cpu(tmp_path, head):
    editor = new_editor(head)
    editor.add(photos(["mug", "nut"]))
    editor.save(tmp_path / "work")
    assert scores(Editor.load(tmp_path / "work")) == pytest.approx(scores(editor), abs=1e-5)
    editor.export(tmp_path / "out")
    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    best = model(torch.stack([prepare(image) for image in PROBES])).softmax(1).amax(1)
    assert best.tolist() == pytest.approx([one["score"] for one in editor.predict(PROBES)], abs=1e-4)
