"""Until the comparison imports it from `core/words.py`."""

from taillens_diagnosis.core.words import sentence

__all__ = ["sentence"]
