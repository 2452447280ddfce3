"""One absurd span or row among good ones: the finding and the throughput stay, or a warning names it."""

import random
import time
from functools import cache

import pyarrow as pa
import pytest

from taillens.api import diagnosing
from taillens.query.loading import Origin, Trace, load_stored
from taillens_collectors.files import read_uploads
from taillens_data.errors import InputError
from taillens_data.joins import assemble
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.diagnose import diagnose
from taillens_diagnosis.table.dataset import Dataset
from tests.app.query import runs
from tests.collectors.builders import export, lines, read, vllm_span
from tests.diagnosis.simulated import chats, served

DAY_MS, YEAR_MS = 86_400_000, 365 * 86_400_000
FAULTS = {  # each gives the odd request's start and figures
    "uptime": lambda rng: {"start": -57 * YEAR_MS + rng.uniform(0, 30 * DAY_MS)},
    "2100": lambda rng: {"start": 73 * YEAR_MS},
    "off by hours or months": lambda rng: {"start": rng.choice([-1, 1]) * 10 ** rng.uniform(5.5, 10)},
    "output": lambda rng: {"output": round(10 ** rng.uniform(4, 9))},
    "prompt": lambda rng: {"prompt": round(10 ** rng.uniform(5, 12))},
    "first token at the end": lambda rng: {"prefill": 400, "decode": 0.001},
    "days long": lambda rng: {"decode": 10 ** rng.uniform(6, 8.7)},
}
NO_EFFECT = ("uptime", "2100", "output", "prompt")


@cache
def good():
    rows = served(chats(1, 60, rate=3), seed=1).requests.to_pylist()
    return [
        {
            "id": row["request_id"],
            "start": (row["arrival_ns"] - rows[0]["arrival_ns"]) / 1e6,
            "outside": (row["ttft_ns"] - row["queue_ns"] - row["prefill_ns"]) / 1e6,
            **{phase: row[f"{phase}_ns"] / 1e6 for phase in ("queue", "prefill", "decode")},
            "prompt": row["prompt_tokens"],
            "output": row["output_tokens"],
        }
        for row in rows
    ]


def as_spans(requests):
    return lines(export(*(vllm_span(**request) for request in requests)))


def as_table(requests):
    text = "id,start_ms,ttft_ms,e2e_ms,queue_ms,prefill_ms,decode_ms,prompt_tokens,output_tokens\n"
    for each in requests:
        ttft = each["outside"] + each["queue"] + each["prefill"]
        times = (1_800_000_000_000 + each["start"], ttft, ttft + each["decode"])
        cells = (
            each["id"],
            *times,
            *(each[key] for key in ("queue", "prefill", "decode", "prompt", "output")),
        )
        text += ",".join(map(str, cells)) + "\n"
    return text


def diagnosed(trace):
    return diagnose(trace.dataset, diagnosing.options_for(trace))


def of_file(content):
    return diagnosed(Trace(Dataset(read(content)), Origin("", (), None, Window())))


@cache
def baseline(write):
    return of_file(write(good()))


def agree(report, other):
    """With one output length unknown, no rate of tokens is given."""
    ours, theirs = report.throughput, other.throughput
    return (
        report.finding.cause == other.finding.cause
        and ours.requests_per_s == pytest.approx(theirs.requests_per_s, rel=0.02)
        and ours.output_tokens_per_s in (None, pytest.approx(theirs.output_tokens_per_s, rel=0.02))
    )


