"""The plan against the exact peak of a job's tensors. The models have the proportions of published ones."""

import functools
import os
import re
import shutil

import pytest
import torch
import transformers

from tests.support import clips, controlnets, editing, jobs, pipelines, tiny, video_families, vision, wan
from zlaunch.cache import cache_folder
from zlaunch.job.plan import Planner
from zlaunch.plan import workload

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("SIMULATED_GPUS" not in os.environ, reason="a real GPU's peak includes what is no tensor"),
]

DENSE = {
    "hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32,
    "num_hidden_layers": 6, "initializer_range": 0.02,
}  # fmt: skip
EXPERTS = DENSE | {"moe_intermediate_size": 64, "num_local_experts": 16, "num_experts": 16}
LONG = {"max_position_embeddings": 8192}
MODELS = {
    "dense": ("llama", DENSE),
    "wide": ("llama", DENSE | {"hidden_size": 256, "intermediate_size": 1536, "num_hidden_layers": 3}),
    "deep": ("llama", DENSE | {"num_hidden_layers": 16}),
    "long": ("llama", DENSE | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16} | LONG),
    "long_experts": ("qwen3_moe", EXPERTS | {"num_hidden_layers": 2} | LONG),
    "experts": ("qwen3_moe", EXPERTS),
    "window": ("gemma3_text", DENSE | {"sliding_window": 64}),
    "soft_cap": ("gemma2", DENSE | {"sliding_window": 64, "vocab_size": 4000, "num_hidden_layers": 2}),
    "sinks": ("gpt_oss", EXPERTS | {"sliding_window": 64, "intermediate_size": 128, "num_hidden_layers": 2}),
    "vocabulary": ("llama", DENSE | {"vocab_size": 12001, "num_hidden_layers": 3}),
    "tied": ("llama", DENSE | {"vocab_size": 12001, "num_hidden_layers": 3, "tie_word_embeddings": True}),
}
WIDE = {"attention_head_dim": 32, "axes_dims_rope": (8, 12, 12), "num_attention_heads": 2}
DEEP = WIDE | {"num_attention_heads": 4, "num_layers": 4}  # Its weights outweigh its activations.
DEEP_FLUX2 = DEEP | {"axes_dims_rope": (8, 8, 8, 8), "num_single_layers": 8}
WIDE_WAN = {"attention_head_dim": 32, "num_attention_heads": 4, "ffn_dim": 345, "num_layers": 6}
PIPELINES = {
    "sdxl": ("sdxl", {"block_out_channels": (32, 64), "norm_num_groups": 8}),
    "flux": ("flux", WIDE),
    "deep_flux": ("flux", DEEP | {"num_single_layers": 6}),
    "flux_t5": ("flux", {"joint_attention_dim": 256}),
    "qwen_image": (
        "qwen_image",
        {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "num_attention_heads": 12, "num_layers": 8},
    ),
    "klein": ("flux2", DEEP_FLUX2),
    "flux2_dev": ("flux2_dev", DEEP_FLUX2),
    "kontext": ("kontext", WIDE),
    "qwen_edit": ("qwen_2509", {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "num_attention_heads": 4}),
    "wan22": ("wan22", WIDE_WAN),
    "wan22_i2v": ("wan22_i2v", WIDE_WAN),
    "wan22_5b": ("wan22_5b", WIDE_WAN),
    "wan_vae": ("wan21", {}),  # Its VAE outweighs its denoiser.
    "hunyuan_video": ("hunyuan_video", {"num_attention_heads": 8}),
    "ltx": ("ltx", {"num_layers": 4}),
}
BUILDERS = pipelines.EVERY | editing.EDITING | wan.KINDS | video_families.KINDS
FRAMES = 17
LORA, CHECKPOINTED, ONE_GPU = "lora.rank=4", "train.gradient_checkpointing=true", "launch.processes=1"
PARTITIONED, T4 = "zero.resident=false", "train.precision=fp16"
SHORT_CAPTIONS, ADAM_8BIT = "data.max_length=32", "train.optimizer=adamw_8bit"
SMALL_CARD = f"{LORA} {CHECKPOINTED} {ONE_GPU} {SHORT_CAPTIONS} eval.prompts=fox eval.inference_steps=1"
TIGHT, A_SAMPLE = f"{CHECKPOINTED} {PARTITIONED} {SHORT_CAPTIONS}", "eval.prompts=fox eval.inference_steps=2"
CONTROLS = "data.control=CONTROLS"
DISTILL = "task=distill distill.teacher="  # and then one of MODELS, in angle brackets
ATTENTION_LORA = f"{LORA} lora.targets=q_proj,v_proj"
TILED, OFFLOADED = "train.tiled_mlp=true", "zero.offload_activations=true"
ONE_ROW = f"train.batch_size=1 train.steps=2 {PARTITIONED}"
OVER_2, OVER_3, OVER_4 = (f"zero.sequence_parallel={size} launch.processes={size} {ONE_ROW}" for size in (2, 3, 4))
SPLIT_LORA = f"{LORA} {TIGHT} zero.sequence_parallel=2 train.steps=2"
# The model, the tokens in a row or the side of an image, and the overrides.
JOBS = {
    "dense": ("dense", 200, ""),
    "experts": ("experts", 40, f"{ATTENTION_LORA} {PARTITIONED}"),
    "sliding window": ("window", 600, f"{LORA} {CHECKPOINTED} train.micro_batch_size=1"),
    "eager attention": ("sinks", 600, f"{ATTENTION_LORA} {CHECKPOINTED} train.micro_batch_size=1"),
    "large vocabulary": ("vocabulary", 100, f"{LORA} {CHECKPOINTED} {PARTITIONED}"),
    "narrow LoRA targets": ("dense", 200, f"{ATTENTION_LORA} {PARTITIONED}"),
    "optimizer offloaded": ("vocabulary", 16, f"{CHECKPOINTED} {ONE_GPU} zero.offload=optimizer"),
    "all offloaded": ("dense", 200, f"{LORA} {CHECKPOINTED} zero.offload=all"),
    "partly resident": ("deep", 30, f"{LORA} {CHECKPOINTED} zero.resident=0.5"),
    "QLoRA": ("dense", 200, f"{LORA} {CHECKPOINTED} {PARTITIONED} model.quantize=nf4"),
    "DPO": ("dense", 100, f"task=dpo {PARTITIONED}"),
    "vision": ("idefics3", 0, LORA),
    "SDXL": ("sdxl", 64, LORA),
    "FLUX": ("flux", 64, f"{CHECKPOINTED} {PARTITIONED} eval.prompts=fox eval.inference_steps=1"),
    "FLUX QLoRA": ("deep_flux", 32, f"{SMALL_CARD} model.quantize=fp8"),
    "Wan 2.2 LoRA": ("wan22", 64, f"{LORA} {TIGHT} train.batch_size=2"),
    "a long row": ("long", 1500, f"{OVER_2} {CHECKPOINTED} {TILED} {OFFLOADED}"),
}
MORE_JOBS = {
    "split": ("long", 2000, f"{OVER_4} {CHECKPOINTED}"),
    "split, not checkpointed": ("long", 1000, f"{OVER_4} {LORA}"),
    "split unevenly": ("long", 1501, f"{OVER_3} {LORA}"),
    "split unevenly, tiled": ("long", 3001, f"{OVER_3} {LORA} {TILED} {OFFLOADED} {CHECKPOINTED}"),
    "split pairs": ("long", 600, f"{OVER_2} {LORA} {CHECKPOINTED} task=dpo"),
    "split, in two groups": ("long", 600, f"{LORA} {CHECKPOINTED} zero.sequence_parallel=2 launch.processes=4"),
    "split validation rows": ("long", 150, f"{OVER_2} {LORA} {CHECKPOINTED} data.eval=VALIDATION"),
    "split experts": ("long_experts", 1200, f"{OVER_2} {ATTENTION_LORA} {CHECKPOINTED}"),
    "split experts, tiled": ("long_experts", 4500, f"{OVER_2} {ATTENTION_LORA} {CHECKPOINTED} {TILED}"),
    "full experts, tiled": ("long_experts", 2500, f"{ONE_ROW} {CHECKPOINTED} {TILED} {OFFLOADED}"),
    "split clips": ("wan22", 128, SPLIT_LORA),
    "split clips, not checkpointed": ("wan22_5b", 256, f"{OVER_3} {LORA} {SHORT_CAPTIONS}"),
    "split clips, tiled and offloaded": ("wan22", 128, f"{SPLIT_LORA} {TILED} {OFFLOADED}"),
    "split clips, with no cache": ("wan_vae", 32, f"{SPLIT_LORA} data.cache=false"),
    "split clips, with joint attention": ("hunyuan_video", 128, SPLIT_LORA),
    "split images": ("flux", 64, SPLIT_LORA),
    "distilled": ("dense", 200, f"{DISTILL}<deep> {LORA} {CHECKPOINTED} {PARTITIONED}"),
    "distilled, wide teacher": ("dense", 400, f"{DISTILL}<wide> {LORA} {CHECKPOINTED} distill.quantize=nf4"),
    "distilled, large heads": ("tied", 100, f"{DISTILL}<vocabulary> {PARTITIONED} distill.kl=0.5 distill.ce_weight=1"),
    "distilled, frozen head": ("vocabulary", 100, f"{DISTILL}<tied> {LORA} {PARTITIONED}"),
    "tiled": ("long", 1000, f"{ONE_ROW} {LORA} {TILED}"),
    "offloaded activations": ("deep", 600, f"{ONE_ROW} {LORA} {CHECKPOINTED} {OFFLOADED}"),
    "full, checkpointed": ("dense", 30, f"{CHECKPOINTED} {PARTITIONED} train.ema=0.5"),
    "tied": ("tied", 30, f"{CHECKPOINTED} {PARTITIONED}"),
    "full experts": ("experts", 40, f"{CHECKPOINTED} {PARTITIONED}"),
    "LoRA on experts": ("experts", 40, f"{LORA} {PARTITIONED}"),
    "quantized experts": ("experts", 40, f"{ATTENTION_LORA} {PARTITIONED} model.quantize=nf4"),
    "soft cap": ("soft_cap", 300, LORA),
    "padded": ("dense", 400, f"{LORA} train.packing=false"),
    "T4": ("window", 300, f"{LORA} {T4}"),
    "T4, full": ("dense", 16, f"{T4} {CHECKPOINTED} {PARTITIONED} train.packing=false"),
    "fp32": ("dense", 100, f"train.precision=fp32 {PARTITIONED}"),
    "stage 1": ("dense", 100, "zero.stage=1"),
    "stage 2": ("dense", 30, f"zero.stage=2 {CHECKPOINTED}"),
    "stage 2, offloaded": ("vocabulary", 16, f"zero.stage=2 zero.offload=optimizer {CHECKPOINTED}"),
    "full, all offloaded": ("vocabulary", 16, f"{CHECKPOINTED} zero.offload=all train.micro_batch_size=1"),
    "full, partly resident": ("deep", 30, f"{CHECKPOINTED} zero.resident=0.5 train.micro_batch_size=1"),
    "one GPU": ("dense", 200, f"{LORA} {CHECKPOINTED} {ONE_GPU}"),
    "short rows": ("vocabulary", 8, f"{LORA} {CHECKPOINTED} {PARTITIONED}"),
    "long validation rows": ("dense", 30, f"{LORA} {CHECKPOINTED} data.eval=VALIDATION"),
    "sampling": ("dense", 8, f"{LORA} {CHECKPOINTED} eval.prompts=a,b,c,d,e,f eval.max_new_tokens=60"),
    "SDXL, full": ("sdxl", 64, f"{CHECKPOINTED} {PARTITIONED} data.cache=false"),
    "FLUX LoRA": ("flux", 64, LORA),
    "FLUX in nf4": ("deep_flux", 32, f"{LORA} {CHECKPOINTED} {PARTITIONED} {SHORT_CAPTIONS} model.quantize=nf4"),
    "Qwen-Image in nf4": ("qwen_image", 32, f"{SMALL_CARD} model.quantize=nf4"),
    "Qwen-Image, large samples": ("qwen_image", 32, f"{SMALL_CARD} model.quantize=nf4 eval.size=96x96"),
    "klein in fp8": ("klein", 32, f"{SMALL_CARD} model.quantize=fp8"),
    "FLUX.2, 8-bit Adam": ("flux2_dev", 32, f"{CHECKPOINTED} {PARTITIONED} {SHORT_CAPTIONS} {ADAM_8BIT}"),
    "FLUX.2, offloaded": ("flux2_dev", 32, f"{CHECKPOINTED} {PARTITIONED} {SHORT_CAPTIONS} zero.offload=optimizer"),
    "large text encoder": ("flux_t5", 16, f"{LORA} {CHECKPOINTED} {ONE_GPU} {SHORT_CAPTIONS}"),
    "large text encoder, partitioned": ("flux_t5", 16, f"{LORA} {CHECKPOINTED} {SHORT_CAPTIONS} zero.stage=2"),
    "large text encoder in fp8": ("flux_t5", 16, f"{SMALL_CARD} model.quantize=fp8"),
    "Wan 2.2, full": ("wan22", 32, f"{TIGHT} train.batch_size=2"),
    "Wan 2.2, full, offloaded": ("wan22", 64, f"{TIGHT} train.batch_size=2 zero.offload=optimizer"),
    "Wan 2.2 in nf4, with samples": ("wan22", 64, f"{LORA} {TIGHT} {A_SAMPLE} model.quantize=nf4"),
    "Wan 2.2, one denoiser": ("wan22", 32, f"{TIGHT} {A_SAMPLE} train.components=transformer_2"),
    "Wan 2.2 from an image": ("wan22_i2v", 64, f"{LORA} {TIGHT} zero.offload=all data.cache=false"),
    "Wan 2.2 5B": ("wan22_5b", 128, f"{LORA} {TIGHT} train.first_frame=0.5"),
    "video VAE, filling the cache": ("wan_vae", 32, f"{LORA} {TIGHT}"),
    "video VAE, with no cache": ("wan_vae", 32, f"{LORA} {TIGHT} data.cache=false"),
    "video VAE, sampling": ("wan_vae", 32, f"{LORA} {TIGHT} {A_SAMPLE} eval.size=64x64"),
    "HunyuanVideo": ("hunyuan_video", 64, f"{LORA} {TIGHT}"),
    "LTX-Video": ("ltx", 64, f"{LORA} {TIGHT}"),
    "Kontext": ("kontext", 64, f"{LORA} {TIGHT} {CONTROLS}"),
    "Qwen-Image-Edit": ("qwen_edit", 64, f"{LORA} {TIGHT} {CONTROLS}"),
    "SDXL ControlNet": ("sdxl", 64, f"{CHECKPOINTED} {PARTITIONED} {CONTROLS}"),
    "FLUX ControlNet": ("deep_flux", 64, f"{TIGHT} {CONTROLS}"),
}
LOOSER = {
    # A tile is counted as if it were alive at the peak of the rest, such as that of attention or of the logits.
    **dict.fromkeys(["split unevenly, tiled", "split experts, tiled", "full experts, tiled"], 1.6),
    # Weights in flight are counted at the most that DeepSpeed may prefetch, which these jobs do not reach.
    **dict.fromkeys(["full, all offloaded", "short rows", "split images", "large text encoder, partitioned"], 1.45),
}


