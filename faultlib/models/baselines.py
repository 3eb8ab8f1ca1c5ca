"""The baseline networks of the two papers: a softmax CNN, an autoencoder and deep clustering."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score
from torch import nn
from torch.nn import functional

from faultlib.core.labels import generate_new_type_name
from faultlib.core.runtime import validate_memory_size
from faultlib.core.validation import validate_choice
from faultlib.models.base import ModelInput, has_numeric_labels
from faultlib.models.hbsc import (
    BLOCK_WIDTHS,
    DEFAULT_DROPOUT,
    DEFAULT_Q,
    EMBEDDING_SIZE,
    MCCNN,
    compute_all_pairs_loss,
    crop_randomly,
)
from faultlib.models.training import NetworkClassifier, Objective, iter_balanced_batches
from faultlib.spectra.power import compute_log_spectrum

# The widths of the encoder's hidden layers and of its output, the latent code.
_ENCODER_WIDTHS = (256, 128, 32)
# A feature with a lower standard deviation is constant after scaling, except for rounding error.
_MIN_FEATURE_STD = 1e-4
# Keeps the kurtosis of a constant channel finite.
_KURTOSIS_EPSILON = 1e-20
# Standardization holds three copies of the float32 features.
_PEAK_BYTES_PER_FEATURE = 3 * 4
# The contrastive loss starts near 2 Q. This keeps it below the initial reconstruction loss of 1.
_CONTRASTIVE_WEIGHT = 0.01
# Reconstructed windows per labeled window in a batch, because most windows are unlabeled.
_RECONSTRUCTION_BATCH_FACTOR = 4
# The silhouette's cost is quadratic in the number of windows, so it uses a subsample.
_MAX_SILHOUETTE_WINDOWS = 2000


# The softmax CNN


class SoftmaxNetwork(nn.Module):
    """`MCCNN`, followed by a hidden layer and one logit per class."""

    def __init__(self, channel_count: int, class_count: int, dropout: float) -> None:
        super().__init__()
        self.trunk = MCCNN(channel_count, dropout)
        self.hidden = nn.Linear(BLOCK_WIDTHS[-1], EMBEDDING_SIZE)
        self.output = nn.Linear(EMBEDDING_SIZE, class_count)

    def compute_embedding(self, x: torch.Tensor) -> torch.Tensor:
        return self.hidden(self.trunk(x)[-1]).relu()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.compute_embedding(x))


@dataclass(kw_only=True, eq=False, repr=False)
class SoftmaxCNN(NetworkClassifier):
    """The convolutional blocks of HB-SC-MCCNN with a softmax output.

    It is the "softmax CNN" of the HB-SC-MCCNN paper and the "1-D CNN" of the WSC-CNN paper.

    Parameters
    ----------
    dropout, steps, batch_size, learning_rate, precision, device, progress, random_state
        As for `HBSCMCCNN`.
    channels, keep_amplitude
        As for `HBSCMCCNN`.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(256).sample(5)
    >>> fl.SoftmaxCNN(steps=2).fit(windows, windows.labels).transform(windows).shape
    (30, 128)
    """

    dropout: float = DEFAULT_DROPOUT
    steps: int = 600
    batch_size: int = 16
    learning_rate: float = 3e-3

    def _build_network(self) -> nn.Module:
        return SoftmaxNetwork(len(self.used_channels_), len(self.classes_), self.dropout)

    def _build_objective(
        self, X: ModelInput, targets: np.ndarray, rng: np.random.Generator
    ) -> Objective:
        batches = iter_balanced_batches(targets, self.batch_size, rng)

        def compute_loss(step: int) -> torch.Tensor:
            batch = next(batches)
            x = crop_randomly(self._scale_windows(X[batch]), rng)
            logits = self.network_(self._to_tensor(x))
            return functional.cross_entropy(logits, self._to_tensor(targets[batch]))

        return Objective(compute_loss, self.steps)

    def _compute_embedding(self, x: np.ndarray) -> np.ndarray:
        return self._run_inference(self.network_.compute_embedding, x)

    def _compute_probabilities(self, x: np.ndarray) -> np.ndarray:
        return softmax(self._run_inference(self.network_, x), axis=1)


# The autoencoders


class Autoencoder(nn.Module):
    """A dense autoencoder. It outputs the latent code or, if ``class_count`` > 0, class logits."""

    def __init__(self, feature_count: int, class_count: int = 0) -> None:
        super().__init__()
        widths = (feature_count, *_ENCODER_WIDTHS)
        self.encoder = _build_dense_layers(widths)
        self.decoder = _build_dense_layers(widths[::-1])
        self.output = nn.Linear(widths[-1], class_count) if class_count else nn.Identity()

    def compute_reconstruction_loss(self, features: torch.Tensor) -> torch.Tensor:
        return functional.mse_loss(self.decoder(self.encoder(features)).float(), features)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.output(self.encoder(features))


def _build_dense_layers(widths: tuple[int, ...]) -> nn.Sequential:
    """Return linear layers with the given widths, and a ReLU between consecutive layers."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class _AutoencoderModel(NetworkClassifier):
    """The base class of the models with an `Autoencoder` on standardized features."""

    def _compute_features(self, x: np.ndarray) -> np.ndarray:
        """Return (window, feature) for a chunk of scaled windows."""
        raise NotImplementedError

    def _count_features(self) -> int:
        shape = (1, len(self.used_channels_), self.length_)
        return self._compute_features(np.zeros(shape, np.float32)).shape[1]

    def _fit_transform_features(self, X: ModelInput) -> torch.Tensor:
        """Store each feature's mean and standard deviation; return the standardized features."""
        validate_memory_size(
            "The features",
            _PEAK_BYTES_PER_FEATURE * len(X) * self._count_features(),
            "Train on fewer windows, such as windows.sample(1000).",
        )
        features = self._map_scaled_chunks(self._compute_features, X)
        std = features.std(axis=0)
        self.feature_mean_ = features.mean(axis=0)
        self.feature_spread_ = np.where(std > _MIN_FEATURE_STD, std, 1)
        return self._to_tensor(self._standardize_features(features))

    def _standardize_features(self, features: np.ndarray) -> np.ndarray:
        return (features - self.feature_mean_) / self.feature_spread_

    def _compute_embedding(self, x: np.ndarray) -> np.ndarray:
        features = self._standardize_features(self._compute_features(x))
        return self._run_inference(self.network_.encoder, features)


