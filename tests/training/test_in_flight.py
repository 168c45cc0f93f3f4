"""A step's outcome is read while the next step runs. Nothing that a run leaves behind may show that."""

import itertools
import time
from functools import partial

import pytest
import torch
from diffusers.training_utils import EMAModel

from tests.support import faults, jobs, oracle
from tests.support.sweeps import sweep
from zlaunch.errors import Stopped
from zlaunch.tasks.language.sft import Sft
from zlaunch.tensors.checkpoint import Checkpoint
from zlaunch.tensors.upload import INLINE_BYTES, upload
from zlaunch.training.loop import train_rank

LOSS = "zlaunch.tasks.language.sft:Sft.loss"
ADAMW = {"optimizer": "adamw", "learning_rate": 0.01, "weight_decay": 0, "epsilon": 1e-4, "precision": "fp32"}
SLOW_SECONDS = 0.3


def spoiling(factors, run):
    """Multiplies the last rank's loss by the factor of its step."""
    true_loss = Sft.loss

    def loss(task, batch, device):
        factor = factors.get(batch.step, 1) if torch.distributed.get_rank() == task.spec.launch.ranks - 1 else 1
        return true_loss(task, batch, device) * factor

    Sft.loss = loss
    train_rank(run)


@pytest.mark.parametrize(
    ("device", "ranks", "clip"),
    [("cpu", 2, 0.5), sweep("cpu", 3, 0), pytest.param("cuda", "auto", 0, marks=pytest.mark.gpu)],
)
def test_adamw_skips_overflows_that_the_host_learns_of_late(tmp_path, llama, data, rows, device, ranks, clip):
    """The first step has no moments yet, step 4 is in flight as 5 begins, and step 6 is due for a checkpoint."""
    train = ADAMW | {"steps": 7, "schedule": "linear", "ema": 0.5, "max_grad_norm": clip}
    launch = {"device": device, "processes": ranks}
    spec = jobs.write_spec(tmp_path, llama, data, train=train, launch=launch, checkpoint={"every": 6})
    job = jobs.forked(spec, work=partial(spoiling, {1: torch.inf, 4: torch.nan, 6: torch.inf}))

    rates = [0.01 * (7 - updates) / 7 for updates in range(4)]
    assert job.column("skipped") == [True, None, None, True, None, True, None]
    assert job.column("learning_rate") == pytest.approx([rates[updates] for updates in (0, 0, 1, 2, 2, 3, 3)])
    assert Checkpoint(job.output / "checkpoints/step-6").manifest.counters.updates == 3
    batches = [rows[4:], rows[:4], rows[:4], rows[:4]]
    averaged = oracle.load(llama)
    ema = EMAModel(averaged.parameters(), decay=0.5)
    for count in range(1, 5):
        trained = oracle.train(llama, batches[:count], rates[:count], clip, None, partial(torch.optim.Adam, eps=1e-4))
        ema.step(trained.model.parameters())
    ema.copy_to(averaged.parameters())
    applied = [line for line in job.metrics if "skipped" not in line]
    assert [line["loss"] for line in applied] == pytest.approx(trained.losses, rel=1e-5)
    assert [line["grad_norm"] for line in applied] == pytest.approx(trained.norms, rel=1e-4)
    oracle.assert_same_weights(oracle.load(job.output / "model"), averaged)


def break_down():
    raise ValueError("a broken pass")


def with_a_slow_step_3_and_then(fault, run):
    faults.plant(faults.STEP, 3, partial(time.sleep, SLOW_SECONDS))
    faults.plant(*fault)
    train_rank(run)


@pytest.mark.parametrize(
    ("fault", "every", "saved"),
    [
        ((LOSS, 5, break_down), "1h", []),
        ((faults.STEP, 5, faults.ask_to_stop), "1h", ["step-4"]),
        sweep((faults.STEP, 5, faults.ask_to_stop), "never", []),
    ],
)
def test_a_run_that_ends_in_step_5_has_the_lines_of_four(tmp_path, llama, data, fault, every, saved):
    spec = jobs.write_spec(tmp_path, llama, data, 1, train=ADAMW | {"steps": 9}, checkpoint={"every": every})
    error = jobs.failure(spec, work=partial(with_a_slow_step_3_and_then, fault))
    job = jobs.Job(tmp_path / "run")

    assert isinstance(error, Stopped) or "a broken pass" in str(error)
    assert job.column("step") == [1, 2, 3, 4]
    assert job.column("seconds")[2] >= SLOW_SECONDS  # Step 2 was read after the delay, and must not take it.
    assert [path.name for path in job.output.glob("checkpoints/*")] == saved
    for name in saved:
        manifest = Checkpoint(job.output / "checkpoints" / name).manifest
        assert (manifest.position.metrics, manifest.counters.updates) == (job.metrics[-1], 4)


def test_the_norm_of_a_long_gradient_keeps_its_digits():
    from zlaunch.zero.internals.updates import squares

    for length in (0, 5, 2048, 20_000_003):
        values = torch.full((length,), 0.1)
        assert squares(values).sum().item() == pytest.approx(length * 0.01, rel=1e-6)


@pytest.mark.gpu
def test_a_large_upload_is_ready_for_the_stream_that_computes():
    """The simulated GPU fails this with a race if that stream does not wait."""
    for length, dtype in itertools.product((3, INLINE_BYTES), (None, torch.float64)):
        values = torch.arange(length, dtype=torch.float32)
        doubled = upload(values, torch.device("cuda"), dtype) * 2
        torch.testing.assert_close(doubled.cpu(), values.to(dtype) * 2, atol=0, rtol=0)
