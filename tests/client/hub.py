"""As much of the Hugging Face Hub as streaming one data set takes, on loopback."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0" * 40


@contextmanager
def hub(name, files):
    """Yield the URL of a hub whose data set `name` has `files`, by their paths."""
    api = f"/api/datasets/{name}"
    entries = [
        {"type": "file", "path": path, "size": len(content), "oid": COMMIT}
        for path, content in files.items()
    ]
    info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_POST(self):
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.wfile.write(self.head(json.dumps([e for e in entries if e["path"] in asked])))

        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            if file := re.fullmatch(rf"/datasets/{name}/resolve/\w+/(.+)", path):
                return self.head(files.get(file[1]), "EntryNotFound")
            if re.fullmatch(rf"{api}/tree/\w+/?", path):
                return self.head(json.dumps(entries))
            if re.fullmatch(rf"{api}(/revision/\w+)?", path):
                return self.head(json.dumps(info))
            return self.head(None, "EntryNotFound" if name in path else "RepoNotFound")

        def head(self, content, error=""):
            self.send_response(404 if content is None else 200)
            self.send_header("X-Error-Code", error if content is None else "")
            content = content.encode() if isinstance(content, str) else content or b""
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hash(content):x}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
