import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.linear_model import Ridge

from warpedit.catalogue.heads import AppendedHead, GkealHead, LogisticHead, PrototypeHead, Readout, WhitenedHead
from warpedit.catalogue.heads.statistics import Precision, fit_scale, folds, normalized, one_hot, with_rows

WIDTH = 16
MEANS = np.random.default_rng(0).standard_normal((300, WIDTH), np.float32)
NEW_HEADS = [PrototypeHead, WhitenedHead, LogisticHead, GkealHead]

every_head = pytest.mark.parametrize("kind", [*NEW_HEADS, AppendedHead])
every_new_head = pytest.mark.parametrize("kind", NEW_HEADS)


@pytest.fixture
def sample():
    """Draws `count` examples of each of these classes, about their means."""
    random = np.random.default_rng(1)

    def draw(classes, count, views=6, noise=0.4):
        labels = np.repeat(list(classes), count)
        photos = MEANS[labels] + noise * random.standard_normal((len(labels), WIDTH), np.float32)
        return photos[:, None] + 0.1 * random.standard_normal((len(labels), views, WIDTH), np.float32), labels

    return draw


def own_head(references=None):
    return AppendedHead.on(MEANS[:8], -np.square(MEANS[:8]).sum(1) / 2, references)


def started(kind, sample):
    vectors, labels = sample(range(8), 12)
    return own_head(vectors[:, 0]) if kind is AppendedHead else kind.fit(vectors, labels)


def of(kind, vectors, labels):
    able = np.bincount(labels)[labels] > 1
    if not able.any():
        return kind.of(vectors, labels).rescaled(vectors, labels, alone=True)
    return kind.of(vectors, labels).rescaled(vectors[able], labels[able], alone=False)


def joined(*sets):
    return [np.concatenate(parts) for parts in zip(*sets, strict=True)]


def accuracy(head, vectors, labels):
    return (head.logits(vectors[:, 0]).argmax(1) == labels).mean()


@every_head
def test_sessions_and_order_do_not_matter(kind, sample):
    head = started(kind, sample)
    vectors, labels = sample(range(8, 11), 8)
    at_once = head.updated(vectors, labels)
    for part in (np.arange(0, 24, 8), np.flatnonzero(np.arange(24) % 8)[::-1]):
        head = head.updated(vectors[part], labels[part])
    test, truth = sample(range(11), 20)
    assert_allclose(head.logits(test[:, 0]), at_once.logits(test[:, 0]), atol=1e-3, rtol=1e-4)
    assert accuracy(at_once, test, truth) > 0.85


@every_head
def test_sessions_may_differ_in_their_number_of_views(kind, sample):
    head = started(kind, sample)
    first = sample([8], 5, views=1)
    second = sample([8, 9], 5, views=4)
    one_way = head.updated(*first).updated(*second)
    assert_allclose(one_way.logits(MEANS), head.updated(*second).updated(*first).logits(MEANS), atol=1e-3, rtol=1e-4)
    assert one_way.logits(MEANS[:10]).argmax(1).tolist() == list(range(10))


@pytest.mark.parametrize("kind", [kind for kind in NEW_HEADS if kind.incremental])
def test_an_incremental_head_rescales_to_the_head_of_all_its_examples(kind, sample):
    first = sample(range(5), 4, noise=1.0)
    second = sample(range(3, 8), 4, noise=1.0)
    both = joined(first, second)
    stepwise = of(kind, *first).updated(*second).rescaled(*both, alone=False)
    at_once = of(kind, *both)
    assert_allclose(stepwise.logits(MEANS), at_once.logits(MEANS), atol=1e-3, rtol=1e-4)
    assert_allclose(stepwise.objective().weight, at_once.objective().weight, atol=1e-3, rtol=1e-4)


@every_head
def test_a_head_and_its_readout_come_back_from_their_states(kind, sample):
    head = started(kind, sample)
    more = sample([8], 3)
    assert all(isinstance(value, np.ndarray) for value in head.state().values())
    expected = head.updated(*more).logits(MEANS)
    readout = kind.from_state(head.state()).updated(*more).readout
    assert expected.dtype == np.float32
    assert_allclose(Readout(**readout.state())(MEANS), expected)
    assert_allclose(readout.tempered(4)(MEANS), expected / 4, atol=1e-6)
    in_torch = Readout(**{name: torch.from_numpy(value) for name, value in readout.state().items()})
    assert_allclose(in_torch(torch.from_numpy(MEANS), xp=torch).numpy(), expected, atol=1e-4)
    assert head.references.shape == (96 if kind is AppendedHead else 0, WIDTH)


