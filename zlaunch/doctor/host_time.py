"""Host time: zlaunch's step against a plain loop's, on a model so thin that a step is all Python."""

import json
import math
import statistics
from dataclasses import replace
from typing import NamedTuple

from zlaunch.doctor.jobs import WARM_UP_STEPS, Job
from zlaunch.doctor.results import CheckResult, Figure, judged
from zlaunch.doctor.training import LIMITS, WRONG_RESULTS, Trained, worst_error

STEPS = 20


class Comparison(NamedTuple):
    """The median step of both loops by one meter, and the median ratio of two neighbouring steps."""

    zlaunch: float
    plain: float
    ratio: float


def compare(job: Job, meter: str) -> Comparison:
    """Reads a job that has taken turns. A step counts as on its worst rank.

    The last turn is left out with the warm-up, since a loop that reads its loss a step late has no step in it.
    """
    by_rank = [json.loads(job.usage_file(rank).read_bytes()) for rank in range(job.ranks)]
    ours, theirs = (
        [max(turns[loop][step][meter] for turns in by_rank) for step in range(WARM_UP_STEPS, job.steps - 1)]
        for loop in ("zlaunch", "plain")
    )
    ratios = [one / other for one, other in zip(ours, theirs, strict=True) if other]
    return Comparison(statistics.median(ours), statistics.median(theirs), statistics.median(ratios or [math.nan]))


def differences(job: Job) -> list[Figure]:
    """Shows whether both loops did the same work. In 16 bits they drift apart, so only their first step counts."""
    steps = job.steps if job.precision == "fp32" else 1
    ours = Trained.by_zlaunch(job).metrics[:steps]
    plain = json.loads(job.usage_file(0).read_bytes())["plain"][:steps]
    limits = LIMITS[job.precision]
    return [worst_error("loss", ours, plain, limits.loss), worst_error("grad_norm", ours, plain, limits.grad_norm)]


def host_time(job: Job) -> CheckResult:
    """Judges a job that has taken turns. Too much host time is a note, and a wrong result a failure."""
    step = compare(job, "seconds")
    figures = [
        Figure("zlaunch's step", step.zlaunch, unit="s"),
        Figure("the plain loop's step", step.plain, unit="s"),
        Figure("ratio", step.ratio, unit="x"),
        Figure("the ratio above which this is a note", _target(job), unit="x"),
        *differences(job),
    ]
    model = "FLUX.1's blocks" if job.flux else f"{job.shape.layers} Llama layers"
    method = (
        f"{model} at a width of {job.shape.width}, with one {'small image' if job.flux else 'short row'} a rank. "
        "zlaunch under ZeRO-3 and a data-parallel plain loop with the stock model take turns, a step each. The ratio "
        f"is the median of {job.steps - WARM_UP_STEPS - 1} pairs of steps, each timed until the device is done."
    )
    summary = f"a step takes {1000 * step.zlaunch:.0f} ms, {step.ratio:.2f} x the plain loop's"
    result = judged("Host time", str(job), figures, method, WRONG_RESULTS, summary)
    if result.verdict == "ok" and step.ratio > _target(job):
        fix = "Python may set the pace of small models here. Larger micro-batches hide it."
        return replace(result, verdict="note", fix=fix)
    return result


def _target(job: Job) -> float:
    if job.flux or not job.lora or job.keys:
        return 2
    return 1.15 if job.ranks == 1 else 1.4
