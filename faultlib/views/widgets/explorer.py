"""The spectrum explorer: its controls, its event handlers and the code that it generates."""

import html
import math
import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

import ipywidgets
import plotly.graph_objects as go

from faultlib.core.dataset import Dataset
from faultlib.core.labels import UNLABELED
from faultlib.core.recording import Recording
from faultlib.core.runtime import is_headless
from faultlib.core.validation import InputError, validate_type
from faultlib.views.plots.panels import find_nearest_band
from faultlib.views.widgets.comparison_state import (
    CURSOR_LABELS,
    FREE_CURSOR,
    NO_NOISE,
    NO_RECORDING,
    SAME_CHANNEL,
    AnalyzedSegment,
    ComparisonState,
    Cursor,
    ExplorerSettings,
    find_envelope_peak,
    find_matching_channel,
    format_findings,
    get_max_segment_seconds,
    round_frequency,
)
from faultlib.views.widgets.components import ClickEvent, LiveFigure, StatusLine, create_row
from faultlib.views.widgets.explorer_figure import CyclicZoom, build_explorer_figure

_WAVELETS = ("morlet", "cgau4", "cgau8", "cmor1.5-1.0", "fbsp2-1.0-1.5", "shan0.5-1.0")
_SNR_CHOICES_DB = (10, 0, -4, -10, -15, -20)
# The label of each checkbox other than a cursor's, by its field in `ExplorerSettings`.
_OPTION_LABELS = {
    "orders": "Orders",
    "decibels": "dB",
    "prewhiten": "Pre-whiten",
    "patches": "Patch grid",
}
# Each row's controls and their widths in pixels; None fits a checkbox to its label. A row fits
# beside JupyterLab's file browser on a screen 1366 pixels wide.
_CONTROL_ROWS: tuple[dict[str, int | None], ...] = (
    {"recording": 270, "channel": 160, "start": 245, "seconds": 205},
    {"second": 270, "second_channel": 160, "second_start": 245, "noise": 205},
    {"carriers": 398, "band_hz": 235, "cyclic": 255},
    {"wavelet": 190, "cycles": 110} | dict.fromkeys(_OPTION_LABELS),
    dict.fromkeys(CURSOR_LABELS) | {"harmonics": 130, "sidebands": 130, "cursor": 190},
)
# The controls that select the segment of each column.
_COLUMN_CONTROLS = (("recording", "channel", "start"), ("second", "second_channel", "second_start"))
# A slider's readout has a fixed width by default, too wide for a number and too narrow for a range.
_STYLE = """<style>
.faultlib-explorer .widget-readout { min-width: 36px; max-width: none; width: auto; flex: none; }
.faultlib-explorer .widget-checkbox input { margin-right: 3px; vertical-align: middle; }
</style>"""
# A click selects the highest peak within this fraction of the visible cyclic axis: about 5 pixels.
_CLICK_RADIUS = 0.008
_MAX_CODE_LINE_LENGTH = 100


def explore(data: Dataset | Recording) -> "Explorer | go.Figure":
    """Inspect the envelope spectra of recordings in an interactive widget.

    Parameters
    ----------
    data : Dataset or Recording
        Cursors at the fault frequencies require each recording's ``rpm`` and ``bearing``.

    Returns
    -------
    widget, or plotly Figure under ``faultlib run``
        Shows a segment's envelope spectrum, WSC, waveform and power spectrum, and the whole
        recording's speed and envelope spectrum against time.

    Examples
    --------
    >>> import faultlib as fl
    >>> explorer = fl.explore(fl.simulate.impacts(fault_hz=87))
    """
    data = Dataset(data) if isinstance(data, Recording) else data
    validate_type(data, Dataset, "a Dataset or a Recording")
    if not is_headless():
        return Explorer(data)
    state = ComparisonState(data)
    state.update(replace(state.settings, second=0 if len(data) > 1 else NO_RECORDING))
    return go.Figure(build_explorer_figure(state, CyclicZoom()))


class Explorer(ipywidgets.VBox):
    """Controls above a figure of one or two segments of ``data``.

    Attributes
    ----------
    controls : dict
        The widget of each field of `ExplorerSettings`.
    state : ComparisonState
        What the figure shows. After an error, its settings differ from those of the controls.
    live : LiveFigure
    message : StatusLine
    """

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.message = StatusLine()
        self.state = ComparisonState(data, on_progress=self.message.show_text)
        self.controls = _create_controls(data, self.state.settings)
        self._zoom = CyclicZoom()
        # True while the explorer itself sets controls, which must not trigger another update.
        self._is_updating = False
        # By column, the index of the recording whose channels the dropdown lists.
        self._listed_recordings = [self.state.settings.recording, NO_RECORDING]
        self.live = LiveFigure(on_click=self._handle_click)
        self.show_call = ipywidgets.Button(description="Show the call", layout={"width": "auto"})
        self.show_call.on_click(self._toggle_code)
        self.code = ipywidgets.HTML(
            layout={"display": "none", "max_height": "130px", "overflow": "auto"}
        )
        for control in self.controls.values():
            control.observe(self._handle_control_change, "value")
        self.message.run_action(self._update_view)
        rows = [create_row(*(self.controls[name] for name in names)) for names in _CONTROL_ROWS]
        rows[3].children += (self.show_call,)
        # Reserve one line, so that the figure does not move when a message appears.
        self.message.layout.min_height = "18px"
        style = ipywidgets.HTML(_STYLE, layout={"display": "none"})
        super().__init__([style, *rows, self.message, self.code, self.live])
        self.add_class("faultlib-explorer")

    @property
    def values(self) -> dict[str, Any]:
        """The value of each control, by name."""
        return {name: control.value for name, control in self.controls.items()}

    @property
    def call(self) -> str:
        """Code that draws each segment's WSC and envelope spectrum as they are displayed."""
        return _generate_code(self)

    def _handle_control_change(self, change: Any) -> None:
        if not self._is_updating:
            self.message.run_action(self._update_view)

    def _update_view(self) -> str:
        """Apply the controls to the state, redraw, and return the text for the status line."""
        state = self.state
        previous_settings, previous_segments = state.settings, state.segments
        self._is_updating = True
        try:
            self._constrain_controls()
            state.update(ExplorerSettings(**self.values))
            cursor = self.controls["cursor"]
            cursor.value = state.settings.cursor
            in_orders = state.segments[0].parameters.orders
            cursor.description = "Cursor (order)" if in_orders else "Cursor (Hz)"
        except InputError as error:
            hint = " The figure shows the last valid settings." if state.segments else ""
            raise InputError(f"{error}{hint}") from error
        finally:
            self._is_updating = False
        if previous_segments:
            self._update_zoom(previous_segments[0], previous_settings)
        if any(map(state.is_overview_slow, state.segments)):
            self.live.show(build_explorer_figure(state, self._zoom, skip_slow_overviews=True))
            self.message.show_text("Computing the overview of the whole recording ...")
        self.live.show(build_explorer_figure(state, self._zoom))
        self._update_code()
        return format_findings(state.findings)

    def _constrain_controls(self) -> None:
        """Restrict the channels and start times to those of the selected recordings."""
        controls = self.controls
        controls["cycles"].disabled = controls["wavelet"].value != "morlet"
        for column_index, names in enumerate(_COLUMN_CONTROLS):
            recording, channel, start = (controls[name] for name in names)
            channel.disabled = start.disabled = recording.value == NO_RECORDING
            if recording.value != NO_RECORDING:
                self._update_channel_options(channel, recording.value, column_index)
                _constrain_start(start, self.data[recording.value], controls["seconds"].value)

    def _update_channel_options(
        self, dropdown: Any, recording_index: int, column_index: int
    ) -> None:
        """List a recording's channels, and keep the selected sensor if the recording has it."""
        previous_index = self._listed_recordings[column_index]
        if recording_index == previous_index:
            return
        recording = self.data[recording_index]
        selected = dropdown.value
        if selected != SAME_CHANNEL:
            selected = find_matching_channel(self.data[previous_index], selected, recording)
        options = _create_channel_options(recording)
        if column_index > 0:
            options.insert(0, ("same", SAME_CHANNEL))
        dropdown.options = options
        dropdown.value = options[0][1] if selected is None else selected
        self._listed_recordings[column_index] = recording_index

    def _update_zoom(self, previous: AnalyzedSegment, previous_settings: ExplorerSettings) -> None:
        """Convert the cyclic zoom if the unit has changed, or reset it if it no longer applies."""
        current = self.state.segments[0]
        zoom = self.live.zoom.get("xaxis")
        is_axis_changed = self.state.settings.cyclic != previous_settings.cyclic
        if current.parameters.orders != previous.parameters.orders:
            scale = previous.hz_per_unit / current.hz_per_unit
            converted = (zoom[0] * scale, zoom[1] * scale) if zoom else None
            self._zoom = CyclicZoom(self._zoom.revision + 1, converted)
        elif is_axis_changed or (zoom and zoom[0] >= current.cyclic_axis[-1]):
            self._zoom = CyclicZoom(self._zoom.revision + 1)

    def _handle_click(self, click: ClickEvent) -> None:
        if click.meta >= len(self.state.segments):  # the browser still showed a removed column
            return
        segment = self.state.segments[click.meta]
        if click.name == "wsc":
            self.controls["band_hz"].value = click.y
        elif click.name == "power":
            self.controls["band_hz"].value = click.x
        elif click.name in ("overview", "speed"):
            start = self.controls["start" if click.meta == 0 else "second_start"]
            start.value = round((click.x - segment.signal.duration / 2) / start.step) * start.step
        elif click.name == "envelope":
            low, high = self.live.zoom.get("xaxis") or (0, segment.cyclic_axis[-1])
            radius = _CLICK_RADIUS * (high - low)
            peak = find_envelope_peak(segment, self.state.settings.band_hz, click.x, radius)
            self.controls["cursor"].value = round_frequency(peak)

    def _toggle_code(self, button: Any) -> None:
        is_shown = self.code.layout.display != "none"
        self.code.layout.display = "none" if is_shown else None
        self.show_call.description = "Show the call" if is_shown else "Hide the call"
        self._update_code()

    def _update_code(self) -> None:
        if self.code.layout.display != "none":
            # With user-select:all, one click selects all of the code for copying.
            style = "margin:0;line-height:1.3;font-size:12px;white-space:pre-wrap;user-select:all"
            self.code.value = f'<pre style="{style}">{html.escape(self.call)}</pre>'


