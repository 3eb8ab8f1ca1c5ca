"""Structured results. Code reads a finding's ``code`` and ``values``; text is only for display."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["fault", "warning", "unknown", "info"]
# By code: a `str.format` template, or a function that takes the values as keywords.
Messages = Mapping[str, str | Callable[..., str]]


@dataclass(frozen=True)
class Finding:
    """One result of a check or a decision rule.

    Attributes
    ----------
    code : str
        Identifies the kind of finding, such as ``short_recording``.
    severity : {"fault", "warning", "unknown", "info"}
    values : dict
        The measurements and names that the finding is based on.
    advice : str
        The recommended action; empty if there is none.
    """

    code: str
    severity: Severity
    values: dict[str, Any] = field(default_factory=dict)
    advice: str = ""


def format_finding(finding: Finding, messages: Messages) -> str:
    """Return the text for ``finding.code`` with its values filled in, without the advice.

    >>> finding = Finding("low_rate", "unknown", {"fs": 2000.0}, "sample at 5 kHz or more")
    >>> format_finding(finding, {"low_rate": "the sample rate is {fs:g} Hz"})
    'the sample rate is 2000 Hz'
    """
    message = messages[finding.code]
    if isinstance(message, str):
        return message.format(**finding.values)
    return message(**finding.values)
