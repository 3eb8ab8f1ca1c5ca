"""Survey a data set: each bearing's condition and trend, and a verdict on each recording."""

import inspect
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from platformdirs import user_cache_path

from faultlib.cache import UncacheableError, get_environment_key
from faultlib.core.dataset import Dataset
from faultlib.core.files import escape_path
from faultlib.core.findings import Finding
from faultlib.core.labels import NORMAL, UNKNOWN
from faultlib.core.levels import convert_to_si, get_conversion_factors, get_si_unit, is_convertible
from faultlib.core.recording import Recording, format_recording_name
from faultlib.core.runtime import import_plots
from faultlib.core.validation import (
    InputError,
    format_count,
    format_list,
    validate_keywords,
    validate_type,
)
from faultlib.datasets.load import resolve_source
from faultlib.diagnosis.evidence import Diagnosis
from faultlib.diagnosis.messages import format_sentence
from faultlib.diagnosis.segments import validate_options
from faultlib.io.read import KEYWORDS
from faultlib.monitoring.changes import MIN_RISE, SeriesAnalysis, stack_indicators, stack_lines
from faultlib.monitoring.collection import Collection, collect_files, collect_recordings
from faultlib.monitoring.conditions import CONDITIONS, MonitoredBearing, find_bearings
from faultlib.monitoring.indicators import (
    ACCELERATION,
    INDICATORS,
    KURTOSIS,
    RMS,
    VELOCITY,
    VELOCITY_LIMIT_MM_S,
)
from faultlib.monitoring.messages import format_findings, format_snapshot_time
from faultlib.monitoring.neighbors import assess_bearings
from faultlib.monitoring.quality import (
    UNREADABLE,
    IndexedFindings,
    OmittedFiles,
    build_check_table,
    check_recordings,
    make_check_finding,
)
from faultlib.monitoring.series import find_series
from faultlib.monitoring.summary import (
    NOT_JUDGED,
    RecordingSpectra,
    RecordingSummary,
    SurveySettings,
    WaterfallRow,
    create_empty_lines,
    get_fitted_attribute,
    is_model_fault,
    log_unconverted_units,
    stack_waterfall,
    validate_model,
)
from faultlib.spectra.harmonics import MIN_DEPTH

# The docs tell scripts to search the CSV for a part followed by ",0". So a numeric column may
# follow a verdict, but not `parts` or `given_label`.
_RECORDING_COLUMNS = [
    "recording",
    "verdict",
    "confidence",
    "strength",
    "model_verdict",
    "model_confidence",
    "channel",
    *INDICATORS,
    "unit",
    "rpm",
    "machine",
    "time",
    "given_label",
    "reason",
    "model_reason",
    "checks",
    "simulated",
    "parts",
    "bearing",
]
_MODEL_COLUMNS = ["model_verdict", "model_confidence", "model_reason"]
_IS_IN_SI_UNITS = np.isin(INDICATORS, [ACCELERATION, VELOCITY])
# The sort ranks of the recordings, from the best to the worst.
_NORMAL, _FAILED_CHECK, _NOT_JUDGED, _UNKNOWN, _HIGH_LEVEL, _MODEL_FAULT, _FAULT = range(7)
# A screen shows no more.
_MAX_WATERFALL_ROWS = 300