# Controls


def _create_controls(data: Dataset, settings: ExplorerSettings) -> dict[str, Any]:
    """Create a control for each field of ``settings``, with that field's value."""
    recording_options = _create_index_options(
        f"{data.name_of(index)} · {recording.label or UNLABELED}"
        for index, recording in enumerate(data)
    )
    noise_options = [("none", NO_NOISE), *((f"SNR {db} dB", db) for db in _SNR_CHOICES_DB)]
    sample_rates = [recording.fs for recording in data]
    nyquist_hz = max(sample_rates) / 2
    max_seconds = max(map(get_max_segment_seconds, data))
    step_seconds = _choose_slider_step(max_seconds)
    step_hz = _choose_slider_step(min(sample_rates) / 2)
    hz_format = _choose_readout_format(step_hz)

    def create_log_slider(description: str, min_hz: float, max_hz: float) -> Any:
        exponents = {"min": math.log10(min_hz), "max": math.log10(max_hz), "step": 0.005}
        return ipywidgets.FloatLogSlider(
            description=description, readout_format=hz_format, **exponents
        )

    controls = {
        "recording": ipywidgets.Dropdown(description="Recording", options=recording_options),
        "channel": ipywidgets.Dropdown(
            description="Channel", options=_create_channel_options(data[settings.recording])
        ),
        "start": ipywidgets.FloatSlider(description="From (s)"),
        "second": ipywidgets.Dropdown(
            description="Beside it", options=[("nothing", NO_RECORDING), *recording_options]
        ),
        "second_channel": ipywidgets.Dropdown(
            description="Channel", options=[("same", SAME_CHANNEL)]
        ),
        "second_start": ipywidgets.FloatSlider(description="From (s)"),
        "seconds": ipywidgets.FloatSlider(
            description="Length (s)",
            min=min(step_seconds, settings.seconds),
            max=max_seconds,
            step=step_seconds,
            readout_format=_choose_readout_format(step_seconds),
        ),
        "noise": ipywidgets.Dropdown(description="Added noise", options=noise_options),
        "carriers": ipywidgets.FloatRangeSlider(
            description="Carriers (Hz)",
            min=step_hz,
            max=nyquist_hz,
            step=step_hz,
            readout_format=hz_format,
        ),
        "band_hz": create_log_slider(
            "Band (Hz)", min(nyquist_hz / 500, settings.carriers[0]), nyquist_hz
        ),
        "cyclic": create_log_slider(
            "Cyclic to (Hz)", min(nyquist_hz / 2000, settings.cyclic), nyquist_hz / 2
        ),
        "wavelet": ipywidgets.Dropdown(description="Wavelet", options=_WAVELETS),
        "cycles": ipywidgets.BoundedIntText(description="Cycles", min=3, max=40),
        "harmonics": ipywidgets.BoundedIntText(description="Harmonics", min=1, max=20),
        "sidebands": ipywidgets.BoundedIntText(description="Sidebands", min=0, max=10),
        "cursor": ipywidgets.BoundedFloatText(min=0, max=1e9, step=None),
    }
    for name, label in (_OPTION_LABELS | CURSOR_LABELS).items():
        controls[name] = ipywidgets.Checkbox(description=label, indent=False)
    widths = {name: width for row in _CONTROL_ROWS for name, width in row.items()}
    for name, value in asdict(settings).items():
        control = controls[name]
        control.value = value
        control.style.description_width = "initial"
        control.layout.width = f"{widths[name]}px" if widths[name] else "auto"
        control.layout.margin = "0 8px 1px 0"
        if control.has_trait("readout"):
            control.continuous_update = False
    return controls


