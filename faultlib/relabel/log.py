"""The label log: an append-only JSON Lines file with one entry per step or decision.

In order: the schema of an entry; the file (`LabelLog`); and the replay of entries into each
window's state (`LabelHistory`). Entries refer to windows through a `SpanIndex`.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from faultlib.core.files import to_json_value
from faultlib.core.labels import UNKNOWN, get_classes, is_labeled
from faultlib.core.runtime import is_headless
from faultlib.core.validation import InputError, validate_format_version
from faultlib.relabel.coverage import DecisionKey, Fragment, add_fragment, find_merged_decisions
from faultlib.relabel.log_migration import LogMigration
from faultlib.relabel.provenance import ACCEPTED, GIVEN, MODEL, PERSON
from faultlib.relabel.relabeling import Step, build_type_table
from faultlib.relabel.spans import SpanIndex

FORMAT_VERSION = 4
# Older entries identify a recording by its digest, and lack these fields.
_FIRST_IDENTITY_FORMAT = 4
_IDENTITY_FIELDS = ("excluded", "names")
_LOCK_TIMEOUT_S = 10
_LINE_PREFIX = b'{"format":'
# Number of bytes before the read offset that are compared to detect a rewritten file. They contain
# the last entry's id or, if that entry is longer, the end of its spans.
_TAIL_SIZE = 4096

# By action. Where windows overlap, the highest priority decides. A rejection overrules only the
# model, and accepting a whole class is less specific than labelling a window.
PRIORITIES = {"step": 1, "reject": 2, GIVEN: 3, "accept": 4, "label": 5}
_DECISION_REASONS = {
    "label": "decided by a person",
    "reject": "a person rejected the model's label",
}
_STATE_DTYPE = np.dtype(
    [
        ("label", object),
        ("author", object),
        ("priority", int),  # 0 if undecided
        ("sequence", int),  # 1-based number of the entry that set the priority, or 0
        ("decision_id", object),  # id of the last entry in which a person changed the window
        ("confidence", float),  # NaN unless the label is the model's
        ("reason", object),
        ("is_edited", bool),  # whether a person changed the label since the model was fitted
    ]
)

LogEntry = dict[str, Any]
# A description of the valid values, and their predicate.
_Constraint = tuple[str, Callable[[Any], bool]]
# By field name: a constraint or, for a list of objects, their schema.
_Schema = Mapping[str, "_Constraint | _Schema"]


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


def _is_label(value: Any) -> bool:
    return _is_string(value) and value.strip().lower() not in ("", UNKNOWN)


def _is_span(value: Any) -> bool:
    match value:
        case [int() as start, int() as stop]:
            return 0 <= start <= stop < 2**62
    return False


def _is_list_of(predicate: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list) and all(map(predicate, value))


def _is_dict_of(predicate: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, dict) and all(map(predicate, value.values()))


_STRING: _Constraint = "a string", _is_string
_STRINGS: _Constraint = "a list of strings", lambda value: _is_list_of(_is_string, value)
_SPANS: _Constraint = (
    "a list of [start, stop] for each recording",
    lambda value: _is_dict_of(lambda spans: _is_list_of(_is_span, spans), value),
)
_STRING_MAP: _Constraint = "an object of strings", lambda value: _is_dict_of(_is_string, value)
_INTEGER: _Constraint = "an integer", lambda value: isinstance(value, int)
_SELECTION = {"spans": _SPANS, "excluded": _SPANS}
_DECISION_SCHEMA: _Schema = {
    "labels": {
        "label": ("a label or null", lambda value: value is None or _is_label(value)),
        **_SELECTION,
    },
    "names": _STRING_MAP,
}
_ALIAS_SCHEMA: _Schema = {
    "digest": _STRING,
    "channels": _STRING_MAP,
    "step": ("a positive number", lambda value: isinstance(value, int | float) and 0 < value < 1e9),
    **dict.fromkeys(("start", "stop", "hop"), _INTEGER),
}
_STEP_SCHEMA: _Schema = {
    "retrained": ("true or false", lambda value: isinstance(value, bool)),
    "recordings": _STRINGS,
    "looks_like": _STRING_MAP,
    "labels": {
        "label": ("a label", _is_label),
        "confidence": ("a number or null", lambda value: isinstance(value, int | float | None)),
        "reason": _STRING,
        **_SELECTION,
    },
    "doubtful": {"reason": _STRING, **_SELECTION},
    "suspects": {"given": _STRING, "likelier": _STRING, "reason": _STRING, **_SELECTION},
}
_ACTION_SCHEMAS: dict[str, _Schema] = {
    "step": _STEP_SCHEMA,
    **dict.fromkeys(("label", "accept", "reject", "rename"), _DECISION_SCHEMA),
    "retrain": {"labels": _SELECTION},
    "migrate": {"aliases": _ALIAS_SCHEMA},
    "undo": {"undoes": _STRINGS},
}
_HEADER_SCHEMA: _Schema = {
    "format": (
        f"1 to {FORMAT_VERSION}",
        lambda value: type(value) is int and 1 <= value <= FORMAT_VERSION,
    ),
    "id": _STRING,
    "time": _STRING,
    "author": _STRING,
    "action": (
        f"one of {', '.join(_ACTION_SCHEMAS)}",
        lambda value: value in list(_ACTION_SCHEMAS),
    ),
}


def _validate_entry(entry: Any) -> None:
    """Raise a ValueError that names the first missing or invalid field of ``entry``."""
    _validate_fields(entry, _HEADER_SCHEMA)
    ignored = _IDENTITY_FIELDS if entry["format"] < _FIRST_IDENTITY_FORMAT else ()
    _validate_fields(entry, _ACTION_SCHEMAS[entry["action"]], ignored)


def _validate_fields(value: Any, schema: _Schema, ignored: tuple[str, ...] = ()) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{value!r:.40} is not a JSON object")
    for name, constraint in schema.items():
        if name in ignored:
            continue
        if name not in value:
            raise ValueError(f"the field {name!r} is missing")
        if isinstance(constraint, tuple):
            expected, predicate = constraint
            if not predicate(value[name]):
                raise ValueError(f"{name!r} is {value[name]!r:.40}; expected {expected}")
        elif isinstance(value[name], list):
            for item in value[name]:
                _validate_fields(item, constraint, ignored)
        else:
            raise ValueError(f"{name!r} is {value[name]!r:.40}; expected a list")


@dataclass(frozen=True)
class _ReadCursor:
    """The byte ``offset`` up to which a file was read, with its ``tail`` and ``stat`` then."""

    offset: int = 0
    newline_count: int = 0
    tail: bytes = b""
    stat: os.stat_result | None = None

    def is_valid(self, file: BinaryIO, stat: os.stat_result) -> bool:
        """Whether ``file`` is the same file, and has only been appended to since."""
        if self.stat is None or not self.offset:
            return True
        is_rewritten = (
            stat.st_size <= self.stat.st_size and stat.st_mtime_ns != self.stat.st_mtime_ns
        )
        file.seek(self.offset - len(self.tail))
        has_same_tail = file.read(len(self.tail)) == self.tail
        return has_same_tail and os.path.samestat(stat, self.stat) and not is_rewritten


class LabelLog:
    """A log file. If ``path`` is None or ``read_only`` is set, new entries stay in memory."""

    def __init__(self, path: str | PathLike[str] | None, *, read_only: bool = False) -> None:
        self.path = None if path is None else Path(path).expanduser().resolve()
        if self.path and self.path.is_dir():
            raise InputError(
                f"log is the directory {self.path}; pass a file path, such as labels.jsonl."
            )
        # A headless run is unattended, so it replays decisions and records none.
        self._output_path = None if read_only or is_headless() else self.path
        self._entries: list[LogEntry] = []
        self._unsaved_entries: list[LogEntry] = []
        self._cursor = _ReadCursor()

    def read_entries(self) -> list[LogEntry]:
        """Return all entries, including those of other kernels. Only new lines are parsed.

        The same list object is extended and returned, unless the file was replaced, truncated or
        removed.
        """
        if self.path and self.path.exists():
            with self.path.open("rb") as file:
                self._read_new_lines(file)
        elif self._cursor.offset:
            self._entries = self._unsaved_entries.copy()
            self._cursor = _ReadCursor()
        return self._entries

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other writers, so that a read and the following append are atomic."""
        if self._output_path is None:
            yield
            return
        self._output_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(f"{self.path}.lock", timeout=_LOCK_TIMEOUT_S):
                yield
        except Timeout as error:
            raise InputError(
                f"Timed out after {_LOCK_TIMEOUT_S} s waiting for the lock on {self.path}, so the "
                "decision was not recorded. Close the program that holds the lock, and retry."
            ) from error

    def append_entry(self, author: str, action: str, **fields: Any) -> str:
        """Append an entry, fsync the file, and return the entry's id. Requires `acquire_lock`."""
        entry_id = uuid4().hex
        time = datetime.now(UTC).isoformat(timespec="seconds")
        header = {"format": FORMAT_VERSION, "id": entry_id, "time": time}
        line = json.dumps(
            header | {"author": author, "action": action} | fields, default=to_json_value
        )
        # One invalid line would make the whole log unreadable.
        entry = json.loads(line)
        _validate_entry(entry)
        if self._output_path is None:
            self._unsaved_entries.append(entry)
            self._entries.append(entry)
            return entry_id
        with self._output_path.open("a+b") as file:
            self._read_new_lines(file)
            file.truncate(self._cursor.offset)
            if self._cursor.tail[-1:] not in (b"", b"\n"):
                line = "\n" + line
            file.write(line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        return entry_id

    def _read_new_lines(self, file: BinaryIO) -> None:
        stat = os.fstat(file.fileno())
        is_append_only = self._cursor.is_valid(file, stat)
        cursor = self._cursor if is_append_only else _ReadCursor()
        file.seek(cursor.offset)
        content = file.read(stat.st_size - cursor.offset)
        last_line = content.rpartition(b"\n")[2]
        if _is_truncated(last_line):  # its write never returned, so no recorded decision is lost
            content = content.removesuffix(last_line)
        lines = enumerate(content.split(b"\n"), start=cursor.newline_count + 1)
        entries = [self._parse_line(line, number) for number, line in lines if line.strip()]
        if is_append_only:
            self._entries += entries
        else:
            self._entries = entries + self._unsaved_entries
        self._cursor = _ReadCursor(
            offset=cursor.offset + len(content),
            newline_count=cursor.newline_count + content.count(b"\n"),
            tail=(cursor.tail + content)[-_TAIL_SIZE:],
            stat=stat,
        )

    def _parse_line(self, line: bytes, line_number: int) -> LogEntry:
        try:
            entry = json.loads(line)
            if isinstance(entry, dict) and isinstance(entry.get("format"), int):
                validate_format_version(self.path, entry["format"], FORMAT_VERSION)
            _validate_entry(entry)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"{self.path}, line {line_number}, is not a valid log entry ({error}). Correct or "
                "remove that line, or pass another file as log."
            ) from error
        return entry


