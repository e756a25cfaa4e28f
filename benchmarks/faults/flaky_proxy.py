"""An HTTP proxy on loopback that fails some requests on purpose, and notes what reached the server."""

import http.client
import random
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

FAULTS = ("503", "503 once done", "time-out", "cut", "cut once done", "cut in the body")
HANG_SECONDS = 4
BUSY = b"<Error><Code>ServiceUnavailable</Code><Message>Please try again.</Message></Error>"


class FlakyProxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port, seed):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.rng = port, random.Random(seed)
        self.share = 0.0  # of requests that fail
        self.outage = range(0)  # requests that all get a 503
        self.alarm = None, None  # a request's number, and what to call at it
        self.requests, self.faults, self.done = 0, Counter(), []
        self.downloaded = Counter()  # bytes, by key
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def next_fault(self):
        self.requests += 1
        if self.alarm[0] is not None and self.requests >= self.alarm[0]:
            (_, ring), self.alarm = self.alarm, (None, None)
            ring()
        fault = self.rng.choice(FAULTS) if self.rng.random() < self.share else None
        fault = "503" if self.requests in self.outage else fault
        self.faults[fault] += bool(fault)
        return fault

    def handle_error(self, request, client_address):
        """Clients hang up, and are killed."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        size = int(self.headers.get("Content-Length", 0))
        body, fault = self.rfile.read(size), self.server.next_fault()
        self.close_connection = fault is not None or len(body) < size
        if fault == "time-out":
            time.sleep(HANG_SECONDS)
        if fault in ("time-out", "cut") or len(body) < size:
            return
        if fault != "503":
            status, headers, content = self.forward(body)
        if fault in ("503", "503 once done"):
            status, headers, content = 503, {"Content-Length": str(len(BUSY)), "Connection": "close"}, BUSY
        if fault == "cut once done":
            return
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut in the body" else content)

    def forward(self, body):
        server = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        server.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        answer = server.getresponse()
        content = answer.read()
        server.close()
        key = unquote(self.path.partition("?")[0]).lstrip("/")
        self.server.done.append((self.command, key, answer.status))
        self.server.downloaded[key] += len(content)
        headers = {name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"}
        return answer.status, {"Content-Length": str(len(content))} | headers, content

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        """Quiet."""
