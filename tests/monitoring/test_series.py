"""How `fl.survey` groups recordings into series, by their times and file names."""

import numpy as np
import pandas as pd
import pytest

import faultlib as fl

MARCH = [pd.Timestamp(2024, 3, 2, 6), pd.Timestamp(2024, 3, 13)]


def make_recordings(times=None, names=None, **metadata):
    count = len(times or names)
    pairs = zip(times or [None] * count, names or [None] * count, strict=True)
    return [fl.Recording(np.zeros(8), 1, time=time, name=name, **metadata) for time, name in pairs]


def get_series(recordings):
    """Return each series' sorted times by its name, which is "data" if nothing names it."""
    survey = fl.survey(fl.Dataset(recordings))
    series = {}
    for index, time in survey.times.items():
        series.setdefault(survey.table.loc[index, "bearing"], []).append(time)
    return series


def count_machine_checks(recordings):
    return (fl.check(fl.Dataset(recordings))["check"] == "unclear machine").sum()


def parse_times(texts, names=None):
    """Return the times of one machine's recordings, in the order of `texts`."""
    survey = fl.survey(fl.Dataset(make_recordings(texts, names, machine="pump")))
    return [survey.times[index] for index in range(len(texts))]


def get_time_error(texts, names=None):
    checks = fl.check(fl.Dataset(make_recordings(texts, names, machine="pump")))
    (error,) = checks.query("check == 'unclear time'")["finding"]
    return error


@pytest.mark.parametrize(
    "texts",
    [
        ["2024-03-02 06:00", "2024-03-13"],
        ["2024.03.02.06.00.00", "20240313"],
        ["02/03/2024 06:00", "13/03/2024 00:00"],
        ["3/2/2024 6:00 AM", "3/13/2024"],
        ["02.03.2024 06:00", "2024-03-13T01:00+01:00"],
        ["02/03/24 06:00", "13/03/24"],
        ["3/2/24 6:00", "3/13/24"],
        ["02.03.24, 06:00", "13.03.24"],
        ["2. 3. 2024 6:00", "13. 3. 2024"],
        ["Sat 02/03/2024 06:00", "00:00 13/03/2024"],
        ["2024-03-02 6 am", "2024-03-13"],
        ["02-Mar-24 06:00", "13 March 2024"],
        ["1709359200", "1710288000.0"],
        ["02/03/2024 6.00", "13032024"],
        ["2024-03-02 08:00 UTC+2", "2024-03-13 01:00 CET"],
    ],
)
def test_date_formats_are_parsed(texts):
    assert parse_times(texts) == MARCH


@pytest.mark.parametrize(
    ("texts", "hours"),
    [
        (["0,5", "10"], [0.5, 10]),
        (["900", "1,000", "1,100"], [900, 1000, 1100]),
        (["0", "1.000", "2.000"], [0, 1000, 2000]),
        (["850", "1,013", "1,180"], [850, 1013, 1180]),
        (["-1,100", "-1,000", "-900", "0"], [-1100, -1000, -900, 0]),
        (["900.5", "1,125"], [900.5, 1125]),
        (["1,125", "1,000,000"], [1125, 1e6]),
        (["1.000,5", "1.125"], [1000.5, 1125]),
        (["0,875", "1,000"], [0.875, 1]),
        (["1.125", "1.25"], [1.125, 1.25]),
        (["1 000", "1\xa0100", "1'200", "1.3E+03"], [1000, 1100, 1200, 1300]),
        (["900 h", "1,000h", "1100 hours"], [900, 1000, 1100]),
        (["23:30", "1200:15:00"], [23.5, 1200.25]),
        (["45352 h", "45353 h"], [45352, 45353]),
        (["30000", "45353"], [30000, 45353]),
    ],
)
def test_running_hour_formats_are_parsed(texts, hours):
    assert parse_times(texts) == hours


@pytest.mark.parametrize(
    ("texts", "candidates"),
    [
        (["02/03/2024", "04/03/2024"], ["2024-02-03", "2024-03-02"]),
        (["2032024", "04032024"], ["2024-02-03", "2024-03-02"]),
        (["02/03/24", "04/03/24"], []),
        (["24-03-01", "24-03-13"], []),
        (["24.03.01", "24.03.13"], []),
        (["13/03/2024", "03/14/2024", "04/03/2024"], []),
        (["1,000", "1,100"], ["1 h", "1000 h"]),
        (["850", "1,013"], ["1.0130 h", "1013 h"]),
        (["1", "1,125", "2"], []),
        (["-2", "-1,125", "0"], ["-1125", "-1.1250"]),
        (["0.5", "0,5", "1,000"], []),
        (["45352", "45353.5"], ["2024-03-01"]),
        (["45325", "13/03/2024"], []),
        (["45353.25", "2024-03-13"], ["2024-03-02"]),
        (["2024-02-03 00:00:00", "13/03/2024"], ["2024-02-03", "2024-03-02"]),
        (["2024-03-02 00:00:00", "13/03/2024"], ["2024-02-03", "2024-03-02"]),
        (["03-Feb-24", "13/03/2024"], ["2024-02-03", "2024-03-02"]),
        (["02/03/2024", "13/03/2024", "soon"], ["'soon'"]),
        (["22-01-01", "23-01-01", "23-12-01"], ["2022-01-01"]),
        (["2024-03-01", "43891"], ["'43891'"]),
        (["2024-03-01", "2025"], ["'2025'"]),
        (["2024-03-01", "14:30"], ["'14:30'"]),
        (["23:00", "01:00"], []),
        (["2024-03-01", "soon"], ["'soon'"]),
        (["2024-03-01", "now"], ["'now'"]),
        (["1-Mar", "2-Mar"], ["'1-Mar'"]),
        (["31/02/2024"], []),
    ],
)
def test_ambiguous_or_invalid_time_is_reported(texts, candidates):
    error = get_time_error(texts)
    assert all(value in error for value in candidates)
    assert candidates or any(text in error for text in texts)


@pytest.mark.parametrize(
    "texts",
    [
        ["02/03/2024 06:00", "04/03/2024"],
        ["03/02/24 06:00", "03/04/24"],
        ["24-03-02 06:00", "24-03-04"],
        ["45353.25", "45355"],
        ["06:00", "00:00"],
    ],
)
def test_file_name_resolves_only_its_own_time(texts):
    names = ["2023-01-01 campaign/pump_20240302.wav", "pump_20240304.wav"]
    assert parse_times(texts, names) == [MARCH[0], pd.Timestamp(2024, 3, 4)]
    assert get_time_error(texts, [names[0], "other.wav"])


def test_file_name_does_not_overrule_column():
    assert parse_times(["02/03/2024 06:00", "13/03/2024"], ["2024-02-03.wav"] * 2) == MARCH


def test_file_name_confirms_but_does_not_correct_converted_date():
    names = ["2024-03-02.wav", "b.wav"]
    assert parse_times(["2024-03-02 06:00", "13/03/2024"], names) == MARCH
    assert "2024-03-02" in get_time_error(["2024-02-03 06:00", "13/03/2024"], names)


def test_dates_in_three_formats_are_not_half_converted():
    times = parse_times(["2024-03-02", "11 Mar 2024", "20.03.2024"])
    assert [time.day for time in times] == [2, 11, 20]


def test_swap_is_found_across_machines():
    recordings = make_recordings(["2024-02-03", "2024-04-03"], machine="pump")
    recordings += make_recordings(["13/03/2024", "15/03/2024"], machine="fan")
    survey = fl.survey(fl.Dataset(recordings))
    assert survey.times == {}
    assert survey.checks.query("check == 'unclear time'").index.tolist() == [0, 2]


def test_time_is_read_from_file_name(tmp_path):
    (tmp_path / "2024-03-02").mkdir()
    np.save(tmp_path / "2024-03-02" / "run_20240302_0600.npy", np.arange(2000.0) % 7)
    assert fl.survey(tmp_path, fs=1000, cache=False).times == {0: MARCH[0]}


def test_other_machine_determines_date_format():
    recordings = make_recordings(["04/03/2024", "02/03/2024"], machine="pump")
    recordings += make_recordings(["13/03/2024"], machine="fan")
    times = fl.survey(fl.Dataset(recordings)).times
    assert [times[0], times[1]] == [pd.Timestamp(2024, 3, 4), pd.Timestamp(2024, 3, 2)]


def test_machine_name_is_normalized():
    recordings = make_recordings(["1"], machine="Gebläse 1")
    recordings += make_recordings(["2"], machine="gebla\u0308se\xa0 1")
    assert get_series(recordings) == {"Gebläse 1": [1, 2]}


def test_numeric_times_are_running_hours():
    assert parse_times([1.125, 2.125]) == [1.125, 2.125]
    assert parse_times([45352, 45353]) == [45352, 45353]


