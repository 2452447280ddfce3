"""Healthy engines and their traffic, drawn at random."""

import math
import random
from dataclasses import dataclass, replace
from statistics import fmean

from tests.diagnosis.plain.costs import Step, realistic_costs
from tests.diagnosis.plain.engine import Run, simulate
from tests.diagnosis.plain.inputs import Engine, Request, Settings

ENGINES = {
    "vllm": Settings("vllm"),
    "sglang": Settings("sglang"),
    "sglang-mixed": Settings("sglang", mixed_chunks=True),
    "trtllm": Settings("trtllm"),
    "trtllm-chunked": Settings("trtllm", chunking=True),
}
# Of prompts and of answers: the median, the sigma of the logarithm, and the most.
LENGTHS = {
    "chats": ((250, 0.5, 1000), (90, 0.5, 400)),
    "sharegpt": ((150, 1.3, 950), (140, 1.0, 1600)),
    "rag": ((1400, 0.3, 3000), (120, 0.45, 500)),
    "conversations": ((140, 0.6, 600), (110, 0.5, 500)),  # of a turn's new tokens
}
ROOMY_KV_TOKENS = 2_000_000
_WARM_UP_MS = -60_000.0


@dataclass(frozen=True)
class Workload:
    engine: Engine
    requests: tuple[Request, ...]

    @property
    def duration(self) -> float:
        return max(request.arrival for request in self.requests)

    def with_engine(self, **changes) -> "Workload":
        return replace(self, engine=replace(self.engine, **changes))

    def with_settings(self, **changes) -> "Workload":
        return self.with_engine(settings=replace(self.engine.settings, **changes))

    def with_requests(self, requests) -> "Workload":
        return replace(self, requests=tuple(sorted(requests, key=lambda request: request.arrival)))

    def run(self, logged: bool = False) -> Run:
        """As on an engine that has been up for a while, the system prompts are cached from the start."""
        systems = {each.system: each.system_tokens for each in self.requests if each.system}
        warm_up = [
            Request(name, _WARM_UP_MS, tokens + 1, 1, system=name, system_tokens=tokens)
            for name, tokens in systems.items()
        ]
        run = simulate(self.engine, [*warm_up, *self.requests], logged)
        return replace(run, results=run.results[len(warm_up) :])


def draw_workload(rng: random.Random, engine_kind: str, traffic: str, speculation: bool) -> Workload:
    settings = ENGINES[engine_kind]
    budgets = [2048, 4096, 8192, 8192, 16_384] if settings.chunks_prompts else [16_384, 32_768]
    settings = replace(
        settings,
        overlap=rng.random() < 0.75,
        budget=rng.choice(budgets),
        kv_tokens=ROOMY_KV_TOKENS,
        drafts=rng.choice([2, 3, 4]) if speculation else 0,
    )
    engine = Engine(settings, realistic_costs(rng), seed=rng.randrange(2**31))
    count = rng.randint(400, 1000)
    acceptance = rng.uniform(0.55, 0.75) if speculation else 0.0
    max_tokens = rng.choice([None, 2048])  # a benchmark that fixes each length, or clients that wait for EOS

    def new_request(number):
        prompt, output = (
            max(2, min(most, round(rng.lognormvariate(math.log(median), sigma))))
            for median, sigma, most in LENGTHS[traffic]
        )
        chance = acceptance and min(0.95, rng.gauss(acceptance, 0.1))
        return Request(f"request-{number}", 0, prompt, output, max_tokens, tenant="chat", acceptance=chance)

    requests = [new_request(number) for number in range(count)]
    if traffic == "conversations":
        return Workload(engine, ()).with_requests(_conversations(rng, engine, requests))
    gap, _ = _pace(rng, engine, requests, cached=0)
    arrivals = sorted(rng.uniform(0, gap * count) for _ in requests)
    return Workload(engine, tuple(replace(r, arrival=at) for r, at in zip(requests, arrivals, strict=True)))


def _pace(rng, engine, requests, cached):
    """The mean time between arrivals, and per output token, at a batch size that suits the engine."""
    batch, prefill_share = rng.uniform(5, 30), rng.uniform(0.12, 0.3)
    prompt, output = fmean(each.prompt for each in requests), fmean(each.output for each in requests)
    settings = engine.settings
    decode = Step(round(batch), round(batch * (cached + prompt + output / 2)), drafts=settings.drafts)
    chunks = ((round(prompt), cached),)
    if settings.policy == "sglang" and not settings.mixed_chunks:
        prefill = engine.step_time(Step(0, 0, chunks))
    else:
        prefill = engine.step_time(decode._replace(chunks=chunks)) - engine.step_time(decode)
    tokens_per_step = fmean(sum(r.acceptance**n for n in range(settings.drafts + 1)) for r in requests)
    per_token = engine.step_time(decode) / tokens_per_step
    gap = max(output * per_token / batch + prefill, prefill / prefill_share)
    return gap, per_token / (1 - prefill / gap)


def _conversations(rng, engine, requests):
    """Strings the requests into sessions. The next turn comes some seconds after the answer is due."""
    systems = {f"system-{number}": rng.randint(1000, 6000) for number in range(rng.randint(1, 3))}
    gap, per_token = _pace(rng, engine, requests, cached=round(fmean(systems.values())) + 1000)
    turns, clock = [], 0.0
    sessions = []  # of (when its user writes again, turns left, its last turn)
    for request in requests:
        clock += rng.expovariate(1 / gap)
        ready = min(sessions, key=lambda each: each[0], default=None)
        if ready and ready[0] <= clock:
            sessions.remove(ready)
            _, left, last = ready
            session, system = last.session, last.system
            history = last.prompt + last.output - last.system_tokens
        else:
            left, history = rng.randint(4, 12), 0
            session, system = f"session-{len(turns)}", rng.choice(list(systems))
        turn = replace(request, arrival=clock, prompt=systems[system] + history + request.prompt)
        turn = replace(turn, session=session, history=history, system=system, system_tokens=systems[system])
        turns.append(turn)
        if left > 1:
            sessions.append((clock + 1.5 * turn.output * per_token + rng.uniform(1000, 6000), left - 1, turn))
    return turns
