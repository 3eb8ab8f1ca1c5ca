"""`InputError`, argument validation, and formatting for messages."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """Invalid input that the caller can correct. The message gives the value, limit and remedy.

    It is a subclass of ``ValueError``.

    Examples
    --------
    >>> import faultlib as fl
    >>> try:
    ...     fl.Bearing(2, element_diameter=8, pitch_diameter=39)
    ... except fl.InputError as error:
    ...     print(error)
    n_elements is 2; pass an integer of at least 3.
    """


def validate_positive(name: str, value: Any) -> float:
    """Return ``value`` as a float, if it is a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}; pass a finite number above 0.")
    return float(value)


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return ``value`` as an int, if it is an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}; pass an integer of at least {minimum}.")
    return int(value)


def validate_fraction(name: str, value: Any) -> float:
    """Return ``value`` as a float, if it is strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} is {value!r}; pass a fraction between 0 and 1, such as 0.25.")
    return float(value)


def validate_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise `InputError` unless ``value`` is in ``choices``."""
    if value not in list(choices):
        raise InputError(f"{name} is {value!r}; choose one of {format_list(choices)}.")


def validate_keywords(keywords: Iterable[str], names: Collection[str]) -> None:
    """Raise `InputError` for the first of ``keywords`` that is not in ``names``."""
    for keyword in keywords:
        if keyword not in names:
            similar = difflib.get_close_matches(keyword, names) or sorted(names)
            raise InputError(
                f"There is no keyword {keyword!r}; choose from {format_list(similar, len(names))}."
            )


def validate_type(value: Any, expected_type: Any, description: str) -> None:
    """Raise `InputError`, advising to pass ``description``, unless ``value`` has the type."""
    if not isinstance(value, expected_type):
        raise InputError(f"Got type {type(value).__name__}; pass {description}.")


def validate_format_version(path: object, version: int, max_version: int) -> None:
    """Raise `InputError` if the file at ``path`` has a format ``version`` from a later release."""
    if version > max_version:
        raise InputError(
            f"{path} has format {version}, and this faultlib reads up to {max_version}. "
            "Upgrade faultlib."
        )


def format_count(count: Any, noun: str) -> str:
    """Return ``count`` with ``noun`` in singular or plural, as in "1 file" and "2 classes"."""
    if count != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}"


def format_list(items: Iterable[Any], max_items: int = 12) -> str:
    """Return the comma-separated reprs of ``items``, truncated after ``max_items``."""
    # The repr of a numpy string includes its type.
    quoted = [repr(str(item) if isinstance(item, str) else item) for item in items]
    suffix = f" and {len(quoted) - max_items} more" if len(quoted) > max_items else ""
    return ", ".join(quoted[:max_items]) + suffix
