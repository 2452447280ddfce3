"""Where both runs hold the same requests, each is compared with itself. That needs far fewer slow ones."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtr

from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.core.thresholds import LARGEST_TEST, NEARLY_ALL
from taillens_diagnosis.core.traffic import Traffic

_ON_TIME = 0.002  # of the run's length: how far the usual pair's arrivals may differ, after a common shift
_MIN_BLOCKS = 5  # fewer do not show how the change varies

Records = tuple[Floats, Floats]  # their times, and a value that each holds


class Pairs(NamedTuple):
    """Rows of the two sides."""

    base: Ints
    candidate: Ints


def same_requests(base: Traffic, candidate: Traffic) -> Pairs | None:
    """Ids differ from run to run, so requests are matched by their prompts' lengths, in order of arrival."""
    sizes = len(base), len(candidate)
    if min(sizes) < NEARLY_ALL * max(sizes) or max(sizes) > LARGEST_TEST:
        return None
    old, new = (_numbered(side) for side in (base, candidate))
    both = old.merge(new, on=["prompt", "number"])
    if len(both) < NEARLY_ALL * max(sizes):
        return None
    shift = (both["arrival_y"] - both["arrival_x"]).to_numpy()
    on_time = np.abs(shift - np.median(shift)) <= _ON_TIME * np.ptp(both["arrival_x"])
    if on_time.sum() < NEARLY_ALL * max(sizes) or not np.ptp(both["arrival_x"]):
        return None
    return Pairs(both["row_x"].to_numpy()[on_time], both["row_y"].to_numpy()[on_time])


def same_records(base: Records, candidate: Records) -> bool:
    """Whether most of the smaller side's records are the other's own: one run, or windows that overlap."""
    old, new = (np.nan_to_num(time) + 1j * np.nan_to_num(value) for time, value in (base, candidate))
    if not (old.real.any() and new.real.any()):  # without times, equal latencies can be chance
        return np.array_equal(old, new)
    fewer, more = sorted((old, new), key=len)
    return bool(np.isin(fewer, more[np.isin(more.real, fewer.real)]).mean() > 0.5)


def paired_z(quick: Floats, slow: Floats, block: Ints, chosen: Mask, drift: float) -> float:
    """How far beyond chance, and beyond `drift`, the chosen pairs are slower on the slow side.

    A t-test on the blocks' mean log ratios, as a z-score. Both sides must count alike in the choice.
    """
    chosen = chosen & (np.minimum(quick, slow) > 0) & np.isfinite(quick + slow)
    _, place = np.unique(block[chosen], return_inverse=True)
    moved = np.bincount(place, np.log(slow[chosen] / quick[chosen])) / np.bincount(place) - np.log1p(drift)
    if len(moved) < _MIN_BLOCKS:
        return 0.0
    # Neighbouring blocks that move together count as fewer.
    spread = moved - moved.mean()
    alike = float(np.clip(spread[1:] @ spread[:-1] / max(spread @ spread, 1e-18), 0, 0.9))
    blocks = max(len(moved) * (1 - alike) / (1 + alike), 2)
    t = moved.mean() / max(moved.std(ddof=1), 1e-9) * np.sqrt(blocks)
    return float(np.clip(-ndtri(stdtr(blocks - 1, -t)), 0, 40))


def _numbered(traffic: Traffic) -> pd.DataFrame:
    columns = {"prompt": traffic.prompt_tokens, "arrival": traffic.arrival, "row": np.arange(len(traffic))}
    frame = pd.DataFrame(columns).dropna().sort_values("arrival", kind="stable")
    return frame.assign(number=frame.groupby("prompt").cumcount())
