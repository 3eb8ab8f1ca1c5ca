"""How well `Relabeling` labels a data set, finds missing types and picks windows to label."""

import argparse

import numpy as np
import pandas as pd
from recordings import copy_recording, get_faults_at_end, get_part, load_public
from scipy.optimize import linear_sum_assignment

import faultlib as fl
from faultlib.experiments.evaluation import Evaluation

# Table 6's data sets by the number of faults, of five, that have no label.
MISSING = {0: "D1", 2: "D25", 3: "D26", 4: "D27", 5: "D28"}
HALF_SECOND, BUDGET = 6000, 30


def load_all_cwru() -> fl.Dataset:
    """The 72 fault records at 12 kHz in the nearer sensor, and the healthy one, by part."""
    faults = [
        rec
        for rec in get_faults_at_end("drive end") + get_faults_at_end("fan end")
        if rec.fs == 12_000
    ]
    healthy = next(rec for rec in load_public("cwru") if rec.label == "normal")
    recordings = [*faults, healthy.pick("DE").resample(12_000)]
    return fl.Dataset(
        [copy_recording(rec, label=get_part(rec), name=rec.name) for rec in recordings]
    )


def label_one_healthy_recording(windows: fl.Windows) -> np.ndarray:
    labels = windows.labels
    labels[windows.recording != windows.recording[labels == "normal"][0]] = None
    return labels


def check_labels(loop: fl.Relabeling, by_name: bool) -> np.ndarray:
    """Check each window's label. Unless ``by_name``, match each new type to one hidden fault."""
    expected, labels = loop.windows.labels, loop.labels
    if by_name:
        return labels == expected
    counts = pd.crosstab(expected, labels).drop(index="normal").reindex(columns=loop.new_types)
    faults, types = linear_sum_assignment(counts.fillna(0), maximize=True)
    matched = dict(zip(counts.columns[types], counts.index[faults], strict=True))
    return np.array([matched.get(label, label) for label in labels]) == expected


def score_relabeling(name: str, windows: fl.Windows, given: np.ndarray | None, **settings) -> None:
    loop = fl.Relabeling(fl.CyclicNet(), windows, given, **settings).run()
    is_correct = check_labels(loop, by_name=given is None)
    named = np.array([bool(fl.diagnose(rec).parts) for rec in windows.recordings])
    unnamed = ~named[windows.recording] & (windows.labels != "normal")
    print(f"  {name:<44}{is_correct.mean():>7.1%}  {loop.new_types}")
    if unnamed.any():
        count = len(np.unique(windows.recording[unnamed]))
        print(
            f"    the {count} faults that diagnose cannot name: {is_correct[unnamed].mean():.1%}",
            end="",
        )
        print(f"; all else: {is_correct[~unnamed].mean():.1%}")
    print(f"    wrong: {sorted(set(windows.each('name')[~is_correct]))}", flush=True)


def score_directories(first_seed: int, draws: int) -> None:
    print("Fraction of windows that end with the right type under CyclicNet, and the types found")
    cwru, hit_sm = load_all_cwru().windows(seconds=1), fl.load("builtin:hit-sm").windows(seconds=1)
    score_relabeling("all-cwru, no labels", cwru, None)
    score_relabeling("all-cwru, no labels, by spectrum", cwru, None, similarity="spectrum")
    score_relabeling("all-cwru, one healthy recording", cwru, label_one_healthy_recording(cwru))
    score_relabeling("HIT-SM, no labels", hit_sm, None)
    without_geometry = [
        copy_recording(rec, bearing=None, name=rec.name) for rec in load_public("hit-sm")
    ]
    windows = fl.Dataset(without_geometry).windows(seconds=1)
    score_relabeling(
        "HIT-SM, no geometry, one healthy recording", windows, label_one_healthy_recording(windows)
    )
    for seed in range(first_seed, first_seed + 5 * draws):
        windows = fl.rigs.flywheel(random_state=seed).windows(seconds=0.5)
        labels = fl.hide_labels(windows, missing=5)
        score_relabeling(f"Simulated flywheel {seed}, healthy labels", windows, labels)


