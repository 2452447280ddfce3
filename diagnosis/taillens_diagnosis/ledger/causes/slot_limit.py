"""Time behind a cap on running requests or on a step's tokens, where a higher one would have saved it."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.intervals import union
from taillens_diagnosis.core.results import Evidence
from taillens_diagnosis.core.thresholds import NEARLY_ALL
from taillens_diagnosis.core.words import count
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.ledger.explanation import Advice, Changes, Deployment, Explanation, TailFacts
from taillens_diagnosis.ledger.remainder import Remainder
from taillens_diagnosis.simulator.engine import Engine

_RAISE_BY = 4
_SMALL_CHUNK_STEPS = 1.5  # a chunk that computes for fewer base steps leaves the GPU waiting for its weights
_LARGE_BUDGET = 2048  # tokens, from which no budget counts as small
_CAP_OR_MEMORY = (
    "Requests wait behind a limit: either the cap on running requests, or KV memory that is reserved up to "
    "max_tokens. To tell which, state max_num_seqs or kv_cache_tokens for this run."
)
_BINDING = 0.25  # of the prompts must need several steps, for a budget to hold the traffic back


def _more_sequences(run: Deployment) -> list[Changes]:
    cap = run.engine.settings.max_num_seqs
    return [{"max_num_seqs": int(_RAISE_BY * cap)}] if np.isfinite(cap) else []


def _larger_budget(run: Deployment) -> list[Changes]:
    budget = run.engine.settings.max_num_batched_tokens
    larger = (
        {min(_RAISE_BY * budget, _LARGE_BUDGET), _LARGE_BUDGET} if _binds(run.engine, run.requests) else ()
    )
    return [{"max_num_batched_tokens": int(each)} for each in sorted(larger)]


def _binds(engine: Engine, requests: RequestTimeline) -> bool:
    """Whether the token budget is too small to keep the GPU busy, and ordinary prompts reach it."""
    budget, costs = engine.settings.max_num_batched_tokens, engine.costs
    small = budget < _LARGE_BUDGET and budget * costs.prefill_token < _SMALL_CHUNK_STEPS * costs.step
    # To a client, an API server that takes in a burst slowly looks like a small budget.
    shows = (requests.computed > budget) & ~(requests.opening & requests.at_client)
    return bool(small and shows.mean() > _BINDING)


class SlotLimit(Explanation):
    cause, name, order = Cause.SLOT_LIMIT, "concurrency cap", 80
    remedies = (
        Advice(
            "Raise the cap on running requests.",
            "Slower steps, and more KV cache in use.",
            "max_num_seqs",
            _more_sequences,
            needs_values=True,
        ),
        Advice(
            "Let each step compute more tokens (the token budget).",
            "Longer gaps between tokens.",
            "max_num_batched_tokens",
            _larger_budget,
            needs_values=True,
        ),
    )

    def detect(self) -> bool:
        fitted, behind = self.model.fitted, self.model.behind_cap
        limits = ["max_num_seqs"] if behind.any() else []
        if _binds(fitted, fitted.workload):
            limits.append("max_num_batched_tokens")
            behind = behind | (fitted.timeline.admitted - fitted.timeline.queued > fitted.timeline.step)
        if not behind.any():
            return False
        before = self.replays.quickest
        self._lifted = self.replays.with_limits_lifted(*limits)
        self._gain = np.maximum(before - self._lifted.last, 0)
        self._kept = self._net_share(before - self._lifted.last, behind)
        return True

    def claim(self, time: Remainder) -> Floats:
        saved, kept = time.saved_by(self._lifted), self._kept[time.rows]
        # Where a higher cap costs the others next to nothing, the GPU had room, and no wait was overload.
        lost = np.where(kept >= NEARLY_ALL, saved, np.minimum(saved, self._gain[time.rows] * kept))
        # A replay lacks the requests that were given up, which would have filled any free slot.
        lost *= self.model.abandoned.covered(time.requests.arrival, time.requests.first) == 0
        if self.model.ambiguous_limit:
            time.leave_unexplained(lost)
        return time.take(lost * (not self.model.ambiguous_limit))

    @property
    def undecided(self) -> str | None:
        return _CAP_OR_MEMORY if self.model.ambiguous_limit else None

    def _net_share(self, gain: Floats, behind: Mask) -> Floats:
        """For each waiting request, what is left of the gain around it after what others would lose.

        Under overload a higher cap only moves the wait from the queue into everyone's decode.
        """
        timeline = self.model.fitted.timeline
        waits = union(timeline.queued[behind], timeline.admitted[behind])
        request, wait, _ = waits.overlaps(timeline.arrival, timeline.finish)
        net, gross = (
            np.bincount(wait, each[request], len(waits.start)) for each in (gain, np.maximum(gain, 0))
        )
        kept = np.clip(net / np.maximum(gross, 1e-12), 0, 1)
        return np.where(behind, kept[waits.holding(timeline.queued)], 0)

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        cap, budget = map(tail.worst.settings.get, ("max_num_seqs", "max_num_batched_tokens"))
        if cap:
            where = (
                ", in the engine or in a proxy before it"
                if tail.worst.evidence is Evidence.CLIENT_ONLY
                else ""
            )
            return f"behind a cap of {count(int(cap), 'running request')}{where}"
        if not budget:
            return "behind a concurrency cap"
        about = "about " if tail.worst.evidence is Evidence.CLIENT_ONLY else ""
        return f"behind a budget of {about}{int(budget):,} tokens a step"
