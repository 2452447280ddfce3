import numpy as np
import pyarrow as pa

from taillens_diagnosis.core.arrays import group_medians, hashed, ranks, rolling_mean, rolling_median


def test_a_window_shrinks_at_the_ends_and_its_median_leaves_out_what_is_not_finite():
    assert rolling_mean(np.array([1.0, 2, 6, 4]), 3).tolist() == [1.5, 3, 4, 5]
    assert rolling_median(np.array([1, np.inf, 5, 3, np.nan]), 3).tolist() == [1, 3, 4, 4, 3]
    assert rolling_median(np.zeros(0), 3).tolist() == []


def test_groups_come_in_order_and_equal_values_share_a_rank():
    groups, medians = group_medians(np.array([7, 2, 7]), np.array([1.0, 5, 2]))
    assert (groups.tolist(), medians.tolist()) == ([2, 7], [5, 1.5])
    assert ranks(np.array([9.0, 1, 9])).tolist() == [2.5, 1, 2.5]


def test_a_name_has_one_hash_wherever_it_stands():
    one, other = (hashed(pa.chunked_array(each)).tolist() for each in ([["a", None], ["b", "a"]], [["b"]]))
    assert (one[0] == one[3] != one[2], one[1], other) == (True, 0, [one[2]])
