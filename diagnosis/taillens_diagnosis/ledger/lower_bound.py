"""The little that can be said without a model of the engine: what a request could not have beaten."""

import numpy as np

from taillens_data.tables import STEPS
from taillens_diagnosis.core.arrays import MS, Floats, Ints, floats, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import QUICK
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.ledger.halves import is_split
from taillens_diagnosis.measure.metrics import standstill_above, token_gaps

_PEERS = 10  # with fewer, the quickest request shows nothing


class LowerBound:
    """Own work is what the quickest tenth needed for as many tokens. All the rest is unexplained."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        ttft, tpot = traffic.metric_ms(Metric.TTFT), traffic.metric_ms(Metric.TPOT)
        tpot = np.maximum(tpot - _standstills_ms(traffic) / traffic.token_gaps, 0)
        self._prompt_ms = np.nan_to_num(np.minimum(_quickest_for_length(traffic.prompt_tokens, ttft), ttft))
        quickest = np.quantile(known(tpot), QUICK) if len(known(tpot)) >= _PEERS else np.nan
        self._output_ms = np.nan_to_num(np.minimum(quickest, tpot) * traffic.token_gaps)

    def causes_ms(self, metric: Metric, rows: Ints) -> dict[Cause, Floats]:
        """For TPOT, of all the time after the first token."""
        e2e, ttft = self._traffic.e2e[rows] / MS, self._traffic.ttft[rows] / MS
        parts = {cause: np.zeros(len(rows)) for cause in Cause}
        parts[Cause.LONG_INPUT] += (metric is not Metric.TPOT) * self._prompt_ms[rows]
        parts[Cause.LONG_OUTPUT] += (metric is not Metric.TTFT) * self._output_ms[rows]
        observed = {Metric.E2E: e2e, Metric.TTFT: ttft, Metric.TPOT: e2e - ttft}[metric]
        rest = np.maximum(observed - parts[Cause.LONG_INPUT] - parts[Cause.LONG_OUTPUT], 0)
        if metric is not Metric.TPOT:  # only SGLang times a transfer apart from the other waits
            measured = np.fmin(floats(self._traffic.table["transfer_ns"]), self._traffic.queue) / MS
            measured = (
                np.nan_to_num(measured) * self._traffic.where("engine", "sglang") * is_split(self._traffic)
            )
            parts[Cause.KV_TRANSFER] += np.minimum(measured[rows], rest)
        parts[Cause.UNEXPLAINED] += rest - parts[Cause.KV_TRANSFER]
        return parts


def _standstills_ms(traffic: Traffic) -> Floats:
    request, gaps = token_gaps(traffic, STEPS.empty_table())
    still = gaps > standstill_above(float(np.median(known(gaps))) if len(known(gaps)) else 0)
    return np.bincount(request[still], gaps[still], len(traffic)).astype(np.float64)


def _quickest_for_length(tokens: Floats, ttft: Floats) -> Floats:
    """Among prompts of about that length or longer, since a longer one is never cheaper."""
    floor = np.full(len(tokens), np.nan)
    octave = np.floor(np.log2(np.fmax(tokens, 1)))
    quickest = np.inf
    for each in np.unique(octave)[::-1]:
        peers = known(ttft[octave == each])
        if len(peers) < _PEERS:
            peers = known(ttft[octave <= each])
        if len(peers) >= _PEERS:
            quickest = min(quickest, float(np.quantile(peers, QUICK)))
            floor[octave == each] = quickest
    return floor
