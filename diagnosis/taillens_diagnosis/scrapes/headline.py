"""The finding that scrapes support, with the one next thing to record."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Evidence, Finding, Incident
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.words import count, duration, share
from taillens_diagnosis.findings.episodes import is_incident
from taillens_diagnosis.findings.headline import MIN_REQUESTS, UNEXPLAINED_WEIGHT, holders
from taillens_diagnosis.findings.impact import MIN_EFFECT
from taillens_diagnosis.findings.sentences import failures, sentence, where_and_when
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.account import Loss
from taillens_diagnosis.scrapes.load import Load, ratio
from taillens_diagnosis.scrapes.queueing import KV_FULL
from taillens_diagnosis.scrapes.selection import Scrapes

_TAIL = 0.01  # of the requests: a fault that hurts fewer moves no P99
_MIN_SCRAPES = 6  # to say that no fault shows
_FINE_S = 2  # between scrapes, for the counters alone to show a pause
_OFTEN_QUEUED = 0.1  # of the scrapes: an engine that keeps up admits a request at its next step
_SPIKE = 2  # times the usual mean TTFT or step
_SPIKE_REQUESTS = 30  # that it takes to trust a mean
_FAR = 5  # times the usual: a tail that far out needs a cause
_FAR_GAP_STEPS = 25  # a gap between tokens is far in the tail from this many steps
_FAR_GAP_S = 0.25  # and this many seconds
_SPANS = "Record the engine's spans: they give exact percentiles, who delayed whom, and the gain of each fix."
_SOONER = "Scrape every 5 s or sooner, or diagnose a longer window."
_HISTOGRAMS = "Keep the engine's histograms in the scrapes: they show the tail, and every pause."


def finding(scrapes: Scrapes, incidents: Sequence[Incident], slo: Slo | None) -> Finding:
    found = _of_one_scrape(scrapes) if scrapes.single else _of_the_losses(scrapes, incidents)
    before, after = failures(figures.counts(scrapes), None, _TAIL), _missed_slo(scrapes, slo)
    text = " ".join(filter(None, (before, found.text, after)))
    return replace(found, text=text)


def _of_the_losses(scrapes: Scrapes, incidents: Sequence[Incident]) -> Finding:
    by_cause: dict[Cause, list[Loss]] = {}
    for loss in scrapes.losses:
        by_cause.setdefault(loss.cause, []).append(loss)
    lost = {cause: sum(each.lost_s.sum() for each in own) for cause, own in by_cause.items()}
    material = [cause for cause, own in by_cause.items() if _is_material(scrapes, own)]
    material = material or [each.cause for each in incidents[:1]]
    weights = {Cause.UNEXPLAINED: UNEXPLAINED_WEIGHT}
    cause = max(material, key=lambda each: lost[each] * weights.get(each, 1), default=None)
    if cause is None:
        return _without_a_fault(scrapes)
    worst = max(by_cause[cause], key=lambda each: each.lost_s.sum())
    on_each = Counter({load.history.replica: 0 for load in scrapes.loads})
    for loss in by_cause[cause]:
        on_each[loss.load.history.replica] += round(1000 * loss.lost_s.sum())
    replicas, own = holders(on_each), [each for each in incidents if each.cause is cause]
    hurt = round(min(_hurt(by_cause[cause]), scrapes.requests))
    cost = f"Requests lost about {duration(1000 * lost[cause])} in all"
    if hurt and scrapes.counted:
        cost = f"About {count(hurt, 'request')} lost about {duration(1000 * lost[cause] / hurt)} each"
    unsaid = () if replicas == (worst.load.history.replica,) else replicas
    cost += where_and_when(unsaid, len(scrapes.loads), own, scrapes.period)
    name, struck = worst.load.history.replica, sum(ms > 0 for ms in on_each.values())
    where = f" on {name}, the worst of {struck:,} replicas," if struck > 1 else f" on replica {name},"
    where = where if len(scrapes.loads) > 1 else ""
    if cause is Cause.UNEXPLAINED:
        text = f"{sentence(f'{where} {worst.evidence}, and the metrics do not say why'.strip())} {cost}."
        return Finding(text, cause, False, Evidence.METRICS, _record_next(scrapes), worst.metric, replicas)
    text = f"{sentence(f'{NAMES[cause]}:{where} {worst.evidence}')} {cost}."
    times = (own[0].start_ns, own[0].end_ns) if own else (None, None)
    return Finding(text, cause, True, Evidence.METRICS, _SPANS, worst.metric, replicas, *times)


def _hurt(losses: Sequence[Loss]) -> float:
    on_each: dict[int, np.ndarray] = {}
    for loss in losses:
        on_each[id(loss.load)] = np.maximum(on_each.get(id(loss.load), 0), loss.hurt)
    return float(sum(each.sum() for each in on_each.values()))


def _is_material(scrapes: Scrapes, losses: Sequence[Loss]) -> bool:
    """By the requests that it hurt or, where they are not counted, by its share of their time."""
    hurt, cost = _hurt(losses), sum(each.lost_s.sum() / each.load.lifetime_s for each in losses)
    spent = scrapes.total(lambda load: load.spent_s)
    if sum(each.lost_s.sum() for each in losses) > (1 - 1 / MIN_EFFECT) * spent:
        return True
    return hurt >= _TAIL * scrapes.requests and is_incident(Cause.STALL, hurt, cost, 1)


def _without_a_fault(scrapes: Scrapes) -> Finding:
    if doubt := _doubt(scrapes):
        return Finding(sentence(doubt), Cause.UNEXPLAINED, False, Evidence.METRICS, _record_next(scrapes))
    ttft, e2e = figures.mean_ms(scrapes, "ttft"), figures.mean_ms(scrapes, "e2e")
    text = "No fault shows in the metrics: no lasting queue, pause, slow step or fall in cache hits."
    if ttft and e2e:
        text += f" The mean request took {duration(e2e)}, with a TTFT of {duration(ttft)}."
    prompts = ttft and e2e and 2 * ttft > e2e
    return Finding(text, Cause.LONG_INPUT if prompts else Cause.LONG_OUTPUT, False, Evidence.METRICS, _SPANS)


def _doubt(scrapes: Scrapes) -> str | None:
    """Why no fault would show even if there were one, or what is wrong without a cause."""
    timed = [load for load in scrapes.loads if not np.isnan(load.usual_step)]
    if far := timed and _far_tail(
        scrapes, max(e.usual_step for e in timed), max(e.usual_ttft for e in timed)
    ):
        return f"{far}, and the metrics do not say why"
    idle = not scrapes.requests and not scrapes.total(lambda load: load.running_s)
    if idle and all(Signal.RUNNING in load.history.gauges for load in scrapes.loads):
        return "the engine served no request in this window"
    if scrapes.total(_spikes):
        return "latency jumped for a moment, and the metrics do not say why"
    queued = scrapes.total(lambda load: load.history.gauge(Signal.WAITING)[1:] >= 1)
    often = queued / scrapes.total(lambda load: np.ones(len(load.arrived)))
    if often >= _OFTEN_QUEUED and scrapes.gained(Signal.QUEUE_SUM) is None:
        return f"requests were waiting in {often:.0%} of the scrapes, and the metrics do not say why"
    cannot = "no fault shows in the metrics, but they could miss one"
    if not timed:
        return f"{cannot}: they do not give the time of a step"
    if not _shows_pauses(scrapes):
        apart = duration(1000 * scrapes.spacing_s)
        return f"{cannot}: they have no histogram of the gaps between tokens, and are {apart} apart"
    if (most := max(scrapes.chosen(load).sum() for load in scrapes.loads) + 1) < _MIN_SCRAPES:
        return f"{cannot}: there are only {most} scrapes"
    if not scrapes.counted:
        return f"{cannot}: they do not count the requests"
    if scrapes.requests < MIN_REQUESTS:
        return f"{cannot}: there are only {count(round(scrapes.requests), 'request')}"
    return None


def _spikes(load: Load) -> Mask:
    """A brief fault is diluted in its interval's means, but still lifts them."""
    history = load.history
    seconds, first_tokens = (history.gained(each) for each in (Signal.TTFT_SUM, Signal.TTFT_COUNT))
    ttft = ratio(seconds, first_tokens * (first_tokens >= _SPIKE_REQUESTS))
    times = np.fmax(*(ratio(each, load.local_median(each)) for each in (ttft, load.step)))
    return (times >= _SPIKE) | (load.surge & (times >= MIN_EFFECT))


