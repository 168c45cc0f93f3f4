"""Unchanged scripts under `zlaunch run`, against the same scripts in one plain process with no DeepSpeed."""

import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.support import jobs, launchers, oracle, pipelines
from tests.support.files import tensors_in
from tests.support.sweeps import sweep

SCRIPTS = Path(__file__).with_name("scripts")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MIXED = """
import copy, sys, torch
from accelerate import Accelerator
accelerator, net = Accelerator(mixed_precision="bf16"), torch.nn.Linear(3, 1, bias=False)
net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 1e-3))
accelerator.unwrap_model(net).load_state_dict({"weight": torch.tensor([[1.003, 2, 3]])})
assert (result := net(torch.ones(1, 3))).dtype == torch.float32
accelerator.backward(result.sum())
optimizer.step()
weight, twin = accelerator.unwrap_model(net).weight, copy.deepcopy(accelerator.unwrap_model(net))
for seen in (weight.data.clone(), weight.clone(), twin.weight):  # an EMA in bf16 would never move
    torch.testing.assert_close(seen, torch.tensor([[1.002, 1.999, 2.999]]))
weight.data[0, 1] += 0.002
accelerator.backward(net(torch.zeros(1, 3)).sum() + weight[0, 2] * 2)
optimizer.step()
with torch.no_grad():
    weight += 0.001
if accelerator.is_main_process:
    accelerator.save(accelerator.unwrap_model(net).state_dict(), sys.argv[2] + "/saved")
"""
LOOP = """
import os, signal, sys, time, torch
from accelerate import Accelerator
accelerator, asked = Accelerator(), []
{before}
net = torch.nn.Linear(3, 1).eval()  # as from_pretrained leaves a model
rows = torch.utils.data.DataLoader(torch.ones(10**6, 3), num_workers=1, multiprocessing_context="fork")
net, optimizer, rows = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 1e-3), rows)
try:
    for step, row in enumerate(rows, 1):
        accelerator.backward(net(row).sum())
        optimizer.step()
        accelerator.print("step", step)
        {each}
except KeyboardInterrupt:
    pass
if accelerator.is_main_process:
    time.sleep(1.5)
    torch.save(accelerator.unwrap_model(net).state_dict(), os.environ["ZLAUNCH_OUTPUT"] + "/own")
"""


def write_spec(folder, ranks, device="cpu", **zero):
    """Nothing stays gathered, which would hide placeholders in models this small."""
    launch = {"device": device, "processes": ranks if device == "cpu" else min(ranks, torch.cuda.device_count())}
    zero = zero or {"deepspeed": {"stage3_param_persistence_threshold": 0}}
    (folder / "spec.yaml").write_text(yaml.safe_dump({"output": str(folder / "run"), "launch": launch, "zero": zero}))
    return folder / "spec.yaml"


def run(spec, script, base, *arguments, status=0):
    done = launchers.zlaunch("run", spec, SCRIPTS / script, base, spec.with_name("run"), *arguments)
    assert done.returncode == status, done.stderr
    return done


def _run_plainly(arguments):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    torch.set_num_threads(1)
    sys.argv[:] = arguments
    if trainer := runpy.run_path(arguments[0], run_name="__main__").get("trainer"):
        torch.save(trainer.model.state_dict(), Path(arguments[2], "state"))


def plain(folder, script, base, *arguments):
    (output := folder / "plain").mkdir()
    arguments = list(map(str, [SCRIPTS / script, base, output, *arguments]))
    process = multiprocessing.get_context("forkserver").Process(target=_run_plainly, args=[arguments])
    process.start()
    process.join(jobs.TIMEOUT)
    assert process.exitcode == 0
    return output


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0, check_device=False)


