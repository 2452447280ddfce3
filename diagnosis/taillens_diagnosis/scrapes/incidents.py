"""Incidents and the fleet table, from what each replica lost in each interval."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from taillens_diagnosis.core.arrays import SECOND, Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Fleet, FleetHeatMap, FleetRow, Incident
from taillens_diagnosis.findings.buckets import Buckets
from taillens_diagnosis.findings.episodes import Episode, is_incident
from taillens_diagnosis.findings.fleet import fleet_table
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
            is_incident(cause, hurt[part].sum(), lost_s, load.lifetime_s),
        )


def fleet(scrapes: Scrapes, found: Sequence[Incident]) -> Fleet | None:
    if len(scrapes.loads) < 2 or scrapes.single:
        return None
    loads = {load.history.replica: load for load in scrapes.loads}
    lost = {name: np.zeros(len(load.arrived)) for name, load in loads.items()}
    for loss in faults(scrapes):
        lost[loss.load.history.replica] += loss.lost_s
    rows = []
    for group in scrapes.groups:
        own = {name: load for load in group.loads if (name := load.history.replica) in loads}
        paces = {name: quantile(load.pace[scrapes.chosen(load)], 0.5) for name, load in own.items()}
        usual = quantile(np.array(list(paces.values())), 0.5)
        for name, load in own.items():
            alone = scrapes.of(load)
            spent = alone.total(lambda each: each.spent_s)
            row = FleetRow(
                name,
                group.name,
                len(group.loads) - 1,
                round(alone.requests) if load.counted else None,
                slower=paces[name] / usual if len(own) > 1 and paces[name] > 0 else None,
                fault_share=min(float(lost[name].sum()) / spent, 1) if spent else 0.0,
                mean_ttft_ms=mean_ms(alone, "ttft"),
                mean_itl_ms=mean_ms(alone, "itl"),
            )
            rows.append(row)
    table = fleet_table(rows, found)
    names = [row.replica for row in table]
    return Fleet(table, _heat_map(scrapes, [loads[each] for each in names], [lost[each] for each in names]))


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
