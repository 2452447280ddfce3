"""Where a change leaves what the trace can tell. Each warning also widens the intervals."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.thresholds import MATERIAL, MIN_FOR_P99
from taillens_diagnosis.core.words import count
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.perturbations import Perturbation
from taillens_diagnosis.whatif.rerun import Latencies
from taillens_diagnosis.whatif.scenario import Scenario
from taillens_diagnosis.whatif.shift_resampling import slow_intervals
from taillens_diagnosis.whatif.stats import P99, Runs

_MAX_SENSITIVITY = 5  # per cent of the P99 for one per cent of step time
_MAX_EXTRAPOLATION = 1.6  # times the sizes in the trace, beyond which the costs are a guess
_CUTS = ("max_output_tokens", "max_prompt_tokens", "prompt_scale")


class Caveat(NamedTuple):
    text: str
    spread: float = 0.0  # relative uncertainty that it adds


def caveats(
    baseline: Baseline,
    changes: Changes,
    after: Scenario,
    runs: Runs,
    perturbations: list[Perturbation],
    errors: dict[str, float],
) -> Iterator[Caveat]:
    if baseline.synthetic:
        yield Caveat(baseline.synthetic, baseline.spread)
    yield from _coverage(baseline)
    if changes and baseline.engine_name in ("taillens", "llamacpp"):
        yield Caveat("For this engine, predictions were tested only on a CPU, and are rough.", 0.35)
    poor = {key: error for key, error in errors.items() if abs(error) > MATERIAL and key != "worst_gap_ms"}
    if poor:
        listed = ", ".join(f"{key.removesuffix('_ms').upper()} {error:+.0%}" for key, error in poor.items())
        spread = min(max(map(abs, poor.values())) / 4, 0.25)
        yield Caveat(
            f"With nothing changed, the replay misses the real P99 ({listed}). Trust only large gains.",
            spread,
        )
    yield from _saturation(runs, perturbations)
    yield from _extrapolation(baseline, after, runs)
    if intervals := slow_intervals(after):
        yield Caveat(
            f"The engine slowed down {intervals:,} times. In a rerun that would strike other requests, "
            "which the likely ranges allow for."
        )
    if after.cases[0].engine.settings.static != baseline.engine.settings.static:
        yield Caveat("Another kind of batching is assumed to cost the same for each step and token.", 0.15)
    if "prefix_hit_rate" in changes and "shared_prefix_tokens" not in baseline.engine.stated:
        yield Caveat("Nothing records today's cache hits, so they are inferred. Scrape /metrics.", 0.1)
    yield from _routing(baseline, changes)
    yield from _pools(baseline, changes, after)
    if changes.keys() & _CUTS:
        yield Caveat("Cutting prompts or answers can change their quality, which taillens does not measure.")
    if "isolate_prompts_over" in changes and after.stay.all():
        yield Caveat(f"No prompt is longer than {changes['isolate_prompts_over']:,} tokens, so none moves.")
    if changes.get("separate_queues") and not after.requests.offline.any():
        yield Caveat("No request has the class offline. To sort by length, set queue_prompts_over.")


def _routing(baseline: Baseline, changes: Changes) -> Iterator[Caveat]:
    if not changes.keys() & {"routing", "drain", "replicas"}:
        return
    if "routing" in changes and changes.get("replicas", baseline.replicas) == 1:
        yield Caveat("There is only one replica, so routing changes nothing. Set replicas too.")
        return
    if len(baseline.cases) < baseline.replicas:
        yield Caveat(f"Requests move only among the {count(len(baseline.cases), 'replica')} replayed.", 0.15)
    if not baseline.ran_together:
        text = "Replicas came and went, and are replayed as if all were up throughout. Narrow the window."
        yield Caveat(text, 0.5)
    if baseline.hits_may_not_move:
        text = "Cache hits are assumed to follow a request to another replica. Send session.id to know."
        yield Caveat(text, 0.2)
    yield Caveat("A real router will put other requests together. The likely ranges allow for that.", 0.05)


def _pools(baseline: Baseline, changes: Changes, after: Scenario) -> Iterator[Caveat]:
    if bool(after.pool) != bool(baseline.prefill_replicas):
        yield Caveat("Prefill and decode are assumed to cost the same, together or apart.", 0.05)
    if after.pool and not baseline.prefill_replicas and "kv_transfer_us_per_token" not in changes:
        link = f"{after.pool.us_per_token:g} µs a token"
        yield Caveat(
            f"A transfer is assumed to take {link}. Set kv_transfer_us_per_token for your link.", 0.1
        )
    if after.pool and any(np.isfinite(case.requests.clients).any() for case in baseline.cases):
        yield Caveat("On pools a closed loop is replayed with its arrivals as they were.", 0.25)


def _coverage(baseline: Baseline) -> Iterator[Caveat]:
    replayed = len(baseline.requests)
    if not baseline.is_whole:
        yield Caveat(
            f"The figures are of {replayed:,} of the {baseline.selected:,} requests: those from the time "
            "and the replicas with the most slow requests."
        )
    if replayed < 2 * MIN_FOR_P99:
        yield Caveat(f"The P99s rest on the slowest one or two of {count(replayed, 'request')}.", 0.1)


def keeps_growing(runs: Runs) -> bool:
    """Whether ever more requests are in flight, as they do when the engine cannot keep up."""
    run = runs.latencies[len(runs.latencies) // 2]
    if len(run.arrival) < 25 or np.isfinite(runs.requests.clients).any():
        return False
    in_flight = concurrency_at(run.arrival, run.arrival + run.e2e, np.sort(run.arrival))
    early, middle, late = (np.median(part) for part in np.array_split(in_flight, 5)[::2])
    return bool(middle > 1.5 * early + 2 and late > 1.25 * middle + 2)


def _saturation(runs: Runs, perturbations: list[Perturbation]) -> Iterator[Caveat]:
    if keeps_growing(runs):
        yield Caveat("The engine would not keep up: the queue grows for as long as the traffic lasts.", 0.2)
        return
    speeds = np.log([each.slower for each in perturbations])
    slope = max(np.polyfit(speeds, np.log(runs.stats(key)[:, P99]), 1)[0] for key in ("ttft_ms", "e2e_ms"))
    if slope > _MAX_SENSITIVITY:
        text = f"This is close to saturation: steps that are 1% slower raise a P99 by {slope:.0f}%."
        yield Caveat(f"{text} Trust only the likely ranges.", 0.015 * slope)


def _extrapolation(baseline: Baseline, after: Scenario, runs: Runs) -> Iterator[Caveat]:
    seen = baseline.as_is
    most = _largest_batch(after, runs.latencies[len(runs.latencies) // 2])
    had = _largest_batch(seen, baseline.observed)
    if most > _MAX_EXTRAPOLATION * had + 2:
        yield Caveat(
            f"Up to {most:,.0f} requests would decode together, but the trace shows only {had:,.0f}.",
            0.1 * np.log2(most / max(had, 1)),
        )
    longest, shown = (each.requests.computed.max() for each in (after, seen))
    if longest > _MAX_EXTRAPOLATION * shown:
        yield Caveat(
            f"Prompts of {longest:,.0f} tokens would be computed, and the trace shows only {shown:,.0f}.",
            0.05,
        )
    usual, shortest = np.quantile(after.requests.computed, 0.5), np.quantile(seen.requests.computed, 0.02)
    if usual * _MAX_EXTRAPOLATION < shortest:
        yield Caveat(
            f"Most prefills would be of {usual:,.0f} tokens; the trace has few under {shortest:,.0f}.",
            min(0.15 * np.log2(shortest / usual), 0.5),
        )
    budget, had = (each.cases[0].engine.settings.max_num_batched_tokens for each in (after, seen))
    if min(budget, longest) > _MAX_EXTRAPOLATION * had:
        yield Caveat(f"Steps would be larger than the {had:,.0f} tokens that the trace shows.", 0.1)


def prefill_spread(baseline: Baseline, after: Scenario) -> float:
    """Short prefills wait for their launch, so they say little of what a token costs in a long one."""
    longest, shown = (each.requests.computed.max() for each in (after, baseline.as_is))
    return 0.25 * float(np.log2(max(longest / shown, 1)))


def _largest_batch(scenario: Scenario, run: Latencies) -> float:
    first, end = run.arrival + run.ttft, run.arrival + run.e2e
    replicas = np.split(
        np.arange(len(first)), np.cumsum([each.requests.timed.sum() for each in scenario.cases])
    )
    return max(float(concurrency_at(first[own], end[own], first[own]).max(initial=0)) for own in replicas)
