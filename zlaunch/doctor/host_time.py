"""Host time: zlaunch's step against a plain loop's, on a model so thin that a step is all Python."""

import json
import math
import statistics
from typing import NamedTuple

from zlaunch.doctor.jobs import WARM_UP_STEPS, Job
from zlaunch.doctor.results import Figure
from zlaunch.doctor.training import LIMITS, Trained, worst_error


class Comparison(NamedTuple):
    """The median step of both loops by one meter, and the median ratio of two neighbouring steps."""

    zlaunch: float
    plain: float
    ratio: float


def compare(job: Job, meter: str) -> Comparison:
    """Reads a job that has taken turns. A step counts as on its worst rank.

    The last turn is left out with the warm-up, since a loop that reads its loss a step late has no step in it.
    """
    by_rank = [json.loads(job.turns_file(rank).read_bytes()) for rank in range(job.ranks)]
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
    plain = json.loads(job.turns_file(0).read_bytes())["plain"][:steps]
    limits = LIMITS[job.precision]
    return [worst_error("loss", ours, plain, limits.loss), worst_error("grad_norm", ours, plain, limits.grad_norm)]
