"""The wavelet cyclic spectrum (WSC): the spectrum of the squared envelope in each wavelet band.

For a signal x of duration T, a carrier frequency f and a cyclic frequency a > 0::

    W(f, t)   = IFFT[2 G(v / f) X(v)](t)                              the band's analytic signal
    WSC(f, a) = (2 / T) | integral_0^T |W(f, t)|^2 exp(-2 pi i a t) dt |

X(v) is the Fourier transform of x, and G is the wavelet's gain, with G(1) = 1. For the Morlet,
G(r) = exp(-(cycles (r - 1))^2 / 2). With order tracking, the integral is over shaft angle.

The scalogram W is never built at full length. Each band is a slice of one FFT of the signal, and
its inverse FFT is only as long as the band is wide. That shifts and decimates W, but preserves |W|.

The sections are: the result, the public function, the wavelets, the transform and its FFT plan.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from faultlib.core.dataset import Windows
from faultlib.core.recording import Recording, validate_sample_rate, validate_samples
from faultlib.core.runtime import import_plots, select_device, validate_memory_size
from faultlib.core.validation import (
    InputError,
    validate_integer,
    validate_keywords,
    validate_positive,
)
from faultlib.parallel import get_thread_count, map_threaded
from faultlib.spectra.order_tracking import AngleResampler, compute_revolutions, requires_resampling

# The result


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    """A wavelet cyclic spectrum, as `wsc` returns it. Indexing selects along the leading axes.

    Attributes
    ----------
    values : float32 array, (..., carrier, cyclic)
        The amplitude spectrum of the squared envelope, in the signal's unit squared. The mean is
        removed, so the column at 0 Hz is zero.
    power : float32 array, (..., carrier)
        The mean of the squared envelope. ``values / power[..., None]`` is the modulation depth,
        which is independent of the signal's level.
    carrier_hz : array, (carrier,)
        The bands' centre frequencies.
    cyclic_hz : array, (cyclic,)
        The cyclic axis. With orders, it is their frequency at the mean speed; for windows, at the
        mean speed of the fastest window.
    simulated : bool
        Whether the signal was simulated, which figures then state.
    cyclic_orders : array, (cyclic,), or None
        The cyclic axis in shaft orders, if they were requested.

    Examples
    --------
    >>> import faultlib as fl
    >>> spectrum = fl.wsc(fl.simulate.impacts(seconds=1), max_cyclic_hz=300)
    >>> spectrum[0]
    <Spectrum: 100 x 301, carriers 300-5000 Hz, cyclic 0-300 Hz by 1, simulated>
    """

    values: np.ndarray
    power: np.ndarray
    carrier_hz: np.ndarray
    cyclic_hz: np.ndarray
    simulated: bool = False
    cyclic_orders: np.ndarray | None = None

    def __getitem__(self, key: Any) -> "Spectrum":
        leading = key if isinstance(key, tuple) else (key,)
        return replace(self, values=self.values[*leading, :, :], power=self.power[*leading, :])

    def patches(self, size: int = 100, overlap: int = 50) -> np.ndarray:
        """Split the spectrum into overlapping square patches that cover it, as WSC-CNN does.

        Parameters
        ----------
        size : int
            The side of a patch, in carriers and in cyclic bins.
        overlap : int
            The rows or columns that adjacent patches share. The last along an axis shares more.

        Returns
        -------
        float32 array, (..., patch, size, size)

        Examples
        --------
        >>> import faultlib as fl
        >>> fl.wsc(fl.simulate.impacts(seconds=1), max_cyclic_hz=199).patches().shape
        (1, 3, 100, 100)
        """
        return extract_patches(self.values, size, overlap)

    def plot(self, **options: Any) -> Any:
        """Plot the spectrum above its envelope spectrum. Of several spectra, plot the first.

        Parameters
        ----------
        **options
            Passed to `faultlib.plot.spectrum`, such as ``lines`` to mark fault frequencies.

        Returns
        -------
        plotly.graph_objects.Figure

        Examples
        --------
        >>> import faultlib as fl
        >>> fig = fl.wsc(fl.simulate.impacts(fault_hz=87)).plot(lines={"fault": 87})
        """
        plot_spectrum = import_plots().spectrum
        validate_keywords(options, inspect.getfullargspec(plot_spectrum).kwonlyargs)
        return plot_spectrum(self, **options)

    def __repr__(self) -> str:
        if self.cyclic_orders is None:
            axis, unit = self.cyclic_hz, "Hz"
        else:
            axis, unit = self.cyclic_orders, "orders"
        fields = [
            " x ".join(str(length) for length in self.values.shape),
            f"carriers {self.carrier_hz.min():.4g}-{self.carrier_hz.max():.5g} Hz",
            f"cyclic 0-{axis[-1]:.4g} {unit} by {axis[1]:.3g}",
        ]
        if self.simulated:
            fields.append("simulated")
        return f"<Spectrum: {', '.join(fields)}>"


def extract_patches(values: np.ndarray, size: int, overlap: int) -> np.ndarray:
    """Return the patches (..., patch, size, size) of ``values`` (..., carrier, cyclic)."""
    corners = compute_patch_corners(values.shape, size, overlap)
    n_bytes = values[..., 0, 0].nbytes * len(corners) * size**2
    validate_memory_size(
        "The patches", n_bytes, "Use a smaller overlap, or fewer windows at a time."
    )
    patches = sliding_window_view(values, (size, size), axis=(-2, -1))
    return patches[..., corners[:, 0], corners[:, 1], :, :]


def compute_patch_corners(shape: tuple[int, ...], size: int, overlap: int) -> np.ndarray:
    """Return the first row and column, (patch, 2), of patches that cover the last two axes.

    Adjacent patches share ``overlap`` rows or columns. The last along an axis shares more, so that
    it ends at the edge.
    """
    size, overlap = validate_integer("size", size), validate_integer("overlap", overlap, 0)
    if overlap >= size:
        raise InputError(f"overlap is {overlap}; it must be below the patch size, {size}.")
    if min(shape[-2:]) < size:
        raise InputError(
            f"The spectrum has {shape[-2]} carriers and {shape[-1]} cyclic bins, too few for a "
            f"patch of {size}. Use more carriers, a longer window or a higher max_cyclic_hz, or a "
            f"size of at most {min(shape[-2:])}."
        )
    rows, columns = (
        [*range(0, length - size, size - overlap), length - size] for length in shape[-2:]
    )
    return np.array([(row, column) for row in rows for column in columns])


# The public function, its defaults and its argument checks

MIN_SAMPLES = 32
# The default carriers range from fs / 40, above the shaft and fault frequencies, to fs / 2.4, where
# a converter's anti-alias filter begins.
_MIN_CARRIER_DIVISOR = 40
_MAX_CARRIER_DIVISOR = 2.4
# In a short window they start at this FFT bin instead, where the default band spans enough bins.
_MIN_CARRIER_BIN = 6
# The default cyclic axis covers a few harmonics of most faults, but no more than the default bands
# pass, which is about this fraction of the sample rate.
_MAX_CYCLIC_HZ = 1000.0
_MAX_CYCLIC_FRACTION = 1 / 8
_MIN_CYCLIC_BINS = 4
# A band must contain a carrier and two sidebands to have an envelope.
_MIN_BAND_BINS = 3
# Maximum number of samples that are transformed at a time, which bounds the temporary memory.
_CHUNK_SAMPLES = 2**22


def wsc(
    signal: Recording | Windows | np.ndarray,
    *,
    carrier_hz: Any = None,
    max_cyclic_hz: float | None = None,
    orders: bool = False,
    max_order: float | None = None,
    wavelet: str = "morlet",
    cycles: float | None = None,
    fs: float | None = None,
    device: str = "cpu",
) -> Spectrum:
    """Compute the wavelet cyclic spectrum (WSC).

    A damaged bearing's impacts excite resonances at a nearly constant rate, so its vibration is
    cyclostationary: its power is periodic, and its waveform is not. The WSC [1]_ shows at which
    *cyclic* frequency ``a`` the power in the band at each *carrier* frequency ``f`` repeats::

        WSC(f, a) = (2 / T) | integral_0^T |W(f, t)|^2 exp(-2 pi i a t) dt |

    ``W`` is the continuous wavelet transform and ``T`` the duration. Each row is thus the spectrum
    of the squared envelope of one band, as in envelope analysis [2]_.

    Parameters
    ----------
    signal : Recording, Windows, or an array (..., sample) together with ``fs``
        Any length. It is treated as periodic, and its mean is ignored.
    carrier_hz : array, optional
        Band centres in Hz. By default 100, logarithmically spaced from fs / 40 to fs / 2.4.
    max_cyclic_hz : float, optional
        By default 1,000 Hz or fs / 8, whichever is lower. Bins are 1 / duration apart.
    orders : bool
        Express the cyclic axis in shaft orders, and track the speed: each band is demodulated in
        time, and its envelope is resampled to shaft angle. The speed is the recording's trace or,
        without one, a trace that is estimated from the signal with the mean ``rpm``.
    max_order : float, optional
        With ``orders``, the end of the axis. It replaces ``max_cyclic_hz`` at the mean speed.
    wavelet : str
        ``"morlet"``, or any complex PyWavelets wavelet, such as ``"cgau4"`` or ``"cmor1.5-1.0"``.
    cycles : float, optional
        The Morlet's width, 6 by default: its gain is a Gaussian with the standard deviation
        carrier / cycles. A band shows modulation up to about twice that.
    fs : float, optional
        The sample rate in Hz, for an array.
    device : str
        ``"cpu"``, a torch device name such as ``"cuda"``, or ``"auto"`` for a GPU if there is one.

    Returns
    -------
    Spectrum
        ``values`` is (channel, carrier, cyclic) for a recording, with a leading window axis for
        windows, in the signal's unit squared.

    Notes
    -----
    Each band is scaled so that a tone of amplitude A at its carrier has the envelope A. A tone
    ``A (1 + m cos(2 pi a t))`` then gives a line of height ``2 m g A**2`` at the cyclic frequency
    ``a``, where ``g = exp(-(cycles * a / carrier)**2 / 2)`` is the Morlet's gain at the sidebands.

    References
    ----------
    .. [1] "Data Augmentation in 2D Feature Space for Intelligent Weak Fault Diagnosis of Planetary
       Gearbox Bearing", Eq. 9. We add the squared modulus, without which it demodulates nothing.
    .. [2] R. B. Randall, "Modern envelope analysis for bearing diagnostics", 28th International
       Congress of Condition Monitoring and Diagnostic Engineering.

    Examples
    --------
    Impacts at 87 Hz, 10 dB below the noise, give the strongest line:

    >>> import faultlib as fl
    >>> spectrum = fl.wsc(fl.simulate.impacts(fault_hz=87, snr_db=-10), max_cyclic_hz=150)
    >>> float(spectrum.cyclic_hz[spectrum.values[0].sum(axis=0).argmax()])
    87.0
    """
    x, fs, simulated = _unpack_signal(signal, fs)
    if max_order is not None and (not orders or max_cyclic_hz is not None):
        raise InputError("max_order needs orders=True, and cannot be combined with max_cyclic_hz.")

    angles = None
    if orders:
        revolutions = compute_revolutions(signal)
        # Bin k has k periods in the revolutions of the fastest window.
        max_revolutions = revolutions[:, -1].max()
        angles = revolutions / max_revolutions
        if max_order is not None:
            max_order = validate_positive("max_order", max_order)
            max_cyclic_hz = max_order * max_revolutions * fs / x.shape[-1]

    spectrum = compute_cyclic_spectrum(
        x,
        fs,
        angles,
        carrier_hz=carrier_hz,
        max_cyclic_hz=max_cyclic_hz,
        wavelet=wavelet,
        cycles=cycles,
        device=device,
    )
    cyclic_orders = np.arange(len(spectrum.cyclic_hz)) / max_revolutions if orders else None
    return replace(spectrum, simulated=simulated, cyclic_orders=cyclic_orders)


def compute_cyclic_spectrum(
    x: Windows | np.ndarray,
    fs: float,
    angles: np.ndarray | None,
    *,
    carrier_hz: Any = None,
    max_cyclic_hz: float | None = None,
    wavelet: str = "morlet",
    cycles: float | None = None,
    device: str = "cpu",
) -> Spectrum:
    """Compute `wsc` of validated samples ``x``, in time or in shaft angle.

    ``angles`` is None, or has one row for all of ``x``, or one for each item along its first axis.
    `faultlib.spectra.order_tracking` defines its rows.
    """
    *leading, n_samples = x.shape
    if n_samples < MIN_SAMPLES:
        raise InputError(f"The signal has {n_samples} samples; pass at least {MIN_SAMPLES}.")
    band = get_wavelet_filter(wavelet, cycles)
    carriers = _validate_carriers(carrier_hz, fs, n_samples, band)
    n_cyclic = _count_cyclic_bins(max_cyclic_hz, fs, n_samples)
    shape = (*leading, len(carriers), n_cyclic)
    validate_memory_size(
        f"A spectrum of shape {shape}",
        4.0 * math.prod(shape),
        "Use fewer windows or carriers, or a lower max_cyclic_hz.",
    )

    values = np.empty(shape, dtype=np.float32)
    remaining = values.reshape(-1, len(carriers), n_cyclic)
    carrier_bins = carriers * n_samples / fs
    for items, angle in _group_by_angle(x, angles):
        resampler = None
        if angle is not None and requires_resampling(angle):
            resampler = AngleResampler(angle, n_cyclic, n_samples // 2 + 1)
        for rows in _iterate_row_chunks(items):
            out, remaining = remaining[: len(rows)], remaining[len(rows) :]
            compute_envelope_spectra(
                rows, carrier_bins, band, out, device=device, resampler=resampler
            )

    power = values[..., 0] / 2
    if not np.isfinite(power).all():
        raise InputError(
            "The signal's square overflows float32: keep its values below 1e15. Use a larger unit."
        )
    values[..., 0] = 0
    return Spectrum(values, power, carriers, np.arange(n_cyclic) * (fs / n_samples))


def get_default_carriers(fs: float, n_samples: int, count: int = 100) -> np.ndarray:
    """Return logarithmically spaced carriers from fs / 40 (higher if short) to fs / 2.4, in Hz."""
    min_hz = max(fs / _MIN_CARRIER_DIVISOR, _MIN_CARRIER_BIN * fs / n_samples)
    return np.geomspace(min_hz, fs / _MAX_CARRIER_DIVISOR, count)


def get_default_max_cyclic_hz(fs: float, n_samples: int) -> float:
    """Return 1,000 Hz or fs / 8, whichever is lower, but at least four bins."""
    return max(min(_MAX_CYCLIC_HZ, _MAX_CYCLIC_FRACTION * fs), _MIN_CYCLIC_BINS * fs / n_samples)


def _unpack_signal(signal: Any, fs: float | None) -> tuple[Windows | np.ndarray, float, bool]:
    """Return the samples of ``signal``, their sample rate, and whether they are simulated."""
    if not isinstance(signal, Recording | Windows):
        return validate_samples(signal), validate_sample_rate(fs), False
    if fs is not None and fs != signal.fs:
        raise InputError(f"fs is {fs!r}, but the signal is sampled at {signal.fs:g} Hz. Omit fs.")
    samples = signal.data if isinstance(signal, Recording) else signal
    return samples, signal.fs, signal.simulated


def _validate_carriers(
    carrier_hz: Any, fs: float, n_samples: int, band: "WaveletFilter"
) -> np.ndarray:
    """Return ``carrier_hz`` or the default carriers as a float array, or raise `InputError`."""
    if carrier_hz is None:
        carrier_hz = get_default_carriers(fs, n_samples)
    carriers = np.atleast_1d(carrier_hz)
    if carriers.ndim != 1 or carriers.size == 0 or carriers.dtype.kind not in "fiu":
        raise InputError(f"carrier_hz is {carrier_hz!r}; pass a flat list of frequencies in Hz.")
    carriers = carriers.astype(float)
    min_hz = validate_positive("The lowest carrier", float(carriers.min()))
    if carriers.max() >= fs / 2:
        raise InputError(
            f"A carrier is {carriers.max():g} Hz, at or above the Nyquist frequency of "
            f"{fs / 2:g} Hz. Lower carrier_hz, or check the sample rate."
        )
    required_samples = math.ceil(_MIN_BAND_BINS * fs / (min_hz * (band.high - band.low)))
    if n_samples < required_samples:
        raise InputError(
            f"The signal has {n_samples} samples, too short for a carrier of {min_hz:g} Hz, which "
            f"needs {required_samples}. Pass a longer signal, or start carrier_hz at "
            f"{math.ceil(min_hz * required_samples / n_samples)} Hz."
        )
    return carriers


def _count_cyclic_bins(max_cyclic_hz: float | None, fs: float, n_samples: int) -> int:
    """Return the number of bins from 0 Hz to ``max_cyclic_hz``, or raise `InputError`."""
    if max_cyclic_hz is None:
        max_cyclic_hz = get_default_max_cyclic_hz(fs, n_samples)
    if validate_positive("max_cyclic_hz", max_cyclic_hz) > fs / 2:
        raise InputError(
            f"max_cyclic_hz is {max_cyclic_hz:g}, above the Nyquist frequency of {fs / 2:g} Hz. "
            "Lower it, or check the sample rate."
        )
    # The tolerance retains a bin at exactly max_cyclic_hz despite rounding errors.
    count = int(max_cyclic_hz * n_samples / fs + 1e-9) + 1
    if count < 2:
        raise InputError(
            f"The signal has {n_samples} samples, too short to show {max_cyclic_hz:g} Hz, which "
            f"needs {math.ceil(fs / max_cyclic_hz)}. Pass a longer signal or raise max_cyclic_hz."
        )
    return count


def _group_by_angle(
    x: Windows | np.ndarray, angles: np.ndarray | None
) -> Iterator[tuple[Windows | np.ndarray, np.ndarray | None]]:
    """Yield consecutive items with equal angles, such as windows at one speed, and that angle."""
    if angles is None:
        yield x, None
    elif len(angles) == 1:
        yield x, angles[0]
    else:
        changes = 1 + np.flatnonzero(np.diff(angles, axis=0).any(axis=1))
        for start, stop in pairwise([0, *changes, len(angles)]):
            yield x[start:stop], angles[start]


def _iterate_row_chunks(x: Windows | np.ndarray) -> Iterator[np.ndarray]:
    """Yield ``x`` as (row, sample) arrays of bounded size."""
    n_samples = x.shape[-1]
    items = x if isinstance(x, Windows) else x.reshape(-1, n_samples)
    step = max(1, _CHUNK_SAMPLES // math.prod(items.shape[1:]))
    for start in range(0, len(items), step):
        yield np.asarray(items[start : start + step]).reshape(-1, n_samples)


# The wavelets: G in the equation

# A band ends where its gain falls to this value, -60 dB.
_CUTOFF_GAIN = 1e-3
# The conventional Morlet, whose gain at 0 Hz is negligible.
_DEFAULT_CYCLES = 6.0
# A PyWavelets wavelet is sampled at this many times, and zero-padded to this length for its FFT.
_WAVELET_SAMPLES = 2**11
_WAVELET_FFT_SIZE = 2**17
# Its gains are tabulated finely enough for nearest-neighbour lookup.
_GAIN_TABLE_SIZE = 2**16


@dataclass(frozen=True)
class WaveletFilter:
    """A wavelet as a band-pass filter. Frequencies are ratios to the carrier, where the gain is 1.

    Attributes
    ----------
    low, high : float
        The band's edges, beyond which the gain is below -60 dB.
    max_beat : float
        The maximum distance of two lines whose beat is strong enough to show in the envelope.
    compute_gain : callable
        Maps an array of frequencies, which it may overwrite, to the gains.
    """

    low: float
    high: float
    max_beat: float
    compute_gain: Callable[[np.ndarray], np.ndarray]


def get_wavelet_filter(wavelet: str, cycles: float | None) -> WaveletFilter:
    """Return the filter of ``"morlet"`` with ``cycles``, or of a complex PyWavelets wavelet."""
    if wavelet == "morlet":
        cycles = _DEFAULT_CYCLES if cycles is None else validate_positive("cycles", cycles)
        return _make_morlet_filter(cycles)
    if cycles is not None:
        raise InputError(
            f"cycles={cycles!r} applies only to wavelet='morlet'; the name {wavelet!r} determines "
            "its own width. Omit cycles."
        )
    return _make_tabulated_filter(wavelet)


@lru_cache(maxsize=16)
def _make_morlet_filter(cycles: float) -> WaveletFilter:
    half_width = math.sqrt(-2 * math.log(_CUTOFF_GAIN)) / cycles

    def compute_gain(ratio: np.ndarray) -> np.ndarray:
        # exp(-(cycles * (ratio - 1))**2 / 2), in place.
        ratio -= 1
        exponent = np.square(ratio, out=ratio)
        exponent *= -(cycles**2) / 2
        # The limit avoids subnormal numbers in the tails, which are slow.
        np.maximum(exponent, -20, out=exponent)
        return np.exp(exponent, out=exponent)

    return WaveletFilter(1 - half_width, 1 + half_width, math.sqrt(2) * half_width, compute_gain)


@lru_cache(maxsize=16)
def _make_tabulated_filter(name: str) -> WaveletFilter:
    ratios, gains = _compute_frequency_response(_load_complex_wavelet(name))
    low, high = float(ratios[0]), float(ratios[-1])
    grid, step = np.linspace(low, high, _GAIN_TABLE_SIZE, retstep=True)
    # The zero at each end is the gain outside the band.
    table = np.pad(np.interp(grid, ratios, gains), 1).astype(np.float32)

    def compute_gain(ratio: np.ndarray) -> np.ndarray:
        # The offset is 1 for the leading zero, plus 0.5 for rounding.
        index = (ratio - low) / float(step) + 1.5
        return table.take(index.astype(np.intp), mode="clip")

    return WaveletFilter(low, high, high - low, compute_gain)


def _load_complex_wavelet(name: str) -> Any:
    import pywt

    advice = "Pass 'morlet' or a complex wavelet: 'cmor1.5-1.0', 'cgau4', 'shan0.5-1.0', ..."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # pywt only warns about a name without parameters
            wavelet = pywt.ContinuousWavelet(name)
    except (ValueError, TypeError, FutureWarning) as error:
        raise InputError(f"wavelet is {name!r}: {error} {advice}") from error
    if not wavelet.complex_cwt:
        raise InputError(f"wavelet is {name!r}, which is real and has no envelope. {advice}")
    return wavelet


def _compute_frequency_response(wavelet: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return ascending ratios to the centre frequency within the band, and the gains at them."""
    psi, time = wavelet.wavefun(length=_WAVELET_SAMPLES)
    frequency = np.fft.fftshift(np.fft.fftfreq(_WAVELET_FFT_SIZE, time[1] - time[0]))
    response = np.fft.fftshift(np.fft.fft(psi, _WAVELET_FFT_SIZE))
    response *= np.exp(-2j * np.pi * frequency * time[0])
    # The Gaussian derivatives declare no centre, and peak at a negative frequency. Dividing by it
    # mirrors the filter, which gives the same envelope for a real signal.
    centre = wavelet.center_frequency or frequency[np.abs(response).argmax()]
    # These wavelets are symmetric in time, so their response is real up to a constant phase.
    gains = (response / response[np.abs(frequency - centre).argmin()]).real
    above_cutoff = np.flatnonzero(np.abs(gains) > _CUTOFF_GAIN)
    passband = np.arange(above_cutoff[0], above_cutoff[-1] + 1)
    if centre < 0:
        passband = passband[::-1]
    return frequency[passband] / centre, gains[passband]


