"""The work of `zlaunch doctor --full`: real jobs with random weights, each beside its reference."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from zlaunch.commands.unattended import train_unattended
from zlaunch.doctor import comparisons
from zlaunch.doctor.comparisons import Trained
from zlaunch.doctor.crashes import crashed
from zlaunch.doctor.finding import Finding
from zlaunch.doctor.job_files import write_job
from zlaunch.doctor.jobs import ORDERS, Job, exact_job, measured_jobs, usual_job
from zlaunch.doctor.kernels import KERNELS
from zlaunch.doctor.plain_loop import Metrics
from zlaunch.doctor.ranks import run_check
from zlaunch.doctor.references import PLAIN_LOOP, Errand, answers
from zlaunch.doctor.usage import Usage
from zlaunch.errors import ZlaunchError
from zlaunch.plan.hardware import Machine
from zlaunch.plan.plan import Plan
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder, write_json

RANK = "zlaunch.commands.doctor_rank"
_ONE_PROCESS_ONLY = re.compile("busy or unavailable")  # CUDA's words, in exclusive mode
_JOB_FIX = "Real jobs would probably fail in the same way."


class NoReference(ZlaunchError):
    """What a check compares with has failed, and has a finding of its own."""


class FullCheck:
    def __init__(self, machine: Machine, ranks: int, scratch: Path, progress: Progress) -> None:
        self._machine = machine
        self._progress = progress
        self._exact = exact_job(scratch, machine, ranks)
        self._usual = usual_job(self._exact, machine)
        self._measured = measured_jobs(self._usual, machine, shutil.disk_usage(scratch).free)
        self._plain: dict[Job, Metrics] = {}
        self._plans: dict[Job, Plan] = {}

    def findings(self) -> Iterator[Finding]:
        exact, usual = self._exact, self._usual
        yield from self._references()
        for job in (exact, usual):
            yield from self._checked("Parity", job, partial(self._parity, "Parity", job, job))
        if self._machine.gpus and exact.ranks == 1:
            shared = replace(exact, name="shared", ranks=2, shares_a_gpu=True)
            yield from self._checked("Two ranks", shared, partial(self._parity, "Two ranks", shared, exact))
        killed = replace(exact, name="killed", is_killed=True)
        yield from self._checked("Resume", killed, partial(self._resume, killed))
        for job in self._measured:
            yield from self._checked("Training", job, partial(self._measure, job))
            shutil.rmtree(job.folder, ignore_errors=True)  # for the next one's export
        if not self._machine.gpus:
            yield Finding("Offload", "it needs a GPU", "skip")

    def _references(self) -> Iterator[Finding]:
        """The kernels and the plain loops, which share a launch."""
        errands = []
        self._progress.stage("Writing models with random weights")
        for job in (self._exact, self._usual, *self._measured):
            try:
                write_job(job)
                errands.append(Errand(PLAIN_LOOP, job))
            except Exception as error:
                yield crashed("Plain loop", f"writing a {job} failed", error, "See that TMPDIR has room.")
        # Last, since they steer attention for the whole process as zlaunch does.
        errands += [Errand(name, self._measured[0]) for name in KERNELS]
        for errand, answer in zip(errands, answers(errands, self._progress), strict=True):
            if answer.error:
                if errand.name == PLAIN_LOOP:
                    fix = "That is stock PyTorch, so look to the install, the driver or the GPU."
                    yield crashed("Plain loop", f"{errand.job} failed", answer.error, fix, answer.run)
                else:
                    yield crashed(errand.name, "the check crashed", answer.error, KERNELS[errand.name].fix, answer.run)
            elif errand.name == PLAIN_LOOP:
                self._plain[errand.job] = answer.values[0]
            else:
                yield comparisons.kernel(errand.name, answer.values)

    def _checked(self, topic: str, job: Job, check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
        """Whatever goes wrong in a check becomes its finding."""
        try:
            yield from check()
        except NoReference as missing:
            yield Finding(topic, f"{job}: it ran, and {missing}", "skip")
        except Exception as error:
            if job.shares_a_gpu and _ONE_PROCESS_ONLY.search(str(error)):
                yield Finding(topic, "the GPU is in exclusive mode, and takes only one process", "skip")
            else:
                yield crashed(topic, f"{job} failed", error, _JOB_FIX, job.run)

    def _parity(self, topic: str, job: Job, plain: Job) -> Iterator[Finding]:
        self._train(job)
        yield comparisons.parity(topic, job, Trained(self._plain_metrics(plain), plain.plain_result))

    def _resume(self, job: Job) -> Iterator[Finding]:
        job.folder.mkdir()
        job.kill_order.touch()
        try:
            self._train(job, "To be killed")
        except ZlaunchError:
            if job.kill_order.exists():  # it failed by itself
                raise
        else:
            raise ZlaunchError("The run ended well, although a rank was to be killed.")
        self._train(job, "Resuming")
        if self._exact not in self._plans:
            raise NoReference("the unbroken run to compare it with did not")
        yield comparisons.resume(job, Trained.by_zlaunch(self._exact))

    def _measure(self, job: Job) -> Iterator[Finding]:
        planned = self._train(job).memory
        assert planned
        usages = [Usage(*json.loads(job.usage_file(rank).read_bytes())) for rank in range(job.ranks)]
        yield comparisons.memory(job, planned, usages)
        plain = self._plain_metrics(job)
        yield comparisons.first_steps(job, plain)
        if not job.offload:
            yield comparisons.speed(job, plain)

    def _plain_metrics(self, job: Job) -> Metrics:
        if job not in self._plain:
            raise NoReference("the plain loop to compare it with did not")
        return self._plain[job]

    def _train(self, job: Job, doing: str = "Training") -> Plan:
        self._progress.stage(f"{doing}: {job}")
        write_job(job)
        machine = Machine.detect()
        if job.shares_a_gpu:
            machine = replace(machine, gpus=job.ranks, gpu_memory=machine.gpu_free[0] // job.ranks)

        def launch(_module: str, run: RunFolder, device: str, ranks: int, _log: Progress) -> None:
            orders = {"job": TypeAdapter(Job).dump_python(job, mode="json"), "free": machine.gpu_free}
            write_json(job.folder / ORDERS, orders)
            run_check(RANK, run, device, ranks)

        plan = self._plans[job] = train_unattended(job.spec_file, job.run, job.folder / "log", launch, machine)
        return plan
