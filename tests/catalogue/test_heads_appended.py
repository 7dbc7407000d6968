"""What a model's own classes lose to added ones, on vectors that are rectified and correlated as a network's are."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from warpedit.catalogue.heads import AppendedHead

WIDTH = 128
FACTORS = 24


class World:
    """Each class is a point among a few factors, which every feature mixes."""

    def __init__(self, seed, classes):
        self.dice = np.random.default_rng(seed)
        self.mixing = self.dice.standard_normal((FACTORS, WIDTH)) / FACTORS**0.5
        self.means = self.dice.standard_normal((classes, FACTORS))

    def draw(self, labels, noise=0.6):
        factors = self.means[labels] + noise * self.dice.standard_normal((len(labels), FACTORS))
        vectors = factors @ self.mixing + 0.2 * self.dice.standard_normal((len(labels), WIDTH))
        return vectors.clip(min=0).astype(np.float32)

    def own_head(self, classes, references=None):
        labels = np.arange(classes).repeat(8)
        fitted = LogisticRegression(max_iter=200).fit(self.draw(labels), labels)
        return AppendedHead.on(fitted.coef_, fitted.intercept_, references)


def points_lost(readout, vectors, labels, own):
    logits = readout(vectors)
    return 100 * ((logits[:, :own].argmax(1) == labels).mean() - (logits.argmax(1) == labels).mean())


def test_with_no_references_twelve_classes_lose_little_to_one_more():
    figures = []
    for seed in range(8):
        world = World(seed, 13)
        world.means[12] = 0.45 * world.means[12] + 0.9 * world.means[0]  # it has a look-alike
        head = world.own_head(12).updated(world.draw([12] * 5)[:, None], np.full(5, 12))
        labels = np.arange(12).repeat(40)
        old = world.draw(labels)
        found = 100 * (head.logits(world.draw([12] * 100)).argmax(1) == 12).mean()
        figures.append([found, *(points_lost(one, old, labels, 12) for one in (head.readout, head._layer(0)))])
    found, lost, lost_without_the_shift = np.mean(figures, axis=0)
    assert found >= 60
    assert lost <= 4 < lost_without_the_shift


@pytest.fixture(scope="module")
def varied():
    """A head of 200 classes with 500 references learns five classes from 30 examples, each a mixture of four."""
    world = World(0, 220)
    start = world.own_head(200, world.draw(world.dice.integers(200, size=500)))
    kinds = world.dice.integers(200, 220, size=(2, 150)) // 5 * 5 + np.arange(150) % 5
    labels = 200 + np.arange(150) % 5
    head = start.updated(world.draw(kinds[0])[:, None], labels)
    old_labels = np.arange(200).repeat(20)
    return head, (world.draw(kinds[1]), labels), (world.draw(old_labels), old_labels)


def test_many_examples_of_varied_classes_cost_no_more_than_the_references_allow(varied):
    head, (new, labels), old = varied
    assert points_lost(head.readout, *old, 200) <= 2 < points_lost(head._layer(0), *old, 200)
    assert (head.logits(new).argmax(1) == labels).mean() > 0.4


def test_references_that_were_left_out_show_how_many_fresh_inputs_are_taken(varied):
    head, _, (old, _) = varied
    fresh, fitted = ((head.logits(some).argmax(1) >= 200).mean() for some in (old, head.references))
    left_out = (head.reference_takers() >= 200).mean()
    assert abs(left_out - fresh) < 0.01
    assert fitted < left_out
