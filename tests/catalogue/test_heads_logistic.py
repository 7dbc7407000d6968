import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax

from tests.catalogue.test_heads import MEANS, WIDTH, accuracy, joined, of, sample  # noqa: F401
from warpedit.catalogue.heads import LogisticHead, WhitenedHead, logistic, with_names
from warpedit.catalogue.heads.statistics import one_hot

# ruff: noqa: F811


def two_ways_of_saying_it(sample, count):
    """Each of six classes is two clusters, and the second is the rarer."""
    vectors, labels = joined(sample(range(6), 3 * count, views=1), sample(range(6, 12), count, views=1))
    return vectors, labels % 6


@pytest.mark.parametrize("size", [6, 3])
def test_its_rows_minimise_the_stated_loss_in_each_neighbourhood(sample, monkeypatch, size):
    monkeypatch.setattr(logistic, "_NEIGHBOURHOOD", size)
    vectors, labels = joined(two_ways_of_saying_it(sample, 2), sample([0], 9, views=1))
    head = LogisticHead.fit(vectors, labels)
    root = np.linalg.cholesky(head._geometry.precision(np.eye(WIDTH)))
    white = (vectors[:, 0] - head._geometry.centre) @ root
    points = white / norm(white, axis=1).mean()
    start = head._whitened_rows @ np.linalg.inv(root).T
    targets = one_hot(labels, 6) * (len(labels) / 6 / np.bincount(labels))
    first = np.isin(np.arange(6), head._correction.regressions[0].classes)
    assert first.sum() == size
    apart = first[labels, None] != first

    def loss(change):
        logits = points @ (10 * start + change.reshape(start.shape)).T - 1e4 * apart
        return -(targets * log_softmax(logits, axis=1)).sum() + 0.1 * change @ change / 2

    change = minimize(loss, np.zeros(start.size), method="L-BFGS-B").x.reshape(start.shape)
    expected = white @ change.T / 10
    assert norm(head.logits(vectors[:, 0]) / head.scale - white @ start.T - expected) < 0.03 * norm(expected)


def test_it_beats_the_whitened_head_where_a_class_is_two_clusters(sample):
    train = two_ways_of_saying_it(sample, 4)
    test = two_ways_of_saying_it(sample, 50)
    white, corrected = (1 - accuracy(of(kind, *train), *test) for kind in (WhitenedHead, LogisticHead))
    assert corrected < 0.85 * white


def test_left_out_logits_are_near_those_of_a_head_without_that_example(sample):
    vectors, labels = sample(range(6), 6, views=1, noise=1.2)
    head = LogisticHead.of(vectors, labels)
    others = ~np.eye(len(labels), dtype=bool)
    expected = np.concatenate([head.of(vectors[rest], labels[rest]).logits(vectors[~rest, 0]) for rest in others])
    assert norm(head.left_out(vectors, labels) - expected) < 0.4 * norm(head.logits(vectors[:, 0]) - expected)


def test_a_large_class_is_thinned_alike_in_any_order(sample):
    vectors, labels = sample(range(2), 200, views=1, noise=2.0)
    at_once = LogisticHead.of(vectors, labels)
    stepwise = LogisticHead.empty(WIDTH)
    for part in np.array_split(np.random.default_rng(0).permutation(400), 3):
        stepwise = stepwise.updated(vectors[part], labels[part])
    assert np.bincount(at_once.owners).tolist() == [128, 128]
    assert_allclose(stepwise.logits(MEANS), at_once.logits(MEANS), atol=1e-4, rtol=1e-4)


def test_a_name_is_one_more_example_only_where_the_examples_bear_it_out(sample):
    head = LogisticHead.fit(*sample(range(6), 4, views=1))
    names = MEANS[[0, 1, 2, 3, 5, 4]]  # the last two are swapped
    expected = head.updated(names[:4, None], np.arange(4))
    assert_allclose(with_names(head, names).logits(MEANS), expected.logits(MEANS))
    assert not np.allclose(expected.logits(MEANS), head.logits(MEANS), atol=1e-2)
    assert_allclose(with_names(head, 2 * MEANS[:6].mean(0) - MEANS[:6]).logits(MEANS), head.logits(MEANS))


def test_similar_classes_share_a_neighbourhood_of_bounded_size():
    families = np.arange(250) % 5
    groups = logistic._neighbourhoods(families[:, None] * MEANS[0] + 0.1 * MEANS[:250], 5)
    assert sorted(np.concatenate(groups).tolist()) == list(range(250))
    assert [len(set(families[group])) for group in groups] == [1] * 5


def test_neighbourhoods_do_not_depend_on_the_order_of_classes_or_examples(sample, monkeypatch):
    monkeypatch.setattr(logistic, "_NEIGHBOURHOOD", 5)
    vectors, labels = sample(range(14), 5, views=1, noise=1.0)
    backwards = LogisticHead.of(vectors[::-1], 13 - labels[::-1])
    assert_allclose(backwards.logits(MEANS)[:, ::-1], LogisticHead.of(vectors, labels).logits(MEANS), atol=1e-3)


def test_at_900_classes_every_row_is_still_corrected_and_the_work_is_linear():
    random = np.random.default_rng(0)
    work = []
    for classes in (300, 900):
        labels = np.arange(classes).repeat(5)
        vectors = random.standard_normal((classes, WIDTH))[labels] + random.standard_normal((len(labels), WIDTH))
        correction = LogisticHead.of(vectors[:, None].astype(np.float32), labels)._correction
        assert correction.rows.any(1).all()
        work.append(sum(len(one.points) * len(one.classes) for one in correction.regressions))
    assert work[1] == 3 * work[0]
