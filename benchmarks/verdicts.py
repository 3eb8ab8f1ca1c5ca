"""Scores of `fl.diagnose`, with its defaults, beside those of the first release's rules."""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import recordings as real
from released import start_release_process

import faultlib as fl
from faultlib.core.labels import PARTS


class Verdict(NamedTuple):
    truth: set
    label: str
    parts: set
    confidence: float = np.nan
    findings: tuple = ()


def get_true_parts(rec):
    return set(real.get_part(rec).split("+")) & set(PARTS) if rec.label else set()


def diagnose_recording(rec):
    diagnosis = fl.diagnose(rec)
    return Verdict(
        get_true_parts(rec),
        diagnosis.label,
        set(diagnosis.parts),
        diagnosis.confidence,
        diagnosis.findings,
    )


def list_reported_speeds(verdict):
    """Return each rpm that the verdict reports: the shaft's, and those at which a part fits."""
    values = [finding.values for finding in verdict.findings]
    shaft_rpm = [value["rpm"] for value in values if "rpm" in value]
    return shaft_rpm + [rpm for value in values for rpm in value.get("matching_rpm", ())]


def count_named(verdicts):
    return sum(bool(v.truth) and v.truth <= v.parts for v in verdicts)


def count_wrong(verdicts):
    return sum(bool(v.parts - v.truth) for v in verdicts)


def count_normal(verdicts):
    return sum(v.label == "normal" for v in verdicts)


def format_counts(verdicts):
    return f"{count_named(verdicts):4} {count_wrong(verdicts):4} {count_normal(verdicts):4}"


class Table:
    """Prints a row for each set of recordings, and keeps the network's verdicts."""

    def __init__(self, rules):
        self.rules, self.verdicts = rules, []

    def print_heading(self, title):
        print(f"\n{title:<62}   of | named wrong normal | the rules' | goal")

    def add_row(self, title, recordings, goal=""):
        verdicts, release_verdicts = [], []
        for rec in recordings:
            verdicts.append(diagnose_recording(rec))
            if self.rules:
                label = self.rules(rec)
                release_verdicts.append(Verdict(get_true_parts(rec), label, {label} & set(PARTS)))
        rules = format_counts(release_verdicts) if self.rules else "not run"
        print(
            f"{title:<62} {len(verdicts):4} | {format_counts(verdicts)}     | {rules} | {goal}",
            flush=True,
        )
        self.verdicts += verdicts
        return verdicts


def score_steady(table):
    rng, diagnosable = np.random.default_rng(0), real.get_diagnosable_faults()
    table.print_heading("At steady speed; wrong counts a wrong or an extra part")
    is_confident = [
        v.confidence >= 0.9
        for v in table.add_row("CWRU, clear", diagnosable, "22 named")
        if v.parts
    ]
    table.add_row(
        "The same in noise at -10 dB", (r.with_noise(-10) for r in diagnosable), "20 named"
    )
    table.add_row("CWRU fan-end faults", real.get_faults_at_end("fan end"), "31 named")
    table.add_row("All CWRU faults, both sensors", real.get_faulty("cwru"), "1 wrong, with HIT-SM")
    table.add_row("HIT-SM faults", real.get_faulty("hit-sm"))
    table.add_row("Healthy CWRU and HIT-SM", real.get_healthy(), "4 normal")
    for end in ("drive end", "fan end"):
        seconds = (
            r.crop(i, i + 1)
            for r in real.get_faults_at_end(end)
            if r.duration > 4
            for i in range(4)
        )
        table.add_row(f"CWRU {end}, each of the first four seconds alone", seconds)
    table.add_row(
        "Clear, with transients of 30 times the peak",
        (real.add_transients(r, rng) for r in diagnosable),
        "90% of those named",
    )
    foreign = (real.add_impacts(r, o, rng) for r in real.get_healthy() for o in real.FOREIGN_ORDERS)
    table.add_row("Healthy, with impacts at orders that are no bearing's", foreign, "2% wrong")
    table.add_row(
        "Inner and outer added together, both named", real.mix_inner_and_outer(), "90% named"
    )
    races = [r for r in diagnosable + real.get_faulty("hit-sm") if real.get_part(r) != "ball"]
    table.add_row(
        "Race faults with no geometry",
        (real.copy_recording(r, bearing=None) for r in races),
        "80% named, 5% wrong",
    )
    confident = [v for v in table.verdicts if v.confidence >= 0.9]
    is_correct = [v.label in v.truth or (v.label == "normal" and not v.truth) for v in confident]
    print(
        f"Of those verdicts, {len(confident)} have a confidence of 0.9 or more, and "
        f"{np.mean(is_correct):.1%} of them are right (goal: 90%). "
        f"{sum(is_confident)} clear faults reach 0.9."
    )


