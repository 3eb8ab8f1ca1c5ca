"""Crosstalk: which sensor is nearest to a fault whose lines several sensors show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from faultlib.core.levels import convert_to_si, get_si_unit
from faultlib.spectra.harmonics import FaultFamily
from faultlib.spectra.parameters import FREQUENCY_TOLERANCE

# Sensors are compared in the first of these SI units to which any of them converts.
_PREFERRED_UNITS = ("m/s2", "m/s", "V")
# Between bearings, a source has more than this many times the amplitude (3 dB), so that two similar
# faults on one shaft are both named.
_MIN_SOURCE_RATIO = 2.0


class SensorLines(NamedTuple):
    """One part's lines at the ``sensor`` with this id. ``amplitude`` is in ``unit`` squared."""

    sensor: Any
    part: str
    hz: float
    amplitude: float
    unit: str
    is_above_noise: bool = True


def find_sources(lines: Sequence[SensorLines], *, one_per_fault: bool) -> dict[int, int | None]:
    """Decide which of `lines` are crosstalk, and from which others.

    The source is the entry with the largest amplitude among those that qualify, at another sensor.

    Parameters
    ----------
    lines : sequence of SensorLines
    one_per_fault : bool
        True assigns each named fault of a recording to one channel. Any larger lines of the same
        part or frequency qualify, unless they are crosstalk themselves. False compares bearings,
        which may each have a fault. Lines at the same frequency qualify if they are above the noise
        and have `_MIN_SOURCE_RATIO` times the amplitude.

    Returns
    -------
    dict
        For each index into `lines`, by descending amplitude: its source's index, or None.
    """
    scales = get_common_scales([entry.unit for entry in lines])
    amplitudes = [entry.amplitude * scale**2 for entry, scale in zip(lines, scales, strict=True)]
    sources: dict[int, int | None] = {}

    def is_source(candidate: int, target: int) -> bool:
        if lines[candidate].sensor == lines[target].sensor:
            return False
        # A sensor with another bearing geometry may assign the same frequency to another part.
        is_same_frequency = abs(lines[candidate].hz / lines[target].hz - 1) < FREQUENCY_TOLERANCE
        if one_per_fault:
            is_same_part = lines[candidate].part == lines[target].part
            return sources[candidate] is None and (is_same_frequency or is_same_part)
        is_larger = amplitudes[candidate] > _MIN_SOURCE_RATIO * amplitudes[target] > 0
        return is_same_frequency and is_larger and lines[candidate].is_above_noise

    for target in sorted(range(len(lines)), key=lambda index: -amplitudes[index]):
        sources[target] = next((index for index in sources if is_source(index, target)), None)
    return sources


def group_by_source(
    faults: Sequence[FaultFamily], units: Sequence[str] | None
) -> dict[FaultFamily, list[int]]:
    """Map each of a recording's `faults` that is not crosstalk to the channels that pick it up."""
    lines = [
        SensorLines(f.channel, f.part, f.hz, f.amplitude, units[f.channel] if units else "")
        for f in faults
    ]
    groups: dict[FaultFamily, list[int]] = {}
    for index, source in find_sources(lines, one_per_fault=True).items():
        if source is None:
            groups[faults[index]] = []
        else:
            groups[faults[source]].append(faults[index].channel)
    return groups


def get_common_scales(units: Sequence[str]) -> list[float]:
    """Return the factor from each of `units` to one SI unit, or 0 if it cannot be converted."""
    si_units = [get_si_unit(unit) for unit in units]
    common = next((unit for unit in (*_PREFERRED_UNITS, *si_units) if unit in si_units), None)
    return [convert_to_si(1.0, unit) if get_si_unit(unit) == common else 0.0 for unit in units]
