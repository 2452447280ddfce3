"""The fit finds one model, however the arithmetic or the search happens to fall."""

from dataclasses import replace

import numpy as np
import pytest

from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.model import learn
from taillens_diagnosis.fit.observed import observe
from taillens_diagnosis.fit.problem import Problem
from taillens_diagnosis.fit.speed import Speed
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.simulated import COSTS, SETTINGS, chats, documents, served, together


def model_of(seed, settings=SETTINGS):
    long = documents([3, 8, 13, 17, 21], prompt=[9000, 16_000, 12_000, 19_000, 14_000])
    rows = served(together(chats(seed, seconds=25), long), settings=settings, seed=seed)
    return diagnose(rows, AnalysisOptions()).replicas[0]


def test_another_processors_last_bits_give_the_same_model(monkeypatch):
    usual, solve = model_of(0), np.linalg.solve
    monkeypatch.setattr(np.linalg, "solve", lambda a, b: solve(a, np.nextafter(b, np.inf)))
    assert model_of(0) == usual


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("cap", [np.inf, 2048])
@pytest.mark.slow
def test_a_prefill_cap_is_inferred_only_where_there_is_one(seed, cap):
    settings = model_of(seed, SETTINGS._replace(long_prefill_token_threshold=cap)).settings
    assert float(settings.get("long_prefill_token_threshold") or np.inf) == cap


def learned(rows, start=None):
    return learn(observe(rows, Traffic.of(rows.requests)), starts=[start] if start else ())


@pytest.fixture(scope="module")
def start():
    """Of an engine whose budget shows, since it served documents."""
    return Speed.of(learned(served(together(chats(1, seconds=25), documents([3, 8, 13, 17, 21]))))).start


def test_a_fit_from_a_start_finds_the_true_costs_in_under_half_the_replays(start, monkeypatch):
    rows, trial, counts = served(chats(2, seconds=25), seed=2), Problem.trial, []
    monkeypatch.setattr(Problem, "trial", lambda *given: counts.append(1) or trial(*given))
    model, warm = learned(rows, start), len(counts)
    learned(rows)
    assert warm < (len(counts) - warm) / 2
    speed = Speed.of(model)
    assert speed.mean_step_ms(speed.work) == pytest.approx(
        replace(speed, costs_ms=COSTS).mean_step_ms(speed.work), rel=0.03
    )
    # No prompt here is long enough to show the budget, so it is not reported of this replica.
    assert (start.settings.max_num_batched_tokens, speed.settings.max_num_batched_tokens) == (8192, np.inf)


@pytest.mark.parametrize(
    "unlike",
    [
        {"max_num_batched_tokens": 1024},
        pytest.param({"long_prefill_token_threshold": 2048}, marks=pytest.mark.slow),
        pytest.param({"scheduler": "prefill_first"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_start_does_not_hide_that_a_replica_is_set_up_otherwise(start, unlike):
    long = documents([3, 8, 13, 17, 21], prompt=[9000, 16_000, 12_000, 19_000, 14_000])
    rows = served(together(chats(3, seconds=25), long), settings=SETTINGS._replace(**unlike), seed=3)
    settings = learned(rows, start).fitted.settings
    assert {name: getattr(settings, name) for name in unlike} == unlike


def test_a_start_does_not_hide_that_a_replica_is_slower(start):
    speed = Speed.of(learned(served(chats(4, seconds=25), COSTS.scaled(1.4), seed=4), start))
    assert speed.slower_than(replace(speed, costs_ms=COSTS)) == pytest.approx(1.4, rel=0.05)
