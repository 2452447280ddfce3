"""Each cause, on a trace whose answer can be worked out on paper: see `paper`."""

from dataclasses import replace

import pyarrow as pa
import pytest

from taillens_data.tables import SAMPLES, Signal
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from tests.diagnosis.paper import Request, calm, ledger_of, run
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.simulated import START_NS

OWN = {"long_input": 20, "long_output": 100}


def causes(rows, name, **asked):
    return ledger_of(rows, **asked)[name]["causes_ms"]


def about(**ms):
    """These and no others, to within half a step or 3%."""
    return pytest.approx({cause.value: ms.get(cause, 0) for cause in Cause}, abs=5, rel=0.03)


def test_a_long_prompt_alone_is_its_own_work():
    rows = run([*calm(), Request("document", 20_000, prompt=5000)])
    assert causes(rows, "document") == about(long_input=510, long_output=100)
    assert "the tail is long prompts" in diagnose(rows, AnalysisOptions()).finding.text


def test_a_long_answer_alone_is_its_own_work_and_nothing_is_wrong():
    rows = run([*calm(100), Request("essay", 200_000, output=101)])
    assert causes(rows, "essay") == about(long_input=20, long_output=1000)
    finding = diagnose(rows, AnalysisOptions(percentile=99.5)).finding
    assert finding.text.startswith("Nothing is wrong: the tail is long answers")
    assert (finding.cause, finding.fault) == (Cause.LONG_OUTPUT, False)


def test_ordinary_prompts_in_its_steps_are_batching():
    others = [Request(f"other-{k}", 20_025 + 22 * k, prompt=120) for k in range(3)]
    rows = run([*calm(), Request("chat", 20_000), *others])
    assert causes(rows, "chat") == about(**OWN, batching=3 * 12)


def mixed(**engine):
    document = Request("document", 20_045, prompt=10_000, tenant="archive")
    return run([*calm(), Request("chat", 20_000), document, Request("behind", 20_550)], **engine)


@pytest.mark.parametrize(("steps", "evidence"), [(False, "inferred"), (True, "recorded")])
def test_a_long_prompt_stalls_a_decode_and_blocks_the_queue(steps, evidence):
    # The document's step runs from 20,050 to 21,060. `behind` arrives in the middle of it.
    rows = mixed(steps=steps)
    ledger = ledger_of(rows)
    assert ledger["chat"]["causes_ms"] == pytest.approx(about(**OWN, mixed_batch=1010).expected, abs=12)
    assert ledger["behind"]["causes_ms"] == about(**OWN, mixed_batch=510)
    assert [each["request_id"] for each in ledger["chat"]["delayed_by"]] == ["document"]
    assert [each["request_id"] for each in ledger["document"]["delayed"]] == ["chat", "behind"]
    assert ledger["document"]["delayed_by"] == []

    result = diagnose(rows, AnalysisOptions())
    [batch] = result.mixed_batches
    assert (batch.evidence, batch.kind, batch.long, batch.short) == (
        evidence,
        "prefill",
        ("document",),
        ("chat", "behind"),
    )
    assert (batch.start_ns - START_NS, batch.end_ns - START_NS) == (20_050 * 10**6, 21_060 * 10**6)
    assert batch.delay_ms == pytest.approx(1520, rel=0.02)
    assert (
        "took 1.1 s on average, and lost 1.0 s of that to other requests' prompts of 10,000+"
        in result.finding.text
    )


def test_each_metric_has_its_own_part_of_the_delay():
    rows = mixed()
    assert causes(rows, "chat", metric=Metric.TTFT) == about(long_input=20)
    assert causes(rows, "behind", metric=Metric.TTFT) == about(long_input=20, mixed_batch=510)
    assert causes(rows, "chat", metric=Metric.TPOT) == pytest.approx(
        about(long_output=10, mixed_batch=101).expected, abs=1.2
    )


def test_two_culprits_share_the_blame_by_their_cost_and_are_found_by_tenant():
    documents = [
        Request("large", 20_045, prompt=9000, tenant="archive"),
        Request("small", 21_500, prompt=3000, tenant="archive"),
    ]
    rows = run([*calm(), Request("chat", 20_000, output=70), *documents])
    blamed = {each["request_id"]: each["ms"] for each in ledger_of(rows)["chat"]["delayed_by"]}
    assert blamed == pytest.approx({"large": 900, "small": 300}, rel=0.03)
    [group] = diagnose(rows, AnalysisOptions()).culprits
    assert (group.attribute, group.value, group.culprits) == ("tenant", "archive", 2)
    assert (group.share_of_delay, group.share_of_requests) == pytest.approx((1, 2 / 15))


