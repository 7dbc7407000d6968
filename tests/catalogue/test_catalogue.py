"""`Catalogue` as an app uses it: vectors in, answers out."""

import copy
import doctest
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.catalogue.clusters import HEADS, NAMES, PROBES, WIDTH, cluster, labelled, scores, taught
from warpedit import Catalogue, WarpeditError

WITHOUT_TORCH = """
import sys

for name in ("torch", "transformers", "timm", "sklearn", "PIL", "pydantic"):
    sys.modules[name] = None

import numpy as np
from warpedit import Catalogue

path, vectors = sys.argv[1], np.load(sys.argv[2])
catalogue = Catalogue.load(path)
catalogue.add(vectors["examples"], "mug")
catalogue.calibrate()
catalogue.save(path)
print(*(answer["label"] for answer in Catalogue.load(path).predict(vectors["questions"], explain=1)))
"""


def test_with_torch_unimportable_it_loads_learns_calibrates_and_answers(tmp_path):
    taught().save(tmp_path / "42.safetensors")
    questions = np.concatenate([cluster("mug", 1, 50), cluster("cup", 1, 50), cluster("other", 1)])
    np.savez(tmp_path / "vectors.npz", examples=cluster("mug"), questions=questions)
    command = [sys.executable, "-c", WITHOUT_TORCH, tmp_path / "42.safetensors", tmp_path / "vectors.npz"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["mug", "cup", "None"], done.stderr


def test_the_example_in_its_docstring_runs():
    outcome = doctest.testmod(sys.modules[Catalogue.__module__])
    assert outcome.attempted and not outcome.failed


@pytest.mark.parametrize("head", HEADS)
def test_answers_name_their_row_their_session_and_their_nearest_examples(head):
    catalogue = taught(head)
    vectors, labels = labelled(count=2, first=50)
    answers = catalogue.predict(vectors, top=2, explain=3)
    assert [answer["label"] for answer in answers] == labels
    assert [answer["input"] for answer in answers] == list(range(6))
    assert {(answer["session"], len(answer["top"])) for answer in answers} == {(1, 2)}
    assert [one["id"][:4] for one in answers[0]["nearest"]] == ["cup-"] * 3
    assert catalogue.probabilities(vectors).max(1) == pytest.approx([answer["score"] for answer in answers], abs=1e-5)
    assert catalogue.predict([]) == []


@pytest.mark.parametrize("head", HEADS)
def test_mistakes_put_right_leave_the_catalogue_that_no_mistake_would_have_made(head):
    catalogue = taught(head)
    catalogue.add(cluster("other", 2), "cup", ids=["stray-0", "stray-1"])
    catalogue.add(cluster("junk"), "junk")
    catalogue.add(cluster("mug", 3), "mugg", ids=["mug-0", "mug-1", "mug-2"])
    catalogue.add(cluster("mug", 1, 3), "beaker", ids=["mug-3"])
    catalogue.add(cluster("mug", 1, 4), "pen", ids=["mug-4"])

    assert catalogue.forget(["stray-0", "stray-1"])["examples"] == 2
    catalogue.remove("junk")
    catalogue.rename("mugg", "mug")
    assert catalogue.merge("beaker", "mug")["removed"] == ["beaker"]
    catalogue.move("mug-4", to="mug")

    assert [(one["name"], one["examples"]) for one in catalogue.classes()] == [(name, 5) for name in (*NAMES, "mug")]
    assert [one["id"] for one in catalogue.examples("mug")] == [f"mug-{index}" for index in range(5)]
    assert scores(catalogue) == pytest.approx(scores(taught(head, [*NAMES, "mug"])), abs=1e-4)


def test_an_example_that_is_given_again_counts_once_and_makes_no_session():
    catalogue = Catalogue()
    first = catalogue.add(*labelled())
    again = catalogue.add(*labelled())
    assert (first["session"], len(first["examples"]), first["skipped"]) == (1, 15, 0)
    assert (again["session"], again["skipped"], catalogue.session) == (None, 15, 1)


def test_labels_may_be_whole_numbers_of_any_type():
    catalogue = Catalogue()
    catalogue.add(cluster("cup"), np.zeros(5, np.int64))
    catalogue.add(cluster("pen", 2), [1.0, "1"])
    assert [(one["name"], one["examples"]) for one in catalogue.classes()] == [("0", 5), ("1", 2)]


def test_it_keeps_no_reference_to_the_callers_array():
    vectors, labels = labelled()
    catalogue = Catalogue()
    catalogue.add(vectors, labels)
    vectors[:] = 0
    catalogue.add(cluster("mug"), "mug")
    assert scores(catalogue) == pytest.approx(scores(taught(names=[*NAMES, "mug"])), abs=1e-4)


def spoilt(value):
    vectors = cluster("mug")
    vectors[3, 7] = value
    return vectors


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda one: one.add(np.ones((2, WIDTH + 1)), "mug"), "width of 33"),
        (lambda one: one.predict(np.ones((2, WIDTH - 1))), "width of 31"),
        (lambda one: one.add(spoilt(np.nan), "mug"), "NaN, infinity .* row 3"),
        (lambda one: one.predict(spoilt(np.inf)), "NaN, infinity .* row 3"),
        (lambda one: one.reject(spoilt(-np.inf)), "NaN, infinity .* row 3"),
        (lambda one: one.predict(PROBES[0]), "even for one input"),
        (lambda one: one.add([["a"] * WIDTH], "mug"), "real numbers"),
        (lambda one: one.add([], []), "is empty"),
        (lambda one: one.add(cluster("mug"), ["mug"] * 4), "5 vectors and 4 labels"),
        (lambda one: one.add(cluster("mug", 1), [None]), "string or a whole number"),
        (lambda one: one.add(cluster("mug", 2), "mug", ids=["a", "a"]), "repeated"),
        (lambda one: one.add(cluster("mug", 1), "mug", ids=["cup-0"]), "already name other vectors"),
        (lambda one: one.add(cluster("cup", 1), "pen"), "one class only"),
        (lambda one: one.add(cluster("mug"), "mug", name_vectors={"mug": PROBES[0]}), "name_vectors"),
        (lambda one: one.reject(cluster("cup", 1)), "also examples"),
        (lambda one: one.forget(["cup-0", "cup-9"]), "cup-9"),
        (lambda one: one.rename("cup", "pen"), "pen"),
        (lambda one: one.calibrate(PROBES), "both `vectors` and `labels`"),
        (lambda one: one.calibrate(reject_rate=5), "a share"),
    ],
)
def test_bad_input_is_refused_by_cause_and_changes_nothing(call, message):
    catalogue = taught()
    before = catalogue.predict(PROBES)
    with pytest.raises(WarpeditError, match=message):
        call(catalogue)
    assert catalogue.predict(PROBES) == before


