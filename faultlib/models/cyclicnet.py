"""The recommended model: a pre-trained Siamese network on the WSC in shaft orders.

Its layers are in `network.run_network`, their training is in `pretraining`, and the regressions
that `fit` trains on them are in `linear.OrderClassifier`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax

from faultlib.core.labels import NORMAL, PARTS, join_parts
from faultlib.core.validation import InputError, validate_keywords
from faultlib.models.base import ModelInput, resolve_channels, validate_windows
from faultlib.models.linear import SPECTRUM_WEIGHT, OrderClassifier, require_orders
from faultlib.models.network import (
    load_pretrained_weights,
    pack_weights,
    run_network,
    unpack_weights,
)
from faultlib.spectra.features import (
    FEATURE_PARAMETERS,
    N_ENGINEERED_FEATURES,
    PORTABLE_FEATURES,
    PROFILE_FEATURES,
    FeatureFunction,
    compute_engineered_features,
    compute_network_features,
    extract_engineered_features,
)

# A channel's order features are the engineered features, the part logits and the embedding.
_LOGIT_COLUMNS = slice(N_ENGINEERED_FEATURES, N_ENGINEERED_FEATURES + len(PARTS))
_EMBEDDING_COLUMNS = slice(_LOGIT_COLUMNS.stop, None)
# As a prior, the network's logits saturate at this value, so that labels can override them.
_MAX_PRIOR_LOGIT = 3.0
# The embedding's scale relative to the engineered features, which retain weaker evidence.
_EMBEDDING_WEIGHT = 0.25
# The scale of the class probabilities in a fitted model's embedding. Two classes are about twice
# this far apart, which is half the network's distance between two parts.
_PROBABILITY_WEIGHT = 2.5


@dataclass(frozen=True)
class _NetworkFeatureFunction:
    """Computes the order features. Instances with equal weights are equal as cache keys."""

    packed_weights: bytes

    def __call__(
        self, x: np.ndarray, fs: float, shaft_hz: Any, bearings: Any, angles: np.ndarray | None
    ) -> np.ndarray:
        network_input, spectra = compute_network_features(x, fs, shaft_hz, bearings, angles)
        weights = unpack_weights(np.frombuffer(self.packed_weights, np.float32))
        outputs = run_network(weights, network_input)
        learned = np.hstack([outputs.parts, outputs.coarse, outputs.fine]).reshape(*x.shape[:2], -1)
        max_cyclic_hz = FEATURE_PARAMETERS.get_max_cyclic_hz(shaft_hz, bearings)
        engineered = extract_engineered_features(spectra, max_cyclic_hz, shaft_hz, bearings)
        return np.concatenate([engineered, learned], axis=-1, dtype=np.float32)


@dataclass(kw_only=True, eq=False, repr=False)
class CyclicNet(OrderClassifier):
    """A network on the WSC at a bearing's fault orders, which applies to any bearing and rig.

    It combines the wavelet cyclic spectrum [1]_ with the two branches and contrastive loss of
    HB-SC-MCCNN [2]_, and is pre-trained on simulated data only: see `pretrained`. `fit` keeps
    those layers frozen and trains two logistic regressions on them, in seconds. The first uses the
    embedding and the few order features of `CyclicClassifier`, and transfers to other rigs. The
    second also uses the spectrum, and learns classes without a fault frequency, such as wear, for
    bearings that resemble the training bearings. A class whose name contains ``inner``, ``outer``,
    ``ball`` or ``cage``, such as ``inner+outer``, has the network's logits for those parts as its
    prior.

    Windows should span at least ten shaft revolutions. Unless every labeled window has a speed
    and bearings, only the second regression is used, and the model applies to one rig only.

    Parameters
    ----------
    channels : list of str or int, optional
        The input channels; by default all.
    keep_amplitude : bool or list of channels
        The channels whose amplitude the second regression may use. The network never uses it.
    C : float
        The inverse regularization strength of the regressions.
    order_tracking : bool
        If the speed varies, measure each window in shaft angle, at its own speed.
    random_state : int or None
        The seed for sampling the training spectra that are stored to recognize similar bearings.

    Attributes
    ----------
    classes_ : array, (class,)
    weights_ : float32 array
        The network's weights, which are saved with the model.

    References
    ----------
    .. [1] "Data Augmentation in 2D Feature Space for Intelligent Weak Fault Diagnosis of Planetary
       Gearbox Bearing".
    .. [2] "Intelligent Early Fault Diagnosis of Space Flywheel Rotor System".

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.load("planetary").examples().windows(seconds=2))
    >>> fl.CyclicNet().fit(train, train.labels).score(test, test.labels)
    1.0
    """

    metric = "manhattan"

    @classmethod
    def pretrained(cls, **settings: Any) -> Self:
        """Return the pre-trained model, which predicts without `fit`.

        Parameters
        ----------
        **settings
            Constructor parameters, such as ``channels``.

        Returns
        -------
        CyclicNet
            Accepts windows of any sample rate and length that have a speed and a bearing. Its
            classes are ``normal``, the four parts, and their pairs, such as ``inner+outer``.

        Examples
        --------
        >>> import faultlib as fl
        >>> windows = fl.load("planetary").examples().windows(seconds=2)
        >>> fl.CyclicNet.pretrained().predict(windows[::5]).tolist()
        ['normal', 'inner', 'outer', 'ball']
        """
        validate_keywords(settings, cls._get_param_names())
        model: Any = cls(**settings)
        pairs = [join_parts(pair) for pair in combinations(PARTS, 2)]
        model.classes_ = np.array(sorted([NORMAL, *PARTS, *pairs]), dtype=object)
        model.weights_ = pack_weights(load_pretrained_weights())
        model.adapted_ = False
        model.in_orders_ = True
        # Any sample rate, window length and channel count is accepted.
        model.fs_ = model.length_ = model.n_channels_ = None
        # No channel keeps its amplitude. Arrays of length 1 broadcast to any channel count.
        model.kept_channels_ = np.zeros(1, dtype=bool)
        model.offset_ = np.zeros(1)
        model.spread_ = np.zeros(1)
        model.kept_units_ = []
        return model

    def transform(self, X: Any) -> np.ndarray:
        """Compute an embedding in which windows with the same fault have a small L1 distance.

        Parameters
        ----------
        X : Windows, or an array (window, channel, sample) if the model was fitted on one

        Returns
        -------
        float32 array, (window, feature)
            24 features per channel or, without speeds or bearings, a coarse cyclic spectrum. After
            `fit`, the scaled class probabilities are appended.
        """
        X = self._validate_input(X)
        features = self._compute_order_features(X)
        if self.in_orders_:
            embedding = features[..., _EMBEDDING_COLUMNS].reshape(len(X), -1)
        else:
            profiles = features[..., PROFILE_FEATURES].reshape(len(X), -1)
            # Without this normalization, distances would grow with the number of bins.
            embedding = profiles / np.sqrt(profiles.shape[1])
        if not self.adapted_:
            return embedding
        return np.hstack([embedding, _PROBABILITY_WEIGHT * self.predict_proba(X)], dtype=np.float32)

    def predict_parts(self, X: Any) -> np.ndarray:
        """Predict each part's fault probability with the network, which `fit` does not change.

        Parameters
        ----------
        X : Windows
            With a speed and a bearing.

        Returns
        -------
        array, (window, channel, part)
            Independent probabilities for inner, outer, ball and cage. They need not sum to 1.
        """
        X = self._validate_input(X)
        if not self.in_orders_:
            raise InputError(
                "predict_parts requires fault orders, but the model was fitted without speeds or "
                "bearings."
            )
        return expit(self._compute_order_features(X)[..., _LOGIT_COLUMNS])

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : Windows, or an array (window, channel, sample) if the model was fitted on one

        Returns
        -------
        array, (window, class)
            In the order of ``classes_``.
        """
        X = self._validate_input(X)
        if self.adapted_:
            return super().predict_proba(X)
        # A part's logit is the maximum over channels. A class's logit is the sum over its parts.
        part_logits = self._compute_order_features(X)[..., _LOGIT_COLUMNS].max(axis=1)
        return softmax(part_logits.astype(float) @ self._part_membership, axis=1)

    def _fit_stages(self, X: ModelInput, targets: np.ndarray, stage_count: int) -> Iterator[float]:
        # A saved model includes the weights, so later releases do not change its predictions.
        self.weights_ = pack_weights(load_pretrained_weights())
        self.adapted_ = True
        return super()._fit_stages(X, targets, stage_count)

    def _validate_input(self, X: Any) -> ModelInput:
        self._require_fitted()
        if self.adapted_:
            return super()._validate_input(X)
        return require_orders(validate_windows(X))

    def _get_channel_indices(self, X: ModelInput) -> list[int]:
        if self.adapted_:
            return super()._get_channel_indices(X)
        return resolve_channels(self.channels, X)

    @property
    def _feature_function(self) -> FeatureFunction:
        if self.in_orders_:
            return _NetworkFeatureFunction(self.weights_.tobytes())
        return compute_engineered_features

    def _select_portable_features(self, features: np.ndarray) -> np.ndarray:
        embedding = _EMBEDDING_WEIGHT * features[..., _EMBEDDING_COLUMNS]
        return np.concatenate([features[..., PORTABLE_FEATURES], embedding], axis=-1)

    def _select_local_features(self, features: np.ndarray, log_power: np.ndarray) -> np.ndarray:
        groups = [self._select_portable_features(features)] if self.in_orders_ else []
        groups += [features[..., PROFILE_FEATURES], SPECTRUM_WEIGHT * log_power]
        return np.hstack([group.reshape(len(features), -1) for group in groups])

    def _compute_prior_logits(self, features: np.ndarray) -> np.ndarray:
        part_logits = features[..., _LOGIT_COLUMNS].max(axis=1)
        return _MAX_PRIOR_LOGIT * np.tanh(part_logits / _MAX_PRIOR_LOGIT) @ self._part_membership
