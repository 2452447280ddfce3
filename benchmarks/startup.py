"""`taillens diagnose` on one recording, beside the bare imports: python -m benchmarks.startup"""

import os
import subprocess
import sys
import time
from statistics import median

from taillens_data.recordings import FOLDER

ROUNDS = 7
TARGET = 8
COMMANDS = {
    "import duckdb, numpy, pyarrow": ["-c", "import duckdb, numpy, pyarrow"],
    "taillens --version": ["-m", "taillens", "--version"],
    "taillens diagnose, healthy-a": ["-m", "taillens", "diagnose", FOLDER / "healthy-a"],
    "taillens diagnose, mixed-8192": ["-m", "taillens", "diagnose", FOLDER / "mixed-8192"],
}


def seconds(arguments):
    """Wall and CPU time of a whole process."""
    wall, cpu = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - wall, sum(os.times()[2:4]) - cpu


def main():
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does, so that the floor has it too
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    rounds = int(sys.argv[1]) if sys.argv[1:] else ROUNDS
    # In turns, so that a change in the machine's speed meets all alike. The first round compiles.
    _, *timed = ([seconds(arguments) for arguments in COMMANDS.values()] for _ in range(rounds + 1))
    medians = [[median(each) for each in zip(*runs, strict=True)] for runs in zip(*timed, strict=True)]
    floor_wall, floor_cpu = medians[0]
    print(f"| Median of {rounds} | Wall, s | CPU, s | Times the imports, wall | CPU |\n|---|--:|--:|--:|--:|")
    for name, (wall, cpu) in zip(COMMANDS, medians, strict=True):
        print(f"| {name} | {wall:.2f} | {cpu:.2f} | {wall / floor_wall:.1f} | {cpu / floor_cpu:.1f} |")
    print(f"The target for a diagnosis is {TARGET} times.")


if __name__ == "__main__":
    main()