def save_pipeline(folder, name):
    """With a wider denoiser than the other tests', whose tensors would be smaller than the allocator's blocks."""
    torch.manual_seed(0)
    family, wider = PIPELINES[name]
    pipeline = BUILDERS[family]()
    if name == "flux_t5":
        sizes = {"d_model": 256, "d_ff": 640, "d_kv": 32, "num_heads": 8, "num_layers": 8}
        pipeline.text_encoder_2 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=40, **sizes))
    if name == "wan_vae":
        pipeline.vae = type(pipeline.vae).from_config({**pipeline.vae.config, "base_dim": 24, "dim_mult": [1, 2, 4]})
    for part in ("unet", "transformer", "transformer_2"):
        if denoiser := getattr(pipeline, part, None):
            setattr(pipeline, part, type(denoiser).from_config({**denoiser.config, **wider}))
    pipeline.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        if name in MODELS:
            return tiny.save_model(folder, MODELS[name][0], torch.bfloat16, **MODELS[name][1])
        return save_pipeline(folder, name) if name in PIPELINES else vision.save_model(folder, name, DENSE)

    return saved


def write_job(folder, model_of, model, size, overrides):
    keys = {"checkpoint": {"every": "never"}, "launch": {"device": "cuda"}, "zero": {"resident": "auto"}}
    train = {"optimizer": "adamw", "learning_rate": 1e-4, "steps": 3, "gradient_checkpointing": False}
    if model in PIPELINES and PIPELINES[model][0] in wan.KINDS | video_families.KINDS:
        data = folder / "clips"
        for number in range(4):
            clips.write_clip(data / f"{number}.mp4", clips.random_frames(FRAMES, (size, size), number))
        keys |= {"task": "diffusion", "data_keys": {"resolution": size, "frames": FRAMES, "fps": 16, "prompt": "a fox"}}
    elif model in PIPELINES:
        controlnets.save_pairs(folder, [(size, size)] * 4)
        data = folder / "images"
        keys |= {"task": "diffusion", "data_keys": {"resolution": size}}
    elif model in MODELS:
        pair = {"prompt": "?", "chosen": "a" * size, "rejected": "b" * size}
        rows = [pair if "task=dpo" in overrides else {"text": "a" * (size - number)} for number in range(4)]
        data = tiny.save_rows(folder / "rows.jsonl", rows)
    else:
        data, _ = vision.save_rows(folder)
    validation = tiny.save_rows(folder / "validation.jsonl", [{"text": "b" * 20 * size}] * 2)
    spec = jobs.write_spec(folder, model_of(model), data, train=train, **keys)
    overrides = overrides.replace("VALIDATION", str(validation)).replace("CONTROLS", str(folder / "controls"))
    overrides = re.sub(r"<(\w+)>", lambda name: str(model_of(name[1])), overrides)
    return spec, ["zero.deepspeed=null", *overrides.split()]