def score_runs_to_failure(table):
    if not real.load_ims():
        print("\nNo IMS or FEMTO rows: see data/README.md.")
        return
    table.print_heading("Runs to failure")
    early = [rec for rec in real.load_ims() if rec.name < "2004.02.15.12"]
    for bearing, goal in ((2, "95% normal"), (3, "2 wrong, with 2 and 4"), (4, "95% normal")):
        alone = (rec.pick(bearing - 1) for rec in early)
        table.add_row(f"IMS bearing {bearing}, before noon on 15 February", alone, goal)
    # The rig stands still in the last two snapshots.
    late = [rec for rec in real.load_ims()[:-2] if rec.name >= "2004.02.16.06.32"]
    failing = (real.copy_recording(rec.pick(0), label="outer") for rec in late)
    table.add_row("IMS bearing 1, from 06:32 on 16 February", failing, "all but one named")
    table.add_row(
        "FEMTO's last snapshots (the part is not known)", real.load_final_femto(), "0 normal"
    )


def read_with_tachometer(rec, x, rpm):
    """The recording as `fl.read` gives it from a file that has one pulse a turn."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(
            path := Path(directory, "a.npz"),
            vibration=x[0],
            key=real.create_pulse_channel(rpm, rec.fs),
        )
        return fl.read(path, rec.fs, tacho="key", bearing=rec.bearing, label=rec.label)


def score_varying(table):
    faulty = real.get_diagnosable_faults() + real.get_faulty("hit-sm")
    table.print_heading("Clear CWRU and HIT-SM faults, REPLAYED at varying speed")
    table.add_row("Steady", faulty)
    replays = [
        (rec, *real.resample_to_speed(rec, real.create_speed_profile("hunting"))) for rec in faulty
    ]
    table.add_row(
        "25% each way, hunting, with a trace",
        (real.copy_recording(r, x, rpm=v) for r, x, v in replays),
        "as steady, less one",
    )
    table.add_row(
        "The same with one pulse a turn",
        (read_with_tachometer(*r) for r in replays),
        "as steady, less one",
    )
    for profile in real.SPEED_PROFILES:
        replays = (
            real.copy_recording(r, real.resample_to_speed(r, real.create_speed_profile(profile))[0])
            for r in faulty
        )
        table.add_row(f"25% each way, {profile}, only the mean speed", replays, "90% of steady")
    run_ups = (
        read_with_tachometer(r, *real.resample_to_speed(r, lambda fraction: 1 + fraction))
        for r in faulty
    )
    table.add_row("From half to full speed, with pulses", run_ups, "95% of steady")

    table.print_heading("SIMULATED planetary gearbox, with resonances that stand still")
    rig = [rec for rec in fl.rigs.planetary() if rec.label != "normal"]
    table.add_row("Steady", rig)
    rig = fl.rigs.planetary(speed_profile=(0.5, 1))
    times = np.arange(rig[0].data.shape[1]) / rig[0].fs
    pulsed = [read_with_tachometer(rec, rec.data, rec.speed.interpolate_rpm(times)) for rec in rig]
    for title, recordings in (
        ("with pulses", pulsed),
        ("only the mean speed", [real.copy_recording(r) for r in rig]),
    ):
        table.add_row(
            f"From half to full speed, {title}", (r for r in recordings if r.label != "normal")
        )
        table.add_row(
            "The same, healthy", (r for r in recordings if r.label == "normal"), "0 wrong"
        )


def score_wrong_speeds(table):
    faulty = real.get_diagnosable_faults() + real.get_faulty("hit-sm")
    table.print_heading("Clear CWRU and HIT-SM faults, with the speed stated wrongly")
    all_verdicts = []
    for factor in (0.92, 1.08, 0.85, 1.15, 0.5, 1.5, 2):
        stated = (real.copy_recording(rec, rpm=factor * rec.rpm) for rec in faulty)
        goal = "half named" if 0.8 < factor < 1.2 else ""
        verdicts = table.add_row(f"{factor - 1:+.0%}", stated, goal)
        all_verdicts += verdicts
        is_suggested = [
            any(abs(rpm / rec.rpm - 1) < 0.03 for rpm in list_reported_speeds(v))
            for rec, v in zip(faulty, verdicts, strict=True)
        ]
        print(f"    {sum(is_suggested)} are told the true speed")
    all_verdicts += table.add_row(
        "The rate doubled", (real.copy_recording(r, fs=2 * r.fs) for r in faulty)
    )
    failures = np.array([v.label == "normal" or bool(v.parts - v.truth) for v in all_verdicts])
    namable = [bool(diagnose_recording(rec).parts) for rec in faulty]
    print(
        f"Another part or normal: {failures.mean():.1%} (goal: 3%); of the {sum(namable)} that are "
        f"named at the right speed, {failures.reshape(-1, len(faulty))[:, namable].mean():.1%}"
    )


def score_healthy(table):
    table.print_heading("Without a fault")
    bearings = [*real.load_public("cwru")[0].bearings, fl.rigs.B7004C, fl.rigs.PLANET_BEARING]
    table.add_row(
        "SIMULATED noise and gears",
        (real.simulate_healthy(i, bearings) for i in range(1000)),
        "0 wrong",
    )
    profiles = list(real.SPEED_PROFILES)
    sweeps = (
        real.simulate_healthy(2 * i + 1, bearings, profile=profiles[i % 5]) for i in range(100)
    )
    table.add_row("SIMULATED gears, 25% each way, only the mean speed", sweeps, "0 wrong")
    replays = (
        real.copy_recording(r, real.resample_to_speed(r, real.create_speed_profile(c))[0])
        for r in real.get_healthy()
        for c in profiles
    )
    table.add_row("Healthy CWRU and HIT-SM, REPLAYED likewise", replays, "0 wrong")


def score_interference(table):
    table.print_heading("Dropouts and inverters")
    faulty = real.get_faulty("cwru") + real.get_faulty("hit-sm")
    dropouts = (real.add_dropout(rec, (0, 0.12, 0.25)[i % 3]) for i, rec in enumerate(faulty))
    table.add_row("All CWRU and HIT-SM faults, three quarters muted", dropouts, "0 wrong")
    bearing, profiles = real.get_diagnosable_faults()[0].bearings[0], list(real.SPEED_PROFILES)
    beats = (real.simulate_inverter(i, bearing) for i in range(50))
    table.add_row("SIMULATED tones that beat at a fault order", beats, "0 wrong")
    beats = (real.simulate_inverter(i, bearing, profile=profiles[i % 5]) for i in range(50))
    table.add_row("The same, 25% each way, with a trace", beats, "0 wrong")


SECTIONS = {
    "steady": score_steady,
    "runs_to_failure": score_runs_to_failure,
    "varying": score_varying,
    "wrong_speeds": score_wrong_speeds,
    "faultless": score_healthy,
    "interference": score_interference,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=SECTIONS, help=", ".join(SECTIONS))
    parser.add_argument("--no-rules", action="store_true", help="leave the release's rules out")
    options = parser.parse_args()
    with start_release_process() as rules:
        for name in options.sections:
            SECTIONS[name](Table(None if options.no_rules else rules))
