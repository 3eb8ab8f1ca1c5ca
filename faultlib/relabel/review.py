"""Relabeling with manual corrections, each of which is recorded in the label log.

`Review` comes first. The functions after it build its table of labelled time ranges, and describe
its log entries.
"""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from faultlib.core.dataset import Windows
from faultlib.core.labels import (
    UNLABELED,
    get_classes,
    is_labeled,
    match_label_spelling,
    parse_user_label,
)
from faultlib.core.validation import (
    InputError,
    format_count,
    format_list,
    validate_choice,
    validate_keywords,
    validate_type,
)
from faultlib.models.base import Classifier
from faultlib.models.cyclicnet import CyclicNet
from faultlib.relabel.clustering import remove_labels
from faultlib.relabel.export import build_manifest, export_labels
from faultlib.relabel.log import (
    PRIORITIES,
    AppliedEntry,
    LabelHistory,
    LabelLog,
    has_author,
    is_assignable,
)
from faultlib.relabel.log_migration import LogMigration
from faultlib.relabel.provenance import (
    ACCEPTED,
    AUTHOR_SEPARATOR,
    AUTHORS,
    GIVEN,
    MODEL,
    NOBODY,
    PERSON,
    read_provenance,
)
from faultlib.relabel.relabeling import Relabeling, Step, get_recording_name
from faultlib.relabel.spans import SpanIndex

# The review status of a time range. The table lists the lowest first.
_OPEN, _PROPOSED, _TRUSTED, _DECIDED = range(4)
_TABLE_COLUMNS = [
    *("recording", "name", "start_s", "stop_s", "label", "author"),
    *("confidence", "reason", "suspect", "whole", "covered"),
]
_NO_SUSPECTS = pd.DataFrame(columns=["likelier", "reason"], index=np.zeros(0, int))
# Maximum number of labels in the one-line description of an entry.
_MAX_DESCRIBED_LABELS = 6
# Maximum number of recordings that `Review.unmatched_message` lists.
_MAX_UNMATCHED_NAMES = 12


class OverwriteError(InputError):
    """A label would replace given labels, which ``description`` names, and overwrite is False."""

    def __init__(self, description: str) -> None:
        super().__init__(f"That would overwrite {description}. Pass overwrite=True to do so.")
        self.description = description


class _ConflictError(InputError):
    """The log has changed since the review last read it, in a way that invalidates an action."""

    def __init__(self, cause: str, advice: str = "") -> None:
        result = "Nothing was recorded, and this review now shows the log's current state."
        super().__init__(f"{cause} {result} {advice}".rstrip())


