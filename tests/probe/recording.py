"""Reads the probe's output as docs/probe.md describes it, with none of the product's code."""

import gzip
import json
import time
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Recording:
    resource: dict = field(default_factory=dict)
    spans: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    samples: dict = field(default_factory=lambda: defaultdict(list))

    @property
    def requests(self):
        return {span["gen_ai.request.id"]: span for span in self.spans if "taillens.outcome" in span}

    def last(self, name):
        return self.samples[f"taillens_{name}"][-1]


def read(path):
    data = path.read_bytes()
    recording = Recording()
    *lines, _being_written = (gzip.decompress(data) if path.suffix == ".gz" else data).split(b"\n")
    for line in lines:
        export = json.loads(line)
        for owner in export.get("resourceSpans", []):
            recording.resource = attributes(owner["resource"])
            for span in owner["scopeSpans"][0]["spans"]:
                recording.spans.append(span | attributes(span))
                if span["name"] == "taillens.steps":
                    recording.steps += unpack(
                        attributes(span)["taillens.steps"], int(span["startTimeUnixNano"])
                    )
        for owner in export.get("resourceMetrics", []):
            for metric in owner["scopeMetrics"][0]["metrics"]:
                points = (metric.get("sum") or metric["gauge"])["dataPoints"]
                recording.samples[metric["name"]] += [point["asDouble"] for point in points]
    return recording


def attributes(item):
    return {pair["key"]: _value(pair["value"]) for pair in item.get("attributes", [])}


def _value(value):
    ((kind, content),) = value.items()
    if kind == "arrayValue":
        return [_value(item) for item in content["values"]]
    return int(content) if kind == "intValue" else content


def unpack(text, start_ns=0):
    record = json.loads(text)
    ids, members = record["ids"], {}
    for step in record["steps"]:
        for position in step.get("left", []):
            del members[position]
        members |= {position: (prefill, output) for position, prefill, output in step.get("set", [])}
        yield step | {
            "start": start_ns + step["start"],
            "end": start_ns + step["end"],
            "size": len(members),
            "members": {ids[position]: counts for position, counts in members.items()},
            "preempted": [ids[position] for position in step.get("preempted", [])],
        }


def answer(probe, request_id, **details):
    """A whole request of one step."""
    probe.arrive(request_id, 10, **details)
    probe.end_step(probe.begin_step({request_id: 10}), {request_id: 1})
    probe.finish(request_id)


def eventually(check, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result
