"""Time that even routing among the same peers would have saved. `measure.routing` finds the excess."""

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.ledger.explanation import Advice, Changes, Deployment, Explanation, TailFacts
from taillens_diagnosis.ledger.remainder import Remainder
from taillens_diagnosis.simulator.router import ROUTINGS, SESSION


def even_routings(run: Deployment) -> list[Changes]:
    """Conversations that stay on one replica keep doing so, or they would lose their cache."""
    others = [each for each in ROUTINGS if each not in (SESSION, run.routing)]
    return [{"routing": each} for each in ([SESSION] if run.routing == SESSION else others)]


REBALANCE = Advice(
    "Spread requests evenly among the replicas.",
    "A change in the router. No new GPU.",
    propose=even_routings,
    reroutes=True,
)


class Imbalance(Explanation):
    cause, name, order = Cause.IMBALANCE, "uneven routing", 95
    remedies = (REBALANCE,)

    def detect(self) -> bool:
        if not (self.replays.peers.load > 1).any():
            return False
        self._even = self.replays.with_even_routing()
        return True

    def claim(self, time: Remainder) -> Floats:
        saved = time.saved_by(self._even)
        return time.take(saved * ((self.replays.peers.load[time.rows] > 1) | (saved > time.noise)))

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        load = tail.worst.times_even_load
        return "to uneven routing" + (f": one replica got {load:.1f} times an even share" if load else "")
