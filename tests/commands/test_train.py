"""`zlaunch train` as a user runs it."""

import os
import pty
import re
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support import faults, jobs, launchers, oracle, pages, tiny
from tests.support.sweeps import sweep
from zlaunch.data.text.encode import RowEncoder
from zlaunch.errors import UsageError
from zlaunch.run.folder import RunFolder
from zlaunch.tensors.checkpoint import Checkpoint, write_manifest

STRAY_CONFIG = "distributed_type: FSDP\nnum_processes: 7\nmixed_precision: fp16\n"
STRAY_VARIABLES = {
    "ACCELERATE_MIXED_PRECISION": "fp16",
    "ACCELERATE_USE_CPU": "true",
    "ACCELERATE_USE_FSDP": "true",
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "1",
    "ACCELERATE_CONFIG_DS_FIELDS": "zero_stage",
    "WORLD_SIZE": "7",
    "RANK": "5",
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",  # as a notebook sets it
}


@pytest.fixture(scope="module", params=[2, sweep(4)])
def ranks(request):
    return request.param


@pytest.fixture(scope="module")
def offloaded(tmp_path_factory, llama, ranks):
    """A cold start of a LoRA, accumulating, clipped and offloaded, on a machine where much is in the way."""
    folder, rows = tmp_path_factory.mktemp("offloaded"), tiny.rows(19)
    (folder / "home/accelerate").mkdir(parents=True)
    (folder / "home/accelerate/default_config.yaml").write_text(STRAY_CONFIG)
    (folder / "datasets.py").write_text("raise SystemExit('imported from the working directory')")
    spec = jobs.write_spec(
        folder, llama, tiny.save_rows(folder / "rows.jsonl", rows), ranks=ranks,
        output=str(folder / "it's [red]$$ é"), lora={"rank": 3}, zero={"offload": "all"},
        train={"batch_size": 8, "micro_batch_size": 1, "max_grad_norm": 1.0, "optimizer": "adamw",
               "learning_rate": 1e-3},
        eval={"prompts": ["\x1b[2J[bold]"], "max_new_tokens": 2},
    )  # fmt: skip
    with socket.create_server(("127.0.0.1", 0)) as busy:
        hostile = {"HF_HOME": str(folder / "home"), "MASTER_PORT": str(busy.getsockname()[1]), "PATH": "/nowhere"}
        job = jobs.command(spec, env=STRAY_VARIABLES | hostile, program=[sys.executable, "-P", "-m", "zlaunch"])
    assert (job.status, job.err) == (0, "")
    return job, rows


def test_the_offloaded_lora_job_merges_to_the_plain_loops_model(offloaded, llama):
    """It starts with a busy port, a stray accelerate config and no compiler."""
    job, rows = offloaded
    merged = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(llama), job.output / "model"
    ).merge_and_unload()

    adamw = partial(torch.optim.AdamW, weight_decay=0)
    expected = oracle.train(llama, [rows[:8], rows[8:16], rows[16:]], [1e-3] * 3, 1, {"r": 3, "lora_alpha": 6}, adamw)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    oracle.assert_same_weights(merged, expected.model.merge_and_unload())
    assert not torch.allclose(oracle.logits(merged), oracle.logits(oracle.load(llama)), atol=1e-3)


def test_the_screen_says_what_was_derived_and_nothing_else(offloaded, ranks):
    out = offloaded[0].out

    assert f"{ranks} on the CPU (gloo), ZeRO-3, fp32, optimizer and parameters offloaded" in out
    assert f"8 rows a step: {ranks} ranks x {8 // ranks} micro-batches of up to 1 row" in out
    assert "1,986 parameters (9.81%)" in out
    assert "prompt/completion: as plain text, with no chat template" in out
    assert "lora.alpha=6" in out
    assert "train.batch_size=" not in out
    assert len(re.findall(r"(?m)^step \d/3  loss \d\.\d{4}  [\d.]+ s/step  .* tokens/s  0:00:\d\d left$", out)) == 3
    assert r"> \x1b[2J[bold]" in out
    assert not re.search("[\x1b\r]|(?i:warning|deepspeed)", out)


def test_the_printed_python_loads_the_result(offloaded):
    scope = {}
    exec(textwrap.dedent(offloaded[0].out.partition("To load it:\n")[2]), scope)

    assert isinstance(scope["model"], PeftModel)
    assert scope["tokenizer"].chat_template == tiny.CHATML