def test_machine_and_bearing_ids_are_not_concatenated():
    recordings = make_recordings(["1"], machine="1", bearing_id="12")
    recordings += make_recordings(["2"], machine="11", bearing_id="2")
    assert list(get_series(recordings)) == ["1 12", "11 2"]


@pytest.mark.parametrize("name", ["p_2Mar2024.wav", "March-02-2024.wav", "a/pump1 2 mar 2024"])
def test_file_name_may_have_month_name(name):
    assert parse_times(["02/03/2024"], [name])[0] == pd.Timestamp(2024, 3, 2)


def test_ambiguous_file_name_does_not_determine_date_format():
    assert "02/03/2024" in get_time_error(["02/03/2024"], ["p_02-03-2024.wav"])
    assert parse_times(["14:30"], ["p_13-03-2024.wav"])[0] == pd.Timestamp(2024, 3, 13, 14, 30)


def test_unclear_time_affects_only_its_machine():
    recordings = [fl.simulate.impacts(seconds=0.5, random_state=i) for i in range(6)]
    for rec, time in zip(recordings, ["1", "2", "3", "1", "soon", "3"], strict=True):
        rec.machine, rec.time = "fan" if rec in recordings[:3] else "pump", time
    survey = fl.survey(fl.Dataset(recordings))
    assert list(survey.trends) == ["fan"]
    assert survey.checks.query("check == 'unclear time'").index.tolist() == [3]


@pytest.mark.parametrize(
    "pattern", ["{}.csv", "acc_{:05}.csv", "run2_{}_ch1.wav", "{}_1480rpm.wav", "snapshot {}"]
)
def test_numbered_files_are_sorted_numerically(pattern):
    numbers = [10, 2, 1, 9, 30, 11, 3]
    recordings = make_recordings(names=[pattern.format(n) for n in numbers])
    assert get_series(recordings) == {"data": sorted(numbers)}


@pytest.mark.parametrize("pattern", ["pump{m}_{n:03}.wav", "{n}_pump{m}.wav", "pump{m}/{n}.wav"])
def test_numbered_files_are_grouped_by_machine(pattern):
    names = [pattern.format(m=m, n=n) for n in range(6) for m in range(1, 9)]
    expected = {f"pump{m}": list(range(6)) for m in range(1, 9)}
    assert get_series(make_recordings(names=names)) == expected


def test_few_files_speed_sweep_and_labeled_set_are_not_series():
    few = make_recordings(names=[f"{n}.mat" for n in range(105, 109)])
    speeds = make_recordings(names=[f"outer_{rpm}rpm.mat" for rpm in range(600, 3000, 300)])
    labeled = make_recordings(names=[f"{n}.mat" for n in range(0, 12, 2)], label="normal")
    labeled += make_recordings(names=[f"{n}.mat" for n in range(1, 12, 2)], label="inner")
    assert [get_series(recordings) for recordings in (few, speeds, labeled)] == [{}] * 3


@pytest.mark.parametrize(
    ("pattern", "machines"),
    [
        ("{m}_2024-03-{d:02}.wav", ["fan", "pump"]),
        ("202403{d:02}_0600 {m}.tdms", ["pumpA", "pumpB", "pumpC"]),
        ("2024-03-{d:02}/{m}.csv", [f"P_{n}" for n in range(101, 126)]),
    ],
)
def test_machines_in_one_directory_are_grouped_by_file_name(pattern, machines):
    pairs = [(machine, day) for day in range(1, 5) for machine in machines]
    names = [pattern.format(m=machine, d=day) for machine, day in pairs]
    series = get_series(make_recordings([f"2024-03-0{day}" for _, day in pairs], names))
    assert {name: len(times) for name, times in series.items()} == dict.fromkeys(machines, 4)


@pytest.mark.parametrize("layout", ["%Y%m%d_%H%M", "%d-%m-%Y %H.%M", "%d%b%Y", "%B_%d_%Y_%H%M"])
def test_date_is_removed_from_machine_name(layout):
    days = pd.date_range("2024-03-29 06:00", periods=6)
    pairs = [(machine, day) for day in days for machine in ("fan", "pump")]
    names = [f"{machine}_{day.strftime(layout)}.wav" for machine, day in pairs]
    recordings = make_recordings([str(day) for _, day in pairs], names)
    assert get_series(recordings) == {"fan": list(days), "pump": list(days)}


