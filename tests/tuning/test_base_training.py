import pytest
import torch
import torch.nn.functional as F
from torch import nn

from warpedit import WarpeditError
from warpedit.records import BaseTraining, parse
from warpedit.tuning.base import BaseLoss, find_other_view, train_base
from warpedit.tuning.processes import Processes

LABELS = torch.arange(48) % 3
IMAGES = torch.randn(51, 3, 4, 4, generator=torch.Generator().manual_seed(0))
IMAGES = IMAGES[48:][LABELS] + 0.5 * IMAGES[:48]


def draw(indices, epoch):
    return (IMAGES + 0.1 * torch.randn(IMAGES.shape, generator=torch.Generator().manual_seed(epoch)))[indices]


def trained(draw=draw, checkpoint=None, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 4), nn.BatchNorm2d(16), nn.Flatten())
    settings = BaseTraining(**{"epochs": 6, "batch_size": 16, "lr": 0.05, "cosine_scale": 16} | settings)
    weights = list(model.parameters())
    train_base(model, draw, LABELS, settings, Processes(device="cpu"), weights=weights, checkpoint=checkpoint)
    return F.normalize(model.eval()(IMAGES).detach(), dim=1)


def cosines(features):
    """The mean cosine within classes, and between them."""
    same, products = LABELS[:, None] == LABELS, features @ features.T
    return products[same].mean(), products[~same].mean()


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_training_draws_each_class_together(optimizer):
    assert cosines(trained(optimizer=optimizer))[0] > cosines(trained(epochs=0))[0] + 0.02


def test_closeness_keeps_classes_near_one_another():
    assert cosines(trained(closeness=3))[1] > cosines(trained())[1] + 0.2


def test_contrast_sees_two_different_views_of_each_photo():
    calls = []
    trained(lambda indices, epoch: calls.append((indices.tolist(), epoch)) or draw(indices, epoch), contrast=0.1)
    firsts, seconds = calls[1::2], calls[2::2]  # after one call that finds the width
    assert [indices for indices, _ in firsts] == [indices for indices, _ in seconds]
    assert len({epoch for _, epoch in firsts + seconds}) == 12


def test_contrast_rewards_matching_views():
    photos, labels = torch.eye(4), torch.zeros(8, dtype=torch.long)
    loss = BaseLoss(nn.Identity(), photos[:1], BaseTraining(epochs=1, cosine_scale=16, contrast=0.5))
    assert loss(photos.repeat(2, 1), labels).item() == pytest.approx(0, abs=1e-4)
    assert loss(torch.cat([photos, photos.flip(0)]), labels).item() == pytest.approx(0.5 * 16, abs=1e-3)
    assert find_other_view(torch.zeros(8, 8)).exp().item() == pytest.approx(7)  # a photo never picks itself


def test_muon_resumes_to_the_same_weights(tmp_path):
    def stopping(indices, epoch):
        if epoch == 6:
            raise KeyboardInterrupt
        return draw(indices, epoch)

    settings = {"optimizer": "muon", "contrast": 0.1, "closeness": 1, "schedule": "cosine"}
    with pytest.raises(KeyboardInterrupt):
        trained(stopping, tmp_path / "base.pt", **settings)
    assert torch.equal(trained(draw, tmp_path / "base.pt", **settings), trained(**settings))


def test_the_extra_terms_need_a_cosine_head():
    with pytest.raises(WarpeditError, match="cosine_scale"):
        parse(BaseTraining, {"epochs": 1, "closeness": 1}, "[base]")
