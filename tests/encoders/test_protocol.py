"""What the core relies on, for a backbone of each library."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from timm.data import create_transform

from tests.builders import photo, tiny_timm
from tests.encoders.test_architectures import build
from tests.encoders.text_builders import tiny_sentence_model
from warpedit import WarpeditError
from warpedit.encoders.guards import check_size
from warpedit.encoders.loading import load_backbone, unpack


@pytest.fixture(scope="module", params=["deit_tiny_distilled_patch16_224", "ViTForImageClassification", "text"])
def backbone(request, tmp_path_factory):
    if request.param == "text":
        return load_backbone(tiny_sentence_model(tmp_path_factory.mktemp("text"), dense=True))
    model, options = build(request.param)
    return load_backbone(model, **options)


def test_threads_get_their_own_features(backbone):
    inputs = list(backbone.probe(8).split(1))
    expected = [backbone(one) for one in inputs]
    with ThreadPoolExecutor(8) as pool:
        loaded = pool.submit(unpack, backbone.library, *backbone.pack())
        assert all(map(torch.equal, pool.map(backbone, inputs * 10), expected * 10))
    assert torch.equal(loaded.result()(inputs[0]), expected[0])
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in backbone.modules())


def test_a_twin_runs_its_own_modules_on_shared_tensors(backbone):
    inputs = backbone.probe()
    expected = backbone(inputs)
    memo = {id(tensor): tensor for tensor in (*backbone.parameters(), *backbone.buffers())}
    first = next(weight for weight in backbone.parameters() if weight.ndim in (2, 4))
    assert torch.equal(copy.deepcopy(backbone, dict(memo))(inputs), expected)
    twin = copy.deepcopy(backbone, memo | {id(first): torch.nn.Parameter(torch.randn_like(first))})
    assert not torch.allclose(twin(inputs), expected)
    assert torch.equal(backbone(inputs), expected)
    assert torch.equal(pickle.loads(pickle.dumps(backbone))(inputs), expected)


def test_a_size_check_does_not_count_the_layers_of_another_thread():
    def build_beside_another():
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(lambda: [torch.nn.Linear(1, 1) for _ in range(1100)]).result()
        assert not other[-1].weight.is_meta
        return torch.nn.Linear(1, 1)

    check_size(build_beside_another, {})


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timm_pixels_are_those_of_timm(crop_mode):
    model = tiny_timm()
    model.pretrained_cfg = model.pretrained_cfg | {"crop_mode": crop_mode, "mean": (0.4, 0.5, 0.6)}
    backbone = load_backbone(model, image_size=32)
    image = photo("mug", size=(71, 50))
    assert torch.equal(backbone.prepare(image), create_transform(**backbone.preprocessing())(image))


def test_an_unknown_library_is_refused_by_name():
    with pytest.raises(WarpeditError, match="no model library 'keras'"):
        unpack("keras", {}, b"")
