"""Scores of a model on test windows, and tables of scores. Every score states its split."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from faultlib.core.dataset import Windows
from faultlib.core.labels import (
    count_levels,
    get_classes,
    get_labels_at_level,
    is_labeled,
    is_new_type,
    is_normal,
    join_parts,
    validate_labels,
)
from faultlib.core.runtime import import_plots
from faultlib.core.validation import InputError, validate_choice, validate_type
from faultlib.relabel.provenance import count_model_labels

_LABEL_COUNT_COLUMNS = ["model_labels", "test_labels"]


@dataclass(frozen=True, eq=False, repr=False)
class Score:
    """The performance of a model on test windows.

    Attributes
    ----------
    accuracy, balanced_accuracy : float
        The fraction of correctly classified windows, and the mean recall over the classes.
    level_accuracy : list of float
        Accuracy at each level of the label hierarchy; the first level is normal versus fault.
    confusion : DataFrame
        Window counts, with true classes as rows and predicted classes as columns.
    split : dict
        For each class, what was held out: bearing, recording, time, or a random (leaking) split.
    simulated : bool
        Whether the model was fitted or tested on simulated data.
    matched : dict
        The hidden class that each new type was matched to. Other new types count as errors.
    by_bearing : DataFrame or None
        For each ``bearing`` and ``label``, the number of ``windows`` and of correct predictions
        (``right``). None if the test data were a plain array.
    model_labels : int
        The number of test labels that a model made, according to the export that they were loaded
        from. On those windows the score measures agreement with that model, and not accuracy.
    """

    accuracy: float
    balanced_accuracy: float
    level_accuracy: list[float]
    confusion: pd.DataFrame
    split: dict[str, str]
    simulated: bool
    matched: dict[str, str]
    by_bearing: pd.DataFrame | None = None
    model_labels: int = 0

    @property
    def held_out(self) -> str:
        """The most common split as text, followed by the classes that have a different one."""
        return format_split(self.split)

    @property
    def conditions(self) -> str:
        """The split, any simulated data and any model's labels. Report it with every value."""
        conditions = [f"split by {self.held_out}"]
        if self.simulated:
            conditions.append("simulated data")
        return "; ".join(conditions + describe_model_labels(pd.DataFrame([self.as_row()])))

    @property
    def table(self) -> pd.DataFrame:
        """The window count, recall and split of each class."""
        counts = self.confusion.sum(axis=1)
        recall = np.diag(self.confusion) / counts
        table = pd.DataFrame({"windows": counts, "recall": recall, "split by": self.split})
        table.attrs["simulated"] = self.simulated
        table.attrs["notes"] = format_label_notes(pd.DataFrame([self.as_row()]))
        return table

    def as_row(self) -> dict[str, Any]:
        """Return the metrics and their conditions as one table row."""
        levels = {f"level_{n}": value for n, value in enumerate(self.level_accuracy[:-1], 1)}
        return {
            "balanced_accuracy": self.balanced_accuracy,
            "accuracy": self.accuracy,
            **levels,
            "split": self.held_out,
            "simulated": self.simulated,
            **create_label_counts(self.model_labels, int(self.confusion.to_numpy().sum())),
        }

    def plot(self) -> Any:
        """Return the confusion matrix as a plotly figure."""
        return import_plots().confusion(self)

    def __repr__(self) -> str:
        return (
            f"<Score: balanced accuracy {self.balanced_accuracy:.1%}, accuracy {self.accuracy:.1%},"
            f" normal or fault {self.level_accuracy[0]:.1%}; {self.conditions}>"
        )


