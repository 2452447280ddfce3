"""Time in the queue while later arrivals were admitted, which no limit explains."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.fit.queue_order import time_overtaken
from taillens_diagnosis.ledger.explanation import COSTS_NOTHING, Advice, Explanation, TailFacts
from taillens_diagnosis.ledger.remainder import Remainder


class PassedOver(Explanation):
    cause, name, order = Cause.PASSED_OVER, "passed over in the queue", 90
    remedies = (
        Advice(
            "Give more LoRA adapters a slot at once.",
            "GPU memory for each slot.",
            "max_loras",
            only_if="max_loras",
        ),
        Advice(
            "Check what holds these requests: a low priority, a LoRA adapter slot, or compiling a grammar.",
            COSTS_NOTHING,
        ),
    )

    def detect(self) -> bool:
        if not self.model.overtaken.any():
            return False
        self._passed = time_overtaken(self.model.fitted.timeline) * self.model.overtaken
        return True

    def claim(self, time: Remainder) -> Floats:
        return time.take(np.minimum(time.unclaimed_wait, self._passed[time.rows]))

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        if slots := tail.worst.settings.get("max_loras"):
            return (
                f"waiting for a LoRA adapter's slot, of which there {'is' if slots == '1' else 'are'} {slots}"
            )
        return "in the queue, while later arrivals were admitted"
