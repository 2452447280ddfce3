"""One odd row, cell or column never changes a table's figures in silence."""

import random
from datetime import UTC, datetime

import numpy as np
import pytest

from taillens_collectors.core.options import DEFAULTS, AmbiguityError
from taillens_collectors.files import read_uploads
from taillens_collectors.tabular import table as chunks
from taillens_data.errors import InputError
from tests.collectors.builders import MS, SECRET, T0, lines, ns, only, read, requests, timings

LATENCIES = [round(value, 1) for value in np.random.default_rng(1).uniform(200, 900, 60)]
SUMMARIES = {
    "Summe": sum(LATENCIES),
    "平均": np.mean(LATENCIES),
    "Médiane": np.median(LATENCIES),
    "Max": max(LATENCIES),
    "P99": np.percentile(LATENCIES, 99),
    "": np.mean(LATENCIES),
}


def stamp(second):
    return f"2027-01-15T08:{second // 60:02d}:{second % 60:02d}Z"


FIRST_COLUMNS = {
    "Anfrage": lambda row: f"A{row}",
    "request_id": lambda row: f"{random.Random(row).getrandbits(64):016x}",
    "Nr": str,
    "timestamp": stamp,
    "tenant": lambda row: ("search", "chat")[row % 2],
}


def table(first="Anfrage"):
    return [f"{first},latency_ms\n", *(f"{FIRST_COLUMNS[first](n)},{ms}\n" for n, ms in enumerate(LATENCIES))]


def latencies(rows):
    return [None if value is None else round(value / MS, 1) for value in rows.requests["e2e_ns"].to_pylist()]


def said(rows):
    return " ".join(rows.warnings)


@pytest.mark.parametrize("first", FIRST_COLUMNS)
@pytest.mark.parametrize("title", SUMMARIES)
@pytest.mark.parametrize("place", [1, 61])
def test_a_summary_row_is_no_request(first, title, place):
    text = table(first)
    text.insert(place, f"{title},{SUMMARIES[title]:.1f}\n")
    rows = read("".join(text))
    assert (latencies(rows), rows.skipped) == (LATENCIES, 1)
    assert f"summarises the others (at line {place + 1})" in said(rows)


@pytest.mark.parametrize("first", FIRST_COLUMNS)
def test_a_footer_of_several_rows_and_subtotals_are_left_out(first):
    text = [*table(first), f"Teil 2,{sum(LATENCIES[30:]):.1f}\n"]
    text.insert(31, f"Teil 1,{sum(LATENCIES[:30]):.1f}\n")
    text += [f"{title},{value:.0f}\n" for title, value in SUMMARIES.items()] + ["Anzahl,60\n"]
    assert latencies(read("".join(text))) == LATENCIES


def test_a_footer_is_compared_with_every_chunk(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 20)
    monkeypatch.setattr(chunks, "MIN_LAST_CHUNK", 5)
    assert latencies(read("".join(table()) + f"Moyenne,{np.mean(LATENCIES):.2f}\n")) == LATENCIES


def test_a_last_row_with_no_time_and_no_label_is_a_footer_whatever_it_holds():
    text = "timestamp,latency_ms,tenant\n" + "".join(f"{stamp(n)},{ms},a\n" for n, ms in enumerate(LATENCIES))
    assert latencies(read(text + ",2800,\n")) == LATENCIES
    kept = read(text + ",2800,a\n")
    assert (latencies(kept)[-1], "line 62 is unlike" in said(kept)) == (2800, True)


@pytest.mark.parametrize("first", FIRST_COLUMNS)
@pytest.mark.parametrize("value", [max(LATENCIES), LATENCIES[0], 90_000])
def test_a_last_request_stays_even_if_it_is_the_slowest(first, value):
    rows = read("".join(table(first)) + f"{FIRST_COLUMNS[first](100)},{value}\n")
    assert (latencies(rows), rows.skipped) == ([*LATENCIES, value], 0)


def test_a_request_may_be_called_total():
    rows = read("".join(table()) + "total,1234.5\n")
    assert (latencies(rows)[-1], "line 62 is unlike" in said(rows)) == (1234.5, True)


@pytest.mark.parametrize(
    "tenants",
    [["a", '"b', "c", "d"], ["a", '"b', "c", 'd"'], ['"a', '"b', '"c', '"d'], ["a", '"b', '"c"', "d"]],
)
def test_a_stray_quote_swallows_no_row(tenants):
    rows = read("ttft_ms,latency_s,tenant\n" + "".join(f"50,0.5,{tenant}\n" for tenant in tenants))
    found = [row["attributes"]["tenant"].strip('"') for row in requests(rows)]
    assert (found, "is never closed" in said(rows)) == (list("abcd"), True)


