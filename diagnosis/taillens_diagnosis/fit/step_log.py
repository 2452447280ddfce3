"""One replica's recorded steps, on its trace's timeline."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from taillens_diagnosis.core.arrays import Floats, Ints, Mask, floats, mask
from taillens_diagnosis.core.thresholds import MAJORITY
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.measure.steps import listed, members


@dataclass(frozen=True)
class StepLog:
    start: Floats  # when the step had the GPU: not before the previous one ended
    end: Floats
    static: bool
    kv_peak: float  # NaN if not recorded
    # One entry for each request in each step.
    step: Ints
    request: Ints
    prefill_tokens: Floats  # NaN where a request was prefilling, but the count was not recorded
    preempted: Mask  # per request

    def take(self, rows: Mask) -> "StepLog":
        kept = rows[self.request]
        return replace(
            self,
            step=self.step[kept],
            request=(np.cumsum(rows) - 1)[self.request[kept]],
            prefill_tokens=self.prefill_tokens[kept],
            preempted=self.preempted[rows],
        )

    def last_step_end(self, timeline: RequestTimeline) -> Floats:
        last = np.full(len(timeline), -np.inf)
        np.maximum.at(last, self.request, self.end[self.step])
        return np.where(np.isinf(last), timeline.finish, last)


def step_log_of(steps: pa.Table, traffic: Traffic, timeline: RequestTimeline) -> StepLog | None:
    if not steps.num_rows:
        return None
    steps = steps.sort_by([("end_ns", "ascending"), ("step_id", "ascending")])
    placed = traffic.take(timeline.row)
    ran = members(steps, placed)
    if len(np.unique(ran.request)) < MAJORITY * len(timeline):  # too few appear in the steps
        return None
    start, end = (timeline.clock.moments(steps[name]) for name in ("start_ns", "end_ns"))
    start = np.fmin(np.r_[start[0], np.fmax(start[1:], end[:-1])], end)
    preempted = np.zeros(len(timeline), dtype=np.bool_)
    evicted = listed(steps, "preempted", placed)[1]
    preempted[evicted[evicted >= 0]] = True
    static = bool(mask(steps["static"]).mean() > 0.5)
    kv_peak = float(np.fmax.reduce(floats(steps["kv_usage"])))
    return StepLog(start, end, static, kv_peak, ran.step, ran.request, ran.prefill_tokens, preempted)
