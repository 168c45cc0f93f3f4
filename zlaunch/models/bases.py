"""Gives any base pipeline one plain folder, so that nothing else need know of single files, variants or `model.parts`.

A base that is no such folder is assembled in the cache: first its side files, and later links to its weights. A part in
a single file is converted once, into a folder of its own, which all the bases that have that part share.
"""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders.single_file_utils import DIFFUSERS_DEFAULT_PIPELINE_PATHS, infer_diffusers_model_type
from pydantic import BaseModel
from rich.filesize import decimal

from zlaunch.cache import cache_entry, cache_folder, digest_of, file_digest, remembered_digest, writing_cache
from zlaunch.compat.huggingface import configure_scheduler
from zlaunch.errors import UsageError, some_of
from zlaunch.files import atomic_write
from zlaunch.models import controlnet, file_parts, original_keys
from zlaunch.models.download import fetch_side_files, fetch_weights
from zlaunch.models.file_parts import FilePart, SingleFile, write_index
from zlaunch.models.pipeline import (
    CONVERSION,
    INPAINTING,
    MODEL_INDEX,
    PIPELINE_SIDE_FILES,
    ZERO_TIME_MARK,
    Conversion,
    PipelineFolder,
)
from zlaunch.models.places import Place, find_part
from zlaunch.models.prequantized import drop_quantization, quantization_settings
from zlaunch.models.side_files import TOKENIZER_FILES, copy_files, files_in
from zlaunch.models.two_denoisers import check_denoisers, denoisers_in
from zlaunch.noise_levels import LOW_NOISE, NOISE_LEVELS, denoiser_named_by
from zlaunch.progress import Progress
from zlaunch.spec.paths import HUB_SNAPSHOT, exists
from zlaunch.spec.schema import CONTROLNET, ModelSpec
from zlaunch.tensors.reader import has_weights, index_name, known_shapes, size_of, weight_files

_ASSEMBLY = "assembly.json"
_CHECKPOINTS = (*INPAINTING, *INPAINTING.values())  # SD and SDXL
_SCHEDULER = "scheduler/scheduler_config.json"
# A part that brings its own config must agree on these, since the other parts were trained for them.
_INTERFACE = (
    "latent_channels", "z_dim", "scaling_factor", "shift_factor", "latents_mean", "latents_std", "cross_attention_dim",
    "joint_attention_dim", "cap_feat_dim", "caption_channels",
)  # fmt: skip


class Assembly(BaseModel):
    """What an assembled folder is made of. It is stored there."""

    settings: Place  # the pipeline that gives the side files
    file: Place | None = None  # `model.path`, if that is a single file
    is_checkpoint: bool = False  # whether that file is of SD or SDXL
    places: dict[str, Place] = {}  # by part
    given: list[str] = []  # the parts of `model.parts`
    variant: str | None = None  # `model.variant`
    notes: list[str] = []

    @staticmethod
    def of(folder: Path) -> "Assembly | None":
        file = folder / _ASSEMBLY
        return Assembly.model_validate(json.loads(file.read_bytes())) if file.is_file() else None

    def key_of(self, part: str) -> str:
        return f"model.parts.{part}" if part in self.given else "model.path"

    def is_in_checkpoint(self, part: str) -> bool:
        return self.is_checkpoint and part not in self.given and self.places[part] == self.file


