"""Measurement of one segment: its modulation spectra, each part's logit and unexplained impacts.

The network proposes each part's logit, and the harmonic test bounds it, because healthy bearings
have lines too. The bounds were set manually after inspecting the public data sets.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.fft import next_fast_len

from faultlib.core.findings import Finding
from faultlib.core.kinematics import Bearing, SpeedTrace, make_time_grid
from faultlib.core.labels import PARTS
from faultlib.core.recording import Recording
from faultlib.core.validation import validate_fraction, validate_positive
from faultlib.models.network import load_pretrained_weights, run_network
from faultlib.spectra.beats import remove_tones
from faultlib.spectra.families import HarmonicFamily, find_families
from faultlib.spectra.features import extract_network_features
from faultlib.spectra.harmonics import (
    FALSE_ALARM,
    HARMONICS,
    MIN_DEPTH,
    FaultFamily,
    MaskedSpectra,
    find_fault_family,
    get_sideband_orders,
    sum_harmonics,
)
from faultlib.spectra.modulation import (
    PLAIN,
    PREWHITENED,
    ModulationSpectra,
    compute_modulation_spectra,
)
from faultlib.spectra.parameters import DEFAULT_PARAMETERS, FREQUENCY_TOLERANCE, WANDERING_WIDTH
from faultlib.spectra.power import estimate_noise_floor
from faultlib.spectra.shaft import refine_shaft_speed

# Options

# Strength, as a multiple of `min_depth`, from which a part's family would allow a certain verdict.
_STRONG_RATIO = 1.6
# Gears and unbalance modulate any machine at the shaft's orders, up to this multiple of
# `min_depth`.
_VERY_STRONG_RATIO = 3.2


@dataclass(frozen=True)
class DiagnosisOptions:
    """The options of `faultlib.diagnose`, and the thresholds that are derived from them."""

    other_hz: tuple[float, ...] = ()
    false_alarm: float = FALSE_ALARM
    min_depth: float = MIN_DEPTH

    @property
    def min_logit(self) -> float:
        """Logit above which a part is named: 0, or log(n) if ``false_alarm`` is n times lower."""
        return max(math.log(FALSE_ALARM) - math.log(self.false_alarm), 0.0)

    @property
    def strong_threshold(self) -> float:
        """Strength from which an unexplained family rules out ``normal``."""
        return _STRONG_RATIO * self.min_depth

    @property
    def very_strong_threshold(self) -> float:
        """Strength that no family of a healthy machine reaches, even at the shaft's orders."""
        return _VERY_STRONG_RATIO * self.min_depth


def validate_options(
    other_hz: Any, min_depth: Any, false_alarm: Any = FALSE_ALARM
) -> DiagnosisOptions:
    """Return the arguments of `faultlib.diagnose` as options, or raise `InputError`."""
    return DiagnosisOptions(
        other_hz=tuple(
            validate_positive("Each of other_hz", hz) for hz in np.ravel(other_hz).tolist()
        ),
        false_alarm=validate_fraction("false_alarm", false_alarm),
        min_depth=validate_positive("min_depth", min_depth),
    )


# The spectra of a segment

# End of the cyclic axis without a geometry, in orders: the fourth harmonic of most faults.
_MAX_ORDER_WITHOUT_GEOMETRY = 48
# Ratio of maximum to minimum speed at which an inverter's outer sidebands move by several bins in
# one frame.
_SWEEPING_RATIO = 1.03
# Random impacts are measured in this many of the highest bands, and in this range of orders: above
# slow load changes, and within the bandwidth of those bands.
_IMPULSIVE_BAND_COUNT = 5
_IMPULSIVE_ORDERS = (0.5, 6)
# A family is a beat if removing a few tones leaves at most this fraction of its amplitude, and no
# z-score above the maximum that noise reaches over all bands.
_MAX_RESIDUAL_FRACTION = 0.5
_NOISE_Z_SCORE = 4.5
# With almost no noise, the tones' leakage is significant but stays below this fraction of the
# amplitude. CWRU's most regular impacts retain four times as much.
_MAX_LEAKAGE_FRACTION = 0.001


