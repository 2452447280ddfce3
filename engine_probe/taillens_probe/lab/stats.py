"""A run's latencies and throughput, as its clients saw them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import quantiles

from taillens_probe.lab.driver import Answer


@dataclass(frozen=True)
class RouteStats:
    completed: int
    ttft_ms: list[float]
    e2e_ms: list[float]
    gaps_ms: list[float]


def stats_by_route(answers: Sequence[Answer]) -> dict[str, RouteStats]:
    routes = dict.fromkeys(answer.planned.route for answer in answers if answer.end_ns)
    return {route: _stats([a for a in answers if a.planned.route == route]) for route in routes}


def output_tokens_per_s(answers: Sequence[Answer]) -> float:
    """From the first arrival to the last finish."""
    ends = [answer.end_ns for answer in answers if answer.end_ns]
    return sum(answer.output_tokens for answer in answers) / (max(ends) - answers[0].arrival_ns) * 1e9


def percentile(values: list[float], level: int) -> float:
    return quantiles(values, n=100, method="inclusive")[level - 1] if len(values) > 1 else values[0]


def _stats(answers: Sequence[Answer]) -> RouteStats:
    done = [(answer, answer.end_ns) for answer in answers if answer.end_ns]
    return RouteStats(
        completed=len(done),
        ttft_ms=[(answer.token_ns[0] - answer.arrival_ns) / 1e6 for answer, _ in done if answer.token_ns],
        e2e_ms=[(end_ns - answer.arrival_ns) / 1e6 for answer, end_ns in done],
        gaps_ms=[
            (later - earlier) / 1e6 for answer, _ in done for earlier, later in pairwise(answer.token_ns)
        ],
    )