class Review(Relabeling):
    """A `Relabeling` that a person can correct and undo, and that resumes from its log.

    Each decision is written to the log first, and the state is then derived from the log. The
    model never changes a window that a person has decided. `table` lists each recording's label.

    Several kernels may share a log. Each action first reads the new entries, as `refresh` does,
    and raises an `InputError` if another kernel has changed its target.

    Parameters
    ----------
    model, labels, **settings
        As for `Relabeling`. A label that an export lists as a model's keeps that author.
    windows : Windows
    log : path, optional
        A JSON Lines file, which is created if needed. Without one, decisions stay in memory.
        A decision in it that matches no window causes a warning, and stays in the file.
    read_only : bool
        Replay the log, and keep new decisions in memory. Always true under ``faultlib run``.

    Attributes
    ----------
    labels, authors : object arrays, (window,)
        Each window's current label and its author, or None.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(4096)
    >>> labels = fl.hide_labels(windows, missing="wear")
    >>> review = fl.Review(fl.SpectrumClassifier(), windows, labels)
    >>> review.run().rename("new type 1", "worn")
    "Renamed 'new type 1' to 'worn': wear 1 (11 windows)."
    >>> set(review.labels[windows.labels == "wear"])
    {'worn'}
    """

    windows: Windows

    def __init__(
        self,
        model: Any,
        windows: Windows,
        labels: Any,
        *,
        log: str | PathLike[str] | None = None,
        read_only: bool = False,
        **settings: Any,
    ) -> None:
        validate_type(windows, Windows, "data.windows(...), since the log refers to recordings")
        validate_keywords(settings, [*inspect.signature(Relabeling).parameters, "log", "read_only"])
        self.log = LabelLog(log, read_only=read_only)
        self.log.read_entries()  # report a corrupt log before the slow training
        super().__init__(model, windows, labels, **settings)
        self._span_index = SpanIndex(windows)
        self._provenance = read_provenance(windows, self.given)
        migration = LogMigration(windows, self._span_index)
        self._history = LabelHistory(self._span_index, migration, self.given, self._provenance)
        self._fitted_models = {tuple(self.labels): self.model}
        self._own_entry_ids: list[str] = []
        self._callbacks: list[Callable[[], object]] = []
        self._notified_entries: list[AppliedEntry] = []
        self.refresh()
        self._inherited_entry_ids = {applied.entry["id"] for applied in self._history.applied}
        if migration.unsaved_aliases:
            with suppress(OSError), self._lock_and_refresh():  # a read-only file still opens
                self.log.append_entry("faultlib", "migrate", aliases=migration.unsaved_aliases)
        if self.unmatched_message:
            warnings.warn(self.unmatched_message, stacklevel=2)
        if len(conflicts := self._history.find_channel_conflicts()):
            indices = np.unique(windows.recording[conflicts])
            names = format_list(get_recording_name(windows, index) for index in indices)
            warnings.warn(
                f"The log has different labels for the channels of "
                f"{format_count(len(conflicts), 'window')} in {names}, and the later decision "
                "applies. Label those windows again to resolve the conflict.",
                stacklevel=2,
            )

    @property
    def unmatched_count(self) -> int:
        """The number of logged decisions that match no window of a recording that they name."""
        return len({entry_id for entry_id, _, _ in self._history.list_unmatched()})

    @property
    def unmatched_message(self) -> str:
        """A description of the decisions in `unmatched_count`; empty if there are none."""
        if not self.unmatched_count:
            return ""
        labels_by_name = defaultdict(set)
        for _, label, name in self._history.list_unmatched():
            labels_by_name[name].add(label or UNLABELED)
        items = [
            f"{name} ({format_list(sorted(labels))})" for name, labels in labels_by_name.items()
        ]
        if len(items) > _MAX_UNMATCHED_NAMES:
            items[_MAX_UNMATCHED_NAMES:] = [f"and {len(items) - _MAX_UNMATCHED_NAMES} more"]
        return (
            f"{format_count(self.unmatched_count, 'decision')} in the log could not be applied: "
            f"{', '.join(items)}. Nothing is deleted from the log. The likely cause is that the "
            "file, segment or channel is no longer loaded, that the file was modified, or that "
            "the windows are over twice as long as the labelled range. Restore the earlier "
            "manifest or window length, or label the recording again."
        )

    @property
    def stale(self) -> bool:
        """Whether a person has changed labels since the model was fitted."""
        return bool(self._history.state["is_edited"].any())

    @property
    def done(self) -> bool:
        """Whether the steps have converged, and no decision or recording was added since."""
        state = self._history.state
        has_new_windows = ((state["priority"] == 0) & (state["sequence"] == 0)).any()
        return super().done and self._history.applied[-1].action == "step" and not has_new_windows

    @property
    def new_types(self) -> list[str]:
        """The current names of the classes in use that were not given."""
        return sorted(set(get_classes(self.labels)) - set(self._history.given_classes))

    @property
    def metric(self) -> str:
        """The scikit-learn name of the metric by which ``features`` are compared."""
        return self._get_primary_space().metric

    @property
    def types(self) -> list[tuple[str, str | None]]:
        """Each type's original and current name, oldest first. Renaming keeps a type's index."""
        return self._history.list_types()

    @property
    def table(self) -> pd.DataFrame:
        """The label of each recording, the least certain first.

        A recording has one row, or one per segment if its label changes. The order is: unlabeled
        rows and suspect given labels, the model's labels by ascending confidence, given labels,
        and a person's decisions.

        Returns
        -------
        DataFrame
            ``recording`` (its index in ``windows.recordings``), ``name``, ``start_s``,
            ``stop_s``, ``label`` (None if unlabeled), ``author``, ``confidence`` (the model's,
            from 0 to 1), ``reason``, and whether the given label is ``suspect``, the row is the
            ``whole`` recording, and it is ``covered`` by the review's windows.
        """
        ranges = self._build_ranges(self._history.state)
        table = ranges.assign(
            name=[get_recording_name(self.windows, index) for index in ranges["recording"]],
            start_s=ranges["start"] / self.windows.fs,
            stop_s=ranges["stop"] / self.windows.fs,
            whole=~ranges["recording"].duplicated(keep=False),
        )
        table = table.sort_values(["status", "confidence"], na_position="first", kind="stable")
        return table[_TABLE_COLUMNS].reset_index(drop=True)

    @property
    def last_change(self) -> str | None:
        """A description of the last step or decision that is in effect, or None."""
        last = self._history.last
        return _describe_entry(last, self.windows) if last else None

    def positions(
        self, recording: int | str, start: float = 0.0, stop: float | None = None
    ) -> np.ndarray:
        """Find the windows of a recording, or those that best cover a time range of it.

        Parameters
        ----------
        recording : int or str
            Its index in ``windows.recordings``, or its name in `table`.
        start, stop : float
            In seconds. The default range is the whole recording.

        Returns
        -------
        int array
            Indices into ``windows``.
        """
        recording_index = _find_recording(self.windows, recording)
        stop = np.inf if stop is None else stop
        return _find_windows_in_range(self.windows, recording_index, start, stop)

    def refresh(self) -> None:
        """Apply the entries that other kernels have added to the log, as every action does."""
        try:
            self._replay_log()
        finally:
            self._update_model()

    def watch(self, callback: Callable[[], object]) -> None:
        """Register ``callback``, which is called without arguments after each change."""
        self._callbacks.append(callback)

    def run(self, max_steps: int = 3) -> Self:
        """Call `step` until the labels have converged, at most ``max_steps`` times."""
        self.refresh()
        return super().run(max_steps)

    def step(self) -> Step:
        """Label the windows that are neither given nor decided by a person, and retrain."""
        self.retrain()
        last = self._history.last
        step = self._propose_step(is_assignable(self._history.state), include_unchanged=True)
        changes = step.changes.assign(confidence=step.changes["confidence"].round(3))
        with self._lock_and_refresh():
            self._validate_last_entry(last, "step")
            self._record_entry(
                MODEL,
                "step",
                retrained=step.retrained,
                recordings=self._span_index.recording_keys,
                looks_like=step.new_types["looks_like"].to_dict(),
                labels=self._span_index.encode_table(changes),
                doubtful=self._span_index.encode_table(step.doubtful.to_frame()),
                suspects=self._span_index.encode_table(step.suspects),
            )
        return self.steps[-1]

    def retrain(self) -> str:
        """Refit the model if a person has changed any label, and return a description."""
        self.refresh()
        if not self.stale:
            return "The model is already fitted to the current labels."
        last = self._history.last
        # Fit before recording: a log that requires a failing fit could not be opened again.
        self._get_model(self.labels)
        with self._lock_and_refresh():
            self._validate_last_entry(last, "retraining")
            edited = np.flatnonzero(self._history.state["is_edited"])
            self._record_entry(PERSON, "retrain", labels=[self._span_index.encode_windows(edited)])
            return str(self.last_change)

    def label(self, positions: Any, label: str | None, *, overwrite: bool = True) -> str:
        """Assign a person's label to windows.

        Parameters
        ----------
        positions : ints, a slice or a mask
            An index into ``windows``.
        label : str or None
            It is normalized as in a manifest, and matches an existing class regardless of case
            and spacing. None or ``"unlabeled"`` keeps the windows unlabeled in later steps.
        overwrite : bool
            If False, replacing a given label raises an `InputError`.

        Returns
        -------
        str
            A description of the change.
        """
        indices = self._resolve_positions(positions)
        with self._lock_and_refresh() as previous_state:
            label = self._parse_label(label, previous_state)
            state = self._history.state[indices]
            differs = state["label"] != label
            is_newly_decided = state["decision_id"] != previous_state["decision_id"][indices]
            conflict_count = np.sum(differs & is_newly_decided & pd.notna(state["decision_id"]))
            if conflict_count:
                raise _ConflictError(
                    f"Another kernel has given {conflict_count} of these windows another label.",
                    "Label them again to overrule it.",
                )
            overwritten = indices[differs & has_author(state, GIVEN)]
            if len(overwritten) and not overwrite:
                given = format_list(get_classes(self.labels[overwritten]))
                target = describe_windows(self.windows, overwritten)
                raise OverwriteError(f"the given label {given} on {target}")
            return self._record_decision("label", indices, label)

    def label_recording(
        self,
        recording: int | str,
        label: str | None,
        *,
        start: float = 0.0,
        stop: float | None = None,
        overwrite: bool = False,
    ) -> str:
        """Assign a person's label to a recording, or to its seconds from ``start`` to ``stop``.

        This calls `label` on the recording's `positions`, but ``overwrite`` defaults to False.
        Returns a description of the change.
        """
        return self.label(self.positions(recording, start, stop), label, overwrite=overwrite)

    def confirm(self, positions: Any) -> str:
        """Accept the model's labels at ``positions`` or, if there are none, the given labels.

        Returns a description of the change.
        """
        indices = self._resolve_positions(positions)
        with self._lock_and_refresh() as previous_state:
            state = self._history.state[indices]
            if (state["label"] != previous_state["label"][indices]).any():
                raise _ConflictError("Another kernel has changed these labels.")
            for action, author in (("accept", MODEL), ("label", GIVEN)):
                confirmed = indices[has_author(state, author)]
                if len(confirmed):
                    labels = pd.DataFrame({"label": self.labels[confirmed]}, index=confirmed)
                    groups = self._span_index.encode_table(labels)
                    names = self._span_index.get_names(confirmed)
                    self._record_entry(PERSON, action, labels=groups, names=names)
                    return str(self.last_change)
            raise InputError(
                "There is nothing to accept: these windows are unlabeled, or already decided by a "
                "person."
            )

    def accept(self, label: str) -> str:
        """Accept ``label`` wherever the model assigned it. Returns a description of the change."""
        with self._lock_and_refresh() as previous_state:
            label, indices = self._select_type("accept", label, previous_state, MODEL)
            return self._record_decision("accept", indices, label)

    def reject(self, label: str) -> str:
        """Remove ``label`` wherever the model assigned it. Returns a description of the change."""
        with self._lock_and_refresh() as previous_state:
            _, indices = self._select_type("reject", label, previous_state, MODEL, ACCEPTED)
            return self._record_decision("reject", indices, None)

    def rename(self, label: str, name: str) -> str:
        """Rename the new type ``label`` to ``name``, or merge it into the class with that name.

        Returns a description of the change.
        """
        with self._lock_and_refresh() as previous_state:
            authors = MODEL, ACCEPTED, PERSON
            label, indices = self._select_type("rename", label, previous_state, *authors)
            if label not in self.new_types:
                raise InputError(
                    f"{label!r} is a given class and cannot be renamed. Label its recordings "
                    "instead."
                )
            new_name = self._parse_label(name, previous_state, exclude=label)
            if new_name is None:
                raise InputError(
                    f"name is {name!r}, which is not a class name. Enter a name such as 'outer', "
                    f"or reject {label!r}."
                )
            if new_name == label:
                raise InputError(f"name is {name!r}, which is the current name. Enter another.")
            return self._record_decision("rename", indices, new_name)

    def undo(self) -> str:
        """Undo this review's last step or decision, and after those the ones that it inherited.

        The log keeps both the entry and its undo. Another kernel's later decisions stay in effect.
        Returns a description of the change.
        """
        entry_id = self._find_last_undoable_id()
        with self._lock_and_refresh():
            if entry_id is None:
                raise InputError("There is nothing to undo: this review has no decision in effect.")
            if entry_id not in self._history:
                raise _ConflictError("Another kernel has already undone that entry.")
            target, *later = self._history.get_entries_since(entry_id)
            decisions = [applied for applied in later if applied.action != "retrain"]
            if decisions and entry_id in self._inherited_entry_ids:
                raise InputError(
                    "There is nothing to undo: the log's last decision is another kernel's. Undo "
                    "it in that kernel, or open the review again."
                )
            if any(_depends_on(applied, target) for applied in decisions):
                raise _ConflictError(
                    f"Another kernel's decision depends on this review's last {target.action}.",
                    "Undo that decision first, or label the windows again.",
                )
            retrain_ids = [applied.entry["id"] for applied in later if applied.action == "retrain"]
            self._record_entry(PERSON, "undo", undoes=[entry_id, *retrain_ids])
            return f"Undone: {_describe_entry(target, self.windows)}"

    def summary(self) -> pd.DataFrame:
        """Return each label's window count by author, mean confidence and type description."""
        table = pd.DataFrame({"label": self.labels, "author": self.authors, "looks_like": None})
        table["label"] = table["label"].fillna(UNLABELED)
        table["confidence"] = self._history.state["confidence"]
        for step in self.steps:
            proposed = step.changes["label"][self.authors[step.changes.index] != PERSON]
            descriptions = proposed.map(step.new_types["looks_like"]).dropna()
            table.loc[descriptions.index, "looks_like"] = descriptions
        counts = pd.crosstab(table["label"], table["author"].fillna(NOBODY), colnames=["by"])
        return counts.join(
            table.groupby("label").agg({"confidence": "mean", "looks_like": "first"})
        )

    def export(self, folder: str | PathLike[str], *, copy: bool = False) -> Path:
        """Write the rows of `table` as a data set that `load` reads.

        The manifest refers to the recordings' source files, with a time range only where a label
        changes. A recording that has no source file, or that differs from it, is copied. If the
        review has only some of a recording's windows, exactly their samples are labelled.

        Parameters
        ----------
        folder : path
            A new or empty directory.
        copy : bool
            Copy every labelled segment into a MAT file, and omit the unlabeled ones.

        Returns
        -------
        Path
            The manifest.
        """
        self.refresh()
        output_directory = Path(folder).expanduser()
        return export_labels(self.windows, self._build_export_ranges(), output_directory, copy=copy)

    def manifest(self, folder: str | PathLike[str] = ".") -> pd.DataFrame:
        """Return the table that `export` would write to ``folder``; copies have no ``file``."""
        self.refresh()
        return build_manifest(self.windows, self._build_export_ranges(), Path(folder).expanduser())

    def _build_export_ranges(self) -> pd.DataFrame:
        """Return the ranges in which a given label has the provenance of an earlier export."""
        state = self._history.state.copy()
        is_given = state["author"][self._provenance.index] == GIVEN
        for column, values in self._provenance[is_given].items():
            state[column][values.index] = values
        return self._build_ranges(state)

    def _build_ranges(self, state: np.ndarray) -> pd.DataFrame:
        suspects = self.steps[-1].suspects if self.steps else _NO_SUSPECTS
        return _build_label_ranges(self.windows, self._span_index.label_stops, state, suspects)

    @contextmanager
    def _lock_and_refresh(self) -> Iterator[np.ndarray]:
        """Hold the log's lock and apply its new entries. Yields the state before those entries."""
        previous_state = self._history.state.copy()
        try:
            with self.log.acquire_lock():
                self._replay_log()
                yield previous_state
        finally:
            self._update_model()  # outside the lock, since it may fit a model

    def _replay_log(self) -> None:
        lost_count = self._history.replay_entries(self.log.read_entries())
        self.labels = self._history.state["label"].copy()
        self.authors = self._history.state["author"].copy()
        self.given = remove_labels(self.labels, self.authors == MODEL)
        self.steps = self._history.steps.copy()
        if lost_count:
            raise _ConflictError(
                f"{self.log.path} was replaced, truncated or removed, and has lost "
                f"{format_count(lost_count, 'decision')}.",
                "Restore the file, or continue without them.",
            )

    def _update_model(self) -> None:
        """Set ``model`` to the one of the last retraining, and call the callbacks on a change."""
        self.model = self._get_model(self._history.fitted_labels)
        if self._notified_entries != self._history.applied:
            self._notified_entries = self._history.applied.copy()
            for callback in self._callbacks:
                callback()

    def _get_model(self, labels: np.ndarray) -> Classifier:
        """Return the model for ``labels``, which is fitted on first use."""
        key = tuple(labels)
        if key not in self._fitted_models:
            self._fitted_models[key] = self._fit_model(labels)
        return self._fitted_models[key]

    def _resolve_positions(self, positions: Any) -> np.ndarray:
        """Return the indices that ``positions`` selects, plus the windows with the same samples."""
        window_count = len(self.labels)
        try:
            indices = np.ravel(np.arange(window_count)[positions])
        except IndexError as error:
            raise InputError(f"{error}. Pass positions from 0 to {window_count - 1}.") from error
        return self._span_index.include_duplicates(indices)

    def _select_type(
        self, action: str, label: str, previous_state: np.ndarray, *authors: str
    ) -> tuple[str, np.ndarray]:
        """Return the class that ``label`` names, and the indices of its windows by ``authors``.

        It is a conflict if, since ``previous_state``, all those windows have left the class, or
        one has joined it or been decided by a person. Losing only some of them is not.
        """
        state = self._history.state
        previous_classes = get_classes(previous_state["label"])
        classes = get_classes(state["label"])
        if isinstance(label, str):
            label = match_label_spelling(label, {*previous_classes, *classes})
        is_member = (state["label"] == label) & has_author(state, *authors)
        if label in previous_classes:
            was_member = (previous_state["label"] == label) & has_author(previous_state, *authors)
            has_changed = state["label"] != previous_state["label"]
            has_changed |= state["decision_id"] != previous_state["decision_id"]
            if has_changed[is_member].any() or (was_member.any() and not is_member.any()):
                raise _ConflictError(f"Another kernel has changed {label!r}.")
        if not classes:
            raise InputError(f"There is no type to {action} yet. Run a step, or assign a label.")
        validate_choice("label", label, classes)
        if not is_member.any() and action != "rename":
            raise InputError(f"There is nothing to {action}: no {label!r} label is the model's.")
        return label, np.flatnonzero(is_member)

    def _parse_label(self, text: Any, previous_state: np.ndarray, exclude: str = "") -> str | None:
        """Return the label for the user's ``text``, matched to any class except ``exclude``.

        It is a conflict if that class has been removed since ``previous_state``.
        """
        previous_classes = set(get_classes(previous_state["label"]))
        classes = {*get_classes(self.labels), *self._history.given_classes}
        label = parse_user_label(text, (previous_classes | classes) - {exclude})
        if label in previous_classes - classes:
            raise _ConflictError(f"Another kernel has renamed or removed {label!r}.")
        return label

    def _validate_last_entry(self, expected: AppliedEntry | None, operation: str) -> None:
        """Reject the result of ``operation`` if the last entry is no longer ``expected``."""
        if self._history.last is not expected:
            raise _ConflictError(
                f"Another kernel changed the labels during the {operation}.", "Try again."
            )

    def _find_last_undoable_id(self) -> str | None:
        """Return the id of this review's last entry in effect, else of the last inherited one."""
        while self._own_entry_ids and self._own_entry_ids[-1] not in self._history:
            self._own_entry_ids.pop()
        if self._own_entry_ids:
            return self._own_entry_ids[-1]
        for applied in reversed(self._history.applied):
            if applied.action != "retrain" and applied.entry["id"] in self._inherited_entry_ids:
                return applied.entry["id"]
        return None

    def _record_decision(self, action: str, indices: np.ndarray, label: str | None) -> str:
        if len(indices) == 0:
            raise InputError(f"There are 0 windows to {action}; select at least 1.")
        requires_labels = not isinstance(self._unfitted_model, CyclicNet)
        other_labels = np.delete(self.labels, indices)
        if label is None and requires_labels and not is_labeled(other_labels).any():
            raise InputError("That would leave 0 labels, and the model requires at least 1.")
        group = {"label": label, **self._span_index.encode_windows(indices)}
        self._record_entry(
            PERSON, action, labels=[group], names=self._span_index.get_names(indices)
        )
        return str(self.last_change)

    def _record_entry(self, author: str, action: str, **fields: Any) -> None:
        entry_id = self.log.append_entry(author, action, **fields)
        if action not in ("retrain", "undo"):
            self._own_entry_ids.append(entry_id)
        self._replay_log()


