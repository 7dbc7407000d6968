"""GKEAL's choice of settings from the base set alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.catalogue.test_heads import MEANS, accuracy, sample  # noqa: F401
from warpedit.catalogue.heads import GkealHead, PrototypeHead, gkeal

# ruff: noqa: F811


def stretched(vectors, labels):
    """As a network's features are: all to one side of the origin, and noisy along a direction that means nothing."""
    noise = np.random.default_rng(len(labels)).standard_normal((len(labels), 1, 1), np.float32)
    return 2 + vectors + noise * MEANS[100], labels


@pytest.mark.parametrize("class_size", [15, 200])
def test_with_no_setting_it_beats_prototypes_and_serves_old_and_new_alike(sample, class_size):
    base = stretched(*sample(range(12), class_size, views=1, noise=0.7))
    shots = stretched(*sample(range(12, 20), 5, views=1, noise=0.7))
    old = stretched(*sample(range(12), 100, views=1, noise=0.7))
    new = stretched(*sample(range(12, 20), 100, views=1, noise=0.7))
    kernel = GkealHead.fit(*base, kernels=256).updated(*shots)
    means = PrototypeHead.fit(*base).updated(*shots)
    assert accuracy(kernel, *old) > accuracy(means, *old) + 0.03
    assert accuracy(kernel, *new) > accuracy(means, *new) + 0.03


def test_the_kernel_is_sharper_where_the_examples_lie_closer_together(sample):
    vectors, labels = sample(range(8), 12, views=1)
    wide, narrow = (GkealHead.fit(vectors + offset, labels).beta for offset in (0, 3))
    assert narrow > 4 * wide


def test_the_trial_passes_over_a_usual_width_that_does_badly(sample, monkeypatch):
    base = sample(range(8), 30, views=1)
    good = GkealHead.fit(*base).beta
    monkeypatch.setattr(gkeal, "_SHARPNESSES", (200, gkeal._SHARPNESSES[0]))
    assert GkealHead.fit(*base).beta == good


def test_the_chosen_balance_is_near_the_best_for_classes_that_the_trial_never_saw(sample):
    head = GkealHead.fit(*sample(range(20), 100, views=1, noise=1.0), kernels=256)
    vectors, labels = sample(range(40), 50, views=1, noise=1.0)
    logits = head.updated(*sample(range(20, 40), 5, views=1, noise=1.0)).logits(vectors[:, 0])
    factors = [np.repeat([1, gain], 20) for gain in (0.5, 1, 2)]
    less, chosen, more = (((logits * factor).argmax(1) == labels).mean() for factor in factors)
    assert chosen > max(less, more) + 0.05


@pytest.mark.parametrize("given", [{"beta": 3.0}, {"gamma": 0.7}, {"copies": 9.0}, {"xi": 0.3}])
def test_a_setting_that_is_given_is_kept(sample, given):
    vectors, labels = sample(range(6), 10, views=1)
    head = GkealHead.fit(vectors, labels, **given)
    embedded = gkeal.embed(vectors[:, 0].astype(np.float64), head.centres, head.beta)
    gamma = (np.linalg.inv(head.R) - embedded.T @ embedded)[0, 0]
    ((name, value),) = given.items()
    assert (vars(head) | {"gamma": gamma})[name] == pytest.approx(value, rel=1e-4)


def test_the_choice_does_not_depend_on_the_order_of_the_classes(sample):
    vectors, labels = sample(range(9), 20, views=1, noise=1.0)
    rows = np.random.default_rng(0).permutation(9)
    one, other = (GkealHead.fit(vectors, some) for some in (labels, rows[labels]))
    assert (one.beta, one.copies, one.xi) == (other.beta, other.copies, other.xi)
    assert_allclose(one.logits(MEANS), other.logits(MEANS)[:, rows], atol=1e-4)
