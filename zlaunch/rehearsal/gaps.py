"""What a rehearsal of this spec can't show."""

from collections.abc import Iterator
from pathlib import Path

from zlaunch.errors import some_of
from zlaunch.rehearsal.miniature import Miniature
from zlaunch.rehearsal.settings import RANKS, STEPS
from zlaunch.run_folder import RunFolder
from zlaunch.screen.text import plural
from zlaunch.spec import Spec

# The keys whose change is only listed. The others have a line of their own.
_LISTED = (
    "data.resolution", "data.prior.count", "lora.targets", "lora.also_train", "train.batch_size", "train.warmup_steps",
    "train.gradient_checkpointing", "zero.resident", "eval.inference_steps",
)  # fmt: skip


def gaps(asked: Spec, resolved: Spec, miniature: Miniature) -> Iterator[str]:
    """`resolved` has what the full-size task filled in."""
    launch, precision = asked.launch, asked.train.precision
    yield "The real weights: their download, their values, and how the loss falls."
    if Path(asked.model.path).is_file():
        yield f"Converting {asked.model.path}."
    yield "GPU memory, speed and disk space. `zlaunch plan` estimates the memory and the disk."
    yield "CUDA kernels and NCCL. Run `zlaunch doctor` on the machine that will train."
    if precision != "fp32":
        yield f"{'bf16 or fp16, which a GPU would use' if precision == 'auto' else precision}: it ran in fp32."
    if asked.train.liger is True:
        yield "Liger's kernels (train.liger), which need a GPU."
    if asked.model.quantize:
        yield "bitsandbytes on a GPU (model.quantize): its CPU code packed the weights."
    if asked.zero.offload != "none":
        yield "Moving tensors between the GPUs and the host (zero.offload): here, both are the same memory."
    if launch.nodes not in ("auto", 1):
        yield f"The {launch.nodes} machines, their network and their shared `output`."
    if launch.processes not in ("auto", RANKS):
        yield f"{plural(int(launch.processes), 'rank')} on a machine: it ran on {RANKS}."
    if asked.lora and asked.lora.init:
        yield f"The values in {asked.lora.init} (lora.init). A new LoRA of its shape trained in their place."
    if asked.checkpoint.every == "never":
        yield "Checkpoints and resuming, since checkpoint.every is never."
    if not asked.data.eval:
        yield "The validation loss, since there is no data.eval."
    if not asked.eval.prompts:
        yield "Samples, since there are no eval.prompts."
    if asked.report_to:
        yield f"Logging to {', '.join(asked.report_to)} (report_to)."
    if miniature.left_out:
        yield f"The pipeline's {' and '.join(miniature.left_out)}, which training never runs."
    yield _of_the_output(RunFolder(Path(asked.output)))
    values = ((key, _at(resolved, key), _at(miniature.spec, key)) for key in _LISTED)
    changes = [f"{key}={_shown(now)}" for key, was, now in values if None not in (was, now) and was != now]
    yield f"The job's own size. It ran with {' '.join([f'train.steps={STEPS}', *changes])}."


def _of_the_output(run: RunFolder) -> str:
    if run.is_run:
        return f"Continuing the run that {run.path} holds."
    if present := run.contents():
        return f"Writing to {run.path}. It holds other files ({some_of(present, 3)}), so `train` would refuse it."
    return f"Writing to {run.path}."


def _at(section: object, key: str) -> object:
    for name in key.split("."):
        section = getattr(section, name, None)
    return section


def _shown(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else str(value).lower()
