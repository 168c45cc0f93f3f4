"""The doctor's jobs on forked ranks, without the command around them."""

from dataclasses import replace
from unittest.mock import patch

from tests.support import jobs
from zlaunch.doctor import rank, training
from zlaunch.doctor.jobs import exact_job, host_time_jobs, usual_job
from zlaunch.files import write_json
from zlaunch.plan.hardware import Machine


def thin_job(folder, name, layers=2, ranks=2):
    """A job of the host-time benchmark, with few layers and one measured step."""
    machine = Machine.detect()
    usual = usual_job(exact_job(folder, machine, ranks), machine)
    (job,) = (job for job in host_time_jobs(usual, steps=1) if job.name == f"host-{name}")
    return replace(job, shape=job.shape._replace(layers=layers))


def train(job, work=rank.main):
    def run_check(run, device, ranks, orders, _module):
        write_json(rank.orders_file(run), orders)
        jobs.fork_ranks(work, None, run, device, ranks, None)

    with patch.object(training, "run_check", run_check):
        training.train(job)
