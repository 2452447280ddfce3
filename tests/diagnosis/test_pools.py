"""Prefill and decode pools, made of the plain simulator's engines and a link between them."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pytest

from taillens_data.joins import assemble
from taillens_data.joins.arrays import with_column
from taillens_data.tables import Rows
from taillens_diagnosis.core.intervals import Intervals
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.findings.shard import baseline_of
from taillens_diagnosis.fit import model
from taillens_diagnosis.whatif.predict import predict
from tests.diagnosis.pipeline import analyze, diagnose, request_table
from tests.diagnosis.plain.costs import LinearCosts
from tests.diagnosis.plain.engine import simulate
from tests.diagnosis.plain.inputs import Engine, Request, Settings
from tests.diagnosis.plain.spans import to_rows

ANY = AnalysisOptions(any_metric=True)
COSTS = LinearCosts(base=12, sequence=0.05, prefill_token=0.06)
DOCUMENTS = tuple(Request(f"document-{k}", 6000 + 8000 * k, 20_000, 40) for k in range(6))


def traffic(extra=()):
    rng, now, found = random.Random(0), 0.0, list(extra)
    for number in range(500):
        now += rng.expovariate(10 / 1000)
        found.append(Request(f"chat-{number}", now, rng.randint(400, 2400), rng.randint(40, 140)))
    return sorted(found, key=lambda each: each.arrival)


def spans(results, replica):
    table = to_rows(results, replica=f"vllm/{replica}", frontend_ms=1.0).requests
    return with_column(table, "span_id", pa.array([f"{replica} {each}" for each in table["span_id"]]))


def decoder(ready, us_per_token, **settings):
    """Its link moves one prompt after another. It then holds all of each but the last token."""
    pulled, free = [], 0.0
    for moment, request in sorted(ready, key=lambda each: each[0]):
        free = max(free, moment + 2) + request.prompt * us_per_token / 1000
        pulled.append(replace(request, arrival=moment + 2, grammar_wait=free - moment - 2 + 12))
    costs = replace(COSTS, prefill_token=0.0)
    return simulate(Engine(Settings(budget=10**6, **settings), costs), pulled).results


@cache
def deployment(prefills, decoders, extra=(), slow_link=None, **settings):
    requests, tables, ready = traffic(extra), [], {}
    if not prefills:
        engine = Engine(Settings(), COSTS)
        runs = (simulate(engine, requests[k::decoders]).results for k in range(decoders))
        return Rows(pa.concat_tables(spans(each, f"both-{k}") for k, each in enumerate(runs)))
    for k in range(prefills):
        prompts = [replace(each, output=1) for each in requests[k::prefills]]
        results = simulate(Engine(Settings(), COSTS), prompts).results
        ready |= {each.request.id: each.first for each in results}
        tables.append(spans(results, f"prefill-{k}"))
    for k in range(decoders):
        own = [(ready[each.id], each) for each in requests[k::decoders]]
        tables.append(spans(decoder(own, 125 if k == slow_link else 5, **settings), f"decode-{k}"))
    return assemble(Rows(pa.concat_tables(tables)))


def test_healthy_pools_show_no_fault_and_count_each_request_once():
    found = diagnose(deployment(2, 2), ANY)
    assert (found.finding.fault, found.requests.completed) == (False, 500)
    assert {row.replica: (row.pool, row.peer_group, row.requests) for row in found.fleet.rows} == {
        f"vllm/{pool}-{k}": (pool, f"{pool} pool", 250) for pool in ("prefill", "decode") for k in range(2)
    }


@pytest.mark.parametrize(
    ("rows", "cause", "replica", "change"),
    [
        (lambda: deployment(1, 3), "overload", "prefill-0", "prefill_replicas"),
        (lambda: deployment(2, 2, slow_link=1), "kv_transfer", "decode-1", "kv_transfer_us_per_token"),
        (lambda: deployment(2, 1, kv_tokens=20_000), "kv_pressure", "decode-0", "kv_cache_tokens"),
    ],
)
def test_the_fault_is_put_on_its_pool_and_replica(rows, cause, replica, change):
    found = diagnose(rows(), ANY)
    assert (found.finding.cause, found.finding.replicas) == (cause, (f"vllm/{replica}",))
    assert f"in the {replica[:-2]} pool" in found.finding.text
    assert any(each.gain and change in each.gain.changes for each in found.remedies)


@pytest.mark.slow
def test_a_requests_ledger_spans_both_halves_and_names_culprits_on_its_prefill_replica():
    rows = deployment(2, 2, DOCUMENTS)
    ledger = request_table(rows, AnalysisOptions()).to_pylist()
    for row in ledger:
        assert sum(row["causes_ms"].values()) == pytest.approx(row["e2e_ms"], rel=1e-3)
        blamed = sum(each["ms"] for each in row["delayed_by"])
        assert blamed == pytest.approx(row["causes_ms"]["mixed_batch"], abs=0.01)
    culprits = {each["request_id"] for row in ledger for each in row["delayed_by"]}
    assert culprits == {each.id for each in DOCUMENTS}
    assert {each.replica for each in diagnose(rows, ANY).mixed_batches} <= {
        "vllm/prefill-0",
        "vllm/prefill-1",
    }


@pytest.mark.parametrize(
    ("before", "after"), [((1, 3), (2, 2)), ((2, 2), (3, 1)), ((2, 2), (0, 4)), ((0, 4), (2, 2))]
)
@pytest.mark.slow
def test_another_split_is_predicted(before, after):
    changes = {"prefill_replicas": after[0], "replicas": after[1]}
    if not before[0]:
        changes["kv_transfer_us_per_token"] = 5
    prediction = predict(baseline_of(analyze(deployment(*before), AnalysisOptions()).shards), changes)
    real = diagnose(deployment(*after), AnalysisOptions(predicts=False)).metrics
    for key in (f"{metric}_ms" for metric in Metric):
        assert getattr(prediction.predicted, key).p99 == pytest.approx(getattr(real, key).p99, rel=0.15), key


@pytest.mark.slow
def test_disaggregation_is_offered_for_long_prompts_with_what_it_costs():
    found = diagnose(deployment(0, 4, DOCUMENTS), AnalysisOptions(Metric.TPOT))
    [gain] = (each.gain for each in found.remedies if each.action.startswith("Disaggregate"))
    sizes = (int(gain.changes[name]) for name in ("prefill_replicas", "replicas"))
    real = diagnose(deployment(*sizes, DOCUMENTS), AnalysisOptions(predicts=False)).metrics
    assert gain.after_ms == pytest.approx(real.tpot_ms.p99, rel=0.15)
    assert "ttft_ms" in {each.metric for each in gain.worse}


def with_attempts_given_up(budget, at_once=0):
    """Clients leave after a long wait, often when their prompt is already computed."""
    rng = random.Random(1)
    surge = [Request(f"surge-{k}", 20_000 + 30 * k, rng.randint(400, 2400), 80) for k in range(120)]
    retries = [Request(f"gone-{k}", 22_000 + 130 * k, 1400, 1) for k in range(110)]
    retries += [Request(f"gone-together-{k}", 26_000 + k, 1400, 1) for k in range(at_once)]
    calm = [replace(each, arrival=2 * each.arrival) for each in traffic()]
    results = simulate(Engine(Settings(budget=budget), COSTS), [*calm, *surge, *retries]).results
    return to_rows(each for each in results if "gone" not in each.request.id)


def test_attempts_that_were_given_up_are_overload_and_not_slow_steps():
    found = diagnose(with_attempts_given_up(2048), ANY)
    assert found.finding.cause in ("overload", "unexplained")
    assert not {"slow_steps", "stall", "slot_limit"} & {each.cause for each in found.incidents}
    assert np.isfinite(found.replicas[0].fit_error)


def test_a_wait_behind_the_prompts_of_attempts_that_were_given_up_is_not_the_front_ends(monkeypatch):
    """Here the fit is told when they came."""

    def throughout(slow, timeline, _):
        return slow, Intervals(timeline.arrival[:1], timeline.arrival[-1:])

    monkeypatch.setattr(model, "apart_from_failures", throughout)
    found = analyze(with_attempts_given_up(4096, at_once=15), replace(ANY, predicts=False, brief=True))
    [(frontend_ms,)] = found.ledger.sql("SELECT max(ttft_frontend) FROM requests")
    assert found.diagnosis.replicas[0].fit_error is not None
    assert frontend_ms < 50
    assert sum(found.diagnosis.tail.causes_ms.values()) == pytest.approx(found.diagnosis.tail.mean_ms)
