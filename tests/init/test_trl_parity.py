"""One recipe, run by TRL's own script and, once converted, by zlaunch on three ranks."""

import importlib
import json
import multiprocessing
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support import jobs, tiny
from tests.support.sweeps import each
from zlaunch.init.project import initialize

STEPS = 12
# The schedule, the optimizer, the clipping and the epochs are left to TRL's defaults.
RECIPE = {
    "model_name_or_path": "base",
    "dataset_name": "rows",
    "output_dir": "out",
    "learning_rate": "3e-3",
    "warmup_steps": 2,
    "weight_decay": 0.1,
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "max_length": 64,
    "train_sampling_strategy": "sequential",
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_steps": STEPS,
}
# It ends with the stop token. TRL would also train a line break after that, which no model generates.
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LAYOUTS = {
    "completion": lambda row: row,
    "text": lambda row: {"text": row["prompt"] + row["completion"]},
    "messages": lambda row: {
        "messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    },
    "pairs": lambda row: {"prompt": row["prompt"], "chosen": row["completion"], "rejected": row["prompt"][::-1]},
}


def run_trl(task):
    script = importlib.import_module(f"trl.scripts.{task}")
    script.main(*script.make_parser().parse_args_and_config(["--config", "recipe.yaml"]))


@pytest.mark.parametrize("layout", each(list(LAYOUTS), always=["completion"]))
def test_the_loss_curve_and_the_weights_are_trls(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_model(Path("base"))
    Path("rows").mkdir()
    # An epoch ends in a short step. There TRL's DPO averages the means of unequal micro-batches, so pairs have none.
    count = 24 if layout == "pairs" else 23
    Path("chat.jinja").write_text(TEMPLATE)
    tiny.save_rows(Path("rows/train.jsonl"), map(LAYOUTS[layout], tiny.rows(count)))
    Path("recipe.yaml").write_text(
        yaml.safe_dump(RECIPE | ({"chat_template_path": "chat.jinja"} if layout == "messages" else {}))
    )

    initialize(Path("spec.yaml"), None, Path("recipe.yaml"), None, None)
    ours = jobs.forked(Path("spec.yaml").resolve(), "launch.processes=3", f"output={tmp_path / 'run'}")

    # The Trainer leaves accelerate's global state behind, so it gets a process of its own.
    trl = multiprocessing.get_context("fork").Process(target=run_trl, args=["dpo" if layout == "pairs" else "sft"])
    trl.start()
    trl.join(jobs.TIMEOUT)
    trl.kill()
    assert trl.exitcode == 0
    history = json.loads(Path(f"out/checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]

    assert ours.column("loss") == pytest.approx([step["loss"] for step in history], abs=2e-4)
    assert len(history) == STEPS
    weights = load_file(ours.output / "model/model.safetensors")
    torch.testing.assert_close(weights, load_file("out/model.safetensors"), atol=5e-4, rtol=0)