@pytest.mark.parametrize("name", [*JOBS, *(pytest.param(name, marks=pytest.mark.sweep) for name in MORE_JOBS)])
def test_the_plan_is_never_too_low_and_at_most_30_percent_too_high(tmp_path, monkeypatch, model_of, name):
    model, size, overrides = (JOBS | MORE_JOBS)[name]
    monkeypatch.setattr(workload, "LEAST_BUCKET", 0)  # as at full size, where a block is larger than that
    monkeypatch.setenv("SIMULATED_GPUS", "4")
    monkeypatch.setenv("SIMULATED_GPU_CAPABILITY", "7.5" if T4 in overrides else "9.0")
    shutil.rmtree(cache_folder() / "encoded", ignore_errors=True)  # With a warm one, no encoder would be loaded.
    spec, overrides = write_job(tmp_path, model_of, model, size, overrides)
    forecast = Planner(spec, overrides).forecast()
    job = jobs.forked(spec, *overrides)

    # The runtime is an allowance for CUDA's context and for fragmentation, which the simulated GPU does not have.
    planned, peak = forecast.memory.peak - forecast.memory.rank["runtime"], job.summary["peak_memory_bytes"]
    print(f"{name}: {planned / 1e6:.2f} MB planned, {peak / 1e6:.2f} MB at the peak: {planned / peak:.2f}")
    assert not forecast.task.activations.guessed
    assert 1.0 <= planned / peak <= LOOSER.get(name, 1.3)


def test_the_plan_goes_by_the_memory_that_is_free(tmp_path, monkeypatch, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, launch={"device": "cuda"})
    monkeypatch.setenv("SIMULATED_GPU_TAKEN_BYTES", "60e9")
    _, plan, said = jobs.prepared(spec)

    assert plan.memory.room == pytest.approx(20e9, abs=2**20)
    assert "Other programs hold 60" in said
