"""How often the finding names the fault, on engines and traffic drawn at random.

    python -m benchmarks.fault_draws [--draws 200] [--first SEED] [--only KIND] [--verbose]
                                     [--scrapes S | --client chunks|ends]

All draws are simulated, by the plain simulator in tests/, which shares no code with the product. Each fault
is established by a twin run without it. Draws are kept in the temporary folder until the simulator changes.
Exits 1 if a target is missed. From scrapes or a client, only that on wrong answers applies.
"""

import argparse
import hashlib
import os
import pickle
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from statistics import fmean

from tests.diagnosis.plain import draws
from tests.diagnosis.plain.draws import KINDS, Draw, draw, kind_of
from tests.diagnosis.plain.judge import Grade, judge

LEAST_NAMED = 0.90  # of the modelled faults
MOST_WRONG = 0.02  # of all draws


@dataclass(frozen=True)
class Outcome:
    kind: str
    engine_kind: str
    traffic: str
    modelled_fault: bool
    grade: Grade


def cache_folder() -> Path:
    sources = sorted(Path(draws.__file__).parent.glob("*.py"))
    digest = hashlib.sha256(sys.version.encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()
    folder = Path(tempfile.gettempdir()) / f"taillens-draws-{os.getuid()}-{digest[:16]}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # loading a pickle runs code
        sys.exit(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


def cached_draw(seed: int, folder: Path) -> Draw:
    path = folder / f"{seed}.pickle"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(draw(seed)))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


def shares(outcomes: list[Outcome]) -> tuple[float | None, float]:
    """Of the modelled faults, the share named, if there are any. Of all draws, the share wrong."""
    named = [each.grade is Grade.NAMED for each in outcomes if each.modelled_fault]
    return fmean(named) if named else None, fmean(each.grade is Grade.WRONG for each in outcomes)


def print_row(name: str, outcomes: list[Outcome]) -> None:
    grades, (named, wrong) = Counter(each.grade for each in outcomes), shares(outcomes)
    counts = "".join(f"{grades[grade]:9}" for grade in Grade)
    print(f"{name:16}{len(outcomes):6}{counts}{'-' if named is None else f'{named:.0%}':>14}{wrong:13.1%}")


def print_table(title: str, outcomes: list[Outcome], key: Callable[[Outcome], str]) -> None:
    print(f"\n{title:16} draws{''.join(f'{grade:>9}' for grade in Grade)}  faults named  draws wrong")
    for name in sorted(set(map(key, outcomes))):
        print_row(name, [each for each in outcomes if key(each) == name])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--only", choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--scrapes", type=float, metavar="S", help="use metrics alone, S seconds apart")
    parser.add_argument("--client", choices=("chunks", "ends"), help="use a client's times of those tokens")
    parser.add_argument("--verbose", action="store_true", help="print every draw, and the finding's text")
    arguments = parser.parse_args()
    if arguments.draws < 1:
        parser.error("--draws must be at least 1")

    seeds = (seed for seed in count(arguments.first) if arguments.only in (None, kind_of(seed)))
    folder = cache_folder()
    outcomes, drawing_s, started = [], 0.0, time.perf_counter()
    for seed in islice(seeds, arguments.draws):
        before = time.perf_counter()
        drawn = cached_draw(seed, folder)
        drawing_s += time.perf_counter() - before
        try:
            said = judge(drawn, arguments.scrapes, arguments.client)
        except Exception as error:
            error.add_note(str(drawn))
            raise
        outcomes.append(
            Outcome(drawn.kind, drawn.engine_kind, drawn.traffic, drawn.modelled_fault, said.grade)
        )
        if arguments.verbose or not said.right:
            print(
                f"{said.grade:8}{drawn} | said {said.cause}{'' if said.fault else ', no fault'}", flush=True
            )
        if arguments.verbose:
            print(f"{'':8}{said.text}")

    print_table("fault", outcomes, lambda each: each.kind)
    print_table("engine", outcomes, lambda each: each.engine_kind)
    print_table("traffic", outcomes, lambda each: each.traffic)
    print()
    print_row("all", outcomes)
    print(f"\nTargets: at least {LEAST_NAMED:.0%} of faults named, at most {MOST_WRONG:.0%} of draws wrong.")
    print(f"{time.perf_counter() - started:.0f} s, of which {drawing_s:.0f} s to simulate or load the draws.")
    named, wrong = shares(outcomes)
    from_spans = not (arguments.scrapes or arguments.client)
    return int(wrong > MOST_WRONG or (from_spans and named is not None and named < LEAST_NAMED))


if __name__ == "__main__":
    sys.exit(main())
