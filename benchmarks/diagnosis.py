"""The ledger's speed and accuracy, and the replay's speed: python -m benchmarks.diagnosis"""

import time
import timeit
from collections import Counter
from pathlib import Path

import numpy as np

import taillens
from taillens_data.recordings import FOLDER
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.whatif.rerun import rerun
from tests.diagnosis.pipeline import analyze
from tests.diagnosis.simulated import chats, documents, served, together

RERUNS = Path(__file__).with_name("recordings")
RECORDINGS = {path.parent.name: path for path in sorted(FOLDER.glob("*/spans.jsonl.gz"))}
RECORDINGS |= {path.name.partition(".")[0]: path for path in sorted(RERUNS.glob("*.gz"))}


def best_of(repeats, work):
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=repeats))


def speed():
    print(
        "| Recording | Fit error | Covered time / warm diagnosis | Covered time / replay |\n|---|---|---|---|"
    )
    for name, path in RECORDINGS.items():
        rows = taillens.load(path).rows
        found = analyze(rows, AnalysisOptions())
        covered, case = found.diagnosis.period.duration_s, found.shards[0].case
        diagnosis = best_of(2, lambda rows=rows: analyze(rows, AnalysisOptions()))
        replay = best_of(5, lambda each=case: [rerun(each.requests, each.engine) for _ in range(20)])
        error = found.diagnosis.replicas[0].fit_error
        print(f"| {name} | {error:.1%} | {covered / diagnosis:,.0f} | {20 * covered / replay:,.0f} |")


def growth():
    print("\n| Simulated requests, one replica | CPU seconds |\n|---|---|")
    for seconds in (333, 3333, 33_333):
        rows = served(together(chats(seconds=seconds), documents(np.arange(5, seconds, 30))))
        print(
            f"| {rows.requests.num_rows:,} | "
            f"{best_of(1, lambda rows=rows: analyze(rows, AnalysisOptions())):.2f} |"
        )


def by_twin(name):
    """Twin runs hold the same chats in the same order, so lengths and their turn tell which is which."""
    frame, seen = taillens.requests(RECORDINGS[name]), Counter()
    keys = []
    for lengths in zip(frame["prompt_tokens"], frame["output_tokens"], strict=True):
        seen[lengths] += 1
        keys.append(f"{lengths}{seen[lengths]}")
    return frame.set_axis(keys)


def blame():
    print("\n| Recording | Correlation with the measured harm | Share of it found |\n|---|---|---|")
    alone, correlations = by_twin("healthy-a")["e2e_ms"], []
    for name in (name for name in RECORDINGS if name.startswith("mixed")):
        run = by_twin(name)
        chat, sent = run.loc[alone.index], run[run["long_prompt"]]
        began, ended = (
            chat["arrival_ns"].to_numpy(float)[:, None] + ms for ms in (0, chat[["e2e_ms"]].to_numpy() * 1e6)
        )
        busy_from = sent["arrival_ns"].to_numpy(float)
        calm = ((ended < busy_from) | (began > busy_from + sent["ttft_ms"].to_numpy() * 1e6 + 1e9)).all(
            axis=1
        )
        # Two runs of one engine differ a little in speed, which the chats that met no document show.
        harm = chat["e2e_ms"] - alone * chat["e2e_ms"][calm].sum() / alone[calm].sum()
        said = chat["causes_ms.mixed_batch"]
        correlations.append(harm.corr(said))
        print(f"| {name} | {correlations[-1]:.3f} | {said.sum() / harm.sum():.0%} |")
    return correlations


if __name__ == "__main__":
    speed()
    growth()
    blame()
