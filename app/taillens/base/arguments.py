"""Options as they are written, on the command line or in a URL."""

from collections.abc import Iterable

from taillens_data.errors import InputError

Bounds = tuple[str | None, str | None]  # since and until


def pairs(flag: str, items: Iterable[str]) -> dict[str, str]:
    found = {}
    for item in items:
        key, _, value = item.partition("=")
        if not key or not value:
            raise InputError(f"{flag} {item!r} needs a name and a value; write {flag} NAME=VALUE.")
        found[key] = value
    return found


def parse_min_effect(text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError as error:
        raise InputError(f"--min-effect {text!r} is not a share; write it like 20%.") from error
    if text.strip().endswith("%"):
        return number / 100
    if number >= 1:
        raise InputError(
            f"--min-effect {text} could be {number:g}% or {number:.0%}; write it with its % sign."
        )
    return number


def check_sides(
    base: str | None, candidate: str | None, windows: Iterable[Bounds], marker: str | None, span: str | None
) -> None:
    """A comparison's sides are chosen by a marker, by their names, or by a window each."""
    has_window = [any(bounds) for bounds in windows]
    if marker is not None:
        if base is not None or candidate is not None or any(has_window):
            raise InputError("--marker picks both sides; give it no BASE, CANDIDATE or window, only --run.")
    elif span is not None:
        raise InputError("--span is the time on each side of a marker; give --marker too.")
    elif (base is None) != (candidate is None) or (base is None and not all(has_window)):
        raise InputError(
            "Name both sides: BASE and CANDIDATE (each a PATH or run:NAME), --marker LABEL, "
            "or windows such as --base-since 2h --base-until 1h --candidate-since 1h."
        )