def test_a_stray_quote_in_an_earlier_column_leaves_its_row_whole():
    rows = read('tenant,ttft_ms,latency_s\n"a,50,0.5\nb,60,0.6\n')
    assert [timings(row)[:2] for row in requests(rows)] == [(500, 50), (600, 60)]
    assert "line 2" in said(rows)


def test_a_quoted_cell_may_still_hold_lines():
    rows = read(f'latency_ms,prompt,tenant\n5,"{SECRET}\n\n3 apples, 2 pears, or ""none""\n",a\n6,x,b\n')
    [dropped] = rows.warnings
    assert (latencies(rows), "values under 'prompt' were not kept" in dropped) == ([5, 6], True)
    assert [row["attributes"] for row in requests(rows)] == [{"tenant": "a"}, {"tenant": "b"}]


def test_one_long_name_does_not_lose_its_column():
    names = ["Acme Corp Customer Support Europe Team", *["chat", "search"] * 10]
    rows = read("latency_ms,tenant\n" + "".join(f"5,{name}\n" for name in names))
    assert [row["attributes"]["tenant"] for row in requests(rows)] == names


def test_columns_that_are_not_read_are_named():
    rows = read(f"latency_ms,gpu_wait,Eingabe,user_id,q,prompt\n5,0.5,12,7,a b c d e {SECRET},{SECRET}\n")
    numbers, text = rows.warnings
    assert "numbers in columns 'gpu_wait', 'Eingabe' were not read" in numbers
    assert ("values under 'prompt', 'q' were not kept" in text, SECRET in said(rows)) == (True, False)


@pytest.mark.parametrize(("good", "bad"), [("erfolgreich", "Fehler"), ("成功", "失败"), ("1", "0")])
def test_statuses_in_another_language_are_asked_about(good, bad):
    upload = [("file", ("status,latency_ms\n" + f"{good},5\n" * 9 + f"{bad},5\n").encode())]
    with pytest.raises(AmbiguityError, match="--success") as asked:
        read_uploads(upload)
    assert asked.value.choices[0] == good
    rows = read_uploads(upload, asked.value.answer(DEFAULTS, good)).rows
    assert rows.requests["outcome"].to_pylist() == ["completed"] * 9 + ["failed"]


def test_an_error_column_that_fails_every_row_is_asked_about():
    text = "error,latency_ms\nkeiner,5\nZeitlimit,6\n"
    with pytest.raises(AmbiguityError, match="--success CHOICE, one of 'keiner', 'zeitlimit', 'none'"):
        read(text)
    assert read(text, success=["none"]).requests["outcome"].to_pylist() == ["failed", "failed"]
    assert read(text, success=["keiner"]).requests["outcome"].to_pylist() == ["completed", "failed"]


MARCH_4 = int(datetime(2026, 3, 4, 14, tzinfo=UTC).timestamp()) * 10**9


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Datum;Uhrzeit;e2e_ms\n04.03.2026;14:00:00;5\n04.03.2026;14:00:03;5\n", {}),
        (
            "Datum;Uhrzeit;e2e_ms\n04.03.2026;14:00:00;5\n04.03.2026;14:00:03;5\n",
            {"columns": {"arrival": "Datum"}},
        ),
        (
            "hora,día,e2e_ms\n2:00:00 PM,2026-03-04,5\n2:00:03 PM,2026-03-04,5\n",
            {"columns": {"arrival": "hora"}},
        ),
        ("date,start,end\n2026-03-04,14:00:00,14:00:01\n2026-03-04,14:00:03,14:00:04\n", {}),
        ("timestamp,e2e_ms\n46085.58333333,5\n46085.58336806,5\n", {}),
        ("timestamp;e2e_ms\n46085,625;5\n46085,62503472;5\n", {"time_zone": "Europe/Paris"}),
    ],
)
def test_a_date_in_a_column_of_its_own_or_as_a_spreadsheets_number_is_read(text, options):
    assert read(text, **options).requests["arrival_ns"].to_pylist() == [MARCH_4, MARCH_4 + 3 * 10**9]


def test_seconds_since_boot_are_not_taken_for_a_spreadsheets_days():
    rows = read("timestamp,e2e_ms\n46085.5,5\n46086.5,5\n", units={"*": "s"})
    assert rows.requests["arrival_ns"][0].as_py() == 46_085_500 * MS


def test_times_of_day_go_on_past_midnight():
    first, second = read("time,e2e_ms\n23:59:59,5\n00:00:01,5\n").requests["arrival_ns"].to_pylist()
    assert second - first == 2 * 10**9