@pytest.mark.parametrize(
    ("trains", "ranks", "device", "zero"),
    [
        ("unet", 2, "cpu", {}),
        pytest.param("unet", 2, "cuda", {}, marks=pytest.mark.gpu),
        sweep("unet", 1, "cpu", {}),
        sweep("unet", 3, "cpu", {"stage": 3}),
        sweep("unet", 2, "cpu", {"stage": 2}),
        sweep("unet", 2, "cpu", {"offload": "all"}),
        sweep("both", 2, "cpu", {}),
    ],
)
def test_a_diffusion_script_that_never_clips(tmp_path, pipeline_of, trains, ranks, device, zero):
    base = pipeline_of("sd2")
    run(write_spec(tmp_path, ranks, device, **zero), "diffusion.py", base, "--trains", trains)
    expected = plain(tmp_path, "diffusion.py", base, "--trains", trains)

    assert_close(tensors_in(tmp_path / "run/result"), tensors_in(expected / "result"))
    assert_close(torch.load(tmp_path / "run/image"), torch.load(expected / "image"))
    weights = [pipelines.load(folder).unet.conv_out.weight for folder in (tmp_path / "run/result", base)]
    assert (weights[0] - weights[1]).abs().max() > 1e-3


def test_a_lora_script_clips_by_its_own_limit_and_resumes_on_other_ranks(tmp_path, pipeline_of):
    arguments = ("diffusion.py", pipeline_of("sd2"), "--trains", "lora", "--clip", 0.001)
    run(write_spec(tmp_path, 2), *arguments, "--steps", 2)
    done = run(write_spec(tmp_path, 1), *arguments)

    adapters = [tensors_in(folder / "result") for folder in (tmp_path / "run", plain(tmp_path, *arguments))]
    torch.testing.assert_close(*adapters, atol=1e-6, rtol=0)
    assert "resharded for 1" in done.stdout


@pytest.mark.parametrize("device", DEVICES)
def test_the_main_rank_alone_generates_copies_loads_and_saves(tmp_path, tied_llama, device):
    run(write_spec(tmp_path, 3, device), "language.py", tied_llama)
    expected = plain(tmp_path, "language.py", tied_llama)

    assert_close(torch.load(tmp_path / "run/saved", "cpu"), torch.load(expected / "saved"))
    for result in ("adapter", "merged"):
        assert_close(tensors_in(tmp_path / "run" / result), tensors_in(expected / result))


@pytest.mark.parametrize(
    ("first", "second", "device"),
    [(2, 3, "cpu"), sweep(1, 2, "cpu"), sweep(3, 3, "cpu"), pytest.param(1, 2, "cuda", marks=pytest.mark.gpu)],
)
def test_a_stopped_trainer_with_shared_tensors_resumes_on_other_ranks(tmp_path, llama, first, second, device):
    stopped = run(write_spec(tmp_path, first, device), "trainer.py", llama, "--stop-at", 2, status=143)
    assert f"saved in {tmp_path}/run/checkpoint-2" in stopped.stdout
    assert not (tmp_path / "run/result").exists()
    run(write_spec(tmp_path, second, device), "trainer.py", llama)

    twin = runpy.run_path(SCRIPTS / "trainer.py")["Twin"]
    model, report = twin.from_pretrained(tmp_path / "run/result", output_loading_info=True)
    assert not any(report.values())
    assert_close(model.state_dict(), torch.load(plain(tmp_path, "trainer.py", llama) / "state"))
    assert (model.lm_head.weight - oracle.load(llama).lm_head.weight).abs().max() > 1e-3


def test_below_stage_3_a_resume_on_other_ranks_gets_advice(tmp_path, llama):
    run(write_spec(tmp_path, 1, stage=2), "trainer.py", llama, "--stop-at", 2, status=143)

    refused = run(write_spec(tmp_path, 2, stage=2), "trainer.py", llama, status=1)
    assert "Resume with the launch.processes that wrote it" in refused.stderr


@pytest.mark.parametrize(
    ("ranks", "device", "zero"),
    [
        (2, "cpu", {}),
        pytest.param(2, "cuda", {}, marks=pytest.mark.gpu),
        sweep(3, "cpu", {"stage": 3}),
        sweep(2, "cpu", {"offload": "all"}),
        sweep(2, "cpu", {"stage": 2}),
        sweep(2, "cpu", {"stage": 2, "offload": "optimizer"}),
        sweep(2, "cpu", {"stage": 1}),
    ],
)
def test_loops_written_by_hand_train_as_in_plain_pytorch(tmp_path, llama, ranks, device, zero):
    loops = ["accumulates_by_hand", "skips_steps", "keeps_torchs_own_calls"]
    if zero.get("stage", 3) == 3:
        loops += ["restores_rows", "averages_by_hand", "penalises_weights", "edits_a_loaded_model"]
        loops.insert(0, "clips_each_pass_beside_a_teacher")  # the first model to be prepared settles the config
    run(write_spec(tmp_path, ranks, device, **zero), "loops.py", llama, *loops)
    expected = plain(tmp_path, "loops.py", llama, *loops)

    assert_close(
        *({name: torch.load(folder / name, "cpu") for name in loops} for folder in (tmp_path / "run", expected))
    )