def score(model: Any, test: Any, labels: Any = None) -> Score:
    """Score a fitted model on test windows.

    New types that the model discovered are matched one to one to classes absent from its training.

    Parameters
    ----------
    model : fitted estimator
        Its classes must be names, not numbers, so that the normal class can be identified.
    test : Windows, or array of shape (window, channel, sample)
        Usually the test set from `split`, which records what was held out.
    labels : array of shape (window,), optional
        The true labels; by default ``test.labels``. Unlabeled windows are ignored.

    Returns
    -------
    Score

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.rigs.planetary(n_bearings=2).windows(4096))
    >>> fl.score(fl.SpectrumClassifier().fit(train, train.labels), test).conditions
    'split by bearing; simulated data'
    """
    # Imported here, so that the figures do not import scikit-learn.
    from faultlib.models.base import has_numeric_labels

    if labels is None:
        labels = getattr(test, "labels", None)
    true_labels = validate_labels(labels, len(test))
    has_label = is_labeled(true_labels)
    if not has_label.any():
        raise InputError(f"All {len(test)} windows are unlabeled; a score needs at least 1 label.")
    model_classes = getattr(model, "classes_", ())
    if has_numeric_labels(model_classes):
        raise InputError(
            "The model's classes are numbers, but score needs to identify the normal class. "
            "Fit it on names, such as windows.labels."
        )
    test, true_labels = test[has_label], true_labels[has_label]
    classes = get_classes(true_labels)
    predictions = _match_part_order(classes, model.predict(test))
    matched = match_new_types(true_labels, predictions, hidden=set(classes) - set(model_classes))
    predictions = np.array([matched.get(label, label) for label in predictions], dtype=object)
    is_correct = predictions == true_labels

    # The columns start in the order of the rows, so the correct predictions are on the diagonal.
    columns = classes + sorted(set(predictions) - set(classes))
    confusion = pd.crosstab(true_labels, predictions, rownames=["true"], colnames=["predicted"])
    confusion = confusion.reindex(columns=columns, fill_value=0)
    split = getattr(test, "split", None) or {}
    recalls = np.diag(confusion) / confusion.sum(axis=1).to_numpy()
    is_correct_by_level = [
        get_labels_at_level(predictions, level) == get_labels_at_level(true_labels, level)
        for level in range(1, count_levels(classes) + 1)
    ]
    has_bearings = isinstance(test, Windows)
    return Score(
        accuracy=float(is_correct.mean()),
        balanced_accuracy=float(np.mean(recalls)),
        level_accuracy=[float(np.mean(matches)) for matches in is_correct_by_level],
        confusion=confusion,
        split={label: split.get(label, "unstated means") for label in classes},
        simulated=bool(getattr(test, "simulated", False) or getattr(model, "simulated_", False)),
        matched=matched,
        by_bearing=_count_by_bearing(test, true_labels, is_correct) if has_bearings else None,
        model_labels=count_model_labels(test, true_labels),
    )


def compare(scores: Mapping[Any, Any]) -> pd.DataFrame:
    """Combine several named scores into one table.

    Parameters
    ----------
    scores : dict
        Results of `score` or `evaluate`, by name. A name may be a tuple, such as (protocol, model).

    Returns
    -------
    DataFrame
        A row for each name, with its metrics from 0 to 1 and its split. If a model made any test
        labels, ``model_labels`` is their number, out of ``test_labels``.

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.rigs.planetary(n_bearings=2).windows(4096))
    >>> model = fl.SpectrumClassifier().fit(train, train.labels)
    >>> fl.compare({"baseline": fl.score(model, test)}).loc["baseline", "split"]
    'bearing'
    """
    validate_type(scores, Mapping, "a dict such as {'cyclic': score}")
    for name, result in scores.items():
        if not hasattr(result, "as_row"):
            raise InputError(
                f"{name!r} is a {type(result).__name__}; pass results of fl.score or fl.evaluate."
            )
    table = pd.DataFrame.from_dict(
        {name: result.as_row() for name, result in scores.items()}, orient="index"
    )
    # With mixed protocols, keep the main metrics first and the conditions last.
    ranks = {"AUROC": -1, "balanced accuracy": -1, "split": 1, "simulated": 1}
    ranks |= dict.fromkeys(_LABEL_COUNT_COLUMNS, 2)
    table = table.astype(dict.fromkeys(table.columns.intersection(_LABEL_COUNT_COLUMNS), "Int64"))
    return table[sorted(table.columns, key=lambda column: ranks.get(column, 0))]


