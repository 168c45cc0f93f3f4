"""The activations of one clip on a rank: python -m benchmarks.split_clips

It needs 4 GPUs, which may be simulated. A LoRA trains in bf16, with gradient checkpointing, on a Wan with the depth and
proportions of the 14B at a 40th of its width. Activations are the most that a step allocates beyond what the rank
holds between steps.
"""

import tempfile
from pathlib import Path

import torch

from tests.support import clips, jobs, wan
from zlaunch.cache import caching_in
from zlaunch.doctor.turns import after_each_step
from zlaunch.run.folder import RunFolder
from zlaunch.training.loop import train_rank

MINIATURE = {"num_attention_heads": 4, "attention_head_dim": 32, "ffn_dim": 345, "num_layers": 40}
SIDE, FRAMES = 128, 29  # 2,048 tokens
OFFLOADED = "zero.offload_activations=true"
JOBS = [(1, []), (2, []), (4, []), (4, [OFFLOADED])]


def write_spec(scratch: Path) -> Path:
    pipeline = wan.wan21()
    pipeline.transformer = type(pipeline.transformer).from_config({**pipeline.transformer.config, **MINIATURE})
    pipeline.save_pretrained(scratch / "model")
    clips.write_clip(scratch / "clips/fox.mp4", clips.random_frames(FRAMES, (SIDE, SIDE), 0))
    data = {"resolution": SIDE, "frames": FRAMES, "prompt": "a fox"}
    train = {"batch_size": 1, "precision": "bf16", "gradient_checkpointing": True}
    return wan.write_spec(scratch, scratch / "model", scratch / "clips", 1, data, train, lora={"rank": 4})


def measuring(run: RunFolder) -> None:
    rises = []

    def measure() -> None:
        rises.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    with after_each_step(measure):
        train_rank(run)
    (run.path / f"activations-{torch.cuda.current_device()}").write_text(str(max(rises[1:])))  # The first has loading.


def activation_bytes(spec: Path, ranks: int, overrides: list[str]) -> int:
    output = tempfile.mkdtemp(dir=spec.parent)
    keys = [f"output={output}", "launch.device=cuda", f"launch.processes={ranks}", f"zero.sequence_parallel={ranks}"]
    job = jobs.forked(spec, *keys, "zero.resident=true", "zero.deepspeed=null", *overrides, work=measuring)
    return max(int(file.read_text()) for file in job.output.glob("activations-*"))


if __name__ == "__main__":
    print("| Ranks that share the clip | Settings | Activations on a rank | Ratio |")
    print("|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch, caching_in(Path(scratch, "cache")):
        spec = write_spec(Path(scratch))
        found = []
        for ranks, overrides in JOBS:
            found.append(activation_bytes(spec, ranks, overrides))
            cells = [str(ranks), " ".join(overrides), f"{found[-1] / 1e6:.1f} MB", f"{found[-1] / found[0]:.2f}"]
            print("|", " | ".join(cells), "|", flush=True)
