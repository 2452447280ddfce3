"""The ledger of one replica. Each is worked out alone, given a little about its peers."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from taillens_data.tables import Boundary, Rows
from taillens_diagnosis.core.arrays import Floats, Ints, Mask, floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Evidence, SettingChange
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.changes import settings_periods
from taillens_diagnosis.fit.checks import RECORD_ALL
from taillens_diagnosis.fit.model import Model
from taillens_diagnosis.fit.observed import UnmodelledError, observe
from taillens_diagnosis.ledger.attribution import Attribution
from taillens_diagnosis.ledger.blame import Blame
from taillens_diagnosis.ledger.counterfactuals import Counterfactuals
from taillens_diagnosis.ledger.halves import at_decoder, is_split, lead_ms
from taillens_diagnosis.ledger.lower_bound import LowerBound
from taillens_diagnosis.ledger.peers import NO_PEERS, Peers, against_peers
from taillens_diagnosis.measure.lengths import long_above
from taillens_diagnosis.measure.short_lived import TOO_FEW


@dataclass(frozen=True, eq=False)
class ReplicaLedger:
    name: str
    rows: Rows
    traffic: Traffic
    own: Mask  # the requests that it answers for
    change: SettingChange | None  # that its interval starts with
    evidence: Evidence
    long_prompt_tokens: float
    long_output_tokens: float
    long_prompt: Mask
    long_output: Mask
    attribution: Attribution | None
    unmodelled: str | None  # why there is no attribution

    def causes_ms(self, metric: Metric, rows: Ints) -> dict[Cause, Floats]:
        """For requests whose metric is known. Each one's parts add up to it."""
        place = np.full(len(self.traffic), -1)
        if self.attribution:
            timeline = self.attribution.model.fitted.timeline
            place[timeline.row[timeline.timed]] = np.flatnonzero(timeline.timed)
        placed = place[rows] >= 0
        parts = {cause: np.zeros(len(rows)) for cause in Cause}
        if self.attribution and placed.any():
            for cause, time in self.attribution.causes(metric, place[rows[placed]]).items():
                parts[cause][placed] = time * timeline.clock.unit_ms
        if not placed.all():
            for cause, ms in LowerBound(at_decoder(self.traffic)).causes_ms(metric, rows[~placed]).items():
                parts[cause][~placed] = ms
        if metric is not Metric.TPOT and is_split(self.traffic):
            parts = {cause: parts[cause] + ms[rows] for cause, ms in lead_ms(self.traffic).items()}
        per = self.traffic.token_gaps[rows] if metric is Metric.TPOT else 1
        return {cause: ms / per for cause, ms in parts.items()}

    @cached_property
    def computed_tokens(self) -> Floats:
        """Of each prompt, those that the cache did not hold: recorded, or inferred. NaN if unknown."""
        computed = self.traffic.prompt_tokens - floats(self.traffic.table["cached_tokens"])
        if self.attribution:
            timeline = self.attribution.model.fitted.workload
            computed[timeline.row] = np.where(
                np.isnan(computed[timeline.row]), timeline.computed, computed[timeline.row]
            )
        if is_split(self.traffic):
            prefilled = floats(self.traffic.table["prefill.computed_tokens"])
            computed = np.where(np.isnan(floats(self.traffic.table["prefill.ttft_ns"])), computed, prefilled)
        return computed

    def blame(self, victims: Mask) -> Blame:
        """Every pair of one of these victims and a culprit, by their rows, with the delay in ms."""
        if not self.attribution:
            return Blame(np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64), np.empty(0))
        timeline, blame = self.attribution.model.fitted.timeline, self.attribution.blame
        mine = victims[timeline.row[blame.victim]]
        victim, culprit = timeline.row[blame.victim[mine]], timeline.row[blame.culprit[mine]]
        return Blame(victim, culprit, blame.delay[mine] * timeline.clock.unit_ms)


def replica_ledgers(
    rows: Rows, traffic: Traffic, options: AnalysisOptions, wanted: Mask, peers: Peers = NO_PEERS
) -> list[ReplicaLedger]:
    """`rows` and `traffic` are one replica's. There is a ledger for each side of a change in its settings.

    A side that holds no `wanted` request is left out.
    """
    rows = replace(rows, conditions={**rows.conditions, **options.settings})
    everyone = np.ones(len(traffic), dtype=np.bool_)
    if peers.pool:
        return [replace(_ledger(rows, traffic, options, everyone, TOO_FEW), name=peers.pool)]
    if options.is_sample:
        return [_ledger(rows, traffic, options, everyone, f"Its spans are a sample. {RECORD_ALL}")]
    try:
        observed = observe(rows, at_decoder(traffic))
    except UnmodelledError as error:
        return [_ledger(rows, traffic, options, everyone, str(error))]
    clock, ledgers = observed.timeline.clock, []
    arrival = np.nan_to_num(clock.moments(traffic.table["arrival_ns"]))
    starts = [*peers.starts, *(each.start for each in peers.speeds)]
    for since, until, model, changed in settings_periods(observed, options.now_ns, arrival[wanted], starts):
        change = SettingChange(changed, clock.epoch_ns(since)) if changed else None
        own = (arrival >= since) & (arrival < until)
        ledgers.append(_ledger(rows, traffic, options, own, model, change, peers))
    return ledgers


def _ledger(
    rows: Rows,
    traffic: Traffic,
    options: AnalysisOptions,
    own: Mask,
    model: Model | str,
    change: SettingChange | None = None,
    peers: Peers = NO_PEERS,
) -> ReplicaLedger:
    """In place of a model, `model` can say why there is none."""
    # A prompt that the cache holds is not long, whatever its count. Nor is one that it lost among many.
    prompt, attribution = traffic.prompt_tokens.copy(), None
    if isinstance(model, Model):
        model, misses, compared = against_peers(model, traffic, peers, options.usual_cached_tokens)
        timeline = model.fitted.workload
        if not options.long_prompt_tokens:
            prompt[timeline.row] -= np.where(
                misses.widespread, misses.usually_cached, model.fitted.timeline.cached
            )
    prompt_above = options.long_prompt_tokens or long_above(prompt)
    output_above = options.long_output_tokens or long_above(traffic.output_tokens[traffic.completed])
    long_prompt, long_output = prompt > prompt_above, traffic.output_tokens > output_above
    evidence = Evidence.CLIENT_ONLY if traffic.where("boundary", Boundary.CLIENT).all() else Evidence.INFERRED
    if isinstance(model, Model):
        # A long answer takes one token's share of a continuous step, but holds a whole static batch.
        long = (long_prompt | long_output if model.batches else long_prompt)[timeline.row]
        attribution = Attribution(Counterfactuals(model, long & ~long.all(), misses, compared))
        evidence = Evidence.RECORDED if model.step_log else evidence
    return ReplicaLedger(
        traffic.table["replica"][0].as_py(),
        rows,
        traffic,
        own,
        change,
        evidence,
        prompt_above,
        output_above,
        long_prompt,
        long_output,
        attribution,
        model if isinstance(model, str) else None,
    )
