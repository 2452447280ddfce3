"""Figures as people read them."""


def duration(ms: float) -> str:
    if ms >= 120_000:
        return f"{ms / 60_000:,.1f} min"
    if ms >= 999.5:
        return f"{ms / 1000:.1f} s"
    return f"{ms:.0f} ms" if ms >= 9.95 else f"{ms:.2g} ms"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def round_down(tokens: float) -> int:
    """To two significant digits, for "10,000+ tokens"."""
    scale = 10 ** max(len(str(int(tokens))) - 2, 0)
    return int(tokens // scale * scale)
