"""Both papers' tables as Markdown: the grids of notebook 07, with no need for Jupyter.

Finished cells are stored in --folder, so the same command resumes an interrupted run.
"""

import argparse
import time
from collections.abc import Iterator

import pandas as pd

import faultlib as fl

Tables = Iterator[tuple[str, pd.DataFrame]]


def create_accuracy_table(results: pd.DataFrame, papers: fl.Papers) -> Tables:
    yield "Balanced accuracy (%)", fl.summarise(results)


def create_relabeling_tables(results: pd.DataFrame, papers: fl.Papers) -> Tables:
    yield from create_accuracy_table(results, papers)
    yield "New types found", fl.summarise(results, "new_types")
    yield "Plain accuracy (%)", fl.summarise(results, "accuracy")
    yield "Normal or fault (%)", fl.summarise(results, "level_1")


def create_patch_tables(results: pd.DataFrame, papers: fl.Papers) -> Tables:
    yield from create_accuracy_table(results, papers)
    for axis, names in papers.patch_pairs.items():
        if set(names) <= set(results["model"]):
            gains = {}
            for over in ("bearing", "seed"):
                paired = fl.paired_difference(results, *names, over=over)
                points = 100 * paired[["difference", "low", "high"]]
                gains["gain"] = points["difference"].map("{:+.1f}".format)
                ends = points[["low", "high"]].map("{:+.1f}".format, na_action="ignore")
                gains[f"95% over {over}s"] = (
                    ends["low"].astype("string") + " to " + ends["high"].astype("string")
                )
                gains[f"{over}s"] = paired[f"{over}s"]
            yield f"Gain from patches in {axis}, in points", pd.DataFrame(gains)


# For each name: the method of Papers that gives its grid, and the tables of its results.
EXPERIMENTS = {
    "table7": (fl.Papers.table7, create_relabeling_tables),
    "few-samples": (fl.Papers.few_samples, create_patch_tables),
    "weak-faults": (fl.Papers.weak_faults, create_accuracy_table),
    "leakage": (fl.Papers.leakage, create_accuracy_table),
}


def format_markdown(table: pd.DataFrame) -> str:
    table = table.reset_index().astype(object).fillna("")
    header, *rows = [table.columns, *table.to_numpy()]
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--data", default="builtin:cwru", help="or planetary, or a folder")
    parser.add_argument("--device", default="auto", help="all workers share it")
    parser.add_argument("--jobs", type=int, default=-1, help="worker processes")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--folder", default="runs/cells", help="where finished cells are kept")
    parser.add_argument("--sets", nargs="+", help="of table7, only these, such as D1 D24")
    parser.add_argument("--steps", type=int, help="train this briefly, for a smoke test")
    parser.add_argument("--stored", action="store_true", help="only print the finished cells")
    options = parser.parse_args()

    settings = {"device": options.device}
    if options.steps:
        settings["steps"] = options.steps
    papers = fl.Papers(options.data, folder=options.folder, seeds=options.seeds, **settings)
    for name in options.tables:
        make_grid, make_tables = EXPERIMENTS[name]
        start = time.perf_counter()
        grid = make_grid(papers, options.sets) if name == "table7" else make_grid(papers)
        print(f"\n## {name} on {options.data}\n\n{grid}", flush=True)
        results = grid.results() if options.stored else grid.run(n_jobs=options.jobs)
        if results.empty:
            continue
        print(
            f"{len(results)} cells, which took {results['seconds'].sum():.0f} s in all on "
            f"{options.device}; this command took {time.perf_counter() - start:.0f} s."
        )
        for title, table in make_tables(results, papers):
            print(f"\n{title}:\n\n{format_markdown(table)}", flush=True)


if __name__ == "__main__":
    main()