@pytest.mark.parametrize("write", [as_spans, as_table])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_absurd_request_changes_nothing_or_is_named(write, fault):
    rng = random.Random(f"{write.__name__} {fault}")
    requests = list(good())
    # One more slow request would change the tail even if nothing were wrong with it.
    quick = rng.choice(sorted(requests, key=lambda request: request["decode"])[: len(requests) // 2])
    requests.insert(rng.randrange(len(requests)), quick | FAULTS[fault](rng) | {"id": "odd"})
    report = of_file(write(requests))
    assert "'odd'" not in " ".join(baseline(write).warnings)
    assert "1 request ('odd')" in " ".join(report.warnings)
    assert fault not in NO_EFFECT or agree(report, baseline(write))


def test_a_sender_whose_clock_is_hours_off_gets_a_warning():
    late = [each | {"start": each["start"] + DAY_MS / 3 * (n % 4 == 0)} for n, each in enumerate(good())]
    assert "No request arrived for 8 h" in read(as_spans(late)).warnings[0]


def test_a_client_on_a_clock_of_its_own_is_no_fault():
    rows = read(as_spans(good()), "start_s,e2e_ms\n" + "".join(f"{n}.5,500\n" for n in range(40)))
    assert (rows.requests.num_rows, rows.skipped, rows.warnings) == (len(good()) + 40, 0, ())


def test_a_gpu_reading_from_2100_is_set_aside():
    days = ["2027/01/15"] * 9 + ["2100/01/01"]
    rows = read(
        "timestamp, memory.used [MiB]\n"
        + "".join(f"{day} 08:00:0{n}.000, 5 MiB\n" for n, day in enumerate(days))
    )
    assert (rows.samples.num_rows, "dated 2100-01-01" in rows.warnings[0]) == (9, True)


@pytest.mark.parametrize("year", [1970, 2100])
def test_a_live_run_that_holds_a_misdated_span_keeps_its_default_window(store, year):
    rows = read_uploads([("spans", as_spans(good()))]).rows
    arrivals = rows.requests["arrival_ns"].to_numpy()
    arrivals = arrivals - arrivals.max() + time.time_ns() - 5 * 3600 * 10**9  # its traffic ended hours ago
    sent = runs.changed(rows.requests, arrival_ns=pa.array(arrivals))
    odd = runs.changed(sent[:1], span_id="odd", arrival_ns=(year - 1970) * YEAR_MS * 10**6 + 10**12)
    for requests in (sent, odd):
        with store.live_commit("live") as commit:
            commit.add(Rows(requests))
    [run] = store.runs()
    assert (run.first_ns, run.last_ns) == (arrivals.min(), arrivals.max())
    report = diagnosed(load_stored(store, "live", Window()))
    assert (report.requests.completed, agree(report, baseline(as_spans))) == (len(good()), True)
    whole = diagnosed(load_stored(store, "live", Window(since_ns=0)))
    assert (whole.requests.skipped, "clock fault" in " ".join(whole.warnings)) == (1, True)


@pytest.mark.slow
def test_a_large_window_is_checked_like_a_small_one(store, streamed):
    rows = runs.absurd()
    store.import_rows(rows, "run")
    report = diagnosed(load_stored(store, "run", Window()))
    whole = diagnosed(Trace(Dataset(assemble(rows)), Origin("", (), None, Window())))
    assert (report.requests.skipped, report.throughput) == (2, whole.throughput)
    assert report.tail.causes_ms == pytest.approx(whole.tail.causes_ms, rel=1e-6, abs=1e-6)
    named = [each for each in whole.warnings if "is impossible in so little time" in each]
    assert len(named) == 2
    assert set(named) < set(report.warnings)
    assert sum("clock fault" in each for each in report.warnings) == 2


@pytest.mark.parametrize("change", ["cut", "mapped", "timed"])
def test_importing_the_same_requests_in_another_way_doubles_none(store, change):
    def imported(names, rows):
        body = "".join(f"{1_800_000_000 + n},{500 + n},{n}\n" for n in rows)
        return store.import_rows(read_uploads([("file", f"{names}\n{body}".encode())]).rows, "run")

    first = {"timed": "when,e2e_ms,size"}.get(change, "start,e2e_ms,size")
    imported(first, range(40))
    if change == "cut":
        assert "20 of the requests have the times" in " ".join(
            imported("start,e2e_ms,isl", range(20, 60)).warnings
        )
    else:
        with pytest.raises(InputError, match="holds these requests already"):
            imported("start,e2e_ms,isl", range(40))
    assert not any(
        "have the times" in each for each in imported("start,e2e_ms,isl", range(100, 140)).warnings
    )
    assert store.runs()[0].requests == (100 if change == "cut" else 80)
