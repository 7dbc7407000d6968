"""SigLIP and CLIP are read through their pool, and exported through timm."""

import pytest
import torch
import transformers

from tests.builders import photo
from tests.encoders.stock import assert_exports
from tests.encoders.test_architectures import HF_TRANSFORMER
from tests.encoders.test_checkpoints import assert_same_logits
from warpedit.encoders.loading import load_backbone, unpack

SIZES = HF_TRANSFORMER | {"intermediate_size": 38, "num_hidden_layers": 2}
TEXT = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
PROCESSORS = {
    "Siglip": lambda: transformers.SiglipImageProcessor(size={"height": 32, "width": 32}),
    "CLIP": lambda: transformers.CLIPImageProcessor(size={"shortest_edge": 36}, crop_size=32),
}


def build(family, kind="Model", **text):
    architecture = getattr(transformers, family + kind)
    settings = SIZES if "Vision" in kind else {"vision_config": SIZES, "text_config": TEXT | text}
    model = architecture(architecture.config_class(**settings)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # no two biases or norms alike
    return model


@pytest.mark.parametrize("family", PROCESSORS)
@pytest.mark.parametrize(("kind", "size"), [("Model", None), ("VisionModel", 48)])
def test_the_features_are_the_pooled_output(tmp_path, family, kind, size):
    model, processor = build(family, kind), PROCESSORS[family]()
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    backbone = load_backbone(tmp_path / "model", image_size=size)
    pixels, tower = backbone.probe(), getattr(model, "vision_model", model)
    expected = tower(pixels, interpolate_pos_encoding=bool(size)).pooler_output
    torch.testing.assert_close(backbone(pixels), expected, atol=1e-4, rtol=1e-4)
    assert_exports(backbone, tmp_path / "out")
    if not size:
        torch.testing.assert_close(load_backbone(model, processor=processor)(pixels), expected, atol=1e-4, rtol=1e-4)
        image = photo("mug", size=(72, 48))  # the libraries split an odd margin differently
        stock = processor(images=image, return_tensors="pt")["pixel_values"][0]
        torch.testing.assert_close(backbone.prepare(image), stock, atol=0.04, rtol=0)


def test_a_trained_head_and_a_stored_description_keep_the_mean_patch_token():
    model = build("Siglip", "ForImageClassification")
    backbone = load_backbone(model, processor=PROCESSORS["Siglip"]())
    assert_same_logits(backbone, model)
    description, weights = backbone.pack()
    format_1 = {"config": description["config"], "processor": description["processor"], "headless": True}
    pixels = backbone.probe()
    expected = model.vision_model(pixels).last_hidden_state.mean(1)
    torch.testing.assert_close(unpack("transformers", format_1, weights)(pixels), expected, atol=1e-4, rtol=1e-4)
