"""The part of the Hub's HTTP interface that huggingface_hub downloads through, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/models/(\w+/\w+)(?:/(revision|tree)/([^/]+))?/?")
_FILE = re.compile(r"/(\w+/\w+)/(resolve)/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repository, revision) -> (commit, {path: bytes})
        self.requests, self.downloads = [], []
        self.failing = False

    def publish(self, name, folder, revision="main"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[name, revision] = self.commits[name, commit] = commit, files
        return commit

    def take_downloads(self):
        taken, self.downloads, self.requests = sorted(self.downloads), [], []
        return taken


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if hub.failing or not match:
            return self._send(403)
        name, kind, revision = match[1], match[2], unquote(match[3] or "main")
        if (name, revision) not in hub.commits:
            known = (name, "main") in hub.commits
            return self._send(
                404, {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"}
            )
        commit, files = hub.commits[name, revision]
        if kind == "tree":
            tree = [
                {"type": "file", "path": file, "size": len(data), "oid": _oid(data)}
                for file, data in files.items()
            ]
            return self._send(200, body=json.dumps(tree).encode())
        if kind != "resolve":
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self._send(200, body=json.dumps(info).encode())
        if (file := unquote(match[4])) not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append(file)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[file])}"'}
        return self._send(200, headers, files[file])

    do_HEAD = do_GET

    def _send(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _oid(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