@dataclass(frozen=True, eq=False, repr=False)
class Trend:
    """A bearing's snapshots in time order, without those of a stopped machine.

    Attributes
    ----------
    machine : str
        Its key in `Survey.trends`.
    condition : str
        ``fault``, ``warning``, ``unknown`` or ``normal``, explained by ``reason``.
    parts : list of str
        The parts whose lines persist.
    onset : Timestamp, number or None
        The time or file number at which a persistent change began. None if there is no such change,
        and for a fault that the first snapshot already has.
    latest : str or None
        The verdict on the last snapshot alone, if it was judged.
    channel, channel_name
        The channel nearest to the fault, else the one whose level rose first, else the one with the
        highest level relative to its baseline.
    table : DataFrame
        Indexed by time or file number: each snapshot's condition indicators in ``channel``, and for
        each part the strength of its lines times its probability.
    thresholds : DataFrame
        With the same index: each indicator's limit, as computed from the earlier snapshots.
    limits : dict
        For each indicator that has risen, the limit that it exceeded.
    positions : list of int
        Each snapshot's index in `Survey.table`.
    unit : str or None
        The unit of the column ``rms``.
    fault_orders : dict
        The bearing's fault orders; empty if its geometry is unknown.
    simulated : bool
    """

    machine: str
    condition: str
    parts: list[str]
    reason: str
    onset: Any
    latest: str | None
    channel: int
    channel_name: str
    table: pd.DataFrame
    thresholds: pd.DataFrame
    limits: dict[str, float]
    positions: list[int]
    unit: str | None
    fault_orders: dict[str, float]
    simulated: bool
    _waterfall_rows: Mapping[int, WaterfallRow | None]

    def envelopes(self) -> pd.DataFrame:
        """Return the modulation depth in the highest bands, by time and by order or frequency.

        Returns
        -------
        DataFrame, (snapshot, cyclic)
            At most 300 evenly spaced snapshots. The columns are named ``order`` or ``hz``.
        """
        offsets = np.linspace(0, len(self.positions) - 1, _MAX_WATERFALL_ROWS).round().astype(int)
        rows = {}
        for offset in np.unique(offsets).tolist():
            row = self._waterfall_rows[self.positions[offset]]
            if row and self.channel < len(row.depths):
                rows[offset] = row
        if not rows:
            raise InputError(f"The snapshots of {self.machine} are too short for a spectrum.")
        return stack_waterfall(list(rows.values()), self.channel, self.table.index[list(rows)])

    def plot(self) -> Any:
        """Plot the levels and the fault lines against time, with the limits and the onset.

        Returns
        -------
        plotly.graph_objects.Figure
        """
        return import_plots().trend(self)

    def __repr__(self) -> str:
        simulated = "; simulated" if self.simulated else ""
        return f"<Trend of {self.machine}: {self.condition}; {self.reason}{simulated}>"


