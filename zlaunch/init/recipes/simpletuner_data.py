"""SimpleTuner's data backends, which its config names as `data_backend_config`."""

import math
from pathlib import Path
from typing import Any

from zlaunch.init.convert import read_document
from zlaunch.init.ledger import Config, Outcome, Reasons, Setting, first_given
from zlaunch.init.recipes import diffusion
from zlaunch.init.recipes.diffusion import OFF, of_entry
from zlaunch.init.recipes.recipe import Recipe

EXAMPLES = "config/examples/"  # where SimpleTuner copies its examples before it runs one
CACHES = ("text_embeds", "image_embeds", "conditioning_image_embeds")
CAPTIONS = {"textfile": "own", "huggingface": "own", "instanceprompt": "prompt", "filename": "filename"}
ALIGNMENT = 64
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
        "It names the backend.": "*.id *.dataset_type",
    },
    lacking={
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


def backends(recipe: Recipe) -> None:
    link = recipe["data_backend_config"]
    if not (file := named_file(recipe, link)):
        recipe.stop(f"its data is in `{link}`, and that file is not here. Run `init` where you ran SimpleTuner.")
    listed = read_document(file)
    config = Config(file, {str(at): one for at, one in enumerate(listed)} if isinstance(listed, list) else {})
    recipe.include(config)
    link.settle(Outcome.CARRIED, "data.path")
    images = [backend for backend in config.sections().values() if _has_images(recipe, config, backend)]
    diffusion.folders(recipe, [entry for backend in images if "path" in (entry := _entry(recipe, backend))])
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
    conditions = [setting for setting in backend if setting.key[1].startswith("conditioning") and setting.is_on]
    if kind.word not in ("", "image") or conditions:
        diffusion.no_objective(recipe, (*conditions, kind)[0])
    return True


def _inherited(recipe: Recipe, backend: Config, name: str) -> Setting:
    return recipe[name] if backend[name].is_unset else backend[name]


def _entry(recipe: Recipe, backend: Config) -> dict[str, Any]:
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
        columns = {role: of_hub(f"{name}_column") for role, name in (("image", "image"), ("text", "caption"))}
        if named := {setting.text: role for role, setting in columns.items() if setting.text}:
            of_entry(recipe, entry, "columns", named, *columns.values())
    else:
        for setting in backend:
            setting.refuse("Only local folders and hub datasets are converted. Give its place in `data.path`.")
        return entry
    if (repeats := backend["repeats"]).number is not None:  # SimpleTuner counts the further times.
        of_entry(recipe, entry, "repeat", repeats.value + 1, repeats)
    _captions(recipe, backend, entry)
    _resolution(recipe, backend, entry)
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


def _resolution(recipe: Recipe, backend: Config, entry: dict[str, Any]) -> None:
    size, unit = (_inherited(recipe, backend, name) for name in ("resolution", "resolution_type"))
    diffusion.one_of(unit, "pixel_area", "pixel", "area")
    side = size.value
    if unit.word == "area" and (size.number or 0) > 0:  # in megapixels
        side = round(math.sqrt(size.value * 1e6) / ALIGNMENT) * ALIGNMENT
    of_entry(recipe, entry, "resolution", side, size, unit)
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