@dataclass(kw_only=True, eq=False, repr=False)
class AutoencoderClassifier(_AutoencoderModel):
    """A deep autoencoder with a softmax layer on its latent code.

    The first half of the steps minimizes the reconstruction error, and the second half the
    cross-entropy.

    Parameters
    ----------
    features : {"raw", "statistics"}
        The samples, or each channel's mean, RMS, variance, kurtosis, minimum, maximum and
        peak-to-peak value. The first three are constant unless ``keep_amplitude=True``.
    steps, batch_size, learning_rate, precision, device, progress, random_state
        As for `HBSCMCCNN`.
    channels, keep_amplitude
        As for `HBSCMCCNN`.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(256).sample(5)
    >>> fl.AutoencoderClassifier(steps=4).fit(windows, windows.labels).transform(windows).shape
    (30, 32)
    """

    _accepts_any_length = False

    features: str = "raw"
    steps: int = 2000
    batch_size: int = 64

    def _compute_features(self, x: np.ndarray) -> np.ndarray:
        validate_choice("features", self.features, ("raw", "statistics"))
        if self.features == "raw":
            return x.reshape(len(x), -1)
        mean, variance = x.mean(axis=2), x.var(axis=2)
        fourth_moment = np.square((x - mean[..., None]) ** 2).mean(axis=2)
        kurtosis = fourth_moment / (variance**2 + _KURTOSIS_EPSILON)
        rms = np.sqrt(variance + mean**2)
        minimum, maximum = x.min(axis=2), x.max(axis=2)
        return np.hstack([mean, rms, variance, kurtosis, minimum, maximum, maximum - minimum])

    def _build_network(self) -> nn.Module:
        return Autoencoder(self._count_features(), len(self.classes_))

    def _build_objective(
        self, X: ModelInput, targets: np.ndarray, rng: np.random.Generator
    ) -> Objective:
        features = self._fit_transform_features(X)
        batches = iter_balanced_batches(targets, self.batch_size, rng)

        def compute_loss(step: int) -> torch.Tensor:
            if step < self.steps // 2:
                batch = rng.integers(len(X), size=self.batch_size)
                return self.network_.compute_reconstruction_loss(features[batch])
            batch = next(batches)
            logits = self.network_(features[batch])
            return functional.cross_entropy(logits, self._to_tensor(targets[batch]))

        return Objective(compute_loss, self.steps)

    def _compute_probabilities(self, x: np.ndarray) -> np.ndarray:
        logits = self._run_inference(self.network_.output, self._compute_embedding(x))
        return softmax(logits, axis=1)


