"""Time that a request waited for its KV to come from a prefill replica, or from host memory."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.ledger.causes.long_input import halve_prompts
from taillens_diagnosis.ledger.explanation import (
    CHANGES_ANSWERS,
    COSTS_NOTHING,
    Advice,
    Explanation,
    TailFacts,
)
from taillens_diagnosis.ledger.remainder import Remainder


class KvTransfer(Explanation):
    cause, name, order = Cause.KV_TRANSFER, "KV transfer", 85
    remedies = (
        Advice(
            "Check the link that the KV comes over: its bandwidth, errors, and a fallback from RDMA to TCP.",
            COSTS_NOTHING,
            propose=lambda run: [{"kv_transfer_us_per_token": 0}] if run.prefill_replicas else [],
        ),
        Advice("Move fewer bytes: store the KV cache in 8 bits.", CHANGES_ANSWERS, "kv_cache_8_bits"),
        Advice("Shorten the prompts.", CHANGES_ANSWERS, propose=halve_prompts),
    )

    def detect(self) -> bool:
        return bool(self.model.pulls.any())

    def claim(self, time: Remainder) -> Floats:
        return time.take(np.minimum(time.unclaimed_wait, time.requests.hold) * self.model.pulls[time.rows])

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        return "waiting for their KV to be transferred"
