"""The time that a request's own output would take alone."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.thresholds import MIN_EFFECT, NEARLY_ALL
from taillens_diagnosis.core.words import round_down
from taillens_diagnosis.ledger.explanation import CHANGES_ANSWERS, Advice, Changes, Deployment, Explanation
from taillens_diagnosis.ledger.remainder import Remainder


def _cap_outputs(run: Deployment) -> list[Changes]:
    output = run.requests.output
    cap = max(round_down(np.quantile(output, NEARLY_ALL)), 1)
    return [{"max_output_tokens": cap}] if cap * MIN_EFFECT < output.max() else []


class LongOutput(Explanation):
    cause, name, order, fault = Cause.LONG_OUTPUT, "own output", 10, False
    remedies = (
        Advice(
            "Limit the length of answers (max_tokens).",
            f"Long answers are cut off. {CHANGES_ANSWERS}",
            "max_output_tokens",
            _cap_outputs,
        ),
        Advice(
            "Make each token faster: quantise the model, or turn on speculative decoding.",
            f"A restart and new load tests. {CHANGES_ANSWERS}",
        ),
    )

    def claim(self, time: Remainder) -> Floats:
        return time.own_output
