"""The conditions of two runs side by side, and which differences make them incomparable."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from taillens_data.conditions import VARIES
from taillens_diagnosis.compare.results import Condition
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.core.arrays import Floats, known

_ALWAYS = ("model", "precision", "tokenizer", "hardware", "engine", "engine_version", "data_version")
_NOT_CONDITIONS = ("note", "clock", "duration_s")
SIMILAR_RATIO = 1.25  # lengths and rates within this ratio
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
    "max_concurrency": "so the load differs",
}


def conditions(base: Side, candidate: Side) -> tuple[Condition, ...]:
    stated = side_by_side(_stated(base), _stated(candidate))
    measured = {"prompt_tokens": _prompts, "output_tokens": _outputs, "arrival_rate": _rate}
    for name, measure in measured.items():
        (old_text, old), (new_text, new) = measure(base), measure(candidate)
        apart = any(max(a, b) > SIMILAR_RATIO * min(a, b) for a, b in zip(old, new, strict=False))
        enough = min(len(base.traffic), len(candidate.traffic)) >= 200  # fewer differ that much by chance
        far = any(max(a, b) > 2 * min(a, b) for a, b in zip(old, new, strict=False))
        stated.append(Condition(name, old_text, new_text, apart if enough else far))
    return tuple(stated)


def side_by_side(before: Mapping[str, str], after: Mapping[str, str]) -> list[Condition]:
    names = [*_ALWAYS, *sorted((before.keys() | after.keys()) - {*_ALWAYS, *_NOT_CONDITIONS})]
    return [
        Condition(name, before.get(name), after.get(name), _differ(before.get(name), after.get(name)))
        for name in names
    ]


def incomparable(found: Sequence[Condition]) -> Iterator[str]:
    for each in found:
        if each.differs and each.name in _INCOMPARABLE:
            what = each.name.replace("_", " ")
            yield f"Unlike {what} ({each.base}; then {each.candidate}), {_INCOMPARABLE[each.name]}."


def _stated(side: Side) -> dict[str, str]:
    traffic = side.traffic
    seen = {"boundary": str(side.selection.boundary)}
    if traffic.completed.any():
        seen["streaming"] = "no" if np.isnan(traffic.ttft).all() else "yes"
    for column in {"model", "engine"} & set(traffic.table.column_names):
        if names := sorted(pc.unique(traffic.table[column]).drop_null().to_pylist()):
            seen[column] = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
    seen["replicas"] = str(len(pc.unique(traffic.table["replica"])))
    if side.analysis:
        fitted = max(side.analysis.diagnosis.replicas, key=lambda model: model.requests).settings
        seen |= {name: f"{value} (inferred)" for name, value in fitted.items() if name != "policy"}
    return seen | {key: value for key, value in side.conditions.items() if value != VARIES or key not in seen}


def _differ(before: str | None, after: str | None) -> bool:
    return before is not None and after is not None and before.strip().lower() != after.strip().lower()


def _prompts(side: Side) -> tuple[str | None, list[float]]:
    return _lengths(side.traffic.prompt_tokens)


def _outputs(side: Side) -> tuple[str | None, list[float]]:
    return _lengths(side.traffic.output_tokens[side.traffic.completed])


def _lengths(tokens: Floats) -> tuple[str | None, list[float]]:
    """Judged by the median and the mean: a P99 of lengths swings too much by chance."""
    tokens = known(tokens)
    if not len(tokens):
        return None, []
    median, p99 = np.percentile(tokens, [50, 99]).tolist()
    return f"median {median:,.0f}, mean {tokens.mean():,.0f}, P99 {p99:,.0f}", [median, float(tokens.mean())]


def _rate(side: Side) -> tuple[str | None, list[float]]:
    rate = side.arrival_rate
    return (None, []) if rate is None else (f"{rate:,.{1 if rate >= 1 else 3}f} requests/s", [rate])
