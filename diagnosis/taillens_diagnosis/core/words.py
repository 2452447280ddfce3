"""Numbers as people read them."""

from collections.abc import Sequence
from datetime import UTC, datetime, timezone


def duration(ms: float) -> str:
    for unit, length, least in (("d", 86_400_000, 2), ("h", 3_600_000, 2), ("min", 60_000, 2)):
        if ms >= least * length:
            return f"{ms / length:,.1f} {unit}"
    if ms >= 999.5:
        return f"{ms / 1000:.1f} s"
    return f"{ms:.0f} ms" if ms >= 9.95 else f"{ms:.2g} ms"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def round_down(tokens: float) -> int:
    """To two significant digits, for "10,000+ tokens"."""
    scale = 10 ** max(len(str(int(tokens))) - 2, 0)
    return int(tokens // scale * scale)


def percent(fraction: float) -> float:
    """Rounded down, so that a miss never reads as the target. One decimal, and more only after 99.9."""
    scale = 1000 if fraction > 0.9999 else 100 if fraction > 0.999 else 10
    return int(fraction * 100 * scale + 1e-6) / scale


def share(fraction: float) -> str:
    return f"{percent(fraction):g}%"


def between(start_ns: int, end_ns: int, zone: timezone = UTC) -> str:
    """As in "from 14:30:05 to 14:31:00 UTC on 4 March"."""
    start, end = (datetime.fromtimestamp(each // 10**9, zone) for each in (start_ns, end_ns))
    day = f"{zone} on {end.day} {end:%B}"
    if start == end:
        return f"at {start:%H:%M:%S} {day}"
    first_day = f" on {start.day} {start:%B}" if start.date() != end.date() else ""
    return f"from {start:%H:%M:%S}{first_day} to {end:%H:%M:%S} {day}"


def on_replicas(names: Sequence[str], fleet: int) -> str:
    if len(names) == 1:
        return f"on replica {names[0]}"
    if len(names) == fleet:
        return "on every replica"
    rest = names[1] if len(names) == 2 else f"{len(names) - 1:,} more"
    return f"on replicas {names[0]} and {rest}"


def listed(names: Sequence[str]) -> str:
    """The first three, and how many more there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
