"""Serves folders by the Hugging Face hub's download protocol."""

import hashlib
import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "a" * 40


@contextmanager
def serving(host, repositories, token=None, status=None):
    """Yields the endpoint. `repositories` has folders by name, with "datasets/" before a data set's."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            if status or (token and self.headers["Authorization"] != f"Bearer {token}"):
                return self.answer(status or 401)
            path = self.path.partition("?")[0]
            if found := re.fullmatch("/api/models/([^/]+/[^/]+)(/revision/[^/]+|/tree/[^/]+)?", path):
                names = [file.name for file in Path(repositories[found[1]]).iterdir()]
                if "/tree/" in path:
                    return self.json([{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names])
                return self.json({"id": found[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]})
            found = re.fullmatch("/(.+)/resolve/[^/]+/([^/]+)", path)
            if (
                not found
                or found[1] not in repositories
                or not (file := Path(repositories[found[1]], found[2])).is_file()
            ):
                return self.answer(404, {"X-Error-Code": "EntryNotFound"})
            self.answer(200, {"ETag": hashlib.sha1(bytes(file)).hexdigest()}, file.stat().st_size)
            if self.command == "GET":
                with file.open("rb") as content:
                    shutil.copyfileobj(content, self.wfile)
            return None

        do_HEAD = do_GET

        def json(self, value):
            self.answer(200, length=len(body := json.dumps(value).encode()))
            self.wfile.write(body)

        def answer(self, code, headers=None, length=0):
            self.send_response(code)
            for name, value in ({"X-Repo-Commit": COMMIT, "Content-Length": length} | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()
