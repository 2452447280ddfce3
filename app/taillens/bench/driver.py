"""Sends planned requests to a server, scrapes it meanwhile, and says where the run left its plan."""

import asyncio
import gc
import math
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from taillens.bench.discovery import Server, get
from taillens.bench.exchange import Exchange, now_ns
from taillens.bench.folder import Folder
from taillens.bench.levels import Level
from taillens_collectors.formats.bench import Line
from taillens_data.errors import TaillensError
from taillens_data.privacy.rows import Filter
from taillens_data.privacy.text import as_id
from taillens_data.tables import Outcome
from taillens_diagnosis.core.slo import CLASS_ATTRIBUTE
from taillens_probe.lab.driver import Answer
from taillens_probe.lab.load import Planned

_SCRAPE_EVERY_S = 1
_PREPARE_NS = 10**9  # a prompt is written this long before it is due, so that a burst leaves together
_OPEN_FILES = 65_536  # each request in flight has a socket, and the usual soft limit is 1,024
_LATE_MS = 20  # about one decode step
_LATE_SHARE = 0.01  # enough late requests to reach a P99
_LENGTH_SHARE = 0.05  # a length within this share of the plan counts as kept
_LENGTH_TOKENS = 3  # as does one within this many tokens, since a word can be several
_FOR_PHASES = {
    "vllm": "Start it with --enable-per-request-metrics",
    "sglang": "Start it with --enable-metrics, and give an address that has /generate",
}


@dataclass
class Run:
    lines: list[Line] = field(default_factory=list)  # as saved, less their gaps
    answers: list[Answer] = field(default_factory=list)
    messages: dict[str | None, str] = field(default_factory=dict)  # the first of each reason for failing
    scrapes: int = 0
    missed_scrapes: int = 0
    interrupted: bool = False


class Driver:
    def __init__(
        self, server: Server, folder: Folder, timeout_s: float, on_done: Callable[[], object]
    ) -> None:
        self._server, self._folder, self._timeout_s, self._on_done = server, folder, timeout_s, on_done
        self._run = Run()

    def drive(self, levels: Sequence[Level], warm_up: Planned | None) -> Run:
        """After Ctrl+C or SIGTERM it returns what it has."""
        try:
            with _prepared_process():
                asyncio.run(self._drive(levels, warm_up))
        except* KeyboardInterrupt:
            self._run.interrupted = True
        except* TaillensError as errors:
            raise errors.exceptions[0] from None
        self._run.answers.sort(key=lambda answer: answer.arrival_ns)
        return self._run

    async def _drive(self, levels: Sequence[Level], warm_up: Planned | None) -> None:
        if warm_up:
            await self._exchange(Exchange(), self._body(warm_up))
        metrics = await self._find_metrics()
        async with asyncio.TaskGroup() as background:
            scraping = background.create_task(self._keep_scraping(metrics)) if metrics else None
            for level in levels:  # each starts when the one before has all its answers
                await (self._closed_loop(level, level.clients) if level.clients else self._open_loop(level))
            if scraping:
                scraping.cancel()
        if metrics:
            await self._scrape(metrics)

    async def _open_loop(self, level: Level) -> None:
        """A request leaves at its time however many are unanswered, so a backlog counts against it."""
        start_ns = now_ns() + _PREPARE_NS // 10
        async with asyncio.TaskGroup() as requests:
            for request in level.requests():
                due_ns = start_ns + round(request.at_s * 1e9)
                await _sleep_until(due_ns - _PREPARE_NS)
                requests.create_task(self._send(request, due_ns))

    async def _closed_loop(self, level: Level, clients: int) -> None:
        """Each client sends its next request when its last one has ended."""
        requests, end_ns = level.requests(), now_ns() + (level.duration_s or math.inf) * 1e9

        async def client() -> None:
            while now_ns() < end_ns and (request := next(requests, None)):
                await self._send(request, now_ns())

        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(client())

    def _body(self, request: Planned) -> bytes:
        return self._server.api.body(self._server.filler.text(request), request.output_tokens)

    async def _exchange(self, exchange: Exchange, body: bytes) -> None:
        await exchange.run(self._server.endpoint, self._server.api.path, body, self._timeout_s)

    async def _send(self, request: Planned, due_ns: int) -> None:
        body = self._body(request)
        await _sleep_until(due_ns)
        exchange = Exchange()
        try:
            await self._exchange(exchange, body)
        finally:
            self._keep(request, due_ns, exchange)

    def _keep(self, request: Planned, due_ns: int, exchange: Exchange) -> None:
        line = _line(request, due_ns, exchange)
        self._folder.add(line)
        line.gaps_ms = []
        self._run.lines.append(line)
        answer = Answer(request, exchange.sent_ns, exchange.chunk_ns[:1])
        if exchange.outcome is Outcome.COMPLETED:
            answer.end_ns = exchange.end_ns
            answer.output_tokens = exchange.reported.output_tokens or len(exchange.chunk_ns)
        else:
            self._run.messages.setdefault(exchange.reason, exchange.message)
        self._run.answers.append(answer)
        self._on_done()

    async def _find_metrics(self) -> str | None:
        """Some versions of vLLM redirect the first of these to the second."""
        for path in ("/metrics", "/metrics/"):
            if await self._scrape(whole_path := self._server.endpoint.root_path + path):
                return whole_path
        return None

    async def _keep_scraping(self, path: str) -> None:
        while True:
            await asyncio.sleep(_SCRAPE_EVERY_S)
            self._run.missed_scrapes += not await self._scrape(path)

    async def _scrape(self, path: str) -> bool:
        page = await get(self._server.endpoint, path)
        kept = page is not None and self._folder.add_scrape(page, now_ns())
        self._run.scrapes += kept
        return kept


