"""What makes a session on a transformer cheaper: fewer views, and attention in the quicker precision."""

import pytest
import torch
import torch.nn.functional as F

from tests.builders import BASE, new_editor, photos
from tests.encoders.test_architectures import build
from warpedit import Editor
from warpedit.editing import learners
from warpedit.tuning.kernels import fast_attention
from warpedit.tuning.samples import ItemSamples


def views_of_an_add(editor, monkeypatch):
    """The views that it prepares, and how many it stores."""
    seen, batch = set(), ItemSamples.batch
    monkeypatch.setattr(
        ItemSamples, "batch", lambda self, pairs: seen.update(v for _, v in pairs) or batch(self, pairs)
    )
    editor.add(photos(["mug"], 2))
    return seen, editor._version.classifier.examples.blocks[-1].vectors.shape[1]


def test_a_transformer_reads_three_views_and_a_resnet_six(monkeypatch):
    transformer, resnet = Editor.create(build("Dinov2Model")[0], base=photos(BASE, 2)), new_editor()
    assert views_of_an_add(transformer, monkeypatch) == ({0, 1, 2}, 3)
    assert views_of_an_add(resnet, monkeypatch) == ({0, 1, 2, 3, 4, 5}, 6)


def test_a_workspace_that_began_with_six_views_keeps_them(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(learners, "fewer_views", lambda _: None)
        Editor.create(build("Dinov2Model")[0], base=photos(BASE, 2), tune="none").save(tmp_path)
    assert views_of_an_add(Editor.load(tmp_path), monkeypatch)[1] == 6


@pytest.mark.parametrize("mask", [None, torch.ones(130, 130).tril().bool(), torch.eye(130).bfloat16()])
def test_long_attention_is_rounded_only_at_its_end(monkeypatch, mask):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    query, key, value = torch.randn(3, 2, 2, 130, 8).bfloat16()
    exact = mask.float() if mask is not None and mask.is_floating_point() else mask
    expected = F.scaled_dot_product_attention(query.float(), key.float(), value.float(), attn_mask=exact)
    with torch.autocast("cpu", torch.bfloat16), fast_attention(torch.device("cpu"), bf16=True):
        assert F.scaled_dot_product_attention(query, key, value, attn_mask=mask).equal(expected.bfloat16())
