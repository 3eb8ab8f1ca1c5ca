"""The report of a survey: an HTML page, a CSV file, and a summary for the console."""

import base64
import json
import zlib
from collections import Counter
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.offline

from faultlib.cache import hash_file
from faultlib.core.labels import NORMAL, UNKNOWN, parse_parts
from faultlib.core.validation import InputError, format_count, validate_type
from faultlib.diagnosis.messages import format_sentence
from faultlib.io.outputs import DIAGNOSIS_PAGE, DIAGNOSIS_TABLE, write_csv
from faultlib.monitoring.indicators import ACCELERATION, CREST_FACTOR, KURTOSIS, RMS, VELOCITY
from faultlib.monitoring.messages import format_bearing_name
from faultlib.monitoring.quality import UNREADABLE
from faultlib.monitoring.summary import NOT_JUDGED, RecordingSpectra
from faultlib.monitoring.survey import Survey, Trend
from faultlib.views.plots.evidence import build_diagnosis_figure
from faultlib.views.plots.trends import build_trend_figure, build_waterfall_figure
from faultlib.views.reports.output import OutputDirectory, write_html
from faultlib.views.style import (
    HTML_CONFIG,
    MUTED_COLOR,
    TEMPLATE,
    PlotlyDict,
    get_color,
    mark_simulated,
)

# The columns that follow a recording's name and verdict, if any row has a value.
_HEADINGS = {
    "bearing": "Bearing",
    "machine": "Machine",
    "time": "Time",
    "channel": "Channel",
    "confidence": "Confidence",
    "strength": "Strength",
    "model_verdict": "Model",
    "model_confidence": "Model confidence",
    ACCELERATION: "RMS, m/s²",
    VELOCITY: "Velocity, mm/s",
    RMS: "RMS, as stored",
    CREST_FACTOR: "Crest factor",
    KURTOSIS: "Kurtosis",
    "given_label": "Given label",
}
_PART_NAMES = {"inner": "inner race", "outer": "outer race", "ball": "ball", "cage": "cage"}
_FILTER_COLUMNS = ("verdict", "bearing", "machine", "channel")
# A browser slows down beyond this many rows.
_MAX_ROWS = 5000
# Each recording's figure adds 10 kB to the page.
_MAX_RECORDING_FIGURES = 1000
_POINTS_PER_CURVE = 500


def write_report(survey: Survey, folder: str | PathLike[str] = ".") -> Path:
    """Write the self-contained page ``diagnosis.html``, and ``diagnosis.csv``.

    Parameters
    ----------
    survey : Survey
    folder : path
        The output directory. The two files replace an earlier run in it. Any other file with one of
        those names raises `InputError`.

    Returns
    -------
    Path
        The page.

    Examples
    --------
    >>> import tempfile
    >>> import faultlib as fl
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     fl.write_report(fl.survey(fl.rigs.run_to_failure(count=3)), directory).name
    'diagnosis.html'
    """
    validate_type(survey, Survey, "the result of fl.survey(data)")
    with OutputDirectory(Path(folder), DIAGNOSIS_PAGE, survey.name) as output:
        return write_diagnosis(survey, output, survey.name)


def write_diagnosis(survey: Survey, output: OutputDirectory, source: str) -> Path:
    """Publish the page and its table in `output`, and return the page's path."""
    with output.publish() as staging:
        write_csv(_round_measurements(survey.table), staging / DIAGNOSIS_TABLE)
        table_sha256 = hash_file(staging / DIAGNOSIS_TABLE)
        _write_page(survey, staging / DIAGNOSIS_PAGE, source, table_sha256)
    return output.path / DIAGNOSIS_PAGE


def count_judged(survey: Survey) -> int:
    """Count the recordings with a verdict or a model's, or of a bearing with a warning or fault."""
    verdicts = survey.table.filter(["verdict", "model_verdict"])
    is_judged = (verdicts.notna() & ~verdicts.isin([NOT_JUDGED, UNREADABLE])).any(axis=1)
    # A level can give a warning without a speed, and so without any verdict.
    flagged = survey.bearings.index[~survey.bearings["condition"].isin([UNKNOWN, NORMAL])]
    return int((is_judged | survey.table["bearing"].isin(flagged)).sum())


def format_bearing_lines(survey: Survey, max_bearings: int) -> list[str]:
    """Return a console line for each of the worst bearings."""
    lines = []
    for row in _format_bearing_rows(survey.bearings.head(max_bearings)):
        since = f"since {row['since_text']}" if row["since_text"] else ""
        details = [row["condition"], row["part"], since, row["level"]]
        line = f"{row['title']}: {', '.join(filter(None, details))}."
        if row["condition"] == UNKNOWN or not (row["part"] or row["condition"] == NORMAL):
            line += f" {row['reason']}"
        lines.append(f"  {line} {row['check_next']}".rstrip())
    omitted_count = len(survey.bearings) - max_bearings
    if omitted_count > 0:
        lines.append(f"  The report has {format_count(omitted_count, 'more bearing')}.")
    return lines


