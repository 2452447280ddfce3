"""One replay of some requests, as their clients would see it."""

from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.simulator.engine import Engine
from taillens_diagnosis.simulator.noise import blocking_launches, launch_noise
from taillens_diagnosis.simulator.replay import replay


class Latencies(NamedTuple):
    """In ms, NaN where undefined."""

    e2e: Floats
    ttft: Floats
    tpot: Floats
    worst_gap: Floats
    arrival: Floats  # in a closed loop this is a result too


def observed(requests: RequestTimeline) -> Latencies:
    return _latencies(requests, requests.arrival, requests.first, requests.end, requests.worst_gap)


def rerun(requests: RequestTimeline, engine: Engine, seed: int = 0) -> Latencies:
    """Of every request, in their order."""
    noise, blocks = launch_noise(engine.jitter, seed), blocking_launches(seed)
    way_in, way_out = requests.entry - requests.arrival, requests.end - requests.finish
    times = replay(requests.sorted_into(engine.queues), engine, noise, blocks, requests.loop)
    return _latencies(requests, times.entry - way_in, times.first, times.finish + way_out, times.worst_gap)


def _latencies(
    requests: RequestTimeline, arrival: Floats, first: Floats, end: Floats, worst_gap: Floats
) -> Latencies:
    gaps = np.where(requests.output > 1, requests.output - 1, np.nan)
    return Latencies(end - arrival, first - arrival, (end - first) / gaps, worst_gap + 0 * gaps, arrival)
