"""`zlaunch init --from`. The configs here are written for these tests, in the forms that users have."""

import copy
import json
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zlaunch.cli import init
from zlaunch.errors import UsageError
from zlaunch.init.convert import convert
from zlaunch.spec import SpecFile

DEEPSPEED = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.7,
    "steps_per_print": 50,
    "bf16": {"enabled": True},
    "fp16": {"enabled": False, "hysteresis": 3},
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-5, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.05}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": 3e-5, "warmup_num_steps": 2, "total_num_steps": 5, "warmup_type": "linear"},
    },
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": 2e6,
        "stage3_prefetch_bucket_size": "auto",
        "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e9,
        "offload_optimizer": {"device": "nvme", "nvme_path": "/scratch"},
        "offload_param": {"device": "none"},
    },
}
ACCELERATE = {
    "compute_environment": "LOCAL_MACHINE",
    "distributed_type": "DEEPSPEED",
    "deepspeed_config": {"deepspeed_config_file": "ds.json", "zero3_init_flag": True},
    "num_processes": 2,
}
MACHINES = "num_machines: 3\nnum_processes: 12\nmachine_rank: 2\nmain_process_ip: head-1\nmain_process_port: 29411\n"
IS_NOT = "or SimpleTuner, an accelerate config or a DeepSpeed JSON"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(source):
    """The keys that the loader finds set in the new spec, and its text."""
    path = Path(tempfile.mkdtemp(dir=".")) / "spec.yaml"
    init(path, source=Path(source))
    SpecFile(path)
    text = path.read_text()
    keys = {".".join(key): value for key, value in leaves(yaml.safe_load(text))}
    return {key: value for key, value in keys.items() if key not in ("task", "model", "data", "output")}, text


def leaves(section, at=()):
    for name, value in section.items():
        if isinstance(value, list) and all(isinstance(item, dict) and item for item in value):
            value = {str(index): item for index, item in enumerate(value)} or value
        yield from leaves(value, (*at, name)) if isinstance(value, dict) and value else [((*at, name), value)]


def save(deepspeed=DEEPSPEED, accelerate=ACCELERATE):
    Path("ds.json").write_text(json.dumps(deepspeed, indent=2))
    Path("accelerate.yaml").write_text(yaml.safe_dump(accelerate))
    return "accelerate.yaml"


def listed_under(heading, text):
    return "\n".join(part for part in text.replace("\n#\n", "\n\n").split("\n\n") if part.startswith(f"# {heading}"))


def test_an_accelerate_config_and_its_json(capsys):
    keys, text = converted(save())

    assert keys == {
        "launch.processes": 2,
        "train.batch_size": 6,
        "train.micro_batch_size": 1,
        "train.optimizer": "adamw",
        "train.betas": [0.9, 0.95],
        "train.epsilon": 1e-8,
        "train.weight_decay": 0.05,
        "train.schedule": "linear",
        "train.warmup_steps": 2,
        "train.steps": 5,
        "train.learning_rate": 3e-5,
        "train.max_grad_norm": 0.7,
        "train.precision": "bf16",
        "zero.stage": 3,
        "zero.offload": "optimizer",
        "zero.deepspeed.zero_optimization.overlap_comm": True,
        "zero.deepspeed.zero_optimization.reduce_bucket_size": 2_000_000,
        "zero.deepspeed.zero_optimization.stage3_max_live_parameters": 10**9,
    }
    lost = [line.split()[1] for line in listed_under("Not carried over", text).splitlines() if " = " in line]
    assert lost == [
        "zero_optimization.stage3_max_reuse_distance",
        "zero_optimization.offload_optimizer.nvme_path",
    ]
    assert "not to NVMe" in listed_under("Carried over with a change", text)
    assert "optimizer.params.betas = [0.9, 0.95]  ->  train.betas" in capsys.readouterr().out


def test_the_converted_job_runs_as_deepspeed_would_have(llama, data):
    """DeepSpeed's own scheduler is the oracle. The run's configs then convert back to the same job."""
    import torch
    from deepspeed.runtime.lr_schedules import WarmupDecayLR

    from tests.support import jobs

    init(Path("spec.yaml"), source=Path(save()))
    job = jobs.forked(Path("spec.yaml"), f"model={llama}", f"data={data}", "launch.device=cpu")

    schedule = WarmupDecayLR(torch.optim.SGD([torch.zeros(1)]), **DEEPSPEED["scheduler"]["params"])
    rates = []
    for _ in range(5):
        schedule.step()
        rates += schedule.get_last_lr()
    assert job.column("learning_rate") == pytest.approx(rates)
    ran = json.loads((job.output / "config/deepspeed.json").read_text())
    for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping", "bf16"):
        assert ran[key] == DEEPSPEED[key]
    there = converted("accelerate.yaml")[0]
    back = converted(job.output / "config/accelerate.yaml")[0]
    assert len(both := there.keys() & back.keys()) >= 10
    assert {key: back[key] for key in both} == {key: there[key] for key in both}


