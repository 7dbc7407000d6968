"""What a first session tries on held-out photos: faded branches, turned views and training."""

import copy
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torch import nn

from tests.builders import BASE, PROBES, contents, new_editor, photo, photos, scores, tiny_timm
from warpedit import Editor, WarpeditError
from warpedit.encoders.loading import load_backbone
from warpedit.tuning import adapting
from warpedit.tuning.fading import branch_ends, fade
from warpedit.tuning.trial import Gain, Trial, classes_with_no_up, right_chances
from warpedit.tuning.weights import shallow_copy

NAMES = [*BASE, "mug", "nut"]
LABELS = torch.arange(8).repeat(30)


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [("test_resnet", 4, "layer4.0.bn2"), ("test_vit", 12, "5.mlp.fc2"), ("test_convnext", 9, "blocks.1.mlp.fc2")],
)
def test_the_residual_branches_are_found_in_order(name, count, last):
    backbone = load_backbone(tiny_timm(name), image_size=32)
    ends = branch_ends(shallow_copy(backbone), backbone.probe(1))
    assert len(ends) == count
    assert ends[-1].endswith(last)


def test_fading_scales_each_branch_further_and_leaves_the_original_alone():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(4, 3)
    before = [layer(x) for layer in model]
    fade(faded := shallow_copy(model), ["0", "1"])
    for own, other, output, factor in zip(model, faded, before, (0.55, 0.1), strict=True):
        assert own(x).equal(output)
        torch.testing.assert_close(other(x), factor * output)


def test_a_trial_keeps_some_classes_and_some_photos_of_all_from_training():
    trial = Trial.of(LABELS)
    held_out = torch.tensor(trial.validation)[trial.held_out]
    assert not set(held_out.tolist()) & set(trial.training)
    assert (len(LABELS[trial.training].unique()), len(LABELS[held_out].unique())) == (6, 8)


def clusters(noise, seed=0):
    means = torch.randn(8, 24, generator=torch.Generator().manual_seed(0))
    return means, noise * torch.randn(len(LABELS), 24, generator=torch.Generator().manual_seed(seed + 1))


def test_training_that_helps_only_the_trained_classes_at_the_others_cost_is_no_gain():
    trial, (means, noise) = Trial.of(LABELS), clusters(1.6)
    before, tight = ((means[trial.labels] + factor * noise)[:, None] for factor in (1, 0.5))
    selfish = torch.where(trial.unseen[:, None, None], noise[:, None], tight)
    assert trial.training_gain(before, tight).beyond(1.5)
    assert trial.training_gain(before, selfish).mean < 0


@pytest.mark.parametrize(("turning", "expected"), [("does nothing", True), ("shows", False), ("changes class", False)])
def test_photos_are_turned_only_if_that_neither_shows_nor_changes_their_class(turning, expected):
    trial, (means, noise), (_, other) = Trial.of(LABELS), clusters(0.5), clusters(0.5, seed=1)
    sideways = means[(trial.labels + (turning == "changes class")) % 8] + other + (turning == "shows")
    upright = means[trial.labels] + noise
    assert trial.has_no_up(trial.labels >= 0, upright[:, None], sideways[:, None]) == expected


def test_a_direction_that_each_class_has_for_itself_is_no_up():
    trial, (means, noise), (_, other) = Trial.of(LABELS), clusters(0.2), clusters(0.2, seed=1)
    sites = torch.eye(8)[trial.labels]
    upright, sideways = (torch.cat([means[trial.labels] + n, s * sites], 1) for n, s in ((noise, 1), (other, -1)))
    assert trial.has_no_up(trial.labels >= 0, upright[:, None], sideways[:, None])


def started(**options):
    return Editor.create(tiny_timm(), base=photos(NAMES, 20), image_size=32, **options)


@contextmanager
def every_trial_pays():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gain, "beyond", lambda *_: True)
        patch.setattr(Trial, "has_no_up", lambda *_: True)
        patch.setattr(adapting, "_NEARLY_RIGHT", 1)
        patch.setattr(adapting, "_LEAST_TRAINING", 30)
        yield


@pytest.fixture(scope="module")
def adapted():
    with every_trial_pays():
        return started()


@pytest.fixture(scope="module")
def from_empty():
    editor = Editor.create(tiny_timm(), empty=True, tune="warp", image_size=32)
    with every_trial_pays():
        editor.add(photos(NAMES, 20))
    return editor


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


def test_an_empty_workspaces_first_session_adapts_as_a_base_set_does(adapted, from_empty):
    assert from_empty.log()[1]["summary"].partition("; ")[2] == adapted.log()[0]["summary"].partition("; ")[2]
    assert from_empty.log()[1]["frozen_share"] == adapted.log()[0]["frozen_share"] > 0
    stock = started(base_epochs=0).embed(PROBES)
    ours, theirs = (editor.embed(PROBES) for editor in (from_empty, adapted))
    assert np.linalg.norm(ours - theirs) < 0.2 * np.linalg.norm(theirs - stock)