def fetch_pipeline(model: ModelSpec, progress: Progress) -> Path:
    """The folder of the pipeline that `model` names, with its side files. `fetch_parts` brings the weights."""
    is_file = exists(model.path) and Path(model.path).is_file()
    if not (is_file or model.variant or model.parts):
        return fetch_side_files(model, PIPELINE_SIDE_FILES)
    with _blamed_on("model.path"):
        file = SingleFile(Path(model.path)) if is_file else None
    settings = _settings_of(file, model) if file else Place.of(model.path, fetch_side_files(model, PIPELINE_SIDE_FILES))
    base = PipelineFolder(settings.path)
    if CONTROLNET in model.parts and base.class_name in controlnet.CLASSES:
        base.parts[CONTROLNET] = "diffusers", controlnet.controlnet_class(base).__name__
    places = {name: settings._replace(inner=name) for name in base.weight_names()}
    assembly = Assembly(settings=settings, places=places, variant=model.variant)
    _replace_parts(assembly, base, model.parts)
    with _blamed_on("model.path"):
        in_file = _take_from_file(assembly, base, file) if file else {}
    _check_noise_levels(assembly, base)
    _choose_variants(assembly, base)
    for note in assembly.notes:
        progress.note(note)

    # The path tells a hub model's commit, as that of its snapshot does.
    snapshot = HUB_SNAPSHOT.search(settings.folder) if settings.repository and not file else None
    folder = cache_folder() / "pipelines" / (_name_of(assembly) + (snapshot[0] if snapshot else ""))
    if not folder.exists():
        with writing_cache(), atomic_write(folder) as draft:
            _write_side_files(draft, assembly, base)
            _check_own_configs(PipelineFolder(draft), assembly, base)
            if CONTROLNET in assembly.given:
                with _blamed_on(assembly.key_of(CONTROLNET)):
                    _add_controlnet(PipelineFolder(draft), assembly.places[CONTROLNET], progress)
            if file and assembly.is_checkpoint:
                _adapt_to_checkpoint(draft, file, assembly, in_file)
    return folder


def fetch_parts(model: ModelSpec, base: PipelineFolder, progress: Progress, names: Collection[str] = ()) -> None:
    """Downloads or converts the weights of these parts, or of all. `base` is what `fetch_pipeline` gave for `model`."""
    wanted = {name: files for name, files in base.weight_names().items() if name in names or not names}
    if not (assembly := Assembly.of(base.folder)):
        fetch_weights(model, base.folder, progress, wanted)
        return
    shapes = known_shapes()
    # Local parts go first, so that a wrong one is refused before the long download.
    for name in sorted(wanted, key=lambda name: bool(assembly.places[name].repository)):
        files = wanted[name]
        if not has_weights(base.folder / name, files) and not (shapes and base.folder / name in shapes.layouts):
            with _blamed_on(assembly.key_of(name)), writing_cache():
                place = assembly.places[name]
                place.fetch(files, progress)
                if place.is_file:
                    _link_file(base, name, assembly, progress)
                else:
                    _link_folder(place, base.folder / name, files)
        for note in Conversion.of(base.folder / name).notes:
            progress.note(note)


def load_pipeline(
    path: str | Path,
    dtype: torch.dtype = torch.float32,
    *,
    config: str | Path | None = None,
    revision: str | None = None,
    variant: str | None = None,
    parts: Mapping[str, str | Path] = {},
) -> Any:
    """The stock pipeline of a base, with its weights. The other arguments are the keys of a spec's `model`."""
    places = {name: str(place) for name, place in parts.items()}
    settings = str(config) if config else None
    model = ModelSpec(path=str(path), config=settings, revision=revision, variant=variant, parts=places)
    base = PipelineFolder(fetch_pipeline(model, Progress()))
    fetch_parts(model, base, Progress())
    pipeline = base.with_weights(dtype)
    if CONTROLNET in parts:
        return controlnet.with_controlnet(pipeline, base.model(CONTROLNET, dtype).loaded())
    return pipeline


@contextmanager
def _blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        error.key = key if error.key in (None, "model.path") else error.key
        raise


def _settings_of(file: SingleFile, model: ModelSpec) -> Place:
    """Fetches the configs and tokenizers, which a single file lacks, from the pipeline that it was made from."""
    path = model.config or _usual_pipeline(file)
    try:
        return Place.of(path, fetch_side_files(ModelSpec(path=path), PIPELINE_SIDE_FILES))
    except UsageError as error:
        raise UsageError(
            f"a single file needs the configs and tokenizers of its pipeline, but {error} "
            "model.config can name a folder that has them.",
            "model.config" if model.config else "model.path",
        ) from error