@dataclass(frozen=True, eq=False)
class MeasuredSegment:
    """A segment of a recording with its spectra. Frequencies refer to the segment's mean speed.

    Attributes
    ----------
    samples : array, (channel, sample)
        A view of the recording's data.
    fs : float
        The sample rate in Hz.
    seconds : (float, float)
        The start and the end in the recording.
    is_sweeping : bool
        Whether the speed varies by more than a few percent within the segment.
    compute_spectra : callable
        Computes the spectra of other samples of the same length, with this segment's parameters.
    spectra : ModulationSpectra
        With one leading axis, of channels.
    stated_hz, shaft_hz : float
        The shaft speed as stated, and as refined from the shaft's harmonics.
    """

    samples: np.ndarray
    fs: float
    seconds: tuple[float, float]
    is_sweeping: bool
    compute_spectra: Callable[[np.ndarray], ModulationSpectra]
    spectra: ModulationSpectra
    stated_hz: float
    shaft_hz: float

    def refine_speed(self, nominal_hz: float) -> "MeasuredSegment":
        """Return a copy with ``shaft_hz`` refined within a few percent of ``nominal_hz``."""
        refined_hz = float(refine_shaft_speed(self.spectra, nominal_hz))
        # An optimum at the edge of the search range is the flank of a line outside it.
        # `refine_shaft_speed` returns it anyway, because saved models' features depend on it.
        is_at_edge = math.isclose(
            abs(refined_hz / nominal_hz - 1), DEFAULT_PARAMETERS.speed_tolerance
        )
        return replace(self, shaft_hz=nominal_hz if is_at_edge else refined_hz)

    def predict_logits(self, bearings: dict[int, Bearing], other_hz: Sequence[float]) -> np.ndarray:
        """Return the network's logits, (channel, part), for the channels that key ``bearings``.

        The multiples of ``other_hz`` are replaced by the noise floor in the network's input.
        """
        spectra = self.spectra[list(bearings)]
        if other_hz:
            unmasked = MaskedSpectra(spectra, other_hz).unmasked
            power = np.where(unmasked, spectra.power, spectra.floor)
            spectra = replace(
                spectra, power=power, floor=estimate_noise_floor(power, spectra.parameters)
            )
        features = extract_network_features(
            spectra, np.full(len(bearings), self.shaft_hz), [*bearings.values()]
        )
        return run_network(load_pretrained_weights(), features).parts

    def compute_floor_ratio(self, channel: int) -> float:
        """Return the noise floor divided by that of Gaussian noise. Random impacts raise it."""
        spectra = self.spectra[channel]
        revolutions = self.shaft_hz / spectra.bin_hz
        low, high = (round(order * revolutions) + 1 for order in _IMPULSIVE_ORDERS)
        floors = spectra.floor[..., min(low, spectra.n_bins - 1) : high + 1].mean(axis=-1)
        # A narrow resonance raises only the plain floor, and a single tone only the pre-whitened.
        ratios = (floors / spectra.gaussian_floor).min(axis=0)
        return float(ratios[:_IMPULSIVE_BAND_COUNT].max())

    def is_beat(self, family: FaultFamily) -> bool:
        """Return whether ``family`` is caused by the beat of a few pure tones, not by impacts."""
        # Pre-whitening has already removed all stationary tones.
        if family.view == PREWHITENED and not self.is_sweeping:
            return False
        period = self.fs / family.hz
        residual = remove_tones(self.samples[family.channel], period, is_sweeping=self.is_sweeping)
        if residual is None:
            return False
        _, amplitude = _measure_harmonics(self.spectra[family.channel], family)
        residual_spectra = self.compute_spectra(residual[None])[0]
        residual_z_score, residual_amplitude = _measure_harmonics(residual_spectra, family)
        if residual_z_score < _NOISE_Z_SCORE:
            return residual_amplitude < _MAX_RESIDUAL_FRACTION * amplitude
        return residual_amplitude < _MAX_LEAKAGE_FRACTION * amplitude


