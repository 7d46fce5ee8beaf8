"""`fit` as a scikit-learn estimator. It needs the `sklearn` extra."""

from typing import Any, Literal

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from metajax.apps.classifier.fitting import fit
from metajax.data.inputs.columns import Columns
from metajax.data.inputs.tables import is_frame


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """`mj.fit` for scikit-learn. A DataFrame may have categories and blanks. `classifier_` is the result."""

    def __init__(
        self,
        priors: Literal["observed", "equal"] = "observed",
        embeddings: bool = False,
        columns: Columns | None = None,
    ) -> None:
        self.priors, self.embeddings, self.columns = priors, embeddings, columns

    def fit(self, X: Any, y: Any) -> "FewShotClassifier":
        if y is None:
            raise ValueError("FewShotClassifier requires y to be passed, but the target y is None.")
        X, y = self._validated(X, reset=True), column_or_1d(y, warn=True)
        check_consistent_length(X, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("A classifier needs at least two classes, but y has one class.")
        self.classifier_ = fit(X, codes, priors=self.priors, embeddings=self.embeddings, columns=self.columns)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        probabilities = self.classifier_.predict(self._validated(X, reset=False)).probabilities
        probabilities = probabilities[:, np.argsort(np.array(self.classifier_.names, int))].astype(float)
        return probabilities / probabilities.sum(1, keepdims=True)  # to float64's precision

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def _validated(self, X: Any, reset: bool) -> Any:
        named = is_frame(X) and all(isinstance(name, str) for name in X.columns)
        if named and (reset or hasattr(self, "feature_names_in_")):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_data(self, X, reset=reset, ensure_all_finite=self.embeddings or "allow-nan")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = not self.embeddings
        return tags
