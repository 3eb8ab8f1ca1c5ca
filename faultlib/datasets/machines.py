"""Random machines with random faults, on which `CyclicNet` is pre-trained.

Nuisances are drawn independently of the fault, because one that occurred in a single class would be
learned as that class. Time is in samples and frequency in cycles per sample, since the network
works in orders. Angles are in shaft revolutions.

The literals in the functions are the simulator's prior: the probability of each effect, and ranges
that are wide enough to include any real machine. The shipped weights were trained on exactly these
draws, so changing a literal or the order of the draws requires retraining.
"""

from dataclasses import dataclass

import numpy as np
import scipy.fft
from scipy.special import expit

from faultlib.core.kinematics import Bearing
from faultlib.core.labels import PARTS
from faultlib.datasets.simulate import compute_load_zone, make_outer_ring_bearing

# The main nuisances, and the fraction of machines that have each.
NUISANCES = {"tones": 0.65, "other impacts": 0.4, "knocks": 0.25, "wrong speed": 0.05}
# Signal lengths. Simulation time grows with length, so few signals exceed the typical length.
_MIN_SAMPLES, _TYPICAL_SAMPLES, _MAX_SAMPLES = 1024, 2**16, 2**17
# Probabilities of 0, 1, 2 and 3 damaged parts, and of each of `PARTS` being selected.
_DEFECT_COUNT_PROBABILITIES = (0.2, 0.58, 0.21, 0.01)
_DEFECT_PART_PROBABILITIES = (0.31, 0.31, 0.31, 0.07)
# Minimum relative distance of an unrelated source's order from every bearing order. It exceeds the
# maximum error of a defect's order.
_MIN_ORDER_DISTANCE = 0.04
# Maximum tone frequency in cycles per sample, as after an anti-alias filter.
_MAX_TONE_FREQUENCY = 0.47
# Number of frequencies of a transfer function, and number of bands for power estimates.
_RESPONSE_POINTS, _BAND_COUNT = 512, 8
# Fault threshold: impact power relative to the housing vibration, in the band with the highest
# ratio. Healthy bearings have weaker lines than this at the race orders, stronger ones at the cage
# order, and almost none at the ball order.
_FAULT_THRESHOLD_DB = {"inner": -6.0, "outer": -6.0, "ball": -9.0, "cage": -2.0}
# Scale of the logistic function that converts the excess over the threshold to a soft label.
_LABEL_SCALE_DB = 1.2
# Weight of other sources in that ratio. They mask a fault but do not reduce its severity.
_MASKING_WEIGHT = 0.2


@dataclass(frozen=True)
class TrainingExample:
    """One simulated recording, with its soft labels.

    Attributes
    ----------
    x : ndarray, shape (sample,)
    stated_speed : float
        The speed that a user would specify, in revolutions per sample, with a small or gross error.
    bearing : Bearing
    faults : ndarray, shape (part,)
        The fault probability of each of `PARTS`.
    nuisances : ndarray of bool, shape (nuisance,)
        Which of `NUISANCES` are present.
    """

    x: np.ndarray
    stated_speed: float
    bearing: Bearing
    faults: np.ndarray
    nuisances: np.ndarray