def _measure_harmonics(spectra: ModulationSpectra, family: FaultFamily) -> tuple[float, float]:
    """Return the maximum z-score and amplitude of ``family`` over the bands of one channel."""
    lines = MaskedSpectra(spectra).measure_lines(family.hz * HARMONICS, family.width)
    z_scores = sum_harmonics(lines.z_score, axis=-1) / len(HARMONICS) ** 0.5
    depths = np.sqrt(sum_harmonics(lines.power[PLAIN], axis=-1).clip(0))
    amplitudes = depths * spectra.band_power * spectra.select_passing_bands(family.hz)
    return float(z_scores.max()), float(amplitudes.max())


def measure_segment(recording: Recording, trace: SpeedTrace, span: slice) -> MeasuredSegment:
    """Compute the spectra of the samples in ``span``, in shaft angle if the speed varies."""
    samples, fs = recording.data[:, span], recording.fs
    padded_length = next_fast_len(samples.shape[1])
    start, stop = span.start / fs, span.stop / fs
    start_revolutions = trace.interpolate_revolutions(start)
    stated_hz = float(trace.interpolate_revolutions(stop) - start_revolutions) / (stop - start)

    times = start + make_time_grid(padded_length / fs)
    revolutions = trace.interpolate_revolutions(np.minimum(times, stop)) - start_revolutions
    # The padding is extrapolated at the mean speed.
    revolutions += stated_hz * (times - stop).clip(0)
    angle = revolutions / revolutions[-1]

    bearings = [bearing for bearing in recording.bearings if bearing]
    if bearings:
        max_hz = DEFAULT_PARAMETERS.get_max_cyclic_hz(stated_hz, bearings)
    else:
        max_hz = _MAX_ORDER_WITHOUT_GEOMETRY * stated_hz
    compute_spectra = partial(
        compute_modulation_spectra,
        fs=fs,
        max_cyclic_hz=max_hz,
        parameters=DEFAULT_PARAMETERS,
        padded_length=padded_length,
        angles=angle[None],
        shaft_hz=stated_hz,
    )
    min_rpm, max_rpm = trace.crop(start, stop).rpm_range
    segment = MeasuredSegment(
        samples=samples,
        fs=fs,
        seconds=(start, stop),
        is_sweeping=max_rpm > _SWEEPING_RATIO * min_rpm,
        compute_spectra=compute_spectra,
        spectra=compute_spectra(samples),
        stated_hz=stated_hz,
        shaft_hz=stated_hz,
    )
    return segment.refine_speed(stated_hz)


# The cause of a harmonic family

# The causes other than a part, as `Diagnosis.families` lists them.
SHAFT, OTHER_HZ, UNEXPLAINED = "shaft", "other_hz", "nothing"
# Bearings have at least about seven elements, which gives these minimum fault orders for the
# rotating and the stationary race.
_MIN_INNER_ORDER = 4.2
_MIN_OUTER_ORDER = 2.4
_TYPICAL_CAGE_ORDER = 0.4
# Sidebands need a cause if their depth is at least this fraction of their harmonic's.
_MIN_SIDEBAND_RATIO = 0.3
# A sideband spacing is the difference of two lines, so it has twice their tolerance.
_SPACING_TOLERANCE = 2 * FREQUENCY_TOLERANCE
# An element count that is derived from such a spacing is an integer within this tolerance.
_ELEMENT_COUNT_TOLERANCE = 0.1
# An induction motor's slip puts its electrical lines above the shaft's harmonics: by this fraction
# of their order at no load, up to this many orders, and by the last fraction at full load.
_NO_LOAD_SLIP = 0.015
_MAX_NO_LOAD_SLIP_ORDERS = 0.1
_FULL_LOAD_SLIP = 0.05
# A motor vibrates at twice the line frequency, an order slightly above its pole count. Two poles
# are below any race's order.
_POLE_COUNTS = (4, 6, 8)


