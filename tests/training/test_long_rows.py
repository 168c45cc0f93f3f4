"""Whole jobs with tiled MLPs and offloaded activations, against plain loops."""

from functools import partial
from unittest import mock

import pytest

from tests.support import diffusion_oracle, jobs, oracle, pipelines, tiny, wan
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.models import offload, tiling
from zlaunch.training.loop import train_rank

# A tile has 40 tokens, or 64 for experts. The ranks run different numbers of them, and in some passes none.
ROWS = [
    {"prompt": "fox?", "completion": ("red hen ate 7 " * 20)[at : at + length]}
    for at, length in enumerate([170, 9, 75, 130, 66, 201, 3])
]
BATCHES = [ROWS[:4], ROWS[4:]]
TILED, OFFLOADED = "train.tiled_mlp=true", "zero.offload_activations=true"
CHECKPOINTED = "train.gradient_checkpointing=true"
ON_GPUS = "launch.device=cuda train.precision=fp32 zero.deepspeed=null"
PEFT = {"r": 3, "lora_alpha": 6}


def train_and_watch(offloads, run):
    with (
        mock.patch.object(tiling, "_Tiles", wraps=tiling._Tiles) as tiled,
        mock.patch.object(offload, "_Saved", wraps=offload._Saved) as offloaded,
    ):
        train_rank(run)
    assert tiled.called
    assert offloaded.called == offloads


def trained(spec, overrides):
    work = partial(train_and_watch, OFFLOADED in overrides and "cuda" in overrides)
    return jobs.forked(spec, TILED, *overrides.split(), work=work)


@pytest.fixture
def data(tmp_path):
    return tiny.save_rows(tmp_path / "rows.jsonl", ROWS)


def on_gpus(lora, overrides, *marks):
    return pytest.param(lora, f"{ON_GPUS} {overrides}", marks=[pytest.mark.gpu, *marks])


@pytest.mark.parametrize(
    ("lora", "overrides"),
    [
        (None, f"launch.processes=3 train.micro_batch_size=1 {OFFLOADED}"),  # which does nothing on a CPU
        sweep(PEFT, "lora.rank=3 train.packing=false"),
        sweep(PEFT | {"use_dora": True}, f"lora.rank=3 lora.method=dora {CHECKPOINTED} zero.resident=true"),
        sweep(None, "zero.stage=2 zero.resident=auto"),
        sweep(None, f"zero.sequence_parallel=2 {CHECKPOINTED}"),
        on_gpus(None, f"{OFFLOADED} train.micro_batch_size=1"),
        on_gpus(PEFT, f"lora.rank=3 {OFFLOADED} zero.sequence_parallel=2 zero.offload=all", pytest.mark.sweep),
    ],
    ids=str,
)
def test_a_language_model_equals_the_plain_loop(tmp_path, llama, data, lora, overrides):
    job = trained(jobs.write_spec(tmp_path, llama, data), overrides)

    expected = oracle.train(llama, BATCHES, [0.1] * 2, 1, lora)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    oracle.assert_same_weights(oracle.load(job.output / "model", lora and llama), expected.model)


@pytest.mark.sweep
def test_tiled_experts_are_balanced_as_whole_ones(tmp_path, data):
    base = tiny.save_model(tmp_path / "base", "qwen3_moe", initializer_range=0.1)
    job = trained(jobs.write_spec(tmp_path, base, data), f"train.router_aux_loss=0.5 {CHECKPOINTED}")

    expected = oracle.train(base, BATCHES, [0.1] * 2, 1, balancing=0.5)
    assert job.column("aux_loss") == pytest.approx(expected.aux_losses, rel=1e-5)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model)


@pytest.mark.sweep
def test_quantized_experts_and_mlps_under_a_lora(tmp_path, data):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "head_dim": 32}
    base = tiny.save_model(tmp_path / "base", "qwen2_moe", num_hidden_layers=2, initializer_range=0.1, **sizes)
    spec = jobs.write_spec(tmp_path, base, data, model_keys={"quantize": "int8"}, lora={"rank": 3})
    job = trained(spec, "")
    whole = jobs.forked(spec, "train.tiled_mlp=false", f"output={tmp_path / 'whole'}")

    assert job.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=1e-5)
    oracle.assert_same_weights(*(oracle.load(one.output / "model", base) for one in (job, whole)))


@pytest.mark.gpu
@pytest.mark.sweep
def test_a_video_model_equals_the_plain_loop(tmp_path, monkeypatch):
    wan.mend_prompt_cleaning(monkeypatch)
    base, rows = wan.save(tmp_path / "base", "wan21"), wan.save_clips(tmp_path / "data", "wan21", count=5)
    spec = wan.write_spec(tmp_path, base, tmp_path / "data", train={"steps": 2, "batch_size": 3})
    job = jobs.forked(spec, TILED, OFFLOADED, *ON_GPUS.split(), work=train_in_small_tiles)

    loop = diffusion_oracle.Loop(pipelines.load(base), wan.loss(), rows).train(
        [[0, 1, 2], [3, 4]], {"transformer": 0.1}
    )
    assert job.column("loss") == pytest.approx(loop.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(loop.norms, rel=1e-4)


def train_in_small_tiles(run):
    with mock.patch.object(tiling.TiledLayer, "rows_of_a_tile", lambda _layer, _hidden: 5):
        train_and_watch(True, run)


@pytest.mark.gpu
@pytest.mark.sweep
@pytest.mark.parametrize("family", ["chroma", "lumina2", "flux", "sdxl"])
def test_image_models_train_as_without(tmp_path, pipeline_of, images, family):
    """The first two have checkpointing of zlaunch's own. FLUX's blocks take views of one tensor."""
    spec = pipelines.write_spec(tmp_path, pipeline_of(family), images, train={"steps": 2})
    job = jobs.forked(spec, TILED, OFFLOADED, *ON_GPUS.split(), work=train_in_small_tiles)
    plain = jobs.forked(spec, *ON_GPUS.split(), f"output={tmp_path / 'plain'}")

    assert job.column("loss") == pytest.approx(plain.column("loss"), rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=1e-4)


def test_a_model_with_no_mlp_to_tile_is_refused(tmp_path, data):
    with pytest.raises(UsageError, match="no MLP that is known"):
        jobs.prepared(jobs.write_spec(tmp_path, tiny.save_model(tmp_path / "opt", "opt"), data), TILED)
