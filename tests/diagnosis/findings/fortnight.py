"""Two weeks of the plain simulator, with a minute or two of traffic in each day, and a weekly cycle."""

import random
from dataclasses import replace

import pyarrow as pa

from taillens_data.tables import Rows
from taillens_diagnosis.findings.trend import DAY_NS
from tests.diagnosis.plain import scrapes, spans
from tests.diagnosis.plain.inputs import Slowdown
from tests.diagnosis.scrapes.engines import chats

# The run starts on a Monday. The weekend has half the load, but longer answers, and is the slowest time.
_LOAD = (0.9, 1.0, 1.1, 1.15, 1.0, 0.5, 0.5)
_ANSWERS = (1, 1, 1, 1, 1, 1.5, 1.5)
_DAY_MS = DAY_NS / 1e6


def day(number, seed, *, load=1, prompts=1, answers=1, slower=1, hits=None, stall_s=0):
    rng = random.Random(f"{seed}-{number}")
    per_s = 4 * load * _LOAD[number % 7] * rng.gauss(1, 0.04)
    workload = chats(f"{seed}-{number}", per_s, 90, slower * rng.gauss(1, 0.01))
    requests = [
        replace(
            each,
            prompt=round(each.prompt * prompts),
            output=round(each.output * answers * _ANSWERS[number % 7]),
        )
        for each in workload.requests
    ]
    if hits is not None:
        requests = [
            replace(each, prompt=each.prompt + 800, system="shared", system_tokens=800)
            if rng.random() < hits
            else replace(each, prompt=each.prompt + 800)
            for each in requests
        ]
    stalls = (Slowdown(40_000, 40_000 + 1000 * stall_s),) if stall_s else ()
    return workload.with_requests(requests).with_engine(slowdowns=stalls)


def fortnight(seed=0, stall_s=0, days=14, **last):
    """Each figure moves steadily from 1 on the first day to the one given on the last."""
    return [
        day(
            number,
            seed,
            stall_s=stall_s * (number == 9),
            **{name: 1 + (value - 1) * number / (days - 1) for name, value in last.items()},
        )
        for number in range(days)
    ]


def as_spans(days):
    tables = []
    for number, workload in enumerate(days):
        table = spans.to_rows(workload.run().results).requests
        later = pa.array(table["arrival_ns"].to_numpy() + number * DAY_NS)
        tables.append(table.set_column(table.column_names.index("arrival_ns"), "arrival_ns", later))
    return Rows(pa.concat_tables(tables))


def as_text(days):
    """The counters go on from one day to the next."""
    lines, totals = [], {}
    for number, workload in enumerate(days):
        before = dict(totals)
        for line in scrapes.to_text(workload, every_s=10).splitlines():
            series, value, ms = line.split()
            is_gauge = "num_requests_" in series or "usage" in series
            totals[series] = float(value) + (0 if is_gauge else before.get(series, 0))
            lines.append(f"{series} {totals[series]} {int(ms) + round(number * _DAY_MS)}\n")
    return "".join(lines)


def as_scrapes(days):
    return scrapes.to_rows(as_text(days))
