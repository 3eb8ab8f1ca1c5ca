"""Simulated rigs: those of the two papers (same rates, speeds and states), and a failing pump.

Amplitudes are in each channel's unit. They and the resonances are assumptions, not measurements.
"""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import numpy as np
from scipy import signal

from faultlib.core.dataset import Dataset
from faultlib.core.kinematics import Bearing
from faultlib.core.recording import Recording
from faultlib.core.validation import validate_choice, validate_integer
from faultlib.datasets.simulate import (
    SignalGenerator,
    compute_load_zone,
    make_outer_ring_bearing,
    normalize_rms,
)

B7004C = Bearing(n_elements=12, element_diameter=6.35, pitch_diameter=31.0, contact_angle_deg=15)
PUMP_BEARING = Bearing(n_elements=9, element_diameter=7.94, pitch_diameter=39.04)

SUN_TEETH, PLANET_TEETH, RING_TEETH, N_PLANETS = 20, 40, 100, 3
# Orders of the sun (motor) shaft, with the ring gear fixed.
CARRIER_ORDER = SUN_TEETH / (SUN_TEETH + RING_TEETH)
MESH_ORDER = RING_TEETH * CARRIER_ORDER
PLANET_SPIN_ORDER = MESH_ORDER / PLANET_TEETH

# In a planet bearing the inner ring is fixed to the pin and the outer ring rotates.
PLANET_BEARING = make_outer_ring_bearing(
    Bearing(n_elements=10, element_diameter=3.5, pitch_diameter=19.5), PLANET_SPIN_ORDER
)

# The transfer path from bearing to accelerometer, for `transfer_paths`: the reverberation's 1/e
# decay time, and its energy relative to the direct wave. Both are fitted so that bearings with the
# same fault differ as much as CWRU's (docs/data.md).
_REVERBERATION_SECONDS = 0.0015
_REVERBERANT_ENERGY = 0.6
# Length of the impulse response in decay times, after which it is 70 dB down.
_REVERBERATION_LENGTH = 8
# Ranges of each bearing's speed and defect size, in multiples of the nominal values.
_SPEED_RANGE = (0.98, 1.02)
_SEVERITY_RANGE = (0.7, 1.4)
# Amplitude at the sensor of a ball's impact on the inner ring, relative to the outer ring.
_INNER_RING_TRANSMISSION = 0.7


def flywheel(
    *,
    n_bearings: int = 6,
    speed_profile: Sequence[float] | None = None,
    transfer_paths: bool = False,
    random_state: int = 0,
) -> Dataset:
    """Simulate a satellite flywheel near 6,000 rpm, with bearings in six states.

    The states are ``normal``, ``cage rubbing``, ``wear``, and ``surface damage`` on the inner ring,
    the outer ring or a ball.

    Parameters
    ----------
    n_bearings : int
        The number of bearings per state. Each gives one recording.
    speed_profile : sequence of float, optional
        As for `planetary`.
    transfer_paths : bool
        Give each bearing's mounting its own transfer path to the accelerometer. Their spectra then
        differ as much as real bearings' do; the bearings are otherwise unchanged.
    random_state : int
        The same seed gives the same samples.

    Returns
    -------
    Dataset
        Recordings of 47,690 samples at 10 kHz: vibration in m/s², the cage's trajectory in µm, and
        friction torque in mN·m.

    Examples
    --------
    >>> flywheel(n_bearings=1)
    <Dataset flywheel: 6 recordings, 6 classes, 29 s at 10000 Hz, simulated>
    """
    damage_labels = [f"surface damage/{part}" for part in ("inner", "outer", "ball")]
    return _simulate_rig(
        "flywheel",
        partial(_simulate_flywheel_channels, transfer_path=transfer_paths),
        ["normal", "cage rubbing", "wear", *damage_labels],
        n_bearings,
        speed_profile,
        random_state,
        fs=10_000,
        sample_count=47_690,
        nominal_rpm=6000,
        bearing=B7004C,
        channels=["vibration", "cage trajectory", "friction torque"],
        units=["m/s²", "µm", "mN·m"],
    )


