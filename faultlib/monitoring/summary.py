"""Reduce one recording to all that a survey needs, so that its samples can be released."""

import copy
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.dataset import Dataset, Windows
from faultlib.core.findings import Finding
from faultlib.core.labels import PARTS, is_normal
from faultlib.core.levels import find_inconvertible_units
from faultlib.core.recording import Recording
from faultlib.core.validation import InputError, format_list
from faultlib.diagnosis.evidence import Diagnosis, diagnose
from faultlib.models.saving import load_model
from faultlib.monitoring.indicators import (
    INDICATORS,
    VELOCITY,
    compute_channel_statistics,
    compute_indicators,
)
from faultlib.monitoring.quality import RecordingProfile, profile_recording
from faultlib.spectra.order_tracking import get_speed_trace, track_speed
from faultlib.spectra.parameters import BAND_CYCLES, RELATIVE_CARRIERS
from faultlib.spectra.wsc import get_default_max_cyclic_hz, wsc

_logger = logging.getLogger(__name__)

NOT_JUDGED = "not judged"
# `diagnose` names a part whose probability exceeds this.
FAULT_PROBABILITY = 0.5
# The columns of `Diagnosis.by_channel` that a survey keeps, and their values if nothing is judged.
_LINE_DEFAULTS = {
    "probability": math.nan,
    "hz": math.nan,
    "strength": 0.0,
    "amplitude": 0.0,
    "significant": False,
    "clear": False,
}
# A stated speed with a larger relative error is replaced, for the model and in the table.
_MAX_SPEED_ERROR = 0.02
# A file's envelope spectra are stored with at most this many bins, which is more than a figure has.
_MAX_STORED_BINS = 2048

# A model's probabilities are averaged over about this many evenly spaced windows at most.
_MAX_WINDOWS = 32
# The window length for a model that has none: in revolutions or, without a speed, in seconds.
_WINDOW_REVOLUTIONS = 30
# From this value on, `n_features_in_` counts the samples of flattened windows, and not channels.
_MIN_FLAT_FEATURES = 32
# The attributes in which searches and other meta-estimators hold their fitted estimator.
_WRAPPER_ATTRIBUTES = ("best_estimator_", "model_", "estimator_")

# The number of bins in a waterfall's row. A screen shows no more than the maximum.
_MIN_WATERFALL_BINS, _MAX_WATERFALL_BINS = 4, 500
# A row is the mean over this many of the highest carrier bands.
_WATERFALL_BANDS = 3
# A row is computed from a snapshot's start. This many revolutions resolve every bin for a typical
# bearing, and the sample count bounds the cost.
_WATERFALL_REVOLUTIONS = 50
_MAX_WATERFALL_SAMPLES = 2**18
# A row ends at this multiple of the highest fault frequency, just above its third harmonic.
_WATERFALL_HARMONICS = 3.3


@dataclass(frozen=True)
class SurveySettings:
    """The parameters of `survey` that affect the result for one recording."""

    other_hz: Sequence[float]
    min_depth: float
    model: Any = None


@dataclass(eq=False, repr=False)
class RecordingSummary(RecordingProfile):
    """A recording's profile with its indicators and its verdict.

    Attributes
    ----------
    indicators : ndarray, shape (channel, indicator)
    lines : dict of ndarray, shape (channel, part)
        The columns of ``Diagnosis.by_channel``, except ``named``. A part's ``probability`` is 0 if
        its lines belong to another fault, and NaN if it is undetermined.
    channel : int
        The channel nearest to the fault, or else the one with the strongest vibration.
    rpm, verdict, reason, confidence, strength, parts
        As in `Survey.table`.
    findings : tuple of Finding
        The findings behind ``reason``, the deciding one first.
    model_prediction : dict
        The table's columns ``model_verdict``, ``model_confidence`` and ``model_reason``, if any.
    """

    indicators: np.ndarray
    lines: dict[str, np.ndarray]
    channel: int
    rpm: float | None
    verdict: str = NOT_JUDGED
    reason: str = ""
    confidence: float = math.nan
    strength: float = math.nan
    parts: list[str] = field(default_factory=list)
    findings: tuple[Finding, ...] = ()
    model_prediction: dict[str, Any] = field(default_factory=dict)

    def get_unit(self, channel: int) -> str:
        """Return the unit of `channel`, or "" if the recording states none or lacks the channel."""
        return self.units[channel] if self.units and channel < len(self.units) else ""


