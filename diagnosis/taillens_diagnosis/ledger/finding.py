"""The ledger's answer in one sentence."""

from dataclasses import dataclass

import numpy as np

from taillens_diagnosis.arrays import Mask, known
from taillens_diagnosis.causes import FAULTS, OWN_WORK, Cause
from taillens_diagnosis.ledger.ledger import Ledger
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.results import Evidence, Finding, Split
from taillens_diagnosis.slo import Metric
from taillens_diagnosis.words import count, duration, round_down

MATERIAL = 0.15  # of the tail's time
_FAULTY = 0.25
_IN_THE_DARK = 0.4
_RECORD_STEPS = "Record steps with the taillens probe, or its vLLM plug-in, and scrape /metrics."
_LOST_TO = {
    Cause.BATCH_WINDOW: "waiting for a batch to fill while the engine idled",
    Cause.OVERLOAD: "to overload: work arrived faster than the GPU can do it",
    Cause.KV_PRESSURE: "to a full KV cache",
    Cause.PREFIX_CACHE_MISS: "to recomputing a prefix that used to be cached",
    Cause.FRONTEND: "in the front end, outside the engine core",
}


@dataclass(frozen=True)
class _Tail:
    ledger: Ledger
    rows: Mask
    split: Split
    replica: ReplicaLedger  # that holds most of it

    def share(self, *causes: Cause) -> float:
        return sum(self.split.causes_ms[cause] for cause in causes) / (self.split.mean_ms or 1)

    def of_their(self, *causes: Cause) -> str:
        unit = {Metric.E2E: "", Metric.TTFT: " to the first token", Metric.TPOT: " per token"}[
            self.split.metric
        ]
        return f"{duration(self.share(*causes) * self.split.mean_ms)} of their {duration(self.split.mean_ms)}{unit}"

    def tokens(self, column: np.ndarray) -> str:
        values = known(column[self.rows])
        return f" (median {np.median(values):,.0f} tokens)" if len(values) else ""


def main_replica(ledger: Ledger, tail: Mask) -> ReplicaLedger:
    return max(ledger.each(), key=lambda each: tail[each[1]].sum())[0]


def finding(ledger: Ledger, rows: Mask, split: Split) -> Finding:
    tail = _Tail(ledger, rows, split, main_replica(ledger, rows))
    replica = tail.replica
    slowest = f"slowest {100 - split.percentile:g}%"
    if (
        len(ledger.replicas) > 1
        and rows[ledger.rows[ledger.replicas.index(replica)]].sum() > 0.8 * rows.sum()
    ):
        slowest += f", on replica {replica.name},"
    fault = max(FAULTS, key=tail.share)
    own = max(OWN_WORK, key=tail.share)
    dark = tail.share(Cause.UNEXPLAINED)
    record_next = replica.unmodelled or (
        _RECORD_STEPS if dark >= MATERIAL and not _recorded(replica) else None
    )

    if tail.share(*FAULTS) >= _FAULTY and tail.share(fault) >= max(MATERIAL, dark / 2):
        text = f"The {slowest} {_who(tail)}lost {tail.of_their(fault)} {_lost_to(tail, fault)}."
        return Finding(text, fault, True, replica.evidence, record_next)
    if dark >= _IN_THE_DARK or (replica.unmodelled and dark >= MATERIAL):
        text = f"The evidence does not say where the {slowest} spent {tail.of_their(Cause.UNEXPLAINED)}."
        return Finding(text, Cause.UNEXPLAINED, False, replica.evidence, record_next)

    verdict = "Nothing is wrong" if replica.account and dark < _FAULTY else "No fault shows"
    if tail.share(Cause.BATCHING) > tail.share(*OWN_WORK):
        text = f"the {slowest} spent {tail.of_their(Cause.BATCHING)} sharing steps, the price of throughput"
        return Finding(f"{verdict}: {text}.", Cause.BATCHING, False, replica.evidence, record_next)
    if split.metric is Metric.TPOT:
        what = "the engine's usual pace"
    elif own is Cause.LONG_OUTPUT:
        what = f"long answers{tail.tokens(ledger.traffic.output_tokens)}"
    else:
        what = f"long prompts{tail.tokens(ledger.traffic.prompt_tokens)}"
    text = (
        f"{verdict}: the tail is {what}, and the {slowest} would need {tail.of_their(*OWN_WORK)} even alone."
    )
    return Finding(text, own, False, replica.evidence, record_next)


def _recorded(replica: ReplicaLedger) -> bool:
    return replica.evidence is Evidence.RECORDED


def _who(tail: _Tail) -> str:
    long = tail.ledger.long_prompt() | tail.ledger.long_output()
    if not long.any():
        return ""
    share = long[tail.rows].mean()
    return "are short requests that " if share <= 0.2 else "are long requests that " if share >= 0.8 else ""


def _lost_to(tail: _Tail, cause: Cause) -> str:
    account = tail.replica.account
    model = account.model if account else None
    if cause is Cause.MIXED_BATCH:
        return f"to other requests' {_culprits(tail)}"
    if cause is Cause.SLOT_LIMIT:
        cap = model.scene.settings.max_num_seqs if model else np.inf
        return (
            f"behind a cap of {count(int(cap), 'running request')}"
            if np.isfinite(cap)
            else "behind a concurrency cap"
        )
    if cause is Cause.STALL:
        lengths = (
            (model.stalls.end - model.stalls.start) * model.scene.trace.clock.unit_ms
            if model
            else np.empty(0)
        )
        how_long = (
            f" ({count(len(lengths), 'stall')}, the longest {duration(lengths.max())})"
            if len(lengths)
            else ""
        )
        return f"while the engine stood still{how_long}"
    if cause is Cause.SLOW_STEPS:
        factors = model.scene.pace.factor if model else np.empty(0)
        factors = factors[np.isfinite(factors) & (factors > 1)]
        return (
            f"to steps that ran {f'{np.median(factors):.1f} times ' if len(factors) else ''}slower than usual"
        )
    return _LOST_TO[cause]


def _culprits(tail: _Tail) -> str:
    """Described by the shortest of those that caused most of the tail's delay."""
    ledger, blame = tail.ledger, tail.ledger.blame()
    mine = tail.rows[blame.victim]
    if not mine.any():
        return "long prompts"
    culprit, delay = blame.culprit[mine], blame.delay[mine]
    by_prompt = ledger.long_prompt()[culprit]
    prompts = delay[by_prompt].sum() >= delay.sum() / 2
    kind = by_prompt == prompts
    tokens = (ledger.traffic.prompt_tokens if prompts else ledger.traffic.output_tokens)[culprit[kind]]
    least = np.quantile(tokens, 0.05, weights=delay[kind], method="inverted_cdf")
    static = " in static batches" if tail.replica.account and tail.replica.account.model.batches else ""
    return f"{'prompts' if prompts else 'answers'} of {round_down(least):,}+ tokens{static}"
