import itertools
import json
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taillens_probe import Probe, packing, tracker
from taillens_probe import probe as probe_module
from taillens_probe.file import FileOutput
from taillens_probe.records import Request, Step
from tests.probe.recording import answer, eventually, read, unpack

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_a_request_that_is_open_at_the_end_is_recorded_as_cancelled(file):
    with Probe(file=file) as probe:
        probe.arrive("a", 40)
    assert read(file).requests["a"]["taillens.outcome"] == "cancelled"


def test_a_request_is_split_into_phases_by_its_steps(file, monkeypatch):
    clock = itertools.count(1000, 100)
    monkeypatch.setattr(probe_module, "time", SimpleNamespace(time_ns=lambda: next(clock)))
    with Probe(file=file, model="m", engine="mine", conditions={"max_num_seqs": 4, "unknown": None}) as probe:
        probe.arrive("a", 40, queue_class="offline", attributes={"tenant": "t"})  # 1000
        probe.cache_hit("a", 16)
        probe.end_step(probe.begin_step({"a": 14}, waiting=3, kv_usage=0.5), {})  # 1100 to 1200
        probe.end_step(probe.begin_step({"a": 10}), {"a": 1})  # 1300 to 1400
        probe.preempt("a")
        probe.cache_hit("a", 32)
        probe.end_step(probe.begin_step({"a": 9}), {"a": 2})  # 1500 to 1600
        probe.finish("a", reason="stop")  # 1700

    recording = read(file)
    request = recording.requests["a"]
    expected = {
        "gen_ai.request.model": "m",
        "gen_ai.usage.input_tokens": 40,
        "gen_ai.usage.cache_read.input_tokens": 16,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.response.finish_reasons": ["stop"],
        "taillens.outcome": "completed",
        "taillens.preemptions": 1,
        "taillens.queue_ns": 100,
        "taillens.prefill_ns": 300,
        "taillens.decode_ns": 300,
        "taillens.ttft_ns": 400,
        "class": "offline",
        "tenant": "t",
    }
    assert {key: request[key] for key in expected} == expected
    assert [
        (span["name"], span["startTimeUnixNano"], span["endTimeUnixNano"])
        for span in recording.spans
        if span.get("parentSpanId") == request["spanId"]
    ] == [("queue", "1000", "1100"), ("prefill", "1100", "1400"), ("decode", "1400", "1700")]
    assert [(step["start"], step["end"], step["members"], step["preempted"]) for step in recording.steps] == [
        (1100, 1200, {"a": (14, 0)}, []),
        (1300, 1400, {"a": (10, 1)}, []),
        (1500, 1600, {"a": (9, 2)}, ["a"]),
    ]
    assert (recording.steps[0]["waiting"], recording.steps[0]["kv"]) == (3, 0.5)
    assert not {"waiting", "kv", "gpu"} & recording.steps[1].keys()
    assert recording.resource["taillens.condition.max_num_seqs"] == "4"
    assert "taillens.condition.unknown" not in recording.resource
    totals = ["prompt_tokens", "output_tokens", "prefix_queries", "prefix_hits", "preemptions", "completed"]
    assert [recording.last(f"{name}_total") for name in totals] == [33, 3, 40, 16, 1, 1]


@pytest.mark.parametrize(("outcome", "children"), [("cancelled", ["queue"]), ("refused", [])])
def test_a_request_that_never_ran_has_no_invented_phases(file, outcome, children):
    with Probe(file=file) as probe:
        probe.arrive("a", 5)
        probe.finish("a", outcome)
    recording = read(file)
    assert recording.requests["a"]["taillens.outcome"] == outcome
    assert not [key for key in recording.requests["a"] if key.endswith("_ns") or "cache" in key]
    assert [span["name"] for span in recording.spans[1:]] == children
    assert recording.last("failed_total") == 1


@pytest.mark.parametrize("flags", ["01", "00"])
def test_a_traceparent_is_continued_even_if_unsampled(file, flags):
    with Probe(file=file) as probe:
        answer(probe, "a", traceparent=f"00-{TRACE}-{PARENT}-{flags}")
        answer(probe, "b", traceparent="nonsense")
    requests = read(file).requests
    assert (requests["a"]["traceId"], requests["a"]["parentSpanId"]) == (TRACE, PARENT)
    assert "parentSpanId" not in requests["b"]


def test_an_engine_that_seeds_random_does_not_repeat_span_ids(file):
    for _ in range(2):
        random.seed(0)
        with Probe(file=file) as probe:
            answer(probe, "a")
    spans = read(file).spans
    assert len({span["spanId"] for span in spans}) == len(spans) == 10


def test_batches_of_a_thousand_are_whole_and_unchanged_members_cost_nothing(tmp_path):
    ids = [f"request-{number}" for number in range(1000)]
    with Probe(file=tmp_path / "probe.jsonl.gz", interval_s=600) as probe:
        for request_id in ids:
            probe.arrive(request_id, 1)
        for _ in range(50):
            probe.end_step(probe.begin_step(dict.fromkeys(ids, 0)), dict.fromkeys(ids, 1))
    recording = read(tmp_path / "probe.jsonl.gz")
    assert [step["members"] for step in recording.steps] == [dict.fromkeys(ids, (0, 1))] * 50
    assert sum(len(span.get("taillens.steps", "")) for span in recording.spans) < 60_000


