"""Where the time went: the tail and the typical request, split by phase."""

from collections.abc import Mapping

import numpy as np

from taillens_data.tables import Boundary
from taillens_diagnosis.core.arrays import MS, Floats, Mask, floats
from taillens_diagnosis.core.results import Split
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.percentiles import Ranked


def tail_and_typical(
    traffic: Traffic, boundary: Boundary, metric: Metric, percentile: float, values: Floats, ranked: Ranked
) -> tuple[Split, Split]:
    """`values` are each request's metric, and `ranked` the known ones."""
    cut, (low, high) = ranked.percentile(percentile), ranked.middle_tenth()
    return (
        _split(traffic, boundary, metric, percentile, cut, values >= cut),
        _split(traffic, boundary, metric, 50.0, ranked.percentile(50), (values >= low) & (values <= high)),
    )


def _split(
    traffic: Traffic, boundary: Boundary, metric: Metric, percentile: float, value_ms: float, group: Mask
) -> Split:
    """Percentiles do not add, so a split is of the group's mean."""
    members = traffic.numbers.take(np.flatnonzero(group))
    means = {
        phase: None if np.isnan(ms).all() else float(np.nansum(ms)) / len(ms)
        for phase, ms in phases_ms(members, boundary, metric).items()
    }
    return Split(
        metric, percentile, value_ms, len(members), float(members.metric_ms(metric).mean()), means, {}
    )


def phases_ms(traffic: Traffic, boundary: Boundary, metric: Metric) -> Mapping[str, Floats]:
    """Each request's phases, which add up to its metric.

    What the phases leave over is `outside` only if all of them were reported; otherwise it is `unknown`.
    """
    parts: dict[str, Floats] = {}
    if metric is not Metric.TPOT:
        parts |= (
            {"before_first_token": traffic.ttft} if boundary is Boundary.CLIENT else _to_first_token(traffic)
        )
    if metric is Metric.TPOT:
        parts["decode"] = traffic.decode / traffic.token_gaps
    elif metric is Metric.E2E:
        parts["decode"] = _decode_within_e2e(traffic, list(parts.values()))
    parts = {phase: ns / MS for phase, ns in parts.items()}
    complete = np.all([~np.isnan(ms) for phase, ms in parts.items() if phase != "transfer"], axis=0)
    rest = np.maximum(traffic.metric_ms(metric) - np.nansum(list(parts.values()), axis=0), 0)
    if boundary is Boundary.SERVER:
        parts["outside"] = np.where(complete, rest, np.nan)
    if not complete.all():
        parts["unknown"] = np.where(complete, np.nan, rest)
    return parts


def _decode_within_e2e(traffic: Traffic, earlier: list[Floats]) -> Floats:
    """The engine's own value. Its clock is not the front end's, and `outside` takes up the difference."""
    room = traffic.e2e - np.nansum(earlier, axis=0)
    own = np.minimum(floats(traffic.table["decode_ns"]), room)
    return np.where(np.isnan(own + traffic.decode), traffic.decode, own)


def _to_first_token(traffic: Traffic) -> dict[str, Floats]:
    room = np.fmin(traffic.ttft, traffic.e2e)
    reported = {"queue": traffic.queue, "prefill": traffic.prefill}
    if traffic.table["transfer_ns"].null_count < len(traffic):
        reported["transfer"] = floats(traffic.table["transfer_ns"])
    parts = {}
    for phase, ns in reported.items():
        parts[phase] = np.minimum(ns, room)
        room = room - np.nan_to_num(parts[phase])
    return parts
