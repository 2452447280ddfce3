"""Engines, traffic and one fault or none, drawn from the plain simulator."""

import pytest

from tests.diagnosis.plain.draws import draw
from tests.diagnosis.plain.judge import Grade, judge

HIDDEN_IN_METRICS = (6, 236, 305)  # seeds whose fault may stay unexplained there, but must not be misnamed


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in range(40)]
)
def test_a_drawn_fault_is_never_named_wrongly(seed):
    """Forty seeds in a row hold every kind of draw. benchmarks/fault_draws.py gives the rates."""
    drawn = draw(seed)
    result = judge(drawn)
    assert result.grade is not Grade.WRONG, f"{drawn}: {result.text}"
    assert result.right, f"{drawn}: {result.text}"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(20), 236, 261, 275, 305])
def test_a_drawn_fault_is_named_from_metrics_alone(seed):
    drawn = draw(seed)
    result = judge(drawn, scrapes_s=5)
    may_not_know = seed in HIDDEN_IN_METRICS and result.grade is Grade.UNKNOWN
    assert result.right or may_not_know, f"{drawn}: {result.text}"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1013, 1100, 3006, 3013, 4060, 5020])
def test_a_client_does_not_take_reserved_kv_memory_for_a_cap_or_a_budget(seed):
    drawn = draw(seed)
    result = judge(drawn, client="chunks")
    assert result.grade is not Grade.WRONG, f"{drawn}: {result.text}"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [5039, 5042])
def test_a_client_does_not_take_cache_misses_under_speculation_for_slow_steps(seed):
    assert judge(draw(seed), client="chunks").grade is not Grade.WRONG


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "cap"), [(1088, 5), (3027, 26)])
def test_a_client_gives_the_cap_that_it_saw(seed, cap):
    assert f"a cap of {cap} running" in judge(draw(seed), client="chunks").text