@dataclass(eq=False, repr=False)
class RecordingSpectra:
    """The data of a recording's figure.

    Attributes
    ----------
    diagnosis : Diagnosis or None
    velocity : ndarray, shape (2, bin), or None
        The frequencies and the velocity spectrum of the channel named ``velocity_channel``.
    is_scaled : bool
        Whether the velocity is in mm/s. Otherwise its scale is arbitrary.
    """

    diagnosis: Diagnosis | None
    velocity: np.ndarray | None
    velocity_channel: str
    is_scaled: bool


@dataclass(eq=False, repr=False)
class WaterfallRow:
    """A snapshot's modulation ``depths``, shape (channel, bin), in equal bins up to ``max_hz``.

    Unless ``shaft_hz`` is 0, the spectrum is order tracked, and frequencies refer to that speed.
    """

    depths: np.ndarray
    max_hz: float
    shaft_hz: float


def summarize_recording(
    rec: Recording, settings: SurveySettings
) -> tuple[RecordingSummary, RecordingSpectra, WaterfallRow | None]:
    """Check, measure and diagnose one recording."""
    statistics = compute_channel_statistics(rec)
    profile = profile_recording(rec, statistics)
    indicators, velocity_spectra = compute_indicators(rec, statistics)
    strongest_channel = _select_strongest_channel(indicators)
    summary = RecordingSummary(
        **vars(profile),
        indicators=indicators,
        lines=create_empty_lines(len(rec.data)),
        channel=strongest_channel,
        rpm=rec.rpm,
    )
    diagnosis = None
    try:
        diagnosis = diagnose(rec, other_hz=settings.other_hz, min_depth=settings.min_depth)
    except InputError as error:
        fallback = Finding("diagnosis_error", "unknown", {"text": str(error)})
        summary.findings = (getattr(error, "finding", fallback),)
        summary.reason = str(error)
    else:
        _copy_diagnosis(diagnosis, summary)

    corrected = _correct_speed(rec, diagnosis.speed_ratio) if diagnosis else rec
    summary.rpm = corrected.rpm
    if settings.model is not None and profile.levels.any():
        summary.model_prediction = _predict_recording(settings.model, corrected)

    is_scaled = not np.isnan(indicators[strongest_channel, INDICATORS.index(VELOCITY)])
    channel = strongest_channel if is_scaled else summary.channel
    spectra = RecordingSpectra(
        diagnosis, velocity_spectra[channel], profile.channels[channel], is_scaled
    )

    # A recording with neither a time nor a number in its name belongs to no series.
    waterfall_row = None
    if rec.time is not None or any(map(str.isdecimal, rec.name or "")):
        with suppress(InputError):  # too short for a spectrum
            waterfall_row = _compute_waterfall_row(rec)
    return summary, spectra, waterfall_row


def create_empty_lines(channel_count: int) -> dict[str, np.ndarray]:
    """Return the `RecordingSummary.lines` of a recording that is not judged."""
    shape = channel_count, len(PARTS)
    return {name: np.full(shape, default) for name, default in _LINE_DEFAULTS.items()}