def count_decisions(first_seed: int, draws: int) -> None:
    """Give the true label to the list's first recording, one at a time, until 99% are right."""
    windows = load_all_cwru().windows(seconds=1)
    print("\nDecisions of a simulated person until 99% of all-cwru's recordings are right")
    for stepping in (False, True):
        review, decisions = fl.Review(fl.CyclicNet(), windows, None).run(), 0
        while pd.Series(check_labels(review, True)).groupby(windows.recording).all().mean() < 0.99:
            recording = int(review.table["recording"].iloc[0])
            review.label_recording(recording, windows.recordings[recording].label)
            decisions += 1
            if stepping:
                review.run()
        print(f"  {'with' if stepping else 'without'} steps between them: {decisions}", flush=True)


def score_missing_types(first_seed: int, draws: int) -> None:
    for model in (fl.CyclicNet(), fl.CyclicClassifier()):
        loop = fl.Relabeled(model)
        print(f"\nBalanced accuracy of {model} with relabeling, and the types found in each draw")
        for pooled in (False, True):
            for count, labels in MISSING.items():
                settings = {"pooled": pooled, "labels": labels, "length": HALF_SECOND}
                result = fl.evaluate(
                    loop, "six-class", draws=draws, random_state=first_seed, **settings
                )
                print_evaluation(
                    f"six-class, {'pooled' if pooled else 'one load'}, {count} missing", result
                )
        for hidden in ("outer", "inner"):
            result = fl.evaluate(
                loop, "new-type", hidden=hidden, draws=3 * draws, random_state=first_seed
            )
            print_evaluation(f"new-type, {hidden} hidden", result)


def compare_similarities(first_seed: int, draws: int) -> None:
    """Where a hidden type has several bearings and speeds, unlike Table 7's."""
    print("\nHB-SC-MCCNN on 1,024 samples, by its embedding and by the spectrum")
    for similarity in ("embedding", "spectrum"):
        loop = fl.Relabeled(fl.HBSCMCCNN(progress=False), similarity=similarity)
        settings = {"pooled": True, "labels": "D26", "draws": draws, "random_state": first_seed}
        print_evaluation(
            f"six-class pooled, 3 missing, {similarity}", fl.evaluate(loop, "six-class", **settings)
        )
        windows = load_all_cwru().windows(1024)
        labels = fl.hide_labels(windows, missing="outer")
        relabeling = fl.Relabeling(loop.model, windows, labels, similarity=similarity).run()
        is_correct = check_labels(relabeling, by_name=False)[windows.labels == "outer"].mean()
        print(f"  all-cwru, outer hidden, {similarity}: {is_correct:.1%} of it in one type", end="")
        print(f", of {len(relabeling.new_types)} found", flush=True)


def print_evaluation(name: str, result: Evaluation) -> None:
    print(
        f"  {name:<32}{result.mean:>8.2%}  {result.new_types}  split by {result.split}", flush=True
    )


def score_ranking(first_seed: int, draws: int) -> None:
    """From one healthy label, add 30 that the ranking picks, or 30 at random."""
    train, test = fl.split(fl.load("cwru").windows(HALF_SECOND), by="time")
    expected = train.labels
    print(f"\nErrors on all of CWRU, 7 classes, split by time, with 1 + {BUDGET} labels")
    for model in (fl.CyclicClassifier(), fl.SpectrumClassifier()):
        errors: dict[str, list[float]] = {"ranked": [], "random": []}
        for seed in range(first_seed, first_seed + 5 * draws):
            rng = np.random.default_rng(seed)
            start = [rng.choice(np.flatnonzero(expected == "normal"))]
            given = np.where(np.isin(np.arange(len(train)), start), expected, None)
            picks = {
                "ranked": fl.Relabeling(model, train, given).worth_labelling(BUDGET),
                "random": rng.choice(np.setdiff1d(range(len(train)), start), BUDGET, replace=False),
            }
            for strategy, picked in picks.items():
                labelled = np.r_[start, picked]
                errors[strategy].append(
                    1 - model.fit(train[labelled], expected[labelled]).score(test, test.labels)
                )
        means = ", ".join(
            f"{strategy} {np.mean(values):.1%}" for strategy, values in errors.items()
        )
        print(f"  {type(model).__name__:<20}{means}, mean of {5 * draws} draws", flush=True)


if __name__ == "__main__":
    sections = {
        "folders": score_directories,
        "simulated_person": count_decisions,
        "missing_types": score_missing_types,
        "similarities": compare_similarities,
        "ranking": score_ranking,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sections)
    parser.add_argument("--seed", type=int, default=0, help="the first draw's seed")
    parser.add_argument("--draws", type=int, default=1, help="multiplies the number of draws")
    options = parser.parse_args()
    for name, section in sections.items():
        if options.only in (None, name):
            section(options.seed, options.draws)
