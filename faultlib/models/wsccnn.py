"""WSC-CNN: a small CNN that classifies overlapping patches of the wavelet cyclic spectrum.

It follows "Data Augmentation in 2D Feature Space for Intelligent Weak Fault Diagnosis of Planetary
Gearbox Bearing". In order: the WSC image of a window, the patch network (Table 1), and the
estimator. `NetworkClassifier.fit` calls the estimator's `_build_network`, and minimizes its
`_build_objective`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy.special import softmax
from torch import nn
from torch.nn import functional

from faultlib.core.dataset import Windows
from faultlib.core.recording import validate_sample_rate
from faultlib.core.runtime import validate_memory_size
from faultlib.core.validation import (
    InputError,
    validate_choice,
    validate_integer,
    validate_keywords,
    validate_positive,
)
from faultlib.models.base import ModelInput, iter_chunks, subsample_evenly
from faultlib.models.training import (
    NetworkClassifier,
    Objective,
    Schedule,
    iter_balanced_batches,
)
from faultlib.spectra.order_tracking import compute_window_angles, compute_window_speeds
from faultlib.spectra.wsc import (
    compute_cyclic_spectrum,
    compute_patch_corners,
    extract_patches,
    get_default_carriers,
    get_default_max_cyclic_hz,
)

# Default number of image rows: two of the paper's patches with 50% overlap.
_DEFAULT_CARRIER_COUNT = 150
# The default cyclic axis spans this many harmonics of the highest fault frequency.
_HARMONIC_COUNT = 4
# Minimum number of cyclic bins, for windows of very few revolutions.
_MIN_CYCLIC_BIN_COUNT = 4
# Added to every modulation depth, to suppress the deep random minima between spectral lines.
_DEPTH_FLOOR = 0.02
# Keeps the logarithm finite for a constant channel.
_LOG_EPSILON = 1e-12
# Concatenation holds two copies of the float16 images.
_PEAK_BYTES_PER_PIXEL = 2 * 2
# Maximum number of images for the mean and standard deviation. More would barely change them.
_MAX_SCALING_IMAGES = 256
# The paper's patch side in pixels, and its SGD momentum.
_PAPER_PATCH_SIZE = 100
_SGD_MOMENTUM = 0.95


# The WSC image


@dataclass(kw_only=True, eq=False, repr=False)
class ImageClassifier(NetworkClassifier):
    """A network classifier whose input can be one WSC image of fixed size per window.

    With P the carrier's mean power, a pixel is::

        image[carrier, cyclic] = log(WSC[carrier, cyclic] + 0.02 P[carrier])

    The cyclic axis is in Hz or in shaft orders. `WSCCNN` documents the parameters.
    """

    carrier_hz: Any = None
    max_cyclic_hz: float | None = None
    wavelet: str = "morlet"
    cycles: float | None = None
    n_cyclic: int = 200
    fs: float | None = None

    @property
    def _uses_orders(self) -> bool:
        """Whether the cyclic axis is in shaft orders."""
        raise NotImplementedError

    @property
    def _image_shape(self) -> tuple[int, int]:
        """The number of rows and columns of an image."""
        return len(self.carrier_hz_), validate_integer("n_cyclic", self.n_cyclic)

    def _fit_image_axes(self, X: ModelInput) -> None:
        """Set the carriers and the maximum of the cyclic axis from the training windows."""
        self.fs_ = fs = validate_sample_rate(self.fs_ or self.fs)
        carrier_hz = self.carrier_hz
        if carrier_hz is None:
            carrier_hz = get_default_carriers(fs, self.length_, _DEFAULT_CARRIER_COUNT)
        self.carrier_hz_ = np.atleast_1d(carrier_hz)
        self.max_cyclic_hz_ = self.max_cyclic_hz
        if self.max_cyclic_hz is None:
            self.max_cyclic_hz_ = _select_max_cyclic_hz(X, fs)
        if self._uses_orders:
            max_shaft_hz = _require_speeds(X).each("rpm").max() / 60
            self.max_order_ = validate_positive("max_cyclic_hz", self.max_cyclic_hz_) / max_shaft_hz

    def _compute_images(self, X: ModelInput) -> np.ndarray:
        """Return the images, (window, channel, carrier, cyclic)."""
        if not self._uses_orders:
            return self._compute_log_wsc(X, self.max_cyclic_hz_, None)
        X = _require_speeds(X)
        # One window at a time, because the bin count depends on the window's revolutions.
        return np.concatenate([self._compute_order_image(X[index]) for index in range(len(X))])

    def _compute_order_image(self, window: Windows) -> np.ndarray:
        """Return the image of one window, with its last column at ``max_order_``."""
        speeds = compute_window_speeds(window)
        shaft_hz = speeds.shaft_hz[0]
        bin_hz = self.fs_ / self.length_
        # An integer bin count puts the last bin at the same order in every window.
        bin_count = max(round(self.max_order_ * shaft_hz / bin_hz), _MIN_CYCLIC_BIN_COUNT)
        max_cyclic_hz = bin_count * bin_hz
        if max_cyclic_hz > self.fs_ / 2:
            raise InputError(
                f"At {60 * shaft_hz:.0f} rpm, this model's highest order ({self.max_order_:.3g}) "
                f"is above the Nyquist frequency of {self.fs_ / 2:g} Hz. Check the speed, or fit "
                "with a lower max_cyclic_hz."
            )
        # Envelopes are resampled to the constant speed at which max_order_ is on the last bin.
        reference_hz = max_cyclic_hz / self.max_order_
        if speeds.tracked[0]:
            angles = compute_window_angles(window, reference_hz)
        else:
            angles = np.array([[0, shaft_hz / reference_hz]])
        return self._compute_log_wsc(window, max_cyclic_hz, angles)

    def _compute_log_wsc(
        self, X: ModelInput, max_cyclic_hz: float | None, angles: Any
    ) -> np.ndarray:
        """Return the logarithm of the WSC without its 0 Hz column, resized to `_image_shape`."""
        spectrum = compute_cyclic_spectrum(
            self._scale_windows(X),
            self.fs_,
            angles,
            carrier_hz=self.carrier_hz_,
            max_cyclic_hz=max_cyclic_hz,
            wavelet=self.wavelet,
            cycles=self.cycles,
            device=self.device,
        )
        floor = _DEPTH_FLOOR * spectrum.power[..., None]
        image = torch.from_numpy(spectrum.values[..., 1:] + floor + _LOG_EPSILON)
        # Downsampling by max pooling preserves narrow lines, which averaging would attenuate.
        pooled_shape = np.minimum(self._image_shape, image.shape[2:]).tolist()
        image = functional.adaptive_max_pool2d(image, pooled_shape)
        return functional.interpolate(image.log(), self._image_shape, mode="bilinear").numpy()

    def _compute_training_images(self, X: ModelInput) -> np.ndarray:
        """Return the images of all windows in float16, from which training batches are drawn."""
        pixel_count = len(X) * len(self.used_channels_) * math.prod(self._image_shape)
        validate_memory_size(
            f"The spectra of {len(X):,} windows",
            _PEAK_BYTES_PER_PIXEL * pixel_count,
            "Train on fewer windows, such as windows.sample(1000).",
        )
        return np.concatenate(
            [self._compute_images(chunk).astype(np.float16) for chunk in iter_chunks(X)]
        )

    def _fit_image_scaling(self, images: np.ndarray) -> None:
        """Store the mean of each carrier, and one standard deviation for the entire image."""
        subsample = subsample_evenly(images, _MAX_SCALING_IMAGES).astype(np.float32)
        self.image_mean_ = subsample.mean(axis=(0, 3), keepdims=True)
        self.image_spread_ = float((subsample - self.image_mean_).std()) or 1.0

    def _standardize_images(self, images: np.ndarray) -> np.ndarray:
        return (images - self.image_mean_) / self.image_spread_


def _select_max_cyclic_hz(X: ModelInput, fs: float) -> float:
    """Return the WSC's default maximum, or a lower one that still includes the fault harmonics."""
    length = X.shape[2]
    default_hz = get_default_max_cyclic_hz(fs, length)
    fault_hz = _find_max_fault_hz(X) if isinstance(X, Windows) else None
    if not fault_hz:
        return default_hz
    return min(default_hz, max(_HARMONIC_COUNT * fault_hz, _MIN_CYCLIC_BIN_COUNT * fs / length))


