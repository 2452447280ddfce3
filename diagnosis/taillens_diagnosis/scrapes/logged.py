"""The causes that a log shows. It counts no requests and times steps roughly, so only large changes count."""

from collections.abc import Iterator

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Ints, Mask, true_ranges
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.scrapes.account import Account
from taillens_diagnosis.scrapes.history import lower_end, ratio
from taillens_diagnosis.scrapes.load import BUSY_BATCH, MIN_INTERVALS, Load, quantile
from taillens_diagnosis.scrapes.peers import PeerLoads
from taillens_diagnosis.scrapes.queueing import SATURATED_STEPS, piled_up, take_limits
from taillens_diagnosis.scrapes.speed import slowdown, take_slow_steps

_CHANGE = 2  # times the usual step, work or context: a healthy log's lines differ by less
_ROUNDED_AWAY = 0.005  # of the KV cache: SGLang writes any less as 0
_SLOW_S = 60  # that steps must stay slow: chance does not keep the count of running requests high for so long


def take_logged(account: Account, group: PeerLoads) -> None:
    load, history = account.load, account.load.history
    running, waiting = (lower_end(history.gauge(each)) for each in (Signal.RUNNING, Signal.WAITING))
    timed = (running >= BUSY_BATCH) | (Signal.ITL_SUM in history.counters)
    slow, quick = load.step >= _CHANGE * load.usual_step, load.step <= load.usual_step

    def times_usual(values: Floats) -> Floats:
        return values / (quantile(values[quick], 0.5) or np.finfo(float).eps)

    prompts, tokens = (times_usual(load.rate(each)) for each in (load.computed, load.decoded))
    usage = np.maximum(history.gauge(Signal.KV_USAGE), _ROUNDED_AWAY)
    context = times_usual(ratio(usage, history.gauge(Signal.RUNNING))[1:])
    compiled = compiled_while_running(load)
    account.take(Cause.STALL, compiled & slow & timed, "tokens came far more slowly while kernels compiled")
    # Prompts are counted when their prefill ends, which can be a line after the steps that it made long.
    prefilling = history.near(prompts >= _CHANGE)
    own, _ = slowdown(load, group, np.zeros(len(slow)))
    own = np.where(_lasting(load, (own >= _CHANGE) & timed & ~prefilling), own, np.nan)
    take_slow_steps(account, group, own, own * np.nan)
    take_limits(account)
    piled = piled_up(load, lower_end(load.in_flight), waiting)
    # Long prompts and slow steps pile requests up too, but with more context each, or with no more output.
    more_work = (tokens >= _CHANGE) & (context < _CHANGE)
    over = piled & more_work & (load.step >= SATURATED_STEPS * load.usual_step)
    if over.any():
        evidence = (
            f"work arrived faster than the engine can do it, with up to "
            f"{load.in_flight[1:][over].max():,.0f} requests in flight and "
            f"{duration(1000 * load.step[over].max())} between tokens, against "
            f"{duration(1000 * load.usual_step)} at other times"
        )
        account.take(Cause.OVERLOAD, history.near(over), evidence)
    # One line can catch a request that waits for the next step.
    account.take_waiting(Cause.UNEXPLAINED, history.near(waiting >= 1), "requests waited in the queue")
    account.take(Cause.UNEXPLAINED, piled & slow, "requests piled up, and their tokens came far more slowly")


def reported(load: Load, with_preemptions: bool) -> Iterator[tuple[str, Ints]]:
    """What a log can report, in our own words since its own may hold a prompt, and when it did."""
    history, ends_ns = load.history, load.history.time_ns[1:]
    yield "the engine ran out of GPU memory", history.events.get(Signal.OUT_OF_MEMORY, ends_ns[:0])
    yield "the engine compiled {kernels}", history.events.get(Signal.COMPILATION, ends_ns[:0])
    yield "no token came while requests were running", ends_ns[without_tokens(load)]
    if with_preemptions and history.from_log:
        preempted = history.gained(Signal.PREEMPTIONS) > 0
        yield "the KV cache was full and requests were preempted", ends_ns[preempted]


def without_tokens(load: Load) -> Mask:
    """The intervals of a log in which requests ran, and it counted no token."""
    if not (load.history.from_log and load.history.timed):
        return np.zeros_like(load.had_work)
    return np.asarray(load.had_work & (load.decoded + load.computed == 0))


def compiled_while_running(load: Load) -> Mask:
    """The intervals that began with requests running, and in which the log reports a compilation."""
    history = load.history
    reported = np.searchsorted(history.events.get(Signal.COMPILATION, []), history.time_ns)
    return np.asarray((np.diff(reported) > 0) & (history.gauge(Signal.RUNNING)[:-1] > 0) & history.unbroken)


def _lasting(load: Load, flags: Mask) -> Mask:
    found = np.zeros(len(flags), np.bool_)
    for first, stop in zip(*true_ranges(flags), strict=True):
        seconds = load.history.seconds[first:stop]
        found[first:stop] = len(seconds) >= MIN_INTERVALS and seconds.sum() >= _SLOW_S
    return found
