"""The base class of all models: input and label validation, channel scaling and prediction."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, column_or_1d

from faultlib.core.dataset import Windows
from faultlib.core.labels import (
    get_classes,
    get_labels_at_level,
    is_labeled,
    validate_label,
    validate_labels,
)
from faultlib.core.levels import find_inconvertible_units
from faultlib.core.recording import get_channel_indices, validate_samples
from faultlib.core.validation import InputError, format_list, validate_integer
from faultlib.models.saving import save_model
from faultlib.spectra.power import compute_log_spectrum

ModelInput = Windows | np.ndarray
# Converts the natural logarithm of a power to decibels.
DB_PER_LOG_POWER = 10 / math.log(10)
# Minimum samples per window. HB-SC-MCCNN's four pooling layers reduce this length to 2.
_MIN_WINDOW_LENGTH = 32
# Welch frame length in `spectrum_shape`. It is short, so that short windows average many.
_SHAPE_FRAME_LENGTH = 128
# Relative difference below which two sample rates differ only by rounding.
_RATE_TOLERANCE = 1e-4
# Samples per channel that are loaded and scaled at once. This bounds memory use.
_CHUNK_SAMPLE_COUNT = 2**16


class UnfittedError(InputError, NotFittedError):
    """A model was used before `fit`. scikit-learn's tools catch it as `NotFittedError`."""


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn classifier of windows.

    Subclasses implement `_fit_stages`, `_compute_embedding` and `_compute_probabilities`.
    `HBSCMCCNN` documents the parameters. Fitted attributes, whose names end in an underscore, are
    saved under their names, so renaming one changes the file format.
    """

    channels: Any = None
    keep_amplitude: Any = False

    # Whether `fit` accepts unlabeled windows. Grids pass them only if this is true.
    uses_unlabeled = True
    # The scikit-learn name of the distance metric for the rows of `transform`.
    metric: ClassVar[str] = "euclidean"
    # Whether prediction accepts a window length other than the training length.
    _accepts_any_length = True
    # The value of each parameter that is missing from older saved files.
    _legacy_defaults: ClassVar[dict[str, Any]] = {}

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the model to windows and their labels.

        Parameters
        ----------
        X : Windows or array, (window, channel, sample)
        y : array, (window,)
            Class names or integers; None, NaN and "" mean unlabeled. An integer carries no
            information on health or on the class hierarchy. ``X.labels`` is never read.

        Returns
        -------
        self
        """
        for _ in self.staged_fit(X, y, stages=1):
            pass
        return self

    def staged_fit(self, X: Any, y: Any, *, stages: int = 10) -> Iterator[float]:
        """Fit in stages. The model can predict after each stage, as a learning curve requires.

        Parameters
        ----------
        X, y
            As for `fit`.
        stages : int
            The number of equally long training stages of a network. Other models have one stage.

        Yields
        ------
        float
            The completed fraction of the training, up to 1.
        """
        X = validate_windows(X)
        labels = validate_targets(y, len(X))
        labeled = is_labeled(labels)
        if not labeled.any():
            raise InputError(
                f"All {len(X)} windows are unlabeled. Label at least 1, for example as 'normal'."
            )
        self._clear_fitted_attributes()
        try:
            self._fit_input(X, labels)
            targets = np.full(len(X), -1)
            targets[labeled] = np.searchsorted(self.classes_, labels[labeled])
            yield from self._fit_stages(X, targets, validate_integer("stages", stages))
        except (Exception, KeyboardInterrupt):
            # A partially trained model must not count as fitted.
            self._clear_fitted_attributes()
            raise

    def transform(self, X: Any) -> np.ndarray:
        """Compute the embedding of each window.

        Parameters
        ----------
        X : Windows or array, (window, channel, sample)

        Returns
        -------
        array, (window, feature)
            The attribute ``metric`` names the distance metric for these rows.
        """
        return self._map_scaled_chunks(self._compute_embedding, self._validate_input(X))

    def spectrum_shape(self, X: Any) -> np.ndarray:
        """Compute the log power spectrum of the model's channels, after the model's scaling.

        Parameters
        ----------
        X : Windows or array, (window, channel, sample)

        Returns
        -------
        array, (window, feature)
            The Euclidean distance between two rows is their RMS difference in dB.
        """
        log_power = self._map_scaled_chunks(
            lambda x: compute_log_spectrum(x, _SHAPE_FRAME_LENGTH), self._validate_input(X)
        )
        return log_power * np.float32(DB_PER_LOG_POWER / np.sqrt(log_power.shape[1]))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class for each window.

        Parameters
        ----------
        X : Windows or array, (window, channel, sample)

        Returns
        -------
        array, (window, class)
            The columns are in the order of ``classes_``, and each row sums to 1.
        """
        X = self._validate_input(X)
        probabilities = self._map_scaled_chunks(self._compute_probabilities, X).astype(float)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the natural logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any, level: int | None = None) -> np.ndarray:
        """Predict the most probable class of each window.

        Parameters
        ----------
        X : Windows or array, (window, channel, sample)
            With the sample rate and channels of training. Named channels may be in any order.
        level : int, optional
            Return the class's ancestor at this hierarchy level: 1 gives ``normal`` or ``fault``.

        Returns
        -------
        array, (window,)
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        if level is None:
            return self.classes_[class_indices]
        if has_numeric_labels(self.classes_):
            raise InputError(
                f"level is {level!r}, but the model's classes are numbers, which have no levels. "
                "Fit it on class names, such as 'normal' and 'inner'."
            )
        return get_labels_at_level(self.classes_, validate_integer("level", level))[class_indices]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy on the labeled windows. `faultlib.score` gives more metrics.

        Parameters
        ----------
        X, y
            As for `fit`.
        sample_weight : array, (window,), optional

        Returns
        -------
        float
            From 0 to 1.
        """
        labels = validate_targets(y, len(X))
        weights = np.where(is_labeled(labels), 1.0 if sample_weight is None else sample_weight, 0)
        if not weights.any():
            raise InputError(f"All {len(X)} windows are unlabeled; a score needs at least 1 label.")
        predicted = self.predict(X)
        if has_numeric_labels(labels) != has_numeric_labels(self.classes_):
            raise InputError(
                f"The labels are {format_list(get_classes(labels))}, but the model's classes are "
                f"{format_list(self.classes_.tolist())}. Pass labels of the type used in training."
            )
        return float(np.average(predicted == labels, weights=weights))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted model to one safetensors file, which `faultlib.load_model` reads."""
        self._require_fitted()
        save_model(self, path)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    @property
    def n_features_in_(self) -> int:
        """The number of channels, under scikit-learn's name for the size of the second axis."""
        return self.n_channels_

    @property
    def _class_names(self) -> np.ndarray:
        """``classes_`` as strings. An integer class is named ``class <integer>``."""
        if has_numeric_labels(self.classes_):
            return np.array([f"class {number}" for number in self.classes_], dtype=object)
        return self.classes_

    @property
    def _used_channel_names(self) -> list[str]:
        """The names of the model's channels; empty if the training windows had no names."""
        names = self.channel_names_
        return [names[index] for index in self.used_channels_] if names else []

    def _fit_stages(self, X: ModelInput, targets: np.ndarray, stage_count: int) -> Iterator[float]:
        """Fit to ``targets``, the indices into ``classes_`` or -1, and yield after each stage."""
        raise NotImplementedError

    def _compute_embedding(self, x: np.ndarray) -> np.ndarray:
        """Return (window, feature) for a chunk of scaled windows."""
        raise NotImplementedError

    def _compute_probabilities(self, x: np.ndarray) -> np.ndarray:
        """Return (window, class) for a chunk of scaled windows."""
        raise NotImplementedError

    def _fit_input(self, X: ModelInput, labels: np.ndarray) -> None:
        """Store the classes, the format of the training windows, and the channels' scaling."""
        names = getattr(X, "channels", None)
        label_dtype = None if has_numeric_labels(labels) else object
        self.classes_ = np.array(get_classes(labels), dtype=label_dtype)
        self.fs_: Any = getattr(X, "fs", None)
        self.channel_names_ = list(names) if names else None
        self.n_channels_, self.length_ = X.shape[1:]
        self.simulated_ = getattr(X, "simulated", False)

        self.used_channels_ = resolve_channels(self.channels, X)
        if not self.used_channels_:
            raise InputError("channels is empty; name at least 1, or pass None for all.")
        if isinstance(self.keep_amplitude, bool | np.bool_ | None):
            self.kept_channels_ = np.full(len(self.used_channels_), bool(self.keep_amplitude))
        else:
            amplitude_channels = resolve_channels(self.keep_amplitude, X)
            self.kept_channels_ = np.isin(self.used_channels_, amplitude_channels)
        self.offset_ = np.zeros(len(self.used_channels_))
        self.spread_ = np.zeros(len(self.used_channels_))
        # The units of offset_ and spread_: "" for a channel without one, or empty if none has one.
        self.kept_units_: list[str] = []
        if self.kept_channels_.any():
            if units := getattr(X, "units", None):
                used_units = [units[index] for index in self.used_channels_]
                self.kept_units_ = np.where(self.kept_channels_, used_units, "").tolist()
            X = self._convert_units(X, self.used_channels_)
            self.offset_, self.spread_ = _compute_mean_and_std(X, self.used_channels_)

    def _validate_input(self, X: Any) -> ModelInput:
        """Return ``X`` if its sample rate, channels and length match those of training."""
        self._require_fitted()
        X = validate_windows(X)
        fs = getattr(X, "fs", None)
        names = getattr(X, "channels", None)
        if fs and self.fs_ and not is_equal_rate(fs, self.fs_):
            raise InputError(
                f"The windows are sampled at {fs:g} Hz, but the model was fitted at "
                f"{self.fs_:g} Hz. Resample with data.windows({self.length_}, fs={self.fs_:g})."
            )
        if names and self.channel_names_:
            if not set(self._used_channel_names) <= set(names):
                raise InputError(
                    f"The windows have the channels {format_list(names)}, but the model was "
                    f"fitted on {format_list(self._used_channel_names)}. If these are the same "
                    "sensors in the same order, pass windows.data, which has no channel names."
                )
        elif X.shape[1] != self.n_channels_:
            raise InputError(
                f"The windows have {X.shape[1]} channels, but the model was fitted on "
                f"{self.n_channels_}. Select the same channels with "
                "data.windows(..., channels=...)."
            )
        if not self._accepts_any_length and X.shape[2] != self.length_:
            raise InputError(
                f"The windows have {X.shape[2]} samples, but the model was fitted on "
                f"{self.length_}. Use data.windows({self.length_})."
            )
        return X

    def _get_channel_indices(self, X: ModelInput) -> list[int]:
        """Return the indices in ``X`` of the model's channels, by name if both have names."""
        if getattr(X, "channels", None) and self.channel_names_:
            return resolve_channels(self._used_channel_names, X)
        return self.used_channels_

    def _convert_units(self, X: ModelInput, channels: list[int]) -> ModelInput:
        """Return ``X`` with those of the model's ``channels`` that keep amplitude in its units."""
        if not isinstance(X, Windows) or not any(self.kept_units_):
            return X
        targets = [""] * X.shape[1]
        for channel, unit in zip(channels, self.kept_units_, strict=True):
            targets[channel] = unit
        for index in np.unique(X.recording).tolist():
            recording = X.recordings[index]
            if inconvertible := find_inconvertible_units(recording.units or (), targets):
                raise InputError(
                    f"Recording {recording.name or index} is in {format_list(inconvertible)}, "
                    f"which cannot be converted to {format_list(inconvertible.values())}, the unit "
                    "in which the model uses the amplitude. Correct units, convert volts with "
                    "mv_per_g, or fit with keep_amplitude=False."
                )
        return replace(X, units=tuple(targets))

    def _scale_windows(self, X: ModelInput) -> np.ndarray:
        """Return the model's channels in training order, at zero mean and unit variance.

        Each window is scaled by its own statistics. Channels in ``keep_amplitude`` are instead
        converted to the units of training, and scaled by the statistics of all training windows.
        """
        channels = self._get_channel_indices(X)
        x = np.asarray(self._convert_units(X, channels))[:, channels].astype(float)
        keeps_amplitude = self.kept_channels_[:, None]
        x -= np.where(keeps_amplitude, self.offset_[:, None], x.mean(axis=2, keepdims=True))
        std = np.where(keeps_amplitude, self.spread_[:, None], x.std(axis=2, keepdims=True))
        return (x / np.where(std > 0, std, 1)).astype(np.float32)

    def _map_scaled_chunks(
        self, function: Callable[[np.ndarray], np.ndarray], X: ModelInput
    ) -> np.ndarray:
        """Apply ``function`` to each chunk of scaled windows, and concatenate the results."""
        return np.concatenate([function(self._scale_windows(chunk)) for chunk in iter_chunks(X)])

    def _require_fitted(self) -> None:
        if not hasattr(self, "classes_"):
            raise UnfittedError(
                f"This {type(self).__name__} is not fitted. Call fit(windows, labels) first."
            )

    def _clear_fitted_attributes(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)


