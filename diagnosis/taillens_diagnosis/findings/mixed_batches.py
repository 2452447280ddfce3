"""Mixed batches: the intervals in which long requests did harm."""

from taillens_diagnosis.core.results import MixedBatch
from taillens_diagnosis.table.ledger import Ledger
from taillens_diagnosis.whatif.changes import STATIC_POLICIES

MOST_BATCHES = 1000

_WORST = f"""
    WITH pairs AS MATERIALIZED (
        SELECT fit, batch, row, request_id, arrival_ns, culprit, ms FROM delays WHERE batch IS NOT NULL),
    short AS (
        SELECT fit, batch, list(request_id ORDER BY ms DESC, arrival_ns) AS short,
            list(ms ORDER BY ms DESC) AS delays_ms, sum(ms) AS delay_ms
        FROM (SELECT fit, batch, row, request_id, arrival_ns, sum(ms) AS ms FROM pairs GROUP BY ALL)
        GROUP BY ALL ORDER BY delay_ms DESC, fit, batch LIMIT {MOST_BATCHES}),
    long AS (
        SELECT fit, batch, min(held_from_ns) AS start_ns, max(held_until_ns) AS end_ns,
            list(request_id ORDER BY ms DESC, arrival_ns) AS long, max(prompt_tokens) AS prompt_tokens,
            max(output_tokens) AS output_tokens, arg_max(idle_share, ms) AS idle_share
        FROM (SELECT fit, batch, culprit AS row, sum(ms) AS ms FROM pairs GROUP BY ALL)
        JOIN (FROM everyone WHERE held_from_ns IS NOT NULL) USING (fit, row) GROUP BY ALL)
    SELECT fit, start_ns, end_ns, long, short, delays_ms, delay_ms, prompt_tokens, output_tokens, idle_share
    FROM short JOIN long USING (fit, batch) ORDER BY delay_ms DESC, start_ns"""


def mixed_batches(ledger: Ledger) -> tuple[MixedBatch, ...]:
    """Worst first."""
    models, found = {fit.key: fit.model for fit in ledger.fits}, []
    for key, start_ns, end_ns, long, short, delays_ms, *figures in ledger.sql(_WORST):
        model = models[key]
        kind = "static" if model.settings.get("policy") in STATIC_POLICIES else "prefill"
        members = tuple(long), tuple(short), tuple(delays_ms)
        found.append(MixedBatch(model.evidence, kind, model.replica, start_ns, end_ns, *members, *figures))
    return tuple(found)
