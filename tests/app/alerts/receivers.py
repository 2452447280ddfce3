"""A receiver on loopback that keeps what it is sent."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Inbox:
    def __init__(self):
        self.bodies, self.paths, self.headers = [], [], []
        self.answers = []  # statuses for the next posts; then 200
        self.open = threading.Event()  # while clear, a post hangs
        self.open.set()
        self.url = None


@contextmanager
def listening():
    inbox = Inbox()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            inbox.paths.append(self.path)
            if not inbox.open.is_set():
                inbox.open.wait()
                return
            status = inbox.answers.pop(0) if inbox.answers else 200
            if status == 200:
                inbox.bodies.append(body)
                inbox.headers.append(self.headers)
            self.send_response(status)
            self.send_header("retry-after", "30" if status == 429 else "0")
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        inbox.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield inbox
        finally:
            inbox.open.set()
            server.shutdown()