def _constrain_start(slider: Any, recording: Recording, seconds: float) -> None:
    """Limit ``slider`` to the start times at which a segment of ``seconds`` fits."""
    max_start = recording.duration - min(seconds, get_max_segment_seconds(recording))
    slider.step = _choose_slider_step(recording.duration)
    slider.readout_format = _choose_readout_format(slider.step)
    slider.disabled = max_start == 0
    slider.max = max(max_start, 1e-9)  # a slider's max must exceed its min


def _create_index_options(labels: Iterable[str]) -> list[tuple[str, int]]:
    """Create dropdown options whose values are the indices of ``labels``."""
    return [(label, index) for index, label in enumerate(labels)]


def _create_channel_options(recording: Recording) -> list[tuple[str, int]]:
    return _create_index_options(map(recording.channel_name, range(len(recording.data))))


def _choose_slider_step(extent: float) -> float:
    """Return the power of ten that divides ``extent`` into 200 to 2,000 steps."""
    return 10.0 ** math.floor(math.log10(extent / 200))


def _choose_readout_format(step: float) -> str:
    """Return a number format with as many decimals as ``step`` has."""
    return f".{max(round(-math.log10(step)), 0)}f"


# Code generation for "Show the call"


def _generate_code(explorer: Explorer) -> str:
    """Generate a cell that computes and plots each segment's WSC from the notebook's variables."""
    state, zoom = explorer.state, explorer.live.zoom.get("xaxis")
    variables = ("spec", "second_spec")
    blocks = []
    for variable, segment, cursors in zip(variables, state.segments, state.cursors, strict=False):
        parameters = segment.parameters
        source = _find_recording_expression(segment.recording, explorer)
        comment = "" if source else "# data is the fl.Dataset of what you passed to fl.explore.\n"
        signal = _format_signal_expression(source or f"data[{parameters.recording_index}]", segment)
        carriers = f"carrier_hz=np.geomspace{parameters.carriers}"
        wsc_call = _format_call("fl.wsc", [signal, carriers], parameters.wsc_options)
        plot_options = _get_plot_options(segment, cursors, state.settings)
        plot_call = _format_call("fl.plot.spectrum", [variable], plot_options)
        if zoom:
            plot_call += f".update_xaxes(range={list(map(round_frequency, zoom))})"
        blocks.append(f"{comment}{variable} = {wsc_call}\n{plot_call}")
    # A cell displays only its last expression, so an earlier figure needs show().
    return "import numpy as np\nimport faultlib as fl\n" + ".show()\n".join(blocks)