# The transform

# Complex points in one batch of inverse FFTs: enough to fill a CPU's cache, or to saturate a GPU.
_CPU_BATCH_POINTS = 2**17
_GPU_BATCH_POINTS = 2**25
# Gains are cached up to this product of carriers and samples, which is about 30 MB.
_MAX_CACHED_GAINS = 2**24
# The factor 2 of the analytic signal, squared, times 2 for a one-sided spectrum.
_AMPLITUDE_SCALE = 8


class _CarrierGroup(NamedTuple):
    """Adjacent carriers that share the FFT bins [``low``, ``high``) and an inverse FFT size.

    ``first_index`` is the index of the first among all carriers, and ``centres`` are in FFT bins.
    """

    first_index: int
    centres: tuple[float, ...]
    low: int
    high: int
    fft_size: int

    @property
    def n_points(self) -> int:
        return len(self.centres) * self.fft_size


def compute_envelope_spectra(
    rows: np.ndarray,
    carrier_bins: np.ndarray,
    band: WaveletFilter,
    out: np.ndarray,
    *,
    device: str = "cpu",
    resampler: AngleResampler | None = None,
) -> None:
    """Fill ``out`` with the one-sided spectrum of the squared envelope in each band.

    Parameters
    ----------
    rows : float32 array, (row, sample)
    carrier_bins : array, (carrier,)
        The bands' centres, in bins of the rows' FFT.
    band : WaveletFilter
        The shape of each band.
    out : array, (row, carrier, cyclic)
        Receives amplitudes, and phases too if it is complex. Column 0 is twice the mean of the
        squared envelope.
    device : str
        ``"cpu"`` for scipy, else a torch device name.
    resampler : AngleResampler, optional
        Converts the spectra to shaft angle.
    """
    n_rows, n_samples = rows.shape
    n_cyclic = resampler.n_input_bins if resampler else out.shape[2]
    xp, rfft, ifft, array_device = _select_backend(device)
    is_numpy = xp is np

    centred = xp.asarray(rows - rows.mean(axis=1, keepdims=True), device=array_device)
    fourier, zero_bin = rfft(centred, norm="forward"), 0
    if band.low < 0:
        # The band extends into the negative frequencies.
        zero_bin = (n_samples - 1) // 2
        negative = xp.flip(fourier[:, 1 : zero_bin + 1], (1,)).conj()
        fourier = xp.concatenate([negative, fourier], axis=1)
    is_cacheable = len(carrier_bins) * n_samples <= _MAX_CACHED_GAINS
    get_gains = _get_cached_gains if is_cacheable else _compute_gains

    groups = _plan_groups(tuple(carrier_bins.tolist()), band, n_rows, n_samples, n_cyclic)
    batch_points = _CPU_BATCH_POINTS if is_numpy else _GPU_BATCH_POINTS
    # Each thread reuses one workspace for a batch's band signals and envelopes. Allocating them for
    # each batch would add 50% to the time.
    max_points = max(
        min(_count_batch_rows(group, batch_points), n_rows) * group.n_points for group in groups
    )
    workspace_shape = (get_thread_count(len(groups)), 2, max_points)
    workspaces = xp.empty(workspace_shape, dtype=fourier.dtype, device=array_device)

    def transform_group(group: _CarrierGroup, workspace: Any) -> None:
        n_carriers, width = len(group.centres), group.high - group.low
        gains = xp.asarray(get_gains(group, band), device=array_device)
        step = _count_batch_rows(group, batch_points)
        for row in range(0, n_rows, step):
            sliced = fourier[row : row + step, None, zero_bin + group.low : zero_bin + group.high]
            shape = (len(sliced), n_carriers, group.fft_size)
            filtered = workspace[0, : math.prod(shape)].reshape(shape)
            envelope = workspace[1].view(centred.dtype)[: math.prod(shape)].reshape(shape)
            # The equation: G X, then |W| by an inverse FFT, then the FFT of |W|^2.
            xp.multiply(sliced, gains, out=filtered[..., :width])
            filtered[..., width:] = 0
            # An overflow leaves infinities, which the caller reports.
            with np.errstate(over="ignore", invalid="ignore"):
                xp.abs(ifft(filtered, norm="forward"), out=envelope)
                cyclic = rfft(xp.square(envelope, out=envelope))[..., :n_cyclic]
                if not is_numpy:
                    cyclic = cyclic.cpu().numpy()
                if resampler:
                    cyclic = resampler(cyclic)
                if not np.iscomplexobj(out):
                    cyclic = np.abs(cyclic)
                target = out[row : row + step, group.first_index : group.first_index + n_carriers]
                np.multiply(cyclic, _AMPLITUDE_SCALE / group.fft_size, out=target)

    # The threads share one iterator as their work queue.
    pending_groups = iter(groups)

    def transform_pending_groups(workspace: Any) -> None:
        for group in pending_groups:
            transform_group(group, workspace)

    points_per_group = n_rows * sum(group.n_points for group in groups) / len(groups)
    map_threaded(transform_pending_groups, workspaces, points_per_group if is_numpy else 0)


