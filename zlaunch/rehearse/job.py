"""The work of `zlaunch rehearse`: check the job at full size, shrink it, train it twice, and use the result."""

import gc
import json
import shutil
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from zlaunch.advice import unforeseen
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.generate.result import loadable_result
from zlaunch.generate.text import TextGenerator, placed
from zlaunch.job.context import locating_keys, logging_surprises
from zlaunch.job.train import train_unattended
from zlaunch.launch.ranks import run_ranks
from zlaunch.models.component import trains
from zlaunch.plan.hardware import Machine
from zlaunch.plan.plan import make_plan
from zlaunch.progress import Progress
from zlaunch.rehearse import language
from zlaunch.rehearse.miniature import RANKS, RESUMED_FROM, STEPS, Miniature, make_miniature, on_this_cpu
from zlaunch.rehearse.scratch import Scratch
from zlaunch.rescue.export import with_plain_adapter
from zlaunch.rescue.finding import Options
from zlaunch.run.events import stored_summary
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks import task_class
from zlaunch.tasks.base import Activations, Inputs, Task
from zlaunch.tasks.language import inputs as lm_calls
from zlaunch.tensors.checkpoint import Checkpoint
from zlaunch.tensors.stream import shapes_only
from zlaunch.training.trackers import check_installed
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import format_quantity, plural

# MERGED rehearsal.checks: What is asked of the miniature's run, beyond the checks of any run.

PROMPT = "Hello"


def undo_last_step(run: RunFolder) -> Checkpoint:
    """Leaves the run as if it had died before its last checkpoint. Returns that checkpoint, which is moved out."""
    for result in run.results:
        shutil.rmtree(result) if result.is_dir() else result.unlink(missing_ok=True)
    run.summary.unlink()
    return Checkpoint(run.checkpoint(STEPS).rename(run.path.with_name("unbroken")))


def check_resumed(run: RunFolder, unbroken: Checkpoint) -> None:
    """The weights, the optimizer's state and the moving average must all be those of the unbroken run."""
    resumed = Checkpoint(run.checkpoint(STEPS))
    if not json.loads(run.summary.read_bytes()).get("resumed_from"):
        raise ZlaunchError("The run started again, and not from its checkpoint.")
    for kind in unbroken.manifest.kinds:
        for name, shape in unbroken.manifest.shapes.items():
            got, wanted = (one.read(kind, name, range(torch.Size(shape).numel())) for one in (resumed, unbroken))
            if not torch.allclose(got, wanted, rtol=1e-4, atol=1e-5 * float(wanted.abs().max())):
                raise ZlaunchError(f"After resuming, the {kind} of {name} differ from those of the unbroken run.")


def use(folder: Path, spec: Spec, has_images: bool) -> str:
    """Loads a result as `zlaunch sample` does, and runs it. Returns what it did."""
    result, options = loadable_result(folder), Options(trust_remote_code=spec.model.trust_remote_code)
    prompt = [*spec.eval.prompts, PROMPT][0]
    if result.draws:
        from zlaunch.generate.images import (
            generate_image,
            load_pipeline,  # imports diffusers
        )

        generate_image(load_pipeline(result, options, Progress()), result, prompt, spec.train.seed)
        return "draws an image"
    answerer = TextGenerator(result, options, Progress())
    inputs, model = (
        answerer.inputs(prompt, Image.new("RGB", (56, 56), "white") if has_images else None),
        answerer.load(),
    )
    with torch.no_grad():
        if not lm_calls.logits(model, placed(inputs, model)).isfinite().all():
            raise ZlaunchError(f"The stock loader takes {folder}, and its logits are not finite.")
    seeing = " about an image" * has_images
    if not spec.eval.prompts:  # a model that can't generate still trains
        return f"reads a prompt{seeing}"
    answerer.answer(model, inputs, spec.eval.max_new_tokens)
    return f"answers a prompt{seeing}"


# MERGED rehearsal.gaps: What a rehearsal of this spec can't show.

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


LABEL_WIDTH, LINE_WIDTH = 12, 100

Launch = Callable[..., None]


def rehearse_job(spec_file: SpecFile, scratch: Scratch, screen: Screen, launch: Launch = run_ranks) -> None:
    spec = on_this_cpu(spec_file.spec)

    def done(label: str, text: str) -> None:
        screen.say(_hanging(label.ljust(LABEL_WIDTH), text))

    with scratch.as_the_cache():
        with locating_keys(spec_file), logging_surprises(scratch.log):
            task, inputs = _checked_at_full_size(spec, screen)
        counts, resolved, unit = task.counts, task.spec, spec.modality.example
        validation = f" and {counts['held_out']:,} held out" * bool(counts["held_out"])
        done(
            "Checked", f"the spec and all the data ({plural(counts['train'], unit)}{validation}), for {spec.model.path}"
        )

        screen.stage("Shrinking the model")
        with _blaming(scratch):
            miniature = make_miniature(spec, task, inputs, scratch)
        del task
        gc.collect()  # it holds a full-size adapter
        size, rows = format_quantity(miniature.parameters), plural(miniature.rows, unit)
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
    kind = task_class(spec)
    spec = machine.resolve(spec.but(data=spec.data.but(cache=False)))
    with shapes_only():
        spec = with_plain_adapter(spec, screen)
        inputs = kind.prepare(spec, screen)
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
            unbroken = undo_last_step(run)
            summary = _train(scratch, launch)
            check_resumed(run, unbroken)
        done("Resumed", f"from the checkpoint of step {RESUMED_FROM}, to the weights of the unbroken run")
    done("Exported", f"and verified the {' and the '.join(result['kind'] for result in summary['results'])}")

    screen.stage("Using the result")
    for result in summary["results"]:
        if (folder := Path(result["path"])).is_dir():
            with _blaming(scratch, f"using the {result['kind']}"):
                done("Reloaded", f"the {result['kind']} with the stock loader: it {use(folder, spec, has_images)}")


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
            raise language.of_the_shrinking(cause, scratch.path) from error
        raise language.of_the_miniature(doing, cause, scratch.path) from error


def _hanging(label: str, text: str) -> str:
    lines = textwrap.wrap(text, LINE_WIDTH - len(label), break_long_words=False, break_on_hyphens=False)
    return label + f"\n{' ' * len(label)}".join(lines)
