"""The activation memory of a rank when one long row is split over the GPUs, against that of one GPU alone."""

import json

from zlaunch.doctor.jobs import Job
from zlaunch.doctor.results import CheckResult, Figure, judged
from zlaunch.doctor.training import LIMITS, WRONG_RESULTS, Trained, worst_error

# A checkpointed token takes about an eighth of the memory of one that is not, unless attention keeps its scores.
LONGER_WHEN_CHECKPOINTED = 8


def length_for(lora: Job) -> int:
    """A long row that has room wherever a micro-batch of the measured LoRA has."""
    has_flash_attention = lora.precision == "bf16"
    return lora.shape.length * (lora.micro_batch_size * LONGER_WHEN_CHECKPOINTED if has_flash_attention else 2)


def activation_bytes(job: Job) -> int:
    """The worst rank's, for a job of `long_row_jobs` that has been trained."""
    return max(json.loads(job.usage_file(rank).read_bytes()) for rank in range(job.ranks))


def long_row(whole: Job, split: Job) -> CheckResult:
    ratio = activation_bytes(split) / activation_bytes(whole)
    found, wanted = (Trained.by_zlaunch(job).metrics[:1] for job in (split, whole))
    limits = LIMITS[split.precision]
    figures = [
        Figure("activations on one GPU", activation_bytes(whole), unit="B"),
        Figure(f"on each of {split.ranks}", activation_bytes(split), unit="B"),
        Figure("ratio", ratio, unit="x"),
        worst_error("loss", found, wanted, limits.loss),
        worst_error("grad_norm", found, wanted, limits.grad_norm),
    ]
    method = (
        f"A {whole}, and the same with the row split. Activations are the most that a step allocates beyond what the "
        "rank holds between steps. The errors are those of the first split step, against the whole one."
    )
    subject = f"{split.shape.length:,} tokens over {split.ranks} GPUs"
    summary = f"a rank's activations are {ratio:.2f} x those of one GPU alone"
    return judged("Long row", subject, figures, method, WRONG_RESULTS, summary)