def create_label_counts(model_label_count: int, label_count: int) -> dict[str, int]:
    """Return the cells that disclose a model's test labels in a result's row; none without any."""
    counts = model_label_count, label_count
    return dict(zip(_LABEL_COUNT_COLUMNS, counts, strict=True)) if model_label_count else {}


def describe_model_labels(rows: pd.DataFrame) -> list[str]:
    """Return a clause on the model's test labels in the result ``rows``, or an empty list.

    >>> describe_model_labels(pd.DataFrame([create_label_counts(12, 40)]))
    ["12 of 40 test labels are a model's"]
    """
    counts = rows.reindex(columns=_LABEL_COUNT_COLUMNS).dropna().astype(int)
    if counts.empty:
        return []
    model_count, label_count = counts.iloc[
        (counts["model_labels"] / counts["test_labels"]).argmax()
    ]
    is_uniform = len(counts) == len(rows) and len(counts.drop_duplicates()) == 1
    prefix = "" if is_uniform else "up to "
    return [f"{prefix}{model_count:,} of {label_count:,} test labels are a model's"]


def format_label_notes(rows: pd.DataFrame) -> list[str]:
    """Return `describe_model_labels` as sentences, for the notes below a table."""
    return [f"{clause.capitalize()}." for clause in describe_model_labels(rows)]


def match_new_types(
    true_labels: np.ndarray, predictions: np.ndarray, hidden: set[str]
) -> dict[str, str]:
    """Assign new types to ``hidden`` fault classes so that the mean recall is maximal."""
    new_types = sorted(filter(is_new_type, get_classes(predictions)))
    # A new type denotes a fault, so it is never correct for healthy windows.
    faults = sorted(label for label in hidden if not is_normal(label))
    recalls = np.zeros((len(new_types), len(faults)))
    for i, j in np.ndindex(recalls.shape):
        recalls[i, j] = np.mean(predictions[true_labels == faults[j]] == new_types[i])
    pairs = zip(*linear_sum_assignment(recalls, maximize=True), strict=True)
    return {new_types[i]: faults[j] for i, j in pairs if recalls[i, j] > 0}


def count_new_types(model: Any) -> int:
    """Return the number of classes that a fitted model discovered itself."""
    return sum(is_new_type(str(label)) for label in getattr(model, "classes_", ()))


def format_split(split: Mapping[str, str]) -> str:
    """Return the most common separation level, with the other classes in parentheses.

    >>> format_split({"inner": "bearing", "normal": "time", "outer": "bearing"})
    'bearing (normal: time)'
    """
    most_common = Counter(split.values()).most_common(1)[0][0]
    others = ", ".join(
        f"{label}: {level}" for label, level in split.items() if level != most_common
    )
    return f"{most_common} ({others})" if others else most_common


def format_score_name(name: Any) -> str:
    """Return a score's name as text. It may be a tuple such as (protocol, model)."""
    return ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)


def _match_part_order(classes: list[str], predictions: Any) -> np.ndarray:
    """Reorder the parts of compound predictions, such as ``inner+ball``, to match ``classes``."""

    def normalize_order(label: str) -> tuple[str, str]:
        branch, _, leaf = str(label).rpartition("/")
        return branch, join_parts(leaf.split("+"))

    spellings = {normalize_order(label): label for label in classes}
    replacements = {
        prediction: spellings.get(normalize_order(prediction), prediction)
        for prediction in set(predictions)
    }
    replacements.update((label, label) for label in classes)
    return np.array([replacements[prediction] for prediction in predictions], dtype=object)


def _count_by_bearing(
    test: Windows, true_labels: np.ndarray, is_correct: np.ndarray
) -> pd.DataFrame:
    windows = pd.DataFrame({"bearing": test.groups, "label": true_labels, "right": is_correct})
    groups = windows.groupby(["bearing", "label"], sort=False)["right"]
    return groups.agg(windows="size", right="sum").reset_index()


