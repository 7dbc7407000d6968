"""Later sessions: what a large one chooses, and that all stored vectors follow the weights."""

import copy
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch import nn
from torch.testing import assert_close

from tests.builders import BASE, PROBES, new_editor, photo, photos, scores, tiny_timm
from warpedit import Editor, WarpeditError
from warpedit.data.items import checked
from warpedit.data.sources import read_items
from warpedit.rotation.subspace import Subspace
from warpedit.rotation.views import as_layer
from warpedit.tuning import adapting
from warpedit.tuning.change import Change
from warpedit.tuning.drift import fit_drift, with_errors
from warpedit.tuning.features import Cache
from warpedit.tuning.kernels import fast_convolutions
from warpedit.tuning.replay import Replay
from warpedit.tuning.samples import ItemSamples
from warpedit.tuning.trial import Gain
from warpedit.tuning.weights import shallow_copy

OLD = [*BASE, "egg", "fig"]
NEW = ["mug", "nut", "oil", "pen"]
HELD_OUT = photos(OLD, 8, first=50)
NEGATIVES = [photo(f"other {index}") for index in range(6)]


@pytest.fixture(scope="module")
def calibrated():
    editor = Editor.create(tiny_timm(), base=photos(OLD, 8), image_size=32)
    editor.calibrate(HELD_OUT, negatives=NEGATIVES, reject_rate=0.1)
    return editor


def with_large_session(editor, pays, **options):
    editor = copy.copy(editor)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gain, "beyond", lambda *_: pays)
        report = editor.add(photos(NEW, 25), **options)
    return editor, report


@pytest.fixture(scope="module")
def trained(calibrated):
    return with_large_session(calibrated, pays=True)[0]


@pytest.mark.parametrize("collection", ["examples", "negatives"])
def test_a_large_session_moves_the_stored_vectors_with_the_weights(calibrated, trained, collection):
    labelled = {"examples": photos(OLD, 8), "negatives": {"": NEGATIVES}}[collection]
    inputs = [one for some in labelled.values() for one in some]
    before, after = (getattr(editor._version.classifier, collection) for editor in (calibrated, trained))
    stale = before.plain(before.places)
    fresh = trained.embed(inputs)[torch.cdist(torch.tensor(stale), torch.tensor(calibrated.embed(inputs))).argmin(1)]
    assert np.linalg.norm(after.plain(before.places) - fresh) < 0.8 * np.linalg.norm(stale - fresh)


@pytest.mark.parametrize("size", ["large", "five shots"])
def test_the_calibration_is_carried_over_to_the_new_vectors(calibrated, trained, size):
    editor = copy.copy(trained if size == "large" else calibrated)
    if size != "large":
        assert not editor.add(photos(NEW))["calibration_stale"]
    assert not np.allclose(editor.embed(PROBES), calibrated.embed(PROBES))
    assert editor._version.classifier.held_out.drifts
    carried, earlier = (one.log()[-1]["calibration"] for one in (editor, calibrated))
    assert not carried["stale"]
    assert carried["threshold"] != earlier["threshold"]
    answers = editor.predict([one for some in HELD_OUT.values() for one in some])
    assert np.mean([answer["label"] is None for answer in answers]) <= 0.2
    assert [answer["label"] for answer in editor.predict(NEGATIVES)] == [None] * len(NEGATIVES)


def test_it_says_what_it_chose_and_keeps_the_old_classes(trained):
    assert "; trained for " in trained.log()[-1]["summary"]
    assert trained.evaluate(photos(OLD + NEW, 4, first=70))["accuracy"] >= 0.9


def test_a_session_that_does_not_pay_changes_no_weight_and_no_vector(calibrated):
    editor, report = with_large_session(calibrated, pays=False)
    assert report["adaptation"] is None
    assert editor._version.backbone is calibrated._version.backbone
    assert not editor._version.classifier.examples.drifts


def test_training_that_costs_the_old_classes_is_dropped(calibrated, monkeypatch):
    def ruinous(plan, model, *_):
        return shallow_copy(model, {name: 50 * torch.randn_like(one) for name, one in plan.weights_in(model).items()})

    monkeypatch.setattr(adapting, "train_beside", ruinous)
    assert copy.copy(calibrated).add(photos(NEW, 25))["adaptation"] is None


