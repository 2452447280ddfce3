"""Runs a question on a trace in two passes: a summary of all requests, then the causes of each shard.

Files, small windows and large ones are cut into the same shards, so they give the same answer.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from taillens.loading import Trace
from taillens.scale.crew import Crew, crew_for
from taillens.scale.kept import Shelf
from taillens.scale.sources import InMemory, Piece, Source, StoredWindow
from taillens_data.errors import NoDataError, TaillensError
from taillens_data.window import Window
from taillens_diagnosis.ledger.ledger import Ledger, build_ledger
from taillens_diagnosis.ledger.share import Cuts, Share, lightened, share_of
from taillens_diagnosis.metrics import Gaps
from taillens_diagnosis.question import Question
from taillens_diagnosis.results import Diagnosis, Summary
from taillens_diagnosis.selection import Scope, Selection, select, select_piece
from taillens_diagnosis.shards import Shard, shards_of
from taillens_diagnosis.study import Study, conclude
from taillens_diagnosis.summary import summarize

_MOST_SHARES_KEPT = 16  # of up to 4 MB each, and DuckDB takes six times that to store them


class _RowsExpiredError(TaillensError):
    pass


def selection(trace: Trace, question: Question) -> Selection:
    with _reading(trace) as (source, _):
        return select(source.outline(), question)


def summary(trace: Trace, question: Question) -> tuple[Summary, Selection]:
    """The figures that need no model of the engine."""
    with _reading(trace) as (source, crew):
        rows = source.outline()
        selected, gaps = select(rows, question), Gaps()
        if source.has_gaps:

            def work(shard: Shard) -> Gaps:
                return crew.run(_gaps, source.piece(shard), selected.scope, shard.stretch)

            gaps = sum(crew.map(work, shards_of(selected, has_gaps=True)), gaps)
        return summarize(rows, selected, question, gaps), selected


def diagnosis(trace: Trace, question: Question) -> Diagnosis:
    """As `study`'s, but one that the store has kept comes without reading any request."""
    shelf = _shelf(trace, question)
    return (shelf and shelf.get("diagnosis", Diagnosis)) or study(trace, question).diagnosis


def study(trace: Trace, question: Question) -> Study:
    shelf = _shelf(trace, question)
    if (
        shelf
        and (found := shelf.get("diagnosis", Diagnosis))
        and (shares := shelf.get("shares", tuple[Share, ...]))
    ):
        return Study(question, found, selection(trace, question), shares)
    try:
        done = _study(trace, question)
    except _RowsExpiredError:
        assert isinstance(trace.source, StoredWindow)
        trace.source.forget()
        return _study(trace, question)
    if shelf:
        shares_too = {"shares": done.shares} if len(done.shares) <= _MOST_SHARES_KEPT else {}
        shelf.put(**shares_too, diagnosis=done.diagnosis)
    return done


def ledger(
    trace: Trace, question: Question, replica: str | None = None, around_ns: int | None = None
) -> Ledger:
    """Single requests: all the selected ones, or at least those of one replica around one moment."""
    if replica is None:
        return build_ledger(trace.rows, select(trace.rows, question), question)
    with _reading(trace) as (source, _):
        selected = select(source.outline(), question)
        own = [shard for shard in shards_of(selected, source.has_gaps) if shard.replica == replica]
        if not own:
            raise NoDataError(f"No selected request has the replica {replica!r}; choose another.")
        before = [shard for shard in own if (shard.stretch.since_ns or 0) <= (around_ns or 0)]
        return _ledger(source, (before or own[:1])[-1], selected.scope, question)


def ledgers(trace: Trace, question: Question) -> Iterator[Ledger]:
    """All the selected requests. Many come a shard at a time, so that only one is ever in memory."""
    with _reading(trace) as (source, _):
        rows = source.outline()
        selected = select(rows, question)
        shards = shards_of(selected, source.has_gaps)
        if isinstance(source, InMemory) and all(shard.stretch == Window() for shard in shards):
            yield build_ledger(rows, selected, question)
        else:
            yield from (_ledger(source, shard, selected.scope, question) for shard in shards)


@contextmanager
def _reading(trace: Trace) -> Iterator[tuple[Source, Crew]]:
    with crew_for(trace.cluster) as crew:
        if isinstance(trace.source, StoredWindow) and trace.source.large:
            with trace.source.in_pieces(crew) as source:
                yield source, crew
        else:
            yield InMemory(trace.rows), crew


def _shelf(trace: Trace, question: Question) -> Shelf | None:
    return Shelf.of(trace.source, question) if isinstance(trace.source, StoredWindow) else None


def _study(trace: Trace, question: Question) -> Study:
    with _reading(trace) as (source, crew):
        rows = source.outline()
        selected = select(rows, question)
        cuts, gaps, shares = Cuts.of(selected, question.percentile), Gaps(), list[Share]()

        def work(shard: Shard) -> tuple[Share | None, Gaps]:
            return crew.run(_share, source.piece(shard), question, cuts, shard.stretch)

        # Without the metric there is no tail, and the summary says why.
        shards = shards_of(selected, source.has_gaps) if question.metric in cuts.tail_ms else []
        for share, more in crew.map(work, shards):
            shares = lightened([*shares, share]) if share else shares
            gaps += more
    summed = summarize(rows, selected, question, gaps)
    counted = sum(share.total.count for share in shares)
    if counted != (summed.metrics.e2e_ms.count if summed.metrics.e2e_ms else 0):
        raise _RowsExpiredError("The window's oldest requests expired while it was read; start it later.")
    return conclude(question, selected, summed, sorted(shares, key=lambda share: share.model.replica))


def _share(piece: Piece, question: Question, cuts: Cuts, stretch: Window) -> tuple[Share | None, Gaps]:
    here = InMemory(piece.rows())
    return share_of(here.whole, question, cuts, stretch), _gaps(
        here, cuts.scope, stretch
    ) if here.has_gaps else Gaps()


def _gaps(piece: Piece, scope: Scope, stretch: Window) -> Gaps:
    rows = piece.rows()
    selected = select_piece(rows, scope, stretch)
    return Gaps.of(selected.everything, selected.chosen, rows.steps)


def _ledger(source: Source, shard: Shard, scope: Scope, question: Question) -> Ledger:
    rows = source.piece(shard).rows()
    return build_ledger(rows, select_piece(rows, scope, shard.stretch), question)
