"""The README's accuracy on real GPU runs is what the benchmarks measure today."""

import re
from pathlib import Path

import pytest

from benchmarks import diagnosis, predictions

pytestmark = pytest.mark.slow
README = (Path(__file__).parents[1] / "README.md").read_text()


def stated(pattern):
    return [float(each) for each in re.search(pattern, README).groups()]


def test_predictions_are_as_close_to_the_reruns_as_it_says():
    median, of_ttft = stated(r"median error ([\d.]+)%, of TTFT ([\d.]+)%")
    found = predictions.h200()
    # Processors round differently, which moves a fit a little.
    assert 100 * found.median == pytest.approx(median, abs=1)
    assert 100 * found.of_ttft == pytest.approx(of_ttft, abs=2)
    assert 1 / 4 <= found.ttft_too_low <= 3 / 4
    assert found.held >= 0.8


def test_the_blame_agrees_with_the_measured_harm_as_it_says():
    (correlation,) = stated(r"correlation ([\d.]+)")
    assert round(min(diagnosis.blame()), 2) == correlation