def _usual_pipeline(file: SingleFile) -> str:
    fix = "model.config to the folder or hub id of the pipeline that it was made from."
    if not file.under(f"{original_keys.DENOISER_PREFIX}input_blocks."):
        raise UsageError(
            f"{file.path} is no whole SD or SDXL checkpoint: it may be a LoRA, a VAE or another family. "
            f"Give the base model, and for another family set {fix}",
            "model.path",
        )
    kind = infer_diffusers_model_type({key: info.meta() for key, info in file.layout.items()})
    if kind not in ("v1", "xl_base", "inpainting", "inpainting_v2", "xl_inpaint"):
        raise UsageError(
            f"diffusers takes this file for the kind {kind}, whose settings can't be told from its weights. Set {fix}",
            "model.path",
        )
    return str(DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]["pretrained_model_name_or_path"])


def _replace_parts(assembly: Assembly, base: PipelineFolder, parts: dict[str, str]) -> None:
    tokenizers = [name for name in base.parts if name.startswith("tokenizer")]
    known = [*(name for name in base.weight_names() if name != "safety_checker"), *tokenizers]
    # HiDream is published without its Llama, whose repository has the tokenizer too.
    lacking = {
        name: name.replace("tokenizer", "text_encoder") for name in tokenizers if not (base.folder / name).exists()
    }
    implied = {name: encoder for name, encoder in lacking.items() if encoder in parts and name not in parts}
    for name, given in (parts | {name: parts[encoder] for name, encoder in implied.items()}).items():
        with _blamed_on(f"model.parts.{implied.get(name, name)}"):
            if name not in known:
                raise UsageError(f"a {base.class_name} has no {name} to replace. It has {', '.join(known)}.")
            if name not in tokenizers:
                place = find_part(given, name, "config.json", ["*.index*.json", _SCHEDULER])
            elif (place := find_part(given, name, "tokenizer_config.json", TOKENIZER_FILES)).is_file:
                raise UsageError(f"{given} is a file, and the {name} needs a folder. Give one in model.parts.{name}.")
        assembly.places[name] = place
        assembly.given.append(name)


def _take_from_file(assembly: Assembly, base: PipelineFolder, file: SingleFile) -> dict[str, FilePart]:
    """Has the parts that `model.path` holds come from it, and returns them. Others stay with `model.config`."""
    assembly.file = Place.of_file(file.path)
    assembly.is_checkpoint = base.class_name in _CHECKPOINTS
    assembly.places.pop("safety_checker", None)  # diffusers leaves it out too.
    names = [name for name in base.weight_names() if name in assembly.places]
    denoisers = {base.denoiser: assembly.file}
    if LOW_NOISE in names:
        denoisers = denoisers_in(assembly.file, {name: assembly.places[name] for name in assembly.given})
        assembly.places |= denoisers
        assembly.notes += [f"The {NOISE_LEVELS[name]} denoiser is {place}." for name, place in denoisers.items()]
    own = [name for name, place in denoisers.items() if place == assembly.file]
    held = [name for name in names if name in own or (name not in base.noise_levels and file.prefixes(name))]
    parts = {name: FilePart(file, base, name, assembly.is_checkpoint) for name in held}
    taken = {part.prefix for part in parts.values() if part.fitting}
    # A text encoder that nothing fits is absent, unless the file has one that no other part takes. That is refused.
    parts = {
        name: part
        for name, part in parts.items()
        if name in own or (part.fitting and part.prefix) or set(file.prefixes(name)) - taken
    }
    prefixes = tuple(part.prefix for part in parts.values())
    parts = {name: part for name, part in parts.items() if name not in assembly.given}
    for name, part in parts.items():
        part.check()
        assembly.places[name] = assembly.file
    if unused := [key for key, info in file.layout.items() if len(info.shape) > 1 and not key.startswith(prefixes)]:
        assembly.notes.append(f"No part uses these weights of {file.path}: {some_of(unused, 3)}.")
    if others := [name for name in names if name not in (*parts, *denoisers, *assembly.given)]:
        assembly.notes.append(f"{file.path} has no {' or '.join(others)}, so {assembly.settings} gives those weights.")
    return parts


