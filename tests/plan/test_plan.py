"""Plans for machines that the tests do not have."""

import itertools
import json
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.support import jobs
from zlaunch.data.batches import Examples
from zlaunch.errors import UsageError
from zlaunch.models.component import Component, make_placeholder, parameters_on_meta
from zlaunch.plan.configs import deepspeed_config, script_config
from zlaunch.plan.hardware import Machine
from zlaunch.plan.plan import plan_for
from zlaunch.plan.workload import Workload
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks.language.memory import activations


def machine(gpus, gigabytes=80, bf16=True):
    return Machine(gpus, "Some GPU", gigabytes * 10**9, bf16, 64 * 10**9)


def spec(**sections):
    least = {"task": "sft", "model": {"path": "a/b"}, "data": {"path": "c/d"}, "output": "out"}
    return Spec.model_validate(least | sections).with_defaults()


@cache
def llama_7b(is_frozen):
    with parameters_on_meta():
        model = AutoModelForCausalLM.from_config(LlamaConfig())
    for parameter in model.parameters():
        make_placeholder(parameter, torch.bfloat16)
    if is_frozen:
        model.requires_grad_(False).model.layers[0].input_layernorm.requires_grad_()
    return model


def plan_for_7b(on, length, rows=1000, precompute=0, validation=0, examples=None, **sections):
    model = llama_7b("lora" in sections)
    task = SimpleNamespace(
        spec=on.resolve(spec(**sections)),
        components={"model": (component := Component(model, {}, None))},
        examples=examples or Examples(None, np.full(rows, length), np.ones(rows)),
        validation=Examples(None, np.full(9, validation), np.ones(9)) if validation else None,
        unit="tokens",
        sequences=1,
        longest_rollout_row=lambda: 0,
        sample_size=lambda: (0, 0),
        split_obstacle=lambda: "these tests are of whole rows",
        activations=replace(activations(model, component, "bf16", length, "cuda"), precompute=precompute),
    )
    return plan_for(task.spec, Workload.of(task), on)


@pytest.mark.parametrize(
    ("on", "expected"),
    [
        (machine(0), ("cpu", 2, "fp32")),
        (machine(8), ("cuda", 8, "bf16")),
        (machine(1, bf16=False), ("cuda", 1, "fp16")),
    ],
)
def test_auto_follows_the_hardware(on, expected):
    resolved = on.resolve(spec())
    assert (resolved.launch.device, resolved.launch.processes, resolved.train.precision) == expected


@pytest.mark.parametrize(
    ("on", "sections", "key"),
    [
        (machine(0), {"launch": {"device": "cuda"}}, "launch.device"),
        (machine(2), {"launch": {"processes": 3}}, "launch.processes"),
        (machine(2, bf16=False), {"train": {"precision": "bf16"}}, "train.precision"),
    ],
)
def test_what_the_hardware_lacks_is_refused(on, sections, key):
    with pytest.raises(UsageError) as refusal:
        on.resolve(spec(**sections))
    assert refusal.value.key == key


def test_longer_rows_get_checkpointing_and_then_smaller_micro_batches():
    plans = [plan_for_7b(machine(4), length, train={"batch_size": 64}) for length in (64, 512, 4096)]

    assert [(plan.spec.train.gradient_checkpointing, plan.micro_batch_size) for plan in plans] == [
        (False, 16), (True, 16), (True, 8),
    ]  # fmt: skip
    assert plans[2].accumulation == 2


def test_long_validation_rows_get_smaller_micro_batches_too():
    short, long = (plan_for_7b(machine(4), 64, validation=length, train={"batch_size": 64}) for length in (64, 4096))

    assert (short.micro_batch_size, long.micro_batch_size) == (16, 1)


@pytest.mark.parametrize(
    ("ranks", "batch_size", "is_sorted"), [(1, 8, False), (1, 32, True), (4, 32, False), (3, 8, True)]
)
def test_the_plan_is_for_the_heaviest_micro_batch_however_skewed_the_lengths(ranks, batch_size, is_sorted):
    lengths = np.random.RandomState(0).lognormal(5, 1, 5000).clip(2, 2048).astype(int)
    examples = Examples(None, np.sort(lengths) if is_sorted else lengths, np.ones(len(lengths)))
    train, data = {"batch_size": batch_size, "packing": True}, {"path": "c/d", "shuffle": not is_sorted}
    plan = plan_for_7b(machine(ranks, 9000), 64, examples=examples, train=train, data=data)

    steps = itertools.islice(examples.steps(batch_size, 0, not is_sorted), plan.steps)
    hands = (hand for rows in steps for hand in examples.micro_batches(rows, ranks, batch_size, plan.most_tokens))
    heaviest = max(examples.sizes[batch.rows].sum() for hand in hands for batch in hand)
    assert heaviest <= plan.memory.micro_batch_tokens <= 1.1 * heaviest


