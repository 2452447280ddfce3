"""Plays recorded requests through the rules, on their own clock."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from taillens_diagnosis.alerts.rounds import Round
from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.slots import SLOT_NS, slots_in
from taillens_diagnosis.alerts.states import Alert
from taillens_diagnosis.alerts.tally import end_slots
from taillens_diagnosis.core.options import EXPORT_DELAY_NS
from taillens_diagnosis.core.traffic import Traffic

Diagnose = Callable[[int], Round]  # makes the round of a time

_CHUNK = slots_in(600)
_MARGIN = slots_in(30)
_ROUND = slots_in(60)  # half as often as in a server, since each is a diagnosis


def play(
    rule_engine: RuleEngine,
    pieces: Iterable[pa.Table],
    interval_s: float,
    static: bool = False,
    diagnose: Diagnose | None = None,
) -> Iterator[tuple[int, list[Alert]]]:
    """Each pass at which something changed, with the time at which a server would have made it.

    The pieces are requests with arrival times, in order of time. At the end the clock runs on until
    what is pending has fired, but not so long that the end of the recording counts as silence.
    Without `diagnose`, the rules that read a round do not judge.
    """
    step, played = slots_in(interval_s), None

    def passes(first: int, stop: int) -> Iterator[tuple[int, list[Alert]]]:
        for slot in range(first + -first % step, stop, step):
            if changed := _pass(rule_engine, (slot + 1) * SLOT_NS - 1, step, diagnose):
                yield (slot + 1) * SLOT_NS + EXPORT_DELAY_NS, changed

    for requests, first, stop in _chunks(pieces):
        if played is not None and first > played:
            yield from passes(played, min(first, played + slots_in(2 * 3600)))
        rule_engine.history.add(requests, first, stop, None, static)
        yield from passes(first, stop)
        played = stop
    if played is not None:
        longest_hold = max((rule.for_s for rule in rule_engine.rules), default=0)
        yield from passes(played, played + slots_in(min(longest_hold, 40)) + step)


def play_scrapes(
    rule_engine: RuleEngine, since_ns: int, until_ns: int, interval_s: float, diagnose: Diagnose
) -> Iterator[tuple[int, list[Alert]]]:
    """As `play`, for a recording without requests."""
    step = slots_in(interval_s)
    for now_ns in range(since_ns, until_ns + 1, step * SLOT_NS):
        if changed := _pass(rule_engine, now_ns, step, diagnose):
            yield now_ns, changed


def _pass(rule_engine: RuleEngine, now_ns: int, step: int, diagnose: Diagnose | None) -> list[Alert]:
    if diagnose and rule_engine.rounds.wanted and now_ns // SLOT_NS % _ROUND < step:
        rule_engine.rounds.judge(diagnose(now_ns))
    return rule_engine.evaluate(now_ns)


def _chunks(pieces: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, int, int]]:
    """Ten minutes of slots at a time, with the requests that ended around them."""
    waiting, done = None, 0
    upcoming = iter(pieces)
    piece = next(upcoming, None)
    while piece is not None:
        table, piece = piece if waiting is None else pa.concat_tables([waiting, piece]), next(upcoming, None)
        slots = end_slots(Traffic.of(table))
        order = np.argsort(slots, kind="stable")
        slots = slots[order]
        # The next piece may still add to the slots in which it begins.
        end = int(slots[-1]) + 1 if piece is None else Traffic.of(piece).origin_ns // SLOT_NS - _MARGIN
        while (at := int(np.searchsorted(slots, done))) < len(slots) and (first := int(slots[at])) < end:
            done = min(first + _CHUNK, end)
            low, high = np.searchsorted(slots, [first - _MARGIN, done + _MARGIN])
            yield table.take(order[low:high]), first, done
        waiting = table.take(order[np.searchsorted(slots, done - _MARGIN) :])
