"""An OpenAI-style server on loopback that counts a word as a token. Tests say how it answers."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ADDED_TOKENS = 2


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.headers.append(self.headers)
        page = self.server.pages.get(self.path)
        self.reply(404 if page is None else 200, page or {})

    def do_POST(self):
        self.server.headers.append(self.headers)
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.prompt = self.body.get("prompt") or self.body.get("text") or self.body["messages"][0]["content"]
        self.prompt_tokens = len(self.prompt.split()) + ADDED_TOKENS
        limits = self.body.get("sampling_params", self.body)
        self.output_tokens = limits.get("max_tokens") or limits.get("max_new_tokens")
        self.server.posts.append((time.monotonic(), self))
        with suppress(ConnectionError):
            self.server.answer(self)

    def reply(self, status, content, kind="application/json", **headers):
        self.send_response(status)
        for name, value in {"content-type": kind, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def start(self):
        self.reply(200, ": a comment\n\n", "text/event-stream; charset=utf-8")

    def event(self, content):
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        self.wfile.write(f"data: {text}\r\n\r\n".encode())

    def tokens(self, count, gap_s=0.0):
        for _ in range(count):
            time.sleep(gap_s)
            choice = {"delta": {"content": "a"}} if "messages" in self.body else {"text": "a\u2028"}
            self.event({"id": f"cmpl-{id(self)}", "choices": [choice]})

    def complete(self, output_tokens=None, gap_s=0.0, **more):
        self.start()
        self.tokens(count := output_tokens or self.output_tokens, gap_s)
        self.event({"choices": [{"text": "", "finish_reason": "length"}]})
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": count}
        self.event({"choices": [], "usage": usage, **more})
        self.event("[DONE]")


@contextmanager
def serving(answer=Handler.complete, owned_by="someone", pages=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.request_queue_size = 256
    server.server_bind()
    server.server_activate()
    server.answer, server.posts, server.headers = answer, [], []
    server.pages = {"/v1/models": {"data": [{"id": "m", "owned_by": owned_by}]}, **(pages or {})}
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def write_workload(path, rows):
    """Each row is an arrival in ms, a prompt's length and an answer's."""
    keys = "timestamp", "input_length", "output_length"
    path.write_text("".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows))
    return path
