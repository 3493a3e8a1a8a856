"""A stand-in for the Hugging Face hub's data set API on loopback, with its paging, redirects, 429s and gates."""

import collections
import contextlib
import hashlib
import io
import json
import math
import re
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow.parquet
import yaml

PAGE = 3  # Entries in a page of a listing.
TOKEN = "hf_accepted"
_API = re.compile(
    r"/api/datasets/(?P<name>[^/]+/[^/]+)(/(?P<verb>revision|tree|paths-info)/(?P<revision>[^/]+))?(?P<path>/.*)?"
)
_FILE = re.compile(r"/(?P<verb>datasets|storage)/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)(?P<path>/.+)")


def parquet(rows, metadata=None):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows), metadata=metadata), content)
    return content.getvalue()


def card(**configs):
    """A README.md. Each config maps its splits to their files' pattern."""
    listed = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\n{yaml.safe_dump({'configs': listed})}---\n".encode()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = collections.defaultdict(dict)  # By data set and commit: the files.
        self.gated = set()
        self.downloads = []  # The large files that were sent.
        self.requests = 0
        self.quota = math.inf  # Past this many requests it answers 429, until the client has waited.
        self.waits = 0
        self.broken = set()  # The files that fail to download.

    def push(self, name, files):
        """Makes a commit of these files, by path, the head of `main`, and returns its hash."""
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[name][commit] = files
        return commit

    def wait(self, seconds):
        """Takes the place of the client's `sleep`."""
        self.quota = math.inf
        self.waits += 1


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.url = urlsplit(self.path)
        asked = _API.fullmatch(self.url.path) or _FILE.fullmatch(self.url.path)
        if not asked:
            return self._fail(404, "NotFound")
        if hub.requests > hub.quota:
            return self._send(
                429, headers={"RateLimit": '"api";r=0;t=0', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}
            )
        if asked["name"] not in hub.commits:
            return self._fail(401, "RepoNotFound")  # The hub does not tell a missing set from a private one.
        commits = hub.commits[asked["name"]]
        revision = unquote(asked["revision"] or "main")
        self.commit = list(commits)[-1] if revision == "main" else revision
        if self.commit not in commits:
            return self._fail(404, "RevisionNotFound")
        self.name = asked["name"]
        self.files = commits[self.commit]
        answer = {"datasets": self._resolve, "storage": self._storage, "tree": self._tree, "paths-info": self._paths}
        return answer.get(asked["verb"], self._info)(unquote(asked["path"] or "").strip("/"))

    do_HEAD = do_POST = do_GET

    @property
    def _is_barred(self):
        return self.name in self.server.gated and self.headers.get("Authorization") != f"Bearer {TOKEN}"

    def _bar(self):
        self._fail(403 if self.headers.get("Authorization") else 401, "GatedRepo")

    def _info(self, path):
        if path == "auth-check" and self._is_barred:
            return self._bar()
        gated = "manual" if self.name in self.server.gated else False
        self._json({"id": self.name, "sha": self.commit, "gated": gated, "private": False})

    def _entries(self):
        entries = {}
        for path, content in self.files.items():
            entries[path] = {
                "type": "file",
                "path": path,
                "size": len(content),
                "oid": hashlib.sha1(content).hexdigest(),
            }
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "size": 0, "oid": "0" * 40}
        return dict(sorted(entries.items()))

    def _tree(self, folder):
        query = parse_qs(self.url.query)
        is_recursive = query.get("recursive", [""])[0].lower() == "true"
        prefix = f"{folder}/" if folder else ""
        below = [entry for path, entry in self._entries().items() if path.startswith(prefix)]
        if not below:
            return self._fail(404, "EntryNotFound")
        listed = [entry for entry in below if is_recursive or "/" not in entry["path"].removeprefix(prefix)]
        start = int(query.get("cursor", [0])[0])
        headers = {}
        if start + PAGE < len(listed):
            following = f"{self.server.url}{self.url.path}?recursive={is_recursive}&cursor={start + PAGE}"
            headers["Link"] = f'<{following}>; rel="next"'
        self._json(listed[start : start + PAGE], headers)

    def _paths(self, _):
        body = self.body.decode()
        paths = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
        self._json([entry for path, entry in self._entries().items() if path in paths])

    def _resolve(self, path):
        if self._is_barred and path != "README.md":
            return self._bar()
        if path not in self.files:
            return self._fail(404, "EntryNotFound", {"X-Repo-Commit": self.commit})
        content = self.files[path]
        if path.endswith(".md"):
            headers = {"X-Repo-Commit": self.commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
            return self._send(200, content, headers)
        # A large file is on another host, which this name for loopback stands for.
        location = f"http://localhost:{self.server.server_port}/storage/{self.name}/resolve/{self.commit}/{path}"
        linked = {"X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Linked-Size": len(content)}
        self._send(302, headers={"Location": location, "X-Repo-Commit": self.commit, **linked})

    def _storage(self, path):
        if path in self.server.broken:
            return self._send(503)
        content = self.files[path]
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            part = content[int(wanted[1]) : int(wanted[2] or len(content)) + 1]
            last = int(wanted[1]) + len(part) - 1
            return self._send(206, part, {"Content-Range": f"bytes {wanted[1]}-{last}/{len(content)}"})
        if self.command == "GET":
            self.server.downloads.append(path)
        self._send(200, content)

    def _fail(self, status, code, headers=None):
        self._json({"error": code}, {"X-Error-Code": code, **(headers or {})}, status)

    def _json(self, value, headers=None, status=200):
        self._send(status, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})

    def _send(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


def forget():
    """Drops what a process remembers of the hub, as the end of one would."""
    import huggingface_hub

    from bertgpt.data import hub

    hub._look_up.cache_clear()
    huggingface_hub.HfFileSystem.clear_instance_cache()


@contextlib.contextmanager
def serving(folder, monkeypatch):
    """Points the hub's libraries, here and in child processes, at a new stand-in, with their caches in `folder`."""
    import datasets
    from huggingface_hub import constants
    from huggingface_hub.utils import _cache_assets, _http

    from bertgpt.utils import hub

    with Hub() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        caches = {name: folder / name for name in ("HF_ASSETS_CACHE", "HF_HUB_CACHE", "HF_TOKEN_PATH")}
        for name, path in caches.items():
            monkeypatch.setenv(name, str(path))
            monkeypatch.setattr(constants, name, str(path))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", constants.HF_ASSETS_CACHE)
        for module in (_http, hub):
            monkeypatch.setattr(module, "time", types.SimpleNamespace(**vars(time) | {"sleep": server.wait}))
        forget()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
            forget()