@pytest.mark.parametrize("kind", [PrototypeHead, WhitenedHead, LogisticHead, AppendedHead])
def test_the_objective_ranks_the_classes_as_the_head_does(kind, sample):
    head = started(kind, sample).updated(*sample([8], 3))
    weight, bias, centre, _, _ = head.objective()
    assert (((MEANS - centre) @ weight.T + bias).argmax(1) == head.logits(MEANS).argmax(1)).all()


@every_head
@pytest.mark.parametrize("count", [1, 5])
def test_one_photo_or_five_identical_ones_give_a_finite_class_that_wins(kind, count, sample):
    shots = np.tile(MEANS[8], (count, 6, 1)), np.full(count, 8)
    if kind is AppendedHead:
        head = started(kind, sample).updated(*shots)
    else:
        head = of(kind, *joined(sample(range(8), 12), shots))
    logits = head.logits(MEANS[:9])
    assert np.isfinite(logits).all()
    assert logits.argmax(1).tolist() == list(range(9))


@every_head
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("width", [1, 2, WIDTH])
@pytest.mark.parametrize("labels", [[0], [0, 0, 0], [0, 1], [0, 0, 1, 1, 2]])
@pytest.mark.parametrize("content", ["distinct", "identical", "zero"])
def test_degenerate_examples_give_finite_logits(kind, width, labels, content):
    labels = np.array(labels)
    rows = {"distinct": MEANS[: len(labels)], "identical": MEANS[0 * labels], "zero": 0 * MEANS[labels]}
    vectors = rows[content][:, None, :width]
    if kind is AppendedHead:
        labels = labels + 3
        heads = [AppendedHead.on(MEANS[10:13, :width], np.zeros(3)).updated(vectors, labels)]
    else:
        heads = [of(kind, vectors, labels), kind.fit(vectors, labels)]
    able = np.bincount(labels)[labels] > 1
    for head in heads:
        assert np.isfinite(head.logits(MEANS[:, :width])).all()
        if able.any():
            assert np.isfinite(head.left_out(vectors[able], labels[able], base=True)).all()


@every_new_head
@pytest.mark.parametrize("views", [1, 6])
def test_one_photo_a_class_gives_modest_scores(kind, views, sample):
    vectors, labels = sample(range(10), 1, views)
    for head in (of(kind, vectors, labels), kind.fit(vectors, labels)):
        assert np.median(softmax(head.logits(sample(range(10), 5)[0][:, 0]), axis=1).max(1)) < 0.85
        assert np.median(softmax(head.logits(MEANS[10:60]), axis=1).max(1)) < 0.5
        assert accuracy(head, vectors, labels) == 1


@pytest.mark.parametrize("rows", [3, 40])
def test_a_scatter_inverts_alike_as_rows_and_as_a_matrix(rows):
    factor = MEANS[:rows].astype(np.float64)
    scatter = with_rows(with_rows(factor[:0], factor[:2]), factor[2:])
    assert len(scatter) == min(rows, WIDTH)
    inverse = np.linalg.inv(0.7 * factor.T @ factor + 0.2 * np.eye(WIDTH))
    precision = Precision.of(scatter, 0.7, 0.2)
    assert_allclose(precision(np.eye(WIDTH)), inverse, atol=1e-10)
    assert precision.freedom() == pytest.approx((0.7 * factor.T @ factor @ inverse).trace())