class DeepClustering(_AutoencoderModel):
    """Deep representation clustering: an autoencoder, metric learning, then k-means.

    The autoencoder reconstructs the log spectra of all windows, and the metric loss uses the
    labeled windows. k is selected by silhouette score, from the number of known classes to twice
    that. Each cluster takes its most frequent label. A cluster without labels is added to
    ``classes_`` as a new type, unless the classes are integers.

    Parameters
    ----------
    steps, batch_size, learning_rate, precision, device, progress, random_state
        As for `HBSCMCCNN`.
    channels, keep_amplitude
        As for `HBSCMCCNN`.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(1024).sample(10)
    >>> model = fl.DeepClustering(steps=4).fit(windows, fl.hide_labels(windows, keep=0.5))
    >>> model.transform(windows).shape
    (60, 32)
    """

    def _compute_features(self, x: np.ndarray) -> np.ndarray:
        return compute_log_spectrum(x)

    def _build_network(self) -> nn.Module:
        return Autoencoder(self._count_features())

    def _build_objective(
        self, X: ModelInput, targets: np.ndarray, rng: np.random.Generator
    ) -> Objective:
        features = self._fit_transform_features(X)
        batches = iter_balanced_batches(targets, self.batch_size, rng)

        def compute_loss(step: int) -> torch.Tensor:
            batch = next(batches)
            random_batch = rng.integers(len(X), size=_RECONSTRUCTION_BATCH_FACTOR * self.batch_size)
            codes = self.network_.encoder(features[batch]).float()
            contrastive = compute_all_pairs_loss(codes, self._to_tensor(targets[batch]), DEFAULT_Q)
            reconstruction = self.network_.compute_reconstruction_loss(features[random_batch])
            return reconstruction + _CONTRASTIVE_WEIGHT * contrastive

        return Objective(compute_loss, self.steps)

    def _finish_stage(self, X: ModelInput, targets: np.ndarray) -> None:
        """Cluster the latent codes. ``owners_`` is each cluster's index into ``classes_``."""
        codes = self._map_scaled_chunks(self._compute_embedding, X)
        # Exclude the new types that an earlier stage added.
        classes = list(self.classes_[: targets.max() + 1])
        # Without a seed, k-means would draw from numpy's global generator.
        seed = self.network_seed_ % 2**32 if self.random_state is None else self.random_state
        clusters = _cluster_codes(codes, targets, seed)
        centers, class_indices = [], []
        for cluster in range(clusters.max() + 1):
            in_cluster = clusters == cluster
            known_targets = targets[in_cluster & (targets >= 0)]
            if len(known_targets):
                class_indices.append(int(np.bincount(known_targets).argmax()))
            elif has_numeric_labels(classes):
                continue
            else:
                class_indices.append(len(classes))
                classes.append(generate_new_type_name(classes))
            centers.append(codes[in_cluster].mean(axis=0))
        self.classes_ = np.array(classes, dtype=self.classes_.dtype)
        self.centres_ = np.array(centers)
        self.owners_ = np.array(class_indices)

    def _compute_probabilities(self, x: np.ndarray) -> np.ndarray:
        distance = cdist(self._compute_embedding(x), self.centres_, "sqeuclidean")
        class_distances = [
            distance[:, self.owners_ == index].min(axis=1, initial=np.inf)
            for index in range(len(self.classes_))
        ]
        return softmax(-np.array(class_distances).T, axis=1)


def _cluster_codes(codes: np.ndarray, targets: np.ndarray, seed: int) -> np.ndarray:
    """Return each window's k-means cluster, for the k with the highest silhouette score.

    With one class, or too few distinct codes, the clusters are ``targets``.
    """
    class_count = targets.max() + 1
    max_cluster_count = min(2 * class_count, len(np.unique(codes, axis=0)) - 1)
    if class_count == 1 or max_cluster_count < class_count:
        return targets
    sample_size = min(len(codes), _MAX_SILHOUETTE_WINDOWS)

    def compute_silhouette(clusters: np.ndarray) -> float:
        return silhouette_score(codes, clusters, sample_size=sample_size, random_state=0)

    clusterings = (
        KMeans(cluster_count, n_init=4, random_state=seed).fit_predict(codes)
        for cluster_count in range(class_count, max_cluster_count + 1)
    )
    return max(clusterings, key=compute_silhouette)