class SurveyDiagnoses(Mapping[int, Diagnosis]):
    """Each judged recording's `Diagnosis` by its index, in table order, deserialized on access."""

    def __init__(self, verdicts: pd.Series, collection: Collection) -> None:
        self._collection = collection
        is_judged = ~verdicts.isin([NOT_JUDGED, UNREADABLE])
        self._judged = dict.fromkeys(verdicts.index[is_judged].tolist())

    def get_spectra(self, index: int) -> RecordingSpectra:
        """Return the data of a recording's figure, with the verdict that it has in the survey."""
        spectra = self._collection.spectra[index]
        if spectra.diagnosis is None or index not in self._judged:
            return replace(spectra, diagnosis=None)
        summary = self._collection.summaries[index]
        is_unnamed = summary.channels == ("channel 0",)
        diagnosis = replace(
            spectra.diagnosis,
            label=summary.verdict,
            parts=summary.parts,
            reason=summary.reason,
            findings=summary.findings,
            confidence=summary.confidence,
            name=format_recording_name(summary.name, index),
            channel_name=None if is_unnamed else summary.channels[spectra.diagnosis.channel],
        )
        return replace(spectra, diagnosis=diagnosis)

    def render_figures(
        self,
        indices: Sequence[int],
        render: Callable[[RecordingSpectra, bool], str],
        *,
        simulated: bool,
    ) -> dict[int, str]:
        """Return ``render(spectra, simulated)`` for each of `indices`, cached if the survey was.

        `render` must be a function of faultlib, since the cache key covers no other code.
        """
        entries = self._collection.cache_entries
        if entries:
            try:
                get_environment_key()
            except UncacheableError:  # `render` may be newer than the code that the keys describe
                entries = {}
        figures = {}
        for index in indices:
            entry = entries.get(index)
            if entry:
                # The verdict also depends on other recordings: a neighbor's, or the series'.
                summary = self._collection.summaries[index]
                verdict = summary.verdict, summary.parts, summary.reason, summary.confidence
                entry = entry.derive_entry("figure", render.__qualname__, verdict, simulated)
            if entry and (records := entry.read_records()):
                figures[index] = records[0].decode()
                continue
            figures[index] = render(self.get_spectra(index), simulated)
            if entry:
                entry.write_records([figures[index].encode()])
        return figures

    def __getitem__(self, index: int) -> Diagnosis:
        diagnosis = self.get_spectra(index).diagnosis
        if diagnosis is None:
            raise KeyError(index)
        return diagnosis

    def __contains__(self, index: object) -> bool:
        return index in self._judged

    def __iter__(self) -> Iterator[int]:
        return iter(self._judged)

    def __len__(self) -> int:
        return len(self._judged)

    def __repr__(self) -> str:
        return f"<Diagnoses of {format_count(len(self), 'recording')}, by index>"


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """The result of `survey`.

    Attributes
    ----------
    name : str
    bearings : DataFrame
        A row for each bearing, worst first, indexed by its name. The columns include ``condition``
        (``fault``, ``warning``, ``unknown`` or ``normal``), ``part``, the start time ``since`` and
        its text ``since_text``, the latest RMS over the bearing's baseline as ``level_ratio``, the
        advice ``check_next`` and the ``reason``. ``evidence`` is the index of the row of ``table``
        that shows the condition best. Each level is the highest among the bearing's sensors.
    table : DataFrame
        A row for each recording, worst first, indexed by its index in the data set; then a row for
        each unreadable file.
    found : mapping
        The `Diagnosis` of each judged recording, by its index, worst first.
    trends : dict
        The ``Trend`` of each bearing with at least 3 ordered snapshots, by the bearing's name.
    times : dict
        The time of each snapshot of a series, by its index: a Timestamp, running hours, or the
        number in its file name.
    checks : DataFrame
        The result of `check`.
    left_out
        The directory's ``unreadable``, ``unlisted`` and ``skipped`` files, as in `Dataset`.
    simulated : bool
        Whether any recording is simulated, or the model was trained on simulated data.
    findings : dict
        By the bearing's name, the tuple of findings behind its ``reason``, worst first. Each has a
        ``code``, a ``severity``, a dict of ``values`` and ``advice``.
    """

    name: str
    bearings: pd.DataFrame
    table: pd.DataFrame
    found: SurveyDiagnoses
    trends: dict[str, Trend]
    times: dict[int, Any]
    checks: pd.DataFrame
    left_out: OmittedFiles
    simulated: bool
    findings: dict[str, tuple[Finding, ...]]

    def plot(self, position: int | None = None) -> Any:
        """Plot one recording's envelope spectra and its velocity spectrum.

        Parameters
        ----------
        position : int, optional
            The index of its row in ``table``; by default the worst bearing's ``evidence``.

        Returns
        -------
        plotly.graph_objects.Figure
        """
        return import_plots().diagnosis(self, position)

    def __repr__(self) -> str:
        def format_counts(values: pd.Series) -> str:
            return ", ".join(f"{count:,} {value}" for value, count in Counter(values).items())

        bearings = format_count(len(self.bearings), "bearing")
        recordings = format_count(len(self.table), "recording")
        simulated = "; simulated" if self.simulated else ""
        return (
            f"<Survey of {self.name}: {bearings} ({format_counts(self.bearings['condition'])}) "
            f"in {recordings} ({format_counts(self.table['verdict'])}){simulated}>"
        )


