"""Simulated recordings that several test modules use."""

import faultlib as fl

BEARING = fl.Bearing.from_orders(bpfi=5.4152, bpfo=3.5848, bsf=2.35675, ftf=0.39828)


def simulate_fault(part, *, rpm=1800, fs=12_000, seconds=2, seed=0):
    """Return a recording of a fault on ``part`` at a constant speed."""
    hz = BEARING.fault_hz(rpm)[part]
    x = fl.simulate.impacts(fault_hz=hz, snr_db=0, seconds=seconds, fs=fs, random_state=seed).data
    return fl.Recording(x, fs, rpm=rpm, bearing=BEARING)


def simulate_varying_speed(part, profile=(0.5, 1), *, seconds=4, seed=0, measured=True):
    """Return a recording of a fault with its speed trace, or only its mean if not ``measured``."""
    recording = fl.simulate.impacts(
        fault_hz=BEARING.fault_hz(1800)[part],
        snr_db=0,
        seconds=seconds,
        rpm=1800,
        bearing=BEARING,
        speed_profile=profile,
        random_state=seed,
    )
    recording.rpm = recording.speed if measured else recording.rpm
    recording.label = part
    return recording