def flywheel_varied() -> Dataset:
    """Simulate the set ``"flywheel-varied"``, whose bearings differ as much as real ones.

    It is `flywheel` with ``transfer_paths=True`` and the accelerometer alone. The other two signals
    are nearly equal for all bearings, and no real recordings show how much they should differ.

    Returns
    -------
    Dataset
        Six bearings in each of the six states.

    Examples
    --------
    >>> flywheel_varied()
    <Dataset flywheel-varied: 36 recordings, 6 classes, 172 s at 10000 Hz, simulated>
    """
    recordings = [rec.pick("vibration") for rec in flywheel(transfer_paths=True)]
    return Dataset(recordings, name="flywheel-varied")


def planetary(
    *, n_bearings: int = 6, speed_profile: Sequence[float] | None = None, random_state: int = 0
) -> Dataset:
    """Simulate a planetary gearbox near 2,100 rpm, whose gears mask a planet bearing's faults.

    The states are ``normal``, ``inner``, ``outer`` and ``ball``.

    Parameters
    ----------
    n_bearings : int
        The number of bearings per state. Each gives one recording.
    speed_profile : sequence of float, optional
        Multiples of the nominal speed at evenly spaced times, interpolated linearly: ``(0.5, 1)``
        is a run-up from half speed. All rotating parts follow it; resonances and amplitudes are
        unchanged. Each recording stores the actual trace as ``speed``.
    random_state : int
        The same seed gives the same samples.

    Returns
    -------
    Dataset
        Recordings of 10 s at 15,360 Hz, in m/s², from one accelerometer on the ring gear.

    Examples
    --------
    >>> planetary(n_bearings=1)
    <Dataset planetary: 4 recordings, 4 classes, 40 s at 15360 Hz, simulated>
    """
    return _simulate_rig(
        "planetary",
        _simulate_planetary_channels,
        ["normal", "inner", "outer", "ball"],
        n_bearings,
        speed_profile,
        random_state,
        fs=15_360,
        sample_count=153_600,
        nominal_rpm=2100,
        bearing=PLANET_BEARING,
        channels=["vibration"],
        units=["m/s²"],
    )


def run_to_failure(
    *, part: str = "outer", onset: int | None = 40, count: int = 60, random_state: int = 0
) -> Dataset:
    """Simulate a pump near 1,480 rpm, in which a defect appears and grows tenfold.

    Parameters
    ----------
    part : {"inner", "outer", "ball"}
        The location of the defect.
    onset : int or None
        The index of the first snapshot with the defect. With None the pump stays healthy.
    count : int
        The number of snapshots, which are six hours apart.
    random_state : int
        The same seed gives the same samples.

    Returns
    -------
    Dataset
        Unlabeled snapshots of one second at 12.8 kHz, in m/s², each with its ``time``.

    Examples
    --------
    >>> run_to_failure(onset=2, count=4)
    <Dataset run-to-failure: 4 recordings, 0 classes, 4 s at 12800 Hz, simulated>
    """
    validate_choice("part", part, ("inner", "outer", "ball"))
    seed = validate_integer("random_state", random_state, 0)
    fs = 12_800
    resonance_hz = np.random.default_rng(seed).uniform(3000, 4500)
    recordings = []
    for index in range(validate_integer("count", count)):
        rng = np.random.default_rng([seed, index])
        generator = SignalGenerator(fs, sample_count=fs, rng=rng)
        rpm = round(1480 * rng.uniform(0.995, 1.005))
        resonance = generator.make_resonance_filter(resonance_hz, 0.05)
        # Unbalance, misalignment and five vanes; flow and roughness, which vary with the load.
        x = generator.generate_harmonics(rpm / 60, [0.3, 0.1, 0.05, 0.02, 0.2])
        load = rng.lognormal(0, 0.05)
        flow = generator.generate_noise()
        roughness = normalize_rms(resonance(generator.generate_noise()))
        x = x + load * (0.4 * flow + 0.3 * roughness)
        if onset is not None and index >= onset:
            # A spall starts at the size of one contact area and grows exponentially.
            growth = 10 ** ((index - onset) / max(count - onset, 1))
            x += 2 * growth * resonance(_generate_pump_impacts(generator, part, rpm))
        recordings.append(
            Recording(
                generator.decimate_channels(x),
                fs,
                rpm=rpm,
                bearing=PUMP_BEARING,
                units=["m/s²"],
                name=f"snapshot {index}",
                machine="pump",
                time=str(datetime(2024, 3, 1) + timedelta(hours=6 * index)),
                simulated=True,
            )
        )
    return Dataset(recordings, name="run-to-failure")


