"""The method's guarantees, against formulas written out independently."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call
from torch.testing import assert_close

from tests.rotation.cases import every_case, train
from warpedit import fold_model, protect, rotate_model, rotation_summary
from warpedit.rotation.basis import SecondMoment
from warpedit.rotation.capture import watching
from warpedit.rotation.coordinates import rotated_layers
from warpedit.rotation.importance import gradient_scores

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
BASES = pytest.mark.parametrize(
    "options", [{"rank": "full"}, {"rank": 4}, {"rank": 4, "output_basis": "gradient"}], ids=["full", "compact", "V"]
)


def coordinates(layer, space, weight):
    matrix = layer.view.matrix(weight) @ space.U
    return matrix if space.V is None else space.V.mT @ matrix


def plain_scores(plain, rotated, batches):
    """Σ |∂L/∂W̃| by autograd on an unrotated copy."""
    scores = {}
    for layer, change in rotated_layers(rotated):
        weight = plain.get_parameter(f"{layer.name}.{layer.attribute}")
        gradients = [torch.autograd.grad(F.cross_entropy(plain(x), y, reduction="sum"), weight)[0] for x, y in batches]
        scores[layer.name] = sum(coordinates(layer, change.space, g).abs() for g in gradients)
    return scores


@every_case
@BASES
def test_rotating_changes_no_output(case, options):
    model, inputs = case.model(), case.batches(1)[0][0]
    before = model(inputs)
    assert rotate_model(model, case.layers, case.batches(), **options) is model
    protect(model, case.batches(), 0.02)
    assert_close(model(inputs), before, rtol=0, atol=1e-12)
    assert all(name.endswith("delta") for name, weight in model.named_parameters() if weight.requires_grad)


@every_case
def test_the_basis_diagonalises_the_inputs_that_the_layer_multiplies(case):
    model, batches = case.model(), case.batches()
    rotate_model(model, case.layers, batches, rank="full")
    for layer, change in rotated_layers(model):
        rows = []

        def check(call, layer=layer, rows=rows):
            rows.append(call.inputs())
            bias = call.arguments.get("bias")
            expected = rows[-1] @ layer.view.matrix(layer.weight).mT
            expected = expected + (0 if bias is None else bias.view(layer.view.groups, 1, -1))
            assert_close(call.gradients(call.output), expected)

        with watching(model, [layer], check):
            for inputs, _ in batches:
                model(inputs)
        rotated = torch.cat(rows, dim=1) @ change.space.U
        energy = rotated.square().sum(1)
        assert_close(rotated.mT @ rotated, torch.diag_embed(energy), rtol=0, atol=1e-8)
        assert (energy.diff() <= 1e-8).all()


@every_case
@pytest.mark.parametrize("output_basis", ["identity", "gradient"])
def test_sgd_takes_the_papers_steps(case, output_basis):
    model, plain = case.model(), case.model()
    rotate_model(model, case.layers, case.batches(), rank="full", output_basis=output_basis)
    protect(model, case.batches(), 0.3)
    layers = rotated_layers(model)
    tilde = [coordinates(layer, change.space, layer.weight).detach().requires_grad_() for layer, change in layers]

    def paper(inputs):
        weights = {}
        for (layer, change), W in zip(layers, tilde, strict=True):
            space = change.space
            W = torch.where(space.mask, W.detach(), W)
            W = W if space.V is None else space.V @ W
            weights[f"{layer.name}.{layer.attribute}"] = layer.view.weight(W @ space.U.mT)
        return functional_call(plain, weights, inputs)

    steps, inputs = case.batches(1, 3), case.batches(2)[0][0]
    train(model, steps, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9))
    train(paper, steps, torch.optim.SGD(tilde, 0.05, momentum=0.9))
    assert_close(model(inputs), paper(inputs))
    assert not torch.allclose(model(inputs), plain(inputs))


@every_case
@BASES
def test_protected_coordinates_hold_and_masks_only_grow(case, options):
    model = rotate_model(case.model(), case.layers, case.batches(), **options)
    layers = rotated_layers(model)
    adam = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)
    sgd = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
    train(model, case.batches(9), adam)  # so that there is a change to hold, and momentum behind it
    masks = [change.space.mask.clone() for _, change in layers]
    for session, optimizer in enumerate((adam, sgd)):
        before = [coordinates(layer, change.space, layer.weight).detach() for layer, change in layers]
        protect(model, case.batches(session), 0.005 if case.layers != "0" else 0.05)
        train(model, case.batches(session + 5), optimizer)
        for (layer, change), was, mask in zip(layers, before, masks, strict=True):
            now, grown = coordinates(layer, change.space, layer.weight), change.space.mask
            assert grown[mask].all()
            assert_close(now[grown], was[grown], rtol=0, atol=1e-12)
            assert grown.all() or not torch.allclose(now[~grown], was[~grown])
            mask.copy_(grown)
    assert any(mask.any() for mask in masks)


@every_case
@pytest.mark.parametrize("parts", [1, 6])
def test_scores_ignore_the_masks(case, parts):
    model = rotate_model(case.model(), case.layers, case.batches(), rank=4, output_basis="gradient")
    protect(model, case.batches(), 0.02)
    batches, layers = case.batches(3), rotated_layers(model)
    probes = [(lambda x=x, y=y: F.cross_entropy(model(x), y, reduction="sum"), parts) for x, y in batches]
    found = gradient_scores(model, [one for one, _ in layers], {one.name: c.space for one, c in layers}, probes)
    split = [pair for x, y in batches for pair in zip(x.chunk(parts), y.chunk(parts), strict=True)]
    assert_close(found, plain_scores(case.model(), model, split), check_dtype=False, rtol=1e-4, atol=1e-6)


@every_case
def test_the_mask_is_the_top_fraction_across_all_layers(case):
    model = rotate_model(case.model(), case.layers, case.batches(), rank="full")
    summary = protect(model, case.batches(), 0.25)
    scores = torch.cat([s.flatten() for s in plain_scores(case.model(), model, case.batches()).values()])
    mask = torch.cat([change.space.mask.flatten() for _, change in rotated_layers(model)])
    assert sum(layer.frozen for layer in summary.layers) == mask.sum() == round(0.25 * len(mask))
    assert scores[mask].min() >= scores[~mask].max() - 1e-5


@every_case
@BASES
def test_folding_keeps_outputs_and_restores_the_model(case, options):
    model, stock = case.model(), case.model()
    rotate_model(model, case.layers, case.batches(), **options)
    protect(model, case.batches(), 0.02)
    train(model, case.batches(1), torch.optim.AdamW(model.parameters(), 0.01))
    inputs = case.batches(2)[0][0]
    tuned, untouched = model(inputs), stock(inputs)
    twin = fold_model(copy.deepcopy(model))
    assert_close(model(inputs), tuned)  # folding a copy leaves the original working
    assert rotation_summary(model).frozen_share > 0
    for folded in (twin, fold_model(model)):
        assert list(folded.state_dict()) == list(stock.state_dict())
        assert [type(module) for module in folded.modules()] == [type(module) for module in stock.modules()]
        assert all(weight.requires_grad for weight in folded.parameters())
        stock.load_state_dict(folded.state_dict())
        assert_close(stock(inputs), tuned)
    assert not torch.allclose(tuned, untouched)


def test_the_sketch_of_a_wide_layer_finds_its_leading_directions():
    rows = (torch.randn(1, 3000, 1200) / torch.arange(1, 1201) ** 0.7) @ torch.linalg.qr(torch.randn(1200, 1200)).Q
    moment = SecondMoment(1, 1200, 60, rows)
    for part in rows.split(500, dim=1):
        moment.update(part)
    U = moment.eigenvectors()
    assert moment.sum.shape == (1, 1200, 120)
    assert_close(U.mT @ U, torch.eye(60)[None], atol=1e-4, rtol=0)
    assert (rows @ U).square().sum() > 0.97 * torch.linalg.svdvals(rows)[0, :60].square().sum()
