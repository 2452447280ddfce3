"""Token counts and first-token times that a request's own durations rule out. They become unknown."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import Floats, Mask, arriving, floats, holds, sampled, with_column
from taillens_data.joins.stats import JoinStats
from taillens_data.tables import Boundary, Outcome
from taillens_data.window import Window

_MIN_NS_PER_OUTPUT_TOKEN = 1e5  # the fastest hardware gives one request about 3,000 tokens/s
_MIN_NS_PER_PROMPT_TOKEN = 50  # reading a prompt takes longer, even if all of it is cached
_MAX_TOKENS = 2e7  # twice the longest context that any model has
_MIN_REQUESTS = 30  # with fewer, a request is not compared with the others
_TIMES_FASTER = 10  # a decode this many times faster than the fastest 1% is impossible
_TIMES_LONGER = 20  # so is a prompt this many times longer than the P99, if its prefill was ordinary
_MIN_TOKENS_TO_TIME = 50  # fewer may all come in one chunk
_MAX_TOKENS_PER_STEP = 4  # with speculative decoding, this many tokens can arrive in one step
# A reply that was not streamed has its first token stamped at its end. Both of these must hold:
_AT_END_SHARE = 0.02  # the time after the first token is at most this share of E2E
_AT_END_NS_PER_TOKEN = 5e5  # and the later tokens came faster than 2,000 a second

_WARNINGS = {
    "output_tokens": "The output length of {} is impossible in so little time, and was treated as unknown.",
    "prompt_tokens": "The prompt length of {} is impossible in so little time, and was treated as unknown.",
    "cached_tokens": "More tokens are cached than the prompt has in {}; that count was treated as unknown.",
    "ttft_ns": "The first token is stamped at the end of the answer in {}, as it is without streaming. "
    "Their TTFT and TPOT were treated as unknown.",
}
_COMPARED = [f"{name}_ns" for name in ("e2e", "ttft", "prefill", "decode")]
_COMPARED += ["prompt_tokens", "cached_tokens", "output_tokens"]


@dataclass(frozen=True)
class Limits:
    """What the other requests show to be possible."""

    min_ns_per_token: float = _MIN_NS_PER_OUTPUT_TOKEN
    long_prompt_tokens: float = np.inf  # a longer prompt cannot be prefilled within `short_prefill_ns`
    short_prefill_ns: float = 0

    @classmethod
    def of(cls, requests: pa.Table) -> "Limits":
        sample = sampled(requests.select(_COMPARED))
        e2e, ttft, prefill, _, prompt, _, output = map(floats, sample.columns)
        pace = _ns_per_token(e2e, ttft, output)[output >= _MIN_TOKENS_TO_TIME]
        pace, timed = pace[pace >= _MIN_NS_PER_OUTPUT_TOKEN], (prompt > 0) & (prefill > 0)
        fastest = np.quantile(pace, 0.01, method="higher") if pace.size >= _MIN_REQUESTS else 0
        min_ns = max(_MIN_NS_PER_OUTPUT_TOKEN, float(fastest) / _TIMES_FASTER)
        if timed.sum() < _MIN_REQUESTS:
            return cls(min_ns)
        longest = float(np.quantile(prompt[timed], 0.99, method="lower"))
        return cls(min_ns, _TIMES_LONGER * longest, 2 * float(np.median(prefill[timed])))


def without_impossible(requests: pa.Table, counted: Window) -> tuple[pa.Table, JoinStats]:
    found = JoinStats()
    for column, mask in _impossible(requests, Limits.of(requests)).items():
        if mask.any():
            if column in _WARNINGS:
                found += JoinStats.about(arriving(requests.filter(mask), counted), _WARNINGS[column])
            requests = with_column(requests, column, pc.if_else(mask, None, requests[column]))
    return requests, found


def _impossible(requests: pa.Table, limits: Limits) -> dict[str, Mask]:
    e2e, ttft, prefill, decode, prompt, cached, output = (floats(requests[name]) for name in _COMPARED)
    completed, served = (
        holds(requests[name], value).to_numpy()
        for name, value in (("outcome", Outcome.COMPLETED), ("boundary", Boundary.SERVER))
    )
    pace = _ns_per_token(e2e, ttft, output)
    at_end = (
        completed
        & (output > np.where(served, _MAX_TOKENS_PER_STEP, 1))
        & (e2e - ttft <= _AT_END_SHARE * e2e)
        & (pace < _AT_END_NS_PER_TOKEN)
    )
    pace = np.where(at_end, _ns_per_token(e2e, np.zeros_like(ttft), output), pace)
    no_decode = at_end & (decode < _AT_END_NS_PER_TOKEN * output)
    no_prompt = (
        (prompt > _MAX_TOKENS)
        | (completed & (prompt * _MIN_NS_PER_PROMPT_TOKEN > np.fmin(ttft, e2e)))
        | ((prompt - np.nan_to_num(cached) > limits.long_prompt_tokens) & (prefill < limits.short_prefill_ns))
    )
    too_fast = completed & (output >= _MIN_TOKENS_TO_TIME) & (pace < limits.min_ns_per_token)
    return {
        "output_tokens": too_fast | (output > _MAX_TOKENS),
        "prompt_tokens": no_prompt,
        "cached_tokens": cached > np.fmin(prompt, _MAX_TOKENS),
        "ttft_ns": at_end,
        "prefill_ns": no_decode,  # both were measured to that first token
        "decode_ns": no_decode,
    }


def _ns_per_token(e2e: Floats, ttft: Floats, output: Floats) -> Floats:
    """Nanoseconds for each token after the first."""
    return (e2e - np.nan_to_num(ttft)) / np.maximum(output - 1, 1)
