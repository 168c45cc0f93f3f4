"""Several nodes, as launchers on loopback."""

import json
import os
import pickle
import signal
import socket
import time
from functools import partial
from importlib import metadata

import psutil
import pytest
import torch
import yaml

from tests.support import faults, jobs, oracle, pipelines, tiny, wan
from tests.support.files import tensors_in
from tests.support.launchers import survivors
from zlaunch.run.folder import RunFolder
from zlaunch.run.metrics import samples_at
from zlaunch.tasks.language.sft import Sft

ENDLESS = {"steps": 10**6, "learning_rate": 1e-4}


def cache_in(folder):
    return {"HF_DATASETS_CACHE": str(folder)}


def as_slurm_node(number, count=2):
    values = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_NODES": count, "STEP_NUM_TASKS": count, "NODEID": number}
    return {f"SLURM_{name}": str(value) for name, value in values.items()} | {"SLURM_STEP_NODELIST": "127.0.0.[1-2]"}


def forbid_pickles():
    def refuse(*_):
        raise pickle.UnpicklingError("a pickle came from another rank")

    torch.distributed.distributed_c10d._unpickler = refuse


def the_same_end(launchers, status):
    assert [launcher.status for launcher in launchers] == [status] * len(launchers), [one.err for one in launchers]
    (said,) = {launcher.err for launcher in launchers}
    return said


def has_trained(run):
    return lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n")


def test_two_nodes_with_caches_of_their_own_train_as_one_node_does(node, tmp_path, llama, data, rows):
    settings = {"train": {"epochs": 2, "max_grad_norm": 0}, "checkpoint": {"every": 1}}
    spec = jobs.write_spec(tmp_path / "two", llama, data, **settings)
    both = [node(n, spec, env=cache_in(tmp_path / f"cache-{n}"), setup=forbid_pickles) for n in (1, 0)]
    assert the_same_end(both, 0) == ""

    two, one = jobs.Job(tmp_path / "two/run"), jobs.forked(jobs.write_spec(tmp_path / "one", llama, data, **settings))
    expected = oracle.train(llama, [rows[:4], rows[4:]] * 2, [0.1] * 4)
    assert two.column("loss") == pytest.approx(one.column("loss"), abs=1e-5)
    oracle.assert_same_weights(oracle.load(two.output / "model"), oracle.load(one.output / "model"))
    oracle.assert_same_weights(oracle.load(two.output / "model"), expected.model)
    assert (two.summary["ranks"], two.summary["status"]) == (4, "finished")
    assert f"{tmp_path}/cache-1/" in (two.output / "logs/job-1.json").read_text()
    assert not list(two.output.glob("**/probe-*"))

    again = [node(number, spec) for number in (0, 1)]
    assert the_same_end(again, 0) == ""
    assert all("This run is finished" in launcher.out for launcher in again)


@pytest.mark.sweep
def test_a_row_can_be_split_over_two_nodes(node, tmp_path, llama, data, rows):
    spec = jobs.write_spec(tmp_path, llama, data, zero={"sequence_parallel": 4}, train={"max_grad_norm": 0})
    assert the_same_end([node(number, spec, setup=forbid_pickles) for number in (1, 0)], 0) == ""

    expected = oracle.train(llama, [rows[:4], rows[4:]], [0.1] * 2)
    oracle.assert_same_weights(oracle.load(tmp_path / "run/model"), expected.model)


def test_a_diffusion_job_moves_an_unshared_cache_into_its_output(node, tmp_path, pipeline_of, images):
    settings = {
        "task": "diffusion",
        "lora": {"rank": 2},
        "train": {"steps": 2, "batch_size": 3},
        "data_keys": {"resolution": 16, "cache": True},
        "eval": {"prompts": ["a", "b"], "inference_steps": 1},
    }
    one, two = (jobs.write_spec(tmp_path / name, pipeline_of("sd"), images, 1, **settings) for name in ("one", "two"))
    both = [node(n, two, env=cache_in(tmp_path / f"cache-{n}"), setup=forbid_pickles) for n in (0, 1)]
    assert the_same_end(both, 0) == ""

    alone, run = jobs.forked(one).output, tmp_path / "two/run"
    assert f"keeps its cache in {run}/cache" in both[0].out
    torch.testing.assert_close(tensors_in(run / "model"), tensors_in(alone / "model"), atol=1e-5, rtol=0)
    assert sorted(path.name for path in (run / "samples/step-2").glob("*.png")) == ["0.png", "1.png"]


