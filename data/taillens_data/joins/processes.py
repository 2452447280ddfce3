"""Finds the API-server processes that front one vLLM engine, which are one replica.

An engine gives out tokens only when a step ends. So two of its requests start or finish together, or about
a step apart or more, and hardly ever a fraction of a step apart. For separate engines every gap is as likely.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_data.errors import listed
from taillens_data.joins.arrays import Floats, Positions, floats
from taillens_data.joins.stats import JoinStats

# A generated replica name: the SDK's random instance id, or a process id. A pod's name does not match.
_PROCESS = re.compile(
    r"(?P<service>.+)/(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?P<host>[^/]+:)?\d{2,})(?P<rank>/dp\d+)?"
)
# The upper edges of three bands for the gap between two token times, in steps.
_TOGETHER = 0.15  # one step gave both tokens; each process adds a little delay
_BETWEEN = 0.45  # too long for one step and too short for two, so one engine has no such gaps
_BACKGROUND = 4.45  # a wide band, which shows how often a gap occurs by chance
# The step time is this quantile of TPOT. It is low, since a high one would put real steps in the second band.
_STEP_QUANTILE = 0.05
_FALSE_LINKS = 1e-3  # the chance that any two separate engines of a run seem to share steps
_NEARLY_ALL = 0.9  # of the gaps in the first two bands are in the first; with two engines it is about 0.6
# The second band's share of chance across processes, less that within one: 0 for one engine, 1 for several.
_OFF_STEP = 0.25
_MIN_OVERTAKERS = 3  # requests that overtook another process's; fewer can be timing noise
_OWN_OVERTAKING = 0.25  # overtaking within a process, over that across: 1 with one queue, 0 with several
_ALL_REQUESTS = 100_000  # read in all, to bound the time; but of each process within these two limits
_FEWEST_REQUESTS = 200
_MOST_REQUESTS = 1000
_COLUMNS = ("arrival_ns", "ttft_ns", "e2e_ns", "queue_ns", "prefill_ns", "output_tokens")

_MOST_LISTED = 4
_MERGED = (
    "The API-server processes {} are read as one replica, because their requests start and end on the same "
    "steps. If each fronts several engines, as with --data-parallel-size, only the taillens plug-in can tell "
    "those apart. To keep the processes apart, use --replica-from."
)
_RANKS = (
    "{} step together but seem to have their own queues, as data-parallel ranks do. They are read as "
    "separate replicas, though a long prompt on one delays the others. If they are one engine, name an "
    "attribute that they share with --replica-from."
)
_TOO_FEW = (
    "Some replicas seem to be API-server processes of one engine, but too few requests show which, so they "
    "are read apart. Widen the window, or name an attribute that an engine's processes share with "
    "--replica-from."
)


@dataclass(frozen=True)
class _Process:
    name: str
    step_ns: float
    token_times: Floats  # when its requests got their first or last token; sorted, one for each step
    queued: Floats
    first_token: Floats


def shared_engines(requests: pa.Table, replicas: Collection[str], preferred: str | None) -> JoinStats:
    """Reads only numbers and labels. An engine takes its first process's name, or else `preferred`."""
    engines, ranks, warnings = list[list[str]](), list[list[str]](), []
    for candidates in _candidates(requests, replicas):
        groups, some_missed = _in_step(candidates)
        if some_missed:
            warnings.append(_TOO_FEW)
        for group in groups:
            within, across = _off_step(group)
            if across > within + _OFF_STEP:  # separate engines, which got their requests at the same times
                continue
            (ranks if _have_own_queues(group) else engines).append([process.name for process in group])
    warnings += [
        text.format(_listed(found)) for text, found in ((_MERGED, engines), (_RANKS, ranks)) if found
    ]
    aliases = {name: preferred if preferred in names else names[0] for names in engines for name in names}
    return JoinStats(
        frozenset(pair for pair in aliases.items() if pair[0] != pair[1]), warnings=tuple(warnings)
    )


def _listed(groups: list[list[str]]) -> str:
    text, others = listed(groups[0], _MOST_LISTED), len(groups) - 1
    return f"{text} (and likewise {others} more of such groups)" if others else text