def zero(stage=3, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


def optimizer(kind, **params):
    return zero() | {"optimizer": {"type": kind, "params": params}}


def scheduler(kind, **params):
    return optimizer("Adam", lr=2e-5) | {"scheduler": {"type": kind, "params": params}}


TUNING = "zero.deepspeed.zero_optimization."
MICRO = "train_micro_batch_size_per_gpu"
PASSES = "gradient_accumulation_steps"


@pytest.mark.parametrize(
    ("config", "expected", "said"),
    [
        (zero(0), {"zero.stage": 1}, "It becomes stage 1"),
        (zero("2"), {"zero.stage": 2}, ""),
        (zero(4), {"zero.stage": None}, "`zero.stage` can't take this value"),
        ({"zero_optimization": True}, {"zero.stage": 1}, ""),
        ({"train_batch_size": 8}, {"zero.stage": 1, "train.precision": "fp32"}, "sets no stage"),
        (zero(2, cpu_offload=True), {"zero.offload": "optimizer"}, ""),
        (zero(cpu_offload=True, cpu_offload_params=True), {"zero.offload": "all"}, ""),
        (zero(offload_param={"device": "cpu"}), {"zero.offload": "all"}, "the optimizer off the GPUs too"),
        (zero(2, offload_param={"device": "cpu"}), {"zero.offload": None}, "at stage 3 alone"),
        (zero(offload_optimizer={"device": "disk"}), {"zero.offload": None}, "none, cpu or nvme"),
        (zero(1, overlap_comm=True), {TUNING + "overlap_comm": None}, "can lose gradients"),
        (zero(prefetch_bucket_size="5e8"), {TUNING + "stage3_prefetch_bucket_size": 5 * 10**8}, ""),
        (zero(sub_group_size=1e12), {TUNING + "sub_group_size": 10**12}, ""),
        (zero(2, sub_group_size=1e9), {TUNING + "sub_group_size": None}, "for stage 3 alone"),
        (zero(), {TUNING + "reduce_bucket_size": None, "train.max_grad_norm": None}, "default is 5e8"),
        (zero() | {"gradient_clipping": 0}, {"train.max_grad_norm": 0}, ""),
        (zero() | {"gradient_clipping": "auto"}, {"train.max_grad_norm": None}, "Set `train.max_grad_norm`"),
        (zero() | {"bfloat16": {"enabled": "true"}}, {"train.precision": "bf16"}, ""),
        ({"fp16": {"enabled": True, "loss_scale": 128}}, {"train.precision": "fp16"}, "own dynamic loss scale"),
        ({"fp16": {"enabled": False}, "bf16": {"enabled": "auto"}}, {"train.precision": None}, "is auto too"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, {"train.precision": None}, "can't both be on"),
        (zero() | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {"train.precision": "bf16"}, ""),
        ({MICRO: 2, PASSES: 4}, {"train.batch_size": None}, "rows on a GPU (2) x accumulation steps (4) x GPUs."),
        ({"train_batch_size": 64, MICRO: 2}, {"train.batch_size": 64, "train.micro_batch_size": 2}, ""),
        ({"train_batch_size": 2.5}, {"train.batch_size": None}, "not a whole number"),
        (optimizer("SGD", lr=0.1, momentum=0.9), {"train.optimizer": "sgd", "train.schedule": "constant"}, "momentum"),
        (optimizer("Adam"), {"train.learning_rate": 1e-3}, "DeepSpeed's default"),
        (optimizer("Adam", lr="auto"), {"train.learning_rate": None, "train.schedule": None}, "Your script"),
        (optimizer("Adam", adam_w_mode=False, weight_decay=0.1), {"train.weight_decay": 0.1}, "L2 penalty"),
        (optimizer("AdamW", torch_adam=True), {"train.weight_decay": 0.01}, "torch's AdamW"),
        (optimizer("Lion", lr=1e-6), {"train.optimizer": None, "train.learning_rate": None}, "AdamW and plain SGD"),
        (scheduler("WarmupLR", warmup_max_lr=5e-5), {"train.learning_rate": 5e-5, "train.warmup_steps": 1000}, "logar"),
        (scheduler("WarmupCosineLR", total_num_steps=9), {"train.schedule": "cosine", "train.steps": 9}, ""),
        (scheduler("WarmupDecayLR"), {"train.learning_rate": 2e-5}, "peaks at 0.001"),
        (scheduler("OneCycle", cycle_max_lr=1), {"train.schedule": None}, "Choose one as `train.schedule`"),
        (zero() | {"tensorboard": {"enabled": True}}, {"report_to": ["tensorboard"]}, ""),
        (zero() | {"comet": {"api_key": "abc"}}, {}, "comet.api_key = (hidden)"),
    ],
)
def test_a_deepspeed_json(config, expected, said):
    save(config)
    keys, text = converted("ds.json")
    assert {key: keys.get(key) for key in expected} == expected
    assert said in " ".join(text.replace("#", "").split())


@pytest.mark.parametrize(
    ("config", "expected", "said"),
    [
        ("NO\nmixed_precision: no", {"zero.stage": 1, "launch.processes": 1, "train.precision": "fp32"}, ""),
        ("MULTI_GPU\nnum_processes: 4\ngpu_ids: 0,1,4,5", {"zero.stage": 1, "launch.processes": 4}, "CUDA_VISIBLE"),
        ("MULTI_GPU\nfp16: true\nnum_processes: -1", {"train.precision": "fp16", "launch.processes": None}, ""),
        ("MULTI_GPU\ndeepspeed_config: {zero_stage: 3}", {"zero.stage": 1}, "only with `distributed_type: DEEPSPEED`"),
        ("MULTI_CPU\nuse_cpu: true", {"launch.device": "cpu"}, ""),
        ("XLA\nmixed_precision: fp8", {"zero.stage": None, "train.precision": "bf16"}, "on CUDA GPUs or CPUs"),
        ("DEEPSPEED\ndeepspeed_config: {train_batch_size: 8}", {"train.batch_size": None}, "does not pass it on"),
        ("DEEPSPEED\ndeepspeed_config: {mixed_precision: bf16}", {"train.precision": "bf16"}, ""),
        ("DEEPSPEED", {"zero.stage": 2}, "accelerate's default"),
        (
            "DEEPSPEED\nnum_processes: 8\ndeepspeed_config: {zero_stage: 3, gradient_clipping: 0.5,"
            " offload_optimizer_device: cpu, offload_param_device: cpu, gradient_accumulation_steps: 4}",
            {"zero.stage": 3, "zero.offload": "all", "train.max_grad_norm": 0.5, "train.batch_size": None},
            "rows on a GPU x accumulation steps (4) x GPUs (8)",
        ),
        (
            "FSDP\nfsdp_config: {fsdp_sharding_strategy: 1, fsdp_offload_params: true, activation_checkpointing: true}",
            {"zero.stage": 3, "zero.offload": "all", "train.gradient_checkpointing": True},
            "",
        ),
        ("FSDP\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false}", {"zero.stage": 2}, ""),
        ("FSDP\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}", {"zero.stage": 3}, "over all machines"),
        (
            f"MULTI_GPU\n{MACHINES}",
            {"launch.nodes": 3, "launch.processes": 4, "launch.node_rank": 2, "launch.address": "head-1:29411"},
            "its own `launch.node_rank`",
        ),
        ("FSDP\n" + MACHINES.replace("head-1", "'fd00::1'"), {"launch.address": "[fd00::1]:29411"}, ""),
        ("FSDP\n" + MACHINES.replace("head-1", "$MASTER"), {"launch.address": None}, "names no host"),
        ("FSDP\n" + MACHINES.replace("12", "8"), {"launch.processes": None}, "can't share it evenly"),
        ("FSDP\n" + MACHINES.replace("rank: 2", "rank: 3"), {"launch.node_rank": None}, "from 0 to 2"),
        ("FSDP\n" + MACHINES.replace("ines: 3", "ines: 1"), {"launch.address": None, "launch.processes": 12}, ""),
    ],
)
def test_an_accelerate_config(config, expected, said):
    Path("config").write_text(f"distributed_type: {config}")
    keys, text = converted("config")
    assert {key: keys.get(key) for key in expected} == expected
    assert said in " ".join(text.replace("#", "").split())


def test_accelerate_fills_the_jsons_autos_and_loses_to_its_values():
    inline = {"deepspeed_config_file": "ds.json", "zero_stage": 1, PASSES: 5}
    accelerate = ACCELERATE | {"mixed_precision": "fp16", "deepspeed_config": inline}
    keys, text = converted(save(zero() | {MICRO: 3, PASSES: "auto", "fp16": {"enabled": "auto"}}, accelerate))

    assert (keys["zero.stage"], keys["train.batch_size"], keys["train.precision"]) == (3, 30, "fp16")
    assert "deepspeed_config.zero_stage = 1" in listed_under("Not carried over", text)


def test_gpus_that_share_rows_do_not_multiply_the_batch():
    def with_sizes(**sizes):
        config = {f"parallelism_config_{name}": value for name, value in sizes.items()}
        accelerate = ACCELERATE | {"num_processes": 8, "parallelism_config": config}
        return converted(save(zero() | {MICRO: 3, PASSES: 5}, accelerate))

    keys, text = with_sizes(sp_size=4, cp_size=1, sp_backend="deepspeed", sp_seq_length_is_variable=True)
    assert (keys["zero.sequence_parallel"], keys["train.batch_size"]) == (4, 3 * 5 * 2)
    assert "parallelism_config" not in text.partition("Not carried over")[2]
    assert with_sizes(cp_size=2)[0]["train.batch_size"] == 3 * 5 * 4
    assert "train.batch_size" not in with_sizes(tp_size=2)[0]


def test_deepspeeds_own_keys_for_long_rows_and_compiling_come_over():
    more = {"sequence_parallel_size": 2, "activation_checkpointing": {"cpu_checkpointing": True}}
    accelerate = ACCELERATE | {"num_processes": 6, "dynamo_config": {"dynamo_backend": "INDUCTOR"}}
    keys, _ = converted(save(zero() | {MICRO: 1} | more, accelerate))

    assert (keys["zero.sequence_parallel"], keys["train.batch_size"]) == (2, 3)
    assert keys["zero.offload_activations"] is keys["train.compile"] is True
    assert "train.compile" not in converted(save(accelerate=ACCELERATE | {"dynamo_backend": "NO"}))[0]


def test_the_json_is_found_from_the_working_directory_or_beside_the_config():
    expected = converted(save())[0]
    Path("copied").mkdir()
    for name in ("accelerate.yaml", "ds.json"):
        Path(name).rename(f"copied/{name}")
        assert converted("copied/accelerate.yaml")[0] == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(encoding):
    expected = converted(save())[0]
    typed = "// by hand\n" + json.dumps(DEEPSPEED, indent="\t").replace("50,", "50, // often").replace("\n}", ",\n}")
    texts = {"ds.json": typed, "accelerate.yaml": yaml.safe_dump(ACCELERATE), "as.json": json.dumps(ACCELERATE)}
    for name, text in texts.items():
        Path(name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert converted("accelerate.yaml")[0] == converted("as.json")[0] == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"zero_optimization": {"stage": 2, "stage": 3}}', '"stage" is repeated'),
        ("a.yaml", "distributed_type: NO\ndistributed_type: FSDP", "a.yaml:2: `distributed_type` is repeated"),
        ("a.json", '{"zero_optimization": {\n"stage" 2}}', "a.json:2: this is not valid JSON"),
        ("a.json", '{"train_batch_size": 1e999}', "too large"),
        ("a.json", '{"train_batch_size": ' + "9" * 5000 + "}", "too large"),
        ("a.json", '{"a": ' * 5000, "at most 12 levels"),
        ("a.json", '{"a": ' * 20 + "1" + "}" * 20, "at most 12 levels"),
        ("a.yaml", "a: &a [*a]", "a config holds at most"),
        ("a.json", " " * 100_001, "at most 100 kB"),
        ("a.json", json.dumps(zero() | {f"k{n}": 1 for n in range(600)}), "at most 500 keys"),
        ("a.json", json.dumps(zero() | {"\x7f" * 80 + str(n): 1 for n in range(400)}, ensure_ascii=False), "so many"),
        ("a.png", "\x89PNG\xff", "can't be read as text"),
        ("a.json", "```json\n{}\n```", "Markdown fence"),
        ("a.json", "", "It holds no keys"),
        ("a.json", "[1]", IS_NOT),
        ("config.json", '{"model_type": "llama"}', IS_NOT),
        ("a.yaml", "task: sft\noutput: out", "It is a spec already"),
        (
            "a.yaml",
            "bf16: true\noptimizer: adamw\ntrain_batch_size: 1\ndeepspeed: z3.json",
            "A recipe names its model, as `base_model`",
        ),
        ("a.yaml", yaml.safe_dump(ACCELERATE), '"ds.json", is no file'),
        ("a.yaml", yaml.safe_dump(ACCELERATE).replace("ds.json", "a.yaml"), "has no `zero_optimization`"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_file_is_refused_and_nothing_is_written(name, text, message):
    Path(name).write_text(text, encoding="latin-1")
    with pytest.raises(UsageError) as caught:
        init(Path("new/spec.yaml"), source=Path(name))
    assert message in str(caught.value)
    assert list(Path().iterdir()) == [Path(name)]


def test_a_json_that_is_cut_off_anywhere_is_refused():
    whole = """{/* a */ "zero_optimization": {"stage": 3}, // b\n "a": [1, "\\u00e9", '''c'''], d: e\n}"""
    for end in range(len(whole)):
        Path("ds.json").write_text(whole[:end])
        with pytest.raises(UsageError):
            convert(Path("ds.json"))


HOSTILE = [
    "\noutput: /etc\n", "\routput: x", "\x85lora: {}", "\u2028lora: {}", "\x1b[2J\x07", "\u202e", "\ufffe", "\ud800",
    "yaml-language-server: $schema=x", "$schema", "${data}", "a.b", "",
]  # fmt: skip


def test_hostile_text_stays_text(capsys):
    expected = converted(save())[0]
    name = "a\nlora: {}\x1b.json"
    save(accelerate=ACCELERATE | {"deepspeed_config": {"deepspeed_config_file": name}})
    Path(name).write_text(json.dumps(DEEPSPEED | {text: {text: text} for text in HOSTILE}))

    keys, text = converted("accelerate.yaml")

    assert keys == expected
    assert (text + capsys.readouterr().out).replace("\n", "").isprintable()
    assert not [line for line in text.splitlines()[1:] if line.lstrip("# ").startswith(("yaml-", "$"))]


EVERY_KIND = ACCELERATE | yaml.safe_load(MACHINES) | {"mixed_precision": "bf16", "use_cpu": False, "fp16": False}
EVERY_KIND["deepspeed_config"] = ACCELERATE["deepspeed_config"] | {"zero_stage": 2, "offload_param_device": "cpu"}
EVERY_KIND["fsdp_config"] = {"fsdp_sharding_strategy": "NO_SHARD", "fsdp_offload_params": True}
WORDS = ["auto", "cpu", "nvme", "none", "no", "FSDP", "NO", "Lion", "WarmupCosineLR", "fp8", "5e8", "nan", *HOSTILE]
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 4) | st.integers() | st.floats(-1e300, 1e300) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["enabled", "x"]), inner),
    max_leaves=3,
)
BOTH = {"accelerate": EVERY_KIND, "deepspeed": DEEPSPEED | {"train_batch_size": "auto", "novel": 1}}
places = sorted({key[:end] for key, _ in leaves(BOTH) for end in range(2, len(key) + 1)})
places.remove(("accelerate", "deepspeed_config", "deepspeed_config_file"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)
@given(st.dictionaries(st.sampled_from(places), values, max_size=8))
def test_whatever_the_values_the_spec_is_valid_and_no_key_vanishes(capsys, changes):
    both = copy.deepcopy(BOTH)
    for (*sections, name), value in sorted(changes.items(), key=lambda change: -len(change[0])):
        section = both
        for inner in sections:
            section = section[inner]
        section[name] = value
    save(both["deepspeed"])
    Path("accelerate.json").write_text(json.dumps(both["accelerate"]))
    capsys.readouterr()

    keys, text = converted("accelerate.json")

    screen = capsys.readouterr().out
    is_followed = "deepspeed_config_file" in listed_under("Carried over,", text)
    written = [".".join(key[1:]) for key, _ in leaves(both) if key[0] == "accelerate" or is_followed]
    for listing in (screen, text.replace("\n# ", "\n")):
        entries = [line for line in listing.splitlines() if line[:2] == "  " and line[2] not in " -" and " = " in line]
        assert sorted(line.split()[0] for line in entries) == sorted(written)
    for line in listed_under("Carried over,", text).splitlines():
        target = line.partition("  ->  ")[2].partition(":")[0]
        assert "." not in target or target in keys
