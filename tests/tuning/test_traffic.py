"""The times and the counts of a trace."""

import time

import pytest

from plancha import PlanchaError
from plancha.tuning.planning import traffic


@pytest.fixture
def table(tmp_path):
    def read(*rows, separator="\t"):
        (tmp_path / "trace").write_text("\n".join(rows).replace("|", separator))
        return traffic.read_traffic(tmp_path / "trace")

    return read


def timed(table, heading, times, separator="\t"):
    rows = (f"a|{each}" for each in times)
    return traffic.mean_rate(table(f"prompt|{heading}", *rows, separator=separator))


@pytest.mark.parametrize(
    ("heading", "first", "last"),
    [
        *(("timestamp", 1738324800 * 10**n, 1738324802 * 10**n) for n in (0, 3, 6, 9)),
        ("timestamp", "1.738324800000000000e+18", "1.738324802000000000e+18"),
        ("timestamp", "1,738,324,800,000", "1,738,324,802,000"),
        ("timestamp", "0,125", "2,125"),
        ("timestamp", "1.125", "3.125"),
        ("timestamp", "-1", "1e0"),
        ("timestamp", "500ms", "2.5 s"),
        ("timestamp_ms", 0, 2000),
        ("Timestamp (µs)", 0, 2_000_000),
        ("timestamp [ns]", 5 * 10**13, 5 * 10**13 + 2 * 10**9),
        ("timestamp", "2025-01-31T12:00:00Z", "2025-01-31 13:00:02+01:00"),
        ("timestamp", "2025-01-31 12:00:00.000000001 UTC", "2025-01-31 12:00:02.000000001 UTC"),
        ("timestamp", "1/31/2025 11:59:59 PM", "2/1/2025 12:00:01 AM"),
        ("timestamp", "01/02/2025 12:00", "01/02/2025 12:00:02"),
        ("timestamp", "31.01.2025 12:00:00,5", "31.01.2025 12:00:02,5"),
        ("timestamp", "31 Jan 2025 12:00:00", "31 Jan 2025 12:00:02"),
    ],
)
def test_two_seconds_are_two_seconds(table, heading, first, last):
    assert timed(table, heading, [last, first]) == 0.5


def test_this_machines_summer_time_does_not_count(table, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        rate = timed(table, "timestamp", ["2025-03-30 01:00:00", "2025-03-30 04:00:00"])
    time.tzset()
    assert rate == 1 / (3 * 3600)


@pytest.mark.parametrize(
    ("times", "complaint"),
    [
        ([0, 500], "'500' could be seconds or a smaller unit; name the column timestamp_s"),
        ([1738324800, 1738324800500], "are not Unix times in one unit"),
        ([20250131120000, 20250131120100], "are not Unix times in one unit"),
        ([1738324800000, "1.73832E+12"], "was rounded by a spreadsheet"),
        ([1, "1,500"], "'1,500' could be 1.5 or 1500"),
        (["1s", 2], "give all or none a unit"),
        ([1, "2025-01-31 12:00:00"], "must be a number, as the first is"),
        (["2025-01-31 12:00:00", 20250131], "or a number in every row"),
        (["2025-01-31 12:00:00", "2025-01-31 12:00:01Z"], "give all or none a time zone"),
        (["01/02/2025 12:00", "02/02/2025 12:00"], "could have the day or the month first"),
    ],
)
def test_doubtful_times_are_named(table, times, complaint):
    with pytest.raises(PlanchaError, match=f"line 3: .*{complaint}"):
        timed(table, "timestamp", times)


def lengths(table, *rows, separator="\t"):
    records = table("prompt_tokens|output_tokens", *rows, separator=separator)
    return [(len(job.prompt), job.output) for job in traffic.traced_jobs(records, None, 4096)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [("1200.000|150.000", (1200, 150)), ("1.200|2.000", (1200, 2000)), ("5|2,000", (5, 2000))],
)
def test_other_counts_settle_what_three_zeros_mean(table, row, expected):
    assert lengths(table, row) == [expected]


@pytest.mark.parametrize(("count", "separator"), [("150.000", ","), ("150,000", ";")])
def test_three_zeros_alone_are_doubtful(table, count, separator):
    with pytest.raises(PlanchaError, match=f"line 2: output_tokens '{count}' .* 150 or 150000"):
        lengths(table, f"5|{count}", separator=separator)


def test_what_is_cut_or_left_out_is_said(table, caplog):
    assert lengths(table, "96|150000", "0|5", "96|5000") == [(96, 4000)] * 2
    assert "line 2: an output of 150000 tokens is cut to the 4000" in caplog.text
    assert "and 1 more like it" in caplog.text and "line 3 asks nothing" in caplog.text
