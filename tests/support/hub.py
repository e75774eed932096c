"""A Hugging Face Hub on loopback, with just the routes that its client downloads through."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import snapshot_download

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.commits = {}, {}
        self.downloads = []

    def publish(self, repo, folder, branch="main"):
        """Makes the folder's files a new commit at the head of the branch, and returns its hash."""
        paths = [path for path in folder.rglob("*") if path.is_file()]
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {x.relative_to(folder).as_posix(): x.read_bytes() for x in paths}
        self.repositories.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit

    @property
    def weights_downloaded(self):
        return sorted(name for name in self.downloads if name.endswith(".safetensors"))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, route, revision, name = map(unquote, _ROUTE.match(urlsplit(self.path).path).groups())
        if repo not in self.server.repositories:  # As the Hub answers a client without a token.
            return self._answer(401, Error_Code="GatedRepo" if "gated" in repo else "RepoNotFound")
        if not (commit := self.server.repositories[repo].get(revision)):
            return self._answer(404, Error_Code="RevisionNotFound")
        files = self.server.commits[commit]
        hashes = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        if route == "resolve":
            self.server.downloads += [name] * (self.command == "GET")
            return self._answer(200, files[name], Repo_Commit=commit, Linked_Etag=hashes[name])
        tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": hashes[x]} for x in files]
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
        return self._answer(200, json.dumps(tree if route == "tree" else info).encode())

    do_HEAD = do_GET

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(f"X-{name.replace('_', '-')}", value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *args):
        pass


@contextmanager
def local_hub(monkeypatch, cache):
    """Points this process's downloads at an empty hub, through the real client."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        client = partial(snapshot_download, endpoint=endpoint, cache_dir=cache, token=False)
        monkeypatch.setattr("skdeploy.export.checkpoint.hub.snapshot_download", client)
        yield hub
        hub.shutdown()
