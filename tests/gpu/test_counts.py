"""What a steady step asks of the simulated GPU: kernel launches, collectives and host syncs. The counts are exact."""

import json
import os
from functools import partial

import pytest

from tests.support import doctor, jobs
from tests.support.sweeps import sweep
from zlaunch.doctor import host_time, stock_flux, turns
from zlaunch.training.loop import train_rank

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("SIMULATED_GPUS" not in os.environ, reason="needs the simulated GPU")]

LAYERS = 3


@pytest.mark.parametrize(
    ("name", "most_launches", "collectives", "host_syncs"),
    [
        ("lora", 665, 4, 1),
        ("partitioned", 690, 6 + 4 * LAYERS, 3 + 2 * LAYERS),
        sweep("one-rank", 655, 1, 1),
        sweep("full", 595, 4, 1),
        sweep("flux", 1520, 4, 1),
    ],
)
def test_the_counts_of_a_step(tmp_path, monkeypatch, name, most_launches, collectives, host_syncs):
    """`python -m benchmarks.counts` prints these for deeper models. Launches have 5% of room, for other libraries."""
    from tests.simulated_gpu import counting

    monkeypatch.setattr(stock_flux, "BLOCKS", dict.fromkeys(stock_flux.BLOCKS, LAYERS))
    job = doctor.thin_job(tmp_path, name, LAYERS)
    doctor.train(job, counting.main)
    found = {meter: host_time.compare(job, meter) for meter in counting.METERS}

    assert [figure.holds for figure in host_time.differences(job)] == [True, True]
    assert (found["collectives"].zlaunch, found["host syncs"].zlaunch) == (collectives, host_syncs)
    assert found["host collectives"].zlaunch == (job.ranks > 1)  # whether to stop
    assert 0.8 * most_launches <= found["launches"].zlaunch <= most_launches


# Its own passes take the same kernels for any number of tensors, so whatever grows with them is the engine's.
# The tensors are of sizes that a flat need not pad.
TASK = """
import torch, zlaunch

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for number in range(TENSORS):
            self.register_parameter(f"trained{number}", torch.nn.Parameter(torch.ones(1, 3840 // TENSORS)))
            self.register_parameter(f"frozen{number}", torch.nn.Parameter(torch.ones(1, 3840 // TENSORS), False))

    def forward(self, states):
        weights = list(self.parameters())
        return states * torch.cat(weights[::2], 1) * torch.cat(weights[1::2], 1)

class Mine(zlaunch.CustomTask):
    def models(self):
        self.net = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList(Block() for _ in range(3))})
        return {"net": self.net}

    def data(self, rows):
        return list(range(len(rows)))

    def loss(self, batch, device):
        states = torch.ones(len(batch.examples), 3840, device=device)
        for block in self.net["blocks"]:
            states = block(states)
        return states.float().square().sum()
"""


def _counting_each_step(file, run):
    from tests.simulated_gpu.counting import METERS

    totals = []
    with turns.after_each_step(lambda: totals.append({name: meter() for name, meter in METERS.items()})):
        train_rank(run)
    if os.environ["RANK"] == "0":
        file.write_text(json.dumps({name: totals[3][name] - totals[2][name] for name in METERS}))


@pytest.mark.parametrize("resident", [False, sweep(True)])
def test_the_engine_works_by_block_and_never_by_tensor(tmp_path, llama, data, resident):
    def counts(tensors):
        folder = tmp_path / str(tensors)
        train = {"steps": 5, "optimizer": "adamw", "learning_rate": 1e-3, "ema": 0.9, "weight_decay": 0.1}
        keys = {"task": f"{folder}/mine.py:Mine", "train": train, "zero": {"resident": resident}}
        spec = jobs.write_spec(folder, llama, data, **keys)
        (folder / "mine.py").write_text(f"TENSORS = {tensors}\n{TASK}")
        jobs.forked(spec, "launch.device=cuda", work=partial(_counting_each_step, folder / "counts.json"))
        return json.loads((folder / "counts.json").read_text())

    few = counts(3)
    assert few["launches"] and few["collectives"]
    assert counts(15) == few
