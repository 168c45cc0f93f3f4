"""`zlaunch doctor --full`: trains real jobs with random weights, and judges each against its reference."""

import json
import re
import shutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file

from zlaunch.doctor import host_time, long_rows
from zlaunch.doctor.against_trl import whole_commands
from zlaunch.doctor.hardware import run_check
from zlaunch.doctor.jobs import (
    CHECKPOINT_STEP,
    WARM_UP_STEPS,
    Job,
    exact_job,
    grpo_job,
    host_time_jobs,
    long_row_jobs,
    long_row_parity_job,
    measured_jobs,
    usual_job,
)
from zlaunch.doctor.kernels import KERNELS, relative_error
from zlaunch.doctor.rank import PLAIN_LOOP, Probe, Usage, started_file
from zlaunch.doctor.results import CheckResult, Figure, crashed, judged
from zlaunch.doctor.stock import ADAPTER_FILE, MODEL_FILE, Metrics, write_job
from zlaunch.doctor.training import LIMITS, WRONG_RESULTS, Trained, train, worst_error
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import PROCESS, Memory
from zlaunch.plan.plan import Plan
from zlaunch.progress import Progress
from zlaunch.run.events import tailing_events
from zlaunch.run.folder import RunFolder
from zlaunch.ui.text import plural

WORKSPACES = 128 << 20  # cuBLAS takes its workspaces from torch's allocator, where they look like tensors.
SLOW = 1.5  # times the plain loop's step

_ONE_PROCESS_ONLY = re.compile("busy or unavailable")  # CUDA's words, in exclusive mode
_JOB_FIX = "Real jobs would probably fail in the same way."


class _Answer(NamedTuple):
    values: list[Any]  # each rank's, or none after an error
    error: ZlaunchError | None
    run: RunFolder


class _NoReference(ZlaunchError):
    """What a check compares with has failed, and has a result of its own."""