@every_new_head
def test_merging_rows_equals_one_label_from_the_start(kind, sample):
    head = started(kind, sample)
    vectors, labels = sample([8, 9, 10], 4)
    rows = np.array([*range(8), 9, 8, 9])
    merged = head.updated(vectors, labels).regrouped(rows, 10)
    assert_allclose(merged.logits(MEANS), head.updated(vectors, rows[labels]).logits(MEANS), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("kind", [PrototypeHead, WhitenedHead, LogisticHead])
def test_a_base_of_one_photo_can_grow(kind):
    head = kind.fit(MEANS[:1, None], np.array([0]))
    assert head.updated(MEANS[1:3, None], np.array([1, 2])).logits(MEANS[1:3]).argmax(1).tolist() == [1, 2]


@pytest.mark.parametrize("kernels", [64, 0])
def test_the_gkeal_recursion_equals_the_joint_ridge_fit_over_200_sessions(kernels, sample):
    base = sample(range(5), 30, views=1)
    sessions = [sample([row], 2, views=3) for row in range(5, 205)]
    head = GkealHead.fit(*base, kernels=kernels, beta=1.5, gamma=0.3, copies=20, xi=0.5)
    for session in sessions:
        head = head.updated(*session)

    def embedded(vectors):
        unit = normalized(vectors.reshape(-1, WIDTH).astype(np.float64))
        return np.exp(-1.5 * np.square(unit[:, None] - head.centres).sum(2)) if kernels else unit

    vectors, labels = joined(*sessions)
    X = np.concatenate([embedded(base[0]), 0.5 * embedded(vectors)])
    Y = one_hot(np.concatenate([base[1], labels.repeat(3)]), 205)
    weights = np.r_[np.ones(150), np.full(len(X) - 150, 20 / 3)]
    joint = Ridge(alpha=0.3, fit_intercept=False).fit(X, Y, sample_weight=weights)
    assert_allclose(head.W, joint.coef_, atol=1e-8, rtol=0)


def test_gkeal_needs_its_augmentation_for_few_shots(sample):
    base = sample(range(8), 200, views=1, noise=1.0)
    shots = sample([8, 9], 3, noise=1.0)
    test = sample([8, 9], 100, noise=1.0)
    augmented = GkealHead.fit(*base, kernels=128).updated(*shots)
    plain = GkealHead.fit(*base, kernels=128, copies=0).updated(*shots)
    assert accuracy(augmented, *test) > accuracy(plain, *test) + 0.3


def test_whitening_beats_prototypes_when_one_direction_is_noisy(sample):
    vectors, labels = sample(range(8), 70, views=1)
    vectors += 6 * np.random.default_rng(2).standard_normal((len(labels), 1, 1), np.float32) * MEANS[100]
    train = np.arange(len(labels)) % 70 < 20
    plain, white = (
        accuracy(kind.fit(vectors[train], labels[train]), vectors[~train], labels[~train])
        for kind in (PrototypeHead, WhitenedHead)
    )
    assert white > 1.5 * plain


@pytest.mark.parametrize("references", [False, True])
def test_scaling_the_stock_head_changes_no_winner(references, sample):
    own = started(AppendedHead, sample).own
    shots = sample([8, 9, 10], 5)
    test = sample(range(14), 20, noise=1.0)[0][:, 0]
    heads = [AppendedHead.on(k * own.weight, k * own.bias, own.references if references else None) for k in (1, 10)]
    small, large = (head.updated(*shots).logits(test).argmax(1) for head in heads)
    assert (small == large).all()
    assert 0.1 < (small >= 8).mean() < 0.6


def test_references_that_show_the_new_class_do_not_silence_it(sample):
    head = own_head(sample(range(9), 50)[0][:, 0]).updated(*sample([8], 5))
    assert accuracy(head, *sample([8], 100)) > 0.3


@pytest.mark.parametrize(("kind", "tolerance"), [(PrototypeHead, 1e-5), (GkealHead, 1e-5), (WhitenedHead, 0.01)])
def test_left_out_logits_are_those_of_a_head_without_that_example(kind, tolerance, sample):
    """The whitened head's closed form keeps the count of examples and the level of shrinkage as they are."""
    head = started(kind, sample)
    vectors, labels = sample([8, 9], 4, noise=0.6)
    others = ~np.eye(8, dtype=bool)
    expected = np.concatenate([head.updated(vectors[rest], labels[rest]).logits(vectors[~rest, 0]) for rest in others])
    counted = head.updated(vectors, labels)
    assert np.linalg.norm(counted.left_out(vectors, labels) - expected) < tolerance * np.linalg.norm(expected)
    assert np.linalg.norm(counted.logits(vectors[:, 0]) - expected) > 0.04 * np.linalg.norm(expected)
    assert list(folds(vectors[:1], labels[:1], 5)) == []


def test_the_fitted_scale_recovers_a_known_temperature():
    random = np.random.default_rng(0)
    logits = 2 * random.standard_normal((5000, 10))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    assert fit_scale(4 * logits, labels) == pytest.approx(0.25, rel=0.05)


def test_the_scale_fitted_among_thousands_of_classes_minimises_the_loss():
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((200, 5000))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    targets = one_hot(labels, 5000) * 201 / 202 + 1 / 202 / 5000
    best = minimize_scalar(lambda scale: -(targets * log_softmax(scale * logits, axis=1)).sum(), bounds=(0.5, 2))
    assert fit_scale(logits, labels) == pytest.approx(best.x, rel=1e-3)


def test_among_many_classes_an_example_is_left_out_of_the_logits_that_matter(sample):
    vectors, labels = sample(range(200), 3, noise=0.8)
    head = WhitenedHead.of(vectors, labels)
    expected = WhitenedHead.of(vectors[1:], labels[1:]).logits(vectors[:1, 0])[0]
    best = expected.argsort()[-20:]
    assert_allclose(head.left_out(vectors[:1], labels[:1])[0, best], expected[best], rtol=3e-3)
    assert head.logits(vectors[:1, 0])[0, 0] > 1.05 * expected[0]
