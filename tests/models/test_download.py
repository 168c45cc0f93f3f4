"""Hub models and datasets, from a stand-in for the hub on loopback."""

import errno
import hashlib
import json
import re
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import datasets
import pytest
from huggingface_hub import constants, file_download, hf_api, snapshot_download
from transformers import AutoModelForCausalLM

from tests.support import jobs, launchers
from tests.support.sweeps import sweep
from zlaunch.data.mixture import open_mixture
from zlaunch.data.sources import ANY_COLUMNS, Opener, sources_at
from zlaunch.errors import UsageError
from zlaunch.job.plan import Planner
from zlaunch.models import download
from zlaunch.models.download import fetch_side_files, fetch_weights
from zlaunch.progress import Progress
from zlaunch.spec.schema import DatasetSpec, DataSpec, ModelSpec

COMMIT = "c" * 40
CARD = b"---\nconfigs:\n- config_name: small\n  data_files:\n  - {split: dev, path: rows.jsonl}\n---\n"
SIZE = b"dataset_info:\n  config_name: small\n  splits:\n  - {name: dev, num_bytes: 900000000, num_examples: 1000000}\n"


@pytest.fixture
def hub(tmp_path, llama, data):
    files = {path.name: path.read_bytes() for path in llama.iterdir()}
    repositories = {
        "models/our/model": files | {"pytorch_model.bin": b"x", "onnx/model.onnx": b"x", "other.safetensors": b"x"},
        "datasets/our/rows": {"README.md": CARD, "rows.jsonl": data.read_bytes()},
        "datasets/our/large": {
            "README.md": CARD.replace(b"configs", SIZE + b"configs"),
            "rows.jsonl": data.read_bytes(),
        },
        "models/our/pickled": {n: body for n, body in files.items() if "safet" not in n} | {"pytorch_model.bin": b"x"},
    }
    repositories["models/our/adapter"] = {"adapter_config.json": b"{}", "tokenizer.json": files["tokenizer.json"]}
    repositories |= {"models/our/mirrored": files, "models/our/slow": files}
    repositories |= {"models/our/gated": files, "datasets/our/gated": repositories["datasets/our/rows"]}
    repositories["models/our/licensed"] = files | dict.fromkeys(
        ["LICENSE", "original/tokenizer.model", "vocab.json"], b""
    )
    downloads = []
    ranges = []
    faults = {}  # by a word of the request: a status or "stall" for each of its next tries
    ending = threading.Event()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            is_api = parts[0] == "api"
            parts = parts[1:] if is_api else parts if parts[0] == "datasets" else ["models", *parts]
            name = "/".join(parts[:3])
            action = parts[3:]
            if "slow" in name and is_api and not action:
                time.sleep(1.5)
            request = f"{self.path} {self.headers.get('Range', '')}"
            if fault := next((queue.pop(0) for word, queue in faults.items() if word in request and queue), None):
                return ending.wait(30) if fault == "stall" else self.reply(b"", fault, {"Retry-After": 7})
            if "busy" in name:
                return self.reply(b"", 400)
            if name not in repositories or ("gated" in name and (not is_api or action == ["auth-check"])):
                return self.reply(b"", 401, {"X-Error-Code": "GatedRepo" if "gated" in name else "RepoNotFound"})
            if action[1:2] not in ([], ["main"], [COMMIT]):
                return self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
            files = repositories[name]
            if is_api:
                entries = [
                    {"type": "file", "path": path, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                    for path, body in files.items()
                ]
                info = {
                    "id": name.partition("/")[2],
                    "sha": "d" * 40 if "mirrored" in name else COMMIT,
                    "siblings": [{"rfilename": path} for path in files],
                }
                return self.reply(json.dumps(entries if action[:1] in (["tree"], ["paths-info"]) else info).encode())
            if (body := files.get(path := "/".join(action[2:]))) is None:
                return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                ranges.append(path)
                return self.reply(body[int(span[1]) : int(span[2]) + 1], 206)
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
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.downloads = downloads
        server.model_files = sorted(files)
        server.ranges = ranges
        server.faults = faults
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_TOKEN": "hf_secretOfTheTest",
        }
        server.use = partial(use_hub, server.env["HF_ENDPOINT"], tmp_path / "home")
        yield server
        ending.set()
        server.shutdown()


def use_cache(folder):
    constants.HF_HUB_CACHE = str(folder)


