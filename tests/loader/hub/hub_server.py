"""A stand-in for the Hugging Face hub on loopback: repo listings and file downloads."""

import hashlib
import json
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: Repo name to file name to bytes.
        self.repos = {}
        self.gated = set()
        #: Hang up on every request.
        self.down = False
        #: Called half way through each download.
        self.meanwhile = lambda: None
        self.requests = 0
        self.downloaded = []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if hub.down:
            return
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)", path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        repo = (listing or download or [None, None])[1]
        if repo not in hub.repos:
            self._reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif listing:
            files = [{"rfilename": name} for name in hub.repos[repo]]
            self._reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode(), {})
        elif repo in hub.gated:
            self._reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            data = hub.repos[repo][download[2]]
            hub.downloaded += [download[2]] if self.command == "GET" else []
            self._reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    do_HEAD = do_GET

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # Some tests end the client.
                self.wfile.write(body[: len(body) // 2])
                if "ETag" in headers:
                    self.server.meanwhile()
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