def validate_windows(X: Any) -> ModelInput:
    """Return `Windows` unchanged, and any other input as a (window, channel, sample) array."""
    if not isinstance(X, Windows):
        if hasattr(X, "recordings") or hasattr(X, "fs"):
            raise InputError(
                f"Models take windows, not a {type(X).__name__}. Pass data.windows(...), or "
                "fl.Dataset([recording]).windows(...)."
            )
        if issparse(X):
            raise InputError("X is a sparse matrix; pass a dense (window, channel, sample) array.")
        X = validate_samples(X, "X")
    if len(X.shape) != 3 or len(X) == 0 or X.shape[2] < _MIN_WINDOW_LENGTH:
        raise InputError(
            f"X has shape {X.shape}, but must be (window, channel, sample), with at least 1 window "
            f"of {_MIN_WINDOW_LENGTH} samples. Reshape your data: for one channel, pass "
            "X[:, None, :]."
        )
    return X


def validate_targets(y: Any, window_count: int) -> np.ndarray:
    """Return ``y`` as an object array of only names or only integers, with None for unlabeled.

    scikit-learn's meta-estimators encode class names as integers. Every integer is a class,
    including -1.
    """
    if y is None:
        # scikit-learn's estimator checks require this wording.
        raise InputError(
            "The model requires y to be passed, but the target y is None. Pass windows.labels, "
            "or your own labels."
        )
    labels = np.asarray(y, dtype=object)
    if labels.shape == (window_count, 1):
        labels = column_or_1d(labels, warn=True)
    if labels.shape != (window_count,) or not has_numeric_labels(labels):
        return validate_labels(labels, window_count)
    return np.array([_validate_numeric_label(label) for label in labels], dtype=object)