def survey(
    data: Dataset | Recording | str | PathLike[str],
    *,
    model: Any = None,
    other_hz: Any = (),
    min_depth: float = MIN_DEPTH,
    n_jobs: int | None = None,
    scheduler: str | None = None,
    cache: bool | str | PathLike[str] = True,
    **keywords: Any,
) -> Survey:
    """Diagnose and measure every recording, and assess the condition of each bearing.

    A recording that cannot be diagnosed, such as one without a speed or of a stopped machine, is
    ``not judged``, with the reason. Labels are displayed, and never affect a verdict.

    Parameters
    ----------
    data : Dataset, Recording, or a source as for `load`
        A directory is read one file at a time, so it may be far larger than the memory. Unreadable
        files are listed, and the others are surveyed.
    model : a fitted classifier, or the path of a saved one, optional
        Gives a second verdict: the class with the highest mean probability over the recording.
        It may be any estimator with ``predict_proba`` and ``classes_``. It receives windows of
        ``length_`` samples at the rate ``fs_``, or else of 30 revolutions at the recording's rate.
        If another library's estimator uses the amplitude, set its ``units_`` to the ``units`` of
        its training windows, and each recording is converted to them.
    other_hz, min_depth
        As for `diagnose`.
    n_jobs : int, optional
        The number of local processes, as in joblib. By default a large directory uses one for each
        core, as far as they fit into 2 GB, and recordings in memory stay in this process.
    scheduler : str, optional
        The address of a Dask scheduler to run on. Its workers need the files at the same paths.
    cache : bool or path
        The directory that stores each file's result, and its figure once a report is written. True
        selects ``FAULTLIB_CACHE``, or else the user's cache directory. A result is reused only for
        the same bytes, manifest row, settings, model and code. False disables the cache.
    **keywords
        For a directory: keywords of `read`, such as ``fs`` and ``rpm``, for values that the
        manifest lacks.

    Returns
    -------
    Survey

    Examples
    --------
    >>> import faultlib as fl
    >>> survey = fl.survey(fl.rigs.run_to_failure(onset=8, count=12))
    >>> survey.bearings.loc["pump", ["condition", "part", "since"]].tolist()
    ['fault', 'outer', Timestamp('2024-03-03 00:00:00')]
    >>> [finding.code for finding in survey.findings["pump"]]
    ['persistent_lines', 'persistent_rise']
    """
    # Validated here, or an invalid setting would be reported as an error of every recording.
    validate_keywords(keywords, {*KEYWORDS, "files", *inspect.getfullargspec(survey).kwonlyargs})
    options = validate_options(other_hz, min_depth)
    model = None if model is None else validate_model(model)
    settings = SurveySettings(options.other_hz, options.min_depth, model)
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise InputError(f"n_jobs is {n_jobs!r}; pass a number of processes, or -1 for all cores.")
    name, collection = _collect_data(data, keywords, settings, n_jobs, scheduler, cache)
    summaries, omitted = collection.summaries, collection.omitted
    if model is not None:
        log_unconverted_units(model, summaries)

    named_series, series_notes = find_series(summaries)
    series = list(named_series.values())
    faulty_indices = {i for i, summary in enumerate(summaries) if summary.parts}
    check_findings, standstills = check_recordings(summaries, series, series_notes, faulty_indices)
    for i in standstills:
        _discard_verdict(summaries[i])
    bearings = find_bearings(summaries, named_series, standstills, name)
    assess_bearings(bearings, summaries, series, standstills)

    table = _build_recording_table(summaries, bearings, check_findings, omitted.unreadable)
    has_simulated_data = any(summary.simulated for summary in summaries)
    return Survey(
        name=name,
        bearings=_build_bearing_table(bearings, summaries, table.index),
        table=table.drop(columns=_MODEL_COLUMNS) if model is None else table,
        found=SurveyDiagnoses(table["verdict"], collection),
        trends={
            bearing.name: _build_trend(bearing, bearing.analysis, collection.waterfall_rows)
            for bearing in bearings
            if bearing.analysis
        },
        times={i: time for times in series for i, time in times.items()},
        checks=build_check_table(summaries, check_findings, omitted),
        left_out=omitted,
        simulated=has_simulated_data or bool(get_fitted_attribute(model, "simulated_")),
        findings={bearing.name: tuple(bearing.findings) for bearing in bearings},
    )


