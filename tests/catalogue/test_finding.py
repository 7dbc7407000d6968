import pickle

import numpy as np
import pytest

from tests.catalogue.backbone_vectors import WIDTH, direction, inputs, strangers, taught
from warpedit import Catalogue, Library, WarpeditError
from warpedit.catalogue import library as library_module

CUPS = range(20)
PENS = range(20, 40)
VECTORS = np.concatenate([inputs("cup", 20, 100), inputs("pen", 20, 100), strangers(400)])
LIBRARY = Library(VECTORS)


def matches(catalogue, library, label=None):
    return sorted(one["input"] for one in catalogue.find(library, label, top=None) if one["match"])


def test_the_members_of_a_class_come_first_and_are_the_matches():
    catalogue = taught()
    found = catalogue.find(LIBRARY, "cup", top=None)
    scores = [one["score"] for one in found]
    assert sorted(one["input"] for one in found) == list(range(len(VECTORS)))
    assert scores == sorted(scores, reverse=True)
    assert all(one["match"] == (one["score"] >= 0.5) for one in found)
    assert matches(catalogue, LIBRARY, "cup") == list(CUPS)
    assert matches(catalogue, LIBRARY, "key") == []
    assert catalogue.find(VECTORS, "cup", top=7) == found[:7]


def test_without_a_label_each_input_is_listed_once_under_its_best_class():
    found = taught().find(LIBRARY)
    assert len(found) == 50
    assert {one["input"]: one["label"] for one in found if one["match"]} == {
        **dict.fromkeys(CUPS, "cup"),
        **dict.fromkeys(PENS, "pen"),
    }


def test_many_classes_rank_as_each_does_alone():
    catalogue = taught([*(f"class {index}" for index in range(12)), "pen"])
    together = {one["input"]: one["score"] for one in catalogue.find(LIBRARY, top=20)}
    alone = {one["input"]: one["score"] for one in catalogue.find(LIBRARY, "pen", top=20)}
    assert together == pytest.approx(alone, abs=1e-5)


def test_finding_changes_neither_the_catalogue_nor_the_vectors():
    catalogue = taught()
    vectors = VECTORS.copy()
    before = pickle.dumps(catalogue)
    catalogue.find(vectors)
    catalogue.review(vectors)
    assert pickle.dumps(catalogue) == before
    assert np.array_equal(vectors, VECTORS)
    assert vectors.flags.writeable


def test_a_library_is_not_measured_again_after_an_answer(monkeypatch):
    catalogue = taught()
    catalogue.find(LIBRARY)
    monkeypatch.setattr(library_module.Space, "of", None)
    catalogue.add(VECTORS[:1], "cup")
    catalogue.reject(VECTORS[50:51])
    found = catalogue.find(LIBRARY)
    monkeypatch.undo()
    fresh = catalogue.find(VECTORS)
    assert [one["score"] for one in found] == pytest.approx([one["score"] for one in fresh], abs=1e-5)


def test_a_large_library_is_searched_in_cells(monkeypatch):
    monkeypatch.setattr(library_module, "_LARGEST_CELL", 128)
    assert matches(taught(), VECTORS) == [*CUPS, *PENS]


def test_answers_are_final_and_are_not_asked_about():
    catalogue = taught()
    catalogue.add(VECTORS[[100]], "cup")
    catalogue.reject(VECTORS[[0]], "cup")
    catalogue.reject(VECTORS[[200]])
    catalogue.reject(VECTORS[[21]], "cup")
    found = {one["input"]: one for one in catalogue.find(LIBRARY, top=None)}
    assert found[100] == {"input": 100, "label": "cup", "score": 1, "match": True}
    assert [found[row]["match"] for row in (0, 200, 21)] == [False, False, True]
    unanswered = {one["input"] for one in catalogue.find(LIBRARY, "cup", top=None, answered=False)}
    asked = [one["input"] for one in catalogue.review(LIBRARY, count=1000)]
    assert set(asked) == unanswered == set(range(len(VECTORS))) - {0, 21, 100, 200}
    assert len(asked) == len(unanswered)


def test_a_few_reviewed_answers_part_a_class_from_its_look_alike():
    library = Library(np.concatenate([VECTORS, inputs("cup", 20, 200) + 0.4 * direction("mug")]))
    catalogue = taught()
    assert len(matches(catalogue, library, "cup")) > 30
    for _ in range(2):
        for question in catalogue.review(library, count=4, label="cup"):
            answer = catalogue.add if question["input"] in CUPS else catalogue.reject
            answer(library.vectors[[question["input"]]], question["label"])
    assert matches(catalogue, library, "cup") == list(CUPS)


@pytest.mark.parametrize("count", [0, 1, 5, 19, 20, 40])
def test_a_small_library_is_matched_rightly_too(count):
    vectors = np.concatenate([inputs("cup", 2, 100), strangers(40)])[:count]
    assert matches(taught(), vectors) == [0, 1][:count]
    assert len(taught().review(vectors, count=5)) == min(5, count)


def test_a_library_that_is_mostly_the_class_still_matches():
    vectors = np.concatenate([inputs("cup", 90, 100), strangers(10)])
    assert matches(taught(), vectors, "cup") == list(range(90))


def test_a_library_of_copies_gives_numbers():
    found = taught().find(np.repeat(strangers(1), 50, axis=0), top=None)
    assert [one["match"] for one in found] == [False] * 50
    assert all(0 <= one["score"] < 0.5 for one in found)


def test_what_cannot_be_searched_is_refused():
    for call, cause in [
        (lambda: Catalogue().find(LIBRARY), "no classes"),
        (lambda: taught().find(LIBRARY, "cub"), "cup"),
        (lambda: taught().find(np.ones((30, 3))), "width of 3"),
        (lambda: taught().find(np.full((30, WIDTH), np.nan)), "NaN"),
        (lambda: taught().find(LIBRARY, top=2.5), "`top` is 2.5"),
        (lambda: taught().review(LIBRARY, count=0), "`count` is 0"),
    ]:
        with pytest.raises(WarpeditError, match=cause):
            call()
