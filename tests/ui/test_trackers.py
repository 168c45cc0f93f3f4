"""wandb's offline files and mlflow's local stores, written and read back by the real libraries."""

import json
import os
import struct
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import faults, jobs
from tests.support.sweeps import sweep
from zlaunch.errors import Stopped
from zlaunch.run.folder import RunFolder
from zlaunch.run.metrics import RunRecords
from zlaunch.spec import Spec
from zlaunch.training import trackers
from zlaunch.training.loop import train_rank

WANDB_BLOCK = 32768
WANDB_HEADER = 7  # bytes, of the file and of each chunk


def wandb_records(file):
    """The file is a LevelDB log of protobuf records, which only wandb's Go program reads."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = file.read_bytes()
    place = WANDB_HEADER
    record = b""
    while place + WANDB_HEADER <= len(content):
        if (left := -place % WANDB_BLOCK) < WANDB_HEADER:
            place += left
        _, length, kind = struct.unpack_from("<IHB", content, place)
        record += content[place + WANDB_HEADER : (place := place + WANDB_HEADER + length)]
        if kind in (1, 4):  # a whole record, or its last chunk
            yield Record.FromString(record)
            record = b""


def wandb_attempts(output):
    attempts = []
    for file in sorted(output.glob("trackers/wandb/wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        records = list(wandb_records(file))
        rows = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]
        attempt = SimpleNamespace(
            id=next(record.run.run_id for record in records if record.HasField("run")),
            losses=[(row["_step"], row["loss"]) for row in rows if "loss" in row],
            sampled=[row["_step"] for row in rows if any(name.startswith("samples/0") for name in row)],
            is_preempted=any(record.HasField("preempting") for record in records),
            exit_codes=[record.exit.exit_code for record in records if record.HasField("exit")],
        )
        attempts.append(attempt)
    return attempts


class MLflowStore:
    def __init__(self, uri):
        import mlflow

        self.client = mlflow.MlflowClient(uri)

    @property
    def run(self):
        (run,) = self.client.search_runs([self.client.get_experiment_by_name("zlaunch").experiment_id])
        return run

    @property
    def losses(self):
        return sorted((one.step, one.value) for one in self.client.get_metric_history(self.run.info.run_id, "loss"))

    def artifacts(self, folder=None):
        return sorted(Path(one.path).name for one in self.client.list_artifacts(self.run.info.run_id, folder))


def with_variables(variables, work, run):
    os.environ.update(variables)
    work(run)


@pytest.fixture
def variables(tmp_path, monkeypatch):
    variables = {name: str(tmp_path / name) for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")}
    variables |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


def with_time_to_stop(run):
    trackers.STOPPING_SECONDS = 120  # a busy machine is slow to start the trackers, and these runs are short
    faults.at_call(faults.STEP, 3, faults.ask_to_stop)(run)


@pytest.mark.parametrize("store", ["files", sweep("sqlite")])
def test_a_preempted_run_is_not_finished_and_is_resumed_as_the_same_run(tmp_path, llama, data, variables, store):
    uri = variables["MLFLOW_TRACKING_URI"]
    if store == "sqlite":
        variables["MLFLOW_TRACKING_URI"] = ""
        uri = f"sqlite:///{tmp_path}/run/trackers/mlflow/mlflow.db"
    samples = {"every": 4, "prompts": ["one"], "max_new_tokens": 2}
    spec = jobs.write_spec(tmp_path, llama, data, 1, train={"steps": 5}, eval=samples, report_to=["wandb", "mlflow"])

    assert isinstance(jobs.failure(spec, work=partial(with_variables, variables, with_time_to_stop)), Stopped)
    mlflow = MLflowStore(uri)
    assert mlflow.run.info.status == "KILLED"
    job = jobs.forked(spec, work=partial(with_variables, variables, train_rank))
    losses = list(zip(job.column("step"), job.column("loss"), strict=True))

    assert "Note" not in job.out
    assert (mlflow.run.info.status, mlflow.losses) == ("FINISHED", losses)
    assert mlflow.run.data.params["train.steps"] == "5"
    assert mlflow.artifacts("samples") == ["step-0", "step-4", "step-5"]
    first, second = wandb_attempts(job.output)
    assert (first.id, first.losses + second.losses) == (second.id, losses)
    assert first.sampled + second.sampled == [0, 4, 5]
    assert (first.is_preempted, first.exit_codes, second.is_preempted, second.exit_codes) == (True, [1], False, [0])


@pytest.fixture
def fed(tmp_path, monkeypatch, variables):
    """Records that feed mlflow in this process, with no training."""
    import mlflow

    monkeypatch.setattr(trackers, "RETRY_SECONDS", (0.01,))
    mlflow.set_tracking_uri(variables["MLFLOW_TRACKING_URI"])
    run = RunFolder(tmp_path / "run")
    run.logs.mkdir(parents=True)
    spec = Spec.model_validate({"task": "sft", "output": "run", "report_to": "mlflow"})
    records = RunRecords(run, 0)
    notes = []
    records.note = notes.append

    def steps(*numbers):
        for step in numbers:
            records.metrics({"step": step, "loss": 1 / step})
            records.sample(step, 0, "a prompt", "an answer")

    yield SimpleNamespace(
        tracking=partial(trackers.Tracking, None, run, spec, 0, records),
        steps=steps,
        notes=notes,
        store=MLflowStore(variables["MLFLOW_TRACKING_URI"]),
    )
    mlflow.set_tracking_uri(None)


LOSSES = [(step, 1 / step) for step in (1, 2, 3)]


@pytest.mark.parametrize("calls", [["search_experiments"], ["log_metrics", "log_params", "log_text"]])
def test_a_tracker_catches_up_after_an_outage_while_the_run_continues(fed, monkeypatch, calls):
    import mlflow

    failures = threading.Semaphore(0)
    caught_up = threading.Event()
    log_metrics = mlflow.log_metrics

    def fail(*_, **__):
        failures.release()
        raise ConnectionError("the server is down")

    def log_and_tell(metrics, step):
        log_metrics(metrics, step=step)
        if step == 3:
            caught_up.set()

    monkeypatch.setattr(mlflow, "log_metrics", log_and_tell)
    with monkeypatch.context() as outage:
        for name in calls:
            outage.setattr(mlflow, name, fail)
        feeding = fed.tracking()
        fed.steps(1, 2, 3)
        assert all(failures.acquire(timeout=60) for _ in range(9))
    with feeding:
        assert caught_up.wait(60)

    assert (fed.store.run.info.status, fed.store.losses) == ("FINISHED", LOSSES)
    assert fed.store.artifacts("samples") == ["step-1", "step-2", "step-3"]
    assert "mlflow failed, and will be tried again" in fed.notes[0]


def test_an_artifact_store_that_refuses_everything_costs_no_metrics(fed, monkeypatch):
    def refuse(*_):
        raise PermissionError("no credentials for the bucket")

    monkeypatch.setattr("mlflow.log_text", refuse)
    with pytest.raises(KeyError), fed.tracking():
        fed.steps(1, 2, 3)
        raise KeyError

    assert (fed.store.run.info.status, fed.store.losses) == ("FAILED", LOSSES)
    assert any("takes the metrics, but not" in note and "no credentials" in note for note in fed.notes)


def test_a_run_that_was_deleted_in_the_tracker_is_sent_anew(fed):
    with fed.tracking():
        fed.steps(1, 2)
    fed.store.client.delete_run(fed.store.run.info.run_id)
    with fed.tracking():
        fed.steps(3)

    assert (fed.store.losses, fed.notes) == (LOSSES, [])