def _collect_data(
    data: Any,
    keywords: dict[str, Any],
    settings: SurveySettings,
    n_jobs: int | None,
    scheduler: str | None,
    cache: Any,
) -> tuple[str, Collection]:
    """Return the name of `data`, and each recording's results of `summarize_recording`."""
    if isinstance(data, str | PathLike):
        name, data = resolve_source(data, keywords.pop("files", None), keywords)
        if not isinstance(data, Dataset):
            cache_directory = _resolve_cache_directory(cache)
            collection = collect_files(data, keywords, settings, n_jobs, scheduler, cache_directory)
            return escape_path(name), collection
    elif keywords:
        raise InputError(
            f"{format_list(keywords)} is for reading a directory, but data holds recordings."
        )
    data = data if isinstance(data, Dataset) else Dataset(data)
    return data.name, collect_recordings(data, settings, n_jobs, scheduler)


def _resolve_cache_directory(cache: Any) -> Path | None:
    validate_type(cache, bool | str | PathLike | None, "cache as True, False or a directory")
    if cache is True:
        cache = os.environ.get("FAULTLIB_CACHE") or user_cache_path("faultlib")
    return Path(cache).expanduser() / ".faultlib-surveys" if cache else None


def _discard_verdict(summary: RecordingSummary) -> None:
    """Mark the recording of a stopped machine as not judged, since hum can resemble any fault."""
    summary.verdict = NOT_JUDGED
    summary.findings = (Finding("standstill", "unknown"),)
    summary.reason = format_sentence(format_findings(summary.findings))
    summary.confidence = summary.strength = math.nan
    summary.parts = []
    summary.model_prediction = {}
    summary.lines = create_empty_lines(len(summary.channels))


# The table of recordings


def _build_recording_table(
    summaries: Sequence[RecordingSummary],
    bearings: list[MonitoredBearing],
    check_findings: IndexedFindings,
    unreadable: dict[str, str],
) -> pd.DataFrame:
    """Build `Survey.table`, with the model's columns."""
    rows = [_build_recording_row(summary, i) for i, summary in enumerate(summaries)]
    # A recording of several bearings is listed under the bearing of its `channel`.
    for bearing in bearings:
        for i in bearing.indices:
            channel_id = summaries[i].bearing_ids[summaries[i].channel]
            if bearing.bearing_id == channel_id or "bearing" not in rows[i]:
                rows[i]["bearing"] = bearing.name

    level_findings = [*_find_high_levels(summaries), *_find_risen_levels(bearings)]
    texts: dict[int, dict[str, list[str]]] = {}
    for i, finding in level_findings + check_findings:
        by_check = texts.setdefault(i, {})
        by_check.setdefault(finding.values["check"], []).append(format_findings([finding]))
    for i, by_check in texts.items():
        rows[i]["checks"] = "; ".join(f"{name}: {', '.join(by_check[name])}" for name in by_check)

    table = pd.DataFrame(rows).reindex(columns=_RECORDING_COLUMNS)
    table = _sort_recordings(table, table.index.isin([i for i, _ in level_findings]))
    if unreadable:
        cells = {
            "recording": [*unreadable],
            "verdict": UNREADABLE,
            "reason": [*unreadable.values()],
        }
        indices = len(summaries) + np.arange(len(unreadable))
        table = pd.concat([table, pd.DataFrame(cells, index=indices)])
    return table


def _build_recording_row(summary: RecordingSummary, index: int) -> dict[str, Any]:
    # An indicator in SI units is the maximum over all channels, and any other indicator the maximum
    # over the channels that convert to the unit of `channel`.
    units = summary.units or ("",) * len(summary.channels)
    targets = [units[summary.channel]] * len(units)
    indicators = summary.indicators.copy()
    indicators[:, INDICATORS.index(RMS)] *= get_conversion_factors(units, targets)
    has_same_quantity = np.array(list(map(is_convertible, units, targets)))
    is_comparable = has_same_quantity[:, None] | _IS_IN_SI_UNITS
    maxima = np.fmax.reduce(np.where(is_comparable, indicators, np.nan))
    return {
        "recording": format_recording_name(summary.name, index),
        "verdict": summary.verdict,
        "confidence": summary.confidence,
        "strength": summary.strength,
        "channel": summary.channels[summary.channel],
        "unit": summary.units[summary.channel] if summary.units else None,
        "rpm": summary.rpm,
        "machine": summary.machine,
        "time": summary.time,
        "given_label": summary.label,
        "reason": summary.reason,
        "simulated": summary.simulated,
        "parts": "+".join(summary.parts) or None,
        **summary.model_prediction,
        **dict(zip(INDICATORS, maxima, strict=True)),
    }