def summarise(results: pd.DataFrame, metric: str = "balanced_accuracy") -> pd.DataFrame:
    """Summarise a grid's results as a table of tasks by models.

    Parameters
    ----------
    results : DataFrame
        From `Grid.run`, with a row for each cell.
    metric : str
        A numeric column: ``"balanced_accuracy"``, ``"accuracy"``, ``"level_1"`` (normal or fault),
        ``"new_types"`` or ``"seconds"``.

    Returns
    -------
    DataFrame of text
        The mean and, in parentheses, the standard deviation over seeds; accuracies are in percent.
        Further columns give each task's number of seeds, its split, whether its data are
        simulated and, in ``labels``, how many test labels a model made, if any. For
        ``"new_types"``, a column gives the true number of missing types.

    Examples
    --------
    >>> cells = {"task": "D1", "model": "net", "seed": [0, 1], "balanced_accuracy": [0.9, 0.8]}
    >>> results = pd.DataFrame(cells).assign(split="time", simulated=False)
    >>> summarise(results).loc["D1"].to_dict()
    {'net': '85.00 (7.07)', 'seeds': 2, 'split': 'time', 'data': 'recorded'}
    """
    results = get_grid_results(results)
    validate_choice("metric", metric, results.select_dtypes("number").columns)
    is_accuracy = "accuracy" in metric or metric.startswith("level_")
    values = 100 * results[metric] if is_accuracy else results[metric]
    by_cell = values.groupby([results["task"], results["model"]], sort=False)
    table = by_cell.apply(format_mean_and_std).unstack()
    table = table.reindex(index=results["task"].unique(), columns=results["model"].unique())

    conditions = {}
    for task, rows in results.groupby("task", sort=False):
        conditions[task] = {"seeds": rows["seed"].nunique(), **describe_conditions(rows)}
        if metric == "new_types" and "missing_types" in rows:
            conditions[task] = {"missing types": rows["missing_types"].max(), **conditions[task]}
    condition_columns = pd.DataFrame.from_dict(conditions, orient="index")
    return pd.concat([table, condition_columns], axis=1).rename_axis(index="task", columns=None)


def format_mean_and_std(values: pd.Series) -> str:
    """Return the mean and, for several values, the standard deviation in parentheses."""
    mean = f"{values.mean():.2f}"
    return f"{mean} ({values.std():.2f})" if len(values) > 1 else mean


def describe_conditions(rows: pd.DataFrame) -> dict[str, str]:
    """Return the split, the kind of data and any model's labels of some rows of results."""
    conditions = {"split": " or ".join(rows["split"].unique())}
    if "simulated" in rows:
        conditions["data"] = "simulated" if rows["simulated"].any() else "recorded"
    if clauses := describe_model_labels(rows):
        conditions["labels"] = clauses[0]
    return conditions


def get_grid_results(results: Any) -> pd.DataFrame:
    """Return a grid's results, given the table itself or an object with a ``results`` attribute."""
    rows = results if isinstance(results, pd.DataFrame) else getattr(results, "results", results)
    validate_type(rows, pd.DataFrame, "the table that grid.run() returns")
    if not {"task", "model", "seed"} <= set(rows.columns):
        raise InputError(
            "The table lacks the columns task, model and seed. Pass what grid.run() returns."
        )
    return rows


def select_results(results: pd.DataFrame, task: str, model: str) -> pd.DataFrame:
    """Return the rows of ``results`` for one task and model."""
    rows = results[(results["task"] == task) & (results["model"] == model)]
    if rows.empty:
        raise InputError(f"There is no result for {model!r} on {task!r}. See summarise(results).")
    return rows


def sum_confusion_matrices(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the sum of the JSON-encoded matrices in ``rows['confusion']``."""
    total = pd.concat([pd.DataFrame(**json.loads(text)) for text in rows["confusion"]])
    return total.groupby(level=0, sort=False).sum().astype(int)
