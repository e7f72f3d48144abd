"""A loopback server that implements the part of the Hub's API that a push uses."""

import base64
import json
import re
import threading

import huggingface_hub
import pytest
import torch
from flask import Flask, request
from werkzeug.serving import make_server

INPUT_IDS = torch.tensor([[5, 9, 14, 7, 15, 20, 6]])


@pytest.fixture
def hub_repositories(monkeypatch):
    """Start the server, and yield its repositories by id. Each is a dict with the keys `private` and `files`."""
    app, repositories = Flask("hub"), {}
    server = make_server("127.0.0.1", 0, app)
    url = f"http://127.0.0.1:{server.port}"

    @app.route("/api/<path:path>", methods=["GET", "POST"])
    def handle_api_request(path):
        if request.headers.get("Authorization") != "Bearer dummy":
            return {"error": "Invalid token"}, 401
        if path == "repos/create":
            name = "{organization}/{name}".format(**request.json)
            repositories.setdefault(name, {"private": request.json["visibility"] == "private", "files": {}})
            return {"url": f"{url}/{name}"}
        if not path.startswith("models/"):
            return {"name": "me"}
        name, action = re.fullmatch(r"models/([^/]+/[^/]+)/?(\w*).*", path).groups()
        if name not in repositories:
            return {}, 404, {"X-Error-Code": "RepoNotFound"}
        files = repositories[name]["files"]
        if action == "preupload":
            return {
                "files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in request.json["files"]]
            }
        if action == "commit":
            for line in map(json.loads, request.data.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return {"commitUrl": f"{url}/{name}/commit/1", "commitOid": "1"}
        if action == "tree":
            return [{"type": "file", "path": file, "size": 1, "oid": "1"} for file in files]
        return {"id": name, "private": repositories[name]["private"]}

    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_TOKEN", "dummy")
    for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    yield repositories
    server.shutdown()
