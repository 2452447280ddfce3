"""The ablation benchmark still fits the code, and a wrong cause that it found stays mended."""

import pytest

from benchmarks import ablation
from tests.diagnosis.plain.draws import draw
from tests.diagnosis.plain.judge import seen_by_client


def test_each_listed_heuristic_can_be_turned_off():
    assert all(each.off is not each.on for each in ablation.heuristics())


@pytest.mark.slow
def test_a_tiny_budget_does_not_stand_in_for_a_kv_cache_that_sglang_reserves():
    drawn = draw(1053)
    run = ablation.Run("small cache", seen_by_client(drawn, True), drawn.metric, drawn.causes)
    assert "wrong" not in ablation.answer(run).finding
