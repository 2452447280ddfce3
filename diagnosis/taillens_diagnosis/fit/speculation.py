"""Speculative decoding: a step gives each request several tokens, and how many differs by request."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import lower_quantile, rolling_median
from taillens_diagnosis.core.thresholds import DRIFT, MIN_FOR_MEDIAN, QUICK
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.timeline import LOOKBACK, MIN_OUTPUT_TOKENS, ROUNDS, RequestTimeline
from taillens_diagnosis.measure.samples import total_increase

_OVERLAP = 0.7  # of their decodes: two requests that share this much would have the same TPOT without it
# Gaps between tokens, in TPOTs. One speculating engine has none in the first range; two plain ones do.
_WITHIN_A_STEP, _STEPS_APART, _MAX_DENSITY = (0.4, 1.1), (1.3, 8.0), 0.4
_MIN_TOKENS_A_STEP = 1.3  # fewer would not be worth the drafts
_NEIGHBOURS = 41  # whose median lateness is the engine's; acceptance varies by about a fifth between them


class Speculation(NamedTuple):
    tokens_per_step: float  # on average
    draft_tokens: float


def find_speculation(timeline: RequestTimeline, samples: pa.Table) -> Speculation | None:
    drafts, proposed, accepted = (
        total_increase(samples, signal)
        for signal in (Signal.SPEC_DRAFTS, Signal.SPEC_DRAFT_TOKENS, Signal.SPEC_ACCEPTED_TOKENS)
    )
    if drafts and proposed and accepted:
        return Speculation(1 + accepted / drafts, round(proposed / drafts))
    requests = timeline.take(timeline.timed & (timeline.output > MIN_OUTPUT_TOKENS))
    if not _speeds_differ(requests):
        return None
    tpot = timeline.step
    gaps = np.diff(np.sort(np.r_[requests.first, requests.finish])) / tpot
    within, apart = (gaps[(gaps > low) & (gaps < high)] for low, high in (_WITHIN_A_STEP, _STEPS_APART))
    if len(within) / np.ptp(_WITHIN_A_STEP) >= _MAX_DENSITY * len(apart) / np.ptp(_STEPS_APART):
        return None
    usual = np.median((requests.finish - requests.first) / (requests.output - 1)) / tpot
    mean = max(lower_quantile(apart, QUICK) / usual**0.5, _MIN_TOKENS_A_STEP)
    return Speculation(mean, float(np.ceil(1.5 * (mean - 1))))


def at_mean_acceptance(timeline: RequestTimeline, speculation: Speculation) -> RequestTimeline:
    return replace(timeline, decode_steps=np.ceil((timeline.output - 1) / speculation.tokens_per_step))


def at_own_acceptance(fitted: FittedReplay) -> RequestTimeline:
    """With the steps that make each request's decode as late against the model as its neighbours' are.

    What neighbours have in common is the engine's doing, and stays for the fit and the ledger to explain.
    """
    timeline = fitted.timeline
    order = np.argsort(timeline.first + timeline.finish, kind="stable")
    order = order[timeline.timed[order] & (timeline.output[order] > 1)]
    most, fewest = timeline.output - 1, np.ceil((timeline.output - 1) / (fitted.settings.draft_tokens + 2))
    for _ in range(ROUNDS):
        times, steps = fitted.times, fitted.timeline.decode_steps.copy()
        observed, modelled = (timeline.finish - timeline.first)[order], (times.finish - times.first)[order]
        common = rolling_median(observed / modelled, _NEIGHBOURS)
        per_step = np.minimum(modelled / steps[order], rolling_median(modelled / steps[order], _NEIGHBOURS))
        steps[order] += (observed / common - modelled) / per_step
        fitted = fitted.with_requests(decode_steps=np.clip(np.round(steps), fewest, most))
    return fitted.timeline


def _speeds_differ(requests: RequestTimeline) -> bool:
    """Whether requests that decode side by side get their tokens at different rates."""
    order = np.argsort(requests.first, kind="stable")
    first, finish = requests.first[order], requests.finish[order]
    speed = np.log(np.maximum(finish - first, 1e-12) / (requests.output[order] - 1))
    differences = np.empty(0)
    for back in range(1, min(LOOKBACK, len(order))):
        shared = np.minimum(finish[back:], finish[:-back]) - first[back:]
        alike = shared > _OVERLAP * (np.maximum(finish[back:], finish[:-back]) - first[:-back])
        differences = np.r_[differences, np.abs(speed[back:] - speed[:-back])[alike]]
    return len(differences) >= MIN_FOR_MEDIAN and bool(np.median(differences) > DRIFT)