def _depends_on(later: AppliedEntry, earlier: AppliedEntry) -> bool:
    """Whether ``later`` was based on ``earlier``.

    A step depends on every label. A person's own label does not depend on a step.
    """
    if later.action == "step":
        return True
    if (earlier.action, later.action) == ("step", "label"):
        return False
    return bool(np.isin(later.modified_indices, earlier.modified_indices).any())


def _find_recording(windows: Windows, recording: int | str) -> int:
    """Return the index of the one recording whose index or name is ``recording``."""
    names = [get_recording_name(windows, index) for index in range(len(windows.recordings))]
    keys = range(len(names)) if isinstance(recording, Integral) else names
    matches = [index for index, key in enumerate(keys) if key == recording]
    if len(matches) != 1:
        raise InputError(
            f"recording is {recording!r}, which has {len(matches)} matches. Pass an index from 0 "
            f"to {len(names) - 1}, or a unique name: {format_list(names, 5)}."
        )
    return matches[0]


def _find_windows_in_range(
    windows: Windows, recording_index: int, start: float, stop: float
) -> np.ndarray:
    """Return the indices of the windows that best cover ``start`` to ``stop``, in seconds."""
    duration = windows.recordings[recording_index].duration
    if not 0 <= start < min(stop, duration):
        raise InputError(
            f"The range from start={start:g} to stop={stop:g} s contains no samples; pass one "
            f"between 0 and {duration:g} s."
        )
    indices = np.flatnonzero(windows.recording == recording_index)
    starts = windows.start[indices] / windows.fs
    stops = starts + windows.length / windows.fs
    overlaps = (starts < stop) & (stops > start)
    if not overlaps.any():
        raise InputError(
            f"No window of this review covers {get_recording_name(windows, recording_index)} from "
            f"{start:g} to {min(stop, duration):g} s. Open the review on windows that do."
        )
    indices, starts, stops = indices[overlaps], starts[overlaps], stops[overlaps]
    nearest_start = starts[np.abs(starts - start).argmin()]
    nearest_stop = stops[np.abs(stops - min(stop, duration)).argmin()]
    is_inside = (starts >= nearest_start) & (stops <= nearest_stop)
    # A range that is shorter than a window selects the window that starts nearest to it.
    return indices[is_inside if is_inside.any() else starts == nearest_start]


