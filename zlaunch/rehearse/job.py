"""Checks a job at full size, trains and resumes its miniature, uses the result, and lists what was not tried."""

import gc
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image

from zlaunch.advice import explain_unexpected
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.generate.result import loadable_result
from zlaunch.generate.text import TextGenerator
from zlaunch.job.context import locating_keys, logging_unexpected
from zlaunch.job.train import train_unattended
from zlaunch.launch.ranks import run_ranks
from zlaunch.models.prequantized import StoredQuantization, stored_quantization
from zlaunch.plan.hardware import Machine
from zlaunch.plan.plan import plan_for
from zlaunch.plan.workload import Workload
from zlaunch.progress import Progress
from zlaunch.rehearse import Scratch
from zlaunch.rehearse.miniature import RANKS, RESUMED_FROM, STEPS, Miniature, make_miniature, on_this_cpu
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.export import with_plain_adapter
from zlaunch.run.events import stored_summary
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.frozen import frozen_models
from zlaunch.spec.optimizer import check_package
from zlaunch.tasks import task_class
from zlaunch.tasks.base import Inputs, Task
from zlaunch.tensors.checkpoint import Checkpoint
from zlaunch.tensors.reader import shapes_only
from zlaunch.training.trackers import check_installed
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import format_count, format_override, labelled, plural

PROMPT = "Hello"
LINE_WIDTH = 100
# The keys whose change is only listed. The others have a line of their own.
_LISTED = (
    "data.resolution", "data.prior.count", "lora.targets", "lora.also_train", "train.batch_size", "train.warmup_steps",
    "train.gradient_checkpointing", "zero.resident", "eval.inference_steps", "train.batch_tokens",
    "train.warmup_ratio", "train.freeze", "eval.size", "data.frames", "eval.frames", "distill.max_new_tokens",
    "grpo.generations", "grpo.max_new_tokens",
)  # fmt: skip

Launch = Callable[..., None]


def rehearse_job(spec_file: SpecFile, scratch: Scratch, screen: Screen, launch: Launch = run_ranks) -> None:
    spec = on_this_cpu(spec_file.spec)
    with scratch.as_the_cache():
        with locating_keys(spec_file), logging_unexpected(scratch.log):
            task, inputs = _checked_at_full_size(spec, screen)
        resolved = task.spec
        stored = stored_quantization(Path(inputs["model"])) if spec.is_language_model else None
        examples = plural(task.counts["train"], spec.modality.example)
        if task.counts["held_out"]:
            examples += f", and {task.counts['held_out']:,} for validation"
        _done(screen, "Checked", f"the spec and all the data ({examples}), for {spec.model.path}")

        screen.stage("Shrinking the model")
        with _explaining_failure(scratch):
            miniature = make_miniature(spec, task, inputs, scratch)
        del task
        gc.collect()  # The task holds a full-size adapter.
        size = format_count(miniature.parameters)
        rows = plural(miniature.rows, spec.modality.example)
        _done(screen, "Shrunk", f"to {size} random parameters with the real vocabulary, and {rows} of the data")
        _rehearse(miniature, scratch, screen, launch)

    screen.say("\nNot rehearsed:")
    for gap in _gaps(spec_file.spec, resolved, miniature, stored):
        screen.say(labelled("  -", gap, LINE_WIDTH, indent=4))
    screen.say(f"\nThe rehearsal passed. {spec.output} was not touched.")


def _done(screen: Screen, label: str, text: str) -> None:
    screen.say(labelled(label, text, LINE_WIDTH))


def _checked_at_full_size(spec: Spec, screen: Screen) -> tuple[Task, Inputs]:
    """Makes every check of `zlaunch train` that needs neither the weights nor the disk of the real machine."""
    check_installed(spec.report_to)
    check_package(spec)
    machine = replace(Machine.detect(), unseen_gpu="")  # A rehearsal hides the GPUs itself.
    kind = task_class(spec)
    spec = machine.resolve(spec.but(data=spec.data.but(cache=False)))
    with shapes_only():
        spec = with_plain_adapter(spec, screen)
        inputs = kind.prepare(spec, screen)
        screen.stage("Checking the model")
        task = kind(spec, inputs, screen)
        task.skip_trace()
        plan_for(task.spec, Workload.of(task), machine)
        task.check()
    return task, inputs