def simulate_training_example(rng: np.random.Generator) -> TrainingExample:
    """Simulate one recording of a new random machine."""
    machine = _Machine(rng)
    nuisances = rng.random(len(NUISANCES)) < list(NUISANCES.values())
    has_tones, has_other_impacts, has_transients, has_wrong_speed = nuisances
    structure, noise = machine.generate_background()
    background = structure + noise

    defects = {}
    level_db = rng.uniform(-6, 27)
    for part in _draw_damaged_parts(rng):
        # Simultaneous faults often have similar levels.
        is_similar = machine.draw_bernoulli(0.65)
        part_db = level_db + rng.normal(0, 3) if is_similar else rng.uniform(-20, 12)
        defects[part] = _scale_to_level(machine.generate_defect(part), background, part_db)
    other_sources = []
    if has_other_impacts:
        for _ in range(rng.choice([1, 2], p=[0.85, 0.15])):
            impacts = machine.generate_other_impacts()
            other_sources.append(_scale_to_level(impacts, background, rng.uniform(-14, 16)))
    if has_transients:
        transients = machine.generate_transients()
        other_sources.append(_scale_to_level(transients, background, rng.uniform(-12, 16)))
    rms = np.sqrt(2) * np.linalg.norm(background)  # a one-sided spectrum has half the power
    if has_tones:
        structure = structure + rms * scipy.fft.rfft(machine.generate_waviness(), norm="forward")
    masking = noise + sum([*defects.values(), *other_sources])
    faults = _compute_soft_labels(defects, structure, masking)

    x = scipy.fft.irfft((structure + masking) / rms, machine.sample_count, norm="forward")
    x += machine.generate_shaft_tones()
    if has_tones and machine.draw_bernoulli(0.5):
        x += machine.generate_gear_tones()
    if machine.draw_bernoulli(0.05):  # ADC clipping
        x = x.clip(*np.quantile(x[:4096], [0.003, 0.997]).astype(np.float32))

    # The stated speed is either measured or taken from a nameplate.
    error = rng.normal(0, 0.002) if machine.draw_bernoulli(0.6) else rng.uniform(-0.027, 0.027)
    if has_wrong_speed:
        # At the stated speed, the impacts then match no part of the bearing.
        error = rng.choice([-1, 1]) * machine.draw_log_uniform(0.09, 0.75)
        faults[:] = 0
    return TrainingExample(x, machine.speed * np.exp(error), machine.bearing, faults, nuisances)


def _draw_damaged_parts(rng: np.random.Generator) -> list[str]:
    count = rng.choice(len(_DEFECT_COUNT_PROBABILITIES), p=_DEFECT_COUNT_PROBABILITIES)
    parts = rng.choice(PARTS, count, replace=False, p=_DEFECT_PART_PROBABILITIES).tolist()
    # A ball defect also has lines at the cage frequency, so it would mask a cage defect.
    return [part for part in parts if part != "cage" or "ball" not in parts]


def _compute_soft_labels(
    defects: dict[str, np.ndarray], structure: np.ndarray, masking: np.ndarray
) -> np.ndarray:
    """Return each part's fault probability, from its maximum signal-to-noise ratio over bands."""
    labels = np.zeros(len(PARTS), dtype=np.float32)
    for part, defect in defects.items():
        masking_power = _MASKING_WEIGHT * _compute_band_powers(masking - defect)
        ratios = _compute_band_powers(defect) / (_compute_band_powers(structure) + masking_power)
        excess_db = 10 * np.log10(ratios.max() + 1e-9) - _FAULT_THRESHOLD_DB[part]
        labels[PARTS.index(part)] = expit(excess_db / _LABEL_SCALE_DB)
    return labels


def _scale_to_level(source: np.ndarray, background: np.ndarray, level_db: float) -> np.ndarray:
    """Scale ``source`` so that its maximum band power ratio to ``background`` is ``level_db``."""
    ratio = (_compute_band_powers(source) / _compute_band_powers(background)).max()
    return source * np.float32(10 ** (level_db / 20) / np.sqrt(ratio + 1e-30))