def _select_backend(device: str) -> tuple[Any, Any, Any, Any]:
    """Return the array module, its rfft, its ifft, which may overwrite its input, and a device."""
    if device != "cpu":
        import torch

        torch_device = select_device(device)
        # "cpu:0" selects torch on the CPU, so that this path can be tested without a GPU.
        if torch_device.type != "cpu" or device == "cpu:0":
            return torch, torch.fft.rfft, torch.fft.ifft, torch_device
    return np, scipy.fft.rfft, partial(scipy.fft.ifft, overwrite_x=True), "cpu"


def _compute_gains(group: _CarrierGroup, band: WaveletFilter) -> np.ndarray:
    """Return each band's gain over the group's FFT bins, (carrier, bin)."""
    bins = np.arange(group.low, group.high, dtype=np.float32)
    return band.compute_gain(bins / np.array(group.centres, np.float32)[:, None])


@lru_cache(maxsize=64)
def _get_cached_gains(group: _CarrierGroup, band: WaveletFilter) -> np.ndarray:
    return _compute_gains(group, band).astype(np.complex64)


# The FFT plan, which serves only speed

# scipy transforms this many rows at once, in little more than the time of one.
_SIMD_LANES = 4
# The overhead of one more group of carriers, as the number of points that take equally long.
_GROUP_OVERHEAD_POINTS = 2**13
# The fastest FFT sizes are one of these factors times a power of two.
_FAST_FFT_FACTORS = (8, 9, 10, 12, 15)


