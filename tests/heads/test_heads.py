import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch.testing import assert_close
from warpedit.classifier.metrics import calibration_error, fit_temperature
from warpedit.heads import AppendedHead, GkealHead, LogisticHead, PrototypeHead, WhitenedHead
from warpedit.heads.scatter import Precision, with_rows
from warpedit.heads.statistics import fit_scale, folds

WIDTH = 16
MEANS = torch.randn(300, WIDTH, generator=torch.Generator().manual_seed(0))


def sample(classes, count, views=6, noise=0.4):
    labels = torch.tensor(list(classes)).repeat_interleave(count)
    photos = MEANS[labels] + noise * torch.randn(len(labels), WIDTH)
    return photos[:, None] + 0.1 * torch.randn(len(labels), views, WIDTH), labels


def started(kind):
    features, labels = sample(range(8), 12)
    if kind is AppendedHead:
        return AppendedHead.on(MEANS[:8], -MEANS[:8].square().sum(1) / 2, features[:, 0])
    return kind.fit(features, labels)


every_head = pytest.mark.parametrize("kind", [PrototypeHead, WhitenedHead, LogisticHead, GkealHead, AppendedHead])


@every_head
def test_sessions_and_order_do_not_matter(kind):
    head, (features, labels) = started(kind), sample(range(8, 11), 8)
    at_once, stepwise = head.updated(features, labels), head
    for part in (torch.arange(0, 24, 8), torch.arange(24)[torch.arange(24) % 8 > 0].flip(0)):
        stepwise = stepwise.updated(features[part], labels[part])
    test, truth = sample(range(11), 20)
    assert_close(stepwise.logits(test[:, 0]), at_once.logits(test[:, 0]), atol=1e-4, rtol=1e-4)
    assert (at_once.logits(test[:, 0]).argmax(1) == truth).float().mean() > 0.85


def of(kind, features, labels):
    return kind.of(features, labels, None, labels >= 0)


@every_head
@pytest.mark.parametrize("count", [1, 5])
def test_one_photo_or_five_identical_ones_give_a_finite_class_that_wins(kind, count):
    shots, (features, labels) = (MEANS[8].repeat(count, 6, 1), torch.full((count,), 8)), sample(range(8), 12)
    if kind is AppendedHead:
        head = started(kind).updated(*shots)
    else:
        head = of(kind, torch.cat([features, shots[0]]), torch.cat([labels, shots[1]]))
    logits = head.logits(MEANS[:9])
    assert logits.isfinite().all()
    assert logits.argmax(1).tolist() == list(range(9))


@pytest.mark.parametrize("kind", [PrototypeHead, WhitenedHead, LogisticHead, GkealHead])
@pytest.mark.parametrize("views", [1, 6])
def test_one_photo_a_class_gives_modest_scores(kind, views):
    features, labels = sample(range(10), 1, views)
    for head in (of(kind, features, labels), kind.fit(features, labels)):
        assert head.logits(sample(range(10), 5)[0][:, 0]).softmax(1).amax(1).median() < 0.8
        assert head.logits(MEANS[10:60]).softmax(1).amax(1).median() < 0.5
        assert head.logits(features[:, 0]).argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize("rows", [3, 40])
def test_a_scatter_inverts_alike_as_rows_and_as_a_matrix(rows):
    factor = torch.randn(rows, WIDTH).double()
    scatter = with_rows(with_rows(factor[:0], factor[:2]), factor[2:])
    assert len(scatter) == min(rows, WIDTH)
    inverse = torch.linalg.inv(0.7 * factor.T @ factor + 0.2 * torch.eye(WIDTH).double())
    precision = Precision.of(scatter, 0.7, 0.2)
    assert_close(precision(torch.eye(WIDTH).double()), inverse)
    assert precision.freedom() == pytest.approx(float((0.7 * factor.T @ factor @ inverse).trace()))


