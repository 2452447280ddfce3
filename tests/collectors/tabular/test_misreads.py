"""A header is found by the table's shape, and a column is judged by its values as well as its name."""

import random
from collections import Counter

import pytest

from taillens_collectors.core.options import DEFAULTS, AmbiguityError, ReadOptions
from taillens_collectors.files import column_names, read_uploads
from taillens_data.errors import InputError
from tests.collectors.builders import MS, as_bytes, lines, read
from tests.collectors.test_archives import workbook

_RNG = random.Random(0)
TOOK = [round(_RNG.uniform(1, 3), 3) for _ in range(40)]  # seconds
NAMES = ["Call", "1st token", "Round trip", "Kunde"]
BODY = [[f"A-{row}", 80 + row, round(took * 1000), "Acme"] for row, took in enumerate(TOOK)]
MAPPED = {"columns": {"e2e": "Round trip"}, "units": {"*": "ms"}}


def as_csv(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def seconds(rows):
    return [round(value / 1e9, 3) for value in rows.requests["e2e_ns"].to_pylist()]


def outcomes(rows):
    return Counter(rows.requests["outcome"].to_pylist())


def asked(content, options=DEFAULTS):
    with pytest.raises(AmbiguityError) as raised:
        read_uploads([("file", as_bytes(content))], options)
    return raised.value


def answered(content, choice, options=DEFAULTS):
    question = asked(content, options)
    assert choice in question.choices
    return read_uploads([("file", as_bytes(content))], question.answer(options, choice)).rows


TITLES = {
    "none": [],
    "commas": [["Latency, staging cluster, December", "", "", ""]],
    "a known word": [["Model", "llama-3-70b"]],
    "facts": [["Load test"], ["Model", "llama"], ["Date", "14.12.2026"], ["Duration", "300 s"], []],
    "groups": [["Who", "Latency", "Latency", "Who"]],
    "a wider summary": [
        ["Model", "TTFT (ms)", "Latency (ms)", "Requests", "Users"],
        ["llama", 9, 8, 7, 6],
        [],
    ],
    "many lines": [[f"Note {number}"] for number in range(40)],
}


@pytest.mark.parametrize("title", TITLES)
@pytest.mark.parametrize("form", [";", "\t", "xlsx"])
def test_the_header_is_the_row_that_the_data_lines_up_under(title, form):
    rows = [*TITLES[title], NAMES, *BODY]
    content = workbook(A=rows) if form == "xlsx" else as_csv(rows, form).encode()
    assert column_names("file", content) == NAMES
    assert "Round trip" in asked(content).choices
    assert seconds(read(content, **MAPPED)) == TOOK


def test_a_title_as_wide_as_the_table_is_no_header():
    text = as_csv([["Model", "llama"], ["Call", "Round trip"], *(row[::2] for row in BODY)])
    assert column_names("file", text.encode()) == ["Call", "Round trip"]


@pytest.mark.parametrize("odd", [["", "(ms)", "ms", ""], ["A-x", "timeout", "failed", "Acme"]])
def test_a_row_of_words_under_the_header_is_no_header(odd):
    assert column_names("file", as_csv([NAMES, odd, *BODY]).encode()) == NAMES


def test_commas_in_names_and_numbers_do_not_hide_the_semicolons():
    text = "Erstes, ms;Antwort, ms\n" + "50,5;700,25\n" * 5
    assert column_names("file", text.encode()) == ["Erstes, ms", "Antwort, ms"]


def test_a_prompts_lines_are_no_header():
    rows = read("latency_ms,prompt\n" + '5,"Hello\n\nName, Age, Town, Job\nthat is all"\n' * 20)
    assert len(rows.requests) == 20


def test_numbers_above_the_header_are_named():
    rows = read(as_csv([*TITLES["a wider summary"], NAMES, *BODY]), **MAPPED)
    assert "the header is on line 4" in rows.warnings[0]


SUMMARY = [["Model", "Requests", "Latency (ms)"], ["llama", 300, 1300.5], ["qwen", 300, 1410.2]]


def test_a_sheet_is_asked_for_unless_it_is_evident():
    book = workbook(Summary=SUMMARY, Daten=[NAMES, *BODY])
    assert asked(book).choices == ("Daten", "Summary")
    assert seconds(read(book, sheet="daten", **MAPPED)) == TOOK
    assert seconds(answered(book, "Summary")) == [1.3, 1.41]
    with pytest.raises(InputError, match="named 'Data'; choose from 'Summary', 'Daten'"):
        read(book, sheet="Data")
    known = [["id", "ttft_ms", "latency_ms", "tenant"], *BODY]
    rows = read(workbook(Summary=SUMMARY, Requests=known))
    assert (seconds(rows), "and not 'Summary'; give --sheet" in rows.warnings[0]) == (TOOK, True)
    assert asked(workbook(Before=known, After=known)).choices == ("Before", "After")


def with_column(name, good, bad):
    return lines(*({"e2e_s": took, name: good if row % 4 else bad} for row, took in enumerate(TOOK)))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("has_error", False, True),
        ("isError", 0, 1),
        ("timed_out", "no", "yes"),
        ("gateway_timeout", 0, 1),
        ("error_count", 0, 2),
        ("exception", None, "ReadTimeout"),
        ("failure_reason", "", "socket closed"),
        ("is_success", True, False),
        ("no_error", 1, 0),
        ("completed", "TRUE", "FALSE"),
        ("Result", "OK", "Server error"),
        ("http_code", 200, 500),
        ("Ergebnis", "OK", "Timeout"),
        ("status", "No error", "Server error"),
        ("status", "NO_ERROR", "InternalError"),
        ("error", "No errors.", "Bad gateway"),
        ("error", "completed", "timeout"),
    ],
)
def test_failures_are_found_by_a_columns_values(name, good, bad):
    rows = read(with_column(name, good, bad))
    assert outcomes(rows) == {"completed": 30, "failed": 10}
    assert all(rows.requests["failures_visible"].to_pylist())