def _build_label_ranges(
    windows: Windows, label_stops: np.ndarray, state: np.ndarray, suspects: pd.DataFrame
) -> pd.DataFrame:
    """Split each recording into the time ranges in which its label is constant.

    Parameters
    ----------
    windows : Windows
    label_stops : int array, (window,)
        `SpanIndex.label_stops`.
    state : structured array, (window,)
        `LabelHistory.state`.
    suspects : DataFrame
        Those of the last `Step`.

    Returns
    -------
    DataFrame
        Sorted by recording and time: ``recording``; ``start`` and ``stop``, in samples at
        ``windows.fs``; ``label``, ``author``, ``confidence``, ``reason``, ``suspect`` and
        ``covered``, as in `Review.table`; ``status``, the lowest of any of its windows; and
        ``author_spans``, each author's [start, stop] sample ranges.
    """
    precedence = np.lexsort((windows.start, state["sequence"], state["priority"]))
    intervals = _split_at_window_bounds(windows, label_stops, precedence)
    intervals = intervals.join(_build_window_table(state, suspects), on="window")
    label_codes = pd.Series(pd.factorize(intervals["label"])[0])
    starts_range = (label_codes.diff() != 0) | (intervals["recording"].diff() != 0)
    intervals["range"] = starts_range.cumsum() - 1
    intervals["covered"] = intervals["window"] >= 0
    intervals["length"] = intervals["stop"] - intervals["start"]

    ranges = intervals.groupby("range").agg(
        recording=("recording", "first"),
        start=("start", "first"),
        stop=("stop", "last"),
        confidence=("confidence", "mean"),
        suspect=("suspect", "any"),
        status=("status", "min"),
        covered=("covered", "any"),
    )
    labels = intervals["label"][starts_range].to_numpy(dtype=object, na_value=None)
    ranges["label"] = pd.Series(labels, dtype=object)

    ranges["author_spans"] = _list_author_spans(intervals, len(ranges))
    author_lists = [
        AUTHOR_SEPARATOR.join(sorted(spans, key=AUTHORS.index)) or None
        for spans in ranges["author_spans"]
    ]
    ranges["author"] = pd.Series(author_lists, dtype=object)

    # A range's reason is the one that covers most samples among those of its lowest status.
    reasons = intervals.groupby(["range", "status", "reason"], as_index=False)["length"].sum()
    reasons = reasons.sort_values(["range", "status", "length"], ascending=[True, True, False])
    ranges["reason"] = reasons.drop_duplicates("range").set_index("range")["reason"]
    return ranges