def test_clips_prompts_with_pictures_and_video_samples_cross_machines(node, tmp_path, pipeline_of):
    wan.save_clips(tmp_path / "clips", "wan21_i2v")
    pipelines.image((32, 32), 0).save(tmp_path / "first.png")
    prompts = [{"prompt": text, "negative": f"no {text}", "image": str(tmp_path / "first.png")} for text in "ab"]
    settings = {"lora": {"rank": 2}, "train": {"steps": 1}, "eval": {"prompts": prompts, "inference_steps": 1}}
    spec = wan.write_spec(tmp_path, pipeline_of("wan21_i2v"), tmp_path / "clips", 1, {"cache": True}, **settings)
    both = [node(n, spec, env=cache_in(tmp_path / f"cache-{n}"), setup=forbid_pickles) for n in (0, 1)]
    the_same_end(both, 0)

    samples = samples_at(RunFolder(tmp_path / "run"), 1)
    assert [(one.result.name, one.negative, len(one.inputs)) for one in samples] == [
        ("0.mp4", "no a", 1),
        ("1.mp4", "no b", 1),
    ]


SCRIPT = """
import os, pathlib, sys, torch, zlaunch
session = zlaunch.Session()
pathlib.Path(sys.argv[1], os.environ["RANK"]).write_text(f"{os.environ['LOCAL_RANK']} {os.environ['LOCAL_WORLD_SIZE']}")
torch.manual_seed(0)
session.prepare(net=(net := torch.nn.Linear(5, 1)))
for step in session.steps:
    session.step(lambda rows: net(torch.stack(rows)).square().sum(), list(torch.eye(5) * step))
session.export()
"""