def _find_max_fault_hz(windows: Windows) -> float | None:
    """Return the highest fault frequency, or None if a recording has no speed or no bearing."""
    max_fault_hz = 0.0
    for index in np.unique(windows.recording):
        recording = windows.recordings[index]
        for bearing in recording.bearings:
            if bearing is None or recording.rpm is None:
                return None
            max_fault_hz = max(max_fault_hz, *bearing.fault_hz(recording.rpm).values())
    return max_fault_hz


def _require_speeds(X: ModelInput) -> Windows:
    """Return ``X`` if every window has a shaft speed."""
    if not isinstance(X, Windows) or None in X.each("rpm"):
        raise InputError(
            "A cyclic axis in orders requires a speed for every window. Pass windows whose "
            "recordings have rpm=, not a plain array, or fit a model in Hz."
        )
    return X


# The patch network


class PatchNetwork(nn.Module):
    """The paper's Table 1: two convolutions with average pooling, then two linear layers.

    For patches of 100 x 100 the feature maps are 20 x 98 x 98, 20 x 49 x 49, 20 x 48 x 48 and
    20 x 24 x 24, followed by 120 hidden units and one logit per class.
    """

    def __init__(self, channel_count: int, patch_size: int, class_count: int) -> None:
        super().__init__()
        # The side of the feature map after both convolutions and poolings.
        pooled_size = ((patch_size - 2) // 2 - 1) // 2
        self.features = nn.Sequential(
            nn.Conv2d(channel_count, 20, 3),
            nn.ReLU(inplace=True),
            nn.AvgPool2d(2),
            nn.Conv2d(20, 20, 2),
            nn.ReLU(inplace=True),
            nn.AvgPool2d(2),
            nn.Flatten(),
            nn.Linear(20 * pooled_size**2, 120),
            nn.ReLU(),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.output = nn.Linear(120, class_count)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.output(self.features(patches))


# The estimator


@dataclass(kw_only=True, eq=False, repr=False)
class WSCCNN(ImageClassifier):
    """A CNN on patches of each window's WSC. A window's prediction pools those of its patches.

    It suits windows of about half a second. `paper` selects the paper's training schedule.

    Parameters
    ----------
    carrier_hz, max_cyclic_hz, wavelet, cycles
        As for `faultlib.wsc`. The default is 150 carriers. If speed and geometry are known, the
        cyclic axis ends at four times the highest fault frequency, unless its default is lower.
    orders : bool
        Use order tracking and a cyclic axis in shaft orders, so that a fault's lines are in the
        same columns at any speed. The axis ends at the order of ``max_cyclic_hz`` in the fastest
        training recording. Every window requires a speed. Gear tones still move along the
        carrier axis, so train at several speeds or keep ``carrier_hz`` above them.
    n_cyclic : int
        The number of image columns. A window with fewer cyclic bins is interpolated, which adds
        no detail; one with more is max-pooled.
    patch_size, patch_overlap : int
        In pixels. ``patch_size=None`` resizes the entire image to one patch of 100 x 100.
    optimizer : {"adam", "sgd"}
        SGD uses momentum 0.95 and a constant learning rate.
    passes : int, optional
        Train for this many epochs over all patches instead of ``steps``.
    fs : float, optional
        The sample rate in Hz, required only for a plain array.
    steps, batch_size, learning_rate, precision, device, progress, random_state
        As for `HBSCMCCNN`.
    channels, keep_amplitude
        As for `HBSCMCCNN`.

    References
    ----------
    "Data Augmentation in 2D Feature Space for Intelligent Weak Fault Diagnosis of Planetary Gearbox
    Bearing": Table 1.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.load("planetary").examples().windows(seconds=0.5).sample(2)
    >>> fl.WSCCNN(steps=2).fit(windows, windows.labels).transform(windows).shape
    (8, 120)
    """

    _accepts_any_length = False
    _legacy_defaults: ClassVar[dict[str, Any]] = {"orders": False}

    orders: bool = False
    patch_size: int | None = _PAPER_PATCH_SIZE
    patch_overlap: int = 50
    optimizer: str = "adam"
    passes: int | None = None
    steps: int = 1500

    @classmethod
    def paper(cls, **settings: Any) -> Self:
        """Return a model with the paper's schedule: SGD at 0.001, momentum 0.95, 49 epochs.

        It trains in float32. ``settings`` override any constructor parameter.
        """
        validate_keywords(settings, cls._get_param_names())
        model = cls(optimizer="sgd", learning_rate=1e-3, passes=49, precision="float32")
        return model.set_params(**settings)

    def transform(self, X: Any) -> np.ndarray:
        """Return the last hidden layer, averaged over each window's patches: (window, feature)."""
        return self._average_over_patches(self._validate_input(X), self.network_.features)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each of ``classes_``, (window, class).

        It is the normalized geometric mean of the probabilities of the window's patches.
        """
        # In the geometric mean, an uninformative patch cannot outweigh one that contains a line.
        mean_log_probabilities = self._average_over_patches(
            self._validate_input(X), lambda x: self.network_(x).log_softmax(dim=1)
        )
        return softmax(mean_log_probabilities.astype(float), axis=1)

    @property
    def _uses_orders(self) -> bool:
        return self.orders

    @property
    def _image_shape(self) -> tuple[int, int]:
        if self.patch_size is None:
            return _PAPER_PATCH_SIZE, _PAPER_PATCH_SIZE
        return super()._image_shape

    @property
    def _patch_size_and_overlap(self) -> tuple[int, int]:
        if self.patch_size is None:
            return _PAPER_PATCH_SIZE, 0
        return validate_integer("patch_size", self.patch_size, 8), self.patch_overlap

    def _fit_input(self, X: ModelInput, labels: np.ndarray) -> None:
        super()._fit_input(X, labels)
        self._fit_image_axes(X)

    def _build_network(self) -> nn.Module:
        patch_size, _ = self._patch_size_and_overlap
        return PatchNetwork(len(self.used_channels_), patch_size, len(self.classes_))

    def _build_optimizer(
        self, parameters: list[nn.Parameter], step_count: int
    ) -> tuple[torch.optim.Optimizer, Schedule]:
        validate_choice("optimizer", self.optimizer, ("adam", "sgd"))
        if self.optimizer == "adam":
            return super()._build_optimizer(parameters, step_count)
        optimizer = torch.optim.SGD(parameters, self.learning_rate, momentum=_SGD_MOMENTUM)
        return optimizer, lambda step: 1.0

    def _build_objective(
        self, X: ModelInput, targets: np.ndarray, rng: np.random.Generator
    ) -> Objective:
        """Return the cross-entropy of patches, each labeled with its window's class."""
        X, targets = X[targets >= 0], targets[targets >= 0]
        patch_size, overlap = self._patch_size_and_overlap
        corners = compute_patch_corners(self._image_shape, patch_size, overlap)
        images = self._compute_training_images(X)
        self._fit_image_scaling(images)

        steps_per_epoch = math.ceil(len(X) * len(corners) / self.batch_size)
        if self.passes is None:
            step_count = self.steps
            batches = _iter_random_patches(targets, len(corners), self.batch_size, rng)
        else:
            step_count = validate_integer("passes", self.passes) * steps_per_epoch
            batches = _iter_shuffled_patches(len(X), len(corners), self.batch_size, rng)
        self.n_passes_ = step_count / steps_per_epoch

        def extract_patch(window_index: int, patch_index: int) -> np.ndarray:
            top, left = corners[patch_index]
            rows, columns = slice(top, top + patch_size), slice(left, left + patch_size)
            return images[window_index, :, rows, columns] - self.image_mean_[0, :, rows]

        def compute_loss(step: int) -> torch.Tensor:
            window_indices, patch_indices = next(batches)
            patches = np.stack(list(map(extract_patch, window_indices, patch_indices)))
            logits = self.network_(self._to_tensor(patches / self.image_spread_))
            return functional.cross_entropy(logits, self._to_tensor(targets[window_indices]))

        return Objective(compute_loss, step_count)

    def _average_over_patches(
        self, X: ModelInput, function: Callable[[torch.Tensor], torch.Tensor]
    ) -> np.ndarray:
        """Return the mean of ``function(patch)`` over the patches of each window."""
        means = []
        for chunk in iter_chunks(X):
            images = self._standardize_images(self._compute_images(chunk))
            patches = extract_patches(images, *self._patch_size_and_overlap)
            outputs = [self._run_inference(function, patch) for patch in np.moveaxis(patches, 2, 0)]
            means.append(np.mean(outputs, axis=0))
        return np.concatenate(means)


def _iter_random_patches(
    targets: np.ndarray, patch_count: int, batch_size: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield class-balanced batches of window indices, with a random patch index for each."""
    for window_indices in iter_balanced_batches(targets, batch_size, rng):
        yield window_indices, rng.integers(patch_count, size=batch_size)


def _iter_shuffled_patches(
    window_count: int, patch_count: int, batch_size: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of window and patch indices that cover every patch once per shuffled epoch."""
    order = np.arange(window_count * patch_count)
    while True:
        rng.shuffle(order)
        for start in range(0, len(order), batch_size):
            yield np.divmod(order[start : start + batch_size], patch_count)
