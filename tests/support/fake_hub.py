"""The Hugging Face hub on loopback: tokens, repositories, Git LFS, commits and downloads. It speaks no Xet."""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

USER, WRITER, READER = "ada", "hf_made_up_writer", "hf_made_up_reader"
REPO = r"([\w.-]+/[\w.-]+)"


@dataclass
class Repo:
    private: bool = False
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.safetensors filter=lfs\n"})
    commits: int = 0
    history: dict = field(default_factory=dict)  # the files of earlier commits, by hash

    @property
    def sha(self):
        return f"{self.commits:040x}"

    def push(self, folder):
        """Move main to a new commit that holds this folder's files, and return its hash."""
        self.history[self.sha] = self.files
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        self.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.commits += 1
        return self.sha

    def at(self, revision):
        """The hash and the files of a revision."""
        if revision in (None, "main", self.sha):
            return self.sha, self.files
        if revision not in self.history:
            raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return revision, self.history[revision]


class Refusal(Exception):
    """With a status, a message and perhaps the hub's code for it."""


def is_lfs(path):
    return path.endswith((".safetensors", ".bin", ".model"))


def oid(path, content):
    if is_lfs(path):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.objects = {}, {}
        self.calls = []  # the names of Handler's methods
        self.faults = {}  # for such a name, the status that its next call gets
        self.seconds_to_commit = 0


class Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("create", "/api/repos/create"),
        ("validate", "/api/validate-yaml"),
        ("auth_check", f"/api/models/{REPO}/auth-check/write"),
        ("preupload", f"/api/models/{REPO}/preupload/main"),
        ("commit", f"/api/models/{REPO}/commit/main"),
        ("info", f"/api/models/{REPO}(?:/revision/(\\w+))?"),
        ("batch", f"/{REPO}\\.git/info/lfs/objects/batch"),
        ("store", r"/storage/(\w+)"),
        ("verify", "/verify"),
        ("download", f"/{REPO}/resolve/(\\w+)/(.+)"),
    )

    def answer(self):
        self.hub, self.status, self.extra = self.server, 200, {}
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            content = self.route(urlsplit(self.path).path)
        except Refusal as refusal:
            self.status, message, *code = refusal.args
            content, self.extra["X-Error-Message"] = {"error": message}, message
            self.extra.update({"X-Error-Code": code[0]} if code else {})
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(self.status)
        for name, value in {**self.extra, "X-Request-Id": "Root=1-0", "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass

    def route(self, path):
        for name, pattern in self.ROUTES:
            if found := re.fullmatch(pattern, path):
                self.hub.calls.append(name)
                if self.token not in ("", WRITER, READER):
                    raise Refusal(401, "Invalid credentials in Authorization header")
                if status := self.hub.faults.pop(name, None):
                    raise Refusal(status, "Internal Error" if status >= 500 else "Storage limit reached")
                return getattr(self, name)(*found.groups())
        raise Refusal(404, "Entry not found", "EntryNotFound")

    def readable(self, name):
        repo = self.hub.repos.get(name)
        if not repo or (repo.private and not (self.token and name.startswith(f"{USER}/"))):
            raise Refusal(404 if self.token else 401, "Repository not found", "RepoNotFound")
        return repo

    def writable(self, name):
        repo = self.readable(name)
        if self.token != WRITER or not name.startswith(f"{USER}/"):
            raise Refusal(403, "You have read access but not the required permissions for this operation")
        return repo

    def create(self):
        asked = json.loads(self.body)
        owner = asked["organization"] or USER
        if self.token != WRITER or owner != USER:
            raise Refusal(403, f'You don\'t have the rights to create a model under the namespace "{owner}"')
        name = f"{owner}/{asked['name']}"
        if name in self.hub.repos:
            self.status = 409
            return {"error": "You already created this model repo", "url": f"{self.hub.url}/{name}"}
        self.hub.repos[name] = Repo(private=bool(asked.get("private")) or asked.get("visibility") == "private")
        return {"url": f"{self.hub.url}/{name}"}

    def validate(self):
        return {"errors": [], "warnings": []}

    def auth_check(self, name):
        self.writable(name)
        return b"OK"

    def info(self, name, revision):
        repo = self.readable(name)
        sha, files = repo.at(revision)
        return {"id": name, "private": repo.private, "sha": sha, "siblings": [{"rfilename": path} for path in files]}

    def preupload(self, name):
        there = self.writable(name).files
        return {
            "files": [
                {"path": path, "uploadMode": "lfs" if is_lfs(path) else "regular", "shouldIgnore": False}
                | ({"oid": oid(path, there[path])} if path in there else {})
                for path in (file["path"] for file in json.loads(self.body)["files"])
            ]
        }

    def batch(self, name):
        self.writable(name)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.hub.objects:
                upload, verify = f"{self.hub.url}/storage/{item['oid']}", f"{self.hub.url}/verify"
                item["actions"] = {"upload": {"href": upload}, "verify": {"href": verify}}
        return {"transfer": "basic", "objects": objects}

    def store(self, digest):
        if hashlib.sha256(self.body).hexdigest() != digest:
            raise Refusal(400, "The content does not match its checksum")
        self.hub.objects[digest] = self.body
        return b""

    def verify(self):
        return {"size": len(self.hub.objects[json.loads(self.body)["oid"]])}

    def commit(self, name):
        repo = self.writable(name)
        time.sleep(self.hub.seconds_to_commit)
        for line in map(json.loads, self.body.splitlines()[1:]):
            file = line["value"]
            repo.files[file["path"]] = (
                self.hub.objects[file["oid"]] if is_lfs(file["path"]) else base64.b64decode(file["content"])
            )
        repo.commits += 1
        return {"commitUrl": f"{self.hub.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha}

    def download(self, name, revision, path):
        self.extra["X-Repo-Commit"], files = self.readable(name).at(revision)
        if path not in files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        self.extra["ETag"] = f'"{oid(path, files[path])}"'
        return files[path]


def point_at(url, home, patch=None):
    """The library read its variables on import, so its constants are set. Xet would connect past the tests' guard."""
    patch = patch or pytest.MonkeyPatch()
    constants = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_CACHE": str(home / "cache"),
        "HF_TOKEN_PATH": str(home / "token"),
    }
    for name, value in constants.items():
        patch.setattr(f"huggingface_hub.constants.{name}", value)
    patch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    patch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps the endpoint of its first use
    patch.setenv("HF_TOKEN", WRITER)
    for name in ("TESTS_MAY_DOWNLOAD", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
        patch.delenv(name, raising=False)


@contextmanager
def fake_hub(home):
    """For as long as this lasts, it is the only hub that this process knows."""
    with FakeHub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        point_at(hub.url, home, patch)
        try:
            yield hub
        finally:
            hub.shutdown()
