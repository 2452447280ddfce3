"""False alarms and time to detect, of `taillens compare` and of the default alert rules.

    python -m benchmarks.false_alarms [compare] [detection] [quiet] [fleet] [--rounds N] [--days N] ...

All traffic is simulated: Poisson chats with log-normal lengths, long prompts and bursts, on a model of
a chunked-prefill engine. The code under test is the product's own. Exits 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.false_verdicts import comparisons
from taillens.alerts.feed import SHORTEST_NS
from taillens.base.alert_settings import Alerts
from taillens_data.tables import Rows
from taillens_data.window import MARGIN_NS, Window
from taillens_diagnosis.alerts.rounds import Round
from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.states import Alert, State
from taillens_diagnosis.core.options import AnalysisOptions
from tests.diagnosis.pipeline import analyze
from tests.diagnosis.simulated import COSTS, START_NS, served, slowdown_of, together
from tests.diagnosis.steady import Mix, nameless, slower, timings, traffic

SETTINGS = Alerts()
STEADY = {
    "30/s, 1% long, a burst in 3 min": Mix(),
    "30/s, 3% long, a burst a minute": Mix(long_share=0.03, long_tokens=(2000, 8000), burst_every_s=60),
    "2/s, 3% long, a burst in 10 min": Mix(rate=2, long_share=0.03, burst_every_s=600),
}
CALM_S, INCIDENT_S = 1800, 600

Columns = dict[str, np.ndarray]


def fired(
    pieces: Iterator[pa.Table], diagnose: Callable[[int], Round] | None = None
) -> Iterator[tuple[float, Alert]]:
    """A week does not fit in memory, so each piece is played with the one before, up to its last minute."""
    rule_engine, since_ns, before = RuleEngine(SETTINGS.resolve(None), START_NS), START_NS, []
    for piece in pieces:
        until_ns = pc.max(piece["arrival_ns"]).as_py() - 60 * 10**9
        period_ns, since_ns = (since_ns, until_ns), until_ns
        requests, before = pa.concat_tables([*before, piece]), [piece]
        for time_ns, changed in rule_engine.play(requests, SETTINGS.interval_s, diagnose, period_ns):
            yield from (((time_ns - START_NS) / 1e9, each) for each in changed if each.state is State.FIRING)


def quiet(days: int, seed: int, mixes: list[int]) -> bool:
    """Each mix runs without a break from an empty store, so the first minutes count too."""
    holds = True
    for name, mix in (list(STEADY.items())[number] for number in mixes):
        hours = (
            nameless(timings(traffic(mix, seed + hour, 3600, hour * 3600), seed=hour)).requests
            for hour in range(days * 24)
        )
        alerts = list(fired(hours))
        weekly = len(alerts) / days * 7
        print(f"alerts, {days} steady days at {name}: {len(alerts)}, or {weekly:.1f} a week (at most 1)")
        for after_s, alert in alerts:
            print(f"  after {after_s / 3600:.2f} h, {alert.rule}: {alert.reading.text}", flush=True)
        holds &= weekly <= 1
    return holds


def healthy_fleet(seconds: float, seed: int) -> pa.Table:
    """Eight replicas, three on slower GPUs. The load swings threefold, and each restarts under a new name."""
    parts = []
    for number in range(8):
        mix = Mix(rate=5, long_share=0.005, burst_every_s=900, burst_requests=(20, 60))
        offered = traffic(mix, seed + number, seconds)
        at = offered.entry / 1000
        kept = (
            np.random.default_rng(seed + number).random(len(at)) < (2 - np.cos(2 * np.pi * at / seconds)) / 3
        )
        restart_s = seconds / 2 + 60 * number
        for life, alive in enumerate([at < restart_s, at > restart_s + 50]):
            if (kept & alive).any():
                costs, name = slower(1.5 if number < 3 else 1), f"vllm/pod-{number}-{life}"
                parts.append(served(offered.take(kept & alive), costs, seed=number, replica=name).requests)
    return pa.concat_tables(parts)


def fleet(hours: float, seed: int) -> bool:
    """All the default rules, with a round a minute for those that read one."""
    requests, arrival = healthy_fleet(hours * 3600, seed), pc.field("arrival_ns")

    def diagnose(now_ns: int) -> Round:
        window = Window(now_ns - SHORTEST_NS, now_ns)
        near = (arrival >= window.since_ns - MARGIN_NS) & (arrival < window.until_ns + MARGIN_NS)
        options = AnalysisOptions(window=window, any_metric=True, predicts=False)
        return Round(now_ns, window.since_ns, analyze(Rows(requests.filter(near)), options))

    alerts = list(fired(iter([requests]), diagnose))
    print(f"alerts, a healthy fleet for {hours:g} h, {len(requests):,} requests: {len(alerts)} (none wanted)")
    for after_s, alert in alerts:
        print(f"  after {after_s / 3600:.2f} h, {alert.rule} {dict(alert.scope)}: {alert.reading.text}")
    return not alerts


def slower_engine(seed: int, onset_s: float, times: float) -> Columns:
    requests = traffic(Mix(), seed, onset_s + INCIDENT_S)
    return timings(requests, COSTS, slowdown_of((onset_s, 10**6, times)), seed)


def more_long_prompts(seed: int, onset_s: float, times: float) -> Columns:
    more = replace(Mix(), long_share=Mix().long_share * (times - 1), burst_every_s=np.inf)
    extra = traffic(more, seed + 10**6, INCIDENT_S, onset_s)
    usual = traffic(Mix(), seed, onset_s + INCIDENT_S)
    return timings(together(usual, extra.take(extra.prompt >= more.long_tokens[0])), seed=seed)


def delayed_few(seed: int, onset_s: float, times: float) -> Columns:
    """Only the tail: 3% of requests wait before their first token, as behind one bad proxy."""
    columns = timings(traffic(Mix(), seed, onset_s + INCIDENT_S), seed=seed)
    hit = columns["arrival_ns"] >= START_NS + onset_s * 1e9
    delay = round((times - 1) * 1e9) * (hit & (np.random.default_rng(seed).random(len(hit)) < 0.03))
    return columns | {name: columns[name] + delay for name in ("ttft_ns", "e2e_ns")}


Incident = Callable[[int, float, float], Columns]
INCIDENTS: dict[str, Incident] = {
    "slower steps": slower_engine,
    "more long prompts": more_long_prompts,
    "3% of requests delayed": delayed_few,
}


def doubling(incident: Incident) -> float:
    """The strength at which the P99 E2E doubles, over eight seeds' pooled requests."""

    def p99(times: float) -> float:
        return float(
            np.percentile(np.concatenate([incident(seed, 0, times)["e2e_ns"] for seed in range(8)]), 99)
        )

    target, low, high = 2 * p99(1), 1.0, 16.0
    for _ in range(9):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if p99(middle) < target else (low, middle)
    return high


