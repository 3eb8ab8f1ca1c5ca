"""Conversion of levels between units, which precedes every comparison of levels."""

from collections.abc import Iterable

from faultlib.core.units import SI_UNITS, get_si_scale


def _get_scale(unit: str) -> tuple[str, float]:
    """Return the quantity and the factor to SI. An unrecognized unit is its own quantity."""
    return get_si_scale(unit) or (unit.strip().casefold(), 1.0)


def get_si_unit(unit: str) -> str:
    """Return the SI unit of the quantity that ``unit`` measures, or the normalized ``unit``.

    >>> get_si_unit("mg"), get_si_unit("Counts")
    ('m/s2', 'counts')
    """
    quantity, _ = _get_scale(unit)
    return SI_UNITS.get(quantity, quantity)


def convert_to_si(level: float, unit: str) -> float:
    """Return ``level``, which is in ``unit``, in the unit that `get_si_unit` gives."""
    return level * _get_scale(unit)[1]


def is_convertible(unit: str, target: str) -> bool:
    """Return whether ``unit`` and ``target`` measure the same quantity."""
    return _get_scale(unit)[0] == _get_scale(target)[0]


def get_conversion_factors(units: Iterable[str], targets: Iterable[str]) -> list[float]:
    """Return the factor from each of ``units`` to its target, or 1 if it is not convertible.

    >>> get_conversion_factors(["g", "V"], ["m/s2", "m/s2"])
    [9.80665, 1.0]
    """
    return [
        _get_scale(unit)[1] / _get_scale(target)[1] if is_convertible(unit, target) else 1.0
        for unit, target in zip(units, targets, strict=True)
    ]


def get_converted_units(
    units: tuple[str, ...] | None, targets: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """Return the units that a recording's channels have in windows whose units are ``targets``.

    >>> get_converted_units(("g", "V"), ("m/s2", "m/s2"))
    ('m/s2', 'V')
    """
    if not (units and targets):
        return units
    return tuple(
        target if is_convertible(unit, target) else unit
        for unit, target in zip(units, targets, strict=True)
    )


def find_inconvertible_units(units: Iterable[str], targets: Iterable[str]) -> dict[str, str]:
    """Map each of ``units`` that measures another quantity than its target to that target.

    An empty string is an unstated unit, which contradicts no other.

    >>> find_inconvertible_units(["mg", "", "mm/s"], ["g", "g", "g"])
    {'mm/s': 'g'}
    """
    return {
        unit: target
        for unit, target in zip(units, targets, strict=False)
        if unit and target and not is_convertible(unit, target)
    }


def find_common_units(units: Iterable[str]) -> dict[str, str]:
    """Map each of ``units`` to the first of them that measures the same quantity.

    >>> find_common_units(["g", "V", "m/s2"])
    {'g': 'g', 'V': 'V', 'm/s2': 'g'}
    """
    by_quantity: dict[str, str] = {}
    return {unit: by_quantity.setdefault(_get_scale(unit)[0], unit) for unit in units}
