"""`diagnose`: the verdict on one recording, with the tables that let an analyst verify it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.findings import Finding
from faultlib.core.labels import PARTS
from faultlib.core.recording import Recording
from faultlib.core.runtime import import_plots
from faultlib.diagnosis.decision import (
    Verdict,
    compute_score,
    decide_verdict,
    is_channel_normal,
    select_faults,
)
from faultlib.diagnosis.measurement import RecordingMeasurement, measure_recording
from faultlib.diagnosis.messages import format_reason
from faultlib.diagnosis.segments import SHAFT, SegmentScores, validate_options
from faultlib.spectra.harmonics import (
    FALSE_ALARM,
    HARMONICS,
    MIN_DEPTH,
    FaultFamily,
    get_sideband_orders,
)
from faultlib.spectra.modulation import PLAIN, PREWHITENED
from faultlib.spectra.parameters import WANDERING_WIDTH

# Minimum z-score of a line that `Diagnosis.lines` lists.
_MIN_LINE_Z_SCORE = 3.0
_LINE_COLUMNS = ["part", "harmonic", "sideband", "hz", "order", "height_db", "depth"]
_FAMILY_COLUMNS = [
    "order",
    "hz",
    "harmonics",
    "sidebands",
    "strength",
    "depth",
    "height_db",
    "carrier_hz",
    "explained_by",
]


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """A verdict, with the evidence from the channel and the segment that decided it.

    A family's *strength* is the combined modulation depth of its first four harmonics, times its
    band's weight. The weight is lower for a band of tones, whose beats look like modulation, and
    higher for a band of white noise, which dilutes the modulation.

    Attributes
    ----------
    label : str
        The first of ``parts``, else ``normal`` or ``unknown``.
    parts : list of str
        Every part that is named, strongest first: ``inner``, ``outer``, ``ball`` or ``cage``.
    reason : str
        ``findings`` as text, for display. For ``unknown`` it includes the recommended action.
    confidence : float
        The probability that ``label`` is correct; NaN for ``unknown``. It is at most 0.85 for
        ``normal``, since some defects do not show in vibration, and for a part without a geometry.
    probabilities : dict
        Each part's fault probability, the maximum over the channels.
    scores : dict
        Each part's strength in ``channel``, times its probability there.
    channel : int
        The channel nearest the fault; without one, that with the most evidence.
    families : DataFrame
        The harmonic families, found without the geometry: ``order``, ``hz``, the number of
        ``harmonics``, the spacing of their ``sidebands`` in orders, ``strength``, the unweighted
        modulation ``depth``, the signal-to-noise ratio ``height_db``, the band's ``carrier_hz``,
        and what they are ``explained_by``: a part, ``shaft``, ``other_hz`` or ``nothing``.
    evidence : DataFrame
        Each part's best lines: ``expected_hz``, ``hz``, the band's ``carrier_hz``, whether it was
        ``whitened`` by cepstrum pre-whitening, whether they are ``significant``, and their strength
        as ``depth``. Without a geometry, the rows are the strongest families.
    lines : DataFrame
        Each detected ``harmonic`` and ``sideband`` of the significant rows of ``evidence``, with
        its ``hz``, ``order``, signal-to-noise ratio ``height_db`` and modulation ``depth``.
    by_channel : DataFrame
        A row for each evaluated ``channel`` and ``part``: its ``probability``; whether it is
        ``named`` there, possibly through crosstalk; if its lines were measured, their ``hz``,
        ``strength``, ``amplitude`` in the signal's unit squared and whether they are
        ``significant``; and whether the channel is ``clear``, so meets every condition for
        ``normal``.
    rpm : float
        The speed from the shaft's harmonics, or else the stated one. If it varies, this is its mean
        over ``seconds``, to which all frequencies refer.
    speed_ratio : float
        ``rpm`` divided by the stated speed.
    seconds : (float, float)
        The start and the end of the segment.
    cyclic_hz : array, (cyclic,)
        The axis of ``spectra`` and ``floors``.
    spectra, floors : dict of arrays, (cyclic,)
        For each row of ``evidence``, the modulation depth and the noise floor in its band.
    min_depth : float
        The strength that a part needed, which is higher if the speed varies.
    name, channel_name : str or None
        The names of the recording and of ``channel``.
    simulated : bool
        Whether the recording was simulated.
    findings : tuple of Finding
        The basis of the verdict, the deciding finding first. Each has a ``code``, a ``severity``,
        a dict of ``values`` and its ``advice``. Programs should read these and not ``reason``.

    Examples
    --------
    >>> import faultlib as fl
    >>> diagnosis = fl.diagnose(fl.load("planetary").examples()[1])
    >>> diagnosis.label, bool(diagnosis.evidence.loc["inner", "significant"])
    ('inner', True)
    >>> diagnosis.findings[0].code, diagnosis.findings[0].values["part"]
    ('fault', 'inner')
    """

    label: str
    parts: list[str]
    reason: str
    confidence: float
    probabilities: dict[str, float]
    scores: dict[str, float]
    channel: int
    families: pd.DataFrame
    evidence: pd.DataFrame
    lines: pd.DataFrame
    by_channel: pd.DataFrame
    rpm: float
    speed_ratio: float
    seconds: tuple[float, float]
    cyclic_hz: np.ndarray
    spectra: dict[str, np.ndarray]
    floors: dict[str, np.ndarray]
    min_depth: float
    name: str | None
    channel_name: str | None
    simulated: bool
    findings: tuple[Finding, ...]

    def plot(self) -> Any:
        """Plot each part's cyclic spectrum in its best band, with expected and detected lines.

        Returns
        -------
        plotly.graph_objects.Figure

        Examples
        --------
        >>> import faultlib as fl
        >>> fig = fl.diagnose(fl.load("planetary").examples()[1]).plot()
        """
        return import_plots().diagnosis(self)

    def __repr__(self) -> str:
        name = f" of {self.name}" if self.name else ""
        simulated = "; simulated" if self.simulated else ""
        return f"<Diagnosis{name}: {'+'.join(self.parts) or self.label}; {self.reason}{simulated}>"


def diagnose(
    recording: Recording,
    *,
    other_hz: float | Sequence[float] = (),
    false_alarm: float = FALSE_ALARM,
    min_depth: float = MIN_DEPTH,
) -> Diagnosis:
    """Name the faulty parts of a bearing from one recording, with no labels.

    A defect's impacts are cyclostationary: they show as harmonics of its fault frequency in the
    spectrum of the squared envelope [1]_. That is computed in eight wavelet bands, plain and after
    cepstrum pre-whitening [2]_. `CyclicNet`, which was trained on simulation alone, gives each
    part's probability, and a test of the harmonics' strength and significance bounds it.

    The label is ``normal`` only if the recording could have shown a fault and has no strong
    unexplained impacts. Otherwise it is ``unknown``, with the reason and the recommended action.

    Parameters
    ----------
    recording : Recording
        It needs ``rpm``. A varying speed is tracked, and a stated one is checked against the
        shaft's lines. Without ``bearing``, a race is named from its order and sidebands.
    other_hz : float or list of float
        Frequencies in Hz that are not bearing faults, such as a gear mesh, the mains or another
        shaft. Their multiples are masked.
    false_alarm : float
        The probability that noise is detected as a line. Below 0.01, a part also needs higher odds
        to be named.
    min_depth : float
        The strength that a named part needs: the modulation depth of its first four harmonics.
        Fainter lines, which healthy bearings have, are ``normal``.

    Returns
    -------
    Diagnosis

    Raises
    ------
    InputError
        If the recording has no vibration channel, or no speed. The message then suggests speeds.
        The error's attribute ``finding`` holds the same information.

    References
    ----------
    .. [1] R. B. Randall, "Modern envelope analysis for bearing diagnostics", 28th International
       Congress of Condition Monitoring and Diagnostic Engineering.
    .. [2] L. Barbini, M. Eltabach and J. L. du Bois, "Application of cepstrum prewhitening on
       non-stationary signals", 2018.

    Examples
    --------
    >>> import faultlib as fl
    >>> fl.diagnose(fl.load("planetary").examples()[1]).parts
    ['inner']
    """
    measurement = measure_recording(recording, validate_options(other_hz, min_depth, false_alarm))
    verdict = decide_verdict(measurement)

    scores, segment = measurement.scores, measurement.scores.segment
    channel = measurement.channels.index(verdict.channel)
    spectra = segment.spectra[channel]
    causes = _find_causes(scores, channel, verdict)
    families = _select_evidence_families(scores, channel, causes)
    part_scores = dict.fromkeys(PARTS, 0.0) | {
        family.part: compute_score(measurement, family)
        for family in families
        if family.part in PARTS
    }
    return Diagnosis(
        label=verdict.label,
        parts=verdict.parts,
        reason=format_reason(verdict.findings),
        confidence=verdict.confidence,
        probabilities=verdict.probabilities,
        scores=part_scores,
        channel=verdict.channel,
        families=_build_family_table(scores, channel, causes),
        evidence=_build_evidence_table(scores, families),
        lines=_build_line_table(scores, families),
        by_channel=_build_channel_table(measurement, verdict),
        rpm=60 * segment.shaft_hz,
        speed_ratio=segment.shaft_hz / segment.stated_hz,
        seconds=segment.seconds,
        cyclic_hz=np.arange(spectra.n_bins) * spectra.bin_hz,
        spectra={f.part: np.sqrt(spectra.power[f.view, f.band]) for f in families},
        floors={f.part: np.sqrt(spectra.floor[f.view, f.band]) for f in families},
        min_depth=scores.options.min_depth,
        name=recording.name,
        channel_name=recording.channels[verdict.channel] if recording.channels else None,
        simulated=recording.simulated,
        findings=verdict.findings,
    )


def _find_causes(scores: SegmentScores, channel: int, verdict: Verdict) -> list[str]:
    """Return the cause of each family in ``channel``, including a part named without geometry."""
    kinematics, families = scores.kinematics[channel], scores.get_families(channel)
    causes = [kinematics.find_cause(family) for family in families]
    if verdict.parts and not kinematics.bearing:
        part, family = scores.inferred_faults[channel]
        causes[families.index(family)] = part
    return causes


def _select_evidence_families(
    scores: SegmentScores, channel: int, causes: Sequence[str]
) -> list[FaultFamily]:
    """Return each part's family or, without a geometry, the named and the strongest families.

    If there is none, return an empty family at the shaft speed, so that the plot has a spectrum.
    """
    kinematics = scores.kinematics[channel]
    if kinematics.bearing:
        return [scores.get_fault_family(channel, part) for part in PARTS]
    pairs = zip(scores.get_families(channel), causes, strict=True)
    named_first = sorted(pairs, key=lambda pair: pair[1] not in PARTS)
    selected = {}
    for family, cause in named_first[: len(PARTS)]:
        name = cause if cause in PARTS else f"order {family.hz / kinematics.shaft_hz:.3f}"
        selected[name] = scores.to_fault_family(family, channel, name)
    if selected:
        return list(selected.values())
    placeholder = FaultFamily(
        channel=channel,
        part=SHAFT,
        hz=kinematics.shaft_hz,
        view=PLAIN,
        band=0,
        width=WANDERING_WIDTH,
        significance=0.0,
        strength=0.0,
        amplitude=0.0,
    )
    return [placeholder]


def _build_family_table(scores: SegmentScores, channel: int, causes: Sequence[str]) -> pd.DataFrame:
    """Build `Diagnosis.families`: a row for each family in ``channel``, strongest first."""
    shaft_hz, carrier_hz = scores.segment.shaft_hz, scores.segment.spectra.carrier_hz
    rows = [
        {
            "order": family.hz / shaft_hz,
            "hz": family.hz,
            "harmonics": family.harmonic_count,
            "sidebands": family.sideband_hz / shaft_hz if family.sideband_hz else math.nan,
            "strength": family.strength,
            "depth": family.depth,
            "height_db": family.snr_db,
            "carrier_hz": carrier_hz[family.band],
            "explained_by": cause,
        }
        for family, cause in zip(scores.get_families(channel), causes, strict=True)
    ]
    return pd.DataFrame(rows, columns=_FAMILY_COLUMNS)


def _build_evidence_table(scores: SegmentScores, families: Sequence[FaultFamily]) -> pd.DataFrame:
    """Build `Diagnosis.evidence`: a row for each of ``families``."""
    rows = {}
    for family in families:
        bearing = scores.kinematics[family.channel].bearing
        expected_hz = bearing.fault_hz(60 * scores.segment.shaft_hz) if bearing else {}
        rows[family.part] = {
            "expected_hz": expected_hz.get(family.part, family.hz),
            "hz": family.hz,
            "carrier_hz": scores.segment.spectra.carrier_hz[family.band],
            "whitened": family.view == PREWHITENED,
            "significant": family.is_significant,
            "depth": family.strength,
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def _build_line_table(scores: SegmentScores, families: Sequence[FaultFamily]) -> pd.DataFrame:
    """Build `Diagnosis.lines`: a row for each detected line of the significant ``families``."""
    shaft_hz = scores.segment.shaft_hz
    rows = []
    for family in families:
        if not family.is_significant:
            continue
        bearing = scores.kinematics[family.channel].bearing
        spacings = get_sideband_orders(bearing) if bearing else {"inner": 1.0}
        spacing_hz = spacings.get(family.part, 0) * shaft_hz
        sidebands = (-1, 0, 1) if spacing_hz else (0,)
        harmonic, sideband = np.array(list(product(HARMONICS, sidebands))).T
        hz = harmonic * family.hz + sideband * spacing_hz
        index = family.channel, family.view, family.band
        lines = scores.masked_spectra.measure_lines(hz, family.width, index)
        for i in np.flatnonzero(lines.z_score > _MIN_LINE_Z_SCORE):
            snr_db = 10 * math.log10(lines.snr[i])
            depth = math.sqrt(lines.power[i])
            rows.append(
                (family.part, harmonic[i], sideband[i], hz[i], hz[i] / shaft_hz, snr_db, depth)
            )
    return pd.DataFrame(rows, columns=_LINE_COLUMNS)


def _build_channel_table(measurement: RecordingMeasurement, verdict: Verdict) -> pd.DataFrame:
    """Build `Diagnosis.by_channel`: a row for each part in each evaluated channel."""
    faults = select_faults(measurement) if verdict.parts else []
    rows = []
    for channel, recording_channel in enumerate(measurement.channels):
        is_normal = is_channel_normal(measurement, channel)
        for part, probability in zip(PARTS, measurement.probabilities[channel], strict=True):
            family = measurement.scores.fault_families.get((channel, part))
            rows.append(
                {
                    "channel": recording_channel,
                    "part": part,
                    "probability": math.nan if measurement.failed_precondition else probability,
                    "named": family in faults,
                    "hz": family.hz if family else math.nan,
                    "strength": family.strength if family else 0.0,
                    "amplitude": family.amplitude if family else 0.0,
                    "significant": family is not None and family.is_significant,
                    "clear": is_normal,
                }
            )
    return pd.DataFrame(rows)