def test_files_that_overlap_in_time_count_each_request_once():
    header, *body = table("timestamp")
    rows = read(header + "".join(body[:40]), header + "".join(body[20:]), header + "".join(body[25:30]))
    assert (latencies(rows), "20 of its requests are in an earlier file" in said(rows)) == (LATENCIES, True)


def test_a_row_that_two_clients_logged_alike_stays():
    header, *body = table("timestamp")
    other = [f"{stamp(second)},7\n" for second in range(60)]
    assert read(header + "".join(body), header + "".join([body[9], *other])).requests.num_rows == 121


def logged(row, **more):
    start = T0 / 1e9 + row + 0.123
    return {"startTime": start, "completionStartTime": start + 0.05, "endTime": start + 0.5, **more}


@pytest.mark.parametrize("name", ["response_time", "latency_s"])
def test_a_latency_that_measures_only_a_part_gives_way_to_the_rows_own_times(name):
    log = lines(*(logged(row, **{name: 0.05 if row % 3 else 0.5}) for row in range(30)))
    rows = read(log)
    assert {tuple(round(ms) for ms in timings(row)[:2]) for row in requests(rows)} == {(500, 50)}
    assert f"in 20 of 30 rows (first at line 2), column {name!r} is not" in said(rows)
    insisted = read(log, columns={"e2e": name}, units={"*": "s"})
    assert (min(latencies(insisted)), "the column was used" in said(insisted)) == (50, True)


def test_one_latency_that_its_row_contradicts_is_unknown():
    rows = read(lines(*(logged(row, latency_s=900 if row == 7 else 0.5) for row in range(30))))
    assert (latencies(rows), "line 8" in said(rows)) == ([*[500] * 7, None, *[500] * 22], True)


def test_times_in_whole_seconds_contradict_nothing():
    rows = read("start,end,latency_ms\n" + "".join(f"{stamp(n)},{stamp(n + n % 2)},400\n" for n in range(9)))
    assert (set(latencies(rows)), rows.warnings) == ({400}, ())


@pytest.mark.parametrize("tokens", [",output_tokens", ",x_id"])
def test_a_first_token_stamped_at_the_end_is_unknown(tokens):
    rows = read(f"ttft_ms,latency_ms{tokens}\n50,500,40\n900,900,40\n699.5,700,3\n")
    assert [timings(row)[:2] for row in requests(rows)] == [(500, 50), (900, None), (700, None)]
    assert "in 2 requests" in said(rows) or rows.requests["discarded"].to_pylist().count(["ttft_ns"]) == 2


def test_an_answer_of_one_token_keeps_its_ttft():
    assert timings(only(read("ttft_ms,latency_ms,output_tokens\n50,50,1\n")))[:2] == (50, 50)


def test_an_odd_character_in_a_name_spoils_nothing():
    names = ["chat\xa0team", "a\0b", *(f"team {letter}" for letter in "abcdefghij")]
    rows = read("latency_ms,tenant\n" + "".join(f"5,{name}\n" for name in names))
    assert [row["attributes"]["tenant"] for row in requests(rows)] == ["chat team", *names[1:]]


def test_a_header_alone_is_a_table_without_requests():
    with pytest.raises(InputError, match="read as CSV table, it gave no request"):
        read("ttft_ms,latency_ms\n")


def test_a_runs_own_start_and_end_are_no_request():
    with pytest.raises(InputError, match="as of a whole run"):
        read({"model": "m", "num_requests": 300, "started_at": stamp(0), "finished_at": stamp(66)})


def test_the_names_of_other_tools_are_known():
    lmbench = "prompt_tokens,generation_tokens,ttft,generation_time,launch_time,finish_time\n"
    request = only(read(lmbench + "76.0,20.0,0.25,0.5,1800000000.25,1800000001\n"))
    assert (timings(request)[:2], request["output_tokens"], request["arrival_ns"]) == (
        (750, 250),
        20,
        ns(250),
    )
    request = only(read("n_prompt,n_gen,queued_s,ttft_s,latency_s\n70,20,0.01,0.05,0.5\n"))
    assert (request["prompt_tokens"], request["output_tokens"]) == (70, 20)
    assert timings(request) == (500, 50, 10, 40, 450)


def test_content_under_a_name_that_is_run_together_is_dropped():
    secret = [
        "systemprompt",
        "userprompt",
        "apikey",
        "chat_history",
        "APIKEY",
        "accesstoken",
        "promptraw",
        "requestbody",
    ]
    kept = ["subsystem", "chat_id", "promptid", "tenant"]
    request = only(read({"e2e_ms": 5, **dict.fromkeys(secret, SECRET), **dict.fromkeys(kept, "a")}))
    assert list(request["attributes"]) == kept