def test_that_session_is_stored_as_a_change_and_can_be_undone(from_empty, tmp_path):
    editor = copy.copy(from_empty)
    editor.save(tmp_path)
    assert len([name for name in contents(tmp_path) if "start-" in name]) == 1
    assert scores(Editor.load(tmp_path)) == scores(editor)
    shutil.rmtree(tmp_path / "local")
    loaded = Editor.load(tmp_path)
    assert scores(loaded) == scores(editor)
    for one in (editor, loaded):
        one.add(photos(["oil", "pen"], 2))
    assert scores(loaded) == pytest.approx(scores(editor), abs=1e-5)
    loaded.rollback(0)
    assert loaded.embed(PROBES) == pytest.approx(started(base_epochs=0).embed(PROBES), abs=1e-5)
    loaded.add(photos(["oil", "pen"], 2))
    assert [one["name"] for one in loaded.classes()] == ["oil", "pen"]


def test_a_rebuild_of_an_empty_start_adapts_again(from_empty, tmp_path):
    editor = copy.copy(from_empty)
    with every_trial_pays():
        editor.rebuild(None, photos(NAMES, 20))
    editor.save(tmp_path)
    loaded = Editor.load(tmp_path)
    assert scores(loaded) == scores(editor)
    assert not np.allclose(loaded.embed(PROBES), started(base_epochs=0).embed(PROBES), atol=1e-2)
    assert loaded._version.origin.setup.tuning.turned
    assert loaded.add(photos(["oil", "pen"], 2))["frozen_share"] > from_empty.log()[1]["frozen_share"]


def arrow(degrees, index):
    """It points to the right, before it is turned."""
    random = np.random.default_rng([degrees, index])
    picture = Image.new("RGB", (32, 32), tuple(random.integers(215, 235, 3)))
    outline = np.array([(3, 13), (14, 13), (14, 3), (29, 16), (14, 29), (14, 19), (3, 19)]) + random.uniform(-1, 1, 2)
    ImageDraw.Draw(picture).polygon(outline.ravel().tolist(), fill=tuple(random.integers(0, 30, 3)))
    return picture.rotate(degrees)


@pytest.mark.parametrize("sessions", [[["left", "right", "up", "down"]], [["left"], ["right"], ["up", "down"]]])
def test_arrows_are_told_apart_after_turned_views_were_chosen(adapted, sessions):
    degrees = {"right": 0, "up": 90, "left": 180, "down": 270}
    editor = copy.copy(adapted)
    for names in sessions:
        editor.add({name: [arrow(degrees[name], index) for index in range(5)] for name in names})
    fresh = {name: [arrow(turn, index) for index in range(5, 15)] for name, turn in degrees.items()}
    assert editor.evaluate(fresh)["accuracy"] >= 0.85  # a network with random weights makes a few mistakes anyway


def test_only_the_classes_whose_photos_point_all_ways_are_turned():
    upright, sideways = torch.randn(2, 11, 64)
    sideways[5:10] += 3
    assert classes_with_no_up(torch.arange(11) // 5, upright, sideways) == {0}


@pytest.mark.parametrize("options", [{"base_epochs": 0}, {"tune": "none"}, {"time_budget": 0}, {"time_budget": 1e-9}])
def test_these_options_leave_the_model_as_it_is(monkeypatch, options):
    monkeypatch.setattr(Gain, "beyond", lambda *_: True)
    stock = load_backbone(tiny_timm(), image_size=32)
    expected = stock(stock.collate([stock.prepare(photo("mug"))])).detach().numpy()
    assert started(**options).embed(photo("mug")) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("options", [{"time_budget": -1}, {"time_budget": 9, "base_epochs": 1}])
def test_a_budget_that_cannot_apply_is_refused(options):
    with pytest.raises(WarpeditError, match="`time_budget`"):
        new_editor(**options)


def test_tiny_photos_are_never_tuned_in_bf16(monkeypatch):
    monkeypatch.setattr("warpedit.tuning.plan.has_native_bf16", lambda _: True)
    plans = (
        Editor.create(tiny_timm(), base=photos(BASE, 1), image_size=size)._version.origin.tuned.plan
        for size in (16, 32)
    )
    assert [plan.bf16 for plan in plans] == [False, True]


def test_mere_confidence_is_no_gain_and_a_better_order_is():
    random = np.random.default_rng(0)
    truth = np.eye(5)[random.integers(5, size=200)]
    noise = random.normal(size=truth.shape)
    chances = right_chances(truth + noise, truth)
    torch.testing.assert_close(right_chances(10 * (truth + noise), truth), chances, atol=1e-3, rtol=0)
    assert Gain.of(right_chances(2 * truth + noise, truth) - chances).beyond(3)
