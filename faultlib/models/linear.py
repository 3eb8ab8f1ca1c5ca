"""The classifiers that use logistic regression. None of them imports torch.

`SpectrumClassifier` uses the power spectrum. `OrderClassifier` combines that with features at the
bearing's fault orders, and is the base class of `CyclicClassifier` and `CyclicNet`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, ClassVar

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances_argmin_min, roc_auc_score
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController

from faultlib.core.dataset import Windows
from faultlib.core.labels import PARTS, is_normal, tokenize_label
from faultlib.core.validation import InputError, format_list, validate_positive
from faultlib.models.base import (
    DB_PER_LOG_POWER,
    Classifier,
    ModelInput,
    is_equal_rate,
    validate_windows,
)
from faultlib.spectra.features import (
    FEATURE_PARAMETERS,
    PORTABLE_FEATURES,
    STRENGTH_FEATURES,
    FeatureFunction,
    compute_engineered_features,
    compute_order_features,
    compute_profile_edges,
    group_by_kinematics,
)
from faultlib.spectra.power import DEFAULT_FRAME_LENGTH, compute_log_spectrum
from faultlib.spectra.wsc import get_default_max_cyclic_hz

_THREAD_POOLS = ThreadpoolController()


# Logistic regression


def _fit_logistic(
    features: np.ndarray, targets: np.ndarray, C: float, *, balanced: bool = False
) -> np.ndarray:
    """Fit a logistic regression to ``features``, (window, ...), flattened per window.

    ``balanced`` weights the classes equally and standardizes the features. Returns the weights
    (feature + 1, class) for the unscaled features; the last row is the intercept.
    """
    features = features.reshape(len(features), -1).astype(float)
    class_count = targets.max() + 1
    weights = np.zeros((features.shape[1] + 1, class_count))
    if class_count == 1:
        return weights
    scaler = StandardScaler(with_std=balanced).fit(features)
    class_weight = "balanced" if balanced else None
    regression = LogisticRegression(C=C, class_weight=class_weight, max_iter=2000)
    # For matrices this small, BLAS threading costs more time than it saves.
    with _THREAD_POOLS.limit(limits=1):
        regression.fit(scaler.transform(features), targets)
    slopes = regression.coef_ / scaler.scale_ if balanced else regression.coef_
    intercepts = regression.intercept_ - slopes @ scaler.mean_
    # For two classes, scikit-learn returns only the weights of the second.
    weights[:, -len(slopes) :] = np.vstack([slopes.T, intercepts])
    return weights


def _compute_logits(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the logits (window, class) for ``weights`` from `_fit_logistic`."""
    return features.reshape(len(features), -1) @ weights[:-1] + weights[-1]


# The power spectrum baseline


@dataclass(kw_only=True, eq=False, repr=False)
class SpectrumClassifier(Classifier):
    """Logistic regression on Welch's log power spectrum: the baseline of every comparison.

    It readily identifies individual bearings, so a model's score on a split is informative only
    if it exceeds this baseline's.

    Parameters
    ----------
    C : float
        The inverse regularization strength.
    channels, keep_amplitude
        As for `HBSCMCCNN`.

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.rigs.flywheel(n_bearings=2).windows(4096))
    >>> fl.SpectrumClassifier().fit(train, train.labels).predict_proba(test[:3]).shape
    (3, 6)
    """

    C: float = 1.0

    def _fit_stages(self, X: ModelInput, targets: np.ndarray, stage_count: int) -> Iterator[float]:
        X, targets = X[targets >= 0], targets[targets >= 0]
        log_power = self._map_scaled_chunks(compute_log_spectrum, X)
        self.weights_ = _fit_logistic(
            log_power, targets, validate_positive("C", self.C), balanced=True
        )
        yield 1.0

    def _compute_embedding(self, x: np.ndarray) -> np.ndarray:
        return compute_log_spectrum(x)

    def _compute_probabilities(self, x: np.ndarray) -> np.ndarray:
        return softmax(_compute_logits(compute_log_spectrum(x), self.weights_), axis=1)


# The mixture of a portable and a local regression

