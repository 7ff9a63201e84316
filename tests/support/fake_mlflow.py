"""MLflow's tracking server as Azure runs it, on loopback: slow, and with a limit on a batch."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MAX_METRICS = 200


class FakeMlflow(ThreadingHTTPServer):
    def __init__(self, seconds_a_call):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.seconds_a_call = f"http://127.0.0.1:{self.server_port}", seconds_a_call
        self.metrics, self.requests = [], 0
        self.refuses = lambda metrics: False

    def history(self, name):
        return [(int(metric["step"]), metric["value"]) for metric in self.metrics if metric["key"] == name]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        metrics, status, content = json.loads(body or "{}").get("metrics", []), 200, {}
        server.requests += 1
        time.sleep(server.seconds_a_call)
        if len(metrics) > MAX_METRICS or server.refuses(metrics):
            status, content = 400, {"error_code": "BAD_REQUEST", "message": "Refused"}
        elif "runs/get" in self.path:
            content = {"run": {"info": {"run_id": "trial", "experiment_id": "1"}, "data": {}}}
        else:
            server.metrics += metrics
        self.send_response(status)
        self.send_header("Content-Length", len(data := json.dumps(content).encode()))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@contextmanager
def fake_mlflow(seconds_a_call=0.7):
    with FakeMlflow(seconds_a_call) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
