"""What each engine's scrapes say of its replicas, its counts and its failures."""

import re

import pyarrow.compute as pc
import pytest

from taillens_data.errors import InputError
from taillens_data.tables import Rows
from taillens_diagnosis.alerts.gauges import Gauges
from taillens_diagnosis.alerts.rules import Kind, Rule
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo
from tests.collectors.builders import lines, pairs, read
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.plain.scrapes import to_rows, to_text
from tests.diagnosis.scrapes.engines import START_NS, chats, scraped, text_of

ASKED = AnalysisOptions()
SCRAPES = 20


def counting(each_scrape, from_scrape=()):
    """Scrapes 5 s apart, in which each series grows by its amount. Some appear only later."""
    late = dict(from_scrape)
    return to_rows(
        "".join(
            f"{name} {amount * (place - late.get(name, 1) + 1)} {START_NS // 10**6 + 5000 * place}\n"
            for place in range(SCRAPES + 1)
            for name, amount in each_scrape.items()
            if place >= late.get(name, 0)
        )
    )


def errors_firing(rows, **rule):
    now_ns = START_NS + 5 * SCRAPES * 10**9
    rule = Rule("errors", Kind.ERRORS, 0.05, window_s=120, **rule)
    readings = Gauges(rows.samples).errors(rule, {}, now_ns, spans_see_failures=False)
    return [each.text for each in readings.values() if each and each.text]


def test_a_metric_without_an_engine_label_is_no_replica():
    assert 'admission_rejections_total{pod="pod-0",model_name="model",reason' in text_of(None)
    found = diagnose(scraped(None), ASKED)
    assert (found.fleet, found.finding.fault) == (None, False)


@pytest.mark.slow
def test_a_log_beside_its_engines_scrapes_is_no_replica():
    log = counting({'vllm:num_requests_running{engine="0"}': 5, 'vllm:num_requests_waiting{engine="0"}': 5})
    found = diagnose(Rows.concat([scraped("slot_limit"), log]), ASKED)
    assert (found.fleet, found.finding) == (None, diagnose(scraped("slot_limit"), ASKED).finding)


@pytest.mark.parametrize("by", [(), ("replica",)])
def test_the_refusals_of_a_front_end_count_once_for_all_its_ranks(by):
    series = {}
    for pod in "ab":
        series[f'vllm:admission_rejections_total{{pod="{pod}",model_name="m"}}'] = 10 * (pod == "a")
        for rank in range(2):
            labels = f'{{pod="{pod}",model_name="m",engine="{rank}"}}'
            series |= {f"vllm:request_success_total{labels}": 20, f"vllm:num_requests_running{labels}": 0}
    found = diagnose(rows := counting(series), ASKED)
    assert [row.replica for row in found.fleet.rows] == ["a/dp0", "a/dp1", "b/dp0", "b/dp1"]
    assert (found.requests.completed, found.requests.failed) == (80 * SCRAPES, 10 * SCRAPES)
    told = ["100 of 500 requests failed in 2.0 min (20%)."] * 2
    assert errors_firing(rows, by=by) == (told if by else ["200 of 1,800 requests failed in 2.0 min (11%)."])


@pytest.mark.slow
def test_evenly_loaded_ranks_have_no_imbalance():
    found = diagnose(to_rows("".join(to_text(chats(rank), rank=rank) for rank in range(2))), ASKED)
    assert [(row.replica, row.fault) for row in found.fleet.rows] == [
        ("pod-0/dp0", None),
        ("pod-0/dp1", None),
    ]


def test_gauges_alone_give_the_whole_loss_and_no_count_of_requests():
    gauges = scraped("kv_pressure").samples.filter(pc.field("name").isin(["running", "waiting", "kv_usage"]))
    found, whole = diagnose(Rows(samples=gauges), ASKED), diagnose(scraped("kv_pressure"), ASKED)
    assert (found.finding.cause, found.requests.completed) == ("kv_pressure", None)
    assert re.search(r"Requests lost about [\d.]+ \w+ in all", found.finding.text)
    assert not any(each.requests for each in found.incidents)
    assert found.scraped.lost_ms["kv_pressure"] == pytest.approx(
        whole.scraped.lost_ms["kv_pressure"], rel=0.2
    )


def test_gauges_alone_do_not_take_a_growing_queue_for_more_arrivals():
    waiting = {f'vllm:num_requests_waiting{{engine="{rank}"}}': 30 * (rank == 0) for rank in range(3)}
    found = diagnose(counting(waiting), ASKED)
    assert found.finding.cause == "unexplained"
    assert {(row.requests, row.load_share) for row in found.fleet.rows} == {(None, None)}


def saved(completed, slow, waiting=0, started=1.7e9):
    return (
        f"process_start_time_seconds {started}\nvllm:num_requests_waiting {waiting}\n"
        f"vllm:request_success_total {completed}\n"
        f'vllm:time_to_first_token_seconds_bucket{{le="0.1"}} {completed - slow}\n'
        f'vllm:time_to_first_token_seconds_bucket{{le="+Inf"}} {completed}\n'
    )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("one_file", [False, True])