@dataclass(frozen=True)
class ChannelKinematics:
    """The known rotating components near one sensor, and the spectra's resolution ``bin_hz``."""

    shaft_hz: float
    bearing: Bearing | None
    other_hz: Sequence[float]
    bin_hz: float

    def find_cause(self, family: HarmonicFamily) -> str:
        """Return the part that explains ``family``, or `SHAFT`, `OTHER_HZ` or `UNEXPLAINED`."""
        if any(self._is_multiple(family.hz, hz, WANDERING_WIDTH) for hz in self.other_hz):
            return OTHER_HZ
        # The shaft speed was measured, so it is more accurate than a frequency in `other_hz`.
        if self._is_multiple(family.hz, self.shaft_hz, WANDERING_WIDTH / 2):
            return SHAFT
        part = self.find_nearest_part(family)
        if part:
            return part
        order = family.hz / self.shaft_hz
        is_electrical = 0 < order % 1 < min(_NO_LOAD_SLIP * order, _MAX_NO_LOAD_SLIP_ORDERS)
        return SHAFT if is_electrical else UNEXPLAINED

    def find_nearest_part(self, family: HarmonicFamily) -> str | None:
        """Return the part whose order is nearest to that of ``family``, if within tolerance."""
        if not self.bearing:
            return None
        order, fault_orders = family.hz / self.shaft_hz, self.bearing.fault_orders
        errors = {part: abs(order / fault_orders[part] - 1) for part in fault_orders}
        nearest = min(errors, key=lambda part: errors[part])
        return nearest if errors[nearest] <= FREQUENCY_TOLERANCE else None

    def has_sideband_mismatch(self, family: HarmonicFamily, part: str) -> bool:
        """Return whether the sidebands of ``family`` contradict a defect on ``part``."""
        if not self.bearing or family.sideband_ratio < _MIN_SIDEBAND_RATIO:
            return False
        spacings = get_sideband_orders(self.bearing)
        race_order, cage_order = max(spacings.values()), self.bearing.ftf
        allowed_orders = [cage_order, 2 * cage_order, race_order - cage_order]
        is_rotating_race = part != "ball" and part in spacings
        # A loose fit also modulates a stationary race's impacts at the shaft speed. That is
        # accepted only at an order too low for any rotating race.
        is_below_rotating_race = family.hz / self.shaft_hz < _MIN_INNER_ORDER * race_order
        if is_rotating_race or is_below_rotating_race:
            allowed_orders += [race_order, 2 * race_order]
        error_hz = min(abs(family.sideband_hz - order * self.shaft_hz) for order in allowed_orders)
        return error_hz > FREQUENCY_TOLERANCE * family.sideband_hz + self.bin_hz

    def infer_bearing(self, family: HarmonicFamily) -> tuple[str, Bearing] | None:
        """Return the race that the order and sidebands identify, and a geometry that matches."""
        order, spacing = family.hz / self.shaft_hz, family.sideband_hz / self.shaft_hz
        has_shaft_sidebands = any(
            math.isclose(spacing, multiple, rel_tol=_SPACING_TOLERANCE) for multiple in (1, 2)
        )
        # Twice the outer race's order is an integer multiple of the cage's order, and of twice
        # that. Other sidebands indicate a ball, which can have any order, or another shaft.
        has_cage_sidebands = (
            spacing > 0 and abs(math.remainder(2 * order / spacing, 1)) < _ELEMENT_COUNT_TOLERANCE
        )
        has_other_sidebands = family.sideband_ratio >= _MIN_SIDEBAND_RATIO and not (
            has_shaft_sidebands or has_cage_sidebands
        )
        is_electrical = not has_shaft_sidebands and any(
            1 < order / pole_count < 1 + _FULL_LOAD_SLIP for pole_count in _POLE_COUNTS
        )
        if (
            family.harmonic_count < 2
            or order < _MIN_OUTER_ORDER
            or has_other_sidebands
            or is_electrical
        ):
            return None

        if has_shaft_sidebands and order >= _MIN_INNER_ORDER:
            part, element_count = "inner", round(order / (1 - _TYPICAL_CAGE_ORDER))
        else:
            part, element_count = "outer", round(order / _TYPICAL_CAGE_ORDER)
        # A race's order is n (1 ± d / D) / 2.
        diameter_ratio = abs(1 - 2 * order / element_count)
        return part, Bearing(element_count, diameter_ratio, 1.0)

    def find_matching_speeds(
        self, family: HarmonicFamily, excluded_part: str = ""
    ) -> dict[str, list]:
        """Return the parts that ``family`` would match at other speeds, the nearest speed first.

        The result holds a finding's values ``matching_parts`` and ``matching_rpm``.
        """
        orders = self.bearing.fault_orders if self.bearing else {}
        parts = [part for part in orders if part not in (excluded_part, "cage")]
        speeds = {part: family.hz / orders[part] for part in parts}
        # An inner race's sidebands are spaced by the shaft speed, which identifies it.
        if "inner" in parts and math.isclose(
            speeds["inner"], family.sideband_hz, rel_tol=FREQUENCY_TOLERANCE
        ):
            parts = ["inner"]
        parts.sort(key=lambda part: abs(math.log(speeds[part] / self.shaft_hz)))
        return {"matching_parts": parts, "matching_rpm": [60 * speeds[part] for part in parts]}

    def _is_multiple(self, hz: float, base_hz: float, tolerance: float) -> bool:
        error_hz = abs(hz - base_hz * max(round(hz / base_hz), 1))
        return error_hz <= tolerance * hz + self.bin_hz / 2


