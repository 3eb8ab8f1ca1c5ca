"""Write the fixtures in 8d40246/: a log of format 4, and its exports. Run it with that commit."""

import json
import shutil
from pathlib import Path

import faultlib as fl

OUTPUT_DIRECTORY = Path(__file__).parent / "8d40246"
RECORDINGS_DIRECTORY = Path(__file__).parent / "e42a41c" / "recordings"


def open_review(dataset, log_path):
    windows = dataset.windows(1024, hop=512)
    labels = fl.hide_labels(windows, missing="outer")
    return fl.Review(fl.SpectrumClassifier(), windows, labels, log=log_path)


def describe_export(path):
    exported = fl.load(path)
    windows = exported.windows(512)
    review = fl.Review(fl.SpectrumClassifier(), windows, windows.labels)
    recordings = [
        [rec.label, rec.digest, rec.metadata, rec.identity.channel_ids[0], rec.identity.start]
        for rec in exported
    ]
    channels = [list(rec.channels or ()) for rec in exported]
    return {"recordings": recordings, "channels": channels, "authors": review.authors.tolist()}


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir()
    # The log starts in format 3, so it also gets the aliases of a migration.
    log_path = shutil.copy(OUTPUT_DIRECTORY.parent / "2ac275e" / "labels.jsonl", OUTPUT_DIRECTORY)
    dataset = fl.load(RECORDINGS_DIRECTORY)
    review = open_review(dataset, log_path)
    review.label([31, 33], "cage")
    review.confirm(review.positions(5, start=0.5))
    review.label([40], "undone")
    review.undo()
    review.step()
    Path(f"{log_path}.lock").unlink(missing_ok=True)
    expected = {"log": {"labels": review.labels.tolist(), "authors": review.authors.tolist()}}
    for recording in review.windows.recordings:
        recording.metadata["speed"] = "#N/A"
    expected["export"] = describe_export(review.export(OUTPUT_DIRECTORY / "export"))
    for recording in review.windows.recordings:
        recording.channels = ("X+ [DE]",)
    manifest = review.export(OUTPUT_DIRECTORY / "export_copy", copy=True)
    expected["export_copy"] = describe_export(manifest)
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(expected) + "\n")
