"""Occlusion saliency on the axes of the WSC.

The occlusion is applied to the time signal, so it works with any model.
"""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np
import scipy.fft
from tqdm import tqdm

from faultlib.core.dataset import Windows
from faultlib.core.kinematics import SpeedTrace
from faultlib.core.levels import get_converted_units
from faultlib.core.recording import Recording, get_channel_indices
from faultlib.core.runtime import import_plots
from faultlib.core.validation import (
    InputError,
    format_count,
    validate_choice,
    validate_integer,
    validate_positive,
    validate_type,
)
from faultlib.spectra.order_tracking import compute_revolutions, get_speed_trace
from faultlib.spectra.wsc import get_default_carriers, get_default_max_cyclic_hz

# Few carrier bands, because each cell costs a prediction and a band must include the sidebands.
_BAND_COUNT = 8
# Maximum number of cyclic columns. It is enough to resolve the parts' fault frequencies.
_MAX_COLUMN_COUNT = 96
# The number of most salient columns that are also measured per band.
_RESOLVED_COLUMN_COUNT = 12
# The default cyclic axis ends at this multiple of the highest fault frequency.
_MAX_FAULT_MULTIPLE = 3.3
# Relative speed range within which a fault's first harmonics stay in the same columns.
_SPEED_TOLERANCE = 0.01
# Occlusion multiplies a modulation depth or a band's power by this factor. A factor of 0 would
# overshoot in a band that impacts dominate, and create a line of opposite phase.
_OCCLUSION_FACTOR = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Saliency:
    """The result of `saliency`. Each value is a decrease in log odds, averaged over windows.

    A positive value is evidence for the class, and a negative value is evidence against it.

    Attributes
    ----------
    values : array, (carrier, cyclic)
        The decrease when the modulation in one cell is halved. The twelve most salient columns
        are measured per cell; the total of each other column is divided equally among its cells.
    by_cyclic : array, (cyclic,)
        The decrease when the modulation in an entire column is halved.
    by_power : array, (carrier,)
        The decrease when a band's power is halved: the contribution of the power spectrum's shape.
    carrier_hz, cyclic : arrays, (carrier,) and (cyclic,)
        The band centers, and the column centers in Hz or, if ``orders`` is true, in orders.
    orders : bool
    lines : dict
        Each part's fault frequency in that unit, if it is known and equal in all windows.
    label : str or None
        The explained class; None for each window's predicted class.
    n_windows : int
        The number of windows that were used.
    simulated : bool
    """

    values: np.ndarray
    by_cyclic: np.ndarray
    by_power: np.ndarray
    carrier_hz: np.ndarray
    cyclic: np.ndarray
    orders: bool
    lines: dict[str, float]
    label: Any
    n_windows: int
    simulated: bool

    def plot(self) -> Any:
        """Return the saliency map with the fault cursors, as a plotly figure."""
        return import_plots().saliency(self)

    def __repr__(self) -> str:
        column = self.by_cyclic.argmax()
        details = [
            f"maximum at {self.cyclic[column]:.3g} {'orders' if self.orders else 'Hz'} on "
            f"{self.carrier_hz[self.values[:, column].argmax()]:.0f} Hz",
            format_count(self.n_windows, "window"),
        ]
        if self.simulated:
            details.append("simulated")
        subject = "the predicted classes" if self.label is None else repr(self.label)
        return f"<Saliency for {subject}: {', '.join(details)}>"


