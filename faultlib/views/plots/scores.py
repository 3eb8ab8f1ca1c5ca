"""Figures of an evaluation: the split, scores, confusions, learning curves and transfer."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from faultlib.core.dataset import Windows
from faultlib.core.labels import UNLABELED
from faultlib.core.validation import InputError
from faultlib.experiments.scoring import (
    Score,
    compare,
    describe_model_labels,
    format_score_name,
    select_results,
    sum_confusion_matrices,
)
from faultlib.views.style import (
    FOREGROUND_COLOR,
    MUTED_COLOR,
    PALETTE,
    assign_colors,
    create_figure,
    escape_text,
)

if TYPE_CHECKING:
    from faultlib.experiments.transfer import Transfer

_ACCURACY_AXIS = {"title": "Balanced accuracy (%)", "range": [0, 103]}
# Heights in pixels: of the title and the x axis together, and of each row.
_MARGIN_HEIGHT = 150
_ROW_HEIGHT = 38
# With more recordings, the figure of a split keeps its height and numbers its rows.
_MAX_NAMED_RECORDINGS = 100


def split(train: Windows, test: Windows) -> go.Figure:
    """Plot the training and the test segments of each recording.

    Parameters
    ----------
    train, test : Windows
        The two subsets of a split.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> fig = fl.plot.split(*fl.split(fl.rigs.flywheel(n_bearings=2).windows(4096)))
    """
    recording_count = len(train.recordings)
    height = 150 + 15 * min(recording_count, _MAX_NAMED_RECORDINGS)
    figure = create_figure("Train and test", simulated=train.simulated, height=height)
    segments = _find_split_runs(train, test)
    for subset, color in (("train", PALETTE[0]), ("test", PALETTE[2])):
        bars = segments[segments["subset"] == subset]
        figure.add_bar(
            y=bars["recording"],
            x=(bars["stop"] - bars["start"]) / train.fs,
            base=bars["start"] / train.fs,
            marker_color=color,
            name=subset,
            orientation="h",
        )
    if recording_count <= _MAX_NAMED_RECORDINGS:
        names = [
            escape_text(f"{recording.name or index} · {recording.label or UNLABELED}")
            for index, recording in enumerate(train.recordings)
        ]
        figure.update_yaxes(tickvals=list(range(recording_count)), ticktext=names)
    figure.update_yaxes(title="Recording", range=[recording_count - 0.5, -0.5], tickfont_size=10)
    return figure.update_xaxes(title="Time (s)").update_layout(barmode="overlay")


def _find_split_runs(train: Windows, test: Windows) -> pd.DataFrame:
    """Return the ``recording``, ``subset``, ``start`` and ``stop`` of each run of windows."""
    windows = pd.concat([train.table.assign(subset="train"), test.table.assign(subset="test")])
    windows = windows.sort_values(["recording", "start"], ignore_index=True)
    keys = windows[["recording", "subset"]]
    is_run_start = (keys != keys.shift()).any(axis=1)
    runs = windows.groupby(is_run_start.cumsum())
    return runs.agg({"recording": "first", "subset": "first", "start": "min", "stop": "max"})


def scores(results: Mapping[Any, Any]) -> go.Figure:
    """Plot named scores: each one's mean, its interval if it has one, and its value by class.

    Parameters
    ----------
    results : dict
        Results of `score` or `evaluate` by name, as `compare` takes them.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.rigs.planetary(n_bearings=2).windows(4096))
    >>> model = fl.SpectrumClassifier().fit(train, train.labels)
    >>> fl.plot.scores({"baseline": fl.score(model, test)}).layout.title.text
    'Scores, split by bearing (simulated data)'
    """
    table = compare(results)
    if table.empty:
        raise InputError("results is empty; pass at least 1 score, as in {'baseline': score}.")
    metrics, means, by_class = [], [], []
    for result in results.values():
        if isinstance(result, Score):
            metrics.append("balanced accuracy")
            means.append(result.balanced_accuracy)
            by_class.append(result.table["recall"].to_dict())
        else:
            metrics.append(result.metric)
            means.append(result.mean)
            by_class.append(result.by_class)
    simulated = any(getattr(result, "simulated", False) for result in results.values())
    figure, names = _create_row_figure("Scores", table, simulated, describe_model_labels(table))

    class_scores = pd.DataFrame(by_class)
    for label, color in assign_colors(class_scores.columns).items():
        marker = {"color": color, "size": 14, "symbol": "line-ns-open", "line_width": 2}
        figure.add_scatter(
            x=class_scores[label], y=names, mode="markers", marker=marker, name=escape_text(label)
        )
    name = "mean, 95% interval" if "low" in table else "mean"
    _add_intervals(figure, names, np.array(means), table, name=name, color=FOREGROUND_COLOR)
    metric = " or ".join(dict.fromkeys(metrics))
    return figure.update_xaxes(title=metric[0].upper() + metric[1:], range=[-0.02, 1.02])


def differences(table: pd.DataFrame) -> go.Figure:
    """Plot the result of `paired_difference`: each task's difference with its 95% interval.

    Parameters
    ----------
    table : DataFrame
        The result of `paired_difference`, with one row per task.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.rigs.planetary(n_bearings=2).windows(4096))
    >>> models = {"a": fl.SpectrumClassifier(C=0.01), "b": fl.SpectrumClassifier(C=10)}
    >>> scores = {name: fl.score(m.fit(train, train.labels), test) for name, m in models.items()}
    >>> fl.plot.differences(fl.paired_difference(scores, "a", "b")).layout.title.text
    'a minus b, split by bearing (simulated data)'
    """
    if not isinstance(table, pd.DataFrame) or "difference" not in table:
        raise InputError("table must be the result of fl.paired_difference.")
    first, second = table.columns[:2]
    simulated = "simulated" in set(table.get("data", ()))
    label_clauses = list(table["labels"].dropna().unique()) if "labels" in table else []
    figure, names = _create_row_figure(f"{first} minus {second}", table, simulated, label_clauses)
    _add_intervals(figure, names, table["difference"], table, name="difference", color=PALETTE[0])
    figure.add_vline(0, line_color=MUTED_COLOR)
    metric = table["metric"].iloc[0] if "metric" in table else "balanced accuracy"
    sampling_unit = "seeds" if "seeds" in table else "bearings"
    return figure.update_xaxes(
        title=f"Difference in {metric}, with its 95% interval over {sampling_unit}"
    )


def _create_row_figure(
    title: str, table: pd.DataFrame, simulated: bool, label_clauses: list[str]
) -> tuple[go.Figure, list[str]]:
    """Return an empty figure and the row labels. The title or the labels state the split."""
    names = [escape_text(format_score_name(name)) for name in table.index]
    splits = table["split"]
    if splits.nunique() == 1:
        title = f"{title}, split by {splits.iloc[0]}"
    else:
        pairs = zip(names, splits, strict=True)
        names = [f"{name}<br>split by {escape_text(held_out)}" for name, held_out in pairs]
    title = "; ".join([title, *label_clauses])
    height = _MARGIN_HEIGHT + _ROW_HEIGHT * (len(table) + 1)
    figure = create_figure(title, simulated=simulated, height=height)
    return figure.update_yaxes(type="category", autorange="reversed"), names


def _add_intervals(
    figure: go.Figure, names: list[str], centers: Any, table: pd.DataFrame, *, name: str, color: str
) -> None:
    """Add a marker for each row of ``table``, with an error bar from ``low`` to ``high``."""
    bounds = table.reindex(columns=["low", "high"]).to_numpy(dtype=float)
    lower_error, upper_error = np.nan_to_num(np.abs(bounds - np.asarray(centers)[:, None])).T
    figure.add_scatter(
        x=centers,
        y=names,
        error_x={"array": upper_error, "arrayminus": lower_error, "thickness": 1.5, "width": 0},
        mode="markers",
        marker={"color": color, "size": 9},
        name=name,
    )


def confusion(
    result: Score | pd.DataFrame, *, task: str | None = None, model: str | None = None
) -> go.Figure:
    """Plot a confusion matrix: window counts, shaded by their fraction of each true class.

    Parameters
    ----------
    result : Score or DataFrame
        The result of `score`, or a grid's results.
    task, model : str, optional
        For a grid's results, the cells to sum over all seeds.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.rigs.flywheel(n_bearings=2).windows(4096))
    >>> model = fl.SpectrumClassifier().fit(train, train.labels)
    >>> figure = fl.plot.confusion(fl.score(model, test))
    """
    if isinstance(result, Score):
        counts, simulated = result.confusion, result.simulated
        rows = pd.DataFrame([result.as_row()])
        title = f"Balanced accuracy {result.balanced_accuracy:.1%}, {_format_conditions(rows)}"
    else:
        rows = select_results(result, str(task), str(model))
        counts, simulated = sum_confusion_matrices(rows), rows["simulated"].any()
        title = f"{model} on {task}, {_format_conditions(rows)}"
    figure = create_figure(title, simulated=simulated, height=220 + 34 * len(counts))
    figure.add_heatmap(
        x=list(map(escape_text, counts.columns)),
        y=list(map(escape_text, counts.index)),
        z=counts.div(counts.sum(axis=1), axis=0).to_numpy(),
        zmin=0,
        zmax=1,
        text=counts.to_numpy(),
        texttemplate="%{text}",
        colorscale="Blues",
        colorbar={"title": "Fraction of row", "tickformat": ".0%", "thickness": 12},
        hovertemplate="%{y} taken for %{x}: %{z:.1%}<extra></extra>",
    )
    figure.update_xaxes(title="Predicted", type="category")
    return figure.update_yaxes(title="True", type="category", autorange="reversed")


def comparison(results: pd.DataFrame) -> go.Figure:
    """Plot each model of a grid on each task: the mean and standard deviation over seeds.

    Parameters
    ----------
    results : DataFrame
        A grid's results, or a subset of their rows.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import pandas as pd
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.rigs.flywheel(n_bearings=2).windows(4096))
    >>> score = fl.score(fl.SpectrumClassifier().fit(train, train.labels), test)
    >>> row = {"task": "flywheel", "model": "baseline"} | score.as_row()
    >>> figure = fl.plot.comparison(pd.DataFrame([row]))
    """
    figure = create_figure(
        f"Models compared, {_format_conditions(results)}", simulated=results["simulated"].any()
    )
    for model, rows in results.groupby("model", sort=False):
        tasks = (100 * rows["balanced_accuracy"]).groupby(rows["task"], sort=False)
        error_bars = {"array": tasks.std().fillna(0), "thickness": 1, "width": 2}
        means = tasks.mean()
        figure.add_bar(
            x=list(map(escape_text, means.index)),
            y=means,
            error_y=error_bars,
            name=escape_text(model),
        )
    return figure.update_xaxes(title="Task", type="category").update_yaxes(**_ACCURACY_AXIS)


def learning_curves(curves: pd.DataFrame) -> go.Figure:
    """Plot each seed's test accuracy against the amount of training, and the mean over seeds.

    Parameters
    ----------
    curves : DataFrame
        The result of `learning_curve`.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> data = fl.rigs.flywheel(n_bearings=2)
    >>> task = fl.protocols.supervised_task(data, length=256, n_test=5)
    >>> curves = fl.learning_curve(fl.SoftmaxCNN(steps=4), task, seeds=[0], stages=2)
    >>> figure = fl.plot.learning_curves(curves)
    """
    training_unit = "passes" if "passes" in curves else "steps"
    title = f"Test accuracy during training, {_format_conditions(curves)}"
    figure = create_figure(title, simulated=curves["simulated"].any())
    for seed, rows in curves.groupby("seed"):
        figure.add_bar(
            x=rows[training_unit], y=100 * rows["balanced_accuracy"], name=f"seed {seed}"
        )
    mean = 100 * curves.groupby(training_unit)["balanced_accuracy"].mean()
    figure.add_scatter(x=mean.index, y=mean, name="mean", line_color=FOREGROUND_COLOR)
    return figure.update_xaxes(title=f"Training {training_unit}").update_yaxes(**_ACCURACY_AXIS)


def _format_conditions(results: pd.DataFrame) -> str:
    """Describe what the rows of ``results`` held out, and any model's labels, for a title."""
    split = " or ".join(np.unique(results["split"]))
    return "; ".join([f"split by {split}", *describe_model_labels(results)])


