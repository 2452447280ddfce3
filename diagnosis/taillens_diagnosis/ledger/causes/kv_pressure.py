"""Time spent waiting for KV blocks, preempted, or recomputing. `fit.limits` finds the limit."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.words import round_down
from taillens_diagnosis.ledger.causes.batching import fewer_sequences
from taillens_diagnosis.ledger.causes.long_input import halve_prompts
from taillens_diagnosis.ledger.causes.overload import OTHER_SPLIT
from taillens_diagnosis.ledger.explanation import (
    CHANGES_ANSWERS,
    Advice,
    Changes,
    Deployment,
    Explanation,
    TailFacts,
)
from taillens_diagnosis.ledger.remainder import Remainder

_FIT_ERRORS = 4  # a decode that is late by this many times the fit's error stood still


def _more_memory(run: Deployment) -> list[Changes]:
    capacity = run.engine.settings.kv_cache_tokens
    usable = np.isfinite(capacity) and not run.engine.settings.static
    return [{"kv_cache_tokens": round_down(2 * capacity)}] if usable else []


class KvPressure(Explanation):
    cause, name, order = Cause.KV_PRESSURE, "KV cache full", 70
    remedies = (
        Advice(
            "Double the KV cache: give it more memory, or store it in 8 bits.",
            "8 bits helps only if it has 16 now, and can change the answers.",
            "kv_cache_8_bits",
            _more_memory,
        ),
        Advice(
            "Run fewer requests at once.",
            "Requests wait longer in the queue.",
            "max_num_seqs",
            fewer_sequences,
        ),
        OTHER_SPLIT,
        Advice("Shorten the prompts.", CHANGES_ANSWERS, propose=halve_prompts),
    )

    def detect(self) -> bool:
        waited = self.model.behind_kv.any()
        self._lifted = self.replays.with_limits_lifted("kv_cache_tokens") if waited else None
        return bool(waited or self.model.preemptible.any())

    def claim(self, time: Remainder) -> Floats:
        model, rows = self.model, time.rows
        late = time.residual > time.noise + _FIT_ERRORS * model.error * (time.finish - time.requests.first)
        preempted = (model.preempted[rows] | (model.preemptible[rows] & late)) & time.has_decode
        lost = time.take_residual(time.residual * preempted)
        if self._lifted is None:
            return lost
        return lost + time.take(time.saved_by(self._lifted) * (model.behind_kv | model.preemptible)[rows])

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        return "to a full KV cache"