def _far_tail(scrapes: Scrapes, step_s: float, ttft_s: float) -> str | None:
    for kind, verb in (("queue", "waited over {} in the queue"), ("ttft", "had a TTFT over {}")):
        if histogram := scrapes.histogram(Signal(f"{kind}_bucket")):
            low_ms = figures.bounds_ms(histogram, 100 * (1 - _TAIL)).low
            if low_ms >= 1000 * ttft_s * (_FAR if kind == "ttft" else _FAR / 2):
                return f"the slowest 1% of requests {verb.format(duration(low_ms))}"
    if gaps := scrapes.histogram(Signal.ITL_BUCKET):
        least = max(_FAR_GAP_S, _FAR_GAP_STEPS * step_s, _FAR * ttft_s)
        if (seen := gaps.counts[0, gaps.lower_edges >= least].sum()) >= max(_TAIL * scrapes.requests, 8):
            return f"{seen:,.0f} gaps between two tokens were over {duration(1000 * least)}"
    return None


def _shows_pauses(scrapes: Scrapes) -> bool:
    return scrapes.spacing_s <= _FINE_S or scrapes.histogram(Signal.ITL_BUCKET) is not None


def _record_next(scrapes: Scrapes) -> str:
    if not _shows_pauses(scrapes) and not any(load.history.histograms for load in scrapes.loads):
        return _HISTOGRAMS
    few = np.median([scrapes.chosen(load).sum() + 1 for load in scrapes.loads]) < 2 * _MIN_SCRAPES
    return _SOONER if few and scrapes.spacing_s > 5 else _SPANS


