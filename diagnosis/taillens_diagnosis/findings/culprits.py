"""Who the long requests were: how long, and which attributes they share.

`victims` is an SQL condition on the selected requests.
"""

from itertools import groupby

from taillens_data.privacy.rows import Filter
from taillens_data.query import texts
from taillens_data.tables import MAX_TOKENS_KEYS
from taillens_diagnosis.core.arrays import floats, mask
from taillens_diagnosis.core.results import CulpritGroup
from taillens_diagnosis.ledger.blame import Culprits
from taillens_diagnosis.table.ledger import Ledger

MOST_CULPRITS = 3  # groups of them, for each attribute or incident
DOMINANT = 0.6  # of the delay, for one value of an attribute to be named


def culprits(victims: str = "true") -> str:
    """SQL for the requests that delayed any, with the `ms` that each caused."""
    return f"""(
        FROM (SELECT fit, culprit AS row, sum(ms) AS ms FROM delays WHERE {victims} GROUP BY ALL)
        JOIN (FROM everyone WHERE held_from_ns IS NOT NULL) USING (fit, row))"""


def culprits_of(ledger: Ledger, victims: str) -> Culprits:
    found = ledger.table(f"SELECT long_by_prompt, long_tokens, ms FROM {culprits(victims)} ORDER BY fit, row")
    return Culprits(mask(found["long_by_prompt"]), floats(found["long_tokens"]), floats(found["ms"]))


def culprit_groups(ledger: Ledger, victims: str = "true") -> tuple[CulpritGroup, ...]:
    """For each attribute, the values whose requests caused most delay. The most telling come first."""
    # A few culprits often share a limit on their answer by chance, and it names no sender.
    if not ledger.attributes - set(MAX_TOKENS_KEYS):
        return ()
    guilty = ledger.table(
        f"SELECT attributes, ms, own AND matches AND {victims} AS is_victim FROM {culprits(victims)}"
    )
    if not guilty.num_rows:
        return ()
    found = ledger.sql(
        f"""WITH caused AS (
                SELECT key, value, count(*) AS culprits, sum(ms) AS ms, count_if(NOT is_victim) AS others
                FROM (SELECT unnest(map_entries(attributes), recursive := true), ms, is_victim FROM guilty)
                WHERE key NOT IN ({texts(MAX_TOKENS_KEYS)}) GROUP BY ALL),
            sent AS (
                SELECT key, value, count(*) AS selected
                FROM (SELECT unnest(map_entries(attributes), recursive := true) FROM requests WHERE {victims})
                SEMI JOIN caused USING (key, value) GROUP BY ALL),
            totals AS (
                SELECT sum(ms) AS all_ms,
                    count_if(NOT is_victim) + (SELECT count(*) FROM requests WHERE {victims}) AS everyone
                FROM guilty)
            SELECT key, value, culprits, ms, ms / all_ms, (coalesce(selected, 0) + others) / everyone
            FROM caused LEFT JOIN sent USING (key, value), totals
            -- An attribute that all requests share, or that each has its own of, identifies nothing.
            WHERE coalesce(selected, 0) + others BETWEEN 2 AND everyone - 1 ORDER BY key, ms DESC, value""",
        guilty=guilty,
    )
    # A store that an earlier release filled may hold private text until it is scrubbed.
    privacy, worst = Filter.of_run(ledger.selection.rows.conditions), []
    for key, rows in groupby(found, lambda row: row[0]):
        own = [CulpritGroup(key, privacy.label(key, value), *sums) for _, value, *sums in rows]
        # Nor does one whose value differs from culprit to culprit, as a length does.
        if own[0].share_of_delay >= DOMINANT or sum(group.culprits for group in own) >= 2 * len(own):
            worst += own[:MOST_CULPRITS]
    return tuple(sorted(worst, key=lambda group: group.share_of_requests - group.share_of_delay))