def downsample_spectra(spectra: RecordingSpectra) -> RecordingSpectra:
    """Return `spectra` with at most `_MAX_STORED_BINS` bins in each envelope spectrum."""
    diagnosis = spectra.diagnosis
    if diagnosis is None:
        return spectra
    step = math.ceil(len(diagnosis.cyclic_hz) / _MAX_STORED_BINS)
    starts = (np.arange(0, len(diagnosis.cyclic_hz), step) - step // 2).clip(0)

    def pool_maxima(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Keep the maximum around each remaining bin, so that no line is lost."""
        return {
            name: np.maximum.reduceat(values, starts).astype(np.float16)
            for name, values in arrays.items()
        }

    downsampled = replace(
        diagnosis,
        cyclic_hz=diagnosis.cyclic_hz[::step],
        spectra=pool_maxima(diagnosis.spectra),
        floors=pool_maxima(diagnosis.floors),
    )
    return replace(spectra, diagnosis=downsampled)


def _select_strongest_channel(indicators: np.ndarray) -> int:
    """Return the channel with the highest velocity, else acceleration, else kurtosis."""
    acceleration, velocity, _, _, kurtosis = np.nan_to_num(indicators, nan=-1).T
    return int(np.lexsort((kurtosis, acceleration, velocity))[-1])


def _copy_diagnosis(diagnosis: Diagnosis, summary: RecordingSummary) -> None:
    """Set the verdict and the ``lines`` of `summary`."""
    summary.verdict = diagnosis.label
    summary.reason = diagnosis.reason
    summary.findings = diagnosis.findings
    summary.parts = diagnosis.parts
    summary.confidence = diagnosis.confidence
    summary.strength = max(diagnosis.scores.values())
    if diagnosis.parts:
        summary.channel = diagnosis.channel

    table = diagnosis.by_channel
    cells = table["channel"].to_numpy(), [PARTS.index(part) for part in table["part"]]
    for name, values in summary.lines.items():
        values[cells] = table[name]

    probability = summary.lines["probability"]
    is_named = np.zeros(probability.shape, dtype=bool)
    is_named[cells] = table["named"]
    # A probable part that is not named has contradicting sidebands, or another fault's lines.
    probability[(probability > FAULT_PROBABILITY) & ~is_named] = np.nan
    probability[is_named.any(axis=1, keepdims=True) & ~is_named] = 0
    # A part that is named in a channel but not in the verdict is crosstalk from another part.
    probability[is_named & ~np.isin(PARTS, diagnosis.parts)] = 0


def _correct_speed(rec: Recording, speed_ratio: float) -> Recording:
    """Return `rec` with its speed times `speed_ratio`, unless that ratio is close to 1."""
    if abs(speed_ratio - 1) <= _MAX_SPEED_ERROR or not rec.rpm:
        return rec
    trace = get_speed_trace(rec)
    corrected = copy.copy(rec)
    corrected.rpm = trace.scale_to_mean(speed_ratio * rec.rpm) if trace else speed_ratio * rec.rpm
    return corrected


# The prediction of the user's model


def validate_model(model: Any) -> Any:
    """Return the fitted classifier `model`, which is loaded first if it is a path."""
    model = load_model(model) if isinstance(model, str | PathLike) else model
    if not (hasattr(model, "predict_proba") and hasattr(model, "classes_")):
        raise InputError(
            f"model is {model!r}; pass a fitted classifier that has predict_proba and classes_, "
            "or the path of a saved faultlib model."
        )
    return model


def get_fitted_attribute(model: Any, name: str) -> Any:
    """Return an attribute such as ``fs_``, also from inside a meta-estimator; None if absent."""
    value = getattr(model, name, None)
    inner_models = list(getattr(model, "named_steps", {}).values())
    inner_models += [getattr(model, attribute, None) for attribute in _WRAPPER_ATTRIBUTES]
    for inner in inner_models:
        if value is None and inner is not None:
            value = get_fitted_attribute(inner, name)
    return value


def log_unconverted_units(model: Any, summaries: Sequence[RecordingSummary]) -> None:
    """Log a warning if the recordings' units differ, and `model` may get them unconverted."""
    kept_channels = get_fitted_attribute(model, "kept_channels_")
    may_use_amplitude = kept_channels is None or kept_channels.any()
    has_units = get_fitted_attribute(model, "units_") or get_fitted_attribute(model, "kept_units_")
    units = {summary.units for summary in summaries if summary.units}
    if may_use_amplitude and not has_units and len(units) > 1:
        _logger.warning(
            "The recordings have the units %s, and the model does not state those of its training. "
            "If it uses the amplitude, set model.units_, as in model.units_ = ['g'].",
            format_list(map(list, sorted(units))),
        )


def is_model_fault(verdict: Any) -> bool:
    """Return whether a ``model_verdict`` names a fault. A numeric class names none."""
    return isinstance(verdict, str) and verdict != NOT_JUDGED and not is_normal(verdict)


def _convert_windows(windows: Windows, units: Sequence[str]) -> Windows:
    """Return one recording's `windows` in `units`, which has one unit for each channel."""
    stated = windows.units or ("",) * windows.shape[1]
    if len(stated) != len(units) or find_inconvertible_units(stated, units):
        raise InputError(
            f"The recording's units, {format_list(stated)}, cannot be converted to the model's "
            f"units_, {format_list(units)}. Correct units, or convert volts with mv_per_g."
        )
    return replace(windows, units=tuple(units))


def _predict_recording(model: Any, rec: Recording) -> dict[str, Any]:
    """Return the class with the highest mean probability over windows like the training windows."""
    # Never upsample: the model would treat the empty band as evidence.
    model_fs = get_fitted_attribute(model, "fs_") or rec.fs
    fs = min(rec.fs, model_fs)
    channel_count = get_fitted_attribute(model, "n_channels_")
    feature_count = get_fitted_attribute(model, "n_features_in_") or 0
    is_flat = feature_count >= _MIN_FLAT_FEATURES and not channel_count

    length = get_fitted_attribute(model, "length_")
    if not length and is_flat:
        length = feature_count // len(rec.data)
    elif not length:
        length = _WINDOW_REVOLUTIONS * model_fs * 60 / (rec.rpm or 60)
    sample_count = int(rec.duration * fs)
    length = min(round(length * fs / model_fs), sample_count)
    hop = max(length // 2, (sample_count - length) // (_MAX_WINDOWS - 1), 1)
    # The user sets `units_`. A faultlib model converts its input to its `kept_units_` itself.
    units = get_fitted_attribute(model, "units_")
    try:
        windows: Any = Dataset(rec).windows(length, hop, fs=fs)
        if units:
            windows = _convert_windows(windows, np.ravel(units).tolist())
        if is_flat and feature_count == length * len(rec.data):
            windows = np.asarray(windows).reshape(len(windows), -1)
        elif channel_count == 1 == len(rec.data):
            # A single-channel model accepts a single channel of any name.
            windows = replace(windows, channels=None)
        probabilities = np.asarray(model.predict_proba(windows)).mean(axis=0)
    except (ValueError, RuntimeError) as error:  # scikit-learn's and torch's errors for a shape
        return {"model_verdict": NOT_JUDGED, "model_reason": str(error)}
    return {
        "model_verdict": np.asarray(model.classes_).tolist()[probabilities.argmax()],
        "model_confidence": float(probabilities.max()),
        "model_reason": f"resampled from {rec.fs:g} Hz" if fs < rec.fs else None,
    }


# The waterfall of envelope spectra


def stack_waterfall(rows: Sequence[WaterfallRow], channel: int, times: pd.Index) -> pd.DataFrame:
    """Rebin `channel` of each row onto one axis: orders if all rows are tracked, otherwise Hz."""
    is_in_orders = all(row.shaft_hz for row in rows)
    ends = [row.max_hz / row.shaft_hz if is_in_orders else row.max_hz for row in rows]
    bin_widths = [end / row.depths.shape[1] for end, row in zip(ends, rows, strict=True)]
    bin_count = max(int(ends[0] / max(bin_widths) + 1e-6), 1)
    depths = []
    for row, bin_width in zip(rows, bin_widths, strict=True):
        centers = (np.arange(row.depths.shape[1]) + 0.5) * bin_width
        depths.append(_rebin_maxima(row.depths[channel], centers / ends[0], bin_count))
    axis = (np.arange(bin_count) + 0.5) * ends[0] / bin_count
    columns = pd.Index(axis, name="order" if is_in_orders else "hz")
    return pd.DataFrame(np.array(depths), times, columns)


def _compute_waterfall_row(rec: Recording) -> WaterfallRow:
    seconds = _WATERFALL_REVOLUTIONS * 60 / rec.rpm if rec.rpm else rec.duration
    rec = track_speed(rec).crop(0, min(_MAX_WATERFALL_SAMPLES / rec.fs, seconds))
    orders = [max(bearing.fault_orders.values()) for bearing in rec.bearings if bearing]
    shaft_hz = rec.rpm / 60 if rec.rpm and orders else 0.0
    if shaft_hz:
        max_hz = _WATERFALL_HARMONICS * max(orders) * shaft_hz
    else:
        max_hz = get_default_max_cyclic_hz(rec.fs, rec.data.shape[1])
    # Bins narrower than the spectrum's resolution would leave some empty.
    bin_count = int(np.clip(max_hz * rec.duration, _MIN_WATERFALL_BINS, _MAX_WATERFALL_BINS))
    spectrum = wsc(
        rec,
        carrier_hz=RELATIVE_CARRIERS[:_WATERFALL_BANDS] * rec.fs,
        max_cyclic_hz=min(max(max_hz, 2 / rec.duration), rec.fs / 4),
        orders=bool(shaft_hz),
        cycles=BAND_CYCLES,
    )
    depths = (spectrum.values / spectrum.power[..., None].clip(1e-35)).mean(axis=1)
    rebinned = [_rebin_maxima(depth, spectrum.cyclic_hz / max_hz, bin_count) for depth in depths]
    return WaterfallRow(np.array(rebinned, dtype=np.float16), max_hz, shaft_hz)


def _rebin_maxima(values: np.ndarray, coordinates: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the maximum of `values` in each of `bin_count` equal bins of `coordinates` in (0, 1).

    Unlike a mean, the maximum preserves a line's height.
    """
    # Rounding must not move a value on a bin's edge into the previous bin.
    coordinates = coordinates + 1e-9
    is_inside = (coordinates > 1e-6) & (coordinates < 1)  # excludes 0 Hz
    maxima = np.zeros(bin_count, dtype=np.float32)
    bin_indices = (coordinates[is_inside] * bin_count).astype(int)
    np.maximum.at(maxima, bin_indices, values[is_inside].astype(np.float32))
    return maxima
