"""Conversion of vibration units to SI."""

import pytest

from faultlib.core.units import get_si_scale


@pytest.mark.parametrize(
    ("unit", "quantity", "scale"),
    [
        ("mg", "acceleration", 0.00980665),
        ("ft/s^2", "acceleration", 0.3048),
        ("cm/s²", "acceleration", 0.01),
        ("in/s", "velocity", 0.0254),
        ("µm", "displacement", 1e-6),
        ("mV", "voltage", 1e-3),
    ],
)
def test_unit_has_quantity_and_si_scale(unit, quantity, scale):
    assert get_si_scale(unit) == (quantity, pytest.approx(scale))


@pytest.mark.parametrize("unit", [None, "", "counts", "rpm"])
def test_other_unit_has_no_si_scale(unit):
    assert get_si_scale(unit) is None
