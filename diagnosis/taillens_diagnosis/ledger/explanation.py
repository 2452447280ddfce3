"""What the module of each cause provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import ReplicaModel
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.ledger.blame import Culprits
from taillens_diagnosis.ledger.counterfactuals import Counterfactuals
from taillens_diagnosis.ledger.remainder import Remainder
from taillens_diagnosis.simulator.engine import Engine
from taillens_diagnosis.simulator.profiles import Profile

CHANGES_ANSWERS = "It can change the answers, and taillens does not measure their quality."
COSTS_NOTHING = "None: this is a check, not a change."

Changes = Mapping[str, Any]  # as `taillens whatif --set` names them, checked. A limit of 0 is none


class Deployment(Protocol):
    """What a remedy takes its values from."""

    @property
    def requests(self) -> RequestTimeline: ...
    @property
    def engine(self) -> Engine: ...
    @property
    def profile(self) -> Profile: ...
    @property
    def replicas(self) -> int: ...
    @property
    def prefill_replicas(self) -> int: ...
    @property
    def clients(self) -> int | None: ...
    @property
    def usual_batch_size(self) -> float: ...
    @property
    def replayed_replicas(self) -> int: ...
    @property
    def scattered_turns(self) -> float: ...
    @property
    def routing(self) -> str: ...
    @property
    def slowest_replica(self) -> str | None: ...


@dataclass(frozen=True)
class Advice:
    action: str
    cost: str
    setting: str | None = None  # whose flag to show
    # The values to try, of which the best is shown. None where the remedy has nothing to act on.
    propose: Callable[[Deployment], list[Changes]] = lambda _: []
    needs_values: bool = False  # it does not apply where `propose` gives none
    static: bool | None = None  # the only kind of batching that it applies to
    predictable: bool = True  # otherwise its values are only for its flag
    reroutes: bool = False  # among the replicas that there are, so it needs several
    buys_gpus: bool = False
    only_if: str | None = None  # a condition of the run, without which it is not offered


class TailFacts(NamedTuple):
    worst: ReplicaModel  # where the tail lost most to this cause
    replicas: Sequence[ReplicaModel]
    culprits: Culprits


class Explanation:
    """One cause on one replica."""

    cause: ClassVar[Cause]
    name: ClassVar[str]  # the one plain name that it has wherever people read it
    order: ClassVar[int]  # where two causes could claim the same time, the lower gets it
    fault: ClassVar[bool] = True
    remedies: ClassVar[tuple[Advice, ...]] = ()  # cheapest first

    def __init__(self, replays: Counterfactuals) -> None:
        self.replays, self.model = replays, replays.model

    @property
    def undecided(self) -> str | None:
        """What the evidence leaves open about this cause, and what would settle it."""
        return None

    def detect(self) -> bool:
        """Whether the replica shows this cause. If so, also runs the replay without it."""
        return True

    def claim(self, time: Remainder) -> Floats:
        """Takes each request's part."""
        raise NotImplementedError

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        """Ends the sentence "The slowest 1% of requests took 3 s, and lost 2 s of that …"."""
        return f"to {cls.name}"
