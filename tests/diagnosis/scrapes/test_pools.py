"""Pools, adapters and retries from scrapes of the plain simulator."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from taillens_data.window import Window
from taillens_diagnosis.alerts.gauges import Gauges
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo
from taillens_diagnosis.findings.losses import Columns
from taillens_diagnosis.findings.trend import DAY_NS
from taillens_diagnosis.measure.unseen import abandoned, adapter_slots
from taillens_diagnosis.scrapes.losses import scrape_losses
from taillens_diagnosis.scrapes.selection import select_scrapes
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.plain.scrapes import to_rows, to_text
from tests.diagnosis.scrapes.engines import START_NS, chats, scraped, sharing_a_prefix, text_of, with_more
from tests.diagnosis.scrapes.pools import Pools, beside, sum_of, without
from tests.diagnosis.scrapes.test_metrics_alone import ASKED, said

run = cache(Pools.run)
FAULTS = {
    None: ({}, None, None),
    "overload": ({"prefills": 1, "per_s": 5.6}, "prefill", {"prefill-0"}),
    "kv_transfer": ({"slow_link_ms": 900}, "decode", {"decode-1"}),
    "kv_pressure": ({"kv_tokens": 7000}, "decode", {"decode-0", "decode-1"}),
    "slow_steps": ({"slower": 2}, "prefill", {"prefill-1"}),
}
OTHER_WAYS = ({"engine": "sglang"}, {"push": True})
RUNNING = "vllm:num_requests_running"


def of(text, **options):
    return diagnose(to_rows(text), AnalysisOptions(**options))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("how", [{}, *(pytest.param(e, marks=pytest.mark.slow) for e in OTHER_WAYS)], ids=str)
def test_a_fault_is_named_with_its_pool_and_replica(fault, how):
    changes, pool, replicas = FAULTS[fault]
    result = of(run(Pools(**how, **changes))[0])
    assert said(result) == fault
    if fault:
        assert f"the {pool} pool" in result.finding.text
        assert set(result.finding.replicas) <= replicas
        assert result.finding.replicas or len(replicas) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shows", "words"), [("nixl", "mean transfer took"), ("nothing", "no limit explains")]
)
def test_a_slow_link_shows_without_the_reasons_for_waiting(shows, words):
    found = of(run(Pools(slow_link_ms=900, shows=shows))[0]).finding
    assert (found.cause, found.replicas) == ("kv_transfer", ("decode-1",))
    assert words in found.text


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_request_counts_once_and_its_ttft_is_the_whole_requests(engine):
    text, ttfts = run(Pools(engine))
    result = of(text, slo=parse_slo("ttft=500ms"))
    ttft, met = result.scraped.histograms["ttft_ms"], result.scraped.attainment
    assert result.requests.completed == ttft.count == len(ttfts)
    assert result.throughput.requests_per_s == pytest.approx(len(ttfts) / result.period.duration_s)
    assert Gauges(to_rows(text).samples).completed(START_NS - 1, START_NS + 10**12) == len(ttfts)
    assert ttft.mean == pytest.approx(np.mean(ttfts), rel=1e-3)
    for percentile, bounds in ((50, ttft.p50), (95, ttft.p95), (99, ttft.p99)):
        assert 0 < bounds.low <= np.percentile(ttfts, percentile) <= bounds.high <= 2000
    assert met.low <= np.mean(np.array(ttfts) <= 500) <= met.high
    assert any("No histogram holds" in each for each in result.warnings) == (engine == "vllm")
    assert {row.replica: (row.pool, row.peer_group, row.peers) for row in result.fleet.rows} == {
        f"{pool}-{number}": (pool, f"{pool} pool", 1) for pool in ("prefill", "decode") for number in (0, 1)
    }


def test_a_prefill_that_a_quiet_decode_replica_waits_through_is_no_transfer():
    assert said(of(run(Pools(push=True, per_s=1.5, seed=23))[0])) is None


def test_a_wait_for_memory_that_hides_in_the_prefills_time_is_not_called_healthy():
    assert said(of(run(Pools(push=True, kv_tokens=7500, seed=23))[0])) in ("kv_pressure", "unexplained")


def test_a_decode_pool_alone_proves_neither_health_nor_the_slo():
    result = of(without(run(Pools("vllm"))[0], 'pod="prefill'), slo=parse_slo("ttft=2s"))
    assert "the prefill pool was not scraped" in result.finding.text
    assert result.scraped.attainment.low == 0


def test_a_selected_prefill_replica_counts_its_own_halves():
    assert of(run(Pools("vllm"))[0], window=Window(replica="prefill-0")).requests.completed == 250


@pytest.mark.parametrize(("label", "completed"), [("", 720 + 250), ('llm_d_ai_role="prefill",', 720)])
def test_answers_of_one_token_beside_other_traffic_are_a_pool_only_by_a_label(label, completed):
    one_token = without(run(Pools("vllm"))[0], 'pod="(decode|prefill-1)').replace("{", "{" + label)
    chat = text_of(None).replace("{", '{llm_d_ai_role="decode",' if label else "{")
    assert of(one_token + chat).requests.completed == completed


@pytest.mark.slow
def test_a_prefix_that_comes_from_host_memory_is_no_miss():
    text = without(text_of("prefix_cache_miss"), "tokens_cached|kv_computed")
    results = sharing_a_prefix(60_000).run().results
    loaded = sum_of([(each.admitted, 900 * (not each.request.system)) for each in results])
    assert said(of(text)) == "prefix_cache_miss"
    assert (
        said(of(beside(text, RUNNING, "vllm:external_prefix_cache_hits_total", loaded)))
        != "prefix_cache_miss"
    )


def with_adapters(adapters, **settings):
    """As a vLLM that gives no reasons for waiting. Each earlier set of adapters stays as a series."""
    workload = chats(per_s=4, **settings)
    workload = workload.with_requests(
        replace(each, adapter=f"a{number % adapters}") for number, each in enumerate(workload.requests)
    )
    text, results = to_text(workload), workload.run().results
    for ms in re.findall(rf"^{RUNNING}\S+ \S+ (\d+)$", text, re.MULTILINE):
        now = int(ms) - START_NS // 10**6
        running = ",".join({e.request.adapter for e in results if e.admitted <= now < e.finish})
        waiting = ",".join({e.request.adapter for e in results if e.queued <= now < e.admitted})
        for lists, stamp in (((running, waiting), int(ms) / 1000), (("b1,b2,b3,b4", "b5,b6,b7"), 1)):
            labels = 'running_lora_adapters="{}",waiting_lora_adapters="{}"'.format(*lists)
            slots = settings["adapter_slots"]
            text += f'vllm:lora_requests_info{{pod="pod-0",max_lora="{slots}",{labels}}} {stamp} {ms}\n'
    return to_rows(text)


def test_a_wait_for_an_adapters_slot_is_named():
    rows = with_adapters(12, adapter_slots=5)
    result = diagnose(rows, ASKED)
    assert (said(result), adapter_slots(rows.samples)) == ("passed_over", 5)
    assert "LoRA adapter's slot" in result.finding.text


def test_a_cap_is_not_blamed_on_adapters_that_fit():
    rows = with_adapters(3, adapter_slots=3, slots=5)
    assert (said(diagnose(rows, ASKED)), adapter_slots(rows.samples)) == ("slot_limit", None)


def test_attempts_that_clients_gave_up_on_are_overload_and_are_counted():
    """The simulator serves them one token, and the scrapes then count them only as admitted."""
    workload = with_more(chats(), range(50_000, 75_000, 40), prompt=300, output=1)
    text = to_text(workload)
    gone = [each for each in workload.run().results if each.request.output == 1]
    hidden = {
        "prompt_tokens_total": sum_of([(each.first, 300) for each in gone]),
        "time_to_first_token_seconds_count": sum_of([(each.first, 1) for each in gone]),
        "request_success_total": sum_of([(each.finish, 1) for each in gone]),
    }
    rows = to_rows(
        re.sub(
            rf"^(vllm:({'|'.join(hidden)})\S+) (\S+) (\d+)$",
            lambda m: f"{m[1]} {float(m[3]) - hidden[m[2]](int(m[4]) - START_NS // 10**6)} {m[4]}",
            text,
            flags=re.MULTILINE,
        )
    )
    result, found = diagnose(rows, ASKED), abandoned(rows.samples)
    assert (said(result), set(result.scraped.lost_ms)) == ("overload", {"overload"})
    assert "Clients gave up on" in result.finding.text
    assert found.attempts.sum() == pytest.approx(len(gone), rel=0.1)
    assert found.end_ns[found.attempts >= 1][0] >= START_NS + 50 * 10**9


@pytest.mark.parametrize("fault", ["overload", "mixed_batch", "kv_pressure"])
def test_prompts_that_only_took_long_were_not_given_up(fault):
    assert not abandoned(scraped(fault).samples).attempts.any()


def test_a_day_counts_a_split_request_once():
    text, ttfts = run(Pools("vllm"))
    losses = scrape_losses(select_scrapes(to_rows(text).samples, ASKED), None)
    [day] = losses.days(Columns(START_NS, DAY_NS, 1))
    assert day.requests == len(ttfts)
