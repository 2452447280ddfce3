"""Plans a recorded window again: its arrivals, lengths and shared prefixes."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from taillens.api.diagnosing import options_for
from taillens.query.loading import Trace
from taillens_data.errors import NoDataError
from taillens_data.tables import SESSION_KEYS, TENANT_KEYS
from taillens_diagnosis.core.slo import CLASS_ATTRIBUTE
from taillens_diagnosis.core.words import count
from taillens_diagnosis.diagnose import scrapes_alone
from taillens_probe.lab.load import Planned

_PREFIX = "prefix"
_LEAST_HIT = 16  # tokens; fewer are the start-of-text token and chance
_KEPT = (*SESSION_KEYS, *TENANT_KEYS, CLASS_ATTRIBUTE)
_COLUMNS = ["arrival_ns", "prompt_tokens", "output_tokens", "replica", "model", "attributes"]


@dataclass(frozen=True)
class Replay:
    planned: list[Planned]
    doubts: list[str]


def plan_replay(trace: Trace) -> Replay:
    if scrapes_alone(trace.dataset, options_for(trace)):
        raise NoDataError(f"{trace.origin.label} has only metrics; a replay needs spans, or a client's file.")
    requests, doubts = _recorded(trace)
    usable = requests.filter(pc.field("arrival_ns").is_valid() & pc.field("prompt_tokens").is_valid())
    usual_output = pc.approximate_median(usable["output_tokens"]).as_py()
    if usual_output is None:
        raise NoDataError(
            f"{trace.origin.label} cannot be replayed: its requests lack start times or lengths."
        )
    if left_out := requests.num_rows - usable.num_rows:
        doubts.append(
            f"The replay leaves out {count(left_out, 'request')} with no start time or prompt length."
        )
    if guessed := usable["output_tokens"].null_count:
        doubts.append(f"The replay gives the median answer length to {count(guessed, 'request')} with none.")
    for column in ("replica", "model"):
        if (distinct := pc.count_distinct(usable[column]).as_py()) > 1:
            doubts.append(
                f"The replay sends the traffic of {distinct} {column}s to one; --replica picks one."
            )

    rows = usable.sort_by("arrival_ns").to_pylist()
    planned: list[Planned] = []
    last_turns: dict[str, Planned] = {}
    for number, row in enumerate(rows):
        name, attributes = f"request-{number}", dict(row["attributes"] or ())
        session = next((attributes[key] for key in SESSION_KEYS if key in attributes), "")
        request = Planned(
            name,
            (row["arrival_ns"] - rows[0]["arrival_ns"]) / 1e9,
            row["prompt_tokens"],
            round(usual_output) if row["output_tokens"] is None else row["output_tokens"],
            route=attributes.get("route", "replay"),
            shared=_pieces(name, row, last_turns.get(session)),
            attributes=tuple((key, attributes[key]) for key in _KEPT if key in attributes),
        )
        planned.append(request)
        if session:
            last_turns[session] = request
    return Replay(planned, doubts)


def warm_up(planned: list[Planned]) -> Planned | None:
    """A request for the prefix that the recorded server had in its cache already."""
    longest = max((length for each in planned for name, length in each.shared if name == _PREFIX), default=0)
    return Planned("warm-up", 0, longest, 1, shared=((_PREFIX, longest),)) if longest else None


def _recorded(trace: Trace) -> tuple[pa.Table, list[str]]:
    """The window's requests, each with its `hit`: the cached tokens, as recorded or as the fit infers."""
    options = options_for(trace)
    ledger = trace.dataset.ledger(trace.dataset.select(options), options)
    table = ledger.table(
        f"SELECT {', '.join(_COLUMNS)}, prompt_tokens - computed_tokens AS hit FROM requests"
    )
    reasons = dict.fromkeys(fit.unmodelled for fit in ledger.fits if fit.unmodelled)
    return table, [f"The replay has only the requests and cache hits recorded. {each}" for each in reasons]


def _pieces(name: str, row: dict[str, Any], last_turn: Planned | None) -> tuple[tuple[str, int], ...]:
    """A longer prompt repeats its session's last one, hit or not: the miss may be the very incident.

    Any other starts with as much of one common prefix as the cache held of it.
    """
    if last_turn and row["prompt_tokens"] > last_turn.prompt_tokens:
        (_, hit), (name, _) = last_turn.shared
    else:
        hit = round(row["hit"]) if (row["hit"] or 0) >= _LEAST_HIT else 0
    return (_PREFIX, hit), (name, row["prompt_tokens"] - hit)