def _is_truncated(line: bytes) -> bool:
    """Whether ``line`` is the incomplete beginning of an entry."""
    try:
        json.loads(line)
    except ValueError:
        return _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)])
    return False


@dataclass(frozen=True, eq=False)
class AppliedEntry:
    """A log entry that is in effect, with the state that is needed to revert it.

    Attributes
    ----------
    entry : dict
    indices, labels : arrays
        The sorted windows that the entry labels, and their labels afterwards.
    is_merge : bool
        Whether it renames a type to a label that was already in use.
    modified_indices, saved_state : arrays
        All windows whose state it modified, sorted, and their previous state.
    saved_fitted_labels : array, (window,)
        The previous `LabelHistory.fitted_labels`.
    """

    entry: LogEntry
    indices: np.ndarray
    labels: np.ndarray
    is_merge: bool
    modified_indices: np.ndarray
    saved_state: np.ndarray
    saved_fitted_labels: np.ndarray

    @property
    def action(self) -> str:
        """The entry's ``action`` field."""
        return self.entry["action"]

    @property
    def previous_state(self) -> np.ndarray:
        """The state of the windows at ``indices`` before the entry."""
        return self.saved_state[np.searchsorted(self.modified_indices, self.indices)]


@dataclass(frozen=True)
class _Checkpoint:
    """The state before ``entry`` was replayed, whether or not it then applied to a window.

    ``fragments`` has those of the windows whose fragments it changed. ``merged_decisions`` are the
    decisions with which it covers a window.
    """

    entry: LogEntry
    applied_count: int
    fragments: dict[int, tuple[Fragment, ...]] = field(default_factory=dict)
    merged_decisions: set[DecisionKey] = field(default_factory=set)


