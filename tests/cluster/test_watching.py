"""The operator as a process of the test's own, behind a proxy that counts its writes and can stall its watches."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kube import ENVIRONMENT, eventually, get, operator_down

NOWHERE = {"spec": {"nodeSelector": {"no": "node"}}}
# The operator itself, with minutes turned into seconds.
HURRIED = """
import runpy
from rlhfuse_operator.decisions import timing
timing.RESYNC_SECONDS = 1
from rlhfuse_operator import handlers
settings = handlers.kopf_settings()
settings.watching.inactivity_timeout /= 14
handlers.kopf_settings = lambda: settings
runpy.run_module("rlhfuse_operator", run_name="__main__")
"""


class Proxy(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream, self.requests, self.watches = upstream, [], set()

    def stall_watches(self):
        """Those that are open stay open, and say no more."""
        self.watches.clear()

    def handle_error(self, *_):
        """The operator hangs up on a stalled watch."""


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        upstream = HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(self.command, self.path, body, {"Content-Type": self.headers.get("Content-Type", "")})
        answer = upstream.getresponse()
        self.send_response(answer.status)
        self.send_header("Content-Type", answer.headers["Content-Type"])
        self.end_headers()
        self.server.watches.add(self)
        while data := answer.read1():
            if "watch=true" not in self.path or self in self.server.watches:
                self.wfile.write(data)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def started(*command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def proxy(installed, tmp_path):
    settings, config = tmp_path / "settings.json", tmp_path / "kubeconfig"
    settings.write_text(get("configmap", "rlhfuse-operator")["data"]["settings.json"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with operator_down(), started("kubectl", "proxy", "--port=0", env=ENVIRONMENT, stdout=subprocess.PIPE) as plain:
        server = Proxy(int(plain.stdout.readline().rpartition(":")[2]))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cluster = {"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
        context = {"name": "test", "context": {"cluster": "test"}}
        config.write_text(json.dumps({"clusters": [cluster], "contexts": [context], "current-context": "test"}))
        command = [sys.executable, "-c", HURRIED, settings, "--host=127.0.0.1", f"--port={port}"]
        with started(*command, env=ENVIRONMENT | {"KUBECONFIG": str(config)}):
            yield server
        server.shutdown()


def test_a_stalled_watch_is_replaced(new_job, proxy):
    first = new_job("a", podTemplate=NOWHERE).submit()
    first.reaches(reason="Unschedulable")
    before = {pod["metadata"]["uid"] for pod in first.pods()}
    proxy.stall_watches()
    second = new_job("b", podTemplate=NOWHERE).submit()
    second.reaches(reason="Unschedulable")
    assert len(second.pods()) == 2
    assert {pod["metadata"]["uid"] for pod in first.pods()} == before


def test_an_idle_reconcile_writes_nothing(new_job, proxy):
    job = new_job(podTemplate=NOWHERE).submit()
    job.reaches(reason="Unschedulable")

    def passes():
        return sum(path.endswith(f"/rlhfjobs/{job.name}") for _, path in proxy.requests)

    for _ in range(2):  # the first round lets the scheduler have its say on every pod
        proxy.requests.clear()
        eventually(lambda: passes() >= 4)
    assert {method for method, _ in proxy.requests} == {"GET"}
