import json
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants, hf_api

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.removeprefix("/api/models").partition("?")[0].split("/")
        name, (action, revision, *file) = "/".join(parts[1:3]), parts[3:]
        files = self.server.repositories.get(name)
        if files is None:
            self.reply(401, error="GatedRepo" if name == "org/gated" else "RepoNotFound")
        elif revision not in ("main", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif action == "tree":
            listing = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
            self.reply(200, json.dumps(listing).encode())
        elif file[0] in files:
            self.reply(200, files[file[0]])
        else:
            self.reply(404, error="EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": sha1(body).hexdigest()}
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on loopback, and an empty cache. Add `{name: {filename: bytes}}` to what it yields."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories = {}
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server.repositories
        server.shutdown()
