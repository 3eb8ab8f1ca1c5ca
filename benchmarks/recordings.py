"""Real recordings, and hard cases that are made of them, for the scores of `fl.diagnose`."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import signal

import faultlib as fl
from faultlib.datasets.load import PUBLIC_MANIFESTS, get_data_directory

IMS_BEARING = fl.Bearing.from_orders(bpfi=8.908, bpfo=7.092, bsf=4.197, ftf=0.4433)
FEMTO_BEARING, FEMTO_RPM = fl.Bearing(13, 3.5, 25.6), {"1": 1800, "2": 1650, "3": 1500}
# Speed profiles from -1 to 1, over the fraction of a recording's duration.
SPEED_PROFILES = {
    "ramp": lambda fraction: 2 * fraction - 1,
    "up and down": lambda fraction: 1 - 8 * (fraction - 0.5) ** 2,
    "hunting": lambda fraction: np.sin(6 * np.pi * fraction),
    "load step": lambda fraction: np.tanh(40 * (fraction - 0.4)),
    "wandering": lambda fraction: (
        (np.sin(8.2 * fraction + 1) + 0.5 * np.sin(23.2 * fraction)) / 1.5
    ),
}
# Looseness, chipped wheels, and shafts behind gears.
FOREIGN_ORDERS = (1 / 2, 1 / 3, 23 / 71, 23 / 47, 0.6, 1, 1.37, 1.55, 2, 2.9, 4.3, 6.6, 8.3)


@cache
def load_public(name):
    return list(fl.load(f"builtin:{name}"))


def get_part(rec):
    return rec.label.rpartition("/")[2]


def get_faulty(name):
    return [rec for rec in load_public(name) if rec.label != "normal"]


def get_healthy():
    return [rec for rec in load_public("cwru") + load_public("hit-sm") if rec.label == "normal"]


def get_faults_at_end(end):
    """CWRU's faults at one end, in that end's sensor."""
    channel = {"drive end": "DE", "fan end": "FE"}[end]
    return [rec.pick(channel) for rec in get_faulty("cwru") if rec.label.startswith(end)]


def get_diagnosable_faults():
    """The CWRU faults that Smith and Randall grade as diagnosable."""
    grades = pd.read_csv(PUBLIC_MANIFESTS["cwru"], index_col="file")["grade"].fillna("")
    return [rec for rec in get_faults_at_end("drive end") if grades[rec.name].startswith("Y")]


def copy_recording(rec, x=None, **overrides):
    metadata = {"fs": rec.fs, "rpm": rec.rpm, "bearing": rec.bearing, "label": rec.label}
    return fl.Recording(rec.data if x is None else x, **metadata | overrides)


def resample_to_speed(rec, speeds):
    """Return the samples replayed at these relative ``speeds``, and the true rpm at each.

    This moves the resonances too, which a real change of speed does not.
    """
    count = rec.data.shape[1]
    speeds = speeds(np.arange(count) / count)
    speeds /= speeds.mean()
    fine = signal.resample_poly(rec.data, 8, 1, axis=1)
    offsets = 8 * (np.cumsum(speeds) - speeds[0])
    return np.array(
        [np.interp(offsets, np.arange(len(row)), row) for row in fine]
    ), rec.rpm * speeds


def create_speed_profile(profile, depth=0.25):
    return lambda fraction: 1 + depth * SPEED_PROFILES[profile](fraction)


def create_pulse_channel(rpm, fs):
    """Return a signal with one pulse per revolution."""
    return 5.0 * (np.cumsum(rpm) / 60 / fs % 1 < 0.05)


def add_transients(rec, rng, times_peak=30):
    """Add two transients, at random times and resonance frequencies."""
    x, time = rec.data[0].copy(), np.arange(round(0.03 * rec.fs)) / rec.fs
    for start in rng.integers(len(x) - len(time), size=2):
        ringing = np.exp(-rng.uniform(200, 800) * time) * np.sin(
            2 * np.pi * rng.uniform(800, 4500) * time
        )
        x[start : start + len(time)] += times_peak * np.abs(rec.data).max() * ringing
    return copy_recording(rec, x)


def add_impacts(rec, order, rng):
    """Add shaft-synchronous impacts at ``order``, with the recording's own RMS."""
    revolutions = np.arange(rec.data.shape[1]) / rec.fs * rec.rpm / 60
    impulses = np.diff(np.floor(order * revolutions), prepend=0) * rng.lognormal(
        0, 0.1, len(revolutions)
    )
    ringing = signal.lfilter(*signal.iirpeak(rng.uniform(2500, 5000), 10, fs=rec.fs), impulses)
    return copy_recording(
        rec, rec.data + ringing / ringing.std() * rec.data.std(axis=1, keepdims=True)
    )