def test_an_empty_catalogue_says_so_and_one_that_was_emptied_learns_again():
    catalogue = taught(names=["cup"])
    assert catalogue.forget(catalogue.examples())["removed"] == ["cup"]
    with pytest.raises(WarpeditError, match="no classes yet"):
        catalogue.predict(PROBES)
    catalogue.add(*labelled())
    assert scores(catalogue) == pytest.approx(scores(taught()), abs=1e-4)
    assert [one["id"] for one in catalogue.classes()] == [1, 2, 3]


def test_a_no_is_kept_until_it_is_forgotten_or_taught():
    catalogue = taught()
    catalogue.reject(cluster("other", 2), ids=["no-0", "no-1"])
    catalogue.reject(cluster("mug", 1), label="cup", ids=["not-cup"])
    listed = [(one["id"], one["label"]) for one in catalogue.examples(rejected=True)]
    assert listed == [("no-0", None), ("no-1", None), ("not-cup", "cup")]

    catalogue.forget("no-0")
    catalogue.add(cluster("other", 1, 1), "other")
    catalogue.add(cluster("mug", 1), "mug")  # which is still not a cup
    assert [one["id"] for one in catalogue.examples(rejected=True)] == ["not-cup"]


def test_precision_counts_the_negatives_that_get_a_class():
    catalogue = taught()
    vectors, labels = labelled(count=10, first=50)
    strangers = cluster("other", 30)
    uncalibrated = catalogue.evaluate(vectors, labels, negatives=strangers)
    assert (uncalibrated["accuracy"], uncalibrated["precision"], uncalibrated["recall"]) == (1, 0.5, 1)
    catalogue.calibrate()
    calibrated = catalogue.evaluate(vectors, labels, negatives=strangers)
    assert calibrated["precision"] == 1
    assert calibrated["recall"] >= 0.9


def test_a_copy_goes_its_own_way():
    catalogue = taught()
    copy.copy(catalogue).remove("cup")
    copy.deepcopy(catalogue).remove("pen")
    assert [one["name"] for one in catalogue.classes()] == list(NAMES)


def test_no_change_is_lost_among_threads_and_each_answer_comes_from_one_session():
    catalogue = taught()
    finished = threading.Event()

    def ask():
        seen = set()
        while not (finished.is_set() and seen):
            seen |= {(answer["session"], len(answer["top"])) for answer in catalogue.predict(PROBES, top=100)}
        return seen

    with ThreadPoolExecutor(6) as pool:
        asked = [pool.submit(ask) for _ in range(2)]
        try:
            reports = list(pool.map(lambda index: catalogue.add(cluster(f"new {index}"), f"new {index}"), range(12)))
        finally:
            finished.set()
    assert sorted(report["session"] for report in reports) == list(range(2, 14))
    assert all(classes == session + 2 for future in asked for session, classes in future.result())
    everything = taught(names=[*NAMES, *(f"new {index}" for index in range(12))])
    assert scores(catalogue) == pytest.approx(scores(everything), abs=1e-4)


def test_any_of_200_000_examples_can_be_corrected():
    random = np.random.default_rng(0)
    labels = np.arange(200_000) % 20
    vectors = (random.normal(0, 1, (20, 8))[labels] + random.normal(0, 0.5, (200_000, 8))).astype(np.float32)
    ids = np.arange(200_000).astype(str)
    catalogue = Catalogue()
    catalogue.add(vectors, labels, ids)
    gone = (labels == 0) & (vectors[:, 0] > np.median(vectors[labels == 0, 0]))
    catalogue.forget(ids[gone])
    catalogue.move(ids[-1], to=3)

    labels[-1] = 3
    clean = Catalogue()
    clean.add(vectors[~gone], labels[~gone])
    assert scores(catalogue, vectors[:20]) == pytest.approx(scores(clean, vectors[:20]), abs=1e-4)