@pytest.mark.parametrize("kind", [PrototypeHead, WhitenedHead, LogisticHead, GkealHead])
def test_merging_rows_equals_one_label_from_the_start(kind):
    head, (features, labels), probes = started(kind), sample([8, 9, 10], 4), MEANS[:12]
    rows = torch.tensor([*range(8), 9, 8, 9])
    assert_close(
        head.updated(features, labels).regrouped(rows, 10).logits(probes),
        head.updated(features, rows[labels]).logits(probes),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("kind", [PrototypeHead, WhitenedHead, LogisticHead])
def test_a_base_of_one_photo_can_grow(kind):
    head = kind.fit(MEANS[:1, None], torch.tensor([0]))
    assert head.logits(MEANS[:3]).isfinite().all()
    assert head.updated(MEANS[1:3, None], torch.tensor([1, 2])).logits(MEANS[1:3]).argmax(1).tolist() == [1, 2]


@pytest.mark.parametrize("kernels", [64, 0])
def test_the_gkeal_recursion_equals_the_joint_ridge_fit_over_200_sessions(kernels):
    sessions = [sample(range(5), 30, views=1), *(sample([row], 2, views=3) for row in range(5, 205))]
    head = GkealHead.fit(*sessions[0], kernels=kernels, beta=1.5, gamma=0.3, copies=20, xi=0.5)
    for session in sessions[1:]:
        head = head.updated(*session)

    def embedded(features):
        unit = F.normalize(features.flatten(0, 1).double(), dim=1)
        return torch.exp(-1.5 * (unit[:, None] - head.centres).square().sum(2)) if kernels else unit

    X = torch.cat([embedded(sessions[0][0]), *(0.5 * embedded(features) for features, _ in sessions[1:])])
    Y = F.one_hot(torch.cat([labels.repeat_interleave(features.shape[1]) for features, labels in sessions]))
    weights = np.r_[np.ones(150), np.full(len(X) - 150, 20 / 3)]
    joint = Ridge(alpha=0.3, fit_intercept=False).fit(X.numpy(), Y.numpy(), sample_weight=weights)
    assert_close(head.W, torch.from_numpy(joint.coef_), atol=1e-8, rtol=0)


def test_gkeal_needs_its_augmentation_for_few_shots():
    base, shots, test = sample(range(8), 200, 1, 1.0), sample([8, 9], 3, noise=1.0), sample([8, 9], 100, noise=1.0)

    def novel_accuracy(**options):
        head = GkealHead.fit(*base, kernels=128, **options).updated(*shots)
        return (head.logits(test[0][:, 0]).argmax(1) == test[1]).float().mean()

    assert novel_accuracy() > novel_accuracy(copies=0) + 0.3


def test_whitening_beats_prototypes_when_one_direction_is_noisy():
    def noisy(count):
        features, labels = sample(range(8), count, views=1)
        return features + 6 * torch.randn(len(labels), 1, 1) * MEANS[100], labels

    train, (test, truth) = noisy(20), noisy(50)
    plain, white = (
        (kind.fit(*train).logits(test[:, 0]).argmax(1) == truth).sum() for kind in (PrototypeHead, WhitenedHead)
    )
    assert white > 1.5 * plain


@pytest.mark.parametrize("references", [False, True])
def test_scaling_the_stock_head_changes_no_winner(references):
    head, shots, test = started(AppendedHead), sample([8, 9, 10], 5), sample(range(14), 20, noise=1.0)[0][:, 0]
    heads = [
        AppendedHead.on(k * head.own.weight, k * head.own.bias, head.references if references else None)
        for k in (1, 10)
    ]
    small, large = (one.updated(*shots).logits(test).argmax(1) for one in heads)
    assert torch.equal(small, large)
    assert 0.1 < (small >= 8).float().mean() < 0.6


def test_references_that_show_the_new_class_do_not_silence_it():
    head = AppendedHead.on(MEANS[:8], -MEANS[:8].square().sum(1) / 2, sample(range(9), 50)[0][:, 0])
    answers = head.updated(*sample([8], 5)).logits(sample([8], 100)[0][:, 0]).argmax(1)
    assert (answers == 8).float().mean() > 0.3


@pytest.mark.parametrize(("kind", "tolerance"), [(PrototypeHead, 1e-5), (GkealHead, 1e-5), (WhitenedHead, 0.01)])
def test_left_out_logits_are_those_of_a_head_without_that_example(kind, tolerance):
    """The whitened head's closed form keeps the count of examples and the level of shrinkage as they are."""
    head, (features, labels) = started(kind), sample([8, 9], 4, noise=0.6)
    others = [torch.arange(8) != index for index in range(8)]
    expected = torch.cat([head.updated(features[rest], labels[rest]).logits(features[~rest, 0]) for rest in others])
    counted = head.updated(features, labels)
    assert (counted.left_out(features, labels) - expected).norm() < tolerance * expected.norm()
    assert (counted.logits(features[:, 0]) - expected).norm() > 0.04 * expected.norm()
    assert list(folds(features[:1], labels[:1], 5)) == []


def test_the_fitted_scale_recovers_a_known_temperature():
    logits = 2 * torch.randn(5000, 10)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_scale(4 * logits, labels) == pytest.approx(0.25, rel=0.05)
    assert fit_temperature(4 * logits, labels) == pytest.approx(4, rel=0.1)
    right = logits.argmax(1) == labels
    assert (
        calibration_error(logits.softmax(1).amax(1), right)
        < 0.03
        < calibration_error((4 * logits).softmax(1).amax(1), right)
    )