class FullCheck:
    """Runs the checks of `doctor --full` in turn. One that fails stops no other."""

    def __init__(self, machine: Machine, ranks: int, scratch: Path, progress: Progress) -> None:
        self._machine = machine
        self._progress = progress
        self._exact = exact_job(scratch, machine, ranks)
        self._usual = usual_job(self._exact, machine)
        self._long = long_row_parity_job(self._exact)
        self._grpo = grpo_job(self._exact)
        self._measured = measured_jobs(self._usual, machine, shutil.disk_usage(scratch).free)
        self._plain: dict[Job, Metrics] = {}
        self._plans: dict[Job, Plan] = {}

    def results(self) -> Iterator[CheckResult]:
        exact = self._exact
        yield from self._probes()
        for job in (exact, self._usual, self._long, self._grpo):
            yield from self._checked("Parity", job, partial(self._parity, "Parity", job, job))
        if self._machine.gpus and exact.ranks == 1:
            shared = replace(exact, name="shared", ranks=2, shares_a_gpu=True)
            yield from self._checked("Two ranks", shared, partial(self._parity, "Two ranks", shared, exact))
        compiled = replace(self._usual, name="compiled", keys=(("train.compile", True),))
        yield from self._checked("Compile", compiled, partial(self._compile, compiled))
        killed = replace(exact, name="killed", is_killed=True)
        yield from self._checked("Resume", killed, partial(self._resume, killed))
        for job in self._measured:
            yield from self._checked("Training", job, partial(self._measure, job))
            shutil.rmtree(job.folder, ignore_errors=True)  # The next job's export needs the room.
        if not self._machine.gpus:
            yield CheckResult("Offload", "it needs a GPU", "skip")
        yield from self._ratios()

    def _ratios(self) -> Iterator[CheckResult]:
        """Those of docs/measured.md, on this machine."""
        lora = self._measured[0]
        if self._machine.gpus and lora.ranks > 1:
            whole, split = long_row_jobs(lora, long_rows.length_for(lora))
            yield from self._checked("Long row", whole, partial(self._long_row, whole, split))
        else:
            yield CheckResult("Long row", "measuring what a split row saves needs several GPUs", "skip")
        for job in host_time_jobs(self._usual, host_time.STEPS):
            yield from self._checked("Host time", job, partial(self._host_time, job))
        yield from self._checked("Command", lora, partial(whole_commands, lora, self._progress))

    def _probes(self) -> Iterator[CheckResult]:
        """Checks the kernels and runs the plain loops, in one launch."""
        probes = []
        self._progress.stage("Writing models with random weights")
        for job in (self._exact, self._usual, self._long, self._grpo, *self._measured):
            try:
                write_job(job)
                probes.append(Probe(PLAIN_LOOP, job))
            except Exception as error:
                yield crashed("Plain loop", f"writing a {job} failed", error, "See that TMPDIR has room.")
        # The kernels come last, since they choose attention for the whole process as zlaunch does.
        probes += [Probe(name, self._measured[0]) for name in KERNELS]
        for probe, answer in zip(probes, _run_probes(probes, self._progress), strict=True):
            if answer.error:
                if probe.name == PLAIN_LOOP:
                    fix = "That is stock PyTorch, so look to the install, the driver or the GPU."
                    yield crashed("Plain loop", f"{probe.job} failed", answer.error, fix, answer.run)
                else:
                    yield crashed(probe.name, "the check crashed", answer.error, KERNELS[probe.name].fix, answer.run)
            elif probe.name == PLAIN_LOOP:
                self._plain[probe.job] = answer.values[0]
            else:
                yield kernel(probe.name, answer.values)

    def _checked(self, topic: str, job: Job, check: Callable[[], Iterator[CheckResult]]) -> Iterator[CheckResult]:
        """Runs a check, and turns whatever goes wrong into its result."""
        try:
            yield from check()
        except _NoReference as missing:
            yield CheckResult(topic, f"{job}: it ran, and {missing}", "skip")
        except Exception as error:
            if (job.shares_a_gpu or job.work == "turns") and _ONE_PROCESS_ONLY.search(str(error)):
                yield CheckResult(topic, "the GPU is in exclusive mode, and takes only one process", "skip")
            else:
                yield crashed(topic, f"{job} failed", error, _JOB_FIX, job.run)

    def _parity(self, topic: str, job: Job, plain: Job) -> Iterator[CheckResult]:
        self._train(job)
        yield parity(topic, job, Trained(self._plain_metrics(plain), plain.plain_result))

    def _compile(self, job: Job) -> Iterator[CheckResult]:
        try:
            yield from self._parity("Compile", job, self._usual)
        except UsageError as refusal:
            if refusal.key != "train.compile":
                raise
            yield CheckResult("Compile", str(refusal).partition(". To train")[0], "skip")

    def _resume(self, job: Job) -> Iterator[CheckResult]:
        job.folder.mkdir()
        job.kill_order.touch()
        try:
            self._train(job, "To be killed")
        except ZlaunchError:
            if job.kill_order.exists():  # It failed by itself.
                raise
        else:
            raise ZlaunchError("The run ended well, although a rank was to be killed.")
        self._train(job, "Resuming")
        if self._exact not in self._plans:
            raise _NoReference("the uninterrupted run to compare it with did not")
        yield resume(job, Trained.by_zlaunch(self._exact))

    def _measure(self, job: Job) -> Iterator[CheckResult]:
        planned = self._train(job).memory
        assert planned
        usages = [Usage(*json.loads(job.usage_file(rank).read_bytes())) for rank in range(job.ranks)]
        yield memory(job, planned, usages)
        plain = self._plain_metrics(job)
        yield first_steps(job, plain)
        if not job.offload:
            yield speed(job, plain)

    def _long_row(self, whole: Job, split: Job) -> Iterator[CheckResult]:
        self._train(whole)
        yield from self._checked("Long row", split, partial(self._split_row, whole, split))

    def _split_row(self, whole: Job, split: Job) -> Iterator[CheckResult]:
        self._train(split)
        yield long_rows.long_row(whole, split)

    def _host_time(self, job: Job) -> Iterator[CheckResult]:
        self._train(job, "Taking turns with the plain loop")
        yield host_time.host_time(job)

    def _plain_metrics(self, job: Job) -> Metrics:
        if job not in self._plain:
            raise _NoReference("the plain loop to compare it with did not")
        return self._plain[job]

    def _train(self, job: Job, doing: str = "Training") -> Plan:
        self._progress.stage(f"{doing}: {job}")
        plan = self._plans[job] = train(job)
        return plan


