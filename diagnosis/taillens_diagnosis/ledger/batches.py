"""Mixed batches: the stretches in which long requests did harm, and who sent those requests."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from taillens_diagnosis.arrays import Ints, Mask, mask
from taillens_diagnosis.intervals import union
from taillens_diagnosis.ledger.ledger import Ledger
from taillens_diagnosis.ledger.replica import Account, ReplicaLedger
from taillens_diagnosis.results import CulpritGroup, MixedBatch

MOST_BATCHES = 1000
_HURT_STEPS = 5  # a shorter delay is within the replay's noise, and nobody feels it
_GROUPS = 3  # for each attribute


def mixed_batches(ledger: Ledger) -> tuple[MixedBatch, ...]:
    """Worst first."""
    found = [
        batch
        for replica, rows in ledger.each()
        if replica.account
        for batch in _batches(replica, replica.account, ledger.selection.chosen[rows])
    ]
    return tuple(sorted(found, key=lambda batch: (-batch.delay_ms, batch.start_ns))[:MOST_BATCHES])


def _batches(replica: ReplicaLedger, account: Account, chosen: Mask) -> Iterator[MixedBatch]:
    model, holds, blame = account.model, account.exposure.holds, account.blame
    trace = model.scene.trace
    spans = pd.DataFrame({"start": holds.start, "end": holds.end}).groupby(holds.culprit)
    start, end = spans["start"].min(), spans["end"].max()
    # Static batches follow each other without a gap, and must not merge for that.
    stretches = union(start.to_numpy(), np.maximum(end.to_numpy() - trace.step / 2, start.to_numpy() + 1e-9))
    stretch_of = np.zeros(len(trace), dtype=np.int64)
    stretch_of[start.index] = stretches.index(start.to_numpy())

    pairs = pd.DataFrame({"stretch": stretch_of[blame.culprit], **vars(blame)})[
        chosen[trace.row[blame.victim]]
    ]
    felt = pairs.groupby(["stretch", "victim"])["delay"].transform("sum") >= _HURT_STEPS * trace.step
    pairs = pairs[felt]
    worst = pairs.groupby("stretch")["delay"].sum().nlargest(MOST_BATCHES).index
    pairs = pairs[pairs["stretch"].isin(worst)].sort_values("stretch", kind="stable")
    stretch, victim, culprit = (
        pairs[name].to_numpy(dtype=np.int64) for name in ("stretch", "victim", "culprit")
    )
    delay_ms = pairs["delay"].to_numpy() * trace.clock.unit_ms
    ids = replica.traffic.table["request_id"].combine_chunks()

    for part in np.split(np.arange(len(pairs)), np.flatnonzero(np.diff(stretch)) + 1) if len(pairs) else ():
        (short, delays), (long, _) = (_ranked(who[part], delay_ms[part]) for who in (victim, culprit))
        yield MixedBatch(
            evidence=replica.evidence,
            kind="static" if model.batches else "prefill",
            replica=replica.name,
            start_ns=trace.clock.epoch_ns(start[long].min()),
            end_ns=trace.clock.epoch_ns(end[long].max()),
            long=tuple(ids.take(trace.row[long]).to_pylist()),
            short=tuple(ids.take(trace.row[short]).to_pylist()),
            delays_ms=tuple(delays),
            delay_ms=sum(delays),
            longest_prompt_tokens=int(trace.prompt[long].max()),
            longest_output_tokens=int(trace.output[long].max()),
            idle_share=model.batches.idle_share(trace, long[0]) if model.batches else None,
        )


def _ranked(who: Ints, delay: np.ndarray) -> tuple[Ints, list[float]]:
    each, index = np.unique(who, return_inverse=True)
    sums = np.bincount(index, delay)
    order = np.argsort(-sums, kind="stable")
    return each[order], sums[order].tolist()


def culprit_groups(ledger: Ledger) -> tuple[CulpritGroup, ...]:
    """For each attribute, the values whose requests caused most delay. The most telling come first."""
    blame, traffic = ledger.blame(), ledger.traffic
    culprits, index = np.unique(blame.culprit, return_inverse=True)
    delay = np.bincount(index, blame.delay)
    guilty = traffic.take(culprits)
    keys = pc.unique(guilty.table["attributes"].combine_chunks().keys).to_pylist() if len(culprits) else []
    groups = []
    for key in sorted(keys):
        caused = (
            pd.Series(delay)
            .groupby(guilty.attribute(key).to_numpy(zero_copy_only=False))
            .agg(["sum", "size"])
        )
        everyone = traffic.attribute(key)
        for value, row in caused.nlargest(_GROUPS, "sum").iterrows():
            share = float(mask(pc.equal(everyone, value)).mean())
            groups.append(
                CulpritGroup(
                    key,
                    str(value),
                    int(row["size"]),
                    float(row["sum"]),
                    float(row["sum"] / delay.sum()),
                    share,
                )
            )
    # An attribute that all requests share, or that each has its own of, points at nobody.
    telling = [
        group
        for group in groups
        if group.share_of_requests < 1 and group.share_of_requests * len(traffic) > 1.5
    ]
    return tuple(sorted(telling, key=lambda group: group.share_of_requests - group.share_of_delay))
