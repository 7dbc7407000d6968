"""Checkpoints as training scripts save them, and what the user says about them."""

import argparse
import collections
import copy
import dataclasses
import logging
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torchvision import transforms

from tests.builders import tiny_timm
from tests.encoders.stock import PHOTO, assert_exports
from tests.encoders.test_architectures import HF, build
from warpedit import WarpeditError
from warpedit.encoders.loading import load_backbone

NAMES = ["cup", "Café", "007"]
pytestmark = pytest.mark.usefixtures("loopback_only")


@dataclasses.dataclass
class Settings:
    rate: float = 0.1


class AttributeDict(dict):
    pass


@pytest.fixture(scope="module")
def model():
    return tiny_timm(num_classes=3)


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def other(state):
    return {key: tensor + 1 for key, tensor in state.items()}


def load(tmp_path, content, architecture="test_resnet", **options):
    torch.save(content, tmp_path / "best.pth")
    return load_backbone(architecture, weights=tmp_path / "best.pth", **{"image_size": 32} | options)


def assert_same_logits(backbone, model):
    pixels = backbone.probe()
    outputs = model.eval()(pixels)
    torch.testing.assert_close(backbone.logits(pixels), getattr(outputs, "logits", outputs), atol=1e-4, rtol=1e-4)


FORMS = {
    "bare": lambda state: state,
    "parallel and compiled": lambda state: {"state_dict": under("module._orig_mod.", state), "epoch": 3},
    "with an optimizer": lambda state: {
        "model_state_dict": state,
        "optimizer": {"state": {0: {"m": torch.ones(2, 2)}}},
    },
    "lightning": lambda state: {
        "state_dict": under("model.", state) | {"loss.weight": torch.ones(3)},
        "hyper_parameters": AttributeDict(rate=0.1),
    },
    "beside its average": lambda state: {"model_ema": other(state), "model": state},
    "only the average": lambda state: {"ema": under("module.", state) | {"n_averaged": torch.tensor(9)}},
    "objects beside it": lambda state: {
        "model": state,
        "args": argparse.Namespace(data=Path("photos"), settings=Settings()),
        "best": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.ones(2)]),
    },
    "without counters": lambda state: {key: one.double() for key, one in state.items() if "tracked" not in key},
    "a wrapper with its own head": lambda state: {
        "model": {key.replace("net.fc.", "out."): one for key, one in under("net.", state).items()}
    },
    "behind a dropout": lambda state: {key.replace("fc.", "fc.1."): one for key, one in state.items()},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_gives_its_models_logits(tmp_path, model, form):
    backbone = load(tmp_path, FORMS[form](model.state_dict()), labels=NAMES)
    assert backbone.labels == NAMES
    assert_same_logits(backbone, model)


def test_safetensors_the_old_format_and_a_dict_do_too(tmp_path, model):
    safetensors.torch.save_file(model.state_dict(), tmp_path / "a.safetensors")
    torch.save(model.state_dict(), tmp_path / "b.pt", _use_new_zipfile_serialization=False)
    for weights in (tmp_path / "a.safetensors", str(tmp_path / "b.pt"), model.state_dict()):
        assert_same_logits(load_backbone("test_resnet", weights=weights, image_size=32), model)


def test_names_come_from_the_checkpoint_or_are_asked_for(tmp_path, model, caplog):
    content = {"model": model.state_dict(), "class_to_idx": {"007": 2, "cup": 0, "Café": 1}}
    assert load(tmp_path, content).labels == NAMES
    assert "`labels`" not in caplog.text
    assert load(tmp_path, model.state_dict()).labels == ["LABEL_0", "LABEL_1", "LABEL_2"]
    assert "`labels`" in caplog.text


def test_a_checkpoint_without_a_head_has_no_classes(tmp_path, model, caplog):
    state = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith("fc.")}
    neck = nn.Sequential(nn.BatchNorm1d(model.num_features), nn.Linear(model.num_features, 3))
    backbone = load(tmp_path, under("backbone.", state) | under("neck.", neck.state_dict()))
    assert "left out:\n  neck.0\n  neck.1" in caplog.text
    assert backbone.labels is None
    pixels = backbone.probe()
    torch.testing.assert_close(backbone(pixels), model.forward_features(pixels).mean((2, 3)), atol=1e-4, rtol=1e-4)


