"""`ModelSampler`, against a stock model that completes one row at a time, with no cache."""

import copy
import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.support import grpo, jobs, oracle, quantized, remote_code, sweeps, tiny
from tests.support.sampling import CPU, one_by_one
from tests.tasks import test_rope
from tests.tasks.test_decoders import model_of
from tests.tasks.test_padded_rows import rows_of
from zlaunch.adapters.fused import fuse_loras
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.generate.runner import LocalRunner
from zlaunch.tasks.language.export import COMPONENT
from zlaunch.tasks.language.memory import generation_sizes
from zlaunch.tasks.language.sampling import model_sampler, on_policy
from zlaunch.tasks.language.sampling.lean_layers import lean_layers, packed_bytes
from zlaunch.tasks.language.sampling.model_sampler import ModelSampler
from zlaunch.tasks.language.sampling.sampler import Group, Sampling
from zlaunch.training.loop import train_rank

TOKENIZER = tiny.tokenizer()
SAMPLING = Sampling(12, range(2, 25), temperature=0.9, top_p=0.95)  # Completions end at all lengths, or not at all.


def groups_of(*lengths, generations=3):
    return [Group(prompt, generations, (7, 1, row)) for row, prompt in enumerate(rows_of(*lengths))]


def sampled(model, groups, sampling=SAMPLING, device=CPU, **options):
    """The completions, and the shape of the tokens of each call."""
    calls = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, tokens: calls.append(tokens[0].shape)):
        sampler = ModelSampler(model, TOKENIZER, LocalRunner(device), **options)
        return sampler.sample(groups, sampling, iter(())), calls


@pytest.mark.parametrize("architecture", ["mistral", "lfm2", "mamba", "openai-gpt"])
def test_completions_are_those_of_single_rows_however_they_are_batched(architecture):
    model, groups = model_of(architecture), groups_of(9, 1, 4)
    model.generation_config = GenerationConfig(do_sample=True, top_k=1, repetition_penalty=9.0, min_new_tokens=12)
    expected = one_by_one(copy.deepcopy(model), TOKENIZER, groups, SAMPLING)
    assert {one.is_truncated for group in expected for one in group} == {True, False}
    for cache_tokens in ("auto", 50, 1):
        assert sampled(model, groups, cache_tokens=cache_tokens)[0] == expected


def test_a_prompt_is_read_once_and_a_row_leaves_when_it_ends():
    completions, calls = sampled(model_of("llama"), groups_of(9, 1, 4))
    lengths = [len(one.tokens) for group in completions for one in group]
    assert calls == [(1, 14), *((sum(length > step for length in lengths), 1) for step in range(1, max(lengths)))]


@pytest.mark.parametrize(("architecture", "rows"), [("llama", 5), ("lfm2", 3)])
def test_a_batch_holds_no_more_tokens_than_it_may(architecture, rows):
    """A shared prompt counts once."""
    _, calls = sampled(model_of(architecture), groups_of(10, generations=8), Sampling(12, []), cache_tokens=75)
    assert max(shape[0] for shape in calls) == rows


def test_a_completion_ends_at_the_models_last_position():
    model = model_of("gpt2", settings={"n_positions": 12})
    completions, _ = sampled(model, groups_of(9, 3, 12, generations=1), Sampling(8, []))
    assert [(len(one.tokens), one.is_truncated) for (one,) in completions] == [(3, True), (8, True), (0, True)]


@pytest.mark.parametrize(("architecture", "kind"), [("phi3", "longrope"), ("llama", "dynamic")])
def test_a_row_that_outgrows_its_rotary_frequencies_gets_the_new_ones(architecture, kind):
    model, groups = test_rope.model_of(architecture, kind), groups_of(12, 3, 16, 19, 15, generations=2)
    sampling = Sampling(8, [], temperature=0.3)
    expected = one_by_one(copy.deepcopy(model), TOKENIZER, groups, sampling)
    for _ in range(2):
        assert sampled(model, groups, sampling)[0] == expected


