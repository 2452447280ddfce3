"""Requests with plain random latencies, and what the rules make of them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from taillens_data.tables import SAMPLES
from taillens_diagnosis.alerts.gauges import Gauges
from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.rules import DEFAULTS
from tests.diagnosis.simulated import START_NS, nanoseconds, requests_table


def flow(since_s, until_s, times=1.0, rate=10.0, replica="engine", start_ns=START_NS, **columns):
    """`times` is how much slower than usual: a number, or a function of the arrival in seconds."""
    random = np.random.default_rng([since_s, until_s, len(replica)])
    at = np.sort(random.uniform(since_s, until_s, round((until_s - since_s) * rate)))
    ttft = 50 * np.exp(random.normal(0, 0.25, len(at))) * (times(at) if callable(times) else times)
    output = random.integers(40, 80, len(at))
    ids = [f"{replica}-{since_s}-{number}" for number in range(len(at))]
    timed = {"arrival_ns": start_ns + nanoseconds(at * 1000), "ttft_ns": nanoseconds(ttft)}
    timed |= {"e2e_ns": nanoseconds(ttft * (1 + output / 6)), "trace_id": ids, "request_id": ids}
    own = {name: value(at) if callable(value) else value for name, value in columns.items()}
    return requests_table(len(at), replica, **timed, prompt_tokens=200, output_tokens=output, **own)


def gauge(name, since_s, until_s, value, replica="engine"):
    rows = [
        {"replica": replica, "name": name, "series": "", "time_ns": START_NS + second * 10**9}
        | {"value": value(second) if callable(value) else value}
        for second in range(since_s, until_s, 2)
    ]
    return pa.Table.from_pylist(rows, SAMPLES)


def rule(kind, **changes):
    return replace(DEFAULTS[kind], **changes)


def changes(rules, *tables, samples=(), rule_engine=None, static=False):
    """(second, alert) for each change of state."""
    rule_engine = rule_engine or RuleEngine(rules, START_NS)
    rule_engine.gauges = Gauges(pa.concat_tables([SAMPLES.empty_table(), *samples]))
    if static:
        rule_engine.conditions = {"policy": "static"}
    passes = rule_engine.play(pa.concat_tables(tables), 10)
    return [((time_ns - START_NS) / 1e9, alert) for time_ns, changed in passes for alert in changed]


def story(rules, *tables, **more):
    """The same, without what was only pending."""
    return [
        (at, alert.state.value) for at, alert in changes(rules, *tables, **more) if alert.state != "pending"
    ]