def test_a_script_runs_on_the_nodes_of_a_slurm_step(launch, address, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (places := tmp_path / "places").mkdir()
    train = {"steps": 2, "optimizer": "sgd", "learning_rate": 0.1, "schedule": "constant", "max_grad_norm": 0}
    values = {"output": str(tmp_path / "run"), "launch": {"device": "cpu", "address": address}, "train": train}
    (spec := tmp_path / "spec.yaml").write_text(yaml.safe_dump(values))
    both = [launch("run", spec, script, places, env=as_slurm_node(n), setup=forbid_pickles) for n in (0, 1)]
    assert the_same_end(both, 0) == ""

    assert {path.name: path.read_text() for path in places.iterdir()} == {
        "0": "0 2",
        "1": "1 2",
        "2": "0 2",
        "3": "1 2",
    }
    torch.manual_seed(0)
    net = torch.nn.Linear(5, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in (1, 2):
        optimizer.zero_grad()
        net(torch.eye(5) * step).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(tensors_in(tmp_path / "run/model"), dict(net.state_dict()))


def test_a_signal_to_any_node_saves_and_stops_all_and_one_node_resumes(node, tmp_path, llama, data):
    spec, run = jobs.write_spec(tmp_path, llama, data, ranks=1, train=ENDLESS), tmp_path / "run"
    nodes = [node(number, spec, of=3) for number in range(3)]
    nodes[0].wait_for(has_trained(run))
    processes = [process for launcher in nodes for process in (launcher.process, *launcher.ranks)]
    listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    nodes[2].process.send_signal(signal.SIGTERM)

    said, job = the_same_end(nodes, 143), jobs.Job(run)
    last = job.metrics[-1]["step"]
    assert said.startswith(f"Stopped by SIGTERM.\nStep {last} of 1,000,000 is saved in ")
    assert job.summary["status"] == "stopped"
    assert set(listening) == {"127.0.0.1"}
    assert survivors(processes, 0) == []

    jobs.failure(spec, work=faults.at_call(faults.STEP, 2, faults.kill))
    assert job.summary["resumed_from"] == last
    assert job.column("step") == list(range(1, last + 2))


@pytest.mark.parametrize("dead", [0, 1])
def test_a_node_that_dies_is_named_and_the_run_resumes(node, tmp_path, llama, data, rows, dead):
    train, run = {"steps": 6, "batch_size": 7, "max_grad_norm": 0}, tmp_path / "run"
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, train=train, checkpoint={"every": 2})
    nodes = [node(number, spec, setup=partial(faults.plant, faults.STEP, 4, faults.sleep)) for number in (0, 1)]
    nodes[0].wait_for((run / "checkpoints/step-2").exists)
    ranks = nodes[0].ranks + nodes[1].ranks
    nodes[dead].kill()

    assert nodes[1 - dead].err.startswith(f"Error: The job lost node {dead} ({socket.gethostname()}): its launcher")
    assert nodes[1 - dead].status == 1
    assert survivors(ranks, 2) == []

    if dead:
        assert "Step 2 of 6 is saved" in nodes[0].err
        assert the_same_end([node(number, spec) for number in (0, 1)], 0) == ""
    else:
        jobs.forked(spec)
    assert jobs.Job(run).summary["resumed_from"] == 2
    oracle.assert_same_weights(oracle.load(run / "model"), oracle.train(llama, [rows] * 6, [0.1] * 6).model)


def test_a_rank_that_fails_on_another_node_is_the_cause_on_all(node, tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1)
    both = [node(number, spec, setup=partial(faults.plant, faults.STEP, 2, faults.kill)) for number in (0, 1)]

    said = the_same_end(both, 1)
    assert said.startswith("Error: Rank 1 was killed (SIGKILL)")
    assert said.endswith(f"That was on node 1 ({socket.gethostname()}).\n")


def test_an_output_that_is_not_shared_is_refused(node, tmp_path, llama, data):
    """Each node's own disk has a folder of that name."""
    spec = jobs.write_spec(tmp_path, llama, data, output="run")
    both = [node(n, spec, setup=partial(work_in, tmp_path / f"disk-{n}")) for n in (0, 1)]

    said = the_same_end(both, 2)
    assert f"`output`: {tmp_path}/disk-0/run is not shared: node 1 (" in said
    assert not list((tmp_path / "disk-1").iterdir())


def work_in(folder):
    folder.mkdir(exist_ok=True)
    os.chdir(folder)


def with_another_peft():
    version = metadata.version
    metadata.version = lambda name: version(name) + (".post1" if name == "peft" else "")


def test_nodes_that_differ_are_refused_before_output_is_touched(node, tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data)
    odd = node(1, spec, "train.learning_rate=0.2", "train.seed=3", of=3, setup=with_another_peft)
    first = node(0, spec, of=3)
    first.wait_for(lambda: "Waiting at" in first.out)
    time.sleep(1)

    said = the_same_end([odd, first, node(2, spec, of=3)], 2)
    peft = metadata.version("peft")
    assert said.splitlines()[1:-1] == [
        f'  peft is "{peft}" on node 0, and "{peft}.post1" on node 1',
        "  `train.learning_rate` is 0.1 on node 0, and 0.2 on node 1",
        "  `train.seed` is 0 on node 0, and 3 on node 1",
    ]
    assert not (tmp_path / "run").exists()


def with_three_ranks():
    from zlaunch.plan import hardware

    hardware.CPU_RANKS = 3


def test_nodes_with_other_numbers_of_ranks_are_refused(node, tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks="auto")

    said = the_same_end([node(0, spec), node(1, spec, setup=with_three_ranks)], 2)
    assert "has 2 ranks on cpu, and node 1" in said


def test_other_data_under_the_same_name_is_refused(node, tmp_path, llama):
    for number in (0, 1):
        (tmp_path / f"disk-{number}").mkdir()
        tiny.save_rows(tmp_path / f"disk-{number}/rows.jsonl", tiny.rows(5 + number))
    spec = jobs.write_spec(tmp_path, llama, "rows.jsonl")
    both = [node(n, spec, setup=partial(os.chdir, tmp_path / f"disk-{n}")) for n in (0, 1)]

    assert [launcher.status for launcher in both] == [2, 2]
    assert both[0].err == both[1].err.replace("Error: ", f"Error: On node 1 ({socket.gethostname()}): ")
    assert "`data.path`: its content here is not the same as on node 0" in both[1].err


def test_a_fault_that_node_0_finds_reaches_all(node, tmp_path, llama):
    (data := tmp_path / "rows.jsonl").write_text("{broken\n")
    spec = jobs.write_spec(tmp_path, llama, data)

    assert "rows.jsonl" in the_same_end([node(0, spec), node(1, spec)], 2)


def fetch_slowly(seconds):
    prepare = Sft.prepare
    Sft.prepare = lambda spec, progress: progress.stage("Dawdling") or time.sleep(seconds) or prepare(spec, progress)


def test_preparation_may_outlast_the_timeout(node, tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, launch={"timeout": 6})

    assert the_same_end([node(0, spec, setup=partial(fetch_slowly, 7)), node(1, spec)], 0) == ""


@pytest.mark.parametrize(
    ("slow", "number", "status", "message"),
    [(0, signal.SIGKILL, 1, "The job lost node 1"), (1, signal.SIGINT, 130, "Stopped by SIGINT.")],
)
def test_preparation_ends_when_another_node_does(node, tmp_path, llama, data, slow, number, status, message):
    spec = jobs.write_spec(tmp_path, llama, data)
    both = [node(n, spec, setup=partial(fetch_slowly, 999 if n == slow else 0)) for n in (0, 1)]
    both[slow].wait_for(lambda: "Dawdling" in both[slow].out)
    both[1 - slow].process.send_signal(number)

    assert (both[slow].status, message in both[slow].err) == (status, True)


def test_a_node_that_never_comes_is_named(node, tmp_path, llama, data, address):
    spec = jobs.write_spec(tmp_path, llama, data, launch={"timeout": 3})

    said = the_same_end([node(0, spec, of=4), node(2, spec, of=4)], 1)
    assert said.startswith(f"Error: Nodes 1, 3 of 4 did not come to {address} within 3 s")
    assert node(1, spec, "launch.timeout=1").err.startswith(f"Error: Node 0 did not answer at {address} within 1 s")


def test_two_nodes_with_one_number_are_refused(node, tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data)

    assert "Two launchers are node 1 of the job" in the_same_end([node(n, spec, of=3) for n in (0, 1, 1)], 2)


def test_a_latecomer_and_a_stray_connection_leave_the_job_alone(node, tmp_path, llama, data, address):
    spec = jobs.write_spec(tmp_path, llama, data)
    first = node(0, spec, setup=partial(fetch_slowly, 999))
    first.wait_for(lambda: "Waiting at" in first.out)
    for message in (b"GET / HTTP/1.1\r\n\r\n", b"[1]\n", json.dumps({"hello": 3}).encode() + b"\n"):
        with socket.create_connection(address.split(":"), timeout=60) as stray:
            stray.sendall(message)
            assert stray.recv(1) == b""
    second = node(1, spec)
    first.wait_for(lambda: "Dawdling" in first.out)

    assert "Two launchers are node 1" in node(1, spec).err
    assert f"port {address.split(':')[1]} of 127.0.0.1 is in use" in node(0, spec).err
    assert len(survivors([first.process, second.process], 0.5)) == 2


def test_a_port_that_another_program_holds_is_named_on_every_node(node, tmp_path, llama, data, address):
    spec, port = jobs.write_spec(tmp_path, llama, data), int(address.split(":")[1])
    with socket.create_server(("127.0.0.1", port)) as holder:
        both = [node(0, spec), node(1, spec)]
        holder.settimeout(jobs.TIMEOUT)
        holder.accept()[0].close()

        assert [launcher.status for launcher in both] == [2, 2]
    assert f"`launch.address`: port {port} of 127.0.0.1 is in use" in both[0].err
    assert f"`launch.address`: the program at {address} is not zlaunch's node 0" in both[1].err
