"""The part of a run that predictions are made on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from taillens_diagnosis.core.thresholds import MANY_FAILED, MOST
from taillens_diagnosis.fit.alternatives import alternatives
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.simulator.engine import Engine
from taillens_diagnosis.simulator.profiles import Profile, profile_of
from taillens_diagnosis.simulator.workload import last_turns
from taillens_diagnosis.whatif.closed_loop import recorded_loop
from taillens_diagnosis.whatif.perturbations import perturbations
from taillens_diagnosis.whatif.replay_case import ReplayCase, Usual
from taillens_diagnosis.whatif.rerun import Latencies, observed
from taillens_diagnosis.whatif.routing import in_order, observed_routing
from taillens_diagnosis.whatif.scenario import Scenario, on_one_clock, peers_of, scenario
from taillens_diagnosis.whatif.stats import Runs

REPLAYS = 24  # for a prediction with its interval
_QUICK_REPLAYS = 3  # for a figure in a search, which tries many changes
_ENOUGH_FOR_ONE = 5000  # requests, which average the noise out in a single replay
_STANDS_OUT = 2  # times the usual replica's slowing


@dataclass(frozen=True)
class Baseline:
    cases: tuple[ReplayCase, ...]  # that with most of the tail first
    replicas: int
    selected: int  # completed requests in the whole run
    engine_name: str | None
    names: tuple[str, ...] = ()  # of all the replicas
    synthetic: str = ""  # if the requests are, a warning that says what the figures rest on
    spread: float = 0.0  # the relative uncertainty that this adds
    unobserved: tuple[str, ...] = ()  # the metrics that only the replay gives

    @property
    def engine(self) -> Engine:
        return self.cases[0].engine

    @property
    def prefill_replicas(self) -> int:
        return pool.replicas if (pool := self.cases[0].pool) else 0

    @property
    def usual(self) -> Usual:
        return self.cases[0].usual

    @property
    def usual_batch_size(self) -> float:
        return self.usual.sequences

    @cached_property
    def profile(self) -> Profile:
        main, names = self.cases[0], self.names or [case.replica for case in self.cases]
        return profile_of(self.engine_name).serving(self.requests, main.engine.settings, main.model, names)

    @property
    def requests(self) -> RequestTimeline:
        return self.as_is.requests

    @cached_property
    def routing(self) -> str:
        """Inferred. With one replica, it is what a router for more is assumed to do."""
        return observed_routing(on_one_clock(peers_of(self.cases)))

    @cached_property
    def clients(self) -> int | None:
        """Of the whole system, in a closed loop."""
        loop = recorded_loop(on_one_clock(self.cases))
        return round(loop.clients * self.fleet({})) if loop and not self.prefill_replicas else None

    @property
    def scattered_turns(self) -> float:
        """The share of conversations' later turns that ran on another replica than the turn before."""
        requests, replica = in_order(on_one_clock(peers_of(self.cases)))
        later = (last := last_turns(requests.session)) >= 0
        return float(np.sum((replica != replica[last]) & later) / max(later.sum(), 1))

    @property
    def hits_may_not_move(self) -> bool:
        """Most of the prompts are cached, and no session says on which replica."""
        requests = self.requests
        return bool(requests.cached.sum() > requests.prompt.sum() / 2 and not requests.session.any())

    @property
    def ran_together(self) -> bool:
        """Whether the replayed replicas were all up throughout, as a replay that moves requests assumes."""
        since, until = np.array([case.arrival_ns[[0, -1]] for case in self.cases]).T
        return bool(until.min() - since.max() >= MOST * (until.max() - since.min()))

    @property
    def replayed_replicas(self) -> int:
        return len(self.cases)

    @property
    def slowest_replica(self) -> str | None:
        """The one whose steps were slowed most, unless its peers' were nearly as much."""
        lost = {}
        for case in peers_of(self.cases):
            factor = case.engine.slowdown.at(case.requests.entry)
            lost[case.replica] = float(np.mean(np.where(np.isinf(factor), 1, factor))) - 1
        worst = max(lost, key=lost.__getitem__)
        return (
            worst
            if lost[worst] > _STANDS_OUT * np.quantile(list(lost.values()), 0.5, method="lower")
            else None
        )

    @cached_property
    def as_is(self) -> Scenario:
        return self.under({})

    @cached_property
    def observed(self) -> Latencies:
        return observed(self.requests)

    @cached_property
    def as_is_replayed(self) -> Runs:
        return Runs(
            self.requests, [self.as_is.run(each) for each in perturbations(REPLAYS, self.usual.drift)]
        )

    def under(self, changes: Changes) -> Scenario:
        return scenario(self.cases, self.replicas, changes)

    def quick_runs(self, changes: Changes) -> Runs:
        """Without the uncertainty in the costs."""
        after, count = self.under(changes), _QUICK_REPLAYS if len(self.requests) < _ENOUGH_FOR_ONE else 1
        return Runs(after.requests, [after.run(each) for each in perturbations(count, 0)])

    @property
    def is_whole(self) -> bool:
        """A large run is replayed only where most of its tail is."""
        return len(self.requests) >= (1 - MANY_FAILED) * self.selected

    def fleet(self, changes: Changes) -> float:
        """How many times the replayed replicas' rates those of the whole system are."""
        if len(self.cases) == self.replicas:
            return 1.0
        drained = len(changes.get("drain", ()))
        return float(changes.get("replicas", self.replicas - drained)) / (len(self.cases) - drained)

    @cached_property
    def offered_per_s(self) -> float:
        arrival = self.requests.arrival
        return (len(arrival) - 1) / max(float(np.ptp(arrival)) / 1000, 1e-9) * self.fleet({})

    @cached_property
    def alternatives(self) -> list["Baseline"]:
        """With the main replica's engine as fitted, and then as each other that fits its trace as well."""
        main, *others = self.cases
        if main.pool:  # whose requests' times are of two engines
            return [self]
        fitted = FittedReplay(**vars(main.engine), timeline=main.requests, pinned=main.pinned)
        engines = (
            replace(main.engine, costs=each.costs, settings=each.settings) for each in alternatives(fitted)
        )
        return [replace(self, cases=(replace(main, engine=engine), *others)) for engine in engines]
