import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.rotation.cases import train
from warpedit import SessionTrainer, WarpeditError, protect, rotate_model
from warpedit.records import PAPER_TUNING, Tuning
from warpedit.tuning.few_shot import PolyakSGD
from warpedit.tuning.prefix import Prefix, find_split
from warpedit.tuning.spool import Spool

MEANS = torch.randn(9, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
    return nn.Sequential(*stem, nn.Conv2d(8, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 24))


def loader(classes, count, seed=0):
    labels = torch.tensor(list(classes)).repeat_interleave(count)
    noise = torch.randn(len(labels), 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    return list(zip((MEANS[labels] + 0.5 * noise).split(7), labels.split(7), strict=True))


def trained(model=None, **options):
    trainer = SessionTrainer(model or network(), **{"layers": ["3", "6"]} | options)
    trainer.fit_base(iter(loader(range(5), 12)))
    return trainer


def spaces_of(trainer):
    return trainer._run.snapshot.spaces()


@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}, {"output_basis": "gradient"}, {"rank": "full"}])
def test_sessions_move_only_free_coordinates_of_the_chosen_layers(settings):
    trainer = trained(network().train(), fraction=0.1, **settings)
    for classes in ([5, 6], [7, 8]):
        before = copy.deepcopy(trainer._model.state_dict())
        masks = {name: space.mask.clone() for name, space in spaces_of(trainer).items()}
        losses = trainer.fit_session(loader(classes, 5))
        assert losses[-1] < losses[0]
        after = trainer._model.state_dict()
        assert {key for key in before if not torch.equal(before[key], after[key])} == {"3.weight", "6.weight"}
        for name, space in spaces_of(trainer).items():
            moved = space.coordinates(space.view.matrix(after[f"{name}.weight"] - before[f"{name}.weight"]))
            assert moved[masks[name]].abs().max() < 1e-3 * moved.abs().max()
            assert space.mask[masks[name]].all()
            assert after[f"{name}.weight"].dtype == torch.float32
    assert trainer._model.training
    record = trainer.evaluate(loader(range(9), 10, seed=1))
    assert (record["count"], len(record["per_class"])) == (90, 9)
    assert min(record["base_accuracy"], record["novel_accuracy"]) > 0.8


