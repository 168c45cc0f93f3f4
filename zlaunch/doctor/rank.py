"""What `doctor --full` starts on each rank of a job: the rank of `zlaunch train`, measured, and killed on request."""

import faulthandler
import json
import os
import signal

from pydantic import TypeAdapter

from zlaunch.doctor.jobs import CHECKPOINT_STEP, LONGEST_LAUNCH_SECONDS, ORDERS, TIMEOUT_SECONDS, Job
from zlaunch.files import write_json
from zlaunch.host import uncollected
from zlaunch.run.folder import RunFolder
from zlaunch.training import rank as train
from zlaunch.training.worker import serve


def main(run: RunFolder) -> None:
    faulthandler.dump_traceback_later(LONGEST_LAUNCH_SECONDS, exit=True)  # a hung NCCL spins, and so is never idle
    orders = json.loads(run.path.with_name(ORDERS).read_bytes())
    job, rank = TypeAdapter(Job).validate_python(orders["job"]), int(os.environ["RANK"])
    with uncollected():
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from zlaunch.doctor.hardware import GpuMeter, cpu_usage
        from zlaunch.zero.group import share_first_gpu

    if job.shares_a_gpu:
        share_first_gpu(TIMEOUT_SECONDS)
    meter = GpuMeter(orders["free"][rank]) if job.is_measured and job.device == "cuda" else None
    is_to_die = rank == job.ranks - 1 and job.kill_order.exists()

    def during_an_update(*_: object) -> None:
        if meter:
            meter.look()
        if is_to_die and run.checkpoint(CHECKPOINT_STEP).exists():
            job.kill_order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(during_an_update)
    train.main(run)
    if job.is_measured:
        write_json(job.usage_file(rank), meter.usage() if meter else cpu_usage())


if __name__ == "__main__":
    serve(main)