def add_dropout(rec, start):
    """Set three quarters of the samples to zero, from the fraction ``start`` on."""
    fraction = np.arange(rec.data.shape[1]) / rec.data.shape[1]
    return copy_recording(rec, rec.data * ((fraction < start) | (fraction >= start + 0.75)))


def simulate_inverter(index, bearing, fs=12_000, profile=None):
    """Noise, and three to eight tones that beat within 2% of a fault frequency."""
    rng, count = np.random.default_rng([2, index]), 4 * fs
    speeds = create_speed_profile(profile)(np.arange(count) / count) if profile else np.ones(count)
    hz = bearing.fault_hz(1800)[rng.choice(["inner", "outer", "ball"])] * rng.uniform(0.98, 1.02)
    beat = 2 * np.pi * hz * np.cumsum(speeds) / fs
    switching = 2 * np.pi * rng.uniform(2000, 4000) * np.arange(count) / fs
    sides = rng.integers(3, 9)
    x = sum(rng.uniform(0.4, 1) * np.cos(switching + (k - sides // 2) * beat) for k in range(sides))
    x = x / x.std() * 10 ** (rng.uniform(-10, 30) / 20) + rng.standard_normal(count)
    return fl.Recording(x, fs, rpm=1800 * speeds, bearing=bearing, label="normal")


def mix_inner_and_outer():
    """Each clear inner-race fault of CWRU added to each clear outer-race one at the same load.

    HIT-SM's follow, paired by speed and size. Each has unit RMS.
    """
    loads = pd.read_csv(PUBLIC_MANIFESTS["cwru"], index_col="file")["load_hp"]
    for recordings, key in (
        (get_diagnosable_faults(), lambda rec: loads[rec.name]),
        (get_faulty("hit-sm"), lambda rec: rec.name[2:]),
    ):
        for inner in (rec for rec in recordings if get_part(rec) == "inner"):
            for outer in (rec for rec in recordings if get_part(rec) == "outer"):
                # File 197 shows no outer-race lines by itself.
                if key(inner) == key(outer) and outer.name != "197.mat":
                    count = min(inner.data.shape[1], outer.data.shape[1])
                    both = (rec.data[:, :count] / rec.data.std() for rec in (inner, outer))
                    yield copy_recording(inner, sum(both), label="inner+outer")


def simulate_healthy(index, bearings, fs=12_000, profile=None):
    """White, red or spiky noise, or a gear pair whose speed is stated up to 2% wrong."""
    rng = np.random.default_rng([1, index])
    shaft_hz, count = rng.uniform(10, 50), int(rng.choice([1, 2, 5]) * fs)
    x = rng.standard_t(3, count) if index % 6 == 0 else rng.standard_normal(count)
    if index % 6 == 2:
        x = signal.lfilter([1], [1, -0.9], x)
    if index % 2:
        x *= 10 ** rng.uniform(-2, 0)
        speeds = (
            create_speed_profile(profile)(np.arange(count) / count) if profile else np.ones(count)
        )
        angle = 2 * np.pi * shaft_hz * np.cumsum(speeds / speeds.mean()) / fs
        teeth = rng.integers(13, 60)
        for k in range(1, min(6, int(0.45 * fs / (teeth * shaft_hz * speeds.max())) + 1)):
            sizes, phases = rng.uniform(0, 0.3, 6), rng.uniform(0, 2 * np.pi, 6)
            load = 1 + sum(sizes[j] * np.cos(j * angle + phases[j]) for j in range(1, 6))
            x += load * np.cos(k * teeth * angle + sizes[0] * np.sin(angle) + phases[0]) / k
    rpm = 60 * shaft_hz * rng.uniform(0.98, 1.02)
    return fl.Recording(
        x, fs, rpm=rpm, bearing=bearings[rng.integers(len(bearings))], label="normal"
    )


@cache
def load_ims():
    """The snapshots of IMS test 2 that are in FAULTLIB_DATA/ims_test2, in order."""
    paths = sorted((get_data_directory() / "ims_test2").glob("2004.*"))
    return [fl.read(path, 20_000, rpm=2000, bearing=IMS_BEARING) for path in paths]


def load_final_femto():
    """The last snapshot of each run that is in FAULTLIB_DATA/femto."""
    for run in sorted((get_data_directory() / "femto").glob("Bearing*")):
        rpm = FEMTO_RPM[run.name.removeprefix("Bearing")[0]]
        last = pd.read_csv(max(run.glob("acc_*.csv")), header=None, sep="[,;]", engine="python")
        yield fl.Recording(last.to_numpy()[:, -2:].T, 25_600, rpm=rpm, bearing=FEMTO_BEARING)
