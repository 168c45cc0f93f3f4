"""The images and the sample prompts of a recipe of kohya's sd-scripts."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from zlaunch.data.images.kohya import OPTIONS, read_config
from zlaunch.data.images.options import SPEC_OPTIONS
from zlaunch.errors import UsageError
from zlaunch.init.convert import read_text
from zlaunch.init.ledger import Outcome, Reasons, Setting
from zlaunch.init.recipes import diffusion, families
from zlaunch.init.recipes.diffusion import OFF
from zlaunch.init.recipes.families import Family
from zlaunch.init.recipes.recipe import Recipe

# A recipe may have any key of a dataset config. These are the ones that a spec has too.
IN_THE_SPEC = {key: f"data.{name}" for key, name in OPTIONS.items() if name in SPEC_OPTIONS}
SAMPLE_SIDE = "512"
_PROMPT_OPTION = re.compile(r" --(\w+) ")

REASONS = Reasons(
    idle={",": "caption_separator", "1": "dataset_repeats", "lanczos": "resize_interpolation"},
    changed={
        "zlaunch's own buckets count. To keep these, write them into a dataset.toml.": (
            "m??_bucket_reso bucket_reso_steps bucket_no_upscale"
        ),
        "Images are scaled with Lanczos.": "resize_interpolation",
    },
    lacking={
        diffusion.NO_AUGMENTATION: "color_aug random_crop face_crop_aug_range",
        "zlaunch takes it from a dataset.toml. Write it there.": f"caption_prefix caption_suffix {' '.join(OPTIONS)}",
        "zlaunch lacks it.": "token_warmup_step dataset_class debug_dataset",
    },
)


def images(recipe: Recipe) -> None:
    """A dataset config is used as it is. As in sd-scripts, the recipe says what that leaves unsaid."""
    if (link := recipe["dataset_config"]).text:
        _dataset_config(recipe, link)
        recipe.needless("The dataset config counts in its place.", "train_data_dir", "reg_data_dir", "in_json")
    else:
        _folders(recipe)
    recipe.needless("There are no class images.", "prior_loss_weight")
    _resolution(recipe)
    buckets = recipe["enable_bucket"]
    recipe.put("data.buckets", buckets.is_on, buckets)
    for name, key in (IN_THE_SPEC | {"validation_split": "data.eval"}).items():
        diffusion.if_on(recipe, recipe[name], key)
    if (alpha := recipe["alpha_mask"]).is_on:
        recipe.put("data.masks", "alpha", alpha, recipe["masked_loss"])
    elif (masked := recipe["masked_loss"]).is_on:
        folder = recipe["conditioning_data_dir"]
        recipe.put("data.masks", folder.text or True, masked, folder)
    recipe.needless(OFF, "alpha_mask", "masked_loss")
    extension = recipe.given("caption_extension") if link.text else recipe["caption_extension"]
    if extension.word.lstrip(".") not in ("", "txt", "caption"):
        extension.refuse("zlaunch reads captions from .txt and .caption files, unless a dataset.toml names others.")
    elif link.text and not extension.is_unset:
        extension.alter("zlaunch reads both .txt and .caption files, unless the dataset config says which.")
    elif not link.text:
        extension.alter("zlaunch reads both .txt and .caption files, and all their lines, not just the first.")


def _folders(recipe: Recipe) -> None:
    folder = recipe["train_data_dir"]
    recipe.put("data.path", [folder.text], folder, change="Folders whose names begin with no number train too.")
    if (captions := recipe["in_json"]).text:
        captions.refuse("zlaunch takes it as the `metadata_file` of a dataset.toml. Write one.")
    if (classes := recipe["reg_data_dir"]).text:
        recipe.put("data.prior.path", classes.text, classes)
        recipe.carry(recipe["prior_loss_weight"], "data.prior.weight")


def _dataset_config(recipe: Recipe, link: Setting) -> None:
    file = recipe.find(link.text)
    recipe.put("data.path", [str(file or link.text)], link)
    if not file:
        link.refuse("That file is not here, and it may set the batch size. Run `init` where you ran sd-scripts.")
        return
    try:
        subsets = [subset.keys for subset in read_config(file)]
    except UsageError as error:
        link.refuse(str(error))
        return
    if any(subset.is_reg for subset in subsets):
        weight = recipe["prior_loss_weight"]
        recipe.put("data.prior.weight", 1 if weight.is_unset else weight.value, weight)
    common = recipe.given("per_device_train_batch_size")
    sizes = Counter(subset.batch_size or common.value or 1 for subset in subsets).most_common()
    if len(sizes) > 1:
        link.refuse("Its datasets have different batch sizes, and zlaunch has one `train.batch_size`.")
    if any(subset.batch_size for subset in subsets):
        recipe.config.set_aside([common], Outcome.NEEDLESS, "The dataset config's `batch_size` counts in its place.")
        recipe.defaults["per_device_train_batch_size"] = sizes[0][0]


def _resolution(recipe: Recipe) -> None:
    size = recipe["resolution"]
    sides = set(size.names)
    if len(sides) > 1:
        size.refuse("`data.resolution` is the side of a square. A dataset.toml takes a width and a height.")
    elif sides:
        recipe.put("data.resolution", Setting((), sides.pop()).value, size)


def class_images_share_a_batch(recipe: Recipe) -> None:
    """Half of sd-scripts' rows are class images. zlaunch's batch counts the others, and each brings one along."""
    rows = recipe.has("train.batch_size")
    if not recipe.has("data.prior") or not rows:
        return
    if rows % 2:
        change = "A step also takes a class image for each of these, so it has twice the images of sd-scripts'."
    else:
        change = "It is halved, since each image trains beside a class image."
        recipe.put("train.batch_size", rows // 2)
    recipe["per_device_train_batch_size"].alter(change)


def samples(recipe: Recipe, family: Family) -> None:
    link = recipe["sample_prompts"]
    if not link.text:
        return
    file = recipe.find(link.text)
    if not file or file.suffix.lower() != ".txt":
        link.alter("No samples are drawn, since that is no .txt file here. Set `eval.prompts`.")
        return
    lines = [_options(line) for line in _lines(file)]
    if not lines:
        return
    prompts = [
        {
            "prompt": one[""],
            "negative": one.get("n"),
            "size": f"{one.get('w', SAMPLE_SIDE)}x{one.get('h', SAMPLE_SIDE)}",
        }
        for one in lines
    ]
    diffusion.interval(recipe, "eval.every", recipe["sample_every_n_epochs"], recipe["sample_every_n_steps"])
    is_flux = family is families.FLUX
    scale = "g" if is_flux else "l"
    defaults: dict[str, Any] = {"s": 20 if is_flux else 30, scale: 3.5 if is_flux else 7.5}
    for option, key in (("s", "eval.inference_steps"), (scale, "eval.guidance")):
        values = [Setting((), one.get(option, defaults[option])).value for one in lines]
        is_one = all(value == values[0] for value in values)
        recipe.put(key, values[0])
        if not is_one:
            link.alter("All take the first's steps and guidance.")
    diffusion.samples(recipe, family, prompts, link)


def _lines(file: Path) -> list[str]:
    return [line.strip() for line in read_text(file).splitlines() if line.strip() and not line.startswith("#")]


def _options(line: str) -> dict[str, str]:
    """A prompt's options, such as `--w 832`, with its text under the empty name."""
    text, *options = _PROMPT_OPTION.split(line)
    return {"": text} | {name.lower(): value.strip() for name, value in zip(options[::2], options[1::2], strict=True)}