def _compute_band_powers(source: np.ndarray) -> np.ndarray:
    """Return the power of a spectrum in wide Gaussian bands, with centres a factor of 1.5 apart."""
    bin_starts = np.linspace(0, len(source), _RESPONSE_POINTS // 2, endpoint=False).astype(int)
    centres = 0.8 * len(source) / 1.5 ** np.arange(_BAND_COUNT)
    gains = np.exp(-16 * (bin_starts / centres[:, None] - 1) ** 2)
    return gains @ np.add.reduceat(np.abs(source) ** 2, bin_starts)


class _Machine:
    """A random shaft, bearing and housing.

    Background and impact sources are returned as spectra at the sensor, and tones as waveforms.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.bearing, self.rotating_ring, self.ring_order = self._draw_bearing()
        self.speed, self.sample_count = self._draw_sampling()
        # A lightly loaded test rig has so little slip that its impacts are periodic rather than
        # only cyclostationary. Cepstrum pre-whitening then removes them like tones.
        self.irregularity = self.draw_log_uniform(0.02, 0.3) if self.draw_bernoulli(0.3) else 1.0
        # Residual speed fluctuation, from the drive and from tracking error.
        fluctuation_std = self.irregularity * self.draw_log_uniform(1e-5, 4e-3)
        fluctuation = fluctuation_std * self.draw_slow_noise(int(rng.integers(2, 12)))
        self.angle = np.cumsum(self.speed * (1 + fluctuation), dtype=float)
        self.revolutions = float(self.angle[-1])
        self.modes = [self._draw_mode() for _ in range(rng.integers(1, 7))]

    def draw_bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability

    def draw_log_uniform(self, low: float, high: float) -> float:
        return float(low * (high / low) ** self.rng.random())

    def draw_slow_noise(self, knots: int) -> np.ndarray:
        """Return piecewise linear noise of about unit amplitude, with ``knots`` segments."""
        indices = np.linspace(0, knots, self.sample_count)
        return np.interp(indices, np.arange(knots + 1), self.rng.standard_normal(knots + 1))

    def _draw_sampling(self) -> tuple[float, int]:
        """Draw the shaft speed in revolutions per sample, and the number of samples."""
        max_order = max(self.bearing.fault_orders.values())
        is_short = self.draw_bernoulli(0.12)
        revolutions = self.draw_log_uniform(3, 16) if is_short else self.draw_log_uniform(10, 400)
        # Signals of many revolutions mostly get a low sample rate, to limit simulation time.
        budget = np.clip(_TYPICAL_SAMPLES / revolutions / max_order, 30, 900)
        max_samples_per_impact = 900 if self.draw_bernoulli(0.15) else budget
        samples_per_impact = self.draw_log_uniform(16, max_samples_per_impact)
        speed = 1 / (max_order * samples_per_impact)
        requested_length = int(np.clip(revolutions / speed, _MIN_SAMPLES, _MAX_SAMPLES))
        return speed, scipy.fft.next_fast_len(requested_length, real=True)

    def _draw_bearing(self) -> tuple[Bearing, str, float]:
        """Draw the bearing, the ring that rotates through the load zone, and that ring's order."""
        # A near-integer order resembles a shaft harmonic, so it is drawn more often.
        is_near_integer = self.draw_bernoulli(0.25)
        while True:
            count_range = (7, 14) if self.draw_bernoulli(0.7) else (6, 28)
            count = int(self.rng.integers(*count_range))
            # The elements fill a half to three quarters of the pitch circle.
            diameter = min(self.rng.uniform(1.5, 2.4) / count, 0.33)
            contact_angle = self.rng.choice([0, 0, 15, 30]).item()
            bearing = Bearing(count, diameter, 1.0, contact_angle)
            if not is_near_integer or 0.02 < abs(bearing.bpfo - round(bearing.bpfo)) < 0.12:
                break
        if self.draw_bernoulli(0.9):
            return bearing, "inner", 1.0
        # In a planet or wheel bearing the outer ring rotates, at other than the stated speed.
        order = self.draw_log_uniform(0.4, 1.5)
        return make_outer_ring_bearing(bearing, order), "outer", order

    def _draw_mode(self) -> np.ndarray:
        """Draw the frequency response of one resonance, or a cluster of them, with peak gain 1."""
        is_high = self.draw_bernoulli(0.6)
        centre = self.rng.uniform(0.12, 0.46) if is_high else self.draw_log_uniform(0.025, 0.3)
        ratio = np.linspace(0, 0.5, _RESPONSE_POINTS) / centre
        damping = 2 * self.draw_log_uniform(0.012, 0.2)
        return 1j * damping * ratio / (1 - ratio**2 + 1j * damping * ratio)

    def _filter_by_housing(self, excitation: np.ndarray) -> np.ndarray:
        """Return the spectrum of ``excitation`` filtered by a random combination of the modes."""
        weights = self.rng.lognormal(0, 1, len(self.modes))
        weights *= self.rng.choice([-1, 1], len(self.modes))
        response = (weights @ self.modes).astype(np.complex64)
        spectrum = scipy.fft.rfft(excitation.astype(np.float32))
        indices = np.linspace(0, _RESPONSE_POINTS - 1, len(spectrum))
        gains = np.interp(indices, np.arange(_RESPONSE_POINTS), response)
        return spectrum * gains.astype(np.complex64)

    def _draw_white_noise(self) -> np.ndarray:
        return self.rng.standard_normal(self.sample_count, dtype=np.float32)

    def generate_background(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the spectra of modulated roughness and flow noise, and of sensor noise."""
        roughness = self._draw_white_noise()
        for order in (1.0, self.bearing.ftf, self._draw_other_order()):
            if self.draw_bernoulli(0.25):
                harmonics = np.arange(1, 5)
                amplitudes = self.rng.lognormal(0, 1, len(harmonics)) / harmonics
                wave = self._generate_periodic(order, harmonics, amplitudes)
                roughness *= np.exp(self.rng.uniform(0, 0.3) * wave)
        if self.draw_bernoulli(0.25):
            knots = int(self.revolutions * self.draw_log_uniform(0.05, 5)) + 1
            log_gain = self.rng.uniform(0, 0.5) * self.draw_slow_noise(knots)
            roughness *= np.exp(log_gain).astype(np.float32)
        structure = self._filter_by_housing(roughness)
        white = scipy.fft.rfft(self._draw_white_noise())
        ratio = np.linalg.norm(structure) / np.linalg.norm(white)
        noise_db = self.rng.uniform(-30, 24)
        return structure, white * np.float32(ratio * 10 ** (noise_db / 20))

    def generate_defect(self, part: str) -> np.ndarray:
        """Return the spectrum of the impacts of a local defect on ``part``."""
        rng = self.rng
        cage_order = self.bearing.ftf
        # Order error from skidding, and from a contact angle that differs from the data sheet's.
        is_accurate = self.draw_bernoulli(0.75)
        order_error = rng.normal(0, 0.005) if is_accurate else rng.uniform(-0.025, 0.025)
        order = self.bearing.fault_orders[part] * (1 + order_error)
        angles = self._draw_impact_angles(order, slip=self.draw_log_uniform(2e-4, 0.02))
        amplitudes = np.ones(len(angles))
        if part == "ball":
            # A ball strikes the rings alternately, and passes through the load zone at cage speed.
            amplitudes[::2] *= rng.uniform(0.2, 1)
            amplitudes *= self._draw_load(angles, cage_order, probability=0.8)
        elif part != "cage":
            # Unbalance or a loose fit rotates the load, which also modulates a stationary ring.
            modulation_probability = 0.88 if part == self.rotating_ring else 0.3
            amplitudes *= self._draw_load(angles, self.ring_order, modulation_probability)
            amplitudes *= self._draw_load(angles, cage_order, probability=0.12)
        if self.draw_bernoulli(0.75 if part == "ball" else 0.12):
            angles, amplitudes = self._group_into_bursts(
                angles, amplitudes, order, keeps_phase=part != "ball"
            )
        return self._generate_impact_spectrum(angles, amplitudes, order)

    def generate_other_impacts(self) -> np.ndarray:
        """Return the spectrum of impacts from looseness, a chipped tooth, a valve or a drive."""
        order = self._draw_other_order()
        slip = 0 if self.draw_bernoulli(0.7) else self.draw_log_uniform(1e-4, 0.01)
        angles = self._draw_impact_angles(order, slip)
        amplitudes = self._draw_load(angles, 1.0, probability=0.2)
        if self.draw_bernoulli(0.12):
            angles, amplitudes = self._group_into_bursts(
                angles, amplitudes, order, keeps_phase=True
            )
        return self._generate_impact_spectrum(angles, amplitudes, order)

    def generate_transients(self) -> np.ndarray:
        """Return the spectrum of aperiodic transients: external shocks, dirt or cavitation."""
        count = int(self.draw_log_uniform(1, 6 * self.revolutions + 2))
        angles = self.rng.uniform(0, self.revolutions, count)
        amplitudes = self.rng.lognormal(0, self.rng.uniform(0.2, 1), count)
        amplitudes *= self._draw_load(angles, 1.0, probability=0.2)
        amplitudes *= self._draw_load(angles, self.bearing.ftf, probability=0.2)
        return self._generate_impact_spectrum(angles, amplitudes, self.draw_log_uniform(1, 30))

    def _draw_other_order(self) -> float:
        """Draw the order of a source that is unrelated to the bearing."""
        bearing_orders = np.array([*self.bearing.fault_orders.values(), self.bearing.bsf])
        while True:
            draw = self.rng.random()
            if draw < 0.3:  # a harmonic of the shaft; else a subharmonic, or any order
                return float(self.rng.choice([1, 1, 1, 1, 2, 2, 3, 4, 5, 6, 7]))
            order = 1 / self.rng.integers(2, 6) if draw < 0.45 else self.draw_log_uniform(0.12, 16)
            if np.abs(order / bearing_orders - 1).min() > _MIN_ORDER_DISTANCE:
                return float(order)

    def _draw_impact_angles(self, order: float, slip: float) -> np.ndarray:
        """Draw the shaft angles of impacts at ``order``. Slip accumulates; jitter does not."""
        count = int(1.1 * order * self.revolutions) + 3
        intervals = 1 + self.irregularity * slip * self.rng.standard_normal(count)
        jitter = self.draw_log_uniform(1e-4, 0.04) * self.rng.standard_normal(count)
        return (np.cumsum(intervals) + self.irregularity * jitter - self.rng.random()) / order

    def _draw_load(self, angles: np.ndarray, order: float, probability: float) -> np.ndarray:
        """Draw the load at ``angles``: modulated at ``order`` with ``probability``, else 1."""
        if not self.draw_bernoulli(probability):
            return np.ones(len(angles))
        angle = 2 * np.pi * (order * angles + self.rng.random())
        preload = self.draw_log_uniform(0.01, 0.4)
        return preload + compute_load_zone(angle, self.draw_log_uniform(0.12, 2.5))

    def _group_into_bursts(
        self, angles: np.ndarray, amplitudes: np.ndarray, order: float, keeps_phase: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Group impacts into bursts. Unless ``keeps_phase``, each burst has a random phase.

        That models a ball whose defect leaves the contact track and later returns to it.
        """
        draws = self.rng.random(len(angles))
        impacts_per_burst = self.draw_log_uniform(3 if keeps_phase else 1.3, 90)
        burst = np.cumsum(draws < 1 / impacts_per_burst)
        strengths = self.rng.lognormal(0, self.rng.uniform(0.4, 1.3), burst[-1] + 1)
        if not keeps_phase:
            # The spin rate also varies between bursts.
            skid = self.rng.normal(0, self.rng.uniform(0, 0.025), len(strengths))[burst]
            angles = angles + (np.cumsum(skid) + self.rng.random(len(strengths))[burst]) / order
        return angles, amplitudes * strengths[burst]

    def _generate_impact_spectrum(
        self, angles: np.ndarray, amplitudes: np.ndarray, order: float
    ) -> np.ndarray:
        """Return the spectrum at the sensor of impacts at the shaft ``angles``."""
        scatter = self.irregularity**0.5 * self.rng.uniform(0.02, 0.5)
        amplitudes = amplitudes * self.rng.lognormal(0, scatter, len(angles))
        if self.draw_bernoulli(0.04):  # onset within the recording
            amplitudes *= angles > self.rng.uniform(0.3, 0.8) * self.revolutions
        if self.draw_bernoulli(0.4):
            # An extended spall excites several impacts between its entry and exit.
            count = self.rng.integers(2, 9)
            offsets = self.draw_log_uniform(0.02, 0.45) / order * self.rng.random(count)
            shape_count = len(angles) if self.draw_bernoulli(0.5) else 1
            shape = self.rng.standard_normal((shape_count, count))
            angles = (angles[:, None] + offsets).ravel()
            amplitudes = (amplitudes[:, None] * shape).ravel()
        is_in_range = (angles > 0) & (angles < self.revolutions)
        angles, amplitudes = angles[is_in_range], amplitudes[is_in_range]
        # Rounding would add jitter, so each impact is divided linearly between two samples.
        indices = np.interp(angles, self.angle, np.arange(self.sample_count))
        indices = indices.clip(max=self.sample_count - 2)
        floor_indices, fraction = indices.astype(int), indices % 1
        samples = np.concatenate([floor_indices, floor_indices + 1])
        forces = np.concatenate([amplitudes * (1 - fraction), amplitudes * fraction])
        return self._filter_by_housing(np.bincount(samples, forces, self.sample_count))

    def generate_shaft_tones(self) -> np.ndarray:
        """Return unbalance and misalignment tones, relative to a background of unit RMS."""
        harmonics = np.arange(1, 7)
        amplitudes = self.rng.lognormal(0, 0.8, 6) / harmonics**1.5
        rms = self.draw_log_uniform(0.02, 6) if self.draw_bernoulli(0.8) else 0
        return rms * self._generate_periodic(1.0, harmonics, amplitudes)

    def generate_waviness(self) -> np.ndarray:
        """Return the harmonic series of out-of-round parts. Their beats resemble modulation."""
        rng, bearing = self.rng, self.bearing
        x = np.zeros(self.sample_count, dtype=np.float32)
        for _ in range(rng.choice(3, p=[0.3, 0.5, 0.2])):
            orders = [1.0, 1.0, self._draw_other_order(), self._draw_other_order(), bearing.ftf / 2]
            x += self.draw_log_uniform(0.2, 4) * self._generate_harmonic_series(rng.choice(orders))
        for order in (bearing.bpfi, bearing.bpfo):
            # A healthy bearing has tones at its own orders too.
            if self.draw_bernoulli(0.35):
                rms = self.draw_log_uniform(0.2, 2)
                x += rms * self._generate_harmonic_series(order * rng.normal(1, 0.004))
        return x

    def _list_harmonics(self, order: float) -> np.ndarray:
        return np.arange(1, max(int(_MAX_TONE_FREQUENCY / self.speed / order), 2))

    def _generate_harmonic_series(self, order: float) -> np.ndarray:
        """Return harmonics of ``order`` with random amplitudes, as from waviness or motor slots."""
        harmonics = self._list_harmonics(order)
        response = np.abs(self.rng.lognormal(0, 1.5, len(self.modes)) @ self.modes)
        frequencies = np.linspace(0, 0.5, len(response))
        gains = np.interp(harmonics * order * self.speed, frequencies, response)
        amplitudes = self.rng.lognormal(0, self.rng.uniform(0.4, 2), len(harmonics))
        return self._generate_periodic(order, harmonics, amplitudes * gains)

    def generate_gear_tones(self) -> np.ndarray:
        """Return gear mesh harmonics, with sidebands spaced at the gear's rotation frequency."""
        order = 1.0 if self.draw_bernoulli(0.6) else self._draw_other_order()
        harmonics = self._list_harmonics(order)
        tooth_count = int(self.draw_log_uniform(11, max(len(harmonics), 12)))
        # Distance of each rotation harmonic from the nearest mesh harmonic.
        sideband = np.abs((harmonics + tooth_count // 2) % tooth_count - tooth_count // 2)
        amplitudes = self.rng.lognormal(0, 0.8, len(harmonics))
        amplitudes *= self.draw_log_uniform(0.02, 0.4) ** sideband
        amplitudes /= 1 + harmonics / tooth_count
        rms = self.draw_log_uniform(0.3, 20)
        return rms * self._generate_periodic(order, harmonics, amplitudes)

    def _generate_periodic(
        self, order: float, harmonics: np.ndarray, amplitudes: np.ndarray
    ) -> np.ndarray:
        """Return a periodic waveform at ``order``, with unit RMS and random phases."""
        # Tabulate one cycle at a resolution that is sufficient for linear interpolation.
        length = scipy.fft.next_fast_len(16 * int(harmonics[-1]) + 256, real=True)
        spectrum = np.zeros(length // 2 + 1, dtype=np.complex64)
        spectrum[harmonics] = amplitudes * np.exp(2j * np.pi * self.rng.random(len(amplitudes)))
        cycle = scipy.fft.irfft(spectrum, length)
        cycle /= cycle.std() + 1e-30
        indices = self.angle * (order * length)
        floor_indices = indices.astype(np.int64)
        fraction = (indices - floor_indices).astype(np.float32)
        floor_indices %= length
        return cycle[floor_indices] + fraction * np.diff(cycle, append=cycle[:1])[floor_indices]
