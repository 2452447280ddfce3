"""Scrapes of the plain simulator and of a real vLLM, with no span."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import pytest

import taillens
from taillens_data.errors import NoDataError
from taillens_data.recordings import FOLDER
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.plain.scrapes import to_rows, to_text
from tests.diagnosis.scrapes.engines import FAULTS, FLEETS, START_NS, chats, fleet_text, scraped, text_of

ASKED = AnalysisOptions()


def said(result):
    assert result.finding.evidence == "metrics"
    return result.finding.cause if result.finding.fault or result.finding.cause == "unexplained" else None


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "how",
    [
        {},
        pytest.param({"engine": "sglang"}, marks=pytest.mark.slow),
        pytest.param({"every_s": 1}, marks=pytest.mark.slow),
        pytest.param({"every_s": 15}, marks=pytest.mark.slow),
        pytest.param({"every_s": 1, "histograms": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_planted_fault_is_named(fault, how):
    assert said(diagnose(scraped(fault, **how), ASKED)) == fault


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_live_scrape_needs_the_buckets_only_every_15_s(fault):
    samples = scraped(fault, every_s=1).samples
    due = (samples["time_ns"].to_numpy() - START_NS) % (15 * 10**9) == 0
    kept = samples.filter(due | samples["bound"].is_null().to_numpy())
    assert said(diagnose(Rows(samples=kept), ASKED)) == fault


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_three_scrapes_a_minute_apart_give_no_wrong_cause(fault):
    assert said(diagnose(scraped(fault, every_s=60), ASKED)) in (fault, "unexplained")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("healthy-a", None),
        ("kv-pressure", "kv_pressure"),
        ("slot-limit", "slot_limit"),
        ("engine-stall", "stall"),
        ("shared-gpu", "slow_steps"),
        ("mixed-8192", "mixed_batch"),
    ],
)
def test_a_real_engines_gauges_and_counters_give_the_planted_fault(name, fault):
    assert said(taillens.diagnose(FOLDER / name / "metrics.prom.gz")) == fault


@pytest.mark.parametrize("fault", FLEETS)
def test_the_odd_replica_of_a_fleet_is_named(fault):
    result = diagnose(to_rows(fleet_text(fault)), ASKED)
    assert (said(result), result.finding.replicas) == (fault, ("pod-1",) * bool(fault))
    assert [row.fault for row in result.fleet.rows] == [fault, None, None]
    assert sum(row.load_share for row in result.fleet.rows) == pytest.approx(1)


@pytest.mark.slow
def test_a_replica_is_still_judged_against_the_peers_that_a_filter_hides():
    rows = to_rows(fleet_text("slow_steps"))
    assert said(diagnose(rows, AnalysisOptions(window=Window(replica="pod-1")))) == "slow_steps"
    assert said(diagnose(rows, AnalysisOptions(window=Window(replica="pod-0")))) is None
    peaks = [diagnose(rows, AnalysisOptions(window=Window(replica=f"pod-{n}"))).watermarks for n in (0, 1)]
    assert peaks[0]["running"].peak < peaks[1]["running"].peak
    with pytest.raises(NoDataError, match="there is 'pod-0', 'pod-1', 'pod-2'"):
        diagnose(rows, AnalysisOptions(window=Window(replica="pod-9")))


def test_an_incident_has_its_time_and_a_window_before_it_is_calm():
    [incident] = diagnose(scraped("slow_steps"), ASKED).incidents
    assert [(each - START_NS) / 1e9 for each in (incident.start_ns, incident.end_ns)] == pytest.approx(
        [45, 80], abs=6
    )
    before = diagnose(scraped("slow_steps"), AnalysisOptions(window=Window(until_ns=START_NS + 35 * 10**9)))
    assert (said(before), before.incidents) == (None, ())


@pytest.mark.parametrize("fault", ["slot_limit", "slow_steps", "stall"])
def test_the_time_lost_is_about_what_the_twin_run_saves(fault):
    with_it, twin = (
        sum(r.finish - r.request.arrival for r in FAULTS[e]().run().results) for e in (fault, None)
    )
    assert 0.6 < diagnose(scraped(fault), ASKED).scraped.lost_ms[fault] / (with_it - twin) < 1.6


def test_means_are_exact_and_bounds_hold():
    results = FAULTS["slot_limit"]().run().results
    found = diagnose(scraped("slot_limit"), AnalysisOptions(slo=parse_slo("ttft=400ms,e2e=2.2s")))
    ttft, e2e = (
        np.array([getattr(r, end) - r.request.arrival for r in results]) for end in ("first", "finish")
    )
    for key, values in (("ttft_ms", ttft), ("e2e_ms", e2e)):
        figures = found.scraped.histograms[key]
        assert (figures.count, figures.mean) == (len(values), pytest.approx(values.mean()))
        for level in (50, 95, 99):
            bounds = getattr(figures, f"p{level}")
            assert bounds.low < np.percentile(values, level) <= bounds.high
    assert found.scraped.phases_ms["queue"] == pytest.approx(
        np.mean([r.admitted - r.queued for r in results])
    )
    assert sum(found.scraped.phases_ms.values()) == pytest.approx(e2e.mean())
    met = found.scraped.attainment
    assert met.low < np.mean((ttft <= 400) & (e2e <= 2200)) < met.high < 0.9
    assert "At most" in found.finding.text
    assert found.throughput.requests_per_s == pytest.approx(len(results) / found.period.duration_s)


def test_a_restart_and_a_hole_are_told_and_are_no_stall():
    first = scraped(None).samples
    again = first.set_column(3, "time_ns", pc.add(first["time_ns"], 130 * 10**9))
    later = again.filter(
        (pc.field("time_ns") < START_NS + 150 * 10**9) | (pc.field("time_ns") > START_NS + 242 * 10**9)
    )
    result = diagnose(scraped(None).concat([scraped(None), replace(scraped(None), samples=later)]), ASKED)
    assert (said(result), result.requests.completed) == (None, 2 * len(chats().requests))
    assert ["restart" in result.warnings[0], "hole" in result.warnings[1]] == [True, True]


def test_scrapes_that_could_not_show_a_pause_do_not_clear_the_engine():
    result = diagnose(scraped(None, every_s=15, histograms=False), ASKED)
    assert said(result) == "unexplained"
    assert "histograms" in result.finding.record_next


def test_a_queue_that_no_limit_explains_gets_no_cause():
    workload = chats()
    slowed = (
        replace(each, grammar_wait=3000 * (place % 12 == 0)) for place, each in enumerate(workload.requests)
    )
    assert said(diagnose(to_rows(to_text(workload.with_requests(slowed))), ASKED)) == "unexplained"


def test_one_scrape_names_only_a_full_cache():
    gauges = "vllm:kv_cache_usage_perc {}\nvllm:num_requests_waiting 42\nvllm:num_requests_running 20\n"
    full, roomy = (diagnose(to_rows(gauges.format(usage)), ASKED) for usage in (1, 0.1))
    assert (said(full), said(roomy)) == ("kv_pressure", "unexplained")
    pods = "".join(
        gauges.replace(" ", f'{{{{pod="{n}"}}}} ').format(usage) for n, usage in enumerate((1, 0.1))
    )
    assert diagnose(to_rows(pods), ASKED).finding.replicas == ("0",)
    assert "100% full, and 42 requests waited" in full.finding.text


@pytest.mark.parametrize(
    "lacking", ["running", "waiting", "_sum", "_bucket", "success", "tokens", "iteration"]
)
def test_any_one_metric_may_be_missing(lacking):
    for fault in (None, "slot_limit"):
        text = "".join(line for line in text_of(fault).splitlines(True) if lacking not in line)
        assert said(diagnose(to_rows(text), ASKED)) in (fault, "unexplained")


def test_a_filter_that_needs_spans_says_so():
    with pytest.raises(NoDataError, match="that takes spans"):
        diagnose(scraped(None), AnalysisOptions(window=Window(where=(("tenant.id", "a"),))))


def test_answers_that_stand_still_while_first_tokens_come_are_no_stall():
    """SGLang prefills first, and counts those prompts only when their requests end."""
    workload = chats(seconds=150, policy="sglang")
    requests = (
        replace(each, prompt=each.prompt + 1500, system="a", system_tokens=1500) for each in workload.requests
    )
    missing = (
        replace(each, system=None, system_tokens=0) if 60_000 < each.arrival < 75_000 else each
        for each in requests
    )
    rows = to_rows(to_text(workload.with_requests(missing), engine="sglang", every_s=2))
    found = diagnose(rows, AnalysisOptions(predicts=False))
    assert said(found) == "prefix_cache_miss"
    assert not {"stall", "slow_steps"} & {each.cause for each in found.incidents}