@pytest.mark.parametrize("layout", ["%b%Y", "%B_%Y"])
def test_machine_number_before_month_is_not_day(layout):
    months = pd.date_range("2023-09-20", periods=8, freq="30D")
    pairs = [(f"pump{n}", month) for month in months for n in (1, 12)]
    names = [f"{machine}_{month.strftime(layout)}.tdms" for machine, month in pairs]
    recordings = make_recordings([str(month) for _, month in pairs], names)
    assert get_series(recordings) == {"pump1": list(months), "pump12": list(months)}


def test_shared_file_counter_is_not_machine():
    pairs = [(m, n) for m in range(1, 13) for n in range(4)]
    recordings = make_recordings([100 * n for _, n in pairs], [f"m{m}_{n}.wav" for m, n in pairs])
    assert get_series(recordings) == {f"m{m}": [0, 100, 200, 300] for m in range(1, 13)}


@pytest.mark.parametrize(
    ("names", "metadata", "series_count"),
    [
        ([f"{run}_{n}.wav" for run in ("rigA", "rigB") for n in range(12)], {}, 2),
        ([f"{run}_{n}.wav" for run in ("before", "after") for n in range(12)], {"machine": "m"}, 1),
        ([f"{month}_{n}.wav" for month in ("Mar", "April") for n in range(12)], {}, 1),
        ([f"week{week}_{n}.wav" for week in (1, 2) for n in range(12)], {}, 1),
        ([f"{n * 2654435761 % 2**32:x}.wav" for n in range(24)], {}, 1),
    ],
)
def test_consecutive_name_groups_are_split_only_by_machine_words(names, metadata, series_count):
    assert len(get_series(make_recordings(list(range(1, 25)), names, **metadata))) == series_count


def make_daily_recordings(pattern, machines, day_count, **metadata):
    """Return each machine's snapshot of each day, five minutes after that of the previous one."""
    times, names = [], []
    for day, start in enumerate(pd.date_range("2024-03-08 06:00", periods=day_count)):
        for index, machine in enumerate(machines):
            times.append(start + pd.Timedelta(minutes=5 * index))
            names.append(start.strftime(pattern.format(m=machine, n=day + 1)))
    return make_recordings(times, names, **metadata)


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y.%m.%d.%H.%M.%S",
        "pump_%y%m%d_%H%M.wav",
        "run{n}_%Y-%m-%d.wav",
        "acc_{n:05}.csv",
        "%Y/%m/%d/acc.wav",
        "%d-%m-%Y/acc.wav",
    ],
)
def test_one_machine_has_one_series_and_no_check(pattern):
    recordings = make_daily_recordings(pattern, [""], 6)
    assert [len(times) for times in get_series(recordings).values()] == [6]
    assert count_machine_checks(recordings) == 0


@pytest.mark.parametrize("pattern", ["{m}_%Y%m%d.wav", "{m}_{n}.wav", "{m}_%Y%m%d/acc.wav"])
@pytest.mark.parametrize("machines", [["fan", "pump"], ["P_1", "P_2"]])
def test_machines_that_names_separate_are_reported(pattern, machines):
    recordings = make_daily_recordings(pattern, machines, 4)
    assert [len(times) for times in get_series(recordings).values()] == [4, 4]
    assert count_machine_checks(recordings) == 1


@pytest.mark.parametrize(
    ("machines", "day_count"),
    [(["fan", "mill", "press"], 1), (["pump1", "pump2", "pump3"], 1), (["P_1", "P_2", "P_3"], 2)],
)
def test_names_that_do_not_recur_are_reported(machines, day_count):
    assert count_machine_checks(make_daily_recordings("{m}_%Y%m%d.wav", machines, day_count)) == 1


def test_machine_with_few_files_stays_out_of_another_trend():
    recordings = make_daily_recordings("{m}_%Y%m%d.wav", ["pump"], 6)
    recordings += make_daily_recordings("{m}_%Y%m%d.wav", ["fan"], 2)
    assert len(get_series(recordings)["pump"]) == 6
    assert count_machine_checks(recordings) == 1


def test_numbered_machines_without_times_are_reported():
    assert count_machine_checks(make_recordings(names=[f"pump{n}.wav" for n in range(1, 8)])) == 1


def test_bearing_id_joins_numbers_that_restart_each_day():
    recordings = make_daily_recordings("%Y%m%d_{m}.wav", [1, 2], 4, bearing_id="b")
    assert len(get_series(recordings)["b"]) == 8
    assert count_machine_checks(recordings) == 0