def _validate_numeric_label(label: Any) -> Any:
    """Return ``label`` if it is an integer, or None if it is missing."""
    if not _is_number(label):
        if validate_label(label) is not None:
            raise InputError(f"The labels mix numbers with names, such as {label!r}. Use names.")
        return None
    if not float(label).is_integer():
        raise InputError(
            f"A label is {label!r}, which is continuous. Pass class names or integers."
        )
    return label


def has_numeric_labels(labels: Any) -> bool:
    """Return whether the labels or classes are numbers instead of names."""
    return any(map(_is_number, labels))


def _is_number(label: Any) -> bool:
    """Return whether ``label`` is a number other than NaN, which means unlabeled."""
    return isinstance(label, Real | np.bool_) and not math.isnan(label)


def resolve_channels(selection: Any, X: ModelInput) -> list[int]:
    """Return the indices in ``X`` of ``selection``, which has names or indices; all if None."""
    if selection is None:
        return list(range(X.shape[1]))
    return get_channel_indices(selection, getattr(X, "channels", None), X.shape[1])


def is_equal_rate(fs: float, other_fs: float) -> bool:
    """Return whether two sample rates are equal up to rounding."""
    return bool(np.isclose(fs, other_fs, rtol=_RATE_TOLERANCE))


def iter_chunks(X: ModelInput) -> Iterator[ModelInput]:
    """Yield consecutive slices of ``X`` with about `_CHUNK_SAMPLE_COUNT` samples per channel."""
    chunk_size = max(1, _CHUNK_SAMPLE_COUNT // X.shape[2])
    return (X[start : start + chunk_size] for start in range(0, len(X), chunk_size))


def subsample_evenly(items: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most ``max_count`` items, at a constant stride from the first."""
    return items[:: math.ceil(len(items) / max_count)]


def _compute_mean_and_std(X: ModelInput, channels: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean and standard deviation over the samples of all windows."""
    means, variances = [], []
    for chunk in iter_chunks(X):
        x = np.asarray(chunk)[:, channels].astype(float)
        means.extend(x.mean(axis=2))
        variances.extend(x.var(axis=2))
    total_variance = np.mean(variances, axis=0) + np.var(means, axis=0)
    return np.mean(means, axis=0), np.sqrt(total_variance)
