"""`zlaunch init --from` for preferences, reward models, distillation and GRPO. These recipes are model-written."""

import json
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.init.test_recipes import (
    DATASET_INFO,
    LLAMAFACTORY,
    MEGATRON,
    SWIFT,
    TRL,
    V1,
    VALUES,
    converted,
    short,
    shown,
)
from tests.init.test_recipes import in_a_project as in_a_project
from tests.support import manual
from zlaunch.errors import UsageError
from zlaunch.init.convert import convert
from zlaunch.init.ledger import Outcome
from zlaunch.init.recipes.objectives import DEFAULTS
from zlaunch.init.recipes.trl import OWN_DEFAULTS
from zlaunch.spec import SpecFile

AXOLOTL = {"base_model": "org/llama", "datasets": [{"path": "org/rows"}], "learning_rate": 1e-6}
GRPO = TRL | {"reward_funcs": ["my.rewards.right"]}
OPEN_R1 = TRL | {"dataset_prompt_column": "problem", "system_prompt": "Think."}
AXOLOTL_GRPO = AXOLOTL | {"rl": "grpo", "micro_batch_size": 8, "trl": {"reward_funcs": ["my.right"]}}
SWIFT_GRPO = SWIFT | {"rlhf_type": "grpo", "reward_funcs": ["accuracy"], "per_device_train_batch_size": 8}
GKD = TRL | {"teacher_model_name_or_path": "org/big", "lmbda": 0}
PAIRS = LLAMAFACTORY | {"stage": "dpo", "dataset": "pairs"}
KD = short("""
    base_model: org/llama, learning_rate: 1.0e-5, plugins: [axolotl.integrations.kd.KDPlugin], kd_trainer: true,
    kd_ce_alpha: 0.1, kd_alpha: 0.9, kd_temperature: 2,
    datasets: [{path: org/rows, type: axolotl.integrations.kd.chat_template, field_messages: m, logprobs_field: p}]""")


def with_trl(more):
    return AXOLOTL_GRPO | {"trl": AXOLOTL_GRPO["trl"] | short(more)}


def changes(recipe, name="recipe.yaml"):
    """Why each setting is listed as a change, the tool's defaults among them."""
    Path(name).write_text(yaml.safe_dump(recipe))
    settings = (setting for config in convert(Path(name)).configs for setting in config.settings)
    return {setting.name: setting.why for setting in settings if setting.outcome is Outcome.CHANGED}


@pytest.mark.parametrize(
    ("recipe", "more", "expected"),
    [
        # Pairs. A key that is null must be absent.
        (TRL, "loss_type: ipo", "task: dpo, train.loss: ipo, train.beta: 0.1, train.sft_weight: null"),
        (TRL, "loss_type: [sigmoid, sft], loss_weights: [1, 0.2]", "train.loss: sigmoid, train.sft_weight: 0.2"),
        (TRL, "rpo_alpha: 0.5, label_smoothing: 0.1", "train.sft_weight: 0.5, train.label_smoothing: 0.1"),
        (TRL, "loss_type: simpo", "train.loss: simpo, train.beta: 0.1, train.margin: 0.5, train.sft_weight: 1"),
        (TRL, "loss_type: simpo, cpo_alpha: 0, simpo_gamma: 1.4", "train.margin: 1.4, train.sft_weight: null"),
        (TRL, "beta: 2.5, gamma_beta_ratio: 0.55", "train.loss: simpo, train.margin: 1.375, train.sft_weight: null"),
        (TRL, "beta: 0.1, use_peft: true, disable_dropout: false", "lora.dropout: 0.05"),
        (AXOLOTL, "rl: ipo, rl_beta: 0.3", "task: dpo, train.loss: ipo, train.beta: 0.3, data.template: false"),
        (AXOLOTL, "rl: dpo, dpo_loss_type: [ipo]", "train.loss: ipo"),
        (AXOLOTL, "rl: simpo, simpo_gamma: 0.7", "train.margin: 0.7, train.beta: 0.1, train.sft_weight: 1"),
        (
            AXOLOTL,
            "rl: orpo, orpo_alpha: 0.2, datasets: [{path: a/b, type: chat_template.argilla}]",
            "train.loss: orpo, train.beta: 0.2, train.sft_prompts: true, data.template: null",
        ),
        (PAIRS, "pref_loss: orpo, pref_ftx: 0.5", "train.loss: orpo, train.sft_prompts: false, train.sft_weight: 1.5"),
        (PAIRS, "pref_loss: simpo, pref_beta: 2", "train.beta: 2, train.margin: 0.5, train.sft_weight: null"),
        (PAIRS, "pref_loss: orpo, adapter_name_or_path: data", "lora.init: data, train.reference: null"),
        (PAIRS, "pref_loss: ipo, adapter_name_or_path: data", "train.loss: ipo, train.reference: base"),
        (SWIFT, "rlhf_type: simpo", "train.beta: 2, train.margin: 1, train.sft_weight: 1, lora.dropout: null"),
        (SWIFT, "rlhf_type: orpo", "train.loss: orpo, train.sft_prompts: false"),
        (MEGATRON, "rlhf_type: dpo, rpo_alpha: 0.1, loss_type: sigmoid", "train.sft_weight: 0.1"),
        (MEGATRON, "rlhf_type: dpo, tuner_type: lora", "lora.dropout: 0.05"),
        (
            SWIFT,
            "rlhf_type: simpo, dataset: hjh0119/shareAI-Llama3-DPO-zh-en-emoji, ENV: {my_model: a/b}",
            """data.path: [{path: shareAI/DPO-zh-en-emoji,
            columns: {question: prompt, answer_zh: chosen, answer_en: rejected}}]""",
        ),
        # KTO
        (TRL, "desirable_weight: 1.5", "task: kto, train.desirable_weight: 1.5"),
        (TRL, "loss_type: kto, train_sampling_strategy: sequential", "task: kto, data.shuffle: null"),
        (
            AXOLOTL,
            "rl: kto, rl_beta: 0.5, kto_undesirable_weight: 2, datasets: [{path: a/b, type: chatml.intel}]",
            """train.beta: 0.5, train.undesirable_weight: 2, model.chat_template: chatml,
            data.path: [{path: a/b, columns: {question: prompt}}]""",
        ),
        (
            AXOLOTL,
            "rl: kto, datasets: [{path: a/b, type: {field_prompt: q, field_label: ok, prompt_format: 'Q: {prompt}'}}]",
            "data.path: [{path: a/b, columns: {completion: completion, ok: label}, prompt_format: 'Q: {q}'}]",
        ),
        (
            LLAMAFACTORY,
            "stage: kto, dataset: marked, kto_rejected_weight: 3",
            "train.undesirable_weight: 3, data.path: [{path: org/marked, columns: {m: conversations, ok: label}}]",
        ),
        (SWIFT, "rlhf_type: kto, desirable_weight: 2", "task: kto, train.desirable_weight: 2, lora.dropout: null"),
        # Reward models
        (
            TRL,
            "center_rewards_coefficient: 0.01",
            "task: reward, train.center_rewards: 0.01, train.learning_rate: 1.0e-4, data.overflow: drop",
        ),
        (
            AXOLOTL,
            "reward_model: true, num_labels: 1, datasets: [{path: a/b, type: bradley_terry.chat_template}]",
            "task: reward, data.overflow: truncate, data.path: [{path: a/b, columns: {input: prompt}}]",
        ),
        (PAIRS, "stage: rm, lora_dropout: 0.1", "task: reward, lora.dropout: 0.1, train.beta: null"),
        (MEGATRON, "rlhf_type: rm", "task: reward"),
        # Distillation
        (
            GKD,
            "temperature: 2",
            """task: distill, distill.teacher: org/big, distill.kl: 0.5, distill.temperature: null,
            distill.sampling_temperature: null, data.train_on: last_answer, train.learning_rate: 2.0e-5""",
        ),
        (
            GKD,
            "lmbda: 1, beta: 1, load_in_4bit: true, use_peft: true",
            """distill.kl: reverse, distill.on_policy: 1, distill.sampling_temperature: 0.9, distill.quantize: nf4,
            distill.max_new_tokens: 128, data.max_length: 1152, data.train_on: null""",
        ),
        (
            TRL,
            "teacher_model_name_or_path: org/big, temperature: 0.7",
            "distill.on_policy: 1, distill.kl: reverse, distill.temperature: 0.7, distill.max_new_tokens: 512",
        ),
        (
            SWIFT,
            "rlhf_type: gkd, teacher_model: LLM-Research/Phi-4, lmbda: 0, beta: 0, sft_alpha: 0.1",
            "distill.teacher: microsoft/Phi-4, distill.kl: forward, distill.temperature: 0.9, distill.ce_weight: 0.1",
        ),
        # GRPO
        (
            GRPO,
            "use_vllm: true, vllm_mode: server, epsilon_high: 0.28, num_iterations: 1, use_peft: true",
            """task: grpo, grpo.rewards: ['my.rewards:right'], grpo.loss: dapo, grpo.beta: 0, grpo.generations: 8,
            grpo.max_new_tokens: 512, train.batch_size: 1, train.learning_rate: 1.0e-6, data.max_length: null,
            data.template: false, lora.dropout: 0.05""",
        ),
        (
            GRPO,
            "scale_rewards: false, top_k: 20, mask_truncated_completions: true, chat_template_kwargs: {a: false}",
            "grpo.scale_rewards: none, grpo.top_k: 20, grpo.mask_truncated: true, model.template_options.a: false",
        ),
        (
            GRPO,
            """reward_model_name_or_path: org/judge, reward_funcs: [accuracy_reward, get_soft_overlong_punishment],
            reward_weights: [0.5, 1, 2]""",
            """grpo.rewards: [{model: org/judge, weight: 0.5}, 'trl.rewards:accuracy_reward',
            {function: overlong, options: {limit: 1280, margin: 256}, weight: 2}]""",
        ),
        (
            SWIFT_GRPO,
            "sequence_parallel_size: 4, gradient_accumulation_steps: 2, ENV: {NPROC_PER_NODE: 8}",
            "train.batch_size: 16, zero.sequence_parallel: 4",
        ),
        (
            GRPO,
            "eval_strategy: epoch, load_best_model_at_end: true, metric_for_best_model: eval_reward",
            "export.select: best",
        ),
        (GRPO, "max_prompt_length: 512", "grpo.max_new_tokens: 256, grpo.beta: 0, grpo.loss: dapo"),
        (GRPO, "vllm_device: auto", "grpo.beta: 0.04, grpo.loss: grpo, grpo.temperature: 0.9"),
        (
            OPEN_R1,
            "reward_funcs: [format, repetition_penalty], repetition_n_grams: 4",
            """grpo.beta: 0.04, grpo.loss: dapo, grpo.conversational: true, data.system: Think., data.template: null,
            data.path: [{path: org/rows, columns: {problem: prompt}}],
            grpo.rewards: [{function: 'open_r1.rewards:format_reward', name: format},
            {function: 'open_r1.rewards:get_repetition_penalty_reward', name: repetition_penalty,
            options: {ngram_size: 4, max_penalty: -1}}]""",
        ),
        (
            with_trl("reward_funcs: [my.right, org/judge], reward_weights: [1, 0.3], beta: 0.01, use_vllm: true"),
            "vllm: {port: 8000}, sequence_len: 512",
            """grpo.rewards: ['my:right', {model: org/judge, weight: 0.3}], grpo.beta: 0.01, grpo.loss: dapo,
            grpo.scale_rewards: group, data.max_length: null""",
        ),
        (
            SWIFT_GRPO,
            """reward_funcs: [accuracy, soft_overlong], soft_cache_length: 100, overlong_filter: true, top_k: -1,
            max_length: 300, truncation_strategy: delete, columns: {answer: solution}""",
            """grpo.loss: grpo, grpo.beta: 0.04, grpo.temperature: 0.9, grpo.top_k: null, grpo.mask_truncated: true,
            train.batch_size: 1, data.max_length: 812,
            data.path: [{path: data/mine.json, columns: {answer: completion}}],
            grpo.rewards: [{function: final_answer, options: {column: solution}},
            {function: overlong, options: {margin: 100}}]""",
        ),
        (
            MEGATRON,
            """rlhf_type: grpo, reward_funcs: format, global_batch_size: 64, steps_per_generation: 1,
            train: {gpus: 4, tuner_type: lora}, rollout: {gpus: 4}""",
            "train.batch_size: 8, lora.rank: 8",
        ),
    ],
)
def test_the_spec_says_what_the_tool_would_do(recipe, more, expected):
    marked = {"hf_hub_url": "org/marked", "formatting": "sharegpt", "columns": {"messages": "m", "kto_tag": "ok"}}
    Path("data/dataset_info.json").write_text(json.dumps(DATASET_INFO | {"marked": marked}))
    keys, lost = converted(recipe | short(more))
    assert ({key: keys.get(key) for key in short(expected)}, lost) == (short(expected), [])


@pytest.mark.parametrize(
    ("recipe", "more", "refused"),
    [
        (TRL, "loss_type: hinge", "loss_type"),
        (TRL, "loss_type: [sigmoid, ipo]", "loss_type"),
        (TRL, "loss_type: [sigmoid, sft], loss_weights: [0.8, 1]", "loss_weights"),
        (TRL, "loss_type: simpo, alpha: 0.5", "alpha"),
        (TRL, "desirable_weight: 1, loss_type: apo_zero_unpaired", "loss_type"),
        (
            AXOLOTL,
            "rl: dpo, datasets: [{path: a/b, type: {chosen_format: '{chosen}!'}}]",
            "datasets.0.type.chosen_format",
        ),
        (LLAMAFACTORY, "stage: kto, pref_ftx: 0.1", "pref_ftx"),
        (SWIFT, "rlhf_type: simpo, loss_type: sigmoid", "loss_type"),
        (GKD, "seq_kd: true", "seq_kd"),
        (TRL, "teacher_model_name_or_path: org/big, top_p: 0.9", "top_p"),
        (GRPO, "num_iterations: 2", "num_iterations"),
        (GRPO, "loss_type: cispo", "loss_type"),
        (GRPO, "steps_per_generation: 4", "steps_per_generation"),
        (GRPO, "generation_batch_size: 16", "generation_batch_size"),
        (GRPO, "num_generations: 7", "num_generations"),
        (GRPO, "reward_weights: [1, 2]", "reward_weights"),
        (GRPO, "reward_funcs: [my.right, nameless]", "reward_funcs.1"),
        (GRPO, "repetition_penalty: 1.1", "repetition_penalty"),
        (GRPO, "vllm_structured_outputs_regex: a+", "vllm_structured_outputs_regex"),
        (GRPO, "top_entropy_quantile: 0.2", "top_entropy_quantile"),
        (GRPO, "max_tool_calling_iterations: 3", "max_tool_calling_iterations"),
        (GRPO, "sync_ref_model: true", "sync_ref_model"),
        (with_trl("multi_objective_aggregation: normalize_then_sum"), "", "trl.multi_objective_aggregation"),
        (with_trl("rollout_func: my.turns"), "", "trl.rollout_func"),
        (SWIFT_GRPO, "vllm_server_port: 80, vllm_server_pass_dataset: true", "vllm_server_pass_dataset"),
        (SWIFT_GRPO, "advantage_estimator: rloo", "advantage_estimator"),
        (SWIFT_GRPO, "dynamic_sample: true", "dynamic_sample"),
        (SWIFT_GRPO, "reward_funcs: [accuracy, cosine]", "reward_funcs.1"),
    ],
)
def test_what_zlaunch_lacks_is_refused_by_name(recipe, more, refused):
    assert converted(recipe | short(more))[1] == [refused]


@pytest.mark.parametrize(
    ("recipe", "key", "words"),
    [
        (TRL | {"desirable_weight": 1, "gradient_accumulation_steps": 2}, "per_device_train_batch_size", "KL term"),
        (TRL | {"label_smoothing": 0.1}, "label_smoothing", "Today's does not"),
        (TRL | {"center_rewards_coefficient": 0.1, "use_peft": True}, "lora_task_type", "trains the reward's head"),
        (OPEN_R1, "loss_type", "It becomes dapo"),
        (OPEN_R1, "max_prompt_length", "read whole"),
        (SWIFT | {"rlhf_type": "orpo"}, "loss_scale", "last answer alone"),
        (SWIFT | short("rlhf_type: gkd, teacher_model: a/b, gkd_logits_topk: 64"), "gkd_logits_topk", "all of"),
        (TRL | {"dataset_mixer": {"a/b": 1}, "beta": 1}, "auto_insert_empty_system_msg", "no empty one"),
        (with_trl("chat_template_kwargs: {a: 1}"), "trl.chat_template_kwargs.a", "axolotl passes over it"),
        (with_trl("beta: 0.1"), "trl.beta", "today's TRL's gradient"),
        (GRPO | {"gradient_accumulation_steps": 4, "steps_per_generation": 2}, "steps_per_generation", "at once"),
    ],
)
def test_what_differs_is_listed(recipe, key, words):
    assert words in changes(recipe)[key]


def test_the_defaults_are_those_of_the_installed_trl():
    import trl
    from trl.experimental import cpo, gkd, orpo

    configs = {"dpo": trl.DPOConfig, "orpo": orpo.ORPOConfig, "simpo": cpo.CPOConfig, "kto": trl.KTOConfig}
    configs |= {"reward": trl.RewardConfig, "gkd": gkd.GKDConfig, "distillation": trl.DistillationConfig}
    for name, config in (configs | {"grpo": trl.GRPOConfig}).items():
        fields = config.__dataclass_fields__
        ours = {"learning_rate": 1e-6} | DEFAULTS[name] | OWN_DEFAULTS.get(name, {})
        shared = [key for key in ours if key in fields and (name, key) != ("dpo", "loss_type")]  # That one is a list.
        assert {key: ours[key] for key in shared} == {key: fields[key].default for key in shared}, name


def test_a_grpo_batch_counts_prompts():
    recipe = GRPO | {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 4, "num_generations": 14}
    assert converted(recipe)[1] == ["num_generations"]
    assert "Give their number as --gpus" in " ".join(Path("spec.yaml").read_text().replace("#", "").split())
    keys, lost = converted(recipe, gpus=7)
    assert (keys["train.batch_size"], lost) == (32, [])
    assert "->  train.batch_size: 32 x 14 completions" in Path("spec.yaml").read_text()


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("orpo/full.yaml", None, "task: dpo, train.loss: orpo"),
        ("orpo/full.yaml", "dpo", "task: dpo, train.loss: sigmoid"),
        ("my_simpo.yaml", "dpo", "task: dpo, train.loss: sigmoid"),
        ("my_simpo.yaml", None, "train.loss: simpo, train.beta: 2, train.margin: 0.5"),
        ("my_orpo.yaml", "kto", "task: kto"),
        ("kto.yaml", None, "task: kto"),
        ("config_distill.yaml", None, "task: sft"),
        ("a.yaml", "reward", "task: reward"),
    ],
)
def test_the_path_or_the_option_names_trls_trainer(name, task, expected):
    Path("orpo").mkdir()
    keys, _ = converted(TRL, name, task)
    assert keys.items() >= short(expected).items()


def test_a_path_that_is_overruled():
    converted(TRL, "my_orpo.yaml", "dpo")
    assert "For the orpo that its path names" in " ".join(Path("spec.yaml").read_text().replace("#", "").split())
    assert converted(TRL | {"beta": 0.2}, "high_reward_pairs.yaml")[0]["task"] == "dpo"


@pytest.mark.parametrize(("label", "task"), [(False, "kto"), (True, "sft"), ("billing", "sft")])
def test_the_labels_name_trls_trainer(label, task):
    rows = ({"prompt": "a", "completion": "b", "label": cell} for cell in (True, label))
    Path("marked.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert converted(TRL | {"dataset_name": "marked.jsonl"})[0]["task"] == task


def test_an_option_that_the_keys_contradict():
    Path("a.yaml").write_text(yaml.safe_dump(GRPO))
    assert "it is a recipe for `task: grpo`. Leave out --task sft" in shown("a.yaml", "sft")


def test_v1s_pairs_train_a_reward_model_on_request():
    Path("data/v1.yaml").write_text("mine: {path: org/pairs, converter: pair}")
    assert converted(V1 | {"pref_loss": "simpo"})[0]["train.loss"] == "simpo"
    assert converted(V1, task="reward")[0]["task"] == "reward"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("trl kto --num_processes 2", "task: kto, train.batch_size: 16"),
        ("python -m trl.scripts.reward --no_remove_unused_columns", "task: reward, train.batch_size: 8"),
        (
            "accelerate launch --config_file four.yaml examples/scripts/orpo.py",
            "train.loss: orpo, train.batch_size: 32",
        ),
        (
            "accelerate launch --config_file four.yaml --num_processes=3 src/open_r1/grpo.py --reward_funcs accuracy",
            "task: grpo, train.batch_size: 3, grpo.conversational: true",
        ),
        (
            "python examples/scripts/dpo_vlm.py --use_peft --lora_target_modules all-linear",
            "task: dpo, train.components: [language_model, vision_tower, projector]",
        ),
    ],
)
def test_trls_commands_and_scripts(command, expected):
    Path("four.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 4")
    keys, lost = converted(f"{command} --model_name_or_path org/qwen --dataset_name org/rows".encode(), "run.sh")
    assert ({key: keys.get(key) for key in short(expected)}, lost) == (short(expected), [])


def test_axolotls_stored_logprobs_give_way_to_a_teacher():
    Path("a.yaml").write_text(yaml.safe_dump(KD))
    assert "Name it in `distill.teacher`" in " ".join(shown("a.yaml").split())
    values = yaml.safe_load(Path("spec.yaml").read_text())
    assert values.pop("not_carried_over") == ["teacher_model_name_or_path"]
    Path("spec.yaml").write_text(yaml.safe_dump(values))
    distill = SpecFile(Path("spec.yaml"), ["distill.teacher=org/big"]).spec.distill
    assert (distill.kl, distill.temperature, distill.kl_weight, distill.ce_weight) == ("forward", 2, 0.9, 0.1)


def test_the_manuals_way_to_apply_a_transform(monkeypatch):
    keys, lost = converted(AXOLOTL_GRPO | short("datasets: [{path: a/b, type: rewards.prompt_transform}]"))
    assert (lost, keys["data.template"]) == (["datasets.0.type"], False)
    Path("rows.jsonl").write_text(json.dumps({"question": "1 + 1?", "answer": "So. #### 2"}))
    Path("rewards.py").write_text(
        "def prompt_transform(cfg):\n"
        "    change = lambda row, tokenizer=None: {'prompt': row['question'], 'answer': row['answer'][-1]}\n"
        "    return change, {'remove_columns': ['question']}\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    (lines,) = manual.blocks(manual.DOCS / "recipes.md", "python")
    exec(lines.replace('"openai/gsm8k", "main"', '"json", data_files="rows.jsonl", cache_dir="cache"'), {})
    del sys.modules["rewards"]
    assert json.loads(Path("prompts.jsonl").read_text()) == {"prompt": "1 + 1?", "answer": "2"}


def test_rewards_that_only_a_script_names():
    Path("a.yaml").write_text(yaml.safe_dump(TRL | {"num_generations": 4}))
    assert "Name the rewards in `grpo.rewards`" in shown("a.yaml")


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("grpo.num_generations=4", "`grpo.generations`"),
        ("grpo.epsilon=0.2", "nothing is clipped"),
        ("train.simpo_gamma=1", "`train.margin`"),
        ("task=distill distill.beta=1", "`distill.kl`"),
        ("rl=kto", "`task`"),
    ],
)
def test_another_tools_key_in_a_spec_gets_our_name(override, advice):
    converted(GRPO)
    with pytest.raises(UsageError, match=advice):
        SpecFile(Path("spec.yaml"), override.split())


NAMES = """beta loss_type loss_weights rpo_alpha cpo_alpha simpo_gamma gamma_beta_ratio label_smoothing pref_loss
reward_funcs reward_weights reward_model num_generations generation_batch_size steps_per_generation scale_rewards lmbda
temperature kd_alpha kd_temperature max_completion_length max_new_tokens max_length top_k teacher_model trl train
system_prompt dataset_prompt_column accelerate_config disable_dropout gradient_accumulation_steps rl rlhf_type
pref_ftx"""
RECIPES = [TRL | {"beta": 1}, TRL | {"gamma_beta_ratio": 1}, GRPO, OPEN_R1, AXOLOTL_GRPO, SWIFT_GRPO, GKD, PAIRS, KD]


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(RECIPES), st.dictionaries(st.sampled_from(NAMES.split()), VALUES | st.lists(VALUES, max_size=2)))
def test_any_recipe_is_refused_or_has_an_outcome_for_every_key(recipe, more):
    Path("a.yaml").write_text(yaml.safe_dump(recipe | more))
    try:
        ledger = convert(Path("a.yaml"))
    except UsageError:
        return
    assert ledger.account()
    assert all(setting.outcome in Outcome for setting in ledger.configs[0].settings)
