import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_estimator

from tests.catalogue.clusters import HEADS, PROBES, cluster, labelled, taught
from warpedit.sklearn import CatalogueClassifier


@pytest.mark.parametrize("head", HEADS)
def test_it_passes_scikit_learns_checks(head):
    outcomes = check_estimator(CatalogueClassifier(head), on_fail=None, on_skip=None)
    assert [(one["check_name"], one["exception"]) for one in outcomes if one["status"] == "failed"] == []
    assert sum(one["status"] == "passed" for one in outcomes) > 40


def test_partial_fit_takes_new_classes_and_gives_the_catalogues_scores():
    classifier = CatalogueClassifier().fit(*labelled(["pen", "key"]))
    classifier.partial_fit(*labelled(["cup"]), classes=["mug"])
    assert classifier.classes_.tolist() == ["cup", "key", "mug", "pen"]
    assert classifier.predict(cluster("cup", 2, 50)).tolist() == ["cup", "cup"]
    expected = np.insert(taught(names=["cup", "key", "pen"]).probabilities(PROBES), 2, 0, axis=1)
    np.testing.assert_allclose(classifier.predict_proba(PROBES), expected, atol=1e-4)
