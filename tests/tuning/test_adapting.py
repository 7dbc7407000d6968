"""What `init --base` tries on held-out photos: faded branches, turned views and training."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from tests.builders import BASE, new_editor, photo, photos, scores, tiny_timm
from warpedit import Editor, WarpeditError
from warpedit.encoders.loading import load_backbone
from warpedit.tuning import adapting
from warpedit.tuning.branches import branch_ends, fade
from warpedit.tuning.trial import Gain, Trial
from warpedit.tuning.turning import has_no_up
from warpedit.tuning.twins import twin

NAMES = [*BASE, "mug", "nut"]
LABELS = torch.arange(8).repeat(30)


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [("test_resnet", 4, "layer4.0.bn2"), ("test_vit", 12, "5.mlp.fc2"), ("test_convnext", 9, "blocks.1.mlp.fc2")],
)
def test_the_residual_branches_are_found_in_order(name, count, last):
    backbone = load_backbone(tiny_timm(name), image_size=32)
    ends = branch_ends(twin(backbone), backbone.probe(1))
    assert len(ends) == count
    assert ends[-1].endswith(last)


def test_fading_scales_each_branch_further_and_leaves_the_original_alone():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(4, 3)
    before = [layer(x) for layer in model]
    fade(faded := twin(model), ["0", "1"])
    for own, other, output, factor in zip(model, faded, before, (0.55, 0.1), strict=True):
        assert own(x).equal(output)
        torch.testing.assert_close(other(x), factor * output)


def test_a_trial_keeps_some_classes_and_some_photos_of_all_from_training():
    trial = Trial.of(LABELS)
    withheld = torch.tensor(trial.judged)[trial.withheld]
    assert not set(withheld.tolist()) & set(trial.trainable)
    assert (len(LABELS[trial.trainable].unique()), len(LABELS[withheld].unique())) == (6, 8)
    assert Trial.of(LABELS[:72]) is None


def clusters(noise, seed=0):
    means = torch.randn(8, 24, generator=torch.Generator().manual_seed(0))
    return means, noise * torch.randn(len(LABELS), 24, generator=torch.Generator().manual_seed(seed + 1))


def test_training_that_helps_only_the_trained_classes_at_the_others_cost_is_no_gain():
    trial, (means, noise) = Trial.of(LABELS), clusters(1.6)
    before, tight = ((means[trial.labels] + factor * noise)[:, None] for factor in (1, 0.5))
    selfish = torch.where(trial.strangers[:, None, None], noise[:, None], tight)
    assert trial.training_gain(before, tight).beyond(1.5)
    assert trial.training_gain(before, selfish).mean < 0


@pytest.mark.parametrize(("turning", "expected"), [("does nothing", True), ("shows", False), ("changes class", False)])
def test_photos_are_turned_only_if_that_neither_shows_nor_changes_their_class(turning, expected):
    trial, (means, noise), (_, other) = Trial.of(LABELS), clusters(0.5), clusters(0.5, seed=1)
    sideways = means[(trial.labels + (turning == "changes class")) % 8] + other + (turning == "shows")
    upright = means[trial.labels] + noise
    assert has_no_up(trial, trial.labels >= 0, upright[:, None], sideways[:, None]) == expected


def test_a_direction_that_each_class_has_for_itself_is_no_up():
    trial, (means, noise), (_, other) = Trial.of(LABELS), clusters(0.2), clusters(0.2, seed=1)
    sites = torch.eye(8)[trial.labels]
    upright, sideways = (torch.cat([means[trial.labels] + n, s * sites], 1) for n, s in ((noise, 1), (other, -1)))
    assert has_no_up(trial, trial.labels >= 0, upright[:, None], sideways[:, None])


def started(**options):
    return Editor.create(tiny_timm(), base=photos(NAMES, 20), image_size=32, **options)


@pytest.fixture(scope="module")
def adapted():
    """Every trial is made to pay."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gain, "beyond", lambda *_: True)
        patch.setattr(adapting, "has_no_up", lambda *_: True)
        patch.setattr(adapting, "_NEARLY_RIGHT", 1)
        patch.setattr(adapting, "_LEAST_STEPS", 30)
        return started()


def test_it_says_what_it_chose_and_that_is_stored(adapted, tmp_path):
    summary = adapted.log()[0]["summary"]
    assert all(words in summary for words in ("faded the last 1 of 4", "turns the photos", "trained the last 50%"))
    assert not np.allclose(adapted.embed(photo("mug")), started(base_epochs=0).embed(photo("mug")), atol=1e-2)
    adapted.save(tmp_path)
    stayed, loaded = copy.copy(adapted), Editor.load(tmp_path)
    for editor in (stayed, loaded):
        editor.add(photos(["oil"], 2))
    assert scores(loaded) == pytest.approx(scores(stayed), abs=1e-5)
    assert not loaded.forget([photo("oil", 0)])["exact"]


def test_a_rebuild_starts_from_the_adapted_weights(adapted):
    editor = copy.copy(adapted)
    editor.rebuild(None, photos(NAMES, 20))
    assert scores(editor) == pytest.approx(scores(adapted), abs=1e-3)


def test_a_turned_workspace_knows_a_new_class_on_its_side(adapted):
    def stripes(index):
        rows = (np.arange(32) // 4 % 2 * 200 + 5 * index).astype(np.uint8)
        return Image.fromarray(np.tile(rows, (32, 1))).convert("RGB")

    def score(editor):
        editor.add({"stripes": [*map(stripes, range(5))]})
        return scores(editor, [stripes(9).rotate(90)])[0, "stripes"]

    assert score(copy.copy(adapted)) > max(0.9, score(started(base_epochs=0)))


@pytest.mark.parametrize("options", [{"base_epochs": 0}, {"tune": "none"}, {"time_budget": 0}, {"time_budget": 1e-9}])
def test_these_options_leave_the_model_as_it_is(monkeypatch, options):
    monkeypatch.setattr(Gain, "beyond", lambda *_: True)
    stock = load_backbone(tiny_timm(), image_size=32)
    expected = stock(stock.collate([stock.prepare(photo("mug"))])).detach().numpy()
    assert started(**options).embed(photo("mug")) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("options", [{"time_budget": -1}, {"time_budget": 9, "base_epochs": 1}])
def test_a_budget_that_cannot_apply_is_refused(options):
    with pytest.raises(WarpeditError, match="--time-budget"):
        new_editor(**options)


def test_tiny_photos_are_never_tuned_in_bf16(monkeypatch):
    monkeypatch.setattr("warpedit.tuning.plan.has_native_bf16", lambda _: True)
    plans = (
        Editor.create(tiny_timm(), base=photos(BASE, 1), image_size=size)._version.origin.tuned.plan
        for size in (16, 32)
    )
    assert [plan.bf16 for plan in plans] == [False, True]