class LabelHistory:
    """The state that results from a log's entries, updated incrementally.

    Applying an entry takes time in proportion to its size. An undo replays only later entries.
    ``provenance`` is the result of `read_provenance` for ``given_labels``.

    Attributes
    ----------
    state : structured array, (window,)
        Has the fields of ``_STATE_DTYPE``.
    given_classes : list of str
        The classes that have a given label before the first entry.
    fitted_labels : array, (window,)
        The labels at the last retraining.
    steps : list of Step
    applied : list of AppliedEntry
        The entries in effect. Those about other data sets, which may share the log, are skipped.
    """

    def __init__(
        self,
        span_index: SpanIndex,
        migration: LogMigration,
        given_labels: np.ndarray,
        provenance: pd.DataFrame,
    ) -> None:
        is_given = is_labeled(given_labels)
        self.state = np.zeros(len(given_labels), _STATE_DTYPE)
        self.state["label"] = given_labels
        self.state["decision_id"] = None
        self.state["author"] = None
        self.state["author"][is_given] = GIVEN
        self.state["priority"][is_given] = PRIORITIES[GIVEN]
        self.state["confidence"] = np.nan
        self.state["reason"] = np.where(is_given, "came with the data", "no step yet")
        # A model's exported label keeps the priority of a given one, so no step revises it.
        for column, values in provenance[provenance["author"].isin((MODEL, ACCEPTED))].items():
            self.state[column][values.index] = values
        self.given_classes = get_classes(given_labels[self.state["author"] == GIVEN])
        self._initial_classes = get_classes(given_labels)
        self.fitted_labels = given_labels
        self.steps: list[Step] = []
        self.applied: list[AppliedEntry] = []
        self._unmatched: dict[str, list[tuple[str, str | None, str]]] = {}  # key, label, name
        self._fragments: dict[int, tuple[Fragment, ...]] = {}  # by window
        self._checkpoints: list[_Checkpoint] = []
        self._checkpoint_indices: dict[str, int] = {}  # by entry id
        self._span_index = span_index
        self._migration = migration
        self._applied_indices: dict[str, int] = {}  # by entry id, the index in `applied`
        self._undone_ids: set[str] = set()
        self._entries: list[LogEntry] = []
        self._replayed_count = 0

    def __contains__(self, entry_id: str) -> bool:
        return entry_id in self._applied_indices

    @property
    def last(self) -> AppliedEntry | None:
        """The latest entry in effect."""
        return self.applied[-1] if self.applied else None

    def list_unmatched(self) -> list[tuple[str, str | None, str]]:
        """Return the entry id, label and recording name wherever a decision matches no window.

        An older format has no names, so the start of a key may stand for one.
        """
        merged = {key for checkpoint in self._checkpoints for key in checkpoint.merged_decisions}
        return [
            (entry_id, label, name)
            for entry_id, items in self._unmatched.items()
            for key, label, name in items
            if (entry_id, key) not in merged
        ]

    def find_channel_conflicts(self) -> np.ndarray:
        """Return the indices of the windows whose channels a person has given different labels."""
        labels: dict[int, dict[str, str | None]] = defaultdict(dict)  # by window and channel id
        for applied in self.applied:
            if applied.action in ("label", "accept", "rename"):
                for group in self._convert_entry(applied.entry)["labels"]:
                    for key, indices in self._span_index.find_windows_by_key(group).items():
                        for index in indices:
                            channel_ids = self._span_index.get_common_channels(key, index)
                            labels[index] |= dict.fromkeys(channel_ids, group["label"])
        return np.array([index for index in labels if len(set(labels[index].values())) > 1], int)

    def get_entries_since(self, entry_id: str) -> list[AppliedEntry]:
        """Return the applied entry with ``entry_id``, and all later ones."""
        return self.applied[self._applied_indices[entry_id] :]

    def list_types(self) -> list[tuple[str, str | None]]:
        """Return each type's original and current name, in order of first appearance."""
        original_names = self._initial_classes.copy()
        type_indices = {label: index for index, label in enumerate(original_names)}
        for applied in self.applied:
            if applied.action == "rename" and not applied.is_merge and len(applied.indices):
                old_name = applied.previous_state["label"][0]
                type_indices[applied.labels[0]] = type_indices.pop(old_name)
            for label in sorted(set(applied.labels) - {None, *type_indices}):
                type_indices[label] = len(original_names)
                original_names.append(label)
        current_names = {index: label for label, index in type_indices.items()}
        return [(name, current_names.get(index)) for index, name in enumerate(original_names)]

    def replay_entries(self, entries: list[LogEntry]) -> int:
        """Apply the new items of ``entries``, which is the result of `LabelLog.read_entries`.

        Returns the number of applied entries that are no longer in the log.
        """
        lost_count = 0
        if entries is not self._entries:  # the file was replaced, so replay from its start
            lost_count = len(self._applied_indices.keys() - {entry["id"] for entry in entries})
            self._roll_back(0)
            self._entries = entries
            self._replayed_count = 0
            self._undone_ids = set()
        new_entries = entries[self._replayed_count :]
        first_undone = len(self._checkpoints)
        for entry in new_entries:
            if entry["action"] == "undo":
                self._undone_ids.update(entry["undoes"])
                for entry_id in entry["undoes"]:
                    index = self._checkpoint_indices.get(entry_id, first_undone)
                    first_undone = min(first_undone, index)
            elif entry["action"] == "migrate":
                self._migration.add_aliases(entry["aliases"])
        for entry in self._roll_back(first_undone) + new_entries:
            if entry["action"] not in ("undo", "migrate") and entry["id"] not in self._undone_ids:
                self._apply_entry(entry)
        self._replayed_count = len(entries)
        return lost_count

    def _roll_back(self, start: int) -> list[LogEntry]:
        """Revert the entries from the checkpoint at index ``start``, and return them."""
        reverted = self._checkpoints[start:]
        for checkpoint in reversed(reverted):
            self._revert_applied(checkpoint.applied_count)
            self._fragments |= checkpoint.fragments
            entry_id = checkpoint.entry["id"]
            if self._checkpoint_indices.get(entry_id, -1) >= start:
                del self._checkpoint_indices[entry_id]
                self._unmatched.pop(entry_id, None)
        del self._checkpoints[start:]
        return [checkpoint.entry for checkpoint in reverted]

    def _revert_applied(self, start: int) -> None:
        for applied in reversed(self.applied[start:]):
            self.state[applied.modified_indices] = applied.saved_state
            self.fitted_labels = applied.saved_fitted_labels
            if self._applied_indices.get(applied.entry["id"], -1) >= start:
                del self._applied_indices[applied.entry["id"]]
            if applied.action == "step":
                self.steps.pop()
        del self.applied[start:]

    def _convert_entry(self, entry: LogEntry) -> LogEntry:
        is_old = entry["format"] < _FIRST_IDENTITY_FORMAT
        return self._migration.convert_entry(entry) if is_old else entry

    def _apply_entry(self, logged_entry: LogEntry) -> None:
        entry = self._convert_entry(logged_entry)
        action, state = entry["action"], self.state
        is_step = action == "step"
        # The windows that a step leaves unlabeled are groups without a label.
        groups = entry["labels"] + entry["doubtful"] if is_step else entry["labels"]
        self._checkpoint_indices.setdefault(entry["id"], len(self._checkpoints))
        self._checkpoints.append(_Checkpoint(logged_entry, len(self.applied)))
        first_groups, unmatched = self._match_groups(groups)
        if action not in ("step", "retrain"):
            first_groups |= self._merge_fragments(entry, first_groups)
            self._unmatched[entry["id"]] = [
                (key, groups[index]["label"], entry["names"].get(key, key[:12]))
                for index, key in unmatched
            ]
        indices, group_indices = _sort_matches(first_groups)
        if is_step:
            if not any(map(self._span_index.match_key, entry["recordings"])):
                return
        elif len(indices) == 0:
            return
        is_modifiable = _is_modifiable(entry, state[indices])
        indices, group_indices = indices[is_modifiable], group_indices[is_modifiable]
        labels = _get_field(groups, "label")[group_indices]
        retrains = action == "retrain" or (is_step and entry["retrained"])
        modified = np.union1d(indices, np.flatnonzero(state["is_edited"])) if retrains else indices
        is_merge = action == "rename" and any(label in state["label"] for label in set(labels))
        self._applied_indices.setdefault(entry["id"], len(self.applied))
        self.applied.append(
            AppliedEntry(
                logged_entry,
                indices,
                labels,
                is_merge,
                modified,
                state[modified],
                self.fitted_labels,
            )
        )

        if is_step:
            table = _decode_table(groups, indices, group_indices, "label", "confidence", "reason")
            self._apply_step(entry, table)
        else:
            self._apply_decision(entry, indices, labels)
        if action in PRIORITIES:
            state["sequence"][indices] = len(self.applied)
        if retrains:
            self.fitted_labels = state["label"].copy()
            state["is_edited"] = False

    def _apply_step(self, entry: LogEntry, table: pd.DataFrame) -> None:
        state = self.state
        table = table.astype({"confidence": float})
        labeled = table.dropna(subset="label")
        # A repeated label gets its new confidence and reason, but does not count as a change.
        changes = labeled[labeled["label"] != state["label"][labeled.index]]
        doubtful = table["reason"].drop(labeled.index)
        for column in table:
            state[column][table.index] = table[column]
        state["author"][labeled.index] = MODEL
        state["priority"][labeled.index] = PRIORITIES["step"]
        state["author"][doubtful.index] = None
        state["priority"][doubtful.index] = 0

        new_types = build_type_table(entry["looks_like"], changes)
        groups = entry["suspects"]
        matches = _sort_matches(self._match_groups(groups)[0])
        suspects = _decode_table(groups, *matches, "given", "likelier", "reason")
        number = len(self.steps) + 1
        self.steps.append(Step(number, changes, new_types, doubtful, suspects, entry["retrained"]))

    def _apply_decision(self, entry: LogEntry, indices: np.ndarray, labels: np.ndarray) -> None:
        action, state = entry["action"], self.state
        state["is_edited"][indices] |= state["label"][indices] != labels
        state["label"][indices] = labels
        state["decision_id"][indices] = entry["id"]
        if action in PRIORITIES:  # a renamed label keeps its author
            state["author"][indices] = ACCEPTED if action == "accept" else PERSON
            state["priority"][indices] = PRIORITIES[action]
        if action in _DECISION_REASONS:
            state["confidence"][indices] = np.nan
            state["reason"][indices] = _DECISION_REASONS[action]

    def _match_groups(
        self, groups: list[dict[str, Any]]
    ) -> tuple[dict[int, int], list[tuple[int, str]]]:
        """Return by window the index of the first of ``groups`` that refers to it.

        The second result has the group index and the key of each recording without a match.
        """
        first_groups: dict[int, int] = {}
        unmatched = []
        for group_index, group in reversed(list(enumerate(groups))):
            for key, indices in self._span_index.find_windows_by_key(group).items():
                first_groups |= dict.fromkeys(indices, group_index)
                if not indices:
                    unmatched.append((group_index, key))
        return first_groups, unmatched

    def _merge_fragments(self, entry: LogEntry, matched: Mapping[int, int]) -> dict[int, int]:
        """Record what a decision covers of the windows that are not in ``matched``.

        Returns the group index by window, where it covers half together with earlier decisions.
        """
        checkpoint, merged = self._checkpoints[-1], {}
        for index in self._fragments.keys() & matched.keys():
            checkpoint.fragments[index] = self._fragments.pop(index)
        for group_index, group in enumerate(entry["labels"]):
            decision = entry["action"], group["label"]
            for key, spans in group["spans"].items():
                excluded = set(map(tuple, group["excluded"].get(key, ())))
                for index, start, stop in self._span_index.find_overlaps(key, spans):
                    if (
                        index in matched
                        or (bounds := self._span_index.get_bounds(index)) in excluded
                    ):
                        continue
                    length = bounds[1] - bounds[0]
                    is_short = stop - start < length - 1  # resampling rounds the bounds
                    overlap = max(start, bounds[0]), min(stop, bounds[1])
                    fragment = Fragment(*overlap, is_short, decision, (entry["id"], key))
                    previous = self._fragments.get(index, ())
                    checkpoint.fragments.setdefault(index, previous)
                    self._fragments[index] = add_fragment(previous, fragment)
                    if decisions := find_merged_decisions(self._fragments[index], length):
                        checkpoint.merged_decisions.update(decisions)
                        merged[index] = group_index
        return merged


