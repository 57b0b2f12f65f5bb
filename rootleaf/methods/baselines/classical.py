"""The baselines that scikit-learn has."""

import itertools
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from rootleaf.methods.baselines.problem import Outcome, Problem

_COMPONENTS = 200
_SVM_TUNING_IMAGES = 8000  # a fit's time grows with the square


def _rows(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), -1).astype(np.float32)


def _standardised(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    scaler = StandardScaler(copy=False)
    return scaler.fit_transform(_rows(problem.images)), scaler.transform(_rows(problem.scored))


def _tuned(problem: Problem, model: Any, name: str, values: list[float]) -> Outcome:
    (x, scored), y, cut = _standardised(problem), problem.labels, problem.cut
    value = problem.best(
        values,
        lambda value: model.set_params(**{name: value}).fit(x[:cut], y[:cut]).predict(x[cut:]),
    )
    return Outcome(model.set_params(**{name: value}).fit(x, y).predict(scored), {name: value})


def softmax(problem: Problem) -> Outcome:
    # scikit-learn's C multiplies a sum over images, so the range follows their number.
    values = [float(f"{c / len(problem.labels):.1g}") for c in (1, 5, 25, 125)]
    model = LogisticRegression(max_iter=1000, tol=1e-3)
    if "alpha" in model.get_params():  # scikit-learn 1.10's name for 1 / C
        return _tuned(problem, model, "alpha", [1 / value for value in values])
    return _tuned(problem, model, "C", values)


def linear_svm(problem: Problem) -> Outcome:
    """One against the rest, by averaged SGD: liblinear takes hours on 50,000 dense images."""
    model = SGDClassifier(max_iter=10, tol=None, average=True, n_jobs=-1, random_state=0)
    return _tuned(problem, model, "alpha", [1.0, 0.1, 0.01])


def rbf_svm(problem: Problem) -> Outcome:
    x, y, cut = _rows(problem.images), problem.labels, problem.cut
    pca = PCA(min(_COMPONENTS, *x.shape), random_state=0)
    x, scored = pca.fit_transform(x), pca.transform(_rows(problem.scored))
    unit, some = 1 / (x.var(0).sum() or 1), min(cut, _SVM_TUNING_IMAGES)

    def model(setting: tuple[float, float]) -> Any:
        return SVC(C=setting[0], gamma=setting[1] * unit, cache_size=1000)

    setting = problem.best(
        itertools.product((3.0, 10.0), (0.5, 1.0, 2.0)),
        lambda setting: model(setting).fit(x[:some], y[:some]).predict(x[cut:]),
    )
    settings = {"C": setting[0], "gamma_times_variance": setting[1]}
    return Outcome(model(setting).fit(x, y).predict(scored), settings)