def _rehearse(miniature: Miniature, scratch: Scratch, screen: Screen, launch: Launch) -> None:
    spec = miniature.spec
    run = scratch.run
    screen.stage(f"Training on {RANKS} CPU ranks")
    with _explaining_failure(scratch, "training"):
        train_unattended(scratch.spec, run, scratch.log, launch)
    trained = f"{STEPS} steps on {RANKS} CPU ranks under ZeRO-{spec.zero.stage}"
    asked = {"the validation loss": spec.data.eval, "samples": spec.eval.prompts}
    extras = [name for name, is_on in asked.items() if is_on]
    _done(screen, "Trained", f"{trained}, with {' and '.join(extras)}" if extras else trained)

    if run.saved_steps():
        screen.stage(f"Resuming from step {RESUMED_FROM}")
        with _explaining_failure(scratch, "resuming"):
            uninterrupted = _undo_last_step(run)
            train_unattended(scratch.spec, run, scratch.log, launch)
            _check_resumed(run, uninterrupted)
        _done(screen, "Resumed", f"from the checkpoint of step {RESUMED_FROM}, to the weights of the uninterrupted run")
    summary = stored_summary(run)
    _done(screen, "Exported", f"and verified the {' and the '.join(result['kind'] for result in summary['results'])}")

    screen.stage("Using the result")
    for result in summary["results"]:
        folder = Path(result["path"])
        if folder.is_dir():
            with _explaining_failure(scratch, f"using the {result['kind']}"):
                outcome = _load_and_run(folder, spec, miniature.has_images)
            _done(screen, "Reloaded", f"the {result['kind']} with the stock loader: it {outcome}")


@contextmanager
def _explaining_failure(scratch: Scratch, doing: str | None = None) -> Iterator[None]:
    """Says whose fault an error is. The real job has passed every check, so a refusal is the shrinking's fault."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        cause = str(error) if isinstance(error, ZlaunchError) else explain_unexpected(error).strip()
        checked = "The spec and the data passed the checks of `zlaunch train`, at full size."
        if not doing or isinstance(error, UsageError):
            raise ZlaunchError(
                f"This job can't be rehearsed: {cause}\n"
                f"That comes from zlaunch's shrinking, and is no fault of yours. {checked} "
                f"To try the real job briefly, train with train.steps=3 and another output.\n"
                f"The logs are in {scratch.path}."
            ) from error
        raise ZlaunchError(
            f"The rehearsal failed while {doing}: {cause}\n"
            f"{checked} The real job may fail in the same way, or the shrinking may be the cause.\n"
            f"The logs and the miniature's spec are in {scratch.path}."
        ) from error


def _undo_last_step(run: RunFolder) -> Checkpoint:
    """Leaves the run as if it had died before its last checkpoint. Returns that checkpoint, which is moved out."""
    for result in run.results:
        if result.is_dir():
            shutil.rmtree(result)
        else:
            result.unlink(missing_ok=True)
    run.summary.unlink()
    return Checkpoint(run.checkpoint(STEPS).rename(run.path.with_name("uninterrupted")))


def _check_resumed(run: RunFolder, uninterrupted: Checkpoint) -> None:
    """Checks that the weights, the optimizer's state and the EMA are those of the uninterrupted run."""
    resumed = Checkpoint(run.checkpoint(STEPS))
    if not stored_summary(run).get("resumed_from"):
        raise ZlaunchError("The run started again, and not from its checkpoint.")
    for kind in uninterrupted.manifest.kinds:
        for name, shape in uninterrupted.manifest.shapes.items():
            got, wanted = (one.read(kind, name, range(torch.Size(shape).numel())) for one in (resumed, uninterrupted))
            if not torch.allclose(got, wanted, rtol=1e-4, atol=1e-5 * float(wanted.abs().max())):
                raise ZlaunchError(f"After resuming, the {kind} of {name} differ from those of the uninterrupted run.")


def _load_and_run(folder: Path, spec: Spec, has_images: bool) -> str:
    """Loads a result as `zlaunch sample` does, and runs it. Returns what it did."""
    result = loadable_result(folder)
    options = ExportOptions(trust_remote_code=spec.model.trust_remote_code)
    prompt = [*spec.eval.texts, PROMPT][0]
    if result.is_diffusion:
        from zlaunch.generate.images import Drawing, Sampler  # It imports diffusers.

        sampler = Sampler(result, options, Progress())
        with tempfile.TemporaryDirectory() as scratch:
            picture = str(Path(scratch, "white.png"))
            Image.new("RGB", (64, 64), "white").save(picture)
            drawing = sampler.with_needed_pictures(Drawing(prompt), picture)
            sampler.draw(sampler.load(), drawing, spec.train.seed)
        return "draws a video" if sampler.is_video(drawing) else "draws an image"
    generator = TextGenerator(result, options, Progress())
    asked = generator.prompt(prompt, Image.new("RGB", (56, 56), "white") if has_images else None)
    model = generator.load()
    if not generator.logits(model, asked).isfinite().all():
        raise ZlaunchError(f"The stock loader takes {folder}, and its logits are not finite.")
    about = " about an image" if has_images else ""
    if not spec.eval.prompts:  # A model that can't generate still trains.
        return f"reads a prompt{about}"
    generator.answers(model, [asked], spec.eval.max_new_tokens, Progress())
    return f"answers a prompt{about}"


