"""Signal models common to the simulated rigs: impacts, load zones and resonances."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import signal

from faultlib.core.kinematics import Bearing, SpeedTrace
from faultlib.core.recording import Recording, validate_sample_rate
from faultlib.core.validation import InputError, validate_positive

__all__ = ["impacts"]

# Sources are generated at this multiple of the sample rate, then filtered and decimated as by an
# analogue-to-digital converter.
_OVERSAMPLING = 4
# Relative standard deviation of the interval between impacts, due to rolling element slip.
_SLIP = 0.01
# Maximum multiple of the nominal speed at which no rig's tone aliases at the oversampled rate.
_MAX_SPEED_MULTIPLE = 5.0
# Range of a tone's amplitude across machines, in multiples of the nominal amplitude.
_AMPLITUDE_RANGE = (0.7, 1.3)
# Standard deviation of the logarithm of the impact amplitudes.
_IMPACT_SCATTER = 0.15
# Damping ratio of the resonance in `impacts`, which gives a decay of about ten cycles.
_DAMPING = 0.05


class SignalGenerator:
    """Generates the oversampled source signals of one recording, from one time axis and RNG.

    Rotation frequencies are specified at the nominal speed and scaled by ``speed_profile``.
    """

    def __init__(
        self,
        fs: float,
        sample_count: int,
        rng: np.random.Generator,
        speed_profile: Sequence[float] | None = None,
    ) -> None:
        self.fs = fs * _OVERSAMPLING
        self.time = np.arange(sample_count * _OVERSAMPLING) / self.fs
        self.rng = rng
        # The trace has a nominal speed of 60 rpm, so its angle in revolutions equals the time in
        # seconds that any shaft would have needed at its nominal speed.
        self._trace = None
        self._nominal_time = self.time
        if speed_profile is not None:
            self._trace = _make_profile_trace(speed_profile, sample_count / fs)
            self._nominal_time = self._trace.interpolate_revolutions(self.time)

    def get_speed(self, nominal_rpm: float) -> float | SpeedTrace:
        """Return the actual speed of a shaft, in the form of `Recording`'s ``rpm`` argument."""
        if self._trace is None:
            return nominal_rpm
        return self._trace.scale_to_mean(nominal_rpm * self._trace.mean_rpm / 60)

    def generate_angle(self, hz: float) -> np.ndarray:
        """Return the angle in radians of a part that rotates at ``hz``, with a random phase."""
        revolutions = hz * self._nominal_time + self.rng.random()
        return (2 * np.pi * (revolutions - np.floor(revolutions))).astype(np.float32)

    def generate_harmonics(self, hz: float, amplitudes: list[float]) -> np.ndarray:
        """Return the sum of tones at 1, 2, ... times ``hz``, each within 30% of its amplitude."""
        tones = []
        for order, nominal_amplitude in enumerate(amplitudes, start=1):
            amplitude = nominal_amplitude * self.rng.uniform(*_AMPLITUDE_RANGE)
            tones.append(amplitude * np.cos(self.generate_angle(order * hz)))
        return np.sum(tones, axis=0)

    def generate_noise(self, cutoff_hz: float | None = None) -> np.ndarray:
        """Return Gaussian noise with unit RMS after decimation: white, or low-pass filtered."""
        white = self.rng.standard_normal(len(self.time), dtype=np.float32)
        if cutoff_hz is None:
            return white * _OVERSAMPLING**0.5
        filtered = signal.sosfilt(signal.butter(2, cutoff_hz, fs=self.fs, output="sos"), white)
        return filtered / filtered.std()

    def generate_impacts(self, hz: float, load: np.ndarray | float = 1.0) -> np.ndarray:
        """Return impulses at a mean rate of ``hz``, with slip and scatter, scaled by ``load``."""
        count = int(1.1 * hz * self._nominal_time[-1]) + 3  # upper bound for any slip
        intervals = (1 + _SLIP * self.rng.standard_normal(count)) / hz
        seconds = np.cumsum(intervals) - self.rng.random() * intervals[0]
        if self._trace:
            seconds = self._trace.interpolate_seconds(seconds[seconds < self._nominal_time[-1]])
        indices = (seconds * self.fs).astype(int)
        indices = indices[indices < len(self.time)]
        impulses = np.zeros(len(self.time))
        impulses[indices] = self.rng.lognormal(0, _IMPACT_SCATTER, len(indices))
        return impulses * load

    def make_resonance_filter(
        self, hz: float, damping: float
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return the filter of a structural mode. Its impulse response peaks at about 1."""
        step = 2 * np.pi * hz / self.fs
        decay = np.exp(-damping * step)
        damped_step = step * np.sqrt(1 - damping**2)
        denominator = [1, -2 * decay * np.cos(damped_step), decay**2]
        # The zero at 0 Hz models an accelerometer, which does not respond to a static force.
        return lambda force: signal.lfilter([1, -1], denominator, force)

    def decimate_channels(self, *channels: np.ndarray) -> np.ndarray:
        """Stack ``channels`` and decimate them to the recording's sample rate."""
        stacked = np.array(channels, dtype=np.float32)
        return signal.resample_poly(stacked, 1, _OVERSAMPLING, axis=1, padtype="mean")


def _make_profile_trace(speed_profile: Sequence[float], duration: float) -> SpeedTrace:
    """Validate ``speed_profile`` and return its trace for a nominal speed of 60 rpm."""
    multiples = np.asarray(speed_profile)
    is_numeric_vector = multiples.ndim == 1 and multiples.dtype.kind in "fiu"
    is_in_range = is_numeric_vector and np.all(
        (multiples >= 0) & (multiples <= _MAX_SPEED_MULTIPLE)
    )
    if not (is_in_range and multiples.any()):
        raise InputError(
            f"speed_profile is {speed_profile!r}; pass multiples of the nominal speed from 0 to "
            f"{_MAX_SPEED_MULTIPLE:g}, not all 0, as (0.5, 1) for a run-up from half speed."
        )
    seconds = np.linspace(0, duration, len(multiples))
    return SpeedTrace.from_rpm(seconds, 60.0 * multiples, duration=duration)


def compute_load_zone(angle: np.ndarray, extent: float) -> np.ndarray:
    """Return Stribeck's load distribution; ``extent`` is 0.5 for half the ring and 1 for all."""
    return np.clip(1 - (1 - np.cos(angle)) / (2 * extent), 0, None) ** 1.5


def make_outer_ring_bearing(geometry: Bearing, ring_order: float) -> Bearing:
    """Return ``geometry`` with a fixed inner ring and an outer ring that rotates at ``ring_order``.

    Ball pass frequencies depend only on the rings' relative speed. The cage follows the outer ring.
    """
    return Bearing.from_orders(
        bpfi=geometry.bpfi * ring_order,
        bpfo=geometry.bpfo * ring_order,
        bsf=geometry.bsf * ring_order,
        ftf=(1 - geometry.ftf) * ring_order,
    )


def normalize_rms(x: np.ndarray) -> np.ndarray:
    """Return ``x`` scaled to unit standard deviation."""
    return x / x.std()


def impacts(
    *,
    fault_hz: float = 87.0,
    resonance_hz: float = 3000.0,
    snr_db: float | None = None,
    seconds: float = 2.0,
    fs: float = 12_000.0,
    rpm: float | None = None,
    bearing: Bearing | None = None,
    speed_profile: Sequence[float] | None = None,
    random_state: int | None = 0,
) -> Recording:
    """Simulate the simplest bearing fault: a train of impacts that excite one resonance.

    Slip varies each interval by about 1%, so the signal is not periodic but pseudo-cyclostationary:
    the fault frequency is strong in its envelope spectrum and weak in its spectrum.

    Parameters
    ----------
    fault_hz : float
        The fault frequency: the mean repetition rate of the impacts.
    resonance_hz : float
        The resonance frequency, between ``fault_hz`` and ``fs / 2``.
    snr_db : float, optional
        Adds white noise, at this ratio of impact power to noise power.
    seconds : float
        The duration.
    fs : float
        The sample rate in Hz.
    rpm : float, optional
        The shaft speed at which the impacts repeat at ``fault_hz``. It is stored in the recording.
    bearing : Bearing, optional
        Stored in the recording; it does not affect the signal.
    speed_profile : sequence of float, optional
        Multiples of ``rpm`` at evenly spaced times from start to end, interpolated linearly:
        ``(0.5, 1)`` is a run-up. The impact rate follows it, and it is stored as ``speed``.
    random_state : int or None
        The same seed gives the same impacts at any ``snr_db``.

    Returns
    -------
    Recording
        One channel, in which the impacts have an RMS of 1.

    Examples
    --------
    >>> impacts(fault_hz=87, snr_db=-10)
    <Recording impacts at 87 Hz: 1 channel, 2 s at 12000 Hz, simulated>
    >>> impacts(fault_hz=87, rpm=1800, speed_profile=(0.5, 1)).speed
    <SpeedTrace: 909 to 1791 rpm in 2 s>
    """
    fs = validate_sample_rate(fs)
    validate_positive("fault_hz", fault_hz)
    validate_positive("resonance_hz", resonance_hz)
    if not fault_hz < resonance_hz < fs / 2:
        raise InputError(
            f"resonance_hz is {resonance_hz:g}; pass a value between fault_hz ({fault_hz:g}) and "
            f"the Nyquist frequency ({fs / 2:g})."
        )
    mean_hz = fault_hz
    if speed_profile is not None:
        if rpm is None:
            raise InputError(
                "speed_profile contains multiples of rpm, so pass rpm= too, as in rpm=1800."
            )
        mean_hz *= _make_profile_trace(speed_profile, duration=1).mean_rpm / 60
    if validate_positive("seconds", seconds) * mean_hz < 2:
        raise InputError(f"seconds is {seconds:g}; two impacts take at least {2 / mean_hz:.3g}.")
    rng = np.random.default_rng(random_state)
    generator = SignalGenerator(fs, round(seconds * fs), rng, speed_profile)
    resonance = generator.make_resonance_filter(resonance_hz, _DAMPING)
    x = normalize_rms(generator.decimate_channels(resonance(generator.generate_impacts(fault_hz))))
    if snr_db is not None:
        x = x + 10 ** (-snr_db / 20) * rng.standard_normal(x.shape)
    speed = None if rpm is None else generator.get_speed(validate_positive("rpm", rpm))
    name = f"impacts at {fault_hz:g} Hz"
    return Recording(x, fs, rpm=speed, bearing=bearing, name=name, simulated=True)