@pytest.mark.parametrize(("ranks", "tokens", "packing"), [(1, 1000, True), (3, 16384, True), (3, 16384, False)])
def test_the_plan_holds_the_heaviest_micro_batch_of_any_batch_of_tokens(ranks, tokens, packing):
    lengths = np.random.RandomState(0).lognormal(5, 1, 3000).clip(2, 2048).astype(int)
    examples = Examples(None, lengths, np.ones(len(lengths)))
    train = {"batch_tokens": tokens, "packing": packing, "epochs": 2}
    plan = plan_for_7b(machine(ranks, 9000), 64, examples=examples, train=train)

    most_rows = plan.spec.train.micro_batch_size
    steps = [examples.micro_batches(rows, ranks, most_rows, plan.most_tokens) for _, rows in plan.timetable.rows()]
    batches = [lengths[batch.rows] for step in steps for share in step for batch in share]
    heaviest = max(sizes.sum() if packing else len(sizes) * sizes.max() for sizes in batches)
    assert heaviest <= plan.memory.micro_batch_tokens <= 1.3 * heaviest


def test_a_larger_prefetch_is_counted():
    def gathered(**deepspeed):
        zero = {"resident": False, "deepspeed": {"zero_optimization": deepspeed}}
        return plan_for_7b(machine(4), 64, zero=zero).memory.rank["gathered"]

    large = {"stage3_prefetch_bucket_size": 2 * 10**9}
    # No more than our stage3_max_live_parameters are fetched ahead.
    assert gathered() == gathered(**large) < gathered(stage3_allgather_sequential=False) < 2 * gathered()
    assert gathered(**large, stage3_max_live_parameters=3 * 10**9) > 2 * 2 * 10**9


def test_weights_stay_gathered_as_far_as_memory_allows():
    def plan(gigabytes, **zero):
        return plan_for_7b(machine(4, gigabytes), 512, lora={}, train={"packing": True, "batch_size": 64}, zero=zero)

    roomy, tight, full = (plan(gigabytes) for gigabytes in (80, 20, 9))
    assert (roomy.spec.zero.resident, full.spec.zero.resident) == (True, False)
    assert 0.1 < tight.spec.zero.resident < 0.9
    assert roomy.most_tokens > tight.most_tokens >= 4096 > full.most_tokens >= 512
    assert plan(80, resident=False).most_tokens > roomy.most_tokens
    assert plan(80, offload="all").spec.zero.resident is False


def test_a_full_phase_before_step_1_does_not_slow_the_steps():
    on = machine(1, 40)
    usual, crowded = (plan_for_7b(on, 64, precompute=size, lora={}) for size in (0, 22 * 10**9))

    assert 0.9 < crowded.memory.peak / on.gpu_memory < 1
    assert crowded.spec == usual.spec


@pytest.mark.parametrize(("stage", "overlaps"), [(1, False), (2, True), (3, True)])
def test_stage_1_never_overlaps_since_it_would_then_drop_earlier_micro_batches_gradients(stage, overlaps):
    plan = plan_for_7b(machine(4), 64, zero={"stage": stage})
    for config in (deepspeed_config(plan), script_config(plan.spec)):
        assert config["zero_optimization"]["overlap_comm"] is overlaps


@pytest.mark.parametrize(("epochs", "rows", "steps"), [(1, 17, 2), (3, 17, 6), (0.07, 1600, 7), (0.01, 17, 1)])
def test_steps_follow_from_epochs(epochs, rows, steps):
    assert plan_for_7b(machine(1), 8, rows, train={"epochs": epochs}).steps == steps


def test_buckets_are_sized_to_the_model_and_overrides_win():
    zero = {"deepspeed": {"zero_optimization": {"sub_group_size": 7}, "communication_data_type": "fp32"}}
    config = deepspeed_config(plan_for_7b(machine(4), 64, zero=zero))

    block = 4 * 4096 * 4096 + 3 * 4096 * 11008 + 2 * 4096
    settings = config["zero_optimization"]
    assert settings["stage3_prefetch_bucket_size"] == settings["reduce_bucket_size"] == block
    assert (settings["sub_group_size"], settings["stage"], config["communication_data_type"]) == (7, 3, "fp32")


def test_the_written_configs_are_complete_and_accelerate_accepts_them(tmp_path, llama, data):
    settings = ["zero.offload=all", "data.overflow=drop"]  # whose `auto` is a rule of its own, and no open choice
    run, plan, _ = jobs.prepared(jobs.write_spec(tmp_path, llama, data, ranks=3, lora={}), *settings)

    assert all(value != "auto" for path in run.config.iterdir() for value in leaves(yaml.safe_load(path.read_text())))
    assert SpecFile(run.spec).spec == plan.spec
    assert load_config_from_file(str(run.accelerate_config)).num_processes == 3
    arguments, *_ = _validate_launch_command(
        launch_command_parser().parse_args(["--config_file", str(run.accelerate_config), "script.py"])
    )
    assert (arguments.use_deepspeed, arguments.deepspeed_config_file) == (True, str(run.deepspeed_config))
    settings = json.loads(run.deepspeed_config.read_text())["zero_optimization"]
    assert settings["offload_param"]["device"] == settings["offload_optimizer"]["device"] == "cpu"
    assert settings["reduce_bucket_size"] == plan.sizes.trainable


def leaves(value):
    return [leaf for inner in value.values() for leaf in leaves(inner)] if isinstance(value, dict) else [value]
