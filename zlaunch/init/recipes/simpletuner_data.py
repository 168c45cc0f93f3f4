"""SimpleTuner's data backends, which its config names as `data_backend_config`."""

import math
from pathlib import Path
from typing import Any

from zlaunch.init.convert import read_document
from zlaunch.init.ledger import Config, Outcome, Reasons, Setting, first_given
from zlaunch.init.recipes import diffusion, families
from zlaunch.init.recipes.diffusion import OFF, of_entry
from zlaunch.init.recipes.families import Family
from zlaunch.init.recipes.recipe import Recipe

EXAMPLES = "config/examples/"  # where SimpleTuner copies its examples before it runs one
CACHES = ("text_embeds", "image_embeds", "conditioning_image_embeds")
CAPTIONS = {"textfile": "own", "huggingface": "own", "instanceprompt": "prompt", "filename": "filename"}
CONTROLS = ("controlnet", "reference_strict", "reference_loose")
ALIGNMENT = 64
FRAME_STRIDE = 8  # for Wan too
DEFAULT_SECONDS = 5
# What a backend takes from the recipe where it is silent.
INHERITED = (
    "resolution",
    "resolution_type",
    "caption_strategy",
    "instance_prompt",
    "*_image_size",
    "*_downsample_size",
)

REASONS = Reasons(
    idle={"1": "*.probability", "true": "*.disable_multiline_split"},
    needless={
        diffusion.CACHES: (
            "*.cache_* *.text_embeds *.image_embeds *.vae_cache_* *.skip_file_discovery *.hash_filenames "
            "*.preserve_data_backend_cache *.metadata_backend *.huggingface.file_extension *.huggingface.num_proc"
        ),
        "zlaunch buckets clips by their size and their length.": "*.video.bucket_strategy *.video.frame_interval",
        "It names the backend.": "*.id *.dataset_type",
    },
    changed={
        "No clip is left out for its length. One that is too short is refused by name.": "*.video.m??_frames",
    },
    lacking={
        "Whether a clip's first frame is given follows from the model.": "*.video.is_i2v",
        "An epoch takes each image as often as `repeat` says.": "*.probability *.ignore_epochs *.start_* *.end_*",
        "zlaunch has no loss against the base model's prediction. `data.prior` trains on class images.": (
            "*.is_regulari?ation_data"
        ),
        "For a word before every caption, set `data.trigger`.": "*prepend_instance_prompt",
        "To caption every image alike, write `captions: prompt`.": "*only_instance_prompt",
    },
)


def named_file(recipe: Recipe, link: Setting) -> Path | None:
    """A file that the recipe names: as SimpleTuner finds it, among its examples, or else beside the recipe."""
    if not link.text:
        return None
    example = recipe.source.path.absolute().parent.parent / link.text.removeprefix(EXAMPLES)
    names = [link.text, *([str(example)] if link.text.startswith(EXAMPLES) else []), Path(link.text).name]
    return next(filter(None, map(recipe.find, names)), None)


def backends(recipe: Recipe, family: Family) -> None:
    link = recipe["data_backend_config"]
    if not (file := named_file(recipe, link)):
        recipe.stop(f"its data is in `{link}`, and that file is not here. Run `init` where you ran SimpleTuner.")
    listed = read_document(file)
    config = Config(file, {str(at): one for at, one in enumerate(listed)} if isinstance(listed, list) else {})
    recipe.include(config)
    link.settle(Outcome.CARRIED, "data.path")
    images = [backend for backend in config.sections().values() if _has_images(recipe, config, backend)]
    entries = [_entry(recipe, family, backend) for backend in images]
    for backend, entry in zip(images, entries, strict=True):
        _conditions(recipe, family, config, backend, entry)
    diffusion.folders(recipe, [entry for entry in entries if "path" in entry])
    _clips(recipe, family, images)
    squares = [_is_square(recipe, backend) for backend in images]
    if any(squares):
        recipe.put("data.buckets", not all(squares))
        for backend, is_square in zip(images, squares, strict=True):
            if is_square and not all(squares):
                backend["crop"].refuse("zlaunch has one `data.buckets` for all folders.")
    recipe.carry(recipe["caption_dropout_probability"], "data.caption_dropout")
    recipe.needless("No backend takes it from here.", *INHERITED)


