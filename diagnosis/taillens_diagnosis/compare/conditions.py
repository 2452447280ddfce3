"""The conditions of two runs side by side, and which differences make them incomparable."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from taillens_data.conditions import VARIES
from taillens_diagnosis.compare.results import Condition
from taillens_diagnosis.compare.side import AnySide, Side
from taillens_diagnosis.core.arrays import Floats, known
from taillens_diagnosis.core.thresholds import FEW, NEARLY_ALL, SAME
from taillens_diagnosis.core.words import listed

_ALWAYS = ("model", "precision", "tokenizer", "hardware", "engine", "engine_version", "data_version")
_NOT_CONDITIONS = ("note", "clock", "duration_s")
SIMILAR_RATIO = 1.25  # lengths and rates within it are alike: a few long prompts move a mean so far by chance
# An engine, its version and its settings are what a comparison usually tests. These are not.
_INCOMPARABLE = {
    "model": "so the work per token differs",
    "precision": "so speed may have been bought with answer quality, which is not measured",
    "tokenizer": "so token counts and TPOT are in different units",
    "hardware": "so the change is not the software's alone",
    "data_version": "so the requests are not the same",
    "streaming": "so first tokens are not timed alike",
    "boundary": "so one side includes the network and the other does not",
    "prompt_tokens": "so the work differs",
    "output_tokens": "so the work differs",
    "arrival_rate": "so the load differs",
    "request_rate": "so the load differs",
    "clients": "so the load differs",
    "max_concurrency": "so the load differs",
}
OTHER_MEASURE = ("model", "tokenizer", "boundary")  # where these differ, no latency can be compared
CLIENTS = "clients"
_MANY = 200  # requests on each side; the lengths and rates of fewer differ by up to twice by chance

Measure = tuple[str | None, list[float]]  # as it is shown, and the figures that are compared


def conditions(base: AnySide, candidate: AnySide) -> tuple[Condition, ...]:
    """In closed loops the load is the number of clients, and the arrival rate is a result."""
    few = any(isinstance(side, Side) and len(side.traffic) < _MANY for side in (base, candidate))
    before, after = _load(base), _load(candidate)
    closed = base.figures.clients and candidate.figures.clients
    names = ["prompt_tokens", "output_tokens", CLIENTS if closed else "arrival_rate"]
    # A number of clients that is seen in the arrivals can be off by one or two.
    ratios = dict.fromkeys(names, 2 if few else SIMILAR_RATIO) | {CLIENTS: 1 + FEW}
    stated = [each for each in _stated(base, candidate) if not (closed and each.name == "max_concurrency")]
    return (*stated, *(_measured(name, before[name], after[name], ratios[name]) for name in names))


def _measured(name: str, before: Measure, after: Measure, ratio: float) -> Condition:
    """Its change is that of the figure that moved most."""
    ratios = [new / old for old, new in zip(before[1], after[1], strict=False) if old and new]
    most = max(ratios, key=lambda each: max(each, 1 / each), default=None)
    if most is None:
        return Condition(name, before[0], after[0], False)
    return Condition(name, before[0], after[0], max(most, 1 / most) > ratio, most - 1)


def unlike(found: Sequence[Condition]) -> list[Condition]:
    """Those that make the runs not comparable."""
    return [each for each in found if each.differs and each.name in _INCOMPARABLE]


def unlike_text(each: Condition) -> str:
    values = f"{each.base}, then {each.candidate}" if each.change is None else f"{each.change:+,.0%}"
    return f"the runs differ in {each.name.replace('_', ' ')} ({values}), {_INCOMPARABLE[each.name]}"


def _stated(base: AnySide, candidate: AnySide) -> Iterator[Condition]:
    """What the user or the source states goes before what shows, and that before what is inferred."""
    sides, shared = (base, candidate), _shared_models(base, candidate)
    given = [_with_given(side.seen | shared, side) for side in sides]
    fitted = [_fitted(side) for side in sides]
    others = {name for each in (*given, *fitted) for name in each} - {*_ALWAYS, *_NOT_CONDITIONS}
    for name in (*_ALWAYS, *sorted(others)):
        old, new = (own.get(name, fit.get(name)) for own, fit in zip(given, fitted, strict=True))
        inferred = any(name in fit and name not in own for own, fit in zip(given, fitted, strict=True))
        yield Condition(name, old, new, bool(old and new and _differ(old, new, inferred)), inferred=inferred)


def _shared_models(base: AnySide, candidate: AnySide) -> dict[str, str]:
    """A rarely used model, such as an adapter that only one side happened to serve, is no difference."""
    old, new = (side.traffic.tally("model") if isinstance(side, Side) else {} for side in (base, candidate))
    shared = sorted(old.keys() & new.keys())
    most = all(sum(each[name] for name in shared) >= NEARLY_ALL * sum(each.values()) for each in (old, new))
    return {"model": listed(shared)} if shared and most else {}


def _with_given(seen: dict[str, str], side: AnySide) -> dict[str, str]:
    return seen | {key: value for key, value in side.conditions.items() if value != VARIES or key not in seen}


def _fitted(side: AnySide) -> dict[str, str]:
    if not (isinstance(side, Side) and side.analysis):
        return {}
    settings = max(side.analysis.diagnosis.replicas, key=lambda model: model.requests).settings
    return {name: value for name, value in settings.items() if name != "policy"}


def _differ(before: str, after: str, inferred: bool) -> bool:
    old, new = before.strip().lower(), after.strip().lower()
    if inferred and old.isdecimal() and new.isdecimal():
        # A limit that was inferred is not exact.
        return not math.isclose(int(old), int(new), rel_tol=SAME - 1)
    return old != new


def _load(side: AnySide) -> dict[str, Measure]:
    own, rate = side.figures, side.arrival_rate
    found = {
        "prompt_tokens": _figure("mean {:,.0f}", own.prompt_tokens_per_request),
        "output_tokens": _figure("mean {:,.0f}", own.output_tokens_per_request),
        "arrival_rate": _figure("{:,.1f} requests/s" if (rate or 0) >= 1 else "{:.3f} requests/s", rate),
        CLIENTS: _figure("{:,}", own.clients),
    }
    if isinstance(side, Side):
        found["prompt_tokens"] = _lengths(side.traffic.prompt_tokens)
        found["output_tokens"] = _lengths(side.traffic.output_tokens[side.traffic.completed])
    return found


def _figure(form: str, value: float | None) -> Measure:
    return (None, []) if value is None else (form.format(value), [value])


def _lengths(tokens: Floats) -> Measure:
    """Judged by the mean and the median: a P99 of lengths swings too much by chance."""
    tokens = known(tokens)
    if not len(tokens):
        return None, []
    median, p99 = np.percentile(tokens, [50, 99]).tolist()
    return f"median {median:,.0f}, mean {tokens.mean():,.0f}, P99 {p99:,.0f}", [float(tokens.mean()), median]
