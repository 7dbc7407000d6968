"""A training step on few rows takes a shortcut. It must give what the weight gives."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from warpedit import fold_model, protect, rotate_model
from warpedit.rotation.coordinates import RotatedChange


@pytest.fixture(params=[(kind, basis) for kind in ("Linear", "Conv1D") for basis in ("identity", "gradient")], ids=str)
def model(request):
    """With held coordinates that are not zero, and a change that has drifted from them."""
    torch.manual_seed(0)
    kind, basis = request.param
    model = nn.Sequential(nn.Linear(48, 40) if kind == "Linear" else Conv1D(40, 48), nn.Tanh())
    old = [torch.randn(64, 48)]
    rotate_model(model, ["0"], old, rank=8, output_basis=basis)
    delta = next(one for one in model.parameters() if one.requires_grad)
    nn.init.normal_(delta, std=0.1)
    protect(model, old)
    nn.init.normal_(delta, std=0.1)
    return model.train()


def derivatives(model, x):
    """The output, its gradients, and those of a penalty on the input's gradient."""
    inputs = [x.requires_grad_(), *(one for one in model.parameters() if one.requires_grad)]
    output = model(x)
    first = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
    return output, *first, *torch.autograd.grad(sum(one.square().sum() for one in first), inputs)


def test_it_gives_the_weights_outputs_and_derivatives_without_making_the_weight(model, monkeypatch):
    x = torch.randn(2, 3, 48, dtype=torch.float64)
    expected = derivatives(copy.deepcopy(model.double()).eval(), x)
    monkeypatch.delattr(RotatedChange, "forward")
    assert_close(derivatives(model, x), expected)
    with pytest.raises(NotImplementedError):
        model(torch.randn(100, 48, dtype=torch.float64))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_functional_transforms_pass_through_it(model):
    x, trained = torch.randn(3, 48), {name: one for name, one in model.named_parameters() if one.requires_grad}

    def loss(weights, row):
        return torch.func.functional_call(model, weights, row).square().sum()

    def transformed():
        each = torch.func.vmap(torch.func.grad(loss), (None, 0))(trained, x)
        return each, torch.func.jvp(lambda weights: loss(weights, x), (trained,), (trained,))

    found = transformed()
    model.eval()
    assert_close(found, transformed(), atol=1e-4, rtol=1e-4)


def test_a_forward_that_a_wrapper_kept_works_after_folding(model):
    x, forward = torch.randn(2, 48), model[0].forward
    expected = forward(x)
    fold_model(model)
    assert_close(forward(x), expected)