# Converts log power to log amplitude, which is the scale of the other features.
SPECTRUM_WEIGHT = 0.5
# The sample rate assumed for a plain array. Any constant gives consistent features.
_ARRAY_FS = 12_000.0
# Maximum number of training spectra that are stored as exemplars. This bounds the model's size.
_MAX_EXEMPLAR_COUNT = 400
# Limits on the RMS distance to the nearest exemplar. Up to the first, a window comes from a
# training bearing or a similar one. Beyond the second, its spectrum does not predict its class.
_IN_DISTRIBUTION_DB, _OUT_OF_DISTRIBUTION_DB = 2.5, 4.0
# The variance of the logarithm of Welch's estimate, times its number of half-overlapping frames.
_WELCH_LOG_VARIANCE = 1.1
# Two classes that the portable logits separate with a lower AUROC are left to the local model.
_MIN_SEPARABLE_AUROC = 0.8
# A class with this training recall from the portable logits needs no spectrum, so no fixed rate.
_MIN_PORTABLE_RECALL = 0.99
# The candidates for the local model's inverse temperature, and the cross-validation fold count.
_INVERSE_TEMPERATURES = np.geomspace(0.05, 4, 30)
_FOLD_COUNT = 3
# Lower limit on log probabilities, so that no group of classes sums to 0.
_MIN_LOG_PROBABILITY = -200


