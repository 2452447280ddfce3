"""One request in words and figures."""

from collections.abc import Mapping
from typing import Any

from taillens.render import phrases
from taillens.render.table import Cell, Table, rounded
from taillens.render.tiles import Tile
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.drilldown.one_request import RequestDetail
from taillens_diagnosis.ledger.causes import FAULTS, NAMES, OWN_WORK

_WORTH_NAMING = 0.1
_TOOK = {
    Metric.E2E: "took {}",
    Metric.TTFT: "waited {} for its first token",
    Metric.TPOT: "took {} per token",
}


def request_sentence(detail: RequestDetail, metric: Metric) -> str:
    facts = detail.facts
    if metric not in detail.causes_ms:
        after = "" if facts["e2e_ns"] is None else f" after {duration(facts['e2e_ns'] / 1e6)}"
        return f"This request ended as {facts['outcome']}{after}, so it has no ledger."
    causes, total = detail.causes_ms[metric], detail.metrics_ms[metric]
    took = f"This request {_TOOK[metric].format(duration(total))}"
    worst = max((*FAULTS, Cause.BATCHING, Cause.UNEXPLAINED), key=causes.__getitem__)
    if causes[worst] <= _WORTH_NAMING * total:
        why = f", of which {duration(sum(causes[each] for each in OWN_WORK))} was its own work."
    elif worst is Cause.UNEXPLAINED:
        why = f", of which the evidence does not explain {duration(causes[worst])}."
    else:
        is_backlog = worst is Cause.MIXED_BATCH and detail.backlog_age_ms is not None
        name = f"the backlog left by {NAMES[worst]}" if is_backlog else NAMES[worst]
        why = f". Main cause: {name}, {duration(causes[worst])}."
    if detail.victims:
        why += f" It delayed {count(detail.victims, 'other')} by {duration(detail.caused_ms)} in all."
    return took + why


def backlog_sentence(detail: RequestDetail) -> str | None:
    if detail.backlog_age_ms is None:
        return None
    lost = duration(detail.delayed_by["delay_ms"].sum())
    return (
        f"It met no long request: the last one let go of the engine {duration(detail.backlog_age_ms)} before "
        f"it arrived. The engine had not been idle since, so {lost} is put down to the backlog that it left."
    )


def cache_sentence(detail: RequestDetail) -> str | None:
    if (use := detail.cache_use) is None:
        return None
    prompt, about = int(detail.facts["prompt_tokens"]), "about " if use.inferred else ""
    text = f"The engine computed {about}{use.computed_tokens:,} of its {prompt:,} prompt tokens"
    text += ", and found the rest in the cache" if use.computed_tokens < prompt else ""
    text += " (inferred from its prefill time)." if use.inferred else "."
    missed = f" About {use.recomputed_tokens:,} were recomputed: the cache usually holds them (inferred)."
    return text + missed if use.recomputed_tokens else text


def phase_gap(detail: RequestDetail) -> str:
    """A heading that names the phase that accounts for the time beyond the expected."""
    beyond = {phase: ms - detail.alone_ms.get(phase, 0) for phase, ms in detail.phases_ms.items()}
    phase = max(beyond, key=beyond.__getitem__, default="")
    if not detail.alone_ms or beyond.get(phase, 0) <= _WORTH_NAMING * sum(detail.phases_ms.values()):
        return "Where its time went"
    return f"{phrases.phase_name(phase).capitalize()} took {duration(beyond[phase])} more than it would alone"


def request_tiles(detail: RequestDetail) -> list[Tile]:
    facts, tiles = detail.facts, []
    for metric in phrases.LATENCIES:
        name, meaning = phrases.METRICS[f"{metric}_ms"]
        ms = detail.metrics_ms.get(metric)
        meaning += f" Measured at the {facts['boundary']}, and ranked among its replica's requests around it."
        rank = () if ms is None else (f"slower than {phrases.share(detail.slower_than[metric])}",)
        tiles.append(Tile(name, "unknown" if ms is None else f"{phrases.milliseconds(ms)} ms", rank, meaning))
    cached = () if facts["cached_tokens"] is None else (f"{facts['cached_tokens']:,} cached",)
    reason = (f"stopped by {facts['finish_reason'][:40]}",) if facts["finish_reason"] else ()
    evicted = () if facts["preemptions"] is None else (count(facts["preemptions"], "preemption"),)
    return [
        *tiles,
        Tile("Prompt tokens", _number(facts["prompt_tokens"]), cached, "Cached tokens are included."),
        Tile("Output tokens", _number(facts["output_tokens"]), reason, "With the reason for stopping."),
        Tile("Outcome", facts["outcome"], evicted, "Only completed requests count in the latencies."),
    ]


def ledger_table(detail: RequestDetail) -> Table:
    by_metric = detail.causes_ms.values()
    causes = dict.fromkeys(cause for parts in by_metric for cause in parts)
    rows: list[list[Cell]] = [[NAMES[c], *(rounded(parts.get(c)) for parts in by_metric)] for c in causes]
    return Table("Ledger", ["Cause", *(f"{metric.upper()}, ms" for metric in detail.causes_ms)], rows)


def facts_table(facts: Mapping[str, Any]) -> Table:
    recorded = [
        (key, value) for key, value in facts.items() if key != "attributes" and value not in (None, [])
    ]
    pairs = [*(facts["attributes"] or ()), *recorded]
    return Table("Recorded values", ["Name", "Value"], [(key, str(value)) for key, value in pairs])


def _number(tokens: int | None) -> str:
    return "unknown" if tokens is None else f"{tokens:,}"
