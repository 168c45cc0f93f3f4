"""One recipe, run by TRL's own script and, once converted, by zlaunch on three ranks."""

import importlib
import json
import multiprocessing
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import grpo, jobs, tiny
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


PAIRS = [LAYOUTS["pairs"](row) for row in tiny.rows(24)]
CHATS = [LAYOUTS["messages"](row) for row in tiny.rows(24)]
# These losses depend on what shares a micro-batch in TRL, so a step has one.
WHOLE = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
TEACHER = {"teacher_model_name_or_path": "teacher"}
# Each objective's trainer, rows and further keys. All else is left to that trainer's defaults.
OBJECTIVES = {
    "ipo": ("dpo", PAIRS, WHOLE | {"loss_type": ["ipo", "sft"], "loss_weights": [1, 0.5], "beta": 0.4}),
    "orpo": ("orpo", PAIRS, WHOLE),
    "simpo": ("cpo", PAIRS, WHOLE | {"loss_type": "simpo", "simpo_gamma": 0.8}),
    "kto": (
        "kto",
        [row | {"label": number % 3 > 0} for number, row in enumerate(tiny.rows(24))],
        WHOLE | {"undesirable_weight": 2},
    ),
    "reward": ("reward", PAIRS, {"model_name_or_path": "scorer", "center_rewards_coefficient": 0.1}),
    "gkd": ("gkd", CHATS, TEACHER | {"lmbda": 0, "max_length": 128}),
    "distillation": (
        "distillation",
        [{"prompt": row["messages"][:1]} for row in CHATS],
        TEACHER | {"max_completion_length": 5, "temperature": 1.5, "shuffle_dataset": False, "max_length": None},
    ),
    "grpo": (
        "grpo",
        grpo.PROMPTS,
        {
            "reward_funcs": ["scoring.odd", "scoring.short", "scoring.recorded", "get_soft_overlong_punishment"],
            "reward_weights": [1, 0.3, 1, 1],
            "num_generations": 4,
            "per_device_train_batch_size": 6,
            "max_completion_length": 9,
            "beta": 0.05,
            "epsilon_high": 0.28,
            "importance_sampling_level": "sequence",
            "shuffle_dataset": False,
            "max_length": None,
            "max_steps": STEPS,
        },
    ),
}
# The two draw other random numbers, so here neither draws any.
WITHOUT_CHANCE = {"kto": ["data.shuffle=false"], "distillation": ["distill.sampling_temperature=1e-7"]}


def run_trl(name):
    """Runs the trainer's own script. The experimental ones have none in the package, so this stands for theirs."""
    import datasets
    import trl

    arguments = ["--config", "recipe.yaml"]
    if name == "grpo":  # It gets the completions that zlaunch has sampled.
        sampled = grpo.completions(".")
        trl.GRPOTrainer._generate_single_turn = lambda self, *_, **__: (
            [ids for key in sorted(sampled) if key[0] == self.state.global_step for ids in sampled[key]],
            None,
            None,
        )
    if name == "kto":
        datasets.Dataset.shuffle = lambda self, **_: self
    if name == "distillation":  # zlaunch never samples the rows that only pad a vocabulary.
        padding = list(range(len(tiny.tokenizer()), tiny.VOCABULARY))
        arguments += ["--top_k", "1", "--generation_kwargs", json.dumps({"suppress_tokens": padding})]
    if name not in ("orpo", "cpo", "gkd"):
        script = importlib.import_module(f"trl.scripts.{name}")
        script.main(*script.make_parser().parse_args_and_config(arguments))
        return
    module = importlib.import_module(f"trl.experimental.{name}")
    classes = (trl.ScriptArguments, getattr(module, f"{name.upper()}Config"), trl.ModelConfig)
    script, config, model = trl.TrlParser(classes).parse_args_and_config(arguments)
    trainer = getattr(module, f"{name.upper()}Trainer")(
        model.model_name_or_path,
        args=config,
        train_dataset=datasets.load_dataset(script.dataset_name)["train"],
        processing_class=AutoTokenizer.from_pretrained(model.model_name_or_path),
        **{"teacher_model": config.teacher_model_name_or_path} if name == "gkd" else {},
    )
    trainer.train()
    trainer.save_model(config.output_dir)


def assert_trains_as_trl(name, source, rows, keys, *overrides):
    Path("rows").mkdir()
    tiny.save_rows(Path("rows/train.jsonl"), rows)
    Path("recipe.yaml").write_text(yaml.safe_dump({k: v for k, v in (RECIPE | keys).items() if v is not None}))

    initialize(Path("spec.yaml"), None, source, None, None)
    ours = jobs.forked(Path("spec.yaml").resolve(), "launch.processes=3", f"output={Path('run').resolve()}", *overrides)

    # The Trainer leaves accelerate's global state behind, so it gets a process of its own.
    trl = multiprocessing.get_context("fork").Process(target=run_trl, args=[name])
    trl.start()
    trl.join(jobs.TIMEOUT)
    trl.kill()
    assert trl.exitcode == 0
    history = json.loads(Path(f"out/checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]

    assert ours.column("loss") == pytest.approx([step["loss"] for step in history], abs=2e-4)
    assert len(history) == STEPS
    weights = load_file(ours.output / "model/model.safetensors")
    torch.testing.assert_close(weights, load_file("out/model.safetensors"), atol=5e-4, rtol=0)


@pytest.mark.parametrize("layout", each(list(LAYOUTS), always=["completion"]))
def test_the_loss_curve_and_the_weights_are_trls(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_model(Path("base"))
    # An epoch ends in a short step. There TRL's DPO averages the means of unequal micro-batches, so pairs have none.
    rows = map(LAYOUTS[layout], tiny.rows(24 if layout == "pairs" else 23))
    Path("chat.jinja").write_text(TEMPLATE)
    keys = {"chat_template_path": "chat.jinja"} if layout == "messages" else {}
    assert_trains_as_trl("dpo" if layout == "pairs" else "sft", Path("recipe.yaml"), rows, keys)


@pytest.mark.parametrize("objective", each(list(OBJECTIVES), always=["grpo"]))
def test_each_objective_trains_as_trls_trainer(objective, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, rows, keys = OBJECTIVES[objective]
    if name == "grpo":
        grpo.save_model(Path("base"))
        Path("scoring.py").write_text(grpo.REWARDS)
        Path("completions").mkdir()
    else:
        tiny.tokenizer(TEMPLATE.replace("<|end|>", "</s>")).save_pretrained(tiny.save_model(Path("base")))
        shutil.copytree("base/", "scorer", ignore=shutil.ignore_patterns("*.safetensors", "generation*"))
        AutoModelForSequenceClassification.from_pretrained("base", num_labels=1, pad_token_id=tiny.EOS).save_pretrained(
            "scorer"
        )
        tiny.save_model(Path("teacher"), num_hidden_layers=3)
    Path("run.sh").write_text(f"accelerate launch scripts/{name}.py --config recipe.yaml")
    assert_trains_as_trl(name, Path("run.sh"), rows, keys, *WITHOUT_CHANCE.get(name, []))
