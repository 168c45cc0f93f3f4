"""`zlaunch plan` for video models on their published shapes."""

import io
import json

import pytest

from benchmarks.long_rows import OFF
from benchmarks.video_fits import write_spec
from tests.diffusion.test_datasets import task_of
from tests.support import clips, full_size, wan
from zlaunch.job.plan import Planner
from zlaunch.plan.forecast import changes_for
from zlaunch.plan.workload import Workload
from zlaunch.ui.plan import show

TOKENS, WIDTH, BLOCKS = 21 * 30 * 52, 5120, 40  # of 81 frames at 832x480


@pytest.mark.sweep
def test_a_lora_of_81_frames_is_traced_and_its_remedies_know_frames(tmp_path):
    forecast = Planner(write_spec(tmp_path), ["lora.rank=16", "train.batch_size=2", *OFF], "2x48GB").forecast()
    show(forecast, [], out := io.StringIO())

    # Each block keeps its input. The scores of one block's attention would be 87 GB.
    inputs = BLOCKS * TOKENS * WIDTH * 2
    assert inputs < forecast.memory.rank["activations"] < 2.2 * inputs
    assert forecast.memory.rank["weights"] == pytest.approx(2 * 14.37e9 * 2 / 2 + 127e6 * 4, rel=0.01)
    assert "for 1 clip of 832x480 and 81 frames, checkpointed" in out.getvalue()
    assert "fp32   whole on each rank" in out.getvalue()
    assert forecast.memory.host["pixels"] == 2 * 4 * 81 * 832 * 480 * 3 * 4  # four clips on each rank, in fp32
    assert "pixels read ahead" in out.getvalue()
    assert "zero.sequence_parallel=auto" in {key for remedy in forecast.remedies for key in remedy.overrides}
    tried = {
        change.override
        for change in changes_for(forecast.spec_file.spec, forecast.plan.spec, Workload.of(forecast.task))
    }
    assert {"data.frames=57", "data.frames=41", "data.frames=17", "eval.frames=41", "model.quantize=fp8"} <= tried


@pytest.mark.parametrize(
    ("override", "smaller"),
    [
        ("eval.size=null", ["576x320", "384x192"]),
        ("eval.size=480x832", ["320x576", "192x384"]),
        ("eval.prompts=[{prompt: fox, size: 832x480}]", []),
    ],
)
def test_smaller_samples_keep_the_shape_of_the_clips(tmp_path, override, smaller):
    base = wan.save(tmp_path / "base", "wan21")
    config = base / "transformer" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_max_seq_len": 128}))
    clips.write_clip(tmp_path / "data" / "a.mp4", clips.random_frames(5, (52, 30)))
    keys = {"resolution": 640, "frames": 5, "prompt": "a fox"}
    task = task_of(wan.write_spec(tmp_path, base, tmp_path / "data", 1, keys, eval={"prompts": ["fox"]}), override)

    changes = changes_for(task.spec, task.spec, Workload.of(task))

    assert [one.override for one in changes if one.key == "eval.size"] == [f"eval.size={size}" for size in smaller]


@pytest.mark.sweep
def test_hunyuan_fills_its_cache_in_a_few_gigabytes(tmp_path):
    """For whole frames, the mask of its VAE's attention alone would be over 6 GB."""
    base = full_size.save_pipeline(tmp_path / "hunyuan", "hunyuan_video")
    settings = [f"model={base}", "data.fps=16", "lora.rank=16", "train.batch_size=2"]
    activations = Planner(write_spec(tmp_path), settings, "2x80GB").forecast().task.activations

    assert not activations.guessed
    assert 1e9 < activations.encoding["vae"] < 5e9
