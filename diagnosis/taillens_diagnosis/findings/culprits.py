"""Who the long requests were: how long, and which attributes they share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from taillens_data.tables import MAX_TOKENS_KEYS
from taillens_diagnosis.core.arrays import Mask
from taillens_diagnosis.core.results import CulpritGroup
from taillens_diagnosis.findings.record import LedgerRecord
from taillens_diagnosis.ledger.blame import Culprits

_GROUPS = 3  # for each attribute
_DOMINANT = 0.6  # of the delay, for one value to count even if few culprits have it
_MOST_VALUES = 5000  # in one tally; the rarest go, and most of those are ids


@dataclass(frozen=True)
class Tally:
    """Keyed by attribute and value."""

    requests: int
    delay_ms: float
    by_value: dict[tuple[str, str], tuple[int, int, float]]  # requests, culprits and their delay


def culprits_of(record: LedgerRecord, victims: Mask) -> Culprits:
    delay, columns = record.caused_ms(victims), record.columns
    rows = np.flatnonzero(delay > 0)
    return Culprits(columns.long_prompt[rows], columns.long_tokens[rows].astype(np.float64), delay[rows])


def tally(record: LedgerRecord, chosen: Mask) -> Tally:
    """Of the selected requests, and of any others that delayed them."""
    delay = record.caused_ms(chosen)
    counted, culprits = chosen | (delay > 0), np.flatnonzero(delay > 0)
    found: list[tuple[tuple[str, str], tuple[int, int, float]]] = []
    for key in record.traffic.attribute_keys:
        if key in MAX_TOKENS_KEYS:  # a few culprits often share one by chance, and it names no sender
            continue
        codes, values = record.traffic.attribute_codes(key)
        requests, delayers, caused = (
            np.bincount(codes[who] + 1, weights, len(values) + 1)[1:]
            for who, weights in ((counted, None), (culprits, None), (culprits, delay[culprits]))
        )
        commonest = np.lexsort((-caused, -requests))[: min(np.count_nonzero(requests), _MOST_VALUES)]
        sums = zip(*(each[commonest].tolist() for each in (requests, delayers, caused)), strict=True)
        found += zip(((key, values[code]) for code in commonest.tolist()), sums, strict=True)
    if len(found) > _MOST_VALUES:
        found.sort(key=lambda each: (-each[1][0], -each[1][2], each[0][1]))
    return Tally(int(counted.sum()), float(delay.sum()), dict(found[:_MOST_VALUES]))


def culprit_groups(tallies: Sequence[Tally]) -> tuple[CulpritGroup, ...]:
    """For each attribute, the values whose requests caused most delay. The most telling come first."""
    everyone, all_delay = sum(each.requests for each in tallies), sum(each.delay_ms for each in tallies)
    groups = []
    for name in sorted({name for each in tallies for name, sums in each.by_value.items() if sums[1]}):
        found = [each.by_value[name] for each in tallies if name in each.by_value]
        requests, culprits, delay = map(sum, zip(*found, strict=True))
        # An attribute that all requests share, or that each has its own of, identifies nothing.
        if 1 < requests < everyone:
            groups.append(CulpritGroup(*name, culprits, delay, delay / all_delay, requests / everyone))
    worst = []
    for attribute in sorted({group.attribute for group in groups}):
        own = sorted(
            (group for group in groups if group.attribute == attribute), key=lambda group: -group.delay_ms
        )
        # Nor does one whose value differs from culprit to culprit, as a length does.
        if own[0].share_of_delay >= _DOMINANT or sum(group.culprits for group in own) >= 2 * len(own):
            worst += own[:_GROUPS]
    return tuple(sorted(worst, key=lambda group: group.share_of_requests - group.share_of_delay))
