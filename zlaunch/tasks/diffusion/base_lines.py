"""The lines of Python that load the very pipeline that a LoRA or ControlNet was trained on, wherever its parts lie."""

from typing import Any

from zlaunch.export.base_loading import Code
from zlaunch.export.pipeline import IN_ONE_TYPE, PIPELINE_LOADER
from zlaunch.export.result import Loader
from zlaunch.models.bases import Assembly
from zlaunch.models.pipeline import Conversion, PipelineFolder
from zlaunch.models.places import Place
from zlaunch.spec.schema import CONTROLNET, ModelSpec


def base_loading(model: ModelSpec, base: PipelineFolder) -> list[str]:
    """They leave it in `pipeline`. They need zlaunch only where diffusers alone could fail, or load other weights."""
    assembly = Assembly.of(base.folder) or Assembly(settings=Place.of(model.path, base.folder))
    whole = assembly.settings.model
    assembly.places.pop(CONTROLNET, None)  # The result takes its place.
    assembly.given = [name for name in assembly.given if name != CONTROLNET]
    given = {name: assembly.places[name] for name in assembly.given}
    if not _suits_diffusers(assembly, base):
        options: dict[str, Any] = {"config": whole.path} if assembly.file else {"revision": whole.revision}
        options |= {"variant": assembly.variant, "parts": {name: place.pinned for name, place in given.items()}}
        return ["from zlaunch import load_pipeline", f"pipeline = {_call(str(assembly.file or whole.path), options)}"]

    apart = {name: place for name, place in assembly.places.items() if not assembly.is_in_checkpoint(name)}
    apart = apart if assembly.file else given
    lines = ["import torch", *(line for name, place in apart.items() for line in _part_lines(base, name, place, whole))]
    parts = {name: Code(name) for name in apart} | IN_ONE_TYPE
    if not assembly.file:
        variants = [place.variant for name, place in assembly.places.items() if name not in given]
        variant = next(filter(None, variants), base.variant)
        options = _given({"revision": whole.revision, "variant": variant}) | parts
        loader = PIPELINE_LOADER._replace(model_class=base.class_name) if base.is_misnamed else PIPELINE_LOADER
        return lines + loader._replace(options=options).lines(whole.path) + base.repairs.lines
    loader = PIPELINE_LOADER._replace(model_class=base.class_name, method="from_single_file")
    lines += loader._replace(options={"config": whole.path} | parts).lines(assembly.file.path)
    return lines + _scheduler_lines(base)


def _suits_diffusers(assembly: Assembly, base: PipelineFolder) -> bool:
    if base.repairs.renames_tokenizer:
        return False
    files = {name: place for name, place in assembly.places.items() if place.is_file}
    return "fp8" not in base.quantized_parts().values() and all(
        Conversion.of(base.folder / name).suits_diffusers
        and (assembly.is_in_checkpoint(name) or (name in assembly.given and not place.repository))
        for name, place in files.items()
    )


def _part_lines(base: PipelineFolder, name: str, place: Place, whole: ModelSpec) -> list[str]:
    loader = Loader(*base.parts[name], variable=name)
    dtype = IN_ONE_TYPE if name in base.weight_names() else {}
    if place.is_file:
        options = _given({"config": whole.path, "config_revision": whole.revision, "subfolder": name}) | dtype
        return loader._replace(method="from_single_file", options=options).lines(place.path)
    subfolder = place.inner if place.repository and place.inner != "." else None
    options = _given({"revision": place.model.revision, "subfolder": subfolder, "variant": place.variant}) | dtype
    return loader._replace(options=options).lines(place.repository or place.path)


def _scheduler_lines(base: PipelineFolder) -> list[str]:
    """diffusers passes over the marks by which a checkpoint says that it predicts v."""
    scheduler = base.load("scheduler")
    if scheduler.config.get("prediction_type") != "v_prediction":
        return []
    names = ("prediction_type", "rescale_betas_zero_snr", "timestep_spacing")
    keys = ", ".join(f"{name}={scheduler.config[name]!r}" for name in names if name in scheduler.config)
    kind = type(scheduler).__name__
    return [
        f"from diffusers import {kind}",
        f"pipeline.scheduler = {kind}.from_config(pipeline.scheduler.config, {keys})",
    ]


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def _call(path: str, options: dict[str, Any]) -> str:
    arguments = [repr(path), *(f"{name}={value!r}" for name, value in _given(options).items())]
    return f"load_pipeline({', '.join(arguments)})"