def transfer(result: "Transfer") -> go.Figure:
    """Plot the result of `transfer` as a heat map of sources by targets, with its marks.

    Parameters
    ----------
    result : Transfer
        Its ``scores`` are shown in percent, and its ``legend`` explains the marks.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> fl.plot.transfer(fl.transfer(fl.CyclicNet(), "hit-sm", "speed"))  # doctest: +SKIP
    """
    percent = 100 * result.scores
    rows = result.results
    cell_texts = percent.map(lambda value: "" if np.isnan(value) else f"{value:.1f}") + result.marks
    footer_height = 18 * len(result.legend)
    splits = " or ".join(rows["weakest_split"].unique())
    title = f"Transfer by {rows['by'].iloc[0]}, split by {splits}"
    figure = create_figure(
        "; ".join([title, *describe_model_labels(rows)]),
        simulated=rows["simulated"].any(),
        height=_MARGIN_HEIGHT + footer_height + _ROW_HEIGHT * len(percent),
    )
    figure.add_heatmap(
        z=percent.to_numpy(),
        x=list(map(escape_text, percent.columns)),
        y=[_format_transfer_row(percent.index.names, row) for row in percent.index],
        text=cell_texts.to_numpy(),
        texttemplate="%{text}",
        textfont_size=12,
        colorscale="Blues",
        zmin=0,
        zmax=100,
        colorbar={"title": "Balanced<br>accuracy (%)", "thickness": 12},
        hovertemplate="%{y} to %{x}: %{text}<extra></extra>",
        hoverongaps=False,
    )
    figure.add_annotation(
        text="<br>".join(map(escape_text, result.legend)),
        xref="paper",
        yref="paper",
        x=1,
        y=0,
        xanchor="right",
        yanchor="top",
        yshift=-55,
        align="left",
        showarrow=False,
    )
    figure.update_layout(margin_b=65 + footer_height)
    figure.update_xaxes(title={"text": "Target", "standoff": 8}, type="category", showgrid=False)
    return figure.update_yaxes(
        title="Source", type="category", autorange="reversed", showgrid=False
    )


def _format_transfer_row(levels: list[str], row: Any) -> str:
    """Format the index entry ``row`` of a transfer table, whose index has ``levels``."""
    fields = dict(zip(levels, row if isinstance(row, tuple) else (row,), strict=True))
    if "labels" in fields:
        fields["labels"] = "1 label" if fields["labels"] == 1 else f"{fields['labels']} labels"
    if "unlabeled" in fields:
        fields["unlabeled"] = "with unlabeled" if fields["unlabeled"] else "no unlabeled"
    return escape_text(format_score_name(tuple(fields.values())))
