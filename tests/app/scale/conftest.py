import pytest

from taillens.scale import outline, sources


@pytest.fixture
def in_pieces(monkeypatch):
    """Makes a small window large: read in two passes, and the first in several slices."""
    monkeypatch.setattr(sources, "LARGE_ROWS", 0)
    monkeypatch.setattr(outline, "SLICE_ROWS", 300)
