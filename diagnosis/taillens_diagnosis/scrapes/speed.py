"""Stalls and slow steps: time that the engine's work does not account for."""

import math

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Mask, true_ranges
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.thresholds import QUICK, SLOW, STALL_STEPS
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.scrapes.account import Account
from taillens_diagnosis.scrapes.history import ratio
from taillens_diagnosis.scrapes.load import MIN_INTERVALS, SMOOTHING_S, Load, quantile
from taillens_diagnosis.scrapes.peers import MOST_PEERS, PeerLoads
from taillens_diagnosis.scrapes.queueing import PILED

STALL_S = 0.25  # a shorter gap can be one full step
NEXT_EDGE = 2.5  # times the lower edge of a bucket of gaps, at most
_SILENT = 0.7  # of an interval without a step: slow steps would have to take over three times as long
_COINCIDING = 6  # ordinary prompts that chance can put in one step
# Prompt tokens may cost this many times the estimate. Only time beyond that is a stall or slow steps.
_MARGIN = 1.5
_SLOWER_ONCE = 1.5  # times as long, where only one figure shows it
_LASTING_S = SMOOTHING_S + 1.5  # that steps must stay slow: one late scrape disturbs less time than this
_BATCH_EXPONENT = 0.6  # a step grows with the output rate at most to this power, as on a mixture of experts
_MOST_REFERENCES = 40  # intervals: each is compared with every interval of every peer
_FULL_CACHE_STEPS = 8  # reading a full KV cache takes at most this many times as long as the weights


def longest_gaps(load: Load) -> Floats:
    """In each interval, a time for which most running requests got no token. A lower bound."""
    history = load.history
    gaps = np.zeros(len(history.seconds))
    if histogram := history.histograms.get(Signal.ITL_BUCKET):
        at_least = np.cumsum(histogram.counts[:, ::-1], axis=1)[:, ::-1]
        # Live scrapes keep a histogram only now and then, which spreads a gap over several intervals.
        at_least = np.stack(
            [history.around(each, 3 * SMOOTHING_S) * (each > 0) for each in at_least.T], axis=1
        )
        most = np.maximum(load.rate(load.running_s) / 4, 1)
        gaps = (histogram.lower_edges * (at_least >= most[:, None])).max(axis=1)
        # A preempted request stands still too.
        gaps *= ~load.near(history.gained(Signal.PREEMPTIONS) > 0)
    if Signal.STEPS in history.counters or Signal.ITL_COUNT in history.counters:
        stepping = history.gained(Signal.STEPS) * load.usual_step
        stepping = stepping if Signal.STEPS in history.counters else np.where(load.decoded > 0, np.inf, 0)
        full = load.decoded >= history.gained(Signal.STEPS) * np.minimum(load.in_flight[1:], 2)
        idle = history.seconds - stepping - np.nan_to_num(load.token_s) * load.computed
        silent = load.had_work & full & (idle >= _SILENT * history.seconds)
        for first, stop in zip(*true_ranges(silent), strict=True):
            if stop - first <= 2 or not load.decoded[first + 1 : stop - 1].any():
                gaps[first:stop] = np.maximum(gaps[first:stop], idle[first:stop].sum())
    return gaps * history.unbroken * (gaps >= max(STALL_S, STALL_STEPS * np.nan_to_num(load.usual_step)))


def behind_prefills(load: Load, gaps: Floats) -> Mask:
    """The gaps in which first tokens kept coming: the engine ran, but only prefilled, as SGLang may.

    Those prompts may be counted only much later, so that their work does not show at the time.
    """
    history, found = load.history, np.zeros(len(gaps), dtype=np.bool_)
    if Signal.TTFT_COUNT not in history.counters:
        return found
    without_s = np.zeros(len(gaps))
    for first, stop in zip(*true_ranges(load.admitted == 0), strict=True):
        without_s[first:stop] = history.seconds[first:stop].sum()
    ends_s = 2 * history.spacing_s  # a pause may cover only a part of its first and last intervals
    for first, stop in zip(*true_ranges(gaps > ends_s), strict=True):
        gap_s = gaps[first:stop].max()
        since, earliest = (max(first - math.ceil(k * gap_s / history.spacing_s), 0) for k in (1, NEXT_EDGE))
        found[since:stop] |= without_s[earliest:stop].max() + ends_s < gap_s
    return found


