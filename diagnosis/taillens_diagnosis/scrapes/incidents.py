"""Incidents and the fleet table, from what each replica lost in each interval."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from taillens_diagnosis.core.arrays import SECOND, Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Fleet, FleetHeatMap, FleetRow, Incident
from taillens_diagnosis.findings.buckets import Buckets
from taillens_diagnosis.findings.episodes import Episode, stands_alone
from taillens_diagnosis.findings.incidents import incidents_of
from taillens_diagnosis.scrapes.account import Loss
from taillens_diagnosis.scrapes.figures import mean_ms
from taillens_diagnosis.scrapes.load import Load, quantile, ratio
from taillens_diagnosis.scrapes.selection import Scrapes

_QUIET_S = 30  # between two parts of one incident


def faults(scrapes: Scrapes) -> list[Loss]:
    return [each for each in scrapes.losses if each.cause is not Cause.UNEXPLAINED]


def incidents(scrapes: Scrapes) -> tuple[Incident, ...]:
    merged = defaultdict[tuple[int, Cause], list[Loss]](list)
    for loss in faults(scrapes):
        merged[id(loss.load), loss.cause].append(loss)
    episodes = [(own[0].load.history.replica, each) for own in merged.values() for each in _episodes(own)]
    return incidents_of(episodes, len(scrapes.loads), estimated=True)


def _episodes(losses: Sequence[Loss]) -> Iterator[Episode]:
    cause, load = losses[0].cause, losses[0].load
    lost, hurt = (
        np.sum([each.lost_s for each in losses], axis=0),
        np.max([each.hurt for each in losses], axis=0),
    )
    time_ns, struck = load.history.time_ns, np.flatnonzero(hurt if load.counted else lost)
    quiet_s = (time_ns[struck[1:]] - time_ns[struck[:-1] + 1]) / SECOND
    parts = np.split(struck, np.flatnonzero(quiet_s > _QUIET_S) + 1) if len(struck) else []
    # What is lost after the last request was hurt, while the backlog drains, still belongs to it.
    starts = [0, *((a[-1] + b[0]) // 2 + 1 for a, b in pairwise(parts))]
    for part, lost_s in zip(parts, np.add.reduceat(lost, starts), strict=False):
        yield Episode(
            cause,
            int(time_ns[part[0]]),
            int(time_ns[part[-1] + 1]),
            round(_QUIET_S * SECOND),
            round(hurt[part].sum()) if load.counted else 0,  # which stands for an unknown number
            1000 * float(lost_s),
            stands_alone(cause, hurt[part].sum(), lost_s, load.lifetime_s),
        )


def fleet(scrapes: Scrapes, found: Sequence[Incident]) -> Fleet | None:
    if len(scrapes.loads) < 2 or scrapes.single:
        return None
    lost = {id(load): np.zeros(len(load.arrived)) for load in scrapes.loads}
    for loss in faults(scrapes):
        lost[id(loss.load)] += loss.lost_s
    rows = []
    for group in scrapes.groups:
        own = [(load, scrapes.of(load)) for load in group.loads if id(load) in lost]
        paces = [quantile(load.pace[scrapes.chosen(load)], 0.5) for load, _ in own]
        usual, total = quantile(np.array(paces), 0.5), sum(each.requests for _, each in own)
        for (load, alone), pace in zip(own, paces, strict=True):
            name, spent = load.history.replica, alone.total(lambda each: each.spent_s)
            row = FleetRow(
                name,
                group.name,
                len(group.loads) - 1,
                round(alone.requests) if load.counted else None,
                alone.requests / total if total and scrapes.counted else None,
                None,
                None,
                None,
                attainment=None,
                slower=pace / usual if len(own) > 1 and pace > 0 else None,
                fault=next((each.cause for each in found if name in each.replicas), None),
                fault_share=min(float(lost[id(load)].sum()) / spent, 1) if spent else 0.0,
                mean_ttft_ms=mean_ms(alone, "ttft"),
                mean_itl_ms=mean_ms(alone, "itl"),
            )
            rows.append((row, load))
    rows.sort(
        key=lambda each: (each[0].fault is None, -each[0].fault_share * bool(each[0].fault), each[0].replica)
    )
    loads = [load for _, load in rows]
    return Fleet(tuple(row for row, _ in rows), _heat_map(scrapes, loads, [lost[id(each)] for each in loads]))


def _heat_map(scrapes: Scrapes, loads: Sequence[Load], lost: Sequence[Floats]) -> FleetHeatMap | None:
    if not scrapes.counted or not (buckets := Buckets.of(scrapes.period)):
        return None
    edges = buckets.start_ns + buckets.width_ns * np.arange(buckets.columns + 1)

    def spread(load: Load, values: Floats) -> Floats:
        return np.diff(load.history.total_at(values * scrapes.chosen(load), edges))

    shares = [
        np.minimum(ratio(spread(load, own), spread(load, load.spent_s)), 1).round(4).tolist()
        for load, own in zip(loads, lost, strict=True)
    ]
    unknown = ((None,) * buckets.columns,) * len(loads)
    return FleetHeatMap(
        buckets.start_ns,
        buckets.width_ns,
        tuple(tuple(map(round, spread(load, load.arrived).tolist())) for load in loads),
        tuple(tuple(None if np.isnan(each) else each for each in row) for row in shares),
        unknown,
        unknown,
        unknown,
    )