@pytest.mark.parametrize(
    ("loop", "stage", "message"),
    [
        ("prepares_two_optimizers", 3, "prepares 2 optimizers"),
        sweep("prepares_twice", 3, "prepares a second optimizer"),
        sweep("leaves_an_optimizer_out", 3, "an optimizer that it has not prepared"),
        sweep("clips_by_value", 3, "Use clip_grad_norm_"),
        sweep("adds_to_clipped_gradients", 2, "Clip once"),
        sweep("keeps_a_view", 3, "Take the view anew"),
        sweep("never_steps", 3, "its model is untrained"),
    ],
)
def test_a_loop_that_would_train_wrongly_is_refused(tmp_path, loop, stage, message):
    refused = run(write_spec(tmp_path, 1, stage=stage), "loops.py", "", loop, status=1)

    assert message in " ".join(refused.stderr.split())


def test_mixed_precision_takes_fp32_data_and_saves_the_fp32_weights(tmp_path):
    (tmp_path / "mixed.py").write_text(MIXED)
    run(write_spec(tmp_path, 2), tmp_path / "mixed.py", "")

    # In bf16, neither the loaded thousandths nor the updates would be left.
    assert_close(torch.load(tmp_path / "run/saved")["weight"], torch.tensor([[1.003, 2.002, 2.998]]))


def start_loop(launch, folder, before="", each=""):
    (folder / "loop.py").write_text(LOOP.format(before=before, each=each))
    return launch("run", write_spec(folder, 2), folder / "loop.py")


@pytest.mark.parametrize(
    ("number", "before", "saved"),
    [
        (signal.SIGTERM, "", ["checkpoint"]),
        (signal.SIGTERM, "signal.signal(signal.SIGTERM, lambda *_: asked.append(1))", ["own"]),
        sweep(signal.SIGINT, "", ["checkpoint", "own"]),
    ],
)
def test_a_signal_to_every_process_gives_a_script_time_to_save(launch, tmp_path, number, before, saved):
    launcher = start_loop(launch, tmp_path, before, "if asked: break")
    launcher.wait_for(lambda: "step 3" in launcher.out)
    for process in (launcher.process, *launcher.process.children(recursive=True)):
        process.send_signal(number)

    assert launcher.status == 128 + number, launcher.err
    steps = [line.split()[1] for line in launcher.out.splitlines() if line.startswith("step ")]
    shards = list(tmp_path.glob(f"run/checkpoint-{steps[-1]}/*/*optim_states.pt"))
    assert len(shards) == (2 if "checkpoint" in saved else 0)
    assert (tmp_path / "run/own").exists() == ("own" in saved)
    if "own" in saved:
        assert torch.load(tmp_path / "run/own")["weight"].shape == (1, 3)


def test_the_handler_of_a_script_that_sleeps_is_called(launch, tmp_path):
    save = (
        f"lambda *_: (time.sleep(2 * int(os.environ['RANK'])), open('{tmp_path}/' + os.environ['RANK'], 'w'), exit(1))"
    )
    launcher = start_loop(
        launch,
        tmp_path,
        f"signal.signal(10, {save}); accelerator.wait_for_everyone(); print('asleep'); time.sleep(999)",
    )
    launcher.wait_for(lambda: "asleep" in launcher.out)
    launcher.process.send_signal(signal.SIGUSR1)

    assert launcher.status == 128 + signal.SIGUSR1
    assert (tmp_path / "0").exists() and (tmp_path / "1").exists()


def test_ranks_with_unequal_numbers_of_batches_are_named(launch, tmp_path):
    launcher = start_loop(launch, tmp_path, each="if accelerator.process_index: break")

    assert "out of step: rank 0 trains where rank 1 has ended" in launcher.err
