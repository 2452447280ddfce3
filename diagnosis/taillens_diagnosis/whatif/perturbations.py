"""The ways that a rerun could differ from the fitted engine: by chance, and in what a trace leaves open."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from taillens_diagnosis.core.thresholds import DRIFT, MIN_FOR_PATTERN
from taillens_diagnosis.simulator.engine import Engine
from taillens_diagnosis.whatif.replay_case import ReplayCase

_SLOPE_SPREAD = 0.45  # between two runs of one engine, in the fitted cost of one more request in a batch
_LAUNCH_SPREAD = 0.045  # and in the time that the CPU takes to launch a prefill
_STRIDES = (0.618, 0.293, 0.449, 0.172)  # of a low-discrepancy sequence, which shuffles each cost differently


@dataclass(frozen=True)
class Perturbation:
    """Factors on the fitted costs."""

    seed: int = 0
    slower: float = 1.0
    batch_slope: float = 1.0  # the cost of a larger batch, with the usual batch's held the same
    prefill_overlap: float = 1.0  # with the usual chunk's cost held the same
    prefill_cost: float = 1.0
    launch: float = 1.0  # of a prefill

    def applied_to(self, case: ReplayCase) -> Engine:
        costs, usual = case.engine.costs, case.usual
        batch = usual.sequences * costs.sequence + usual.context * costs.context_token
        slope = min(self.batch_slope, 1 + costs.step / max(batch, 1e-9))  # all of the step, at most
        step = max(costs.step + batch * (1 - slope), 0.0)
        overlap = min(costs.prefill_overlap * self.prefill_overlap, step)
        chunk = max(usual.chunk, 2 * costs.prefill_overlap / max(costs.prefill_token, 1e-9), 1)
        per_token = max(costs.prefill_token + (overlap - costs.prefill_overlap) / chunk, 0)
        costs = costs._replace(
            step=step,
            sequence=costs.sequence * slope,
            context_token=costs.context_token * slope,
            prefill_overlap=overlap,
            prefill_token=per_token * self.prefill_cost,
            prefill_launch=costs.prefill_launch * self.launch,
            eager_launch=costs.eager_launch * self.launch,
            launch_sequence=costs.launch_sequence * self.launch,
        )
        return replace(case.engine, costs=costs.scaled(self.slower))


def perturbations(count: int, drift: float, prefill_spread: float = 0.0) -> list[Perturbation]:
    """A Latin hypercube, not a random sample, so that few suffice and every call gives the same answer."""
    normal = np.array([NormalDist().inv_cdf((k + 0.5) / count) for k in range(count)])
    # A few replays vary only the speed.
    slope, overlap, prefill, launch = (
        normal[np.argsort(np.arange(count) * stride % 1)] * (count >= MIN_FOR_PATTERN) for stride in _STRIDES
    )
    return [
        Perturbation(
            seed=100 * k,
            slower=math.exp(max(DRIFT / 2, drift) * normal[k]),
            batch_slope=math.exp(_SLOPE_SPREAD * slope[k]),
            prefill_overlap=2 * NormalDist().cdf(overlap[k]),
            prefill_cost=math.exp(prefill_spread * prefill[k]),
            launch=math.exp(_LAUNCH_SPREAD * launch[k]),
        )
        for k in range(count)
    ]