def _simulate_rig(
    name: str,
    simulate_channels: Callable[[SignalGenerator, str, float, float], Sequence[np.ndarray]],
    labels: list[str],
    n_bearings: int,
    speed_profile: Sequence[float] | None,
    random_state: int,
    *,
    fs: float,
    sample_count: int,
    nominal_rpm: float,
    **metadata: Any,
) -> Dataset:
    """Simulate each bearing with ``simulate_channels(generator, state, rpm, severity)``."""
    seed = validate_integer("random_state", random_state, 0)
    recordings = []
    for label_index, label in enumerate(labels):
        state = label.rpartition("/")[2]
        for bearing_number in range(1, validate_integer("n_bearings", n_bearings) + 1):
            # Label logs identify recordings by their samples, so the order of random draws must not
            # change.
            rng = np.random.default_rng([seed, label_index, bearing_number])
            generator = SignalGenerator(fs, sample_count, rng, speed_profile)
            rpm = round(nominal_rpm * rng.uniform(*_SPEED_RANGE))
            severity = rng.uniform(*_SEVERITY_RANGE)
            channels = simulate_channels(generator, state, rpm, severity)
            recordings.append(
                Recording(
                    generator.decimate_channels(*channels),
                    fs,
                    rpm=generator.get_speed(rpm),
                    label=label,
                    name=f"{state} {bearing_number}",
                    bearing_id=f"{state} {bearing_number}",
                    simulated=True,
                    **metadata,
                )
            )
    return Dataset(recordings, name=name)


def _apply_transfer_path(generator: SignalGenerator, vibration: np.ndarray) -> np.ndarray:
    """Filter ``vibration`` by a random transfer path: a direct wave plus reverberation.

    The sum of many damped modes is modelled as decaying noise. The filter has unit energy.
    """
    delays = generator.time[generator.time < _REVERBERATION_LENGTH * _REVERBERATION_SECONDS]
    decay = np.exp(-delays[1:] / _REVERBERATION_SECONDS)
    reverberation = generator.rng.standard_normal(len(decay)) * decay / np.linalg.norm(decay)
    response = np.r_[1, np.sqrt(_REVERBERANT_ENERGY) * reverberation]
    filtered = signal.oaconvolve(vibration, response / np.linalg.norm(response))
    return filtered[: len(vibration)]


def _generate_pump_impacts(generator: SignalGenerator, part: str, rpm: float) -> np.ndarray:
    """Generate impacts, modulated by the load zone at shaft speed (inner) or cage speed (ball)."""
    fault_hz = PUMP_BEARING.fault_hz(rpm)
    if part == "outer":
        return generator.generate_impacts(fault_hz[part])
    modulation_hz = rpm / 60 if part == "inner" else fault_hz["cage"]
    load = compute_load_zone(generator.generate_angle(modulation_hz), 1.0)
    return generator.generate_impacts(fault_hz[part], load)


def _generate_ball_impacts(generator: SignalGenerator, hz: float, load: np.ndarray) -> np.ndarray:
    """Generate impacts that alternate between the rings, attenuated on the inner ring."""
    impacts = generator.generate_impacts(hz)
    impacts[np.flatnonzero(impacts)[::2]] *= _INNER_RING_TRANSMISSION
    return impacts * load


