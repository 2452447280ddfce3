"""Which heuristics of the diagnosis matter: each is turned off in turn, and the answers are compared.

    python -m benchmarks.ablation [PATH...] [--draws 80] [--first SEED] [--only TEXT]

The runs are the shipped recordings, simulated draws (as spans, and every other one as a client's file too),
and each PATH, a file or a folder. heuristics.toml gives the edit that turns each heuristic off. It is made
to a copy of the module, in memory. A first pass calls both copies, to note the runs on which their results
differ at all. Only those are diagnosed again.
"""

import argparse
import hashlib
import importlib
import inspect
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import taillens
from benchmarks.fault_draws import cache_folder, cached_draw
from taillens_data.recordings import FOLDER
from taillens_data.tables import Rows
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.fit import search
from taillens_diagnosis.simulator.replay import replay
from tests.diagnosis.pipeline import analyze
from tests.diagnosis.plain.judge import grade, seen_by_client

HERE = Path(__file__).parent
SEARCH = ("fit.search", "fit.descent", "fit.candidates", "fit.problem")  # what a fit itself runs
# Smaller changes do not count.
SHARE_POINTS = 0.05  # of the tail's time
ERROR_POINTS = 0.01  # of the fit
PREDICTION_RATIO = 1.05


class Run(NamedTuple):
    name: str
    rows: Rows
    metric: str | None = None
    causes: frozenset[str] | None = None  # the right answers, where they are known


class Answer(NamedTuple):
    finding: str
    incidents: list[str]
    shares: list[float]  # of the tail, by cause
    error: float
    predicted: list[float]  # P99 TTFT and E2E, at half the load and a budget of 512 tokens

    def moved(self, other: "Answer") -> list[str]:
        ratios = np.divide(self.predicted, other.predicted)
        changes = {
            "finding": self.finding != other.finding,
            "incidents": self.incidents != other.incidents,
            "shares": np.abs(np.subtract(self.shares, other.shares)).max() > SHARE_POINTS,
            "error": abs(self.error - other.error) > ERROR_POINTS,
            "prediction": max(*ratios, *(1 / ratios)) > PREDICTION_RATIO,
        }
        return [name for name, changed in changes.items() if changed]


class Heuristic:
    """`site` is the function whose result it changes, as in "fit.limits:Admissions.limit"."""

    def __init__(self, site: str, name: str, old: str, new: str) -> None:
        self.name, self.old, self.new = f"{site.partition(':')[0]}: {name}", old, new
        module, _, path = site.partition(":")
        self.module, self.path = importlib.import_module(f"taillens_diagnosis.{module}"), path.split(".")
        self.source = inspect.getsource(self.module)
        if self.source.count(old) != 1:
            sys.exit(f"{self.name}: {old!r} must occur once in the module. Update heuristics.toml.")

    @cached_property
    def off(self):
        copy = sys.modules[f"without {self.name}"] = ModuleType(f"without {self.name}")
        exec(self.source.replace(self.old, self.new), vars(copy))
        return reduce(getattr, self.path, copy)

    @property
    def on(self):
        return reduce(getattr, self.path, self.module)

    def replaced_by(self, function):
        return replaced(self.on, function, reduce(getattr, self.path[:-1], self.module))


def heuristics(only: str = "") -> list[Heuristic]:
    sites = tomllib.loads((HERE / "heuristics.toml").read_text())
    every = (Heuristic(site, name, *edit) for site, own in sites.items() for name, edit in own.items())
    return [each for each in every if only in each.name]


@contextmanager
def replaced(old, new, owner):
    """In its class or module, and in every module that imported it."""
    modules = (each for name, each in sys.modules.items() if name.startswith("taillens_diagnosis"))
    with ExitStack() as stack:
        for holder in {owner, *modules}:
            for name in [name for name, each in vars(holder).items() if each is old]:
                stack.enter_context(patch.object(holder, name, new))
        yield


def digest(value) -> bytes:
    if is_dataclass(value):
        value = [getattr(value, each.name) for each in fields(value)]
    if isinstance(value, list | tuple):
        return hashlib.sha1(b"".join(map(digest, value))).digest()
    if isinstance(value, np.ndarray):
        return (
            digest(str(value.tolist())) if value.dtype == object else hashlib.sha1(value.tobytes()).digest()
        )
    return repr(sorted(value) if isinstance(value, frozenset) else value).encode()


@contextmanager
def remembering(fits: dict):
    """A search takes most of a diagnosis, and most heuristics leave its inputs as they were."""

    def remembered(function):
        def call(fitted, *rest):
            if (key := digest((function.__name__, fitted, rest))) not in fits:
                found = function(fitted, *rest)
                fits[key] = {"costs": found.costs, "settings": found.settings, "loss": found.loss}
            return replace(fitted, **fits[key])

        return replaced(function, call, search)

    with remembered(search.fit), remembered(search.refit):
        yield