def _run_probes(probes: list[Probe], progress: Progress) -> Iterator[_Answer]:
    """Yields an answer for each probe. A CUDA error spoils its process, so after any error new ranks take the rest."""
    while probes:
        job = probes[0].job
        run = RunFolder(job.scratch / f"probes-{len(probes)}")
        run.logs.mkdir(parents=True)
        orders = {"work": "probe", "probes_json": TypeAdapter(list[Probe]).dump_python(probes, mode="json")}
        error = None
        try:
            progress.stage("Starting the ranks for the plain loops and the kernels")
            with tailing_events(run.events, lambda event: progress.stage(event["text"])):
                run_check(run, job.device, job.ranks, orders)
        except ZlaunchError as raised:
            error = raised
        done = 0
        while len(files := sorted(run.path.glob(f"answer-{done}-*.json"))) == job.ranks:
            yield _Answer([json.loads(file.read_bytes()) for file in files], None, run)
            done += 1
        # Ranks that could not even start would fail in the same way for each.
        failed = probes[done : done + 1] if started_file(run).exists() else probes
        yield from (_Answer([], error, run) for _ in failed)
        probes = probes[done + len(failed) :]


def kernel(name: str, answers: list[Any]) -> CheckResult:
    """Judges a kernel. `answers` has each rank's figures, or the reason why the kernel is not used."""
    if isinstance(answers[0], str):
        return CheckResult(name, answers[0], "skip")
    figures = []
    for same in zip(*answers, strict=True):
        rank, worst = max(enumerate(Figure(*one) for one in same), key=lambda pair: pair[1].value)
        figures.append(worst if worst.holds else worst._replace(name=f"{worst.name} on rank {rank}"))
    _, subject, reference, fix = KERNELS[name]
    method = f"Random inputs, against {reference}. Each figure is that of the worst tensor on the worst rank."
    largest = max(figure.value for figure in figures)
    return judged(name, subject, figures, method, fix, f"errors of up to {largest:.1e}")


def parity(topic: str, job: Job, plain: Trained) -> CheckResult:
    method = (
        f"{_described(job)} The reference is a plain PyTorch loop in fp32 on the same device, one row at a time. "
        "The update is the exported weights less the initial ones."
    )
    if job.grpo:
        method += " The rows are prompts, which that loop completes with no cache, from the same random numbers."
    if job.shares_a_gpu:
        method += " The ranks talk over gloo, since NCCL refuses to share a GPU. So NCCL between GPUs is not proved."
    return judged(topic, str(job), _differences(job, Trained.by_zlaunch(job), plain), method, WRONG_RESULTS)


def resume(job: Job, uninterrupted: Trained) -> CheckResult:
    subject = f"killed in step {CHECKPOINT_STEP + 1} of {job.steps}"
    fix = "Don't rely on checkpoints here. If TMPDIR is on a network disk, try a local one. Share the report."
    start = json.loads(job.run.summary.read_bytes()).get("resumed_from", 0)
    if start != CHECKPOINT_STEP:
        return CheckResult("Resume", f"{subject}, it resumed from step {start}, not {CHECKPOINT_STEP}", "FAIL", fix)
    method = (
        f"A {job}. Its last rank gets SIGKILL during an update, and the same job is started again. "
        "The reference is the same job, uninterrupted."
    )
    return judged("Resume", subject, _differences(job, Trained.by_zlaunch(job), uninterrupted), method, fix)


def first_steps(job: Job, plain: Metrics) -> CheckResult:
    """Compares only the start of a large job with the plain loop, since two runs in 16 bits drift apart."""
    metrics = Trained.by_zlaunch(job).metrics
    is_exact = job.precision == "fp32"
    figures = [
        worst_error("loss", metrics[:WARM_UP_STEPS], plain[:WARM_UP_STEPS], 1e-3 if is_exact else 2e-2),
        worst_error("grad_norm", metrics[:1], plain[:1], 1e-2 if is_exact else 5e-2),
    ]
    method = (
        f"{_described(job)} The reference is the data-parallel plain loop of the speed check. "
        f"The losses of the first {WARM_UP_STEPS} steps are compared, and the gradient's norm in the first."
    )
    return judged("Parity", str(job), figures, method, WRONG_RESULTS)