def _write_page(survey: Survey, path: Path, source: str, table_sha256: str | None) -> None:
    table = survey.table[survey.table["verdict"] != UNREADABLE]
    bearings = _format_bearing_rows(survey.bearings.head(_MAX_ROWS))
    # Each bearing's evidence row has priority over all other rows.
    indices = list(dict.fromkeys([*(row["evidence"] for row in bearings), *table.index]))
    listed = table[table.index.isin(indices[:_MAX_ROWS])]
    # A snapshot without a time shows its file number.
    file_numbers = pd.Series({i: f"file {time}" for i, time in survey.times.items()}, dtype=object)
    times = listed["time"].astype(object)
    times.loc[times.isna()] = file_numbers
    listed = listed.assign(time=times)
    columns = _select_columns(listed)
    verdict_counts = Counter(survey.table["verdict"])
    trend_names = [row["name"] for row in bearings if row["name"] in survey.trends]
    write_html(
        path,
        "diagnosis.html",
        title=f"Diagnosis of {survey.name}",
        source=f"{source} ({format_count(len(survey.table), 'recording')})",
        table_sha256=table_sha256,
        judged_count=count_judged(survey),
        simulated=survey.simulated,
        condition_counts=Counter(survey.bearings["condition"]),
        bearings=bearings,
        trend_ids={name: index for index, name in enumerate(trend_names)},
        trend_figures=[_render_trend_figures(survey.trends[name]) for name in trend_names],
        verdict_counts=verdict_counts,
        verdict_colors={
            verdict: MUTED_COLOR if verdict in (NOT_JUDGED, UNREADABLE) else get_color(verdict)
            for verdict in verdict_counts
        },
        headings={name: _HEADINGS[name] for name in columns},
        filters={
            name: sorted(set(listed[name].dropna().astype(str)))
            for name in _FILTER_COLUMNS
            if name in ("verdict", *columns)
        },
        has_dates=any(isinstance(time, pd.Timestamp) for time in survey.times.values()),
        rows=_format_recording_rows(listed, columns, survey.times),
        recording_count=len(table),
        recording_figures=survey.found.render_figures(
            indices[:_MAX_RECORDING_FIGURES], _render_recording_figure, simulated=survey.simulated
        ),
        unreadable=survey.left_out.unreadable,
        dataset_checks=survey.checks[survey.checks.index.isna()].query("check != @UNREADABLE"),
        plotly_script=plotly.offline.get_plotlyjs(),
        plot_options={"config": HTML_CONFIG, "template": TEMPLATE},
    )


def _format_bearing_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return each row of `Survey.bearings`, with display texts added."""
    rows = []
    for name, row in _convert_to_records(table).items():
        ratio = row["level_ratio"]
        texts = {
            "name": name,
            "title": format_bearing_name(name),
            "part": " and ".join(_PART_NAMES[part] for part in parse_parts(row["part"] or "")),
            "level": f"{ratio:.1f} times its baseline" if ratio else "",
            "reason": format_sentence(row["reason"]),
        }
        rows.append(row | texts)
    return rows


def _select_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns of `_HEADINGS` that are neither empty nor redundant."""
    columns = [name for name in _HEADINGS if name in table and table[name].notna().any()]
    if table[ACCELERATION].notna().all():
        columns.remove(RMS)
    if table["bearing"].equals(table["recording"]):
        columns.remove("bearing")
    return columns


def _format_recording_rows(
    table: pd.DataFrame, columns: list[str], times: dict[int, Any]
) -> dict[int, Any]:
    """Return each row with its ``cells``: by column, the text and the numeric sort key or None."""
    rows = _convert_to_records(table)
    for index, row in rows.items():
        row["cells"] = {name: _format_cell(name, row[name]) for name in columns}
        if row["time"] is not None:
            time = times.get(index)
            if isinstance(time, pd.Timestamp):
                row["cells"]["time"] = f"{time:%Y-%m-%d %H:%M:%S}", time.timestamp()
            else:
                row["cells"]["time"] = str(row["time"]), time
    return rows


def _format_cell(column: str, value: Any) -> tuple[str, float | None]:
    if not isinstance(value, float):
        return "" if value is None else str(value), None
    if column.endswith("confidence"):
        return f"{min(value, 0.99):.2f}", value  # never rounded up to 1.00
    return f"{value:.2f}" if column == "strength" else f"{value:.3g}", value


def _convert_to_records(table: pd.DataFrame) -> dict[Any, dict[str, Any]]:
    """Return each row as a dict, by its index, with None for missing values."""
    return table.astype(object).where(table.notna(), None).to_dict("index")


def _round_measurements(table: pd.DataFrame) -> pd.DataFrame:
    """Round the float columns, except ``time``, to six significant digits."""
    measurements = table.select_dtypes(float).drop(columns="time", errors="ignore")
    return table.assign(**measurements.map(lambda value: float(f"{value:.6g}")))


def _render_trend_figures(trend: Trend) -> list[str]:
    figures = [build_trend_figure(trend)]
    with suppress(InputError):  # the snapshots are too short for a spectrum
        figures.append(build_waterfall_figure(trend))
    return list(map(_encode_figure, figures))


def _render_recording_figure(spectra: RecordingSpectra, simulated: bool) -> str:
    if spectra.diagnosis is None and spectra.velocity is None:
        return ""
    # The name and the reason are HTML above the figure, where they wrap on any screen.
    channel = spectra.diagnosis and spectra.diagnosis.channel_name
    title = f"Envelope spectra of {channel}" if channel else "Spectra"
    return _encode_figure(
        build_diagnosis_figure(spectra, mark_simulated(title, simulated), _POINTS_PER_CURVE)
    )


def _encode_figure(figure: PlotlyDict) -> str:
    """Return `figure` as compressed JSON in Base64, which the page decodes on demand."""
    return base64.b64encode(zlib.compress(json.dumps(figure).encode(), 1)).decode()