def _has_images(recipe: Recipe, config: Config, backend: Config) -> bool:
    kind = backend["dataset_type"]
    if backend["disabled"].is_on or kind.word in CACHES:
        config.set_aside(backend.settings, Outcome.NEEDLESS, diffusion.CACHES if kind.word in CACHES else OFF)
        return False
    backend["disabled"].settle(Outcome.NEEDLESS, "zlaunch does the same.")
    if kind.word == "eval":
        config.set_aside(backend.settings, Outcome.CHANGED, "No validation loss is taken. For one, set `data.eval`.")
        return False
    if kind.word not in ("", "image", "video", "conditioning"):
        diffusion.no_objective(recipe, kind)
    if made := [setting for setting in backend.under("conditioning") if setting.is_on]:
        diffusion.makes_no_controls(recipe, made[0])
    return kind.word != "conditioning"


def _conditions(recipe: Recipe, family: Family, config: Config, backend: Config, entry: dict[str, Any]) -> None:
    """Gives the entry the backends that it links to: its controls, or the masks of its loss."""
    link = backend["conditioning_data"]
    by_id = {one["id"].text: one for one in config.sections().values() if one["dataset_type"].word == "conditioning"}
    linked = [by_id.get(name, Config()) for name in link.names]
    if any(one["type"].word != "local" or not one["instance_data_dir"].text for one in linked):
        recipe.stop(f"`{link}` names no conditioning backend in a local folder. Only those are converted.")
    controls = [one for one in linked if one["conditioning_type"].word in CONTROLS]
    masks = [one for one in linked if one["conditioning_type"].word == "mask"]
    if len(controls) + len(masks[:1]) < len(linked):
        recipe.stop(f"of `{link}`, only controls, references and one folder of masks are converted.")
    if not controls and family.references[0]:
        recipe.stop(f"its model trains on pairs, and `{backend['id']}` has no `conditioning_data` that gives them.")
    if masks:
        of_entry(recipe, entry, "masks", masks[0]["instance_data_dir"].text, link, masks[0]["instance_data_dir"])
    if controls:
        _controls(recipe, family, link, controls, entry)
    for one in linked:
        for name in ("id", "type", "dataset_type", "conditioning_type", "source_dataset_id"):
            one[name].settle(Outcome.NEEDLESS, "It names the backend.")
        for name in ("resolution*", "crop*", "*_size", "repeats", "caption_strategy", "instance_prompt"):
            for setting in one.matching(f"*.{name}"):
                if setting.value == backend[setting.key[-1]].value:
                    setting.settle(Outcome.NEEDLESS, "It is as for the images.")
                elif not setting.is_unset:
                    setting.settle(Outcome.CHANGED, "A control or a mask has the settings of its image.")


def _controls(recipe: Recipe, family: Family, link: Setting, backends: list[Config], entry: dict[str, Any]) -> None:
    if not family.references[-1]:
        diffusion.no_controls(recipe, link)
    folders = [one["instance_data_dir"] for one in backends]
    diffusion.controls(recipe, family, entry, [folder.text for folder in folders], link, *folders)
    sampling = recipe["conditioning_multidataset_sampling"]
    if sampling.word != "combined" and len(backends) > 1:
        sampling.refuse("An image is given all its controls, and not one that is drawn each time.")
    elif sampling.word != "combined" and (strategy := backends[0]["caption_strategy"]).text:
        strategy.alter("The image's caption trains. SimpleTuner takes the control's, where that has one.")
    sampling.settle(Outcome.NEEDLESS, "An image is given all its controls.")


def _clips(recipe: Recipe, family: Family, backends: list[Config]) -> None:
    clips = [backend for backend in backends if backend["dataset_type"].word == "video"]
    if not family.frame_stride:
        if clips:
            diffusion.no_clips(recipe, clips[0]["dataset_type"])
        return
    if len(clips) < len(backends):
        diffusion.stills(recipe, family, recipe.read_as("dataset_type", "image"), has_clips=bool(clips))
    if family is families.WAN_5B and clips:
        recipe.put("train.first_frame", 1, recipe.read_as("first_frame", "always given"))
    rate = recipe["framerate"]
    if family is families.LTX:  # Its positions count in seconds.
        recipe.carry(rate, "data.fps")
    counts = [backend["video.num_frames"] for backend in clips]
    if any(count.is_unset for count in counts):
        default = recipe.read_as("video.num_frames", DEFAULT_SECONDS * (rate.count or 0))
        counts = [default if count.is_unset else count for count in counts]
        rate.settle(Outcome.CARRIED, "data.frames")
    rate.settle(Outcome.NEEDLESS, "It only sets the speed of the samples here.")
    if counts:
        diffusion.frames(recipe, counts, FRAME_STRIDE)
    for count in counts:
        count.alter(
            f"Clips are resampled to `data.fps`, where SimpleTuner takes the frames as stored. {diffusion.SHORT}"
        )
    for backend in clips if family.first_frames[-1] else ():
        backend["video.is_i2v"].settle(Outcome.NEEDLESS, "This model is always given the first frame.")


