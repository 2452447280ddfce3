"""What a load tester states of one level, where it saved no row for each request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from taillens_data.errors import listed


class Tool(StrEnum):
    BENCH_SERVE = "vLLM or SGLang"
    AIPERF = "AIPerf"
    GUIDELLM = "GuideLLM"
    INFERENCE_PERF = "inference-perf"
    LLMPERF = "LLMPerf"


_HOW_TO_SAVE_REQUESTS: Mapping[str, str] = {
    Tool.BENCH_SERVE: "run it with `--save-result --save-detailed` (vLLM) or `--output-details` (SGLang)",
    Tool.AIPERF: "give the profile_export.jsonl that AIPerf writes beside it",
    Tool.GUIDELLM: "give GuideLLM's benchmarks.json, from a run that does not sample its requests",
    Tool.INFERENCE_PERF: "run inference-perf with `report.request_lifecycle.per_request: true`",
    Tool.LLMPERF: "give the *_individual_responses.json that LLMPerf writes beside it",
}
_LEVELS_SHOWN = 6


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

    @property
    def load(self) -> str:
        """The load in words, or "" if the tester states none."""
        users = f"{self.concurrency} user{'s' if self.concurrency > 1 else ''}" if self.concurrency else ""
        rate = f"{self.request_rate:.4g}/s" if self.request_rate else ""
        return " at ".join(filter(None, [users, rate]))

    def __str__(self) -> str:
        counts = {"completed": self.completed, "failed": self.failed or None}
        said = [f"{amount:,} {what}" for what, amount in counts.items() if amount is not None]
        said += [f"{self.requests_per_s:,.2f} requests/s"] if self.requests_per_s else []
        for metric, figures in self.latencies_ms.items():
            statistic = next((each for each in ("p99", "mean", "p50") if each in figures), min(figures))
            said.append(f"{statistic.replace('p', 'P')} {metric.upper()} {figures[statistic]:,.1f} ms")
        return ": ".join(filter(None, [self.stage or self.load, ", ".join(said)]))


def what_they_show(summaries: Sequence[LoadSummary]) -> str | None:
    if not summaries:
        return None
    shown = listed([f"[{each}]" for each in summaries], _LEVELS_SHOWN, "; ")
    how = "; or ".join(dict.fromkeys(_HOW_TO_SAVE_REQUESTS[each.tool] for each in summaries))
    return (
        f"The load tester saved only a summary of {shown}. "
        f"`taillens capacity` and `taillens compare` can use that. A cause needs each request's times: {how}."
    )
