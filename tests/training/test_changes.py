"""A run resumes with another spec or other data only when asked to, and only where its checkpoint can."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support import faults, jobs, launchers, oracle, pipelines, tiny
from tests.support.files import contents, flip_a_bit, tensors_in
from tests.support.sweeps import sweep
from zlaunch import __version__
from zlaunch.errors import UsageError
from zlaunch.run import events
from zlaunch.tensors.checkpoint import Checkpoint, write_manifest

LORA = {"r": 3, "lora_alpha": 6}


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory, llama, rows):
    """A project with relative paths, whose run has stopped after step 2 of 4."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(llama, folder / "base")
    tiny.save_rows(folder / "rows.jsonl", rows)
    spec = jobs.write_spec(folder, "./base", "rows.jsonl", 1, output="run", lora={"rank": 3}, train={"steps": 4})
    job = launchers.command(spec, setup=partial(faults.plant, faults.STEP, 3, faults.ask_to_stop))
    assert "Step 2 of 4 is saved" in job.err
    return folder


@pytest.fixture
def spec(stopped_run, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(stopped_run, tmp_path / "project"))
    return folder / "spec.yaml"


def test_it_resumes_with_new_data_and_a_new_rate_as_the_plain_loop_does(spec, llama, rows):
    tiny.save_rows(Path("rows.jsonl"), others := tiny.rows(8, seed=5))
    changed = ["train.learning_rate=0.03", "launch.processes=2"]
    with pytest.raises(UsageError, match=r"(?s)content of .*rows.jsonl.* has changed.*Add --accept-changes"):
        jobs.prepared(spec, *changed)
    done = launchers.zlaunch("train", spec, *changed, "--accept-changes", cwd=spec.parent)
    job = jobs.Job(spec.parent / "run")

    assert done.returncode == 0, done.stderr
    expected = oracle.train(llama, [rows[:4], rows[4:], others[:4], others[4:]], [0.1, 0.1, 0.03, 0.03], 1, LORA)
    oracle.assert_same_weights(oracle.load(job.output / "model", llama), expected.model)
    recorded = job.summary["changes"]
    assert [(change["after_step"], change["key"]) for change in recorded] == [
        (2, "train.learning_rate"),
        (2, "data.path"),
    ]
    assert all(change["change"] in done.stdout for change in recorded)
    assert "some rows may come twice" in done.stdout
    # The changes are now part of the run.
    jobs.prepared(spec, *changed, "train.steps=5")
    assert job.summary["changes"] == recorded


def test_changes_stay_accepted_if_the_job_ends_before_its_next_checkpoint(spec):
    jobs.prepared(spec, "train.seed=3", accept_changes=True)
    jobs.prepared(spec, "train.seed=3")

    assert len(jobs.Job(Path("run")).summary["changes"]) == 1
    with pytest.raises(UsageError, match="--accept-changes"):
        jobs.prepared(spec, "train.seed=4")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("lora.rank=4", "shapes of another rank"),
        ("lora=null", "with or without a LoRA"),
        ("lora.alpha=1", "rescale"),
        ("lora.rslora=true", "another scaling"),
        ("lora.method=dora", "another kind of adapter"),
        ("train.freeze=q_proj", "other trained tensors"),
        ("lora.targets=q_proj", "other trained tensors"),
        ("lora.also_train=norm", "other trained tensors"),
        ("train.optimizer=adamw", "another optimizer"),
        ("train.steps=1", "no step is left"),
        (None, "another base model"),
    ],
)
def test_what_the_checkpoint_cannot_take_is_refused_with_the_cause(spec, override, cause):
    if not override:
        flip_a_bit(max(Path("base").glob("*.safetensors")), at=-4)
    before = contents(Path("run"))
    with pytest.raises(UsageError, match=f"(?s){cause}.*--restart") as refusal:
        jobs.prepared(spec, "train.seed=1", override or "train.steps=4", accept_changes=True)

    assert "Add --accept-changes" not in str(refusal.value)
    assert contents(Path("run")) == before


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("data.limit=5", "data.limit"),
        ("data.path=[{path: rows.jsonl, repeat: 2}]", "data.path"),
        sweep("data.path=[{path: rows.jsonl, limit: 5}]", "data.path"),
        sweep("data.path=[{path: rows.jsonl, sample: 5}]", "data.path"),
        sweep("data.path=[{path: rows.jsonl, replace: {e: a}}]", "data.path"),
        sweep("data.path=[{path: rows.jsonl, prompt_format: 'Q: {prompt}'}]", "data.path"),
        ("data.eval=2", "data.eval"),
        ("model.eos_token=<|end|>", "model.eos_token"),
        ("model.overrides={rms_norm_eps: 0.1}", "model.overrides.rms_norm_eps"),
        ("model.overrides={pad_token_id: null}", "model.overrides.pad_token_id"),
        ("lora.plus_ratio=4", "lora.plus_ratio"),
    ],
)
def test_a_setting_that_alters_the_weights_is_caught(spec, override, key):
    with pytest.raises(UsageError, match=f"(?s)the result would change.*`{key}` was"):
        jobs.prepared(spec, override)


