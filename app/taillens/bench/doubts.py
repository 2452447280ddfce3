"""Where a run was not the one that was planned. These are printed, and saved for whoever reads the run."""

from collections.abc import Iterator
from statistics import median

from taillens.bench.discovery import Server
from taillens.bench.driver import Run
from taillens_collectors.formats.bench import Line
from taillens_data.tables import Outcome

_LATE_MS = 20  # about one decode step
_LATE_SHARE = 0.01  # enough late requests to reach a P99
_LENGTH_SHARE = 0.05  # a length within this share of the plan counts as kept
_LENGTH_TOKENS = 3  # as does one within this many tokens, since a word can be several
_FOR_PHASES = {
    "vllm": "Start it with --enable-per-request-metrics",
    "sglang": "Start it with --enable-metrics, and give an address that has /generate",
}


def doubts(run: Run, server: Server) -> Iterator[str]:
    if run.interrupted:
        yield (
            f"The run was stopped after {len(run.lines):,} requests. "
            "Those in flight count as cancelled, so the slowest may be missing from the latencies."
        )
    late = [line.late_ms for line in run.lines if line.late_ms > _LATE_MS]
    if len(late) > _LATE_SHARE * len(run.lines):
        yield (
            f"The client fell behind: {len(late):,} of {len(run.lines):,} requests left over {_LATE_MS} ms "
            f"late, the worst by {max(late):,.0f} ms, and it may have timed tokens as late. "
            "Lower the load, or give it a core of its own."
        )
    if run.missed_scrapes:
        yield f"The server missed {run.missed_scrapes:,} of {run.missed_scrapes + run.scrapes:,} scrapes."
    if completed := [line for line in run.lines if line.outcome is Outcome.COMPLETED]:
        yield from _lengths(completed, server)
        if all(line.ttft_ms is None for line in completed):
            yield "The server did not stream its answers, so only E2E is known."
        elif all(line.reported.prefill_ms is None for line in completed):
            advice = _FOR_PHASES.get(server.engine or "", "Add its spans")
            yield f"The server's replies have no phases, so few causes can be told. {advice}."


def _lengths(lines: list[Line], server: Server) -> Iterator[str]:
    if not any(line.reported.prompt_tokens for line in lines):
        yield "The server counted no tokens, so prompt lengths are as planned, and a chunk counts as a token."
        return
    prompts = [(line.reported.prompt_tokens, line.planned_prompt_tokens) for line in lines]
    if text := _differences("prompts", prompts):
        added = server.filler.added_tokens
        too_short = any(planned <= added for _, planned in prompts)
        yield text + f" It adds {added:,} tokens to each, so none can be shorter." * too_short
    answers = [(line.reported.output_tokens, line.planned_output_tokens) for line in lines]
    if text := _differences("answers", answers):
        yield f"{text} It may not honour ignore_eos, or its context may be too small."


def _differences(what: str, pairs: list[tuple[int | None, int]]) -> str | None:
    differing = [
        (counted, planned)
        for counted, planned in pairs
        if counted is not None and abs(counted - planned) > max(_LENGTH_SHARE * planned, _LENGTH_TOKENS)
    ]
    if not differing:
        return None
    counted, planned = (median(each) for each in zip(*differing, strict=True))
    return (
        f"By the server's count, {len(differing):,} of {len(pairs):,} {what} were not as long as planned: "
        f"a median of {counted:,.0f} tokens instead of {planned:,.0f}."
    )
