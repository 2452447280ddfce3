"""Kills a loaded server with SIGKILL, again and again, and checks that no span is lost or doubled.

    python -m benchmarks.sigkill [--kills 20]

Senders behave as an SDK does: an export that was not acknowledged is sent again after the restart, and one
that was is never sent again. Exits 1 on any loss or double.
"""

import argparse
import itertools
import random
import sys
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import httpx

from taillens_data.store import Store
from taillens_data.window import Window
from tests.app.servers import TRACE_SERVICE, Server, wait_for
from tests.app.spans import export

SENDERS, SPANS_PER_MESSAGE = 6, 256


def numbers_in(message):
    return range(message * SPANS_PER_MESSAGE, (message + 1) * SPANS_PER_MESSAGE)


class Load:
    def __init__(self):
        self.acknowledged, self.unanswered, self._fresh = set(), deque(), itertools.count()

    def send_until_it_dies(self, send):
        while True:
            try:
                message = self.unanswered.popleft()
            except IndexError:
                message = next(self._fresh)
            try:
                send(export(numbers_in(message)))
            except (grpc.RpcError, httpx.HTTPError):
                self.unanswered.append(message)
                return
            self.acknowledged.add(message)

    def run_and_kill(self, server, seconds):
        before = len(self.acknowledged)
        with server.channel() as channel, ThreadPoolExecutor(SENDERS) as senders:
            ways = [channel.unary_unary(TRACE_SERVICE), lambda body: server.post(body).raise_for_status()]
            sending = [senders.submit(self.send_until_it_dies, ways[n % 2]) for n in range(SENDERS)]
            try:
                wait_for(lambda: len(self.acknowledged) > before + SENDERS)
                time.sleep(seconds)
            finally:
                server.process.kill()
            for each in sending:
                each.result()


def audit(folder, load):
    """Acknowledged spans that are missing, spans stored twice, and spans stored but not yet acknowledged."""
    with Store(folder, read_only=True) as store:  # so that the next server has to recover the file itself
        stored = Counter(store.read("live", Window()).requests["request_id"].to_pylist())
    promised = {f"r{n}" for message in load.acknowledged for n in numbers_in(message)}
    return len(promised - stored.keys()), stored.total() - len(stored), len(stored.keys() - promised)


def survive(folder, kills, longest_s):
    """Yields the spans acknowledged so far and the audit, after each kill."""
    load, chance = Load(), random.Random(0)
    for _ in range(kills):
        with Server(folder) as server:
            load.run_and_kill(server, chance.uniform(0, longest_s))
        yield len(load.acknowledged) * SPANS_PER_MESSAGE, *audit(folder, load)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=20)
    failed = False
    with TemporaryDirectory() as scratch:
        outcomes = survive(Path(scratch) / "data", parser.parse_args().kills, longest_s=2)
        for kill, (acknowledged, lost, doubled, early) in enumerate(outcomes, start=1):
            print(
                f"kill {kill}: {acknowledged:,} acknowledged, {lost} lost, {doubled} doubled, "
                f"{early} stored without an answer"
            )
            failed |= bool(lost or doubled)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
