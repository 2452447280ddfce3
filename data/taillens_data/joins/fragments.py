"""Requests and steps that were stored as several rows: revisions, a plug-in's records, SGLang's steps."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import (
    Positions,
    codes,
    distinct,
    distinct_pairs,
    holds,
    joined,
    paired,
    positions,
    text_before,
    with_column,
    without,
)
from taillens_data.joins.stats import JoinStats
from taillens_data.tables import FRAGMENT_MARK, REVISION_MARK, Boundary, Outcome, Part

_SAME_ARRIVAL_NS = 10**6
_EMBEDDINGS = "The plug-in's records of requests that generated nothing, such as embeddings, are left out."


def with_revisions(requests: pa.Table) -> pa.Table:
    """Replaces the row that was written when a request's root arrived with its latest revision."""
    is_revision = pc.and_(
        holds(requests["part"], Part.SCHEDULER), pc.match_substring(requests["span_id"], REVISION_MARK)
    )
    if not pc.any(is_revision).as_py():
        return requests
    revisions = requests.filter(is_revision).sort_by([("span_id", "descending")])
    revisions = with_column(revisions, "span_id", text_before(revisions["span_id"], REVISION_MARK))
    revisions = distinct(revisions, ["trace_id", "span_id"])
    requests = requests.filter(pc.invert(is_revision))
    root_keys, revised_keys = (joined(table["trace_id"], table["span_id"]) for table in (requests, revisions))
    latest = pc.index_in(root_keys, value_set=revised_keys.combine_chunks())
    revised = positions(latest.is_valid())
    merged = with_column(revisions.take(latest.drop_null()), "part", requests["part"].take(revised))
    return pa.concat_tables([without(requests, revised), merged])


def with_whole_steps(steps: pa.Table) -> pa.Table:
    """SGLang reports a step through each of its members; this makes one row of those."""
    is_fragment = pc.match_substring(steps["step_id"], FRAGMENT_MARK)
    if not pc.any(is_fragment).as_py():
        return steps
    pieces = steps.filter(is_fragment)
    pieces = with_column(pieces, "step_id", text_before(pieces["step_id"], FRAGMENT_MARK))
    # Eight random digits repeat in a long run; all members of one batch share its time.
    step = codes(joined(pieces["replica"], pieces["step_id"], pieces["start_ns"]))
    pieces = pieces.take(np.argsort(step, kind="stable"))
    bounds = np.concatenate([[0], np.cumsum(np.bincount(step))])
    whole = pieces.take(bounds[:-1])
    ends = np.minimum.reduceat(pieces["end_ns"].to_numpy(), bounds[:-1])
    whole = with_column(whole, "end_ns", pa.array(ends))
    for name in ("request_ids", "prefill_tokens", "output_tokens", "preempted"):
        lists = pieces[name].combine_chunks()
        whole = with_column(whole, name, pa.ListArray.from_arrays(lists.offsets.take(bounds), lists.values))
    return pa.concat_tables([steps.filter(pc.invert(is_fragment)), whole]).sort_by("start_ns")


def with_whole_projected_steps(steps: pa.Table) -> pa.Table:
    """Joins the fragments of steps that hold only a count of their members."""
    if pc.any(pc.match_substring(steps["step_id"], FRAGMENT_MARK)).as_py():
        steps = with_column(steps, "step_id", text_before(steps["step_id"], FRAGMENT_MARK))
        ways = {"end_ns": "min", "gpu_ns": "max", "members": "sum", "waiting": "max", "kv_usage": "max"}
        whole = steps.group_by(["replica", "step_id", "start_ns"]).aggregate(list(ways.items()))
        names = {f"{name}_{way}": name for name, way in ways.items()}
        steps = whole.rename_columns(names).sort_by("start_ns")
    return steps.drop_columns("step_id")


def with_scheduler_records(requests: pa.Table) -> tuple[pa.Table, JoinStats]:
    """Joins the vLLM plug-in's records to vLLM's spans. One with no span, such as an abort, is a request."""
    if not pc.any(holds(requests["part"], Part.SCHEDULER)).as_py():
        return requests, JoinStats()
    span_rows, record_rows = _pairs(requests)
    spans, records = requests.take(span_rows), requests.take(record_rows)
    found = JoinStats(front_ends=distinct_pairs(spans["replica"], records["replica"]))
    for name in ("replica", "failures_visible", "cached_tokens", "preemptions"):
        spans = with_column(spans, name, pc.coalesce(records[name], spans[name]))
    for name in ("model", "finish_reason"):
        spans = with_column(spans, name, pc.coalesce(spans[name], records[name]))
    # An older plug-in records a stop string as an abort. vLLM writes a span for that, and none for an abort.
    stopped = holds(records["outcome"], Outcome.CANCELLED)
    spans = with_column(spans, "finish_reason", pc.if_else(stopped, "stop", spans["finish_reason"]))
    failed = holds(records["outcome"], Outcome.FAILED)
    spans = with_column(spans, "outcome", pc.if_else(failed, records["outcome"], spans["outcome"]))

    rest = without(requests, np.concatenate([span_rows, record_rows]))
    # vLLM's own span for an embedding is skipped when it is read, which leaves its record alone.
    is_embedding = pc.and_(
        pc.and_(holds(rest["part"], Part.SCHEDULER), holds(rest["outcome"], Outcome.COMPLETED)),
        pc.equal(rest["output_tokens"], 0).fill_null(False),
    )
    if pc.any(is_embedding).as_py():
        rest, found = rest.filter(pc.invert(is_embedding)), found + JoinStats(warnings=(_EMBEDDINGS,))
    rest = with_column(rest, "part", pc.replace_substring(rest["part"], Part.SCHEDULER, Part.WHOLE))
    return pa.concat_tables([spans, rest]), found


def _pairs(requests: pa.Table) -> tuple[Positions, Positions]:
    """Rows with one id and one arrival. With n > 1 there are n of each, paired in order of length."""
    rows = positions(pc.and_(holds(requests["boundary"], Boundary.SERVER), requests["arrival_ns"].is_valid()))
    rows = rows[np.argsort(-requests["output_tokens"].fill_null(0).to_numpy()[rows], kind="stable")]
    ids, arrival = codes(requests["request_id"].take(rows)), requests["arrival_ns"].take(rows).to_numpy()
    order = np.lexsort((arrival, ids))
    begins = (np.diff(ids[order], prepend=-1) != 0) | (np.diff(arrival[order], prepend=0) > _SAME_ARRIVAL_NS)
    group = np.empty(len(rows), np.int64)
    group[order] = np.cumsum(begins)
    is_record = holds(requests["part"], Part.SCHEDULER).to_numpy()[rows]
    spans, records = paired(group[~is_record], group[is_record])
    return rows[~is_record][spans], rows[is_record][records]
