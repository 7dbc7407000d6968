"""The rule for "unknown", on vectors. tests/real/test_unknown.py has the same cases on real photos and sentences."""

import pickle

import numpy as np
import pytest

from tests.catalogue.backbone_vectors import WIDTH, direction, inputs, look_alikes, strangers, taught
from warpedit import Catalogue
from warpedit.catalogue import anchors
from warpedit.catalogue.detector import rooted
from warpedit.catalogue.unknown import unpooled

NAMES = ("cup", "pen", "key")
STRANGERS = strangers(200)
FRESH = np.concatenate([inputs(name, 40, first=100) for name in NAMES])


def rejected(catalogue, vectors):
    return np.mean([one["label"] is None for one in catalogue.predict(vectors)])


def familiarities(catalogue, vectors):
    return [one["familiarity"] for one in catalogue.predict(vectors)]


def detector_of(catalogue):
    return catalogue._state.classifier.detector


@pytest.mark.parametrize("head", ["whitened", "logistic", "prototype", "gkeal"])
def test_three_classes_of_five_reject_strangers_and_keep_their_own(head):
    catalogue = taught(head=head)
    assert rejected(catalogue, STRANGERS) == 0
    catalogue.calibrate()
    assert rejected(catalogue, STRANGERS) >= 0.95
    assert rejected(catalogue, FRESH) <= 0.05


@pytest.mark.parametrize(("classes", "shots"), [(1, 1), (1, 2), (1, 5), (2, 1), (3, 3)])
def test_one_class_or_a_few_examples_are_enough(classes, shots):
    catalogue = taught(NAMES[:classes], shots)
    catalogue.calibrate()
    assert rejected(catalogue, STRANGERS) >= 0.8
    assert rejected(catalogue, FRESH[: 40 * classes]) <= 0.1


def test_one_wrong_example_hardly_changes_what_is_rejected():
    catalogue = taught()
    catalogue.calibrate()
    catalogue.add(inputs("something else", 1), "cup")
    assert rejected(catalogue, STRANGERS) >= 0.95
    assert rejected(catalogue, FRESH) <= 0.05


def test_a_burst_counts_as_about_one_example():
    catalogue = Catalogue()
    for name in NAMES:
        catalogue.add(inputs(name, spread=0.03), name)
    catalogue.calibrate()
    assert rejected(catalogue, np.concatenate([inputs(name, 20, 100, spread=0.5) for name in NAMES])) <= 0.05
    assert rejected(catalogue, STRANGERS) >= 0.95


def test_near_copies_in_a_large_set_do_not_make_the_threshold_strict():
    """Each class is of ten scenes, with four photos of each, and fresh photos are of other scenes."""
    catalogue = Catalogue()
    for name in NAMES:
        shake = np.array([direction(f"{name} frame {index}") for index in range(40)])
        catalogue.add(np.repeat(inputs(name, 10), 4, axis=0) + 0.3 * shake, name)
    catalogue.calibrate()
    shake = np.array([direction(f"fresh frame {index}") for index in range(len(FRESH))])
    assert rejected(catalogue, FRESH + 0.3 * shake) <= 0.1
    assert rejected(catalogue, STRANGERS) >= 0.95


def test_a_higher_rate_rejects_more():
    catalogue = taught()
    shares = []
    for rate in (0, 0.05, 0.2, 0.5):
        catalogue.calibrate(reject_rate=rate)
        shares.append(np.mean(familiarities(catalogue, FRESH)) if rate else 1 - rejected(catalogue, STRANGERS))
    assert shares[0] == 1
    assert shares[1] > shares[2] > shares[3]


@pytest.mark.parametrize("label", [None, "cup"])
def test_a_no_rejects_its_look_alikes_until_it_is_forgotten(label):
    catalogue = taught()
    catalogue.calibrate()
    twins = look_alikes("cup", 30, first=10)
    before = familiarities(catalogue, twins)
    assert rejected(catalogue, twins) <= 0.1
    report = catalogue.reject(look_alikes("cup"), label)
    assert rejected(catalogue, twins) >= 0.9
    assert rejected(catalogue, FRESH) <= 0.1

    catalogue.calibrate(reject_rate=0.02)
    assert rejected(pickle.loads(pickle.dumps(catalogue)), twins) >= 0.9

    catalogue.calibrate()
    catalogue.forget(report["negatives"])
    assert familiarities(catalogue, twins) == pytest.approx(before, abs=1e-5)


def test_not_this_class_says_nothing_against_another():
    catalogue = taught()
    catalogue.calibrate()
    pens = inputs("pen", 5, first=50)
    catalogue.reject(pens, "cup")
    assert [one["label"] for one in catalogue.predict(pens)] == ["pen"] * 5


@pytest.mark.parametrize("count", [1, 2, 3, 5, 6, 7, 20, 100])
def test_each_anchor_is_a_mean_of_three_or_more_or_of_the_whole_class(count):
    vectors = inputs("cup", count)
    catalogue = Catalogue()
    catalogue.add(vectors, "cup")
    catalogue.reject(inputs("pen", count))
    detector = detector_of(catalogue)
    for means, members in ((detector.anchors, vectors), (detector.negatives, inputs("pen", count))):
        weights = np.linalg.lstsq(rooted(members).T, means.T, rcond=None)[0]
        assert weights.sum(0) == pytest.approx(1, abs=1e-3)
        assert weights.max() <= 1 / min(3, count) + 1e-3
    assert bool(len(detector.axes)) == (count >= 3)
    assert unpooled(catalogue._state.classifier) == (["cup", "the one negative"] if count == 1 else [])


def test_adding_a_class_pools_that_class_alone(monkeypatch):
    catalogue = taught([f"class {index}" for index in range(80)], head="prototype")
    before = detector_of(catalogue).anchors
    pooled = []
    points_by_class = anchors._points_by_class
    monkeypatch.setattr(anchors, "_points_by_class", lambda *args: pooled.extend(args[1]) or points_by_class(*args))
    catalogue.add(inputs("new"), "new")
    assert [len(places) for places in pooled] == [5]
    assert np.array_equal(detector_of(catalogue).anchors[:-1], before)


def test_the_order_of_teaching_does_not_show():
    one_by_one = Catalogue()
    for index in (4, 2, 0, 1, 3):
        for name in NAMES:
            one_by_one.add(inputs(name, 1, index), name)
    assert familiarities(one_by_one, FRESH) == pytest.approx(familiarities(taught(), FRESH), abs=1e-4)


@pytest.mark.parametrize("vectors", [np.zeros((4, WIDTH)), np.ones((4, WIDTH)), np.ones((4, 1))])
def test_examples_that_are_all_the_same_are_known(vectors):
    catalogue = Catalogue()
    catalogue.add(vectors, "cup", ids=list("abcd"))
    catalogue.calibrate()
    assert 0 <= familiarities(catalogue, vectors)[0] <= 1
    assert rejected(catalogue, vectors) == 0 or not vectors.any()
