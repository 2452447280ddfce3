import numpy as np
import pytest

from taillens_diagnosis.measure.percentiles import Ranked

LEVELS = [0, 0.01, 1, 45, 50, 95, 99, 99.99, 100]
SHAPES = {
    "heavy tail": lambda random, size: random.lognormal(0, 3, size),
    "ties": lambda random, size: random.integers(0, 4, size).astype(float),
    "rising": lambda _, size: np.arange(size) / 7,
    "holes": lambda random, size: np.r_[
        1.0, np.where(random.random(size) < 0.3, np.nan, random.random(size))
    ],
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [1, 2, 101, 60_001])
def test_percentiles_are_numpys_to_the_last_bit(shape, size):
    values = SHAPES[shape](np.random.default_rng(size), size)
    assert list(map(Ranked.of(values).percentile, LEVELS)) == np.nanpercentile(values, LEVELS).tolist()


def test_counted_values_stand_for_their_repeats():
    values, counts = np.array([1.0, 2.5, 7.0]), np.array([90, 9, 2])
    assert Ranked(values, counts).distribution() == Ranked.of(np.repeat(values, counts)).distribution()