def detection(trials: int, seed: int) -> bool:
    """From the incident's start to the pass that fires, with the exporter's five seconds."""
    holds = True
    for name, incident in INCIDENTS.items():
        times, delays = doubling(incident), []
        for trial in range(seed, seed + trials):
            onset_s = CALM_S + np.random.default_rng(trial).uniform(0, 60)
            alerts = fired(iter([nameless(incident(trial, onset_s, times)).requests]))
            delays.append(next((at - onset_s for at, _ in alerts if at > onset_s), np.inf))
        soon, (median, p95) = (
            np.mean(np.array(delays) <= 120),
            np.quantile(delays, [0.5, 0.95], method="higher"),
        )
        print(f"alerts, P99 E2E doubled by {name} (strength {times:.2f}), {trials} trials at 30 requests/s:")
        print(f"  {soon:.1%} within 2 min (at least 95%); median {median:.0f} s, P95 {p95:.0f} s", flush=True)
        holds &= bool(soon >= 0.95)
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="compare, detection, quiet or fleet; by default all")
    parser.add_argument("--rounds", type=int, default=90, help="for compare: each has six unchanged pairs")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--mix", type=int, action="append", choices=range(len(STEADY)), help="for quiet")
    parser.add_argument("--hours", type=float, default=2, help="for fleet")
    parser.add_argument("--seed", type=int, default=10_000)
    asked = parser.parse_args()
    parts = {
        "compare": lambda: comparisons(asked.rounds, asked.seed),
        "detection": lambda: detection(asked.trials, asked.seed),
        "quiet": lambda: quiet(asked.days, asked.seed, asked.mix or list(range(len(STEADY)))),
        "fleet": lambda: fleet(asked.hours, asked.seed),
    }
    if unknown := set(asked.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print("All traffic is simulated.")
    held = [parts[name]() for name in asked.parts or parts]
    sys.exit(0 if all(held) else 1)


if __name__ == "__main__":
    main()