def _check_noise_levels(assembly: Assembly, base: PipelineFolder) -> None:
    place = assembly.places.get(base.denoiser)
    if LOW_NOISE in base.parts:
        check_denoisers(assembly.places)
    elif place and base.class_name.startswith("Wan") and denoiser_named_by(place.path.name, in_full=True):
        assembly.notes.append(
            f"{place} is named as one of Wan 2.2's two denoisers. This pipeline has one, so it gets every timestep."
        )


def _choose_variants(assembly: Assembly, base: PipelineFolder) -> None:
    variant = assembly.variant
    names = base.weight_names()
    folders = {
        name: place.in_variant(variant, names[name])
        for name, place in assembly.places.items()
        if name in names and not place.is_file
    }
    assembly.places |= folders
    others = [name for name, place in folders.items() if place.variant != variant]
    has_any = any(file.endswith((".safetensors", ".bin")) for place in folders.values() for file in place.files())
    if variant and len(others) == len(folders) and (has_any or not known_shapes()):
        raise UsageError(f"no part has files such as model.{variant}.safetensors. Remove it.", "model.variant")
    if variant and has_any and (others := [name for name in others if name not in assembly.given]):
        assembly.notes.append(f"The {' and the '.join(others)} has no {variant} variant, so its usual files are read.")


def _name_of(assembly: Assembly) -> str:
    """A digest of all that decides the folder's content. A commit stands for its files, and a time for a local one."""
    places = [place for place in (assembly.file, *assembly.places.values()) if place and not place.repository]
    files = [file for place in places for file in ([place.path] if place.is_file else files_in(place.path, ["*"]))]
    stamps = [(file.name, (status := file.stat()).st_size, status.st_ctime_ns) for file in files]
    side_files = list(map(remembered_digest, files_in(assembly.settings.path, PIPELINE_SIDE_FILES)))
    sources = [file_digest(Path(str(file))) for file in (__file__, controlnet.__file__)]
    code = [_code(), *sources, diffusers.__version__, transformers.__version__]
    return digest_of([code, assembly.model_dump(), side_files, stamps])


def _code() -> str:
    """Unlike `code_digest`, it leaves out their imports, with which every release would convert each file again."""
    return digest_of([file_digest(Path(str(module.__file__))) for module in (file_parts, original_keys)])


def _write_side_files(folder: Path, assembly: Assembly, base: PipelineFolder) -> None:
    folder.mkdir()
    own = {name: place for name in assembly.given if not (place := assembly.places[name]).is_file}
    kept = base.side_files_of(base.parts.keys() - own.keys())
    copy_files(base.folder, folder, [path for path in kept if ".index." not in Path(path).name])
    for name, place in own.items():
        (folder / name).mkdir()
        copy_files(place.path, folder / name, ["config.json"] if name in base.weight_names() else TOKENIZER_FILES)
    for name, place in assembly.places.items():
        if place.is_file and (folder / name / "config.json").exists() and quantization_settings(folder / name):
            drop_quantization(folder / name)  # That was said of other weights.
    (folder / _ASSEMBLY).write_text(json.dumps(assembly.model_dump()))


def _check_own_configs(assembled: PipelineFolder, assembly: Assembly, base: PipelineFolder) -> None:
    """Refuses a folder that was made for another pipeline. It may well load, and train on the wrong values."""
    for name in base.weight_names():
        place = assembly.places.get(name)
        if name in assembly.given and place and not place.is_file and (base.folder / name / "config.json").exists():
            with _blamed_on(assembly.key_of(name)):
                expected = _interface(base, name, base.folder)
                for key, value in _interface(assembled, name, place.path.parent).items():
                    if expected.get(key, value) != value:
                        raise UsageError(
                            f"{place} is made for another pipeline: its {key} is {value}, where this {name} has "
                            f"{expected[key]}. Give one that fits, or its own pipeline as model.path."
                        )


