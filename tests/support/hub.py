"""A mock Hugging Face Hub on loopback, for the real client."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

FIRST, SECOND = "a" * 40, "b" * 40
TOKEN = "hf_made_up"
HANG = "hang"


class Hub(ThreadingHTTPServer):
    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = repositories  # by name, the files at every commit
        self.additions = {}  # files that only the second commit has
        self.branches = {"main": FIRST, "v2": SECOND}
        self.faults = {}  # a status, or HANG, for the paths that match a pattern
        self.is_mirror = False  # which does not say why it answers 404
        self.requests, self.fetched = [], set()
        self.closing = threading.Event()

    def attach(self, monkeypatch, cache):
        """Point the client in this process at it, with a cache of its own."""
        self.cache = cache
        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_OFFLINE": False,
            "HF_TOKEN_PATH": str(cache.with_name("token")),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", self.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        for pattern, fault in hub.faults.items():
            if re.search(pattern, path):
                return hub.closing.wait() if fault == HANG else self.reply(fault)
        route = r"/(?:api/models/)?(\w+/[\w-]+)(?:/(resolve|revision|tree)/(\w+)/?(.*))?"
        match = re.fullmatch(route, path)
        repository, action, revision, name = match.groups() if match else [None] * 4
        commit = hub.branches.get(revision or "main", revision)
        if repository not in hub.repositories:
            return self.reply(404, error="RepoNotFound")
        if commit not in (FIRST, SECOND):
            return self.reply(404, error="RevisionNotFound")
        files = hub.repositories[repository] | (hub.additions if commit == SECOND else {})
        if action == "tree":
            listing = [
                {"type": "file", "path": path, "size": len(content), "oid": etag(content)}
                for path, content in files.items()
            ]
            return self.reply(200, json.dumps(listing).encode())
        if action != "resolve":
            return self.reply(200, json.dumps({"id": repository, "sha": commit}).encode())
        # As on the real Hub, anyone may list a gated model.
        if "gated" in repository and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(401, error="GatedRepo")
        if name not in files:
            return self.reply(404, error="EntryNotFound", commit=commit)
        hub.fetched.add((commit, name))
        return self.reply(200, files[name], commit=commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{etag(body)}"'}
        if not (self.server.is_mirror and status == 404):
            headers |= {"X-Error-Code": error, "X-Repo-Commit": commit}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def etag(content):
    return hashlib.sha1(content).hexdigest()
