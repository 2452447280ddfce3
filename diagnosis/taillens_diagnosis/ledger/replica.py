"""The ledger of one replica. Requests interfere only within one, so each is worked out alone."""

from dataclasses import dataclass, replace

import numpy as np

from taillens_data.tables import Boundary, Rows
from taillens_diagnosis.arrays import Floats, Ints, Mask
from taillens_diagnosis.causes import Cause
from taillens_diagnosis.ledger.alternatives import alternatives
from taillens_diagnosis.ledger.blame import Blame, Exposure
from taillens_diagnosis.ledger.divide import Division
from taillens_diagnosis.ledger.floor import Floor
from taillens_diagnosis.lengths import long_above
from taillens_diagnosis.model.learn import Model, UnmodelledError, learn
from taillens_diagnosis.model.prefix_cache import used_to_hit
from taillens_diagnosis.question import Question
from taillens_diagnosis.results import Evidence
from taillens_diagnosis.slo import Metric
from taillens_diagnosis.traffic import Traffic

_CLIENT_ONLY = (
    "A client's file cannot see inside the engine. Send the engine's spans (--otlp-traces-endpoint)."
)


@dataclass(frozen=True)
class Account:
    """What a model explains. Its arrays follow the model's trace."""

    model: Model
    division: Division
    exposure: Exposure
    blame: Blame


@dataclass(frozen=True, eq=False)
class ReplicaLedger:
    name: str
    rows: Rows
    traffic: Traffic
    evidence: Evidence
    long_prompt_tokens: float
    long_output_tokens: float
    long_prompt: Mask
    long_output: Mask
    account: Account | None
    unmodelled: str | None  # why there is no account

    def causes_ms(self, metric: Metric, rows: Ints) -> dict[Cause, Floats]:
        """For requests whose metric is known. Each one's parts add up to it."""
        place = np.full(len(self.traffic), -1)
        if self.account:
            trace = self.account.model.scene.trace
            place[trace.row[trace.timed]] = np.flatnonzero(trace.timed)
        placed = place[rows] >= 0
        parts = {cause: np.zeros(len(rows)) for cause in Cause}
        if self.account and placed.any():
            for cause, time in self.account.division.causes(metric, place[rows[placed]]).items():
                parts[cause][placed] = time * trace.clock.unit_ms
        if not placed.all():
            for cause, ms in Floor(self.traffic).causes_ms(metric, rows[~placed]).items():
                parts[cause][~placed] = ms
        per = self.traffic.token_gaps[rows] if metric is Metric.TPOT else 1
        return {cause: ms / per for cause, ms in parts.items()}

    def blame(self, victims: Mask) -> Blame:
        """Every pair of one of these victims and a culprit, by their rows, with the delay in ms."""
        if not self.account:
            return Blame(np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64), np.empty(0))
        trace, blame = self.account.model.scene.trace, self.account.blame
        mine = victims[trace.row[blame.victim]]
        victim, culprit = trace.row[blame.victim[mine]], trace.row[blame.culprit[mine]]
        return Blame(victim, culprit, blame.delay[mine] * trace.clock.unit_ms)


def replica_ledger(rows: Rows, traffic: Traffic, question: Question) -> ReplicaLedger:
    """`rows` and `traffic` are this replica's."""
    model, unmodelled = None, None
    client = bool(traffic.where("boundary", Boundary.CLIENT).all())
    rows = replace(rows, conditions={**rows.conditions, **question.settings})
    try:
        model = None if client else learn(rows, traffic, question.now_ns)
    except UnmodelledError as error:
        unmodelled = str(error)

    # A prompt that the cache holds is not long, whatever its count.
    prompt = traffic.prompt_tokens.copy()
    if model:
        trace = model.scene.trace
        usually_cached = used_to_hit(trace, question.usual_cached_tokens)
        if not question.long_prompt_tokens:
            prompt[trace.row] -= usually_cached
    prompt_above = question.long_prompt_tokens or long_above(prompt)
    output_above = question.long_output_tokens or long_above(traffic.output_tokens[traffic.completed])
    long_prompt, long_output = prompt > prompt_above, traffic.output_tokens > output_above

    account = None
    if model:
        # A long answer takes one token's share of a continuous step, but holds a whole static batch.
        long = (long_prompt | long_output if model.batches else long_prompt)[trace.row]
        account = _account(model, long & ~long.all(), usually_cached)
    evidence = (
        Evidence.CLIENT_ONLY if client else Evidence.RECORDED if model and model.record else Evidence.INFERRED
    )
    return ReplicaLedger(
        traffic.table["replica"][0].as_py(),
        rows,
        traffic,
        evidence,
        prompt_above,
        output_above,
        long_prompt,
        long_output,
        account,
        _CLIENT_ONLY if client else unmodelled,
    )


def _account(model: Model, long: Mask, usually_cached: Floats) -> Account:
    replays = alternatives(model, long, usually_cached)
    exposure = Exposure.of(model, long, *replays.alone)
    division = Division(model, replays, long, exposure.exposed, exposure.downstream)
    delay = np.zeros(len(long))
    met = np.flatnonzero((exposure.exposed | exposure.downstream) & model.scene.trace.timed)
    delay[met] = division.causes(Metric.E2E, met)[Cause.MIXED_BATCH]
    return Account(model, division, exposure, exposure.blame(delay))
