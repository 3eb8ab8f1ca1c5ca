"""Fitting any estimator, with reuse of a stored fit of the same data, parameters and code."""

from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

from faultlib.cache import Store, UncacheableError, compute_key, get_environment_key
from faultlib.core.labels import is_labeled
from faultlib.core.validation import InputError
from faultlib.models.base import Classifier, has_numeric_labels, validate_targets, validate_windows
from faultlib.models.saving import is_saveable, load_model


def fit_cached(model: Any, windows: Any, labels: Any, cache: str | PathLike[str] | None) -> Any:
    """Fit a copy of any estimator, or load the same fit from a directory.

    A fit is reused only for the same samples, labels, parameters and code. It is always recomputed
    with ``random_state=None``, and for an estimator that cannot be saved. `Relabeled` stores the
    fits of its inner model. If ``cache`` cannot be written, the fit is still returned.

    Parameters
    ----------
    model : estimator
        Not modified. An estimator from outside faultlib receives only the labelled windows, unless
        its attribute ``uses_unlabeled`` is true.
    windows : Windows or array, (window, channel, sample)
    labels : array, (window,)
        None where a window is unlabeled.
    cache : str, path or None
        The cache directory; with None, nothing is stored.

    Returns
    -------
    estimator
        The fitted copy.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(4096)
    >>> len(fl.fit_cached(fl.SpectrumClassifier(), windows, windows.labels, None).classes_)
    6
    """
    estimator = clone(model, safe=False)
    if hasattr(estimator, "_fit_with_cache"):
        return estimator._fit_with_cache(windows, labels, cache)
    if not isinstance(estimator, Classifier):
        return _fit_external_estimator(estimator, windows, labels)
    if cache is None or not is_saveable(estimator):
        return estimator.fit(windows, labels)

    windows = validate_windows(windows)
    labels = validate_targets(labels, len(windows))
    unfitted = clone(estimator)
    key = _compute_fit_key(unfitted, windows, labels)
    if key is None:
        return estimator.fit(windows, labels)
    store, name = Store(Path(cache).expanduser()), f"{type(estimator).__name__}-{key}.safetensors"
    parameters = estimator.get_params()
    build, device = parameters.get("build"), parameters.get("device", "auto")
    stored = store.load(name, lambda path: load_model(path, build, device=device))
    if stored is not None:
        return stored.set_params(**parameters)
    estimator.fit(windows, labels)
    # The user's code may have imported a module, or modified a value that it reads.
    if _compute_fit_key(unfitted, windows, labels) == key:
        with suppress(InputError):  # a user's network may have state that cannot be saved
            store.save(name, estimator.save)
    return estimator


def _compute_fit_key(estimator: Classifier, windows: Any, labels: np.ndarray) -> str | None:
    try:
        return compute_key(estimator, windows, labels, get_environment_key())
    except UncacheableError:
        return None


def _fit_external_estimator(estimator: Any, windows: Any, labels: Any) -> Any:
    """Fit another library's estimator, which may not treat None as unlabeled."""
    labels = validate_targets(labels, len(windows))
    labelled = is_labeled(labels)
    if not labelled.all() and not getattr(estimator, "uses_unlabeled", False):
        windows, labels = windows[labelled], labels[labelled]
    if has_numeric_labels(labels):
        # scikit-learn refuses numbers in an array of objects.
        labels = np.array(labels.tolist())
    estimator.fit(windows, labels)
    return estimator