def _find_recording_expression(recording: Recording, explorer: Explorer) -> str | None:
    """Return a notebook expression for ``recording``, preferably through the passed data set."""
    variables = dict(vars(sys.modules["__main__"]))
    public = {name: value for name, value in variables.items() if not name.startswith("_")}
    passed = {name: value for name, value in public.items() if value is explorer.data}
    for name, value in (passed | public).items():  # the keys of `passed` come first
        if value is recording:
            return name
        if isinstance(value, Dataset) and recording in value.recordings:
            return f"{name}[{value.recordings.index(recording)}]"
    # The argument has no variable, as in fl.explore(fl.load("cwru")), but the explorer holds it.
    # IPython stores the result of cell n both as Out[n] and as _n.
    for name, value in variables.items():
        if value is explorer and name.strip("_"):
            is_cell_result = name.startswith("_") and name[1:].isdecimal()
            expression = f"Out[{name[1:]}]" if is_cell_result else name
            return f"{expression}.data[{explorer.data.recordings.index(recording)}]"
    return None


def _format_signal_expression(source: str, segment: AnalyzedSegment) -> str:
    """Return an expression for ``segment.signal``, given the expression for its recording."""
    parameters, recording = segment.parameters, segment.recording
    if parameters.orders and segment.tracked_recording is not recording:
        source = f"fl.track_speed({source})"
    index = parameters.channel
    channel = str(recording.channels[index]) if recording.channels else index
    code = f"{source}.crop({parameters.start:.12g}, {parameters.stop:.12g}).pick({channel!r})"
    if parameters.snr_db is not None:
        code += f".with_noise({parameters.snr_db:g})"
    if parameters.prewhiten:
        code += ".whitened()"
    return code


def _get_plot_options(
    segment: AnalyzedSegment, cursors: list[Cursor], settings: ExplorerSettings
) -> dict[str, Any]:
    """Return the keyword arguments of `fl.plot.spectrum` that reproduce the display."""
    band_index = find_nearest_band(segment.spectrum, settings.band_hz)
    options: dict[str, Any] = {"band_hz": round_frequency(segment.spectrum.carrier_hz[band_index])}
    if settings.decibels:
        options["decibels"] = True
    lines = {}
    for cursor in cursors:
        if len(cursor.harmonics):
            name = cursor.label if cursor.name == FREE_CURSOR else cursor.name
            lines[name] = list(map(round_frequency, (*cursor.harmonics, *cursor.sidebands)))
    if lines:
        options["lines"] = lines
    options["title"] = f"{segment.title}, {segment.subtitle}"
    return options


def _format_call(function: str, arguments: list[str], keywords: dict[str, Any]) -> str:
    """Format a call on one line if it fits, else with one line per argument."""
    arguments = [*arguments, *(f"{name}={value!r}" for name, value in keywords.items())]
    line = f"{function}({', '.join(arguments)})"
    if len(line) <= _MAX_CODE_LINE_LENGTH:
        return line
    return f"{function}(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"