# The scores of a segment

# Logits are clipped to ±MAX_LOGIT. The lower limit also marks a part that cannot be evaluated.
MAX_LOGIT = 12.0
# Below this logit, a probability of 0.12, the harmonic test is skipped.
_NEGLIGIBLE_LOGIT = -2.0
# A part's odds are at most margin ** _MARGIN_EXPONENT, so a margin of 4 / 3 allows odds of 10. The
# margin is the factor by which its lines exceed both `min_depth` and the significance threshold.
_MARGIN_EXPONENT = 8
# Significance assumes Gaussian noise. Real machines have heavier tails, so this much is required.
_MIN_SIGNIFICANCE = 1.2
# If the network is 95% certain and the margin is above a half, as under a gear's tones, the bound
# is a probability of 0.4: the part is not named, but the bearing is not `normal` either.
_CONFIDENT_LOGIT = 3.0
_SUSPECT_MARGIN = 0.5
_SUSPECT_LOGIT = -0.4
# Minimum logit of a part whose family is very strong and the strongest in its channel.
_DOMINANT_LOGIT = 0.5
# A family under the mask of a shaft harmonic replaces the harmonic test's result if it is this many
# times stronger, since that result is then its leakage.
_MASKED_STRENGTH_RATIO = 2
# The floors of healthy bearings are up to 3 times that of Gaussian noise.
_MAX_FLOOR_RATIO = 5.0
_CHECK_KINEMATICS = "check rpm, fs and the bearing, or name them in other_hz"


