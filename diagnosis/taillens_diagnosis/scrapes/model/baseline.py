"""A baseline from scrapes: synthetic requests on a fitted engine, with the histograms' latencies."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from taillens_data.errors import InputError
from taillens_data.joins.targets import target_of
from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import MS, Floats, known
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.stated import stated_settings
from taillens_diagnosis.fit.timeline import place
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.measure.lengths import long_above
from taillens_diagnosis.scrapes.figures import p99s_text
from taillens_diagnosis.scrapes.history import Histogram
from taillens_diagnosis.scrapes.load import Load
from taillens_diagnosis.scrapes.model.fit import Fit, Problem, inner_edges
from taillens_diagnosis.scrapes.model.part import no_model, worst_part, worst_peers
from taillens_diagnosis.scrapes.model.search import BUDGETS, search, worst_miss
from taillens_diagnosis.scrapes.model.workload import histogram_of, lengths_of, traffic_of, workload_of
from taillens_diagnosis.scrapes.selection import Scrapes
from taillens_diagnosis.simulator.engine import Engine, Queues
from taillens_diagnosis.simulator.profiles import profile_of
from taillens_diagnosis.simulator.replay import replay
from taillens_diagnosis.simulator.workload import Workload
from taillens_diagnosis.table.dataset import Dataset
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.replay_case import ReplayCase, usual_of
from taillens_diagnosis.whatif.rerun import Latencies, observed
from taillens_diagnosis.whatif.scenario import Scenario

_DRAWS = 12  # of the synthetic requests; the one that replays most like the scrapes is kept
_RANKED_DRAWS = 4  # of them, in which some requests have a lower priority: metrics do not show priorities
_LOW_PRIORITY = 0.3  # of the requests
# The relative uncertainty with histograms of both the latencies and the lengths, of one kind, and of neither.
_SPREADS = (0.17, 0.3, 0.55)


@dataclass(frozen=True)
class ScrapedBaseline(Baseline):
    histograms: Mapping[str, Histogram] = field(default_factory=dict)
    others: tuple[tuple[ReplayCase, ...], ...] = ()  # the cases of other fits that are nearly as good

    @cached_property
    def observed(self) -> Latencies:
        """The replay's, each moved into the bucket that the histogram has for its rank."""
        replayed = observed(self.requests)
        moved = {kind: _moved(getattr(replayed, kind), each) for kind, each in self.histograms.items()}
        return replayed._replace(**moved)

    @cached_property
    def alternatives(self) -> list[Baseline]:
        return [replace(self, cases=each) for each in (self.cases, *self.others)]

    def under(self, changes: Changes) -> Scenario:
        if "kv_cache_tokens" in changes and self.hits_may_not_move:
            raise InputError("Metrics do not show what another KV cache would do to its hits; record spans.")
        factors = np.concatenate([case.engine.slowdown.factor for case in self.cases])
        shown = {"stalls": np.isinf(factors), "slow_steps": np.isfinite(factors) & (factors > 1)}
        for name, where in shown.items():
            if changes == {name: False} and not where.any():
                missed = name.replace("_", " ")
                raise InputError(f"The metrics show no {missed} to remove, but can miss some; record spans.")
        return super().under(changes)

    def traffic(self, metric: Metric) -> Traffic:
        """With that latency as `observed` has it."""
        seen, requests = self.observed, self.requests
        decode = np.nan_to_num(seen.tpot) * (requests.output - 1)
        e2e = seen.ttft + decode if metric is Metric.TPOT else seen.e2e
        names = np.concatenate([[case.replica] * case.requests.timed.sum() for case in self.cases])
        arrival_ns = requests.clock.origin_ns + (requests.arrival * MS).astype(np.int64)
        return traffic_of(names, arrival_ns, requests, seen.ttft, np.maximum(e2e, seen.ttft))