def test_a_long_prompt_that_delays_nobody_is_not_flagged():
    assert (
        diagnose(run([*calm(), Request("document", 20_000, prompt=10_000)]), AnalysisOptions()).mixed_batches
        == ()
    )


def test_with_recorded_steps_only_their_members_are_blamed():
    # The spans are those of a mixed batch, but no recorded step computes the document's prompt.
    rows = mixed(steps=True)
    steps = rows.steps.to_pylist()
    for step in steps:
        members = dict(zip(step["request_ids"], step["prefill_tokens"], strict=True))
        if members.get("document"):
            step["prefill_tokens"] = [0] * len(members)
    cleared = replace(rows, steps=pa.Table.from_pylist(steps, rows.steps.schema))
    assert diagnose(cleared, AnalysisOptions()).mixed_batches == ()


def pairs(count=6):
    return [
        each for one in calm(count) for each in (one, replace(one, name=f"{one.name}-twin", at=one.at + 5))
    ]


@pytest.mark.parametrize("steps", [False, True])
def test_a_static_batch_holds_a_short_answer_to_the_longest(steps):
    rows = run(
        [*pairs(), Request("essay", 20_000, output=201), Request("chat", 20_005)], cap=2, wait=50, steps=steps
    )
    assert causes(rows, "chat")["mixed_batch"] == pytest.approx(190 * 10, rel=0.03)
    [batch] = diagnose(rows, AnalysisOptions()).mixed_batches
    assert (batch.kind, batch.long, batch.short) == ("static", ("essay",), ("chat",))
    assert batch.idle_share == pytest.approx(190 / (2 * 301))


def test_a_static_batch_pads_a_short_prompt_to_the_longest():
    waits = [Request(f"alone-{k}", 15_000 + 1000 * k) for k in range(2)]  # these show that batches are static
    both = [Request("document", 20_000, prompt=5000), Request("chat", 20_005)]
    rows = run([*pairs(), *waits, *both], cap=2, wait=50)
    assert causes(rows, "chat")["mixed_batch"] == pytest.approx(2 * 500 - 10, rel=0.06)


def test_waiting_for_a_batch_on_an_idle_engine_is_the_window():
    rows = run([*calm(), Request("chat", 20_000)], cap=8, wait=300)
    assert causes(rows, "chat") == about(**OWN, batch_window=300)
    [remedy] = diagnose(rows, AnalysisOptions()).remedies
    assert remedy.gain.before_ms - remedy.gain.after_ms == pytest.approx(270, rel=0.05)


def test_waiting_behind_a_cap_that_could_be_raised_is_the_slot_limit():
    # Two at a time, six end after 130, 260 and 390 ms; together, all after 170. That gains the pairs
    # -40, 90 and 220 ms, so 270 of every 310 gained is at nobody's expense.
    bursts = [Request(f"{burst}-{k}", 20_000 + 5000 * burst) for burst in range(3) for k in range(6)]
    rows = run([*calm(), *bursts], cap=2)
    assert causes(rows, "0-5")["slot_limit"] == pytest.approx(220 * 270 / 310, abs=10)
    assert "behind a cap of 2 running requests" in diagnose(rows, AnalysisOptions()).finding.text


def test_more_prefill_than_the_gpu_can_do_is_overload():
    # Each brings 10 ms of prefill and they come 2 ms apart. The last comes at 98 and has its first token
    # at 530, after three steps and all 50 prompts; 20 ms of that is its own.
    rows = run([*calm(), *(Request(f"burst-{k}", 20_000 + 2 * k, output=2) for k in range(50))])
    parts = causes(rows, "burst-49", metric=Metric.TTFT)
    assert parts["overload"] == pytest.approx(530 - 98 - 20, rel=0.1)
    assert diagnose(rows, AnalysisOptions(metric=Metric.TTFT)).finding.cause is Cause.OVERLOAD


