"""The few routines that stand in for pandas and scipy, against those."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.optimize import nnls

from taillens_diagnosis.core.arrays import group_medians, hashed, ranks, rolling_mean, rolling_median
from taillens_diagnosis.core.nonnegative import solve_nonnegative


@pytest.mark.parametrize("length", [0, 1, 4, 200])
def test_windows_groups_and_ranks_are_those_of_pandas(length):
    rng = np.random.default_rng(length)
    values, groups = rng.integers(0, 30, length).astype(float), rng.integers(0, 9, length)
    holed = np.where(values < 8, np.where(values < 4, np.nan, np.inf), values)
    for size in (3, 25):
        whole, partial = (
            pd.Series(each).rolling(size, center=True, min_periods=1) for each in (values, holed)
        )
        np.testing.assert_allclose(rolling_mean(values, size), whole.mean())
        np.testing.assert_array_equal(rolling_median(holed, size), partial.median())
    medians = pd.Series(values).groupby(groups).median()
    np.testing.assert_array_equal(group_medians(groups, values), (medians.index, medians))
    np.testing.assert_array_equal(ranks(values), pd.Series(values).rank())


def test_a_name_has_one_hash_wherever_it_stands():
    one, other = (hashed(pa.chunked_array(each)).tolist() for each in ([["a", None], ["b", "a"]], [["b"]]))
    assert (one[0] == one[3] != one[2], one[1], other) == (True, 0, [one[2]])


def test_the_nonnegative_solution_is_that_of_scipy():
    rng = np.random.default_rng(0)
    for _ in range(300):
        size = rng.integers(1, 11)
        matrix = rng.normal(size=(20, size)) * 0.1 + rng.normal(size=(20, 1)) * rng.normal(
            size=size
        )  # collinear
        wanted = rng.normal(size=20)
        found = solve_nonnegative(matrix.T @ matrix, matrix.T @ wanted, rng.random(size) < 0.5)
        np.testing.assert_allclose(found, nnls(matrix, wanted)[0], atol=1e-8)
