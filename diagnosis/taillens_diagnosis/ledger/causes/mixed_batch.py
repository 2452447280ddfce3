"""Time that went to much longer requests: their prefill and its backlog, or a static batch's padding."""

from dataclasses import replace

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.thresholds import FEW
from taillens_diagnosis.core.words import round_down
from taillens_diagnosis.ledger.causes.overload import OTHER_SPLIT, other_splits
from taillens_diagnosis.ledger.explanation import Advice, Changes, Deployment, Explanation, TailFacts
from taillens_diagnosis.ledger.remainder import Remainder
from taillens_diagnosis.measure.lengths import long_above
from taillens_diagnosis.simulator.engine import NO_SLOWDOWN

_SMALLEST_CHUNK = 16  # tokens: one block of the KV cache
_CHUNK_DIVISORS = (4, 16)  # of today's largest chunk


def _long_prompt_above(run: Deployment) -> int | None:
    requests = run.requests
    above = requests.prompt > long_above(requests.computed) + np.median(requests.cached)
    if not above.any():
        above = requests.long & (requests.prompt > requests.prompt[~requests.long].max(initial=0))
    if not above.any() or above.all():
        return None
    between = np.sqrt(requests.prompt[above].min() * requests.prompt[~above].max())
    return max(round_down(between), int(requests.prompt[~above].max()))


def _isolate(run: Deployment) -> list[Changes]:
    return [{"isolate_prompts_over": over}] if (over := _long_prompt_above(run)) else []


def bucket_by_length(run: Deployment) -> list[Changes]:
    over = _long_prompt_above(run)
    return [{"bucket_edges": (over,)}] if over and not run.engine.queues.bucket_edges else []


def queue_by_length(run: Deployment) -> list[Changes]:
    over = _long_prompt_above(run)
    return [{"queue_prompts_over": over}] if over and not run.engine.queues.separate else []


def _smaller_chunks(run: Deployment) -> list[Changes]:
    largest = min(run.engine.settings.max_num_batched_tokens, run.requests.prompt.max())
    sizes = [
        2 ** round(np.log2(largest / part)) for part in _CHUNK_DIVISORS if largest >= _SMALLEST_CHUNK * part
    ]
    changes: list[Changes] = [{"max_num_batched_tokens": size} for size in sizes]
    if sizes and run.profile.flag("long_prefill_token_threshold"):
        changes.append({"long_prefill_token_threshold": max(sizes[0] // 2, _SMALLEST_CHUNK)})
    return changes


class MixedBatch(Explanation):
    cause, name, order = Cause.MIXED_BATCH, "others' long requests", 60
    remedies = (
        Advice(
            "Send long prompts to a replica of their own.",
            "A routing rule, and one more replica.",
            propose=_isolate,
            buys_gpus=True,
            static=False,
        ),
        Advice(
            "Disaggregate: let some of the replicas only prefill, and the others only decode.",
            "A KV connector and a fast link. First tokens wait for the transfer, and for fewer replicas.",
            propose=lambda run: [] if run.prefill_replicas else other_splits(run),
            needs_values=True,
            only_if="modelled",
            static=False,
        ),
        OTHER_SPLIT,
        Advice(
            "Batch only requests of similar length together.",
            "Batches fill more slowly.",
            "bucket_edges",
            bucket_by_length,
            static=True,
        ),
        Advice(
            "Prefill in smaller chunks.",
            "Long prompts, and the requests queued behind them, get their first token later.",
            "max_num_batched_tokens",
            _smaller_chunks,
            static=False,
        ),
        Advice(
            "Let long prompts wait for the other requests, with a lower priority.",
            "Clients must send a priority. Long prompts wait longer, and one that runs still slows the rest.",
            "separate_queues",
            queue_by_length,
        ),
        Advice(
            "Switch to continuous batching.",
            "It needs an engine that supports it.",
            "policy",
            lambda _: [{"policy": "continuous"}],
            static=True,
        ),
    )

    def detect(self) -> bool:
        replays, self._unheld = self.replays, None
        if len(replays.peers.held.start):
            self._unheld = replays.with_fault_removed(replace(replays.current, slowdown=NO_SLOWDOWN))
        self._without = replays.without_long_requests() if replays.long.any() else None
        return self._unheld is not None or self._without is not None

    def claim(self, time: Remainder) -> Floats:
        if self._unheld is not None:
            stood_still = self.replays.peers.held.covered(time.since, time.until)
            saved = time.saved_by(self._unheld)
            time.to_peers = time.take(np.maximum(stood_still, saved * (saved > time.noise)))
        if self._without is None:
            return time.to_peers
        exposure, saved = self.replays.exposure, time.saved_by(self._without)
        met = exposure.exposed[time.rows] | (exposure.downstream[time.rows] & (saved > time.noise))
        return time.to_peers + time.take(saved * met)

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        """Described by the shortest of those that caused most of the tail's delay."""
        where = " in static batches" * (tail.worst.settings.get("policy") in ("static", "bucketed"))
        by_prompt, tokens, delay = tail.culprits
        if tail.worst.steps_with:
            return f"to long prompts on {tail.worst.steps_with[0]}, a rank that theirs steps together with"
        if not len(delay):
            return f"to other requests' long prompts{where}"
        prompts = delay[by_prompt].sum() >= delay.sum() / 2
        kind = by_prompt == prompts
        least = np.quantile(tokens[kind], FEW, weights=delay[kind], method="inverted_cdf")
        noun = "prompts" if prompts else "answers"
        return f"to other requests' {noun} of {round_down(least):,}+ tokens{where}"
