"""Labels: validation, normalization, the slash-separated hierarchy, and bearing parts."""

import re
from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.validation import InputError

NORMAL = "normal"
FAULT = "fault"
UNKNOWN = "unknown"
UNLABELED = "unlabeled"
PARTS = ("inner", "outer", "ball", "cage")


def validate_label(value: Any) -> str | None:
    """Return ``value`` as a label, or None if it is None, NaN or blank."""
    if not isinstance(value, str):
        if pd.api.types.is_scalar(value) and pd.isna(value):
            return None
        raise InputError(
            f"A label is {value!r}, but labels are strings, such as 'normal' or 'inner'. "
            "Name each class, and use None for a missing label."
        )
    if value.strip().lower() == UNKNOWN:
        raise InputError(
            f"The label {value!r} is reserved for a model that abstains. "
            "Leave the label empty if it is not known."
        )
    return str(value) if value.strip() else None


def validate_labels(values: Any, window_count: int) -> np.ndarray:
    """Return a new object array with one label or None per window."""
    labels = validate_label_shape(values, window_count)
    return np.array([validate_label(label) for label in labels], dtype=object)


def validate_label_shape(values: Any, window_count: int) -> np.ndarray:
    """Return ``values``, of any element type, as an object array of shape (window_count,)."""
    labels = np.asarray(values, dtype=object)
    if labels.shape != (window_count,):
        raise InputError(
            f"The labels have shape {labels.shape}, but there are {window_count} windows. "
            "Pass one label for each window, with None for a missing label."
        )
    return labels


def is_labeled(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the entries of ``labels`` that are not missing."""
    return pd.notna(labels)


def get_classes(labels: np.ndarray) -> list[str]:
    """Return the distinct labels, sorted."""
    return sorted(set(labels[is_labeled(labels)]))


def is_normal(label: str) -> bool:
    """Return whether ``label`` is ``normal`` or nested under it."""
    return label.split("/")[0].strip().lower() == NORMAL


def normalize_label(text: str) -> str:
    """Return ``text`` in lower case, with forward slashes and collapsed whitespace."""
    levels = text.lower().replace("\\", "/").split("/")
    return "/".join(" ".join(level.split()) for level in levels if level.strip())


def match_label_spelling(text: str, classes: Iterable[str]) -> str:
    """Normalize ``text``, keeping the spelling in ``classes`` of its longest matching prefix.

    >>> match_label_spelling("pitting / INNER", ["Pitting/Inner"])
    'Pitting/Inner'
    >>> match_label_spelling("PITTING/Outer ", ["Pitting/Inner"])
    'Pitting/outer'
    """
    classes = sorted(classes)
    if text in classes:
        return text
    spellings: dict[str, str] = {}
    for label in classes:
        for prefix in _list_prefixes(label):
            # If several spellings are in use, the normalized one takes precedence.
            key = normalize_label(prefix)
            if prefix == key or key not in spellings:
                spellings[key] = prefix
    normalized = normalize_label(text)
    for prefix in reversed(_list_prefixes(normalized)):
        if spellings.get(prefix):
            return spellings[prefix] + normalized.removeprefix(prefix)
    return normalized


def _list_prefixes(label: str) -> list[str]:
    """Return ["a", "a/b", "a/b/c"] for "a/b/c"."""
    levels = label.split("/")
    return ["/".join(levels[:depth]) for depth in range(1, len(levels) + 1)]


def parse_user_label(text: Any, classes: Iterable[str]) -> str | None:
    """Convert user input to a label spelled as in ``classes``; None if blank or ``unlabeled``."""
    if validate_label(text) is None or normalize_label(text) in (UNLABELED, "unlabelled"):
        return None
    if not normalize_label(text):
        raise InputError(f"The label {text!r} has no name in it. Enter one, such as 'outer'.")
    return validate_label(match_label_spelling(text, classes))


def count_levels(classes: Any) -> int:
    """Return the depth of the hierarchy of ``classes``, with normal-or-fault as level 1."""
    return 2 + max(label.count("/") for label in classes)


def get_labels_at_level(labels: Any, level: int) -> np.ndarray:
    """Return each label's ancestor at ``level``. A label with fewer levels is unchanged.

    >>> [get_labels_at_level(["surface damage/inner"], level)[0] for level in (1, 2, 3, 4)]
    ['fault', 'surface damage', 'surface damage/inner', 'surface damage/inner']
    """

    def get_ancestor(label: str | None) -> str | None:
        if not label:
            return label
        if level == 1:
            return NORMAL if is_normal(label) else FAULT
        return "/".join(label.split("/")[: level - 1])

    return np.array([get_ancestor(label) for label in labels], dtype=object)


def tokenize_label(label: str) -> list[str]:
    """Return the lower-case alphabetic words of ``label``."""
    return re.findall("[a-z]+", label.lower())


def parse_parts(label: str) -> list[str]:
    """Return the bearing parts that ``label`` names, in the order of `PARTS`.

    >>> parse_parts("drive end/Outer race+inner")
    ['inner', 'outer']
    """
    words = tokenize_label(label)
    return [part for part in PARTS if part in words]


def join_parts(parts: Iterable[str]) -> str:
    """Return the canonical label of a compound fault, independent of the order of ``parts``.

    >>> join_parts(["outer", "inner"])
    'inner+outer'
    """
    names = set(parts)
    bearing_parts = [part for part in PARTS if part in names]
    return "+".join(bearing_parts + sorted(names - set(PARTS)))


def generate_new_type_name(existing_labels: Iterable[str]) -> str:
    """Return the first of "new type 1", "new type 2", ... that is no existing label's leaf."""
    leaves = {label.rpartition("/")[2] for label in existing_labels}
    names = (f"new type {number}" for number in count(1))
    return next(name for name in names if name not in leaves)


def is_new_type(label: str) -> bool:
    """Return whether the leaf of ``label`` comes from `generate_new_type_name`."""
    return label.rpartition("/")[2].startswith("new type ")