def _find_high_levels(summaries: Sequence[RecordingSummary]) -> Iterator[tuple[int, Finding]]:
    """Report each recording whose velocity reaches the fixed limit."""
    for i, summary in enumerate(summaries):
        velocities = np.nan_to_num(summary.indicators[:, INDICATORS.index(VELOCITY)])
        if velocities.max() >= VELOCITY_LIMIT_MM_S:
            name, velocity = summary.channels[velocities.argmax()], float(velocities.max())
            yield i, make_check_finding("high level", "high_level", channel=name, velocity=velocity)


def _find_risen_levels(bearings: list[MonitoredBearing]) -> Iterator[tuple[int, Finding]]:
    """Report each snapshot with a level above its bearing's limit, by the highest such ratio."""
    for bearing in bearings:
        analysis = bearing.analysis
        if analysis is None:
            continue
        columns = analysis.ratios.columns.tolist()
        ratios = np.where(analysis.is_above_limit, analysis.ratios, np.nan)
        for offset in np.flatnonzero(analysis.is_above_limit.any(axis=1)).tolist():
            channel, indicator = columns[np.nanargmax(ratios[offset])]
            finding = make_check_finding(
                "risen level",
                "risen_level",
                indicator=indicator,
                channel=bearing.snapshots[offset].channels[channel],
                ratio=float(np.nanmax(ratios[offset])),
            )
            yield bearing.running_indices[offset], finding


def _sort_recordings(table: pd.DataFrame, has_high_level: np.ndarray) -> pd.DataFrame:
    """Sort `table` worst first: by rank, then by magnitude, then by kurtosis."""
    verdict_ranks = {NORMAL: _NORMAL, NOT_JUDGED: _NOT_JUDGED, UNKNOWN: _UNKNOWN}
    applicable_ranks = [
        table["verdict"].map(verdict_ranks).fillna(_FAULT),
        np.where(table["checks"].notna(), _FAILED_CHECK, _NORMAL),
        np.where(has_high_level, _HIGH_LEVEL, _NORMAL),
        np.where(table["model_verdict"].map(is_model_fault), _MODEL_FAULT, _NORMAL),
    ]
    rank = np.max(applicable_ranks, axis=0)

    # Modulation depth saturates once a fault dominates its band, so faults are sorted by strength
    # times level. That requires all their levels to be of one quantity.
    is_fault = rank == _FAULT
    units = table["unit"].fillna("")
    si_rms = table[RMS].combine(units, convert_to_si)
    level = table[ACCELERATION]
    if level[is_fault].isna().any():
        level = si_rms if units[is_fault].map(get_si_unit).nunique() == 1 else np.nan
    magnitude = (table["strength"].clip(upper=1) * level).where(is_fault).fillna(table["strength"])
    magnitude = magnitude.mask(rank == _HIGH_LEVEL, table[VELOCITY].fillna(si_rms))
    return table.iloc[np.lexsort((-table[KURTOSIS].fillna(0), -magnitude.fillna(0), -rank))]


# The table of bearings, and their trends


def _build_bearing_table(
    bearings: list[MonitoredBearing], summaries: Sequence[RecordingSummary], table_index: pd.Index
) -> pd.DataFrame:
    """Build `Survey.bearings`, sorted by condition, then by level ratio, then by `table_index`."""
    table = pd.DataFrame([_build_bearing_row(bearing, summaries) for bearing in bearings])
    # The column may mix timestamps and numbers.
    table.insert(3, "since", pd.Series([bearing.since for bearing in bearings], dtype=object))
    sort_keys = (
        table_index.get_indexer(table["evidence"]),
        -table["level_ratio"].fillna(1).clip(lower=MIN_RISE),
        table["condition"].map(CONDITIONS.index),
    )
    return table.set_index("bearing").iloc[np.lexsort(sort_keys)]