def _list_author_spans(intervals: pd.DataFrame, range_count: int) -> list[dict[str, Any]]:
    """Return, for each range of ``intervals``, the [start, stop] sample ranges by author."""
    keys = intervals[["range", "author"]].fillna(NOBODY)
    runs = intervals.groupby((keys != keys.shift()).any(axis=1).cumsum()).agg(
        {"range": "first", "author": "first", "start": "first", "stop": "last"}
    )
    spans: list[dict[str, Any]] = [{} for _ in range(range_count)]
    for index, author, start, stop in runs.dropna().itertuples(index=False):
        spans[index].setdefault(author, []).append([start, stop])
    return spans


def _split_at_window_bounds(
    windows: Windows, label_stops: np.ndarray, precedence: np.ndarray
) -> pd.DataFrame:
    """Return the intervals between window bounds, each with the ``window`` that labels it, or -1.

    Of overlapping windows, the last in ``precedence`` applies.
    """
    sample_counts = np.array([recording.data.shape[1] for recording in windows.recordings])
    # Sample offsets on one axis along which the recordings are concatenated.
    offsets = np.r_[0, np.cumsum(sample_counts)]
    spans = offsets[windows.recording, None] + np.c_[windows.start, label_stops]
    bounds = np.union1d(spans, offsets)
    window_indices = np.full(len(bounds) - 1, -1)
    for index, start, stop in np.c_[precedence, bounds.searchsorted(spans[precedence])].tolist():
        window_indices[start:stop] = index

    recording_indices = np.searchsorted(offsets, bounds[:-1], side="right") - 1
    intervals = pd.DataFrame(
        {
            "recording": recording_indices,
            "start": bounds[:-1] - offsets[recording_indices],
            "stop": bounds[1:] - offsets[recording_indices],
            "window": window_indices,
        }
    )
    return intervals[np.isin(recording_indices, windows.recording)].reset_index(drop=True)


