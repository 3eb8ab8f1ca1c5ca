"""The models at a varying shaft speed."""

import numpy as np
import pytest
from torch import nn

import faultlib as fl

BEARING = fl.Bearing.from_orders(bpfi=5.4152, bpfo=3.5848, bsf=2.35675, ftf=0.39828)
CARRIER_HZ = np.geomspace(2000, 4000, 8)


def simulate_recording(part, speed_profile, *, seed=0, has_trace=True):
    """Return a fault at 1800 rpm times ``speed_profile``, with its speed trace or only the mean."""
    recording = fl.simulate.impacts(
        fault_hz=BEARING.fault_hz(1800)[part],
        snr_db=0,
        seconds=4,
        rpm=1800,
        bearing=BEARING,
        speed_profile=speed_profile,
        random_state=seed,
    )
    recording.rpm = recording.speed if has_trace else recording.rpm
    recording.label = part
    return recording


def simulate_windows(speed_profile, *, seconds=1, **options):
    parts = ("inner", "outer", "ball")
    recordings = [simulate_recording(part, speed_profile, **options) for part in parts]
    return fl.Dataset(recordings).windows(seconds=seconds)


def build_order_wsccnn():
    return fl.WSCCNN(orders=True, steps=4, carrier_hz=CARRIER_HZ, patch_size=8, patch_overlap=0)


@pytest.mark.parametrize("has_trace", [True, False])
def test_order_tracking_transfers_between_constant_speed_and_run_up(has_trace):
    constant = simulate_windows((1,))
    run_up = simulate_windows((0.5, 1), seed=1, has_trace=has_trace)
    for train, test in ((constant, run_up), (run_up, constant)):
        assert fl.CyclicClassifier().fit(train, train.labels).score(test, test.labels) == 1
    tracked, untracked = (
        fl.CyclicClassifier(order_tracking=tracking).fit(constant, constant.labels)
        for tracking in (True, False)
    )
    assert not np.allclose(tracked.transform(run_up), untracked.transform(run_up), atol=0.1)


@pytest.mark.parametrize("build_model", [fl.CyclicClassifier, build_order_wsccnn])
def test_model_fits_saves_and_loads_a_run_up_from_rest(build_model, tmp_path):
    windows = simulate_windows((0, 0, 1), seconds=0.1)
    model = build_model().fit(windows, windows.labels)
    expected = model.predict_proba(windows)
    assert np.isfinite(expected).all()
    model.save(tmp_path / "model")
    np.testing.assert_allclose(fl.load_model(tmp_path / "model").predict_proba(windows), expected)


def test_order_images_align_across_speeds_and_are_independent_of_the_batch():
    recordings = [simulate_recording("outer", profile) for profile in [(1,), (0.45,), (0.5, 1)]]
    recordings[1].rpm = 810  # a scalar speed, without a trace
    windows = fl.Dataset(recordings).windows(seconds=1)
    model = fl.TorchClassifier(
        lambda _, n_classes: nn.Sequential(nn.Flatten(), nn.LazyLinear(n_classes)),
        input="orders",
        embedding="0",
        carrier_hz=CARRIER_HZ,
    ).fit(windows[:4], windows.labels[:4])
    assert model.max_order_ == pytest.approx(4 * BEARING.bpfi)

    def compute_images(windows):
        """Return the log images, less each carrier's mean, from the flattened network input."""
        return model.image_spread_ * model.transform(windows).reshape(-1, len(CARRIER_HZ), 200)

    images = compute_images(windows)
    peak_columns = images.mean(axis=1)[:, :50].argmax(axis=1)
    assert peak_columns == pytest.approx(200 * BEARING.bpfo / model.max_order_, abs=1.5)
    for index in (0, 5, 9):
        np.testing.assert_allclose(compute_images(windows[index])[0], images[index], atol=1e-5)


def test_order_images_reject_a_missing_speed_or_orders_above_nyquist():
    windows = simulate_windows((1,))
    model = build_order_wsccnn().fit(windows, windows.labels)
    with pytest.raises(fl.InputError, match="rpm="):
        model.predict(windows.data)
    windows.recordings[0].rpm = 18_000
    with pytest.raises(fl.InputError, match=r"18000 rpm.*max_cyclic_hz"):
        model.predict(windows)
