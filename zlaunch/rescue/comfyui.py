"""`zlaunch export --comfyui`: a whole or merged pipeline also as the single files that ComfyUI opens."""

from collections.abc import Callable
from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.export.modelspec import model_metadata
from zlaunch.export.result import Result, following
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.base import kept_lora, usable_record_of
from zlaunch.rescue.contents import FoundPipeline, FoundTensors, Recoverable, denoiser_of, origin_of
from zlaunch.run.events import stored_summary
from zlaunch.run.folder import ResultPaths, RunFolder
from zlaunch.spec import Spec
from zlaunch.tensors.checkpoint import Checkpoint
from zlaunch.tensors.reader import DIFFUSERS_FILES


def with_single_files(
    weights: Recoverable, out: Path, options: ExportOptions, progress: Progress, export: Callable[[], list[Result]]
) -> list[Result]:
    """Calls `export`, which writes a pipeline to `out`, and adds its files. A sound pipeline is not copied."""
    spec, step = _run_of(weights)
    if not (controlnet := _controlnet_folder(weights)):
        _check_makes_a_pipeline(weights, spec, options)
    elif not options.merge and options.dtype == "auto":
        return _save(controlnet, out, spec, step, progress)
    if isinstance(weights, FoundPipeline) and not (weights.lost or options.merge) and options.dtype == "auto":
        return _save(weights.folder, out, spec, step, progress)
    results = export()
    with following(results[0]):
        return results + _save(out, out, spec, step, progress)


def _save(folder: Path, out: Path, spec: Spec | None, step: int | None, progress: Progress) -> list[Result]:
    # These import diffusers, which most rescues have no use for.
    from zlaunch.export.comfyui import save_single_files, single_files
    from zlaunch.export.controlnet import save_controlnet_file
    from zlaunch.models.controlnet import is_controlnet
    from zlaunch.models.pipeline import PipelineFolder
    from zlaunch.tasks.diffusion.families import architecture_of

    places = ResultPaths(out, out, RunFolder(out).comfyui)
    if is_controlnet(folder):
        out.mkdir(parents=True, exist_ok=True)
        return [save_controlnet_file(folder, places, model_metadata(spec, step), progress)]
    pipeline = PipelineFolder(folder)
    architecture = architecture_of(pipeline)
    single_files(pipeline, architecture, ())  # It refuses a family before any of its parts is noted.
    trained = list(spec.train.components or ()) if spec else []
    for part in () if spec else pipeline.weight_names():  # Any text encoder may have trained.
        if part.startswith("text_encoder"):
            try:
                single_files(pipeline, architecture, [part])
                trained.append(part)
            except UsageError as error:
                progress.note(f"The {part} is left out: {error}")
    out.mkdir(parents=True, exist_ok=True)
    return save_single_files(pipeline, architecture, trained, places, model_metadata(spec, step), progress)


def _controlnet_folder(weights: Recoverable) -> Path | None:
    """The folder of the ControlNet whose own weights these are, if they are one's."""
    if not isinstance(weights, FoundTensors) or not weights.origin.name.startswith(Path(DIFFUSERS_FILES[0]).stem):
        return None
    from zlaunch.models.controlnet import is_controlnet

    return weights.origin.parent if is_controlnet(weights.origin.parent) else None


def _run_of(weights: Recoverable) -> tuple[Spec | None, int | None]:
    """The spec and the step of the diffusion run that these weights are from, if zlaunch has a record of one."""
    if isinstance(weights, Checkpoint):
        return weights.run.parsed_spec, weights.step
    if isinstance(weights, FoundTensors) and (kept := kept_lora(weights.origin)):
        return kept[0].parsed_spec, kept[1]
    folder = (weights.folder if isinstance(weights, FoundPipeline) else weights.folders[0]).resolve()
    run = RunFolder(folder.parent)
    if folder in (run.model, run.merged) and (record := usable_record_of(run)) and not record.parsed_spec.is_custom:
        return record.parsed_spec, stored_summary(run).get("exported_step")
    return None, None


def _check_makes_a_pipeline(weights: Recoverable, spec: Spec | None, options: ExportOptions) -> None:
    if isinstance(weights, FoundTensors):
        is_lora = weights.kind != "model"
        is_of_peft = weights.kind == "adapter" and not denoiser_of(weights.weights.layout)
        is_pipeline = is_lora and not is_of_peft
    else:
        is_lora = isinstance(weights, Checkpoint) and bool(spec and spec.lora)
        is_pipeline = isinstance(weights, FoundPipeline) or bool(spec and spec.is_pipeline)
    if not is_pipeline:
        raise UsageError(f"--comfyui takes a diffusion pipeline or its LoRA, and {origin_of(weights)} is neither.")
    if is_lora and not options.merge:
        raise UsageError(
            "--comfyui writes a whole model, so for a LoRA add --merge. Without either, a checkpoint's LoRA is also "
            "exported for ComfyUI."
        )
