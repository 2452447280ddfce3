"""Prefill and decode pools of the plain simulator, as their scrapes show them.

A prefill replica is an engine whose answers have one token. A decode replica is one whose prompts cost
nothing, and whose requests cannot be admitted until their KV has come.
"""

import random
import re
from dataclasses import dataclass, replace

from tests.diagnosis.plain.costs import LinearCosts
from tests.diagnosis.plain.inputs import Engine, Request, Settings
from tests.diagnosis.plain.scrapes import to_text
from tests.diagnosis.plain.spans import START_NS
from tests.diagnosis.plain.workloads import Workload


def without(text, pattern):
    return "".join(line for line in text.splitlines(True) if not re.search(pattern, line))


def beside(text, metric, name, value, label=""):
    """A new series, with the labels and times of `metric`. `value` takes the time in the run, in ms."""
    lines = re.findall(rf"^{metric}{{(.*)}} \S+ (\d+)$", text, re.MULTILINE)
    return text + "".join(
        f"{name}{{{labels}{label}}} {value(int(ms) - START_NS // 10**6)} {ms}\n" for labels, ms in lines
    )


def count_of(intervals):
    return lambda now: sum(start <= now < end for start, end in intervals)


def sum_of(events):
    return lambda now: sum(amount for at, amount in events if at <= now)


@dataclass(frozen=True)
class Pools:
    engine: str = "vllm"
    push: bool = False  # the decode replica gets the request at once, as SGLang's always does
    prefills: int = 2
    per_s: float = 5
    slow_link_ms: float = 0  # more for each transfer to decode-1, from 30 to 70 s
    slower: float = 1  # prefill-1
    kv_tokens: int = 500_000  # of each decode replica
    shows: str = "reasons"  # of a transfer in vLLM: or "nixl", or "nothing"
    every_s: float = 5
    seconds: int = 100
    seed: int = 0

    def run(self):
        """The scrapes, and each whole request's TTFT in ms."""
        rng = random.Random(self.seed)
        arrivals = sorted(
            rng.uniform(0, 1000 * self.seconds) for _ in range(round(self.seconds * self.per_s))
        )
        requests = [
            Request(str(number), at, rng.randint(500, 2500), rng.randint(15, 45))
            for number, at in enumerate(arrivals)
        ]
        text, ready, ttfts = "", {}, []
        for number in range(self.prefills):
            costs = LinearCosts(base=10, sequence=0, prefill_token=0.11 * (self.slower if number == 1 else 1))
            own = Workload(Engine(Settings(kv_tokens=500_000), costs), ())
            own = own.with_requests(replace(each, output=1) for each in requests[number :: self.prefills])
            ready |= {each.request.id: each.finish for each in own.run().results}
            text += self._prefill_text(own, f"prefill-{number}")
        for number in range(2):
            moved = {
                each.id: 0.005 * each.prompt
                + self.slow_link_ms * (number == 1 and 30e3 < each.arrival < 70e3)
                for each in requests
            }
            starts = {
                e.id: e.arrival if self.push or self.engine == "sglang" else ready[e.id] for e in requests
            }
            costs = LinearCosts(base=40, sequence=0.2, prefill_token=0)
            own = Workload(Engine(Settings(kv_tokens=self.kv_tokens), costs), ()).with_requests(
                replace(e, arrival=starts[e.id], grammar_wait=ready[e.id] + moved[e.id] - starts[e.id])
                for e in requests[number::2]
            )
            results = own.run().results
            ttfts += [each.first - arrivals[int(each.request.id)] for each in results]
            text += self._decode_text(own, f"decode-{number}", results, moved)
        return text, ttfts

    def _prefill_text(self, workload, pod):
        text = to_text(workload, engine=self.engine, pod=pod, every_s=self.every_s)
        if self.engine == "vllm":
            return text
        forward = sum_of([(e.first, (e.first - e.admitted) / 1000) for e in workload.run().results])
        stages = "sglang:per_stage_req_latency_seconds_sum"
        text = beside(text, "sglang:num_running_reqs", stages, forward, ',stage="prefill_forward"')
        return without(text, "time_to_first_token").replace("{", '{engine_type="prefill",')

    def _decode_text(self, workload, pod, results, moved):
        text = to_text(workload, engine=self.engine, pod=pod, every_s=self.every_s)
        loading = count_of([(e.queued, e.queued + e.request.grammar_wait) for e in results])
        if self.engine == "sglang":
            running, loaded = "sglang:num_running_reqs", [e.queued + e.request.grammar_wait for e in results]
            blocked = count_of([(at + 100, e.admitted) for at, e in zip(loaded, results, strict=True)])
            text = without(text, "num_queue_reqs|queue_time").replace("{", '{engine_type="decode",')
            text = beside(text, running, "sglang:num_decode_transfer_queue_reqs", loading)
            return beside(text, running, "sglang:num_decode_prealloc_queue_reqs", blocked)
        series = {"external_prefix_cache_hits_total": sum_of([(e.first, e.request.prompt) for e in results])}
        if self.shows == "nixl":
            ends = [(e.admitted, moved[e.request.id] / 1000) for e in results]
            series["nixl_xfer_time_seconds_sum"] = sum_of(ends)
            series["nixl_xfer_time_seconds_count"] = sum_of([(at, 1) for at, _ in ends])
        text, running = without(text, "tokens_cached|kv_computed"), "vllm:num_requests_running"
        for name, value in series.items():
            text = beside(text, running, f"vllm:{name}", value)
        if self.shows == "reasons":
            text = beside(text, running, "vllm:num_requests_waiting_by_reason", loading, ',reason="deferred"')
        return text