def _interface(pipeline: PipelineFolder, name: str, origin: Path) -> dict[str, Any]:
    """What the other parts rely on of this one. `origin` is the folder that it lay in."""
    config = pipeline.config(name)
    stored = json.loads((pipeline.folder / name / "config.json").read_bytes())
    if isinstance(config, transformers.PreTrainedConfig):
        # A whole CLIP may stand for its text model.
        kind = (stored["text_config"] if stored.get("model_type") == "clip" else stored).get("model_type")
        return {"model_type": kind or config.model_type, "hidden_size": config.get_text_config().hidden_size}
    values = {"class": stored.get("_class_name", pipeline.parts[name][1])}
    values |= {key: getattr(config, key, None) or None for key in _INTERFACE}
    if name == "unet" and (origin / _SCHEDULER).is_file():
        values["prediction_type"] = json.loads((origin / _SCHEDULER).read_bytes()).get("prediction_type", "epsilon")
    return values


def _add_controlnet(assembled: PipelineFolder, place: Place, progress: Progress) -> None:
    """Lists the ControlNet among the parts, with its own config or with one that is made for its single file."""
    config = assembled.folder / CONTROLNET / "config.json"
    if place.is_file:
        keys = _keys_of(place, progress) if assembled.denoiser == "transformer" else ()
        config.parent.mkdir()
        config.write_text(json.dumps(controlnet.settings_of_file(assembled, place.path, keys), indent=2) + "\n")
    controlnet.check_fits(assembled, config, place)
    index = json.loads((assembled.folder / MODEL_INDEX).read_bytes())
    index[CONTROLNET] = ["diffusers", controlnet.controlnet_class(assembled).__name__]
    (assembled.folder / MODEL_INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _keys_of(file: Place, progress: Progress) -> Collection[str]:
    file.fetch((), progress)
    shapes = known_shapes()
    header = shapes.layouts.get(file.path.parent) if shapes else None
    if not (header or file.path.exists()):
        raise UsageError(f"only its keys show the size of {file}, and they can't be fetched. Download it first.")
    return SingleFile(file.path, None if file.path.exists() else header).layout


def _adapt_to_checkpoint(folder: Path, file: SingleFile, assembly: Assembly, parts: dict[str, FilePart]) -> None:
    """Saves the side files of SD or SDXL as diffusers does after `from_single_file`, which sets some values."""
    base = PipelineFolder(folder)
    names = [name for name in base.parts if name.startswith(("tokenizer", "scheduler")) and name not in assembly.given]
    others = {name: base.load(name, local_files_only=True) for name in names}
    modules = {name: part.module for name, part in parts.items()}
    pipeline = base.assemble(others | modules)
    scheduler = pipeline.scheduler
    # The community marks such checkpoints with an empty tensor, which diffusers passes over.
    marks = file.layout if "unet" in parts else {}
    if "ztsnr" in marks and "rescale_betas_zero_snr" not in scheduler.config:  # SD 1.5's PNDM
        scheduler = diffusers.DDIMScheduler.from_config(scheduler.config, timestep_spacing="trailing")
    if "v_pred" in marks:
        configure_scheduler(scheduler, prediction_type="v_prediction", rescale_betas_zero_snr="ztsnr" in marks)
    for name, part in (others | {"scheduler": scheduler}).items():
        shutil.rmtree(folder / name)
        part.save_pretrained(folder / name)
    for name, module in modules.items():
        if isinstance(module, diffusers.ModelMixin):
            module.save_config(folder / name)
        else:
            module.config.architectures = [type(module).__name__]
            module.config.dtype = next(iter(parts[name].layout.values())).dtype
            module.config.save_pretrained(folder / name)
    index = json.loads((folder / MODEL_INDEX).read_bytes()) | {"scheduler": ["diffusers", type(scheduler).__name__]}
    if "safety_checker" in index:
        index["safety_checker"] = [None, None]
        shutil.rmtree(folder / "safety_checker", ignore_errors=True)
    (folder / MODEL_INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _link_file(base: PipelineFolder, name: str, assembly: Assembly, progress: Progress) -> None:
    place = assembly.places[name]
    folder = base.folder / name
    files = base.weight_names()[name]
    shapes = known_shapes()
    header = None
    if shapes and not place.path.exists() and not (header := shapes.layouts.pop(place.path.parent, None)):
        return
    file = SingleFile(place.path, header)
    part = FilePart(file, base, name, assembly.is_in_checkpoint(name))
    notes = part.check()
    if name == "unet" and "v_pred" in file.layout and base.load("scheduler").config.prediction_type != "v_prediction":
        raise UsageError(f"{place} predicts v, and this pipeline's scheduler does not. Give the file as model.path.")
    if name == "transformer" and part.prefix + ZERO_TIME_MARK in file.layout and not base.has_zero_time(name):
        raise UsageError(
            f"{place} is marked as Qwen-Image-Edit-2511, and this pipeline is an earlier one, which gives the "
            "references another timestep. Give Qwen/Qwen-Image-Edit-2511 as the pipeline."
        )
    if shapes:
        shapes.layouts[folder] = part.layout
        for note in notes:
            progress.note(note)
        return
    # transformers 5 names a CLIP's tensors without this level, which ComfyUI and older versions look for.
    lacks_level = not part.is_verbatim and "final_layer_norm.weight" in part.layout
    conversion = Conversion(notes, "text_model." if lacks_level else "", part.suits_diffusers)
    with atomic_write(folder / CONVERSION) as draft:
        draft.write_text(json.dumps(conversion))
    if part.is_verbatim:
        _link(folder / files[0], place.path)
    else:
        _link_folder(Place(str(_converted(part, progress))), folder, files)


def _converted(part: FilePart, progress: Progress) -> Path:
    layout = [(key, info.shape, str(info.dtype)) for key, info in part.layout.items()]
    key = [remembered_digest(part.file.path), part.prefix, type(part.module).__name__, layout]
    folder = cache_entry(cache_folder() / "parts", _code(), key)
    if not folder.exists():
        progress.stage(f"Converting the {part.name} of {part.file.path} into {folder}")
        with atomic_write(folder) as draft:
            draft.mkdir()
            if (needed := size_of(part.layout)) > shutil.disk_usage(draft).free:
                raise UsageError(f"converting it takes {decimal(needed)} on the disk of {folder.parent}. Make room.")
            part.save(draft)
    return folder


def _link_folder(place: Place, folder: Path, plain: tuple[str, ...]) -> None:
    """Links a part's weights into `folder`, under the `plain` names."""
    names = place.weight_names(plain)
    if not has_weights(place.path, names):
        if not (shapes := known_shapes()):
            raise UsageError(f"{place} has no {names[0]}, or not all of its shards. Give the part in model.parts.")
        if place.path in shapes.layouts:
            shapes.layouts[folder] = shapes.layouts[place.path]
        return
    files = weight_files(place.path, {file.name for file in place.path.iterdir()}, names)
    stored, whole = (names[0], plain[0]) if files[0].endswith(".safetensors") else (names[1], plain[1])
    file = folder / whole
    if files == [stored]:
        _link(file, place.path / stored)
        return
    links = {name: f"{file.stem}-{at:05}-of-{len(files):05}{file.suffix}" for at, name in enumerate(files, 1)}
    for name, link in links.items():
        _link(folder / link, place.path / name)
    index = json.loads((place.path / index_name(stored)).read_bytes())
    write_index(file, index | {"weight_map": {key: links[name] for key, name in index["weight_map"].items()}})


def _link(link: Path, target: Path) -> None:
    with atomic_write(link) as draft:
        draft.symlink_to(target)
