"""Builds one partition of the ledger: every replica's requests that arrived in one interval."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.gateways import GATEWAY_COLUMNS, unserved, with_gateway_columns
from taillens_data.tables import GATEWAY_CALLS, REQUESTS, TENANT_KEYS, Part, Rows
from taillens_data.window import Window
from taillens_diagnosis.core.arrays import Mask, floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import ReplicaModel
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.speed import Speed, pace_ms
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.ledger.halves import is_split, with_prefill_columns
from taillens_diagnosis.ledger.peers import Peers
from taillens_diagnosis.ledger.replica import ReplicaLedger, replica_ledgers
from taillens_diagnosis.measure.metrics import has_gaps
from taillens_diagnosis.measure.selection import Scope, arriving, sides
from taillens_diagnosis.measure.shards import Shard, shards_of
from taillens_diagnosis.simulator.engine import LIMITS, NO_SLOWDOWN
from taillens_diagnosis.simulator.router import infer_routing
from taillens_diagnosis.simulator.workload import Workload
from taillens_diagnosis.table import replays
from taillens_diagnosis.table.columns import CAUSE_COLUMNS, LEDGER, ledger_columns
from taillens_diagnosis.table.describe import describe
from taillens_diagnosis.table.survey import Map, Survey, survey
from taillens_diagnosis.whatif.pools import whole_case
from taillens_diagnosis.whatif.replay_case import PrefillPool, ReplayCase, replay_case

_GATEWAY = zip(GATEWAY_COLUMNS, (pa.int64(), pa.string()), strict=True)
SCHEMA = pa.schema([*REQUESTS, *_GATEWAY, *LEDGER])
_MOST_FITS = 2**20  # of a partition; their keys count on from its first minute times this


@dataclass(frozen=True)
class Fit:
    """What was learned of one replica's engine, over one shard or one side of a change in its settings."""

    key: int  # the ledger's column `fit`
    model: ReplicaModel
    served_model: str | None
    engine: str | None
    engine_version: str | None
    unmodelled: str | None  # why there is no model
    undecided: str | None  # what the evidence leaves open, and what would settle it
    speed: Speed | None
    step_ms: float
    causes: tuple[str, ...]  # the ledger's columns in which it has any time
    case: ReplayCase | None  # without its requests, which are in `Tables.replays`
    pool: str | None  # "prefill" or "decode", in a disaggregated deployment
    upstream: Mapping[Cause, int]  # for the faults that its requests met mostly in prefill, that fit's key


@dataclass(frozen=True)
class Partition:
    interval: Window
    fits: tuple[Fit, ...]
    peer_groups: Mapping[str, str]  # of each replica
    attributes: tuple[str, ...]  # the keys that any request has
    boundaries: tuple[str, ...]
    has_gaps: bool
    options: AnalysisOptions  # that it was fitted with
    past: Mapping[str, Peers]  # the usual state of the replicas that were slower or colder than that


class Tables(NamedTuple):
    ledger: pa.Table  # the requests that arrived in the interval
    context: pa.Table  # those before and after it that ran beside them, as each fit saw them
    replays: pa.Table
    refused: pa.Table  # the calls that failed at a gateway, and that no engine reported


EMPTY = Tables(*(each.empty_table() for each in (SCHEMA, SCHEMA, replays.SCHEMA, GATEWAY_CALLS)))