def scraped_baseline(
    scrapes: Scrapes, dataset: Dataset, options: AnalysisOptions, sample: Traffic | None = None
) -> ScrapedBaseline:
    """`sample` is a fair one of the spans. Raises `NoDataError` where there is no model to trust."""
    if options.window.where or options.length_class or (options.slo and options.slo.class_limits_ms):
        raise no_model("Metrics cannot tell requests apart by a class, an attribute or a length")
    peers = worst_peers(scrapes)
    part, conditions = worst_part(scrapes, peers), {**dataset.conditions, **options.settings}
    found = {
        str(kind): part.latencies(kind) or (histogram_of(sample.metric_ms(kind) / 1000) if sample else None)
        for kind in Metric
    }
    histograms = {kind: each for kind, each in found.items() if each}
    draws = [[workload_of(part, load, sample, seed) for load in part.loads] for seed in range(_DRAWS)]
    stated = _kv_size(part.loads[0], dataset) | stated_settings(conditions, 1)
    if stated.get("static"):
        raise no_model("Metrics do not show static batches")
    problem = Problem(part, scrapes.faults, histograms, draws)
    best, *others = search(problem, profile_of(conditions.get("engine")).usual, stated)
    if histograms and np.isfinite(best.settings.max_num_seqs):
        draws += [list(map(_with_priorities, each)) for each in draws[-_RANKED_DRAWS:]]
    noise = problem.noise(best)
    draw = min(draws, key=lambda each: np.abs(problem.errors(best, each) / noise).sum())
    best = problem.fit(best.settings, draw)
    if miss := worst_miss(problem, best, draw):
        raise no_model(f"The replay does not reproduce this run ({miss})")

    def cases(fit: Fit) -> tuple[ReplayCase, ...]:
        # The search keeps the default budget unless a smaller one fits clearly better.
        default = fit.settings.max_num_batched_tokens >= BUDGETS[0]
        assumed = frozenset({"static", "max_num_batched_tokens"} if default else ())
        engines = (replace(each, stated=frozenset(stated), assumed=assumed) for each in problem.engines(fit))
        return tuple(_case(part, *each, options) for each in zip(part.loads, draw, engines, strict=True))

    guessed = not all(lengths_of(part, sample))
    return ScrapedBaseline(
        cases(best),
        len(peers.loads),
        round(scrapes.total(lambda load: load.arrived)),
        conditions.get("engine"),
        tuple(load.history.replica for load in peers.loads),
        synthetic=_basis(part, bool(histograms), guessed),
        spread=_SPREADS[guessed + (not histograms)],
        unobserved=tuple(f"{kind}_ms" for kind in Metric if kind not in histograms),
        histograms=histograms,
        others=tuple(map(cases, others)),
    )


def _basis(part: Scrapes, checked: bool, guessed: bool) -> str:
    text = "The replayed requests are synthetic, made from the metrics. "
    if bounds := p99s_text(part):
        text += f"Today's latencies are estimates within a histogram's bucket (P99: {bounds})."
    elif checked:
        text += "Today's latencies are estimates from the sample of spans."
    else:
        text += "No histogram shows today's latencies or checks the replay's, so trust only large gains."
    return f"{text} The spread of the lengths is assumed, since no histogram shows it." if guessed else text


def _kv_size(load: Load, dataset: Dataset) -> dict[str, object]:
    """Its series may lack the engine's labels, so only the target says whose it is."""
    rows = dataset.samples([Signal.KV_CAPACITY]).group_by(["replica", "series"]).aggregate([("value", "max")])
    sizes = {each["replica"] or target_of(each["series"]): each["value_max"] for each in rows.to_pylist()}
    own = [size for name, size in sizes.items() if f"{load.history.replica}/".startswith(f"{name}/")]
    return {"kv_cache_tokens": max(own or sizes.values())} if sizes else {}


def _with_priorities(work: Workload) -> Workload:
    low = np.random.default_rng(0).random(len(work)) < _LOW_PRIORITY
    return work.with_columns(priority=low.astype(np.int64))


def _case(part: Scrapes, load: Load, work: Workload, engine: Engine, options: AnalysisOptions) -> ReplayCase:
    times, way_in = replay(work, engine), engine.costs.frontend_overhead
    arrival, name = work.entry - way_in, load.history.replica
    arrival_ns = (part.period.start_ns or 0) + np.round(arrival * MS).astype(np.int64)
    rows = traffic_of(
        np.full(len(work), name), arrival_ns, work, times.first - arrival, times.finish - arrival
    )
    placed = place(rows, Queues())
    assert placed is not None
    requests, work = placed.in_ms(), work.take(placed.row)
    long = work.computed > (options.long_prompt_tokens or long_above(work.computed))
    long |= work.output > (options.long_output_tokens or long_above(work.output))
    requests = replace(
        requests,
        entry=requests.arrival + way_in,
        decode_steps=work.decode_steps,
        stated_priority=work.priority,
        timed=work.entry >= 0,
        long=long,
    )
    slowdown = engine.slowdown._replace(since=engine.slowdown.since - arrival[placed.row[0]])
    none = np.zeros(1, dtype=np.int64)
    usual = usual_of(requests, engine.settings, 0.0)
    engine, pinned = replace(engine, slowdown=slowdown), np.zeros_like(long)
    return ReplayCase(name, requests, pinned, engine, usual, none[:0], load.history.model, none)


def _moved(values: Floats, histogram: Histogram) -> Floats:
    """Moves each value into the bucket that its rank has. Within a bucket they keep their order and shape."""
    order = np.argsort(values)[: len(known(values))]
    edges_ms, below = inner_edges(histogram)
    ranked, shares = values[order], (np.arange(len(order)) + 0.5) / len(order)
    if len(below):
        ranked = ranked * np.interp(shares, below, edges_ms / np.maximum(np.quantile(ranked, below), 1e-9))
    bucket = np.searchsorted(np.cumsum(histogram.counts[0]), shares * histogram.counts.sum())
    moved = values.copy()
    moved[order] = np.sort(
        np.clip(ranked, 1000 * histogram.lower_edges[bucket], 1000 * histogram.edges[bucket])
    )
    return moved
