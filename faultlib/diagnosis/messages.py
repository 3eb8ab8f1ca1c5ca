"""The display text for each finding code of a diagnosis."""

from collections.abc import Iterable
from typing import Any

from faultlib.core.findings import Finding, Messages, format_finding
from faultlib.core.validation import InputError


def format_reason(findings: Iterable[Finding]) -> str:
    """Join the findings' texts, each followed by its advice, into one line.

    >>> format_reason([Finding("short_recording", "unknown", {"seconds": 0.2}, "record longer")])
    '0.2 s is too short to rule a fault out: record longer'
    """
    texts = []
    for finding in findings:
        text = format_finding(finding, MESSAGES)
        texts.append(f"{text}: {finding.advice}" if finding.advice else text)
    return "; ".join(texts)


def format_sentence(text: str) -> str:
    """Capitalize `text` and end it with a period. An empty text stays empty."""
    return text and f"{text[0].upper()}{text[1:].rstrip('.')}."


def make_input_error(finding: Finding) -> InputError:
    """Return an error for a recording that cannot be diagnosed, with the attribute ``finding``."""
    sentences = format_finding(finding, MESSAGES), finding.advice
    error = InputError(" ".join(map(format_sentence, sentences)))
    error.finding = finding  # type: ignore[attr-defined]
    return error


def _format_fault(
    part: str,
    hz: float,
    strength: float,
    has_lines: bool,
    channel_name: str | None,
    crosstalk_channel_names: list[str],
    **_: Any,
) -> str:
    text = f"{part} {'lines' if has_lines else 'impacts'} at {hz:.4g} Hz, strength {strength:.2f}"
    if channel_name:
        text += f", in {channel_name}"
    if crosstalk_channel_names:
        text += f" (also picked up, more weakly, by {', '.join(crosstalk_channel_names)})"
    return text


def _format_no_fault(faint_parts: list[str], strengths: list[float]) -> str:
    pairs = zip(faint_parts, strengths, strict=True)
    faint = ", ".join(f"{part} {strength:.2f}" for part, strength in pairs)
    lines = f"lines are as faint as healthy bearings' ({faint})" if faint else "no lines show"
    return f"{lines}, and there are no strong unexplained impacts"


def _format_matches(matching_parts: list[str], matching_rpm: list[float], **_: Any) -> str:
    pairs = zip(matching_parts, matching_rpm, strict=True)
    return "they would fit " + " or ".join(f"{part} at {rpm:.0f} rpm" for part, rpm in pairs)


def _format_sideband_mismatch(part: str, hz: float, sideband_order: float, **matches: Any) -> str:
    return (
        f"lines at {hz:.4g} Hz fit {part}, but their sidebands, {sideband_order:.2f} orders apart, "
        f"do not; {_format_matches(**matches)}"
    )


def _format_unexplained_impacts(**values: Any) -> str:
    return f"{_IMPACTS.format(**values)} fit no part; {_format_matches(**values)}"


def _format_speed_mismatch(part: str | None, **values: Any) -> str:
    text = _SHAFT_SPEED.format(**values)
    return f"{text}, and at that speed the impacts fit {part}" if part else text


def _format_speed_tracked(min_rpm: float, max_rpm: float, measured: bool) -> str:
    source = "measured" if measured else "found in the signal"
    return f"tracked from {min_rpm:.0f} to {max_rpm:.0f} rpm, as {source}"


_IMPACTS = "impacts at {hz:.4g} Hz (order {order:.3g}, strength {strength:.2f})"
_SHAFT_SPEED = "the shaft's lines show {rpm:.0f} rpm, not {stated_rpm:.0f}"

MESSAGES: Messages = {
    # A part is named, or the bearing is normal.
    "fault": _format_fault,
    "no_fault": _format_no_fault,
    # The verdict is unknown because of what the recording shows.
    "sideband_mismatch": _format_sideband_mismatch,
    "tone_beat": (
        "lines at {hz:.4g} Hz fit {part}, but are the beat of a few pure tones, as an inverter's "
        "or a gear's, and no impacts"
    ),
    "atypical_impacts": _IMPACTS + " are near the order of {part}, but unlike a defect's",
    "unidentified_impacts": _IMPACTS + " are no shaft harmonic, and identify no part",
    "unexplained_impacts": _format_unexplained_impacts,
    "ambiguous_impacts": _IMPACTS + " fit both {part} and a shaft harmonic",
    "synchronous_impacts": _IMPACTS + " are synchronous with the shaft",
    "random_impacts": (
        "impacts at no steady rate raise the envelope's floor {floor_ratio:.0f} times"
    ),
    "suspected_fault": (
        "there are signs of a fault ({part}), with a probability of {probability:.2f}"
    ),
    "intermittent_fault": (
        "there are signs of a fault ({part}), but only from {start_seconds:.3g} to "
        "{stop_seconds:.3g} s"
    ),
    # The verdict is unknown because the recording could not show every fault.
    "speed_mismatch": _format_speed_mismatch,
    "undersampled_fault": (
        "a defect repeats at {fault_hz:.0f} Hz, and two harmonics of that need a rate of "
        "{required_fs:.0f} Hz, not {fs:g}"
    ),
    "short_recording": "{seconds:.3g} s is too short to rule a fault out",
    "low_sample_rate": (
        "no fault shows, but at {fs:g} Hz the resonances that impacts excite may be out of reach"
    ),
    "low_level": "{acceleration_rms:.2g} m/s² is no more than a sensor's own noise",
    # The recording cannot be diagnosed, which raises an error.
    "missing_speed": "the recording has no rpm, which a diagnosis needs",
    "constant_signal": "every sample is {value:zg}, but a signal must vary",
    "pulse_train": "the signal is a pulse train, like a tachometer's, and not vibration",
    # Information that follows the deciding findings.
    "no_geometry": "judged by order and sidebands alone",
    "speed_corrected": _SHAFT_SPEED + ", and that speed is used",
    "speed_tracked": _format_speed_tracked,
    "dropouts": "the signal is muted in part, and active for at most {seconds:.3g} s at a time",
}
