"""How long the kernel takes to answer a control, and how much it sends to the browser."""

import json
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from ipywidgets.widgets.widget import Widget
from timing import measure_resources, print_heading

import faultlib as fl
from faultlib.views.widgets.components import ClickEvent

sent_bytes = [0]


def count_bytes(self: Widget, message: Any, buffers: Any = None) -> None:
    """Replace `Widget._send`, since there is no browser: serialize, and count the bytes."""
    sent_bytes[0] += len(json.dumps(message)) + sum(memoryview(b).nbytes for b in buffers or ())


def time_control(name: str, change: Callable[[Any], object], values: Iterable[Any]) -> None:
    times, sizes = [], []
    with measure_resources() as run:
        for value in values:
            sent_bytes[0], start = 0, time.perf_counter()
            change(value)
            times.append(1e3 * (time.perf_counter() - start))
            sizes.append(sent_bytes[0] / 1e6)
    print(
        f"  {name:<22}median {statistics.median(times):>4.0f} ms, worst {max(times):>4.0f} ms, "
        f"sends {max(sizes):.2f} MB, takes {run['mb']:.0f} MB"
    )


def time_spectrum_explorer(seconds: float, fs: float) -> None:
    x = np.random.default_rng(0).standard_normal((2, int(seconds * fs)), dtype=np.float32)
    data = fl.Dataset(fl.Recording(row, fs, rpm=1797, bearing=fl.rigs.B7004C) for row in x)
    explorer = fl.explore(data)
    explorer.controls["seconds"].value = explorer.controls["seconds"].max
    print(
        f"Spectrum explorer, {seconds:g} s at {fs:g} Hz, showing {explorer.values['seconds']:.3g} s"
    )
    changes = {
        "cycles": range(7, 15),
        "wavelet": [*explorer.controls["wavelet"].options[1:], "morlet"],
        "cyclic": np.linspace(300, 900, 8),
        "noise": [0, -4, -10, "none"] * 2,
        "prewhiten": [True, False] * 4,
        "band_hz": np.linspace(1000, 4000, 8),
        "decibels": [True, False] * 4,
        "recording": [0, 1] * 4,
        "second": [0, -1, 0],
    }
    for name, values in changes.items():
        time_control(
            name, lambda v, name=name: setattr(explorer.controls[name], "value", v), values
        )
    cycles = explorer.controls["cycles"]
    time_control("cycles, side by side", lambda v: setattr(cycles, "value", v), range(5, 13))


def time_embedding_explorer(count: int) -> None:
    windows = fl.load("flywheel").windows(256, hop=64)
    windows = windows[np.linspace(0, len(windows) - 1, count).astype(int)]
    model = fl.SpectrumClassifier().fit(windows[::10], windows.labels[::10])
    start = time.perf_counter()
    explorer = fl.explore_embedding({"spectrum": model}, windows)
    print(f"t-SNE explorer, {count:,} windows, first drawn in {time.perf_counter() - start:.0f} s")
    colour, embedding_map = explorer.controls["colour"], explorer.map
    time_control("colour", lambda v: setattr(colour, "value", v), colour.options[1:])
    time_control(
        "click",
        lambda i: embedding_map.on_click(ClickEvent(0, i, 0, 0)),
        range(0, count, count // 8),
    )
    time_control(
        "lasso", lambda n: embedding_map.on_select({0: np.arange(n)}), range(1, count, count // 8)
    )


def time_stepper(model: Any, n_bearings: int) -> None:
    windows = fl.rigs.flywheel(n_bearings=n_bearings).windows(4099, hop=1021)
    start = time.perf_counter()
    review = fl.Review(model, windows, fl.hide_labels(windows, missing=1))
    controls = fl.stepper(review).review_controls
    opening = f"opened in {time.perf_counter() - start:.0f} s"
    print(f"Stepper, {type(model).__name__}, {len(windows):,} windows, {opening}")

    def press_button(name: str) -> None:
        time_control(name, controls.handle_event, [{"press": name, "name": "worn"}])

    press_button("Step")
    time_control("select a type", controls.handle_event, [{"type": review.new_types[0]}])
    press_button("Rename or merge")
    time_control("select a recording", controls.handle_event, [{"rows": [row]} for row in range(6)])
    for name in ("Accept", "Back", "Label selection", "Step", "Back", "Run to the end"):
        press_button(name)


if __name__ == "__main__":
    Widget._send = count_bytes
    print_heading("Widgets")
    time_spectrum_explorer(10, 12_000)
    time_spectrum_explorer(600, 51_200)
    time_stepper(fl.CyclicNet(), 1)
    time_stepper(fl.CyclicNet(), 10)
    time_stepper(fl.CyclicClassifier(), 10)
    time_embedding_explorer(2000)
    time_embedding_explorer(20_000)
