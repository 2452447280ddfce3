"""How much live ingest slows the Overview page, timed over the page's own websocket."""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import ClientConnection, connect

from benchmarks.fleet_store import RUN
from tests.app.servers import Server
from tests.app.spans import SPACING_NS, export

SPANS_PER_S = 5000

_SPANS, _SENDERS = 512, 8
_TURNS, _TURN_S = 6, 6.0


def page_times(folder: Path) -> tuple[float, float, float]:
    """The page's seconds when idle and under ingest, which take turns; and the spans/s that were stored."""
    idle, busy, rates = [], [], []
    with (
        Server(folder) as server,
        connect(f"ws{server.url[4:]}/_stcore/stream", max_size=None, proxy=None) as page,
    ):
        _draw(page)
        for turn in range(_TURNS + 1):
            exports = _exports(turn)
            quiet = _draw_for_a_turn(page)
            with _sending(server, exports, rates):
                loaded = _draw_for_a_turn(page)
            if turn:  # the first starts the decoders, and the server compiles its replay meanwhile
                idle += quiet
                busy += loaded
    return statistics.median(idle), statistics.median(busy), statistics.median(rates[1:])


def _exports(turn: int) -> list[bytes]:
    """Each replica's share of a turn's spans, which have just ended."""
    count = int(SPANS_PER_S * _TURN_S / _SPANS)
    bodies = []
    for number in range(count):
        first = (turn * count + number) * _SPANS
        start_ns = time.time_ns() - (first + _SPANS + 300) * SPACING_NS
        bodies.append(export(range(first, first + _SPANS), f"engine-{number % _SENDERS}", start_ns))
    return bodies


@contextmanager
def _sending(server: Server, bodies: list[bytes], rates: list[float]) -> Iterator[None]:
    started, ends = time.perf_counter(), []

    def send(sender: int) -> None:
        for number in range(sender, len(bodies), _SENDERS):
            time.sleep(max(0, started + number * _SPANS / SPANS_PER_S - time.perf_counter()))
            server.post(bodies[number]).raise_for_status()
            ends.append(time.perf_counter())

    senders = [threading.Thread(target=send, args=[number]) for number in range(_SENDERS)]
    for sender in senders:
        sender.start()
    yield
    for sender in senders:
        sender.join()
    rates.append(len(ends) * _SPANS / (max(ends) - started))


def _draw_for_a_turn(page: ClientConnection) -> list[float]:
    times: list[float] = []
    while sum(times) < _TURN_S * 0.9:
        times.append(_draw(page))
    return times


def _draw(page: ClientConnection) -> float:
    asked, charts = BackMsg(), 0
    asked.rerun_script.query_string = f"run={RUN}"
    started = time.perf_counter()
    page.send(asked.SerializeToString())
    while (told := ForwardMsg.FromString(page.recv(600))).WhichOneof("type") != "script_finished":
        kind = told.delta.new_element.WhichOneof("type")
        assert kind != "exception", told.delta.new_element.exception.message
        charts += kind == "plotly_chart"
    assert charts, "the page drew no chart"
    return time.perf_counter() - started