@dataclass(kw_only=True, eq=False, repr=False)
class OrderClassifier(Classifier):
    """A mixture of two logistic regressions.

    The *portable* regression uses features at the bearing's fault orders, which are comparable
    across bearings, speeds, sample rates and rigs. The *local* regression also uses the power
    spectrum and a coarse cyclic spectrum. Its mixture weight increases as a window's spectrum
    approaches a training spectrum, and it always separates the classes that the portable
    regression confuses. Unless every labeled window has a speed and bearings, only the local
    regression is used.

    Subclasses select each regression's features, and define a prior for classes named after a part.
    """

    C: float = 0.3
    order_tracking: bool = True
    random_state: int | None = 0

    @property
    def _feature_function(self) -> FeatureFunction:
        """The function that maps windows to order features."""
        return compute_engineered_features

    def _select_portable_features(self, features: np.ndarray) -> np.ndarray:
        """Return the portable regression's input, from the order features."""
        raise NotImplementedError

    def _select_local_features(self, features: np.ndarray, log_power: np.ndarray) -> np.ndarray:
        """Return the local regression's input, from the order features and the log spectrum."""
        raise NotImplementedError

    def _compute_prior_logits(self, features: np.ndarray) -> np.ndarray:
        """Return the logits (window, class) from the evidence for the parts in each class name."""
        raise NotImplementedError

    def _fit_stages(self, X: ModelInput, targets: np.ndarray, stage_count: int) -> Iterator[float]:
        X, targets = X[targets >= 0], targets[targets >= 0]
        C = validate_positive("C", self.C)
        self.in_orders_ = has_orders(X)
        features, log_power = self._compute_features(X)
        # The logarithm of each class's frequency.
        self.log_shares_ = np.log(np.bincount(targets) / len(targets))
        portable_logits = np.tile(self.log_shares_, (len(X), 1))
        if self.in_orders_:
            portable_features = self._select_portable_features(features)
            self.portable_weights_ = _fit_logistic(portable_features, targets, C)
            portable_logits = self._compute_portable_logits(features)
            # The group index of each class.
            self.kinds_ = _group_confused_classes(portable_logits, targets)
            self.any_rate_ = self._is_portable_model_sufficient(portable_logits, targets)
            self.exemplars_ = log_power[self._sample_exemplar_indices(targets)]
        local_features = self._select_local_features(features, log_power)
        self.local_weights_ = _fit_logistic(local_features, targets, C)
        # The portable logits already include the class frequencies.
        self.local_weights_[-1] -= self.log_shares_
        self.local_weights_ *= _select_inverse_temperature(
            local_features, targets, C, portable_logits, _assign_folds(X, targets)
        )
        yield 1.0

    def _is_portable_model_sufficient(self, logits: np.ndarray, targets: np.ndarray) -> bool:
        """Return whether the portable ``logits`` identify every class without the spectrum."""
        recall = np.bincount(targets, logits.argmax(axis=1) == targets) / np.bincount(targets)
        healthy = [is_normal(name) for name in self._class_names]
        identified = self._part_membership.any(axis=0) | (recall >= _MIN_PORTABLE_RECALL) | healthy
        is_separable = len(set(self.kinds_)) == len(self.kinds_)
        return bool(identified.all()) and is_separable

    def _sample_exemplar_indices(self, targets: np.ndarray) -> np.ndarray:
        """Return random window indices, with approximately equal counts per class."""
        draws = np.random.default_rng(self.random_state).random(len(targets))
        return np.argsort(draws * np.bincount(targets)[targets])[:_MAX_EXEMPLAR_COUNT]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each of ``classes_``, (window, class)."""
        X = self._validate_input(X)
        features, log_power = self._compute_features(X)
        local_features = self._select_local_features(features, log_power)
        local_logits = _compute_logits(local_features, self.local_weights_)
        if not self.in_orders_:
            return softmax(local_logits + self.log_shares_, axis=1)
        portable_logits = self._compute_portable_logits(features)
        fs = getattr(X, "fs", 0)
        if not is_equal_rate(fs, self.fs_):
            if not self.any_rate_:
                raise InputError(
                    f"The windows are sampled at {fs:g} Hz, but the model identifies some classes "
                    f"by their spectra and was fitted at {self.fs_:g} Hz. Resample with "
                    f"data.windows({self.length_}, fs={self.fs_:g})."
                )
            return softmax(portable_logits, axis=1)
        weight = self._compute_mixture_weight(log_power, X.shape[2])[:, None]
        joint = softmax(portable_logits + local_logits, axis=1)
        grouped = self._compute_grouped_probabilities(portable_logits, local_logits)
        return weight * joint + (1 - weight) * grouped

    def _compute_mixture_weight(self, log_power: np.ndarray, length: int) -> np.ndarray:
        """Return (window,): 1 for a log spectrum near an exemplar, and 0 for one far from all."""
        distance = pairwise_distances_argmin_min(log_power, self.exemplars_)[1]
        # Both spectra are estimates, so their variance is subtracted from the squared distance.
        frame_counts = [
            max(2 * size // DEFAULT_FRAME_LENGTH - 1, 1) for size in (self.length_, length)
        ]
        variance = sum(_WELCH_LOG_VARIANCE / count for count in frame_counts)
        mean_square = (distance**2 / log_power.shape[1] - variance).clip(0)
        distance_db = DB_PER_LOG_POWER * np.sqrt(mean_square)
        return np.interp(distance_db, [_IN_DISTRIBUTION_DB, _OUT_OF_DISTRIBUTION_DB], [1, 0])

    def _compute_grouped_probabilities(
        self, portable_logits: np.ndarray, local_logits: np.ndarray
    ) -> np.ndarray:
        """Return P_portable(group) * P_local(class | group), for out-of-distribution spectra."""
        same_group = self.kinds_[:, None] == self.kinds_
        group_probabilities = softmax(portable_logits, axis=1) @ same_group
        log_local = log_softmax(local_logits + self.log_shares_, axis=1)
        local_probabilities = np.exp(log_local.clip(_MIN_LOG_PROBABILITY))
        return group_probabilities * local_probabilities / (local_probabilities @ same_group)

    def _compute_portable_logits(self, features: np.ndarray) -> np.ndarray:
        logits = _compute_logits(self._select_portable_features(features), self.portable_weights_)
        return logits + self._compute_prior_logits(features)

    def _compute_features(self, X: ModelInput) -> tuple[np.ndarray, np.ndarray]:
        """Return the order features and the log power spectrum, (window, frequency)."""
        return self._compute_order_features(X), self._map_scaled_chunks(compute_log_spectrum, X)

    def _compute_order_features(self, X: ModelInput) -> np.ndarray:
        """Return the order features of the model's channels, (window, channel, feature)."""
        fs = getattr(X, "fs", None) if self.in_orders_ else self.fs_
        features = compute_order_features(
            X,
            in_orders=self.in_orders_,
            fs=fs or _ARRAY_FS,
            tracking=self.order_tracking,
            measure=self._feature_function,
        )
        return features[:, self._get_channel_indices(X)]

    @property
    def _part_membership(self) -> np.ndarray:
        """(part, class): whether the class name contains the part name."""
        return np.array(
            [[part in tokenize_label(name) for name in self._class_names] for part in PARTS]
        )

    def _validate_input(self, X: Any) -> ModelInput:
        """In orders, accept any sample rate, and match unknown channel names by index."""
        self._require_fitted()
        if not self.in_orders_:
            return super()._validate_input(X)
        X = require_orders(validate_windows(X))
        fitted_names, names = self.channel_names_ or [], X.channels or ()
        if fitted_names and set(self._used_channel_names) <= set(names):
            return X
        if X.shape[1] != self.n_channels_ or set(fitted_names) & set(names):
            raise InputError(
                f"The windows have {X.shape[1]} channels ({format_list(names) or 'unnamed'}), but "
                f"the model was fitted on {self.n_channels_} "
                f"({format_list(fitted_names) or 'unnamed'}). Select matching channels with "
                "data.windows(..., channels=...)."
            )
        return replace(X, channels=None)


