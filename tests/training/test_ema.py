"""The EMA, against diffusers' own."""

import pytest
import torch
from diffusers.training_utils import EMAModel

from tests.support import jobs, launchers, oracle
from tests.support.rescue import exported
from zlaunch.errors import UsageError
from zlaunch.zero.state import decay_at


@pytest.mark.parametrize("decay", [0.1, 0.9, 0.999])
def test_the_decay_warms_up_as_in_diffusers(decay):
    theirs, updates = EMAModel([torch.zeros(1)], decay=decay), range(1, 10_000)
    assert [decay_at(update, decay) for update in updates] == [theirs.get_decay(update) for update in updates]


def test_a_resumed_run_saves_diffusers_ema_and_can_export_the_raw_weights(tmp_path, llama, data, rows):
    spec = jobs.write_spec(tmp_path, llama, data, train={"ema": 0.999})
    jobs.forked(spec, "train.steps=2", "launch.processes=3")
    job = jobs.forked(spec, "train.steps=4", "launch.processes=1")

    ema_model, batches = oracle.load(llama), [rows[:4], rows[4:]] * 2
    ema = EMAModel(ema_model.parameters(), decay=0.999)
    for steps in range(1, 5):
        raw = oracle.train(llama, batches[:steps], [0.1] * steps, clip=1).model
        ema.step(raw.parameters())
    ema.copy_to(ema_model.parameters())
    oracle.assert_same_weights(oracle.load(job.output / "model"), ema_model)
    assert "untrained weights" not in job.out

    assert launchers.zlaunch("export", job.output, tmp_path / "raw", "--no-ema").returncode == 0
    oracle.assert_same_weights(oracle.load(tmp_path / "raw"), raw)
    with pytest.raises(UsageError, match="from a zlaunch checkpoint"):
        exported(job.output / "model", tmp_path / "refused", no_ema=True)
