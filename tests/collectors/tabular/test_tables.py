import io
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from taillens_collectors.core.options import DEFAULTS, AmbiguityError, ReadOptions
from taillens_collectors.files import read_uploads
from taillens_data.errors import InputError
from tests.collectors.builders import MS, SECRET, T0, lines, ns, only, read, requests, timings

CLEAN = """\
request_id,start_time,ttft_ms,latency_ms,prompt_tokens,output_tokens,tenant
a,2027-01-15 08:00:00.250,50.5,1500.25,12000,10,Zoë
b,2027-01-15 08:00:01.000,60,700,90,12,acme
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        "sep=;\n" + EUROPEAN,
        EUROPEAN.replace("1500,25", "1.500,25")
        .replace("12000", "12.000")
        .replace("2027-01-15", "15.01.2027"),
        CLEAN.replace("1500.25", '"1,500.25"').replace("12000", '"12,000"').replace("2027-01-15", "1/15/27"),
        "Load test, January\nExported 2027-01-16\n\n" + CLEAN.replace("\nb", "\n,,,,,,\n\nb") + "\n\n",
        CLEAN.replace("ttft_ms", "Time To First Token (ms)").replace("latency_ms", "e2eLatencyMs"),
        CLEAN.replace("latency_ms", "latency").replace("1500.25", "1.50025 s").replace("700", "700ms"),
        CLEAN.replace("2027-01-15 08", "2027-01-15T09")
        .replace(".250", ".250+01:00")
        .replace(".000", "+0100"),
        CLEAN.replace(" 08", " 09").replace(".250", ".25+01").replace(".000", "+01"),
        CLEAN.replace("2027-01-15", "15 Jan 2027"),
        CLEAN.replace("2027-01-15 08:00:00.250", "1800000000.25").replace(
            "2027-01-15 08:00:01.000", "1800000001"
        ),
        CLEAN.replace("start_time", "Date,Time").replace(" 08", ",08"),
        CLEAN.replace("50.5", "\uff15\uff10\uff0e\uff15"),
        CLEAN + CLEAN,
        CLEAN.replace("\n", ",\n"),
    ],
    ids=range(20),
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(content):
    rows = read(content)
    assert (requests(rows), rows.warnings) == (requests(read(CLEAN)), ())


def test_a_clean_table_gives_its_values():
    first, _ = requests(read(CLEAN))
    assert (first["arrival_ns"], timings(first)) == (ns(250), (1500.25, 50.5, None, None, None))
    assert (first["prompt_tokens"], first["attributes"]) == (12000, {"tenant": "Zoë"})
    assert (first["boundary"], first["failures_visible"]) == ("client", False)


@pytest.mark.parametrize(
    ("content", "flag", "choice", "field", "value"),
    [
        ("id,latency\na,500\n", "--unit", "ms", "e2e_ns", 500 * 10**6),
        ("id,took_ms,size\na,500,3\n", "--column", "took_ms", "e2e_ns", 500 * 10**6),
        ("latency_ms,response_time_ms\n1,2\n", "--column", "response_time_ms", "e2e_ns", 2 * 10**6),
        ("id;latency_ms\na;1,234\n", "--decimal", ",", "e2e_ns", 1_234_000),
        ("id;latency_ms\na;1.234\n", "--decimal", ",", "e2e_ns", 1234 * 10**6),
        ("time,latency_ms\n01/02/2027 08:00,1\n", "--date-order", "mdy", "arrival_ns", ns(-13 * 86_400_000)),
        ("time,latency_ms\n12.5,1\n", "--unit", "s", "arrival_ns", 12_500_000_000),
    ],
)
def test_an_ambiguous_table_asks_and_is_read_with_the_answer(content, flag, choice, field, value):
    upload = [("table.csv", content.encode())]
    with pytest.raises(AmbiguityError, match=f"table.csv: .*{flag}") as asked:
        read_uploads(upload)
    assert choice in asked.value.choices
    assert only(read_uploads(upload, asked.value.answer(DEFAULTS, choice)).rows)[field] == value


def test_a_mapping_that_names_no_column_lists_them():
    with pytest.raises(InputError, match=r"no column 'x' for e2e; choose from 'request_id'"):
        read(CLEAN, columns={"e2e": "x"})


@pytest.mark.parametrize(
    "options",
    [{"columns": {"speed": "x"}}, {"units": {"*": "h"}}, {"date_order": "ymd"}, {"time_zone": "Mars/Base"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match="is not a"):
        ReadOptions(**options)


def test_phases_make_it_the_servers_view():
    request = only(read("queue_ms,prefill_ms,decode_ms,pod\n10,40,450,p1\n"))
    assert (timings(request), request["boundary"], request["replica"]) == (
        (500, 50, 10, 40, 450),
        "server",
        "p1",
    )


def test_latencies_are_worked_out_from_times():
    record = {"start": T0, "first_token_at": ns(50), "end": ns(500), "usage": {"completion_tokens": 4}}
    request = only(read(record))
    assert (timings(request)[:2], request["output_tokens"]) == ((500, 50), 4)


def test_a_status_column_gives_the_outcome():
    statuses = ["200", "ok", "length", "500", "429", "cancelled", "timeout"]
    rows = read("status,latency_ms\n" + "".join(f"{status},5\n" for status in statuses))
    assert rows.requests["outcome"].to_pylist() == ["completed"] * 3 + [
        "failed",
        "refused",
        "cancelled",
        "failed",
    ]
    rows = read(
        lines({"success": False, "error": {"message": SECRET}, "e2e_s": None}, {"success": 1, "e2e_s": 1})
    )
    assert rows.requests["outcome"].to_pylist() == ["failed", "completed"]


@pytest.mark.parametrize("order", [1, -1])
def test_any_column_can_tell_of_a_failure(order):
    table = [
        ["status_code", "success", "finish_reason", "error", "latency_ms"],
        ["200 OK", "true", "stop", "[]", "5"],
        ["200", "0", "", "", "5"],
        ["200", "true", "abort", "", "5"],
        ["200", "true", "stop", SECRET, "5"],
        ["429", "false", "", "busy", "5"],
    ]
    rows = read("".join(",".join(row[::order]) + "\n" for row in table))
    assert rows.requests["outcome"].to_pylist() == ["completed", "failed", "cancelled", "failed", "refused"]
    assert (rows.warnings, SECRET in repr(rows.requests.to_pylist())) == ((), False)


def test_an_unknown_status_fails_with_a_warning_and_a_named_column_stands_alone():
    table = "status,ok,latency_ms\ndropped,1,5\ndone,1,6\n"
    assert read(table).requests["outcome"].to_pylist() == ["failed", "completed"]
    assert "('dropped')" in read(table).warnings[0]
    assert read(table, columns={"status": "ok"}).requests["outcome"].to_pylist() == ["completed"] * 2


def test_tpot_gives_the_latency_only_where_nothing_else_does():
    rows = read("ttft_ms,tpot_ms,output_tokens\n50,10,46\n60,,1\n")
    assert [timings(row)[:2] for row in requests(rows)] == [(500, 50), (60, 60)]
    assert "TTFT + TPOT" in rows.warnings[0]
    assert timings(only(read("ttft_ms,tpot,output_tokens,e2e_ms\n50,10,46,700\n")))[:2] == (700, 50)


def test_ttft_alone_is_enough():
    rows = read("ttft_ms,took\n50,3\n")
    assert (timings(only(rows))[:2], "if 'took' or another" in rows.warnings[0]) == ((None, 50), True)


def test_ollamas_responses_are_stamped_at_their_end():
    durations = {"total_duration": 500 * MS, "prompt_eval_duration": 40 * MS, "eval_duration": 450 * MS}
    request = only(read({"created_at": "2027-01-15T08:00:00.5Z", **durations}))
    assert (request["arrival_ns"], timings(request)) == (T0, (500, 50, None, 40, 450))


def test_bad_cells_and_rows_are_counted_with_their_line():
    rows = read("id,latency_ms,ttft_ms\na,5,soon\nb,,\nc,5,1,9\nf,,\nd,-5,N/A\ne,6")
    assert [(row["request_id"], row["discarded"]) for row in requests(rows)] == [("a", []), ("d", ["e2e_ns"])]
    assert rows.skipped == 3
    assert [f"line {line}" in " ".join(rows.warnings) for line in (2, 3, 4, 5, 6, 7)] == [1, 1, 1, 0, 0, 1]


def test_equal_rows_stay_and_a_grown_file_doubles_nothing():
    short = "latency_ms\n5\n5\n"
    assert read(short, short + "6\n").requests.num_rows == 3


def test_prose_under_any_name_is_not_kept():
    assert only(read("latency_ms,q,route\n5,what is the capital of France,/chat\n"))["attributes"] == {
        "route": "/chat"
    }


def test_parquets_own_times_and_durations_are_read():
    start = pa.array([datetime(2027, 1, 15, 8, tzinfo=UTC)], pa.timestamp("ns", "Asia/Tokyo"))
    file = io.BytesIO()
    pq.write_table(pa.table({"start": start, "latency": [timedelta(milliseconds=500)]}), file)
    request = only(read(file.getvalue()))
    assert (request["arrival_ns"], timings(request)[0]) == (T0, 500)


def test_times_of_one_row_that_lie_years_apart_give_no_latency():
    rows = read("start,end,ttft_ms\n1800000000,1800000001,5\n1800000002,1900000000,5\n")
    assert [row["e2e_ns"] for row in requests(rows)] == [10**9, None]


def test_quoted_lines_may_cross_the_blocks_that_are_read(monkeypatch):
    body = "".join(f'{n + 1},"one\ntwo, ""three""\nfour",a\n{n + 1}.5,"x",b\n' for n in range(40))
    whole = read(text := f"latency_ms,prompt,tenant\n{body}oops,,\n")
    monkeypatch.setattr("taillens_collectors.formats.delimited._BLOCK_CHARACTERS", 1)
    monkeypatch.setattr("taillens_collectors.core.source._HEAD", 64)
    monkeypatch.setattr("taillens_collectors.core.source._CHUNK", 7)
    assert (len(whole.requests), "line 162" in whole.warnings[-1]) == (80, True)
    assert (requests(read(text)), read(text).warnings) == (requests(whole), whole.warnings)


def test_local_times_follow_a_change_of_the_clocks():
    rows = read("time,e2e_ms\n2027-03-28 01:59:59.5,5\n2027-03-28 03:00:00.5,5\n", time_zone="Europe/Paris")
    first, second = rows.requests["arrival_ns"].to_pylist()
    assert second - first == 10**9


def test_long_prompts_make_shorter_chunks_and_lose_no_row(monkeypatch):
    monkeypatch.setattr("taillens_collectors.tabular.table._CHUNK_BYTES", 20_000)
    rows = read("latency_ms,prompt\n" + "".join(f"{n},{'word ' * 1000}\n" for n in range(1, 21)))
    assert [timings(row)[0] for row in requests(rows)] == list(range(1, 21))
