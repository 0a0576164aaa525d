"""A mock Hub with the endpoints for uploads and downloads. It stores every commit of every repository."""

import base64
import hashlib
import json
import re
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from tests import loopback

ACCOUNT, TOKEN = "someone", "hf_loopbacksecret"


def build_repository(private=True, tags=(), files=()):
    return SimpleNamespace(
        private=private, commits={"0" * 40: dict(files)}, tags=dict.fromkeys(tags, "0" * 40), uploads=[]
    )


class Handler(loopback.Handler):
    """Responds with status 503 to a POST whose path contains one of `server.failing_paths`."""

    def do_POST(self):
        path, body = unquote(urlsplit(self.path).path), self.read_body()
        if any(part in path for part in self.server.failing_paths):
            return self.send_reply(503, {"error": "down for maintenance"})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_reply(401, {"error": "Invalid credentials"})
        if path == "/api/validate-yaml":
            return self.send_reply(200, {})
        if path == "/api/repos/create":
            return self.handle_create(json.loads(body))
        name, action, revision = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/(.+)", path).groups()
        getattr(self, f"handle_{action}")(self.server.repos[name], revision, body)

    def handle_create(self, request):
        name = f"{request['organization'] or ACCOUNT}/{request['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, build_repository(request.get("visibility") == "private"))
        self.send_reply(status, {"url": f"{self.server.url}/{name}"})

    def handle_preupload(self, repo, revision, body):
        files = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
        self.send_reply(200, {"files": files})

    def handle_commit(self, repo, revision, body):
        values = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        files = {value["path"]: base64.b64decode(value["content"]) for value in values}
        oid = hashlib.sha1(body + str(len(repo.commits)).encode()).hexdigest()
        repo.commits[oid] = list(repo.commits.values())[-1] | files
        repo.uploads.append(files)
        self.send_reply(200, {"commitUrl": f"{self.server.url}/{ACCOUNT}/any/commit/{oid}", "commitOid": oid})

    def handle_tag(self, repo, revision, body):
        repo.tags[json.loads(body)["tag"]] = revision
        self.send_reply(200, {})

    def do_GET(self):
        pattern = r"/(api/models/|api/datasets/)?([^/]+/[^/]+)(?:/(\w+))?(?:/([^/]+))?(?:/(.+))?"
        _, name, action, revision, file = re.fullmatch(pattern, unquote(urlsplit(self.path).path)).groups()
        if name.endswith("gated"):
            return self.send_reply(403, {"error": "restricted"}, {"X-Error-Code": "GatedRepo"})
        if (repo := self.server.repos.get(name)) is None:
            return self.send_reply(404, {"error": "not found"}, {"X-Error-Code": "RepoNotFound"})
        oid = repo.tags.get(revision) or (revision if revision in repo.commits else list(repo.commits)[-1])
        if action == "refs":
            tags = [
                {"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": commit} for tag, commit in repo.tags.items()
            ]
            return self.send_reply(200, {"branches": [], "converts": [], "tags": tags})
        if action in (None, "revision"):
            siblings = [{"rfilename": path} for path in repo.commits[oid]]
            return self.send_reply(200, {"id": name, "private": repo.private, "sha": oid, "siblings": siblings})
        if action == "tree" and not file:
            return self.send_reply(
                200, [{"type": "file", "path": p, "size": len(c), "oid": oid} for p, c in repo.commits[oid].items()]
            )
        if (content := repo.commits[oid].get(file)) is None:
            return self.send_reply(404, {"error": "no entry"}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": oid})
        self.send_reply(200, content, {"X-Repo-Commit": oid, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'})

    do_HEAD = do_GET