def _build_window_table(state: np.ndarray, suspects: pd.DataFrame) -> pd.DataFrame:
    """Return the table's columns for each window, and in row -1 for the uncovered samples."""
    table = pd.DataFrame(
        {name: state[name] for name in ("label", "author", "confidence", "reason")}
    )
    suspects = suspects[state["author"][suspects.index] == GIVEN]
    table["suspect"] = table.index.isin(suspects.index)
    table.loc[suspects.index, "reason"] = [
        f"{likelier!r} is likelier: {reason}"
        for likelier, reason in zip(suspects["likelier"], suspects["reason"], strict=True)
    ]
    # A rejection only excludes a class, so the window still needs a label.
    needs_label = np.isin(state["priority"], (0, PRIORITIES["reject"]))
    table["status"] = np.select(
        [needs_label | table["suspect"], state["author"] == MODEL, state["author"] == GIVEN],
        [_OPEN, _PROPOSED, _TRUSTED],
        _DECIDED,
    )
    uncovered = {"reason": "no window of this review covers it", "suspect": False}
    return pd.concat([table, pd.DataFrame(uncovered | {"status": _DECIDED}, index=[-1])])


def describe_windows(windows: Windows, indices: np.ndarray) -> str:
    """Describe the windows at ``indices``, as in "4 windows of pump.wav (6 to 10 s)"."""
    count_text = format_count(len(indices), "window")
    recording_indices = np.unique(windows.recording[indices])
    if len(recording_indices) != 1:
        return f"{count_text} of {format_count(len(recording_indices), 'recording')}"
    name = get_recording_name(windows, recording_indices[0])
    if len(indices) == np.sum(windows.recording == recording_indices[0]):
        return f"{name} ({count_text})"
    start, stop = windows.start[indices].min(), windows.start[indices].max() + windows.length
    return f"{count_text} of {name} ({start / windows.fs:.4g} to {stop / windows.fs:.4g} s)"