def use_hub(address, home, patch=setattr):
    """Points the libraries, which have read their variables already, at the stand-in."""
    for owner, name, value in (
        (constants, "ENDPOINT", address),
        (constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"),
        (constants, "HF_HUB_OFFLINE", False),
        (constants, "HF_HUB_DISABLE_TELEMETRY", True),
        (constants, "HF_HUB_ETAG_TIMEOUT", 10),
        (constants, "HF_HUB_CACHE", str(home / "hub")),
        (constants, "HF_TOKEN_PATH", str(home / "no-token")),
        (hf_api.api, "endpoint", address),
        (datasets.config, "HF_DATASETS_CACHE", home / "datasets"),
        (datasets.config, "HF_ENDPOINT", address),
        (datasets.config, "HF_HUB_OFFLINE", False),
        (datasets.config, "USE_PARQUET_EXPORT", False),  # its viewer's server, which the stand-in does not replace
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
    ):
        patch(owner, name, value)


@pytest.mark.parametrize("cold", [False, sweep(True)], ids=["forked", "cold"])
def test_only_what_is_loaded_is_downloaded_and_only_once(tmp_path, hub, data, cold):
    spec = jobs.write_spec(tmp_path, "our/model", data, ranks=1, lora={})
    job = launchers.command(spec, env=hub.env, setup=hub.use, cold=cold)

    assert (job.status, job.err) == (0, "")
    assert sorted(hub.downloads) == hub.model_files
    settings = json.loads((job.output / "model/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("our/model", COMMIT)
    assert f"('our/model', revision={COMMIT!r}" in (job.output / "model/README.md").read_text()
    assert not any(b"secretOfTheTest" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    variables = hub.env | {"HF_HUB_OFFLINE": "1"}
    setup = partial(use_cache, tmp_path / "home/hub")
    offline = launchers.command(spec, "--restart", env=variables, setup=setup, cold=cold)
    assert (offline.status, offline.err) == (0, "")


def test_a_hub_dataset_by_subset_and_split(tmp_path, hub, llama, rows):
    spec = jobs.write_spec(tmp_path, llama, "our/rows", ranks=1, data_keys={"subset": "small", "split": "dev"})
    job = launchers.command(spec, env=hub.env, setup=hub.use)

    assert (job.status, job.err) == (0, "")
    assert sum(job.column("tokens")) == sum(len(row["completion"]) + 1 for row in rows)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("our/gated", "is gated. Accept its terms"),
        ("our/adapter", "has no config.json, and may be an adapter. To train"),
    ],
)
def test_a_model_that_cannot_be_fetched_is_refused_with_its_line(tmp_path, hub, data, name, message):
    job = launchers.command(jobs.write_spec(tmp_path, name, data), env=hub.env, setup=hub.use)

    assert job.status == 2
    assert f"`model.path`: {name} {message}" in job.err


@pytest.fixture
def online(hub, monkeypatch):
    """This process uses the stand-in."""
    hub.use(patch=monkeypatch.setattr)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    return hub


def fetch(kind, name, revision=None):
    if kind == "dataset":
        return sources_at(DatasetSpec(path=name, subset="small", split="dev"), "data.path", Opener())
    folder = fetch_side_files(model := ModelSpec(path=name, revision=revision))
    fetch_weights(model, folder, Progress())
    return folder


def test_a_hub_entry_takes_files_a_revision_and_a_slice(online, data):
    def rows(**keys):
        (part,) = open_mixture(DataSpec(path=[{"path": "our/large", **keys}]), Opener()).training
        return [row for source in part.sources for _, row in source.rows(ANY_COLUMNS)]

    assert rows(files="*.jsonl", revision=COMMIT, split="train[1:3]") == jobs.json_lines(data)[1:3]
    with pytest.raises(UsageError, match="v9"):
        rows(files="rows.jsonl", revision="v9")


def refusal(*arguments):
    with pytest.raises(UsageError) as raised:
        fetch(*arguments)
    return raised.value


def disconnect(hub):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize("kind", ["model", "dataset"])
@pytest.mark.parametrize(
    ("name", "token", "message"),
    [
        ("our/gated", None, r"our/gated is gated. Accept its terms at \S+/our/gated, and set HF_TOKEN"),
        ("our/gated", "hf_a", "is gated. .* with the account that your token is of"),
        ("our/typo", None, "has no such (model|dataset). Check the spelling. If it is private, set HF_TOKEN"),
        ("our/typo", "hf_a", "has no such .* your token has no access"),
        ("our/busy", None, "with status 400. Try again later"),
    ],
)
def test_each_refusal_of_the_hub_has_its_own_message(online, monkeypatch, kind, name, token, message):
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    error = refusal(kind, name)

    assert re.search(message, str(error))
    assert "network" not in str(error)
    assert error.key == ("model.path" if kind == "model" else "data.path")


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the hub's client would have slept."""
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    return waits


@pytest.mark.parametrize("kind", ["model", "dataset"])
@pytest.mark.parametrize(
    ("status", "token", "message"),
    [
        (403, None, "status 403. No token is set"),
        (403, "hf_a", "your token has the permission"),
        (429, None, "rate limit.*set HF_TOKEN"),
    ],
)
def test_a_token_is_blamed_only_if_it_is_set(online, monkeypatch, waits, kind, status, token, message):
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    online.faults["our/"] = [status] * 999
    error = str(refusal(kind, "our/uncached"))

    assert re.search(message, error)
    assert ("your token" in error) == bool(token)


def test_a_plan_waits_out_the_rate_limit_and_reads_long_headers(tmp_path, online, monkeypatch, waits, llama, data):
    monkeypatch.setattr(download, "USUAL_HEADER_BYTES", 20)
    online.faults["bytes="] = [429, 429, 503]
    plan = Planner(jobs.write_spec(tmp_path, "our/model", data)).forecast().plan

    assert plan.sizes.parameters == AutoModelForCausalLM.from_pretrained(llama).num_parameters()
    assert len([seconds for seconds in waits if seconds >= 7]) == 3


def test_a_listing_that_stalls_is_asked_for_again_and_then_given_up(online, monkeypatch, waits):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    online.faults["/tree/"] = ["stall"]
    folder = fetch_side_files(model := ModelSpec(path="our/model"))
    online.faults["/tree/"] = ["stall"] * 6

    with pytest.raises(UsageError, match=r"can't be reached \(.*timed out"):
        fetch_weights(model, folder, Progress())


@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "no network"])
def test_a_cache_that_another_program_filled_is_used_unless_it_lacks_what_matters(online, monkeypatch, is_offline):
    folder = Path(snapshot_download("our/licensed", allow_patterns=online.model_files))
    disconnect(online)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)

    assert fetch("model", "our/licensed") == folder
    (folder / "tokenizer_config.json").unlink()
    assert "is in the cache without tokenizer_config.json," in str(refusal("model", "our/licensed"))


