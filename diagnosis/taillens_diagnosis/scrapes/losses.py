"""The losses, the fleet's rows, the days and the misses of the SLO that scrapes give."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from taillens_data.tables import Outcome, Signal
from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Day, FleetRow
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.findings.incidents import Loss
from taillens_diagnosis.findings.losses import Cells, Columns, Losses, Misses
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.account import Delay
from taillens_diagnosis.scrapes.history import ratio
from taillens_diagnosis.scrapes.leads import leads, of_one_scrape, quoted, without_a_fault
from taillens_diagnosis.scrapes.load import Load, quantile
from taillens_diagnosis.scrapes.selection import Scrapes

_TOKENS = {
    "prompt_tokens": (Signal.PROMPT_TOKENS,),
    "cached_tokens": (Signal.CACHED_TOKENS, Signal.PREFIX_HITS),
    "output_tokens": (Signal.OUTPUT_TOKENS,),
}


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
        days=partial(_days, scrapes, slo),
        misses=partial(_misses, scrapes, slo),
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
                pool=load.history.role,
            )


def _cells(scrapes: Scrapes, to_faults_s: Mapping[str, Floats], columns: Columns) -> Cells:
    edges, found = columns.start_ns + columns.width_ns * np.arange(columns.number + 1), {}
    for load in scrapes.loads if scrapes.counted else ():
        name = load.history.replica
        arrived, lost_s, spent_s = (
            scrapes.between_edges(load, each, edges)
            for each in (load.arrived, to_faults_s[name], load.spent_s)
        )
        for at, share in enumerate(np.minimum(ratio(lost_s, spent_s), 1).round(4).tolist()):
            found[name, at] = (round(arrived[at]), None if np.isnan(share) else share, None, None, None)
    return found


def _days(scrapes: Scrapes, slo: Slo | None, columns: Columns) -> Iterator[Day]:
    for start_ns in (columns.start_ns + at * columns.width_ns for at in range(columns.number)):
        until_ns = min(start_ns + columns.width_ns - 1, scrapes.until_ns)
        day = scrapes.between(max(start_ns, scrapes.since_ns), until_ns)
        if not day or not (requests := round(day.finished)):
            continue
        means: dict[str, Any] = {f"{each}_mean_ms": figures.mean_ms(day, each) for each in Metric}
        means["tpot_mean_ms"] = means["tpot_mean_ms"] or figures.mean_ms(day, "itl")
        means |= {name: (n := day.gained(*signals)) and n / requests for name, signals in _TOKENS.items()}
        bounds = {
            f"{each}_p99_ms": figures.bounds_ms(histogram, 99)
            for each in Metric
            if (histogram := day.latencies(each))
        }
        if met := slo and figures.attainment(day, slo):
            bounds["attainment"], means["attainment"] = met, met.low if met.low == met.high else None
        seconds = day.total(lambda load: load.history.seconds * load.history.unbroken)
        yield Day(start_ns, requests, seconds, bounds=bounds, **means)


def _misses(scrapes: Scrapes, slo: Slo | None) -> Misses:
    """Of the bound that most requests surely missed. A miss goes to the cause that cost most at its time."""
    counts, limits = figures.counts(scrapes), slo.limits_ms if slo else {}
    found = Counter[str]({Outcome.FAILED: counts.failed or 0})

    def over(load: Load, metric: Metric) -> Floats:
        if not (histogram := load.history.histograms.get(Signal(f"{metric}_bucket"))):
            return np.zeros(len(load.arrived))
        beyond = histogram.lower_edges >= round(limits[metric] / 1000, 9)
        return np.asarray(histogram.counts[:, beyond].sum(axis=1) * scrapes.chosen(load))

    metric = max(limits, key=lambda each: sum(over(load, each).sum() for load in scrapes.loads))
    for load in scrapes.loads:
        missed, delays = over(load, metric), [each for each in scrapes.faults if each.load is load]
        reach_s = 3 * max(load.lifetime_s, load.history.spacing_s)  # a miss is counted after its delay
        lost_s = [np.zeros(len(missed)), *(load.history.around(each.lost_s, reach_s) for each in delays)]
        worst = np.argmax(lost_s, axis=0)
        # Some would have missed without any fault, as they do at other times.
        served = load.finished * scrapes.chosen(load)
        usual = missed[worst == 0].sum() / max(served[worst == 0].sum(), 1)
        found[Cause.UNEXPLAINED] += round(missed.sum())
        for place, delay in enumerate(delays, start=1):
            added = max(round((missed - usual * served)[worst == place].sum()), 0)
            found.update({delay.cause: added, Cause.UNEXPLAINED: -added})
    return Misses((counts.completed or 0) + (counts.failed or 0), found)
