import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.rotation.cases import train
from tests.tuning.test_trainer import loader, network
from warpedit import fold_model, protect, rotate_model


def test_the_speed_baseline_gives_the_weights_of_the_full_basis_path():
    paper = runpy.run_path(Path(__file__).parents[2] / "recipes/measure/cost/paper_layers.py")
    base, (shots,), names = loader(range(5), 14), loader([5, 6], 3), ["3", "6"]
    ours, theirs = rotate_model(network().eval(), names, base, rank="full"), network().eval()
    protect(ours, base, 0.1)
    train(ours, [shots] * 5, torch.optim.SGD(ours.parameters(), 0.05, momentum=0.9))

    def loss(inputs, labels):
        return F.cross_entropy(theirs(inputs), labels)

    layers = paper["rotate"](theirs, paper["second_moments"](theirs, names, [inputs for inputs, _ in base]))
    paper["grow_masks"](layers, paper["score"](layers, loss, base), 0.1)
    paper["tune"](layers, loss, *shots, 5, 0.05)
    fold_model(ours)
    for name, layer in layers.items():
        torch.testing.assert_close(layer.folded(), ours.get_submodule(name).weight, atol=1e-4, rtol=0)
        assert (layer.folded() - network().get_submodule(name).weight).abs().max() > 1e-2
