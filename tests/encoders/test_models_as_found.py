"""Live modules, folders and Hub names as people have them."""

import json

import pytest
import torch
import transformers
from torch import nn
from torchvision import models

from tests.builders import BASE, photos, tiny_timm
from tests.encoders.stock import PHOTO, assert_exports, with_one_more_class
from tests.encoders.test_architectures import build
from tests.encoders.test_checkpoints import assert_same_logits
from warpedit import Editor, WarpeditError
from warpedit.encoders.loading import hub_id, licence, load_backbone

pytestmark = pytest.mark.usefixtures("loopback_only")


def shufflenet():
    model = models.shufflenet_v2_x0_5(num_classes=3)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.randn(4, 3, 32, 32))  # statistics under which the features do not vanish
    return model.eval()


MODELS = {
    "timm": (lambda: tiny_timm(num_classes=3), "fc"),
    "torchvision": (shufflenet, "fc"),
    "transformers": (lambda: build("ViTForImageClassification")[0], "classifier"),
}


def with_head(library, make):
    model, name = MODELS[library][0](), MODELS[library][1]
    setattr(model, name, make(getattr(model, name).in_features))
    return model


@pytest.mark.parametrize("library", MODELS)
def test_a_head_with_dropout_and_no_bias_exports_to_its_own_library(tmp_path, library):
    model = with_head(library, lambda width: nn.Sequential(nn.Dropout(), nn.Linear(width, 4, bias=False)))
    backbone = load_backbone(nn.DataParallel(model.train()), image_size=32, labels=list("abcd"))
    assert model.training
    assert backbone.library == library
    assert_same_logits(backbone, model)
    assert_exports(backbone, tmp_path / "out")


@pytest.mark.parametrize(
    ("library", "make", "message"),
    [
        ("timm", lambda width: nn.Sequential(nn.Linear(width, 3), nn.Sigmoid()), "multi-label"),
        ("torchvision", lambda width: nn.Sequential(nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, 3)), "hidden layers"),
        ("transformers", lambda width: nn.Sequential(nn.Tanh(), nn.Linear(width, 3)), "cannot be rebuilt"),
    ],
)
def test_a_head_that_no_stock_model_holds_is_refused(library, make, message):
    with pytest.raises(WarpeditError, match=message):
        load_backbone(with_head(library, make), image_size=32)


def test_a_torchvision_model_without_a_head():
    model = with_head("torchvision", lambda _: nn.Identity())
    backbone = load_backbone(model, image_size=32)
    assert backbone.labels is None
    torch.testing.assert_close(backbone(backbone.probe()), model(backbone.probe()), atol=1e-3, rtol=1e-3)


def test_torchvision_by_name_has_its_own_preprocessing_and_downloads_nothing():
    model = shufflenet()
    stock = models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    for name in ("torchvision/shufflenet_v2_x0_5", "shufflenet_v2_x0_5"):
        backbone = load_backbone(name, weights=model.state_dict())
        assert (backbone.library, hub_id(name)) == ("torchvision", None)
        assert torch.equal(backbone.prepare(PHOTO), stock(PHOTO))
    for name, message in {"torchvision:resnet188": "Did you mean 'resnet18'", "torchvision:resnet18.V9": "V1"}.items():
        with pytest.raises(WarpeditError, match=message):
            load_backbone(name)


@pytest.mark.parametrize("form", ["wrapped", "injected", "folder"])
def test_a_peft_adapter_is_merged(tmp_path, form):
    peft = pytest.importorskip("peft")
    build("ViTForImageClassification")[0].save_pretrained(tmp_path / "base")
    model = transformers.ViTForImageClassification.from_pretrained(
        tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    linear = [name for name, module in model.vit.named_modules() if isinstance(module, nn.Linear)]
    config = peft.LoraConfig(r=2, target_modules=linear, modules_to_save=["classifier"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, model) if form == "injected" else peft.get_peft_model(model, config)
    model.classifier.modules_to_save["default"].weight.data.normal_()
    if form == "folder":
        model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(load_backbone(tmp_path / "adapter" if form == "folder" else model), model)
    assert any("lora_A" in key for key in model.state_dict())


def test_a_timm_folder_saved_by_transformers(tmp_path, model_folder):
    wrapper = transformers.AutoModelForImageClassification.from_pretrained(model_folder)
    wrapper.save_pretrained(tmp_path / "a")
    wrapper.save_pretrained(tmp_path / "b", save_original_format=False)
    for name in "ab":
        backbone = load_backbone(tmp_path / name)
        assert (backbone.labels[:2], backbone.image_size) == (["own 0", "own 1"], 32)
        assert_same_logits(backbone, wrapper)


def test_a_multi_label_checkpoint_lends_only_its_features(tmp_path):
    model = build("ViTForImageClassification")[0]
    model.config.problem_type = "multi_label_classification"
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        with pytest.raises(WarpeditError, match=r"multi-label.*`base`"):
            Editor.create(source)
    assert len(Editor.create(tmp_path, base=photos(BASE, 2), tune="none").classes()) == 3


@pytest.mark.parametrize("names", [{"2": "c", "0": "a", "1": "b"}, {"c": 2, "a": 0, "b": 1}])
def test_label_names_in_a_dict_go_by_index(tmp_path, names):
    with_one_more_class(load_backbone(tiny_timm(num_classes=2), image_size=32), tmp_path / "out")
    config = tmp_path / "out" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"label_names": names}))
    assert load_backbone(tmp_path / "out").labels == ["a", "b", "c"]


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_revision_is_loaded_with_its_licence(hub, tmp_path, library):
    from huggingface_hub import HfApi

    api, backbone = HfApi(), load_backbone(MODELS[library][0](), image_size=32)
    api.create_repo("me/shop")
    for tag, card in {"v1": "license: mit", "v2": "license: other\nlicense_name: mine"}.items():
        (folder := tmp_path / tag).mkdir()
        backbone.write_stock(folder, *(one[:2] for one in backbone.stock_head()), [tag, "rest"], {})
        (folder / "README.md").write_text(f"---\n{card}\n---\n")
        api.create_tag("me/shop", tag=tag, revision=api.upload_folder(repo_id="me/shop", folder_path=folder).oid)
    assert licence("me/shop@v1") == {}
    assert load_backbone("me/shop@v1").labels == ["v1", "rest"]
    assert (hub_id("me/shop@v1"), licence("me/shop@v1")) == ("me/shop", {"license": "mit"})
    assert licence(tmp_path / "v2") == {"license": "other", "license_name": "mine"}
    assert licence(backbone.model) == licence("./gone") == {}
    with pytest.raises(WarpeditError, match="me/shop@v3"):
        load_backbone("me/shop@v3")
