from itertools import combinations

import numpy as np
import pytest
from scipy import signal, stats

import faultlib as fl


def compute_envelope_spectrum(recording, band):
    """Use only scipy, so that these tests are independent of faultlib's spectra."""
    sos = signal.butter(4, band, "bandpass", fs=recording.fs, output="sos")
    envelope = np.abs(signal.hilbert(signal.sosfiltfilt(sos, recording.data[0]))) ** 2
    return signal.welch(envelope, recording.fs, nperseg=int(recording.fs))


def compute_prominence(hz, power, target_hz):
    is_near = np.abs(hz - target_hz) <= max(0.004 * target_hz, 1)
    return power[is_near].max() / np.median(power[np.abs(hz - target_hz) < 30])


@pytest.mark.parametrize(("rig", "band"), [("flywheel", (2200, 4400)), ("planetary", (3900, 6000))])
def test_faults_have_envelope_lines_at_kinematic_frequencies(rig, band, request):
    for recording in request.getfixturevalue(rig):
        hz, power = compute_envelope_spectrum(recording, band)
        prominences = {
            part: compute_prominence(hz, power, target_hz)
            for part, target_hz in recording.bearing.fault_hz(recording.rpm).items()
        }
        part = recording.label.split("/")[-1].removesuffix(" rubbing")
        if part in prominences:
            assert prominences[part] > 8, recording
        other_parts = {"inner", "outer", "ball"} - {part}
        assert all(
            prominences[other] < max(6, prominences.get(part, 0) / 2) for other in other_parts
        ), recording


def test_load_zone_modulates_only_inner_race(flywheel):
    for part, modulated in (("inner", True), ("outer", False)):
        recording = next(recording for recording in flywheel if recording.label.endswith(part))
        sideband = recording.bearing.fault_hz(recording.rpm)[part] - recording.rpm / 60
        assert (
            compute_prominence(*compute_envelope_spectrum(recording, (2200, 4400)), sideband) > 8
        ) == modulated


def test_strongest_mesh_sideband_is_multiple_of_planet_count(planetary):
    recording = planetary[0]
    hz, power = signal.periodogram(recording.data[0], recording.fs)
    carrier_order = hz[power.argmax()] / (fl.rigs.CARRIER_ORDER * recording.rpm / 60)
    assert carrier_order == pytest.approx(99, abs=0.05)


def test_planet_faults_have_low_kurtosis(planetary):
    assert all(stats.kurtosis(recording.data[0]) < 0.5 for recording in planetary)


def test_wear_increases_torque(flywheel):
    torque = {
        label: [recording.data[2].mean() for recording in flywheel if recording.label == label]
        for label in flywheel.classes
    }
    assert min(torque["wear"]) > max(torque["normal"])


def test_bearings_are_distinct_and_reproducible(flywheel):
    assert len({recording.bearing_id for recording in flywheel}) == len(flywheel) == 18
    assert len({recording.rpm for recording in flywheel}) > 12
    assert all(recording.simulated for recording in flywheel)
    assert fl.rigs.flywheel(n_bearings=1)[0].digest == flywheel[0].digest


def compute_spectral_distance_db(data):
    """Return the median RMS distance between normalized spectra of bearings with equal labels."""
    spectra = []
    for recording in data:
        decibels = 10 * np.log10(
            signal.welch(recording.data, recording.fs, nperseg=256)[1][:, 1:115]
        )
        spectra.append((recording, decibels))
    distances = [
        np.std(first - second, axis=1)
        for (first_recording, first), (second_recording, second) in combinations(spectra, 2)
        if (first_recording.label, first_recording.fs)
        == (second_recording.label, second_recording.fs)
        and first_recording.bearing_id != second_recording.bearing_id
    ]
    return np.median(distances)


def test_varied_flywheel_matches_spectral_distance_of_cwru(cwru):
    expected = compute_spectral_distance_db(cwru)
    assert compute_spectral_distance_db(fl.rigs.flywheel_varied()) == pytest.approx(
        expected, abs=0.5
    )


def test_transfer_path_changes_spectrum_and_preserves_fault_line(flywheel):
    varied = fl.rigs.flywheel(n_bearings=3, transfer_paths=True)
    before, after = ([recording.pick(0) for recording in data] for data in (flywheel, varied))
    assert compute_spectral_distance_db(after) > 2 * compute_spectral_distance_db(before)
    for original, recording in zip(flywheel, varied, strict=True):
        assert np.array_equal(original.data[1:], recording.data[1:])
        if hz := recording.bearing.fault_hz(recording.rpm).get(recording.label.split("/")[-1]):
            assert compute_prominence(*compute_envelope_spectrum(recording, (2200, 4400)), hz) > 8


def test_run_up_scales_impact_rate_and_not_resonance():
    recording = fl.simulate.impacts(fault_hz=90, rpm=1800, speed_profile=(0.5, 1), seconds=4)
    assert recording.rpm == pytest.approx(1350)
    assert recording.speed.interpolate_rpm([1, 3]) == pytest.approx([1125, 1575])
    envelope = np.abs(signal.hilbert(recording.data[0]))
    impact_times = (
        signal.find_peaks(envelope, height=envelope.max() / 4, distance=60)[0] / recording.fs
    )
    assert np.diff(recording.speed.interpolate_revolutions(impact_times)) == pytest.approx(
        1 / 3, rel=0.06
    )
    for half in np.split(recording.data[0], 2):
        hz, power = signal.welch(half, recording.fs, nperseg=128)
        assert hz[power.argmax()] == pytest.approx(3000, abs=100)


def test_gear_tones_follow_speed_profile():
    recording = fl.rigs.planetary(n_bearings=1, speed_profile=(0.6, 1, 0.6))[0]
    assert recording.speed.rpm_range == pytest.approx((1260, 2100), rel=0.04)
    revolutions = np.arange(0, recording.speed.revolutions[-1], 1 / 512)
    resampled = np.interp(
        recording.speed.interpolate_seconds(revolutions) * recording.fs,
        np.arange(153_600),
        recording.data[0],
    )
    orders, power = signal.periodogram(resampled, 512)
    assert orders[power.argmax()] / fl.rigs.CARRIER_ORDER == pytest.approx(99, abs=0.05)


def test_speed_profile_may_start_at_zero():
    for recording in fl.rigs.flywheel(n_bearings=1, speed_profile=(0, 0, 1)):
        assert recording.speed.interpolate_revolutions(recording.duration / 2) == pytest.approx(
            0, abs=1e-3
        )
        assert recording.rpm == pytest.approx(1500, rel=0.02)


@pytest.mark.parametrize("profile", [(), (0, 0), (-1, 1), (900, 1800), (1, np.nan), "up", 0.5])
def test_rig_rejects_invalid_speed_profile(profile):
    with pytest.raises(fl.InputError, match=r"^speed_profile "):
        fl.rigs.flywheel(speed_profile=profile)


def test_speed_profile_requires_rpm():
    with pytest.raises(fl.InputError, match="rpm="):
        fl.simulate.impacts(speed_profile=(0.5, 1))