@lru_cache(maxsize=16)
def _plan_groups(
    centres: tuple[float, ...], band: WaveletFilter, n_rows: int, n_samples: int, n_cyclic: int
) -> list[_CarrierGroup]:
    """Group adjacent carriers while a shared FFT size costs less than it saves.

    The groups are sorted by descending cost, so that the threads finish together.
    """
    lows = [max(math.ceil(centre * band.low), -((n_samples - 1) // 2)) for centre in centres]
    highs = [min(math.floor(centre * band.high), n_samples // 2) + 1 for centre in centres]

    def choose_fft_size(carrier: int, width: int) -> int:
        # The squared envelope extends to `max_beat` bins. Its aliases must lie above `n_cyclic`.
        max_beat = min(math.ceil(centres[carrier] * band.max_beat), highs[carrier] - lows[carrier])
        min_size = max(width, max_beat + n_cyclic, 2 * n_cyclic - 2)
        return min(
            factor * 2 ** ((min_size - 1) // factor).bit_length() for factor in _FAST_FFT_FACTORS
        )

    groups: list[_CarrierGroup] = []
    required_points = 0  # of the last group's carriers, if each had its own FFT size
    for carrier, centre in enumerate(centres):
        own_size = choose_fft_size(carrier, highs[carrier] - lows[carrier])
        if groups:
            group = groups[-1]
            low, high = min(group.low, lows[carrier]), max(group.high, highs[carrier])
            size = max(group.fft_size, choose_fft_size(carrier, high - low))
            extended = _CarrierGroup(group.first_index, (*group.centres, centre), low, high, size)
            wasted_points = extended.n_points - required_points - own_size
            has_idle_lane = n_rows < 2 * _SIMD_LANES and n_rows * len(group.centres) % _SIMD_LANES
            if has_idle_lane:
                # A carrier in an idle lane is free, unless the size more than doubles.
                is_cheaper = wasted_points <= required_points
            else:
                is_cheaper = (
                    wasted_points <= _GROUP_OVERHEAD_POINTS / n_rows
                    and extended.n_points <= _CPU_BATCH_POINTS
                )
            if is_cheaper:
                groups[-1] = extended
                required_points += own_size
                continue
        groups.append(_CarrierGroup(carrier, (centre,), lows[carrier], highs[carrier], own_size))
        required_points = own_size
    return sorted(groups, key=lambda group: -group.n_points)


def _count_batch_rows(group: _CarrierGroup, batch_points: int) -> int:
    """Return the rows that fit in a batch: a multiple of the SIMD lanes, or enough to fill them."""
    n_rows = batch_points // group.n_points
    if n_rows >= _SIMD_LANES:
        n_rows -= n_rows % _SIMD_LANES
    return max(n_rows, math.ceil(_SIMD_LANES / len(group.centres)))