def test_waiting_for_blocks_is_kv_pressure():
    # 2,100 tokens hold two large requests or four small ones, so it is not a cap on sequences.
    large = [Request(f"large-{k}", 20_000 + k, prompt=950, output=60) for k in range(6)]
    small = [Request(f"small-{k}", 30_000 + k, prompt=450, output=60) for k in range(12)]
    rows = run([*calm(prompt=500), *calm(start=40_000), *large, *small], kv=2100)
    full = {
        "replica": "engine",
        "name": Signal.KV_USAGE,
        "series": "",
        "time_ns": START_NS + 20_500 * 10**6,
        "value": 0.97,
    }
    for given in (rows, replace(rows, samples=pa.Table.from_pylist([full], SAMPLES))):
        # Three rounds of 790 ms, against one of 600 + 570 with room for all.
        assert causes(given, "large-5")["kv_pressure"] == pytest.approx(3 * 790 - 1170, rel=0.08)
        assert diagnose(given, AnalysisOptions()).finding.cause is Cause.KV_PRESSURE


def test_recomputing_a_prefix_that_used_to_hit_is_a_cache_miss():
    hits = [replace(each, prompt=each.prompt + 3000, cached=3000) for each in calm(40)]
    misses = [Request(f"miss-{k}", 50_000 + 1000 * k, prompt=3100) for k in range(30)]
    rows = run([*hits, *misses])
    assert causes(rows, "miss-20") == about(**OWN, prefix_cache_miss=300)
    assert causes(run(misses), "miss-20") == about(long_input=320, long_output=100)
    assert causes(run(misses), "miss-20", usual_cached_tokens=3000)["prefix_cache_miss"] == pytest.approx(
        300, rel=0.25
    )


def test_the_same_work_taking_twice_as_long_is_slow_steps():
    traffic = [Request(f"chat-{k}", 150 * k, prompt=90 + k % 3 * 10) for k in range(120)]
    traffic = [replace(each, at=2 * each.at) for each in traffic]
    rows = run(traffic, slower=lambda now: 2 if 12_000 <= now < 18_000 else 1)
    assert causes(rows, "chat-49") == about(**OWN, slow_steps=120)
    assert causes(rows, "chat-19") == about(**OWN)
    [stretch] = diagnose(rows, AnalysisOptions()).replicas[0].slow_steps
    assert stretch.slower == pytest.approx(2, rel=0.05)
    assert ((stretch.start_ns - START_NS) / 1e9, (stretch.end_ns - START_NS) / 1e9) == pytest.approx(
        (12, 18), abs=0.4
    )


def test_a_silence_with_work_pending_is_a_stall():
    rows = run([*calm(), Request("running", 20_000), Request("arriving", 20_550)], stall=(20_050, 21_050))
    assert causes(rows, "running")["stall"] == pytest.approx(1000, abs=15)
    assert causes(rows, "arriving")["stall"] == pytest.approx(500, abs=15)
    assert "stood still (1 stall, of 1.0 s)" in diagnose(rows, AnalysisOptions()).finding.text


def test_time_outside_the_engine_either_way_is_the_front_end():
    rows = run([*calm(), Request("slow in", 20_000, before=400), Request("slow out", 22_000, after=300)])
    assert causes(rows, "slow in")["frontend"] == pytest.approx(400, abs=25)
    assert causes(rows, "slow out") == about(**OWN, frontend=300)


def test_time_that_nothing_accounts_for_is_unexplained_and_says_what_to_record():
    rows = run([*calm(), Request("odd", 20_000)], slower=lambda now: 5 if now >= 20_020 else 1)
    assert causes(rows, "odd") == about(**OWN, unexplained=400)
    finding = diagnose(rows, AnalysisOptions()).finding
    assert (finding.cause, finding.fault) == (Cause.UNEXPLAINED, False)
    assert "probe" in finding.record_next


def test_starved_long_requests_show_in_their_class():
    documents = [Request(f"document-{k}", 20_000 + k, prompt=5000, output=60) for k in range(6)]
    classes = {
        each.prompt: each for each in diagnose(run([*calm(), *documents], cap=1), AnalysisOptions()).classes
    }
    assert (classes["short"].count, classes["long"].count) == (12, 6)
    assert classes["short"].slowdown.max == pytest.approx(1, abs=0.05)
    assert classes["long"].slowdown.max == pytest.approx(6, rel=0.05)


def test_the_user_can_say_what_is_long():
    assert diagnose(mixed(), AnalysisOptions(long_prompt_tokens=20_000)).mixed_batches == ()


@pytest.mark.parametrize(("since", "missed_ms"), [(0, 90), (240, 0)], ids=["from the start", "a brief spell"])
def test_hits_that_end_are_a_fall_only_if_they_were_the_usual(since, missed_ms):
    requests = [Request(str(k), 500 * k, prompt=1000, cached=900 * (since <= k < 300)) for k in range(400)]
    assert causes(run(requests), "390")["prefix_cache_miss"] == pytest.approx(missed_ms, abs=15)
