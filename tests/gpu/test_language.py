"""Language jobs on every GPU of the machine, against plain loops on the CPU."""

import peft
import pytest
import torch
from diffusers.training_utils import EMAModel
from transformers import AutoTokenizer

from tests.support import jobs, launchers, oracle, sweeps, tiny, vision
from zlaunch.training.loop import train_rank

pytestmark = pytest.mark.gpu

ON_GPUS = {"device": "cuda", "processes": "auto"}
SETTINGS = {
    "fp32": "train.precision=fp32",
    "all offloaded": "train.precision=fp32 zero.offload=all train.gradient_checkpointing=true",
    "16 bits": "train.precision=auto",
    "fp16, optimizer offloaded": "train.precision=fp16 zero.offload=optimizer",
    "resident": "train.precision=fp32 zero.resident=auto",
    "padded, partly resident": "train.precision=auto zero.resident=0.5 train.packing=false",
    "stage 1": "train.precision=auto zero.resident=auto zero.stage=1",
    "stage 2": "train.precision=fp32 zero.resident=auto zero.stage=2",
}
ALTERNATING = [(name, number % 2 == 1) for number, name in enumerate(SETTINGS)]


@pytest.mark.parametrize(("name", "has_lora"), sweeps.crossed(list(SETTINGS), [False, True], always=ALTERNATING))
def test_on_every_gpu_the_result_is_the_plain_loops(tmp_path, llama, data, rows, name, has_lora):
    lora, settings = {"rank": 3} if has_lora else None, SETTINGS[name].split()
    sampling = {"prompts": ["a"], "max_new_tokens": 2}
    spec = jobs.write_spec(tmp_path, llama, data, launch=ON_GPUS, lora=lora, eval=sampling)
    job = jobs.forked(spec, "zero.deepspeed=null", *settings)

    expected = oracle.train(llama, [rows[:4], rows[4:]], [0.1] * 2, 1, lora and {"r": 3, "lora_alpha": 6})
    tolerance = 1e-5 if "train.precision=fp32" in settings else 5e-3
    oracle.assert_same_weights(oracle.load(job.output / "model", lora and llama), expected.model, tolerance)


def train_without_cudnns_attention(run):
    train_rank(run)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_run_with_an_ema_resumes_on_one_gpu_with_offload(tmp_path, llama, data, rows):
    """It evaluates at each step, so the EMA is swapped in before DeepSpeed's timer hides a missing wait."""
    validation = {"eval": str(tiny.save_rows(tmp_path / "validation.jsonl", rows[:2]))}
    train = {"precision": "fp32", "ema": 0.5, "optimizer": "adamw", "learning_rate": 0.01, "weight_decay": 0}
    spec = jobs.write_spec(tmp_path, llama, data, launch=ON_GPUS, train=train, data_keys=validation, eval={"every": 1})
    jobs.forked(spec, "train.steps=2", work=train_without_cudnns_attention)
    job = jobs.forked(spec, "train.steps=3", "launch.processes=1", "zero.offload=optimizer")

    batches, ema_model = [rows[:4], rows[4:], rows[:4]], oracle.load(llama)
    ema = EMAModel(ema_model.parameters(), decay=0.5)
    for steps in (1, 2, 3):
        trained = oracle.train(llama, batches[:steps], [0.01] * steps, 1, optimizer=torch.optim.Adam)
        ema.step(trained.model.parameters())
        ema.copy_to(ema_model.parameters())
        loss = oracle.mean_loss(ema_model, tiny.tokenizer(), rows[:2]).item()
        assert job.column("eval_loss")[steps - 1] == pytest.approx(loss, rel=1e-4)
    assert (job.summary["resumed_from"], job.column("loss")) == (2, pytest.approx(trained.losses, rel=1e-4))
    oracle.assert_same_weights(oracle.load(job.output / "model"), ema_model, 1e-3)


def test_the_command_trains_and_samples_with_the_hub_offline(tmp_path, llama, data):
    sampling = {"prompts": ["red fox?"], "max_new_tokens": 6}
    spec = jobs.write_spec(tmp_path, llama, data, launch=ON_GPUS, lora={}, eval=sampling)
    job = launchers.command(spec, "train.precision=fp32")
    assert (job.status, job.err) == (0, "")
    done = launchers.zlaunch("sample", job.output, "red fox?", "--max-new-tokens", 6, "--out", tmp_path / "answer.txt")

    assert (done.returncode, done.stderr) == (0, "")
    tokenizer = AutoTokenizer.from_pretrained(llama)
    inputs = tokenizer("red fox?", return_tensors="pt")
    tokens = oracle.load(job.output / "model", llama).generate(**inputs, max_new_tokens=6, do_sample=False)
    expected = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert (tmp_path / "answer.txt").read_bytes().decode() == expected + "\n"
    assert jobs.json_lines(job.output / "samples/step-2.jsonl")[0]["answer"] == expected
    # The lines that the run printed still load once they are given a device.
    exec(job.summary["results"][0]["python"].replace("use_kernels", "device_map='cuda', use_kernels"), scope := {})
    assert scope["model"].device.type == "cuda"


