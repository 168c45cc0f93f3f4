"""Hub models and datasets, from a stand-in for the hub on loopback."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support import jobs

COMMIT = "c" * 40
CARD = b"---\nconfigs:\n- config_name: small\n  data_files:\n  - {split: dev, path: rows.jsonl}\n---\n"


@pytest.fixture
def hub(tmp_path, llama, data):
    files = {path.name: path.read_bytes() for path in llama.iterdir()}
    repositories = {
        "models/our/model": files | {"pytorch_model.bin": b"x", "onnx/model.onnx": b"x", "other.safetensors": b"x"},
        "datasets/our/rows": {"README.md": CARD, "rows.jsonl": data.read_bytes()},
    }
    downloads = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            is_api = parts[0] == "api"
            parts = parts[1:] if is_api else parts if parts[0] == "datasets" else ["models", *parts]
            name, action = "/".join(parts[:3]), parts[3:]
            if name not in repositories:
                return self.reply(b"", 401, {"X-Error-Code": "GatedRepo" if "gated" in name else "RepoNotFound"})
            files = repositories[name]
            if is_api:
                entries = [
                    {"type": "file", "path": path, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                    for path, body in files.items()
                ]
                info = {
                    "id": name.partition("/")[2],
                    "sha": COMMIT,
                    "siblings": [{"rfilename": path} for path in files],
                }
                return self.reply(json.dumps(entries if action[:1] in (["tree"], ["paths-info"]) else info).encode())
            if (body := files.get(path := "/".join(action[2:]))) is None:
                return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})
            if self.command == "GET":
                downloads.append(path)
            return self.reply(body, headers={"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT})

        do_HEAD = do_POST = do_GET

        def reply(self, body, status=200, headers=None):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.downloads, server.model_files = downloads, sorted(files)
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_TOKEN": "hf_secretOfTheTest",
        }
        yield server
        server.shutdown()


def test_only_what_is_loaded_is_downloaded_and_only_once(tmp_path, hub, data):
    spec = jobs.write_spec(tmp_path, "our/model", data, ranks=1, lora={})
    job = jobs.command(spec, env=hub.env)

    assert (job.status, job.err) == (0, "")
    assert sorted(hub.downloads) == hub.model_files
    assert json.loads((job.output / "model/adapter_config.json").read_text())["base_model_name_or_path"] == "our/model"
    assert not any(b"secretOfTheTest" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    offline = jobs.command(spec, "--restart", env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert (offline.status, offline.err) == (0, "")


def test_a_hub_dataset_by_subset_and_split(tmp_path, hub, llama, rows):
    # datasets would also ask its viewer's server, which the stand-in does not replace.
    start = "import datasets, zlaunch.cli; datasets.config.USE_PARQUET_EXPORT = False; zlaunch.cli.app()"
    spec = jobs.write_spec(tmp_path, llama, "our/rows", ranks=1, data_keys={"subset": "small", "split": "dev"})
    job = jobs.command(spec, env=hub.env, program=[sys.executable, "-c", start])

    assert (job.status, job.err) == (0, "")
    assert sum(job.column("tokens")) == sum(len(row["completion"]) + 1 for row in rows)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("our/gated", "is gated. Accept its terms"),
        ("our/modle", "is no folder here, and the Hugging Face Hub has no such model"),
    ],
)
def test_a_model_that_cannot_be_fetched_is_refused(tmp_path, hub, data, model, message):
    job = jobs.command(jobs.write_spec(tmp_path, model, data), env=hub.env)

    assert job.status == 2
    assert f"`model.path`: {model} {message}" in job.err
