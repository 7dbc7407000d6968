"""A stand-in for the Hub's routes, on loopback, for the real `huggingface_hub` client to talk to."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})  # id → files; the Hub starts with one too
    tags: dict = field(default_factory=dict)

    def resolve(self, revision):
        revision = list(self.commits)[-1] if revision == "main" else self.tags.get(revision, revision)
        return revision if revision in self.commits else None

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]

    def change(self, files):
        """Commit these files, as the owner might on the Hub's site. Returns the commit's id."""
        oid = hashlib.sha1(repr([self.resolve("main"), sorted(files)]).encode()).hexdigest()
        self.commits[oid] = self.files() | files
        return oid


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.calls, self.uploads = {}, {}, [], []
        self.limits = {}  # a route's name → the headers of each 429 that it is still to give
        self.failure = None  # (index of the call, status, whether the call takes effect first)
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def create(self, body, **_):
        request = json.loads(body)
        name = f"{request['organization']}/{request['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(bool(request.get("private")) or request.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}

    def validate(self, **_):
        return 200, {}

    def preupload(self, body, **_):
        modes = {True: "lfs", False: "regular"}
        paths = [file["path"] for file in json.loads(body)["files"]]
        return 200, {
            "files": [{"path": p, "uploadMode": modes[p.endswith("tensors")], "shouldIgnore": False} for p in paths]
        }

    def batch(self, body, **_):
        # It never says that it holds a file already, so `uploads` shows all that the client offers.
        objects = json.loads(body)["objects"]
        return 200, {
            "objects": [one | {"actions": {"upload": {"href": f"{self.url}/lfs/{one['oid']}"}}} for one in objects]
        }

    def put(self, body, oid, **_):
        self.blobs[oid] = body
        self.uploads.append(oid)
        return 200, {}

    def commit(self, body, repo, **_):
        files = dict(repo.files())
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "deletedFile":
                del files[value["path"]]
            elif line["key"] != "header":
                files[value["path"]] = (
                    self.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
            elif value.get("parentCommit", repo.resolve("main")) != repo.resolve("main"):
                return 412, {"error": "A commit has happened since"}
        oid = hashlib.sha1(repo.resolve("main").encode() + body).hexdigest()
        repo.commits[oid] = files
        return 200, {"commitUrl": f"{self.url}/a/b/commit/{oid}", "commitOid": oid}

    def tag(self, body, repo, revision, **_):
        if (name := json.loads(body)["tag"]) in repo.tags:
            return 409, {"error": "The tag exists"}
        repo.tags[name] = revision
        return 200, {}

    def info(self, repo, name, revision, **_):
        siblings = [{"rfilename": path} for path in repo.files(revision)]
        return 200, {"id": name, "sha": revision, "private": repo.private, "siblings": siblings}

    def tree(self, repo, revision, **_):
        files = repo.files(revision).items()
        return 200, [{"type": "file", "path": p, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for p, d in files]

    def download(self, repo, revision, path, **_):
        if (data := repo.files(revision).get(path)) is None:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision}
        return 200, data, {"X-Repo-Commit": revision, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}

    ROUTES = (
        ("POST /api/repos/create", create),
        ("POST /api/validate-yaml", validate),
        (f"POST /api/models/{REPO}/preupload/main", preupload),
        (rf"POST /{REPO}\.git/info/lfs/objects/batch", batch),
        (r"PUT /lfs/(?P<oid>\w+)", put),
        (f"POST /api/models/{REPO}/commit/main", commit),
        (f"POST /api/models/{REPO}/tag/(?P<revision>.+)", tag),
        (f"GET /api/(models|datasets)/{REPO}(/revision/(?P<revision>.+))?", info),
        (f"GET /api/(models|datasets)/{REPO}/tree/(?P<revision>[^/]+)", tree),
        (f"(GET|HEAD) /(datasets/)?{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", download),
    )

    def answer(self, request, body):
        for pattern, route in self.ROUTES:
            if match := re.fullmatch(pattern, request):
                self.calls.append(route.__name__)
                if self.limits.get(route.__name__):
                    return 429, {"error": "Too many requests"}, self.limits[route.__name__].pop(0)
                index, status, takes_effect = self.failure or (None, None, True)
                failing = index == len(self.calls) - 1
                reply = self._follow(route, match.groupdict(), body) if takes_effect or not failing else None
                return (status, {"error": "Injected"}) if failing else reply
        return 404, {}, {"X-Error-Code": "EntryNotFound"}

    def _follow(self, route, values, body):
        if "repo" in values:
            if (repo := self.repos.get(values["repo"])) is None:
                return 404, {}, {"X-Error-Code": "RepoNotFound"}
            values |= {"name": values["repo"], "repo": repo, "revision": repo.resolve(values.get("revision") or "main")}
            if values["revision"] is None:
                return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        return route(self, body=body, **values)


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, *headers = self.server.answer(f"{self.command} {unquote(urlsplit(self.path).path)}", body)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(data), **(headers[0] if headers else {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass
