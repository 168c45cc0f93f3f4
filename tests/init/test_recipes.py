"""`zlaunch init --from` on other trainers' recipes. These recipes are model-written, in the forms that users have."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zlaunch.errors import UsageError
from zlaunch.init.convert import convert
from zlaunch.init.ledger import Outcome
from zlaunch.init.project import initialize
from zlaunch.init.recipes.datasets import ROLES
from zlaunch.spec import SpecFile
from zlaunch.spec.load import flat

AXOLOTL = {"base_model": "org/llama", "datasets": [{"path": "org/rows", "type": "alpaca"}], "learning_rate": 2e-4}
LLAMAFACTORY = {"model_name_or_path": "org/qwen", "dataset": "mine", "template": "qwen"}
V1 = {"model": "org/qwen", "train_dataset": "data/v1.yaml"}
SWIFT = {"model": "org/qwen", "dataset": "data/mine.json"}
MEGATRON = SWIFT | {"lr": 1e-5, "train_iters": 10}
TRL = {"model_name_or_path": "org/qwen", "dataset_name": "org/rows"}
RECIPES = [AXOLOTL, LLAMAFACTORY, V1, SWIFT, MEGATRON, TRL]
DATASET_INFO = {
    "mine": {"file_name": "mine.json"},
    "chats.v2": {
        "hf_hub_url": "org/chats",
        "subset": "en",
        "num_samples": 50,
        "formatting": "sharegpt",
        "columns": {"messages": "talk", "images": "pictures"},
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
    },
    "pairs": {
        "hf_hub_url": "org/pairs",
        "ranking": True,
        "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"},
    },
    "films": {"hf_hub_url": "org/films", "formatting": "sharegpt", "columns": {"messages": "m", "videos": "v"}},
}
SCRIPT = """#!/bin/bash
# swift sft --model commented/out
gpus=4
export NPROC_PER_NODE=$gpus
MODEL=${MODEL:-Qwen/Qwen2.5-7B}
touch ran; echo "swift sft is next"
CUDA_VISIBLE_DEVICES=0,1,2,3 \\
swift sft \\
    --model "$MODEL" \\
    --dataset 'HF::org/rows:en#500' \\
              'swift/self-cognition#30' \\
    --model_name Robo --model_author 'A and B' \\
    --system 'It costs $5; be "brief".' \\
    --gradient_accumulation_steps $(expr 32 / $gpus) \\
    --per_device_train_batch_size=2 \\
    --columns '{"ask": "query"}' \\
    --target_modules q_proj v_proj \\
    --deepspeed zero3_offload \\
    --use_dora "$@" > log.txt 2>&1  # the end
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/mine.json").write_text(
        json.dumps([{"instruction": "a", "input": "b", "output": "c", "system": "d", "history": []}])
    )
    Path("data/dataset_info.json").write_text(json.dumps(DATASET_INFO))
    Path("data/v1.yaml").write_text("mine: {path: data/mine.json, source: local, converter: alpaca}")


def converted(recipe, name="recipe.yaml", task=None, gpus=None):
    """The keys of the new spec, and the settings that were refused. It loads once the line that names those is gone."""
    Path(name).write_bytes(recipe if isinstance(recipe, bytes) else yaml.safe_dump(recipe).encode())
    Path("spec.yaml").unlink(missing_ok=True)
    shown(name, task, gpus)
    values = yaml.safe_load(Path("spec.yaml").read_text())
    lost = values.pop("not_carried_over", [])
    Path("accepted.yaml").write_text(re.sub("(?m)^not_carried_over.*", "", Path("spec.yaml").read_text()))
    SpecFile(Path("accepted.yaml"))
    return dict(flat(values)), lost


def shown(name, task=None, gpus=None):
    try:
        return "\n".join(initialize(Path("spec.yaml"), task, Path(name), None, gpus))
    except UsageError as error:
        return str(error)


def short(text):
    """Keys of a spec, from YAML on one line."""
    return yaml.safe_load(f"{{{text}}}")


ADAM = "train.optimizer: adamw, train.epsilon: 1.0e-8, train.max_grad_norm: 1, train.seed: 42"


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (
            AXOLOTL,
            "train.batch_size: 1, train.epochs: 1, train.schedule: cosine, train.warmup_ratio: 0.03, "
            "train.betas: [0.9, 0.999], data.max_length: 512, data.overflow: drop, data.train_on: answers, "
            "train.precision: auto, checkpoint.every: epoch, data.path: [{path: org/rows, prompt_format: alpaca}]",
        ),
        (
            LLAMAFACTORY,
            "train.batch_size: 8, train.epochs: 3, train.schedule: linear, train.learning_rate: 5.0e-5, lora.rank: 8, "
            "lora.alpha: 16, lora.dropout: 0, lora.targets: [all-linear], lora.train_tokens: [], "
            "data.max_length: 2048, data.overflow: truncate, train.precision: auto, model.chat_template: chatml, "
            "model.eos_token: <|im_end|>, "
            "data.path: [{path: data/mine.json, "
            "columns: {instruction: instruction, output: output, history: ignore, system: ignore}}]",
        ),
        (V1, "train.batch_size: 1, train.schedule: constant, train.learning_rate: 1.0e-4, train.weight_decay: 0.01"),
        (
            SWIFT,
            "train.batch_size: 16, train.epochs: 3, train.schedule: cosine, train.learning_rate: 1.0e-4, "
            "train.betas: [0.9, 0.95], train.weight_decay: 0.1, lora.rank: 8, lora.alpha: 32, lora.dropout: 0.05, "
            "data.overflow: drop, data.max_length: null, train.precision: auto",
        ),
        (MEGATRON, "train.batch_size: 16, train.steps: 10, train.betas: [0.9, 0.95], lora.rank: null"),
        (
            TRL,
            "train.batch_size: 8, train.epochs: 3, train.schedule: linear, train.learning_rate: 2.0e-5, "
            "data.max_length: 1024, data.overflow: truncate, data.train_on: all, data.template: false, "
            "train.precision: bf16, lora.rank: null",
        ),
    ],
)
def test_where_a_recipe_is_silent_the_spec_has_that_tools_defaults(recipe, expected):
    keys, lost = converted(recipe)
    wanted = short(f"{ADAM}, {expected}")
    assert ({key: keys.get(key) for key in wanted}, lost) == (wanted, [])


QLORA = "adapter: qlora, load_in_4bit: true, lora_r: 4, lora_alpha: 8"


@pytest.mark.parametrize(
    ("recipe", "more", "expected"),
    [
        (
            AXOLOTL,
            "sample_packing: true, sequence_len: 100, micro_batch_size: 2, gradient_accumulation_steps: 3, "
            "dp_shard_size: 5, context_parallel_size: 2",
            "train.batch_tokens: 3000, train.batch_size: null, zero.sequence_parallel: 2",
        ),
        (
            AXOLOTL,
            "tiled_mlp: true, activation_offloading: legacy, torch_compile: true, torch_compile_mode: max-autotune",
            "train.tiled_mlp: true, zero.offload_activations: true, train.compile: true",
        ),
        (
            AXOLOTL,
            "context_parallel_size: 1, tiled_mlp: false, gradient_checkpointing: offload, torch_compile: auto",
            "zero.sequence_parallel: null, train.tiled_mlp: null, zero.offload_activations: true, train.compile: null",
        ),
        (AXOLOTL, "batch_size: 12, micro_batch_size: 4", "train.batch_size: 12"),
        (
            AXOLOTL,
            f"{QLORA}, lora_target_linear: true, lora_target_modules: [q_proj], optimizer: paged_adamw_8bit",
            "lora.targets: [all-linear], model.quantize: nf4, model.quantize_experts: false, "
            "train.optimizer: adamw_8bit",
        ),
        (AXOLOTL, f"{QLORA}, lora_target_modules: '.*(q|v)_proj'", "lora.targets: ['re:^(?:.*(q|v)_proj)$']"),
        (AXOLOTL, "unfrozen_parameters: [a.b, ^c$]", r"train.freeze: ['re:^(?!a\.b|^c$)']"),
        (
            AXOLOTL,
            "val_set_size: 0.1, evals_per_epoch: 4, saves_per_epoch: 1, early_stopping_patience: 2, hub_model_id: a/b",
            "data.eval: 0.1, eval.every: 0.25 epochs, checkpoint.every: epoch, eval.patience: 2, export.select: best, "
            "hub.repo: a/b, hub.private: true",
        ),
        (AXOLOTL, "lr_scheduler: constant, warmup_steps: 5", "train.schedule: constant, train.warmup_steps: null"),
        (AXOLOTL, "warmup_steps: 0.1, cosine_min_lr_ratio: 0.2", "train.warmup_ratio: 0.1, train.min_lr_ratio: 0.2"),
        (AXOLOTL, "warmup_steps: 0", "train.warmup_ratio: null"),
        (
            AXOLOTL,
            "warmup_steps: 1, lr_scheduler: linear, cosine_min_lr_ratio: 0.2, eta_min: 0.1, tokens: {eos_token: E}",
            "train.warmup_steps: 2, train.min_lr_ratio: null, model.eos_token: E, model.add_tokens: null",
        ),
        (
            AXOLOTL,
            "test_datasets: [{path: org/held, type: alpaca}, {path: data/mine.json, type: alpaca}]",
            "data.eval: [{path: org/held, split: test, prompt_format: alpaca, columns: {}}, "
            "{path: data/mine.json, prompt_format: alpaca, columns: {}}]",
        ),
        (
            AXOLOTL,
            "datasets: [{path: a/b, type: {format: '{instruction}/{input}', no_input_format: '{instruction}:', "
            "field_input: hint, system_prompt: 'S '}}]",
            "data.path: [{path: a/b, prompt_format: ['S {instruction}/{hint}', 'S {instruction}:'], "
            "columns: {output: completion}}]",
        ),
        (
            AXOLOTL,
            "datasets: [{path: json, data_files: [data/mine.json], type: completion, field: output}]",
            "data.path: [{path: data/mine.json, columns: {output: text}}], data.overflow: auto",
        ),
        (
            AXOLOTL,
            "rl: dpo, rl_beta: 0.3, datasets: [{path: org/p, type: chatml.intel, split: 'train[:9]'}]",
            "task: dpo, train.beta: 0.3, model.chat_template: chatml, "
            "data.path: [{path: org/p, split: 'train[:9]', columns: {question: prompt}}]",
        ),
        (
            LLAMAFACTORY,
            "dataset: chats.v2, max_samples: 20, template: qwen2_vl, mask_history: true, freeze_vision_tower: false",
            "data.path: [{path: org/chats, subset: en, sample: 20, columns: {talk: conversations, pictures: images}}], "
            "model.processor.max_pixels: 589824, data.train_on: last_answer, "
            "train.components: [language_model, vision_tower], data.system: You are a helpful assistant.",
        ),
        (
            LLAMAFACTORY,
            "stage: dpo, dataset: pairs, lora_rank: 5, lora_dropout: 0.1, max_samples: 7",
            "task: dpo, lora.alpha: 10, lora.dropout: null, "
            "data.path: [{path: org/pairs, limit: 7, columns: {q: instruction, good: chosen, bad: rejected}}]",
        ),
        (LLAMAFACTORY, "neat_packing: true, cutoff_len: 10, ray_num_workers: 3", "train.batch_tokens: 240"),
        (LLAMAFACTORY, "ray_num_workers: 8, tensor_model_parallel_size: 4", "train.batch_size: 16"),
        (
            SWIFT,
            "model: ZhipuAI/GLM-4.6V, dataset: 'ZhipuAI/LongWriter-6k#9', streaming: true, template: qwen",
            "model.path: zai-org/GLM-4.6V, data.path: [{path: zai-org/LongWriter-6k, limit: 9}], "
            "data.system: You are a helpful assistant.",
        ),
        (
            SWIFT,
            "dataset: 'hf::a/b:en/de', tuner_type: full, freeze_parameters: [a.b], freeze_parameters_regex: norm$",
            r"data.path: [{path: a/b, subset: en}, {path: a/b, subset: de}], train.freeze: ['re:^a\.b', 're:norm$']",
        ),
        (MEGATRON, "lr_decay_style: constant, lr_warmup_iters: 3", "train.schedule: constant, train.warmup_steps: 3"),
        (
            MEGATRON,
            "tuner_type: lora, target_modules: [linear_proj], modules_to_save: [output_layer]",
            "lora.targets: [o_proj], lora.also_train: [lm_head]",
        ),
        (
            {"model_name_or_path": "org/qwen"},
            "dataset_mixer: {a/b.c: 0.07, a/d: 1.0}, dataset_splits: [train_sft, test_sft]",
            "data.path: [{path: a/b.c, split: 'train_sft[:7%]'}, {path: a/d, split: train_sft}], data.train_on: all, "
            "data.eval: [{path: a/b.c, split: test_sft, columns: {}}, {path: a/d, split: test_sft, columns: {}}]",
        ),
        (
            SWIFT,
            "tuner_type: full, per_device_train_batch_size: 5",
            "train.learning_rate: 1.0e-5, train.batch_size: 20",
        ),
        (SWIFT, "split_dataset_ratio: 0.1, save_steps: 7", "data.eval: 0.1, eval.every: 7, checkpoint.every: 7"),
        (SWIFT, "split_dataset_ratio: 0.1, save_strategy: no", "data.eval: null, checkpoint.every: never"),
        (MEGATRON, "min_lr: 1.0e-6, lr_warmup_fraction: 0.05", "train.min_lr_ratio: 0.1, train.warmup_ratio: 0.05"),
        (
            TRL,
            "beta: 0.2, loss_type: sigmoid, max_length: null",
            "task: dpo, train.learning_rate: 1.0e-6, data.max_length: null",
        ),
        (TRL, "use_peft: true", "lora.rank: 16, lora.alpha: 32, lora.dropout: 0.05, lora.targets: [q_proj, v_proj]"),
        (TRL, "assistant_only_loss: true, packing: true", "data.train_on: answers, train.batch_tokens: 8192"),
        (TRL, "fp16: true, save_steps: 0.25, max_steps: 10", "train.precision: fp16, checkpoint.every: 3"),
        (TRL, "eval_strategy: epoch", "data.eval: [{path: org/rows, split: test, columns: {}}], eval.every: epoch"),
        (
            TRL,
            "dataset_mixture: {test_split_size: 9, datasets: [{id: a/b, split: x, weight: 0.5, columns: [messages]}]}",
            "data.eval: 9, data.train_on: all, "
            "data.path: [{path: a/b, split: x, repeat: 0.5, columns: {messages: messages}}]",
        ),
    ],
)
def test_settings_that_come_over(recipe, more, expected):
    keys, lost = converted(recipe | short(more))
    wanted = short(expected)
    assert ({key: keys.get(key) for key in wanted}, lost) == (wanted, [])


@pytest.mark.parametrize(
    ("recipe", "more", "refused"),
    [
        *((recipe, "newfangled: false", "newfangled") for recipe in RECIPES),
        (AXOLOTL, "neftune_noise_alpha: 5", "neftune_noise_alpha"),
        (AXOLOTL, "optimizer: adafactor", "optimizer"),
        (AXOLOTL, "liger_rms_norm: true, liger_use_token_scaling: true", "liger_use_token_scaling"),
        (AXOLOTL, "unfrozen_parameters: [^model.visual]", "unfrozen_parameters"),
        (MEGATRON, "optimizer: muon", "optimizer"),
        (SWIFT, "dataset: 'hf::a/b:en/de#9'", "dataset"),
        (SWIFT, "model: AI-ModelScope/bert", "model"),
        (
            SWIFT,
            "split_dataset_ratio: 0.1, load_best_model_at_end: true, predict_with_generate: true",
            "predict_with_generate",
        ),
        (AXOLOTL, "plugins: [axolotl.integrations.liger.LigerPlugin, my.Plugin]", "plugins.1"),
        (AXOLOTL, "chat_template: qwen3", "chat_template"),
        (AXOLOTL, "datasets: [{path: a/b, type: chat_template, roles_to_train: [user]}]", "datasets.0.roles_to_train"),
        (AXOLOTL, "datasets: [{path: a/b, type: chat_template, roles: {user: [gpt]}}]", "datasets.0.roles.user"),
        (AXOLOTL, "datasets: [{path: a/b, type: jeopardy}]", "datasets.0.type"),
        (AXOLOTL, "base_model: org/llama-GPTQ", "base_model"),
        (AXOLOTL, "deepspeed: {scheduler: {type: WarmupLR}}", "deepspeed.scheduler.type"),
        (LLAMAFACTORY, "dataset: 'mine,films'", "films.columns.videos"),
        (LLAMAFACTORY, "stage: dpo, dataset: pairs, pref_loss: hinge", "pref_loss"),
        (SWIFT, "dataset: [data/mine.json, someone/rows]", "dataset.1"),
        (SWIFT, "rlhf_type: dpo, ld_alpha: 0.1", "ld_alpha"),
        (TRL, "lr_scheduler_type: inverse_sqrt", "lr_scheduler_type"),
        (TRL, "learning_rate: fast", "learning_rate"),
        (TRL, "average_tokens_across_devices: false", "average_tokens_across_devices"),
    ],
)
def test_what_changes_the_result_is_refused_by_name(recipe, more, refused):
    assert converted(recipe | short(more))[1] == [refused]


@pytest.mark.parametrize(("target", "outcome"), [("q_proj", Outcome.CARRIED), ("embed_tokens", Outcome.CHANGED)])
def test_lora_plus_differs_on_an_embedding(target, outcome):
    Path("a.yaml").write_text(yaml.safe_dump(LLAMAFACTORY | {"lora_target": target, "loraplus_lr_ratio": 16}))
    assert convert(Path("a.yaml")).configs[0]["loraplus_lr_ratio"].outcome is outcome


def test_a_spec_that_has_lost_a_setting_does_not_run_as_it_is():
    Path("a.yaml").write_text(yaml.safe_dump(AXOLOTL | {"neftune_noise_alpha": 5}))
    with pytest.raises(UsageError, match=r"neftune_noise_alpha = 5\s+zlaunch has no NEFTune"):
        initialize(Path("spec.yaml"), None, Path("a.yaml"), None, None)
    with pytest.raises(UsageError, match=r"spec\.yaml:4: .*the spec trains something else than its recipe"):
        SpecFile(Path("spec.yaml"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", yaml.safe_dump(AXOLOTL | {"rl": "ebft"}), 'rl = "ebft"` asks for a kind of training'),
        ("a.yaml", yaml.safe_dump(LLAMAFACTORY | {"stage": "ppo"}), 'stage = "ppo"'),
        ("a.yaml", yaml.safe_dump(SWIFT | {"task_type": "embedding"}), "task_type"),
        ("a.yaml", yaml.safe_dump(AXOLOTL | {"process_reward_model": True}), "process_reward_model"),
        ("a.yaml", yaml.safe_dump(SWIFT | {"rlhf_type": "cpo"}), 'rlhf_type = "cpo"'),
        ("a.yaml", yaml.safe_dump(TRL | {"num_ppo_epochs": 8}), "it seems to be for ppo"),
        ("a.yaml", yaml.safe_dump(TRL | {"cpo_alpha": 1}), "it seems to be for cpo"),
        ("my_rloo.yaml", yaml.safe_dump(TRL | {"num_generations": 8}), "it seems to be for rloo"),
        ("a.sh", "trl rloo --model_name_or_path a/b --reward_funcs a.b", "it seems to be for rloo"),
        ("a.yaml", yaml.safe_dump(LLAMAFACTORY | {"dataset": "other"}), 'has no dataset "other"'),
        ("a.yaml", yaml.safe_dump(LLAMAFACTORY | {"dataset_dir": "x"}), "there is no dataset_info.json"),
        ("a.yaml", "base_model: a/b", "it names no data"),
        ("a.sh", "python train.py", "has 0 training commands"),
        ("a.sh", SCRIPT * 2, "has 2 training commands"),
        ("a.sh", "\nswift sft --model 'a", "a.sh:2: a quote opens"),
    ],
    ids=lambda value: value[:20],
)
def test_a_recipe_that_makes_no_spec(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=message):
        initialize(Path("spec.yaml"), None, Path(name), None, None)
    assert not Path("spec.yaml").exists()


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_script_is_parsed_and_never_run(ending):
    keys, lost = converted(SCRIPT.replace("\n", ending).encode("utf-8-sig"), "train.sh")

    asked = {"columns": {"ask": "prompt"}}
    names = {"{{NAME}}": "Robo", "{{AUTHOR}}": "A and B"}
    wanted = {
        "model.path": "Qwen/Qwen2.5-7B",
        "data.path": [
            {"path": "org/rows", "subset": "en", "sample": 500, **asked},
            {"path": "modelscope/self-cognition", "replace": names, "sample": 30, **asked},
        ],
        "data.system": 'It costs $5; be "brief".',
        "train.batch_size": 64,
        "lora.targets": ["q_proj", "v_proj"],
        "lora.method": "dora",
        "zero.offload": "all",
    }
    assert ({key: keys[key] for key in wanted}, lost) == (wanted, [])
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "before", ["if x; then\n lr=1e-3\nfi", "x && lr=1e-3", "lr=1e-3\nfor lr in 1 2; do", "lr=$(cat rate)", ""]
)
def test_a_value_that_only_a_shell_could_tell_is_refused(before, monkeypatch):
    monkeypatch.setenv("lr", "1e-3")
    script = f"{before}\nswift sft --model a/b --dataset data/mine.json --learning_rate $lr"
    assert converted(script.encode(), "a.sh")[1] == ["learning_rate"]


def test_the_batch_counts_the_gpus_and_says_how_many():
    assert converted(TRL)[0]["train.batch_size"] == 8
    assert "that of 1 GPU, since the recipe does not say" in Path("spec.yaml").read_text()
    assert converted(TRL, gpus=3)[0]["train.batch_size"] == 24
    assert "that of 3 GPUs, as --gpus says" in Path("spec.yaml").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_users_save_it(encoding):
    text = """base_model: org/llama
learning_rate: "2e-4"
sample_packing: False
datasets:
  - &first {path: org/rows, type: alpaca}
  - <<: *first
    path: org/more
"""
    clean = AXOLOTL | {"datasets": [{"path": f"org/{name}", "type": "alpaca"} for name in ("rows", "more")]}
    assert converted(text.replace("\n", "\r\n").encode(encoding)) == converted(clean)


def test_text_stays_text():
    template = '{% for m in messages %}\n# {{ m.content }}: "$x" \\n\u2028{% endfor %}\n'
    entry = {"path": "org/rows", "type": "completion", "field": "1e3\noutput: x", "name": "no"}
    keys, _ = converted(AXOLOTL | {"chat_template_jinja": template, "datasets": [entry]})
    assert keys["model.chat_template"] == template
    assert keys["data.path"] == [{"path": "org/rows", "subset": "no", "columns": {entry["field"]: "text"}}]


@pytest.mark.parametrize("recipe", RECIPES)
def test_secrets_reach_neither_the_spec_nor_the_screen(recipe):
    secret = "s3cr3tvalue"
    more = dict.fromkeys(("hub_token", "swanlab_api_key", "swanlab_lark_webhook_url"), secret) | {
        "ENV": {"WANDB_API_KEY": secret, "MY_KEY": secret},
        "processor_kwargs": {"token": secret},
        "remark": f"hf_{secret * 3}",
        "mlflow_tracking_uri": f"https://me:{secret}@example.org",
        "output_dir": f"s3://me:{secret}@bucket/run",
    }
    Path("a.yaml").write_text(yaml.safe_dump(recipe | more))
    written = shown("a.yaml") + Path("spec.yaml").read_text()
    assert "hub_token = (hidden)" in written
    assert secret not in written


def test_a_spec_whose_files_are_elsewhere_is_kept_and_says_so():
    Path("a.yaml").write_text(yaml.safe_dump(AXOLOTL | {"base_model": "/models/llama"}))
    assert "Fix this first:\nspec.yaml:5: there is no model folder /models/llama" in shown("a.yaml")
    assert Path("spec.yaml").exists()


NAMES = """adapter lora_r lora_rank lora_alpha lora_target_modules target_modules micro_batch_size batch_size max_steps
gradient_accumulation_steps per_device_train_batch_size sequence_len cutoff_len max_length packing sample_packing
warmup_steps warmup_ratio learning_rate lr min_lr save_steps num_train_epochs num_epochs val_set_size val_size datasets
dataset deepspeed optim optimizer chat_template template report_to output_dir tokens quantization_bit columns system
adam_beta2 plugins hub_model_id push_to_hub unfrozen_parameters model_config ENV dp_size loss_type dataset_name"""
SCALARS = st.sampled_from([None, True, False, 0, -1, 3, 0.5, 1e30, "", "auto", "lora", "x,y", "a\0", "[", "mine"])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.sampled_from(["path", "a.b"]), SCALARS)


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(RECIPES), st.dictionaries(st.sampled_from(NAMES.split()), VALUES | st.lists(VALUES, max_size=2)))
def test_any_recipe_is_refused_or_has_an_outcome_for_every_key(recipe, more):
    Path("a.yaml").write_text(yaml.safe_dump(recipe | more))
    try:
        ledger = convert(Path("a.yaml"))
    except UsageError:
        return
    account = "\n".join(ledger.account())
    assert all(f"\n  {name}" in account for name in recipe | more)
    assert all(setting.outcome in Outcome for setting in ledger.configs[0].settings)


def test_the_roles_are_those_that_training_reads():
    from zlaunch.data.text import rows

    assert {name: role for role, names in ROLES.items() for name in names} == rows.ROLES


def test_converting_imports_no_torch():
    Path("a.yaml").write_text(yaml.safe_dump(LLAMAFACTORY))  # It reads the columns of its data.
    code = "import sys, zlaunch.cli as c; c.init(source=c.Path('a.yaml')); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, timeout=120)