def _sort_matches(first_groups: Mapping[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted windows of ``first_groups``, and each one's group index."""
    pairs = np.array(sorted(first_groups.items()), dtype=int).reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1]


def _get_field(groups: list[dict[str, Any]], name: str) -> np.ndarray:
    return np.array([group.get(name) for group in groups], dtype=object)


def _decode_table(
    groups: list[dict[str, Any]], indices: np.ndarray, group_indices: np.ndarray, *columns: str
) -> pd.DataFrame:
    """Invert `SpanIndex.encode_table`, given the result of `_sort_matches`."""
    values = {name: _get_field(groups, name)[group_indices] for name in columns}
    return pd.DataFrame(values, pd.Index(indices, name="window"), dtype=object)


def has_author(state: np.ndarray, *authors: str) -> np.ndarray:
    """Return a mask of the windows whose label is by one of ``authors``."""
    return np.any([state["author"] == author for author in authors], axis=0)


def is_assignable(state: np.ndarray) -> np.ndarray:
    """Return a mask of the windows that a step may label: not given, nor decided by a person."""
    return (state["priority"] <= PRIORITIES["step"]) & pd.isna(state["decision_id"])


def _is_modifiable(entry: LogEntry, state: np.ndarray) -> np.ndarray:
    """Return a mask of the windows that ``entry`` may modify.

    Under other window settings, its spans may cover windows that it did not originally refer to.
    """
    action = entry["action"]
    if action == "step":  # in format 1, a step never revises an earlier one
        return state["priority"] == 0 if entry["format"] == 1 else is_assignable(state)
    if action in ("accept", "reject"):
        return has_author(state, MODEL, ACCEPTED)
    if action == "rename":
        return is_labeled(state["label"]) & ~has_author(state, GIVEN)
    return np.full(len(state), action == "label")