def test_a_flag_says_how_its_requests_ended():
    assert outcomes(read(with_column("was_cancelled", False, True))) == {"completed": 30, "cancelled": 10}


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("stream", True, False),
        ("retry_on_error", True, False),
        ("timeout", 300, 600),
        ("timeout", 1, 1),
        ("abs_error", 0.0, 0.25),
        ("max_tokens", 200, 500),
        ("state", "Texas", "Ohio"),
        ("safety_check", "pass", "fail"),
    ],
)
def test_other_columns_fail_no_request(name, usual, other):
    assert outcomes(read(with_column(name, usual, other))) == {"completed": 40}


@pytest.mark.parametrize("status", ["transferred", "finished, no errors seen"])
def test_a_status_that_only_holds_a_failures_word_is_asked_about(status):
    assert outcomes(answered(with_column("status", status, "error"), status))["completed"] == 30


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("Ergebnis", "erfolgreich", "Fehler"), ("结果", "成功", "失败")]
)
def test_outcomes_in_another_language_are_asked_about_under_any_name(name, good, bad):
    assert outcomes(answered(with_column(name, good, bad), good)) == {"completed": 30, "failed": 10}


def stamped(first, names="send_time,total_time", end=lambda start, took: start + took):
    starts = [first + 0.7 * row for row in range(len(TOOK))]
    return (
        names
        + "\n"
        + as_csv((f"{at:.3f}", f"{end(at, took):.3f}") for at, took in zip(starts, TOOK, strict=True))
    )


SECONDS = ReadOptions(units={"*": "s"})


@pytest.mark.parametrize("first", [0, 500, 42_000, 45_000, 1_800_000_000])
def test_an_end_stamp_under_a_durations_name_is_asked_about(first):
    assert "--column 'finish=total_time' or --column 'e2e=total_time'" in str(asked(stamped(first), SECONDS))
    assert seconds(answered(stamped(first), "finish", SECONDS)) == TOOK


def test_a_duration_under_a_stamps_name_is_asked_about():
    text = stamped(1_800_000_000, "start,end_time", lambda _, took: took)
    assert seconds(answered(text, "e2e", SECONDS)) == TOOK


def test_latencies_that_grow_in_a_burst_are_durations():
    text = "start_s,latency_s\n" + as_csv((row / 1000, 1 + row) for row in range(40))
    assert seconds(read(text)) == list(range(1, 41))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("latency_ms,output_tokens", lambda took: (took, 200)),
        ("start_s,end_s,latency_s", lambda took: (5, 5 + took, took * 1000)),
    ],
)
def test_a_unit_that_gives_impossible_values_is_asked_about(header, row):
    text = f"{header}\n{as_csv(map(row, TOOK))}"
    assert seconds(answered(text, "s" if header.startswith("latency_ms") else "ms")) == TOOK


def test_a_part_that_is_longer_than_its_whole_is_asked_about():
    rows = answered("ttft_s,latency_s\n" + as_csv((80, took) for took in TOOK), "ms")
    assert set(rows.requests["ttft_ns"].to_pylist()) == {80 * MS}


@pytest.mark.parametrize(("choice", "apart_ms"), [("s", 5), ("days", 432_000)])
def test_numbers_that_may_be_days_or_seconds_are_asked_about(choice, apart_ms):
    text = "timestamp,e2e_ms\n" + as_csv((f"{46_000 + row / 200:.3f}", 5) for row in range(9))
    first, second, *_ = answered(text, choice, SECONDS).requests["arrival_ns"].to_pylist()
    assert second - first == apart_ms * MS
