"""What the scrapes say, in words, with the one next thing to record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import SECOND, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Evidence, Finding, Incident
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import (
    FEW,
    KV_FULL,
    MATERIAL,
    MIN_EFFECT,
    MIN_FOR_MEDIAN,
    MIN_FOR_P99,
    MIN_FOR_PATTERN,
    MIN_REPEATS,
    MOST,
    STALL_STEPS,
)
from taillens_diagnosis.core.words import between, count, duration, on_replicas, sentence
from taillens_diagnosis.findings.impact import FAULT_SHARE
from taillens_diagnosis.findings.incidents import Loss, is_incident
from taillens_diagnosis.findings.losses import Lead
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.history import ratio
from taillens_diagnosis.scrapes.load import SMOOTHING_S, Load
from taillens_diagnosis.scrapes.logged import compiled_while_running, reported, without_tokens
from taillens_diagnosis.scrapes.selection import Scrapes
from taillens_diagnosis.scrapes.speed import STALL_S

_TAIL = 0.01  # of the requests: a fault that hurts fewer moves no P99
MIN_SCRAPES = 6  # to show how the figures vary, and so that no fault shows
_FINE_S = 2  # between scrapes, for the counters alone to show a pause
_SPIKE = 2  # times the usual mean TTFT or step, which a healthy interval does not reach
_FAR = 5  # times the usual TTFT: a longer tail needs a cause
_NOT_WHY = "the metrics do not say why"
_SPANS = "Record the engine's spans: they give exact percentiles, who delayed whom, and surer predictions."
_SOONER = "Scrape every 5 s or sooner, or diagnose a longer window."
_HISTOGRAMS = "Keep the engine's histograms in the scrapes: they show the tail, and every pause."
_METRICS = "Scrape the engine's /metrics, or record its spans: a log has no latencies or counts of requests."
_FLAT_REQUESTS = 16  # running at every line of a log: fewer can stay the same by chance


def leads(scrapes: Scrapes, losses: Sequence[Loss]) -> Iterator[Lead]:
    for cause in dict.fromkeys(each.cause for each in losses):
        yield _lead(scrapes, cause, [each for each in losses if each.cause is cause])
    # A log dates a compilation, but does not time it. A healthy engine compiles when its traffic begins.
    least = max(_TAIL * scrapes.total(lambda load: load.had_work), MIN_REPEATS)
    if scrapes.from_logs and scrapes.total(compiled_while_running) >= least:
        text = f"{NAMES[Cause.STALL]}: running requests waited for compilation, for a time that is not logged"
        names = [e.history.replica for e in scrapes.loads if scrapes.of(e).total(compiled_while_running)]
        replicas = tuple(names) if len(names) < len(scrapes.loads) else ()
        yield Lead(Finding(text, Cause.STALL, True, Evidence.METRICS, _METRICS, Metric.TPOT, replicas), _TAIL)


def quoted(scrapes: Scrapes, cause: Cause, incident: Incident | None) -> list[str]:
    """What the logs report during an incident, or in the whole window."""
    loads = [each for each in scrapes.loads if not incident or each.history.replica in incident.replicas]
    since_ns, until_ns = scrapes.since_ns, scrapes.until_ns
    if incident:  # what set it off may have come just before it
        margin_ns = round(2 * scrapes.spacing_s * SECOND)
        since_ns, until_ns = incident.start_ns - margin_ns, incident.end_ns + margin_ns
    reports = defaultdict[str, dict[str, list[int]]](dict)
    for load in loads:
        for what, times_ns in reported(load, bool(incident) or cause is not Cause.KV_PRESSURE):
            if within := [each for each in times_ns.tolist() if since_ns <= each <= until_ns]:
                reports[what][load.history.replica] = within
    found = []
    for what, by_replica in reports.items():
        times = sorted(chain(*by_replica.values()))
        where = f" {on_replicas(list(by_replica), len(scrapes.loads))}" if len(scrapes.loads) > 1 else ""
        when = f"{'at times ' if times[0] < times[-1] else ''}{between(times[0], times[-1])}"
        found.append(f"The log says that {what.format(kernels=count(len(times), 'kernel'))}{where} {when}.")
    return found


def _lead(scrapes: Scrapes, cause: Cause, losses: Sequence[Loss]) -> Lead:
    """A cause matters by the requests that it hurt or, where they are not counted, by its share of time."""
    worst = max((each for each in scrapes.delays if each.cause is cause), key=lambda each: each.lost_s.sum())
    name, named = worst.load.history.replica, len(scrapes.loads) > 1
    where = f"on {name}, the worst of {len(losses):,} replicas" if len(losses) > 1 else f"on replica {name}"
    text = f"{where}, {worst.evidence}" if named else worst.evidence
    text = f"in the {pool} pool, {text}" if (pool := worst.load.history.role) else text
    lost_ms, hurt = sum(each.lost_ms.sum() for each in losses), sum(each.hurt.sum() for each in losses)
    share = lost_ms / 1000 / (scrapes.total(lambda load: load.spent_s) or np.inf)
    latencies_lost = sum(each.lost_ms.sum() / each.usual_ms for each in losses)
    many = hurt >= _TAIL * scrapes.requests and is_incident(Cause.STALL, hurt, latencies_lost)
    fault, material = cause is not Cause.UNEXPLAINED, many or share > FAULT_SHARE
    if material:
        cost = f"Requests lost about {duration(lost_ms)} in all"
        if scrapes.counted and (requests := round(min(hurt, scrapes.requests))):
            cost = f"About {count(requests, 'request')} lost about {duration(lost_ms / requests)} each"
        text = f"{NAMES[cause]}: {text}. {cost}" if fault else f"{text}, and {_not_why(scrapes)}. {cost}"
    record_next = _SPANS if fault and not scrapes.from_logs else _record_next(scrapes)
    replicas = (name,) if named and len(losses) == 1 else ()
    found = Finding(text, cause, fault, Evidence.METRICS, record_next, worst.metric, replicas)
    return Lead(found, float(share) if material else None)


def _not_why(scrapes: Scrapes) -> str:
    return "the log does not say why" if scrapes.from_logs else _NOT_WHY


def without_a_fault(scrapes: Scrapes) -> Finding:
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
    crashes = (each for load in scrapes.loads for each in load.history.events.get(Signal.OUT_OF_MEMORY, ()))
    if any(scrapes.since_ns <= each <= scrapes.until_ns for each in crashes):
        return "the engine failed"
    if scrapes.from_logs:
        return _doubt_of_logs(scrapes)
    timed = [load for load in scrapes.loads if not np.isnan(load.usual_step)]
    ttft_s = max((e.usual_ttft for e in (*timed, *scrapes.first_halves.values())), default=0)
    if far := timed and _far_tail(scrapes, max(e.usual_step for e in timed), ttft_s):
        return f"{far}, and {_NOT_WHY}"
    idle = not scrapes.requests and not scrapes.total(lambda load: load.running_s)
    if idle and all(Signal.RUNNING in load.history.gauges for load in scrapes.loads):
        return "the engine served no request in this window"
    if scrapes.total(lambda load: _spikes(load) & (not load.only_prefills)):
        return f"latency jumped for a moment, and {_NOT_WHY}"
    if scrapes.gained(Signal.QUEUE_SUM) is None and (queue := _frequent_queue(scrapes)):
        return queue
    cannot = "no fault shows in the metrics, but they could miss one"
    if not timed:
        return f"{cannot}: they do not give the time of a step"
    if any(e.loads[0].history.role == "decode" and not e.prefills for e in scrapes.groups):
        return f"{cannot}: the prefill pool was not scraped"
    if scrapes.total(_decodes_when_full):
        return f"{cannot}: the decode pool's KV cache was full at times"
    if not _shows_pauses(scrapes):
        apart = duration(1000 * scrapes.spacing_s)
        return f"{cannot}: they have no histogram of the gaps between tokens, and are {apart} apart"
    if scrapes.most_scrapes < MIN_SCRAPES:
        return f"{cannot}: there are only {scrapes.most_scrapes} scrapes"
    if not scrapes.counted:
        return f"{cannot}: they do not count the requests"
    if scrapes.requests < MIN_FOR_P99:
        return f"{cannot}: there are only {count(round(scrapes.requests), 'request')}"
    return None


def _doubt_of_logs(scrapes: Scrapes) -> str:
    """A log never shows that nothing is wrong."""
    if scrapes.total(without_tokens):
        return "requests stood still, as they do in a hang, or behind one very long prompt"
    if queue := _frequent_queue(scrapes):
        return queue
    running = scrapes.readings(Signal.RUNNING)
    text = "no fault shows in the log, but it could miss one: it has no latencies"
    at_most = running >= (1 - FEW) * (most := running.max())
    if most >= _FLAT_REQUESTS and at_most.sum() >= max(MOST * len(running), MIN_SCRAPES):
        text += f". Running requests stayed at {most:.0f}: that many clients, or a limit before the engine"
    return text


def _frequent_queue(scrapes: Scrapes) -> str | None:
    """An engine that keeps up admits a request at its next step, so a gauge seldom sees one wait."""
    if (often := np.mean(scrapes.readings(Signal.WAITING) >= 1)) < MATERIAL:
        return None
    return f"requests were waiting at {often:.0%} of the readings, and {_not_why(scrapes)}"


def _decodes_when_full(load: Load) -> Mask:
    history = load.history
    full = (history.gauge(Signal.KV_USAGE)[1:] >= KV_FULL) | (history.gained(Signal.PREEMPTIONS) > 0)
    return full & (history.role == "decode")


def _spikes(load: Load) -> Mask:
    """A brief fault is diluted in its interval's means, but still lifts them."""
    history = load.history
    seconds, first_tokens = (history.gained(each) for each in (Signal.TTFT_SUM, Signal.TTFT_COUNT))
    ttft = ratio(seconds, first_tokens * (first_tokens >= MIN_FOR_MEDIAN))
    times = np.fmax(*(ratio(each, load.local_median(each)) for each in (ttft, load.step)))
    return (times >= _SPIKE) | (load.surge & (times >= MIN_EFFECT))


