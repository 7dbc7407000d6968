"""The whole flow on small random-weight models of each family, checked with the stock libraries."""

import pytest
import timm
import torch
import transformers
from torch import nn

from tests.builders import BASE, PROBES, photos, scores, tiny_timm
from warpedit import Editor, WarpeditError, rotate_model
from warpedit.editing.start import Method
from warpedit.encoders.loading import load_backbone
from warpedit.tuning.features import Cache

TRANSFORMER = {"embed_dim": 24, "depth": 3, "num_heads": 2}
TIMM = {
    "test_convnext": {},
    "test_efficientnet": {},
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "embed_dim": 8,
        "depths": [2, 2],
        "num_heads": [1, 2],
        "window_size": 4,
    },
    "beit_base_patch16_224": {"img_size": 32, **TRANSFORMER},
    "eva02_tiny_patch14_224": {"img_size": 28, **TRANSFORMER},
    "deit_tiny_distilled_patch16_224": {"img_size": 32, **TRANSFORMER},
}
HF_TRANSFORMER = {
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
HF = {
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "ViTForImageClassification": HF_TRANSFORMER | {"intermediate_size": 32},
    "BeitForImageClassification": HF_TRANSFORMER | {"intermediate_size": 32, "use_relative_position_bias": True},
    "DeiTForImageClassificationWithTeacher": HF_TRANSFORMER | {"intermediate_size": 32},
    "ConvNextForImageClassification": {"hidden_sizes": [8, 16], "depths": [1, 2], "num_stages": 2, "image_size": 32},
    "SwinForImageClassification": {
        "embed_dim": 8,
        "depths": [2, 2],
        "num_heads": [1, 2],
        "window_size": 4,
        "image_size": 32,
    },
    "Dinov2Model": HF_TRANSFORMER,
}


def build(name):
    """The model, and the options that `Editor.create` needs for it."""
    if name.islower():
        return tiny_timm(name, **TIMM.get(name, {})), {"model_args": TIMM.get(name)}
    architecture = getattr(transformers, name)
    return architecture(architecture.config_class(num_labels=12, **HF[name])), {}


def assert_pipeline_agrees(editor, folder):
    editor.export(folder)
    answers = transformers.pipeline("image-classification", str(folder), device="cpu")(PROBES, top_k=1000)
    stock = {(index, one["label"]): one["score"] for index, answer in enumerate(answers) for one in answer}
    assert stock == pytest.approx(scores(editor), abs=1e-4)


@pytest.mark.parametrize("name", [*TIMM, *HF])
def test_base_add_save_export_at_a_changed_size(tmp_path, name):
    model, options = build(name)
    size = 56 if name.startswith("eva") else 64
    editor = Editor.create(model, base=photos(BASE, 4), image_size=size, **options)
    report = editor.add(photos(["mug"], 3))
    assert report["frozen_share"] > 0
    editor.save(tmp_path / "work")
    loaded = Editor.load(tmp_path / "work")
    assert scores(loaded) == pytest.approx(scores(editor), abs=1e-5)
    assert_pipeline_agrees(loaded, tmp_path / "out")
    assert load_backbone(tmp_path / "out").probe(1).shape == (1, 3, size, size)
    if name in TIMM:
        exported = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
        assert exported.pretrained_cfg["label_names"] == [*BASE, "mug"]
        assert list(exported.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize("name", [*TIMM, *HF])
def test_the_prefix_cache_skips_the_stem(name):
    model, options = build(name)
    backbone = load_backbone(model, image_size=28 if name.startswith("eva") else 32, **options)
    pixels = backbone.probe(4)
    plan = Method("whitened", "full").learner(backbone, torch.device("cpu")).plan
    encoder = plan.reader(backbone, Cache(), exact=True)
    records, expected = encoder.prefix.record(pixels), backbone(pixels)
    next(module for module in backbone.modules() if isinstance(module, nn.Conv2d)).weight.fill_(torch.nan)
    torch.testing.assert_close(
        encoder.finish([record[[3, 1]] for record in records]), expected[[3, 1]], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    "name", ["deit_tiny_distilled_patch16_224", "mobilenetv3_small_050", "ViTForImageClassification"]
)
def test_a_model_keeps_its_own_logits(tmp_path, name):
    model, options = build(name)
    editor = Editor.create(model, image_size=32, **options)
    editor.add(photos(["mug"], 3))
    assert_pipeline_agrees(editor, tmp_path / "out")
    exported = load_backbone(tmp_path / "out")
    pixels = exported.probe()
    stock = model.eval()(pixels)
    torch.testing.assert_close(exported.logits(pixels)[:, :12], getattr(stock, "logits", stock), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "dress",
    [lambda m: m.train(), lambda m: m.bfloat16(), lambda m: m.to(memory_format=torch.channels_last), torch.compile],
    ids=["train", "bf16", "channels-last", "compiled"],
)
def test_a_live_model_is_copied_into_float32_eval_mode(tmp_path, dress):
    model = dress(tiny_timm())
    before = {key.removeprefix("_orig_mod."): value.clone() for key, value in model.state_dict().items()}
    editor = Editor.create(model, base=photos(BASE, 4), image_size=32)
    editor.add(photos(["mug"], 3))
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    assert editor.predict(PROBES)[0]["score"] == pytest.approx(editor.predict(PROBES[0])[0]["score"], abs=1e-5)
    editor.export(tmp_path / "out")
    exported = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
    assert exported.conv1[0].weight.dtype == torch.float32
    assert all(torch.equal(buffer, before[name].to(buffer)) for name, buffer in exported.named_buffers())


def test_a_headless_checkpoint_needs_base_classes():
    assert len(Editor.create(tiny_timm(num_classes=0), base=photos(BASE, 2), image_size=32).classes()) == 3
    for model in (tiny_timm(num_classes=0), build("Dinov2Model")[0]):
        with pytest.raises(WarpeditError, match="no trained classes"):
            Editor.create(model)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(3, 3)), "neither a timm nor"),
        (lambda: tiny_timm("test_vit", depth=2), "model_args"),
        (lambda: tiny_timm("test_vit", num_heads=4), "model_args"),
        (lambda: tiny_timm("test_convnext", in_chans=1), "Cannot use the model"),
        (lambda: rotate_model(tiny_timm(), "auto", [torch.randn(2, 3, 32, 32)]), "fold_model"),
        (lambda: transformers.DistilBertModel(transformers.DistilBertConfig(dim=12, n_layers=1)), "its tokenizer"),
        (lambda: "./modle", "No such folder"),
        (lambda: "resnet188", "Did you mean 'resnet18'"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_any_photo_is_read(loopback_only, make, message):
    with pytest.raises(WarpeditError, match=message):
        Editor.create(make(), base={"mug": [b"not an image"]})