def test_the_fast_path_takes_the_steps_of_the_public_transform():
    paper = PAPER_TUNING.model_dump(exclude={"layers"}) | {"steps": 4, "precision": "float32"}
    trainer, (base, shots) = trained(head="prototype", **paper), (loader(range(5), 12), loader([5, 6], 3))
    whole = [tuple(map(torch.cat, zip(*base, strict=True)))]
    model, head = rotate_model(network().eval(), ["3", "6"], whole, rank="full"), trainer._run.snapshot.classifier.head

    def cosines(features):
        return 16 * F.normalize(features) @ F.normalize(torch.tensor(head.sums)).float().T

    protect(model, whole, 0.1, loss_fn=lambda features, labels: F.cross_entropy(cosines(features), labels))
    trainer.fit_session(shots)
    head = trainer._run.snapshot.classifier.head
    train(lambda inputs: cosines(model(inputs)), shots * 4, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
    assert_close(trainer._model[3].weight, model[3].weight.clone(), atol=1e-5, rtol=0)
    assert (model[3].weight - network()[3].weight).abs().max() > 1e-3


@pytest.mark.parametrize(("ways", "shots", "share"), [(5, 5, 1), (10, 1, 1), (1, 5, 0.2), (5, 20, 0.25)])
def test_few_classes_or_many_shots_take_shorter_steps(ways, shots, share):
    weight, gradient = torch.tensor([100.0, 0]), torch.tensor([0, 2.0])
    PolyakSGD([weight], Tuning(), torch.arange(ways).repeat(shots)).step(0.1, [gradient])
    assert -float(weight @ gradient) == pytest.approx(0.75 * share * 0.1)  # the fall in the loss, to first order


def test_the_prefix_runs_once_for_each_shot():
    model, seen = network(), []
    forward = model[0]._conv_forward
    trainer = trained(model)
    model[0]._conv_forward = lambda x, *rest: seen.append(len(x)) or forward(x, *rest)
    trainer.fit_session(loader([5], 5))
    assert seen == [5]


def test_a_prefix_that_cannot_be_replayed_falls_back_to_the_whole_model():
    class Sneaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.early, self.middle, self.late = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            hidden = self.early(x)
            return self.late(self.middle(hidden)) + hidden.detach()

    model, inputs = Sneaky(), torch.randn(5, 4)
    prefix = Prefix(model, find_split(model, [model.late.weight], inputs))
    assert_close(prefix.finish(prefix.record(inputs)), model(inputs))


@pytest.mark.parametrize("shape", ["column", "filter", "channel"])
@pytest.mark.parametrize("score", ["gradient", "weight", "snip"])
def test_structured_masks_freeze_whole_structures(shape, score):
    trainer = trained(layers=["3"], basis="standard", score=score, mask_shape=shape, fraction=0.25)
    mask = spaces_of(trainer)["3"].mask.view(12, 8, 9)
    dims = {"column": (0,), "filter": (1, 2), "channel": (0, 2)}[shape]
    assert torch.equal(mask.all(dims), mask.any(dims))
    assert mask.float().mean() == 0.25


def test_mistakes():
    with pytest.raises(WarpeditError, match="fit_base"):
        SessionTrainer(network()).fit_session(loader([0], 2))
    with pytest.raises(WarpeditError, match="numbered from 5"):
        trained().fit_session(loader([7], 2))
    with pytest.raises(WarpeditError, match="stpes"):
        SessionTrainer(network(), stpes=3)
    with pytest.raises(WarpeditError, match="frozen backbone"):
        SessionTrainer(network(), head="gkeal", tune="warp")


def test_a_spool_reads_back_what_it_moved_to_disk():
    spool, batch = Spool(in_memory=100), [torch.randn(9, 2, 5).mT, torch.randn(9, 3).bfloat16()]
    assert [spool.append([part[rows] for part in batch]) for rows in (slice(4), slice(4, 9))] == [range(4), range(4, 9)]
    assert_close(spool.read([8, 0, 5]), [part[[8, 0, 5]] for part in batch])


@pytest.mark.parametrize(("chosen", "share"), [({}, 0.3), ({"fraction": 0.02}, 0.02), ({"rank": "full"}, 0.02)])
def test_a_small_model_freezes_more_unless_told_otherwise(chosen, share):
    spaces = spaces_of(trained(**chosen)).values()
    frozen = sum(int(space.mask.sum()) for space in spaces) / sum(space.view.size for space in spaces)
    assert frozen == pytest.approx(share, abs=0.001)


def test_the_frozen_count_has_a_floor_that_large_models_never_meet():
    middling = Tuning().sized_for(400_000)
    assert middling.fraction * 400_000 == pytest.approx(2**15)
    assert middling.rank > middling.fraction
    assert Tuning().sized_for(2_000_000) == Tuning()


def test_one_layer_by_name_a_half_precision_model_and_batches_with_a_task():
    model, exact = network().bfloat16(), network().bfloat16().float()
    trainers = [SessionTrainer(one, layers="3") for one in (model, exact)]
    for trainer in trainers:
        trainer.fit_base((x.bfloat16(), y.int(), "task") for x, y in loader(range(5), 12))
        for classes in ([5, 6], [7, 8]):
            trainer.fit_session((x.bfloat16(), y.int(), "task") for x, y in loader(classes, 5))
    assert {one.dtype for one in model.parameters()} == {torch.bfloat16}
    assert all(one.requires_grad for one in model.parameters())
    assert model[3].weight.equal(exact[3].weight.bfloat16())  # rounded once, not at every session
    assert_close(*(trainer.logits(MEANS) for trainer in trainers))


@pytest.mark.parametrize("options", [{}, {"head": "gkeal"}, {"head": "prototype", "tune": "full"}])
def test_a_saved_trainer_goes_on_as_an_unbroken_one_does(tmp_path, options):
    steady = trained(**options)
    steady.fit_session(loader([5, 6], 5))
    steady.save(tmp_path / "run")
    loaded = SessionTrainer.load(network(), tmp_path / "run")
    assert loaded.logits(MEANS).equal(steady.logits(MEANS))
    for trainer in (steady, loaded):
        trainer.fit_session(loader([7, 8], 5))
    assert_close(loaded.logits(MEANS), steady.logits(MEANS), atol=1e-4, rtol=1e-4)
    other = network()
    other[0].bias.data += 1
    with pytest.raises(WarpeditError, match="another model"):
        SessionTrainer.load(other, tmp_path / "run")


def test_the_classifier_is_a_module_of_its_own():
    trainer = trained()
    module, before = trainer.classifier(), trainer.logits(MEANS)
    trainer.fit_session(loader([5, 6], 5))
    assert_close(module(MEANS), before)
    assert_close(trainer.classifier()(MEANS), trainer.logits(MEANS))


def test_a_model_that_cannot_be_copied_can_be_trained():
    model = network()
    model.lock, model[0].last = threading.Lock(), model[0].weight * 2
    assert trained(model).fit_session(loader([5, 6], 5))