def _build_bearing_row(
    bearing: MonitoredBearing, summaries: Sequence[RecordingSummary]
) -> dict[str, Any]:
    indices = bearing.running_indices or bearing.indices
    evidence_index = indices[bearing.evidence_offset]
    evidence = summaries[evidence_index]
    channel = evidence.channel if bearing.channel is None else bearing.channel
    channel = channel if channel in bearing.channels else bearing.channels[0]
    # A series has the levels of its latest snapshot, and an unordered set the maxima over all.
    current = indices if bearing.times is None else indices[-1:]
    indicators = stack_indicators([summaries[i] for i in current], bearing.channels)
    maxima = dict(zip(INDICATORS, np.fmax.reduce(indicators, axis=(0, 1)), strict=True))
    since_text = ""
    if bearing.start_offset is not None:
        since_text = format_snapshot_time(**bearing.get_time_values(bearing.start_offset))
        if bearing.start_offset == 0:
            since_text = f"the first snapshot, {since_text}"
    return {
        "bearing": bearing.name,
        "condition": bearing.condition,
        "part": "+".join(bearing.parts) or None,
        "level_ratio": bearing.level_ratio,
        "check_next": bearing.findings[0].advice,
        "reason": format_findings(bearing.findings),
        "machine": evidence.machine,
        "bearing_id": bearing.bearing_id,
        "channel": evidence.channels[min(channel, len(evidence.channels) - 1)],
        ACCELERATION: maxima[ACCELERATION],
        VELOCITY: maxima[VELOCITY],
        "recordings": len(bearing.indices),
        "evidence": evidence_index,
        "since_text": since_text,
    }


def _build_trend(
    bearing: MonitoredBearing,
    analysis: SeriesAnalysis,
    waterfall_rows: Mapping[int, WaterfallRow | None],
) -> Trend:
    """Build the trend of the channel that the bearing's findings point to."""
    channel = bearing.channels[0] if bearing.channel is None else bearing.channel
    snapshots, index = bearing.snapshots, pd.Index(bearing.times)
    # The last snapshot may lack the channel.
    reference = next(snapshot for snapshot in snapshots[::-1] if channel < len(snapshot.channels))

    indicators = pd.DataFrame(stack_indicators(snapshots, [channel])[:, 0], columns=INDICATORS)
    untrended_rms = RMS if (channel, ACCELERATION) in analysis.levels else ACCELERATION
    scores = analysis.probabilities[channel] * stack_lines(snapshots, [channel], "strength")[:, 0]
    table = pd.concat([indicators.drop(columns=untrended_rms), scores], axis=1)
    is_in_channel = analysis.limits.columns.get_level_values(0) == channel
    thresholds = analysis.limits.loc[:, is_in_channel].droplevel(0, axis=1)
    return Trend(
        machine=bearing.name,
        condition=bearing.condition,
        parts=bearing.parts,
        reason=format_findings(bearing.findings),
        onset=bearing.since if bearing.has_onset else None,
        latest=None if snapshots[-1].verdict == NOT_JUDGED else snapshots[-1].verdict,
        channel=channel,
        channel_name=reference.channels[channel],
        table=table.dropna(axis=1, how="all").set_axis(index),
        thresholds=thresholds.set_axis(index),
        limits={
            rise.name: float(thresholds[rise.name].iloc[rise.first])
            for rise in analysis.rises
            if rise.channel == channel
        },
        positions=list(bearing.running_indices),
        unit=reference.units[channel] if reference.units else None,
        fault_orders=reference.fault_orders[channel],
        simulated=any(snapshot.simulated for snapshot in snapshots),
        _waterfall_rows=waterfall_rows,
    )