def test_remote_code_samples_without_a_cache(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(remote_code.save_model(tmp_path), trust_remote_code=True)
    groups = groups_of(5, 2)
    assert sampled(model, groups)[0] == one_by_one(model, TOKENIZER, groups, SAMPLING)


def test_logits_that_are_not_finite_are_an_error():
    model = model_of("llama")
    model.model.norm.weight[3] = torch.nan
    with pytest.raises(ZlaunchError, match="logits are not finite"):
        sampled(model, groups_of(5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, sweeps.sweep({"use_dora": True})], ids=["lora", "dora"])
@torch.no_grad()
def test_lean_layers_compute_what_pefts_do_and_leave_no_trace(dtype, options):
    config = peft.LoraConfig(
        r=3, lora_alpha=7, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options
    )
    model = peft.get_peft_model(model_of("qwen2", dtype=dtype), config, autocast_adapter_dtype=False).eval()
    tokens = torch.tensor(rows_of(5, 5))
    expected = model(tokens).logits
    fuse_loras(model)
    forwards = [vars(module).get("forward") for module in model.modules()]
    with lean_layers(model, packs=packed_bytes(model, dtype, CPU) > 0):
        actual = model(tokens).logits
    assert (actual - expected).norm() < (1e-5 if dtype == torch.float32 else 0.05) * expected.norm()
    assert forwards == [vars(module).get("forward") for module in model.modules()]


class OwnCopy:
    """A sampler such as a server would be. It knows the base model's files, and the stream of trained weights."""

    def __init__(self, folder, lora):
        self.model = AutoModelForCausalLM.from_pretrained(folder)
        module = peft.get_peft_model(self.model, lora) if lora else self.model
        self.root = torch.nn.ModuleDict({COMPONENT: module}).eval()

    def sample(self, groups, sampling, weights):
        for name, tensor in weights:
            self.root.get_parameter(name).data.copy_(tensor)
        return one_by_one(self.model, TOKENIZER, groups, sampling)


def train_with_both(own, log, run):
    class Both(ModelSampler):
        def sample(self, groups, sampling, weights):
            completions = super().sample(groups, sampling, iter(()))
            assert completions == own.sample(groups, sampling, weights)
            if self._runner.rank == 0:
                with log.open("a") as file:
                    print(completions != untrained.sample(groups, sampling, iter(())), file=file)
            return completions

    untrained = copy.deepcopy(own := OwnCopy(*own))
    on_policy.ModelSampler = Both
    train_rank(run)


def assert_a_copy_samples_the_same(tmp_path, architecture, lora, ranks, *overrides, **settings):
    model = grpo.save_model(tmp_path / "model", architecture, **settings)
    sections = {"lora": {"rank": 2, "alpha": 16, "targets": ["q_proj", "v_proj"]}} if lora else {}
    rows = [row | {"kind": "plain"} for row in grpo.PROMPTS]
    spec = grpo.write_spec(tmp_path, model, ranks, rows, train={"steps": 3, "learning_rate": 0.5}, **sections)
    config = lora and peft.LoraConfig(r=2, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    jobs.forked(spec, *overrides, work=partial(train_with_both, (model, config), tmp_path / "log"))
    differs_from_the_base = (tmp_path / "log").read_text().split()
    assert (differs_from_the_base[0], differs_from_the_base[-1]) == ("False", "True")


IN_STEP = "zero.gather_for_generation=false"
RANKS = {
    "a rank has nothing to do": ("llama", False, 3, IN_STEP, "train.batch_size=1", "grpo.generations=2"),
    "gathered once": ("llama", True, 2, "zero.gather_for_generation=true"),
    "unequal batches": ("lfm2", True, 3, IN_STEP, "train.batch_size=2", "train.cache_tokens=100"),
    "prefetching": (
        "mixtral",
        False,
        2,
        IN_STEP,
        "zero.deepspeed.stage3_prefetch_bucket_size=9999",
        "train.cache_tokens=70",
    ),
    "states": ("mamba", False, 2, IN_STEP),
    "no cache": ("openai-gpt", False, 2, IN_STEP),
    "stage 2": ("llama", False, 2, "zero.stage=2", "zero.deepspeed={}", "zero.resident=auto"),
}


@pytest.mark.parametrize("case", sweeps.each(list(RANKS), list(RANKS)[:1]))
def test_a_sampler_that_is_fed_the_trained_weights_gives_the_completions_of_the_ranks(tmp_path, case):
    assert_a_copy_samples_the_same(tmp_path, *RANKS[case])


ADAPTERS = {
    "dora": "lora.method=dora lora.dropout=0.3",
    "token rows": "lora.train_tokens=[a,e] zero.resident=true",
    "also_train": "lora.also_train=[lm_head,norm] lora.rslora=true",
    "ema": "train.ema=0.8 train.gradient_checkpointing=true zero.offload=all",
    "nf4": "model.quantize=nf4 lora.method=dora",
    "int8": "model.quantize=int8 zero.gather_for_generation=false",
    "fp8": "model.quantize=fp8 zero.resident=0.5",
}


@pytest.mark.sweep
@pytest.mark.parametrize("case", ADAPTERS)
def test_the_last_validation_samples_what_the_exported_adapter_does_in_peft(tmp_path, case):
    base = grpo.save_model(tmp_path / "model")
    rows = [row | {"kind": "plain"} for row in grpo.PROMPTS]
    ranks = 2 if case in ("ema", "int8") else 1
    train = {"steps": 3, "learning_rate": 2}
    spec = grpo.write_spec(tmp_path, base, ranks, rows, train=train, lora={"rank": 2, "alpha": 16})
    jobs.forked(spec, f"data.eval={tmp_path}/held.jsonl", *ADAPTERS[case].split())

    if "quantize" in ADAPTERS[case]:
        base = quantized.save_rounded(base, tmp_path / "rounded", case)
    prompts = [TOKENIZER.apply_chat_template(row["prompt"], add_generation_prompt=True) for row in grpo.HELD_OUT]
    groups = [Group(one["input_ids"], grpo.SETTINGS["generations"], (0, 0, row)) for row, one in enumerate(prompts)]
    sampling = Sampling(grpo.SETTINGS["max_new_tokens"], [*grpo.STOPS, TOKENIZER.convert_tokens_to_ids("<|end|>")])
    trained, untrained = (
        [[one.tokens for one in group] for group in one_by_one(model, TOKENIZER, groups, sampling)]
        for model in (oracle.load(tmp_path / "run/model", base), oracle.load(base))
    )
    recorded = grpo.completions(tmp_path)
    assert [recorded[0, row["number"]] for row in grpo.HELD_OUT] == trained != untrained


def with_trouble_in_step_two(trouble, run):
    """Rank 1 meets it after its first token. Its rollout would then go on for longer than the test waits."""
    draw, sample = model_sampler.TokenChoice.__call__, ModelSampler.sample

    def troubled(*arguments):
        if trouble == "error":
            raise ZlaunchError("Rank 1 is in trouble.")
        model_sampler.TokenChoice.__call__ = lambda *_: time.sleep(10 * jobs.TIMEOUT)
        os.kill(os.getpid(), signal.SIGTERM)
        return draw(*arguments)

    def sampling(self, groups, *arguments):
        if groups[0].key[1] == 2 and self._runner.rank == 1:
            model_sampler.TokenChoice.__call__ = troubled
        return sample(self, groups, *arguments)

    model_sampler.CHECK_IN_SECONDS = 0
    ModelSampler.sample = sampling
    train_rank(run)


def assert_trouble_costs_no_step(tmp_path, trouble, *overrides):
    spec = grpo.write_spec(tmp_path, grpo.save_model(tmp_path / "model"), train={"steps": 2})
    error = jobs.failure(spec, *overrides, work=partial(with_trouble_in_step_two, trouble))
    assert isinstance(error, Stopped) if trouble == "signal" else "in trouble" in str(error)
    assert jobs.forked(spec, *overrides).summary["resumed_from"] == 1


@pytest.mark.sweep
@pytest.mark.parametrize(("trouble", "gathers"), [("signal", True), ("signal", False), ("error", True)])
def test_a_signal_or_an_error_on_one_rank_ends_a_rollout_and_saves_the_last_step(tmp_path, trouble, gathers):
    assert_trouble_costs_no_step(tmp_path, trouble, f"zero.gather_for_generation={gathers}")


@pytest.mark.gpu
@pytest.mark.sweep
def test_so_does_an_error_on_one_of_two_gpus(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_trouble_costs_no_step(tmp_path, "error", "launch.device=cuda", "zero.deepspeed=null")


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["mistral", "lfm2"])
def test_a_gpu_gives_the_same_completions_though_it_sees_late_that_a_row_has_ended(architecture):
    model, groups = model_of(architecture), groups_of(9, 1, 4)
    sampling = SAMPLING._replace(max_new_tokens=20)
    expected = one_by_one(model, TOKENIZER, groups, sampling)
    assert sampled(model.cuda(), groups, sampling, torch.device("cuda", 0))[0] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "minicpm3", "mixtral", "lfm2", "openai-gpt"])
@pytest.mark.parametrize("share", [1, 0.3])
def test_the_plan_counts_what_a_gpu_holds(architecture, share):
    model = model_of(architecture, settings={"head_dim": 16} if architecture == "llama" else None).cuda()
    spec = SimpleNamespace(train=SimpleNamespace(precision="fp32"), launch=SimpleNamespace(device="cuda"))
    sizes = generation_sizes(model, spec, 60, 24, prompts=4, generations=4)
    tokens = int(share * sizes.tokens)
    run = partial(sampled, model, sampling=Sampling(24, [], top_p=0.9), device=model.device, cache_tokens=tokens)
    run(groups_of(2, generations=1))  # A real GPU now has its libraries' workspaces.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run(groups_of(60, 60, 59, 60, generations=4))
    ratio = (sizes.fixed + tokens * sizes.per_token) / (torch.cuda.max_memory_allocated() - before)
    assert 1 <= ratio < 5
