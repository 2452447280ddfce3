"""The encoding of a text file."""

import chardet

# Unicode, and what Windows writes in Western Europe, Russia, China, Japan and Korea. A table holds too few
# words to tell more encodings apart.
_CANDIDATES = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 gb18030 cp932 cp949"
# A few accents among digits score up to 0.03 in any encoding, and a column of names in another script 0.09.
_MIN_CONFIDENCE = 0.05


def detect_encoding(data: bytes) -> str:
    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_CANDIDATES.split(), compat_names=False
    )
    if found["encoding"] in (None, "ascii"):
        return "utf-8"
    return str(found["encoding"]) if found["confidence"] >= _MIN_CONFIDENCE else "cp1252"


def is_guess(encoding: str) -> bool:
    """Only Unicode can be detected for certain."""
    return not encoding.startswith("utf")