def _gaps(asked: Spec, resolved: Spec, miniature: Miniature, stored: StoredQuantization | None) -> Iterator[str]:
    """Yields what a rehearsal of this spec can't show. `resolved` has what the full-size task filled in."""
    launch = asked.launch
    precision = asked.train.precision
    yield "The real weights: their download, their values, and how the loss falls."
    if stored:
        yield f"Reading the base's {stored.scheme.name} weights: the miniature was stored without quantization."
    if Path(asked.model.path).is_file():
        yield f"Converting {asked.model.path}."
    yield "GPU memory, speed and disk space. `zlaunch plan` estimates the memory and the disk."
    yield "CUDA kernels and NCCL. Run `zlaunch doctor` on the machine that will train."
    if precision != "fp32":
        yield f"{'bf16 or fp16, which a GPU would use' if precision == 'auto' else precision}: it ran in fp32."
    if asked.train.liger is True:
        yield "Liger's kernels (train.liger), which need a GPU."
    if asked.train.compile is True:
        yield "Compiling (train.compile), which takes minutes and differs on a GPU."
    quantized = {"model.quantize": asked.model.quantize}
    quantized |= {frozen.key_for("quantize"): frozen.model.quantize for frozen in frozen_models(asked)}
    if keys := [key for key, scheme in quantized.items() if scheme == "nf4"]:
        yield f"bitsandbytes on a GPU ({', '.join(keys)}): its CPU code quantized the weights."
    if asked.zero.offload != "none":
        yield "Moving tensors between the GPUs and the host (zero.offload): here, both are the same memory."
    if asked.zero.offload_activations is True:
        yield "Moving activations to the host (zero.offload_activations): here, they are there already."
    if miniature.is_shortened:
        yield "Rows at their full length, which would take a CPU hours: they were shortened."
    if asked.zero.ranks_per_row > RANKS:
        yield f"Groups of {asked.zero.sequence_parallel} ranks (zero.sequence_parallel): {RANKS} shared each row."
    if launch.nodes not in ("auto", 1):
        yield f"The {launch.nodes} machines, their network and their shared `output`."
    if launch.processes not in ("auto", RANKS):
        yield f"{plural(int(launch.processes), 'rank')} on a machine: it ran on {RANKS}."
    if asked.lora and asked.lora.init:
        yield f"The values in {asked.lora.init} (lora.init). A new LoRA of its shape trained in their place."
    if asked.model.training_adapter:
        yield f"{asked.model.training_adapter} (model.training_adapter), which does not fit a miniature."
    if asked.checkpoint.every == "never":
        yield "Checkpoints and resuming, since checkpoint.every is never."
    if not miniature.spec.data.eval:
        yield "The validation loss, since there is no data.eval."
    if asked.export.select == "best" or asked.eval.patience:
        yield "Choosing a step by its validation loss (export.select, eval.patience): it evaluated only the last."
    if asked.hub:
        yield f"Uploading to {asked.hub.repo} (hub)."
    if not asked.eval.prompts:
        yield "Samples, since there are no eval.prompts."
    if asked.report_to:
        yield f"Logging to {', '.join(asked.report_to)} (report_to)."
    if miniature.left_out:
        yield f"The pipeline's {' and '.join(miniature.left_out)}, which training never runs."
    yield _output_gap(RunFolder(Path(asked.output)))
    values = ((key, _value_at(resolved, key), _value_at(miniature.spec, key)) for key in _LISTED)
    changes = [format_override(key, now) for key, was, now in values if None not in (was, now) and was != now]
    yield f"The job's real size. It ran with {' '.join([f'train.steps={STEPS}', *changes])}."


def _output_gap(run: RunFolder) -> str:
    if run.is_run:
        return f"Resuming the run that {run.path} holds."
    if present := run.contents():
        return f"Writing to {run.path}. It holds other files ({some_of(present, 3)}), so `train` would refuse it."
    return f"Writing to {run.path}."


def _value_at(section: object, key: str) -> object:
    for name in key.split("."):
        section = getattr(section, name, None)
    return section
