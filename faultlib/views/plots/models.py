"""Figures of a fitted model: training loss, t-SNE, saliency and the steps of a relabeling."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from faultlib.core.labels import UNLABELED, get_classes, is_labeled
from faultlib.core.validation import InputError, validate_choice
from faultlib.experiments.scoring import match_new_types
from faultlib.views.plots.panels import (
    CARRIER_AXIS_TITLE,
    CYCLIC_AXIS_TITLE,
    FAULT_FREQUENCY_LABELS,
    ORDER_AXIS_TITLE,
)
from faultlib.views.style import (
    FOREGROUND_COLOR,
    MUTED_COLOR,
    PALETTE,
    UNITLESS_AXIS,
    assign_colors,
    create_figure,
    escape_text,
    format_labels,
    get_color,
)

if TYPE_CHECKING:  # these import scikit-learn, which most figures do not need
    from faultlib.models.saliency import Saliency
    from faultlib.relabel.relabeling import Relabeling

# Length of the loss's running mean, as a fraction of the training steps.
_SMOOTHING_FRACTION = 0.04
# With more values than colors, as when coloring by bearing, the marker symbol varies too.
_MARKER_SYMBOLS = ("circle", "square", "diamond", "cross", "triangle-up", "triangle-down")
_SALIENCY_TITLE = "Fall in log odds"
_CURSOR_HARMONICS = 3


def loss(model: Any) -> go.Figure:
    """Plot a network's training loss at each step, and its running mean.

    Parameters
    ----------
    model : fitted network
        A model with ``loss_history_``, such as `WSCCNN` or `TorchClassifier`.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(256)
    >>> figure = fl.plot.loss(fl.SoftmaxCNN(steps=3).fit(windows, windows.labels))
    """
    if not hasattr(model, "loss_history_"):
        raise InputError(f"model is {model!r}, which has no loss_history_. Pass a fitted network.")
    history = pd.Series(model.loss_history_, dtype=float)
    window_length = max(int(_SMOOTHING_FRACTION * len(history)), 1)
    running_mean = history.rolling(window_length, center=True, min_periods=1).mean()
    figure = create_figure(
        f"Training loss of {type(model).__name__}", simulated=model.simulated_, height=300
    )
    figure.add_scatter(y=history, x0=1, name="each batch", line={"color": MUTED_COLOR, "width": 1})
    figure.add_scatter(y=running_mean, x0=1, name="running mean", line_color=PALETTE[0])
    return figure.update_xaxes(title="Step").update_yaxes(title="Loss", rangemode="tozero")


def embedding(maps: pd.DataFrame | Mapping[str, pd.DataFrame], *, by: str = "label") -> go.Figure:
    """Plot t-SNE embeddings, with one point per window.

    Parameters
    ----------
    maps : DataFrame, or dict of name to DataFrame
        One result of `tsne`, or several to draw side by side.
    by : str
        The column to color by, such as ``"predicted"`` or ``"bearing_id"``.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(4096).sample(4)
    >>> model = fl.SpectrumClassifier().fit(windows, windows.labels)
    >>> figure = fl.plot.embedding(fl.tsne(model, windows), by="predicted")
    """
    maps = {"": maps} if isinstance(maps, pd.DataFrame) else maps
    values = {}
    for name, table in maps.items():
        validate_choice("by", by, table.columns)
        values[name] = format_labels(table[by])
    colors = assign_colors(np.concatenate(list(values.values())))
    figure = create_figure(
        f"t-SNE, coloured by {by}",
        simulated=any(table.attrs.get("simulated", False) for table in maps.values()),
        height=460,
        cols=len(maps),
        horizontal_spacing=0.05,
        subplot_titles=list(map(escape_text, maps)),
    )
    for rank, (value, color) in enumerate(sorted(colors.items())):
        symbol = _MARKER_SYMBOLS[rank // len(PALETTE) % len(_MARKER_SYMBOLS)]
        is_in_legend = False
        for column, (name, table) in enumerate(maps.items(), start=1):
            points = table[values[name] == value]
            locations = zip(points["name"], points["start"], strict=True)
            figure.add_scatter(
                x=points["x"],
                y=points["y"],
                mode="markers",
                marker={"color": color, "size": 5, "opacity": 0.8, "symbol": symbol},
                name=escape_text(value),
                legendgroup=str(rank),
                showlegend=not is_in_legend,
                hovertext=[
                    escape_text(f"{recording}, sample {start}") for recording, start in locations
                ],
                hoverinfo="text+name",
                row=1,
                col=column,
            )
            is_in_legend = is_in_legend or len(points) > 0
    figure.update_xaxes(title="t-SNE 1 (no unit)", linecolor=MUTED_COLOR, **UNITLESS_AXIS)
    figure.update_yaxes(linecolor=MUTED_COLOR, **UNITLESS_AXIS)
    figure.update_yaxes(title="t-SNE 2 (no unit)", col=1)
    return figure.update_layout(legend={"itemsizing": "constant", "tracegroupgap": 0})


def saliency(result: "Saliency") -> go.Figure:
    """Plot a model's saliency on the axes of the WSC, with cursors at the fault frequencies.

    Red is evidence for the class, blue against it. The bars below the map show the effect of
    halving the modulation in all bands at once, and those beside it the effect of halving each
    band's power. Both have the same scale.

    Parameters
    ----------
    result : Saliency
        The result of `faultlib.saliency`.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.load("planetary").examples().windows(seconds=0.5)
    >>> result = fl.saliency(fl.CyclicNet.pretrained(), windows, "outer", n_windows=1)
    >>> fl.plot.saliency(result).data[0].type
    'heatmap'
    """
    subject = "its answers" if result.label is None else f"'{result.label}'"
    figure = create_figure(
        f"What the model looks at for {subject}",
        simulated=result.simulated,
        height=540,
        rows=2,
        cols=2,
        specs=[[{}, {}], [{}, None]],
        shared_xaxes=True,
        shared_yaxes=True,
        row_heights=[0.68, 0.32],
        column_widths=[0.84, 0.16],
        vertical_spacing=0.04,
        horizontal_spacing=0.02,
    )
    # The carriers are logarithmically spaced, so each gets a row of equal height.
    band_labels = [f"{hz:.0f}" for hz in result.carrier_hz]
    rows = np.arange(len(band_labels))
    unit = "orders" if result.orders else "Hz"
    figure.add_heatmap(
        x=result.cyclic,
        y=rows,
        z=result.values,
        zmid=0,
        colorscale="RdBu_r",
        colorbar={
            "title": {"text": _SALIENCY_TITLE, "side": "right"},
            "thickness": 12,
            "len": 0.68,
            "y": 0.66,
        },
        hovertemplate=f"%{{x:.4g}} {unit} on %{{y}} Hz: %{{z:.2f}}<extra></extra>",
        row=1,
        col=1,
    )
    bar_style = {"marker_color": FOREGROUND_COLOR, "showlegend": False, "name": ""}
    figure.add_bar(x=result.cyclic, y=result.by_cyclic, row=2, col=1, **bar_style)
    figure.add_bar(x=result.by_power, y=rows, orientation="h", row=1, col=2, **bar_style)
    _add_saliency_cursors(figure, result)
    # Both sets of bars share a scale, so that modulation and power can be compared.
    effects = np.r_[0, result.by_cyclic, result.by_power]
    effect_range = [1.05 * effects.min(), 1.05 * effects.max()]
    figure.update_xaxes(range=effect_range, row=1, col=2)
    figure.update_yaxes(range=effect_range, row=2, col=1)
    figure.update_yaxes(tickvals=rows, ticktext=band_labels, row=1)
    figure.update_yaxes(title=CARRIER_AXIS_TITLE, row=1, col=1)
    figure.update_yaxes(title=_SALIENCY_TITLE, row=2, col=1)
    cyclic_title = ORDER_AXIS_TITLE if result.orders else CYCLIC_AXIS_TITLE
    figure.update_xaxes(title=cyclic_title, row=2, col=1)
    figure.update_xaxes(title="Fall at half power", showticklabels=True, row=1, col=2)
    return figure.update_layout(legend={"x": 0.86, "y": 0, "yanchor": "bottom", "tracegroupgap": 0})


def _add_saliency_cursors(figure: go.Figure, result: "Saliency") -> None:
    """Add a dashed line at each fault frequency and dotted ones at its harmonics."""
    for part, fundamental in result.lines.items():
        for harmonic in range(1, _CURSOR_HARMONICS + 1):
            frequency = harmonic * fundamental
            if frequency > result.cyclic[-1]:
                break
            figure.add_shape(
                type="line",
                xref="x",
                yref="paper",
                x0=frequency,
                x1=frequency,
                y0=0,
                y1=1,
                line={
                    "color": get_color(part),
                    "width": 1.2,
                    "dash": "dot" if harmonic > 1 else "dash",
                },
                name=FAULT_FREQUENCY_LABELS[part],
                legendgroup=part,
                showlegend=harmonic == 1,
            )


def relabeling(loop: "Relabeling") -> go.Figure:
    """Plot the number of windows with each label, initially and after each step.

    Parameters
    ----------
    loop : Relabeling
        For a `Review`, the user's changes are included.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(4096)
    >>> loop = fl.Relabeling(fl.SpectrumClassifier(), windows, fl.hide_labels(windows)).run()
    >>> figure = fl.plot.relabeling(loop)
    """
    stages = ["given", *(f"step {step.number}" for step in loop.steps)]
    counts = {
        stage: pd.Series(format_labels(labels)).value_counts()
        for stage, labels in zip(stages, _replay_labels(loop), strict=True)
    }
    table = pd.DataFrame(counts).fillna(0)
    simulated = getattr(loop.windows, "simulated", False)
    figure = create_figure(
        "Given and model-made labels", simulated=simulated, height=220 + 45 * len(counts)
    )
    colors = assign_colors(table.index)
    for label in sorted(table.index, key=lambda label: (label == UNLABELED, label)):
        figure.add_bar(
            x=table.loc[label],
            y=table.columns,
            orientation="h",
            marker_color=colors[label],
            name=escape_text(label),
        )
    figure.update_layout(barmode="stack", legend_traceorder="normal")
    return figure.update_xaxes(title="Windows").update_yaxes(autorange="reversed")


def progress(loop: "Relabeling") -> go.Figure:
    """Plot the percentage of correct labels after each step, over windows with a ground truth.

    Parameters
    ----------
    loop : Relabeling
        The labels of its windows are the ground truth. A new type is matched to a hidden class.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(4096)
    >>> loop = fl.Relabeling(fl.SpectrumClassifier(), windows, fl.hide_labels(windows)).run()
    >>> [line.name for line in fl.plot.progress(loop).data]
    ['right', 'wrong', 'unlabeled']
    """
    true_labels = getattr(loop.windows, "labels", np.full(len(loop.labels), None))
    has_true_label = is_labeled(true_labels)
    hidden_classes = set(get_classes(true_labels)) - set(get_classes(loop.given))
    stages = _replay_labels(loop) if has_true_label.any() else []
    fractions = [
        _compute_outcome_fractions(
            labels[has_true_label], true_labels[has_true_label], hidden_classes
        )
        for labels in stages
    ]
    title = "The training windows' labels against the truth, which is never used"
    figure = create_figure(title, simulated=getattr(loop.windows, "simulated", False), height=280)
    for outcome, color in (
        ("right", PALETTE[0]),
        ("wrong", PALETTE[1]),
        ("unlabeled", MUTED_COLOR),
    ):
        percent = [100 * fraction[outcome] for fraction in fractions]
        figure.add_scatter(x=list(range(len(fractions))), y=percent, name=outcome, line_color=color)
    figure.update_traces(mode="lines+markers").update_xaxes(title="Step", dtick=1)
    return figure.update_yaxes(title="Windows (%)", range=[-4, 104])


def _replay_labels(loop: "Relabeling") -> list[np.ndarray]:
    """Return the labels before the first step and after each step.

    A step may change or remove the labels of earlier steps, so the steps are replayed. After the
    last step that modified it, a window has its current label, which the user may have changed.
    """
    stages = [np.full(len(loop.labels), None, dtype=object)]
    last_modifying_step = np.full(len(loop.labels), -1)
    for index, step in enumerate(loop.steps):
        labels = stages[-1].copy()
        labels[step.changes.index] = step.changes["label"]
        labels[step.doubtful.index] = None
        stages.append(labels)
        last_modifying_step[step.changes.index.union(step.doubtful.index)] = index
    return [
        np.where(index > last_modifying_step, loop.labels, labels)
        for index, labels in enumerate(stages)
    ]


def _compute_outcome_fractions(
    labels: np.ndarray, true_labels: np.ndarray, hidden_classes: set[str]
) -> dict[str, float]:
    """Return the fractions of windows that are "right", "wrong" and "unlabeled"."""
    has_label = is_labeled(labels)
    true_classes = set(true_labels)
    # Format every other label as a new type, so that a name given by the user is matched too.
    names = [
        label if label in true_classes else f"/new type {label.replace('/', ' ')}"
        for label in labels[has_label]
    ]
    expected = true_labels[has_label]
    matches = match_new_types(
        expected, np.array(names, dtype=object), hidden_classes & set(expected)
    )
    predicted = np.array([matches.get(name, name) for name in names], dtype=object)
    correct_fraction = np.sum(predicted == expected) / len(true_labels)
    labeled_fraction = has_label.mean()
    return {
        "right": correct_fraction,
        "wrong": labeled_fraction - correct_fraction,
        "unlabeled": 1 - labeled_fraction,
    }
