"""Linear probes on activations, each scored on examples that it was not fitted to."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from interp.data.labels import Labels, Numbers
from interp.data.splits import Fold
from interp.errors import InputError

Array = np.ndarray
Activations = Float[Array, "example feature"]

MAX_CLASSES = 100
_JITTER = 1e-9
"""Of an example's squared length. Without it, the inner products of centred examples have no Cholesky factor."""


@dataclass(frozen=True, eq=False)
class Probe:
    centre: Float[Array, " feature"]
    weights: Float[Array, "class feature"]
    offsets: Float[Array, " class"]
    classes: Int[Array, " class"]

    @classmethod
    def fit(cls, x: Activations, labels: Numbers) -> "Probe":
        """Logistic regression with scikit-learn's usual penalty.

        All features are divided by one number, their typical spread. A number for each would tilt the weights towards
        features that hardly vary, and they are to serve as a direction in the model's own space.
        """
        centre = x.mean(0, dtype=np.float64)
        classes, counts = np.unique(labels, return_counts=True)
        spread = float(np.sqrt(np.square(centred := x - centre).mean()))
        if spread <= 1e-6 * np.sqrt(np.square(centre).mean()) or len(classes) < 2:  # what varies is rounding
            return cls(centre, np.zeros((len(classes), len(centre))), counts, classes)
        weights, offsets = _regressed(centred / spread, labels)
        weights = weights / spread
        if len(classes) == 2:
            weights = np.r_[0 * weights, weights]
            offsets = np.r_[0, offsets]
        return cls(centre, weights, offsets, classes)

    def predict(self, x: Activations) -> Numbers:
        return self.classes[((x - self.centre) @ self.weights.T + self.offsets).argmax(1)]

    @property
    def directions(self) -> Float[Array, "rank feature"]:
        """Unit vectors from the first class towards each of the others. The probe reads only their span."""
        rows = self.weights[1:] - self.weights[0]
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)

    def part_read(self, x: Array) -> Array:
        return x @ np.linalg.pinv(self.directions, 1e-6) @ self.directions


def _regressed(x: Activations, labels: Numbers) -> tuple[Float[Array, "class feature"], Float[Array, " class"]]:
    """The penalised weights depend only on the examples' inner products. So few examples need as few features."""
    from scipy.linalg import solve_triangular
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    examples, features = x.shape
    is_wide = features > 2 * examples
    inputs = np.linalg.cholesky(x @ x.T + _JITTER * features * np.eye(examples)) if is_wide else x
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = LogisticRegression(solver="newton-cg").fit(inputs, labels)
    if not is_wide:
        return fitted.coef_, fitted.intercept_
    by_example = solve_triangular(inputs.T, fitted.coef_.T)
    return by_example.T @ x, fitted.intercept_


@dataclass(frozen=True, eq=False)
class CrossValidated:
    probes: list[Probe]
    """One for each fold, fitted to the other folds."""
    right: Bool[Array, " example"]

    @classmethod
    def of(
        cls, x: Activations, labels: Numbers, folds: Sequence[Fold], without: "CrossValidated | None" = None
    ) -> "CrossValidated":
        """With `without`, each fold's activations first lose the directions of that fold's probe."""
        probes = []
        right = np.zeros(len(labels), dtype=bool)
        for number, held in enumerate(folds):
            own = x if without is None else x - (old := without.probes[number]).part_read(x - old.centre)
            probes.append(Probe.fit(own[~held], labels[~held]))
            right[held] = probes[-1].predict(own[held]) == labels[held]
        return cls(probes, right)


def inner_scores(x: Activations, labels: Numbers, folds: Sequence[Fold]) -> Int[Array, " fold"]:
    """For each fold, a score by which to choose among places that owes nothing to the fold's own examples.

    It is the number of right answers in the two neighbouring folds, from probes fitted to neither them nor it.
    """
    scores = np.zeros(len(folds), dtype=int)
    for first in range(len(folds)):
        second = (first + 1) % len(folds)
        fitting = ~(folds[first] | folds[second])
        right = Probe.fit(x[fitting], labels[fitting]).predict(x) == labels
        scores[first] += right[folds[second]].sum()
        scores[second] += right[folds[first]].sum()
    return scores


def check_labels(labels: Labels) -> None:
    classes = len(labels.classes)
    count = len(labels.numbers)
    if classes < 2:
        raise InputError(
            f"the column {labels.column} is {labels.classes[0]!r} in every example; a probe needs two values"
        )
    if classes > min(MAX_CLASSES, count / 2):
        raise InputError(
            f"the column {labels.column} has {classes:,} different values in {count:,} examples. A probe tells up to "
            f"{MAX_CLASSES} classes apart, each with several examples; put numbers into bins first, as with pandas.qcut"
        )
