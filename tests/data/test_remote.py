"""Data at URLs, on fsspec's own file systems and a web server on this machine."""

import hashlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

from tests.support import jobs, pipelines
from zlaunch.cache import caching_in
from zlaunch.data.images.splits import find_images
from zlaunch.data.mixture import open_mixture, sources_of
from zlaunch.data.remote import local_copy
from zlaunch.data.sources import ANY_COLUMNS, Opener
from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.schema import DataSpec
from zlaunch.tasks import task_class

CUSTOM_TASK = """
import torch, zlaunch

class Mine(zlaunch.CustomTask):
    def models(self):
        return {"model": torch.nn.Linear(1, 1)}

    def loss(self, batch, device):
        raise NotImplementedError
"""


def row(text):
    return b'{"text": "%s"}\n' % text.encode()


def read(url, **keys):
    mixture = open_mixture(DataSpec(path=[url], **keys), Opener())
    return [[row["text"] for one in sources_of(side) for _, row in one.rows(ANY_COLUMNS)] for side in mixture]


@pytest.fixture(autouse=True)
def own_cache(tmp_path):
    with caching_in(tmp_path / "cache"):
        yield


@pytest.fixture
def bucket():
    system = fsspec.filesystem("memory")
    system.pipe({f"/bucket/rows/{name}.jsonl": row(name) for name in ("train-1", "train-2", "test")})
    yield system
    system.rm("/bucket", recursive=True)


@pytest.fixture
def web():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if status := 403 if "private" in self.path else server.error:
                self.send_error(status)
                return
            self.send_response(200)
            self.send_header("Content-Length", len(server.body) + 5 * ("cut" in self.path))
            if "untagged" not in self.path:
                self.send_header("ETag", hashlib.sha1(server.body).hexdigest())
            self.end_headers()
            if self.command == "GET":
                server.downloads += 1
                self.wfile.write(server.body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.downloads, server.url = row("old"), 0, f"http://127.0.0.1:{server.server_port}"
        server.error = None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_a_pattern_and_a_folder_with_splits(bucket):
    assert read("memory://bucket/rows/test.jsonl", eval="memory://bucket/*/*-2.jsonl") == [["test"], ["train-2"]]
    assert read("memory://bucket/rows/", eval="test") == [["train-1", "train-2"], ["test"]]
    assert read("memory://bucket/rows/train-*.jsonl") == [["train-1", "train-2"], []]

    bucket.rm("/bucket/rows/train-1.jsonl")
    bucket.pipe("/bucket/rows/train-2.jsonl", row("TRAIN-2"))
    assert read("memory://bucket/rows/train-*.jsonl") == [["TRAIN-2"], []]


def test_a_folder_of_images_comes_with_its_captions_and_its_name(tmp_path):
    (folder := tmp_path / "3_dog").mkdir()
    pipelines.image((8, 8), 0).save(folder / "a.png")
    (folder / "a.txt").write_text("a dog")
    (folder / "held").mkdir()
    pipelines.image((8, 8), 1).save(folder / "held/b.png")

    def found(url):
        data = {"path": url, "eval": f"file://{folder}/held", "prompt": "sks"}
        return find_images(Spec.model_validate({"task": "diffusion", "data": data, "output": "o"}), Progress())

    images = found(f"file://{folder}")
    assert [(image.captions, image.repeats) for image in images.train + images.validation] == [
        (["a dog"], 3),
        (["sks"], 1),
    ]
    with pytest.raises(UsageError, match="without their captions"):
        found(f"file://{folder}/*.png")


def test_a_file_is_downloaded_again_only_if_it_has_changed_or_its_copy_is_damaged(web, tmp_path):
    url = f"{web.url}/my%20rows.jsonl?download=true"
    assert (read(url)[0], read(url)[0], web.downloads) == (["old"], ["old"], 1)
    web.body = row("new")
    assert (read(url)[0], web.downloads) == (["new"], 2)
    next(tmp_path.rglob("my rows.jsonl")).write_bytes(row("bad"))
    assert (read(url)[0], web.downloads) == (["new"], 3)


def test_an_intact_copy_stands_in_while_the_server_fails(web, tmp_path):
    read(url := f"{web.url}/untagged.jsonl")
    notes = []
    web.error = 503
    assert Path(local_copy(url, "data.path", SimpleNamespace(note=notes.append))).read_bytes() == row("old")
    assert "503" in notes[0]
    assert "may be out of date" in notes[0]

    web.error = 404
    with pytest.raises(UsageError, match="no such file"):
        read(url)
    web.error = 503
    next(tmp_path.rglob("untagged.jsonl")).write_bytes(b"")
    with pytest.raises(UsageError, match="503"):
        read(url)


def test_only_the_launcher_asks_the_server_for_a_custom_tasks_rows(web, tmp_path, llama):
    (tmp_path / "mine.py").write_text(CUSTOM_TASK)
    spec = jobs.write_spec(tmp_path, llama, f"{web.url}/untagged.jsonl", task=f"{tmp_path}/mine.py:Mine")
    spec = SpecFile(spec, ["train.precision=fp32"]).spec
    inputs = task_class(spec).prepare(spec, Progress())

    assert task_class(spec)(spec, inputs, Progress()).examples.load([0], 0) == [{"text": "old"}]
    assert web.downloads == 1


def test_a_file_with_no_version_is_never_stale(web):
    read(url := f"{web.url}/untagged.jsonl")
    web.body = row("new")
    assert read(url)[0] == ["new"]


def test_failures_name_their_cause_and_leave_no_copy(web, bucket, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    for url, message in {
        f"{web.url}/private.jsonl": "403",
        f"{web.url}/cut.jsonl": "can't be downloaded",
        "memory://bucket/gone.jsonl": "no such file",
        "memory://bucket/*.csv": "there is no file at",
        "s3://bucket/rows.jsonl": "pip install s3fs",
        "nothing://bucket/rows.jsonl": "Protocol not known",
    }.items():
        with pytest.raises(UsageError, match=message):
            read(url)
    assert not any(map(Path.is_file, (tmp_path / "cache").rglob("*")))


@pytest.mark.parametrize(
    "url",
    ["https://me:SECRET@host/a.csv", "https://SECRET@host/a.csv", "s3://id:a/SECRET@b/a", "https://h/a?sig=SECRET"],
)
def test_a_url_with_a_credential_is_refused_and_not_shown(tmp_path, llama, url):
    spec = jobs.write_spec(tmp_path, llama, "our/rows")
    for override in (f"data.path={url}", f'data.eval=[{{path: "{url}"}}]'):
        with pytest.raises(UsageError, match="has a login or a query") as raised:
            SpecFile(spec, [override])
        assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize("key", ["output", "model.path"])
def test_only_data_may_be_at_a_url(tmp_path, llama, key):
    with pytest.raises(UsageError, match="only data can be at one"):
        SpecFile(jobs.write_spec(tmp_path, llama, "our/rows"), [f"{key}=s3://bucket/run"])