def take_stalls(account: Account, gaps: Floats) -> None:
    """A gap between tokens is a stall if it is longer than the prefill that could lie in it.

    That is several ordinary prompts, or one if the interval also lacks steps, and any extra tokens near it.
    """
    load, history = account.load, account.load.history
    usual = load.local_median(load.rate(load.computed)) * history.seconds
    reach_s = max(2 * load.lifetime_s, 2 * history.spacing_s)
    extra = np.maximum(np.maximum(history.around(load.computed - usual, reach_s), load.computed - usual), 0)
    if load.counts_tokens_late and Signal.COMPUTED_TOKENS not in history.counters:
        extra += 2 * load.usual_prompt * np.sqrt(history.around(load.admitted, reach_s))
    histograms = history.histograms
    if prompts := histograms.get(Signal.COMPUTED_BUCKET) or histograms.get(Signal.PROMPT_BUCKET):
        seen = np.stack([load.near(each > 0) for each in prompts.counts.T], axis=1)
        extra = np.maximum(extra, (np.minimum(prompts.edges, 2 * prompts.lower_edges) * seen).max(axis=1))
    prefill_s = np.nan_to_num(load.token_s) * load.computed
    pace = load.local_median(load.pace)
    missing = np.nan_to_num(history.seconds * (1 - pace / account.step) - prefill_s)
    coinciding = np.where(missing >= gaps / 2, 1, _COINCIDING)
    prefill = _MARGIN * np.nan_to_num(load.token_s) * (coinciding * load.usual_prompt + extra)
    # Under a heavy load, the usual flow of prompts fills a share of any long step too.
    stalled = gaps > prefill + 2 * np.nan_to_num(load.rate(prefill_s) * np.minimum(load.step, gaps))
    pause_s, pauses = np.zeros((2, len(gaps)))
    for first, stop in zip(*true_ranges(stalled), strict=True):
        pauses[first:stop] = 1 / (stop - first)
        longest_s = gaps[first:stop].max()
        paused_s = np.clip(missing[first:stop].sum(), longest_s, NEXT_EDGE * longest_s)
        pause_s[first:stop] = paused_s / (stop - first)
    if stalled.any():
        longest = duration(1000 * gaps[stalled].max())
        evidence = f"no token came for {longest} or more while requests ran, and no prefill explains it"
        account.take_pauses(Cause.STALL, pause_s, pauses, evidence)


def slowdown(load: Load, group: PeerLoads, gaps: Floats) -> tuple[Floats, Floats]:
    """How many times as long a step takes as at its own quicker times, and as on its peers. Pauses aside."""
    pace = load.without_prefill(load.step_over(SMOOTHING_S, without=gaps >= STALL_STEPS * load.step))
    enough = len(pace) >= MIN_INTERVALS
    return pace / _expected(load, load) if enough else pace * np.nan, pace / _expected_of_peers(load, group)


def take_slow_steps(account: Account, group: PeerLoads, own: Floats, peers: Floats) -> None:
    load, history = account.load, account.load.history
    slower = np.fmax(own, peers)
    # Steps that a backlog made long stay so until it has drained.
    backlog = load.in_flight[:-1] > PILED * (load.local_median(load.in_flight)[:-1] + 1)
    surge, earlier = history.near(load.surge, SMOOTHING_S), round(SMOOTHING_S / history.spacing_s)
    slow = np.zeros(len(slower), dtype=np.bool_)
    for first, stop in zip(*true_ranges(slower >= SLOW), strict=True):
        after_backlog = first > 0 and (
            surge[first] or backlog[max(first - earlier + 1, 0) if earlier else first]
        )
        confirmed = stop - first > 1 or slower[first] >= _SLOWER_ONCE
        slow[first:stop] = history.seconds[first:stop].sum() >= _LASTING_S and not after_backlog
        slow[first:stop] &= confirmed and not _prompts_grew(load, first, stop)
    if not slow.any():
        return
    times = quantile(slower[slow], 0.5)
    throughout = quantile((peers / own)[slow], 0.5) >= SLOW or np.isnan(own).all()
    where = "on its peers" if throughout else "at other times"
    evidence = f"a step took about {times:.1f} times as long as {where}, for no more work"
    usual = np.fmin(np.fmin(load.usual_step, group.quickest_half_step(load)), load.step / slower)
    account.take(Cause.SLOW_STEPS, load.near(slow), evidence, usual)