@dataclass(frozen=True)
class Builder:
    """`rows` are joined, and reach a margin beyond the interval."""

    rows: Rows
    options: AnalysisOptions
    interval: Window = field(default_factory=Window)
    past: Mapping[str, Peers] = field(default_factory=dict)
    map: Map = map
    steps_of: Callable[[Shard], pa.Table] | None = None  # where there are too many to hold in `rows`

    @cached_property
    def _sides(self) -> tuple[Traffic, Traffic | None]:
        traffic, clients = sides(self.rows.requests)
        if self._prefilled:
            table = with_prefill_columns(traffic.table, self.rows.prefill_halves, self._prefilled[1].ledger)
            traffic = Traffic(table, traffic.origin_ns)
        return self._with_gateway(traffic), None if clients is None else self._with_gateway(clients)

    @cached_property
    def _prefill_pool(self) -> "Builder":
        rows, halves = self.rows, self.rows.prefill_halves
        rows = replace(rows, requests=halves, prefill_halves=halves[:0], gateway_calls=rows.gateway_calls[:0])
        # The settings that are stated of a run are its decoders'.
        settings = {name: each for name, each in self.options.settings.items() if name in LIMITS[:2]}
        return replace(self, rows=rows, options=replace(self.options, settings=settings))

    @cached_property
    def _prefilled(self) -> tuple[Partition, Tables] | None:
        """A prefill pool is fitted first, as a deployment of its own."""
        return self._prefill_pool.in_memory(None) if self.rows.prefill_halves.num_rows else None

    @property
    def traffic(self) -> Traffic:
        return self._sides[0]

    @property
    def _has_gaps(self) -> bool:
        return self.steps_of is not None or has_gaps(self.rows)

    def build(self, keep: Callable[[Tables], object], wanted: Mask | None = None) -> Partition:
        """Gives `keep` the rows of one fit after another, so that it need not hold them all.

        With `wanted`, only the shards that hold one of those requests are fitted.
        """
        traffic, clients = self._sides
        fleet, work = self._plan(traffic, wanted)
        fits, first_key = list[Fit](), (self.interval.since_ns or 0) // (60 * 10**9) * _MOST_FITS
        groups, pool = {name: group.name for group in fleet.groups for name in group.rows}, None
        if self._prefilled:
            prefills, halves = self._prefilled
            keep(EMPTY._replace(context=pa.concat_tables([halves.ledger, halves.context])))
            fits, pool = [replace(each, case=None) for each in prefills.fits], _pool_of(prefills, halves)
            groups = _in_pool(groups, "decode") | _in_pool(prefills.peer_groups, "prefill")
        for fit, tables in chain.from_iterable(self.map(partial(_fit_shard, self.options, pool), work)):
            fits.append(replace(fit, key=first_key + len(fits)))
            ledger, context, replayed = (_with_key(each, fits[-1].key) for each in tables)
            keep(Tables(ledger, context, replayed, EMPTY.refused))
        calls = Traffic.of(unserved(self.rows.gateway_calls))
        refused = calls.take(_within(calls, self.interval)).table.select(GATEWAY_CALLS.names)
        keep(EMPTY._replace(refused=refused))
        if clients is not None:
            keep(EMPTY._replace(ledger=_conformed(clients.take(_within(clients, self.interval)).table, {})))
        return Partition(
            self.interval,
            tuple(fits),
            peer_groups=groups,
            attributes=tuple(traffic.attributes.commonest_first()),
            boundaries=tuple(self.rows.requests["boundary"].unique().to_pylist()),
            has_gaps=self._has_gaps,
            options=self.options,
            past=self.past,
        )

    def in_memory(self, wanted: Mask | None) -> tuple[Partition, Tables]:
        parts: list[Tables] = []
        partition = self.build(parts.append, wanted)
        return partition, Tables(*map(pa.concat_tables, zip(*parts, strict=True)))

    def replica_ledgers(self, scope: Scope, around_ns: int | None) -> Iterator[tuple[ReplicaLedger, Mask]]:
        """The models behind the selected rows, each with those that it answers for.

        With `around_ns`, only that of the selected request that arrived nearest to then.
        """
        traffic = self.traffic
        if self._prefilled and scope.window.replica not in (None, *traffic.rows_by_replica):
            yield from self._prefill_pool.replica_ledgers(scope, around_ns)
            return
        wanted = scope.selects(traffic) & _within(traffic, self.interval)
        if around_ns is not None and wanted.any():
            distance = np.nan_to_num(np.abs(traffic.arrival - (around_ns - traffic.origin_ns)))
            wanted &= distance == distance[wanted].min()
        for work in self._plan(traffic, wanted)[1]:
            for ledger, own in _replica_ledgers(self.options, work):
                if (own := own & scope.selects(ledger.traffic)).any():
                    yield ledger, own

    def _plan(self, traffic: Traffic, wanted: Mask | None) -> tuple[Survey, Iterator["_Work"]]:
        own = _within(traffic, self.interval)
        shards = shards_of(traffic, self.interval, own if wanted is None else own & wanted, self._has_gaps)
        fleet = survey(traffic, shards, self._rows_of, self.options, self.map)
        work = (
            _Work(self._rows_of(each), each, fleet.peers(each, self.past), each.replica in self.past)
            for each in shards
        )
        return fleet, work

    def _rows_of(self, shard: Shard) -> Rows:
        rows = shard.own(self.traffic, self.rows)
        return replace(rows, steps=self.steps_of(shard)) if self.steps_of else rows

    def _with_gateway(self, side: Traffic) -> Traffic:
        calls, table = self.rows.gateway_calls, side.table.combine_chunks()
        return Traffic(with_gateway_columns(table, calls) if calls.num_rows else table, side.origin_ns)


class _Work(NamedTuple):
    rows: Rows
    shard: Shard
    peers: Peers
    against_past: bool  # `peers` hold its own usual speed


def _within(traffic: Traffic, interval: Window) -> Mask:
    """Requests without a time count as the earliest."""
    own = arriving(traffic, interval.since_ns, interval.until_ns)
    return own | np.isnan(traffic.arrival) if interval.since_ns is None else own


