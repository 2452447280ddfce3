"""A run of the plain simulator as vLLM's or SGLang's log would show it."""

from bisect import bisect_left, bisect_right
from datetime import UTC, datetime

from tests.diagnosis.plain.spans import START_NS


def moment(seconds):
    return datetime.fromtimestamp(START_NS // 10**9 + seconds, UTC)


def statistics(seconds, running, waiting=0, *, usage=0.01, prompt=3000, output=1000, preemptions=0):
    preempted = f"Preemptions: {preemptions}, " if preemptions else ""
    return (
        f"(APIServer pid=1) INFO {moment(seconds):%m-%d %H:%M:%S} [loggers.py:259] Engine 000: "
        f"Avg prompt throughput: {prompt:.1f} tokens/s, Avg generation throughput: {output:.1f} tokens/s, "
        f"Running: {running} reqs, Waiting: {waiting} reqs, {preempted}"
        f"GPU KV cache usage: {usage:.1%}, Prefix cache hit rate: 0.0%\n"
    )


def sglang(seconds, message, ranks="TP0"):
    return f"[{moment(seconds):%Y-%m-%d %H:%M:%S} {ranks}] {message}\n"


def decode(seconds, running, waiting=0, *, usage=0.01, rate=400, ranks="TP0"):
    state = f"#running-req: {running}, #token: 9, token usage: {usage:.2f}, cuda graph: True"
    return sglang(
        seconds, f"Decode batch, {state}, gen throughput (token/s): {rate:.2f}, #queue-req: {waiting}", ranks
    )


def prefill(seconds, tokens, running, waiting=0, *, usage=0.01):
    state = f"token usage: {usage:.2f}, #running-req: {running}, #queue-req: {waiting}, "
    return sglang(seconds, f"Prefill batch, #new-seq: 1, #new-token: {tokens}, #cached-token: 0, {state}")


def of_vllm(workload):
    run, kv_tokens = workload.run(logged=True), workload.engine.settings.kv_tokens
    times, found = [step.time for step in run.log], []
    for end in range(10_000, int(times[-1]), 10_000):
        first, stop = bisect_right(times, end - 10_000), bisect_right(times, end)
        steps, last = run.log[first:stop], run.log[max(stop - 1, 0)]
        line = statistics(
            end // 1000,
            last.running,
            last.waiting,
            usage=min(last.kv_tokens / kv_tokens, 1),
            prompt=sum(e.request.prompt - e.cached for e in run.results if end - 10_000 < e.first <= end)
            / 10,
            output=sum(step.tokens for step in steps) / 10,
            preemptions=sum(step.preemptions for step in steps),
        )
        found.append(line)
    return "".join(found)


def of_sglang(workload):
    run, kv_tokens = workload.run(logged=True), workload.engine.settings.kv_tokens
    times, found = [step.time for step in run.log], []
    admitted, finished = sorted(e.admitted for e in run.results), sorted(e.finish for e in run.results)
    for each in run.results:
        step = run.log[max(bisect_right(times, each.admitted) - 1, 0)]
        running = bisect_left(admitted, each.admitted) - bisect_left(finished, each.admitted)
        tokens, usage = each.request.prompt - each.cached, min(step.kv_tokens / kv_tokens, 1)
        found.append(
            (each.admitted, prefill(each.admitted / 1000, tokens, running, step.waiting, usage=usage))
        )
    decodes = [step for step in run.log if step.gaps]
    for place in range(40, len(decodes), 40):
        step, tokens = decodes[place], sum(len(each.gaps) for each in decodes[place - 39 : place + 1])
        rate, usage = (
            1000 * tokens / (step.time - decodes[place - 40].time),
            min(step.kv_tokens / kv_tokens, 1),
        )
        found.append(
            (step.time, decode(step.time / 1000, len(step.gaps), step.waiting, usage=usage, rate=rate))
        )
    return "".join(line for _, line in sorted(found))
