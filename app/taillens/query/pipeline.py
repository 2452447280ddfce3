"""Runs an analysis in two passes: a summary of all requests, then the causes in each shard.

Between them, a survey of a fleet tells each shard what its peers did.
A large stored window takes the causes from the stretches that were kept, and diagnoses only the rest.
"""

from collections.abc import Iterator
from dataclasses import replace

from taillens.query.dataset import Dataset, Scan
from taillens.query.planning import plan, plan_afresh
from taillens.query.second_pass import Question, Watch, gaps_of, second_pass
from taillens.query.streamed import StreamedDataset
from taillens.query.surveying import survey
from taillens_data.errors import NoDataError, TaillensError
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Summary
from taillens_diagnosis.findings.length_classes import length_classes
from taillens_diagnosis.findings.merge import Analysis, Measured, merge_shards
from taillens_diagnosis.findings.replica_figures import replica_figures
from taillens_diagnosis.findings.shard import TailThresholds
from taillens_diagnosis.findings.survey import Survey
from taillens_diagnosis.ledger.ledger import Ledger, build_ledger, pool_ledger
from taillens_diagnosis.measure.metrics import Gaps
from taillens_diagnosis.measure.selection import Scope, Selection, select, select_piece
from taillens_diagnosis.measure.shards import Shard, shards_of
from taillens_diagnosis.measure.summary import summarize, with_gaps


class _RowsChangedError(TaillensError):
    """The second pass did not find what the first had. Another try may."""


def selection(dataset: Dataset, options: AnalysisOptions) -> Selection:
    with dataset.scan(options.attributes) as scan:
        return select(scan.rows, options)


def summary(dataset: Dataset, options: AnalysisOptions) -> tuple[Summary, Selection]:
    """The figures that need no model of the engine."""
    with dataset.scan(options.attributes) as scan:
        selected = select(scan.rows, options)

        def work(shard: Shard) -> Gaps:
            return scan.executor.run(gaps_of, scan.shard(shard), selected.scope, shard.stretch)

        shards = shards_of(selected, has_gaps=True) if scan.has_gaps else []
        return summarize(scan.rows, selected, options, sum(scan.executor.map(work, shards), Gaps())), selected


def analyze(
    dataset: Dataset, options: AnalysisOptions, *, afresh: bool = False, watch: Watch | None = None
) -> Analysis:
    """`afresh` uses no kept stretch, so that the engine is fitted to this window's requests alone."""
    try:
        return _analyze(dataset, options, afresh, watch)
    except _RowsChangedError:
        assert isinstance(dataset, StreamedDataset)
        dataset.first_pass = None
        return _analyze(dataset, options, afresh, watch)


def ledger(dataset: Dataset, options: AnalysisOptions, replica: str, around_ns: int | None) -> Ledger:
    """Of the shard that holds this moment of one replica."""
    with dataset.scan(options.attributes) as scan:
        selected = select(scan.rows, options)
        # Asked of it alone, so that a short-lived replica is not pooled with others.
        alone = replace(selected, chosen=selected.chosen & selected.everything.where("replica", replica))
        own = shards_of(alone, scan.has_gaps)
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
        if isinstance(dataset, StreamedDataset) or any(
            shard.stretch != Window() or shard.pooled for shard in shards
        ):
            yield from (_ledger(scan, shard, selected.scope, options, fleet) for shard in shards)
        else:
            peers = {shard.replica: fleet.peers(shard) for shard in shards}
            yield build_ledger(scan.rows, selected, options, peers=peers)


def _analyze(dataset: Dataset, options: AnalysisOptions, afresh: bool, watch: Watch | None) -> Analysis:
    with dataset.scan(options.attributes) as scan:
        selected = select(scan.rows, options)
        thresholds = TailThresholds.of(selected, options.percentile)
        with scan.executor.pair() as pool:
            summed = pool.submit(summarize, scan.rows, selected, options, Gaps())
            if options.metric not in thresholds.tail_ms:
                summed.result()  # without the metric there is no tail, and its error says why
            planned = (
                pool.submit(plan_afresh, dataset, scan, selected, options)
                if afresh
                else pool.submit(plan, dataset, scan, selected, options, thresholds, watch is not None)
            )
            replicas = pool.submit(replica_figures, selected, options.slo)
            classes = pool.submit(length_classes, selected)
        selected.everything.forget_arrivals()
        results, gaps = second_pass(scan, planned.result(), Question(options, thresholds, watch))
    measured = Measured(with_gaps(summed.result(), gaps), classes.result(), replicas.result())
    counted = sum(result.total.count for result in results)
    if counted != (e2e.count if (e2e := measured.summary.metrics.e2e_ms) else 0):
        raise _RowsChangedError("The window's oldest requests expired while it was read; start it later.")
    return merge_shards(options, selected, measured, results, planned.result().fleet.groups)


def _ledger(scan: Scan, shard: Shard, scope: Scope, options: AnalysisOptions, fleet: Survey) -> Ledger:
    rows = scan.shard(shard)()
    selected, peers = select_piece(rows, scope, shard.stretch), fleet.peers(shard)
    if shard.pooled:
        return pool_ledger(rows, selected, options, peers)
    return build_ledger(rows, selected, options, peers={shard.replica: peers})