def test_the_run_folder(offloaded, ranks):
    job = offloaded[0]

    assert sorted(path.name for path in job.output.iterdir()) == [
        ".zlaunch", "checkpoints", "config", "logs", "metrics.jsonl", "model", "report.html", "samples",
        "summary.json",
    ]  # fmt: skip
    logs = {path.name for path in (job.output / "logs").iterdir()}
    assert {"launcher.log", "rank-0.log", f"rank-{ranks - 1}.log"} <= logs
    assert (job.summary["status"], job.summary["ranks"], job.summary["steps"]) == ("finished", ranks, 3)
    assert job.summary["versions"]["torch"] == torch.__version__
    assert job.summary["peak_memory_bytes"] > 10**8
    assert "stock loader" in job.summary["results"][0]["verified"]
    assert pages.plotted(pages.read(job.output), "loss")[1] == pytest.approx(job.column("loss"), rel=1e-3)


def test_a_second_run_leaves_the_result_alone(offloaded):
    job = offloaded[0]
    again = launchers.command(job.output.parent / "spec.yaml")

    assert (again.status, again.err) == (0, "")
    assert "This run is finished, after 3 steps" in again.out
    assert job.summary["status"] == "finished"


def tokenize_slowly():
    encode = RowEncoder.__call__
    RowEncoder.__call__ = lambda *arguments: time.sleep(1) or encode(*arguments)


def test_two_jobs_at_once_and_preprocessing_slower_than_the_timeout(launch, tmp_path, llama, data, rows):
    """The first job's ranks hold their ports until the second has finished."""
    waiting_spec = jobs.write_spec(tmp_path / "waiting", llama, data)
    pause = partial(faults.plant, faults.STEP, 2, partial(wait_for, tmp_path / "go"))
    waiting = launch("train", waiting_spec, setup=pause)
    waiting.wait_for((tmp_path / "waiting/run/metrics.jsonl").exists)
    uncached = tiny.save_rows(tmp_path / "uncached.jsonl", rows)
    slow_spec = jobs.write_spec(tmp_path / "slow", llama, uncached, launch={"timeout": len(rows) - 1})
    slow = launchers.command(slow_spec, setup=tokenize_slowly)
    (tmp_path / "go").touch()

    assert (slow.status, slow.err, waiting.status, waiting.err) == (0, "", 0, "")
    assert slow.column("loss") == jobs.Job(tmp_path / "waiting/run").column("loss")


def wait_for(path):
    while not path.exists():
        time.sleep(0.1)


def print_to(terminal):
    os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), sys.stdout.fileno())


def test_a_terminal_gets_a_bar_and_restart_keeps_the_stored_run(launch, tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, train={"steps": 60})
    (jobs.prepared(spec)[0].model).mkdir()
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "120"}
    launcher = launch("train", spec, "--restart", env=env, setup=partial(print_to, os.ttyname(theirs)))
    shown = os.read(ours, 4096)
    os.close(theirs)  # only now that the launcher has it open
    with suppress(OSError):  # how a terminal ends
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)

    assert launcher.status == 0
    assert re.search(r"step \d+/60 .*━.* loss \d\.\d{4} .* s/step .* left", shown.decode())
    assert (tmp_path / "run.old-1/model").exists()


def test_bad_data_is_refused_with_its_line_before_any_rank_starts(tmp_path, llama):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": "a"}, {"\x1b[2Jtxt": "b"}])
    job = launchers.command(jobs.write_spec(tmp_path, llama, data))

    assert job.status == 2
    assert job.err.startswith(rf"Error: {data}:2: its columns (\x1b[2Jtxt)")
    assert (job.summary["status"], list(job.output.glob("logs/rank-*"))) == ("failed", [])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "train"),
        (["train", "--help"], 0, "--restart"),
        (["train", "gone.yaml"], 2, "gone.yaml: can't read the spec"),
        (["train", "spec.yaml", "--lora_r=8"], 2, "Did you mean `lora.rank`?"),
        (["train", "spec.yaml", "data=gone.jsonl"], 2, "there is no data file"),
        (["train", "spec.yaml", "output=spec.yaml/run"], 2, "can't write to"),
    ],
)
def test_help_and_spec_errors_import_no_torch(tmp_path, llama, data, arguments, status, message):
    jobs.write_spec(tmp_path, llama, data)
    program = [sys.executable, "-X", "importtime", "-m", "zlaunch", *arguments]
    done = subprocess.run(program, capture_output=True, text=True, cwd=tmp_path, timeout=jobs.TIMEOUT)

    imported = set(re.findall(r"(?m)^import time:.*\| +(\w+)", done.stderr))
    assert done.returncode == status
    assert message in done.stdout + done.stderr
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "datasets", "numpy"}