def may_share_engines(replicas: Collection[str]) -> bool:
    """Whether two replicas are named like processes of one service, host and rank."""
    places = _places(replicas)
    return len(set(places.values())) < len(places)


def _places(replicas: Collection[str]) -> dict[str, tuple[str | None, ...]]:
    """The service, host and rank of each replica that is named after a process."""
    return {name: match.groups() for name in sorted(replicas) if (match := _PROCESS.fullmatch(name))}


def _candidates(requests: pa.Table, replicas: Collection[str]) -> Iterator[list[_Process]]:
    """Processes with the same service, host, rank and model, as far as these are known."""
    if not may_share_engines(replicas):
        return
    places = _places(replicas)
    numbered = pa.table({"replica": requests["replica"], "row": np.arange(len(requests))})
    groups = numbered.group_by("replica", use_threads=False).aggregate([("row", "list")])
    rows_of = dict(zip(groups["replica"].to_pylist(), groups["row_list"].to_numpy(), strict=True))
    columns = requests.select([*_COLUMNS, "model", "engine"]).combine_chunks()
    most = int(np.clip(_ALL_REQUESTS // len(places), _FEWEST_REQUESTS, _MOST_REQUESTS))
    alike = defaultdict[tuple[object, ...], list[_Process]](list)
    for name, place in places.items():
        rows = rows_of[name]
        earliest = pc.bottom_k_unstable(columns["arrival_ns"].take(rows), most).to_numpy()
        own = columns.take(rows[earliest]).filter(pc.field("engine") == "vllm")
        if process := _process(name, own):
            alike[*place, frozenset(pc.unique(own["model"]).to_pylist())].append(process)
    yield from (group for group in alike.values() if len(group) > 1)


def _process(name: str, requests: pa.Table) -> _Process | None:
    # Floats keep an epoch time to 256 ns, which is far less than a step.
    arrival, ttft, e2e, queue, prefill, output = (floats(requests[column]) for column in _COLUMNS)
    decoded = (output > 1) & (e2e > ttft)
    if not decoded.any():
        return None
    step_ns = float(np.quantile((e2e - ttft)[decoded] / (output[decoded] - 1), _STEP_QUANTILE))
    first_token = arrival + ttft
    token_times = np.sort(np.concatenate([first_token, arrival + e2e]))
    is_next_step = np.diff(token_times, prepend=-np.inf) > _TOGETHER * step_ns  # which NaN is not
    return _Process(name, step_ns, token_times[is_next_step], first_token - prefill - queue, first_token)


def _in_step(processes: list[_Process]) -> tuple[list[list[_Process]], bool]:
    """Groups whose token times coincide far more often than chance, and whether ungrouped ones do too."""
    count = len(processes)
    one, other, together, gaps = _short_gaps(processes)
    needed = np.log(count * (count - 1) / 2 / _FALSE_LINKS)
    group = np.arange(count)

    def link(pairs: Positions) -> None:
        for pair in pairs:
            low, high = sorted(group[list(divmod(pair, count))])
            group[group == high] = low

    # With many processes, no pair has enough requests. So each is first tested against all the others.
    own_together, own_gaps = (
        np.bincount(one, n, count) + np.bincount(other, n, count) for n in (together, gaps)
    )
    with_all = (own_together >= _NEARLY_ALL * own_gaps) & (_evidence(own_together, own_gaps) > needed)
    link(_pair(one, other, count)[with_all[one] & with_all[other] & (together > 0)])
    while (apart := group[one] != group[other]).any():
        pairs, place = np.unique(_pair(group[one], group[other], count)[apart], return_inverse=True)
        evidence = _evidence(np.bincount(place, together[apart]), np.bincount(place, gaps[apart]))
        if not (evidence > needed).any():
            break
        link(pairs[evidence > needed])
    groups = [np.flatnonzero(group == label) for label in np.flatnonzero(np.bincount(group) > 1)]
    some_missed = _evidence(together[apart].sum(), gaps[apart].sum()) > -np.log(_FALSE_LINKS)
    return [[processes[member] for member in members] for members in groups], bool(some_missed)


def _short_gaps(processes: list[_Process]) -> tuple[Positions, Positions, Floats, Floats]:
    """Pairs of processes, with counts of their gaps: those within one step, and all too short for two."""
    count, steps = len(processes), np.array([process.step_ns for process in processes])
    owner = np.repeat(np.arange(count), [len(process.token_times) for process in processes])
    token_times = np.concatenate([process.token_times for process in processes])
    order = np.argsort(token_times, kind="stable")
    token_times, owner = token_times[order], owner[order]
    neighbours = (
        np.searchsorted(token_times, token_times + _BETWEEN * steps[owner]) - np.arange(len(token_times)) - 1
    )
    keys, rows = [np.empty(0, np.int64)], np.arange(len(token_times))
    for lag in range(1, neighbours.max(initial=0) + 1):
        rows = rows[neighbours[rows] >= lag]
        one, other = owner[rows], owner[rows + lag]
        gap = (token_times[rows + lag] - token_times[rows]) / np.minimum(steps[one], steps[other])
        keys.append((2 * _pair(one, other, count) + (gap < _TOGETHER))[gap < _BETWEEN])
    found, times = np.unique(np.concatenate(keys), return_counts=True)
    one, other = np.divmod(found // 2, count)
    return one, other, (times * (found % 2)).astype(np.float64), times.astype(np.float64)


def _pair(one: Positions, other: Positions, count: int) -> Positions:
    return np.asarray(np.minimum(one, other) * count + np.maximum(one, other))


def _evidence(together: NDArray[np.number], gaps: NDArray[np.number]) -> Floats:
    """Minus the log of the p-value of this many gaps in the first band, by Chernoff's bound."""
    chance = _TOGETHER / _BETWEEN
    share = np.clip(together / np.maximum(gaps, 1), chance, 1 - 1e-9)
    return np.asarray(
        gaps * (share * np.log(share / chance) + (1 - share) * np.log((1 - share) / (1 - chance)))
    )


def _off_step(group: list[_Process]) -> tuple[float, float]:
    """How often a gap falls between two steps, as a share of chance: within a process, and across them."""
    edges = min(process.step_ns for process in group) * np.array([_TOGETHER, _BETWEEN, _BACKGROUND])

    def in_bands(token_times: Floats) -> Positions:
        return np.diff([np.searchsorted(token_times, token_times + edge).sum() for edge in edges])

    within = np.sum([in_bands(process.token_times) for process in group], axis=0)
    across = in_bands(np.sort(np.concatenate([process.token_times for process in group]))) - within
    widths = (_BETWEEN - _TOGETHER) / (_BACKGROUND - _BETWEEN)
    return within[0] / max(within[1] * widths, 1), across[0] / max(across[1] * widths, 1)


def _have_own_queues(group: list[_Process]) -> bool:
    """With a queue for each rank, requests overtake those of other processes but not those of their own."""
    step_ns = min(process.step_ns for process in group)
    within = across = overtakers = 0
    for place, late in enumerate(group):
        passed = np.array([_overtakes(late, early, step_ns) for early in group])
        others = np.delete(passed, place, axis=0)
        within, across = within + passed[place].sum(), across + others.sum()
        overtakers += others.any(axis=0).sum()
    sizes = np.array([len(process.queued) for process in group])
    expected = across * (sizes**2).sum() / (sizes.sum() ** 2 - (sizes**2).sum())
    return bool(overtakers >= _MIN_OVERTAKERS and within < _OWN_OVERTAKING * expected)


def _overtakes(late: _Process, early: _Process, step_ns: float) -> NDArray[np.bool_]:
    """The requests of `late` that were queued after one of `early`, and got their first token before it."""
    order = np.argsort(early.queued)
    latest = np.fmax.accumulate(np.concatenate([[-np.inf], early.first_token[order]]))
    ahead = np.searchsorted(early.queued[order], late.queued - step_ns)
    return np.asarray((latest[ahead] > late.first_token + step_ns) & ~np.isnan(late.queued))
