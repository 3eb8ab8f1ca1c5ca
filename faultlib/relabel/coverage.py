"""Decisions that cover a window only together, after the windows have become longer."""

from collections.abc import Iterable
from typing import NamedTuple

# An entry's id, and one of its keys.
DecisionKey = tuple[str, str]


class Fragment(NamedTuple):
    """The samples ``start`` to ``stop`` of a window, which a decision covers by less than half.

    ``decision`` is the action and the label. ``is_short`` says that the decision's span is shorter
    than the window, so it was made under other window settings.
    """

    start: int
    stop: int
    is_short: bool
    decision: tuple[str, str | None]
    source: DecisionKey


def add_fragment(fragments: Iterable[Fragment], added: Fragment) -> tuple[Fragment, ...]:
    """Return the disjoint ``fragments`` with ``added``, which replaces what it overlaps."""
    remainders = []
    for fragment in fragments:
        if fragment.start < added.start:
            remainders.append(fragment._replace(stop=min(fragment.stop, added.start)))
        if fragment.stop > added.stop:
            remainders.append(fragment._replace(start=max(fragment.start, added.stop)))
    return (*remainders, added)


def find_merged_decisions(fragments: tuple[Fragment, ...], length: int) -> set[DecisionKey]:
    """Return the decisions that equal the last one, if they cover half of a window of ``length``.

    Without a short span, they are of overlapping windows, between which this one was not selected.
    """
    equal = [fragment for fragment in fragments if fragment.decision == fragments[-1].decision]
    covered_count = sum(fragment.stop - fragment.start for fragment in equal)
    if 2 * covered_count < length or not any(fragment.is_short for fragment in equal):
        return set()
    return {fragment.source for fragment in equal}