def test_a_budget_too_short_to_train_in_changes_nothing(calibrated):
    assert with_large_session(calibrated, pays=True, time_budget=1e-9)[1]["adaptation"] is None
    with pytest.raises(WarpeditError, match="`time_budget`"):
        new_editor(tune="none").add(photos(NEW), time_budget=5)


def test_it_is_saved_corrected_and_rolled_back_like_any_other(calibrated, trained, tmp_path):
    trained.save(tmp_path)
    shutil.rmtree(tmp_path / "local")
    stayed = copy.copy(trained)
    loaded = Editor.load(tmp_path)
    assert scores(loaded) == scores(stayed)
    for editor in (stayed, loaded):
        editor.forget([photo("apple", 0)])
        editor.move([photo("mug", 0)], "bread")
    assert scores(loaded) == pytest.approx(scores(stayed), abs=1e-4)
    loaded.rollback(calibrated.log()[-1]["session"])
    assert scores(loaded) == scores(calibrated)


def test_the_export_is_the_stock_architecture(trained, tmp_path):
    trained.export(tmp_path / "out")
    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    shapes = [{key: one.shape for key, one in m.state_dict().items()} for m in (model, tiny_timm(num_classes=9))]
    assert shapes[0] == shapes[1]
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    best = model(torch.stack([prepare(image) for image in PROBES])).softmax(1).amax(1)
    assert best.tolist() == pytest.approx([one["score"] for one in trained.predict(PROBES)], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "head", "tune"), [("test_vit", "logistic", "warp"), ("test_resnet", "prototype", "full")]
)
def test_other_models_and_heads_train_too_and_a_session_may_top_a_class_up(name, head, tune):
    editor = Editor.create(tiny_timm(name), base=photos([*OLD, NEW[0]], 3, 40), head=head, tune=tune, image_size=32)
    after, report = with_large_session(editor, pays=True)
    assert report["adaptation"].startswith("trained")
    fresh = photos(OLD + NEW, 4, first=70)
    untrained = with_large_session(editor, pays=False, time_budget=1e-9)[0]
    assert after.evaluate(fresh)["accuracy"] >= untrained.evaluate(fresh)["accuracy"] - 0.1


def test_beside_a_models_own_classes_no_frozen_coordinate_and_no_own_row_moves():
    references = [photo(f"ordinary {index}") for index in range(40)]
    editor = Editor.create(tiny_timm(), reference=references, tune="warp", image_size=32)
    before = editor._version.snapshot
    editor, report = with_large_session(editor, pays=True)
    after = editor._version.snapshot
    assert "under the masks" in report["adaptation"]
    assert (after.classifier.readout.weight[:12] == before.classifier.readout.weight).all()
    plan = editor._version.origin.tuned.plan
    for old, new in zip(plan.layers_in(before.backbone), plan.layers_in(after.backbone), strict=True):
        space = before.spaces()[old.name]
        moved = old.view.matrix(new.weight - old.weight)
        assert space.coordinates(moved)[space.mask].norm() <= 1e-3 * moved.norm()


@pytest.mark.parametrize(
    ("options", "count", "said"),
    [({"empty": True}, 25, True), ({}, 25, True), ({"empty": True}, 5, False), ({"base": photos(BASE, 1)}, 25, False)],
)
def test_a_workspace_that_is_frozen_by_default_says_when_tuning_would_gain(caplog, options, count, said):
    Editor.create(tiny_timm(), image_size=32, tune="none" if "base" in options else None, **options).add(
        photos(NEW, count)
    )
    assert ("large enough to have gained" in caplog.text) == said


def test_made_up_inputs_come_near_the_vectors_that_they_stand_for(calibrated):
    version = calibrated._version
    examples = version.classifier.examples
    vectors = examples.plain(examples.places)
    items = checked(read_items(photos(NEW, 3), kind="image")).items
    samples = ItemSamples(items, [0] * len(items), version.backbone)
    reader = version.origin.tuned.plan.reader(version.backbone, Cache())
    replay = Replay.inverted(reader, samples, vectors, version.classifier.head)
    real = reader.features(samples, 1, "")[:, 0].mean(0).numpy()
    assert np.square(replay.features.numpy() - vectors).sum() < 0.5 * np.square(real - vectors).sum()