def has_orders(X: ModelInput) -> bool:
    """Return whether every window has a speed and a bearing."""
    return isinstance(X, Windows) and all(shaft_hz for _, shaft_hz, _ in group_by_kinematics(X))


def require_orders(X: ModelInput) -> Windows:
    """Return ``X`` if every window has a speed and a bearing."""
    if not isinstance(X, Windows) or not has_orders(X):
        raise InputError(
            "The model was trained in shaft orders, but some of these windows have no speed or "
            "bearing. Give each recording both, in the manifest or as rpm= and bearing=. A model "
            "that is fitted on windows.data requires neither."
        )
    return X


def _group_confused_classes(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a group index per class. Classes that ``logits`` cannot separate share a group."""
    class_count = logits.shape[1]
    confused = np.zeros((class_count, class_count), dtype=bool)
    for first, second in combinations(range(class_count), 2):
        in_pair = np.isin(targets, (first, second))
        margin = logits[in_pair, first] - logits[in_pair, second]
        auroc = roc_auc_score(targets[in_pair] == first, margin)
        confused[first, second] = auroc < _MIN_SEPARABLE_AUROC
    return connected_components(confused, directed=False)[1]


def _assign_folds(X: ModelInput, targets: np.ndarray) -> np.ndarray:
    """Return each window's fold: by recording if its class has several, and otherwise by time."""
    recording_indices = getattr(X, "recording", np.zeros(len(X), dtype=int))
    offsets = getattr(X, "start", np.arange(len(X)))
    folds = np.empty(len(X), dtype=int)
    for target in np.unique(targets):
        in_class = targets == target
        recordings, rank = np.unique(recording_indices[in_class], return_inverse=True)
        if len(recordings) == 1:
            rank = offsets[in_class].argsort().argsort()
        folds[in_class] = _FOLD_COUNT * rank // (rank.max() + 1)
    return folds


def _select_inverse_temperature(
    features: np.ndarray,
    targets: np.ndarray,
    C: float,
    portable_logits: np.ndarray,
    folds: np.ndarray,
) -> float:
    """Return the factor on the local logits with the highest cross-validated posterior.

    The likelihood is that of ``portable_logits + factor * local_logits`` on the held-out folds.
    """
    class_sizes = np.bincount(targets)
    if len(class_sizes) < 2 or class_sizes.min() < 2:
        return 1.0
    local_logits = np.empty_like(portable_logits)
    for fold in np.unique(folds):
        test = folds == fold
        weights = _fit_logistic(features[~test], targets[~test], C)
        log_class_sizes = np.log(np.bincount(targets[~test]))
        local_logits[test] = _compute_logits(features[test], weights) - log_class_sizes
    rows = np.arange(len(targets))
    log_likelihoods = [
        log_softmax(portable_logits + factor * local_logits, axis=1)[rows, targets].sum()
        for factor in _INVERSE_TEMPERATURES
    ]
    # A prior centered on 1 prevents overconfidence when a few windows are all classified correctly.
    log_prior = -(np.log(_INVERSE_TEMPERATURES) ** 2)
    return float(_INVERSE_TEMPERATURES[np.argmax(log_likelihoods + log_prior)])


# The baseline on engineered order features

# Maximum logit that a part's harmonic family adds to a class that is named after the part.
_MAX_PRIOR_LOGIT = 4.0
# The modulation depth at which it adds half of that. Healthy bearings rarely exceed 0.1.
_HALF_PRIOR_STRENGTH = 0.3
# With this exponent, a family at half the strength of the strongest adds almost nothing.
_PRIOR_EXPONENT = 4
# Strength is scaled to the range of the logarithmic features, and saturates at this depth.
_STRENGTH_WEIGHT, _SATURATION_STRENGTH = 4.0, 0.5
# The names of the portable features, in the order of their columns.
_PORTABLE_FEATURE_NAMES = (
    "BPFI harmonics' signal-to-noise ratio, pre-whitened",
    "BPFI harmonics' depth, pre-whitened",
    "BPFO harmonics' signal-to-noise ratio",
    "BPFO harmonics' depth",
    "BPFO harmonics' signal-to-noise ratio, pre-whitened",
    "BPFO harmonics' depth, pre-whitened",
    "2xBSF broad peak",
    "2xBSF broad peak, pre-whitened",
    "ball-spin ripple",
    "ball-spin ripple, pre-whitened",
    "noise floor near 2xBSF",
)


@dataclass(kw_only=True, eq=False, repr=False)
class CyclicClassifier(OrderClassifier):
    """Two logistic regressions on engineered features of the wavelet cyclic spectrum.

    The first uses a few features at the bearing's fault orders, which are comparable across
    bearings, speeds, sample rates and rigs. The second also uses the power spectrum and a coarse
    cyclic spectrum. Its mixture weight increases as a window's spectrum approaches a training
    spectrum, and it separates the classes that the first confuses. Unless every labeled window
    has a speed and bearings, only the second is used. A strong harmonic family also raises the
    logit of any class whose name contains its part: ``inner``, ``outer``, ``ball`` or ``cage``.

    Parameters
    ----------
    C : float
        The inverse regularization strength.
    order_tracking : bool
        If the speed varies, measure each window in shaft angle, at its own speed. The speed is
        the recording's trace, or is otherwise estimated from the signal.
    random_state : int or None
        The seed for sampling the training spectra that the model stores.
    channels, keep_amplitude
        As for `HBSCMCCNN`.

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.load("planetary").windows(seconds=1))
    >>> model = fl.CyclicClassifier().fit(train, train.labels)
    >>> model.score(test, test.labels) > 0.9
    True
    >>> model.get_feature_names_out()[2].partition(": ")[2]
    "BPFO harmonics' signal-to-noise ratio"
    """

    _legacy_defaults: ClassVar[dict[str, Any]] = {"order_tracking": False}

    def transform(self, X: Any) -> np.ndarray:
        """Compute the embedding, (window, feature), whose columns `get_feature_names_out` names."""
        return self._select_local_features(*self._compute_features(self._validate_input(X)))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the name of each column of `transform`, prefixed with its channel's name.

        The order features and coarse cyclic spectrum of each channel come first, followed by the
        log power spectrum of each. ``input_features`` exists for scikit-learn, and is ignored.
        """
        self._require_fitted()
        channels = self._used_channel_names or [f"channel {index}" for index in self.used_channels_]
        strength_names = [f"{part} fault strength" for part in PARTS]
        order_names = [*_PORTABLE_FEATURE_NAMES, *strength_names, *self._format_profile_names()]
        frame = np.zeros((1, 1, DEFAULT_FRAME_LENGTH), np.float32)
        bin_count = compute_log_spectrum(frame).shape[1]
        power_names = [
            f"power at {self._format_frequency(index / DEFAULT_FRAME_LENGTH)}"
            for index in range(bin_count)
        ]
        column_names = [
            f"{channel}: {name}"
            for names in (order_names, power_names)
            for channel in channels
            for name in names
        ]
        return np.array(column_names, dtype=object)

    def _format_profile_names(self) -> list[str]:
        """Return the name of each bin of the coarse cyclic spectrum."""
        edges = compute_profile_edges(1.0)
        centers = np.sqrt(edges[:-1] * edges[1:])
        if self.in_orders_:
            return [
                f"modulation at {multiple:.3g} x the highest fault frequency"
                for multiple in centers * FEATURE_PARAMETERS.max_fault_multiple
            ]
        fs = self.fs_ or _ARRAY_FS
        fractions = centers * (get_default_max_cyclic_hz(fs, self.length_) / fs)
        return [f"modulation at {self._format_frequency(fraction)}" for fraction in fractions]

    def _format_frequency(self, fraction_of_fs: float) -> str:
        if self.fs_:
            return f"{fraction_of_fs * self.fs_:.5g} Hz"
        return f"{fraction_of_fs:.3g} x fs"

    def _select_portable_features(self, features: np.ndarray) -> np.ndarray:
        return features[..., PORTABLE_FEATURES]

    def _select_local_features(self, features: np.ndarray, log_power: np.ndarray) -> np.ndarray:
        # All features are on a natural-logarithm scale. They are not standardized, because that
        # would amplify a feature that contains only noise to the scale of an informative one.
        features = features.copy()
        saturated = np.tanh(features[..., STRENGTH_FEATURES] / _SATURATION_STRENGTH)
        features[..., STRENGTH_FEATURES] = _STRENGTH_WEIGHT * saturated
        return np.hstack([features.reshape(len(features), -1), SPECTRUM_WEIGHT * log_power])

    def _compute_prior_logits(self, features: np.ndarray) -> np.ndarray:
        evidence = features[..., STRENGTH_FEATURES].max(axis=1).astype(float) ** _PRIOR_EXPONENT
        max_evidence = evidence.max(axis=1, keepdims=True)
        part_scores = evidence / (max_evidence + _HALF_PRIOR_STRENGTH**_PRIOR_EXPONENT)
        return _MAX_PRIOR_LOGIT * part_scores @ self._part_membership