@pytest.mark.parametrize("precision", sweeps.each(["fp32", "auto"], always=["auto"]))
def test_single_rows_of_a_tied_head_train(tmp_path, tied_llama, data, rows, precision):
    keys = {"lora": {"rank": 3, "train_tokens": ["<s>", "</s>"]}, "eval": {"prompts": ["a"], "max_new_tokens": 2}}
    spec = jobs.write_spec(tmp_path, tied_llama, data, launch=ON_GPUS, train={"precision": precision}, **keys)
    job = jobs.forked(spec, "zero.deepspeed=null")

    lora = {"r": 3, "lora_alpha": 6, "trainable_token_indices": [tiny.BOS, tiny.EOS]}
    expected = oracle.train(tied_llama, [rows[:4], rows[4:]], [0.1] * 2, 1, lora)
    tolerance = 1e-5 if precision == "fp32" else 5e-3
    oracle.assert_same_weights(oracle.load(job.output / "model", tied_llama), expected.model, tolerance)


def test_dpo(tmp_path, llama, rows):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in rows]
    data = tiny.save_rows(tmp_path / "pairs.jsonl", pairs)
    train = {"precision": "fp32", "beta": 0.3, "max_grad_norm": 0}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, data, task="dpo", launch=ON_GPUS, train=train))

    policy, reference, tokenizer = oracle.load(llama), oracle.load(llama).requires_grad_(False), tiny.tokenizer()

    def gain(pair, side):
        row = [{"prompt": pair["prompt"], "completion": pair[side]}]
        difference = oracle.mean_loss(reference, tokenizer, row) - oracle.mean_loss(policy, tokenizer, row)
        return difference * (len(pair[side]) + 1)  # a token for each byte, and EOS

    optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
    for batch in (pairs[:4], pairs[4:]):
        margins = torch.stack([gain(pair, "chosen") - gain(pair, "rejected") for pair in batch])
        (-torch.nn.functional.logsigmoid(0.3 * margins)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    oracle.assert_same_weights(oracle.load(job.output / "model"), policy, 1e-4)


def test_dpo_from_an_adapter_starts_at_no_margin(tmp_path, llama, rows):
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(oracle.load(llama), config).save_pretrained(tmp_path / "init")
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in rows[:4]]
    data, lora = tiny.save_rows(tmp_path / "pairs.jsonl", pairs), {"init": str(tmp_path / "init")}
    spec = jobs.write_spec(tmp_path, llama, data, task="dpo", launch=ON_GPUS, lora=lora, train={"steps": 3})
    first, *later = jobs.forked(spec, "zero.deepspeed=null").column("reward_margin")

    assert first == 0 < later[0] < later[1]


@pytest.mark.parametrize("architecture", sweeps.each(["llava", "idefics3", "gemma3"], always=["llava"]))
def test_vision(tmp_path, architecture):
    base, (data, rows) = vision.save_model(tmp_path / "base", architecture), vision.save_rows(tmp_path)
    components = ["language_model", "projector", "vision_tower"]
    train = {"precision": "fp32", "batch_size": 3, "max_grad_norm": 0, "components": components}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, launch=ON_GPUS, train=train))

    expected = vision.load(base)
    assert job.column("loss") == pytest.approx(vision.train(expected, base, tmp_path, rows), rel=1e-5)
    oracle.assert_same_weights(vision.load(job.output / "model"), expected)


def test_routers_are_balanced(tmp_path, data, rows):
    base = tiny.save_model(tmp_path / "base", "qwen3_moe", num_hidden_layers=2, router_aux_loss_coef=0.5)
    train = {"precision": "fp32", "gradient_checkpointing": True}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, launch=ON_GPUS, train=train))

    expected = oracle.train(base, [rows[:4], rows[4:]], [0.1] * 2, 1, balancing=0.5)
    assert job.column("aux_loss") == pytest.approx(expected.aux_losses, rel=1e-4)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model)


def test_experts_are_gathered_again_for_the_backward_pass(tmp_path, data, rows):
    base = tiny.save_model(tmp_path / "base", "qwen3_moe", num_hidden_layers=2)
    lora = {"rank": 3, "targets": ["q_proj"]}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, launch=ON_GPUS, lora=lora, train={"precision": "fp32"}))

    settings = {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj"]}
    expected = oracle.train(base, [rows[:4], rows[4:]], [0.1] * 2, 1, settings)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    adapters = (
        peft.get_peft_model_state_dict(one) for one in (oracle.load(job.output / "model", base), expected.model)
    )
    torch.testing.assert_close(*adapters, atol=1e-5, rtol=0)
