"""Times a whole `zlaunch train`, and TRL on the same work where it is installed."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from zlaunch.doctor.contenders import (
    FASTEST_TRL,
    TRL,
    UNSTEADY_STEPS,
    ZLAUNCH,
    Contender,
    Timing,
    did_the_same_work,
    measure,
)
from zlaunch.doctor.jobs import LORA_RANK, Job
from zlaunch.doctor.results import CheckResult, Figure
from zlaunch.doctor.stock import write_job
from zlaunch.errors import ZlaunchError
from zlaunch.progress import Progress

STEPS = 12
LONGEST_COMMAND_SECONDS = 600


def whole_commands(lora: Job, progress: Progress) -> Iterator[CheckResult]:
    """Each contender takes one micro-batch a step, of the size that the measured LoRA has room for."""
    job = replace(lora, name="commands", batch_size=lora.micro_batch_size * lora.ranks, steps=STEPS)
    write_job(job)
    spec = job.spec() | {"lora": {"rank": LORA_RANK}}
    del spec["checkpoint"]  # A user's command ends with one.

    def timed(contender: Contender) -> Timing:
        progress.stage(f"Timing a whole command: {contender.name}")
        return measure(contender, spec, job.folder / "command", LONGEST_COMMAND_SECONDS)

    ours = timed(ZLAUNCH)
    method = (
        f"One run of {job.steps} steps of a {job}, from the start of Python to the saved adapter. Each step is one "
        f"micro-batch a rank, and the steady step is the mean of those after the first {UNSTEADY_STEPS}."
    )
    text = f"{job}: {ours.whole:.1f} s, of which {ours.outside:.1f} s are outside the steps"
    yield CheckResult("Command", text, figures=_figures(ours), method=method)
    if not find_spec("trl"):
        yield CheckResult("TRL", "it is not installed", "skip", "To compare speeds with it: pip install trl")
        return
    for peer in (TRL, FASTEST_TRL):
        try:
            result = against(peer, ours, timed(peer))
        except ZlaunchError as error:  # That says nothing about zlaunch on this machine.
            result = CheckResult("TRL", str(error).partition(":\n")[0], "skip", log=str(error))
        yield result


def against(peer: Contender, ours: Timing, theirs: Timing) -> CheckResult:
    if not did_the_same_work(ours, theirs):
        losses = f"{theirs.mean_loss:.4g}, and zlaunch's {ours.mean_loss:.4g}"
        return CheckResult("TRL", f"{peer.name} did other work: its mean loss is {losses}", "note")
    whole = theirs.whole / ours.whole
    step = theirs.steady_step / ours.steady_step
    figures = [
        *_figures(theirs),
        Figure("its whole command over zlaunch's", whole, unit="x"),
        Figure("its steady step over zlaunch's", step, unit="x"),
    ]
    settings = "plain DDP" if peer == FASTEST_TRL else "the ZeRO-3 config of Hugging Face's docs"
    method = f"SFTTrainer with {settings}, on the work of the command above. Only zlaunch uses Liger, if installed."
    text = f"against {peer.name}, zlaunch is {whole:.2f} x as fast in all, and {step:.2f} x in a steady step"
    return CheckResult("TRL", text, figures=figures, method=method)


def _figures(timing: Timing) -> list[Figure]:
    return [
        Figure("the whole command", timing.whole, unit="s"),
        Figure("outside the steps", timing.outside, unit="s"),
        Figure("a steady step", timing.steady_step, unit="s"),
    ]