def test_a_validation_file_that_is_edited_in_place_resets_the_best_loss(tmp_path, llama):
    rows = tiny.rows(4)
    data, validation = (tiny.save_rows(tmp_path / name, rows) for name in ("rows.jsonl", "validation.jsonl"))
    train = {"optimizer": "adamw", "learning_rate": 0.02}
    spec = jobs.write_spec(tmp_path, llama, data, 1, data_keys={"eval": str(validation)}, train=train)
    first = jobs.forked(spec, "train.steps=4").summary
    unedited = jobs.forked(spec, "train.steps=5").summary
    tiny.save_rows(validation, [{"prompt": "red?", "completion": "QZ#@!"}])
    edited = jobs.forked(spec, "train.steps=6").summary

    assert unedited["eval_loss_before"] == first["eval_loss_before"]
    assert edited["eval_loss"] > 1.05 * unedited["best_eval_loss"]
    assert (edited["resumed_from"], edited["best_step"], edited["eval_loss_before"]) == (5, 6, None)
    assert "warning" not in edited


def rewrite_stored_run(output, step, change):
    """Makes the run's record as another release would have stored it."""
    run = RunFolder(output)
    manifest = Checkpoint(run.checkpoint(step)).manifest
    change(manifest.run)
    write_manifest(run.checkpoint(step), manifest)
    run.record.write_text(manifest.run.model_dump_json())


def test_a_run_that_has_no_digest_of_its_validation_file_resumes(tmp_path, llama, data):
    tiny.save_rows(validation := tmp_path / "validation.jsonl", tiny.rows(3, seed=7))
    spec = jobs.write_spec(tmp_path, llama, data, 1, data_keys={"eval": str(validation)}, train={"steps": 1})
    first = jobs.forked(spec).summary
    rewrite_stored_run(tmp_path / "run", 1, lambda record: record.identity.pop("data.eval"))

    assert "This run is finished" in jobs.prepared(spec)[2]
    resumed = jobs.forked(spec, "train.steps=2").summary
    assert (resumed["resumed_from"], resumed["eval_loss_before"]) == (1, first["eval_loss_before"])
    assert "changes" not in resumed


def test_a_run_from_lora_init_resumes_only_with_the_layers_of_that_adapter(tmp_path, llama, data):
    def save_adapter(*targets):
        config = LoraConfig(r=2, target_modules=list(targets), task_type="CAUSAL_LM", init_lora_weights=False)
        get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config).save_pretrained(tmp_path / "adapter")

    save_adapter("q_proj", "v_proj")
    spec = jobs.write_spec(tmp_path, llama, data, 1, lora={"init": str(tmp_path / "adapter")}, train={"steps": 1})
    jobs.forked(spec)
    rewrite_stored_run(tmp_path / "run", 1, lambda record: record.spec["lora"].update(targets=["self_attn.q_proj"]))
    resume = partial(jobs.prepared, spec, "train.steps=2")

    assert "Resuming  from step 1" in resume()[2]
    assert "Resuming  from step 1" in resume("lora.targets=v_proj,q_proj")[2]
    for targets in ("q_proj", "q_proj,v_proj,k_proj", "all-linear"):
        with pytest.raises(UsageError, match=r"the adapter of lora\.init decides this"):
            resume(f"lora.targets={targets}", accept_changes=True)
    with pytest.raises(UsageError, match=r'`lora\.targets` was \["self_attn\.q_proj"\], and is now \["k_proj"\]'):
        resume("lora.init=null", "lora.targets=k_proj", accept_changes=True)
    save_adapter("k_proj", "v_proj")
    with pytest.raises(UsageError, match="it began from another adapter"):
        resume(accept_changes=True)
