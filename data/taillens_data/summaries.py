"""What a load tester states of one level, where it saved no row for each request."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class LoadSummary:
    """Measured at the client, and in our definitions, whatever the tool calls them. Unknown is None."""

    tool: str
    stage: str | None = None  # names its level, in a test of several
    model: str | None = None
    concurrency: int | None = None  # the tester's limit, not the mean in flight
    request_rate: float | None = None  # the finite rate that it was told to send
    completed: int | None = None
    failed: int | None = None
    duration_s: float | None = None
    requests_per_s: float | None = None
    output_tokens_per_s: float | None = None
    mean_prompt_tokens: float | None = None
    mean_output_tokens: float | None = None
    # Only those that it states, as in {"ttft": {"mean": 80.0, "p50": 62.5, "p99.9": 410.0}}.
    # The metrics are ttft, tpot, itl and e2e.
    latencies_ms: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
