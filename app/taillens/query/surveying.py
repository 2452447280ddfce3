"""Reads what `findings.survey` needs of a fleet, between the first pass and the shards."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from taillens.query.dataset import Dataset, Scan, ShardRows
from taillens_data.tables import Boundary
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.survey import (
    Survey,
    long_prefills,
    own_past,
    shards_for_past,
    shards_to_fit,
    shared_by,
    speed_of,
    turns_of,
)
from taillens_diagnosis.fit.speed import Speed
from taillens_diagnosis.ledger.peers import NO_PEERS, Peers
from taillens_diagnosis.measure import shards as sharding
from taillens_diagnosis.measure.peer_groups import (
    PeerGroup,
    example_arrivals_ns,
    peer_groups,
)
from taillens_diagnosis.measure.routing import HotStretch, hot_stretches
from taillens_diagnosis.measure.selection import Selection, arriving
from taillens_diagnosis.measure.shards import Shard, stretches_of
from taillens_diagnosis.measure.short_lived import FEWEST_REQUESTS
from taillens_diagnosis.measure.turns import MovedTurns, Turns, moved_turns

_FIRST_READ = 3  # replicas: if no session moves among the busiest, the rest are not read for theirs
_BEFORE_NS = 1800 * 10**9  # a session's last turn, or the start of uneven routing, is looked for so far back


def survey(dataset: Dataset, scan: Scan, selected: Selection, options: AnalysisOptions) -> Survey:
    """Of all the replicas, selected or not, so that no filter hides a peer."""
    return survey_traffic(survey_speeds(dataset, scan, selected, options, {}), scan, selected, None)


def survey_speeds(
    dataset: Dataset, scan: Scan, selected: Selection, options: AnalysisOptions, known: Mapping[str, Speed]
) -> Survey:
    """The peer groups, and what is usual in each. A replica whose speed is `known` is not fitted."""
    traffic, shared, past = selected.everything, dict[str, Peers](), dict[str, Peers]()
    rows, groups = traffic.rows_by_replica, []
    if len(rows) > 1:
        groups = peer_groups(traffic, Traffic.of(dataset.requests_at(example_arrivals_ns(traffic))))

    def fit(shard: Shard) -> Speed | None:
        return known.get(shard.replica) or scan.executor.run(_speed, scan.shard(shard), options)

    def speeds(shards: Sequence[Shard]) -> list[Speed]:
        return list(filter(None, scan.executor.map(fit, shards)))

    for group in _compared(groups, selected):
        shared |= dict.fromkeys(group.rows, shared_by(group, speeds(shards_to_fit(traffic, group))))
    # A replica's shards start their fits from its usual speed, and only that shows one to be slow throughout.
    for alike in [group.rows for group in groups] or [rows]:
        names = [
            name
            for name, own in alike.items()
            if len(own) > sharding.MOST_REQUESTS and selected.chosen[own].any()
        ]
        surveyed = any(name in known or shared.get(name, NO_PEERS).speeds for name in names)
        if names and not surveyed and (found := speeds(shards_for_past(traffic, names))):
            past |= dict.fromkeys(names, own_past(found, hits_inferred=True))
    return Survey(groups, shared, past=past)


def survey_traffic(fleet: Survey, scan: Scan, selected: Selection, since_ns: int | None) -> Survey:
    """Adds what the routing and the peers' prompts mean for the shards from `since_ns` on."""
    traffic, shared = selected.everything, dict(fleet.shared)
    hot, moved = dict[str, tuple[HotStretch, ...]](), dict[str, MovedTurns]()
    start_ns = since_ns and since_ns - _BEFORE_NS
    recent = arriving(traffic, start_ns, None)
    for whole in _compared(fleet.groups, selected):
        rows = whole.rows
        if start_ns is not None:
            rows = {name: own for name, every in rows.items() if len(own := every[recent[every]])}
        if len(rows) > 1:
            group = replace(whole, rows=rows)
            prefills = long_prefills(selected, group)
            shared |= {name: replace(shared[name], prefills=prefills) for name in rows}
            hot |= hot_stretches(traffic, group)
            moved |= _moved_turns(scan, selected, group, start_ns) if group.has_sessions else {}
    return replace(fleet, shared=shared, hot=hot, moved=moved)


def _compared(groups: Sequence[PeerGroup], selected: Selection) -> Iterator[PeerGroup]:
    for group in groups:
        wanted = any(np.any(selected.chosen[own]) for own in group.rows.values())
        if wanted and len(group.rows) > 1 and selected.boundary is Boundary.SERVER:
            yield group


def _moved_turns(
    scan: Scan, selected: Selection, group: PeerGroup, start_ns: int | None
) -> dict[str, MovedTurns]:
    def of_replica(name: str) -> Turns:
        shards = stretches_of(name, group.rows[name], selected.everything, scan.has_gaps)
        cut = (replace(each, start_ns=each.start_ns or start_ns) for each in shards)
        return Turns.concat([scan.executor.run(_turns, scan.shard(each), each.stretch) for each in cut])

    def read(names: Sequence[str]) -> dict[str, Turns]:
        return dict(zip(names, scan.executor.map(of_replica, names), strict=True))

    fitted = (name for name, own in group.rows.items() if len(own) >= FEWEST_REQUESTS)
    names = sorted(fitted, key=lambda name: -len(group.rows[name]))
    first = read(names[:_FIRST_READ])
    return moved_turns(first | read(names[_FIRST_READ:])) if moved_turns(first) else {}


def _speed(read: ShardRows, options: AnalysisOptions) -> Speed | None:
    return speed_of(read(), options)


def _turns(read: ShardRows, stretch: Window) -> Turns:
    return turns_of(read(), stretch)
