"""A catalogue as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from warpedit.catalogue.catalogue import Catalogue


class CatalogueClassifier(ClassifierMixin, BaseEstimator):
    """A few-shot classifier of vectors, to which `partial_fit` can add classes at any time.

    Learning in parts gives the same classifier as learning everything at once.

    Args:
        head: "whitened", "logistic", "prototype" or "gkeal", as for `Catalogue`.

    Attributes:
        classes_: The labels, sorted. They are the columns of `predict_proba`.
        catalogue_: The `Catalogue` that answers. Its classes are named by the order in which their labels came.
    """

    def __init__(self, head: str = "whitened") -> None:
        self.head = head

    def fit(self, X: Any, y: Any) -> Self:
        """Learn these examples and no others.

        Args:
            X: (count, width).
            y: (count,): the label of each.
        """
        if hasattr(self, "catalogue_"):
            del self.catalogue_
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn more examples, of known classes or of new ones.

        Args:
            X: (count, width).
            y: (count,): the label of each.
            classes: Labels that are to be in `classes_` even before they have an example. It is never required.
        """
        first = not self.__sklearn_is_fitted__()
        X, y = validate_data(self, X, y, reset=first)
        check_classification_targets(y)
        catalogue = Catalogue(self.head) if first else self.catalogue_
        known = [] if first else [self.classes_]
        all_classes = unique_labels(y, *known, *([] if classes is None else [np.asarray(classes)]))
        labels = list(dict.fromkeys([*([] if first else self._labels), *y.tolist()]))
        rows = {label: row for row, label in enumerate(labels)}
        ids = [f"{catalogue.session}-{row}" for row in range(len(X))]  # so that equal vectors all count
        catalogue.add(X, [rows[label] for label in y.tolist()], ids)
        self.catalogue_: Catalogue = catalogue
        self.classes_: np.ndarray = all_classes
        self._labels: list[Any] = labels
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities (count, classes) of vectors `X` (count, width), in the order of `classes_`."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False)
        probabilities = np.zeros((len(X), len(self.classes_)))
        probabilities[:, np.searchsorted(self.classes_, self._labels)] = self.catalogue_.probabilities(X)
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label (count,) of each of the vectors `X` (count, width)."""
        columns = self.predict_proba(X).argmax(1)
        return self.classes_[columns]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "catalogue_")