def _line(request: Planned, due_ns: int, exchange: Exchange) -> Line:
    def ms(ns: int) -> float:
        return round(ns / 1e6, 3)

    attributes = {"route": request.route, **dict(request.attributes)}
    if request.offline:
        attributes[CLASS_ATTRIBUTE] = "offline"
    return Line(
        id=as_id(exchange.id or request.id),
        outcome=exchange.outcome,
        reason=exchange.reason and as_id(exchange.reason),
        sent_ns=exchange.sent_ns,
        late_ms=ms(max(exchange.sent_ns - due_ns, 0)),
        e2e_ms=ms(exchange.end_ns - exchange.sent_ns),
        ttft_ms=ms(exchange.chunk_ns[0] - exchange.sent_ns) if exchange.chunk_ns else None,
        gaps_ms=[ms(later - earlier) for earlier, later in pairwise(exchange.chunk_ns)],
        planned_prompt_tokens=request.prompt_tokens,
        planned_output_tokens=request.output_tokens,
        reported=exchange.reported,
        attributes=Filter().attributes(attributes),
    )


async def _sleep_until(moment_ns: int) -> None:
    await asyncio.sleep(max(moment_ns - now_ns(), 0) / 1e9)


@contextmanager
def _prepared_process() -> Iterator[None]:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    before = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    gc.freeze()  # a collection that walks the plan and every module would read as a stall of the server
    try:
        yield
    finally:
        gc.unfreeze()
        signal.signal(signal.SIGTERM, before)


def doubts(run: Run, server: Server) -> Iterator[str]:
    if run.interrupted:
        yield (
            f"The run was stopped after {len(run.lines):,} requests. "
            "Those in flight count as cancelled, so the slowest may be missing from the latencies."
        )
    late = [line.late_ms for line in run.lines if line.late_ms > _LATE_MS]
    if len(late) > _LATE_SHARE * len(run.lines):
        yield (
            f"The client fell behind: {len(late):,} of {len(run.lines):,} requests left over {_LATE_MS} ms "
            f"late, the worst by {max(late):,.0f} ms, and it may have timed tokens as late. "
            "Lower the load, or give it a core of its own."
        )
    if run.missed_scrapes:
        yield f"The server missed {run.missed_scrapes:,} of {run.missed_scrapes + run.scrapes:,} scrapes."
    if completed := [line for line in run.lines if line.outcome is Outcome.COMPLETED]:
        yield from _lengths(completed, server)
        if all(line.ttft_ms is None for line in completed):
            yield "The server did not stream its answers, so only E2E is known."
        elif server.engine in _FOR_PHASES and all(line.reported.prefill_ms is None for line in completed):
            yield f"The server can also report each request's phases. {_FOR_PHASES[server.engine]}."


def _lengths(lines: list[Line], server: Server) -> Iterator[str]:
    if not any(line.reported.prompt_tokens for line in lines):
        yield "The server counted no tokens, so prompt lengths are as planned, and a chunk counts as a token."
        return
    prompts = [(line.reported.prompt_tokens, line.planned_prompt_tokens) for line in lines]
    if text := _differences("prompts", prompts):
        added = server.filler.added_tokens
        too_short = any(planned <= added for _, planned in prompts)
        yield f"{text} It adds {added:,} tokens to each, so none can be shorter." if too_short else text
    answers = [(line.reported.output_tokens, line.planned_output_tokens) for line in lines]
    if text := _differences("answers", answers):
        yield f"{text} It may not honour ignore_eos, or its context may be too small."


def _differences(what: str, pairs: list[tuple[int | None, int]]) -> str | None:
    differing = [
        (counted, planned)
        for counted, planned in pairs
        if counted is not None and abs(counted - planned) > max(_LENGTH_SHARE * planned, _LENGTH_TOKENS)
    ]
    if not differing:
        return None
    counted, planned = (median(each) for each in zip(*differing, strict=True))
    return (
        f"By the server's count, {len(differing):,} of {len(pairs):,} {what} were not as long as planned: "
        f"a median of {counted:,.0f} tokens instead of {planned:,.0f}."
    )
