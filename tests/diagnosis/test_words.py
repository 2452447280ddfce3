import pytest

from taillens_diagnosis.core.words import share


@pytest.mark.parametrize(
    ("fraction", "text"),
    [
        (0.9899, "98.9%"),
        (0.99, "99%"),
        (0.999, "99.9%"),
        (0.9957, "99.5%"),
        (0.99949, "99.94%"),
        (0.9999999, "99.999%"),
        (1, "100%"),
    ],
)
def test_a_share_that_misses_a_target_never_reads_as_that_target(fraction, text):
    assert share(fraction) == text