memberships = st.dictionaries(st.integers(0, 5), st.tuples(st.integers(0, 2), st.integers(0, 1)))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(memberships, max_size=12), st.integers(1, 60))
def test_packing_loses_nothing_wherever_records_are_cut(batches, max_entries):
    requests = [Request(f"r{number}", 0) for number in range(6)]
    steps = [
        Step(
            10 * at,
            [],
            [prefill for prefill, _ in batch.values()],
            members=[requests[number] for number in batch],
            end_ns=10 * at + 15,
            output_tokens=[output for _, output in batch.values()],
        )
        for at, batch in enumerate(batches)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "MAX_ENTRIES", max_entries)
        unpacked = [step for packed in packing.pack(steps) for step in unpack(packed.text, packed.start_ns)]
    assert [(step["start"], step["members"]) for step in unpacked] == [
        (10 * at, {f"r{number}": counts for number, counts in batch.items()})
        for at, batch in enumerate(batches)
    ]


def test_two_requests_with_one_public_id_stay_two(file):
    with Probe(file=file) as probe:
        probe.arrive("a", 1, public_id="same")
        probe.arrive("b", 1, public_id="same")
        probe.end_step(probe.begin_step({"a": 1, "b": 1}), {})
    (step,) = read(file).steps
    assert (step["size"], list(step["members"])) == (2, ["same"])


def test_numpy_numbers_and_odd_attributes_give_valid_json(file):
    with Probe(file=file) as probe:
        probe.arrive("a\n\udc80", np.int64(3), attributes={"odd": object(), "ratio": float("nan")})
        step = probe.begin_step({"a\n\udc80": np.int32(3)}, waiting=np.int64(0), kv_usage=np.float32("nan"))
        probe.end_step(step, {"a\n\udc80": np.int64(1)})
        probe.finish("a\n\udc80")
    for line in file.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    assert [step["members"] for step in read(file).steps] == [{"a\n?": (3, 1)}]
    assert probe.dropped == 0


def test_wrong_calls_are_counted_logged_once_and_never_raised(file, caplog):
    with Probe(file=file) as probe:
        probe.arrive("a", "many")
        probe.end_step(probe.begin_step(None), {})
        probe.arrive("b", 1)
        probe.finish("b", "aborted")
        probe.finish("never arrived")
        answer(probe, "c")
    recording = read(file)
    assert list(recording.requests) == ["c"]
    assert probe.dropped == recording.last("probe_dropped_total") == 3
    assert len([record for record in caplog.records if record.levelname == "ERROR"]) == 1


def test_a_hung_output_costs_records_and_not_the_engines_time(file, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    write = FileOutput.send_spans

    def hang(output, batch):
        entered.set()
        released.wait(60)
        write(output, batch)

    monkeypatch.setattr(FileOutput, "send_spans", hang)
    with Probe(file=file, buffer_size=330, interval_s=0.01) as probe:
        probe.arrive("first", 1)
        probe.finish("first")
        assert entered.wait(60)
        for number in range(100):
            answer(probe, f"r{number}")
        assert probe.dropped == 180  # a request and its step weigh 33, so ten of each fit
        released.set()
    recording = read(file)
    assert (len(recording.requests), len(recording.steps)) == (11, 10)
    assert recording.last("probe_dropped_total") == 180


def test_queued_calls_are_bounded_while_the_exporter_is_stuck(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_CALLS", 10)
    kept = tracker.RequestTracker(1_000_000)
    for _ in range(100):
        kept.defer(tracker.RequestTracker.preempt, "a")
    assert kept.metrics()["preemptions_total"] >= 90


def test_an_engine_may_reuse_what_it_passed_in(file):
    with Probe(file=file, interval_s=600) as probe:
        counts, attributes = {"a": 5}, {"tenant": "t"}
        probe.arrive("a", 5, attributes=attributes)
        step = probe.begin_step(counts)
        counts["a"] = 1
        probe.end_step(step, counts)
        counts.clear()
        attributes.clear()
        probe.finish("a")
    recording = read(file)
    assert (recording.steps[0]["members"], recording.requests["a"]["tenant"]) == ({"a": (5, 1)}, "t")


def test_counts_that_are_not_numbers_cost_their_step_alone(file):
    with Probe(file=file) as probe:
        probe.end_step(probe.begin_step({"a": 1}), {"a": "one"})
        answer(probe, "b")
    assert ([step["members"] for step in read(file).steps], probe.dropped) == ([{"b": (10, 1)}], 1)


def test_a_failing_output_is_counted_and_recording_goes_on(file, monkeypatch):
    with Probe(file=file, interval_s=0.01) as probe:
        with monkeypatch.context() as patch:
            patch.setattr(FileOutput, "send_spans", lambda *_: 1 / 0)
            answer(probe, "lost")
            eventually(lambda: probe.dropped == 2)
        answer(probe, "kept")
    recording = read(file)
    assert (list(recording.requests), recording.last("probe_dropped_total")) == (["kept"], 2)


def test_requests_that_are_never_finished_do_not_pile_up(file):
    with Probe(file=file, buffer_size=160) as probe:
        for number in range(25):
            probe.arrive(str(number), 1)
    assert (len(read(file).requests), probe.dropped) == (10, 15)


def test_a_probe_needs_an_output():
    with pytest.raises(ValueError, match="endpoint, file or port"):
        Probe()