def test_the_commit_is_that_of_the_files_where_a_mirror_names_another(online):
    folder = fetch("model", "our/mirrored")

    assert (folder.name, sorted(path.name for path in folder.iterdir())) == (COMMIT, online.model_files)


def test_a_slow_hub_is_not_taken_for_no_network(online, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)

    assert sorted(path.name for path in fetch("model", "our/slow").iterdir()) == online.model_files


def test_a_wrong_revision_is_named(online):
    error = refusal("model", "our/model", "v9")

    assert (error.key, str(error).partition(".")[0]) == ("model.revision", "our/model has no revision v9")


@pytest.mark.parametrize(("kind", "name"), [("model", "our/model"), ("dataset", "our/rows")])
def test_with_no_network_the_cache_is_used_and_nothing_is_retried(online, monkeypatch, kind, name):
    before = fetch(kind, name)
    disconnect(online)
    monkeypatch.setattr(time, "sleep", lambda _seconds: pytest.fail("it waited to try again"))

    assert re.search("is not in the cache, and 127.0.0.1 can't be reached", str(refusal(kind, "our/other")))
    after = fetch(kind, name)
    assert after == before if kind == "model" else list(after[0].rows(ANY_COLUMNS)) == list(before[0].rows(ANY_COLUMNS))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in str(refusal(kind, "our/other"))


@pytest.mark.parametrize(("kind", "name"), [("model", "our/model"), ("dataset", "our/large")])
def test_a_full_disk_is_not_blamed_on_the_name(online, monkeypatch, kind, name):
    def write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", write)
    with pytest.raises(OSError, match="No space left"):
        fetch(kind, name)


def test_a_plan_reads_the_headers_of_a_hub_model_and_none_of_its_weights(tmp_path, online, llama, data):
    remote, local = (Planner(jobs.write_spec(tmp_path, model, data)).forecast() for model in ("our/model", llama))

    shards = list(llama.glob("*.safetensors"))
    assert sorted(online.ranges) == sorted(path.name for path in shards)
    assert not [name for name in online.downloads if name.endswith((".safetensors", ".bin"))]
    assert (remote.plan.sizes, remote.memory, remote.assumed) == (local.plan.sizes, local.memory, [])
    assert remote.disk[:5] == local.disk._replace(download=sum(path.stat().st_size for path in shards))[:5]
    disconnect(online)
    assert Planner(jobs.write_spec(tmp_path, "our/model", data)).forecast().plan.sizes == local.plan.sizes


def test_a_plan_for_a_hub_model_with_only_a_pickle_goes_by_its_config(tmp_path, online, llama, data):
    forecast = Planner(jobs.write_spec(tmp_path, "our/pickled", data)).forecast()

    assert forecast.plan.sizes.parameters == AutoModelForCausalLM.from_pretrained(llama).num_parameters()
    assert (len(forecast.assumed), forecast.download) == (1, 1)
    assert "pytorch_model.bin" not in online.downloads + online.ranges


def test_a_plan_streams_the_start_of_a_large_hub_dataset(tmp_path, online, llama):
    forecast = Planner(jobs.write_spec(tmp_path, llama, "our/large", data_keys={"subset": "small", "split": "dev"}))
    forecast = forecast.forecast()

    assert forecast.plan.steps == 1_000_000 // 4
    assert any("of 1,000,000 rows were tokenized, from the start" in note for note in forecast.notes)
    assert not list((tmp_path / "home").rglob("rows.jsonl"))