def memory(job: Job, planned: Memory, usages: Sequence[Usage]) -> CheckResult:
    peak = Figure("a rank's peak", max(usage.peak for usage in usages), planned.peak, "B")
    figures = [peak]
    ratios = {"the peak": planned.peak / peak.value}
    method = "The limit is the plan. A rank's peak is its largest resident size."
    if job.device == "cuda":
        tensors = planned.peak - planned.rank["runtime"]
        allocated = max(usage.allocated for usage in usages)
        ratios["the tensors"] = tensors / allocated
        figures += [
            Figure("its tensors", allocated, tensors + min(WORKSPACES, tensors // 20), "B"),
            Figure("the plan's tensors", tensors, unit="B"),
            Figure("reserved by torch", max(usage.reserved for usage in usages), unit="B"),
            Figure("outside torch's allocator", max(usage.outside for usage in usages), unit="B"),
        ]
        method = (
            "The limit is the plan. A rank's peak is its tensors, and what the GPU lost beside that "
            "since the launch: the context and NCCL. Its tensors are max_memory_allocated, whose limit adds up to 5% "
            "for cuBLAS's workspaces. Each is the worst rank's, from loading to export."
        )
    if job.offload:
        host = Figure("RAM of all ranks", sum(usage.host for usage in usages), planned.host_peak - PROCESS, "B")
        ratios["the RAM"] = (planned.host_peak - PROCESS) / host.value
        figures.append(host)
        method += " RAM is the sum of the ranks' largest resident sizes, with pinned memory and without the launcher."
    summary = "the plan is " + ", ".join(f"{ratio:.2f} x {name}" for name, ratio in ratios.items())
    fix = (
        "The plan is too low, so a job that it just fits may run out of memory. Leave room, with "
        "train.micro_batch_size or zero.resident, and share the report."
    )
    return judged("Memory", str(job), figures, method, fix, summary)


def speed(job: Job, plain: Metrics) -> CheckResult:
    ours, theirs = (
        statistics.median(step["seconds"] for step in metrics[WARM_UP_STEPS:])
        for metrics in (Trained.by_zlaunch(job).metrics, plain)
    )
    figures = [
        Figure("zlaunch's step", ours, unit="s"),
        Figure("the plain loop's step", theirs, unit="s"),
        Figure("ratio", ours / theirs, unit="x"),
        Figure("zlaunch's throughput", job.batch_size * job.shape.length / ours, unit="tokens/s"),
    ]
    method = (
        f"{_described(job)} The median of the steps after the first {WARM_UP_STEPS}, each timed until the device is "
        "done. The plain loop is stock transformers and peft, with the same micro-batches and fused AdamW: data "
        "parallel, with fp32 weights under autocast for what trains. Neither pads or recomputes. Only zlaunch uses "
        "Liger, if it is installed."
    )
    text = f"{job}: a step takes {ours:.3g} s, {ours / theirs:.2f} x the plain loop's"
    if ours <= SLOW * theirs:
        return CheckResult("Speed", text, "ok", "", figures, method)
    fix = "ZeRO-3 costs most with small models, a slow CPU or slow links. Where the model fits, try zero.stage: 2."
    return CheckResult("Speed", text, "note", fix, figures, method)


def _described(job: Job) -> str:
    length = f"{job.shape.length:,}" if job.is_measured else f"up to {job.shape.length}"
    return (
        f"A Llama with random weights trains for {job.steps} steps of {'SGD' if job.optimizer == 'sgd' else 'AdamW'} "
        f"under ZeRO-3, each of {plural(job.batch_size, 'row')} of {length} tokens, {job.micro_batch_size} at once."
    )


def _differences(job: Job, found: Trained, wanted: Trained) -> list[Figure]:
    limits = LIMITS[job.precision]
    file = ADAPTER_FILE if job.lora else MODEL_FILE
    start = load_file((job.adapter if job.lora else job.model) / file)
    ends = [load_file(trained.result / file) for trained in (found, wanted)]
    updates = [torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in ends]
    return [
        worst_error("reward" if job.grpo else "loss", found.metrics, wanted.metrics, limits.loss),
        worst_error("grad_norm", found.metrics, wanted.metrics, limits.grad_norm),
        Figure("error of the update", relative_error(*updates), limits.update),
    ]