@pytest.mark.parametrize("count", [20, 400])
def test_the_drift_is_the_ridge_regression_of_the_moves(count):
    before, fresh = torch.randn(2, count, 30) + 2
    after = before + before[:, :3] @ torch.randn(3, 30) + 1
    alpha = 0.5 * float((before - before.mean(0)).square().sum()) / 30
    expected = fresh.numpy() + Ridge(alpha).fit(before, after - before).predict(fresh)
    assert fit_drift(before, after)(fresh.numpy()) == pytest.approx(expected, abs=1e-3)


def test_a_few_shots_move_what_resembles_them_and_not_what_was_protected():
    centres = 3 * torch.randn(2, 1, 30)
    shots, old = centres + torch.randn(2, 100, 30)
    drift = fit_drift(shots[:25], shots[:25] + 1, still=old[:50].numpy())
    moves = [(drift(vectors[50:].numpy()) - vectors[50:].numpy()).mean() for vectors in (shots, old)]
    assert moves == pytest.approx([0.9, 0], abs=0.1)


def test_held_out_inputs_get_errors_of_the_size_that_the_drift_makes():
    vectors = torch.randn(300, 40) + 5
    drift = fit_drift(vectors, 2 * vectors)
    errors = np.pad(np.random.default_rng(0).normal(0, 0.3, (30, 10)), ((0, 0), (0, 30)))
    added = with_errors(drift, errors, vectors.numpy())(vectors.numpy()) - drift(vectors.numpy())
    assert added[:, :10].std() == pytest.approx(0.3, rel=0.15)
    assert np.abs(added[:, 10:]).max() < 1e-4


def linear(shape):
    return nn.Sequential(nn.Linear(shape[1], shape[0])).requires_grad_(False)


@pytest.mark.parametrize("shape", [(300, 900), (900, 300)])
def test_a_change_in_its_small_form_is_close_and_moves_no_frozen_coordinate(shape):
    before = linear(shape)
    layer = as_layer("0", before[0])
    space = Subspace(layer.view, torch.linalg.qr(torch.randn(1, shape[1], 30)).Q, None, torch.device("cpu"))
    space.mask = torch.rand(space.mask.shape) < 0.3
    exact = space.free_part((torch.randn(shape[0], 300) / torch.arange(1, 301)) @ torch.randn(300, shape[1]))
    change = Change.between(before, shallow_copy(before, {"0": layer.weight + exact}), ["0"], {"0": space}, True)
    moved = change.applied_to(before, ["0"])[0].weight - layer.weight
    assert sum(tensor.nbytes for tensor in change.tensors.values()) < exact.nbytes / 7
    assert (moved - exact).norm() < 0.1 * exact.norm()
    assert space.coordinates(moved[None])[space.mask].abs().max() < 1e-5 * moved.abs().max()


def test_a_faded_matrix_survives_the_small_form_though_its_change_has_full_rank():
    before = linear((400, 400))
    after = shallow_copy(before, {"0": 0.1 * before[0].weight})
    assert_close(Change.between(before, after, [], {}, True).applied_to(before, [])[0].weight, after[0].weight)


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), ((1, 3), (2, 1), (0, 1)), (1, 2, 0)])
def test_a_convolution_as_a_product_gives_the_same_outputs_and_gradients(kernel, stride, padding, monkeypatch):
    layer = nn.Conv2d(5, 7, kernel, stride, padding).to(memory_format=torch.channels_last)
    inputs = torch.randn(2, 5, 3, 4, requires_grad=True)

    def results():
        outputs = layer(inputs)
        return outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *layer.parameters()])

    expected = results()
    products = []
    monkeypatch.setattr(F, "linear", lambda *given, linear=F.linear: products.append(1) or linear(*given))
    with fast_convolutions(torch.device("cpu"), bf16=False):
        assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert products


def test_holding_a_layers_logits_adds_a_penalty_only_for_moves_that_they_show():
    plain = Replay([], torch.randn(20, 3), torch.eye(3))
    held = plain.holding_logits(np.array([[1, 0, 7], [-1, 0, 7]], np.float32))
    shown, ignored, shared = (plain.features + move for move in torch.eye(3))
    assert held.penalty(shown) > 2 * plain.penalty(shown)
    assert_close(held.penalty(ignored), plain.penalty(ignored))
    assert_close(held.penalty(shared), plain.penalty(shared))