def test_a_checkpoints_code_is_not_run(tmp_path, model):
    class Note:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert_same_logits(load(tmp_path, {"model": model.state_dict(), "note": Note()}), model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (lambda m: m, {}, "whole pickled model"),
        (lambda m: {"model": m, "epoch": 1}, {}, "whole pickled model"),
        (lambda m: {"epoch": 1}, {}, "no state dict"),
        (lambda m: {"teacher": other(m.state_dict()), "student": m.state_dict()}, {}, "'teacher' and 'student'"),
        (lambda m: m.state_dict() | {"bn1.weight": torch.ones(5)}, {}, r"bn1.weight has the shape \(5,\)"),
        (lambda m: m.state_dict() | {"layer9.weight": torch.ones(5)}, {}, "layer9.weight is not in the model"),
        (lambda m: {k: v for k, v in m.state_dict().items() if k != "bn1.bias"}, {}, "bn1.bias is missing"),
        (lambda m: {"net.0.weight": torch.ones(2, 2)}, {}, "its keys are like net.0.weight"),
        (lambda m: m.state_dict() | {"fc.3.weight": torch.ones(2, 3)}, {}, "hidden layers"),
        (lambda m: {"qkv.lora_A.weight": torch.ones(2, 3)}, {}, "LoRA adapter"),
        (lambda m: m.state_dict(), {"labels": NAMES[:2]}, "2 labels, but the model has 3"),
        (lambda m: m.state_dict(), {"labels": "abc"}, "list of names"),
        (lambda m: m.state_dict(), {"preprocessing": {"mean": [124, 116, 104]}}, "divide by 255"),
        (lambda m: m.state_dict(), {"preprocessing": {"std": "0.2,0.2"}}, "one number or three"),
        (lambda m: m.state_dict(), {"preprocessing": {"crop": 224}}, "crop is 224"),
        (lambda m: m.state_dict(), {"preprocessing": {"size": 3}}, "no preprocessing setting 'size'"),
    ],
)
def test_what_cannot_be_used_is_refused_by_cause(tmp_path, model, content, options, message):
    with pytest.raises(WarpeditError, match=message):
        load(tmp_path, content(model), **options)


@pytest.mark.filterwarnings("ignore")
def test_files_that_are_no_checkpoint_are_refused_by_cause(tmp_path, model):
    torch.save(model.state_dict(), tmp_path / "whole.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "whole.pth").read_bytes()[:5000])
    torch.save(model.state_dict(), tmp_path / "new.pth", pickle_protocol=5)
    torch.jit.script(nn.Linear(2, 2)).save(tmp_path / "script.pt")
    for name, message in {
        "cut.pth": "damaged",
        "new.pth": "pickle_protocol",
        "script.pt": "TorchScript",
        "gone": "No such file",
        "": "folder",
    }.items():
        with pytest.raises(WarpeditError, match=message):
            load_backbone("test_resnet", weights=tmp_path / name)
    with pytest.raises(WarpeditError, match="as `weights`"):
        load_backbone(str(tmp_path / "whole.pth"))


def test_the_assumed_preprocessing_is_said_and_can_be_set(tmp_path, model, caplog):
    caplog.set_level(logging.INFO, "warpedit")
    settings = {"mean": "0.1, 0.2, 0.3", "std": 0.25, "crop": "none", "interpolation": "nearest"}
    backbone = load(tmp_path, model.state_dict(), preprocessing=settings)
    assert "32 px, crop none, nearest, mean 0.1,0.2,0.3, std 0.25,0.25,0.25" in caplog.text
    resized = transforms.Resize((32, 32), transforms.InterpolationMode.NEAREST)(PHOTO)
    expected = transforms.Normalize([0.1, 0.2, 0.3], 0.25)(transforms.ToTensor()(resized))
    assert torch.equal(backbone.prepare(PHOTO), expected)
    assert_exports(backbone, tmp_path / "out")


@pytest.mark.parametrize("crop", [None, 0.5])
def test_a_transformers_model_takes_a_checkpoint_and_preprocessing(tmp_path, crop):
    build("Dinov2Model")[0].save_pretrained(tmp_path / "base")
    config = transformers.Dinov2Config(num_labels=3, **HF["Dinov2Model"] | {"image_size": 48})
    tuned = transformers.Dinov2ForImageClassification(config)
    options = {"labels": NAMES, "image_size": 48, "preprocessing": {"mean": 0, "std": 1, "crop": crop}}
    backbone = load(tmp_path, {"state_dict": under("net.", tuned.state_dict())}, tmp_path / "base", **options)
    assert backbone.labels == NAMES
    assert_same_logits(backbone, tuned)
    steps = [transforms.Resize(96), transforms.CenterCrop(48)] if crop else [transforms.Resize((48, 48))]
    expected = transforms.Compose([*steps, transforms.ToTensor()])(PHOTO)
    torch.testing.assert_close(backbone.prepare(PHOTO), expected, atol=0.02, rtol=0)
    assert_exports(backbone, tmp_path / "out")


def test_a_deeper_transformers_checkpoint_is_refused_by_key(tmp_path):
    model = build("ViTForImageClassification")[0]
    model.save_pretrained(tmp_path / "base")
    config = copy.deepcopy(model.config)
    config.num_hidden_layers += 1
    with pytest.raises(WarpeditError, match=r"\.3\..* is not in the model"):
        load(tmp_path, type(model)(config).state_dict(), tmp_path / "base")


def test_a_timm_vit_that_was_trained_at_another_size(tmp_path):
    tuned = tiny_timm("test_vit", 3, img_size=32)
    assert_same_logits(load(tmp_path, tuned.state_dict(), "test_vit"), tuned)
