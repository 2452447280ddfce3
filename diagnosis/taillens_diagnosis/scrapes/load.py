"""What one replica's scrapes say of its work and of its pace, interval by interval. Times are in seconds."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Mask, known, rolling_median
from taillens_diagnosis.core.thresholds import (
    HOT,
    MIN_FOR_MEDIAN,
    MOST_TOKENS_A_STEP,
    QUICK,
    SIGMAS,
    UNDISTURBED,
    USUAL_TOKENS_A_STEP,
)
from taillens_diagnosis.measure.unseen import Abandoned, abandoned_between
from taillens_diagnosis.scrapes.history import History, lower_end, ratio

SMOOTHING_S = 5  # a prompt is counted at its first token, which can be seconds after its work began
MIN_INTERVALS = 4  # of time: fewer show neither what is usual nor how a figure varies
SHARE_S = 30  # over which a share of the arrivals, or of a queue, is measured: it takes many requests
BUSY_BATCH = 4  # requests a step: with fewer, the engine is often idle between two scrapes
_CPU_TOKENS_A_STEP = 8  # prompt tokens that take as long as an empty step, at least: scrapes may be of a CPU
_PRIOR_SPREAD = 0.03  # of the time, in prefill: where the load varies less, a token keeps its usual cost
MOST_INTERVALS = 100  # evenly spread, that a cost or a speed is estimated from: more add only time
_LOCAL_S = 600  # of the time around an interval, whose median is the usual value there
_FEW_TRANSFERS = 8  # a decode replica can have fewer under way at every scrape, each for a moment
_FIRST_TOKEN_STEPS = 3  # until a first token: the running step, the one launched behind it, and its own


def beyond_chance(seen: Floats, expected: Floats) -> Mask:
    """Whether a Poisson count is too high. The square root gives every count the same spread, of a half."""
    return np.asarray(2 * (np.sqrt(seen) - np.sqrt(expected)) >= SIGMAS)


def quantile(values: Floats, share: float) -> float:
    return float(np.quantile(own, share)) if len(own := known(values)) else np.nan


@dataclass(frozen=True)
class Load:
    history: History
    only_prefills: ClassVar[bool] = False

    @property
    def waits_through_prefill(self) -> bool:
        """SGLang's decode replica gets a request when the prefill replica does, and times the whole of it."""
        return self.history.role == "decode" and Signal.PREALLOCATING in self.history.gauges

    @cached_property
    def abandoned(self) -> Abandoned:
        return abandoned_between(self.history.time_ns, self.history.readings)

    @property
    def counted(self) -> bool:
        """Whether the scrapes count requests. Gauges show only the arrivals that lengthened the queue."""
        return Signal.COMPLETED in self.history.counters or Signal.E2E_COUNT in self.history.counters

    @cached_property
    def finished(self) -> Floats:
        gained = self.history.gained
        return gained(Signal.COMPLETED, Signal.E2E_COUNT) + gained(Signal.FAILED) + gained(Signal.CANCELLED)

    @cached_property
    def admitted(self) -> Floats:
        history = self.history
        if Signal.TTFT_COUNT in history.counters:
            return history.gained(Signal.TTFT_COUNT)
        return np.maximum(self.finished + np.diff(history.gauge(Signal.RUNNING)), 0)

    @cached_property
    def arrived(self) -> Floats:
        return np.maximum(self.finished + np.diff(self.in_flight), 0)

    @cached_property
    def in_flight(self) -> Floats:
        return self.history.gauge(Signal.RUNNING) + self.history.gauge(Signal.WAITING)

    @cached_property
    def had_work(self) -> Mask:
        """Whether requests were running at both ends of the interval."""
        return (lower_end(self.history.gauge(Signal.RUNNING)) > 0) & self.history.unbroken

    @cached_property
    def decoded(self) -> Floats:
        """SGLang counts output tokens only when their request ends, but gaps as they pass."""
        return self.history.gained(Signal.ITL_COUNT, Signal.OUTPUT_TOKENS)

    @cached_property
    def prompt(self) -> Floats:
        return self._when_computed(self.history.gained(Signal.PROMPT_TOKENS))

    @cached_property
    def cached(self) -> Floats:
        """The prompt tokens that were found in the cache, or loaded from elsewhere."""
        gained = self.history.gained
        if self.history.role == "decode" and Signal.LOADED_TOKENS not in self.history.counters:
            return self.prompt
        found = gained(Signal.PREFIX_HITS) + gained(Signal.LOADED_TOKENS)
        return self._when_computed(self.history.counters.get(Signal.CACHED_TOKENS, found))

    @cached_property
    def computed(self) -> Floats:
        if Signal.COMPUTED_TOKENS in self.history.counters:
            return self.history.gained(Signal.COMPUTED_TOKENS)
        hits, queries = (self.history.gained(each) for each in (Signal.PREFIX_HITS, Signal.PREFIX_QUERIES))
        wasted = self.abandoned.tokens * (1 - np.nan_to_num(ratio(hits, queries)))
        return np.maximum(self.prompt - self.cached, 0) + wasted

    @cached_property
    def usual_prompt(self) -> float:
        """In computed tokens."""
        return float(np.nan_to_num(quantile(ratio(self.computed, self.prompts), 0.5)))

    @cached_property
    def running_s(self) -> Floats:
        """Summed over the requests, as `waiting_s` is."""
        if Signal.ITL_SUM in self.history.counters:
            return self.history.gained(Signal.ITL_SUM)
        return self._area(Signal.RUNNING)

    @cached_property
    def waiting_s(self) -> Floats:
        if self.waits_through_prefill and Signal.TTFT_SUM in self.history.counters:
            return self.history.gained(Signal.TTFT_SUM)  # its queue time leaves out both waits for the KV
        return self.queued_s

    @cached_property
    def queued_s(self) -> Floats:
        """The histogram's sum is exact, where a gauge sees only the moments of the scrapes."""
        history, seen = self.history, self._area(Signal.WAITING)
        if Signal.QUEUE_SUM not in history.counters:
            return seen
        late_s = 0 if self.counts_tokens_late else self.lifetime_s
        counted = history.earlier(history.gained(Signal.QUEUE_SUM), late_s)
        # Requests that still wait at the end, or that never get in, are in no histogram.
        waiting = history.gauge(Signal.WAITING)
        waiting = waiting * (history.role != "decode" or waiting >= _FEW_TRANSFERS)
        return np.maximum(counted, lower_end(waiting) * history.seconds * history.unbroken)

    @cached_property
    def spent_s(self) -> Floats:
        """The time that requests spent running and waiting."""
        return self.running_s + self.waiting_s

    @cached_property
    def lifetime_s(self) -> float:
        """How long a request usually runs."""
        each = self.history.ratio_around(self.running_s, self.finished, SMOOTHING_S)
        return float(np.nan_to_num(quantile(each, 0.5))) or self.history.spacing_s

    def step_over(self, seconds: float, without: Mask | None = None) -> Floats:
        """The mean time of a step around each interval, or NaN."""
        history = self.history
        usable = history.unbroken if without is None else history.unbroken & ~without

        def mean(time: Floats, count: Floats, where: Mask, least: int) -> Floats:
            count = history.around(count * where, seconds)
            return ratio(history.around(time * where, seconds), count * (count >= least))

        # Both estimates can only be too high: the gaps weigh the fullest steps most, and the clock
        # also runs while the engine is idle.
        steps = history.gained(Signal.STEPS)
        busy = usable & self.had_work & (self.decoded >= BUSY_BATCH * steps)
        gaps_s = history.gained(Signal.ITL_SUM)
        if history.from_log and Signal.ITL_SUM not in history.counters:
            # By Little's law. It is rough, since the requests are counted at two moments only.
            gaps_s = self.running_s * self.had_work
        by_gaps = mean(gaps_s, self.decoded, usable & (gaps_s > 0), MIN_FOR_MEDIAN)
        return np.where(usable, np.fmin(by_gaps, mean(history.seconds, steps, busy, 1)), np.nan)

    @cached_property
    def step(self) -> Floats:
        return self.step_over(SMOOTHING_S)

    def rate(self, values: Floats) -> Floats:
        return self.history.ratio_around(values, self.history.seconds, SMOOTHING_S)

    def near(self, flags: Mask) -> Mask:
        """Within a request's usual lifetime of a flagged interval."""
        return self.history.near(flags, self.lifetime_s)

    @cached_property
    def steps_per_token(self) -> float:
        """What a prompt token costs, in empty steps: the slope of steps per second on tokens per second."""
        timed = np.flatnonzero(~np.isnan(self.step))
        timed = timed[:: len(timed) // MOST_INTERVALS + 1]
        steps, tokens = 1 / self.step[timed], self.rate(self.computed)[timed]
        rise, run = np.subtract.outer(steps, steps), np.subtract.outer(tokens, tokens)
        if not (apart := run > 0).any():
            return 1 / USUAL_TOKENS_A_STEP
        slope = np.quantile(-rise[apart] / run[apart], 0.5, weights=run[apart], method="inverted_cdf")
        slope = np.clip(slope, 1 / MOST_TOKENS_A_STEP, 1 / _CPU_TOKENS_A_STEP)
        spread = tokens.std() * slope / steps.mean()
        trust = spread**2 / (spread**2 + _PRIOR_SPREAD**2) * (1 - 2 / len(timed))
        return float(slope**trust / USUAL_TOKENS_A_STEP ** (1 - trust))

    def without_prefill(self, step: Floats) -> Floats:
        return step / (1 + self.steps_per_token * self.rate(self.computed) * step)

    @cached_property
    def pace(self) -> Floats:
        """What a step would take without its prompts."""
        return self.without_prefill(self.step)

    @cached_property
    def empty_step(self) -> float:
        return quantile(self.pace, QUICK)

    @cached_property
    def usual_step(self) -> float:
        """Below the median, since a fault can fill half of a short window."""
        return quantile(self.step, UNDISTURBED)

    @cached_property
    def token_s(self) -> float:
        return self.steps_per_token * self.empty_step

    @cached_property
    def usual_ttft(self) -> float:
        """The TTFT of the usual prompt, without a queue."""
        return _FIRST_TOKEN_STEPS * self.usual_step + self.token_s * self.usual_prompt

    @cached_property
    def surge(self) -> Mask:
        history = self.history
        usual = self.local_median(self.rate(self.arrived)) * history.around(history.seconds, SMOOTHING_S)
        got = history.around(self.arrived, SMOOTHING_S)
        timed = len(got) > MIN_INTERVALS and not history.from_log
        return (got >= HOT * usual) & beyond_chance(got, usual) & timed

    def local_median(self, values: Floats) -> Floats:
        """The usual value around each interval, since traffic rises and falls through the day."""
        return rolling_median(values, 2 * round(_LOCAL_S / 2 / self.history.spacing_s) + 1)

    @cached_property
    def counts_tokens_late(self) -> bool:
        """SGLang counts a request's tokens at its end, and vLLM its phases. Only vLLM counts steps."""
        return Signal.STEPS not in self.history.counters

    @cached_property
    def prompts(self) -> Floats:
        """The requests whose tokens `prompt` holds."""
        return self._when_computed(self.finished) if self.counts_tokens_late else self.admitted

    def _area(self, signal: Signal) -> Floats:
        gauge = self.history.gauge(signal)
        return (gauge[:-1] + gauge[1:]) / 2 * self.history.seconds * self.history.unbroken

    def _when_computed(self, tokens: Floats) -> Floats:
        return self.history.earlier(tokens, self.lifetime_s) if self.counts_tokens_late else tokens
