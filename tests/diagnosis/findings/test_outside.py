import numpy as np
import pyarrow as pa
import pytest

from taillens_data.joins import assemble
from taillens_data.joins.arrays import with_column
from taillens_data.joins.by_time import partners
from taillens_data.tables import Rows
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.bursts import chunk_bursts
from taillens_diagnosis.measure.outside import outside
from taillens_diagnosis.measure.selection import select
from tests.diagnosis.looped import at_client, closed_loop
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.simulated import START_NS, chats, nanoseconds, requests_table, served

SPANS = served(chats(1, 15)).requests
EVERY = np.arange(len(SPANS))


def both(spans, client):
    return assemble(Rows(pa.concat_tables([spans, client])))


def behind_a_pool(spans):
    """The clients of a closed loop are the places of a pool, if the requests were sent long before."""
    return both(spans, at_client(spans, held_ms=np.linspace(0, 5000, len(spans))))


@pytest.mark.parametrize("clock_s", [0, -3600, 5000 - START_NS // 10**9])
@pytest.mark.parametrize("template", [0, 30])
def test_a_client_without_ids_is_joined_whatever_its_clock(clock_s, template):
    rows = both(SPANS, at_client(SPANS, clock_s=clock_s, template=template))
    ids = rows.requests["request_id"].to_pylist()
    assert ids[len(SPANS) :] == ids[: len(SPANS)]


def test_requests_of_equal_lengths_are_joined_by_their_times():
    requests = chats(1, 15, 10)
    same = np.ones(len(requests.entry))
    spans = served(requests.with_columns(prompt=500 * same).with_output(60 * same)).requests
    found = partners(at_client(spans, clock_s=77), spans)
    assert np.mean(found == np.arange(len(spans))) > 0.97  # the rest came within the jitter of each other


def test_waves_of_equal_requests_are_not_joined_to_another_wave():
    spans = closed_loop(16, equal=True)
    found, end = partners(at_client(spans, clock_s=9), spans), spans["arrival_ns"].to_numpy()
    assert (found >= 0).all()
    assert np.abs(end[found] - end).max() < 10**7


def test_a_sample_of_the_spans_is_joined_and_the_rest_are_left():
    found = partners(at_client(SPANS), SPANS.take(EVERY[::10]))
    assert found.tolist() == np.where(EVERY % 10, -1, EVERY // 10).tolist()


def test_a_client_that_falls_behind_is_joined_by_lengths():
    client, late = at_client(SPANS, held_ms=400 * (EVERY % 9 == 0)), nanoseconds(700 * (EVERY % 9 == 0))
    client = with_column(client, "e2e_ns", pa.array(client["e2e_ns"].to_numpy() + late))
    assert partners(client, SPANS).tolist() == EVERY.tolist()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (SPANS, served(chats(2, 15)).requests),
        (closed_loop(16, equal=True, seed=1), closed_loop(16, equal=True, seed=2, slower=1.02)),
        (closed_loop(64, cap=16), closed_loop(16, seed=1)),
        (closed_loop(16), closed_loop(16, slower=1.03)),
    ],
    ids=["other requests", "other waves", "a queue in the engine", "a rerun"],
)
def test_another_runs_file_is_not_joined(ours, theirs):
    assert (partners(at_client(ours), theirs) == -1).all()


def test_a_pool_before_the_engine_leads_with_its_limit():
    result = diagnose(behind_a_pool(closed_loop(40)), AnalysisOptions())
    assert (result.finding.cause, result.finding.fault, result.outside.limit) == ("frontend", True, 40)
    assert result.finding.text.startswith("At the client")
    assert "lets only 40 through at a time" in result.finding.text
    assert result.remedies[0].action.startswith("Raise the limit of 40")


def test_a_pool_for_each_replica_is_told_from_one_for_all():
    quiet = served(chats(1, 10), replica="quiet").requests
    busy = behind_a_pool(closed_loop(24)).requests
    held = outside(select(Rows(pa.concat_tables([busy, quiet])), AnalysisOptions()), 99)
    assert (held.limit, held.limit_per_replica) == (24, True)


@pytest.mark.parametrize("spans", [SPANS, closed_loop(1, 60), closed_loop(12)], ids=["open", "one", "closed"])
def test_a_slow_link_is_no_limit_and_a_quick_one_is_no_finding(spans):
    def held(ms):
        # Each request leaves its client when an answer has ended, and only then crosses the link.
        far = with_column(spans, "e2e_ns", pa.array(spans["e2e_ns"].to_numpy() - ms * 10**6))
        return outside(select(both(far, at_client(far, held_ms=ms)), AnalysisOptions()), 99)

    assert held(40) is None
    assert (found := held(300)) is not None
    assert found.limit is None


def streams(sizes, every_ms=50):
    random = np.random.default_rng(0)
    gaps = [[ms for size in sizes(random) for ms in [every_ms, *[0.002] * (size - 1)]] for _ in range(120)]
    return requests_table(
        120,
        boundary="client",
        arrival_ns=START_NS + nanoseconds(np.arange(120) * 700),
        ttft_ns=nanoseconds([60] * 120),
        e2e_ns=nanoseconds([60 + sum(each) for each in gaps]),
        prompt_tokens=500,
        output_tokens=[len(each) + 1 for each in gaps],
        chunk_gaps_ns=[nanoseconds(each).tolist() for each in gaps],
    )


def test_chunks_that_a_timer_holds_back_lead_the_finding():
    result = diagnose(Rows(streams(lambda random: random.integers(4, 6, 40))), AnalysisOptions())
    assert (result.finding.cause, result.finding.fault) == ("frontend", True)
    assert result.finding.text.startswith("Chunks are held back outside the engine")
    assert "every 50 ms" in result.finding.text


def test_speculation_makes_bursts_that_nothing_held_back():
    drafted = streams(lambda random: np.minimum(random.geometric(0.3, 40), 6), every_ms=15)
    assert not chunk_bursts(Traffic.of(drafted)).held_back
    assert chunk_bursts(Traffic.of(streams(lambda random: [1] * 40))) is None


def test_an_answer_that_comes_all_at_once_was_held_back():
    bursts = chunk_bursts(Traffic.of(streams(lambda random: [random.integers(5, 300)], every_ms=0.01)))
    assert (bursts.held_back, bursts.every_ms) == (True, None)
