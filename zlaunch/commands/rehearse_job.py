"""The work of `zlaunch rehearse`: check the job at full size, shrink it, train it twice, and use the result."""

import gc
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from zlaunch.advice import unforeseen
from zlaunch.commands.failures import locating_keys, logging_surprises
from zlaunch.commands.unattended import train_unattended
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.launch.ranks import run_ranks
from zlaunch.plan.hardware import Machine
from zlaunch.plan.plan import make_plan
from zlaunch.rehearsal import checks, verdict
from zlaunch.rehearsal.gaps import gaps
from zlaunch.rehearsal.miniature import Miniature, make_miniature
from zlaunch.rehearsal.scratch import Scratch
from zlaunch.rehearsal.settings import RANKS, RESUMED_FROM, STEPS, on_this_cpu
from zlaunch.rescue.start import with_plain_adapter
from zlaunch.screen.screen import Screen
from zlaunch.screen.text import plural, rounded
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks import task_class
from zlaunch.tasks.task import Activations, Inputs, Task
from zlaunch.training.summary import stored_summary
from zlaunch.training.trackers import check_installed
from zlaunch.weights.component import trains
from zlaunch.weights.outline import outlines_only

LABEL_WIDTH, LINE_WIDTH = 12, 100

Launch = Callable[..., None]


def rehearse_job(spec_file: SpecFile, scratch: Scratch, screen: Screen, launch: Launch = run_ranks) -> None:
    spec = on_this_cpu(spec_file.spec)

    def done(label: str, text: str) -> None:
        screen.say(_hanging(label.ljust(LABEL_WIDTH), text))

    with scratch.as_the_cache():
        with locating_keys(spec_file), logging_surprises(scratch.log):
            task, inputs = _checked_at_full_size(spec, screen)
        counts, resolved, unit = task.counts, task.spec, "image" if spec.task == "diffusion" else "row"
        validation = f" and {counts['held_out']:,} held out" * bool(counts["held_out"])
        done(
            "Checked", f"the spec and all the data ({plural(counts['train'], unit)}{validation}), for {spec.model.path}"
        )

        screen.stage("Shrinking the model")
        with _blaming(scratch):
            miniature = make_miniature(spec, task, inputs, scratch)
        del task
        gc.collect()  # it holds a full-size adapter
        size, rows = rounded(miniature.parameters), plural(miniature.rows, unit)
        done("Shrunk", f"to {size} random parameters with the real vocabulary, and {rows} of the data")
        _rehearse(miniature, bool(inputs.get("data", {}).get("images")), scratch, screen, launch, done)

    screen.say("\nNot rehearsed:")
    for gap in gaps(spec_file.spec, resolved, miniature):
        screen.say(_hanging("  - ", gap))
    screen.say(f"\nThe rehearsal passed. {spec.output} was not touched.")


def _checked_at_full_size(spec: Spec, screen: Screen) -> tuple[Task, Inputs]:
    """All that the launcher of `train` checks, but for what takes the weights or the disk of another machine."""
    check_installed(spec.report_to)
    machine = replace(Machine.detect(), unseen_gpu="")  # a rehearsal hides the GPUs itself
    kind = task_class(spec.task)
    spec = machine.resolve(spec.but(data=spec.data.but(cache=False)))
    with outlines_only():
        spec = with_plain_adapter(spec, screen)
        inputs = kind.fetch(spec, screen)
        screen.stage("Checking the model")
        task = kind(spec, inputs, screen)
        # This machine's memory decides nothing, so the model is not traced for it.
        models = (component.module for component in task.components.values() if trains(component.module))
        can_checkpoint = all(getattr(model, "supports_gradient_checkpointing", True) for model in models)
        task.activations = Activations(kept=1, checkpointed=1 if can_checkpoint else None)
        make_plan(task, machine)
        task.check()
    return task, inputs


def _rehearse(
    miniature: Miniature, has_images: bool, scratch: Scratch, screen: Screen, launch: Launch, done: Callable[..., None]
) -> None:
    spec, run = miniature.spec, scratch.run
    screen.stage(f"Training on {RANKS} CPU ranks")
    with _blaming(scratch, "training"):
        summary = _train(scratch, launch)
    also = ["the validation loss"] * bool(spec.data.eval) + ["samples"] * bool(spec.eval.prompts)
    with_also = f", with {' and '.join(also)}" * bool(also)
    done("Trained", f"{STEPS} steps on {RANKS} CPU ranks under ZeRO-{spec.zero.stage}{with_also}")

    if run.saved_steps():
        screen.stage(f"Resuming from step {RESUMED_FROM}")
        with _blaming(scratch, "resuming"):
            unbroken = checks.undo_last_step(run)
            summary = _train(scratch, launch)
            checks.check_resumed(run, unbroken)
        done("Resumed", f"from the checkpoint of step {RESUMED_FROM}, to the weights of the unbroken run")
    done("Exported", f"and verified the {' and the '.join(result['kind'] for result in summary['results'])}")

    screen.stage("Using the result")
    for result in summary["results"]:
        if (folder := Path(result["path"])).is_dir():
            with _blaming(scratch, f"using the {result['kind']}"):
                done(
                    "Reloaded", f"the {result['kind']} with the stock loader: it {checks.use(folder, spec, has_images)}"
                )


def _train(scratch: Scratch, launch: Launch) -> dict[str, Any]:
    train_unattended(scratch.spec, scratch.run, scratch.log, launch)
    return stored_summary(scratch.run)


@contextmanager
def _blaming(scratch: Scratch, doing: str | None = None) -> Iterator[None]:
    """The real job has passed every check by now, so a refusal can only be of what the shrinking made."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        cause = str(error) if isinstance(error, ZlaunchError) else unforeseen(error).strip()
        if not doing or isinstance(error, UsageError):
            raise verdict.of_the_shrinking(cause, scratch.path) from error
        raise verdict.of_the_miniature(doing, cause, scratch.path) from error


def _hanging(label: str, text: str) -> str:
    lines = textwrap.wrap(text, LINE_WIDTH - len(label), break_long_words=False, break_on_hyphens=False)
    return label + f"\n{' ' * len(label)}".join(lines)