def _of_one_scrape(scrapes: Scrapes) -> Finding:
    load = max(scrapes.loads, key=lambda each: each.history.gauge(Signal.WAITING)[0])
    usage, waiting = (float(load.history.gauge(each)[0]) for each in (Signal.KV_USAGE, Signal.WAITING))
    replicas = (load.history.replica,) if len(scrapes.loads) > 1 else ()
    queue = f"{count(round(waiting), 'request')} waited" + "".join(f" on replica {each}" for each in replicas)
    again = "Save scrapes with their times for a few minutes, or read them with --prometheus."
    if waiting and usage >= KV_FULL:
        text = sentence(f"{NAMES[Cause.KV_PRESSURE]}: the KV cache was {usage:.0%} full, and {queue}")
        return Finding(text, Cause.KV_PRESSURE, True, Evidence.METRICS, again, Metric.TTFT, replicas)
    text = f"{queue}, and one moment does not say why." if waiting else "This shows too little for a cause."
    return Finding(text, Cause.UNEXPLAINED, False, Evidence.METRICS, again)


def _missed_slo(scrapes: Scrapes, slo: Slo | None) -> str | None:
    if not slo:
        return None
    met, target = figures.attainment(scrapes, slo), share(slo.target)
    if met and met.high is not None and met.high < slo.target:
        return f"At most {share(met.high)} of requests met the SLO, against a target of {target}."
    return None if met and met.low >= slo.target else "The metrics do not say whether the SLO was met."
