"""The finding from an engine's log alone, and what a log adds to scrapes."""

import pytest

from taillens_data.tables import Rows
from taillens_diagnosis.core.options import AnalysisOptions
from tests.collectors.builders import read
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.plain.inputs import Slowdown
from tests.diagnosis.scrapes import logs
from tests.diagnosis.scrapes.engines import START_NS, chats, scraped, together, with_more
from tests.diagnosis.scrapes.logs import decode, moment, sglang, statistics

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
RUNS = {
    "healthy": lambda: chats(seconds=240),
    "often idle": lambda: chats(per_s=0.4, seconds=900),
    "slot_limit": lambda: chats(slots=8),
    "kv_pressure": lambda: chats(kv_tokens=3200),
    "overload": lambda: with_more(chats(per_s=4, seconds=240), range(120_000, 145_000, 40)),
    "slow_steps": lambda: chats(per_s=3, seconds=360).with_engine(slowdowns=(Slowdown(150_000, 270_000, 3),)),
    "mixed_batch": lambda: with_more(
        chats(per_s=4, seconds=240), range(100_000, 170_000, 4000), prompt=14_000
    ),
}


def found_in(*lines):
    return diagnose(read("".join(lines)), AnalysisOptions())


def compiling(seconds):
    return (
        f"(Worker_TP0 pid=9) WARNING {moment(seconds):%m-%d %H:%M:%S} [jit_monitor.py:103] "
        "Triton kernel JIT compilation during inference: secret_kernel. This causes a latency spike.\n"
    )


def steady(start, stop):
    return [statistics(each, 7 + each // 10 % 4) for each in range(start, stop, 10)]


@pytest.mark.parametrize("log_of", [logs.of_vllm, logs.of_sglang])
@pytest.mark.parametrize("planted", RUNS)
def test_a_simulated_engines_log_gives_the_planted_cause_or_none(planted, log_of):
    found = found_in(log_of(RUNS[planted]()))
    shows = planted not in ("healthy", "often idle", "mixed_batch")
    assert (found.finding.cause, found.finding.fault) == (
        (planted, True) if shows else ("unexplained", False)
    )
    assert {each.cause for each in found.incidents} <= {planted}
    assert ("No fault shows in the log" in found.finding.text) == (planted in ("healthy", "often idle"))
    assert not found.scraped.histograms
    assert found.requests.completed is None


@pytest.mark.parametrize(("usage", "cause"), [(0.25, "overload"), (0.8, "unexplained")])
def test_a_pile_of_requests_is_overload_unless_they_are_longer_than_usual(usage, cause):
    pile = [statistics(each, 253, 20, usage=usage, prompt=20_000, output=5000) for each in (900, 910)]
    found = found_in(*steady(0, 900), *pile, *steady(920, 1200))
    assert found.finding.cause == cause
    assert ("from 14:28:10 to 14:28:40" in found.finding.text) == (cause == "overload")


def test_compilation_while_requests_run_is_a_stall_of_unknown_length():
    lines = [
        *steady(0, 30),
        compiling(23),
        compiling(23),
        *steady(30, 80),
        compiling(76),
        compiling(86),
        *steady(80, 110),
    ]
    finding = found_in(*lines).finding
    assert (finding.cause, finding.fault) == ("stall", True)
    assert "compiled 3 kernels at times from 14:13:43 to 14:14:46" in finding.text
    assert "lost" not in finding.text
    assert "secret" not in finding.text


def test_compilation_for_the_first_request_is_no_fault():
    idle = statistics(10, 0, prompt=0, output=0)
    assert not found_in(
        compiling(3), idle, compiling(14), *steady(20, 50), compiling(45), *steady(50, 200)
    ).finding.fault


def test_a_full_kv_cache_and_then_slow_steps_are_two_incidents():
    filling = [decode(each * 0.37, 4, 3, usage=0.8 + each / 2000, rate=430) for each in range(400)]
    message = "KV cache pool is full. Retract requests. #retracted_reqs: 1, #new_token_ratio: 0.1 -> 0.7"
    slow = [decode(152 + 4 * each, 3, 4, usage=0.76, rate=30) for each in range(100)]
    found = found_in(*filling, sglang(148, message), *slow)
    assert [each.cause for each in sorted(found.incidents, key=lambda e: e.start_ns)] == [
        "kv_pressure",
        "slow_steps",
    ]
    assert found.finding.cause == "slow_steps"
    assert "the KV cache was full and requests were preempted at 14:15:" in found.finding.text


def test_idle_time_between_decode_lines_alone_is_not_slow_steps():
    busy, sporadic = (
        [decode(e, 1, rate=40) for e in range(90)],
        [decode(100 + 10 * e, 1, rate=4) for e in range(30)],
    )
    assert not found_in(*busy, *sporadic).finding.fault


def test_one_line_does_not_show_that_tokens_stopped():
    assert "no token" not in found_in(statistics(0, 3)).finding.text


def test_running_out_of_memory_is_never_no_fault():
    text = found_in(*(decode(each, 4) for each in range(60)), OOM).finding.text
    assert "ran out of GPU memory at 14:14:19" in text
    assert "No fault" not in text


def test_requests_without_tokens_are_unexplained_since_a_long_prefill_looks_the_same():
    finding = found_in(*steady(0, 100), statistics(100, 8, prompt=0, output=0)).finding
    assert (finding.cause, finding.text[:20]) == ("unexplained", "Requests stood still")
    assert "no token came while requests were running at 14:15:00" in finding.text


def test_a_ceiling_without_a_queue_is_pointed_out():
    finding = found_in(*(statistics(10 * each, 100 - each % 2) for each in range(9))).finding
    assert "stayed at 100" in finding.text
    assert not finding.fault


def test_an_idle_night_is_no_hole():
    idle = [statistics(100, 0), statistics(110, 0, prompt=0, output=0)]
    found = found_in(*steady(0, 100), *idle, *steady(30_000, 30_100))
    assert found.finding.text.startswith("No fault shows")
    assert "hole" not in " ".join(found.warnings)


def test_beside_scrapes_a_log_adds_only_its_events():
    dated = (f"{moment(0):%Y-%m-%d %H:%M:%S} start\n", *steady(0, 60), compiling(51), *steady(60, 120))
    found = diagnose(
        together(Rows(samples=scraped("stall").samples), read("".join(dated))), AnalysisOptions()
    )
    assert found.requests == diagnose(scraped("stall"), AnalysisOptions()).requests
    assert (found.finding.cause, found.fleet) == ("stall", None)
    assert "compiled 1 kernel at 14:14:11" in found.incidents[0].text
    assert found.incidents[0].start_ns <= START_NS + 51 * 10**9