def _replica_ledgers(options: AnalysisOptions, work: _Work) -> list[tuple[ReplicaLedger, Mask]]:
    traffic = Traffic.of(work.rows.requests)
    own = _within(traffic, work.shard.interval)
    return [(each, own & each.own) for each in replica_ledgers(work.rows, traffic, options, own, work.peers)]


def _in_pool(groups: Mapping[str, str], pool: str) -> dict[str, str]:
    several = len(set(groups.values())) > 1
    return {
        replica: f"{pool} pool, {name}" if several else f"{pool} pool" for replica, name in groups.items()
    }


def _pool_of(prefills: Partition, halves: Tables) -> PrefillPool | None:
    """Its engines are taken to be like the busiest. None if that has no model."""
    busiest = max(prefills.fits, key=lambda fit: fit.model.requests, default=None)
    if not (busiest and busiest.case):
        return None
    traffic = Traffic.of(halves.ledger.sort_by("arrival_ns"))
    load = Workload.of(traffic.arrival, *np.ones((3, len(traffic))))
    replica = np.unique(traffic.codes("replica")[0], return_inverse=True)[1]
    routing = infer_routing(load, traffic.arrival + traffic.e2e, replica)
    engine = replace(busiest.case.engine, slowdown=NO_SLOWDOWN)
    return PrefillPool(engine, len(traffic.rows_by_replica), routing, 0.0, None)


def _upstream(traffic: Traffic, columns: Mapping[str, pa.Array]) -> dict[Cause, int]:
    found, key = {}, traffic.table["prefill.fit"].fill_null(-1).to_numpy()
    keys, place = np.unique(key, return_inverse=True)
    for cause in (each for each in FAULTS if f"e2e_{each}" in columns):
        lost = np.bincount(place, np.nan_to_num(floats(traffic.table[f"prefill.e2e_{cause}"])))
        if 2 * lost.sum() > pc.sum(columns[f"e2e_{cause}"]).as_py():
            found[cause] = int(keys[lost.argmax()])
    return found


def _fit_shard(
    options: AnalysisOptions, pool: PrefillPool | None, work: _Work
) -> list[tuple[Fit, Sequence[pa.Table]]]:
    found = list[tuple[Fit, Sequence[pa.Table]]]()
    for ledger, own in _replica_ledgers(options, work):
        traffic, attribution = ledger.traffic, ledger.attribution
        columns = ledger_columns(ledger, own) | {"tenant": traffic.first_attribute(TENANT_KEYS)}
        case = replay_case(attribution.replays, traffic, work.rows.steps) if attribution else None
        model, split = describe(ledger, own), is_split(traffic)
        if case and split:
            case = whole_case(case, pool, traffic, ledger.computed_tokens) if pool else None
        fit = Fit(
            key=0,
            model=replace(model, slower_than_peers=None) if work.against_past else model,
            served_model=next(iter(traffic.tally("model")), None),
            engine=next(iter(traffic.tally("engine")), None),
            engine_version=ledger.rows.conditions.get("engine_version"),
            unmodelled=ledger.unmodelled,
            undecided=attribution.undecided if attribution else None,
            speed=attribution.replays.peers.speed if attribution else None,
            step_ms=pace_ms(traffic) or 0.0,
            causes=tuple(name for name in CAUSE_COLUMNS if name in columns),
            case=case and replays.without_requests(case),
            pool="decode" if split else "prefill" if traffic.where("part", Part.PREFILL).all() else None,
            upstream=_upstream(traffic, columns) if split else {},
        )
        replayed = np.zeros(len(traffic), dtype=np.bool_)
        replayed[case.requests.row if case else []] = True
        table = _conformed(traffic.table, columns)
        tables = _only(table, own), table.filter(replayed & ~own), replays.table_of(case, attribution)
        found.append((fit, tables))
    return found


def _conformed(requests: pa.Table, more: Mapping[str, pa.Array]) -> pa.Table:
    given = dict.fromkeys(CAUSE_COLUMNS, pa.array(np.zeros(len(requests))))
    given |= dict(zip(requests.column_names, requests.columns, strict=True)) | dict(more)
    columns = [
        given[each.name] if each.name in given else pa.nulls(len(requests), each.type) for each in SCHEMA
    ]
    return pa.table(columns, schema=SCHEMA)


def _only(table: pa.Table, rows: Mask) -> pa.Table:
    """Without a copy where they are in a row, as they are if the requests came in order."""
    first, count = int(rows.argmax()), int(rows.sum())
    return table.slice(first, count) if rows[first : first + count].all() else table.filter(rows)


def _with_key(table: pa.Table, key: int) -> pa.Table:
    return table.set_column(table.column_names.index("fit"), table.field("fit"), pa.repeat(key, len(table)))