def _inherited(recipe: Recipe, backend: Config, name: str) -> Setting:
    return recipe[name] if backend[name].is_unset else backend[name]


def _entry(recipe: Recipe, family: Family, backend: Config) -> dict[str, Any]:
    def of_hub(name: str) -> Setting:
        return first_given(backend[f"huggingface.{name}"], backend[name])

    entry: dict[str, Any] = {}
    kind = backend["type"]
    if kind.word == "local":
        of_entry(recipe, entry, "path", backend["instance_data_dir"].text, kind, backend["instance_data_dir"])
    elif kind.word == "huggingface":
        of_entry(recipe, entry, "path", of_hub("dataset_name").text, kind, of_hub("dataset_name"))
        for name, key in (("split", "split"), ("revision", "revision"), ("dataset_config", "subset")):
            if (setting := of_hub(name)).text:
                of_entry(recipe, entry, key, setting.text, setting)
        files = "video" if backend["dataset_type"].word == "video" else "image"
        columns = {role: of_hub(f"{name}_column") for role, name in ((files, files), ("text", "caption"))}
        if named := {setting.text: role for role, setting in columns.items() if setting.text}:
            of_entry(recipe, entry, "columns", named, *columns.values())
    else:
        for setting in backend:
            setting.refuse("Only local folders and hub datasets are converted. Give its place in `data.path`.")
        return entry
    if (repeats := backend["repeats"]).number is not None:  # SimpleTuner counts the further times.
        of_entry(recipe, entry, "repeat", repeats.value + 1, repeats)
    _captions(recipe, backend, entry)
    _resolution(recipe, family, backend, entry)
    return entry


def _captions(recipe: Recipe, backend: Config, entry: dict[str, Any]) -> None:
    strategy = _inherited(recipe, backend, "caption_strategy")
    if strategy.word not in CAPTIONS:
        strategy.refuse("zlaunch reads captions beside the images, or from a table of both.")
    elif CAPTIONS[strategy.word] != "own":
        of_entry(recipe, entry, "captions", CAPTIONS[strategy.word], strategy)
    elif strategy.word == "textfile" and not backend["disable_multiline_split"].is_on:
        strategy.alter("All lines of a caption file are one caption, where SimpleTuner picks one of them.")
    strategy.settle(Outcome.CARRIED, "data.path")
    if entry.get("captions") == "prompt":
        prompt = _inherited(recipe, backend, "instance_prompt")
        of_entry(recipe, entry, "prompt", prompt.text, prompt, strategy)
    backend["instance_prompt"].settle(Outcome.NEEDLESS, "The images have other captions.")


def _resolution(recipe: Recipe, family: Family, backend: Config, entry: dict[str, Any]) -> None:
    size, unit = (_inherited(recipe, backend, name) for name in ("resolution", "resolution_type"))
    diffusion.one_of(unit, "pixel_area", "pixel", "area")
    side = size.value
    if unit.word == "area" and (size.number or 0) > 0:  # in megapixels
        side = round(math.sqrt(size.value * 1e6) / ALIGNMENT) * ALIGNMENT
    diffusion.resolution(recipe, family, entry, side, size, unit)
    if unit.word == "pixel" and not _is_square(recipe, backend):
        unit.alter("It is the side of a bucket's area here, not its shorter side, so oblong images train smaller.")
    if (least := _inherited(recipe, backend, "minimum_image_size")).is_on:
        least.alter("Smaller images train too. `zlaunch data` names those that are much enlarged.")
    least.settle(Outcome.NEEDLESS, OFF)
    for name in ("maximum_image_size", "target_downsample_size"):
        if (limit := _inherited(recipe, backend, name)).is_on and backend["crop"].is_on and limit.value != size.value:
            limit.alter("An image is scaled just to cover its bucket, and then cropped.")
        limit.settle(Outcome.NEEDLESS, "zlaunch does the same.")


def _is_square(recipe: Recipe, backend: Config) -> bool:
    """Whether the backend crops to the square. It settles how it crops."""
    crop, aspect, style = (backend[name] for name in ("crop", "crop_aspect", "crop_style"))
    is_square = crop.is_on and aspect.word in ("", "square")
    if crop.is_on and style.word not in ("center", "centre"):
        (crop if style.is_unset else style).alter(
            "An image is cropped to its middle, and not at a place that is drawn once."
        )
    if not is_square:
        recipe.read_as("buckets", True).alter(diffusion.BUCKETS)
        backend["crop_aspect_buckets"].alter(diffusion.BUCKETS)
    for setting in (crop, aspect, style):
        setting.settle(Outcome.CARRIED, "data.buckets")
    return is_square