def _describe_entry(applied: AppliedEntry, windows: Windows) -> str:
    if applied.action == "retrain":
        return "Retrained the model with your changes."
    previous = applied.previous_state
    is_changed = previous["label"] != applied.labels
    if applied.action == "step":
        return _describe_step(applied, is_changed, windows)
    target = describe_windows(windows, applied.indices)
    old_labels, new_labels = _describe_labels(previous["label"]), _describe_labels(applied.labels)
    if applied.action == "accept":
        return f"Accepted {new_labels} for {target}."
    if applied.action == "reject":
        return f"Rejected {old_labels} for {target}."
    if applied.is_merge:
        return f"Merged {old_labels} into {new_labels}: {target}."
    if applied.action == "rename":
        return f"Renamed {old_labels} to {new_labels}: {target}."
    if not is_changed.any():
        return f"Confirmed {new_labels} for {target}."
    text = f"Changed {target} from {old_labels} to {new_labels}."
    if overwritten_count := np.sum(is_changed & (previous["author"] == GIVEN)):
        text += f" That overwrote {format_count(overwritten_count, 'given label')}."
    return text


def _describe_step(applied: AppliedEntry, is_changed: np.ndarray, windows: Windows) -> str:
    has_new_label = is_changed & pd.notna(applied.labels)
    text = "The model's step assigned no new label"
    if has_new_label.any():
        target = describe_windows(windows, applied.indices[has_new_label])
        labels = _describe_labels(applied.labels[has_new_label])
        text = f"The model's step labelled {target}: {labels}"
    if unlabeled_count := np.sum(pd.isna(applied.labels)):
        text += f"; it left {format_count(unlabeled_count, 'window')} unlabeled"
    return f"{text}."


def _describe_labels(labels: np.ndarray) -> str:
    """Return the quoted label if ``labels`` are all equal, else the most frequent with counts."""
    names = pd.Series([UNLABELED if label is None else repr(label) for label in labels])
    counts = names.value_counts()
    if len(counts) == 1:
        return counts.index[0]
    items = [f"{name} ({count:,})" for name, count in counts.head(_MAX_DESCRIBED_LABELS).items()]
    if len(counts) > _MAX_DESCRIBED_LABELS:
        items.append(f"{len(counts) - _MAX_DESCRIBED_LABELS} more")
    return f"{', '.join(items[:-1])} and {items[-1]}"
