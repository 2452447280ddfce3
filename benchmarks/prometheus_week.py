"""Diagnoses a week of 8 replicas from a mock of Prometheus: python -m benchmarks.prometheus_week

Each replica repeats ten simulated minutes, scraped every 15 s. One is half as fast for an hour.
"""

import json
import multiprocessing
import re
import resource
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np

import taillens
from taillens.base.times import timestamp
from tests.diagnosis.plain.scrapes import to_text
from tests.diagnosis.scrapes.engines import chats

REPLICAS, DAYS, EVERY_S = 8, 7, 15
START_S = 1_700_006_400  # a midnight
SCRAPES = DAYS * 86_400 // EVERY_S
REPEATED = 41  # intervals; a prime, so that no grid always meets the same scrape
SLOW = slice(3 * 5760 + 2400, 3 * 5760 + 2640)  # from 10:00 to 11:00


def repeated(slower):
    """Each series' values, or a counter's gains, for the whole week."""
    series = defaultdict(list)
    for line in to_text(chats(0, 2, 660, slower=slower), every_s=EVERY_S).splitlines():
        head, value, _ = line.split()
        series[head].append(float(value))
    return {
        head: np.resize((np.diff(values) if is_counter(head) else values[1:])[1 : REPEATED + 1], SCRAPES)
        for head, values in series.items()
    }


def is_counter(head):
    return head.partition("{")[0].endswith(("_total", "_sum", "_count", "_bucket"))


def fleet():
    usual, slow = repeated(1), repeated(2)
    for replica in range(REPLICAS):
        for head, values in usual.items():
            own = np.roll(values, 5 * replica)
            if replica == 0:
                own[SLOW] = slow[head][SLOW]
            labels = dict(re.findall(r'(\w+)="(.*?)"', head))
            labels |= {"__name__": head.partition("{")[0], "pod": f"pod-{replica}"}
            yield labels, np.cumsum(own) if is_counter(head) else own


def answer(series, route, fields):
    if route == "values":
        return sorted({labels["__name__"] for labels, _ in series})
    if fields["query"] == "vector(time())":
        return {"result": [{"value": [time.time(), str(time.time())]}]}
    if route == "query_range":
        start, end, step = (int(float(fields[key])) for key in ("start", "end", "step"))
    else:
        end, step = int(float(fields["time"])), EVERY_S
        start = end - int(re.search(r"\[(\d+)ms", fields["query"])[1]) // 1000
    times = [at for at in range(start, end + 1, step) if 0 <= (at - START_S) // EVERY_S < SCRAPES]
    places = (np.array(times, int) - START_S) // EVERY_S
    result = [
        {"metric": labels, "values": list(zip(times, map(str, values[places].tolist()), strict=True))}
        for labels, values in series
    ]
    return {"result": result}


def serve(ports):
    series = list(fleet())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
            data = answer(series, url.path.rpartition("/")[2], dict(parse_qsl(body.decode() or url.query)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"status": "success", "data": data}).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        ports.put((server.server_port, len(series)))
        server.serve_forever()


def report(stage):
    used = resource.getrusage(resource.RUSAGE_SELF)
    print(f"{stage}: {time.process_time():.0f} s of CPU so far, at most {used.ru_maxrss / 2**20:.1f} GiB")


def main():
    context = multiprocessing.get_context("spawn")
    context.Process(target=serve, args=(ports := context.Queue(),), daemon=True).start()
    port, series = ports.get(timeout=600)
    since, until = (timestamp((START_S + days * 86_400) * 10**9) for days in (0, DAYS))
    trace = taillens.load(prometheus=f"http://127.0.0.1:{port}", since=since, until=until)
    report(f"Read {len(trace.rows.samples):,} rows of {series * SCRAPES:,} values in {series:,} series")
    found = taillens.diagnose(trace)
    report("Diagnosed")
    print(found.finding.text, *(each.text for each in found.incidents), *found.warnings, sep="\n")


if __name__ == "__main__":
    main()
