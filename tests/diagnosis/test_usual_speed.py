"""The recordings are of one engine on one GPU, so under no load may it seem slower than under another."""

from dataclasses import replace
from itertools import permutations, product

import pytest

from taillens import load
from taillens_data.recordings import FOLDER
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.ledger.peers import slower_than
from taillens_diagnosis.table.survey import speed_of

REAL = ("engine-stall", "healthy-a", "kv-pressure", "mixed-8192", "shared-gpu", "slot-limit")


@pytest.mark.slow
def test_real_loads_of_one_engine_have_one_speed():
    speeds = [speed_of(AnalysisOptions(), load(path).rows) for path in (FOLDER / name for name in REAL)]
    assert not any(slower_than(now, (before,)) for now, before in permutations(speeds, 2))
    slowed = [replace(each, costs_ms=each.costs_ms.scaled(1.8)) for each in speeds]
    assert all(slower_than(now, (before,)) for now, before in product(slowed, speeds))