def test_scrapes_without_times_give_their_difference(order, one_file):
    texts = [saved(100, 90, waiting=3), saved(400, 90), saved(900, 90, waiting=7)][::order]
    found = diagnose(read("".join(texts)) if one_file else read(*texts), ASKED)
    assert (found.requests.completed, found.scraped.histograms["ttft_ms"].p99.high) == (800, 100)
    assert found.finding.text.startswith("7 requests waited")


def test_scrapes_of_two_processes_are_not_subtracted():
    assert diagnose(read(saved(100, 0), saved(900, 0, started=1.8e9)), ASKED).requests.completed == 1000
    with pytest.raises(InputError, match="different engines, or of one that restarted"):
        diagnose(read(saved(100, 0), saved(900, 850)), ASKED)


def test_a_collectors_point_with_no_recorded_value_is_skipped():
    def export(place, counts, flags=0):
        point = {"timeUnixNano": START_NS + place * 10**10, "flags": flags, "attributes": pairs({})}
        point |= {"explicitBounds": [0.1], "bucketCounts": counts}
        metric = {"name": "vllm:time_to_first_token_seconds", "histogram": {"dataPoints": [point]}}
        return {"resourceMetrics": [{"scopeMetrics": [{"metrics": [metric]}]}]}

    rows = read(lines(export(0, [10, 500]), export(1, [0, 0], flags=1), export(2, [210, 500])))
    ttft = diagnose(rows, ASKED).scraped.histograms["ttft_ms"]
    assert (ttft.count, ttft.p99.high) == (200, 100)


SGLANG = {'sglang:num_requests_total{model_name="m"}': 50, 'sglang:num_running_reqs{model_name="m"}': 0}
ANSWERS = 'sglang:http_responses_total{{endpoint="{}",status_code="{}"}}'.format


@pytest.mark.parametrize(
    ("others", "failures"),
    [
        (
            {'trtllm_request_success_total{finished_reason="stop"}': 50},
            'trtllm_request_error_total{http_code="500"}',
        ),
        ({"tgi_request_success": 50}, 'tgi_request_failure{err="overloaded"}'),
        (SGLANG | {ANSWERS("/generate", 200): 50, ANSWERS("/health", 503): 9}, ANSWERS("/generate", 503)),
    ],
)
def test_failures_count_from_the_scrape_in_which_their_series_first_appears(others, failures):
    rows = counting(others | {failures: 250}, {failures: SCRAPES})
    found = diagnose(rows, ASKED)
    assert (found.requests.completed, found.requests.failed, found.fleet) == (1000, 250, None)
    assert errors_firing(rows) == ["250 of 1,250 requests failed in 2.0 min (20%)."]


@pytest.mark.parametrize(
    "series",
    [
        SGLANG | {'sglang:num_aborted_requests_total{model_name="m"}': 10},
        {"tgi_request_success": 50, 'tgi_request_failure{err="dropped"}': 10},
        {
            f'trtllm_request_success_total{{finished_reason="{why}"}}': n
            for why, n in (("stop", 50), ("cancelled", 10))
        },
    ],
)
def test_a_clients_hang_up_is_no_failure(series):
    found = diagnose(rows := counting(series), ASKED)
    assert (found.requests.failed, found.requests.outcomes) == (None, {"completed": 1000, "cancelled": 200})
    assert "200 requests hung up" in found.warnings[0]
    assert not errors_firing(rows)


@pytest.mark.parametrize(
    "name", ["sglang:request_time_per_output_token_seconds", "trtllm_time_per_output_token_seconds"]
)
def test_a_tpot_bound_is_judged_by_the_engines_histogram(name):
    rows = counting({f'{name}_bucket{{le="0.05"}}': 8, f'{name}_bucket{{le="+Inf"}}': 10})
    met = diagnose(rows, AnalysisOptions(slo=parse_slo("tpot=50ms"))).scraped.attainment
    assert (met.low, met.high) == pytest.approx((0.8, 0.8))


def test_trtllms_tokens_and_phases_are_read():
    series = {"trtllm_prompt_tokens_total": 900, "trtllm_generation_tokens_total": 100}
    seconds = {
        "e2e_request_latency": 10,
        "request_queue_time": 1,
        "request_prefill_time": 2,
        "request_decode_time": 6,
    }
    for name, total in seconds.items():
        series |= {f"trtllm_{name}_seconds_sum": total, f"trtllm_{name}_seconds_count": 10}
    found = diagnose(counting(series), ASKED)
    assert found.scraped.phases_ms == {"queue": 100, "prefill": 200, "decode": 600, "outside": 100}
    assert tuple(vars(found.throughput).values()) == (2, 20, 200)
