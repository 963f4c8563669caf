"""What a reader of the manual has: an empty folder, and a server at the usual address."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

USUAL_PORT = 8000
MAX_TOKENS = 4


@pytest.fixture(scope="module")
def relay(server):
    """The port of a keyless way to the shared server, on which replies are short."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.pass_on(server.http.get(self.path))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.pass_on(server.http.post(self.path, json=body | {"max_tokens": MAX_TOKENS}))

        def pass_on(self, reply):
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield listener.server_port
        listener.shutdown()


@pytest.fixture
def reader(relay, tmp_path, monkeypatch):
    connect = socket.socket.connect

    def redirected(self, address):
        return connect(self, (address[0], relay) if address[1] == USUAL_PORT else address)

    monkeypatch.setattr(socket.socket, "connect", redirected)
    monkeypatch.setenv("CONFORMATIVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