def _simulate_flywheel_channels(
    generator: SignalGenerator, state: str, rpm: float, severity: float, *, transfer_path: bool
) -> list[np.ndarray]:
    rng = generator.rng
    shaft_hz, fault_hz = rpm / 60, B7004C.fault_hz(rpm)
    resonance = generator.make_resonance_filter(rng.uniform(2800, 3600), rng.uniform(0.04, 0.07))
    cage_angle = generator.generate_angle(fault_hz["cage"])
    wear = severity if state == "wear" else 0.0

    # Unbalance and misalignment; raceway roughness filtered by the housing mode; sensor noise.
    vibration = generator.generate_harmonics(shaft_hz, [0.5, 0.2, 0.1])
    roughness = normalize_rms(resonance(generator.generate_noise()))
    vibration = vibration + 0.25 * (1 + 1.5 * wear) * roughness
    vibration += 0.3 * generator.generate_noise()
    # A stable cage orbits once per cage revolution; worn pockets add random motion.
    orbit = rng.uniform(80, 120) * np.cos(cage_angle)
    trajectory = orbit + generator.generate_harmonics(shaft_hz, [8])
    random_motion = 6 * (1 + 2 * wear) * generator.generate_noise(150)
    trajectory += random_motion + 3 * generator.generate_noise()
    # Viscous and rolling drag with ripple at shaft speed; asperity contact adds offset and noise.
    drag = rng.uniform(3.6, 4.4) * (1 + 0.5 * wear)
    torque = drag + generator.generate_harmonics(shaft_hz, [0.12, 0.04])
    friction_noise = 0.06 * (1 + 2 * wear) * generator.generate_noise(400)
    torque += friction_noise + 0.04 * generator.generate_noise()

    if state == "cage rubbing":
        # The unbalanced cage rubs the guide land once per revolution, and friction excites a whirl.
        contact = severity * compute_load_zone(cage_angle, 0.2)
        vibration += 0.9 * contact * normalize_rms(resonance(generator.generate_noise()))
        whirl_angle = generator.generate_angle(fault_hz["cage"] * rng.uniform(3.5, 5.5))
        trajectory += 25 * severity * np.cos(whirl_angle)
        torque += 0.8 * contact
    elif state in ("inner", "outer", "ball"):
        # Axial preload keeps every ball loaded; the rotor's weight makes the load uneven.
        if state == "ball":
            load = compute_load_zone(cage_angle, 1.5)
            impacts = _generate_ball_impacts(generator, fault_hz[state], load)
        elif state == "inner":
            load = compute_load_zone(generator.generate_angle(shaft_hz), 1.5)
            impacts = generator.generate_impacts(fault_hz[state], load)
        else:
            impacts = generator.generate_impacts(fault_hz[state])
        vibration += 2.0 * severity * resonance(impacts)
        torsional_resonance = generator.make_resonance_filter(rng.uniform(900, 1100), 0.3)
        torque += 0.15 * severity * torsional_resonance(impacts)
    if transfer_path:
        vibration = _apply_transfer_path(generator, vibration)
    return [vibration, trajectory, torque]


def _simulate_planetary_channels(
    generator: SignalGenerator, state: str, rpm: float, severity: float
) -> list[np.ndarray]:
    rng = generator.rng
    shaft_hz, fault_hz = rpm / 60, PLANET_BEARING.fault_hz(rpm)
    resonance = generator.make_resonance_filter(rng.uniform(4200, 5600), rng.uniform(0.02, 0.04))
    carrier_angle = generator.generate_angle(CARRIER_ORDER * shaft_hz)
    mesh_angle = generator.generate_angle(MESH_ORDER * shaft_hz)
    phases = rng.uniform(0, 2 * np.pi, 5).tolist()

    def compute_path_gain(offset: float) -> np.ndarray:
        """Return the gain from a planet to the sensor, which peaks as the planet passes it."""
        return 0.6 + 0.4 * np.cos(carrier_angle + offset)

    gears = np.zeros(len(generator.time))
    for planet in range(N_PLANETS):
        offset = 2 * np.pi * planet / N_PLANETS
        tones = sum(
            np.cos(harmonic * (mesh_angle + RING_TEETH * offset) + phase) / harmonic
            for harmonic, phase in enumerate(phases, start=1)
        )
        gears += rng.uniform(0.9, 1.1) * compute_path_gain(offset) * tones
    # The sun gear's run-out modulates the mesh force once per revolution.
    vibration = gears * (1 + 0.15 * np.cos(generator.generate_angle(shaft_hz)))
    shaft_tones = generator.generate_harmonics(shaft_hz, [0.4, 0.2])
    vibration += shaft_tones + 0.5 * generator.generate_noise()
    vibration += 0.15 * normalize_rms(resonance(generator.generate_noise()))

    if state != "normal":
        # The load and the inner ring are fixed to the carrier, so only the outer ring and the balls
        # pass through the load zone.
        if state == "ball":
            load = compute_load_zone(generator.generate_angle(fault_hz["cage"]), 1.0)
            impacts = _generate_ball_impacts(generator, fault_hz[state], load)
        else:
            spin_angle = generator.generate_angle(PLANET_SPIN_ORDER * shaft_hz)
            impacts = generator.generate_impacts(
                fault_hz[state], compute_load_zone(spin_angle, 1.0) if state == "outer" else 1.0
            )
        vibration += 3.0 * severity * resonance(impacts * compute_path_gain(0))
    return [vibration]