class SegmentScores:
    """Each part's logit in one segment, for the stated bearings or else for inferred ones.

    The searches for families are slow and most channels need few of them, so each runs on first
    access and is cached.

    Attributes
    ----------
    logits : array, (channel, part)
    kinematics : list of ChannelKinematics
        One for each channel.
    masked_spectra : MaskedSpectra
        The segment's spectra without the multiples of the shaft speed and of ``other_hz``.
    fault_families : dict
        The `FaultFamily` of each (channel, part) that has been measured.
    beats : list of FaultFamily
        The families that `reject_beats` has rejected.
    inferred_faults : dict
        For each channel without a geometry, the inferred part and its `HarmonicFamily`.
    """

    def __init__(
        self,
        segment: MeasuredSegment,
        bearings: Sequence[Bearing | None],
        options: DiagnosisOptions,
    ) -> None:
        self.segment, self.options = segment, options
        self.kinematics = [
            ChannelKinematics(segment.shaft_hz, bearing, options.other_hz, segment.spectra.bin_hz)
            for bearing in bearings
        ]
        self.masked_spectra = MaskedSpectra(segment.spectra, [segment.shaft_hz, *options.other_hz])
        self.fault_families: dict[tuple[int, str], FaultFamily] = {}
        self.beats: list[FaultFamily] = []
        self.inferred_faults: dict[int, tuple[str, HarmonicFamily]] = {}
        self._families: dict[int, list[HarmonicFamily]] = {}

        stated_bearings = {channel: bearing for channel, bearing in enumerate(bearings) if bearing}
        if stated_bearings:
            logits = segment.predict_logits(stated_bearings, options.other_hz).astype(float)
        else:
            logits = self._predict_logits_without_geometry()
        for channel, index in np.argwhere(logits > _NEGLIGIBLE_LOGIT).tolist():
            logits[channel, index] = self._bound_logit(
                logits[channel, index], channel, PARTS[index]
            )
        self.logits = logits.clip(-MAX_LOGIT, MAX_LOGIT)

    @property
    def has_fault(self) -> bool:
        """Whether any part's probability exceeds 0.5."""
        return bool(self.logits.max() > 0)

    @property
    def most_probable_part(self) -> str:
        """The part with the highest logit in any channel."""
        return PARTS[self.logits.max(axis=0).argmax()]

    def _predict_logits_without_geometry(self) -> np.ndarray:
        """Score each channel's strongest unexplained family with a bearing inferred from it."""
        logits = np.full((len(self.kinematics), len(PARTS)), -MAX_LOGIT)
        for channel, kinematics in enumerate(self.kinematics):
            unexplained = [
                family
                for family in self.get_families(channel)
                if kinematics.find_cause(family) == UNEXPLAINED
            ]
            inferred = kinematics.infer_bearing(unexplained[0]) if unexplained else None
            if inferred:
                part, bearing = inferred
                predicted = self.segment.predict_logits({channel: bearing}, self.options.other_hz)
                logits[channel, PARTS.index(part)] = predicted[0, PARTS.index(part)]
                self.inferred_faults[channel] = part, unexplained[0]
        return logits

    def _bound_logit(self, logit: float, channel: int, part: str) -> float:
        """Limit the network's ``logit`` to the range that the harmonic test supports."""
        family = self.get_fault_family(channel, part)
        margin = min(
            family.strength / self.options.min_depth, family.significance / _MIN_SIGNIFICANCE
        )
        upper_bound = _MARGIN_EXPONENT * math.log(max(margin, 1e-9))
        if logit > _CONFIDENT_LOGIT and margin > _SUSPECT_MARGIN:
            upper_bound = max(upper_bound, _SUSPECT_LOGIT)
        if self._is_dominant(channel, part):
            logit = max(logit, _DOMINANT_LOGIT)
        return min(logit, upper_bound)

    def _is_dominant(self, channel: int, part: str) -> bool:
        """Return whether the channel's strongest family belongs to ``part`` and is very strong."""
        families = self.get_families(channel)
        # Every other fault is modulated at the cage's frequency too.
        if not families or part == "cage":
            return False
        is_match = self.kinematics[channel].find_cause(families[0]) == part
        return is_match and families[0].strength >= self.options.very_strong_threshold

    def reject_beats(self) -> None:
        """Reset the logit of each part whose lines are a beat. Too slow for every segment."""
        for channel, index in np.argwhere(self.logits > 0).tolist():
            family = self.get_fault_family(channel, PARTS[index])
            if self.segment.is_beat(family):
                self.beats.append(family)
                self.logits[channel, index] = -MAX_LOGIT

    def get_families(self, channel: int) -> list[HarmonicFamily]:
        """Return the channel's harmonic families, strongest first."""
        if channel not in self._families:
            self._families[channel] = find_families(
                self.segment.spectra[channel], self.segment.shaft_hz, self.options.false_alarm
            )
        return self._families[channel]

    def get_fault_family(self, channel: int, part: str) -> FaultFamily:
        """Return the result of the harmonic test for ``part`` in ``channel``."""
        if (channel, part) not in self.fault_families:
            self.fault_families[channel, part] = self._measure_fault_family(channel, part)
        return self.fault_families[channel, part]

    def to_fault_family(self, family: HarmonicFamily, channel: int, name: str) -> FaultFamily:
        """Convert ``family`` to a `FaultFamily` whose ``part`` is ``name``."""
        return FaultFamily(
            channel=channel,
            part=name,
            hz=family.hz,
            view=family.view,
            band=family.band,
            width=WANDERING_WIDTH,
            significance=math.inf,
            strength=family.strength,
            amplitude=family.depth * float(self.segment.spectra.band_power[channel, family.band]),
        )

    def _measure_fault_family(self, channel: int, part: str) -> FaultFamily:
        kinematics = self.kinematics[channel]
        if not kinematics.bearing:
            _, family = self.inferred_faults[channel]
            return self.to_fault_family(family, channel, part)
        false_alarm = self.options.false_alarm / (len(self.kinematics) * len(PARTS))
        tested = find_fault_family(
            self.masked_spectra, channel, kinematics.bearing, part, kinematics.shaft_hz, false_alarm
        )
        # The test masks the shaft's harmonics, and with them any family too close to resolve.
        nearby = self._find_family_at_order(channel, part)
        if (
            nearby
            and kinematics.find_cause(nearby) == SHAFT
            and nearby.strength > _MASKED_STRENGTH_RATIO * tested.strength
        ):
            return self.to_fault_family(nearby, channel, part)
        return tested

    def _find_family_at_order(self, channel: int, part: str) -> HarmonicFamily | None:
        """Return the strongest family at the order of ``part`` that is not in ``other_hz``."""
        kinematics = self.kinematics[channel]
        for family in self.get_families(channel):
            is_at_order = kinematics.find_nearest_part(family) == part
            if is_at_order and kinematics.find_cause(family) != OTHER_HZ:
                return family
        return None

    def check_sidebands(self, channel: int, part: str) -> Finding | None:
        """Return a finding if the sidebands at the order of ``part`` contradict that part."""
        kinematics, family = self.kinematics[channel], self._find_family_at_order(channel, part)
        if not family or not kinematics.has_sideband_mismatch(family, part):
            return None
        values = {
            "part": part,
            "hz": family.hz,
            "sideband_order": family.sideband_hz / kinematics.shaft_hz,
            **kinematics.find_matching_speeds(family, excluded_part=part),
        }
        return Finding("sideband_mismatch", "unknown", values, _CHECK_KINEMATICS)

    def find_unexplained_impacts(self) -> tuple[int, Finding] | None:
        """Return the first channel, by descending logit, that fails `check_impacts`, and why."""
        for channel in np.argsort(-self.logits.max(axis=1), kind="stable").tolist():
            finding = self.check_impacts(channel)
            if finding:
                return channel, finding
        return None

    def check_impacts(self, channel: int) -> Finding | None:
        """Return a finding if ``channel`` has strong impacts without a harmless explanation."""
        for beat in self.beats:
            if beat.channel == channel:
                advice = "if you know their source, name that frequency in other_hz"
                return Finding("tone_beat", "unknown", {"part": beat.part, "hz": beat.hz}, advice)

        kinematics, threshold = self.kinematics[channel], self.options.strong_threshold
        strong = [family for family in self.get_families(channel) if family.strength >= threshold]
        for family in strong:
            finding = self._check_strong_family(family, kinematics)
            if finding:
                return finding

        # Impacts at a frequency in `other_hz` raise the floor too.
        is_explained = any(kinematics.find_cause(family) == OTHER_HZ for family in strong)
        floor_ratio = self.segment.compute_floor_ratio(channel)
        if floor_ratio > _MAX_FLOOR_RATIO and not is_explained:
            advice = (
                "look for a damaged ball, wear or dirt, and check that the speed is steady or "
                "measured"
            )
            return Finding("random_impacts", "unknown", {"floor_ratio": floor_ratio}, advice)
        return None

    def _check_strong_family(
        self, family: HarmonicFamily, kinematics: ChannelKinematics
    ) -> Finding | None:
        """Return a finding unless a strong family that names no part has a harmless cause."""
        cause, part = kinematics.find_cause(family), kinematics.find_nearest_part(family)
        values = {
            "hz": family.hz,
            "order": family.hz / kinematics.shaft_hz,
            "strength": family.strength,
            "part": part,
        }
        if cause in PARTS:
            return Finding("atypical_impacts", "unknown", values, "record for longer")
        if cause == UNEXPLAINED and not kinematics.bearing:
            return Finding("unidentified_impacts", "unknown", values, "give the bearing's geometry")
        if cause == UNEXPLAINED:
            matches = kinematics.find_matching_speeds(family)
            return Finding("unexplained_impacts", "unknown", values | matches, _CHECK_KINEMATICS)
        if cause == SHAFT and part:
            return Finding("ambiguous_impacts", "unknown", values, "record for longer")
        if cause == SHAFT and family.strength >= self.options.very_strong_threshold:
            advice = "look for looseness, a rub or a damaged tooth"
            return Finding("synchronous_impacts", "unknown", values, advice)
        return None
