"""What sharing steps with ordinary requests costs: the price of throughput."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.ledger.explanation import Advice, Changes, Deployment, Explanation
from taillens_diagnosis.ledger.remainder import Remainder

_OF_THE_CAP = 0.75  # a smaller cap is at most this share of today's


def fewer_sequences(run: Deployment) -> list[Changes]:
    cap = min(run.usual_batch_size, run.engine.settings.max_num_seqs * _OF_THE_CAP)
    return [{"max_num_seqs": max(round(cap), 1)}]


class Batching(Explanation):
    cause, name, order, fault = Cause.BATCHING, "sharing steps", 110, False
    remedies = (
        Advice(
            "Run smaller batches, if the SLO needs it.",
            "Less throughput. A queue starts at a lower load.",
            "max_num_seqs",
            fewer_sequences,
        ),
    )

    def claim(self, time: Remainder) -> Floats:
        # In a test's opening burst requests wait for each other, in the engine or before it.
        waited = np.maximum(time.requests.first - time.entry - self.replays.modelled.first[time.rows], 0)
        return time.take(time.left) + time.take_residual(waited * time.requests.opening * time.has_prefill)
