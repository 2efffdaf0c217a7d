"""Downloads that go wrong, against a stand-in for the hub on this computer."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from conftest import INPUTS, ROOT, command


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, name = self.server, self.path.split("?")[0].rpartition("/")[2]
        hub.seen.append((self.command, name))
        if hub.fault == "stall":
            hub.over.wait(60)
            return
        listed = {"id": "some/model", "siblings": [{"rfilename": file} for file in hub.files]}
        listed["sha"] = hub.commit
        if "/tree/" in self.path:
            facts = {k: (len(v), hashlib.sha1(v).hexdigest()) for k, v in hub.files.items()}
            listed = [dict(type="file", path=k, size=n, oid=id) for k, (n, id) in facts.items()]
        is_api = self.path.startswith("/api/")
        body = json.dumps(listed).encode() if is_api else hub.files.get(name, b"")
        gated = hub.fault == "gated" and not is_api  # a gated model's listing is public
        self.send_response(401 if gated or hub.fault == "private" else 200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", hub.commit)
        self.end_headers()
        if self.command == "GET":
            drop = hub.fault == "drop" and name == "model.safetensors"
            self.wfile.write(body[: len(body) // 2] if drop else body)

    do_HEAD = do_POST = do_GET


@pytest.fixture
def hub(qa_model, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {path.name: path.read_bytes() for path in Path(qa_model).iterdir()}
    server.commit = "c" * 40
    server.fault, server.seen, server.over = None, [], threading.Event()
    server.env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.over.set()
    server.shutdown()
    server.server_close()


def ask(hub):
    code = "import ask, plumbing.downloads as d; d.TIMEOUT = 1\n"
    code += "ask.command.run(ask.main, ask.Settings, None)"
    line = [sys.executable, "-c", code, "some/model", "Who?", "Ada."]
    return subprocess.run(line, cwd=ROOT, env=hub.env, capture_output=True, text=True, timeout=50)


@pytest.mark.parametrize(
    "fault, cause", [("stall", "Timeout"), ("private", "401"), ("gated", "401")]
)
def test_a_fault_is_named_in_one_line(hub, fault, cause):
    hub.fault = fault
    (line,) = ask(hub).stderr.splitlines()
    assert cause in line


def test_after_a_dropped_download_the_next_try_goes_on_and_then_needs_no_hub(hub):
    hub.fault = "drop"
    (line,) = ask(hub).stderr.splitlines()
    assert "download failed" in line
    hub.fault, hub.seen = None, []
    assert ask(hub).returncode == 0
    assert {name for verb, name in hub.seen if verb == "GET"} & {*hub.files} == {
        "model.safetensors"
    }
    # The whole download is not lost from sight when that of a newer revision breaks off.
    hub.commit, hub.files["model.safetensors"] = "d" * 40, b"newer weights"
    for hub.fault in "drop", "stall":
        assert ask(hub).returncode == 0


def test_a_translator_without_safetensors_is_neither_read_nor_converted(hub, tmp_path):
    hub.files["pytorch_model.bin"] = hub.files.pop("model.safetensors")
    flags = ["--pivots=de", "--translator=some/model", "--out", tmp_path / "out"]
    done = command("paraphrase.py", INPUTS / "clean.json", *flags, env=hub.env)
    assert "has no model.safetensors" in done.stderr
    assert {name for _, name in hub.seen} - {"model", hub.commit} == {"config.json", "vocab.txt"}