def saliency(
    model: Any,
    windows: Windows,
    label: Any = None,
    *,
    channel: str | int | None = None,
    orders: bool | None = None,
    max_cyclic: float | None = None,
    n_windows: int = 8,
) -> Saliency:
    """Measure how much a model's prediction depends on each modulation and carrier band.

    Each cell of the WSC is attenuated in turn, in the time signal, and the prediction is repeated.
    The method therefore applies to any model, whether its input is samples, the WSC or order
    features. Each window costs about 200 predictions.

    Parameters
    ----------
    model : fitted estimator
        It requires ``predict_proba`` and ``classes_``.
    windows : Windows
        Longer windows give a finer cyclic resolution.
    label : str, optional
        The class to explain, on the windows with this label or, if there are none, on all windows.
        The default is each window's predicted class.
    channel : str or int, optional
        The channel to occlude; by default all channels together. The cursors are those of its
        bearing, or of the first channel's bearing.
    orders : bool, optional
        Whether the cyclic axis is in shaft orders; by default true if the windows' speeds differ.
    max_cyclic : float, optional
        The maximum of the cyclic axis, in its unit. The default includes three harmonics of every
        fault frequency.
    n_windows : int
        The maximum number of windows to use, evenly spaced over those given.

    Returns
    -------
    Saliency
        The decrease in log odds for each band and cyclic frequency. ``.plot()`` draws it.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.load("planetary").examples().windows(seconds=1)
    >>> saliency = fl.saliency(fl.CyclicNet.pretrained(), windows, "outer", n_windows=1)
    >>> saliency.values.shape[0], sorted(saliency.lines)
    (8, ['ball', 'cage', 'inner', 'outer'])
    """
    validate_type(windows, Windows, "windows, as from data.windows(seconds=1)")
    classes = list(getattr(model, "classes_", ()))
    if len(classes) < 2 or not hasattr(model, "predict_proba"):
        raise InputError(
            f"model is {model!r}; pass a model with predict_proba, fitted on at least 2 classes."
        )
    if label is not None:
        validate_choice("label", label, classes)
    windows = _select_windows(windows, label, validate_integer("n_windows", n_windows))
    model.predict_proba(windows)  # fails early if the model does not accept these windows
    channel_count = windows.shape[1]
    channels = get_channel_indices(
        range(channel_count) if channel is None else channel, windows.channels, channel_count
    )
    shaft_hz, is_constant_speed = _summarize_speed(windows)
    if orders is None:
        orders = shaft_hz is not None and not is_constant_speed
    if orders:
        compute_revolutions(windows)  # raises InputError if a window has no speed
    unit_hz = shaft_hz if orders and shaft_hz else 1.0
    lines = {}
    if shaft_hz and (orders or is_constant_speed):
        fault_orders = _get_common_fault_orders(windows, channels[0])
        lines = {part: order * shaft_hz / unit_hz for part, order in fault_orders.items()}
    edges = _compute_column_edges(windows, lines, max_cyclic, unit_hz)
    carrier_hz = get_default_carriers(windows.fs, windows.length, _BAND_COUNT)

    target = None if label is None else classes.index(label)
    scorers = [
        _OcclusionScorer(model, windows[index], target, channels, carrier_hz, orders)
        for index in range(len(windows))
    ]
    values, by_cyclic, by_power = _measure_saliency(scorers, edges)
    return Saliency(
        values=values,
        by_cyclic=by_cyclic,
        by_power=by_power,
        carrier_hz=carrier_hz,
        cyclic=(edges[:-1] + edges[1:]) / 2,
        orders=orders,
        lines=lines,
        label=label,
        n_windows=len(windows),
        simulated=windows.simulated,
    )


# The windows and the cyclic axis


def _select_windows(windows: Windows, label: Any, max_count: int) -> Windows:
    """Return at most ``max_count`` evenly spaced windows, of those with ``label`` if any has it."""
    if label is not None and (windows.labels == label).any():
        windows = windows[windows.labels == label]
    count = min(max_count, len(windows))
    # The middle window of each of ``count`` equal intervals.
    return windows[(2 * np.arange(count) + 1) * len(windows) // max(2 * count, 1)]


def _get_window_speed(window: Windows) -> SpeedTrace | None:
    """Return one window's speed as a trace, even if constant, so that it is not estimated again."""
    recording = window.recordings[window.recording[0]]
    start = window.start[0] / recording.fs
    duration = window.length / recording.fs
    if trace := get_speed_trace(recording):
        return trace.crop(start, start + duration)
    return SpeedTrace.from_constant_rpm(recording.rpm, duration) if recording.rpm else None


def _summarize_speed(windows: Windows) -> tuple[float | None, bool]:
    """Return the mean shaft speed in Hz (None if a window has none), and whether it is constant."""
    all_traces = (_get_window_speed(windows[index]) for index in range(len(windows)))
    traces = [trace for trace in all_traces if trace and trace.mean_rpm]
    if len(traces) < len(windows):
        return None, False
    mean_rpm = float(np.mean([trace.mean_rpm for trace in traces]))
    rpm_range = np.ptp([trace.rpm_range for trace in traces])
    return mean_rpm / 60, bool(rpm_range <= _SPEED_TOLERANCE * mean_rpm)


def _get_common_fault_orders(windows: Windows, channel: int) -> dict[str, float]:
    """Return the fault orders of the channel's bearing, if all windows have the same bearing."""
    distinct_bearings = {bearings[channel] for bearings in windows.each("bearings")}
    if len(distinct_bearings) > 1 or None in distinct_bearings:
        return {}
    return dict(distinct_bearings.pop().fault_orders)


def _compute_column_edges(
    windows: Windows, lines: dict[str, float], max_cyclic: float | None, unit_hz: float
) -> np.ndarray:
    """Return the column edges in units of ``unit_hz``. Each column has equally many cyclic bins."""
    if max_cyclic is not None:
        max_cyclic = validate_positive("max_cyclic", max_cyclic)
    elif lines:
        max_cyclic = _MAX_FAULT_MULTIPLE * max(lines.values())
    else:
        max_cyclic = get_default_max_cyclic_hz(windows.fs, windows.length) / unit_hz
    bin_width = windows.fs / windows.length / unit_hz
    bin_count = min(math.ceil(max_cyclic / bin_width), windows.length // 2)
    bins_per_column = math.ceil(bin_count / _MAX_COLUMN_COUNT)
    return (np.arange(0, bin_count + bins_per_column, bins_per_column) + 0.5) * bin_width


# Occlusion of the signal


class _BandDecomposition:
    """A window as a sum of carrier bands, each with its squared envelope spectrum.

    Parameters
    ----------
    x : array, (channel, sample)
    fs : float
    carrier_hz : array, (carrier,)
        The band centers, ascending. The outermost bands extend to 0 Hz and the Nyquist frequency.
    coordinate : array, (sample + 1,)
        The time in seconds or the shaft angle in revolutions, from 0, at each sample and at the
        end. Cyclic frequencies are in cycles per unit of it: Hz or orders.
    """

    def __init__(
        self, x: np.ndarray, fs: float, carrier_hz: np.ndarray, coordinate: np.ndarray
    ) -> None:
        length = x.shape[1]
        mean = x.mean(axis=1, keepdims=True)
        gains = _compute_band_gains(carrier_hz, fs, length)
        band_spectra = scipy.fft.rfft(x - mean) * gains[:, None]
        self._bands = scipy.fft.irfft(band_spectra, length)
        self.reconstruction = mean + self._bands.sum(axis=0)
        squared_envelopes = np.abs(scipy.fft.ifft(band_spectra, length)) ** 2

        # Resample the envelopes to a uniform grid in the coordinate. They vary slowly relative to
        # the sample rate, so nearest-neighbor interpolation is sufficient.
        indices = np.arange(length)
        grid_positions = coordinate[:-1] / coordinate[-1] * length
        sample_positions = np.interp(indices, grid_positions, indices)
        self._grid_indices = np.round(grid_positions).astype(int) % length
        squared_envelopes = squared_envelopes[..., np.round(sample_positions).astype(int)]
        normalized = _divide_rows(squared_envelopes, squared_envelopes.mean(-1))
        self._modulation = scipy.fft.rfft(normalized)
        self._cyclic = np.arange(self._modulation.shape[-1]) / coordinate[-1]

    def attenuate_modulation(self, low: float, high: float, band: int | None = None) -> np.ndarray:
        """Return the window with less modulation at the cyclic frequencies in [low, high).

        A gain in antiphase to that modulation is applied to ``band``, or to all bands. The power
        of each band is preserved.
        """
        selection = slice(None) if band is None else slice(band, band + 1)
        bands = self._bands[selection]
        in_range = (low <= self._cyclic) & (self._cyclic < high)
        modulation = scipy.fft.irfft(self._modulation[selection] * in_range, bands.shape[-1])
        # The modulation is that of the squared envelope, so the amplitude gain uses half of it.
        log_gain = (_OCCLUSION_FACTOR - 1) / 2 * modulation[..., self._grid_indices]
        attenuated = bands * np.exp(log_gain)
        normalized = _divide_rows(attenuated, attenuated.std(axis=-1))
        attenuated = normalized * bands.std(axis=-1, keepdims=True)
        return self.reconstruction + (attenuated - bands).sum(axis=0)

    def attenuate_power(self, band: int) -> np.ndarray:
        """Return the window with the power of ``band`` multiplied by `_OCCLUSION_FACTOR`."""
        return self.reconstruction + (_OCCLUSION_FACTOR**0.5 - 1) * self._bands[band]


def _compute_band_gains(carrier_hz: np.ndarray, fs: float, length: int) -> np.ndarray:
    """Return raised-cosine gains, (carrier, frequency), that sum to 1 at every frequency."""
    frequency_hz = scipy.fft.rfftfreq(length, 1 / fs)
    band_indices = np.arange(len(carrier_hz))
    distance = np.interp(frequency_hz, carrier_hz, band_indices) - band_indices[:, None]
    return (np.cos(np.pi / 2 * distance.clip(-1, 1)) ** 2).astype(np.float32)


def _divide_rows(rows: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    """Divide each row by its divisor. The zero rows of a constant channel remain zero."""
    return rows / np.where(divisors > 0, divisors, 1)[..., None]


# The model's response to occlusion


class _OcclusionScorer:
    """Computes a model's log odds of one class for occluded variants of one window."""

    def __init__(
        self,
        model: Any,
        window: Windows,
        target: int | None,
        channels: list[int],
        carrier_hz: np.ndarray,
        orders: bool,
    ) -> None:
        self._model = model
        self._window = window
        self._channels = channels
        self._samples = window.data[0]
        self._speed = _get_window_speed(window)
        coordinate = np.arange(window.length + 1) / window.fs
        if orders and self._speed:
            coordinate = self._speed.interpolate_revolutions(coordinate)
        self.bands = _BandDecomposition(self._samples[channels], window.fs, carrier_hz, coordinate)
        probabilities = self._predict_variants([self.bands.reconstruction])
        self._target = int(probabilities.argmax()) if target is None else target
        self._reference_log_odds = self._compute_log_odds(probabilities)

    def measure_decreases(self, variants: Iterable[np.ndarray]) -> np.ndarray:
        """Return the decrease in log odds for each variant, (channel, sample), of the channels."""
        return self._reference_log_odds - self._compute_log_odds(self._predict_variants(variants))

    def _compute_log_odds(self, probabilities: np.ndarray) -> np.ndarray:
        # The other classes are summed, because 1 - p rounds to 0 for a confident model.
        probabilities = probabilities.astype(float).clip(np.finfo(float).tiny)
        complement = np.delete(probabilities, self._target, axis=1).sum(axis=1)
        return np.log(probabilities[:, self._target]) - np.log(complement)

    def _predict_variants(self, variants: Iterable[np.ndarray]) -> np.ndarray:
        """Return probabilities (variant, class), with each variant replacing the channels."""
        source = self._window.recordings[self._window.recording[0]]
        units = get_converted_units(source.units, self._window.units)
        recordings = []
        for variant in variants:
            samples = self._samples.copy()
            samples[self._channels] = variant
            recordings.append(
                Recording(samples, source.fs, rpm=self._speed, bearing=source.bearing, units=units)
            )
        indices = np.arange(len(recordings))
        offsets = np.zeros_like(indices)
        windows = Windows(
            tuple(recordings), indices, offsets, self._window.length, self._window.channels
        )
        return np.asarray(self._model.predict_proba(windows))


def _measure_saliency(
    scorers: list[_OcclusionScorer], edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ``values``, ``by_cyclic`` and ``by_power`` of a `Saliency`."""
    columns = np.column_stack([edges[:-1], edges[1:]])
    bands = range(_BAND_COUNT)
    by_cyclic, by_power, by_cell = [], [], []
    for scorer in tqdm(scorers, "Columns", file=sys.stdout, delay=3):
        variants = starmap(scorer.bands.attenuate_modulation, columns)
        by_cyclic.append(scorer.measure_decreases(variants))
        by_power.append(scorer.measure_decreases(map(scorer.bands.attenuate_power, bands)))
    mean_by_cyclic = np.mean(by_cyclic, axis=0)

    resolved_columns = np.argsort(-np.abs(mean_by_cyclic))[:_RESOLVED_COLUMN_COUNT]
    cells = [(low, high, band) for band in bands for low, high in columns[resolved_columns]]
    for scorer in tqdm(scorers, "Cells", file=sys.stdout, delay=3):
        by_cell.append(scorer.measure_decreases(starmap(scorer.bands.attenuate_modulation, cells)))
    values = np.tile(mean_by_cyclic / _BAND_COUNT, (_BAND_COUNT, 1))
    values[:, resolved_columns] = np.mean(by_cell, axis=0).reshape(_BAND_COUNT, -1)
    return values, mean_by_cyclic, np.mean(by_power, axis=0)