def test_a_run_from_before_the_newer_keys_resumes_with_its_own_evaluations(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format-1/sft", tmp_path / "stored"))
    written = yaml.safe_load(Path("spec.yaml").read_text())
    written.get("eval", {}).pop("every", None)
    Path("spec.yaml").write_text(yaml.safe_dump(written))
    stored = Checkpoint(Path("run/checkpoints/step-2")).run.spec["eval"]["every"]
    _, plan, said = jobs.prepared(Path("spec.yaml"), "train.steps=4")

    assert (plan.spec.eval.every, "changes" in said) == (stored, False)
    for override in ("train.betas=[0.8, 0.9]", "train.epsilon=1e-3"):
        with pytest.raises(UsageError, match="--accept-changes"):
            jobs.prepared(Path("spec.yaml"), "train.steps=4", override)


def test_fewer_steps_end_the_run_at_its_checkpoint(spec, llama, rows):
    job = jobs.forked(spec, "train.steps=2", accept_changes=True)

    expected = oracle.train(llama, [rows[:4], rows[4:]], [0.1, 0.1], 1, LORA)
    oracle.assert_same_weights(oracle.load(job.output / "model", llama), expected.model)
    assert "This run is finished" in jobs.forked(spec, "train.steps=2").out


def test_an_ema_that_is_added_begins_from_the_checkpoint(spec, llama, rows):
    job = jobs.forked(spec, "train.steps=3", "train.ema=0.75", "train.ema_warmup=false", accept_changes=True)

    batches = [rows[:4], rows[4:], rows[:4]]
    before, after = (oracle.train(llama, batches[:n], [0.1] * n, 1, LORA).model.state_dict() for n in (2, 3))
    expected = {name: 0.75 * before[name] + 0.25 * after[name] for name in before}
    torch.testing.assert_close(oracle.load(job.output / "model", llama).state_dict(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("precision", ["fp16", sweep("bf16")])
def test_another_precision_resumes_from_the_same_weights(spec, llama, rows, precision):
    job = jobs.forked(spec, f"train.precision={precision}", accept_changes=True)

    expected = oracle.train(llama, [rows[:4], rows[4:]] * 2, [0.1] * 4, 1, LORA)
    assert job.column("loss") == pytest.approx(expected.losses, rel=5e-3)


def test_tokens_that_a_new_release_makes_are_not_blamed_on_the_file(spec, monkeypatch):
    tiny.save_rows(Path("rows.jsonl"), tiny.rows(7, seed=1))  # stands in for a corrected rule
    monkeypatch.setattr(events, "__version__", "99.0")
    with pytest.raises(UsageError, match=f"zlaunch {__version__} stored this run, and this release, 99.0,") as refusal:
        jobs.prepared(spec)

    assert "has changed" not in str(refusal.value)
    assert "Resuming  from step 2" in jobs.prepared(spec, accept_changes=True)[2]
    assert jobs.prepared(spec, "train.steps=2", accept_changes=True)[1].steps == 2  # with no step left, too


def test_a_finished_run_stays_finished_although_a_new_release_makes_other_tokens(spec, monkeypatch):
    jobs.forked(spec, by_epochs := "train.epochs=2")
    before = contents(Path("run/model"))
    tiny.save_rows(Path("rows.jsonl"), tiny.rows(13, seed=1))  # stands in for a rule that makes more sequences
    with pytest.raises(UsageError, match="has changed"):
        jobs.prepared(spec, by_epochs)

    monkeypatch.setattr(events, "__version__", "99.0")
    _, plan, said = jobs.prepared(spec, by_epochs)
    assert plan is None
    assert re.search(r"(?s)makes other tokens.*--restart.*This run is finished, after 4 steps", said)
    assert contents(Path("run/model")) == before
    for overrides in (["train.epochs=3"], [by_epochs, "train.seed=1"], [by_epochs, "export.merge=true"]):
        with pytest.raises(UsageError, match="--accept-changes"):
            jobs.prepared(spec, *overrides)


def test_a_stored_key_that_this_release_does_not_know_is_named(spec):
    record = json.loads(Path("run/config/run.json").read_text())
    record["spec"]["train"]["momentum"] = 0.9
    Path("run/config/run.json").write_text(json.dumps(record))
    manifest = Checkpoint(Path("run/checkpoints/step-2")).manifest
    manifest.run.spec = record["spec"]
    write_manifest(Path("run/checkpoints/step-2"), manifest)

    for arguments in (["train", "spec.yaml"], ["train", "run"], ["export", "run/checkpoints/step-2", "out"]):
        done = launchers.zlaunch(*arguments, cwd=spec.parent)
        assert done.returncode == 2
        assert re.search(r"train\.momentum.*upgrade zlaunch", done.stderr)


SCRIPT = """
import torch, zlaunch
session = zlaunch.Session()
session.prepare(net=(net := torch.nn.Linear(5, 1)))
for step in session.steps:
    session.step(lambda rows: net(torch.stack(rows)).square().sum(), list(torch.eye(5)))
session.export()
"""


def test_a_script_with_a_session_accepts_changes_too(tmp_path):
    def run(steps, rate, *options):
        train = f"train: {{steps: {steps}, learning_rate: {rate}, schedule: constant}}"
        (tmp_path / "spec.yaml").write_text(f"output: run\nlaunch: {{processes: 1, device: cpu}}\n{train}\n")
        return launchers.zlaunch("run", *options, "spec.yaml", "script.py", cwd=tmp_path)

    (tmp_path / "script.py").write_text(SCRIPT)
    assert run(1, 0.1).returncode == 0
    assert "Add --accept-changes" in run(2, 0.02).stderr
    assert run(2, 0.02, "--accept-changes").returncode == 0

    assert jobs.Job(tmp_path / "run").column("learning_rate") == [0.1, 0.02]
    [manifest] = jobs.json_lines(tmp_path / "run/checkpoints/step-2/manifest.json")
    assert [change["key"] for change in manifest["run"]["changes"]] == ["train.learning_rate"]


def test_a_longer_run_shows_its_rates_and_takes_another(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, train={"steps": 3, "schedule": "linear"})
    jobs.forked(spec)
    note = jobs.prepared(spec, "train.steps=5")[2]
    assert "resumes at 0.04 and ends at 0.02, where its peak is 0.1" in note

    _, *overrides = re.search(r"--accept-changes \S+ \S+RATE", note)[0].replace("RATE", "0.07").split()
    job = jobs.forked(spec, "train.steps=5", *overrides, accept_changes=True)
    assert job.column("learning_rate") == pytest.approx([0.1, 0.1 * 2 / 3, 0.1 / 3, 0.07, 0.07])


def test_a_run_folder_stands_for_its_spec_from_any_directory(spec, llama, rows, tmp_path):
    spec.unlink()
    done = launchers.zlaunch("train", "project/run", "train.steps=5", cwd=tmp_path)
    job = jobs.Job(tmp_path / "project/run")

    assert done.returncode == 0, done.stderr
    assert f"Relative paths start at {spec.parent}" in done.stderr
    assert "train.micro_batch_size=" in done.stdout  # among the defaults, since it is settled afresh
    expected = oracle.train(llama, ([rows[:4], rows[4:]] * 3)[:5], [0.1] * 5, 1, LORA)
    oracle.assert_same_weights(oracle.load(job.output / "model", llama), expected.model)
    assert job.summary["resumed_from"] == 2
    # The speed counts the prompts too.
    tokenizer, first = tiny.tokenizer(), job.metrics[0]
    prompts = sum(len(tokenizer(row["prompt"]).input_ids) for row in rows[:4])
    assert first["processed_tokens"] == first["tokens"] + prompts
    assert "no run is recorded" in launchers.zlaunch("train", tmp_path).stderr


@pytest.mark.parametrize("name", ["sft", sweep("diffusion"), sweep("own")])
def test_a_run_folder_of_an_earlier_release_resumes_too(tmp_path, name):
    stored = shutil.copytree(Path(__file__).parent / "format-1" / name, tmp_path / "stored")
    done = launchers.zlaunch("train", stored / "run", "train.steps=4", "launch.processes=1", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    expected = load_file(stored / "at-step-4.safetensors")
    torch.testing.assert_close(tensors_in(stored / "run/model"), expected, atol=1e-4, rtol=0)
    assert jobs.Job(stored / "run").summary["resumed_from"] == 2


@pytest.mark.parametrize(
    ("arguments", "action", "step", "words"),
    [
        (["spec.yaml"], "continue", 2, "continue from step 2 of 4"),
        (["run", "train.steps=9", "train.schedule=cosine"], "refuse", 2, "Add --accept-changes"),
        (["spec.yaml", "output=new"], "start", 0, "start a new run in new"),
        sweep(["spec.yaml", "lora.rank=5"], "refuse", 2, "another rank"),
        sweep(["spec.yaml", "output=mine"], "refuse", 0, "did not write"),
    ],
)
def test_plan_says_what_train_would_do(spec, arguments, action, step, words):
    Path("mine/notes").mkdir(parents=True)
    before = contents(spec.parent)
    done = launchers.zlaunch("plan", *arguments, "--json", cwd=spec.parent)
    outlook = json.loads(done.stdout)["run"]

    assert (outlook["action"], outlook["step"]) == (action, step)
    assert words in outlook["text"]
    assert contents(spec.parent) == before


@pytest.mark.parametrize("kind", ["tied", sweep("dpo"), sweep("diffusion"), sweep("nf4"), sweep("init")])
def test_other_kinds_of_run_resume_from_their_folder_with_a_change(tmp_path, tied_llama, data, rows, request, kind):
    write = partial(jobs.write_spec, model=tied_llama, data=data, ranks=1, train={"steps": 1})
    if kind == "diffusion":
        base, images = request.getfixturevalue("pipeline_of")("sd"), request.getfixturevalue("images")
        train = {"steps": 1, "components": ["unet", "text_encoder"]}
        spec = pipelines.write_spec(tmp_path, base, images, 1, train=train, lora={"rank": 2})
    elif kind == "dpo":
        pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in rows]
        spec = write(tmp_path, data=tiny.save_rows(tmp_path / "pairs.jsonl", pairs), task="dpo")
    elif kind == "nf4":
        spec = write(tmp_path, model_keys={"quantize": "nf4"}, lora={"rank": 2})
    elif kind == "init":
        first = jobs.forked(write(tmp_path / "first", lora={"rank": 2}))
        spec = write(tmp_path, lora={"init": str(first.output)})
    else:
        spec = write(tmp_path)
    job = jobs.forked(spec)
    done = launchers.zlaunch("train", job.output, "train.steps=2", "train.max_grad_norm=0.5", "--accept-changes")

    assert done.returncode == 0, done.stderr
    assert [change["key"] for change in job.summary["changes"]] == ["train.max_grad_norm"]
    assert (job.summary["resumed_from"], job.column("step")) == (1, [1, 2])


def test_a_custom_task_takes_a_change_unless_its_tensors_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format-1/own", tmp_path / "stored"))
    changed = partial(jobs.prepared, Path("spec.yaml"), "train.steps=4", "train.seed=1", accept_changes=True)
    assert "Resuming from step 2 with" in changed()[2]

    manifest = Checkpoint(Path("run/checkpoints/step-2")).manifest
    manifest.shapes[min(manifest.shapes)][0] += 1  # as if the task's code had changed since
    write_manifest(Path("run/checkpoints/step-2"), manifest)
    with pytest.raises(UsageError, match="it holds other trained tensors"):
        changed()
