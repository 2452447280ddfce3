"""The losses that scrapes give."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import FleetRow
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.findings.incidents import Loss
from taillens_diagnosis.findings.losses import Cells, Columns, Losses
from taillens_diagnosis.scrapes import figures, review
from taillens_diagnosis.scrapes.account import Delay
from taillens_diagnosis.scrapes.leads import leads, of_one_scrape, quoted, without_a_fault
from taillens_diagnosis.scrapes.load import quantile, ratio
from taillens_diagnosis.scrapes.selection import Scrapes


def scrape_losses(scrapes: Scrapes, slo: Slo | None) -> Losses:
    delays = defaultdict[tuple[str, Cause], list[Delay]](list)
    for each in scrapes.delays:
        delays[each.load.history.replica, each.cause].append(each)
    to_faults_s = {load.history.replica: np.zeros(len(load.arrived)) for load in scrapes.loads}
    for each in scrapes.faults:
        to_faults_s[each.load.history.replica] += each.lost_s
    by_interval = list(map(_loss, delays.values()))
    return Losses(
        by_interval=by_interval,
        leads=list(leads(scrapes, by_interval)),
        otherwise=lambda _: of_one_scrape(scrapes) if scrapes.single else without_a_fault(scrapes),
        requests=figures.counts(scrapes),
        attainment=figures.attainment(scrapes, slo) if slo else None,
        replicas=len(scrapes.loads),
        rows=[] if scrapes.single or len(scrapes.loads) < 2 else list(_rows(scrapes, to_faults_s)),
        cells=partial(_cells, scrapes, to_faults_s),
        days=partial(review.days, scrapes, slo),
        misses=partial(review.misses, scrapes, slo),
        estimated=True,
        quoted=partial(quoted, scrapes),
    )


def _loss(delays: Sequence[Delay]) -> Loss:
    """Of one cause on one replica, which may have shown in several ways."""
    load, history = delays[0].load, delays[0].load.history
    lost_ms = 1000 * np.sum([each.lost_s for each in delays], axis=0)
    hurt = np.max([each.hurt for each in delays], axis=0)
    return Loss(
        history.replica,
        delays[0].cause,
        start_ns=history.time_ns[:-1],
        end_ns=history.time_ns[1:],
        struck=(hurt if load.counted else lost_ms) > 0,
        lost_ms=lost_ms,
        delayed=hurt if load.counted else None,
        hurt=hurt,
        usual_ms=1000 * load.lifetime_s,
    )


def _rows(scrapes: Scrapes, to_faults_s: Mapping[str, Floats]) -> Iterator[FleetRow]:
    for group in scrapes.groups:
        own = {name: load for load in group.loads if (name := load.history.replica) in to_faults_s}
        paces = {name: quantile(load.pace[scrapes.chosen(load)], 0.5) for name, load in own.items()}
        usual = quantile(np.array(list(paces.values())), 0.5)
        for name, load in own.items():
            alone = scrapes.of(load)
            spent_s = alone.total(lambda each: each.spent_s)
            yield FleetRow(
                name,
                group.name,
                len(group.loads) - 1,
                round(alone.requests) if load.counted else None,
                slower=paces[name] / usual if len(own) > 1 and paces[name] > 0 else None,
                fault_share=min(float(to_faults_s[name].sum()) / spent_s, 1) if spent_s else 0.0,
                mean_ttft_ms=figures.mean_ms(alone, "ttft"),
                mean_itl_ms=figures.mean_ms(alone, "itl"),
            )


def _cells(scrapes: Scrapes, to_faults_s: Mapping[str, Floats], columns: Columns) -> Cells:
    edges, found = columns.start_ns + columns.width_ns * np.arange(columns.number + 1), {}
    for load in scrapes.loads if scrapes.counted else ():
        name = load.history.replica
        arrived, lost_s, spent_s = (
            np.diff(load.history.total_at(each * scrapes.chosen(load), edges))
            for each in (load.arrived, to_faults_s[name], load.spent_s)
        )
        for at, share in enumerate(np.minimum(ratio(lost_s, spent_s), 1).round(4).tolist()):
            found[name, at] = (round(arrived[at]), None if np.isnan(share) else share, None, None, None)
    return found
