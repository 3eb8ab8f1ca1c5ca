"""The label log file: concurrent kernels, external edits and invalid entries."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import faultlib as fl
from tests.relabel.helpers import (
    get_assigned_label,
    get_state,
    open_review,
)


@pytest.fixture
def two_reviews(log_path):
    """Two reviews of one log that has two new types, and the name of one of the types."""
    first = open_review(log_path).run()
    return first, open_review(log_path), get_assigned_label(first, "outer")


def assert_rejected(log_path, pattern, action, *arguments):
    log_content = log_path.read_bytes()
    with pytest.raises(fl.InputError, match=pattern):
        action(*arguments)
    assert log_path.read_bytes() == log_content
    assert get_state(action.__self__) == get_state(open_review(log_path))


@pytest.mark.parametrize("second_action", [("accept",), ("reject",), ("rename", "other")])
@pytest.mark.parametrize("first_action", [("accept",), ("reject",), ("rename", "pit")])
def test_action_on_changed_type_is_rejected(log_path, two_reviews, second_action, first_action):
    first, second, name = two_reviews
    getattr(first, first_action[0])(name, *first_action[1:])
    assert_rejected(
        log_path, f"kernel.*{name}", getattr(second, second_action[0]), name, *second_action[1:]
    )


def test_rename_skips_window_relabeled_by_other_kernel(two_reviews):
    first, second, name = two_reviews
    index, *other_indices = np.flatnonzero(first.labels == name)
    first.label([index], "odd")
    second.rename(name, "pit")
    assert (second.labels[index], set(second.labels[other_indices])) == ("odd", {"pit"})


def test_rename_of_type_with_added_window_is_rejected(log_path, two_reviews):
    first, second, name = two_reviews
    first.label([0], name)
    assert_rejected(log_path, f"kernel.*{name}", second.rename, name, "pit")


def test_merge_into_removed_type_is_rejected(log_path, two_reviews):
    first, second, name = two_reviews
    first.rename(name, "pit")
    assert_rejected(
        log_path, f"kernel.*{name}", second.rename, get_assigned_label(second, "wear"), name
    )


def test_conflicting_label_is_rejected_once(log_path):
    first, second = open_review(log_path), open_review(log_path)
    first.run().label([3], "theirs")
    assert_rejected(log_path, "kernel.* 1 ", second.label, [3, 20], "mine")
    second.label([3, 20], "mine")
    first.label([3], "mine")
    assert first.labels[[3, 20]].tolist() == ["mine", "mine"]


def test_undo_targets_own_entries_then_inherited_ones(log_path):
    first, second = open_review(log_path), open_review(log_path)
    first.label([0], "a")
    second.label([1], "b")
    second.retrain()
    first.undo()
    assert first.labels[:2].tolist() == ["normal", "b"]
    assert_rejected(log_path, "undo", first.undo)
    open_review(log_path).undo()
    assert_rejected(log_path, "kernel", second.undo)
    assert second.labels[:2].tolist() == ["normal", "normal"]


def test_undo_of_inherited_entry_requires_it_to_be_last(log_path, two_reviews):
    first, second, _ = two_reviews
    first.label([0], "a")
    assert_rejected(log_path, "kernel", second.undo)


@pytest.mark.parametrize(
    "add_dependent", [lambda review: review.step(), lambda review: review.accept("pit")]
)
def test_undo_of_entry_with_dependents_is_rejected(log_path, two_reviews, add_dependent):
    first, second, name = two_reviews
    first.rename(name, "pit")
    add_dependent(second)
    assert_rejected(log_path, "kernel.*rename", first.undo)
    second.undo()
    first.undo()
    assert get_assigned_label(first, "outer") == name


def test_undo_of_step_keeps_later_manual_label(log_path):
    first, second = open_review(log_path), open_review(log_path)
    first.step()
    second.label([60], "b")
    first.undo()
    assert (first.steps, first.labels[60], first.labels[61]) == ([], "b", None)


def test_concurrent_step_is_rejected(log_path, monkeypatch):
    first, second = open_review(log_path), open_review(log_path)
    predict_proba = first.model.predict_proba

    def predict_after_other_step(windows):
        second.step()
        return predict_proba(windows)

    monkeypatch.setattr(first.model, "predict_proba", predict_after_other_step)
    with pytest.raises(fl.InputError, match=r"kernel.*step"):
        first.step()
    assert len(log_path.read_text().splitlines()) == len(first.steps) == 1


@pytest.mark.parametrize("seed", range(8))
def test_random_actions_of_two_kernels_match_full_replay(log_path, seed):
    rng = np.random.default_rng(seed)
    reviews = [open_review(log_path), open_review(log_path)]
    for _ in range(25):
        review = reviews[rng.integers(2)]
        label = rng.choice(review.new_types or ["inner"])
        name = rng.choice(["x", "y", "inner"])
        action, *arguments = [
            (review.step,),
            (review.retrain,),
            (review.undo,),
            (review.undo,),
            (review.label, rng.integers(10, 156, 2), name),
            (review.accept, label),
            (review.reject, label),
            (review.rename, label, name),
        ][rng.integers(8)]
        with suppress(fl.InputError):
            action(*arguments)
    reopened = open_review(log_path)
    for review in reviews:
        review.refresh()
        assert (get_state(review), review.stale) == (get_state(reopened), reopened.stale)


def test_concurrent_writers_lose_no_entry(log_path):
    reviews = [open_review(log_path) for _ in range(4)]

    def label_windows(kernel):
        for index in range(kernel, 40, 4):
            reviews[kernel].label([index], f"kernel {kernel}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(label_windows, range(4)))
    assert open_review(log_path).labels[:40].tolist() == [f"kernel {i % 4}" for i in range(40)]


@pytest.mark.parametrize("damage", ["truncated", "replaced", "emptied"])
def test_lost_entries_are_reported_once(log_path, tmp_path, damage):
    review, other = open_review(log_path), open_review(tmp_path / "other")
    for index in range(3):
        review.label([index], "mine")
        other.label([index + 10, index + 20], "theirs")
    content = {"truncated": log_path.read_bytes()[:-40], "emptied": b""}
    log_path.write_bytes(content.get(damage, (tmp_path / "other").read_bytes()))
    assert_rejected(log_path, log_path.name, review.label, [5], "new")
    review.label([5], "new")
    assert get_state(review) == get_state(open_review(log_path))
    assert review.labels[[2, 5]].tolist() == ["normal", "new"]


def test_review_follows_edited_or_removed_log(log_path):
    review = open_review(log_path)
    review.label([0], "bsll")
    log_path.write_text(log_path.read_text().replace("bsll", "ball"))
    review.label([1], "cage")
    assert review.labels[:2].tolist() == ["ball", "cage"]
    log_path.unlink()
    with pytest.raises(fl.InputError, match="2 decisions"):
        review.undo()
    assert review.new_types == []


def test_decision_and_undo_are_incremental(log_path, monkeypatch):
    open_review(log_path).run().label([3], "outer")
    step_line, label_line = log_path.read_text().splitlines()
    copies = [json.dumps(json.loads(label_line) | {"id": str(i)}) for i in range(300)]
    log_path.write_text("\n".join([step_line, *copies, ""]))
    review, parsed_lines, loads = open_review(log_path), [], json.loads
    (step,) = review.steps
    monkeypatch.setattr(json, "loads", lambda line: parsed_lines.append(line) or loads(line))
    review.label([5], "outer")
    review.undo()
    review.undo()
    # Each of the 3 new entries is parsed once before it is written, and once when it is read.
    assert len([line for line in parsed_lines if line]) == 6
    assert review.steps[0] is step  # a replay from the start would build a new object


def generate_invalid_entries(value):
    """Yield each copy of the JSON object `value` that has one missing or mistyped field."""
    for name, item in value.items():
        yield {key: value[key] for key in value if key != name}
        for invalid in ([[1]], {"a": [["b"]]}, 7 if isinstance(item, str | list | dict) else "7"):
            yield value | {name: invalid}
        if name in ("labels", "doubtful", "suspects") and item:
            yield from (value | {name: [group]} for group in generate_invalid_entries(item[0]))


@pytest.mark.parametrize("line_ending", ["", "\n"])
def test_invalid_field_is_reported_with_line_number(log_path, line_ending):
    review = open_review(log_path).run()
    review.label([0], "odd")
    review.retrain()
    review.undo()
    lines = log_path.read_text().splitlines()
    for entry in (copy for line in lines for copy in generate_invalid_entries(json.loads(line))):
        log_path.write_text(f"{lines[0]}\n{json.dumps(entry)}{line_ending}")
        with pytest.raises(fl.InputError, match="line 2,"):
            open_review(log_path)


def test_newer_format_is_rejected(log_path):
    log_path.write_text('{"format": 5}\n')
    with pytest.raises(fl.InputError, match=r"format.* 5"):
        open_review(log_path)