@contextmanager
def watching(every: list[Heuristic], differed: set[Heuristic]):
    """Adds each heuristic that changes its site's result to `differed`."""
    trying = []

    def watched(heuristic, on):
        def call(*arguments, **named):
            found, off = result(on, arguments, named), heuristic.off
            if not trying and heuristic not in differed:
                trying.append(heuristic)
                try:
                    same = digest(result(off, arguments, named)) == digest(found)
                except Exception:  # it guards against this error, which the second pass reports
                    same = False
                differed.update([] if same else [trying[0]])
                trying.clear()
            return found

        return heuristic.replaced_by(call)

    def result(function, arguments, named):
        found = function(*arguments, **named)
        return list(found) if isinstance(found, Iterator) else found

    for each in every:
        _ = each.off  # before any is watched, or its copy would import the watchers
    with ExitStack() as stack:
        for each in every:
            stack.enter_context(watched(each, each.on))
        yield


def answer(run: Run) -> Answer:
    options = AnalysisOptions(metric=Metric(run.metric or "e2e"), any_metric=not run.metric, brief=True)
    analysis = analyze(run.rows, options)
    found, predicted = analysis.diagnosis, [1.0, 1.0]
    said = f"{found.finding.cause}{'' if found.finding.fault else ', no fault'}"
    if run.causes is not None:
        said += f" ({grade(run.causes, str(found.finding.cause), found.finding.fault)})"
    for case in [each.case for each in analysis.shards if each.case][:1]:
        requests = replace(case.requests, entry=2 * case.requests.entry)
        times = replay(requests, case.engine.with_limits(max_num_batched_tokens=512))
        predicted = [np.percentile(each - requests.entry, 99) for each in (times.first, times.finish)]
    return Answer(
        said,
        sorted(str(each.cause) for each in found.incidents),
        [ms / found.tail.mean_ms for ms in found.tail.causes_ms.values()],
        max(each.fit_error or 0 for each in found.replicas),
        predicted,
    )


def runs(paths: list[Path], seeds: range) -> Iterator[Run]:
    reruns = HERE / "recordings"
    shipped = [*FOLDER.glob("[!_]*/"), *reruns.glob("*.gz"), *reruns.glob("emulated/*/")]
    for path in [*sorted(shipped), *paths]:
        yield Run("/".join(path.parts[-2:]), taillens.load(path).rows)
    for seed in seeds:
        draw = cached_draw(seed, cache_folder())
        yield Run(f"seed {seed}", draw.rows, draw.metric, draw.causes)
        if seed % 2:
            yield Run(f"seed {seed} at a client", seen_by_client(draw, True), draw.metric, draw.causes)


def report(heuristic: Heuristic, cases: list[tuple[Run, Answer]], fits: dict) -> bool:
    """Whether anything moved without it."""
    counts, lines = Counter(), []
    is_search = heuristic.module.__name__.endswith(SEARCH)
    with heuristic.replaced_by(heuristic.off), remembering({} if is_search else fits):
        for run, before in cases:
            try:
                after = answer(run)
            except Exception as error:
                counts["failure"] += 1
                lines.append(f"{run.name}: {error!r}")
                continue
            counts.update(moved := before.moved(after))
            if "finding" in moved:
                lines.append(f"{run.name}: {before.finding} -> {after.finding}")
            elif "incidents" in moved:
                lines.append(f"{run.name}: incidents {before.incidents} -> {after.incidents}")
    moved = ", ".join(f"{name} {count}" for name, count in counts.most_common()) or "nothing"
    print(f"{heuristic.name}: acts on {len(cases)} runs; moved {moved}", *lines, sep="\n    ", flush=True)
    return bool(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH")
    parser.add_argument("--draws", type=int, default=80)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--only", default="", metavar="TEXT", help="the heuristics whose name holds this")
    arguments = parser.parse_args()
    if not (every := heuristics(arguments.only)):
        parser.error(f"no heuristic has {arguments.only!r} in its name")

    fits, cases, count = {}, {each: [] for each in every}, 0
    for run in runs(arguments.paths, range(arguments.first, arguments.first + arguments.draws)):
        with watching(every, differed := set()), remembering(fits):
            before, count = answer(run), count + 1
        for each in differed:
            cases[each].append((run, before))
    needed = sum(report(each, own, fits) for each, own in cases.items())
    print(f"\nOn {count} runs, {needed} of {len(every)} heuristics moved something.")


if __name__ == "__main__":
    main()