def _far_tail(scrapes: Scrapes, step_s: float, ttft_s: float) -> str | None:
    for kind, verb in (("queue", "waited over {} in the queue"), ("ttft", "had a TTFT over {}")):
        if histogram := scrapes.latencies(kind):
            low_ms = figures.bounds_ms(histogram, 100 * (1 - _TAIL)).low
            if low_ms >= 1000 * ttft_s * (_FAR if kind == "ttft" else _FAR / 2):
                return f"the slowest 1% of requests {verb.format(duration(low_ms))}"
    if gaps := scrapes.histogram(Signal.ITL_BUCKET):
        least = max(STALL_S, STALL_STEPS * step_s, _FAR * ttft_s)
        seen = gaps.counts[0, gaps.lower_edges >= least].sum()
        if seen >= max(_TAIL * scrapes.requests, MIN_FOR_PATTERN):
            return f"{seen:,.0f} gaps between two tokens were over {duration(1000 * least)}"
    return None


def _shows_pauses(scrapes: Scrapes) -> bool:
    return scrapes.spacing_s <= _FINE_S or scrapes.histogram(Signal.ITL_BUCKET) is not None


def _record_next(scrapes: Scrapes) -> str:
    if scrapes.from_logs:
        return _METRICS
    if not _shows_pauses(scrapes) and not any(load.history.histograms for load in scrapes.loads):
        return _HISTOGRAMS
    return _SOONER if scrapes.most_scrapes < 2 * MIN_SCRAPES and scrapes.spacing_s > SMOOTHING_S else _SPANS


def of_one_scrape(scrapes: Scrapes) -> Finding:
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
