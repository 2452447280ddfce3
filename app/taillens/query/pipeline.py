"""Runs an analysis in two passes: a summary of all requests, then the causes in each shard.

Between them, a survey of a fleet tells each shard what its peers did.
Files, small windows and large ones are cut into the same shards, so they give the same answer.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from taillens.query.dataset import Dataset, Scan, ShardRows, has_gaps
from taillens.query.result_cache import ResultCache
from taillens.query.streamed import StreamedDataset
from taillens.query.surveying import survey
from taillens_data.errors import NoDataError, TaillensError
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Diagnosis, Summary
from taillens_diagnosis.findings.merge import Analysis, merge_shards
from taillens_diagnosis.findings.record import LedgerRecord
from taillens_diagnosis.findings.shard import (
    ShardResult,
    TailThresholds,
    case_of,
    drop_unused_workloads,
    record_shard,
    shard_result,
)
from taillens_diagnosis.findings.survey import Survey
from taillens_diagnosis.ledger.ledger import Ledger, build_ledger
from taillens_diagnosis.ledger.peers import Peers
from taillens_diagnosis.measure.metrics import Gaps
from taillens_diagnosis.measure.selection import Scope, Selection, select, select_piece
from taillens_diagnosis.measure.shards import Shard, shards_of
from taillens_diagnosis.measure.summary import summarize

Watch = Callable[[LedgerRecord], None]

_MOST_SHARDS_CACHED = 16  # of up to 4 MB each, and DuckDB takes six times that to store them


class _RowsExpiredError(TaillensError):
    pass


def selection(dataset: Dataset, options: AnalysisOptions) -> Selection:
    with dataset.scan(options.attributes) as scan:
        return select(scan.rows, options)


def summary(dataset: Dataset, options: AnalysisOptions) -> tuple[Summary, Selection]:
    """The figures that need no model of the engine."""
    with dataset.scan(options.attributes) as scan:
        selected = select(scan.rows, options)

        def work(shard: Shard) -> Gaps:
            return scan.executor.run(_gaps, scan.shard(shard), selected.scope, shard.stretch)

        shards = shards_of(selected, has_gaps=True) if scan.has_gaps else []
        return summarize(scan.rows, selected, options, sum(scan.executor.map(work, shards), Gaps())), selected


def diagnosis(dataset: Dataset, options: AnalysisOptions) -> Diagnosis:
    """As `analyze`'s, but a cached one comes without reading any request."""
    cache = ResultCache.of(dataset, options)
    return (cache and cache.get("diagnosis", Diagnosis)) or analyze(dataset, options).diagnosis


def analyze(dataset: Dataset, options: AnalysisOptions, *, watch: Watch | None = None) -> Analysis:
    """`watch` is shown each record, on a worker's thread. The remedies then come without predictions."""
    cache = None if watch else ResultCache.of(dataset, options)
    found = cache.get("diagnosis", Diagnosis) if cache else None
    if cache and found and (shards := cache.get("shards", tuple[ShardResult, ...])):
        return Analysis(options, found, selection(dataset, options), shards)
    try:
        done = _analyze(dataset, options, watch)
    except _RowsExpiredError:
        assert isinstance(dataset, StreamedDataset)
        dataset.first_pass = None
        return _analyze(dataset, options, watch)
    if cache:
        shards_too = {"shards": done.shards} if len(done.shards) <= _MOST_SHARDS_CACHED else {}
        cache.put(**shards_too, diagnosis=done.diagnosis)
    return done


def ledger(dataset: Dataset, options: AnalysisOptions, replica: str, around_ns: int | None) -> Ledger:
    """Of the shard that holds this moment of one replica."""
    with dataset.scan(options.attributes) as scan:
        selected = select(scan.rows, options)
        own = [shard for shard in shards_of(selected, scan.has_gaps) if shard.replica == replica]
        if not own:
            raise NoDataError(f"No selected request has the replica {replica!r}; choose another.")
        before = [shard for shard in own if (shard.stretch.since_ns or 0) <= (around_ns or 0)]
        fleet = survey(dataset, scan, selected, options)
        return _ledger(scan, (before or own[:1])[-1], selected.scope, options, fleet)


def ledgers(dataset: Dataset, options: AnalysisOptions) -> Iterator[Ledger]:
    """All the selected requests. Many come a shard at a time, so that only one is ever in memory."""
    with dataset.scan(options.attributes) as scan:
        selected = select(scan.rows, options)
        shards, fleet = shards_of(selected, scan.has_gaps), survey(dataset, scan, selected, options)
        if isinstance(dataset, StreamedDataset) or any(shard.stretch != Window() for shard in shards):
            yield from (_ledger(scan, shard, selected.scope, options, fleet) for shard in shards)
        else:
            peers = {shard.replica: fleet.peers(shard) for shard in shards}
            yield build_ledger(scan.rows, selected, options, peers=peers)


def _analyze(dataset: Dataset, options: AnalysisOptions, watch: Watch | None) -> Analysis:
    with dataset.scan(options.attributes) as scan:
        selected = select(scan.rows, options)
        thresholds = TailThresholds.of(selected, options.percentile)
        fleet = survey(dataset, scan, selected, options)

        def work(shard: Shard) -> tuple[list[ShardResult], Gaps]:
            read, peers = scan.shard(shard), fleet.peers(shard)
            return scan.executor.run(_diagnose_shard, read, options, thresholds, shard.stretch, peers, watch)

        # Without the metric there is no tail, and the summary says why.
        shards = shards_of(selected, scan.has_gaps) if options.metric in thresholds.tail_ms else []
        results, gaps = list[ShardResult](), Gaps()
        for found, more in scan.executor.map(work, shards):
            results = drop_unused_workloads([*results, *found])
            gaps += more
    summed = summarize(scan.rows, selected, options, gaps)
    counted = sum(result.total.count for result in results)
    if counted != (summed.metrics.e2e_ms.count if summed.metrics.e2e_ms else 0):
        raise _RowsExpiredError("The window's oldest requests expired while it was read; start it later.")
    results.sort(key=lambda result: result.model.replica)
    return merge_shards(options, selected, summed, results, fleet.groups)


def _diagnose_shard(
    read: ShardRows,
    options: AnalysisOptions,
    thresholds: TailThresholds,
    stretch: Window,
    peers: Peers,
    watch: Watch | None,
) -> tuple[list[ShardResult], Gaps]:
    rows = read()
    results = []
    for each in record_shard(rows, options, thresholds.scope, stretch, peers):
        case = None if watch else case_of(each, options, thresholds)
        results.append(replace(shard_result(each.record, options, thresholds), case=case))
        if watch:
            watch(each.record)
    return results, _gaps(lambda: rows, thresholds.scope, stretch) if has_gaps(rows) else Gaps()


def _gaps(read: ShardRows, scope: Scope, stretch: Window) -> Gaps:
    rows = read()
    selected = select_piece(rows, scope, stretch)
    return Gaps.of(selected.everything, selected.chosen, rows.steps)


def _ledger(scan: Scan, shard: Shard, scope: Scope, options: AnalysisOptions, fleet: Survey) -> Ledger:
    rows = scan.shard(shard)()
    peers = {shard.replica: fleet.peers(shard)}
    return build_ledger(rows, select_piece(rows, scope, shard.stretch), options, peers=peers)
