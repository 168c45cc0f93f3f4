"""A stand-in on loopback for the hub's upload API: repositories, commits and Git LFS. It serves what it was given."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WRITER = "hf_secretOfTheWriter"
READER = "hf_secretOfTheReader"
USER = "me"
COMMIT = "c" * 40


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if fault := next((queue.pop(0) for word, queue in hub.faults.items() if word in path and queue), None):
            return None if fault == "hang up" else self.reply({"error": "a fault"}, fault)
        if path.startswith("/storage/"):
            hub.stored[hashlib.sha256(body).hexdigest()] = body
            return self.reply({})
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in (WRITER, READER):
            return self.reply({"error": "Invalid credentials in Authorization header"}, 401)
        if token == READER and (self.command == "POST" or path.endswith("/write")):
            return self.reply({"error": "You don't have the rights"}, 403)
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path == "/api/validate-yaml":
            return self.reply({})
        owner, name, *action = path.removeprefix("/api/models").replace(".git/", "/").strip("/").split("/")
        if not (repository := hub.repositories.get(f"{owner}/{name}")):
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        return self.act(f"{owner}/{name}", repository, action, body)

    do_HEAD = do_POST = do_PUT = do_GET

    def create(self, asked):
        name = f"{asked['organization'] or USER}/{asked['name']}"
        exists = name in self.server.repositories
        self.server.repositories.setdefault(name, Repository(asked.get("visibility") == "private"))
        self.reply({"url": f"{self.server.address}/{name}"}, 409 if exists else 200)

    def act(self, name, repository, action, body):
        hub = self.server
        files = repository.files
        match action:
            case [] | ["revision", _]:
                siblings = [{"rfilename": path} for path in files]
                self.reply({"id": name, "private": repository.private, "sha": COMMIT, "siblings": siblings})
            case ["auth-check", *_]:
                self.reply({})
            case ["tree", _]:
                self.reply([{"type": "file", "path": path, "size": len(files[path]), "oid": "0"} for path in files])
            case ["preupload", _]:
                modes = {file["path"]: file["path"].endswith(".safetensors") for file in json.loads(body)["files"]}
                listed = [
                    {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
                    for path, is_large in modes.items()
                ]
                self.reply({"files": listed})
            case ["info", "lfs", *_]:
                upload = {"actions": {"upload": {"href": f"{hub.address}/storage/?signature=signedByTheHub"}}}
                objects = [one | ({} if one["oid"] in hub.stored else upload) for one in json.loads(body)["objects"]]
                self.reply({"objects": objects})
            case ["commit", _]:
                self.commit(repository, map(json.loads, body.splitlines()))
                self.reply({"commitUrl": f"{hub.address}/{name}/commit/{COMMIT}", "commitOid": COMMIT})
            case ["resolve", _, *parts] if (content := files.get("/".join(parts))) is not None:
                self.reply(content, 200, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": COMMIT})
            case _:
                self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    def commit(self, repository, lines):
        repository.commits += 1
        for line in lines:
            match line:
                case {"key": "file", "value": {"path": path, "content": content}}:
                    repository.files[path] = base64.b64decode(content)
                case {"key": "lfsFile", "value": {"path": path, "oid": oid}}:
                    repository.files[path] = self.server.stored[oid]
                case {"key": "deletedFile", "value": {"path": path}}:
                    del repository.files[path]

    def reply(self, value, status=200, headers=None):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in ({"Content-Length": len(body), "Content-Type": "application/json"} | (headers or {})).items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """`faults` has, by a word of the request's path, a status or "hang up" for each of its next tries."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.address = f"http://127.0.0.1:{hub.server_port}"
        hub.repositories = {}
        hub.stored = {}
        hub.requests = []
        hub.faults = {}
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