def _prompts_grew(load: Load, first: int, stop: int) -> bool:
    """Where a request's tokens are counted at its end, those of a long interval show only after it."""
    if not load.counts_tokens_late or Signal.COMPUTED_TOKENS in load.history.counters:
        return False
    until = stop + max(stop - first, 2)
    return bool(load.computed[first:until].sum() > 2 * load.usual_prompt * load.prompts[first:until].sum())


def take_slow_prefills(account: Account, group: PeerLoads) -> None:
    """Against peers with like prompts, and for no more of them: a busy replica's token time errs upwards."""
    load = account.load
    peers = [each for each in group.loads if each is not load and each.token_s]
    if not peers:
        return
    own, *theirs = (
        (e.token_s, e.usual_prompt, e.computed.sum() / e.history.seconds.sum()) for e in (load, *peers)
    )
    times, longer, busier = own / np.median(theirs, axis=0)
    if times >= _SLOWER_ONCE and max(longer, 1 / longer, busier) < SLOW:
        evidence = f"a prompt token took about {times:.1f} times as long as on its peers, for no more work"
        account.take_slower(Cause.SLOW_STEPS, times, evidence)


def slower_than(load: Load, reference: Load) -> Floats:
    """In each interval, how many times as long a step takes, at the least, for the same work."""
    return load.pace / _expected(load, reference)


def _expected_of_peers(load: Load, group: PeerLoads) -> Floats:
    """It takes a majority, since a fleet can hold a few quicker GPUs."""
    others = [each for each in group.loads if each is not load]
    others = others[:: len(others) // MOST_PEERS + 1]
    if not others:
        return np.full(len(load.step), np.nan)
    expected = np.sort([_expected(load, each) for each in others], axis=0)
    timed = (~np.isnan(expected)).sum(axis=0)
    return np.asarray(expected[np.minimum((timed + 1) // 2, np.maximum(timed - 1, 0)), np.arange(len(timed))])


def _expected(load: Load, reference: Load) -> Floats:
    """What the reference's quicker intervals would take at each of these loads, at the very most."""
    pace = reference.step / (1 + load.steps_per_token * reference.rate(reference.computed) * reference.step)
    timed = np.flatnonzero((pace > 0) & (reference.rate(reference.decoded) > 0))
    if not len(timed := timed[:: len(timed) // _MOST_REFERENCES + 1]):
        return np.full(len(load.step), np.nan)

    def times(measure: Floats, theirs: Floats) -> Floats:
        return np.asarray(np.fmax(np.divide.outer(measure, np.fmax(theirs[timed], 1e-9)), 1))

    tokens = times(load.rate(load.decoded), reference.rate(reference.decoded)) ** _BATCH_EXPONENT
    (usage, context), (their_usage, their_context) = _context(load), _context(reference)
    longer = np.minimum(times(context, their_context), times(usage, their_usage))
    more = np.subtract.outer(load.rate(load.computed), reference.rate(reference.computed)[timed])
    doubt = (_MARGIN - 1) * load.steps_per_token * np.abs(more) * pace[timed]
    return np.asarray(np.quantile(pace[timed] * tokens * longer * (1 + doubt), QUICK, axis=1))


def _context(load: Load) -> tuple[Floats, Floats]:
    """Two bounds on how a step grows with the KV cache that it reads: in all, and for each request."""
    history = load.history
    usage, running = (
        load.rate(history.gauge(e)[1:] * history.seconds) for e in (Signal.KV_USAGE, Signal.RUNNING)
    )
    return 1 + _FULL_CACHE_STEPS * usage, ratio(usage, running)
